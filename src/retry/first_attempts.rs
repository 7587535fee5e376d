//! A retry point's fast path: copies of whole batches on their first attempt.
//!
//! A batch is kept until it and all earlier ones have settled, because a failure may require resending newer outputs.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use foldhash::HashSet;

use super::key_queue::OutputState;
use super::outputs::TrackedOutput;
use crate::ack::{OutputId, RootDetails, Span};
use crate::base::copier::Copier;
use crate::base::retry_policy::RetryPolicy;

struct SentBatch<T> {
    first_sequence: u64,
    copies: Vec<T>,
    /// The state of each output: `InFlight`, `Held` or `Delivered`, or `None` once it has moved to `TrackedOutputs`.
    states: Vec<Option<OutputState>>,
    details: Arc<RootDetails>,
    unsettled_count: usize,
}

pub(super) struct FirstAttempts<T> {
    batches: VecDeque<SentBatch<T>>,
    copier: Copier<T>,
    copy_count: usize,
    /// The emptied `copies` of the last batch that was dropped, kept to reuse its allocation.
    spare_copies: Vec<T>,
}

impl<T> FirstAttempts<T> {
    pub(super) fn new(copier: Copier<T>) -> Self {
        Self { batches: VecDeque::new(), copier, copy_count: 0, spare_copies: Vec::new() }
    }

    pub(super) fn get_copy_count(&self) -> usize {
        self.copy_count
    }

    /// Returns the first sequence number of the oldest batch with an unsettled output.
    pub(super) fn get_first_unsettled(&self) -> Option<u64> {
        self.batches.iter().find(|batch| batch.unsettled_count > 0).map(|batch| batch.first_sequence)
    }

    pub(super) fn push(&mut self, first_sequence: u64, items: &[T], details: Arc<RootDetails>) {
        let mut copies = std::mem::take(&mut self.spare_copies);
        (self.copier.extend_from_slice)(&mut copies, items);
        let states = vec![Some(OutputState::InFlight); items.len()];
        self.copy_count += items.len();
        self.batches.push_back(SentBatch { first_sequence, copies, states, details, unsettled_count: items.len() });
    }

    /// Marks the outputs numbered `sequences` as delivered. Returns their ids, or an empty slice if they have no
    /// ordering keys. They must all be in one batch, and none may have been removed by [`extract`](Self::extract).
    pub(super) fn ack(&mut self, sequences: Range<u64>) -> &[OutputId] {
        let Some((batch, first)) = self.find(sequences.start) else { return &[] };
        let indexes = first..first + (sequences.end - sequences.start) as usize;
        batch.states[indexes.clone()].fill(Some(OutputState::Delivered));
        batch.settle(indexes.len());
        batch.details.outputs.get(indexes).unwrap_or_default()
    }

    pub(super) fn mark_held(&mut self, sequence: u64) {
        if let Some((batch, index)) = self.find(sequence) {
            batch.states[index] = Some(OutputState::Held);
        }
    }

    pub(super) fn get_key(&mut self, sequence: u64) -> Option<u64> {
        self.find(sequence).and_then(|(batch, index)| Some(batch.details.outputs.get(index)?.key))
    }

    /// Returns the sequence number of each output with one of `keys`, in ascending order.
    pub(super) fn find_by_keys(&self, keys: &HashSet<u64>) -> Vec<u64> {
        let outputs = self.batches.iter().flat_map(|batch| &batch.details.outputs);
        outputs.filter(|output| keys.contains(&output.key)).map(|output| output.sequence).collect()
    }

    /// Removes output `sequence` from the fast path, and returns it. Returns `None` if it was already removed.
    pub(super) fn extract(&mut self, sequence: u64, policy: Option<RetryPolicy>) -> Option<TrackedOutput<T>> {
        let clone_one = self.copier.clone_one;
        let (batch, index) = self.find(sequence)?;
        let state = batch.states[index].take()?;
        let mut parent = None;
        if state != OutputState::Delivered {
            parent = batch.details.parents.lock().get_token(index).map(|(token, slot)| token.derive(Span::of(slot)));
            batch.settle(1);
        }
        let key = batch.details.outputs.get(index).map(|output| output.key);
        Some(TrackedOutput { state, ..TrackedOutput::new(clone_one(&batch.copies[index]), key, parent, policy) })
    }

    /// Drops settled batches from the front of the queue.
    pub(super) fn trim(&mut self) {
        while self.batches.front().is_some_and(|batch| batch.unsettled_count == 0) {
            self.spare_copies = self.batches.pop_front().map(|batch| batch.copies).unwrap_or_default();
            self.copy_count -= self.spare_copies.len();
            self.spare_copies.clear();
        }
    }

    fn find(&mut self, sequence: u64) -> Option<(&mut SentBatch<T>, usize)> {
        let position = self.batches.partition_point(|batch| batch.first_sequence <= sequence).checked_sub(1)?;
        let batch = &mut self.batches[position];
        let index = (sequence - batch.first_sequence) as usize;
        (index < batch.copies.len()).then_some((batch, index))
    }
}

impl<T> SentBatch<T> {
    fn settle(&mut self, count: usize) {
        self.unsettled_count -= count;
        if self.unsettled_count == 0 {
            self.details.parents.lock().release();
        }
    }
}
