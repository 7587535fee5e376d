//! A bounded map keyed by message identity, which evicts the entry that was inserted longest ago.

use std::collections::BTreeMap;
use std::time::SystemTime;

use xxhash_rust::xxh3::xxh3_128_with_seed;

use crate::connector::pubsub::Received;

/// Identifies a message across deliveries: a hash of its id and publish time. The time is included because a recreated
/// topic or a restarted emulator may reuse ids. Checkpoints store it, so the hash must not change.
pub(super) type MessageId = u128;

pub(super) fn get_message_id(message: &Received) -> MessageId {
    let publish_time = message.publish_time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
    xxh3_128_with_seed(message.id.as_bytes(), publish_time.as_millis() as u64)
}

/// Holds up to `CAPACITY` entries.
pub(super) struct IdMap<V, const CAPACITY: usize> {
    sequence_numbers: foldhash::HashMap<MessageId, u64>,
    entries: BTreeMap<u64, (MessageId, V)>,
}

impl<V, const CAPACITY: usize> Default for IdMap<V, CAPACITY> {
    fn default() -> Self {
        Self { sequence_numbers: Default::default(), entries: BTreeMap::new() }
    }
}

impl<V, const CAPACITY: usize> IdMap<V, CAPACITY> {
    /// Makes `id` the newest entry.
    pub(super) fn insert(&mut self, id: MessageId, value: V) {
        let sequence_number = self.entries.last_key_value().map_or(0, |(last, _)| last + 1);
        self.entries.insert(sequence_number, (id, value));
        if let Some(replaced) = self.sequence_numbers.insert(id, sequence_number) {
            self.entries.remove(&replaced);
        }
        if self.entries.len() > CAPACITY {
            self.pop_oldest_if(|_| true);
        }
    }

    pub(super) fn contains(&self, id: MessageId) -> bool {
        self.sequence_numbers.contains_key(&id)
    }

    pub(super) fn remove(&mut self, id: MessageId) -> Option<V> {
        self.entries.remove(&self.sequence_numbers.remove(&id)?).map(|(_, value)| value)
    }

    /// Removes the oldest entry if its value satisfies `predicate`, and returns its id.
    pub(super) fn pop_oldest_if(&mut self, predicate: impl FnOnce(&V) -> bool) -> Option<MessageId> {
        let (id, _) = self.entries.first_entry().filter(|oldest| predicate(&oldest.get().1))?.remove();
        self.sequence_numbers.remove(&id);
        Some(id)
    }

    /// The ids, oldest first.
    pub(super) fn iter_ids(&self) -> impl DoubleEndedIterator<Item = MessageId> {
        self.entries.values().map(|(id, _)| *id)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn insert_evicts_the_entry_that_was_inserted_longest_ago() {
        let mut map = IdMap::<(), 3>::default();
        [1, 2, 3, 1, 4].into_iter().for_each(|id| map.insert(id, ()));
        assert!(map.iter_ids().eq([3, 1, 4]));
        assert_eq!((map.contains(2), map.remove(1), map.remove(1)), (false, Some(()), None));
    }
}
