//! The sending end of an edge between processes: applies the grouping, and encodes tuples into batches.

use std::sync::Arc;

use serde::Serialize;

use super::encoded_batch::{FULL_BATCH_BYTES, MAX_BATCH_TUPLES, encode};
use super::outbox::Outbox;
use super::sender::Sender;
use crate::ack::{AckToken, RunSlots, Span};
use crate::channel::batch::Batch;
use crate::channel::grouping::{Grouping, Scatter};
use crate::channel::outlet::Outlet;
use crate::cluster::layout::CutEdge;
use crate::metrics::TaskMetrics;
use crate::{BoxError, Context, Outcome};

/// Selects the queue of the [`Sender`] for each tuple.
enum Routing<T> {
    /// Every tuple goes to the queue with this index.
    Fixed(usize),
    /// The grouping's function splits each batch into these buffers, one for each queue.
    PerTuple(Scatter<T>, Vec<Batch<T>>),
}

pub(super) struct RemoteOutput<T> {
    routing: Routing<T>,
    encoder: BatchEncoder,
}

impl<T> RemoteOutput<T> {
    /// Creates one task's output to the stage `target`, and adds its sender to `outbox`.
    pub(super) fn new(
        outbox: Arc<Outbox>,
        cut: &CutEdge,
        target: Arc<str>,
        grouping: Option<Grouping<T>>,
        cx: &Context,
    ) -> Self {
        let (routing, is_shuffled) = match grouping {
            // As between fused stages, each task sends to the target with the same index.
            None if cut.senders == cut.targets => (Routing::Fixed(cx.task_index()), false),
            None | Some(Grouping::Shuffle | Grouping::Local) => (Routing::Fixed(0), true),
            Some(Grouping::Global) => (Routing::Fixed(0), false),
            Some(Grouping::Scatter(scatter)) => {
                (Routing::PerTuple(scatter, (0..cut.targets).map(|_| Batch::default()).collect()), false)
            }
        };
        let sender = outbox.update(|state| {
            state.senders.push(Sender::new(cut.clone(), target, is_shuffled, cx));
            state.senders.len() - 1
        });
        let (metrics, bytes, slots) = (cx.metrics.clone(), Vec::new(), Vec::new());
        Self { routing, encoder: BatchEncoder { outbox, sender, metrics, bytes, slots } }
    }
}

struct BatchEncoder {
    outbox: Arc<Outbox>,
    /// The index of this task's sender in the outbox.
    sender: usize,
    metrics: Arc<TaskMetrics>,
    /// Encoded tuples that are not yet queued.
    bytes: Vec<u8>,
    slots: Vec<u16>,
}

impl BatchEncoder {
    fn encode_batch<T: Serialize>(&mut self, batch: &mut Batch<T>, queue: usize) {
        if batch.items.is_empty() {
            return;
        }
        let size = self.outbox.state.lock().batch_size.unwrap_or(MAX_BATCH_TUPLES);
        for_each_run(batch, |items, slots, token| {
            for (index, item) in items.iter().enumerate() {
                let slot = slots.get(index).copied().unwrap_or(0);
                match encode(item, &mut self.bytes) {
                    Ok(()) => self.slots.push(slot),
                    Err(error) => fail_unencodable(&self.metrics, token, slot, error),
                }
                if self.slots.len() >= size || self.bytes.len() >= FULL_BATCH_BYTES {
                    self.enqueue(queue, token);
                }
            }
            self.enqueue(queue, token);
        });
    }

    fn enqueue(&mut self, queue: usize, token: Option<&AckToken>) {
        if self.slots.is_empty() {
            return;
        }
        let state = &mut *self.outbox.state.lock();
        // A spout's process isolates a failing tuple by resending ever smaller slices, so a bolt's process must not
        // merge replays into larger batches.
        let is_replay = token.is_some_and(|token| token.attempt() > 1);
        let size = state.batch_size.unwrap_or(if is_replay { 0 } else { MAX_BATCH_TUPLES });
        state.senders[self.sender].add(queue, &self.bytes, &self.slots, token, size);
        self.bytes.clear();
        self.bytes.shrink_to(2 * FULL_BATCH_BYTES);
        self.slots.clear();
    }
}

impl<T: Serialize + Send> Outlet<T> for RemoteOutput<T> {
    fn send(&mut self, batch: &mut Batch<T>) -> Outcome {
        let tail = std::mem::take(&mut batch.tail);
        match &mut self.routing {
            Routing::Fixed(queue) => self.encoder.encode_batch(batch, *queue),
            Routing::PerTuple(scatter, buffers) => {
                scatter(batch, buffers)?;
                batch.reset();
                buffers.iter_mut().enumerate().for_each(|(queue, buffer)| self.encoder.encode_batch(buffer, queue));
            }
        }
        self.encoder.outbox.update(|state| state.senders[self.encoder.sender].advance(tail));
        Ok(())
    }

    fn room(&mut self) -> Outcome<usize> {
        let state = &mut *self.encoder.outbox.state.lock();
        Ok(state.senders[self.encoder.sender].poll_capacity(state.batch_size.unwrap_or(MAX_BATCH_TUPLES)))
    }

    fn get_backlog_len(&self) -> usize {
        let state = &mut *self.encoder.outbox.state.lock();
        state.senders[self.encoder.sender].poll_backlog()
    }
}

/// Drains `batch`, calling `send` for each run of tuples that share an ack token. `send` receives the tuples, their
/// slots (the indexes that identify them to the token; empty if untracked) and the token.
///
/// The token is released after the call, so `send` must derive a new one for tuples that remain pending.
pub(super) fn for_each_run<T>(batch: &mut Batch<T>, mut send: impl FnMut(&[T], &[u16], Option<&AckToken>)) {
    let mut items = &batch.items[..];
    while !items.is_empty() {
        let (token, RunSlots { slots, .. }) = batch.lineage.take(items.len()).unwrap_or_default();
        let run;
        (run, items) = items.split_at(if slots.is_empty() { items.len() } else { slots.len() });
        send(run, slots, token.as_ref());
        token.into_iter().for_each(AckToken::release);
    }
    batch.items.clear();
    batch.reset();
}

/// Fails a tuple that cannot be encoded.
#[cold]
pub(super) fn fail_unencodable(metrics: &TaskMetrics, token: Option<&AckToken>, slot: u16, error: BoxError) {
    let failure = crate::Failure::new(&metrics.stage, error);
    metrics.incidents.record(&failure);
    match token {
        Some(token) => token.fail(Some(Span::of(slot)), &failure),
        None => metrics.record_loss(1, &failure),
    }
}
