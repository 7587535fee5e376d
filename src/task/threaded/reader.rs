//! The thread that calls a blocking spout.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::task::Waker;
use std::time::{Duration, Instant};

use serde_json::Value;

use super::handoff::{Command, Handoff, ReaderError, SavedState};
use crate::base::failure::Finality;
use crate::base::time::deadline_after;
use crate::dead_letter::Kind;
use crate::metrics::TaskMetrics;
use crate::storage::Snapshot;
use crate::{Emitter, Failure, Next, Outcome, Spout};

/// The minimum interval between pauses of the spout. `committed` is called only for the spout's latest save, and a busy
/// spout has always saved again by the time a checkpoint commits. It is therefore paused until one contains that save.
const MIN_PAUSE_INTERVAL: Duration = Duration::from_secs(1);
/// The interval between pauses is also at least this multiple of the last pause's duration.
const PAUSE_SPACING: u32 = 10;

/// The reader's next action.
enum Action<S> {
    Execute(Command<S>),
    Commit(u64),
    Poll { room: usize, is_draining: bool },
    Exit,
}

pub(super) struct Reader<S: Spout> {
    spout: S,
    handoff: Arc<Handoff<S>>,
    task_waker: Waker,
    metrics: Arc<TaskMetrics>,
    /// The failure passed to `describe`, which is called before a tuple's outcome is known.
    placeholder_failure: Failure,
    emitter: Emitter<S::Item>,
    is_tracked: bool,
    /// The spout's last result from `next` or `drain`.
    next: Next,
    has_drained: bool,
    /// The `version` and `failure_count` of the last save.
    version: u64,
    failure_count: u64,
    /// An empty snapshot for the next save.
    spare_snapshot: Snapshot,
    paused_since: Option<Instant>,
    next_pause: Instant,
}

impl<S: Spout> Reader<S> {
    /// Creates the reader of `spout`. `saved` is the spout's last save.
    pub(super) fn new(
        spout: S,
        handoff: Arc<Handoff<S>>,
        task_waker: Waker,
        metrics: Arc<TaskMetrics>,
        saved: &SavedState,
    ) -> Self {
        let emitter = Emitter::new(handoff.state.lock().output.clock);
        Self {
            is_tracked: spout.tracking().is_some(),
            spout,
            handoff,
            task_waker,
            placeholder_failure: Failure::new(&metrics.stage, "the tuple is described in case it fails".into()),
            metrics,
            emitter,
            next: Next::More,
            has_drained: false,
            version: saved.version,
            failure_count: 0,
            spare_snapshot: saved.snapshot.create_empty(),
            paused_since: None,
            next_pause: Instant::now() + MIN_PAUSE_INTERVAL,
        }
    }

    /// Runs until the task closes or the spout panics.
    pub(super) fn run(mut self) {
        let result = catch_unwind(AssertUnwindSafe(|| while self.run_next_action() {}));
        let Self { spout, handoff, task_waker, .. } = self;
        let mut spout = Some(spout);
        let late_close = handoff.update(|state| {
            (state.has_exited, state.is_in_next) = (true, false);
            if let Err(panic) = result {
                state.error = Some(ReaderError::Panic(panic));
                return None;
            }
            state.returned_spout = spout.take_if(|_| state.late_close.is_none());
            state.late_close.take()
        });
        task_waker.wake();
        if let Some((close, spout)) = late_close.zip(spout) {
            close(spout);
        }
    }

    /// Returns `false` when the reader must exit.
    fn run_next_action(&mut self) -> bool {
        let result = match self.wait_for_action() {
            Action::Exit => return false,
            Action::Poll { room, is_draining } => self.poll(room, is_draining),
            Action::Execute(Command::Fail(id, failure)) => self.forward_failure(id, failure),
            Action::Execute(Command::Reject(id, failure)) => {
                if let Err(failure) = self.spout.reject(id, failure) {
                    self.record_loss(&failure);
                    self.spout.ack(id..id + 1);
                }
                Ok(())
            }
            Action::Execute(Command::Call(call)) => {
                call(&mut self.spout);
                self.resume_polling();
                Ok(())
            }
            Action::Commit(version) => {
                self.forward_commit(version);
                Ok(())
            }
        };
        if let Err(error) = result {
            self.next = Next::Done;
            self.handoff.update(|state| {
                state.is_in_next = false;
                state.error.get_or_insert(ReaderError::Error(error));
            });
            self.task_waker.wake_by_ref();
        }
        true
    }

