//! A metric whose value only increases.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

/// A counter that any thread can increment. Created by [`Topology::counter`](crate::Topology::counter) or
/// [`Context::counter`](crate::Context::counter).
///
/// Clones share the value. Each addition is one atomic operation, so on a hot path add once per turn, in `flush`.
#[derive(Clone, Debug, Default)]
pub struct Counter(Arc<AtomicU64>);

impl Counter {
    /// Adds `n`.
    pub fn add(&self, n: u64) {
        self.0.fetch_add(n, Ordering::Relaxed);
    }

    /// Returns the current value.
    pub fn get(&self) -> u64 {
        self.0.load(Ordering::Relaxed)
    }
}
