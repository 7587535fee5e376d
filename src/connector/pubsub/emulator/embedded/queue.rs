//! One subscription's messages: which can be delivered, which are leased, and until when. Reads no clock.

use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::filter::Filter;
use crate::connector::pubsub::{Message, Subscription};
use crate::kit::Backoff;

const MAX_STORED_ACKS: usize = 1_000_000;

/// A published message, shared by the subscriptions that got it.
pub(super) struct StoredMessage {
    pub(super) id: u64,
    pub(super) message: Message,
    pub(super) publish_time: String,
}

/// One delivery of a message.
pub(super) struct Delivered {
    pub(super) stored: Arc<StoredMessage>,
    /// Counted from 1.
    pub(super) attempt: u32,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum DeliveryState {
    Waiting,
    Leased(Instant),
    /// Not redelivered before this time.
    BackingOff(Instant),
    /// Acked, but kept until the earlier messages of its ordering key are acked. If one is redelivered, so is this one.
    Acked,
}

struct Entry {
    stored: Arc<StoredMessage>,
    attempts: u32,
    state: DeliveryState,
}

/// The messages of one ordering key. They are delivered only while none of them is leased or backing off.
#[derive(Default)]
struct KeyQueue {
    ids: VecDeque<u64>,
    unavailable_count: usize,
}

pub(super) struct Queue {
    pub(super) subscription: Subscription,
    filter: Filter,
    entries: BTreeMap<u64, Entry>,
    /// The ids that can be delivered now: waiting unordered messages, and the first message of each unblocked key.
    ready: BTreeSet<u64>,
    timers: BTreeSet<(Instant, u64)>,
    keys: HashMap<String, KeyQueue>,
    /// The deliveries that an exactly-once subscription has accepted an ack for, so that a repeated ack succeeds.
    acked: BTreeSet<(u64, u32)>,
    pub(super) bytes: usize,
}

impl Queue {
    pub(super) fn new(subscription: Subscription, filter: Filter) -> Self {
        let (entries, ready, timers, keys, acked) = Default::default();
        Self { subscription, filter, entries, ready, timers, keys, acked, bytes: 0 }
    }

    pub(super) fn count_unacked(&self) -> usize {
        self.entries.len()
    }

    pub(super) fn count_leased(&self) -> usize {
        self.timers.len()
    }

    pub(super) fn has_ready(&self) -> bool {
        !self.ready.is_empty()
    }

    pub(super) fn add(&mut self, stored: &Arc<StoredMessage>) {
        if !self.filter.matches(&stored.message.attributes) {
            return;
        }
        self.bytes += estimate_size(stored);
        self.entries.insert(stored.id, Entry { stored: stored.clone(), attempts: 0, state: DeliveryState::Waiting });
        let key = &stored.message.ordering_key;
        if self.subscription.settings.ordered && !key.is_empty() {
            let key = self.keys.entry(key.clone()).or_default();
            key.ids.push_back(stored.id);
            if key.ids.len() > 1 {
                return;
            }
        }
        self.ready.insert(stored.id);
    }

    /// Leases up to `max_count` messages, and stops once they total `bytes`.
    pub(super) fn deliver(&mut self, max_count: usize, mut bytes: usize, now: Instant) -> Vec<Delivered> {
        let until = now + Duration::from_secs(self.subscription.settings.ack_deadline_seconds.into());
        let mut delivered = Vec::new();
        while delivered.len() < max_count
            && bytes > 0
            && let Some(first) = self.ready.pop_first()
        {
            let key = self.keys.get(&self.entries[&first].stored.message.ordering_key);
            let run =
                key.map_or(vec![first], |key| key.ids.iter().take(max_count - delivered.len()).copied().collect());
            for id in run {
                let Some(entry) = self.entries.get_mut(&id).filter(|_| bytes > 0) else { break };
                entry.attempts += 1;
                bytes = bytes.saturating_sub(entry.stored.message.size());
                delivered.push(Delivered { stored: entry.stored.clone(), attempt: entry.attempts });
                self.set_state(id, DeliveryState::Leased(until));
            }
        }
        delivered
    }

