//! The queue from a source's threads to the journal's thread.

use std::sync::Arc;
use std::task::Waker;

use crossbeam_channel::{Receiver, Sender};

use super::key::IdempotencyKey;
use super::record::{RecordBatch, RecordDecoder};
use crate::Outcome;
use crate::sync::watch::Watch;

/// The result of appending a record to a journal.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AppendOutcome {
    /// The record is on disk, and the job will process it exactly once.
    Written,
    /// A record with the same idempotency key and the same bytes is already on disk. This one was dropped.
    Repeated,
    /// A record with the same idempotency key and different bytes is already on disk. This one was dropped.
    Conflict,
    /// The record was not written, and the job will not process it. It is safe to send again.
    Refused,
    /// The disk failed or the job stopped, and the next start may or may not find the record.
    Unknown,
}

/// Receives the outcome of each record of a batch.
pub(super) type OutcomeCallback = Box<dyn FnOnce(&[AppendOutcome]) + Send>;

/// A message to the journal's thread.
pub(super) enum Command<T> {
    Append(RecordBatch<T>, OutcomeCallback),
    /// A completed checkpoint needs no record with a number below this one, so those records may be deleted.
    Trim(u64),
    Stop,
}

pub(super) struct AppendQueue<T> {
    pub(super) commands: Sender<Command<T>>,
    /// Items that have been appended, and are neither emitted nor dropped.
    pub(super) item_count: usize,
    /// The batches that those items are in. A batch can have no items, so `item_count` alone would not bound the queue.
    pub(super) batch_count: usize,
    pub(super) is_closed: bool,
}

impl<T> AppendQueue<T> {
    fn is_full(&self, capacity: usize) -> bool {
        self.item_count.max(self.batch_count) >= capacity
    }

    fn push(&mut self, batch: RecordBatch<T>, on_complete: OutcomeCallback) {
        self.item_count += batch.items.len();
        self.batch_count += 1;
        self.send_command(Command::Append(batch, on_complete));
    }

    pub(super) fn send_command(&self, command: Command<T>) {
        // The send fails only if the journal's thread has exited. If it has panicked, the spout stops the job.
        let _ = self.commands.send(command);
    }
}

/// What all clones of a [`JournalHandle`] share. Dropping it ends the stream.
pub(super) struct Appender<T> {
    pub(super) queue: Arc<Watch<AppendQueue<T>>>,
    pub(super) capacity: usize,
    pub(super) decoder: Arc<dyn RecordDecoder<T>>,
    pub(super) spout_waker: Waker,
}

impl<T> Drop for Appender<T> {
    fn drop(&mut self) {
        self.queue.update(|queue| queue.is_closed = true);
        self.spout_waker.wake_by_ref();
    }
}

/// Appends records to a [`Journaled`](crate::kit::Journaled) spout from any thread. Records from one thread keep their
/// order.
pub struct JournalHandle<T>(pub(super) Arc<Appender<T>>);

impl<T: 'static> JournalHandle<T> {
    /// Decodes `record` and queues it for the next sync. Blocks while the queue is at its capacity.
    ///
    /// Records that are queued together share one sync, so append several before you wait for their receipts.
    ///
    /// # Errors
    /// If `record` does not decode, or if the job is draining or has stopped. The record is then not written.
    pub fn append(&self, record: &[u8]) -> Outcome<AppendReceipt> {
        self.enqueue(None, record)
    }

    /// Like [`append`](Self::append), but drops `record` if one with the idempotency `key` is already written.
    ///
    /// The journal stores a hash of the last [`Config::idempotency_keys`](crate::Config::idempotency_keys) keys.
    pub fn append_with_key(&self, key: &[u8], record: &[u8]) -> Outcome<AppendReceipt> {
        self.enqueue(Some(IdempotencyKey::new(key, record)), record)
    }

    /// Queues `batch` without blocking, and calls `on_complete` with the outcome of each record.
    ///
    /// While the queue is below the journal's [`capacity`](crate::kit::Journaled::capacity), it takes a batch of any
    /// size. [`PushSource::on_dequeued`](crate::kit::PushSource::on_dequeued) reports when that batch leaves it.
    /// `on_complete` runs on the journal's thread and must not block. If the job fails to start, it is never called.
    ///
    /// If the queue is at its capacity, or the job is draining or has stopped, the batch is not queued: `on_complete`
    /// runs at once, with [`AppendOutcome::Refused`].
    pub fn append_batch(&self, batch: RecordBatch<T>, on_complete: impl FnOnce(&[AppendOutcome]) + Send + 'static) {
        let refused = self.0.queue.update(|queue| {
            if queue.is_closed || queue.is_full(self.0.capacity) {
                return Some((batch, on_complete));
            }
            queue.push(batch, Box::new(on_complete));
            None
        });
        if let Some((batch, on_complete)) = refused {
            on_complete(&vec![AppendOutcome::Refused; batch.spans.len()]);
        }
    }

    fn enqueue(&self, key: Option<IdempotencyKey>, record: &[u8]) -> Outcome<AppendReceipt> {
        let (items, (sender, receiver)) = (self.0.decoder.decode(record)?, crossbeam_channel::bounded(1));
        let mut batch = RecordBatch { bytes: record.into(), items, weight_bytes: record.len(), ..Default::default() };
        batch.end_record(key);
        let mut unsent = Some((batch, sender));
        self.0.queue.wait(|queue| {
            if queue.is_closed {
                return Some(Err("the job takes no more input"));
            }
            let (batch, sender) = unsent.take_if(|_| !queue.is_full(self.0.capacity))?;
            queue.push(batch, Box::new(move |outcomes| _ = sender.try_send(outcomes[0])));
            Some(Ok(()))
        })?;
        Ok(AppendReceipt(receiver))
    }
}

impl<T> Clone for JournalHandle<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

/// The future outcome of an append. Dropping it does not affect the record.
#[derive(Debug)]
pub struct AppendReceipt(Receiver<AppendOutcome>);

impl AppendReceipt {
    /// Blocks until the record is on disk or has been dropped. Acknowledge it to its sender only after this.
    pub fn wait(self) -> AppendOutcome {
        self.0.recv().unwrap_or(AppendOutcome::Unknown)
    }
}

opaque_debug!(JournalHandle<T>);
