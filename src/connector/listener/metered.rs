//! A serde adapter that estimates the heap memory of the value being built, and fails if its `MemoryMeter` refuses it.
//!
//! A library cannot observe the allocator. But serde passes each string, element and entry through the deserializer
//! with its Rust type, so their sizes are known before they are stored. Memory that a hand-written `Deserialize` or
//! `Default` allocates by itself is not seen.

use std::any::type_name;
use std::cell::Cell;
use std::fmt;
use std::marker::PhantomData;
use std::mem::needs_drop;

use serde::de::{self, DeserializeSeed, Deserializer, EnumAccess, MapAccess, SeqAccess, VariantAccess, Visitor};

use super::memory::{MemoryMeter, get_allocation_size};

/// `serde_json::Value` parses the string under this key as JSON, with a deserializer of its own.
const RAW_VALUE_KEY: &str = "$serde_json::private::RawValue";
/// The most bytes of `serde_json::Value` that one byte of JSON can become.
const MAX_VALUE_EXPANSION: usize = 160;
/// The elements in a node of std's B-trees.
const BTREE_NODE_CAPACITY: usize = 11;
/// How many fields of an internally tagged enum are not counted, because serde frees their buffer after each value.
const UNCOUNTED_TAGGED_FIELDS: usize = 64;

/// The state that all adapters of one body share.
pub(super) struct Estimator<'a> {
    meter: &'a MemoryMeter<'a>,
    /// The bytes to count for each byte of a string.
    string_factor: Cell<usize>,
}

impl<'a> Estimator<'a> {
    pub(super) fn new(meter: &'a MemoryMeter<'a>) -> Self {
        Self { meter, string_factor: 1.into() }
    }

    /// Deserializes a `T`, and charges its heap memory to the meter.
    #[inline]
    pub(super) fn deserialize<'de, T: de::Deserialize<'de>, D: Deserializer<'de>>(
        &self,
        deserializer: D,
    ) -> Result<T, D::Error> {
        let bytes_before = self.meter.get_used_bytes();
        let value = Seed { inner: PhantomData::<T>, estimator: self, role: Role::Value }.deserialize(deserializer)?;
        if !needs_drop::<T>() {
            self.meter.rewind(bytes_before);
        }
        Ok(value)
    }

    #[inline]
    fn charge<E: de::Error>(&self, bytes: usize) -> Result<(), E> {
        if self.meter.try_charge(bytes) { Ok(()) } else { Err(E::custom("the memory limit was exceeded")) }
    }
}

/// What a value is to its parent.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Role {
    Value,
    /// A key that a collection stores.
    StoredKey,
    /// A key that is only compared with field names.
    FieldName,
}

/// How a sequence or a map stores its elements.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Storage {
    /// In the parent's own bytes: a struct, a tuple or an array.
    Inline,
    Vec,
    BTree,
    /// In serde's temporary buffer for an internally tagged enum.
    TaggedBuffer,
    /// In a hash table or an unknown type. The estimate covers std's collections, and serde's buffer plus a `Value`.
    Other,
}

impl Storage {
    /// Classifies the collection that `V` builds by its type name. Those are not stable, but an unrecognized name gives
    /// `Other`, which only raises the estimate.
    #[inline]
    fn classify<'de, V: Visitor<'de>>(is_map: bool) -> Self {
        let name = type_name::<V::Value>();
        if name.starts_with("serde_json::") {
            if is_map { Self::BTree } else { Self::Vec }
        } else if name.starts_with("alloc::vec::Vec<") {
            Self::Vec
        } else if name.starts_with("alloc::collections::btree::") {
            Self::BTree
        } else if type_name::<V>().starts_with("serde::private::de::content::Tagged") {
            Self::TaggedBuffer
        } else {
            Self::Other
        }
    }

