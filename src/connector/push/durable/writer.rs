//! A durable feed's writer thread: appends queued items to the log, reads committed items back for the sink's thread,
//! compacts the log, and stores the consumers' positions.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::task::Waker;
use std::time::{Duration, Instant};

use super::files::FeedFiles;
use super::queue::{FRAME_BYTES, LogPosition, QueueState};
use super::record::decode_item;
use crate::Error;
use crate::connector::push::backlog::restore::ConsumedPositions;
use crate::connector::push::batch::{Batch, Closed, MAX_BATCH_BYTES};
use crate::connector::push::state::PathState;
use crate::journal::{LogReader, RecordBuffer};

/// The delay before a failed append or read is repeated.
const RETRY_DELAY: Duration = Duration::from_millis(100);

/// The consumers' positions are stored this long after they change. Also the delay after a failed compaction.
const MAINTENANCE_DELAY: Duration = Duration::from_secs(1);

/// Wakes the sink's thread.
pub(in crate::connector::push) type NotifySink = Arc<dyn Fn() + Send + Sync>;

pub(super) struct FeedWriter {
    path: Arc<PathState>,
    notify_sink: NotifySink,
    waker: Waker,
    files: FeedFiles,
    /// The round and the items of an append that has not succeeded yet.
    unwritten: Option<(u64, RecordBuffer)>,
    written_bytes: u64,
    /// Positioned after the items in `batch`.
    reader: LogReader,
    /// Committed items that the sink's thread has had no capacity for.
    batch: Batch,
    /// The positions that have not been stored yet.
    consumed: Option<ConsumedPositions>,
    /// The times of the next attempt after a failure.
    append_retry_at: Option<Instant>,
    publish_retry_at: Option<Instant>,
    maintenance_retry_at: Option<Instant>,
    request_positions_at: Option<Instant>,
}

impl FeedWriter {
    pub(super) fn new(path: Arc<PathState>, notify_sink: NotifySink, files: FeedFiles) -> Self {
        Self {
            waker: Arc::clone(&path.log_queue).into(),
            reader: files.log.create_tail_reader(),
            path,
            notify_sink,
            files,
            unwritten: None,
            written_bytes: 0,
            batch: Batch::default(),
            consumed: None,
            append_retry_at: None,
            publish_retry_at: None,
            maintenance_retry_at: None,
            request_positions_at: None,
        }
    }

    pub(super) fn run(mut self) {
        let queue = Arc::clone(&self.path.log_queue);
        loop {
            let now = Instant::now();
            for retry_at in [&mut self.append_retry_at, &mut self.publish_retry_at, &mut self.maintenance_retry_at] {
                retry_at.take_if(|at| *at <= now);
            }
            self.request_positions(now);
            let has_more_work = self.publish_committed() | self.append_queued() | self.run_maintenance();

            let mut state = queue.state.lock();
            if state.is_stop_requested {
                drop(state);
                self.maintenance_retry_at = None;
                self.run_maintenance();
                return;
            }
            if !has_more_work && !state.is_writer_notified {
                let times =
                    [self.append_retry_at, self.publish_retry_at, self.maintenance_retry_at, self.request_positions_at];
                match times.into_iter().flatten().min() {
                    Some(deadline) => _ = queue.work_available.wait_until(&mut state, deadline),
                    None => queue.work_available.wait(&mut state),
                }
            }
            state.is_writer_notified = false;
        }
    }

    /// Appends one frame, if one is due. Returns whether it did.
    fn append_queued(&mut self) -> bool {
        if self.append_retry_at.is_some() {
            return false;
        }
        let Some((round, mut records)) = self.unwritten.take().or_else(|| {
            let mut state = self.path.log_queue.state.lock();
            let (round, records) = state.has_writable_round().then(|| state.queued.pop_first())??;
            state.writing = Some((round, records.count_bytes()));
            Some((round, records))
        }) else {
            return false;
        };
        let result = self.files.log.append(&mut records);
        self.record_result(|state| &mut state.write_error, &result);
        if result.is_err() {
            (self.unwritten, self.append_retry_at) = (Some((round, records)), Some(Instant::now() + RETRY_DELAY));
            self.path.log_queue.report_progress(|state| state.write_error_count += 1);
            return false;
        }
        self.written_bytes += records.count_bytes();
        records.clear(2 * FRAME_BYTES as usize);
        let end = LogPosition { item_count: self.files.log.get_end_number(), byte_count: self.written_bytes };
        self.path.log_queue.report_progress(|state| {
            state.round_ends.insert(round, end);
            state.writing = None;
            state.spare_buffer.get_or_insert(records);
        });
        true
    }