    fn wait_for_action(&mut self) -> Action<S> {
        let mut state = self.handoff.state.lock();
        loop {
            if let Some(command) = state.commands.pop_front() {
                return Action::Execute(command);
            } else if let Some(version) = state.committed_version.take() {
                return Action::Commit(version);
            } else if state.is_closing {
                return Action::Exit;
            }
            let room = state.capacity.saturating_sub(state.output.get_len() + state.output.dead_letters.len());
            let is_draining = state.is_draining;
            let is_due = match self.next {
                Next::More => true,
                Next::Idle => state.is_woken,
                Next::At(time) => state.is_woken || time <= Instant::now(),
                Next::Done => false,
            };
            let begins_drain = is_draining && !self.has_drained && self.next != Next::Done;
            if begins_drain || (is_due && room > 0 && (is_draining || self.paused_since.is_none())) {
                (state.is_woken, state.is_in_next) = (false, !is_draining);
                return Action::Poll { room, is_draining };
            }
            match self.next {
                Next::At(time) if !is_due => _ = self.handoff.changed.wait_until(&mut state, time),
                _ => self.handoff.changed.wait(&mut state),
            }
        }
    }

    /// Calls `next` or `drain`, and passes the output to the task together with the state saved after it.
    fn poll(&mut self, room: usize, is_draining: bool) -> Outcome {
        let (start_time, first_id) = (self.emitter.clock.read(), self.emitter.next_id());
        let emitter = &mut self.emitter;
        (emitter.room, self.has_drained) = (room, is_draining);
        self.next = if is_draining { self.spout.drain(emitter) } else { self.spout.next(emitter) }?;
        let ids = first_id..emitter.next_id();
        let has_output = emitter.has_output() || self.next == Next::Done;
        // The next call may block indefinitely, so collect now what a checkpoint or a dead letter needs.
        let describe = |id| Some((id, self.spout.describe(id, &self.placeholder_failure)?.to_string()));
        let descriptions = if self.is_tracked { ids.clone().filter_map(describe).collect() } else { Vec::new() };
        let saved = has_output.then(|| self.save()).transpose()?;
        let queued_count = self.spout.queued();

        let mut state = self.handoff.state.lock();
        state.is_in_next = false;
        if state.is_abandoned {
            // The final checkpoint lacks this output, so drop it and never call `committed` for it.
            self.next = Next::Done;
            self.handoff.changed.notify_all();
            return Ok(());
        }
        let must_wake = has_output || (state.queued_count == 0) != (queued_count == 0);
        state.output.append(&mut self.emitter);
        state.descriptions.extend(descriptions);
        (state.is_done, state.queued_count) = (self.next == Next::Done, queued_count);
        if ids.is_empty() {
            state.longest_empty_call = state.longest_empty_call.max(start_time.elapsed());
        }
        let replaced = saved.and_then(|saved| state.saved.replace(saved));
        drop(state);
        if let Some(replaced) = replaced {
            self.spare_snapshot = replaced.snapshot.into_cleared();
        }
        self.handoff.changed.notify_all();
        if must_wake {
            self.task_waker.wake_by_ref();
        }
        Ok(())
    }

    fn save(&mut self) -> Outcome<SavedState> {
        let empty = self.spare_snapshot.create_empty();
        let mut snapshot = std::mem::replace(&mut self.spare_snapshot, empty);
        self.version += 1;
        self.spout.save(&mut snapshot)?;
        Ok(SavedState { version: self.version, failure_count: self.failure_count, snapshot })
    }

    /// Calls the spout's `fail`. `Threaded::fail` has already returned `Ok` to the task, so a returned failure is
    /// handled here.
    fn forward_failure(&mut self, id: u64, failure: Failure) -> Outcome {
        let is_stopped = failure.is_stopped();
        let is_final = self.emitter.retry.is_some() || failure.get_finality() > Finality::Retryable;
        match self.spout.fail(id, failure) {
            _ if is_stopped => return Ok(()),
            Err(failure) if is_final => self.record_loss(&failure),
            Err(failure) => {
                return Err(format!("tuple {id} has failed, and the spout cannot repeat it: {failure}").into());
            }
            Ok(()) => {}
        }
        self.failure_count += 1;
        let saved = self.save()?;
        self.handoff.update(|state| state.saved = Some(saved).filter(|_| !state.is_abandoned));
        self.resume_polling();
        self.task_waker.wake_by_ref();
        Ok(())
    }

    fn record_loss(&self, failure: &Failure) {
        self.metrics.record_loss(1, failure);
        self.handoff.state.lock().output.dead_letter(Kind::Failed, failure.to_string(), Value::Null);
        self.task_waker.wake_by_ref();
    }

    /// Makes an idle spout runnable again, after an ack or a fail.
    fn resume_polling(&mut self) {
        if self.next != Next::Done {
            self.next = Next::More;
        }
    }

    fn forward_commit(&mut self, version: u64) {
        let now = Instant::now();
        if version == self.version {
            let pause = self.paused_since.take().map_or(Duration::ZERO, |since| now - since);
            self.next_pause = deadline_after(now, (pause * PAUSE_SPACING).max(MIN_PAUSE_INTERVAL));
            self.spout.committed();
        } else if now >= self.next_pause {
            self.paused_since.get_or_insert(now);
            self.handoff.state.lock().output.request_checkpoint();
            self.task_waker.wake_by_ref();
        }
    }
}
