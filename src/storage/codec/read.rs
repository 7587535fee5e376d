//! A deserializer wrapper that restores nested options, rejects a float of another width, and records skipped fields.

use std::cell::{Cell, RefCell};
use std::marker::PhantomData;
use std::{fmt, io};

use rmp::Marker;
use serde::de::{self, DeserializeSeed, Deserializer, Visitor};

use super::write::NESTED_SOME_EXTENSION;

/// The bytes that `rmp_serde` reads, shared so that the wrapper can peek at them.
#[derive(Default)]
pub(crate) struct Input<'a> {
    pub(super) rest: Cell<&'a [u8]>,
    /// The last key of a map, as encoded.
    key: Cell<&'a [u8]>,
    /// The keys whose values were skipped.
    pub(super) skipped: RefCell<Vec<&'a [u8]>>,
}

impl<'a> Input<'a> {
    #[inline]
    pub(super) fn wrap<T>(&self, inner: T) -> Checked<'_, 'a, T> {
        Checked { inner, input: self }
    }

    /// Consumes the next value if it is a `nil`, and returns it with the number of `Some`s around it.
    #[inline]
    fn take_nil<E>(&self) -> Option<Nil<E>> {
        let (&marker, payload) = self.rest.get().split_first()?;
        let (some_depth, rest) = match payload {
            _ if marker == Marker::Null.to_u8() => (0, payload),
            [extension, depth, rest @ ..]
                if marker == Marker::FixExt1.to_u8() && *extension == NESTED_SOME_EXTENSION as u8 =>
            {
                (*depth, rest)
            }
            _ => return None,
        };
        self.rest.set(rest);
        Some(Nil(some_depth, PhantomData))
    }
}

impl io::Read for &Input<'_> {
    #[inline]
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let mut rest = self.rest.get();
        rest.read(buffer).inspect(|_| self.rest.set(rest))
    }

    #[inline]
    fn read_exact(&mut self, buffer: &mut [u8]) -> io::Result<()> {
        let mut rest = self.rest.get();
        rest.read_exact(buffer).inspect(|()| self.rest.set(rest))
    }
}

/// A `nil` inside this many `Some`s.
struct Nil<E>(u8, PhantomData<E>);

impl<'de, E: de::Error> Deserializer<'de> for Nil<E> {
    type Error = E;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, E> {
        if self.0 == 0 { visitor.visit_unit() } else { self.deserialize_option(visitor) }
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, E> {
        if self.0 == 0 { visitor.visit_none() } else { visitor.visit_some(Self(self.0 - 1, self.1)) }
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(self, _: Name, visitor: V) -> Result<V::Value, E> {
        visitor.visit_newtype_struct(self)
    }

    serde::forward_to_deserialize_any! {
        bool i8 i16 i32 i64 i128 u8 u16 u32 u64 u128 f32 f64 char str string bytes byte_buf unit unit_struct
        seq tuple tuple_struct map struct enum identifier ignored_any
    }
}

/// Wraps a deserializer, visitor or accessor, so that nested values also pass through these checks.
pub(super) struct Checked<'i, 'a, T> {
    inner: T,
    input: &'i Input<'a>,
}

type Name = &'static str;
type Names = &'static [Name];

/// Defines methods that wrap their visitor and forward to the inner value.
macro_rules! forward_checked {
    ($($method:ident($($argument:ident: $type:ty),*))*) => {$(
        #[inline]
        fn $method<V: Visitor<'de>>(self, $($argument: $type,)* visitor: V) -> Result<V::Value, Self::Error> {
            self.inner.$method($($argument,)* self.input.wrap(visitor))
        }
    )*};
}

macro_rules! floats {
    ($($method:ident $marker:ident)*) => {$(
        #[inline]
        fn $method<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, D::Error> {
            if self.input.rest.get().first() == Some(&Marker::$marker.to_u8()) {
                return self.inner.$method(visitor);
            }
            Err(de::Error::invalid_type(de::Unexpected::Other("a value of another type"), &visitor))
        }
    )*};
}

impl<'de, D: Deserializer<'de>> Deserializer<'de> for Checked<'_, '_, D> {
    type Error = D::Error;

    forward_checked! {
        deserialize_bool() deserialize_char() deserialize_unit() deserialize_identifier()
        deserialize_i8() deserialize_i16() deserialize_i32() deserialize_i64() deserialize_i128()
        deserialize_u8() deserialize_u16() deserialize_u32() deserialize_u64() deserialize_u128()
        deserialize_str() deserialize_string() deserialize_bytes() deserialize_byte_buf()
        deserialize_seq() deserialize_tuple(len: usize) deserialize_tuple_struct(name: Name, len: usize)
        deserialize_map() deserialize_struct(name: Name, fields: Names) deserialize_enum(name: Name, variants: Names)
    }

