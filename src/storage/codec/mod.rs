//! The serialization of state: MessagePack, with named fields and variants.
//!
//! MessagePack has a single `nil` for `None`, `Some(None)` and `Some(())`, and serde ignores unknown fields. Either
//! would silently change saved state, so the writer encodes nested options distinctly, and the reader wraps `rmp_serde`
//! to detect skipped fields.

mod read;
mod write;

use std::io::{self, Write};

pub(super) use read::Input;
use rmp_serde::config::{DefaultConfig, HumanReadableConfig};
use rmp_serde::decode::ReadReader;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::Outcome;

/// Appends `value` to `bytes`.
#[inline]
pub(crate) fn encode<V: Serialize + ?Sized>(bytes: &mut Vec<u8>, value: &V) -> Outcome {
    Ok(value.serialize(write::Writer::new(bytes))?)
}

/// Decodes one value from the front of `bytes`. Fails if the data has a field that `V` lacks.
pub(crate) fn decode<V: Serialize + DeserializeOwned>(bytes: &mut &[u8]) -> Outcome<V> {
    Decoder::new(&Input::default()).decode(bytes)
}

/// Returns whether `value` encodes to at most about `max_bytes`. Encoding stops at that size.
pub(crate) fn is_encoded_size_within<V: Serialize>(value: &V, max_bytes: usize) -> bool {
    struct ByteBudget(usize);

    impl Write for ByteBudget {
        fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
            self.0 = self.0.checked_sub(bytes.len()).ok_or(io::ErrorKind::StorageFull)?;
            Ok(bytes.len())
        }

        fn flush(&mut self) -> io::Result<()> {
            Ok(())
        }
    }

    rmp_serde::encode::write(&mut ByteBudget(max_bytes), value).is_ok()
}

/// A reusable decoder. Creating one allocates.
pub(super) struct Decoder<'i, 'a> {
    input: &'i Input<'a>,
    from: rmp_serde::Deserializer<ReadReader<&'i Input<'a>>, HumanReadableConfig<DefaultConfig>>,
}

impl<'i, 'a> Decoder<'i, 'a> {
    pub(super) fn new(input: &'i Input<'a>) -> Self {
        // Serde buffers untagged and flattened values, and always reads those back as human-readable.
        let mut from = rmp_serde::Deserializer::new(input).with_human_readable();
        // The writer has no depth limit, so the reader must accept deep nesting too.
        from.set_max_depth(u16::MAX.into());
        Self { input, from }
    }

    /// See [`decode`].
    #[inline]
    pub(super) fn decode<V: Serialize + DeserializeOwned>(&mut self, bytes: &mut &'a [u8]) -> Outcome<V> {
        self.input.rest.set(bytes);
        let value = V::deserialize(self.input.wrap(&mut self.from))?;
        *bytes = self.input.rest.get();
        let skipped = self.input.skipped.take();
        if !skipped.is_empty() {
            check_skipped(&value, &skipped)?;
        }
        Ok(value)
    }
}

/// Fails if the decoder skipped a field that the type of `value` lacks. A skipped field that `value` serializes again,
/// such as an enum tag, is accepted.
#[cold]
fn check_skipped(value: &impl Serialize, fields: &[&[u8]]) -> Outcome {
    let mut reencoded = Vec::new();
    encode(&mut reencoded, value)?;
    let is_written = |field: &[u8]| reencoded.windows(field.len().max(1)).any(|bytes| bytes == field);
    match fields.iter().find(|field| !is_written(field)) {
        Some(field) => {
            let name = rmp_serde::from_slice(field).unwrap_or("?");
            Err(format!("it has no field `{name}`").into())
        }
        None => Ok(()),
    }
}
