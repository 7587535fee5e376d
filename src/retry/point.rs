//! The retry point: an outlet that keeps a copy of each output until it is acked, and retries it if it fails.
//!
//! Like a spout, it tracks each output batch with new ack tokens. It acks an input once the outputs
//! anchored to it are delivered.

mod admission;
mod dead_letters;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Instant;

use foldhash::{HashMap, HashSet};
use parking_lot::Mutex;
use serde_json::Value;
use xxhash_rust::xxh3::xxh3_64;

use super::RetrySchedule;
use super::barrier::{BarrierVote, Outstanding};
use super::first_attempts::FirstAttempts;
use super::outputs::{KeyOrder, TrackedOutputs};
use crate::ack::{Attempt, FailedAttempt, Ids, MAX_ROOT, OutputId, Pending, RootDetails, Settled, TrackingMode};
use crate::api::health::HealthFlag;
use crate::api::settings::Settings;
use crate::base::copier::Copier;
use crate::base::dataflow::Downstream;
use crate::base::ordering_key::{FROM_ROW, SUPERSEDES};
use crate::base::retry_policy::RetryPolicy;
use crate::base::time::earliest;
use crate::channel::batch::{Batch, BatchQueue, Signal, Tail};
use crate::channel::outlet::Outlet;
use crate::dead_letter::{DeadLetterQueue, Mailbox};
use crate::metrics::TaskMetrics;
use crate::progress::ProgressToken;
use crate::{Context, Failure, Outcome, Watermark};

/// The maximum number of outputs on the slow path, which have failed or wait for their key. At this limit, the retry
/// point applies back-pressure.
const MAX_TRACKED_OUTPUTS: usize = 16_384;

/// The maximum number of copies of first attempts. Channels are bounded, so only outputs that a downstream bolt keeps
/// in a `Held` can reach this limit.
const MAX_COPIES: usize = 1 << 20;

/// The ordering keys whose first occurrence in `dedup` was given up, so that the next duplicate must be emitted.
pub(crate) type FailedKeys = Arc<Mutex<HashSet<u64>>>;

/// The functions with which a retry point identifies and serializes a window's results (*rows*).
pub(crate) struct RowCodec<T> {
    /// Returns an id that is equal for all revisions of a row. `None` if no row supersedes another.
    pub(crate) row_id: Option<fn(&T) -> u64>,
    /// Returns the hash of the row's key, and the row as the `data` of a dead-letter record.
    pub(crate) describe: fn(&T) -> (u64, Value),
}

/// The kind of stage whose output a retry point wraps. `Rows` is a window.
pub(crate) enum OutputKind<T> {
    Rows(RowCodec<T>),
    /// Keyed state, or a bolt that declares state.
    Stateful,
    Dedup(FailedKeys),
    /// One branch of a `tee`. Untracked tuples, and those that an upstream task retries, are forwarded without a copy.
    Branch,
    /// The stage that [`Stream::retry`](crate::Stream::retry) adds.
    Explicit(RetryPolicy),
}

impl<T> OutputKind<T> {
    /// Returns the policy that the user has set for this retry point, if any.
    fn get_policy(&self) -> Option<RetryPolicy> {
        if let Self::Explicit(policy) = self { Some(*policy) } else { None }
    }
}

/// An event from the ack event log, with the sequence numbers of the outputs that it applies to.
enum AttemptEvent {
    Acked(std::ops::Range<u64>),
    Held(u64),
    Failed(u64, FailedAttempt),
}

pub(crate) struct RetryPoint<T> {
    outlet: Box<dyn Outlet<T>>,
    downstream: Downstream,
    /// Whether tuples can reach its sinks through another task or another branch.
    has_parallel_paths: bool,
    kind: OutputKind<T>,
    copier: Copier<T>,
    pending: Pending<()>,
    events: Vec<AttemptEvent>,
    next_sequence: u64,
    first_attempts: FirstAttempts<T>,
    tracked: TrackedOutputs<T>,
    /// If `KeyOrder::is_serial`: by ordering key, the sequence number of its only output in `first_attempts`.
    first_attempt_by_key: HashMap<u64, u64>,
    /// The batches that arrived after `held_signal`, and are not admitted until it is forwarded.
    backlog: BatchQueue<T>,
    backlog_keys: VecDeque<u64>,
    /// A barrier or an `End` signal that is held until earlier outputs settle.
    held_signal: Option<Signal>,
    /// The watermarks that wait for earlier outputs in `tracked`, each with the sequence number of the first output
    /// that follows the watermark.
    held_watermarks: VecDeque<(u64, Watermark)>,
    vote: Option<BarrierVote>,
    /// The hash of the stage's name. It prevents collisions between the ordering keys of two stages that are merged.
    key_salt: u64,
    health: HealthFlag,
    dead_letters: Arc<DeadLetterQueue>,
    mailbox: Arc<Mailbox>,
    metrics: Arc<TaskMetrics>,
    now: Instant,
}

