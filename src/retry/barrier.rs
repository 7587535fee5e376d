//! A retry point's vote on each checkpoint, which ensures that no checkpoint completes past an undelivered output.
//!
//! The barrier is forwarded immediately where possible, and the checkpoint is approved once all pre-barrier outputs
//! have settled. A retry of a pre-barrier output would reach stateful stages after their snapshot, so such a retry
//! vetoes the checkpoint. After [`MAX_VETO_PERIOD`] of vetoes, the barrier is held until the retries end, which
//! back-pressures the input.

use std::time::{Duration, Instant};

use crate::checkpoint::CheckpointVoter;

const MAX_VETO_PERIOD: Duration = Duration::from_secs(30);

/// How long a barrier waits for outputs in flight. It is bounded because a bolt may hold them until the barrier
/// arrives.
const IN_FLIGHT_TIMEOUT: Duration = Duration::from_secs(1);

/// A summary of a retry point's undelivered outputs.
#[derive(Clone, Copy)]
pub(super) struct Outstanding {
    pub(super) has_unsettled: bool,
    pub(super) has_unsent: bool,
    pub(super) has_failed: bool,
    /// During an outage the barrier does not block input, because some outages end only when a new tuple succeeds.
    pub(super) is_in_outage: bool,
}

pub(super) struct BarrierVote {
    voter: CheckpointVoter,
    /// Whether a stateful stage is downstream, or a failure changes the state of `dedup`. If not, a retry after the
    /// barrier cannot make the checkpoint inconsistent.
    feeds_state: bool,
    may_block_input: bool,
    /// The sequence number of the first output after the last forwarded barrier. `None` once the vote is submitted.
    barrier_sequence: Option<u64>,
    /// Whether the stage's state has changed since the snapshot that belongs to the held barrier.
    is_snapshot_stale: bool,
    vetoed_since: Option<Instant>,
    waiting_since: Option<Instant>,
}

impl BarrierVote {
    pub(super) fn new(voter: CheckpointVoter, feeds_state: bool, may_block_input: bool) -> Self {
        let (barrier_sequence, is_snapshot_stale, vetoed_since, waiting_since) = Default::default();
        Self { voter, feeds_state, may_block_input, barrier_sequence, is_snapshot_stale, vetoed_since, waiting_since }
    }

    /// Returns whether the barrier may be forwarded now, and if so records that it was. `next_sequence` is the sequence
    /// number of the first output after the barrier.
    pub(super) fn try_forward_barrier(&mut self, next_sequence: u64, outstanding: Outstanding, now: Instant) -> bool {
        let must_succeed =
            self.may_block_input && self.vetoed_since.is_some_and(|since| now - since >= MAX_VETO_PERIOD);
        let is_within_timeout = now < *self.waiting_since.get_or_insert(now) + IN_FLIGHT_TIMEOUT;
        let must_wait = self.feeds_state
            && match outstanding {
                Outstanding { has_failed: true, is_in_outage, .. } => must_succeed && !is_in_outage,
                Outstanding { has_unsent, has_unsettled, .. } => {
                    is_within_timeout && (has_unsent || (must_succeed && has_unsettled))
                }
            };
        if !must_wait {
            self.voter.record_barrier();
            (self.barrier_sequence, self.waiting_since) = (Some(next_sequence), None);
            if std::mem::take(&mut self.is_snapshot_stale) || (outstanding.has_failed && outstanding.has_unsent) {
                self.veto_if_before_barrier(0, now);
            }
        }
        !must_wait
    }

    pub(super) fn get_deadline(&self, now: Instant) -> Option<Instant> {
        self.waiting_since.map(|since| since + IN_FLIGHT_TIMEOUT).filter(|&deadline| deadline > now)
    }

    /// Vetoes the checkpoint if output `sequence` precedes the barrier and `feeds_state` is set. Call it when that
    /// output fails or is sent from the slow path.
    pub(super) fn veto_if_before_barrier(&mut self, sequence: u64, now: Instant) {
        if self.barrier_sequence.take_if(|barrier| self.feeds_state && sequence < *barrier).is_some() {
            self.vetoed_since.get_or_insert(now);
            self.voter.submit_vote(false);
        }
    }

    /// If a barrier is held, vetoes its checkpoint. Call it when a pre-barrier output changes the stage's state.
    pub(super) fn invalidate_snapshot(&mut self) {
        self.is_snapshot_stale |= self.waiting_since.is_some();
    }

    /// Approves the checkpoint if all pre-barrier outputs have settled.
    pub(super) fn poll(&mut self, first_unsettled: Option<u64>) {
        if self.barrier_sequence.take_if(|barrier| first_unsettled.is_none_or(|first| first >= *barrier)).is_some() {
            self.vetoed_since = None;
            self.voter.submit_vote(true);
        }
    }

    /// Returns the checkpoint round that covers the outcome of output `sequence`, and ensures that this round takes
    /// place.
    pub(super) fn request_round(&mut self, sequence: u64) -> u64 {
        self.voter.request_round(self.barrier_sequence.is_some_and(|barrier| sequence < barrier))
    }

    /// Approves every later checkpoint. Call it at the end of the stream, once all outputs have settled.
    pub(super) fn end(&mut self) {
        self.voter.submit_final();
    }
}
