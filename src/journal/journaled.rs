//! The part of a journal that runs in the spout's task: it replays, emits new records, and takes part in checkpoints.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::thread::{self, JoinHandle};

use crossbeam_channel::{Receiver, Sender, TryRecvError, bounded, unbounded};
use serde_json::Value;

use super::append::{AppendQueue, Appender, Command, JournalHandle};
use super::metrics::JournalMetrics;
use super::pending::PendingRecords;
use super::record::{ItemId, RecordDecoder, RecordGroup, RecordSpan};
use super::recovery::recover_journal;
use super::replay::{Replay, ReplayedRun, UNFINISHED_SECTION};
use super::source::PushSource;
use super::writer::{JournalWriter, WrittenBatch};
use crate::api::kit::PendingRanges;
use crate::base::failure::Panicked;
use crate::storage::{Directory, Snapshot};
use crate::sync::watch::Watch;
use crate::{Context, Emitter, Failure, Next, Outcome, Spout, Tracking};

/// The maximum number of items that one call of `Spout::next` replays.
const MAX_REPLAYED_ITEMS: usize = 1024;

/// A spout that writes each record of a [`PushSource`] to a write-ahead log before it emits the record's item.
///
/// A record that is [written](crate::kit::AppendOutcome::Written) affects checkpointed state exactly once, across
/// crashes. A failed item is retried, and then becomes a [dead letter](crate::dead_letter) with the record in
/// `request.body`, or in `request.body_hex` if it is not UTF-8. The job
/// needs a [state directory](crate::Config::state_dir).
///
/// ```
/// use spoutline::kit::{JournalHandle, Journaled, PushSource};
/// use spoutline::{Config, Context, Outcome, Topology, sink};
///
/// struct Sensor;
///
/// impl PushSource for Sensor {
///     type Item = u64;
///
///     fn open(&mut self, _: &mut Context, journal: JournalHandle<u64>) -> Outcome {
///         std::thread::spawn(move || journal.append(b"42").map(|receipt| receipt.wait()));
///         Ok(())
///     }
/// }
///
/// let directory = tempfile::tempdir()?;
/// let (readings, collect) = sink::collect();
/// let topology = Topology::new("sensor");
/// let spout = Journaled::new(Sensor, |record| Ok(str::from_utf8(record)?.parse()?));
/// topology.spout("readings", spout).sink("collect", collect);
/// topology.start(Config::default().state_dir(directory.path()))?.join()?;
/// assert_eq!(readings.take(), [42]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct Journaled<S: PushSource> {
    source: S,
    capacity: usize,
    queue: Arc<Watch<AppendQueue<S::Item>>>,
    /// Set from `open` until `close`.
    writer: Option<WriterThread<S::Item>>,
    metrics: Arc<JournalMetrics>,
    replay: Replay,
    /// The items of the replay that have been decoded and not emitted.
    replayed_runs: VecDeque<ReplayedRun<S::Item>>,
    pending: PendingRecords<S::Item>,
    progress: Progress,
}

struct WriterThread<T> {
    thread: JoinHandle<()>,
    /// The thread waits for a message on this, because the directory must not be modified until the job has started.
    start: Option<Sender<()>>,
    written_batches: Receiver<WrittenBatch<T>>,
    /// Holds the state directory's lock until the thread has stopped.
    _directory: Arc<Directory>,
}

/// How far tuples have been emitted and checkpointed.
#[derive(Default)]
struct Progress {
    emitted_count: u64,
    /// One past the id of the last replayed tuple.
    replay_end_id: u64,
    /// A clone of `Control::tuple_isolation`, held until the replayed tuples are acked or failed. Meanwhile bolts
    /// execute tuples one at a time, so that a panic identifies its item.
    tuple_isolation: Option<Arc<()>>,
    /// The tuples that no completed checkpoint covers, with the item id of the first tuple of each range.
    uncovered_items: PendingRanges<ItemId>,
    /// The last completed checkpoint covers every tuple below this id.
    covered_end_id: u64,
    /// The last snapshot, which may not be on disk yet, covers every tuple below this id.
    saved_end_id: u64,
    /// The number of the first record that the last snapshot needs.
    first_needed_number: u64,
}

impl Progress {
    /// Records the emission of the tuples up to `end_id`, which are consecutive items from `first_item_id` on.
    fn advance(&mut self, end_id: u64, first_item_id: ItemId) {
        self.uncovered_items.insert(std::mem::replace(&mut self.emitted_count, end_id)..end_id, first_item_id);
    }

