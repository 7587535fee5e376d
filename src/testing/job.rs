//! A topology stepped on the calling thread.

use std::task::Waker;
use std::time::{Duration, Instant, SystemTime};

use crate::base::time::{Clock, deadline_after};
use crate::{Config, Error, JobHandle, Report, Step, SteppedJob, Topology};

/// A topology that runs only inside these methods, on a clock that moves only in [`advance`](Self::advance).
///
/// The seed determines the order in which tasks are scheduled, so a run is reproducible, and different seeds test
/// different interleavings. That holds unless a stage uses threads, sockets or the real clock.
///
/// ```
/// use std::time::Duration;
/// use spoutline::testing::{TestJob, feed};
/// use spoutline::{Spout, Topology, sink};
///
/// let (orders, spout) = feed();
/// let (shipped, collect) = sink::collect();
/// let topology = Topology::new("orders");
/// topology.spout("orders", spout.reliable()).sink("ship", collect);
///
/// let mut job = TestJob::new(topology, 1)?;
/// job.fail_next("ship", 1);
/// let id = orders.send("book");
/// job.run();
/// assert_eq!(shipped.take(), [""; 0]);
/// job.advance(Duration::from_millis(10)); // the first backoff
/// assert_eq!((shipped.take(), orders.acked()), (vec!["book"], vec![id]));
/// # Ok::<(), spoutline::Error>(())
/// ```
#[derive(Debug)]
pub struct TestJob {
    job: SteppedJob,
    clock: Clock,
    schedule: fastrand::Rng,
}

impl TestJob {
    /// Opens `topology` with the default settings, and the wall clock at the Unix epoch.
    pub fn new(topology: Topology, seed: u64) -> Result<Self, Error> {
        Self::with(topology, seed, Config::default(), SystemTime::UNIX_EPOCH)
    }

    /// Opens `topology` with `config`, and the wall clock at `wall_clock`.
    pub fn with(topology: Topology, seed: u64, config: Config, wall_clock: SystemTime) -> Result<Self, Error> {
        let clock = Clock::new_virtual(wall_clock);
        let job = SteppedJob::new(topology.plan(&config, clock)?, Waker::noop().clone());
        Ok(Self { job, clock, schedule: fastrand::Rng::with_seed(seed) })
    }

    /// Runs one turn of a random subset of the runnable tasks. Use it for a job that is never idle.
    pub fn step(&mut self) -> Step {
        self.job.worker.iter_mut().for_each(|worker| worker.clock = self.clock);
        self.job.step_with_skips(|| self.schedule.bool())
    }

    /// Runs until the job is idle: it needs new input or a clock advance to make progress.
    pub fn run(&mut self) -> Step {
        loop {
            match self.step() {
                Step::Busy => {}
                step => return step,
            }
        }
    }

    /// Advances the clock by `time`, running the job at each tick, timeout, backoff and timer in that interval.
    pub fn advance(&mut self, time: Duration) -> Step {
        let end = deadline_after(self.clock.now(), time);
        loop {
            match self.run() {
                Step::Idle(wake) if self.clock.now() < end => self.clock.advance_to(wake.map_or(end, |at| at.min(end))),
                step => return step,
            }
        }
    }

    /// Returns the virtual clock's time, which the deadline in [`Step::Idle`] refers to.
    pub fn now(&self) -> Instant {
        self.clock.now()
    }

    /// Advances the clock by `time` without running any task, as if the process were suspended.
    pub fn suspend(&mut self, time: Duration) {
        self.clock.advance_to(deadline_after(self.clock.now(), time));
    }

    /// Shifts the wall clock by `millis`, backwards if that is negative. Timers are not affected.
    pub fn step_wall_clock(&mut self, millis: i64) {
        self.clock.step_wall_clock(millis);
    }

    /// Makes the bolt or sink called `stage` fail its next `tuples` inputs without executing them.
    ///
    /// # Panics
    /// If there is no such bolt or sink.
    #[track_caller]
    pub fn fail_next(&mut self, stage: &str, tuples: u64) {
        let control = self.job.handle.control();
        let is_bolt = control.stage_graph.0.iter().any(|(name, inputs)| &**name == stage && !inputs.is_empty());
        assert!(is_bolt, "the topology has no bolt or sink called `{stage}`");
        *control.faults.get_or_init(Default::default).lock().entry(stage.into()).or_default() += tuples;
    }

    /// Returns the current metrics.
    pub fn report(&self) -> Report {
        self.job.handle.report_at(self.clock.now())
    }

    /// Returns a handle to pause, resume or abort the job.
    pub fn handle(&self) -> JobHandle {
        self.job.handle()
    }

    /// Runs until idle, drains the job with a deadline of one virtual hour, and returns its result.
    ///
    /// # Errors
    /// As for [`Job::join`](crate::Job::join).
    pub fn drain(mut self) -> Result<Report, Error> {
        let hour = Duration::from_secs(3600);
        self.run();
        self.job.handle.control().drain(self.clock.now() + hour);
        self.advance(hour);
        self.job.finish()
    }
}
