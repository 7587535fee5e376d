//! The state that a [`Threaded`](super::Threaded) spout shares with its reader thread.

use std::any::Any;
use std::collections::VecDeque;
use std::time::Duration;

use parking_lot::{Condvar, Mutex};

use crate::storage::Snapshot;
use crate::{BoxError, Emitter, Failure, Spout};

/// A call that the reader makes on the spout between two calls of `next`.
pub(super) enum Command<S> {
    Call(Box<dyn FnOnce(&mut S) + Send>),
    Fail(u64, Failure),
    Reject(u64, Failure),
}

/// The reader's error or panic, which stops the job.
pub(super) enum ReaderError {
    Error(BoxError),
    Panic(Box<dyn Any + Send>),
}

/// The result of one `save` call on the spout.
pub(super) struct SavedState {
    /// The sequence number of this save, from 1.
    pub(super) version: u64,
    /// The number of `fail` calls that preceded this save.
    pub(super) failure_count: u64,
    pub(super) snapshot: Snapshot,
}

pub(super) struct Handoff<S: Spout> {
    pub(super) state: Mutex<HandoffState<S>>,
    pub(super) changed: Condvar,
}

pub(super) struct HandoffState<S: Spout> {
    // Written by the reader.
    /// The output that the task has not taken yet. The spout is not polled while this holds `capacity` tuples.
    pub(super) output: Emitter<S::Item>,
    /// The results of `describe` for the tuples in `output`, as JSON text.
    pub(super) descriptions: Vec<(u64, String)>,
    /// The spout's state after emitting `output`, unless the task has already taken it.
    pub(super) saved: Option<SavedState>,
    pub(super) is_done: bool,
    pub(super) error: Option<ReaderError>,
    /// The spout's `queued()` after its last call.
    pub(super) queued_count: usize,
    /// Whether the reader is in `next`, which may block for as long as the source is idle.
    pub(super) is_in_next: bool,
    /// The longest `next` call that emitted nothing. It is above zero for a spout that polls with a timeout.
    pub(super) longest_empty_call: Duration,
    /// The spout, once the reader has ended without a panic.
    pub(super) returned_spout: Option<S>,
    pub(super) has_exited: bool,

    // Written by the task.
    pub(super) capacity: usize,
    /// The calls that the reader must make on the spout. Their number is bounded by the pending tuples
    /// and their timeouts.
    pub(super) commands: VecDeque<Command<S>>,
    /// The version of the last committed state, until the reader has taken it.
    pub(super) committed_version: Option<u64>,
    /// Whether the task has had a turn since the spout's last call began, so that an idle spout must be polled again.
    pub(super) is_woken: bool,
    pub(super) is_draining: bool,
    /// Set once the task stops waiting for the `next` call in progress.
    pub(super) is_abandoned: bool,
    pub(super) is_closing: bool,
    /// Closes the spout, if the task has ended before the reader.
    pub(super) late_close: Option<Box<dyn FnOnce(S) + Send>>,
}

impl<S: Spout> Handoff<S> {
    pub(super) fn new(output: Emitter<S::Item>) -> Self {
        let state = HandoffState {
            output,
            descriptions: Vec::new(),
            saved: None,
            is_done: false,
            error: None,
            queued_count: 0,
            is_in_next: false,
            longest_empty_call: Duration::ZERO,
            returned_spout: None,
            has_exited: false,
            capacity: 0,
            commands: VecDeque::new(),
            committed_version: None,
            is_woken: false,
            is_draining: false,
            is_abandoned: false,
            is_closing: false,
            late_close: None,
        };
        Self { state: Mutex::new(state), changed: Condvar::new() }
    }

    /// Applies `change`, and notifies the other thread.
    pub(super) fn update<R>(&self, change: impl FnOnce(&mut HandoffState<S>) -> R) -> R {
        let result = change(&mut self.state.lock());
        self.changed.notify_all();
        result
    }
}
