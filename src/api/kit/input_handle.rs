//! The producer side of a bounded queue into a spout, and the state that both sides share.

use std::collections::VecDeque;
use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{self, Poll};
use std::time::{Duration, Instant};

use super::call::FailureSlot;
use crate::Failure;
use crate::base::time::deadline_after;
use crate::sync::watch::Watch;

/// Receives the result for one [`Receipt`].
pub(super) type ResultSlot = Arc<ReceiptState>;

#[derive(Debug, Default)]
pub(super) struct ReceiptState {
    pub(super) result: Watch<Option<Result<(), Failure>>>,
    /// The reply slot, if the item is a call.
    pub(super) call_slot: Option<Arc<dyn FailureSlot>>,
}

/// A bounded queue that either side can close. The output handle uses one too, without receipts.
pub(crate) struct QueueState<T> {
    pub(crate) items: VecDeque<T>,
    /// The receipts of queued items, each with the tuple id that its item will get.
    pub(super) receipts: VecDeque<(u64, ResultSlot)>,
    pub(crate) capacity: usize,
    pub(super) accepted_count: u64,
    /// Whether one side has been dropped, or the job is draining.
    pub(crate) is_closed: bool,
}

impl<T> QueueState<T> {
    pub(crate) fn new(capacity: usize) -> Self {
        Self { items: VecDeque::new(), receipts: VecDeque::new(), capacity, accepted_count: 0, is_closed: false }
    }

    /// Enqueues or rejects `item`. If the queue is full, leaves `item` in place and returns `None`.
    pub(super) fn try_push(
        &mut self,
        item: &mut Option<T>,
        slot: Option<&ResultSlot>,
    ) -> Option<Result<(), SendError<T>>> {
        if self.is_closed {
            return item.take().map(|item| Err(SendError(item)));
        }
        self.items.push_back(item.take_if(|_| self.items.len() < self.capacity)?);
        self.receipts.extend(slot.map(|slot| (self.accepted_count, slot.clone())));
        self.accepted_count += 1;
        Some(Ok(()))
    }
}

/// Closes the queue when the last clone of a handle or of a sink is dropped.
pub(crate) struct CloseGuard<T>(pub(crate) Arc<Watch<QueueState<T>>>);

impl<T> Drop for CloseGuard<T> {
    fn drop(&mut self) {
        self.0.update(|state| state.is_closed = true);
    }
}

/// Sends items into a job from any thread. Items sent from one thread keep their order.
///
/// From [`spout::input`](crate::spout::input) or [`SourceQueue::new`](crate::kit::SourceQueue::new).
pub struct InputHandle<T>(Arc<CloseGuard<T>>);

impl<T> InputHandle<T> {
    pub(super) fn new(state: Arc<Watch<QueueState<T>>>) -> Self {
        Self(Arc::new(CloseGuard(state)))
    }

    /// Enqueues `item` without blocking.
    ///
    /// # Errors
    /// Returns the item if the queue is at `capacity` or the job has stopped.
    pub fn try_send(&self, item: T) -> Result<(), TrySendError<T>> {
        let mut item = Some(item);
        let sent = self.get_state().update(|state| state.try_push(&mut item, None));
        Self::to_try_send_result(sent, item)
    }

    /// Enqueues `item`, and blocks for up to `timeout` while the queue is full.
    ///
    /// # Errors
    /// Returns the item if the queue stays full or the job has stopped.
    pub fn send_timeout(&self, item: T, timeout: Duration) -> Result<(), TrySendError<T>> {
        let mut item = Some(item);
        let sent = self
            .get_state()
            .wait_until(Some(deadline_after(Instant::now(), timeout)), |state| state.try_push(&mut item, None));
        Self::to_try_send_result(sent, item)
    }

    /// Enqueues `item`, and blocks while the queue is full.
    ///
    /// # Errors
    /// Returns the item if the job has stopped.
    pub fn send(&self, item: T) -> Result<(), SendError<T>> {
        let mut item = Some(item);
        self.get_state().wait(|state| state.try_push(&mut item, None))
    }

