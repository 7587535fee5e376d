//! A worker: runs its tasks cooperatively in stage order, and spins or parks when none is runnable.

use std::sync::Arc;
use std::task::{Wake, Waker};
use std::thread::{self, JoinHandle, Thread};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::api::control::{Control, Phase};
use crate::base::failure::Panicked;
use crate::base::time::{Clock, earliest};
use crate::error::run_user_code;
use crate::sync::notifier::{Parker, TaskNotifier};
use crate::task::{Status, Task};
use crate::{Context, Error, ErrorKind, Idle, Pin};

/// How long [`Idle::SpinThenPark`] spins: a few times the cost of parking and unparking.
const SPIN_DURATION: Duration = Duration::from_micros(20);

/// A task with its context and scheduling status.
pub(crate) struct TaskSlot {
    /// `None` once closed.
    task: Option<Box<dyn Task>>,
    cx: Context,
    status: Status,
    /// Whether it has opened, and has not panicked since.
    is_healthy: bool,
}

impl TaskSlot {
    pub(super) fn new((task, cx): (Box<dyn Task>, Context)) -> Self {
        Self { task: Some(task), cx, status: Status::Busy, is_healthy: false }
    }

    pub(super) fn open(&mut self) -> Result<(), Error> {
        let Some(task) = &mut self.task else { return Ok(()) };
        run_user_code(&self.cx.metrics.stage.clone(), || task.open(&mut self.cx)).map_err(keep_state_kind)?;
        self.is_healthy = true;
        Ok(())
    }

    /// Opens the tasks of a stage and restores their state, in parallel if that state is large.
    pub(super) fn open_all(slots: &mut [Self]) -> Result<(), Error> {
        slots.iter_mut().try_for_each(Self::open)?;
        let is_large = |slot: &Self| slot.cx.restored().is_some_and(|state| state.is_large());
        let threads =
            slots.first().filter(|&slot| is_large(slot)).map_or(0, |slot| slot.cx.cores().min(slots.len()) - 1);
        let waiting = Mutex::new(slots.iter_mut());
        let restore = || std::iter::from_fn(|| waiting.lock().next()).try_for_each(Self::restore);
        thread::scope(|scope| {
            let spawn = |_| thread::Builder::new().name("spoutline-restore".into()).spawn_scoped(scope, restore).ok();
            let threads: Vec<_> = (0..threads).filter_map(spawn).collect();
            let to_panic_error = |_| Err(Error::new(ErrorKind::Panic, "a restore panicked"));
            threads
                .into_iter()
                .fold(restore(), |restored, thread| restored.and(thread.join().unwrap_or_else(to_panic_error)))
        })
    }

    fn restore(&mut self) -> Result<(), Error> {
        let (Some(task), Some(state)) = (&mut self.task, self.cx.restored()) else { return Ok(()) };
        run_user_code(self.cx.stage(), || task.restore(&state)).map_err(|error| {
            self.is_healthy = error.kind() != ErrorKind::Panic;
            if self.is_healthy { Error::new(ErrorKind::State, error.to_string()) } else { error }
        })
    }

    fn is_runnable(&self, now: Instant) -> bool {
        match self.status {
            Status::Busy => _ = self.cx.notifier.take_notification(),
            Status::Waiting(until) => {
                return self.cx.notifier.take_notification() || until.is_some_and(|until| until <= now);
            }
            Status::Done => return false,
        }
        true
    }

    fn step(&mut self, clock: &mut Clock) -> Result<(), Error> {
        let Some(task) = &mut self.task else { return Ok(()) };
        let stepped = run_user_code(self.cx.stage(), || task.step(clock, &self.cx));
        self.status = stepped.inspect_err(|error| {
            self.is_healthy = error.kind() != ErrorKind::Panic;
            if self.cx.is_durable() && !self.is_healthy {
                task.fail_panicked_tuple(Panicked(error.to_string()));
            }
        })?;
        Ok(())
    }

    /// Closes and drops the task. Both run user code, so both catch panics.
    pub(super) fn close(&mut self, clock: &mut Clock) -> Result<(), Error> {
        let Some(mut task) = self.task.take() else { return Ok(()) };
        let closed =
            run_user_code(self.cx.stage(), || if self.is_healthy { task.close(clock, &self.cx) } else { Ok(()) });
        closed.and(run_user_code(self.cx.stage(), move || {
            drop(task);
            Ok(())
        }))
    }
}

pub(crate) struct Worker {
    slots: Vec<TaskSlot>,
    pub(super) pin: Pin,
    idle: Idle,
    control: Arc<Control>,
    pub(crate) clock: Clock,
}

impl Worker {
    pub(super) fn new(pin: Pin, idle: Idle, control: &Arc<Control>, clock: Clock) -> Self {
        Self { slots: Vec::new(), pin, idle, control: control.clone(), clock }
    }

    pub(super) fn add(&mut self, slot: TaskSlot) {
        self.slots.push(slot);
    }

