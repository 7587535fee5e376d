//! One task's sending state for an edge between processes: its queued batches and, for each receiving task (*target*),
//! the flow control and the *progress* sent, which is the watermark and the end-of-stream state.

use std::collections::VecDeque;
use std::sync::Arc;
use std::task::Waker;
use std::time::{Duration, Instant};

use super::encoded_batch::{BatchHeader, EncodedBatch, FULL_BATCH_BYTES, PayloadInfo, SenderProgress, StreamState};
use super::protocol::{Command, Emit};
use crate::Context;
use crate::ack::AckToken;
use crate::channel::batch::{Signal, Tail};
use crate::cluster::layout::CutEdge;
use crate::metrics::TaskMetrics;

/// Back-pressure applies once this many bytes are queued.
const MAX_QUEUED_BYTES: usize = 8 << 20;

/// How long a partial batch waits for more tuples while its target has an earlier batch in flight.
const LINGER: Duration = Duration::from_millis(2);

/// The minimum interval between any message to a target and a following progress update.
pub(super) const MIN_PROGRESS_INTERVAL: Duration = Duration::from_millis(10);

/// The interval at which unchanged progress is resent, in case the target missed it or has restarted.
const PROGRESS_RESEND_INTERVAL: Duration = Duration::from_secs(1);

/// The maximum number of unconsumed bytes from all sending bolts of an edge to one target. Storm's own queues are
/// bounded in tuples, whatever their size, and a shell bolt's output queue is unbounded.
const TOTAL_CREDIT: u64 = 32 << 20;

/// The bounds on one sender's share of [`TOTAL_CREDIT`].
const MIN_CREDIT: u64 = 512 << 10;
const MAX_CREDIT: u64 = 4 << 20;

/// The bytes of credit that a batch uses in addition to its payload.
const BATCH_OVERHEAD_BYTES: u64 = 1024;

/// The sender's state for one target task.
#[derive(Clone, Default)]
struct TargetState {
    next_sequence: u64,
    sent_progress: SenderProgress,
    /// `None` until the first message.
    last_sent_at: Option<Instant>,
    /// The number of tuples sent that Storm has neither acked nor failed. Tracked only in a spout's process.
    in_flight: usize,
    /// The total size of the batches sent.
    sent_bytes: u64,
    /// The value of `sent_bytes` in the latest request for a receipt.
    requested_bytes: u64,
    /// The highest value of `sent_bytes` that a receipt has confirmed.
    consumed_bytes: u64,
}

pub(super) struct Sender {
    cut: CutEdge,
    /// The receiving stage.
    pub(super) target_stage: Arc<str>,
    pub(super) metrics: Arc<TaskMetrics>,
    incarnation: u64,
    index: usize,
    /// One queue for each target, or a single shared queue under a shuffle grouping.
    queues: Vec<VecDeque<EncodedBatch>>,
    targets: Vec<TargetState>,
    /// The limit on `sent_bytes - consumed_bytes` for each target. `None` in a spout's process, where acks limit
    /// sending.
    credit: Option<u64>,
    /// The target of the latest batch, for round-robin selection.
    last_target: usize,
    progress: SenderProgress,
    queued_tuples: usize,
    queued_bytes: usize,
    waker: Waker,
    /// Whether to wake the task when a batch leaves `queues`.
    needs_wake: bool,
}

impl Sender {
    pub(super) fn new(cut: CutEdge, target_stage: Arc<str>, is_shuffled: bool, cx: &Context) -> Self {
        Self {
            target_stage,
            metrics: cx.metrics.clone(),
            incarnation: crate::base::random::create_rng().u64(..),
            index: cx.task_index(),
            queues: (0..if is_shuffled { 1 } else { cut.targets }).map(|_| VecDeque::new()).collect(),
            targets: vec![TargetState::default(); cut.targets],
            credit: cut.receipts.is_some().then(|| (TOTAL_CREDIT / cut.senders as u64).clamp(MIN_CREDIT, MAX_CREDIT)),
            last_target: cx.task_index() % cut.targets,
            progress: SenderProgress::default(),
            queued_tuples: 0,
            queued_bytes: 0,
            waker: cx.waker(),
            needs_wake: false,
            cut,
        }
    }

