//! The unacked batches of a spout's process: flow control, and the mapping of Storm's acks and fails to single tuples.
//!
//! Storm acks or fails a batch as a whole. A failed batch is resent in slices, recursively, until single tuples fail.
//! Only those fail in the engine, so one bad tuple causes no retry or error for the rest of its batch.

use std::collections::{HashMap, VecDeque};
use std::ops::Range;
use std::time::{Duration, Instant};

use super::encoded_batch::{BatchSlice, EncodedBatch, MAX_BATCH_TUPLES, PayloadInfo, skip_value};
use super::outbox::OutboxState;
use super::protocol::{Command, Emit};
use crate::Failure;
use crate::api::kit::{PendingRange, PendingRanges};

/// The number of slices that a failed batch or slice is split into.
const SPLIT_FACTOR: u64 = 32;

/// A batch, from its first transmission until all of its tuples are acked or failed.
struct PendingBatch {
    batch: EncodedBatch,
    sender: usize,
    target: usize,
}

/// A whole batch or a range of it, sent as one Storm tuple.
struct Slice {
    tuple_ids: Range<u64>,
    bytes: Range<usize>,
    attempt: u32,
}

struct SentSlice {
    slice: Slice,
    sent_at: Instant,
}

#[derive(Default)]
pub(super) struct InFlightBatches {
    max_pending: usize,
    timeout: Duration,
    /// The congestion window: the maximum number of tuples in flight. `None` if a downstream stage holds its acks, in
    /// which case only the spout's max pending applies.
    ///
    /// As in TCP slow start, the window doubles with each round trip while ack latency is low, so that slow bolts
    /// receive no more than they can process within `timeout`.
    window: Option<usize>,
    /// The total number of tuples in `batches`.
    tuple_count: usize,
    next_tuple_id: u64,
    next_message_id: u64,
    /// Keyed by tuple id. The id of a batch is that of its first tuple.
    batches: PendingRanges<PendingBatch>,
    /// Keyed by Storm's message id.
    in_flight: HashMap<u64, SentSlice>,
    resend_queue: VecDeque<Slice>,
    /// The round-robin index of the sender to poll first.
    next_sender: usize,
    /// The total number of tuples resent.
    pub(super) resent_count: u64,
}

impl InFlightBatches {
    pub(super) fn new(max_pending: usize, timeout: Duration, holds_acks: bool) -> Self {
        Self { max_pending, timeout, window: (!holds_acks).then_some(0), ..Self::default() }
    }

    /// The congestion window, raised to at least four tuples for each of the `targets` receiving tasks.
    fn get_window(&self, targets: usize) -> usize {
        self.window.map_or(usize::MAX, |window| window.max(4 * targets))
    }

    /// The batch size at which the congestion window holds four batches for each of the `targets` receiving tasks.
    pub(super) fn get_batch_size(&self, targets: usize) -> usize {
        (self.get_window(targets) / (4 * targets.max(1))).clamp(1, MAX_BATCH_TUPLES)
    }

    /// Emits the slices of failed batches, then new batches, until `max_pending` Storm tuples are in flight. A new
    /// batch also needs room in the congestion window.
    pub(super) fn send_batches(&mut self, state: &mut OutboxState, now: Instant) {
        let targets = state.senders.iter().map(|sender| sender.target_count()).sum();
        let (window, size) = (self.get_window(targets), self.get_batch_size(targets));
        self.window = self.window.and(Some(window));
        state.batch_size = Some(size);
        while self.in_flight.len() < self.max_pending {
            let resend = self.resend_queue.pop_front();
            let Some(slice) =
                resend.or_else(|| (self.tuple_count < window).then(|| self.start_batch(state, size, now))?)
            else {
                return;
            };
            let range = self.batches.get(slice.tuple_ids.start).expect("a slice belongs to a pending batch");
            let (PendingBatch { batch, sender, target }, batch_id) = (&range.value, range.get_ids().start);
            let indexes = slice.get_indexes(batch_id);
            let location = Some(BatchSlice { batch_id, offset: indexes.start });
            let payload =
                PayloadInfo { tuple_count: indexes.len(), attempt: slice.attempt, tracked: true, slice: location };
            let emit = state.senders[*sender].build_emit(*target, payload, &batch.bytes[slice.bytes.clone()], now);
            state.commands.push(Command::Emit(Emit { id: Some(self.next_message_id.to_string()), ..emit }));
            self.in_flight.insert(self.next_message_id, SentSlice { slice, sent_at: now });
            self.next_message_id += 1;
        }
    }

