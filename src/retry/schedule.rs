//! The retry schedule and circuit breaker: a failed tuple is due after its backoff, or after an outage ends.
//!
//! It reads no clock, and stores only tuple ids.

use std::collections::{BTreeSet, VecDeque};
use std::time::{Duration, Instant};

use super::state::{OutageEvidence, RetryState};
use crate::base::failure::OUTAGE_THRESHOLD;
use crate::base::retry_policy::RetryPolicy;
use crate::base::time::{deadline_after, earliest};
use crate::{Failure, Outcome};

/// The bounds of the probe interval. The maximum bounds the delay in detecting that an outage has ended.
const MIN_PROBE_INTERVAL: Duration = Duration::from_millis(1);
const MAX_PROBE_INTERVAL: Duration = Duration::from_secs(1);

/// Once a tuple has failed this many attempts, its failure can make the job unhealthy even outside an outage.
const UNHEALTHY_AFTER_ATTEMPTS: u32 = 4;

/// The action that follows a tuple's failed attempt.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum RetryDecision {
    Retry,
    /// The tuple waits until the outage ends, and the attempt does not count towards the retry limit.
    AwaitRecovery,
    GiveUp,
}

struct Outage {
    /// The latest failure that indicates the outage. The next success at the same task ends the outage.
    failure: Failure,
    /// The id and the backoff deadline of each tuple that waits for the outage to end, in probe order.
    waiting: VecDeque<(u64, Instant)>,
    policy: RetryPolicy,
    probe_count: u32,
    next_probe: Instant,
    /// The number of new tuples that may be sent, as probes that distinguish an outage from consecutive poison tuples.
    new_tuple_credit: usize,
}

#[derive(Default)]
pub(crate) struct RetrySchedule {
    due: BTreeSet<(Instant, u64)>,
    outage: Option<Outage>,
    outage_timeout: Duration,
    /// The number of *recoveries*: tuples that were acked after failing during an outage.
    recovery_count: u64,
    /// The failure of a tuple that has waited for `outage_timeout`.
    timed_out: Option<Failure>,
    /// The latest failure of a tuple that has failed at least [`UNHEALTHY_AFTER_ATTEMPTS`] times.
    repeated_failure: Option<Failure>,
}

impl RetrySchedule {
    pub(crate) fn new(outage_timeout: Duration) -> Self {
        Self { outage_timeout, ..Self::default() }
    }

    /// Decides the action after `failure`, which `state` has just recorded, and begins an outage if `failure` shows
    /// one.
    pub(crate) fn decide_retry(
        &mut self,
        state: &mut RetryState,
        failure: &Failure,
        policy: RetryPolicy,
        now: Instant,
    ) -> RetryDecision {
        if !failure.is_retryable() {
            return RetryDecision::GiveUp;
        }
        if state.failed_attempts >= UNHEALTHY_AFTER_ATTEMPTS {
            self.repeated_failure = Some(failure.clone());
        }
        // An outage covers all tasks of a stage: one with a shorter failure streak may only have received fewer tuples.
        let is_outage = |failure: &&Failure| failure.is_transient() || failure.get_streak_length() >= OUTAGE_THRESHOLD;
        let sibling_failure = self.get_outage().filter(|other| {
            other.stage() == failure.stage() && other.get_streak_length() >= OUTAGE_THRESHOLD && !other.is_transient()
        });
        let evidence = Some(failure).filter(is_outage).or(sibling_failure).filter(|_| policy.retries.is_none());
        let Some(evidence) = evidence.cloned() else {
            state.outage_since = None;
            state.first_counted_failure.get_or_insert_with(|| failure.clone());
            state.counted_attempts = state.counted_attempts.saturating_add(1);
            let is_within_limit = state.counted_attempts <= policy.get_limit();
            return if is_within_limit { RetryDecision::Retry } else { RetryDecision::GiveUp };
        };
        if now - *state.outage_since.get_or_insert(now) >= self.outage_timeout {
            self.timed_out = Some(failure.clone());
        }
        let recovery_count = self.recovery_count;
        if state.outage_evidence.as_ref().is_none_or(|earlier| earlier.recovery_count != recovery_count) {
            state.outage_since = None;
        }
        // If a success has since refuted the earlier evidence, keep that evidence, so that the tuple remains a
        // suspected poison tuple until `recovery_count` changes.
        if !self.is_outage_refuted(state) {
            state.outage_evidence = Some(OutageEvidence { failure: evidence.clone(), recovery_count });
        }
        state.first_counted_failure = None;
        let outage = self.outage.get_or_insert_with(|| Outage {
            failure: evidence.clone(),
            waiting: VecDeque::new(),
            policy,
            probe_count: 1,
            next_probe: deadline_after(now, get_probe_interval(policy, 1)),
            new_tuple_credit: 0,
        });
        outage.failure = evidence;
        if state.failed_attempts == 1 {
            outage.new_tuple_credit = 0;
        }
        RetryDecision::AwaitRecovery
    }

    /// Schedules the next attempt at tuple `id`, after a `decision` other than [`RetryDecision::GiveUp`].
    pub(crate) fn insert(
        &mut self,
        id: u64,
        state: &RetryState,
        decision: RetryDecision,
        policy: RetryPolicy,
        now: Instant,
    ) {
        match self.outage.as_mut().filter(|_| decision == RetryDecision::AwaitRecovery) {
            Some(outage) => {
                outage.waiting.push_back((id, deadline_after(now, get_probe_interval(policy, state.failed_attempts))))
            }
            None => self.insert_at(id, deadline_after(now, policy.get_backoff(state.counted_attempts))),
        }
    }

    pub(crate) fn insert_at(&mut self, id: u64, due: Instant) {
        self.due.insert((due, id));
    }

