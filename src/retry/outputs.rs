//! A retry point's slow path: outputs that have failed, or that wait for an older output of their key.
//!
//! The outputs of a key are delivered in order. If newer ones were delivered before an older one's
//! failure was known, the older one is dropped if it is a window result that they revise. Otherwise it is
//! retried, and all newer ones are then resent. Resending only the newest would not suffice, because a
//! filter or a split may route that one away from a sink.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Instant;

use foldhash::HashMap;

use super::key_queue::{KeyQueue, OutputState};
use super::{RetryDecision, RetrySchedule, RetryState};
use crate::Failure;
use crate::ack::{AckEventLog, AckToken, FailedAttempt, History};
use crate::base::copier::Copier;
use crate::base::failure::OUTAGE_THRESHOLD;
use crate::base::ordering_key::is_row_key;
use crate::base::retry_policy::RetryPolicy;

/// The maximum number of keys in `newest_delivered`.
const MAX_KEYS_WITH_DEAD_LETTERS: usize = 65_536;

/// The ordering requirements for outputs with equal keys.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct KeyOrder {
    /// Whether at most one output per key may be in flight, because downstream stages could reorder them.
    pub(super) is_serial: bool,
    /// Whether a dead-lettered output can be redelivered from its copy. The key's newest output is then resent after
    /// it.
    pub(super) can_be_redelivered: bool,
}

/// One output on the slow path.
pub(super) struct TrackedOutput<T> {
    pub(super) item: T,
    pub(super) key: Option<u64>,
    pub(super) state: OutputState,
    pub(super) retry: RetryState,
    pub(super) policy: RetryPolicy,
    /// An ack token for the input that it is anchored to.
    pub(super) parent: Option<AckToken>,
    /// Whether it is a duplicate in `dedup`, which is dropped once an older output of its key is delivered.
    pub(super) is_duplicate: bool,
    /// The value of `send_count` at its latest attempt. 0 for a first attempt on the fast path.
    pub(super) send_number: u64,
    /// The `send_number` of its latest attempt that every downstream retry point must have forwarded, and not skipped
    /// as already received.
    pub(super) full_send_number: u64,
    /// If `is_serial`, the value of `send_count` at its latest ack or failure. Parallel sink tasks that hold outputs
    /// can write them in any order, so the send order does not show which write came last.
    pub(super) settle_number: u64,
    pub(super) was_bypassed: bool,
    /// Whether it is already dead-lettered, and is kept only to be resent to the sinks that accepted it.
    pub(super) is_given_up: bool,
    /// For an output that is redelivered or resent, its original sequence number.
    pub(super) original_sequence: Option<u64>,
}

impl<T> TrackedOutput<T> {
    /// Creates an output in state `Ready`. If `policy` is `None`, it inherits that of the task that tracks `parent`.
    pub(super) fn new(item: T, key: Option<u64>, parent: Option<AckToken>, policy: Option<RetryPolicy>) -> Self {
        let inherit_policy = || parent.as_ref()?.get_event_log()?.retry_policy.get().copied();
        Self {
            item,
            key,
            state: OutputState::Ready,
            retry: RetryState::default(),
            policy: policy.or_else(inherit_policy).unwrap_or_default(),
            parent,
            is_duplicate: false,
            send_number: 0,
            full_send_number: 0,
            settle_number: 0,
            was_bypassed: false,
            is_given_up: false,
            original_sequence: None,
        }
    }
}

pub(super) struct TrackedOutputs<T> {
    pub(super) order: KeyOrder,
    pub(super) schedule: RetrySchedule,
    /// The sequence numbers that have just become `InFlight`, for the retry point to send.
    pub(super) to_send: Vec<u64>,
    /// The outputs that have just been given up, with their sequence numbers, for the retry point to dead-letter.
    pub(super) given_up: Vec<(u64, TrackedOutput<T>, Failure)>,
    /// The number of outputs in `by_sequence` that have failed at least once.
    pub(super) failed_count: usize,
    by_sequence: BTreeMap<u64, TrackedOutput<T>>,
    by_key: HashMap<u64, KeyQueue>,
    /// For each key with a dead letter, the sequence number and the copy of its newest output delivered since.
    newest_delivered: HashMap<u64, Option<(u64, T)>>,
    /// Clones outputs. Set if an output can fail at one sink and succeed at another. Such an output may have to be
    /// resent after it is dead-lettered, because a retry of an older output overwrites it at the second sink.
    partial_delivery_copier: Option<Copier<T>>,
    event_log: Arc<AckEventLog>,
    /// A logical clock that advances at each send and, if `is_serial`, at each ack or failure.
    send_count: u64,
}

