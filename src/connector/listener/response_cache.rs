//! The latest responses of a `with_reply` route, by idempotency key, for the duplicates of their requests.

use crate::http::Reply;
use crate::journal::{KeyId, RecentKeys};

/// The limit on the memory of one route's cache.
const MAX_CACHED_BYTES: usize = 64 << 20;
/// The memory of an entry besides its headers and body: its share of the table, and the allocator's overhead.
const ENTRY_OVERHEAD_BYTES: usize = 256;

#[derive(Debug)]
pub(super) struct CachedResponse {
    /// The hash of the request's body.
    pub(super) body_hash: u64,
    pub(super) reply: Reply,
}

/// Evicts the oldest response at the limit on keys or on bytes.
#[derive(Debug)]
pub(super) struct ResponseCache {
    responses: RecentKeys<CachedResponse>,
    byte_count: usize,
}

fn get_entry_size(reply: &Reply) -> usize {
    reply.count_bytes() + ENTRY_OVERHEAD_BYTES
}

impl ResponseCache {
    pub(super) fn new(key_limit: usize) -> Self {
        Self { responses: RecentKeys::new(key_limit), byte_count: 0 }
    }

    pub(super) fn get(&self, id: &KeyId) -> Option<&CachedResponse> {
        self.responses.get(id)
    }

    /// Stores a copy of `reply`, unless it alone exceeds the limit.
    pub(super) fn insert(&mut self, id: KeyId, body_hash: u64, reply: &Reply) {
        if get_entry_size(reply) > MAX_CACHED_BYTES {
            return;
        }
        self.byte_count += get_entry_size(reply);
        let removed = self.responses.insert(id, CachedResponse { body_hash, reply: reply.clone() });
        self.byte_count -= removed.map_or(0, |removed| get_entry_size(&removed.reply));
        while self.byte_count > MAX_CACHED_BYTES
            && let Some(oldest) = self.responses.remove_oldest()
        {
            self.byte_count -= get_entry_size(&oldest.reply);
        }
    }
}