    fn get_item_id(&self, tuple_id: u64) -> Option<ItemId> {
        let range = self.uncovered_items.get(tuple_id)?;
        let (number, first_index) = range.value;
        Some((number, first_index + (tuple_id - range.get_ids().start)))
    }

    fn save_unfinished(&mut self, item_id: ItemId, state: &mut Snapshot) -> Outcome {
        self.first_needed_number = self.first_needed_number.min(item_id.0);
        state.put(UNFINISHED_SECTION, &item_id)
    }
}

impl<S: PushSource> Journaled<S> {
    /// Wraps `source`. `decode` converts a record to its item, and must give the same item in a retry or a replay.
    pub fn new(source: S, decode: impl Fn(&[u8]) -> Outcome<S::Item> + Send + Sync + 'static) -> Self {
        Self::with_decoder(source, Arc::new(decode))
    }

    /// Like [`new`](Self::new), for records that have several items, or dead letters in a format of their own.
    pub fn with_decoder(source: S, decoder: Arc<dyn RecordDecoder<S::Item>>) -> Self {
        let queue = AppendQueue { commands: bounded(0).0, item_count: 0, batch_count: 0, is_closed: false };
        let queue = Arc::new(Watch::new(queue));
        let (writer, metrics, replay, replayed_runs, progress) = Default::default();
        let pending = PendingRecords::new(decoder);
        Self { source, capacity: 1024, queue, writer, metrics, replay, replayed_runs, pending, progress }
    }

    /// How many items may wait to be written or emitted before `append` blocks and `append_batch` is refused. It must
    /// be at least 1. Default: 1,024.
    #[must_use]
    pub fn capacity(mut self, item_count: usize) -> Self {
        self.capacity = item_count;
        self
    }

    /// Returns the wrapped source.
    pub fn get_source(&self) -> &S {
        &self.source
    }

    /// Lets the journal's thread write. Called from the first `Spout::next`, when the job has started.
    fn start(&mut self, start: &Sender<()>, out: &mut Emitter<S::Item>) -> Outcome {
        let _ = start.send(());
        // The previous run may have crashed between a checkpoint and its trim.
        self.committed();
        // Set an arrival time now, so that processing-time windows wait for the first record while it is being synced,
        // instead of following the wall clock.
        out.set_arrival_time(self.replay.min_arrival_time);
        let decoder = &*self.pending.decoder;
        self.replay.take_legacy_failures(decoder, |excluded| excluded.emit_dead_letters(decoder, &self.metrics, out))
    }

    fn is_replaying(&self) -> bool {
        !self.replayed_runs.is_empty() || self.replay.count_remaining() > 0
    }

    /// Emits up to `max_count` items of the replay, all of one record. Returns their count.
    fn emit_replayed(&mut self, max_count: usize, out: &mut Emitter<S::Item>) -> Outcome<usize> {
        if self.replayed_runs.is_empty() {
            let decoder = &*self.pending.decoder;
            self.replay.decode_next(decoder, &mut self.replayed_runs)?.emit_dead_letters(decoder, &self.metrics, out);
        }
        let Some(run) = self.replayed_runs.front_mut() else { return Ok(0) };
        let (count, bytes) = (max_count.min(run.values.len()), run.record.clone());
        self.metrics.replayed_count.add(count as u64);
        self.source.on_replayed(count);
        out.set_arrival_time(run.arrival_time);
        let ids = out.emit_all(run.values.drain(..count));
        self.progress.advance(ids.end, run.first_id);
        self.progress.replay_end_id = ids.end;

        let spans = vec![RecordSpan { bytes: 0..bytes.len(), end_index: count }];
        let (first_number, first_index) = (run.first_id.0, run.first_id.1 as usize);
        // Count a record's bytes only once, although its items may be emitted in several groups.
        let byte_count = if first_index == 0 { bytes.len() } else { 0 };
        self.pending.insert(ids, RecordGroup { bytes, spans, first_number, first_index, byte_count });
        run.first_id.1 += count as u64;
        if run.values.is_empty() {
            self.replayed_runs.pop_front();
        }
        Ok(count)
    }