    /// Returns the bytes by which the collection grows when it gets the element at `index`, of `size` bytes.
    #[inline]
    fn get_growth(self, index: usize, size: usize) -> usize {
        match (self, index) {
            (Self::Inline, _) | (Self::TaggedBuffer, ..UNCOUNTED_TAGGED_FIELDS) => 0,
            (Self::Vec, 0) => get_allocation_size(4 * size),
            (Self::Vec, 4..) if index.is_power_of_two() => index.saturating_mul(size),
            (Self::Vec, _) | (Self::BTree, 1..BTREE_NODE_CAPACITY) | (Self::Other, 1..4) => 0,
            (Self::BTree | Self::Other, 0) => get_allocation_size(BTREE_NODE_CAPACITY * size + 16),
            // The first split adds a leaf and a root. After it, nodes are at least 5/11 full.
            (Self::BTree, BTREE_NODE_CAPACITY) => 2 * get_allocation_size(BTREE_NODE_CAPACITY * size + 64),
            (Self::BTree, _) => size * 9 / 4 + 8,
            // A hash table is 7/8 full when it doubles, and both tables exist while it does.
            (Self::Other | Self::TaggedBuffer, _) => 4 * size + 16,
        }
    }
}

/// Wraps a seed, so that its deserializer is metered.
struct Seed<'a, S> {
    inner: S,
    estimator: &'a Estimator<'a>,
    role: Role,
}

impl<'de, S: DeserializeSeed<'de>> DeserializeSeed<'de> for Seed<'_, S> {
    type Value = S::Value;

    #[inline]
    fn deserialize<D: Deserializer<'de>>(self, inner: D) -> Result<S::Value, D::Error> {
        self.inner.deserialize(MeteredDeserializer::new::<S::Value>(inner, self.estimator, self.role))
    }
}

struct MeteredDeserializer<'a, D> {
    inner: D,
    estimator: &'a Estimator<'a>,
    role: Role,
    /// The size of the type that the parent stores, if that type can own heap memory.
    owner_size: Option<usize>,
}

impl<'a, D> MeteredDeserializer<'a, D> {
    #[inline]
    fn new<Stored>(inner: D, estimator: &'a Estimator<'a>, role: Role) -> Self {
        Self { inner, estimator, role, owner_size: needs_drop::<Stored>().then_some(size_of::<Stored>()) }
    }

    /// Wraps the visitor `inner`. If its value cannot be the type that the parent stores, charges for one allocation:
    /// the value is going into a `Box` or the like.
    #[inline]
    fn wrap_visitor<'de, V: Visitor<'de>>(&self, inner: V, is_inline: bool) -> Result<MeteredVisitor<'a, V>, D::Error>
    where
        D: Deserializer<'de>,
    {
        let size = size_of::<V::Value>();
        if self.owner_size.is_some_and(|owner_size| size > owner_size || !needs_drop::<V::Value>()) {
            self.estimator.charge::<D::Error>(get_allocation_size(size))?;
        }
        Ok(MeteredVisitor { inner, estimator: self.estimator, role: self.role, is_inline })
    }
}

macro_rules! forward_deserialize {
    ($is_inline:literal: $($method:ident($($argument:ident: $type:ty),*))*) => {$(
        #[inline]
        fn $method<V: Visitor<'de>>(self, $($argument: $type,)* visitor: V) -> Result<V::Value, D::Error> {
            let visitor = self.wrap_visitor(visitor, $is_inline)?;
            self.inner.$method($($argument,)* visitor)
        }
    )*};
}

impl<'de, D: Deserializer<'de>> Deserializer<'de> for MeteredDeserializer<'_, D> {
    type Error = D::Error;

    forward_deserialize! { false:
        deserialize_any() deserialize_seq() deserialize_map() deserialize_option() deserialize_unit()
        deserialize_bool() deserialize_char() deserialize_f32() deserialize_f64() deserialize_identifier()
        deserialize_i8() deserialize_i16() deserialize_i32() deserialize_i64() deserialize_i128()
        deserialize_u8() deserialize_u16() deserialize_u32() deserialize_u64() deserialize_u128()
        deserialize_str() deserialize_string() deserialize_bytes() deserialize_byte_buf()
    }

