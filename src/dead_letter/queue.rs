//! The queue of a job's undelivered dead letters, and the routing of redelivered records to tasks.
//!
//! Each record is tagged with the round (checkpoint number in this run) that includes its item's outcome. A checkpoint
//! stores the undelivered records of its round and of earlier ones, so after a crash an item is either in the results
//! or in a record, never in both.

use std::collections::{BTreeMap, HashMap, HashSet, VecDeque};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::Waker;
use std::time::SystemTime;

use parking_lot::Mutex;

use super::{Mailbox, Record, file};
use crate::ack::extend_path;
use crate::base::key_hash::get_task_index;
use crate::metrics::TaskMetrics;
use crate::storage::{Restored, Snapshot};
use crate::sync::notifier::TaskNotifier;
use crate::{Error, Outcome};

/// Spouts are paused while the number of undelivered records, or the size of their JSON, is at its limit.
const MAX_RECORDS: usize = 65_536;
const MAX_BYTES: usize = 64 << 20;

/// The number of redelivered record ids that are retained, to skip a second redelivery.
const MAX_REDELIVERED_IDS: usize = 1 << 20;

const RECORDS_SECTION: &str = "dead letters";
const REDELIVERED_SECTION: &str = "redelivered";

#[derive(Debug)]
struct UndeliveredRecord {
    record: Record,
    /// `record` as JSON.
    line: String,
    round: u64,
    is_for_file: bool,
}

#[derive(Debug, Default)]
pub(crate) struct DeadLetterQueue {
    state: Mutex<QueueState>,
    is_full: AtomicBool,
}

#[derive(Debug, Default)]
struct QueueState {
    /// The records that have not reached their destination, by submission number.
    undelivered: BTreeMap<u64, UndeliveredRecord>,
    undelivered_bytes: usize,
    next_number: u64,
    /// The seed of the hash that generates record ids. It differs between runs.
    id_seed: u64,
    has_file: bool,
    /// Whether the topology has a dead-letter stream that has not ended.
    has_stream: bool,
    /// The submission numbers of the records that the stream has not emitted yet.
    unemitted: VecDeque<u64>,
    stream_waker: Option<Waker>,
    /// The number of tasks that can still submit a record, excluding those downstream of the dead-letter stream.
    producer_count: usize,
    spout_notifiers: Vec<Arc<TaskNotifier>>,
    /// By stage name, the mailbox of each task.
    mailboxes: HashMap<Arc<str>, Vec<Arc<Mailbox>>>,
    /// The id of each redelivered record, with the checkpoint round that includes its effect, or `None`
    /// until that is known.
    redelivered: HashMap<String, Option<u64>>,
    /// The keys of `redelivered`, oldest first.
    redelivered_order: VecDeque<String>,
    /// The latest checkpoint round that is durable on disk.
    committed_round: u64,
}

impl QueueState {
    fn iter_for_file(&self, round: u64) -> impl Iterator<Item = (&u64, &UndeliveredRecord)> {
        self.undelivered.iter().filter(move |(_, undelivered)| undelivered.is_for_file && undelivered.round <= round)
    }

    fn remember_redelivered(&mut self, id: String, round: Option<u64>) {
        if self.redelivered.insert(id.clone(), round).is_none() {
            self.redelivered_order.push_back(id);
        }
        if self.redelivered_order.len() > MAX_REDELIVERED_IDS {
            self.redelivered_order.pop_front().and_then(|oldest| self.redelivered.remove(&oldest));
        }
    }
}

/// Methods for the runtime, and for the tasks that submit records.
impl DeadLetterQueue {
    /// Enables the dead-letter stream. Returns `false` if it was already enabled.
    pub(crate) fn enable_stream(&self) -> bool {
        !std::mem::replace(&mut self.state.lock().has_stream, true)
    }

    pub(crate) fn start(&self, has_file: bool) {
        let since_epoch = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        let state = &mut *self.state.lock();
        (state.has_file, state.id_seed) = (has_file, since_epoch.as_nanos() as u64);
    }

    /// Registers a task. Call it in task index order. A spout is notified whenever [`is_full`](Self::is_full) changes.
    pub(crate) fn add_task(&self, stage: &Arc<str>, mailbox: &Arc<Mailbox>, is_spout: bool, is_producer: bool) {
        let mut state = self.state.lock();
        state.mailboxes.entry(stage.clone()).or_default().push(mailbox.clone());
        state.spout_notifiers.extend(is_spout.then(|| mailbox.task_notifier.clone()));
        state.producer_count += usize::from(is_producer);
    }

