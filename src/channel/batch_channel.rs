//! A bounded channel of batches between two tasks, with credit-based flow control.
//!
//! The receiver returns each empty buffer, which gives the sender credit for one more batch, so a send never finds the
//! channel full. With the buffer it returns `requested_batch_size`, the number of tuples that it processes in one turn.
//! The data in a channel is therefore bounded in processing time as well as in size.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use crossbeam_channel::{Receiver, Sender, bounded};
use crossbeam_utils::CachePadded;

use crate::channel::batch::Batch;
use crate::sync::notifier::{TaskNotifier, WaiterFlag};

/// The maximum number of batches in flight on a channel.
pub(crate) const CHANNEL_CAPACITY: usize = 8;

/// The state shared by the sender, the receiver and job reports.
pub(crate) struct BatchChannel {
    sender: Arc<TaskNotifier>,
    receiver: Arc<TaskNotifier>,
    credit_waiter: WaiterFlag,
    sent_count: CachePadded<AtomicU64>,
}

impl BatchChannel {
    /// Returns the notifier of the sending task.
    pub(crate) fn sender(&self) -> &Arc<TaskNotifier> {
        &self.sender
    }

    /// Returns the notifier of the receiving task.
    pub(crate) fn receiver(&self) -> &Arc<TaskNotifier> {
        &self.receiver
    }

    /// Returns the number of tuples sent so far.
    pub(crate) fn sent_count(&self) -> u64 {
        self.sent_count.load(Ordering::Relaxed)
    }
}

pub(crate) fn create_channel<T>(
    sender: &Arc<TaskNotifier>,
    receiver: &Arc<TaskNotifier>,
) -> (BatchSender<T>, BatchReceiver<T>) {
    let (sender, receiver) = (sender.clone(), receiver.clone());
    let channel = Arc::new(BatchChannel {
        sender,
        receiver,
        credit_waiter: WaiterFlag::default(),
        sent_count: CachePadded::default(),
    });
    let ((send, receive), (return_buffer, returns)) = (bounded(CHANNEL_CAPACITY), bounded(CHANNEL_CAPACITY));
    let sender = BatchSender {
        channel: channel.clone(),
        send,
        returns,
        in_flight: 0,
        requested_batch_size: 1,
        is_waiting_for_credit: false,
    };
    (sender, BatchReceiver { channel, receive, return_buffer })
}

pub(crate) struct BatchSender<T> {
    channel: Arc<BatchChannel>,
    send: Sender<Batch<T>>,
    returns: Receiver<(Batch<T>, usize)>,
    in_flight: usize,
    requested_batch_size: usize,
    is_waiting_for_credit: bool,
}

impl<T> BatchSender<T> {
    pub(crate) fn in_flight(&self) -> usize {
        self.in_flight
    }

    pub(crate) fn has_credit(&self) -> bool {
        self.in_flight < CHANNEL_CAPACITY
    }

    /// Returns the batch size that the receiver last requested. It starts at 1, in case the receiver is slow.
    pub(crate) fn requested_batch_size(&self) -> usize {
        self.requested_batch_size
    }

    pub(crate) fn is_local(&self) -> bool {
        self.channel.sender.shares_worker_with(&self.channel.receiver)
    }

    /// Passes each returned buffer to `recycle`. If no credit is left, the next returned buffer notifies the sender.
    pub(crate) fn reclaim_buffers(&mut self, mut recycle: impl FnMut(Batch<T>)) {
        loop {
            while self.in_flight > 0
                && let Ok((batch, requested_batch_size)) = self.returns.try_recv()
            {
                (self.in_flight, self.requested_batch_size) = (self.in_flight - 1, requested_batch_size);
                recycle(batch);
            }
            if self.is_waiting_for_credit != self.has_credit() {
                return;
            }
            self.is_waiting_for_credit = !self.is_waiting_for_credit;
            if !self.is_waiting_for_credit {
                return self.channel.credit_waiter.clear();
            }
            self.channel.credit_waiter.set();
        }
    }

    /// Sends `batch`, using one credit.
    pub(crate) fn send(&mut self, batch: Batch<T>) {
        self.in_flight += 1;
        self.channel.sent_count.store(self.channel.sent_count() + batch.items.len() as u64, Ordering::Relaxed);
        // The receiver is dropped early only in an abort. Dropping the batch then fails its tuples.
        let _ = self.send.try_send(batch);
        self.channel.receiver.notify();
    }
}

pub(crate) struct BatchReceiver<T> {
    pub(crate) channel: Arc<BatchChannel>,
    receive: Receiver<Batch<T>>,
    return_buffer: Sender<(Batch<T>, usize)>,
}

impl<T> BatchReceiver<T> {
    pub(crate) fn receive(&self) -> Option<Batch<T>> {
        self.receive.try_recv().ok()
    }

    /// Returns a consumed batch to the sender as one credit, without blocking.
    pub(crate) fn return_buffer(&self, batch: Batch<T>, requested_batch_size: usize) {
        // This fails only if the sender has already ended.
        let _ = self.return_buffer.try_send((batch, requested_batch_size));
        if self.channel.credit_waiter.is_set() {
            self.channel.sender.notify();
        }
    }
}
