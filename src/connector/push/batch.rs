//! Batches of formatted items, and the bounded queue that carries them from a task to the sink's thread.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::task::Waker;

use crossbeam_channel::{Receiver, Sender, TrySendError};
use parking_lot::Mutex;

use super::framing::{self, Item, PayloadKind};
use crate::Held;
use crate::sync::buffer_pool::BufferPool;
use crate::sync::waker_set::WakerSet;

/// A queue is full at either of these limits.
const MAX_QUEUED_BATCHES: usize = 16;
const MAX_QUEUED_BYTES: usize = 1 << 20;

/// While the queue is full, a batch takes no more items once it has reached this size.
pub(super) const MAX_BATCH_BYTES: usize = 256 << 10;

/// The end offsets of an item's parts in its batch.
#[derive(Clone, Copy, Debug)]
struct Record {
    kind: PayloadKind,
    payload: usize,
    /// Event, topic and key.
    names: [usize; 3],
}

const EMPTY_RECORD: Record = Record { kind: PayloadKind::Text, payload: 0, names: [0; 3] };

#[derive(Debug, Default)]
pub(super) struct Batch {
    pub(super) payloads: Vec<u8>,
    pub(super) names: String,
    records: Vec<Record>,
    /// The tuples, to be acked once the items are in the backlog.
    pub(super) held: Option<Held>,
}

impl Batch {
    /// Records what was appended since the last item as a new item. `names` has the end offsets of its event, topic and
    /// key.
    pub(super) fn commit(&mut self, kind: PayloadKind, names: [usize; 3]) {
        self.records.push(Record { kind, payload: self.payloads.len(), names });
    }

    pub(super) fn push(&mut self, item: &Item<'_>) {
        self.payloads.extend_from_slice(item.payload);
        let names = [item.event, item.topic, item.key].map(|name| {
            self.names.push_str(name);
            self.names.len()
        });
        self.commit(item.kind, names);
    }

    /// Removes all items. Any tuples that it still holds fail.
    pub(super) fn clear(&mut self) {
        framing::clear_buffer(&mut self.payloads);
        self.names.clear();
        self.records.clear();
        self.held = None;
    }

    /// Discards what was appended since the last item.
    pub(super) fn roll_back(&mut self) {
        let last = self.records.last().unwrap_or(&EMPTY_RECORD);
        self.payloads.truncate(last.payload);
        self.names.truncate(last.names[2]);
    }

    pub(super) fn get(&self, index: usize) -> Option<Item<'_>> {
        let &Record { kind, payload, names: [event, topic, key] } = self.records.get(index)?;
        let previous = index.checked_sub(1).map_or(&EMPTY_RECORD, |previous| &self.records[previous]);
        Some(Item {
            kind,
            payload: &self.payloads[previous.payload..payload],
            event: &self.names[previous.names[2]..event],
            topic: &self.names[event..topic],
            key: &self.names[topic..key],
        })
    }

    pub(super) fn len(&self) -> usize {
        self.records.len()
    }

    pub(super) fn size(&self) -> usize {
        self.payloads.len() + self.names.len() + self.records.len() * size_of::<Record>()
    }
}

/// The sink's thread has ended.
#[derive(Debug)]
pub(super) struct Closed;

/// The queue of batches from all tasks of a path, with a pool of empty batches.
#[derive(Debug)]
pub(super) struct BatchQueue {
    sender: Sender<Batch>,
    pool: BufferPool<Batch>,
    /// The total size of the batches that have been sent and not yet recycled.
    bytes: AtomicUsize,
    waiters: Mutex<WakerSet>,
}

impl BatchQueue {
    pub(super) fn new() -> (Self, Receiver<Batch>) {
        let (sender, receiver) = crossbeam_channel::bounded(MAX_QUEUED_BATCHES);
        let pool = BufferPool::new(MAX_QUEUED_BATCHES);
        (Self { sender, pool, bytes: AtomicUsize::new(0), waiters: Mutex::default() }, receiver)
    }

    /// Sends `batch` and replaces it with an empty one. Returns false if the queue is full; `waker` is then woken when
    /// a batch is recycled.
    pub(super) fn send(&self, batch: &mut Batch, waker: &Waker) -> Result<bool, Closed> {
        if self.try_send(batch)? {
            return Ok(true);
        }
        // Register `waker`, then retry: a batch that was recycled before the registration woke nobody.
        self.waiters.lock().register(waker);
        self.try_send(batch)
    }

    fn try_send(&self, batch: &mut Batch) -> Result<bool, Closed> {
        if self.bytes.load(SeqCst) >= MAX_QUEUED_BYTES {
            return Ok(false);
        }
        let size = batch.size();
        self.bytes.fetch_add(size, SeqCst);
        let Err(error) = self.sender.try_send(std::mem::take(batch)) else {
            *batch = self.pool.take().unwrap_or_default();
            return Ok(true);
        };
        self.bytes.fetch_sub(size, SeqCst);
        let TrySendError::Full(rejected) = error else { return Err(Closed) };
        *batch = rejected;
        Ok(false)
    }

    /// Returns whether every batch that was sent is in the backlog. `waker` is woken when the next batch is recycled.
    pub(super) fn poll_empty(&self, waker: &Waker) -> bool {
        self.waiters.lock().register(waker);
        self.bytes.load(SeqCst) == 0
    }

    /// Returns a consumed batch to the pool, and wakes the waiting tasks. Any tuples that it still holds fail.
    pub(super) fn recycle(&self, mut batch: Batch) {
        self.bytes.fetch_sub(batch.size(), SeqCst);
        batch.clear();
        self.pool.recycle(batch);
        self.waiters.lock().wake_all();
    }
}