    pub(crate) fn remove_producer(&self) {
        let mut state = self.state.lock();
        state.producer_count -= 1;
        state.stream_waker.iter().for_each(Waker::wake_by_ref);
    }

    pub(crate) fn has_stream(&self) -> bool {
        self.state.lock().has_stream
    }

    /// Returns whether [`submit`](Self::submit) would accept a record.
    pub(crate) fn has_destination(&self) -> bool {
        let state = self.state.lock();
        state.has_stream || state.has_file
    }

    /// Returns whether spouts must pause until records are delivered.
    #[inline]
    pub(crate) fn is_full(&self) -> bool {
        self.is_full.load(Ordering::Relaxed)
    }

    /// Queues `record`, as of checkpoint `round`, for the dead-letter stream or else a file. Returns
    /// `false` if the job has neither.
    pub(crate) fn submit(&self, mut record: Record, round: u64, metrics: &TaskMetrics) -> bool {
        let mut state = self.state.lock();
        if !state.has_stream && !state.has_file {
            return false;
        }
        record.id = format!("{:016x}", extend_path(state.id_seed, state.next_number));
        let count = {
            let count = &mut metrics.counts().stage.dead_letters;
            *count += 1;
            *count
        };
        // Log only when the count doubles, so that many dead letters do not flood the log.
        let summary = count.is_power_of_two().then(|| format!("stage `{}`: {}", record.stage, record.reason));
        self.insert(&mut state, record, round);
        drop(state);
        summary
            .inspect(|latest| log::warn!("stage `{}` has {count} dead letter(s); the latest: {latest}", metrics.stage));
        true
    }

    fn insert(&self, state: &mut QueueState, record: Record, round: u64) {
        let (number, line, is_for_file) = (state.next_number, record.to_string(), !state.has_stream);
        (state.next_number, state.undelivered_bytes) = (number + 1, state.undelivered_bytes + line.len());
        state.undelivered.insert(number, UndeliveredRecord { record, line, round, is_for_file });
        if !is_for_file {
            state.unemitted.push_back(number);
            state.stream_waker.iter().for_each(Waker::wake_by_ref);
        }
        self.update_is_full(state);
    }

    /// Removes the delivered records with the submission `numbers`.
    pub(crate) fn remove(&self, numbers: impl IntoIterator<Item = u64>) {
        let state = &mut *self.state.lock();
        for removed in numbers.into_iter().filter_map(|number| state.undelivered.remove(&number)) {
            state.undelivered_bytes -= removed.line.len();
        }
        self.update_is_full(state);
    }

    fn update_is_full(&self, state: &QueueState) {
        let is_full = state.undelivered.len() >= MAX_RECORDS || state.undelivered_bytes >= MAX_BYTES;
        if self.is_full.swap(is_full, Ordering::Relaxed) != is_full {
            state.spout_notifiers.iter().for_each(|notifier| notifier.notify());
        }
    }
}

/// Methods for the spout of the dead-letter stream.
impl DeadLetterQueue {
    pub(crate) fn set_stream_waker(&self, waker: Waker) {
        self.state.lock().stream_waker = Some(waker);
    }

    /// Returns up to `max_count` records to emit, with their submission numbers, or `None` once the stream has ended.
    ///
    /// With `only_committed`, it stops at the first record that is not yet in a committed checkpoint.
    pub(crate) fn take_unemitted(&self, max_count: usize, only_committed: bool) -> Option<Vec<(u64, Record)>> {
        let (state, mut records) = (&mut *self.state.lock(), Vec::new());
        state.has_stream &= state.producer_count > 0 || !state.unemitted.is_empty();
        while let Some(&number) = state.unemitted.front().filter(|_| records.len() < max_count) {
            match state.undelivered.get(&number) {
                Some(undelivered) if only_committed && undelivered.round > state.committed_round => break,
                undelivered => records.extend(undelivered.map(|undelivered| (number, undelivered.record.clone()))),
            }
            state.unemitted.pop_front();
        }
        state.has_stream.then_some(records)
    }

    pub(crate) fn has_unemitted(&self) -> bool {
        !self.state.lock().unemitted.is_empty()
    }

    /// Returns the submission numbers of the undelivered records with these `ids`.
    pub(crate) fn find_numbers(&self, ids: &HashSet<String>) -> Vec<u64> {
        let state = self.state.lock();
        let matching = state.undelivered.iter().filter(|(_, undelivered)| ids.contains(&undelivered.record.id));
        matching.map(|(&number, _)| number).collect()
    }