    fn emit_written(&mut self, batch: WrittenBatch<S::Item>, out: &mut Emitter<S::Item>) {
        out.set_arrival_time(batch.arrival_time);
        let ids = out.emit_all(batch.items);
        for (number, span) in (batch.records.first_number..).zip(&batch.records.spans) {
            self.progress.advance(ids.start + span.end_index as u64, (number, 0));
            self.replay.position = number + 1;
        }
        // Before `on_dequeued`, which may make the source append again.
        self.queue.update(|queue| {
            queue.item_count -= batch.appended_count;
            queue.batch_count -= 1;
        });
        self.source.on_dequeued(batch.appended_count, batch.records.byte_count);
        self.pending.insert(ids, batch.records);
    }

    /// Rejects further records, and waits until every appended one has an outcome.
    fn stop(&mut self) {
        let Some(WriterThread { thread, start, written_batches, _directory }) = self.writer.take() else { return };
        self.queue.update(|queue| {
            queue.is_closed = true;
            queue.send_command(Command::Stop);
        });
        drop(start);
        let _ = thread.join();
        // The job's report counts the items that were written and not emitted as queued.
        let unemitted_count = written_batches.try_iter().map(|batch| batch.items.len()).sum();
        self.queue.update(|queue| queue.item_count = unemitted_count);
        self.replayed_runs.clear();
        if let Err(error) = std::mem::take(&mut self.replay).poison_items.store() {
            log::error!("cannot store the id of the item that caused a panic: {error}");
        }
    }
}

impl<S: PushSource> Spout for Journaled<S> {
    type Item = S::Item;

    fn tracking(&self) -> Option<Tracking> {
        Some(Tracking { timeout: None, ..Tracking::default() })
    }

    /// Validates the stage's files and spawns the journal's thread. It modifies no file.
    fn open(&mut self, cx: &mut Context) -> Outcome {
        let directory = cx.directory.clone().ok_or("a journal needs a state directory; set `Config::state_dir`")?;
        if cx.task_count() > 1 {
            return Err("with a state directory, each route or journaled source needs a stage of its own".into());
        } else if self.capacity == 0 {
            return Err("`Journaled`: `capacity` is 0; it must be at least 1".into());
        }
        let (log, keys, replay) = recover_journal(cx, &directory)?;
        self.progress.first_needed_number = replay.get_first_needed_number();
        self.progress.tuple_isolation = (replay.count_remaining() > 0).then(|| cx.control.tuple_isolation.clone());
        (self.replay, self.metrics) = (replay, Arc::new(JournalMetrics::new(cx.stage())));

        let ((command_sender, commands), (batch_sender, written_batches)) = (unbounded(), unbounded());
        let (control, metrics, (start, started)) = (cx.control.clone(), self.metrics.clone(), bounded(1));
        let spout_waker = cx.waker();
        let writer = JournalWriter { log, keys, control, metrics, written_batches: batch_sender, spout_waker };
        let run = move || started.recv().map_or((), |()| writer.run(&commands));
        let thread = thread::Builder::new().name("spoutline-journal".into()).spawn(run)?;
        self.writer = Some(WriterThread { thread, start: Some(start), written_batches, _directory: directory });
        self.queue.update(|queue| queue.commands = command_sender);

        let (queue, decoder, metrics) = (self.queue.clone(), self.pending.decoder.clone(), self.metrics.clone());
        cx.observe(move |report| metrics.publish(report));
        let appender = Appender { queue, capacity: self.capacity, decoder, spout_waker: cx.waker() };
        self.source.open(cx, JournalHandle(Arc::new(appender)))
    }

    /// Emits the items of the replay, and then those of new records.
    fn next(&mut self, out: &mut Emitter<S::Item>) -> Outcome<Next> {
        out.enable_reload();
        if let Some(start) = self.writer.as_mut().and_then(|writer| writer.start.take()) {
            self.start(&start, out)?;
        }
        // A stage may hold its acks until the input ends, so ignore the limit on pending bytes once the queue closes.
        let is_closed = self.queue.read(|queue| queue.is_closed);
        let has_capacity = |journal: &Self| is_closed || !journal.pending.is_full();
        if self.is_replaying() && has_capacity(self) {
            let mut remaining_count = MAX_REPLAYED_ITEMS;
            while remaining_count > 0 && self.is_replaying() {
                remaining_count -= self.emit_replayed(remaining_count, out)?.max(1);
            }
            out.is_replaying = self.is_replaying();
            return Ok(Next::More);
        } else if !self.is_replaying() && !self.pending.has_id_below(self.progress.replay_end_id) {
            self.progress.tuple_isolation = None;
        }
        while out.room() > 0 && has_capacity(self) {
            match self.writer.as_ref().ok_or("the journal is not open")?.written_batches.try_recv() {
                Ok(batch) => self.emit_written(batch, out),
                Err(TryRecvError::Empty) if is_closed && self.queued() == 0 => return Ok(Next::Done),
                Err(TryRecvError::Empty) => return Ok(Next::Idle),
                Err(TryRecvError::Disconnected) => return Err("the journal's thread has panicked".into()),
            }
        }
        Ok(if has_capacity(self) { Next::More } else { Next::Idle })
    }

