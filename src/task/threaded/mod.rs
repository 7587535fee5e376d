//! The adapter that keeps a blocking spout from stopping checkpoints and drains.
//!
//! A [`Reader`] thread calls the spout, and saves its state after each call that emits. The task takes the output
//! together with that state, so it can complete a checkpoint while the spout is blocked. Acks, fails and commits are
//! delivered to the spout between its calls.

mod handoff;
mod reader;

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;
use std::task::Waker;
use std::time::{Duration, Instant};

use parking_lot::MutexGuard;
use serde_json::Value;

use self::handoff::{Command, Handoff, HandoffState, ReaderError, SavedState};
use self::reader::Reader;
use crate::api::control::Control;
use crate::base::time::{Clock, deadline_after};
use crate::dead_letter::Mailbox;
use crate::metrics::TaskMetrics;
use crate::storage::{Restored, Snapshot};
use crate::{Context, Emitter, Failure, Next, Outcome, Spout, Tracking};

/// The maximum number of tuples that the reader buffers ahead of the task.
const MAX_READ_AHEAD: usize = 1_024;
/// How long a stopping job waits for a blocked `next` call, unless `longest_empty_call` shows a longer poll timeout.
const MIN_GRACE_PERIOD: Duration = Duration::from_secs(1);
/// How often a wait for the reader checks whether the job is stopping.
const STOP_CHECK_INTERVAL: Duration = Duration::from_millis(50);

pub(crate) struct Threaded<S: Spout> {
    /// The spout, until the first call of `next` or `drain` starts the reader.
    unstarted_spout: Option<S>,
    handoff: Arc<Handoff<S>>,
    task_waker: Waker,
    control: Arc<Control>,
    metrics: Arc<TaskMetrics>,
    mailbox: Arc<Mailbox>,
    /// The decoded items of the records redelivered before the reader started, by the JSON text of their data.
    decoded_records: HashMap<String, Outcome<Vec<S::Item>>>,
    properties: SpoutProperties,
    /// The spout's state after the last tuple that this adapter has emitted.
    saved: SavedState,
    /// The `SavedState::version` that the last `save` wrote to a checkpoint.
    checkpointed_version: u64,
    /// The number of `fail` calls queued for the spout, except those for a stopped job. `can_save` compares it with the
    /// count at the spout's last save.
    failure_count: u64,
    /// For each unsettled tuple that has one, the result of `describe` as JSON text.
    descriptions: HashMap<u64, String>,
    /// When a drain stops waiting for the call of `next` in progress.
    grace_deadline: Option<Instant>,
}

/// The spout's properties, cached so that the task can read them while the spout is blocked.
struct SpoutProperties {
    tracking: Option<Tracking>,
    is_live: bool,
    keeps_overdue_tuples: bool,
    acks_after_checkpoint: bool,
}

impl SpoutProperties {
    fn read(spout: &impl Spout) -> Self {
        Self {
            tracking: spout.tracking(),
            is_live: spout.is_live(),
            keeps_overdue_tuples: spout.keeps_overdue_tuples(),
            acks_after_checkpoint: spout.acks_after_checkpoint(),
        }
    }
}

impl<S: Spout> Threaded<S> {
    pub(crate) fn new(spout: S, cx: &Context) -> Self {
        Self {
            properties: SpoutProperties::read(&spout),
            unstarted_spout: Some(spout),
            handoff: Arc::new(Handoff::new(Emitter::new(Clock::real()))),
            task_waker: cx.waker(),
            control: cx.control.clone(),
            metrics: cx.metrics.clone(),
            mailbox: cx.mailbox.clone(),
            decoded_records: HashMap::new(),
            saved: SavedState { version: 0, failure_count: 0, snapshot: Snapshot::new(cx.index, cx.count) },
            checkpointed_version: 0,
            failure_count: 0,
            descriptions: HashMap::new(),
            grace_deadline: None,
        }
    }

    /// Saves the state of a spout that has not been started.
    fn save_initial_state(&mut self) -> Outcome {
        let Some(spout) = &mut self.unstarted_spout else { return Ok(()) };
        self.saved.version += 1;
        self.saved.snapshot = self.saved.snapshot.create_empty();
        spout.save(&mut self.saved.snapshot)
    }

    fn start_reader(&mut self) -> Outcome {
        if self.saved.version == 0 {
            self.save_initial_state()?;
        }
        if let Some(mut spout) = self.unstarted_spout.take() {
            for data in self.mailbox.peek_data() {
                self.decoded_records.entry(data.to_string()).or_insert_with(|| spout.decode(&data));
            }
            let reader =
                Reader::new(spout, self.handoff.clone(), self.task_waker.clone(), self.metrics.clone(), &self.saved);
            let spawned = std::thread::Builder::new().name("spoutline-read".into()).spawn(move || reader.run());
            spawned.inspect_err(|_| self.handoff.state.lock().has_exited = true)?;
        }
        Ok(())
    }

