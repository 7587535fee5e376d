//! The journal's thread: group-commits the queued records with one sync, reports their outcomes, and trims the log.

use std::io;
use std::sync::Arc;
use std::task::Waker;
use std::time::{Duration, Instant, SystemTime};

use crossbeam_channel::{Receiver, Sender};

use super::append::{AppendOutcome, Command, OutcomeCallback};
use super::key::{IdempotencyKey, KeyId, StoredKey};
use super::key_store::KeyStore;
use super::log::Log;
use super::metrics::JournalMetrics;
use super::record::{RecordBatch, RecordGroup};
use super::segment::{Frame, RecordHeader};
use crate::api::control::Control;

/// A group commit takes no further batch once it has this many bytes.
const MAX_GROUP_BYTES: usize = 4 << 20;

/// The minimum time between two trims. Each takes several syncs, and a durable feed makes checkpoints frequent.
const TRIM_INTERVAL: Duration = Duration::from_millis(250);

/// The records of a [`RecordBatch`] that reached the disk, with their items.
pub(super) struct WrittenBatch<T> {
    pub(super) records: RecordGroup,
    pub(super) arrival_time: i64,
    pub(super) items: Vec<T>,
    /// The item count of the whole `RecordBatch`, including duplicates and refused records.
    pub(super) appended_count: usize,
}

/// A group commit that is being assembled.
struct GroupCommit<'a> {
    frame: &'a mut Frame,
    arrival_time: i64,
    /// The idempotency keys of the records in `frame`, in order. `body_hashes` indexes them by id.
    keys: Vec<StoredKey>,
    body_hashes: foldhash::HashMap<KeyId, u64>,
    outcomes: Vec<PendingOutcome>,
}

struct PendingOutcome {
    outcome: AppendOutcome,
    /// Whether `outcome` holds only if the frame reaches the disk.
    depends_on_frame: bool,
}

pub(super) struct JournalWriter<T> {
    pub(super) log: Log,
    pub(super) keys: KeyStore,
    pub(super) control: Arc<Control>,
    pub(super) metrics: Arc<JournalMetrics>,
    pub(super) written_batches: Sender<WrittenBatch<T>>,
    pub(super) spout_waker: Waker,
}

impl<T> JournalWriter<T> {
    pub(super) fn run(mut self, commands: &Receiver<Command<T>>) {
        // While there are segments to delete, `trim_target` is the number of the first record to keep.
        let (mut batches, mut frame, mut trim_target) = (Vec::new(), Frame::new(), None);
        let (mut requested_trim, mut next_trim_at) = (None, Instant::now());
        loop {
            // Deletes at most one segment between two commits, which bounds the delay of an append.
            trim_target = trim_target.filter(|&number| self.delete_segment(number));
            let mut next = match trim_target {
                Some(_) => commands.try_recv().ok(),
                None if requested_trim.is_some() => commands.recv_deadline(next_trim_at).ok(),
                None => commands.recv().ok().or(Some(Command::Stop)),
            };
            let mut byte_count = 0;
            while let Some(Command::Append(batch, on_complete)) =
                next.take_if(|next| matches!(next, Command::Append(..)))
            {
                byte_count += batch.bytes.len();
                batches.push((batch, on_complete));
                next = (byte_count < MAX_GROUP_BYTES).then(|| commands.try_recv().ok()).flatten();
            }
            if !batches.is_empty() {
                self.commit_batches(&mut batches, &mut frame);
                frame.clear(MAX_GROUP_BYTES);
            }
            if let Some(Command::Trim(number)) = next {
                requested_trim = Some(number);
            }
            let is_stopping = matches!(next, Some(Command::Stop));
            if let Some(number) = requested_trim.take_if(|_| is_stopping || Instant::now() >= next_trim_at) {
                let error = self.prepare_trim(number).err();
                (trim_target, next_trim_at) = (error.is_none().then_some(number), Instant::now() + TRIM_INTERVAL);
                self.metrics.set_trim_error(error);
            }
            if is_stopping {
                while trim_target.is_some_and(|number| self.delete_segment(number)) {}
                return;
            }
        }
    }

    fn commit_batches(&mut self, batches: &mut Vec<(RecordBatch<T>, OutcomeCallback)>, frame: &mut Frame) {
        // Read on this thread, so that arrival times never decrease from one record to the next.
        let arrival_time = self.control.wall_clock.read(Instant::now(), SystemTime::now());
        let (keys, body_hashes, outcomes) = Default::default();
        let mut group = GroupCommit { frame, arrival_time, keys, body_hashes, outcomes };
        let add_batch = |(batch, on_complete): (RecordBatch<T>, _)| {
            (batch.spans.len(), self.add_batch(&mut group, batch), on_complete)
        };
        let added_batches = Vec::from_iter(batches.drain(..).map(add_batch));

        let failure = self.write_frame(group.frame).err();
        if failure.is_none() {
            group.keys.into_iter().for_each(|key| self.keys.insert(key));
        }
        let resolve = |pending: PendingOutcome| failure.filter(|_| pending.depends_on_frame).unwrap_or(pending.outcome);
        let outcomes = Vec::from_iter(group.outcomes.into_iter().map(resolve));
        outcomes.iter().for_each(|&outcome| self.metrics.count_outcome(outcome));
        let mut first_index = 0;
        for (record_count, mut batch, on_complete) in added_batches {
            if failure.is_some() {
                (batch.records.spans, batch.items) = Default::default();
            }
            on_complete(&outcomes[first_index..][..record_count]);
            first_index += record_count;
            // The spout stops this thread before it drops the receiver.
            let _ = self.written_batches.send(batch);
        }
        self.spout_waker.wake_by_ref();
    }

