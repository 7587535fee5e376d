//! A MessagePack serializer whose output equals that of `rmp_serde`, except for a `nil` inside `Some`. It is several
//! times faster. That matters because workers serialize state between batches, which is a checkpoint's cost to them.

use rmp::Marker::{
    self, Array16, Array32, Bin8, Bin16, Bin32, FixArray, FixMap, FixStr, Map16, Map32, Str8, Str16, Str32,
};
use serde::de::value::Error;
use serde::ser::{self, Error as _, Serialize, Serializer};

/// The MessagePack extension type whose one data byte is the number of `Some`s around a `nil`.
pub(super) const NESTED_SOME_EXTENSION: i8 = 1;

type WriteResult = Result<(), Error>;
type Name = &'static str;

/// Serializes one value, appending to `bytes`.
pub(super) struct Writer<'a> {
    bytes: &'a mut Vec<u8>,
    /// The number of `Some`s directly around the value.
    some_depth: u8,
}

/// The markers of a length-prefixed type.
#[derive(Clone, Copy)]
struct LengthMarkers {
    /// A length below this is added to the `fixed` marker.
    fixed_limit: usize,
    fixed: Marker,
    /// The marker for a 1-byte length, if the type has one.
    len8: Option<Marker>,
    len16: Marker,
    len32: Marker,
}

const ARRAY: LengthMarkers =
    LengthMarkers { fixed_limit: 16, fixed: FixArray(0), len8: None, len16: Array16, len32: Array32 };
const MAP: LengthMarkers = LengthMarkers { fixed_limit: 16, fixed: FixMap(0), len8: None, len16: Map16, len32: Map32 };
const TEXT: LengthMarkers =
    LengthMarkers { fixed_limit: 32, fixed: FixStr(0), len8: Some(Str8), len16: Str16, len32: Str32 };
const BINARY: LengthMarkers =
    LengthMarkers { fixed_limit: 0, fixed: Bin8, len8: Some(Bin8), len16: Bin16, len32: Bin32 };

impl<'a> Writer<'a> {
    #[inline(always)]
    pub(super) fn new(bytes: &'a mut Vec<u8>) -> Self {
        Self { bytes, some_depth: 0 }
    }

    #[inline(always)]
    fn put(&mut self, marker: u8, payload: &[u8]) -> WriteResult {
        self.bytes.push(marker);
        self.bytes.extend_from_slice(payload);
        Ok(())
    }

    /// Writes the integer `bits`. Its payload has 0, 1, 2, 4 or 8 bytes if its magnitude `size` reaches 0, 1, 2, 3 or 4
    /// of `limits`. With no payload, the marker is the value itself; the other four widths use consecutive markers from
    /// `first`. The code is branch-free because sizes are unpredictable.
    #[inline(always)]
    fn put_integer(mut self, bits: u64, size: u64, limits: [u64; 4], first: u8) -> WriteResult {
        let class: u8 = limits.iter().map(|&limit| u8::from(size >= limit)).sum();
        let (marker, width) =
            (std::hint::select_unpredictable(class == 0, bits as u8, first + class - 1), 1 << class >> 1);
        let end = self.bytes.len() + 1 + width as usize;
        self.put(marker, &bits.rotate_right(8 * width).to_be_bytes())?;
        self.bytes.truncate(end);
        Ok(())
    }

    #[inline(always)]
    fn put_header(&mut self, markers: LengthMarkers, len: usize) -> WriteResult {
        if len < markers.fixed_limit {
            self.put(markers.fixed.to_u8() + len as u8, &[])
        } else {
            self.put_long_header(markers, len)
        }
    }

    fn put_long_header(&mut self, markers: LengthMarkers, len: usize) -> WriteResult {
        match (markers.len8, u8::try_from(len), u16::try_from(len), u32::try_from(len)) {
            (Some(marker), Ok(len), ..) => self.put(marker.to_u8(), &[len]),
            (.., Ok(len), _) => self.put(markers.len16.to_u8(), &len.to_be_bytes()),
            (.., Ok(len)) => self.put(markers.len32.to_u8(), &len.to_be_bytes()),
            _ => Err(Error::custom(format_args!("a value has length {len}; the maximum is {}", u32::MAX))),
        }
    }

    #[inline(always)]
    fn put_string(&mut self, markers: LengthMarkers, bytes: &[u8]) -> WriteResult {
        self.put_header(markers, bytes.len()).map(|()| self.bytes.extend_from_slice(bytes))
    }

    /// Starts a one-entry map from the variant's `name` to its content.
    #[inline(always)]
    fn put_variant(mut self, name: Name) -> Result<Self, Error> {
        self.put_header(MAP, 1)?;
        self.put_string(TEXT, name.as_bytes()).map(|()| Self::new(self.bytes))
    }

