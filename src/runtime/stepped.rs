//! A job that the host application drives from its own event loop.

use std::fmt;
use std::sync::Arc;
use std::task::Waker;
use std::thread::JoinHandle;
use std::time::Instant;

use super::Plan;
use super::worker::Worker;
use crate::sync::notifier::Parker;
use crate::task::Status;
use crate::{Error, JobHandle, Report};

/// A job without worker threads, returned by [`Topology::start_stepped`](crate::Topology::start_stepped).
///
/// Every task, including blocking ones, runs inside [`step`](Self::step). Connectors and checkpoints still use their
/// own threads. To stop gracefully, [drain](JobHandle::drain) the job and step until it is done; dropping it earlier
/// aborts it.
///
/// ```
/// use std::task::Waker;
/// use spoutline::{Config, Step, Topology, sink, spout};
///
/// let (doubled, collect) = sink::collect();
/// let topology = Topology::new("stepped");
/// topology.spout("numbers", spout::iter(1..=3)).map(|n| n * 2).sink("collect", collect);
/// let mut job = topology.start_stepped(Config::default(), Waker::noop().clone())?;
/// while job.step() != Step::Done {
///     // The host's own work goes here.
/// }
/// job.finish()?;
/// assert_eq!(doubled.take(), [2, 4, 6]);
/// # Ok::<(), spoutline::Error>(())
/// ```
#[must_use = "a stepped job does nothing until it is stepped"]
pub struct SteppedJob {
    pub(crate) handle: JobHandle,
    /// `None` once the tasks have closed.
    pub(crate) worker: Option<Worker>,
    parker: Arc<Parker>,
    waker: Waker,
    /// The thread that writes checkpoints.
    coordinator: Option<JoinHandle<()>>,
}

/// The result of [`SteppedJob::step`]: when to call it again.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    /// Call it again immediately.
    Busy,
    /// Call it again when the job's waker is woken, or at this time.
    Idle(Option<Instant>),
    /// All tasks have closed.
    Done,
}

impl SteppedJob {
    pub(crate) fn new(plan: Plan, waker: Waker) -> Self {
        let (handle, worker, coordinator) = plan.assign_to_one_worker();
        let coordinator = coordinator.and_then(|coordinator| coordinator.spawn("spoutline-state".into()));
        Self { handle, parker: worker.attach(waker.clone()), worker: Some(worker), waker, coordinator }
    }

    /// Runs one turn, of at most about 100 µs, of each runnable task.
    pub fn step(&mut self) -> Step {
        self.step_with_skips(|| false)
    }

    pub(crate) fn step_with_skips(&mut self, should_skip: impl FnMut() -> bool) -> Step {
        let Some(worker) = &mut self.worker else { return self.await_coordinator() };
        self.parker.finish_park();
        worker.clock.read();
        match worker.run_pass(should_skip) {
            Status::Waiting(until) if self.parker.prepare_park(worker.notifiers()) => Step::Idle(until),
            Status::Waiting(_) | Status::Busy => Step::Busy,
            Status::Done => {
                self.worker = None;
                self.await_coordinator()
            }
        }
    }

    fn await_coordinator(&self) -> Step {
        let ended =
            self.handle.control().shutdown.poll_condition(&self.waker, |shutdown| shutdown.running_workers == 0);
        if ended { Step::Done } else { Step::Idle(None) }
    }

    /// Returns a handle to pause, drain or monitor the job.
    pub fn handle(&self) -> JobHandle {
        self.handle.clone()
    }

    /// Returns the job's result, as [`Job::join`](crate::Job::join) does. Before [`Step::Done`], it aborts the job
    /// first.
    pub fn finish(mut self) -> Result<Report, Error> {
        self.stop();
        self.handle.take_result()
    }

    fn stop(&mut self) {
        self.handle.abort();
        self.worker = None;
        if let Some(coordinator) = self.coordinator.take() {
            // The worker catches its tasks' panics, so there is no error to report here.
            let _ = coordinator.join();
        }
    }
}

impl Drop for SteppedJob {
    fn drop(&mut self) {
        self.stop();
    }
}

impl fmt::Debug for SteppedJob {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.handle.fmt(f)
    }
}
