//! Handles the tuple failures of one task: counts them, tracks outages, and stops a job that would lose a tuple.

use std::sync::atomic::AtomicBool;
use std::sync::{Arc, OnceLock};

use crate::base::failure::FailureStreak;
use crate::metrics::TaskMetrics;
use crate::sync::notifier::TaskNotifier;
use crate::{BoxError, Failure};

/// The job-wide state that determines how failures are handled.
#[derive(Debug, Default)]
pub(crate) struct JobFailureState {
    /// The notifier of the checkpoint coordinator, if the job has a state directory.
    pub(crate) coordinator_notifier: OnceLock<Arc<TaskNotifier>>,
    /// The first failure of a tuple with no copy to retry. No further checkpoint is written, because only a restart
    /// from the last one can repeat that tuple.
    pub(crate) unrecoverable: OnceLock<Failure>,
    /// Whether the job is aborting, so that a dropped tuple is not attributed to its stage.
    pub(crate) is_aborting: AtomicBool,
}

#[derive(Debug)]
pub(crate) struct FailureHandler {
    pub(crate) metrics: Arc<TaskMetrics>,
    pub(crate) streak: Arc<FailureStreak>,
    pub(super) job: Arc<JobFailureState>,
}

impl FailureHandler {
    pub(crate) fn new(metrics: &Arc<TaskMetrics>, job: &Arc<JobFailureState>) -> Arc<Self> {
        Arc::new(Self { metrics: metrics.clone(), streak: Arc::default(), job: job.clone() })
    }

    /// Counts `tuple_count` tuples that this task failed with `error`, and returns their failure.
    pub(crate) fn create_failure(&self, tuple_count: u64, error: BoxError) -> Failure {
        let failure = Failure::in_streak(&self.metrics.stage, error, self.streak.clone());
        self.metrics.counts().stage.failed += tuple_count;
        self.metrics.incidents.record(&failure);
        failure
    }

    /// Handles failed tuples that have no copy to retry. With a state directory, it stops the job so that a restart
    /// replays them. Otherwise it counts them as lost.
    pub(crate) fn handle_unretried(&self, tuple_count: u64, failure: &Failure) {
        match self.job.coordinator_notifier.get() {
            Some(coordinator_notifier) if tuple_count > 0 && !failure.is_fatal() => {
                self.job.unrecoverable.get_or_init(|| failure.clone());
                coordinator_notifier.notify();
            }
            _ => self.metrics.record_loss(tuple_count, failure),
        }
    }
}