impl<T> TrackedOutputs<T> {
    pub(super) fn new(
        order: KeyOrder,
        partial_delivery_copier: Option<Copier<T>>,
        schedule: RetrySchedule,
        event_log: Arc<AckEventLog>,
    ) -> Self {
        let (to_send, given_up, failed_count, by_sequence, by_key, newest_delivered, send_count) = Default::default();
        Self {
            order,
            partial_delivery_copier,
            schedule,
            to_send,
            given_up,
            failed_count,
            by_sequence,
            by_key,
            newest_delivered,
            event_log,
            send_count,
        }
    }

    pub(super) fn len(&self) -> usize {
        self.by_sequence.len()
    }

    pub(super) fn get_first_sequence(&self) -> Option<u64> {
        self.by_sequence.first_key_value().map(|(&sequence, _)| sequence)
    }

    pub(super) fn contains(&self, sequence: u64) -> bool {
        self.by_sequence.contains_key(&sequence)
    }

    pub(super) fn get_mut(&mut self, sequence: u64) -> Option<&mut TrackedOutput<T>> {
        self.by_sequence.get_mut(&sequence)
    }

    pub(super) fn get_suspect_stages(&self, sequence: u64) -> Vec<String> {
        let output = self.by_sequence.get(&sequence);
        output.map_or_else(Vec::new, |output| self.schedule.get_suspect_stages(&output.retry).to_vec())
    }

    pub(super) fn has_key(&self, key: u64) -> bool {
        self.by_key.contains_key(&key)
    }

    /// Returns whether the new outputs of any key must take the slow path.
    pub(super) fn has_any_key(&self) -> bool {
        !self.by_key.is_empty() || !self.newest_delivered.is_empty()
    }

    pub(super) fn has_dead_letter(&self, key: u64) -> bool {
        self.newest_delivered.contains_key(&key)
    }

    /// Returns whether some output, other than a duplicate, still has to be sent or retried.
    pub(super) fn has_unsent(&self) -> bool {
        let is_unsent = |state| matches!(state, OutputState::Ready | OutputState::Scheduled | OutputState::Bypassed);
        self.by_sequence.values().rev().any(|output| is_unsent(output.state) && !output.is_duplicate)
    }

    /// Adds an output. One that is `Ready` is sent by the next [`advance`](Self::advance).
    pub(super) fn insert(&mut self, sequence: u64, output: TrackedOutput<T>) {
        if let Some(key) = output.key {
            self.by_key.entry(key).or_default().insert(sequence, output.state);
        }
        self.by_sequence.insert(sequence, output);
    }

    pub(super) fn on_held(&mut self, sequence: u64) {
        if self.by_sequence.get(&sequence).is_some_and(|output| output.state == OutputState::InFlight) {
            self.set_state(sequence, OutputState::Held);
            self.advance(sequence);
        }
    }

    pub(super) fn on_ack(&mut self, sequence: u64) {
        self.assign_settle_number(sequence);
        let Some(output) = self.by_sequence.get_mut(&sequence) else { return };
        if output.retry.failed_attempts > 0 {
            self.schedule.record_retry_ack(&output.retry);
        }
        self.failed_count -= usize::from(output.retry.failed_attempts > 0);
        let Some((key, queue)) = output.key.and_then(|key| Some((key, self.by_key.get_mut(&key)?))) else {
            output.retry.failed_attempts = 0;
            return self.discard(sequence);
        };
        // Keep `target_stages`: if a redelivered output is resent, it must go to the same branches.
        let History { target_stages, is_fully_absorbed, .. } = std::mem::take(&mut output.retry).history;
        output.retry.history = History { target_stages, is_fully_absorbed, ..History::default() };
        queue.deferred_acks.extend(output.parent.take());
        if output.send_number > 0 && queue.bypassed.is_empty() {
            queue.max_in_flight = queue.max_in_flight.map(|count| count + 1);
        }
        self.restore_bypassed(key);
        self.drop_duplicates(key, sequence);
        self.set_state(sequence, OutputState::Delivered);
        self.advance_key(key);
    }