    pub(super) fn target_count(&self) -> usize {
        self.targets.len()
    }

    /// Appends encoded tuples to the last batch of `queue` if it stays within `size` tuples, or else to a new batch.
    pub(super) fn add(&mut self, queue: usize, bytes: &[u8], slots: &[u16], token: Option<&AckToken>, size: usize) {
        let (queue, attempt) = (&mut self.queues[queue], token.map_or(1, AckToken::attempt));
        let fits = |last: &EncodedBatch| {
            last.attempt == attempt && last.tuple_count() + slots.len() <= size && last.bytes.len() < FULL_BATCH_BYTES
        };
        if !queue.back().is_some_and(fits) {
            queue.push_back(EncodedBatch::new(attempt, self.progress));
        }
        queue.back_mut().expect("the queue is not empty").add(bytes, slots, token);
        self.queued_tuples += slots.len();
        self.queued_bytes += bytes.len();
    }

    /// Records the watermark and the end-of-stream signal that follow the tuples queued so far.
    pub(super) fn advance(&mut self, Tail { watermark, signal }: Tail) {
        self.progress.watermark = watermark.or(self.progress.watermark);
        if signal == Some(Signal::End) {
            self.progress.stream_state = StreamState::Ended;
        } else if signal == Some(Signal::Ending) {
            self.progress.stream_state = StreamState::Ending;
        }
    }

    /// Returns how many more tuples can be queued, at a batch size of `size`. If 0, the task is woken when that
    /// changes.
    pub(super) fn poll_capacity(&mut self, size: usize) -> usize {
        let capacity = (2 * size * self.target_count()).saturating_sub(self.queued_tuples);
        let capacity = if self.queued_bytes < MAX_QUEUED_BYTES { capacity } else { 0 };
        self.needs_wake |= capacity == 0;
        capacity
    }

    /// Returns the number of queued batches. Until the task has ended, this excludes the last batch of each queue,
    /// which may still be filling. If the count is not 0, the task is woken when a batch is sent.
    pub(super) fn poll_backlog(&mut self) -> usize {
        let filling = usize::from(self.progress.stream_state != StreamState::Ended);
        let backlog = self.queues.iter().map(|queue| queue.len().saturating_sub(filling)).sum();
        self.needs_wake |= backlog > 0;
        backlog
    }

    /// Dequeues a batch that is due, and returns it with its target, which must have credit. A batch is due if it has
    /// `size` tuples, another follows it, its target has nothing in flight, or it has waited for `LINGER`.
    pub(super) fn pop(&mut self, size: usize, now: Instant) -> Option<(usize, EncodedBatch)> {
        if self.queued_tuples == 0 {
            return None;
        }
        let is_due = |&target: &usize| {
            let queue = self.get_queue(target);
            queue.front().is_some_and(|first| {
                let full = queue.len() > 1 || first.tuple_count() >= size;
                full || self.targets[target].in_flight == 0 || now - first.created_at >= LINGER
            })
        };
        let mut round_robin = (self.last_target + 1..self.target_count())
            .chain(0..=self.last_target)
            .filter(|&target| self.has_credit(target));
        let target = match self.queues.len() {
            1 => round_robin.min_by_key(|&target| self.targets[target].in_flight).filter(is_due),
            _ => round_robin.find(is_due),
        }?;
        let queues = self.queues.len();
        let batch = self.queues[target % queues].pop_front()?;
        self.last_target = target;
        self.queued_tuples -= batch.tuple_count();
        self.queued_bytes -= batch.bytes.len();
        if std::mem::take(&mut self.needs_wake) {
            self.waker.wake_by_ref();
        }
        Some((target, batch))
    }

    /// The number of tuples sent to `target` that Storm has neither acked nor failed.
    pub(super) fn in_flight_mut(&mut self, target: usize) -> &mut usize {
        &mut self.targets[target].in_flight
    }

