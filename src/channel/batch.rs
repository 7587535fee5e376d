//! Batches of tuples, and a queue that splits them to a requested size.

use std::collections::VecDeque;
use std::mem;

use crate::Watermark;
use crate::ack::{History, Lineage};
use crate::progress::ProgressToken;

/// A buffer is shrunk to this many tuples before reuse, so that one burst does not retain memory.
const MAX_RETAINED_CAPACITY: usize = 1 << 16;

/// Buffers of this size are reused oldest first, because writing to one is slower while it is in the receiving core's
/// cache. Smaller ones are reused newest first, so that few of them are in use.
const LARGE_BUFFER_BYTES: usize = 16 << 10;

/// A control event that is delivered in order with the tuples.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Signal {
    /// The sources have ended and only retries can follow, so a bolt should release the tuples that it holds.
    Ending,
    /// A checkpoint barrier: the checkpoint covers all earlier tuples and no later ones.
    Barrier,
    /// End of stream.
    End,
}

/// The events that follow a batch's tuples: first the watermark, then the signal.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Tail {
    pub(crate) watermark: Option<Watermark>,
    pub(crate) signal: Option<Signal>,
}

impl Tail {
    pub(crate) fn is_empty(&self) -> bool {
        self.watermark.is_none() && self.signal.is_none()
    }

    /// Merges `later` into this tail. Returns `false` and changes nothing if this tail already has a signal.
    pub(crate) fn try_merge(&mut self, later: Self) -> bool {
        let can_merge = self.signal.is_none();
        if can_merge {
            *self = Self { watermark: later.watermark.or(self.watermark), signal: later.signal };
        }
        can_merge
    }
}

pub(crate) struct Batch<T> {
    pub(crate) items: Vec<T>,
    pub(crate) lineage: Lineage,
    pub(crate) tail: Tail,
    /// The progress token of the source batch that `items` derive from. Set only on edges that lead to a
    /// window or keyed state.
    pub(crate) progress: Option<ProgressToken>,
    pub(crate) annotations: Option<Box<Annotations>>,
}

/// Metadata that a stateful bolt passes to its retry point. It is not forwarded to the next stage.
#[derive(Clone, Default)]
pub(crate) struct Annotations {
    /// The ordering key of each of the first `keys.len()` items. The other items have no key.
    pub(crate) keys: Vec<u64>,
    /// The retry history of the redelivered dead letter that all of `items` derive from.
    pub(crate) history: Option<History>,
}

impl<T> Batch<T> {
    pub(crate) fn signal(signal: Option<Signal>) -> Self {
        Self { tail: Tail { watermark: None, signal }, ..Self::default() }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.items.is_empty() && self.tail.is_empty()
    }

    /// Fills the empty batch `copy` with clones of the tuples, and their lineage. `ordinal` numbers the copies from 1.
    /// After the last copy, the caller must call `lineage.mark_as_copy(0)` on the original.
    pub(crate) fn copy_to(&self, copy: &mut Self, ordinal: u64)
    where
        T: Clone,
    {
        copy.items.extend_from_slice(&self.items);
        self.lineage.duplicate(&mut copy.lineage);
        copy.lineage.mark_as_copy(ordinal);
    }

    /// Clears a consumed batch for reuse.
    pub(crate) fn reset(&mut self) {
        self.items.clear();
        self.items.shrink_to(MAX_RETAINED_CAPACITY);
        self.lineage.reset();
        (self.progress, self.annotations) = (None, None);
    }
}

impl<T> Default for Batch<T> {
    fn default() -> Self {
        Self {
            items: Vec::new(),
            lineage: Lineage::default(),
            tail: Tail::default(),
            progress: None,
            annotations: None,
        }
    }
}

impl<T> AsMut<Lineage> for Batch<T> {
    fn as_mut(&mut self) -> &mut Lineage {
        &mut self.lineage
    }
}

/// A FIFO queue of batches that splits them on removal, with a pool of empty batches.
pub(crate) struct BatchQueue<T> {
    batches: VecDeque<Batch<T>>,
    /// The remaining items of the first batch, once it has been split.
    remainder: VecDeque<T>,
    /// Empty batches, in the order of their reuse.
    spare: VecDeque<Batch<T>>,
}

impl<T> Default for BatchQueue<T> {
    fn default() -> Self {
        Self { batches: VecDeque::new(), remainder: VecDeque::new(), spare: VecDeque::new() }
    }
}

impl<T> BatchQueue<T> {
    pub(crate) fn batch_count(&self) -> usize {
        self.batches.len()
    }

    pub(crate) fn tuple_count(&self) -> usize {
        self.remainder.len() + self.batches.iter().map(|batch| batch.items.len()).sum::<usize>()
    }

    /// Returns `true` if the next `pop` yields tuples, `false` if only a watermark or signal, and `None` if nothing.
    pub(crate) fn next_has_tuples(&self) -> Option<bool> {
        self.batches.front().map(|batch| !(batch.items.is_empty() && self.remainder.is_empty()))
    }

    pub(crate) fn front(&self) -> Option<&Batch<T>> {
        self.batches.front()
    }

    pub(crate) fn take_spare(&mut self) -> Batch<T> {
        self.spare.pop_front().unwrap_or_default()
    }

    pub(crate) fn recycle(&mut self, mut batch: Batch<T>) {
        batch.reset();
        if batch.items.capacity() * size_of::<T>() >= LARGE_BUFFER_BYTES {
            self.spare.push_back(batch);
        } else {
            self.spare.push_front(batch);
        }
    }

    /// Enqueues the contents of `batch`, and replaces it with an empty batch.
    pub(crate) fn push(&mut self, batch: &mut Batch<T>) {
        if batch.items.is_empty() && self.batches.back_mut().is_some_and(|last| last.tail.try_merge(batch.tail)) {
            (batch.tail, batch.progress) = (Tail::default(), None);
        } else {
            let spare = self.take_spare();
            self.batches.push_back(mem::replace(batch, spare));
        }
    }

    /// Removes the first batch, or only its first `max_len` tuples.
    pub(crate) fn pop(&mut self, max_len: usize) -> Option<Batch<T>> {
        let first = self.batches.front_mut()?;
        if self.remainder.is_empty() {
            if first.items.len() <= max_len {
                return self.batches.pop_front();
            }
            // Neither conversion between `Vec` and `VecDeque` allocates.
            self.remainder = mem::replace(&mut first.items, mem::take(&mut self.remainder).into()).into();
        }
        let mut chunk = self.spare.pop_front().unwrap_or_default();
        let len = max_len.min(self.remainder.len());
        chunk.items.extend(self.remainder.drain(..len));
        first.lineage.split_into(len, &mut chunk.lineage);
        chunk.progress = first.progress.clone();
        if self.remainder.is_empty()
            && let Some(mut used) = self.batches.pop_front()
        {
            chunk.tail = mem::take(&mut used.tail);
            self.remainder.shrink_to(MAX_RETAINED_CAPACITY);
            self.recycle(used);
        }
        Some(chunk)
    }
}