    /// Adds the records of `batch` to `group`, and removes from `batch` those whose idempotency key is already known.
    fn add_batch(&self, group: &mut GroupCommit<'_>, mut batch: RecordBatch<T>) -> WrittenBatch<T> {
        let (first_number, appended_count) = (self.log.end_number + group.frame.record_count, batch.items.len());
        // `dropped_ranges` has the item indexes of each duplicate record, in ascending order.
        let (mut keys, mut dropped_ranges) = (batch.keys.iter(), Vec::new());
        let (mut old_end_index, mut dropped_count) = (0, 0);
        batch.spans.retain_mut(|span| {
            let is_new = self.add_record(group, keys.next().copied().flatten(), &batch.bytes[span.bytes.clone()]);
            let indexes = std::mem::replace(&mut old_end_index, span.end_index)..span.end_index;
            if !is_new {
                dropped_count += indexes.len();
                dropped_ranges.push(indexes);
            }
            span.end_index -= dropped_count;
            is_new
        });
        if dropped_count > 0 {
            let (mut dropped_indexes, mut indexes) = (dropped_ranges.into_iter().flatten().peekable(), 0..);
            batch.items.retain(|_| indexes.next().and_then(|index| dropped_indexes.next_if_eq(&index)).is_none());
        }
        let (items, records) = batch.into_parts(first_number);
        WrittenBatch { records, arrival_time: group.arrival_time, items, appended_count }
    }

    /// Adds `record` to `group`, unless `key` is already known. Returns whether it did.
    fn add_record(&self, group: &mut GroupCommit<'_>, key: Option<IdempotencyKey>, record: &[u8]) -> bool {
        let stored_hash = key.and_then(|key| self.keys.find_body_hash(&key));
        let outcome = match stored_hash.or_else(|| group.body_hashes.get(&key?.id).copied()) {
            None => AppendOutcome::Written,
            hash if hash == key.map(|key| key.body_hash) => AppendOutcome::Repeated,
            Some(_) => AppendOutcome::Conflict,
        };
        if outcome == AppendOutcome::Written {
            group.body_hashes.extend(key.map(|key| (key.id, key.body_hash)));
            let key = key.map(|key| StoredKey { id: key.id, body_hash: Some(key.body_hash) });
            group.frame.push(RecordHeader { key, arrival_time: Some(group.arrival_time) }, record);
            group.keys.extend(key);
        }
        // A duplicate of a record in the same frame fails if the frame does.
        group.outcomes.push(PendingOutcome { outcome, depends_on_frame: stored_hash.is_none() });
        outcome == AppendOutcome::Written
    }

    /// Appends `frame` to the log and syncs it. On an error, returns the outcome to report for its records.
    fn write_frame(&mut self, frame: &mut Frame) -> Result<(), AppendOutcome> {
        if frame.record_count == 0 {
            return Ok(());
        }
        let result = self.log.append(frame);
        self.metrics.sync_count.add(result.is_ok().into());
        self.metrics.set_write_error(result.as_ref().err().map(|error| &error.cause));
        result.map_err(|error| if error.may_be_on_disk { AppendOutcome::Unknown } else { AppendOutcome::Refused })
    }

    /// Deletes the oldest segment if all of its records are below `first_needed_number`. Returns whether it did.
    fn delete_segment(&mut self, first_needed_number: u64) -> bool {
        self.log.trim(first_needed_number).map_err(|error| self.metrics.set_trim_error(Some(error))).unwrap_or(false)
    }

    /// Persists the idempotency keys, which must outlive the records below `first_needed_number`.
    fn prepare_trim(&mut self, first_needed_number: u64) -> io::Result<()> {
        if first_needed_number > self.log.segments.get_first_number() {
            self.keys.persist()?;
            // Later records go to a new segment, so that the next checkpoint can delete the current one.
            self.log.roll()?;
        }
        self.log.write_extent();
        Ok(())
    }
}

/// Disconnects the channel before it wakes the spout, so that the spout detects a panic of this thread.
impl<T> Drop for JournalWriter<T> {
    fn drop(&mut self) {
        self.written_batches = crossbeam_channel::bounded(0).0;
        self.spout_waker.wake_by_ref();
    }
}
