//! The state that a durable feed's tasks, its writer, the checkpoint coordinator and the sink's thread share.
//!
//! Items are queued under the checkpoint round that covers them. The log gets a round's items only after every task has
//! passed the barriers of all earlier rounds, so each checkpoint commits a prefix of the log. No I/O is done under the
//! lock.
//!
//! A task waits only for the disk, for clients, and for other tasks to reach a barrier that it has passed. It never
//! waits for a commit, which may need a barrier or a retry that is queued behind its input.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Weak};
use std::task::{Wake, Waker};

use parking_lot::{Condvar, Mutex};

use crate::api::control::Control;
use crate::connector::push::backlog::Backlog;
use crate::connector::push::backlog::restore::ConsumedPositions;
use crate::connector::push::broadcaster::Broadcaster;
use crate::journal::RecordBuffer;
use crate::storage::FeedStore;
use crate::sync::waker_set::WakerSet;

/// The size at which a round's items are written without waiting for its barrier.
pub(super) const FRAME_BYTES: u64 = 2 << 20;

/// A task takes no input while this many bytes of its own and earlier rounds are not on disk.
const MAX_UNWRITTEN_BYTES: u64 = 8 << 20;

/// No task takes input while this many committed bytes have not been sent to the backlog.
const MAX_UNPUBLISHED_BYTES: u64 = 64 << 20;

/// The round of a task that has finished.
pub(super) const FINISHED_ROUND: u64 = u64::MAX;

/// A position in the log.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct LogPosition {
    /// The number of items since the feed was created.
    pub(super) item_count: u64,
    /// The number of bytes since the job started.
    pub(super) byte_count: u64,
}

#[derive(Debug, Default)]
pub(super) struct QueueState {
    /// The first job that opened a sink on the path, and the storage that it registered if the path is durable.
    pub(super) job: Option<Weak<Control>>,
    pub(super) store: Option<Weak<dyn FeedStore>>,
    /// The round that each task's next item belongs to.
    pub(super) task_rounds: Vec<u64>,
    /// The items that the writer has not taken, by round.
    pub(super) queued: BTreeMap<u64, RecordBuffer>,
    pub(super) spare_buffer: Option<RecordBuffer>,
    /// The round and the size of the items that the writer has taken and that are not on disk.
    pub(super) writing: Option<(u64, u64)>,
    /// The end of each round's items on disk, until the round is prepared.
    pub(super) round_ends: BTreeMap<u64, LogPosition>,
    pub(super) prepared: LogPosition,
    pub(super) committed: LogPosition,
    /// The bytes that the tasks have queued, and that the writer has sent to the backlog, since the job started.
    pub(super) accepted_bytes: u64,
    pub(super) published_bytes: u64,
    /// The error of the latest append if it failed, and the number of appends that have failed.
    pub(super) write_error: Option<String>,
    pub(super) write_error_count: u64,
    /// The error of the latest attempt to publish, and to compact or to store positions, if it failed.
    pub(super) read_error: Option<String>,
    pub(super) maintenance_error: Option<String>,
    pub(super) blocked_tasks: WakerSet,
    /// Whether the writer must run again before it waits.
    pub(super) is_writer_notified: bool,
    pub(super) is_stop_requested: bool,
    /// Whether the writer's thread, or the sink's, has ended.
    pub(super) is_writer_stopped: bool,
    pub(super) is_sink_stopped: bool,
    /// The backlog that was loaded, until the sink's thread takes it.
    pub(super) restored_backlog: Option<Backlog>,
    /// The sequence number of the oldest item in the backlog. The log must keep the items from there on.
    pub(super) first_seq: u64,
    /// Whether clients may have received items since the positions were last requested.
    pub(super) has_client_progress: bool,
    /// The positions that the writer must store.
    pub(super) consumed: Option<ConsumedPositions>,
}

impl QueueState {
    /// Returns the earliest round to which a task can still add items.
    fn get_open_round(&self) -> u64 {
        self.task_rounds.iter().copied().min().unwrap_or(FINISHED_ROUND)
    }

    /// Returns whether the first entry of `queued` should be written now.
    pub(super) fn has_writable_round(&self) -> bool {
        let Some((&round, records)) = self.queued.first_key_value() else { return false };
        let open_round = self.get_open_round();
        round < open_round || (round == open_round && records.count_bytes() >= FRAME_BYTES)
    }