    /// Redirects record `number`, which has failed in the stream, to the file. Returns `false` without a state
    /// directory.
    pub(crate) fn redirect_to_file(&self, number: u64) -> bool {
        let mut state = self.state.lock();
        state.undelivered.entry(number).and_modify(|undelivered| undelivered.is_for_file = true);
        state.has_file
    }
}

/// Methods for the checkpoint coordinator.
impl DeadLetterQueue {
    pub(crate) fn save(&self, round: u64, snapshot: &mut Snapshot) -> Outcome {
        let state = self.state.lock();
        let mut covered = state.undelivered.values().filter(|undelivered| undelivered.round <= round);
        covered.try_for_each(|undelivered| snapshot.put(RECORDS_SECTION, &undelivered.line))?;
        let is_covered = |id: &&String| state.redelivered[*id].is_some_and(|covering| covering <= round);
        state.redelivered_order.iter().filter(is_covered).try_for_each(|id| snapshot.put(REDELIVERED_SECTION, id))
    }

    /// Records that checkpoint `round` is durable, so that the stream may emit its records.
    pub(crate) fn set_committed(&self, round: u64) {
        let mut state = self.state.lock();
        state.committed_round = round;
        state.stream_waker.iter().filter(|_| !state.unemitted.is_empty()).for_each(Waker::wake_by_ref);
    }

    pub(crate) fn restore(&self, restored: &Restored) -> Outcome {
        let mut state = self.state.lock();
        for line in restored.all::<String>(RECORDS_SECTION)? {
            self.insert(&mut state, serde_json::from_str(&line)?, 0);
        }
        restored.all(REDELIVERED_SECTION)?.into_iter().for_each(|id| state.remember_redelivered(id, Some(0)));
        Ok(())
    }

    /// Returns whether checkpoint `round` covers a record that must be appended to a file.
    pub(crate) fn has_records_for_file(&self, round: u64) -> bool {
        self.state.lock().iter_for_file(round).next().is_some()
    }

    /// Appends the records that checkpoint `round` covers, except those for the stream, to the files in `state_dir`.
    /// Removes them from the queue if that succeeds.
    pub(crate) fn append_to_files(&self, state_dir: &Path, round: u64) -> Result<(), Error> {
        let (mut numbers, mut lines_by_origin) = (Vec::new(), BTreeMap::<_, String>::new());
        for (&number, UndeliveredRecord { record, line, .. }) in self.state.lock().iter_for_file(round) {
            numbers.push(number);
            lines_by_origin.entry(record.origin.clone()).or_default().extend([line, "\n"]);
        }
        lines_by_origin.iter().try_for_each(|(origin, lines)| file::append_lines(state_dir, origin, lines))?;
        self.remove(numbers);
        Ok(())
    }
}

/// Redelivery.
impl DeadLetterQueue {
    /// Sends each record to a task of its `origin` stage, unless it was already redelivered. Returns those that no task
    /// accepts.
    pub(crate) fn redeliver(&self, records: impl IntoIterator<Item = Record>) -> Vec<Record> {
        let is_refused = |record: &Record| {
            let mut state = self.state.lock();
            if state.redelivered.contains_key(&record.id) {
                return false;
            }
            let mailbox = match &record.mailbox {
                Some(mailbox) => mailbox.upgrade(),
                None => state.mailboxes.get(record.origin.as_str()).map(|mailboxes| {
                    let task = record.redelivery.key_hash.map(|hash| get_task_index(hash, mailboxes.len()));
                    mailboxes[task.unwrap_or(record.redelivery.task % mailboxes.len())].clone()
                }),
            };
            let is_accepted = record.can_redeliver() && mailbox.is_some_and(|mailbox| mailbox.push(record));
            if is_accepted {
                state.remember_redelivered(record.id.clone(), None);
            }
            !is_accepted
        };
        records.into_iter().filter(is_refused).collect()
    }

    /// Records that checkpoint `round` covers the effect of redelivering `record`.
    pub(crate) fn mark_redelivered(&self, record: &Record, round: u64) {
        self.state.lock().remember_redelivered(record.id.clone(), Some(round));
    }

    /// Submits `record` again under a new id, after its redelivery has failed with `cause`.
    pub(crate) fn resubmit(&self, record: &Record, cause: crate::BoxError, round: u64, metrics: &TaskMetrics) {
        self.mark_redelivered(record, round);
        let mut new_record = record.clone();
        new_record.reason = format!("redelivery failed: {cause}; the original reason: {}", record.reason);
        if !self.submit(new_record, round, metrics) {
            metrics.record_loss(1, &crate::Failure::new(&metrics.stage, cause));
        }
    }
}
