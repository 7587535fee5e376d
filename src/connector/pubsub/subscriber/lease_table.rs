//! The messages that a subscriber holds: their leases, their order, and their unsent acks and nacks.
//!
//! Does no I/O and reads no clock.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::id_map::{IdMap, MessageId, get_message_id};
use super::ordering::{KeyQueue, LARGEST_MAX_ATTEMPTS, LeaseId, OrderPolicy, Resolution, Resolutions};
use super::settings::Settings;
use crate::connector::pubsub::{Received, SubscriberStats, limits};
use crate::kit::Backoff;

/// A message's first extension waits this long. Most are acked sooner, and so cost one request less.
const FIRST_EXTENSION_DELAY: Duration = Duration::from_millis(200);
/// A lease extension grows with its message's age up to this, which bounds how long a crash delays the redelivery.
const MAX_LEASE_GROWTH: Duration = Duration::from_secs(60);
/// How many failed messages are remembered, to lengthen their next delay.
const MAX_FAILURE_COUNTS: usize = 100_000;

/// How a lease is settled.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum LeaseOutcome {
    Ack,
    /// It failed, and should be redelivered after a delay.
    Nack,
    /// It was not handled, and should be redelivered immediately.
    Release,
    /// An earlier delivery of it was handled, so it is acked without counting towards `stop_after`.
    Duplicate,
}

impl LeaseOutcome {
    fn is_ack(self) -> bool {
        matches!(self, Self::Ack | Self::Duplicate)
    }
}

/// The state needed to retry a failed message in this process. See [`ordering`](super::ordering).
struct LocalRetry {
    message: Received,
    failure_count: u32,
    max_attempts: u32,
}

struct Lease {
    ack_id: String,
    /// The id that the service gave the message. Empty unless there is an `on_ack` hook to report it to.
    id: String,
    message_id: MessageId,
    /// Set if the message is delivered in order and the subscription has a dead-letter topic.
    retry: Option<Box<LocalRetry>>,
    /// The message's ordering key, if it is delivered in order.
    key: Option<Arc<str>>,
    bytes: usize,
    received: Instant,
    /// When to extend the lease next. `None` once it has reached `max_lease` or the service has refused its ack id.
    renew_at: Option<Instant>,
    /// The service has refused the ack id, so the message cannot be acked and is not handled.
    is_refused: bool,
}

/// An ack or a nack that the service has not confirmed.
pub(super) struct PendingAck {
    pub(super) ack_id: String,
    pub(super) id: String,
    pub(super) message_id: MessageId,
    pub(super) since: Instant,
    pub(super) backoff: Backoff,
}

#[derive(Default)]
pub(super) struct LeaseTable {
    settings: Settings,
    keep_ids: bool,
    leases: foldhash::HashMap<LeaseId, Lease>,
    next_lease_id: LeaseId,
    /// Messages that can be handled now.
    ready: VecDeque<(LeaseId, Received)>,
    /// For each key with a message ready or being handled, the messages behind that one.
    key_queues: HashMap<Arc<str>, KeyQueue>,
    /// Failed messages that are retried in this process, by due time.
    retries: BTreeMap<(Instant, LeaseId), Received>,
    resolutions: Resolutions,
    /// The number of consecutive failures of each message, which determines its next redelivery delay.
    failures: IdMap<u32, MAX_FAILURE_COUNTS>,
    taken_count: usize,
    /// Messages that ended in an ack, confirmed or not.
    acked_count: u64,
    pub(super) acks: VecDeque<PendingAck>,
    /// Unsent nacks, by their redelivery delay in seconds.
    pub(super) nacks: BTreeMap<u64, VecDeque<PendingAck>>,
    pub(super) stats: SubscriberStats,
}

impl LeaseTable {
    pub(super) fn new(settings: Settings, keep_ids: bool) -> Self {
        Self { settings, keep_ids, ..Self::default() }
    }

