//! The interface between a window operator and the state of one kind of window.

use serde::{Deserialize, Serialize};

use super::archive::RowStatus;
use super::retention::{Rejection, Retention};
use crate::storage::{Restored, Snapshot};
use crate::window::time::{MAX_TIMESTAMP, MIN_EVENT_TIME};
use crate::window::{Aggregate, Windowed};
use crate::{Outcome, Output};

/// Returns the number of keys to visit in this turn: the remaining capacity of `out`, from 1 to 1,024.
pub(crate) fn get_step_budget<T>(out: &Output<T>) -> usize {
    out.room.saturating_sub(out.batch.items.len()).clamp(1, 1024)
}

/// The result of adding an event to a store.
pub(crate) enum EventDisposition {
    Added,
    Rejected(Rejection),
    /// The event fell between two windows, because the slide exceeds the length.
    Skipped,
}

/// Limits a watermark to the range in which adding a window's length cannot overflow.
pub(super) fn clamp_time(time: i64) -> i64 {
    time.min(-MIN_EVENT_TIME)
}

/// A window of one key that is to be emitted.
pub(crate) struct FiredWindow<K, S> {
    pub(crate) key: K,
    pub(crate) start: i64,
    pub(crate) end: i64,
    /// The aggregate state of the events that no earlier result includes.
    pub(crate) state: S,
    pub(crate) previous: Option<PreviousResult<S>>,
}

impl<K, S> FiredWindow<K, S> {
    /// A window that has not been emitted before.
    #[inline]
    pub(super) fn new(key: K, start: i64, end: i64, state: S) -> Self {
        Self { key, start, end, state, previous: None }
    }
}

/// The last result of a window that is being revised.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct PreviousResult<S> {
    pub(crate) revision: u32,
    pub(crate) state: S,
}

/// The position of an iteration over a store, in descending order of pane start and then of entry index.
pub(crate) struct Cursor {
    pub(super) pane: i64,
    pub(super) index: usize,
}

impl Cursor {
    pub(crate) const START: Self = Self { pane: MAX_TIMESTAMP, index: usize::MAX };
}

pub(crate) trait WindowStore<K: 'static, T, A: Aggregate<T>>: Sized + Send + 'static {
    /// Sets the limits on revising closed windows. Until this is called, no closed window is retained.
    fn set_retention(&mut self, _: Retention) {}

    /// Prefetches the state for these keys and timestamps into the CPU cache.
    fn prefetch<'a>(&self, events: impl Iterator<Item = (&'a K, i64)> + Clone);

    /// Whether an event at `at` may belong to a window that has closed, and so must go to `merge_late`.
    fn is_late(&self, _at: i64) -> bool {
        false
    }

    /// Adds an event that is not late.
    fn add(&mut self, key: &K, at: i64, event: &T, aggregate: &A) -> EventDisposition;

    /// Adds the pre-aggregated `state` of on-time events. `at` is their timestamp, or the start of their pane.
    fn merge(&mut self, key: &K, at: i64, state: A::State, aggregate: &A);

    /// Adds the state of late events to all of their windows, or to none.
    fn merge_late(&mut self, key: &K, at: i64, state: &A::State, aggregate: &A) -> Outcome<EventDisposition> {
        self.merge(key, at, state.clone(), aggregate);
        Ok(EventDisposition::Added)
    }

    /// The number of late events whose revisions wait for `request_flush`.
    fn pending_event_count(&self) -> usize {
        0
    }

    /// Makes the next `fire` emit the pending revisions.
    fn request_flush(&mut self) {}

    /// Whether the emitted result with this key, start and revision is still the latest of its window.
    fn get_row_status(&mut self, _key: &K, _start: i64, _revision: u32) -> Outcome<RowStatus> {
        Ok(RowStatus::Current)
    }

    /// The watermark at which a window may next close.
    fn get_due_time(&self) -> i64;

    /// Closes the windows that end by `time`, and passes each to `emit`, which returns the revision that it used.
    ///
    /// Stops after about `steps` keys, and returns whether it has finished. If not, call it again before any other
    /// method that changes the store.
    fn fire(
        &mut self,
        time: i64,
        steps: usize,
        aggregate: &A,
        emit: impl FnMut(FiredWindow<K, A::State>) -> u32,
    ) -> Outcome<bool>;

    fn entry_count(&self) -> usize;

    fn retained_bytes(&self) -> usize {
        0
    }

    /// Copies about `steps` open windows at `cursor`, and advances it. Returns `None` at the end. The store may change
    /// between calls. Must not be called while `fire` is unfinished.
    fn copy_chunk(&self, cursor: &mut Cursor, steps: usize, aggregate: &A) -> Option<Self>;

    /// Returns the open and retained windows of `key` in order of start, as they would be after a `merge` of
    /// `partials`, which must be on time. It changes no window, and may be called while `fire` is unfinished.
    fn read_windows(
        &mut self,
        key: &K,
        partials: Vec<(i64, A::State)>,
        aggregate: &A,
    ) -> Outcome<Vec<Windowed<K, A::State>>>;

    /// Starts an incremental snapshot of the current state.
    fn begin_save(&mut self, state: &mut Snapshot) -> Outcome;

    /// Writes the next chunk of the snapshot. Returns whether it is complete.
    fn save_chunk(&mut self, state: &mut Snapshot) -> Outcome<bool>;

    fn restore(&mut self, state: &Restored, time: i64) -> Outcome;
}