    /// Moves the reader's output to `out`, and lets the reader buffer as many tuples as `out` then has capacity for.
    fn take_output(&mut self, state: &mut HandoffState<S>, out: &mut Emitter<S::Item>) -> Outcome<Next> {
        out.append(&mut state.output);
        self.descriptions.extend(state.descriptions.drain(..));
        if let Some(saved) = state.saved.take() {
            self.saved = saved;
        }
        (state.capacity, state.is_woken) = (out.room().min(MAX_READ_AHEAD), true);
        self.handoff.changed.notify_all();
        raise_error(state)?;
        Ok(match state.is_done {
            true => Next::Done,
            false if state.capacity == 0 => Next::More,
            false => Next::Idle,
        })
    }

    fn send_command(&mut self, call: impl FnOnce(&mut S) + Send + 'static) {
        match &mut self.unstarted_spout {
            Some(spout) => call(spout),
            None => self.handoff.update(|state| state.commands.push_back(Command::Call(Box::new(call)))),
        }
    }

    /// Runs `call` on the spout after the call in progress returns, and blocks for its result.
    fn call_and_wait<R: Send + 'static>(
        &mut self,
        call: impl FnOnce(&mut S) -> Outcome<R> + Send + 'static,
    ) -> Outcome<R> {
        let (sender, receiver) = crossbeam_channel::bounded(1);
        self.send_command(move |spout| _ = sender.send(call(spout)));
        loop {
            if let Ok(result) = receiver.recv_timeout(STOP_CHECK_INTERVAL) {
                return result;
            }
            raise_error(&mut self.handoff.state.lock())?;
            if self.is_past_deadline() {
                return Err("the job stopped while the spout was blocked".into());
            }
        }
    }

    fn is_past_deadline(&self) -> bool {
        self.control.deadline().is_some_and(|deadline| deadline <= Instant::now())
    }

    /// Waits up to `STOP_CHECK_INTERVAL` for the reader, and returns `true`. Returns `false` without waiting if the
    /// reader has exited or is in an abandoned call. After `grace_deadline`, it also does so if the reader is in `next`
    /// or the job is past its deadline.
    fn wait_for_reader(&self, state: &mut MutexGuard<'_, HandoffState<S>>, grace_deadline: Instant) -> bool {
        let is_overdue = Instant::now() >= grace_deadline && (state.is_in_next || self.is_past_deadline());
        let can_wait = !(state.has_exited || is_overdue || (state.is_in_next && state.is_abandoned));
        if can_wait {
            self.handoff.changed.wait_for(state, STOP_CHECK_INTERVAL);
        }
        can_wait
    }

    /// Stops waiting for the call in progress, whose output is then dropped.
    fn abandon_call(&self, state: &mut HandoffState<S>) {
        let can_repeat = self.properties.tracking.is_some() || !self.saved.snapshot.is_empty();
        if !std::mem::replace(&mut state.is_abandoned, true) && !can_repeat {
            log::warn!(
                "stage `{}` stopped while its spout was blocked; what that call returns will be lost",
                self.metrics.stage
            );
        }
    }
}

/// Reports the reader's error or panic on the task's thread.
fn raise_error<S: Spout>(state: &mut HandoffState<S>) -> Outcome {
    match state.error.take() {
        None => Ok(()),
        Some(ReaderError::Error(error)) => Err(error),
        Some(ReaderError::Panic(panic)) => std::panic::resume_unwind(panic),
    }
}

impl<S: Spout> Spout for Threaded<S> {
    type Item = S::Item;

    fn tracking(&self) -> Option<Tracking> {
        self.properties.tracking
    }

    /// Always `true`: the stage was scheduled as blocking, and `reload`, `decode` and `close` may wait for the reader.
    fn is_blocking(&self) -> bool {
        true
    }

    fn is_live(&self) -> bool {
        self.properties.is_live
    }

    fn keeps_overdue_tuples(&self) -> bool {
        self.properties.keeps_overdue_tuples
    }

    fn acks_after_checkpoint(&self) -> bool {
        self.properties.acks_after_checkpoint
    }

    fn open(&mut self, cx: &mut Context) -> Outcome {
        let Some(spout) = &mut self.unstarted_spout else { return Ok(()) };
        spout.open(cx)?;
        self.properties = SpoutProperties::read(spout);
        Ok(())
    }

    fn restore(&mut self, state: &Restored) -> Outcome {
        self.unstarted_spout.as_mut().map_or(Ok(()), |spout| spout.restore(state))
    }

    fn next(&mut self, out: &mut Emitter<S::Item>) -> Outcome<Next> {
        self.start_reader()?;
        self.take_output(&mut self.handoff.clone().state.lock(), out)
    }