    #[inline(always)]
    fn begin_compound(mut self, markers: LengthMarkers, declared_len: usize) -> Result<Compound<'a>, Error> {
        let start = self.bytes.len();
        self.put_header(markers, declared_len)?;
        Ok(Compound { header: start..self.bytes.len(), bytes: self.bytes, markers, declared_len, len: 0 })
    }
}

macro_rules! methods {
    ($($method:ident($self:pat, $($argument:tt: $type:ty),*) -> $result:ty $body:block)*) => {$(
        #[inline(always)]
        fn $method(self, $($argument: $type),*) -> Result<$result, Error> {
            let $self = self;
            $body
        }
    )*};
}

impl<'a> Serializer for Writer<'a> {
    type Ok = ();
    type Error = Error;
    type SerializeSeq = Compound<'a>;
    type SerializeTuple = Compound<'a>;
    type SerializeTupleStruct = Compound<'a>;
    type SerializeTupleVariant = Compound<'a>;
    type SerializeMap = Compound<'a>;
    type SerializeStruct = Compound<'a>;
    type SerializeStructVariant = Compound<'a>;

    methods! {
        serialize_bool(mut to, value: bool) -> () { to.put(Marker::False.to_u8() + u8::from(value), &[]) }
        serialize_u8(to, n: u8) -> () { to.serialize_u64(n.into()) }
        serialize_u16(to, n: u16) -> () { to.serialize_u64(n.into()) }
        serialize_u32(to, n: u32) -> () { to.serialize_u64(n.into()) }
        serialize_u64(to, n: u64) -> () { to.put_integer(n, n, [1 << 7, 1 << 8, 1 << 16, 1 << 32], Marker::U8.to_u8()) }
        serialize_u128(to, n: u128) -> () { to.serialize_bytes(&n.to_be_bytes()) }
        serialize_i8(to, n: i8) -> () { to.serialize_i64(n.into()) }
        serialize_i16(to, n: i16) -> () { to.serialize_i64(n.into()) }
        serialize_i32(to, n: i32) -> () { to.serialize_i64(n.into()) }
        serialize_i64(to, n: i64) -> () {
            let bits = n as u64;
            if n >= 0 {
                return to.serialize_u64(bits);
            }
            to.put_integer(bits, !bits, [1 << 5, 1 << 7, 1 << 15, 1 << 31], Marker::I8.to_u8())
        }
        serialize_i128(to, n: i128) -> () { to.serialize_bytes(&n.to_be_bytes()) }
        serialize_f32(mut to, n: f32) -> () { to.put(Marker::F32.to_u8(), &n.to_be_bytes()) }
        serialize_f64(mut to, n: f64) -> () { to.put(Marker::F64.to_u8(), &n.to_be_bytes()) }
        serialize_char(to, value: char) -> () { to.serialize_str(value.encode_utf8(&mut [0; 4])) }
        serialize_str(mut to, text: &str) -> () { to.put_string(TEXT, text.as_bytes()) }
        serialize_bytes(mut to, bytes: &[u8]) -> () { to.put_string(BINARY, bytes) }

        serialize_none(mut to,) -> () {
            match to.some_depth {
                0 => to.put(Marker::Null.to_u8(), &[]),
                depth => to.put(Marker::FixExt1.to_u8(), &[NESTED_SOME_EXTENSION as u8, depth]),
            }
        }
        serialize_unit(to,) -> () { to.serialize_none() }
        // A unit struct is written as `nil`, which is what serde expects inside an untagged or flattened value.
        serialize_unit_struct(to, _: Name) -> () { to.serialize_none() }
        serialize_unit_variant(to, _: Name, _: u32, name: Name) -> () { to.serialize_str(name) }

        serialize_seq(to, len: Option<usize>) -> Compound<'a> { to.begin_compound(ARRAY, len.unwrap_or(0)) }
        serialize_tuple(to, len: usize) -> Compound<'a> { to.begin_compound(ARRAY, len) }
        serialize_tuple_struct(to, _: Name, len: usize) -> Compound<'a> { to.begin_compound(ARRAY, len) }
        serialize_tuple_variant(to, _: Name, _: u32, name: Name, len: usize) -> Compound<'a> {
            to.put_variant(name)?.begin_compound(ARRAY, len)
        }
        serialize_map(to, len: Option<usize>) -> Compound<'a> { to.begin_compound(MAP, len.unwrap_or(0)) }
        serialize_struct(to, _: Name, len: usize) -> Compound<'a> { to.begin_compound(MAP, len) }
        serialize_struct_variant(to, _: Name, _: u32, name: Name, len: usize) -> Compound<'a> {
            to.put_variant(name)?.begin_compound(MAP, len)
        }
    }

    #[inline(always)]
    fn serialize_some<T: Serialize + ?Sized>(self, value: &T) -> WriteResult {
        let too_deep = || Error::custom("`Option`s are nested directly more than 255 deep");
        value.serialize(Self { some_depth: self.some_depth.checked_add(1).ok_or_else(too_deep)?, ..self })
    }

    #[inline(always)]
    fn serialize_newtype_struct<T: Serialize + ?Sized>(self, _: Name, value: &T) -> WriteResult {
        value.serialize(self)
    }

    #[inline(always)]
    fn serialize_newtype_variant<T: Serialize + ?Sized>(self, _: Name, _: u32, name: Name, value: &T) -> WriteResult {
        value.serialize(self.put_variant(name)?)
    }
}

