//! The spout task. Each turn processes acks, sends the retries that are due, and polls the spout while there is
//! capacity.

use std::sync::Arc;
use std::time::Instant;

use super::batch_sizer::{BatchSizer, TARGET_TURN_DURATION};
use super::source::{RetryBatch, Source};
use super::spout_checkpoint::SpoutCheckpointer;
use super::spout_fences::SpoutFences;
use super::{Status, Task};
use crate::ack::{Attempt, Ids, MAX_ROOT, Pending, RootDetails, TimeoutAction, TrackingMode};
use crate::api::control::Phase;
use crate::api::health::HealthFlag;
use crate::api::reliable::DeadLetter;
use crate::api::settings::Settings;
use crate::base::time::{Clock, earliest};
use crate::channel::batch::{Batch, BatchQueue, Signal, Tail};
use crate::channel::outlet::Outlet;
use crate::dead_letter::Record;
use crate::progress::SourceClock;
use crate::retry::describe_outage;
use crate::storage::Restored;
use crate::{Context, Emitter, Failure, Next, Outcome, Spout, Tracking};

type DeadLetterOutlet<T> = Box<dyn Outlet<DeadLetter<T>>>;

pub(crate) struct SpoutTask<S: Spout> {
    source: Source<S>,
    emitter: Emitter<S::Item>,
    /// Tuples that are emitted but not yet sent downstream. Their message timeout has not started.
    staged: BatchQueue<S::Item>,
    /// The id of the first staged tuple.
    next_id: u64,
    /// `None` for an untracked spout.
    pending: Option<Pending<S::Item>>,
    max_pending: usize,
    /// The batch size limit, small enough that `max_pending` tuples can occupy every task behind a shuffle.
    max_batch_size: usize,
    outlet: Box<dyn Outlet<S::Item>>,
    dead_outlet: Option<DeadLetterOutlet<S::Item>>,
    batch_sizer: BatchSizer,
    /// `None` unless a window or keyed state is downstream.
    source_clock: Option<SourceClock>,
    /// `None` unless a queryable stage is downstream.
    fences: Option<SpoutFences>,
    outage_health: HealthFlag,
    overdue_health: HealthFlag,
    settings: Settings,
    /// Whether back-pressure, `max_pending` or an outage left no capacity at the last check.
    blocked: bool,
    blocking: bool,
    /// Whether `next` has been called, so that the spout has had the opportunity to enable retries.
    was_polled: bool,
    draining: bool,
    exhausted: bool,
    signalled: Option<Signal>,
}

impl<S: Spout> SpoutTask<S> {
    pub(crate) fn new(
        spout: S,
        outlet: Box<dyn Outlet<S::Item>>,
        dead_outlet: Option<DeadLetterOutlet<S::Item>>,
        cx: &Context,
        settings: Settings,
    ) -> Self {
        cx.origin.iter().for_each(|origin| origin.set_can_be_idle(spout.is_live()));
        let tracking = spout.tracking();
        let mut task = Self {
            blocking: spout.is_blocking(),
            source: Source::new(spout, dead_outlet.is_some(), cx, settings),
            emitter: Emitter::new(settings.clock),
            staged: BatchQueue::default(),
            next_id: 0,
            pending: None,
            max_pending: usize::MAX,
            max_batch_size: MAX_ROOT,
            outlet,
            dead_outlet,
            batch_sizer: BatchSizer::new::<S::Item>(settings.batch_size),
            source_clock: cx.origin.clone().map(SourceClock::new),
            fences: SpoutFences::new(cx),
            outage_health: HealthFlag::new(cx),
            overdue_health: HealthFlag::new(cx),
            settings,
            blocked: false,
            was_polled: false,
            draining: false,
            exhausted: false,
            signalled: None,
        };
        tracking.into_iter().for_each(|tracking| task.start_tracking(tracking, cx));
        task
    }

