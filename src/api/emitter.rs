//! The collector that a spout emits into.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::Range;
use std::time::{Instant, SystemTime};

use serde_json::Value;

use super::tracking::Retry;
use crate::base::copier::Copier;
use crate::base::retry_policy::RetryPolicy;
use crate::base::time::Clock;
use crate::channel::batch::Batch;
use crate::dead_letter::Kind;
use crate::{Tracking, Watermark};

/// Collects a spout's output. Each task assigns consecutive tuple ids, from 0.
pub struct Emitter<T> {
    pub(crate) batch: Batch<T>,
    /// The id of the first tuple in `batch`.
    pub(crate) first_id: u64,
    pub(crate) room: usize,
    pub(crate) clock: Clock,
    pub(crate) requests_checkpoint: bool,
    /// Set by a spout while it replays records of which `Spout::queued` does not know the item count.
    pub(crate) is_replaying: bool,
    /// The time at which the tuples in `batch` reached the source, if the spout sets one.
    pub(crate) arrival_time: Option<i64>,
    /// The tuples that the current spout call emitted before the arrival time last changed, with their arrival times.
    pub(crate) earlier_batches: Vec<(Vec<T>, Option<i64>)>,
    /// The first retry settings that the spout requested. They pass through the emitter so that no
    /// wrapper spout can hide them.
    pub(crate) retry: Option<Retry<T>>,
    partition_watermarks: BTreeMap<u32, Watermark>,
    has_new_watermark: bool,
    pub(crate) dead_letters: Vec<(Kind, String, Value)>,
}

impl<T> Emitter<T> {
    pub(crate) fn new(clock: Clock) -> Self {
        let (batch, first_id, room, requests_checkpoint, arrival_time, earlier_batches, retry) = Default::default();
        let (partition_watermarks, has_new_watermark, dead_letters) = Default::default();
        Self {
            batch,
            first_id,
            room,
            clock,
            requests_checkpoint,
            is_replaying: false,
            arrival_time,
            earlier_batches,
            retry,
            partition_watermarks,
            has_new_watermark,
            dead_letters,
        }
    }

    /// Returns how many more tuples the job can accept now. Any excess is queued in order, and `max_pending` still
    /// applies.
    #[inline]
    pub fn room(&self) -> usize {
        self.room.saturating_sub(self.batch.items.len())
    }

    /// Emits `item`, and returns its id.
    #[inline]
    pub fn emit(&mut self, item: T) -> u64 {
        self.batch.items.push(item);
        self.next_id() - 1
    }

    /// Emits all of `items`, and returns their ids.
    #[inline]
    pub fn emit_all(&mut self, items: impl IntoIterator<Item = T>) -> Range<u64> {
        let first = self.next_id();
        self.batch.items.extend(items);
        first..self.next_id()
    }

    /// Sets the watermark of one of the task's partitions. It is sent after all tuples of the current `next` or `drain`
    /// call. Default: windows derive the task's watermark from its timestamps and their `lag` (out-of-orderness).
    ///
    /// After the first call, the task's watermark is the minimum over its partitions that are not `quiet` (idle). So
    /// set an initial watermark, such as `i64::MIN`, for every partition before emitting. Use `i64::MAX` for one that
    /// has ended.
    pub fn watermark(&mut self, partition: u32, watermark: Watermark) {
        self.has_new_watermark |= self.partition_watermarks.insert(partition, watermark) != Some(watermark);
    }

    /// Sets the time at which subsequently emitted tuples reached the source, in non-decreasing epoch milliseconds.
    ///
    /// Processing-time windows then use this time, so they produce the same results after a replay. Their watermark
    /// does not pass the latest arrival time that has been delivered downstream, except that it follows the wall clock
    /// while [`Spout::queued`](crate::Spout::queued) is 0. Without this call, they always use the wall clock.
    pub fn set_arrival_time(&mut self, epoch_millis: i64) {
        let previous = self.arrival_time.replace(epoch_millis);
        if previous != Some(epoch_millis) && !self.batch.items.is_empty() {
            (self.first_id, self.room) = (self.next_id(), self.room());
            self.earlier_batches.push((std::mem::take(&mut self.batch.items), previous));
        }
    }

