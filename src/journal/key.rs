//! Idempotency keys, and a bounded map of the most recent ones.

use std::collections::VecDeque;

use xxhash_rust::xxh3::{xxh3_64, xxh3_128};

/// The hash of an idempotency key.
pub(crate) type KeyId = [u8; 16];

/// Identifies a record, so that a journal drops its duplicates.
#[derive(Clone, Copy, Debug)]
pub struct IdempotencyKey {
    /// The hash of the key's text and its sender's scope.
    pub(crate) id: KeyId,
    /// The hash of the key's text without the sender's scope, which matches the keys stored in state format 1.
    pub(crate) unscoped_id: KeyId,
    pub(crate) body_hash: u64,
}

impl IdempotencyKey {
    /// Hashes the sender's `key`, and the `record` that must be the same in each duplicate.
    pub fn new(key: &[u8], record: &[u8]) -> Self {
        let id = xxh3_128(key).to_le_bytes();
        Self { id, unscoped_id: id, body_hash: xxh3_64(record) }
    }
}

/// An idempotency key as a log stores it.
#[derive(Clone, Copy, Debug)]
pub(super) struct StoredKey {
    pub(super) id: KeyId,
    /// The hash of the record's bytes. `None` for a key that was written in state format 1.
    pub(super) body_hash: Option<u64>,
}

/// A map that holds the `limit` most recently added keys.
#[derive(Debug)]
pub(crate) struct RecentKeys<V> {
    pub(super) limit: usize,
    pub(super) values: foldhash::HashMap<KeyId, V>,
    /// Oldest first.
    pub(super) order: VecDeque<KeyId>,
}

impl<V> RecentKeys<V> {
    pub(crate) fn new(limit: usize) -> Self {
        Self { limit, values: Default::default(), order: VecDeque::new() }
    }

    pub(crate) fn get(&self, id: &KeyId) -> Option<&V> {
        self.values.get(id)
    }

    /// Inserts `value`. Returns the previous value of `id`, or else the oldest value if exceeding `limit` evicts it.
    pub(crate) fn insert(&mut self, id: KeyId, value: V) -> Option<V> {
        self.values.insert(id, value).or_else(|| {
            self.order.push_back(id);
            (self.order.len() > self.limit).then(|| self.remove_oldest())?
        })
    }

    pub(crate) fn remove_oldest(&mut self) -> Option<V> {
        self.values.remove(&self.order.pop_front()?)
    }
}
