//! Records which tuples of a failed batch have completed, so that they are skipped when the batch is resent in
//! *slices*: smaller ranges of its tuples.

use std::collections::{HashMap, VecDeque};

use super::encoded_batch::{BatchHeader, BatchSlice};

/// The maximum number of failed batches that a task records. If an older batch is resent, no tuple of it is skipped.
const MAX_BATCHES: usize = 1024;

/// Identifies a spout's batch across all senders.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct BatchKey {
    incarnation: u64,
    batch_id: u64,
}

#[derive(Default)]
pub(super) struct CompletedTuples {
    /// For each failed batch, whether each of its tuples has completed.
    completed: HashMap<BatchKey, Vec<bool>>,
    insertion_order: VecDeque<BatchKey>,
}

impl CompletedTuples {
    /// Returns whether each tuple of the slice with this `header` has completed. Tuples past the end have not.
    pub(super) fn get_flags(&self, header: &BatchHeader) -> &[bool] {
        let Some(BatchSlice { batch_id, offset }) = header.payload.slice else { return &[] };
        let flags = self.completed.get(&BatchKey { incarnation: header.incarnation, batch_id });
        flags.and_then(|flags| flags.get(offset..)).unwrap_or_default()
    }

    /// Marks the tuples of the slice with this `header` as completed, except those at the indexes in `failed`.
    pub(super) fn record(&mut self, header: &BatchHeader, failed: &[usize]) {
        let Some(BatchSlice { batch_id, offset }) = header.payload.slice.filter(|_| !failed.is_empty()) else { return };
        let key = BatchKey { incarnation: header.incarnation, batch_id };
        let completed = self.completed.entry(key).or_insert_with(|| {
            self.insertion_order.push_back(key);
            Vec::new()
        });
        let end = offset + header.payload.tuple_count;
        completed.resize(completed.len().max(end), false);
        completed[offset..end].fill(true);
        failed.iter().for_each(|index| completed[offset + index] = false);
        if self.insertion_order.len() > MAX_BATCHES
            && let Some(oldest) = self.insertion_order.pop_front()
        {
            self.completed.remove(&oldest);
        }
    }
}