    fn is_leased(&self, id: u64, attempt: u32) -> bool {
        self.entries
            .get(&id)
            .is_some_and(|entry| entry.attempts == attempt && matches!(entry.state, DeliveryState::Leased(_)))
    }

    /// Returns whether the ack is accepted. Only an exactly-once subscription refuses a late one.
    pub(super) fn ack(&mut self, id: u64, attempt: u32) -> bool {
        if self.subscription.settings.exactly_once {
            if !self.is_leased(id, attempt) {
                return self.acked.contains(&(id, attempt));
            }
            self.acked.insert((id, attempt));
            if self.acked.len() > MAX_STORED_ACKS {
                self.acked.pop_first();
            }
        }
        self.set_state(id, DeliveryState::Acked);
        true
    }

    /// Sets the deadline of a lease, and returns whether there was one.
    pub(super) fn extend(&mut self, id: u64, attempt: u32, until: Instant) -> bool {
        let leased = self.is_leased(id, attempt);
        if leased {
            self.set_state(id, DeliveryState::Leased(until));
        }
        leased
    }

    /// Ends the leases and backoffs that have expired. Returns the messages to forward to the dead-letter topic.
    /// `exists` tells whether a topic exists; none is forwarded to one that does not.
    pub(super) fn expire(&mut self, now: Instant, exists: impl Fn(&str) -> bool) -> Vec<Delivered> {
        let mut dead_letters = Vec::new();
        while let Some(&(deadline, id)) = self.timers.first().filter(|(deadline, _)| *deadline <= now) {
            let (entry, settings) = (&self.entries[&id], &self.subscription.settings);
            let is_exhausted = settings
                .dead_letter
                .as_ref()
                .is_some_and(|policy| entry.attempts >= policy.max_attempts && exists(&policy.topic));
            let state = match (entry.state, &settings.retry) {
                (DeliveryState::Leased(_), _) if is_exhausted => {
                    dead_letters.push(Delivered { stored: entry.stored.clone(), attempt: entry.attempts });
                    DeliveryState::Acked
                }
                (DeliveryState::Leased(_), Some(policy)) => {
                    let [min, max] = [policy.minimum_backoff, policy.maximum_backoff].map(Option::unwrap_or_default);
                    DeliveryState::BackingOff(deadline + Backoff::new(min, max).get_delay(entry.attempts))
                }
                _ => DeliveryState::Waiting,
            };
            self.set_state(id, state);
        }
        dead_letters
    }

    /// Changes a message's state, and updates the indexes.
    fn set_state(&mut self, id: u64, state: DeliveryState) {
        let timer = |state| match state {
            DeliveryState::Leased(deadline) | DeliveryState::BackingOff(deadline) => Some((deadline, id)),
            DeliveryState::Waiting | DeliveryState::Acked => None,
        };
        let Some(entry) = self.entries.get_mut(&id) else { return };
        let was_unavailable =
            timer(std::mem::replace(&mut entry.state, state)).is_some_and(|old| self.timers.remove(&old));
        let is_unavailable = timer(state).is_some_and(|new| self.timers.insert(new));
        let stored = entry.stored.clone();
        self.ready.remove(&id);

        let Some(key) = self.keys.get_mut(&stored.message.ordering_key) else {
            match state {
                DeliveryState::Waiting => drop(self.ready.insert(id)),
                DeliveryState::Acked => {
                    self.bytes -= self.entries.remove(&id).map_or(0, |entry| estimate_size(&entry.stored))
                }
                _ => {}
            }
            return;
        };
        key.unavailable_count = key.unavailable_count + usize::from(is_unavailable) - usize::from(was_unavailable);
        while let Some(&first) = key.ids.front().filter(|first| self.entries[first].state == DeliveryState::Acked) {
            key.ids.pop_front();
            self.bytes -= self.entries.remove(&first).map_or(0, |entry| estimate_size(&entry.stored));
        }
        match key.ids.front() {
            None => drop(self.keys.remove(&stored.message.ordering_key)),
            Some(&first) if key.unavailable_count == 0 => drop(self.ready.insert(first)),
            Some(_) => {}
        }
    }
}

/// Roughly the memory that a message takes.
fn estimate_size(stored: &StoredMessage) -> usize {
    stored.message.size() + 256
}