    /// Returns the size of the items of all rounds up to `round` that are not on disk.
    pub(super) fn count_unwritten_bytes(&self, round: u64) -> u64 {
        let writing_bytes = self.writing.filter(|&(written, _)| written <= round).map_or(0, |(_, bytes)| bytes);
        writing_bytes + self.queued.range(..=round).map(|(_, records)| records.count_bytes()).sum::<u64>()
    }

    pub(super) fn has_stopped(&self) -> bool {
        self.is_writer_stopped || self.is_sink_stopped
    }

    /// Returns whether a task in `round` may take more input.
    pub(super) fn has_capacity(&self, round: u64) -> bool {
        self.count_unwritten_bytes(round) < MAX_UNWRITTEN_BYTES
            && self.committed.byte_count - self.published_bytes < MAX_UNPUBLISHED_BYTES
    }
}

/// Every path has one. It stays unused if the path is not durable.
#[derive(Debug, Default)]
pub(in crate::connector::push) struct LogQueue {
    pub(super) state: Mutex<QueueState>,
    /// Signalled for the writer.
    pub(super) work_available: Condvar,
    /// Signalled by the writer after each append and publication, successful or not.
    pub(super) progress_made: Condvar,
    /// Whether the sink's thread must call [`LogQueue::serve_requests`].
    pub(super) has_request: AtomicBool,
    /// Whether a job is starting that may still load a backlog for the path.
    pub(in crate::connector::push) is_loading: AtomicBool,
}

impl LogQueue {
    pub(super) fn notify_writer(&self, state: &mut QueueState) {
        state.is_writer_notified = true;
        self.work_available.notify_one();
    }

    /// Applies `update` to the state, and wakes all that wait for the writer.
    pub(super) fn report_progress(&self, update: impl FnOnce(&mut QueueState)) {
        let mut state = self.state.lock();
        update(&mut state);
        let mut blocked_tasks = std::mem::take(&mut state.blocked_tasks);
        drop(state);
        blocked_tasks.wake_all();
        self.progress_made.notify_all();
    }

    /// Returns whether a task in `round` may take input, or must learn of a failure. If not, `waker` is woken later.
    pub(super) fn poll_capacity(&self, round: u64, waker: &Waker) -> bool {
        let mut state = self.state.lock();
        let is_ready = state.has_capacity(round) || state.has_stopped();
        if !is_ready {
            state.blocked_tasks.register(waker);
        }
        is_ready
    }
}

/// Methods for the sink's thread.
impl LogQueue {
    /// Gives `broadcaster` the loaded backlog, or passes its consumers' positions to the writer, if either is due.
    /// Returns whether the backlog was replaced.
    #[inline]
    pub(in crate::connector::push) fn serve_requests(&self, broadcaster: &mut Broadcaster) -> bool {
        if !self.has_request.load(SeqCst) {
            return false;
        }
        self.has_request.store(false, SeqCst);
        let restored_backlog = self.state.lock().restored_backlog.take();
        let is_restored = restored_backlog.is_some();
        match restored_backlog {
            Some(backlog) => broadcaster.restore(backlog),
            None => self.submit_positions(broadcaster),
        }
        is_restored
    }

    pub(in crate::connector::push) fn submit_positions(&self, broadcaster: &Broadcaster) {
        let consumed = broadcaster.get_consumed_positions();
        let mut state = self.state.lock();
        state.consumed = Some(consumed);
        self.notify_writer(&mut state);
    }

    /// Records that the backlog now starts at `first_seq`, and that clients may have received items.
    pub(in crate::connector::push) fn record_activity(&self, first_seq: u64) {
        let mut state = self.state.lock();
        state.first_seq = first_seq;
        if !std::mem::replace(&mut state.has_client_progress, true) {
            self.notify_writer(&mut state);
        }
    }

    /// Returns whether every item that the tasks have queued has been sent to the sink's thread.
    pub(in crate::connector::push) fn is_empty(&self) -> bool {
        let state = self.state.lock();
        state.published_bytes == state.accepted_bytes
    }
}

/// Wakes the writer.
impl Wake for LogQueue {
    fn wake(self: Arc<Self>) {
        self.notify_writer(&mut self.state.lock());
    }
}
