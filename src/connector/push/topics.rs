//! The table of topics. A topic is in it only while it has items or subscribers.

use std::collections::{BTreeSet, VecDeque};
use std::ops::{Index, IndexMut};
use std::sync::Arc;

use foldhash::HashMap;
use slab::Slab;

/// The slot of the wildcard topic, which matches all others. It has subscribers but lists no items.
pub(super) const WILDCARD: usize = 0;

/// The name under which clients subscribe to [`WILDCARD`].
pub(super) const WILDCARD_NAME: &str = "*";

/// The longest topic, key or event name, in bytes.
pub(super) const MAX_NAME_BYTES: usize = 1024;

/// Compares two names. Most are empty with a dangling pointer, on which glibc's `memcmp` takes about 50 ns.
pub(super) fn is_same_name(one: &str, other: &str) -> bool {
    if other.is_empty() { one.is_empty() } else { one == other }
}

#[derive(Debug, Default)]
pub(super) struct Topic {
    pub(super) name: Arc<str>,
    /// The sequence numbers of its items in the ring, in ascending order.
    pub(super) seqs: VecDeque<u64>,
    /// The sequence numbers of its retained items.
    pub(super) retained: BTreeSet<u64>,
    /// The slot of each of its keys.
    pub(super) keys: HashMap<Arc<str>, usize>,
    pub(super) subscriber_count: usize,
    /// The subscribers that are not passive. Only they end the hold on items.
    pub(super) consumer_count: usize,
    /// The topic's items before this sequence number were sent to a consumer that has left, or skipped on request.
    pub(super) consumed_until: u64,
    /// The cursors to schedule at its next item.
    pub(super) waiting_cursors: BTreeSet<usize>,
    /// The topic's items from this sequence number on were published while it had no consumer, and are held for one.
    pub(super) held_from: Option<u64>,
    /// The highest sequence number of its items that have been evicted from the ring.
    pub(super) evicted_seq: u64,
    /// The highest sequence number of its retained items that have been discarded.
    pub(super) discarded_seq: u64,
}

impl Topic {
    /// Returns its items in the ring, starting at `seq`.
    pub(super) fn list_from(&self, seq: u64) -> impl ExactSizeIterator<Item = u64> {
        self.seqs.range(self.seqs.partition_point(|&earlier| earlier < seq)..).copied()
    }
}

#[derive(Debug)]
pub(super) struct Topics {
    slots: Slab<Topic>,
    by_name: HashMap<Arc<str>, usize>,
    /// The slot that was last looked up, which saves hashing for consecutive items of one topic.
    recent: usize,
    /// The highest `evicted_seq` and `discarded_seq` of all removed topics. A new topic may be one of them, so it
    /// starts with these.
    removed_evicted_seq: u64,
    removed_discarded_seq: u64,
}

impl Default for Topics {
    fn default() -> Self {
        let mut slots = Slab::new();
        slots.insert(Topic::default());
        Self { slots, by_name: HashMap::default(), recent: WILDCARD, removed_evicted_seq: 0, removed_discarded_seq: 0 }
    }
}

impl Topics {
    /// Creates the table of a restored backlog, which may lack items of any topic up to `discarded_seq`.
    pub(super) fn with_discarded_seq(discarded_seq: u64) -> Self {
        let mut topics =
            Self { removed_evicted_seq: discarded_seq, removed_discarded_seq: discarded_seq, ..Self::default() };
        topics[WILDCARD].discarded_seq = discarded_seq;
        topics
    }

    /// Returns the slot of the topic `name`, or [`WILDCARD`] for `*`.
    pub(super) fn find(&self, name: &str) -> Option<usize> {
        if name == WILDCARD_NAME { Some(WILDCARD) } else { self.by_name.get(name).copied() }
    }

    /// Returns an upper bound on the sequence numbers of the evicted items of the topic `name`.
    pub(super) fn get_evicted_seq(&self, name: &str) -> u64 {
        self.find(name).map_or(self.removed_evicted_seq, |slot| self.slots[slot].evicted_seq)
    }

    /// Returns the slot of the topic `name`, which is inserted if it is absent.
    pub(super) fn get_or_insert(&mut self, name: &str) -> usize {
        if self.recent == WILDCARD || !is_same_name(&self.slots[self.recent].name, name) {
            self.recent = self.by_name.get(name).copied().unwrap_or_else(|| {
                let (name, evicted_seq, discarded_seq) =
                    (Arc::<str>::from(name), self.removed_evicted_seq, self.removed_discarded_seq);
                let slot =
                    self.slots.insert(Topic { name: name.clone(), evicted_seq, discarded_seq, ..Topic::default() });
                self.by_name.insert(name, slot);
                slot
            });
        }
        self.recent
    }

    /// Removes the topic if it has no subscribers, keys or items.
    pub(super) fn remove_if_unused(&mut self, slot: usize) {
        let topic = &self.slots[slot];
        if slot != WILDCARD && topic.subscriber_count == 0 && topic.keys.is_empty() && topic.seqs.is_empty() {
            let topic = self.slots.remove(slot);
            self.by_name.remove(&topic.name);
            self.removed_evicted_seq = self.removed_evicted_seq.max(topic.evicted_seq);
            self.removed_discarded_seq = self.removed_discarded_seq.max(topic.discarded_seq);
            self.recent = WILDCARD;
        }
    }

    /// Returns each topic with its slot.
    pub(super) fn iter(&self) -> impl Iterator<Item = (usize, &Topic)> {
        self.slots.iter()
    }

    pub(super) fn iter_mut(&mut self) -> impl Iterator<Item = &mut Topic> {
        self.slots.iter_mut().map(|(_, topic)| topic)
    }
}

impl Index<usize> for Topics {
    type Output = Topic;

    fn index(&self, slot: usize) -> &Topic {
        &self.slots[slot]
    }
}

impl IndexMut<usize> for Topics {
    fn index_mut(&mut self, slot: usize) -> &mut Topic {
        &mut self.slots[slot]
    }
}
