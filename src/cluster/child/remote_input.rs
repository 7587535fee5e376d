//! The receiving end of an edge between processes: a task that decodes batches from Storm, and acks or fails each Storm
//! tuple once all tuples in it have been acked or failed (*settled*).
//!
//! It is not a [`Spout`](crate::Spout), because it must preserve the sender's attempt numbers, watermarks and
//! end-of-stream signals.

use std::ops::Range;
use std::sync::Arc;
use std::task::Poll;
use std::time::{Duration, Instant};

use super::completed_tuples::CompletedTuples;
use super::encoded_batch::{BatchHeader, StreamState, skip_value};
use super::inbox::{Delivery, Inbox};
use super::outbox::{Anchor, Outbox};
use super::protocol::Command;
use crate::ack::{Attempt, Ids, Pending, Settled, TrackingMode};
use crate::api::kit::{PendingRange, PendingRanges};
use crate::base::time::{Clock, WatermarkCombiner};
use crate::channel::batch::{Batch, Signal};
use crate::channel::outlet::Outlet;
use crate::cluster::layout::CutEdge;
use crate::metrics::TaskMetrics;
use crate::task::{Status, Task};
use crate::{Context, Failure, Outcome};

/// The target duration of one step.
const TIME_SLICE: Duration = Duration::from_micros(100);

/// The maximum number of tuples in a decoded batch.
const MAX_BATCH_SIZE: usize = 1024;

/// The queues between the tasks of this process and Storm.
pub(super) struct Transport {
    pub(super) inbox: Inbox,
    pub(super) outbox: Arc<Outbox>,
    /// The cut edges that start or end in this process.
    pub(super) cuts: Vec<CutEdge>,
    /// Whether this process sends tuples to another. If not, a tuple that is acked here is fully processed.
    pub(super) has_remote_output: bool,
}

impl Transport {
    /// Returns the index of the first inbox queue of the incoming edge `cut`, which has one queue for each local
    /// receiving task.
    pub(super) fn get_first_queue(&self, cut: &CutEdge) -> usize {
        let earlier_cuts = self.cuts.iter().filter(|other| other.to == cut.to && other.edge < cut.edge);
        earlier_cuts.map(|other| other.per_process).sum()
    }
}

pub(super) struct RemoteInput<T, D> {
    queue: usize,
    /// Decodes the first tuple in a byte slice, and advances the slice past it even on an error.
    decode: D,
    outlet: Box<dyn Outlet<T>>,
    batch: Batch<T>,
    /// The delivery that is being decoded, and the ids of its remaining tuples.
    current: Option<(Delivery, Range<u64>)>,
    next_id: u64,
    pending: Pending<T>,
    deliveries: PendingDeliveries,
    watermarks: WatermarkCombiner,
    /// Indexed by sending task.
    sender_states: Vec<StreamState>,
    last_signal: Option<Signal>,
}

/// The deliveries (Storm tuples) that contain tuples which are neither acked nor failed yet.
struct PendingDeliveries {
    transport: Arc<Transport>,
    metrics: Arc<TaskMetrics>,
    /// Keyed by the ids of the delivery's tuples.
    ranges: PendingRanges<PendingDelivery>,
    completed_tuples: CompletedTuples,
}

struct PendingDelivery {
    anchor: Arc<Anchor>,
    header: BatchHeader,
    /// The indexes, within the delivery, of the tuples that have failed.
    failed: Vec<usize>,
}