    floats! { deserialize_f32 F32 deserialize_f64 F64 }

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, D::Error> {
        match self.input.take_nil() {
            Some(nil) => nil.deserialize_any(visitor),
            None => self.inner.deserialize_any(self.input.wrap(visitor)),
        }
    }

    #[inline]
    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, D::Error> {
        match self.input.take_nil() {
            Some(nil) => nil.deserialize_option(visitor),
            None => visitor.visit_some(self),
        }
    }

    fn deserialize_unit_struct<V: Visitor<'de>>(self, _: Name, visitor: V) -> Result<V::Value, D::Error> {
        self.deserialize_unit(visitor)
    }

    #[inline]
    fn deserialize_newtype_struct<V: Visitor<'de>>(self, _: Name, visitor: V) -> Result<V::Value, D::Error> {
        visitor.visit_newtype_struct(self)
    }

    fn deserialize_ignored_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, D::Error> {
        self.input.skipped.borrow_mut().push(self.input.key.get());
        self.inner.deserialize_ignored_any(visitor)
    }
}

/// Defines the visitor methods that `rmp_serde` calls when it reads from a stream.
macro_rules! visits {
    (plain { $($plain:ident($($value:ident: $type:ty)?))* } forward_checked { $($nested:ident($access:ident))* }) => {
        $(#[inline]
        fn $plain<E: de::Error>(self, $($value: $type)?) -> Result<V::Value, E> {
            self.inner.$plain($($value)?)
        })*

        $(#[inline]
        fn $nested<A: de::$access<'de>>(self, access: A) -> Result<V::Value, A::Error> {
            self.inner.$nested(self.input.wrap(access))
        })*
    };
}

impl<'de, V: Visitor<'de>> Visitor<'de> for Checked<'_, '_, V> {
    type Value = V::Value;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.inner.expecting(f)
    }

    visits! {
        plain {
            visit_unit() visit_bool(value: bool) visit_f32(value: f32) visit_f64(value: f64)
            visit_i64(value: i64) visit_u64(value: u64) visit_i128(value: i128) visit_u128(value: u128)
            visit_str(value: &str) visit_bytes(value: &[u8])
        }
        forward_checked { visit_seq(SeqAccess) visit_map(MapAccess) visit_enum(EnumAccess) }
    }
}

impl<'de, S: DeserializeSeed<'de>> DeserializeSeed<'de> for Checked<'_, '_, S> {
    type Value = S::Value;

    #[inline]
    fn deserialize<D: Deserializer<'de>>(self, from: D) -> Result<S::Value, D::Error> {
        self.inner.deserialize(self.input.wrap(from))
    }
}

impl<'de, A: de::SeqAccess<'de>> de::SeqAccess<'de> for Checked<'_, '_, A> {
    type Error = A::Error;

    #[inline]
    fn next_element_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<Option<S::Value>, A::Error> {
        self.inner.next_element_seed(self.input.wrap(seed))
    }

    fn size_hint(&self) -> Option<usize> {
        self.inner.size_hint()
    }
}

impl<'de, A: de::MapAccess<'de>> de::MapAccess<'de> for Checked<'_, '_, A> {
    type Error = A::Error;

    #[inline]
    fn next_key_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<Option<S::Value>, A::Error> {
        let before = self.input.rest.get();
        let key = self.inner.next_key_seed(self.input.wrap(seed));
        self.input.key.set(&before[..before.len() - self.input.rest.get().len()]);
        key
    }

    #[inline]
    fn next_value_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<S::Value, A::Error> {
        self.inner.next_value_seed(self.input.wrap(seed))
    }

    fn size_hint(&self) -> Option<usize> {
        self.inner.size_hint()
    }
}

impl<'de, 'i, 'a, A: de::EnumAccess<'de>> de::EnumAccess<'de> for Checked<'i, 'a, A> {
    type Error = A::Error;
    type Variant = Checked<'i, 'a, A::Variant>;

    fn variant_seed<S: DeserializeSeed<'de>>(self, seed: S) -> Result<(S::Value, Self::Variant), A::Error> {
        self.inner.variant_seed(seed).map(|(name, variant)| (name, self.input.wrap(variant)))
    }
}

impl<'de, A: de::VariantAccess<'de>> de::VariantAccess<'de> for Checked<'_, '_, A> {
    type Error = A::Error;

    forward_checked! { tuple_variant(len: usize) struct_variant(fields: Names) }

    fn unit_variant(self) -> Result<(), A::Error> {
        self.inner.unit_variant()
    }

    fn newtype_variant_seed<S: DeserializeSeed<'de>>(self, seed: S) -> Result<S::Value, A::Error> {
        self.inner.newtype_variant_seed(self.input.wrap(seed))
    }
}