    fn start_tracking(&mut self, tracking: Tracking, cx: &Context) {
        let downstream = self.outlet.get_downstream();
        let has_dead_letter_destination = cx.is_durable() || cx.control.dead_letters.has_stream();
        let mode = TrackingMode {
            logs_parts: downstream.needs_part_log(),
            // A dead letter must list every branch that failed, because it is redelivered only to those.
            defers_failures: downstream.has_state || (downstream.fans_out && has_dead_letter_destination),
            accepts_rejections: true,
            ..TrackingMode::default()
        };
        let pending = self.pending.insert(Pending::new(cx.notifier.clone(), mode));
        pending.timeout = tracking.timeout;
        if downstream.has_state || self.source.spout.keeps_overdue_tuples() {
            pending.timeout_action = TimeoutAction::Report;
        }
        self.max_pending = tracking.max_pending;
        self.max_batch_size = (tracking.max_pending / (4 * self.settings.widest)).clamp(1, MAX_ROOT);
    }

    /// Applies the retry settings that the spout has just passed through the emitter.
    #[cold]
    fn start_retrying(&mut self, cx: &Context) {
        let Some(retry) = self.emitter.retry else { return };
        if self.pending.is_none() {
            self.start_tracking(retry.tracking, cx);
        }
        self.source.retry = Some(retry);
        if let Some(pending) = &mut self.pending {
            pending.event_log.retry_policy.get_or_init(|| retry.policy);
            // On a cluster, a tuple in another process may have been lost with that process.
            if pending.timeout_action == TimeoutAction::Fail && self.settings.is_local {
                pending.timeout_action = TimeoutAction::FailIfHeld;
            }
        }
    }

    /// Returns how many new tuples `max_pending` and a current outage allow.
    fn get_new_tuple_limit(&self) -> usize {
        let Source { schedule, unsettled, .. } = &self.source;
        let limit = self.max_pending.saturating_sub(*unsettled);
        let Some(failure) = self.source.get_blocking_failure() else { return limit };
        // Only a new tuple can distinguish poison tuples from an outage, so one probe may exceed `max_pending`.
        let has_default_limit = self.source.retry.is_some_and(|retry| retry.policy.retries.is_none());
        let may_probe = self.source.is_all_waiting() && has_default_limit && !failure.is_transient();
        limit.max(may_probe.into()).min(schedule.get_new_tuple_credit().unwrap_or(usize::MAX))
    }

    /// Sends retries, then staged tuples, then new tuples, until capacity, input or the turn's time is exhausted.
    fn emit_available(&mut self, clock: &mut Clock, cx: &Context) -> Outcome<Status> {
        let started = clock.now();
        // The spout's last result, and the next tuple id before that call. If the spout returns `More` and the id has
        // not advanced, the turn ends.
        let (mut last_next, mut last_poll_id) = (Next::More, None);
        loop {
            let (room, limit) = (self.outlet.room()?.min(self.max_batch_size), self.get_new_tuple_limit());
            self.blocked = !self.exhausted && (room == 0 || limit == 0);
            if room == 0 {
                return Ok(Status::Waiting(self.source.schedule.get_next_probe()));
            } else if self.send_retries(room, clock.now(), cx)? {
                continue;
            }
            let (next_retry, room) = (self.source.schedule.get_deadline(), room.min(limit));
            if self.admit(room, clock.now())? {
                continue;
            }
            match last_next {
                _ if room == 0 || self.exhausted || self.is_throttled(cx) => return Ok(Status::Waiting(next_retry)),
                Next::Idle | Next::Done => return Ok(Status::Waiting(next_retry)),
                Next::At(at) => return Ok(Status::Waiting(earliest(Some(at), next_retry))),
                Next::More
                    if clock.now() - started >= TARGET_TURN_DURATION || last_poll_id == Some(self.emitter.first_id) =>
                {
                    return Ok(Status::Busy);
                }
                Next::More => {
                    (last_poll_id, last_next) = (Some(self.emitter.first_id), self.poll_spout(room, clock, cx)?)
                }
            }
        }
    }