impl<T: Send + 'static> RetryPoint<T> {
    /// Wraps `outlet` in a retry point, unless no downstream stage can fail or reorder its tuples.
    pub(crate) fn wrap(
        outlet: Box<dyn Outlet<T>>,
        kind: OutputKind<T>,
        copier: Copier<T>,
        cx: &Context,
        settings: Settings,
    ) -> Box<dyn Outlet<T>> {
        let downstream = outlet.get_downstream();
        let is_dedup = matches!(kind, OutputKind::Dedup(_));
        if !(downstream.can_fail || (downstream.reorders && !is_dedup)) {
            return outlet;
        }
        let can_be_redelivered =
            !matches!(kind, OutputKind::Rows(_)) && !is_dedup && cx.control.dead_letters.has_stream();
        let order = KeyOrder { is_serial: downstream.reorders || is_dedup, can_be_redelivered };
        let mode = TrackingMode {
            logs_parts: downstream.needs_part_log(),
            defers_failures: true,
            reports_holds: downstream.reorders && !is_dedup,
            accepts_rejections: true,
            has_duplicate_keys: is_dedup,
        };
        let policy = kind.get_policy().unwrap_or_default();
        let pending = Pending::new(cx.notifier.clone(), mode);
        pending.event_log.retry_policy.get_or_init(|| policy);
        let tracked = TrackedOutputs::new(
            order,
            (downstream.fans_out && !is_dedup).then_some(copier),
            RetrySchedule::new(settings.outage_timeout),
            pending.event_log.clone(),
        );
        let voter = cx.checkpoint_handle.as_ref().map(|checkpoint_handle| checkpoint_handle.add_voter());
        let (events, first_attempt_by_key, backlog, backlog_keys, held_watermarks) = Default::default();
        Box::new(Self {
            outlet,
            downstream,
            has_parallel_paths: cx.task_count() > 1 || downstream.merges,
            kind,
            copier,
            pending,
            events,
            next_sequence: 0,
            first_attempts: FirstAttempts::new(copier),
            tracked,
            first_attempt_by_key,
            backlog,
            backlog_keys,
            held_signal: None,
            held_watermarks,
            vote: voter.map(|voter| BarrierVote::new(voter, downstream.has_state || is_dedup, policy.buffer.is_none())),
            key_salt: xxh3_64(cx.stage().as_bytes()) & !(SUPERSEDES | FROM_ROW),
            health: HealthFlag::new(cx),
            dead_letters: cx.control.dead_letters.clone(),
            mailbox: Mailbox::new(cx.notifier.clone()),
            metrics: cx.metrics.clone(),
            now: settings.clock.now(),
        })
    }

    fn get_first_unsettled(&self) -> Option<u64> {
        self.first_attempts.get_first_unsettled().into_iter().chain(self.tracked.get_first_sequence()).min()
    }

    /// Reads the ack event log, and updates the state of each output.
    fn process_ack_events(&mut self) {
        let mut events = std::mem::take(&mut self.events);
        self.pending.settle(self.now, &mut |settled| match settled {
            Settled::Acked { ids, .. } => events.push(AttemptEvent::Acked(ids)),
            Settled::Held { id } => events.push(AttemptEvent::Held(id)),
            // The job is stopping. Dropping the input's ack token reports that upstream.
            Settled::Failed { outcome, .. } if outcome.failure.is_fatal() => {}
            Settled::Failed { id, outcome, .. } => events.push(AttemptEvent::Failed(id, outcome)),
            Settled::Overdue { .. } => {}
        });
        let get_failed = |event: &AttemptEvent| if let AttemptEvent::Failed(id, _) = event { Some(*id) } else { None };
        self.track_failed(events.iter().filter_map(get_failed));
        for event in events.drain(..) {
            match event {
                AttemptEvent::Acked(sequences) if self.tracked.len() == 0 => self.ack_first_attempts(sequences),
                AttemptEvent::Acked(sequences) => {
                    sequences.for_each(|sequence| match self.tracked.contains(sequence) {
                        true => self.tracked.on_ack(sequence),
                        false => self.ack_first_attempts(sequence..sequence + 1),
                    })
                }
                AttemptEvent::Held(sequence) if self.tracked.contains(sequence) => self.tracked.on_held(sequence),
                AttemptEvent::Held(sequence) => self.first_attempts.mark_held(sequence),
                AttemptEvent::Failed(sequence, attempt) => {
                    self.vote.iter_mut().for_each(|vote| vote.veto_if_before_barrier(sequence, self.now));
                    self.tracked.on_failure(sequence, attempt, self.now);
                }
            }
        }
        self.events = events;
        self.first_attempts.trim();
    }

    fn ack_first_attempts(&mut self, sequences: std::ops::Range<u64>) {
        self.tracked.schedule.record_first_acks((sequences.end - sequences.start) as usize);
        let outputs = self.first_attempts.ack(sequences);
        if self.tracked.order.is_serial {
            outputs.iter().for_each(|output| _ = self.first_attempt_by_key.remove(&output.key));
        }
    }

    /// Sends the slow-path outputs that are ready. Those with equal attempt numbers and progress tokens share a batch.
    fn send_tracked(&mut self) -> Outcome {
        let mut sequences = std::mem::take(&mut self.tracked.to_send).into_iter().peekable();
        while sequences.peek().is_some() {
            let (mut batch, mut details) = (self.backlog.take_spare(), RootDetails::default());
            let (mut ids, mut attempt) = (Vec::new(), 0);
            while let Some(&sequence) = sequences.peek().filter(|_| ids.len() < MAX_ROOT && details.history.is_none()) {
                let suspect_stages = self.tracked.get_suspect_stages(sequence);
                let Some(output) = self.tracked.get_mut(sequence) else {
                    sequences.next();
                    continue;
                };
                let retry = &mut output.retry;
                let is_compatible = retry.failed_attempts.saturating_add(1) == attempt
                    && suspect_stages == details.suspect_stages
                    && retry.progress == batch.progress
                    && !retry.history.affects_retry()
                    && output.key.is_some() != details.outputs.is_empty();
                if !ids.is_empty() && !is_compatible {
                    break;
                }
                (attempt, details.suspect_stages) = (retry.failed_attempts.saturating_add(1), suspect_stages);
                (batch.progress, details.history) = (retry.progress.take(), retry.get_retry_history());
                self.vote.iter_mut().for_each(|vote| vote.veto_if_before_barrier(sequence, self.now));
                details.outputs.extend(output.key.map(|key| OutputId { key, sequence }));
                batch.items.push((self.copier.clone_one)(&output.item));
                ids.extend(sequences.next());
            }
            if attempt > 1 {
                self.metrics.counts().stage.replayed += ids.len() as u64;
            }
            self.send_root(batch, Ids::Listed(ids.into()), attempt, Arc::new(details))?;
        }
        Ok(())
    }

    fn send_root(&mut self, mut batch: Batch<T>, ids: Ids, attempt: u32, details: Arc<RootDetails>) -> Outcome {
        let len = batch.items.len() as u16;
        if len > 0 {
            batch.lineage.set_root(len, self.pending.open(ids, len, Attempt::Nth(attempt), Some(details), self.now).0);
            self.outlet.send(&mut batch)?;
        }
        self.backlog.recycle(batch);
        Ok(())
    }

    /// Admits the backlog and forwards watermarks and signals, as far as earlier outputs allow.
    fn process_backlog(&mut self) -> Outcome {
        loop {
            self.send_tracked()?;
            self.forward_watermarks()?;
            if !self.forward_held_signal()? {
                return Ok(());
            }
            let Some(Tail { watermark, signal }) = self.admit_next()? else { return Ok(()) };
            self.held_watermarks.extend(watermark.map(|watermark| (self.next_sequence, watermark)));
            if matches!(signal, Some(Signal::Ending | Signal::End)) {
                // `Ending` makes bolts release their held outputs. Without it, `End` would wait for those forever.
                self.send_tracked()?;
                self.forward_watermarks()?;
                self.outlet.send(&mut Batch::signal(Some(Signal::Ending)))?;
            }
            self.held_signal = signal.filter(|&signal| signal != Signal::Ending);
        }
    }

    fn forward_watermarks(&mut self) -> Outcome {
        if self.held_watermarks.is_empty() {
            return Ok(());
        }
        let first_tracked = self.tracked.get_first_sequence().unwrap_or(u64::MAX);
        let count = self.held_watermarks.partition_point(|&(next_sequence, _)| next_sequence <= first_tracked);
        let watermark = self.held_watermarks.drain(..count).next_back().map(|(_, watermark)| watermark);
        // Keep only the oldest and the newest: the others would only advance event time in smaller steps.
        if self.held_watermarks.len() > 2 {
            self.held_watermarks.drain(1..self.held_watermarks.len() - 1);
        }
        if watermark.is_none() {
            return Ok(());
        }
        self.outlet.send(&mut Batch { tail: Tail { watermark, signal: None }, ..Batch::default() })
    }

    /// Forwards `held_signal` if earlier outputs allow that. Returns whether no signal is held afterwards.
    fn forward_held_signal(&mut self) -> Outcome<bool> {
        let Some(signal) = self.held_signal else { return Ok(true) };
        let has_unsettled = self.get_first_unsettled().is_some();
        let may_forward = match (&mut self.vote, signal) {
            (Some(vote), Signal::Barrier) => {
                let (has_unsent, has_failed) = (self.tracked.has_unsent(), self.tracked.failed_count > 0);
                let is_in_outage = self.tracked.schedule.get_outage().is_some();
                let outstanding = Outstanding { has_unsettled, has_unsent, has_failed, is_in_outage };
                vote.try_forward_barrier(self.next_sequence, outstanding, self.now)
            }
            _ => !has_unsettled && self.mailbox.try_close(),
        };
        if may_forward {
            self.held_signal = None;
            let first_unsettled = self.get_first_unsettled();
            if let Some(vote) = &mut self.vote {
                if signal == Signal::End { vote.end() } else { vote.poll(first_unsettled) }
            }
            self.outlet.send(&mut Batch::signal(Some(signal)))?;
        }
        Ok(may_forward)
    }

    fn update_health(&mut self) {
        let waiting_count = if self.tracked.failed_count > 0 { self.tracked.len() } else { 0 };
        let failure = self.tracked.schedule.get_blocking_failure(waiting_count);
        self.health.set(failure.is_some(), || failure.map(describe_outage).unwrap_or_default());
    }
}