    /// Takes the next batch that is due from the senders, and returns the slice that covers all of it.
    fn start_batch(&mut self, state: &mut OutboxState, size: usize, now: Instant) -> Option<Slice> {
        let mut round_robin = (self.next_sender..state.senders.len()).chain(0..self.next_sender);
        let (sender, (target, batch)) =
            round_robin.find_map(|sender| Some((sender, state.senders[sender].pop(size, now)?)))?;
        self.next_sender = sender + 1;
        self.tuple_count += batch.tuple_count();
        *state.senders[sender].in_flight_mut(target) += batch.tuple_count();
        let tuple_ids = self.next_tuple_id..self.next_tuple_id + batch.tuple_count() as u64;
        self.next_tuple_id = tuple_ids.end;
        let slice = Slice { tuple_ids: tuple_ids.clone(), bytes: 0..batch.bytes.len(), attempt: batch.attempt };
        self.batches.insert(tuple_ids, PendingBatch { batch, sender, target });
        Some(slice)
    }

    /// Handles Storm's ack or fail of the Storm tuple `id`.
    pub(super) fn handle_result(&mut self, id: &str, acked: bool, state: &mut OutboxState, now: Instant) {
        let Some(SentSlice { slice, sent_at }) = id.parse().ok().and_then(|id| self.in_flight.remove(&id)) else {
            return;
        };
        let tuple_count = slice.tuple_ids.end - slice.tuple_ids.start;
        self.adjust_window(tuple_count as usize, now - sent_at);
        let Some(range) = self.batches.get(slice.tuple_ids.start) else { return };
        let (batch, sender) = (&range.value.batch, &mut state.senders[range.value.sender]);
        // Storm reports no reason for a failure, so infer a timeout from the latency.
        let timed_out = now - sent_at >= self.timeout.mul_f64(0.95);
        if !acked && !timed_out && tuple_count > 1 {
            self.resent_count += tuple_count;
            return self.resend_queue.extend(slice.split(&batch.bytes));
        } else if !acked {
            let failure = match timed_out {
                true => Failure::timeout(self.timeout),
                false => Failure::new(&sender.target_stage, "failed here or downstream; see the worker's log".into()),
            };
            let untracked = batch.fail(slice.get_indexes(range.get_ids().start), &failure);
            sender.metrics.record_loss(untracked as u64, &failure);
        }
        self.batches.settle(slice.tuple_ids, |PendingRange { value: PendingBatch { batch, target, .. }, .. }| {
            self.tuple_count -= batch.tuple_count();
            *sender.in_flight_mut(target) -= batch.tuple_count();
            batch.release();
        });
    }

    /// Updates the congestion window after Storm's result for `tuple_count` tuples: shrinks it after a high `latency`,
    /// or else grows it if at least half of it is in use.
    fn adjust_window(&mut self, tuple_count: usize, latency: Duration) {
        let Some(window) = &mut self.window else { return };
        if latency > (self.timeout / 8).min(Duration::from_secs(1)) {
            *window = window.saturating_sub(tuple_count.div_ceil(2));
        } else if self.tuple_count >= *window / 2 {
            *window += tuple_count;
        }
    }
}

impl Slice {
    /// Returns the indexes of its tuples in the batch `batch_id`.
    fn get_indexes(&self, batch_id: u64) -> Range<usize> {
        (self.tuple_ids.start - batch_id) as usize..(self.tuple_ids.end - batch_id) as usize
    }

    fn split<'a>(&'a self, batch_bytes: &'a [u8]) -> impl Iterator<Item = Self> + 'a {
        let Range { start: start_id, end: end_id } = self.tuple_ids;
        let (step, mut rest) = ((end_id - start_id).div_ceil(SPLIT_FACTOR), &batch_bytes[self.bytes.clone()]);
        (start_id..end_id).step_by(step as usize).map(move |first_id| {
            let (tuple_ids, start) = (first_id..end_id.min(first_id + step), self.bytes.end - rest.len());
            tuple_ids.clone().for_each(|_| skip_value(&mut rest));
            Self { tuple_ids, bytes: start..self.bytes.end - rest.len(), attempt: self.attempt.saturating_add(1) }
        })
    }
}