    pub(super) fn admit(&mut self, ack_id: String, message: Received, order: Option<OrderPolicy>, now: Instant) {
        let (lease_id, bytes) = (self.next_lease_id, message.size());
        self.next_lease_id += 1;
        self.stats.received += 1;
        self.stats.outstanding += 1;
        self.stats.outstanding_bytes += bytes;
        let order = order.filter(|_| !message.ordering_key.is_empty());
        let key = order.map(|_| Arc::<str>::from(&*message.ordering_key));
        let retry = order.filter(|_| message.delivery_attempt.is_some()).map(|OrderPolicy { max_attempts }| {
            Box::new(LocalRetry { message: message.clone(), failure_count: 0, max_attempts })
        });
        let lease = Lease {
            ack_id,
            id: if self.keep_ids { message.id.clone() } else { String::new() },
            message_id: get_message_id(&message),
            retry,
            key: key.clone(),
            bytes,
            received: now,
            renew_at: Some(now + FIRST_EXTENSION_DELAY),
            is_refused: false,
        };
        self.leases.insert(lease_id, lease);
        match key.as_ref().and_then(|key| self.key_queues.get_mut(key)) {
            Some(queue) => queue.successors.push_back((lease_id, message)),
            None => {
                if let Some(key) = key {
                    self.key_queues.insert(key, KeyQueue::default());
                }
                self.ready.push_back((lease_id, message));
            }
        }
    }

    /// Whether [`take`](Self::take) may have a message.
    pub(super) fn has_ready(&self) -> bool {
        !self.ready.is_empty() && self.count_remaining_acks() > self.taken_count
    }

    /// Whether further messages will soon have to wait for acks: under flow control, or behind their ordering key.
    pub(super) fn is_blocked_on_acks(&self) -> bool {
        !self.key_queues.is_empty()
            || self.stats.outstanding >= self.settings.max_messages / 2
            || self.stats.outstanding_bytes >= self.settings.max_bytes / 2
    }

    /// How many leased messages have not been handed to a handler or spout by [`take`](Self::take).
    pub(super) fn get_queued_count(&self) -> usize {
        self.stats.outstanding - self.taken_count
    }

    /// The next message to handle. Pass its id to [`settle`](Self::settle) afterwards.
    pub(super) fn take(&mut self, now: Instant) -> Option<(LeaseId, Received)> {
        while self.has_ready() {
            let (lease_id, message) = self.ready.pop_front()?;
            let Some(lease) = self.leases.get(&lease_id) else { continue };
            if lease.is_refused {
                self.close_lease(lease_id, LeaseOutcome::Release, 0, now);
                continue;
            }
            let (id, max_attempts) = (lease.message_id, lease.retry.as_ref().map(|retry| retry.max_attempts));
            let attempts = message.delivery_attempt.zip(max_attempts);
            match attempts.and_then(|(attempt, max)| Some((self.resolutions.remove(id)?, attempt, max))) {
                Some((Resolution::Acked, ..)) => self.close_lease(lease_id, LeaseOutcome::Duplicate, 0, now),
                Some((Resolution::Exhausted, attempt, max)) if attempt <= LARGEST_MAX_ATTEMPTS => {
                    let delay = if attempt <= max { 0 } else { self.record_outcome(id, LeaseOutcome::Nack) };
                    self.close_lease(lease_id, LeaseOutcome::Nack, delay, now);
                }
                _ => {
                    self.taken_count += 1;
                    return Some((lease_id, message));
                }
            }
        }
        None
    }

    /// Settles a message that was taken, or schedules its local retry.
    pub(super) fn settle(&mut self, lease_id: LeaseId, outcome: LeaseOutcome, now: Instant) {
        let Some(id) = self.leases.get(&lease_id).map(|lease| lease.message_id) else { return };
        self.taken_count -= 1;
        let mut delay = if outcome == LeaseOutcome::Release { 0 } else { self.record_outcome(id, outcome) };
        let retry = self.leases.get_mut(&lease_id).and_then(|lease| lease.retry.as_mut());
        if let Some(retry) = retry.filter(|_| outcome == LeaseOutcome::Nack) {
            retry.failure_count += 1;
            if retry.failure_count < retry.max_attempts {
                retry.message.delivery_attempt = retry.message.delivery_attempt.map(|count| count.saturating_add(1));
                self.retries.insert((now + Duration::from_secs(delay), lease_id), retry.message.clone());
                return self.requeue_due_retries(now);
            }
            self.failures.remove(id);
            delay = 0;
        }
        self.close_lease(lease_id, outcome, delay, now);
    }

    /// Makes a message that was taken ready again after the nack delay, without using a delivery attempt. One whose
    /// lease is no longer extended is nacked instead.
    pub(super) fn retry_locally(&mut self, lease_id: LeaseId, message: Received, now: Instant) {
        let Some(lease) = self.leases.get(&lease_id).filter(|lease| lease.renew_at.is_some()) else {
            return self.settle(lease_id, LeaseOutcome::Nack, now);
        };
        let delay = Duration::from_secs(self.record_outcome(lease.message_id, LeaseOutcome::Nack));
        self.taken_count -= 1;
        self.retries.insert((now + delay, lease_id), message);
    }