    fn drain(&mut self, out: &mut Emitter<S::Item>) -> Outcome<Next> {
        self.start_reader()?;
        let (handoff, now) = (self.handoff.clone(), Instant::now());
        let mut state = handoff.state.lock();
        state.is_draining = true;
        let next = self.take_output(&mut state, out)?;
        // A spout with queued items is not idle, so its call will return.
        if next != Next::Idle || !state.is_in_next || state.queued_count > 0 {
            return Ok(next);
        }
        let grace_deadline = *self.grace_deadline.get_or_insert_with(|| {
            let time_left = self.control.deadline().map_or(Duration::MAX, |end| end.saturating_duration_since(now));
            deadline_after(now, MIN_GRACE_PERIOD.max(2 * state.longest_empty_call).min(time_left / 2))
        });
        if now < grace_deadline {
            return Ok(Next::At(grace_deadline));
        }
        self.abandon_call(&mut state);
        Ok(Next::Done)
    }

    fn ack(&mut self, ids: Range<u64>) {
        if !self.descriptions.is_empty() {
            ids.clone().for_each(|id| _ = self.descriptions.remove(&id));
        }
        self.send_command(move |spout| spout.ack(ids));
    }

    fn fail(&mut self, id: u64, failure: Failure) -> Result<(), Failure> {
        self.descriptions.remove(&id);
        self.failure_count += u64::from(!failure.is_stopped());
        self.handoff.update(|state| state.commands.push_back(Command::Fail(id, failure)));
        Ok(())
    }

    fn reject(&mut self, id: u64, failure: Failure) -> Result<(), Failure> {
        self.descriptions.remove(&id);
        self.handoff.update(|state| state.commands.push_back(Command::Reject(id, failure)));
        Ok(())
    }

    fn on_timeout(&mut self, id: u64) {
        self.send_command(move |spout| spout.on_timeout(id));
    }

    fn on_final_failure(&mut self, id: u64, failure: &Failure) {
        let failure = failure.clone();
        self.send_command(move |spout| spout.on_final_failure(id, &failure));
    }

    fn reload(&mut self, id: u64) -> Outcome<Option<S::Item>> {
        self.call_and_wait(move |spout| spout.reload(id))
    }

    fn describe(&mut self, id: u64, _: &Failure) -> Option<Value> {
        serde_json::from_str(self.descriptions.get(&id)?).ok()
    }

    fn decode(&mut self, data: &Value) -> Outcome<Vec<S::Item>> {
        if let Some(items) = self.decoded_records.remove(&data.to_string()) {
            return items;
        }
        let data = data.clone();
        self.call_and_wait(move |spout| spout.decode(&data))
    }

    /// Returns `false` until the spout has saved after every `fail` call: an older position would skip a failed tuple.
    fn can_save(&self) -> bool {
        self.saved.failure_count == self.failure_count || self.saved.snapshot.is_empty()
    }

    fn save(&mut self, snapshot: &mut Snapshot) -> Outcome {
        self.save_initial_state()?;
        let handoff = self.handoff.clone();
        let mut state = handoff.state.lock();
        // Only the final save of a spout that has ended can occur while `can_save` is false.
        loop {
            raise_error(&mut state)?;
            if !self.can_save()
                && state.output.get_len() == 0
                && let Some(saved) = state.saved.take()
            {
                self.saved = saved;
            }
            if self.can_save() {
                break;
            } else if state.is_abandoned || !self.wait_for_reader(&mut state, Instant::now()) {
                return Err("a tuple has failed while the spout is blocked, so its position cannot be saved".into());
            }
        }
        snapshot.copy_sections_from(&self.saved.snapshot);
        self.checkpointed_version = self.saved.version;
        Ok(())
    }

    fn committed(&mut self) {
        match &mut self.unstarted_spout {
            Some(spout) => spout.committed(),
            None => self.handoff.update(|state| state.committed_version = Some(self.checkpointed_version)),
        }
    }

    fn queued(&self) -> usize {
        let state = self.handoff.state.lock();
        self.unstarted_spout.as_ref().map_or(state.output.get_len() + state.queued_count, Spout::queued)
    }

    fn close(&mut self, cx: &Context) -> Outcome {
        if let Some(spout) = &mut self.unstarted_spout {
            return spout.close(cx);
        }
        let mut state = self.handoff.state.lock();
        state.is_closing = true;
        self.handoff.changed.notify_all();
        let grace_deadline = Instant::now() + MIN_GRACE_PERIOD;
        while self.wait_for_reader(&mut state, grace_deadline) {}
        let result = raise_error(&mut state);
        if let Some(mut spout) = state.returned_spout.take() {
            drop(state);
            let closed = spout.close(cx);
            self.handoff.state.lock().queued_count = spout.queued();
            return result.and(closed);
        }
        self.abandon_call(&mut state);
        let cx = cx.detach();
        state.late_close = Some(Box::new(move |mut spout| {
            spout.close(&cx).unwrap_or_else(|error| log::error!("stage `{}`: cannot close: {error}", cx.stage()));
        }));
        result
    }
}

/// After a panic in its task, a spout is not closed, but the reader must still end.
impl<S: Spout> Drop for Threaded<S> {
    fn drop(&mut self) {
        self.handoff.update(|state| (state.is_closing, state.is_abandoned) = (true, true));
    }
}