    /// Restores credit from a receipt, which is a batch header echoed by its target. Ignores other senders' receipts.
    pub(super) fn handle_receipt(&mut self, header: &BatchHeader) {
        if let Some(target_state) =
            self.targets.get_mut(header.target).filter(|_| header.incarnation == self.incarnation)
        {
            target_state.consumed_bytes =
                target_state.consumed_bytes.max(header.sent_bytes.unwrap_or(0)).min(target_state.sent_bytes);
        }
    }

    fn has_credit(&self, target: usize) -> bool {
        self.credit.is_none_or(|credit| self.targets[target].sent_bytes - self.targets[target].consumed_bytes < credit)
    }

    /// Builds the Storm tuple for `target`: a header followed by the encoded tuples in `bytes`.
    pub(super) fn build_emit(&mut self, target: usize, payload: PayloadInfo, bytes: &[u8], now: Instant) -> Emit {
        let (progress, is_stalled, target_state) =
            (self.get_safe_progress(target), !self.has_credit(target), &mut self.targets[target]);
        target_state.sent_bytes += if payload.tuple_count > 0 { bytes.len() as u64 + BATCH_OVERHEAD_BYTES } else { 0 };
        // With no credit left, request a receipt in every progress update, because a receipt can be lost.
        let requests_receipt = is_stalled
            || self.credit.is_some_and(|credit| target_state.sent_bytes - target_state.requested_bytes >= credit / 4);
        let sent_bytes = requests_receipt.then_some(target_state.sent_bytes);
        target_state.requested_bytes = sent_bytes.unwrap_or(target_state.requested_bytes);
        let header = BatchHeader {
            incarnation: self.incarnation,
            sender: self.index,
            target,
            sequence: target_state.next_sequence,
            payload,
            progress,
            sent_bytes,
        };
        target_state.next_sequence += u64::from(payload.tuple_count > 0);
        (target_state.sent_progress, target_state.last_sent_at) = (progress, Some(now));
        let header = rmp_serde::to_vec(&header).expect("a header always serializes");
        Emit {
            stream: self.cut.stream.clone(),
            tuple: vec![(target / self.cut.per_process).into()],
            bytes: [&header, bytes].concat(),
            ..Emit::default()
        }
    }

    /// Sends a progress update to each target that no batch has carried the latest progress to, and periodically
    /// repeats it. Returns whether an update is waiting for [`MIN_PROGRESS_INTERVAL`].
    pub(super) fn send_progress(&mut self, now: Instant, out: &mut Vec<Command>) -> bool {
        let mut has_deferred = false;
        for target in 0..self.target_count() {
            if self.progress == SenderProgress::default() && self.has_credit(target) {
                continue;
            }
            let target_state = &self.targets[target];
            let has_changed = target_state.sent_progress != self.get_safe_progress(target);
            let interval = if has_changed { MIN_PROGRESS_INTERVAL } else { PROGRESS_RESEND_INTERVAL };
            if target_state.last_sent_at.is_none_or(|sent_at| now - sent_at >= interval) {
                out.push(Command::Emit(self.build_emit(target, PayloadInfo::default(), &[], now)));
            } else {
                has_deferred |= has_changed;
            }
        }
        has_deferred
    }

    fn get_queue(&self, target: usize) -> &VecDeque<EncodedBatch> {
        &self.queues[target % self.queues.len()]
    }

    /// Returns the latest progress that can be sent to `target` without overtaking its queued tuples. While tuples are
    /// in flight, and so may be resent, `Ended` is reported as `Ending`.
    fn get_safe_progress(&self, target: usize) -> SenderProgress {
        match self.get_queue(target).front() {
            Some(first) => first.prior_progress,
            None if self.targets[target].in_flight > 0 => {
                SenderProgress { stream_state: self.progress.stream_state.min(StreamState::Ending), ..self.progress }
            }
            None => self.progress,
        }
    }
}