    pub(super) fn on_failure(&mut self, sequence: u64, attempt: FailedAttempt, now: Instant) {
        self.assign_settle_number(sequence);
        let Some(output) = self.by_sequence.get_mut(&sequence) else { return };
        let had_failed = output.retry.failed_attempts > 0;
        let failure = output.retry.record_attempt(attempt);
        self.failed_count += usize::from(!had_failed && output.retry.failed_attempts > 0);
        let key = output.key;
        key.and_then(|key| self.by_key.get_mut(&key)).into_iter().for_each(|queue| queue.max_in_flight = Some(1));
        if failure.is_deferred() && failure.is_retryable() {
            self.set_state(sequence, OutputState::Ready);
            return self.advance(sequence);
        }
        let decision = self.schedule.decide_retry(&mut output.retry, &failure, output.policy, now);
        if self.should_bypass(sequence, decision, &failure) {
            self.set_state(sequence, OutputState::Bypassed);
            return self.advance(sequence);
        }
        key.into_iter().for_each(|key| self.restore_bypassed(key));
        if decision == RetryDecision::GiveUp {
            return self.give_up(sequence, failure);
        }
        self.set_state(sequence, OutputState::Ready);
        // Only the oldest unsent output of a key is scheduled. The newer ones are sent after it.
        let oldest = key.and_then(|key| self.by_key.get(&key)?.unsent.first().copied()).unwrap_or(sequence);
        if let Some(output) = self.by_sequence.get(&oldest).filter(|output| output.state == OutputState::Ready) {
            self.schedule.insert(oldest, &output.retry, decision, output.policy, now);
            self.set_state(oldest, OutputState::Scheduled);
        }
        if decision == RetryDecision::AwaitRecovery && oldest == sequence && !failure.is_transient() {
            self.probe_with_successor(sequence);
        }
        key.into_iter().for_each(|key| self.advance_key(key));
    }

    /// Sends the key's next untried output as a probe (a test of whether the outage is real), if output `sequence` has
    /// exceeded the retry limit during an outage. In a stream with one key, no other output could show that the
    /// failures come from poison tuples.
    fn probe_with_successor(&mut self, sequence: u64) {
        let output =
            self.by_sequence.get(&sequence).filter(|output| output.retry.failed_attempts > output.policy.get_limit());
        let Some(queue) = output.and_then(|output| self.by_key.get_mut(&output.key?)) else { return };
        let successor = queue.unsent.range(queue.last_probe.unwrap_or(0).max(sequence) + 1..).next().copied();
        if let Some(successor) = successor
            .filter(|next| self.by_sequence[next].state == OutputState::Ready && !self.by_sequence[next].is_duplicate)
        {
            queue.last_probe = Some(successor);
            // Stages would otherwise defer the probe, because an older output of its key has failed.
            self.by_sequence[&successor].key.into_iter().for_each(|key| self.event_log.unblock_key(key));
            self.send(successor);
        }
    }

    /// Sends the outputs whose backoff has ended.
    pub(super) fn release_due(&mut self, now: Instant) {
        while let Some(sequence) = self.schedule.pop_due(now) {
            if self.by_sequence.get(&sequence).is_some_and(|output| output.state == OutputState::Scheduled) {
                self.set_state(sequence, OutputState::Ready);
                self.advance(sequence);
            }
        }
    }

