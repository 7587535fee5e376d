//! Request and reply: an item that carries a slot for the reply to its sender.

use std::fmt;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use parking_lot::Mutex;

use crate::Failure;

/// An item whose sender waits for a reply of type `R`. It dereferences to the item.
///
/// Calls come from a listener route's `with_reply`, or from [`InputHandle::call`](crate::spout::InputHandle::call).
/// Clones and retries of a call share its reply.
#[derive(Debug)]
pub struct Call<T, R> {
    /// The item that was sent.
    pub item: T,
    /// `None` if no sender waits, as in a journal's replay.
    pub(crate) slot: Option<Arc<ReplySlot<R>>>,
}

impl<T, R> Call<T, R> {
    /// Sets the reply, and replaces any earlier one. It does not block.
    ///
    /// The sender gets the reply when the tuple is acked, and gets the failure instead if the tuple fails. To reply
    /// after `execute` has returned, [hold](crate::Output::hold) the tuple.
    pub fn reply(&self, reply: R) {
        if let Some(slot) = &self.slot {
            slot.set_reply(reply);
        }
    }

    /// Transforms the item with `f`. The new call replies to the same sender.
    pub fn map<U>(self, f: impl FnOnce(T) -> U) -> Call<U, R> {
        Call { item: f(self.item), slot: self.slot }
    }

    /// [`map`](Self::map) that can fail.
    ///
    /// # Errors
    /// Returns the error of `f`.
    pub fn try_map<U, E>(self, f: impl FnOnce(T) -> Result<U, E>) -> Result<Call<U, R>, E> {
        Ok(Call { item: f(self.item)?, slot: self.slot })
    }
}

impl<T: Clone, R> Clone for Call<T, R> {
    fn clone(&self) -> Self {
        Self { item: self.item.clone(), slot: self.slot.clone() }
    }
}

impl<T, R> Deref for Call<T, R> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.item
    }
}

impl<T, R> DerefMut for Call<T, R> {
    fn deref_mut(&mut self) -> &mut T {
        &mut self.item
    }
}

/// Why a [`Call`] has no reply.
#[derive(Clone, Debug)]
pub enum CallError {
    /// The tuple failed or became a dead letter, or the job stopped.
    Failed(Failure),
    /// The tuple was acked, and no stage called [`Call::reply`].
    Unanswered,
}

impl fmt::Display for CallError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Failed(failure) => fmt::Display::fmt(failure, f),
            Self::Unanswered => f.write_str("the call was processed, and no stage replied to it"),
        }
    }
}

impl std::error::Error for CallError {}

/// The result of one call. Stages write it, and the sender's side reads it once the tuple is acked.
pub(crate) struct ReplySlot<R>(Mutex<SlotState<R>>);

struct SlotState<R> {
    result: Result<R, CallError>,
    /// Whether the sender has been told that the call is unanswered.
    is_reported_unanswered: bool,
}

impl<R> ReplySlot<R> {
    pub(crate) fn create() -> Arc<Self> {
        Arc::new(Self(Mutex::new(SlotState { result: Err(CallError::Unanswered), is_reported_unanswered: false })))
    }

    fn set_reply(&self, reply: R) {
        let mut state = self.0.lock();
        state.result = Ok(reply);
        if std::mem::take(&mut state.is_reported_unanswered) {
            drop(state);
            log::warn!(
                "`Call::reply` was called after the tuple was acked, so its sender got no reply; hold the tuple"
            );
        }
    }

    pub(crate) fn take_result(&self) -> Result<R, CallError> {
        let mut state = self.0.lock();
        state.is_reported_unanswered = matches!(state.result, Err(CallError::Unanswered));
        std::mem::replace(&mut state.result, Err(CallError::Unanswered))
    }

    pub(super) fn clone_result(&self) -> Result<R, CallError>
    where
        R: Clone,
    {
        self.0.lock().result.clone()
    }
}

opaque_debug!(ReplySlot<R>);

/// A [`ReplySlot`] with its reply type erased.
pub(crate) trait FailureSlot: fmt::Debug + Send + Sync {
    /// Replaces the reply of any failed attempt with `failure`, because the ack of a dead letter must not send that
    /// reply. A stage that receives the dead letter can still reply.
    fn set_failure(&self, failure: &Failure);
}

impl<R: Send> FailureSlot for ReplySlot<R> {
    fn set_failure(&self, failure: &Failure) {
        self.0.lock().result = Err(CallError::Failed(failure.clone()));
    }
}
