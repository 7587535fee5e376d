//! Reuse of buffers that one thread fills and another empties.

use crossbeam_channel::{Receiver, Sender};

/// A bounded, lock-free pool of empty buffers. Clones share the pool.
#[derive(Debug)]
pub(crate) struct BufferPool<T> {
    sender: Sender<T>,
    receiver: Receiver<T>,
}

impl<T> BufferPool<T> {
    /// Creates an empty pool that retains at most `capacity` buffers.
    pub(crate) fn new(capacity: usize) -> Self {
        let (sender, receiver) = crossbeam_channel::bounded(capacity);
        Self { sender, receiver }
    }

    /// Removes a buffer from the pool, or returns `None` if the pool is empty.
    #[inline]
    pub(crate) fn take(&self) -> Option<T> {
        self.receiver.try_recv().ok()
    }

    /// Adds `buffer` to the pool, or drops it if the pool is full.
    #[inline]
    pub(crate) fn recycle(&self, buffer: T) {
        let _ = self.sender.try_send(buffer);
    }
}

impl<T> Clone for BufferPool<T> {
    fn clone(&self) -> Self {
        Self { sender: self.sender.clone(), receiver: self.receiver.clone() }
    }
}