    /// Sends output `sequence`, and others of its key, as far as their order allows.
    pub(super) fn advance(&mut self, sequence: u64) {
        match self.by_sequence.get(&sequence).map(|output| (output.key, output.state)) {
            Some((Some(key), _)) => self.advance_key(key),
            Some((None, OutputState::Ready)) => self.send(sequence),
            _ => {}
        }
    }

    /// Processes the queue of `key` from the front: removes or resends delivered outputs, and sends ready ones.
    fn advance_key(&mut self, key: u64) {
        while let Some(queue) = self.by_key.get_mut(&key) {
            let (Some(&oldest), Some(&newest)) = (queue.all.first(), queue.all.last()) else {
                queue.deferred_acks.drain(..).for_each(AckToken::release);
                self.by_key.remove(&key);
                return self.event_log.unblock_key(key);
            };
            let next = queue.unsent.first().copied();
            if self.by_sequence[&oldest].state == OutputState::Delivered {
                let TrackedOutput { full_send_number, settle_number, .. } = self.by_sequence[&oldest];
                let is_overwritten =
                    full_send_number < queue.removed_send_number || settle_number < queue.removed_settle_number;
                if is_overwritten && (oldest == newest || !is_row_key(key)) {
                    self.resend_to_sinks(oldest);
                } else {
                    self.remove_delivered(key, oldest, oldest == newest);
                }
            } else if let Some(superseded) = next.filter(|&next| is_row_key(key) && next < newest) {
                self.discard(superseded);
            } else if let Some(next) = next.filter(|next| self.by_sequence[next].state == OutputState::Ready)
                && queue.in_flight_count
                    < if self.order.is_serial { 1 } else { queue.max_in_flight.unwrap_or(usize::MAX) }
            {
                if queue.in_flight_count == 0 {
                    self.event_log.unblock_key(key);
                }
                self.send(next);
            } else {
                if !self.by_sequence[&oldest].retry.history.is_fully_absorbed {
                    queue.deferred_acks.drain(..).for_each(AckToken::release);
                }
                return;
            }
        }
    }

    /// Returns whether to try the key's next output before output `sequence` is retried or given up. Detecting an
    /// outage takes several distinct failing tuples, which a stream with one key could not otherwise produce.
    fn should_bypass(&mut self, sequence: u64, decision: RetryDecision, failure: &Failure) -> bool {
        let Some(output) = self.by_sequence.get_mut(&sequence) else { return false };
        let Some(queue) = output.key.and_then(|key| self.by_key.get(&key)) else { return false };
        let is_candidate = match decision {
            RetryDecision::GiveUp => !std::mem::replace(&mut output.was_bypassed, true),
            RetryDecision::Retry => (1..OUTAGE_THRESHOLD as usize).contains(&queue.bypassed.len()),
            RetryDecision::AwaitRecovery => false,
        };
        let (has_default_limit, is_row) = (output.policy.retries.is_none(), output.key.is_some_and(is_row_key));
        let successor = queue.unsent.first().filter(|&&next| next > sequence).map(|next| &self.by_sequence[next]);
        is_candidate
            && has_default_limit
            && failure.is_retryable()
            && failure.get_streak_length() > 0
            && !is_row
            && successor.is_some_and(|next| next.state == OutputState::Ready && !next.is_duplicate)
    }

    fn restore_bypassed(&mut self, key: u64) {
        while let Some(&sequence) = self.by_key.get(&key).and_then(|queue| queue.bypassed.first()) {
            self.set_state(sequence, OutputState::Ready);
        }
    }

    /// Drops the `dedup` duplicates of `key` that are queued directly behind output `sequence`.
    fn drop_duplicates(&mut self, key: u64, sequence: u64) {
        while let Some(&next) = self.by_key.get(&key).and_then(|queue| queue.unsent.range(sequence + 1..).next())
            && self.by_sequence[&next].is_duplicate
        {
            self.discard(next);
        }
    }