    /// Enables retries of failed tuples from clones, with the defaults of [`Spout::reliable`](crate::Spout::reliable).
    /// Call it before the first tuple. Later calls have no effect.
    pub fn enable_retries(&mut self)
    where
        T: Clone,
    {
        self.request_retries(RetryPolicy::default(), Some(Copier::default()), Tracking::default());
    }

    /// Like [`enable_retries`](Self::enable_retries), but each copy comes from [`Spout::reload`](crate::Spout::reload).
    pub fn enable_reload(&mut self) {
        self.request_retries(RetryPolicy::default(), None, Tracking::default());
    }

    /// Submits a [dead letter](crate::dead_letter) for input that yields no tuple. If the record is redelivered,
    /// [`Spout::decode`](crate::Spout::decode) receives `data`.
    pub fn dead_letter(&mut self, kind: Kind, reason: impl Into<String>, data: Value) {
        self.dead_letters.push((kind, reason.into(), data));
    }

    /// Requests a checkpoint without waiting for the interval, for example because a client is waiting for an ack that
    /// depends on it. It has no effect without a state directory.
    pub fn request_checkpoint(&mut self) {
        self.requests_checkpoint = true;
    }

    /// Returns a recently cached reading of the monotonic clock. It is cheaper than `Instant::now`.
    pub fn now(&self) -> Instant {
        self.clock.now()
    }

    /// Returns the wall-clock time.
    pub fn wall_clock(&self) -> SystemTime {
        self.clock.get_system_time()
    }

    /// Returns the number of buffered tuples.
    pub(crate) fn get_len(&self) -> usize {
        self.batch.items.len() + self.earlier_batches.iter().map(|(items, _)| items.len()).sum::<usize>()
    }

    /// Returns whether it has tuples, a watermark, a checkpoint request or dead letters for the task to process.
    pub(crate) fn has_output(&self) -> bool {
        self.get_len() > 0 || self.has_new_watermark || self.requests_checkpoint || !self.dead_letters.is_empty()
    }

    /// Moves the contents of `other` to this emitter. `other` continues its own id sequence.
    pub(crate) fn append(&mut self, other: &mut Self) {
        other.first_id = other.next_id();
        for (items, arrival_time) in other.earlier_batches.drain(..) {
            arrival_time.inspect(|&time| self.set_arrival_time(time));
            self.emit_all(items);
        }
        other.arrival_time.inspect(|&time| self.set_arrival_time(time));
        self.batch.items.append(&mut other.batch.items);
        if std::mem::take(&mut other.has_new_watermark) {
            other.partition_watermarks.iter().for_each(|(&partition, &watermark)| self.watermark(partition, watermark));
        }
        self.dead_letters.append(&mut other.dead_letters);
        self.requests_checkpoint |= std::mem::take(&mut other.requests_checkpoint);
        self.retry = self.retry.or(other.retry);
    }

    /// Stores the retry settings, unless some are already set. `tracking` applies if the task is not tracked yet.
    #[inline]
    pub(crate) fn request_retries(&mut self, policy: RetryPolicy, copier: Option<Copier<T>>, tracking: Tracking) {
        self.retry.get_or_insert(Retry { policy, copier, tracking });
    }

    /// Returns the task's watermark, if any partition's watermark has changed since the last call.
    #[inline]
    pub(crate) fn take_watermark(&mut self) -> Option<Watermark> {
        let partitions = std::mem::take(&mut self.has_new_watermark).then(|| self.partition_watermarks.values())?;
        partitions
            .clone()
            .filter(|watermark| !watermark.quiet)
            .min_by_key(|watermark| watermark.at)
            .or_else(|| partitions.max_by_key(|watermark| watermark.at))
            .copied()
    }

    #[inline]
    pub(crate) fn next_id(&self) -> u64 {
        self.first_id + self.batch.items.len() as u64
    }
}

impl<T> fmt::Debug for Emitter<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Emitter").field("next_id", &self.next_id()).field("room", &self.room()).finish()
    }
}