impl PendingDeliveries {
    /// Acks the tuples `ids` of one delivery, or fails them with `failure`. After the delivery's last tuple, acks the
    /// Storm tuple, or fails it if any of its tuples failed.
    fn settle(&mut self, ids: Range<u64>, failure: Option<&Failure>) {
        let Some(range) = self.ranges.get_mut(ids.start) else { return };
        let (first_id, delivery, tuple_count) = (range.get_ids().start, &mut range.value, ids.end - ids.start);
        match failure {
            None => self.metrics.counts().stage.acked += tuple_count,
            Some(failure) => {
                delivery.failed.extend(ids.clone().map(|id| (id - first_id) as usize));
                self.metrics.counts().stage.failed += tuple_count;
                self.metrics.record_loss(if delivery.header.payload.tracked { 0 } else { tuple_count }, failure);
            }
        }
        self.ranges.settle(ids, |PendingRange { value: PendingDelivery { anchor, header, failed }, .. }| {
            if !self.transport.has_remote_output {
                self.completed_tuples.record(&header, &failed);
            }
            self.transport.outbox.settle(&anchor, failed.is_empty());
        });
    }
}

impl<T, D: FnMut(&mut &[u8]) -> Outcome<T>> RemoteInput<T, D> {
    /// Creates the task that reads the inbox's `queue`, to which `senders` tasks send.
    pub(super) fn new(
        transport: Arc<Transport>,
        queue: usize,
        senders: usize,
        decode: D,
        outlet: Box<dyn Outlet<T>>,
        cx: &Context,
    ) -> Self {
        transport.inbox.register_waker(queue, cx.waker());
        let (ranges, completed_tuples) = Default::default();
        Self {
            queue,
            decode,
            outlet,
            batch: Batch::default(),
            current: None,
            next_id: 0,
            pending: Pending::new(cx.notifier.clone(), TrackingMode::default()),
            deliveries: PendingDeliveries { transport, metrics: cx.metrics.clone(), ranges, completed_tuples },
            watermarks: WatermarkCombiner::new(senders),
            sender_states: vec![StreamState::Running; senders],
            last_signal: None,
        }
    }

    /// Decodes and sends at most `capacity` tuples. Returns whether there was any input.
    fn forward_batch(&mut self, capacity: usize, now: Instant) -> Outcome<bool> {
        let senders_ended = self.sender_states.iter().all(|&state| state == StreamState::Ended);
        let (mut delivery, mut ids) = match self.current.take() {
            Some(current) => current,
            None => match self.deliveries.transport.inbox.pop(self.queue, senders_ended) {
                Poll::Ready(Some(delivery)) => self.register_delivery(delivery),
                Poll::Pending => return Ok(false),
                Poll::Ready(None) => {
                    self.last_signal = Some(Signal::End);
                    return self.outlet.send(&mut Batch::signal(self.last_signal)).map(|()| true);
                }
            },
        };
        if !ids.is_empty() {
            ids.start += self.decode_tuples(&mut delivery, ids.clone(), capacity, now);
        }
        if ids.is_empty() {
            self.apply_progress(&delivery.header);
        } else {
            self.current = Some((delivery, ids));
        }
        if !self.batch.is_empty() {
            self.outlet.send(&mut self.batch)?;
        }
        Ok(true)
    }

    fn register_delivery(&mut self, mut delivery: Delivery) -> (Delivery, Range<u64>) {
        let (first, header) = (self.next_id, delivery.header);
        if let Some(receipt) = delivery.receipt.take() {
            self.deliveries.transport.outbox.push_command(Command::Emit(*receipt));
        }
        if let Some(id) = delivery.id.take() {
            self.next_id += header.payload.tuple_count as u64;
            let pending = PendingDelivery { anchor: Anchor::new(id), header, failed: Vec::new() };
            self.deliveries.ranges.insert(first..self.next_id, pending);
        }
        (delivery, first..self.next_id)
    }

