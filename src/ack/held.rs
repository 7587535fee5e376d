//! [`Held`], the handle with which a bolt acks its input asynchronously.

use std::fmt;
use std::sync::atomic::Ordering;
use std::sync::{Arc, OnceLock};

use smallvec::SmallVec;

use super::{AckToken, FailureHandler, Hold};
use crate::BoxError;
use crate::base::failure::Finality;
use crate::progress::ProgressToken;

/// Keeps input tuples pending after their bolt has returned. Created by [`Output::hold`](crate::Output::hold).
///
/// It can move to any thread. Dropping it without [`Held::ack`] fails its tuples.
#[must_use = "dropping a Held fails its tuples; call `ack`"]
pub struct Held {
    pub(crate) tokens: SmallVec<[AckToken; 1]>,
    /// One token that covers all of `tokens`, created on first use. Outputs from `emit_anchored` share it.
    pub(crate) joint: OnceLock<AckToken>,
    pub(crate) tuples: u64,
    /// How many of `tuples` no spout tracks.
    pub(crate) untracked: u64,
    pub(crate) failures: Arc<FailureHandler>,
    /// Delays checkpoints while the tuples are held. This guard is dropped after the tokens are released.
    pub(crate) hold: Option<Hold>,
    /// Holds the watermark back while the tuples are held.
    pub(crate) progress: Option<ProgressToken>,
    /// [`Finality::Applied`] if the bolt has applied the tuples to its state.
    pub(crate) finality: Finality,
}

impl Held {
    /// Creates a handle with no tuples.
    pub(crate) fn empty(failures: Arc<FailureHandler>) -> Self {
        let (tokens, joint) = Default::default();
        Self {
            tokens,
            joint,
            tuples: 0,
            untracked: 0,
            failures,
            hold: None,
            progress: None,
            finality: Finality::Retryable,
        }
    }

    /// Returns the token for an output that is anchored to these tuples, or `None` if none is tracked.
    pub(crate) fn anchor(&self) -> Option<AckToken> {
        let joint = || self.joint.get_or_init(|| AckToken::joint(&self.tokens)).duplicate();
        (!self.tokens.is_empty()).then(joint)
    }

    /// Acks the tuples for this bolt. Outputs that are anchored to them must still complete.
    pub fn ack(mut self) {
        if self.tuples > 0 {
            self.failures.streak.record_success();
        }
        self.release();
    }

    /// Fails the tuples, as an error from [`Bolt::execute`](crate::Bolt::execute) would have.
    pub fn fail(mut self, error: impl Into<BoxError>) {
        self.fail_tuples(error.into());
    }

    /// Adds the tuples of `other`, so that they are all acked, failed or anchored to together.
    pub fn merge(&mut self, mut other: Self) {
        self.joint.take().into_iter().chain(other.joint.take()).for_each(AckToken::release);
        self.tokens.append(&mut other.tokens);
        self.tuples += std::mem::take(&mut other.tuples);
        self.untracked += other.untracked;
        self.hold = self.hold.take().or(other.hold.take());
        self.progress = ProgressToken::join(self.progress.take(), other.progress.take());
        self.finality = self.finality.max(other.finality);
    }

    fn fail_tuples(&mut self, error: BoxError) {
        if self.tuples > 0 {
            let failure = self.failures.create_failure(self.tuples, error).escalate(self.finality);
            self.failures.streak.record_failure(&failure, |visit| {
                self.tokens.iter().for_each(|token| token.visit_tuples(None, &self.failures.metrics.stage, visit))
            });
            self.tokens.iter().for_each(|token| token.fail_with_progress(None, &failure, self.progress.as_ref()));
            self.failures.handle_unretried(self.untracked, &failure);
        }
        self.release();
    }

    fn release(&mut self) {
        self.tuples = 0;
        self.tokens.drain(..).chain(self.joint.take()).for_each(AckToken::release);
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        // In an abort, dropping the tokens reports to the spout that the job stopped.
        if self.tuples > 0 && !self.failures.job.is_aborting.load(Ordering::Acquire) {
            self.fail_tuples("a held tuple was dropped without an ack".into());
        }
    }
}

impl fmt::Debug for Held {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Held").field("stage", &self.failures.metrics.stage).field("tuples", &self.tuples).finish()
    }
}
