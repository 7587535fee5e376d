//! Fences, with which a query waits for the batches that precede it.
//!
//! Each queryable stage has a *scope*: one bit of a mask. For each scope, an origin has a current [`Epoch`], which all
//! its new progress tokens reference. An edge drops the references of the scopes that it does not lead to. A fence ends
//! the current epoch, and is released when the last token of that epoch has been dropped. So other branches, and the
//! stages after the queryable one, do not delay it.

use std::sync::{Arc, OnceLock};
use std::task::Waker;

/// Wakes a waker when its last `Arc` is dropped. That may call into any origin, so drop it outside every lock.
#[derive(Debug)]
pub(crate) struct Fence(Option<Waker>);

impl Fence {
    pub(crate) fn new(waker: Waker) -> Arc<Self> {
        Arc::new(Self(Some(waker)))
    }

    /// Drops `fence`. If that was the last reference, returns `true` instead of waking the waker.
    pub(crate) fn release(fence: Arc<Self>) -> bool {
        Arc::into_inner(fence).is_some_and(|mut fence| fence.0.take().is_some())
    }
}

impl Drop for Fence {
    fn drop(&mut self) {
        self.0.take().into_iter().for_each(Waker::wake);
    }
}

/// The batches that one origin issues between two fences of `scope`. A scope has one fence at a time, so an epoch need
/// not wait for its predecessor.
#[derive(Debug)]
pub(super) struct Epoch {
    pub(super) scope: u64,
    fence: OnceLock<Arc<Fence>>,
}

impl Epoch {
    pub(super) fn new(scope: u64) -> Arc<Self> {
        Arc::new(Self { scope, fence: OnceLock::new() })
    }

    /// Replaces `current` with a new epoch, and returns the old one, which keeps `fence` alive.
    pub(super) fn end(current: &mut Arc<Self>, fence: Arc<Fence>) -> Arc<Self> {
        let ended = std::mem::replace(current, Self::new(current.scope));
        ended.fence.get_or_init(|| fence);
        ended
    }
}

/// A fence that must follow the items that a spout has accepted and not yet emitted.
#[derive(Debug)]
pub(crate) struct FenceRequest {
    pub(crate) scope: u64,
    pub(crate) fence: Arc<Fence>,
}