    /// Makes the local retries that are due at `now` ready.
    pub(super) fn requeue_due_retries(&mut self, now: Instant) {
        while let Some(retry) = self.retries.first_entry().filter(|retry| retry.key().0 <= now) {
            let ((_, lease_id), message) = retry.remove_entry();
            self.ready.push_back((lease_id, message));
        }
    }

    /// Counts a message's failures, and returns its redelivery delay in seconds.
    fn record_outcome(&mut self, id: MessageId, outcome: LeaseOutcome) -> u64 {
        let earlier_count = self.failures.remove(id).unwrap_or(0);
        if outcome != LeaseOutcome::Nack {
            return 0;
        }
        self.failures.insert(id, (earlier_count + 1).min(16));
        round_up_seconds(self.settings.nack_backoff.get_delay(earlier_count + 1))
    }

    /// Ends a lease. The next message of its ordering key becomes ready after an ack, or after the nack of a message
    /// that has used up its attempts and goes to the dead-letter topic. Otherwise all its successors are nacked too.
    fn close_lease(&mut self, lease_id: LeaseId, outcome: LeaseOutcome, delay: u64, now: Instant) {
        let Some(Lease { key: Some(key), message_id, retry, .. }) = self.remove_lease(lease_id, outcome, delay, now)
        else {
            return;
        };
        let Some(queue) = self.key_queues.get_mut(&key) else { return };
        let is_exhausted = outcome == LeaseOutcome::Nack && retry.is_some();
        queue.follows_nack |= is_exhausted;
        if is_exhausted || outcome.is_ack() {
            if queue.follows_nack {
                self.resolutions
                    .insert(message_id, if is_exhausted { Resolution::Exhausted } else { Resolution::Acked });
            }
            if let Some(next) = queue.successors.pop_front() {
                return self.ready.push_back(next);
            }
        }
        for (successor, _) in self.key_queues.remove(&key).unwrap_or_default().successors {
            self.remove_lease(successor, LeaseOutcome::Release, delay, now);
        }
    }

    fn remove_lease(&mut self, lease_id: LeaseId, outcome: LeaseOutcome, delay: u64, now: Instant) -> Option<Lease> {
        let mut lease = self.leases.remove(&lease_id)?;
        self.stats.outstanding -= 1;
        self.stats.outstanding_bytes -= lease.bytes;
        let (ack_id, id) = (std::mem::take(&mut lease.ack_id), std::mem::take(&mut lease.id));
        let ack = PendingAck { ack_id, id, message_id: lease.message_id, since: now, backoff: Backoff::default() };
        match outcome {
            LeaseOutcome::Ack => self.acked_count += 1,
            LeaseOutcome::Nack => self.stats.nacked += 1,
            LeaseOutcome::Release => self.stats.released += 1,
            LeaseOutcome::Duplicate => self.stats.duplicates += 1,
        }
        if outcome.is_ack() {
            self.acks.push_back(ack);
        } else if !lease.is_refused {
            self.nacks.entry(delay).or_default().push_back(ack);
        }
        Some(lease)
    }

    /// Nacks every message that has not been taken, in the order received.
    pub(super) fn release_queued(&mut self, now: Instant) {
        let queued = self.ready.drain(..).chain(self.key_queues.drain().flat_map(|(_, queue)| queue.successors));
        let retries = std::mem::take(&mut self.retries).into_keys().map(|(_, lease_id)| lease_id);
        let lease_ids = queued.map(|(lease_id, _)| lease_id).chain(retries).collect();
        self.release(lease_ids, now);
    }

    fn release(&mut self, mut lease_ids: Vec<LeaseId>, now: Instant) {
        lease_ids.sort_unstable();
        for lease_id in lease_ids {
            self.remove_lease(lease_id, LeaseOutcome::Release, 0, now);
        }
    }

    /// Nacks every message, taken or not.
    pub(super) fn release_all(&mut self, now: Instant) {
        (self.ready, self.key_queues, self.retries, self.taken_count) = Default::default();
        self.release(self.leases.keys().copied().collect(), now);
    }

