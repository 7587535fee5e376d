//! The records of pending tuples, kept in memory so that a retry does not read the disk.
//!
//! A record is decoded again only when one of its items fails. The result is cached for its other items.

use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use serde_json::Value;

use super::record::{Describer, RecordDecoder, RecordGroup, describe_item};
use crate::Failure;
use crate::api::kit::PendingRanges;

/// The limit on the bytes of pending records. `max_pending` counts only tuples, and one can be 80 MiB.
const MAX_PENDING_BYTES: usize = 128 << 20;

/// The journal record that a pending tuple was decoded from.
struct LocatedItem {
    record_number: u64,
    record: Bytes,
    /// The item's index in the record.
    index: usize,
}

pub(crate) struct PendingRecords<T> {
    pub(crate) decoder: Arc<dyn RecordDecoder<T>>,
    groups: PendingRanges<RecordGroup>,
    /// The decoded items, by record number, of the records in `groups` that had a failure. `reload` takes an item out.
    decoded_items: foldhash::HashMap<u64, Vec<Option<T>>>,
    /// The describers, by record number, of the records in `groups` that had a dead letter.
    describers: foldhash::HashMap<u64, Describer>,
    byte_count: usize,
}

impl<T: 'static> PendingRecords<T> {
    pub(crate) fn new(decoder: Arc<dyn RecordDecoder<T>>) -> Self {
        let (groups, decoded_items, describers) = Default::default();
        Self { decoder, groups, decoded_items, describers, byte_count: 0 }
    }

    pub(crate) fn is_full(&self) -> bool {
        self.byte_count >= MAX_PENDING_BYTES
    }

    /// Whether a group whose first tuple id is below `id` has tuples that are neither acked nor failed.
    pub(super) fn has_id_below(&self, id: u64) -> bool {
        self.groups.iter().next().is_some_and(|group| group.get_ids().start < id)
    }

    /// Keeps `records` until every tuple in `ids` has been acked or failed.
    pub(crate) fn insert(&mut self, ids: Range<u64>, records: RecordGroup) {
        if !ids.is_empty() {
            self.byte_count += records.byte_count;
            self.groups.insert(ids, records);
        }
    }

    pub(crate) fn settle(&mut self, ids: Range<u64>) {
        let mut cached_numbers = Vec::new();
        self.groups.settle(ids, |group| {
            self.byte_count -= group.value.byte_count;
            if !self.decoded_items.is_empty() || !self.describers.is_empty() {
                let is_cached = |n: &u64| self.decoded_items.contains_key(n) || self.describers.contains_key(n);
                cached_numbers.extend(group.value.get_numbers().filter(is_cached));
            }
        });
        for number in cached_numbers {
            // A replay splits a large record over several groups. Record numbers never decrease as ids increase.
            let mut numbers = self.groups.iter().map(|group| group.value.get_numbers());
            if !numbers.find(|numbers| numbers.end > number).is_some_and(|numbers| numbers.contains(&number)) {
                self.decoded_items.remove(&number);
                self.describers.remove(&number);
            }
        }
    }

    fn locate_item(&self, id: u64) -> Option<LocatedItem> {
        let group = self.groups.get(id)?;
        let offset = (id - group.get_ids().start) as usize;
        let records = &group.value;
        let span_index = records.spans.partition_point(|span| span.end_index <= offset);
        let record = records.bytes.slice(records.spans.get(span_index)?.bytes.clone());
        let index = match span_index.checked_sub(1) {
            Some(previous) => offset - records.spans[previous].end_index,
            None => offset + records.first_index,
        };
        Some(LocatedItem { record_number: records.first_number + span_index as u64, record, index })
    }

    /// Returns a new copy of the tuple `id` for a retry. `None` if its record is not retained or no longer decodes, in
    /// which case the tuple becomes a dead letter.
    pub(crate) fn reload(&mut self, id: u64) -> Option<T> {
        let LocatedItem { record_number, record, index } = self.locate_item(id)?;
        let items = self.decoded_items.entry(record_number).or_default();
        if items.get(index).is_none_or(Option::is_none) {
            let decoded = self.decoder.decode(&record).and_then(|items| match items.len() {
                count if count <= index => Err(format!("it now has {count} items")),
                _ => Ok(items),
            });
            let warn = |cause| log::warn!("item {index} is not retried, because its record no longer decodes: {cause}");
            *items = decoded.map_err(warn).ok()?.into_iter().map(Some).collect();
        }
        items[index].take()
    }

    /// The data of a dead letter for the tuple `id`, if its record is retained.
    pub(crate) fn describe(&mut self, id: u64, failure: &Failure) -> Option<Value> {
        let LocatedItem { record_number, record, index } = self.locate_item(id)?;
        let describer = self.describers.entry(record_number).or_insert_with(|| self.decoder.create_describer(&record));
        Some(describe_item(record_number, Some(index), &failure.to_string(), describer(&record, Some(index))))
    }
}