    fn drain(&mut self, out: &mut Emitter<S::Item>) -> Outcome<Next> {
        self.queue.update(|queue| queue.is_closed = true);
        self.next(out)
    }

    fn ack(&mut self, ids: Range<u64>) {
        self.pending.settle(ids);
    }

    /// Returns `Ok` only for a failure that comes with the job's stop. The next start then replays the item or, if it
    /// caused a panic, makes it a dead letter.
    fn fail(&mut self, id: u64, failure: Failure) -> Result<(), Failure> {
        self.pending.settle(id..id + 1);
        match Panicked::caused(&failure).zip(self.progress.get_item_id(id)) {
            Some((panic, item_id)) => self.replay.poison_items.insert(item_id, panic.to_string()),
            None if failure.is_stopped() => {}
            None => return Err(failure),
        }
        Ok(())
    }

    fn reload(&mut self, id: u64) -> Outcome<Option<S::Item>> {
        Ok(self.pending.reload(id))
    }

    fn describe(&mut self, id: u64, failure: &Failure) -> Option<Value> {
        self.pending.describe(id, failure).inspect(|_| self.metrics.dead_letter_count.add(1))
    }

    fn decode(&mut self, data: &Value) -> Outcome<Vec<S::Item>> {
        self.pending.decoder.decode_dead_letter(data)
    }

    fn save(&mut self, state: &mut Snapshot) -> Outcome {
        self.progress.saved_end_id = self.progress.emitted_count;
        self.progress.first_needed_number = self.replay.get_first_needed_number();
        self.replay.save(state)?;
        let mut item_ids = self.replayed_runs.iter().flat_map(ReplayedRun::iter_item_ids);
        item_ids.try_for_each(|item_id| self.progress.save_unfinished(item_id, state))
    }

    fn save_unfinished(&mut self, ids: &[u64], state: &mut Snapshot) -> Outcome<bool> {
        let progress = &mut self.progress;
        for &id in ids {
            let item_id = progress.get_item_id(id).ok_or_else(|| format!("a checkpoint already covers tuple {id}"))?;
            progress.saved_end_id = progress.saved_end_id.min(id);
            progress.save_unfinished(item_id, state)?;
        }
        Ok(true)
    }

    /// Deletes the records that the last snapshot, which is now on disk, does not need.
    fn committed(&mut self) {
        let progress = &mut self.progress;
        progress.uncovered_items.settle(progress.covered_end_id..progress.saved_end_id, drop);
        progress.covered_end_id = progress.covered_end_id.max(progress.saved_end_id);
        self.queue.read(|queue| queue.send_command(Command::Trim(progress.first_needed_number)));
    }

    fn acks_after_checkpoint(&self) -> bool {
        false
    }

    /// Counts an item from its append, before its record gets an arrival time, until it is emitted. It also stays above
    /// 0 throughout a replay. Processing-time windows follow the wall clock only while it is 0.
    fn queued(&self) -> usize {
        let decoded_count: usize = self.replayed_runs.iter().map(|run| run.values.len()).sum();
        self.queue.read(|queue| queue.item_count) + decoded_count + self.replay.count_remaining()
    }

    fn close(&mut self, cx: &Context) -> Outcome {
        self.stop();
        self.source.close(cx)
    }
}

/// Stops the journal's thread, because a task that panicked is dropped without a call of `close`.
impl<S: PushSource> Drop for Journaled<S> {
    fn drop(&mut self) {
        self.stop();
    }
}

impl<S: PushSource> std::fmt::Debug for Journaled<S> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Journaled").field("capacity", &self.capacity).finish_non_exhaustive()
    }
}
