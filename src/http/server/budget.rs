//! The limit on the bytes that are buffered for all connections together.
//!
//! Bytes are charged as they arrive, not when `Content-Length` announces them. If all reading stopped at the limit,
//! partly read bodies could fill the budget and deadlock. So one *priority* connection at a time may read past the
//! limit, and every connection may hold [`GUARANTEED_BYTES`].

/// The bytes that a connection may buffer even when the budget is exhausted.
pub(super) const GUARANTEED_BYTES: usize = 16 << 10;

#[derive(Debug)]
pub(super) struct BufferBudget {
    limit: usize,
    max_body_bytes: usize,
    used_bytes: usize,
    priority_key: Option<usize>,
}

impl BufferBudget {
    pub(super) fn new(limit: usize, max_body_bytes: usize) -> Self {
        Self { limit, max_body_bytes, used_bytes: 0, priority_key: None }
    }

    /// Returns how many bytes the connection `key`, which has `buffered_bytes`, may read now.
    pub(super) fn get_read_limit(&mut self, key: usize, buffered_bytes: usize) -> usize {
        if self.used_bytes < self.limit || self.has_priority(key) {
            usize::MAX
        } else if buffered_bytes < GUARANTEED_BYTES {
            GUARANTEED_BYTES - buffered_bytes
        } else if self.try_grant_priority(key) {
            usize::MAX
        } else {
            0
        }
    }

    /// Makes `key` the priority connection, if there is none and the budget has capacity.
    pub(super) fn try_grant_priority(&mut self, key: usize) -> bool {
        let is_granted = self.priority_key.is_none() && self.has_capacity();
        if is_granted {
            self.priority_key = Some(key);
        }
        is_granted
    }

    pub(super) fn has_priority(&self, key: usize) -> bool {
        self.priority_key == Some(key)
    }

    /// Revokes the permission of the connection `key` to read past the limit, if it is the priority connection. Call it
    /// when its request is complete or abandoned.
    pub(super) fn release_priority(&mut self, key: usize) {
        self.priority_key.take_if(|priority_key| *priority_key == key);
    }

    /// Returns whether a paused connection would get a read limit above 0.
    pub(super) fn has_capacity(&self) -> bool {
        self.used_bytes < self.limit
            || (self.priority_key.is_none() && self.used_bytes < self.limit + self.max_body_bytes)
    }

    /// Replaces a charge of `old_bytes` by one of `new_bytes`.
    pub(super) fn update_charge(&mut self, old_bytes: usize, new_bytes: usize) {
        self.used_bytes = self.used_bytes + new_bytes - old_bytes;
    }

    pub(super) fn get_used_bytes(&self) -> usize {
        self.used_bytes
    }
}