    forward_deserialize! { true:
        deserialize_ignored_any()
        deserialize_unit_struct(name: &'static str)
        deserialize_newtype_struct(name: &'static str)
        deserialize_tuple(len: usize)
        deserialize_tuple_struct(name: &'static str, len: usize)
        deserialize_struct(name: &'static str, fields: &'static [&'static str])
        deserialize_enum(name: &'static str, variants: &'static [&'static str])
    }
}

struct MeteredVisitor<'a, V> {
    inner: V,
    estimator: &'a Estimator<'a>,
    role: Role,
    /// Whether a sequence or a map that it visits is a struct or a tuple.
    is_inline: bool,
}

impl<'de, 'a, V: Visitor<'de>> MeteredVisitor<'a, V> {
    #[inline]
    fn charge_string<E: de::Error>(&self, bytes: &[u8]) -> Result<(), E> {
        if !needs_drop::<V::Value>() || self.role == Role::FieldName {
            return Ok(());
        }
        if self.role == Role::StoredKey && bytes == RAW_VALUE_KEY.as_bytes() {
            self.estimator.string_factor.set(MAX_VALUE_EXPANSION);
        }
        self.estimator.charge(get_allocation_size(bytes.len()).saturating_mul(self.estimator.string_factor.get()))
    }

    #[inline]
    fn wrap_access<A>(&self, inner: A, is_map: bool) -> MeteredAccess<'a, A> {
        let storage = if self.is_inline { Storage::Inline } else { Storage::classify::<V>(is_map) };
        MeteredAccess { inner, estimator: self.estimator, storage, element_count: 0, key_size: 0 }
    }
}

macro_rules! forward_visit {
    ($($method:ident($($value:ident: $type:ty)?) $(charging $bytes:expr)?;)*) => {$(
        #[inline]
        fn $method<E: de::Error>(self, $($value: $type)?) -> Result<V::Value, E> {
            $(self.charge_string::<E>($bytes)?;)?
            self.inner.$method($($value)?)
        }
    )*};
}

impl<'de, V: Visitor<'de>> Visitor<'de> for MeteredVisitor<'_, V> {
    type Value = V::Value;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.inner.expecting(formatter)
    }

    forward_visit! {
        visit_none(); visit_unit(); visit_bool(value: bool); visit_char(value: char);
        visit_i8(value: i8); visit_i16(value: i16); visit_i32(value: i32); visit_i64(value: i64);
        visit_u8(value: u8); visit_u16(value: u16); visit_u32(value: u32); visit_u64(value: u64);
        visit_i128(value: i128); visit_u128(value: u128); visit_f32(value: f32); visit_f64(value: f64);
        visit_str(value: &str) charging value.as_bytes();
        visit_borrowed_str(value: &'de str) charging value.as_bytes();
        visit_string(value: String) charging value.as_bytes();
        visit_bytes(value: &[u8]) charging value;
        visit_borrowed_bytes(value: &'de [u8]) charging value;
        visit_byte_buf(value: Vec<u8>) charging &value;
    }

    #[inline]
    fn visit_some<D: Deserializer<'de>>(self, inner: D) -> Result<V::Value, D::Error> {
        self.inner.visit_some(MeteredDeserializer::new::<V::Value>(inner, self.estimator, self.role))
    }

    #[inline]
    fn visit_newtype_struct<D: Deserializer<'de>>(self, inner: D) -> Result<V::Value, D::Error> {
        self.inner.visit_newtype_struct(MeteredDeserializer::new::<V::Value>(inner, self.estimator, self.role))
    }

    #[inline]
    fn visit_seq<A: SeqAccess<'de>>(self, access: A) -> Result<V::Value, A::Error> {
        let access = self.wrap_access(access, false);
        self.inner.visit_seq(access)
    }

    #[inline]
    fn visit_map<A: MapAccess<'de>>(self, access: A) -> Result<V::Value, A::Error> {
        let access = self.wrap_access(access, true);
        self.inner.visit_map(access)
    }

    #[inline]
    fn visit_enum<A: EnumAccess<'de>>(self, inner: A) -> Result<V::Value, A::Error> {
        self.inner.visit_enum(MeteredEnum { inner, estimator: self.estimator })
    }
}

/// Wraps serde's `SeqAccess` or `MapAccess`, and charges for each element.
struct MeteredAccess<'a, A> {
    inner: A,
    estimator: &'a Estimator<'a>,
    storage: Storage,
    element_count: usize,
    key_size: usize,
}