    /// Records `count` acked first attempts. During an outage, each adds 2 to `new_tuple_credit`, as in TCP slow start.
    #[inline]
    pub(crate) fn record_first_acks(&mut self, count: usize) {
        if let Some(outage) = &mut self.outage {
            outage.new_tuple_credit = outage.new_tuple_credit.saturating_add(2 * count);
        }
    }

    /// Records that a retry of the tuple with `state` has succeeded, which ends any outage.
    pub(crate) fn record_retry_ack(&mut self, state: &RetryState) {
        self.recovery_count += u64::from(state.outage_since.is_some());
        self.end_outage();
    }

    /// Returns the stages that have failed the tuple, if it is a suspected poison tuple. Its next failure at those
    /// stages does not count towards an outage. Otherwise, unrelated poison tuples would be detected as an outage once
    /// only their retries are left.
    ///
    /// A tuple is a suspect if it is a redelivered dead letter, or if the task that failed it has had a success since.
    /// Suspicion from a failure during an outage expires when another tuple of an outage is acked (a recovery), which
    /// shows that the outage was real.
    pub(crate) fn get_suspect_stages<'a>(&self, state: &'a RetryState) -> &'a [String] {
        let is_suspect = self.is_outage_refuted(state)
            || state.first_counted_failure.as_ref().is_some_and(Failure::is_followed_by_success)
            || !state.history.target_stages.is_empty();
        if is_suspect { &state.all_failed_stages } else { &[] }
    }

    /// Returns whether the tuple's failure no longer looks like an outage: since `outage_evidence` was recorded, the
    /// failing task has had a success and `recovery_count` has not changed. A success at another task is not enough,
    /// because a probe can reach a task that has not failed the tuple yet.
    fn is_outage_refuted(&self, state: &RetryState) -> bool {
        let evidence = state.outage_evidence.as_ref().filter(|evidence| evidence.recovery_count == self.recovery_count);
        evidence.is_some_and(|evidence| evidence.failure.is_followed_by_success())
    }

    /// Ends the outage, if there is one. Each waiting tuple becomes due at its backoff deadline.
    pub(crate) fn end_outage(&mut self) {
        let waiting = self.outage.take().into_iter().flat_map(|outage| outage.waiting);
        self.due.extend(waiting.map(|(id, due)| (due, id)));
    }

    /// Ends the outage if the failing task's streak is below [`OUTAGE_THRESHOLD`]. Otherwise schedules any due probe.
    ///
    /// # Errors
    /// A tuple has waited for `outage_timeout`.
    pub(crate) fn poll(&mut self, now: Instant) -> Outcome {
        let Some(outage) = &mut self.outage else { return Ok(()) };
        if let Some(failure) = &self.timed_out {
            let timeout = self.outage_timeout;
            return Err(
                format!("its output has been failing for the `outage_timeout` of {timeout:?}: {failure}").into()
            );
        }
        if outage.failure.get_streak_length() < OUTAGE_THRESHOLD {
            self.end_outage();
        } else if outage.next_probe <= now {
            outage.probe_count = outage.probe_count.saturating_add(1);
            outage.next_probe = deadline_after(now, get_probe_interval(outage.policy, outage.probe_count));
            outage.new_tuple_credit = outage.new_tuple_credit.max(1);
            self.due.extend(outage.waiting.pop_front().map(|(id, _)| (now, id)));
        }
        Ok(())
    }

    /// Returns the id of the next tuple that is due by `now`.
    #[inline]
    pub(crate) fn peek_due(&self, now: Instant) -> Option<u64> {
        self.due.first().filter(|&&(due, _)| due <= now).map(|&(_, id)| id)
    }

    pub(crate) fn pop_due(&mut self, now: Instant) -> Option<u64> {
        self.peek_due(now).inspect(|_| _ = self.due.pop_first())
    }

    /// Returns the time at which the next retry or probe is due.
    pub(crate) fn get_deadline(&self) -> Option<Instant> {
        earliest(self.due.first().map(|&(due, _)| due), self.get_next_probe())
    }

    pub(crate) fn get_next_probe(&self) -> Option<Instant> {
        self.outage.as_ref().map(|outage| outage.next_probe)
    }

    /// Returns the latest failure of the current outage, if there is one.
    #[inline]
    pub(crate) fn get_outage(&self) -> Option<&Failure> {
        self.outage.as_ref().map(|outage| &outage.failure)
    }

    /// Returns the failure that makes the job unhealthy: that of the current outage, or else `repeated_failure` if its
    /// task has had no success since and `waiting_count` tuples, at least [`OUTAGE_THRESHOLD`], await a retry. The
    /// waiting tuples are then either poison tuples or in an undetected outage.
    #[inline]
    pub(crate) fn get_blocking_failure(&self, waiting_count: usize) -> Option<&Failure> {
        let repeated = self.repeated_failure.as_ref().filter(|_| waiting_count as u64 >= OUTAGE_THRESHOLD);
        self.get_outage().or(repeated.filter(|failure| !failure.is_followed_by_success()))
    }

    /// Returns the number of new tuples that may be sent during an outage, or `None` if there is no outage.
    #[inline]
    pub(crate) fn get_new_tuple_credit(&self) -> Option<usize> {
        self.outage.as_ref().map(|outage| outage.new_tuple_credit)
    }

    #[inline]
    pub(crate) fn record_new_tuples(&mut self, count: usize) {
        if let Some(outage) = &mut self.outage {
            outage.new_tuple_credit = outage.new_tuple_credit.saturating_sub(count);
        }
    }
}

fn get_probe_interval(policy: RetryPolicy, probe_count: u32) -> Duration {
    policy.get_backoff(probe_count).clamp(MIN_PROBE_INTERVAL, MAX_PROBE_INTERVAL)
}
