//! The retry state of one tuple, accumulated over its failed attempts.

use std::time::Instant;

use crate::Failure;
use crate::ack::{FailedAttempt, History};
use crate::base::failure::Finality;
use crate::progress::ProgressToken;

/// The failure that indicated an outage, and the schedule's `recovery_count` at that time.
#[derive(Debug)]
pub(super) struct OutageEvidence {
    pub(super) failure: Failure,
    pub(super) recovery_count: u64,
}

#[derive(Debug, Default)]
pub(crate) struct RetryState {
    /// The number of failed attempts, excluding those that a stage deferred without executing the tuple.
    pub(crate) failed_attempts: u32,
    /// The number of failed attempts outside an outage, which count towards the retry limit.
    pub(super) counted_attempts: u32,
    /// The time from which `outage_timeout` is measured. It is reset by a failure outside an outage, and when another
    /// tuple that failed during an outage is acked.
    pub(super) outage_since: Option<Instant>,
    /// Set once the tuple has failed during an outage.
    pub(super) outage_evidence: Option<OutageEvidence>,
    /// The first of the tuple's failures outside an outage. A failure during an outage clears it.
    pub(super) first_counted_failure: Option<Failure>,
    pub(crate) history: History,
    /// The stages that failed the latest attempt.
    pub(crate) failed_stages: Vec<String>,
    /// The stages that have failed any attempt.
    pub(super) all_failed_stages: Vec<String>,
    /// Holds the watermark back during the backoff. It moves to the batch of the next attempt.
    pub(crate) progress: Option<ProgressToken>,
}

impl RetryState {
    /// Creates the state of a tuple with no attempts yet. `history` determines which stages process it.
    pub(crate) fn with_history(history: History) -> Self {
        Self { all_failed_stages: history.target_stages.clone(), history, ..Self::default() }
    }

    /// Adds a failed attempt, and returns its failure.
    pub(crate) fn record_attempt(&mut self, attempt: FailedAttempt) -> Failure {
        self.history.add_attempt(&attempt);
        self.failed_attempts = self.failed_attempts.saturating_add(u32::from(!attempt.failure.is_deferred()));
        self.failed_attempts = self.failed_attempts.max(attempt.failure.attempts_downstream);
        self.failed_stages = attempt.stages.into_vec();
        self.all_failed_stages.extend_from_slice(&self.failed_stages);
        self.all_failed_stages.sort_unstable();
        self.all_failed_stages.dedup();
        self.progress = attempt.progress;
        attempt.failure.escalate(if attempt.has_unidentified_parts { Finality::Applied } else { Finality::Retryable })
    }

    /// Returns `failure` for a tuple that will not be retried, with its finality raised by what earlier attempts did.
    pub(crate) fn get_final_failure(&self, failure: Failure) -> Failure {
        let absorbed = if self.history.has_absorbed_parts() { Finality::PartlyApplied } else { Finality::Retryable };
        failure.escalate(self.history.final_failure.iter().map(Failure::get_finality).fold(absorbed, Finality::max))
    }

    /// Returns the history that the next attempt must carry, if any.
    pub(crate) fn get_retry_history(&self) -> Option<History> {
        self.history.affects_retry().then(|| self.history.clone())
    }
}