    /// Like [`send`](Self::send), and returns a receipt that tells when the item has been processed.
    pub fn send_with_receipt(&self, item: T) -> Result<Receipt, SendError<T>> {
        let (mut item, slot) = (Some(item), ResultSlot::default());
        self.get_state().wait(|state| state.try_push(&mut item, Some(&slot))).map(|()| Receipt(slot))
    }

    /// Like [`send`](Self::send), for an async host. Dropping the future before it is ready drops the item unsent.
    pub async fn send_async(&self, item: T) -> Result<(), SendError<T>> {
        let mut item = Some(item);
        self.get_state().until(|state| state.try_push(&mut item, None)).await
    }

    /// Like [`send_with_receipt`](Self::send_with_receipt), for an async host.
    pub async fn send_with_receipt_async(&self, item: T) -> Result<Receipt, SendError<T>> {
        let (mut item, slot) = (Some(item), ResultSlot::default());
        self.get_state().until(|state| state.try_push(&mut item, Some(&slot))).await.map(|()| Receipt(slot))
    }

    /// Enqueues all of `items` in order, and blocks while the queue is full. Much cheaper than one `send` for each.
    ///
    /// # Errors
    /// Returns the items not yet enqueued if the job has stopped.
    pub fn send_batch(&self, items: Vec<T>) -> Result<(), SendError<Vec<T>>> {
        let mut items = items.into_iter();
        while items.len() > 0 {
            self.get_state().wait(|state| {
                if state.is_closed {
                    return Some(Err(SendError(items.by_ref().collect())));
                }
                let count = items.len().min(state.capacity - state.items.len());
                state.items.extend(items.by_ref().take(count));
                state.accepted_count += count as u64;
                (count > 0).then_some(Ok(()))
            })?;
        }
        Ok(())
    }

    pub(super) fn get_state(&self) -> &Watch<QueueState<T>> {
        &self.0.0
    }

    fn to_try_send_result(sent: Option<Result<(), SendError<T>>>, unsent: Option<T>) -> Result<(), TrySendError<T>> {
        match (sent, unsent) {
            (Some(Err(SendError(item))), _) => Err(TrySendError::Stopped(item)),
            (_, Some(item)) => Err(TrySendError::Full(item)),
            (_, None) => Ok(()),
        }
    }
}

impl<T> Clone for InputHandle<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

/// The future result of processing one item. Wait for it, or `.await` it.
///
/// With a state directory, success also means that a checkpoint on disk includes the item's effect.
///
/// If it is dropped unread and the item then fails, the job counts the item as lost.
#[derive(Debug)]
#[must_use = "use `send` if you do not need the item's result"]
pub struct Receipt(pub(super) ResultSlot);

impl Receipt {
    /// Blocks until the item and every tuple derived from it have been processed.
    ///
    /// # Errors
    /// Returns the item's failure.
    pub fn wait(self) -> Result<(), Failure> {
        self.0.result.wait(|result| result.clone())
    }

    /// Like [`wait`](Self::wait), but returns `None` after `timeout`.
    pub fn wait_timeout(&self, timeout: Duration) -> Option<Result<(), Failure>> {
        self.0.result.wait_until(Some(deadline_after(Instant::now(), timeout)), |result| result.clone())
    }
}

impl Future for Receipt {
    type Output = Result<(), Failure>;

    fn poll(self: Pin<&mut Self>, cx: &mut task::Context<'_>) -> Poll<Self::Output> {
        self.0.result.poll(cx.waker(), |result| result.clone())
    }
}

/// The job has stopped, or is draining. Holds what was not sent.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct SendError<T>(pub T);

/// Why an item was not sent. Holds the item.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum TrySendError<T> {
    /// The queue is at its capacity.
    Full(T),
    /// The job has stopped, or is draining.
    Stopped(T),
}

impl<T> fmt::Display for SendError<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("the job takes no more input")
    }
}

impl<T> fmt::Display for TrySendError<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Full(_) => f.write_str("the job's input is full"),
            Self::Stopped(item) => SendError(item).fmt(f),
        }
    }
}

impl<T> fmt::Debug for SendError<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl<T> fmt::Debug for TrySendError<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl<T> std::error::Error for SendError<T> {}
impl<T> std::error::Error for TrySendError<T> {}

opaque_debug!(InputHandle<T>);