/// An array or a map that is being written.
pub(super) struct Compound<'a> {
    bytes: &'a mut Vec<u8>,
    markers: LengthMarkers,
    /// The header's range in `bytes`. `declared_len` is the element count that the header holds.
    header: std::ops::Range<usize>,
    declared_len: usize,
    len: usize,
}

impl Compound<'_> {
    /// Corrects the header of a value whose length was unknown in advance.
    #[cold]
    fn rewrite_header(self) -> WriteResult {
        let mut header = Vec::new();
        Writer::new(&mut header).put_header(self.markers, self.len)?;
        self.bytes.splice(self.header, header);
        Ok(())
    }
}

macro_rules! compound_impls {
    ($($part:ident { $($method:ident($($name:ident)?) += $count:literal),+ })*) => {$(
        impl ser::$part for Compound<'_> {
            type Ok = ();
            type Error = Error;

            $(#[inline(always)]
            fn $method<T: Serialize + ?Sized>(&mut self, $($name: Name,)? value: &T) -> WriteResult {
                self.len += $count;
                $(Writer::new(self.bytes).serialize_str($name)?;)?
                value.serialize(Writer::new(self.bytes))
            })+

            #[inline(always)]
            fn end(self) -> WriteResult {
                if self.len == self.declared_len { Ok(()) } else { self.rewrite_header() }
            }
        }
    )*};
}

compound_impls! {
    SerializeSeq { serialize_element() += 1 }
    SerializeTuple { serialize_element() += 1 }
    SerializeTupleStruct { serialize_field() += 1 }
    SerializeTupleVariant { serialize_field() += 1 }
    SerializeMap { serialize_key() += 1, serialize_value() += 0 }
    SerializeStruct { serialize_field(name) += 1 }
    SerializeStructVariant { serialize_field(name) += 1 }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;
    use std::ffi::CString;

    use serde::Serialize;

    use crate::storage::codec::encode;

    fn matches_rmp_encoding(value: impl Serialize) -> bool {
        let (mut actual, mut expected) = (vec![7], vec![7]);
        encode(&mut actual, &value).unwrap();
        value
            .serialize(&mut rmp_serde::Serializer::new(&mut expected).with_struct_map().with_human_readable())
            .unwrap();
        actual == expected
    }

    #[test]
    fn integers_match_rmp_at_width_boundaries() {
        for n in (0..=64).flat_map(|bits| [-1, 0, 1].map(|step| (1i128 << bits) + step)).flat_map(|n| [n, -n]) {
            assert!(matches_rmp_encoding((n as u8, n as u16, n as u32, n as u64, n as u128)), "{n}");
            assert!(matches_rmp_encoding((n as i8, n as i16, n as i32, n as i64, n, n as f32, n as f64)), "{n}");
        }
    }

    #[test]
    fn all_value_types_match_rmp_at_length_boundaries() {
        #[derive(Serialize)]
        enum Variant {
            Unit,
            Newtype(Option<char>),
            Tuple(bool, bool),
            Struct { empty: () },
        }

        /// Flattening makes it a map of unknown length.
        #[derive(Serialize)]
        struct Flat {
            variants: [Variant; 4],
            #[serde(flatten)]
            more: BTreeMap<String, Pair>,
        }

        #[derive(Serialize)]
        struct Pair(usize, Option<u8>);

        for len in [0, 1, 14, 15, 16, 31, 32, 255, 256, 65_534, 65_535, 65_536] {
            let variants = [
                Variant::Unit,
                Variant::Newtype(Some('é')),
                Variant::Tuple(true, false),
                Variant::Struct { empty: () },
            ];
            let flat = Flat { variants, more: (0..len).map(|n| (n.to_string(), Pair(n, None))).collect() };
            let text = "x".repeat(len);
            assert!(
                matches_rmp_encoding((&flat, &flat.more, vec![1; len], &text, CString::new(&*text).unwrap())),
                "{len}"
            );
        }
    }
}