    /// Returns whether a pause, an abort, a checkpoint or a full dead-letter queue prevents polling the spout.
    fn is_throttled(&self, cx: &Context) -> bool {
        cx.control.is_input_suspended()
            || self.source.checkpointer.as_ref().is_some_and(|checkpointer| {
                checkpointer.blocks_emission(self.blocking, self.source.schedule.get_outage().is_some())
                    && self.source.spout.can_save()
            })
            || self.source.is_dead_letter_queue_full()
    }

    /// Calls `next` or `drain`, and sends up to `room` of the emitted tuples downstream.
    fn poll_spout(&mut self, room: usize, clock: &mut Clock, cx: &Context) -> Outcome<Next> {
        let (started, spout, emitter) = (clock.now(), &mut self.source.spout, &mut self.emitter);
        (emitter.room, emitter.clock) = (room.min(self.batch_sizer.target_size()), *clock);
        if let Some(source_clock) = self.source_clock.as_mut().filter(|_| self.blocking) {
            source_clock.begin_blocking_call(started);
        }
        if let Some(fences) = self.fences.as_mut().filter(|_| self.blocking && spout.queued() == 0) {
            fences.suspend();
        }
        let first_id = emitter.first_id;
        let next = if self.draining { spout.drain(emitter) } else { spout.next(emitter) };
        let emitted = (emitter.next_id() - first_id) as usize;
        self.was_polled = true;
        if self.source.retry.is_none() && self.emitter.retry.is_some() {
            self.start_retrying(cx);
        }
        // A tracked tuple's timeout starts after the call, however long that took. An untracked one needs no clock
        // reading.
        let now = if self.pending.is_some() || self.blocking { clock.read() } else { started };
        self.stage_emitted(now, cx);
        let next = next?;
        self.fences.iter().filter(|_| self.blocking).for_each(SpoutFences::resume);
        if let Some(SpoutCheckpointer { handle, .. }) = &mut self.source.checkpointer {
            if std::mem::take(&mut self.emitter.requests_checkpoint) {
                handle.request_checkpoint();
            } else if emitted > 0 {
                handle.mark_dirty();
            }
        }
        self.exhausted = next == Next::Done;
        self.admit(room.min(self.max_batch_size).min(self.get_new_tuple_limit()), now)?;
        let duration = clock.read() - started;
        if emitted > 0 {
            self.batch_sizer.update(emitted, duration, 0, 0);
            let counts = &mut cx.metrics.counts().stage;
            counts.emitted += emitted as u64;
            if self.pending.is_none() {
                counts.latency.record_shared(duration, emitted as u64);
            }
        }
        Ok(next)
    }

    /// Moves the spout's output to `staged`, with a progress token for each batch.
    fn stage_emitted(&mut self, now: Instant, cx: &Context) {
        let Self { emitter, staged, source_clock, source, .. } = self;
        for (items, arrival_time) in emitter.earlier_batches.drain(..) {
            let progress = source_clock.as_mut().map(|clock| clock.issue_token(arrival_time, now));
            staged.push(&mut Batch { items, progress, ..Batch::default() });
        }
        let watermark = emitter.take_watermark();
        if let Some(source_clock) = source_clock {
            source_clock.record_call(emitter.arrival_time.is_some(), watermark);
        }
        emitter.batch.tail = Tail { watermark, signal: None };
        if !emitter.batch.items.is_empty() {
            emitter.first_id = emitter.next_id();
            emitter.batch.progress = source_clock.as_mut().map(|clock| clock.issue_token(emitter.arrival_time, now));
        }
        if !emitter.batch.is_empty() {
            staged.push(&mut emitter.batch);
        }
        for (kind, reason, data) in emitter.dead_letters.drain(..) {
            source.submit_undecodable(Record::new(cx.stage(), kind, reason).with_data(data));
        }
    }

