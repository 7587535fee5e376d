//! The liveness, readiness and health of the jobs that use a port.
//!
//! Liveness reads only a job's control state. Health calls its observers, which are user code, so that runs off the
//! event loop and its result is cached.

use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::background_queue::BackgroundQueue;
use super::hook::run_hook;
use crate::Metrics;
use crate::api::control::{Control, Phase};

/// How long a result of the observers is reused.
const CACHE_DURATION: Duration = Duration::from_millis(100);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Probe {
    Liveness,
    Readiness,
    Health,
}

/// The part of readiness that the port's handler knows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum InputState {
    Accepting,
    /// A request has recently got 503 from the job. The port is ready only if the job is healthy, so that overload
    /// alone does not take every replica out of a load balancer.
    Refusing,
    Closed,
}

#[derive(Default)]
pub(super) struct Health {
    /// Weak, because a job's observers own the port's state.
    jobs: Mutex<Vec<Weak<Control>>>,
    /// When the observers last returned, and whether they reported no problem.
    cached_result: Mutex<Option<(Instant, bool)>>,
    background_queue: BackgroundQueue,
}

impl Health {
    pub(super) fn add_job(&self, control: &Arc<Control>) {
        let mut jobs = self.jobs.lock();
        jobs.retain(|job| job.strong_count() > 0 && job.as_ptr() != Arc::as_ptr(control));
        jobs.push(Arc::downgrade(control));
    }

    fn list_jobs(&self) -> Vec<Arc<Control>> {
        self.jobs.lock().iter().filter_map(Weak::upgrade).collect()
    }

    /// Calls `on_result` with whether `probe` passes, possibly on another thread. Does not block.
    pub(super) fn check(
        self: &Arc<Self>,
        probe: Probe,
        input: InputState,
        on_result: impl FnOnce(bool) + Send + 'static,
    ) {
        let (mut has_failed, mut is_running) = (false, true);
        for job in self.list_jobs() {
            job.shutdown.read(|shutdown| {
                has_failed |= shutdown.failure.is_some();
                let has_started = shutdown.running_workers > 0;
                is_running &= shutdown.ended_at.is_some() || (has_started && job.phase() == Phase::Running);
            });
        }
        let result = match (probe, input) {
            _ if has_failed => Some(false),
            (Probe::Readiness, _) if !is_running || input == InputState::Closed => Some(false),
            (Probe::Liveness, _) | (Probe::Readiness, InputState::Accepting) => Some(true),
            (Probe::Health | Probe::Readiness, _) => self.get_cached_result(),
        };
        if let Some(result) = result {
            return on_result(result);
        }
        let health = Arc::clone(self);
        self.background_queue
            .submit(move || on_result(health.get_cached_result().unwrap_or_else(|| health.run_observers())));
    }

    fn get_cached_result(&self) -> Option<bool> {
        self.cached_result.lock().filter(|(checked_at, _)| checked_at.elapsed() < CACHE_DURATION).map(|(_, it)| it)
    }

    /// Returns whether no observer of any job reports a problem.
    fn run_observers(&self) -> bool {
        let is_healthy = self.list_jobs().iter().all(|job| {
            job.observers.lock().iter().all(|(_, observe)| {
                let mut metrics = Metrics::default();
                run_hook("an observer", || observe(&mut metrics)).is_some() && metrics.problems().is_empty()
            })
        });
        *self.cached_result.lock() = Some((Instant::now(), is_healthy));
        is_healthy
    }
}
