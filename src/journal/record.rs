//! Records in memory, the ids of their items, and the decoder that a source provides for them.

use std::ops::Range;

use bytes::Bytes;
use serde_json::{Value, json};

use super::key::IdempotencyKey;
use crate::Outcome;
use crate::error::catch_panic;

/// A record's number, and an item's index in that record. Checkpoints and the poison-item file store this pair.
pub(super) type ItemId = (u64, u64);

/// The item index that refers to all items of a record that does not decode.
pub(super) const WHOLE_RECORD: u64 = u64::MAX;

/// Returns the `request` field of a dead letter, given a record and the index of the failed item in it. An index of
/// `None` stands for all items.
pub type Describer = Box<dyn FnMut(&[u8], Option<usize>) -> Value + Send>;

/// Decodes the records of one source. A function from a record to one item implements it.
pub trait RecordDecoder<T>: Send + Sync + 'static {
    /// Returns the items of `record`, or the reason why it is invalid. A retry or a replay must get the same items.
    fn decode(&self, record: &[u8]) -> Result<Vec<T>, String>;

    /// Creates the [`Describer`] for `record`, at its first dead letter. The default one puts the record in `body`, or
    /// in `body_hex` if it is not UTF-8.
    fn create_describer(&self, _record: &[u8]) -> Describer {
        Box::new(|record, _| match str::from_utf8(record) {
            Ok(text) => json!({ "body": text }),
            Err(_) => json!({ "body_hex": hex::encode(record) }),
        })
    }

    /// Returns the items to redeliver for the dead letter that has `data`. The default implementation reads the `body`
    /// or `body_hex` that the default [`create_describer`](Self::create_describer) writes.
    fn decode_dead_letter(&self, data: &Value) -> Outcome<Vec<T>> {
        let record = match (data["request"]["body"].as_str(), data["request"]["body_hex"].as_str()) {
            (Some(text), _) => text.into(),
            (None, Some(digits)) => hex::decode(digits)?,
            (None, None) => return Err("the dead letter has neither `request.body` nor `request.body_hex`".into()),
        };
        let mut items = self.decode(&record)?;
        // The other items of the record have been processed, or have dead letters of their own.
        let Some(index) = data["failed"][0]["item"].as_u64() else { return Ok(items) };
        let item = items.drain(..).nth(index as usize).ok_or_else(|| format!("the record has no item {index}"))?;
        Ok(vec![item])
    }
}

impl<T, F: Fn(&[u8]) -> Outcome<T> + Send + Sync + 'static> RecordDecoder<T> for F {
    fn decode(&self, record: &[u8]) -> Result<Vec<T>, String> {
        catch_panic(|| self(record).map(|item| vec![item]).map_err(|error| error.to_string()))?
    }
}

/// Consecutive items of one record.
#[derive(Clone, Debug)]
pub(crate) struct RecordSpan {
    /// The record's range in [`RecordGroup::bytes`].
    pub(super) bytes: Range<usize>,
    /// The index in the group just past the span's last item.
    pub(super) end_index: usize,
}

/// Consecutively numbered records whose items are emitted together.
#[derive(Debug)]
pub(crate) struct RecordGroup {
    pub(super) bytes: Bytes,
    /// One for each record. Empty if the records are not kept for retries, and only `byte_count` is tracked.
    pub(super) spans: Vec<RecordSpan>,
    pub(super) first_number: u64,
    /// The index, within its record, of the group's first item. Every later span starts at its record's first item.
    pub(super) first_index: usize,
    /// The size that counts towards the limit on pending records.
    pub(super) byte_count: usize,
}

impl RecordGroup {
    pub(super) fn get_numbers(&self) -> Range<u64> {
        self.first_number..self.first_number + self.spans.len() as u64
    }
}

/// Consecutive records with their decoded items, for [`append_batch`](crate::kit::JournalHandle::append_batch).
///
/// To add a record, extend `bytes` and `items`, and then call [`end_record`](Self::end_record).
#[derive(Debug)]
pub struct RecordBatch<T> {
    /// The records, concatenated.
    pub bytes: Vec<u8>,
    /// The items of all records, in order. They must equal those that the source's [`RecordDecoder`] returns.
    pub items: Vec<T>,
    /// The batch's size in memory, which the caller increases with each record. The spout stops emitting while the
    /// batches of its pending tuples total 128 MiB.
    pub weight_bytes: usize,
    pub(crate) spans: Vec<RecordSpan>,
    /// The key of each record, up to the last that has one.
    pub(super) keys: Vec<Option<IdempotencyKey>>,
}

impl<T> Default for RecordBatch<T> {
    fn default() -> Self {
        Self { bytes: Vec::new(), items: Vec::new(), weight_bytes: 0, spans: Vec::new(), keys: Vec::new() }
    }
}

impl<T> RecordBatch<T> {
    /// Makes one record of the bytes and items added since the last call. The journal drops the record if it already
    /// has one with the idempotency `key`.
    pub fn end_record(&mut self, key: Option<IdempotencyKey>) {
        if key.is_some() {
            self.keys.resize(self.spans.len(), None);
            self.keys.push(key);
        }
        let start = self.spans.last().map_or(0, |span| span.bytes.end);
        self.spans.push(RecordSpan { bytes: start..self.bytes.len(), end_index: self.items.len() });
    }

    /// Splits the batch into its items and its records, which are numbered from `first_number`.
    pub(crate) fn into_parts(self, first_number: u64) -> (Vec<T>, RecordGroup) {
        let Self { bytes, items, weight_bytes, spans, .. } = self;
        (items, RecordGroup { bytes: bytes.into(), spans, first_number, first_index: 0, byte_count: weight_bytes })
    }
}

/// The data of a dead letter for the item at `index` of the record `number`, or with `None` for all of its items.
pub(super) fn describe_item(number: u64, index: Option<usize>, reason: &str, request: Value) -> Value {
    json!({ "record": number, "failed": [{ "item": index, "reason": reason }], "request": request })
}
