//! Synchronization primitives: task notification, watched values, waker sets and buffer pools.

mod atomic;
#[cfg(feature = "http")]
pub(crate) mod buffer_pool;
pub(crate) mod notifier;
pub(crate) mod waker_set;
pub(crate) mod watch;