    /// Runs the worker on a new thread. If the thread cannot start, aborts the job and returns `None`.
    pub(super) fn spawn(self, name: String) -> Option<JoinHandle<()>> {
        let control = self.control.clone();
        let to_io_error = |error| Error::new(ErrorKind::Io, format!("cannot start a worker: {error}"));
        let spawned = thread::Builder::new().name(name).spawn(|| self.run());
        spawned.map_err(|error| control.abort(to_io_error(error), Instant::now())).ok()
    }

    pub(super) fn has_tasks(&self) -> bool {
        !self.slots.is_empty()
    }

    /// Returns the names of the stages that it runs tasks of.
    pub(super) fn stages(&self) -> Vec<Arc<str>> {
        let mut stages: Vec<_> = self.slots.iter().map(|slot| slot.cx.metrics.stage.clone()).collect();
        stages.dedup();
        stages
    }

    /// Makes its tasks' notifiers wake `unpark`.
    pub(super) fn attach(&self, unpark: Waker) -> Arc<Parker> {
        let parker = Arc::new(Parker::new(unpark));
        self.slots.iter().for_each(|slot| slot.cx.notifier.attach(&parker));
        parker
    }

    /// Returns the notifiers of the tasks that are not done.
    pub(super) fn notifiers(&self) -> impl Iterator<Item = &TaskNotifier> {
        self.slots.iter().filter(|slot| slot.status != Status::Done).map(|slot| &*slot.cx.notifier)
    }

    /// Runs on the calling thread until its tasks are done or the job aborts.
    pub(super) fn run(mut self) {
        self.pin.apply();
        let parker = self.attach(Waker::from(Arc::new(ThreadUnparker(thread::current()))));
        self.clock.read();
        loop {
            match self.run_pass(|| false) {
                Status::Busy => {}
                Status::Waiting(until) => self.wait_for_work(&parker, until),
                Status::Done => return,
            }
        }
    }

    /// Runs one turn of each runnable task, except where `should_skip` defers the task to the next pass.
    ///
    /// Tasks run in stage order, so a batch passes through a whole chain of fused stages in one pass.
    pub(crate) fn run_pass(&mut self, mut should_skip: impl FnMut() -> bool) -> Status {
        let deadline = if self.control.phase() == Phase::Draining { self.control.deadline() } else { None };
        if deadline.is_some_and(|deadline| deadline <= self.clock.now()) {
            self.control.abort(create_deadline_error(), self.clock.now());
        }
        let (mut busy, mut live, mut until) = (false, false, deadline);
        for slot in &mut self.slots {
            let is_runnable = slot.is_runnable(self.clock.now());
            // Check after taking the notification: otherwise the notification of an abort could be consumed unnoticed.
            if self.control.phase() == Phase::Aborting {
                return Status::Done;
            }
            if is_runnable && should_skip() {
                slot.status = Status::Busy;
            } else if is_runnable && let Err(error) = slot.step(&mut self.clock) {
                self.control.abort(error, self.clock.read());
                return Status::Done;
            }
            busy |= is_runnable;
            if let Status::Waiting(at) = slot.status {
                until = earliest(until, at);
            }
            live |= slot.status != Status::Done;
        }
        match (live, busy) {
            (false, _) => Status::Done,
            (true, true) => Status::Busy,
            (true, false) => Status::Waiting(until),
        }
    }

    fn wait_for_work(&mut self, parker: &Parker, until: Option<Instant>) {
        let park_at = match self.idle {
            Idle::SpinThenPark => Some(self.clock.now() + SPIN_DURATION),
            Idle::Park => Some(self.clock.now()),
            Idle::Spin => None,
        };
        loop {
            let now = self.clock.read();
            if self.notifiers().any(TaskNotifier::is_notified) || until.is_some_and(|until| until <= now) {
                return;
            } else if park_at.is_some_and(|park_at| park_at <= now) {
                if parker.prepare_park(self.notifiers()) {
                    until.map_or_else(thread::park, |until| thread::park_timeout(until - now));
                }
                parker.finish_park();
            }
        }
    }
}

/// Closes the worker's tasks and records its exit, however it ends, even if its thread never started.
impl Drop for Worker {
    fn drop(&mut self) {
        // Close bolts first, so that their held tuples fail before the spouts report final outcomes.
        for slot in self.slots.iter_mut().rev() {
            if let Err(error) = slot.close(&mut self.clock) {
                self.control.abort(error, self.clock.read());
            }
        }
        if self.has_tasks() {
            self.control.shutdown.update(|shutdown| {
                shutdown.running_workers -= 1;
                shutdown.ended_at = (shutdown.running_workers == 0).then(|| self.clock.read());
            });
        }
    }
}

/// Preserves `ErrorKind::State` from a connector's `open`, so that a corrupt journal is reported like a corrupt
/// checkpoint.
fn keep_state_kind(error: Error) -> Error {
    match std::error::Error::source(&error).and_then(|source| source.downcast_ref::<Error>()) {
        Some(cause) if cause.kind() == ErrorKind::State => Error::new(cause.kind(), error.to_string()),
        _ => error,
    }
}

pub(super) fn create_deadline_error() -> Error {
    Error::new(ErrorKind::Aborted, "the drain missed its deadline, so the job was aborted")
}

struct ThreadUnparker(Thread);

impl Wake for ThreadUnparker {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        self.0.unpark();
    }
}