    /// Returns the leases to extend now, and by how many seconds. Each is due again after half that time.
    pub(super) fn renew(&mut self, now: Instant) -> (Vec<(LeaseId, String)>, u64) {
        let is_due = |lease: &Lease| lease.renew_at.is_some_and(|at| at <= now);
        let Settings { lease: shortest, max_lease, .. } = self.settings;
        let youngest = self.leases.values().filter(|lease| is_due(lease)).max_by_key(|lease| lease.received);
        let age = youngest.map_or(Duration::ZERO, |lease| now.saturating_duration_since(lease.received));
        let seconds = round_up_seconds(age.min(MAX_LEASE_GROWTH).max(shortest));
        let mut due = Vec::new();
        for (&lease_id, lease) in self.leases.iter_mut().filter(|(_, lease)| is_due(lease)) {
            if now.saturating_duration_since(lease.received) >= max_lease {
                lease.renew_at = None;
                self.stats.expired += 1;
            } else {
                lease.renew_at = Some(now + Duration::from_secs(seconds) / 2);
                due.push((lease_id, lease.ack_id.clone()));
            }
        }
        due.sort_unstable_by_key(|(lease_id, _)| *lease_id);
        (due, seconds)
    }

    /// Records that an extension failed: permanently, or with a retry at `retry_at`.
    pub(super) fn record_failed_extension(&mut self, lease_id: LeaseId, retry_at: Option<Instant>) {
        if let Some(lease) = self.leases.get_mut(&lease_id) {
            (lease.renew_at, lease.is_refused) = (retry_at, retry_at.is_none());
            self.stats.expired += u64::from(lease.is_refused);
        }
    }

    /// How many more messages may be acked before `stop_after` is reached.
    pub(super) fn count_remaining_acks(&self) -> usize {
        let remaining = self.settings.stop_after.map(|limit| limit.saturating_sub(self.acked_count));
        remaining.and_then(|remaining| remaining.try_into().ok()).unwrap_or(usize::MAX)
    }
}

fn round_up_seconds(duration: Duration) -> u64 {
    (duration.as_secs() + u64::from(duration.subsec_nanos() > 0)).min(*limits::LEASE_SECONDS.end())
}

#[cfg(test)]
mod tests {
    use std::time::SystemTime;

    use super::*;
    use crate::connector::pubsub::Message;

    fn admit(table: &mut LeaseTable, id: &str, key: &str, now: Instant) {
        let message = Message::new("x").with_ordering_key(key);
        let received =
            Received { message, id: id.into(), publish_time: SystemTime::UNIX_EPOCH, delivery_attempt: None };
        table.admit(id.into(), received, Some(OrderPolicy { max_attempts: 5 }), now);
    }

    #[test]
    fn the_delay_doubles_with_each_failure_of_a_message_up_to_a_minute() {
        let (mut table, now) = (LeaseTable::new(Settings::default(), false), Instant::now());
        let delays = (0..40).map(|_| {
            admit(&mut table, "1", "", now);
            let (lease_id, _) = table.take(now).unwrap();
            table.settle(lease_id, LeaseOutcome::Nack, now);
            table.nacks.pop_first().unwrap().0
        });
        assert!(delays.eq([1, 2, 4, 8, 16, 32].into_iter().chain([60; 34])));
    }

    #[test]
    fn a_lease_grows_with_age_and_expires_after_an_hour() {
        let (mut table, start) = (LeaseTable::new(Settings::default(), false), Instant::now());
        admit(&mut table, "1", "", start);
        let mut renew = |seconds| {
            let (due, length) = table.renew(start + Duration::from_secs(seconds));
            (!due.is_empty()).then_some(length)
        };
        let lengths = [0, 1, 5, 6, 30, 3_599, 3_700].map(&mut renew);
        assert_eq!(lengths, [None, Some(10), None, Some(10), Some(30), Some(60), None]);
        assert_eq!(table.stats.expired, 1);
    }

    #[test]
    fn a_queued_message_whose_ack_id_was_refused_is_skipped_with_its_successors() {
        let (mut table, now) = (LeaseTable::new(Settings::default(), false), Instant::now());
        [("1", "a"), ("2", "a"), ("3", "b")].into_iter().for_each(|(id, key)| admit(&mut table, id, key, now));
        table.record_failed_extension(0, None);
        assert_eq!(table.take(now).unwrap().1.id, "3");
        assert!(table.take(now).is_none());
        assert_eq!(table.nacks[&0].iter().map(|ack| &*ack.ack_id).collect::<Vec<_>>(), ["2"]);
    }
}