    /// Sends up to `room` staged tuples downstream. Returns whether it sent a batch.
    fn admit(&mut self, room: usize, now: Instant) -> Outcome<bool> {
        let Some(batch) = (room > 0).then(|| self.staged.pop(room)).flatten() else {
            return Ok(false);
        };
        let (first, len) = (self.next_id, batch.items.len());
        self.next_id += len as u64;
        if self.pending.is_some() {
            self.source.unsettled += len;
            self.source.schedule.record_new_tuples(len);
        }
        self.send(batch, Ids::From(first), 1, None, now).map(|()| true)
    }

    /// Sends up to `room` retries that are due. Returns whether any were due.
    fn send_retries(&mut self, room: usize, now: Instant, cx: &Context) -> Outcome<bool> {
        while let Some(record) = self.was_polled.then(|| cx.mailbox.pop()).flatten() {
            self.source.accept_redelivery(record, self.pending.is_some(), now);
        }
        if self.source.schedule.peek_due(now).is_none() {
            return Ok(false);
        }
        let mut batch = self.staged.take_spare();
        let RetryBatch { ids, attempt, history, suspect_stages } = self.source.take_retries(room, &mut batch, now)?;
        cx.metrics.counts().stage.replayed += ids.len() as u64;
        let details = Some(Arc::new(RootDetails { history, suspect_stages, ..RootDetails::default() }));
        self.send(batch, Ids::Listed(ids.into()), attempt, details, now).map(|()| true)
    }

    fn send(
        &mut self,
        mut batch: Batch<S::Item>,
        ids: Ids,
        attempt: u32,
        details: Option<Arc<RootDetails>>,
        now: Instant,
    ) -> Outcome {
        if let Some(pending) = self.pending.as_mut().filter(|_| !batch.items.is_empty()) {
            let len = batch.items.len() as u16;
            let (token, copies) = pending.open(ids, len, Attempt::Nth(attempt), details, now);
            batch.lineage.set_root(len, token);
            if let Some(copier) = self.source.retry.and_then(|retry| retry.copier) {
                (copier.extend_from_slice)(copies, &batch.items);
            }
        }
        self.outlet.send(&mut batch)?;
        self.staged.recycle(batch);
        Ok(())
    }

    fn send_dead_letters(&mut self, now: Instant, cx: &Context) -> Outcome {
        let (Some(outlet), Some(waiting), Some(pending)) =
            (&mut self.dead_outlet, &mut self.source.dead_output, &mut self.pending)
        else {
            return Ok(());
        };
        outlet.poll(now)?;
        loop {
            let len = outlet.room()?.min(waiting.len()).min(MAX_ROOT);
            if len == 0 {
                return Ok(());
            }
            let (ids, items) = waiting.drain(..len).unzip();
            let progress = self.source_clock.as_ref().map(|clock| clock.get_origin().issue_token(None, None, now));
            let mut batch = Batch { items, progress, ..Batch::default() };
            batch.lineage.set_root(
                len as u16,
                pending.open(Ids::Listed(Vec::into(ids)), len as u16, Attempt::DeadLetter, None, now).0,
            );
            cx.metrics.counts().stage.dead_letters += len as u64;
            outlet.send(&mut batch)?;
        }
    }

    /// Sends `Ending` once only retries can follow, and `End` once nothing can. Returns whether it sent a signal.
    fn send_end_signal(&mut self, clock: &mut Clock, cx: &Context) -> Outcome<bool> {
        if !self.exhausted || self.staged.batch_count() > 0 {
            return Ok(false);
        }
        let signal =
            Some(if self.source.unsettled == 0 && cx.mailbox.try_close() { Signal::End } else { Signal::Ending });
        let previous = std::mem::replace(&mut self.signalled, signal);
        if previous == signal {
            return Ok(false);
        }
        // A source that resumes at the next start must hold the watermark back until then.
        if let Some(source_clock) = self.source_clock.as_ref().filter(|_| !cx.will_resume()) {
            source_clock.get_origin().end();
        }
        if let (Some(checkpointer), Some(Signal::End)) = (&mut self.source.checkpointer, signal) {
            checkpointer.submit_final_snapshot(&mut self.source.spout, clock)?;
        }
        self.broadcast(signal).map(|()| true)
    }