    /// Sends one batch of committed items to the sink's thread, if that has capacity. Returns whether it did.
    fn publish_committed(&mut self) -> bool {
        let state = self.path.log_queue.state.lock();
        let committed_count = state.committed.item_count;
        if state.is_sink_stopped || state.published_bytes == state.committed.byte_count {
            return false;
        }
        drop(state);
        if self.publish_retry_at.is_some() {
            return false;
        }
        let result = self.fill_batch(committed_count);
        self.record_result(|state| &mut state.read_error, &result);
        if result.is_err() {
            self.publish_retry_at = Some(Instant::now() + RETRY_DELAY);
            self.path.log_queue.report_progress(|_| ());
            return false;
        }
        match self.path.outgoing.send(&mut self.batch, &self.waker) {
            Ok(true) => {
                self.path.log_queue.report_progress(|state| state.published_bytes = self.reader.byte_count);
                (self.notify_sink)();
                true
            }
            Ok(false) => false,
            Err(Closed) => {
                self.path.log_queue.report_progress(|state| state.is_sink_stopped = true);
                false
            }
        }
    }

    fn fill_batch(&mut self, committed_count: u64) -> Result<(), Error> {
        while self.reader.number < committed_count && self.batch.size() < MAX_BATCH_BYTES {
            self.batch.push(&decode_item(self.reader.read_record(&self.files.log)?, &self.files.directory)?);
        }
        Ok(())
    }

    /// Asks the sink's thread for the consumers' positions, [`MAINTENANCE_DELAY`] after they may have changed.
    fn request_positions(&mut self, now: Instant) {
        let queue = &self.path.log_queue;
        if self.request_positions_at.take_if(|at| *at <= now).is_some() {
            queue.state.lock().has_client_progress = false;
            queue.has_request.store(true, SeqCst);
            (self.notify_sink)();
        } else if queue.state.lock().has_client_progress {
            self.request_positions_at.get_or_insert(now + MAINTENANCE_DELAY);
        }
    }

    /// Stores the consumers' positions, and compacts the log by one step. Returns whether another step may be due.
    fn run_maintenance(&mut self) -> bool {
        if self.maintenance_retry_at.is_some() {
            return false;
        }
        let mut state = self.path.log_queue.state.lock();
        let first_seq = state.first_seq;
        self.consumed = state.consumed.take().or(self.consumed.take());
        drop(state);
        let stored = self.consumed.as_ref().map_or(Ok(()), |consumed| self.files.write_consumed(consumed));
        self.consumed.take_if(|_| stored.is_ok());
        let result = stored.and(self.files.compact(first_seq));
        self.record_result(|state| &mut state.maintenance_error, &result);
        self.maintenance_retry_at = result.is_err().then(|| Instant::now() + MAINTENANCE_DELAY);
        result.unwrap_or(false)
    }

    /// Stores or clears an error in the field that `select` returns. Logs the first of consecutive errors.
    fn record_result<T>(&self, select: fn(&mut QueueState) -> &mut Option<String>, result: &Result<T, Error>) {
        let error = result.as_ref().err().map(Error::to_string);
        let previous = std::mem::replace(select(&mut self.path.log_queue.state.lock()), error.clone());
        if let (None, Some(error)) = (previous, error) {
            log::error!("sink: the feed {} has a disk error, and will try again: {error}", self.path.name);
        }
    }
}

/// Releases all that wait for the writer, also after a panic.
impl Drop for FeedWriter {
    fn drop(&mut self) {
        self.path.log_queue.report_progress(|state| state.is_writer_stopped = true);
    }
}