impl<A> MeteredAccess<'_, A> {
    #[inline]
    fn charge_element<E: de::Error>(&mut self, size: usize) -> Result<(), E> {
        if self.storage == Storage::Inline {
            return Ok(());
        }
        self.element_count += 1;
        self.estimator.charge(self.storage.get_growth(self.element_count - 1, size))
    }
}

impl<'de, A: SeqAccess<'de>> SeqAccess<'de> for MeteredAccess<'_, A> {
    type Error = A::Error;

    #[inline]
    fn next_element_seed<S: DeserializeSeed<'de>>(&mut self, inner: S) -> Result<Option<S::Value>, A::Error> {
        let element = self.inner.next_element_seed(Seed { inner, estimator: self.estimator, role: Role::Value })?;
        if element.is_some() {
            self.charge_element::<A::Error>(size_of::<S::Value>())?;
        }
        Ok(element)
    }

    fn size_hint(&self) -> Option<usize> {
        self.inner.size_hint()
    }
}

impl<'de, A: MapAccess<'de>> MapAccess<'de> for MeteredAccess<'_, A> {
    type Error = A::Error;

    #[inline]
    fn next_key_seed<S: DeserializeSeed<'de>>(&mut self, inner: S) -> Result<Option<S::Value>, A::Error> {
        self.key_size = size_of::<S::Value>();
        let role = match self.storage {
            Storage::Inline | Storage::TaggedBuffer => Role::FieldName,
            Storage::Vec | Storage::BTree | Storage::Other => Role::StoredKey,
        };
        self.inner.next_key_seed(Seed { inner, estimator: self.estimator, role })
    }

    #[inline]
    fn next_value_seed<S: DeserializeSeed<'de>>(&mut self, inner: S) -> Result<S::Value, A::Error> {
        self.charge_element::<A::Error>(self.key_size + size_of::<S::Value>())?;
        self.inner.next_value_seed(Seed { inner, estimator: self.estimator, role: Role::Value })
    }

    fn size_hint(&self) -> Option<usize> {
        self.inner.size_hint()
    }
}

/// Wraps serde's `EnumAccess`, and then its `VariantAccess`, so that the variant's contents are metered.
struct MeteredEnum<'a, A> {
    inner: A,
    estimator: &'a Estimator<'a>,
}

impl<'de, 'a, A: EnumAccess<'de>> EnumAccess<'de> for MeteredEnum<'a, A> {
    type Error = A::Error;
    type Variant = MeteredEnum<'a, A::Variant>;

    #[inline]
    fn variant_seed<S: DeserializeSeed<'de>>(self, seed: S) -> Result<(S::Value, Self::Variant), A::Error> {
        let (tag, inner) = self.inner.variant_seed(seed)?;
        Ok((tag, MeteredEnum { inner, estimator: self.estimator }))
    }
}

impl<'de, A: VariantAccess<'de>> VariantAccess<'de> for MeteredEnum<'_, A> {
    type Error = A::Error;

    fn unit_variant(self) -> Result<(), A::Error> {
        self.inner.unit_variant()
    }

    fn newtype_variant_seed<S: DeserializeSeed<'de>>(self, inner: S) -> Result<S::Value, A::Error> {
        self.inner.newtype_variant_seed(Seed { inner, estimator: self.estimator, role: Role::Value })
    }

    fn tuple_variant<V: Visitor<'de>>(self, len: usize, inner: V) -> Result<V::Value, A::Error> {
        let visitor = MeteredVisitor { inner, estimator: self.estimator, role: Role::Value, is_inline: true };
        self.inner.tuple_variant(len, visitor)
    }

    fn struct_variant<V: Visitor<'de>>(self, fields: &'static [&'static str], inner: V) -> Result<V::Value, A::Error> {
        let visitor = MeteredVisitor { inner, estimator: self.estimator, role: Role::Value, is_inline: true };
        self.inner.struct_variant(fields, visitor)
    }
}
