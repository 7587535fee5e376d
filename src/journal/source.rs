//! The trait that a journaled source implements.

use super::append::JournalHandle;
use crate::{Context, Outcome};

/// A source that receives data on threads of its own and cannot read it again, such as a socket.
///
/// See [`Journaled`](crate::kit::Journaled).
#[allow(unused_variables)]
pub trait PushSource: Send + 'static {
    /// What one record decodes to.
    type Item: Send + 'static;

    /// Starts the threads that append to `journal`. The stream ends when every clone of `journal` has been dropped.
    ///
    /// # Errors
    /// An error makes the job fail to start.
    fn open(&mut self, cx: &mut Context, journal: JournalHandle<Self::Item>) -> Outcome;

    /// Called when a batch of `item_count` items and `weight_bytes` has been emitted or dropped. A caller of
    /// [`JournalHandle::append_batch`] releases its back-pressure here. Default: does nothing.
    fn on_dequeued(&mut self, item_count: usize, weight_bytes: usize) {}

    /// Called before `item_count` items of an earlier run are emitted again. Default: does nothing.
    fn on_replayed(&mut self, item_count: usize) {}

    /// Stops the threads that `open` started. By now no append blocks, and every `AppendReceipt` has its outcome.
    /// Default: does nothing.
    ///
    /// It is not called if the spout's task has panicked.
    fn close(&mut self, cx: &Context) -> Outcome {
        Ok(())
    }
}