    fn broadcast(&mut self, signal: Option<Signal>) -> Outcome {
        self.outlet.send(&mut Batch::signal(signal))?;
        self.dead_outlet.as_mut().map_or(Ok(()), |outlet| outlet.send(&mut Batch::signal(signal)))
    }

    /// If a checkpoint is triggered and no tuple is staged, saves the spout and sends a barrier. Returns whether it
    /// did.
    fn checkpoint(&mut self, clock: &mut Clock) -> Outcome<bool> {
        let Some(checkpointer) = self.source.checkpointer.as_ref().filter(|_| self.signalled != Some(Signal::End))
        else {
            return Ok(false);
        };
        let is_queue_full = self.source.is_dead_letter_queue_full();
        let can_save = self.staged.batch_count() == 0 && self.source.spout.can_save();
        let is_triggered = checkpointer.handle.is_triggered(self.blocking);
        let waiting = (is_triggered && can_save).then(|| self.source.get_waiting());
        let own_unsettled = self.source.count_own_unsettled();
        let Source { spout, unsettled, checkpointer: Some(checkpointer), .. } = &mut self.source else {
            return Ok(false);
        };
        if (checkpointer.catching_up && *unsettled == 0)
            || (self.draining && checkpointer.has_uncovered())
            || is_queue_full
        {
            checkpointer.handle.request_checkpoint();
        }
        let Some(waiting) = waiting else { return Ok(false) };
        checkpointer.begin_barrier(spout, self.next_id, own_unsettled, waiting, clock)?;
        self.broadcast(Some(Signal::Barrier)).map(|()| true)
    }

    /// Tells the source clock, which measures idleness, whether the source has undelivered work. Returns the spout's
    /// `queued` count, and the time at which a watermark needs the next turn.
    fn report_progress(&mut self, clock: &Clock, cx: &Context) -> (usize, Option<Instant>) {
        let is_stalled =
            self.source_clock.is_some() && (self.blocked || self.staged.batch_count() > 0 || self.is_throttled(cx));
        // Read the clock before `queued`, so that any item accepted afterwards has a later arrival time.
        let source_clock = self.source_clock.as_mut();
        let wall_time = source_clock
            .as_ref()
            .filter(|clock| clock.has_arrival_times())
            .map(|_| clock.read_steady(&cx.control.wall_clock));
        let queued = self.source.spout.queued();
        let deadline = source_clock.and_then(|source_clock| {
            if is_stalled || queued > 0 || self.exhausted {
                source_clock.record_stall();
                return None;
            }
            source_clock.record_caught_up(wall_time, clock.now())
        });
        (queued, deadline)
    }

    /// Inserts the fences that no queued item precedes any longer.
    fn update_fences(&mut self, queued_count: usize) {
        let Some(fences) = &mut self.fences else { return };
        if self.exhausted {
            return fences.suspend();
        }
        // A spout reports a replay only when it is polled.
        let is_count_known = queued_count == 0 || (self.was_polled && !self.emitter.is_replaying);
        fences.update(self.emitter.next_id(), is_count_known.then_some(queued_count));
    }

    fn settle(&mut self, now: Instant) -> Outcome {
        let Some(pending) = &mut self.pending else { return Ok(()) };
        pending.settle(now, &mut |settled| self.source.handle_settled(settled, now));
        if !self.source.has_retried_tuples() {
            self.source.schedule.end_outage();
        }
        self.source.schedule.poll(now)?;
        let outage = self.source.get_blocking_failure();
        self.outage_health.set(outage.is_some(), || outage.map(describe_outage).unwrap_or_default());
        self.overdue_health.set(pending.has_overdue_tuples(), || {
            format!(
                "tuples are still in the job after the message timeout of {:?}",
                pending.timeout.unwrap_or_default()
            )
        });
        Ok(())
    }
}