    /// Decodes a prefix of `ids` into `self.batch`, or acks a prefix that completed in an earlier attempt. Returns the
    /// length of the prefix.
    fn decode_tuples(&mut self, delivery: &mut Delivery, ids: Range<u64>, capacity: usize, now: Instant) -> u64 {
        let (payload, remaining) = (delivery.header.payload, (ids.end - ids.start) as usize);
        let done = self.deliveries.completed_tuples.get_flags(&delivery.header);
        let done = done.get(payload.tuple_count - remaining..).unwrap_or_default();
        let mut bytes = &delivery.bytes[delivery.offset..];

        let skipped = done.iter().take(remaining).take_while(|done| **done).count();
        (0..skipped).for_each(|_| skip_value(&mut bytes));
        let decode_count = done.iter().take(remaining).position(|done| *done).unwrap_or(remaining).min(capacity);
        let decoded =
            (0..decode_count).try_for_each(|_| (self.decode)(&mut bytes).map(|item| self.batch.items.push(item)));
        delivery.offset = delivery.bytes.len() - bytes.len();

        let len = self.batch.items.len();
        if len > 0 {
            let attempt = Attempt::Nth(payload.attempt);
            let (token, _) = self.pending.open(Ids::From(ids.start), len as u16, attempt, None, now);
            let PendingDeliveries { transport, ranges, metrics, .. } = &self.deliveries;
            if let Some(delivery) = ranges.get(ids.start).filter(|_| transport.has_remote_output) {
                transport.outbox.state.lock().register_anchor(&token, &delivery.value.anchor);
            }
            self.batch.lineage.set_root(len as u16, token);
            metrics.counts().stage.emitted += len as u64;
        }
        let end = ids.start + (skipped + len) as u64;
        if skipped > 0 {
            self.deliveries.settle(ids.start..end, None);
        }
        let Err(error) = decoded else { return end - ids.start };
        let failure = Failure::new(&self.deliveries.metrics.stage, error);
        self.deliveries.metrics.incidents.record(&failure);
        self.deliveries.settle(end..end + 1, Some(&failure));
        end + 1 - ids.start
    }

    /// Records one sender's watermark and stream state. Appends the watermark of all senders combined to `self.batch`,
    /// and `Signal::Ending` once none is still running.
    fn apply_progress(&mut self, &BatchHeader { sender, progress, .. }: &BatchHeader) {
        self.sender_states[sender] = progress.stream_state;
        if progress.stream_state == StreamState::Ended {
            self.batch.tail.watermark = self.watermarks.advance(sender, None);
        } else if progress.watermark.is_some() {
            self.batch.tail.watermark = self.watermarks.advance(sender, progress.watermark);
        }
        if self.last_signal.is_none() && self.sender_states.iter().all(|&state| state > StreamState::Running) {
            self.last_signal = Some(Signal::Ending);
            self.batch.tail.signal = self.last_signal;
        }
    }
}

impl<T: Send, D: FnMut(&mut &[u8]) -> Outcome<T> + Send> Task for RemoteInput<T, D> {
    fn open(&mut self, _: &mut Context) -> Outcome {
        Ok(())
    }

    fn step(&mut self, clock: &mut Clock, cx: &Context) -> Outcome<Status> {
        let started = clock.now();
        self.pending.settle(started, &mut |settled| match settled {
            Settled::Acked { ids, .. } => self.deliveries.settle(ids, None),
            Settled::Failed { id, outcome, .. } => self.deliveries.settle(id..id + 1, Some(&outcome.failure)),
            Settled::Overdue { .. } | Settled::Held { .. } => {}
        });
        let (status, capacity) = loop {
            let capacity = self.outlet.room()?.min(MAX_BATCH_SIZE);
            if self.last_signal == Some(Signal::End) {
                let done = self.deliveries.ranges.is_empty() && self.outlet.get_backlog_len() == 0;
                break (if done { Status::Done } else { Status::Waiting(None) }, 1);
            } else if clock.now() - started >= TIME_SLICE {
                break (Status::Busy, capacity);
            } else if capacity == 0 || !self.forward_batch(capacity, clock.now())? {
                break (Status::Waiting(None), capacity);
            }
            clock.read();
        };
        cx.metrics.counts().end_turn(started, clock.read(), capacity == 0);
        Ok(status)
    }

    /// Leaves unsettled deliveries to Storm's message timeout, because the process is about to exit.
    fn close(&mut self, _: &mut Clock, _: &Context) -> Outcome {
        Ok(())
    }
}