/// Returns the health problem that a report lists during an outage.
pub(crate) fn describe_outage(failure: &Failure) -> String {
    format!("its output is withheld, and retried, during an outage: {failure}")
}

impl<T: Send + 'static> Outlet<T> for RetryPoint<T> {
    fn send(&mut self, batch: &mut Batch<T>) -> Outcome {
        if self.needs_keys() {
            let keys = batch.annotations.iter_mut().flat_map(|annotations| annotations.keys.drain(..));
            self.backlog_keys.extend(keys.chain(std::iter::repeat(0)).take(batch.items.len()));
        }
        ProgressToken::restrict(&mut batch.progress, self.downstream);
        self.backlog.push(batch);
        self.process_backlog()
    }

    fn room(&mut self) -> Outcome<usize> {
        let room = self.outlet.room()?;
        if self.held_signal.is_some() || self.first_attempts.get_copy_count() >= MAX_COPIES {
            return Ok(0);
        }
        let capacity = |limit: usize| limit.saturating_sub(self.tracked.len());
        Ok(room.min(
            match (
                self.kind.get_policy().and_then(|policy| policy.buffer),
                self.tracked.schedule.get_new_tuple_credit(),
            ) {
                (Some(buffer), credit) => capacity(buffer).max(credit.unwrap_or(0).min(1)),
                (None, Some(credit)) => credit.min(capacity(MAX_TRACKED_OUTPUTS).max(1)),
                (None, None) => capacity(MAX_TRACKED_OUTPUTS),
            },
        ))
    }

    fn get_backlog_len(&self) -> usize {
        self.outlet.get_backlog_len() + self.backlog.batch_count() + usize::from(self.held_signal.is_some())
    }

    fn poll(&mut self, now: Instant) -> Outcome {
        self.now = now;
        self.outlet.poll(now)?;
        self.process_ack_events();
        self.dead_letter_given_up();
        self.accept_redeliveries();
        if self.tracked.len() == 0 {
            self.tracked.schedule.end_outage();
        }
        self.tracked.schedule.poll(now)?;
        self.tracked.release_due(now);
        if self.vote.is_some() {
            let first_unsettled = self.get_first_unsettled();
            self.vote.iter_mut().for_each(|vote| vote.poll(first_unsettled));
        }
        self.update_health();
        self.process_backlog()
    }

    fn get_deadline(&self) -> Option<Instant> {
        let barrier_deadline = self.vote.as_ref().and_then(|vote| vote.get_deadline(self.now));
        earliest(earliest(self.tracked.schedule.get_deadline(), barrier_deadline), self.outlet.get_deadline())
    }

    fn get_downstream(&self) -> Downstream {
        self.downstream
    }

    fn needs_keys(&self) -> bool {
        matches!(self.kind, OutputKind::Stateful | OutputKind::Dedup(_))
    }
}
