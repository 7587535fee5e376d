//! One task's metrics. Its worker updates them once per turn, and a report reads them from any thread.

use std::collections::VecDeque;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant, SystemTime};

use parking_lot::{Mutex, MutexGuard};

use super::{Incident, StageReport};
use crate::Failure;

/// The number of recent failures that a job retains for its reports.
const MAX_RECENT_INCIDENTS: usize = 32;

/// How long a job stays unhealthy after it loses a tuple.
const UNHEALTHY_AFTER_LOSS: Duration = Duration::from_secs(60);

/// A job's most recent failures, and the first failure that lost a tuple.
#[derive(Debug, Default)]
pub(crate) struct Incidents {
    recent: Mutex<VecDeque<Incident>>,
    pub(crate) first_loss: OnceLock<Failure>,
}

impl Incidents {
    pub(crate) fn record(&self, failure: &Failure) {
        let mut recent = self.recent.lock();
        if recent.len() == MAX_RECENT_INCIDENTS {
            recent.pop_front();
        }
        recent.push_back(Incident { at: SystemTime::now(), failure: failure.clone() });
    }

    pub(crate) fn recent(&self) -> Vec<Incident> {
        self.recent.lock().iter().cloned().collect()
    }
}

#[derive(Debug)]
pub(crate) struct TaskMetrics {
    pub(crate) stage: Arc<str>,
    pub(crate) incidents: Arc<Incidents>,
    counts: Mutex<Counts>,
}

#[derive(Debug)]
pub(crate) struct Counts {
    /// This task's contribution to its stage's report.
    pub(crate) stage: StageReport,
    blocked_since: Option<Instant>,
    last_loss: Option<(Instant, Failure)>,
}

impl Counts {
    /// Records a turn. `blocked` is whether the turn ended under back-pressure.
    pub(crate) fn end_turn(&mut self, started: Instant, ended: Instant, blocked: bool) {
        let duration = ended - started;
        self.stage.turns += 1;
        self.stage.busy += duration;
        self.stage.longest_turn = self.stage.longest_turn.max(duration);
        self.stage.blocked += self.blocked_until(started);
        self.blocked_since = blocked.then_some(ended);
    }

    fn blocked_until(&self, now: Instant) -> Duration {
        self.blocked_since.map_or(Duration::ZERO, |since| now - since)
    }
}

impl TaskMetrics {
    pub(crate) fn new(stage: &Arc<str>, incidents: &Arc<Incidents>) -> Arc<Self> {
        let counts = Mutex::new(Counts { stage: StageReport::default(), blocked_since: None, last_loss: None });
        Arc::new(Self { stage: stage.clone(), incidents: incidents.clone(), counts })
    }

    pub(crate) fn counts(&self) -> MutexGuard<'_, Counts> {
        self.counts.lock()
    }

    /// Counts failed `tuples` that will not be retried, dead-lettered or reported to a sender.
    pub(crate) fn record_loss(&self, tuples: u64, failure: &Failure) {
        if tuples == 0 {
            return;
        }
        let (before, lost) = {
            let counts = &mut *self.counts();
            counts.last_loss = Some((Instant::now(), failure.clone()));
            let lost = &mut counts.stage.lost;
            (std::mem::replace(lost, *lost + tuples), *lost)
        };
        // Log only when the count doubles, so that many bad tuples do not flood the log.
        if before.checked_ilog2() != lost.checked_ilog2() {
            self.incidents.first_loss.get_or_init(|| failure.clone());
            log::error!("stage `{}` has lost {lost} tuple(s); the latest: {failure}", self.stage);
        }
    }

    /// Returns the task's latest loss, if it is recent enough to make the job unhealthy.
    pub(crate) fn get_recent_loss(&self) -> Option<Failure> {
        let (lost_at, failure) = self.counts().last_loss.clone()?;
        (lost_at.elapsed() < UNHEALTHY_AFTER_LOSS).then_some(failure)
    }

    pub(crate) fn add_to(&self, total: &mut StageReport, now: Instant) {
        let counts = self.counts();
        total.add(&counts.stage);
        total.blocked += counts.blocked_until(now);
    }
}