impl<S: Spout> Task for SpoutTask<S> {
    fn open(&mut self, cx: &mut Context) -> Outcome {
        if self.max_pending == 0 {
            return Err("`max_pending` is 0; it must be at least 1".into());
        }
        self.source.spout.open(cx)?;
        if let Some((pending, tracking)) = self.pending.as_mut().zip(self.source.spout.tracking()) {
            pending.timeout = tracking.timeout;
        }
        Ok(())
    }

    fn restore(&mut self, state: &Restored) -> Outcome {
        self.source.spout.restore(state)
    }

    fn step(&mut self, clock: &mut Clock, cx: &Context) -> Outcome<Status> {
        let started = clock.now();
        self.fences.iter_mut().for_each(SpoutFences::take_requests);
        self.outlet.poll(started)?;
        self.settle(started)?;
        if let Some(checkpointer) = &mut self.source.checkpointer {
            checkpointer.poll(&mut self.source.spout, started)?;
        }
        self.send_dead_letters(started, cx)?;
        if cx.control.phase() >= Phase::Draining && !std::mem::replace(&mut self.draining, true) && !self.exhausted {
            // Call `drain` even with no downstream capacity: the spout must stop accepting input now.
            self.poll_spout(0, clock, cx)?;
        }
        let status = self.emit_available(clock, cx)?;
        let signalled = self.checkpoint(clock)? | self.send_end_signal(clock, cx)?;

        let waiting =
            self.outlet.get_backlog_len() + self.dead_outlet.as_ref().map_or(0, |outlet| outlet.get_backlog_len());
        let has_ended = self.signalled == Some(Signal::End) && waiting == 0;
        if has_ended {
            cx.end_output();
        }
        let done = has_ended && !self.source.checkpointer.as_ref().is_some_and(SpoutCheckpointer::is_waiting);
        let (queued, progress_deadline) = self.report_progress(clock, cx);
        self.update_fences(queued);
        let mut counts = cx.metrics.counts();
        (counts.stage.pending, counts.stage.queued) =
            (self.source.unsettled as u64, (self.staged.tuple_count() + queued) as u64);
        counts.end_turn(started, clock.read(), self.blocked && !done);
        Ok(match status {
            _ if done => Status::Done,
            Status::Waiting(until) if !signalled => {
                let dead_deadline = self.dead_outlet.as_ref().and_then(|outlet| outlet.get_deadline());
                let expiry = self.pending.as_ref().and_then(Pending::next_expiry);
                let deadlines = [until, expiry, progress_deadline, self.outlet.get_deadline(), dead_deadline];
                Status::Waiting(deadlines.into_iter().flatten().min())
            }
            _ => Status::Busy,
        })
    }

    /// Closes the spout. After an abort, first fails each pending tuple exactly once.
    fn close(&mut self, clock: &mut Clock, cx: &Context) -> Outcome {
        let (now, source) = (clock.read(), &mut self.source);
        self.pending
            .iter_mut()
            .for_each(|pending| pending.settle(now, &mut |settled| source.handle_settled(settled, now)));
        if let Some(mut checkpointer) = source.checkpointer.take() {
            checkpointer.abandon(&mut source.spout, now)?.into_iter().flatten().for_each(|id| source.fail_stopped(id));
        }
        let mut unsent = self.staged.tuple_count() as u64;
        if let Some(pending) = &mut self.pending {
            pending.fail_all(&Failure::STOPPED, &mut |settled| source.handle_settled(settled, now));
            let staged_ids = self.next_id..self.next_id + unsent;
            source.get_waiting().0.into_iter().chain(staged_ids).for_each(|id| source.fail_stopped(id));
            cx.metrics.counts().stage.failed += std::mem::take(&mut unsent);
        }
        // Read `queued` after `close`, because the spout can accept items until then.
        let closed = source.spout.close(cx);
        let queued = unsent + source.spout.queued() as u64;
        {
            let counts = &mut cx.metrics.counts().stage;
            (counts.pending, counts.queued) = (0, queued);
        }
        closed
    }
}
