//! A job that runs on its own worker threads.

use std::fmt;
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use super::Plan;
use super::worker::create_deadline_error;
use crate::{Config, Error, ErrorKind, JobHandle, Report};

/// How long dropping a job waits for it to drain.
const DROP_DRAIN_TIMEOUT: Duration = Duration::from_secs(30);

/// How long past its deadline a job waits for user code to return before it detaches that thread.
const JOIN_GRACE_PERIOD: Duration = Duration::from_secs(2);

/// A running topology, returned by [`Topology::start`](crate::Topology::start).
///
/// Dropping it drains it, waiting up to 30 s, and logs any error.
#[must_use = "dropping a job stops it; call `join` to let it run to its end"]
pub struct Job {
    handle: JobHandle,
    /// Each worker thread with the names of its stages. Empty once joined.
    threads: Vec<(JoinHandle<()>, Vec<Arc<str>>)>,
}

impl Job {
    pub(crate) fn start(plan: Plan, config: &Config) -> Result<Self, Error> {
        let (handle, workers) = plan.assign_to_workers(config);
        let mut job = Self { handle: handle.clone(), threads: Vec::new() };
        let spawned = workers.into_iter().enumerate().try_for_each(|(index, worker)| {
            let stages = worker.stages();
            worker.spawn(format!("spoutline-{index}")).map(|thread| job.threads.push((thread, stages)))
        });
        if spawned.is_none() {
            job.finish()?;
        }
        Ok(job)
    }

    /// Returns a handle with which other threads can control and monitor the job.
    pub fn handle(&self) -> JobHandle {
        self.handle.clone()
    }

    /// See [`JobHandle::pause`].
    pub fn pause(&self) {
        self.handle.pause();
    }

    /// See [`JobHandle::resume`].
    pub fn resume(&self) {
        self.handle.resume();
    }

    /// See [`JobHandle::report`].
    pub fn report(&self) -> Report {
        self.handle.report()
    }

    /// Shuts down gracefully, as [`JobHandle::drain`] does, and then [joins](Self::join).
    pub fn drain(self, within: Duration) -> Result<Report, Error> {
        self.handle.drain(within);
        self.join()
    }

    /// Shuts down immediately, as [`JobHandle::abort`] does, and then [joins](Self::join). The error counts the
    /// unprocessed tuples.
    pub fn abort(self) -> Result<Report, Error> {
        self.handle.abort();
        self.join()
    }

    /// Blocks until the spouts have ended or a drain has completed, and every tuple is acked or failed.
    ///
    /// All threads have exited on return, except one that is still in user code 2 s after a deadline or an abort.
    ///
    /// # Errors
    /// A stage failed or panicked, the job was aborted, or tuples were lost. [`Error::report`] has the final metrics.
    pub fn join(mut self) -> Result<Report, Error> {
        self.finish()
    }

    fn finish(&mut self) -> Result<Report, Error> {
        let control = self.handle.control();
        let mut deadline = None;
        // Workers enforce the deadline themselves. This timeout covers a worker that is blocked in user code.
        let stuck = loop {
            let changed =
                control.shutdown.wait_until(deadline.map(|deadline| deadline + JOIN_GRACE_PERIOD), |shutdown| {
                    (shutdown.running_workers == 0 || shutdown.deadline != deadline)
                        .then_some((shutdown.running_workers, shutdown.deadline))
                });
            match changed {
                Some((0, _)) => break false,
                Some((_, earliest)) => deadline = earliest,
                None => break true,
            }
        };
        let mut detached_stages = Vec::new();
        for (thread, stages) in self.threads.drain(..) {
            if stuck && !thread.is_finished() {
                detached_stages.extend(stages.iter().map(|stage| format!("`{stage}`")));
            } else if thread.join().is_err() {
                control
                    .shutdown
                    .update(|shutdown| _ = shutdown.error.insert(Error::new(ErrorKind::Panic, "a worker panicked")));
            }
        }
        if !detached_stages.is_empty() {
            control.abort(create_deadline_error(), Instant::now());
            let note =
                format!("; a call in {} has not returned, so its thread was detached", detached_stages.join(" or "));
            control.shutdown.update(|shutdown| shutdown.error.iter_mut().for_each(|error| error.append(&note)));
        }
        self.handle.take_result()
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        if !self.threads.is_empty() {
            self.handle.drain(DROP_DRAIN_TIMEOUT);
            if let Err(error) = self.finish() {
                log::error!("{:?} was dropped, and ended with an error: {error}", self.handle);
            }
        }
    }
}

impl fmt::Debug for Job {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.handle.fmt(f)
    }
}