    /// Removes a delivered output. If it is a redelivery and `is_last` in its queue, resends the key's newest output.
    fn remove_delivered(&mut self, key: u64, sequence: u64, is_last: bool) {
        let Some(mut output) = self.remove(sequence) else { return };
        let Some(newest) = self.newest_delivered.get_mut(&key) else { return };
        let version = output.original_sequence.unwrap_or(sequence);
        if newest.as_ref().is_none_or(|&(newest_version, _)| newest_version <= version) {
            *newest = Some((version, output.item));
        } else if let Some((newest_version, item)) = newest.take_if(|_| is_last) {
            (output.item, output.original_sequence) = (item, Some(newest_version));
            self.insert(sequence, output);
            self.resend_to_sinks(sequence);
        }
    }

    /// Makes a delivered output `Ready` again, with `is_fully_absorbed` set so that stateful stages skip it.
    fn resend_to_sinks(&mut self, sequence: u64) {
        if let Some(output) = self.by_sequence.get_mut(&sequence) {
            let target_stages = std::mem::take(&mut output.retry.history.target_stages);
            output.retry =
                RetryState::with_history(History { is_fully_absorbed: true, target_stages, ..History::default() });
        }
        self.set_state(sequence, OutputState::Ready);
    }

    fn give_up(&mut self, sequence: u64, failure: Failure) {
        let Some(output) = self.remove(sequence) else { return };
        let (key, failure) = (output.key, output.retry.get_final_failure(failure));
        if let Some(key) = key.filter(|_| failure.has_changed_state()) {
            self.drop_duplicates(key, sequence);
        }
        let has_older = key.and_then(|key| self.by_key.get(&key)?.all.first()).is_some_and(|&older| older < sequence);
        if let Some(copier) = self.partial_delivery_copier.filter(|_| has_older) {
            let (item, state, retry) =
                ((copier.clone_one)(&output.item), OutputState::Delivered, RetryState::default());
            self.insert(sequence, TrackedOutput { item, state, retry, parent: None, is_given_up: true, ..output });
        }
        if !output.is_given_up {
            self.given_up.push((sequence, output, failure));
        }
        if let Some(key) = key {
            if self.order.can_be_redelivered && self.newest_delivered.len() < MAX_KEYS_WITH_DEAD_LETTERS {
                self.newest_delivered.entry(key).or_default();
            }
            self.restore_bypassed(key);
            self.advance_key(key);
        }
    }

    fn assign_settle_number(&mut self, sequence: u64) {
        if self.order.is_serial {
            self.send_count += 1;
            self.by_sequence.entry(sequence).and_modify(|output| output.settle_number = self.send_count);
        }
    }

    fn send(&mut self, sequence: u64) {
        self.send_count += 1;
        if let Some(output) = self.by_sequence.get_mut(&sequence) {
            output.send_number = self.send_count;
            if output.retry.history.is_fully_absorbed || !output.retry.history.has_absorbed_parts() {
                output.full_send_number = self.send_count;
            }
        }
        self.set_state(sequence, OutputState::InFlight);
        self.to_send.push(sequence);
    }

    /// Removes an output that need not be delivered, and acks its input.
    fn discard(&mut self, sequence: u64) {
        self.remove(sequence).and_then(|output| output.parent).into_iter().for_each(AckToken::release);
    }

    fn remove(&mut self, sequence: u64) -> Option<TrackedOutput<T>> {
        let output = self.by_sequence.remove(&sequence)?;
        self.failed_count -= usize::from(output.retry.failed_attempts > 0);
        if let Some(queue) = output.key.and_then(|key| self.by_key.get_mut(&key)) {
            if queue.all.first() == Some(&sequence) {
                queue.removed_send_number = queue.removed_send_number.max(output.send_number);
                queue.removed_settle_number = queue.removed_settle_number.max(output.settle_number);
            }
            queue.remove(sequence, output.state);
        }
        Some(output)
    }

    fn set_state(&mut self, sequence: u64, state: OutputState) {
        let Some(output) = self.by_sequence.get_mut(&sequence) else { return };
        let previous = std::mem::replace(&mut output.state, state);
        if let Some(queue) = output.key.and_then(|key| self.by_key.get_mut(&key)) {
            queue.remove(sequence, previous);
            queue.insert(sequence, state);
        }
    }
}
