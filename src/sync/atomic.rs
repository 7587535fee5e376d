//! The atomics behind [`super::notifier`]. `tests/loom` compiles that file against loom's instead.

pub(crate) use std::sync::atomic::{AtomicBool, Ordering, fence};
