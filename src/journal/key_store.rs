//! The most recent idempotency keys of one journal.
//!
//! A key is first written with its record. Before that record is trimmed, the key is copied to a separate key log.

use std::io;
use std::path::Path;

use super::key::{IdempotencyKey, RecentKeys, StoredKey};
use super::log::Log;
use super::segment::{Frame, RecordHeader};
use crate::Error;

#[derive(Debug)]
pub(super) struct KeyStore {
    body_hashes: RecentKeys<Option<u64>>,
    /// How many of the newest keys are not in `log` yet.
    unpersisted_count: usize,
    log: Log,
}

impl KeyStore {
    pub(super) fn new(directory: &Path, limit: usize) -> Self {
        Self { body_hashes: RecentKeys::new(limit), unpersisted_count: 0, log: Log::new(directory, "keys") }
    }

    /// Reads the key log.
    pub(super) fn load(&mut self) -> Result<(), Error> {
        self.log
            .load(|header| header.key.into_iter().for_each(|key| _ = self.body_hashes.insert(key.id, key.body_hash)))
    }

    /// Returns the body hash that is stored for `key`, if the key is known. A key from state format 1 has no sender's
    /// scope and no body hash, so it matches any sender and any body.
    pub(super) fn find_body_hash(&self, key: &IdempotencyKey) -> Option<u64> {
        let stored = self.body_hashes.get(&key.id).or_else(|| self.body_hashes.get(&key.unscoped_id))?;
        Some(stored.unwrap_or(key.body_hash))
    }

    pub(super) fn insert(&mut self, key: StoredKey) {
        let is_new = self.body_hashes.get(&key.id).is_none();
        self.body_hashes.insert(key.id, key.body_hash);
        self.unpersisted_count = self.body_hashes.order.len().min(self.unpersisted_count + usize::from(is_new));
    }

    /// Appends the keys that are not in the key log yet, and trims that log to about the newest `limit` keys.
    pub(super) fn persist(&mut self) -> io::Result<()> {
        if self.unpersisted_count == 0 {
            return Ok(());
        }
        let RecentKeys { limit, values, order } = &self.body_hashes;
        let mut frame = Frame::new();
        for &id in order.range(order.len() - self.unpersisted_count..) {
            let key = StoredKey { id, body_hash: values.get(&id).copied().flatten() };
            frame.push(RecordHeader { key: Some(key), arrival_time: None }, &[]);
        }
        self.log.append(&mut frame).map_err(|error| error.cause)?;
        self.unpersisted_count = 0;
        while self.log.trim(self.log.end_number.saturating_sub(*limit as u64))? {}
        Ok(())
    }
}
