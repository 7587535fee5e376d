//! Request and reply for the host: sending a [`Call`] through an input handle, and waiting for its reply.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{self, Poll};
use std::time::Duration;

use super::call::{Call, CallError, ReplySlot};
use super::input_handle::{InputHandle, Receipt, ReceiptState, SendError};

impl<T, R: Send + 'static> InputHandle<Call<T, R>> {
    /// Enqueues `item` as a [`Call`], and returns the receipt for its reply. Blocks while the queue is full.
    ///
    /// ```
    /// use spoutline::{Call, Config, Topology, sink, spout};
    ///
    /// let (input, spout) = spout::input::<Call<u32, u32>>(1024);
    /// let topology = Topology::new("double");
    /// topology.spout("in", spout).sink("reply", sink::for_each(|call: Call<u32, u32>| call.reply(*call * 2)));
    /// let _job = topology.start(Config::default())?;
    /// assert_eq!(input.call(21)?.wait()?, 42);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    ///
    /// # Errors
    /// Returns the item if the job has stopped.
    pub fn call(&self, item: T) -> Result<CallReceipt<R>, SendError<T>> {
        let (call, receipt) = create_call(item);
        let mut call = Some(call);
        let sent = self.get_state().wait(|state| state.try_push(&mut call, Some(&receipt.processed.0)));
        sent.map(|()| receipt).map_err(|SendError(call)| SendError(call.item))
    }

    /// Like [`call`](Self::call), for an async host. Dropping the future before it is ready drops the item unsent.
    pub async fn call_async(&self, item: T) -> Result<CallReceipt<R>, SendError<T>> {
        let (call, receipt) = create_call(item);
        let mut call = Some(call);
        let sent = self.get_state().until(|state| state.try_push(&mut call, Some(&receipt.processed.0))).await;
        sent.map(|()| receipt).map_err(|SendError(call)| SendError(call.item))
    }
}

fn create_call<T, R: Send + 'static>(item: T) -> (Call<T, R>, CallReceipt<R>) {
    let slot = ReplySlot::<R>::create();
    let state = ReceiptState { call_slot: Some(slot.clone()), ..ReceiptState::default() };
    (Call { item, slot: Some(slot.clone()) }, CallReceipt { processed: Receipt(Arc::new(state)), slot })
}

/// The future reply to a [`Call`]. Wait for it, or `.await` it.
///
/// A reply means all that a successful [`Receipt`] means.
#[derive(Debug)]
#[must_use = "the reply is lost if the receipt is dropped"]
pub struct CallReceipt<R> {
    processed: Receipt,
    slot: Arc<ReplySlot<R>>,
}

impl<R> CallReceipt<R> {
    /// Blocks until the call has been processed, and returns its reply.
    ///
    /// # Errors
    /// If the call failed, or no stage replied.
    pub fn wait(self) -> Result<R, CallError> {
        self.processed.wait().map_err(CallError::Failed)?;
        self.slot.take_result()
    }

    /// Like [`wait`](Self::wait), but returns `None` after `timeout`. The call then continues.
    pub fn wait_timeout(&self, timeout: Duration) -> Option<Result<R, CallError>>
    where
        R: Clone,
    {
        let processed = self.processed.wait_timeout(timeout)?;
        Some(processed.map_err(CallError::Failed).and_then(|()| self.slot.clone_result()))
    }
}

impl<R> Future for CallReceipt<R> {
    type Output = Result<R, CallError>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut task::Context<'_>) -> Poll<Self::Output> {
        let processed = task::ready!(Pin::new(&mut self.processed).poll(cx));
        Poll::Ready(processed.map_err(CallError::Failed).and_then(|()| self.slot.take_result()))
    }
}
