//! Backpressure for one route: limits its queued items, and wakes the request processors when capacity is freed.

use std::task::Waker;

use parking_lot::Mutex;

use crate::sync::waker_set::WakerSet;

/// The limit on the decoded bytes that wait for one route's spout.
const MAX_QUEUED_BYTES: usize = 16 << 20;

/// The result of [`AdmissionLimiter::poll_admission`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum AdmissionDecision {
    Admit,
    Wait,
    Closed,
}

/// Bounds a route's queue. While the queue is under its limits, a request of any size is admitted whole.
#[derive(Debug, Default)]
pub(super) struct AdmissionLimiter(Mutex<State>);

#[derive(Debug, Default)]
struct State {
    /// The limit on `item_count`. It is 0 until the spout is first polled, because a job can still fail to start after
    /// its spouts are opened.
    capacity: usize,
    is_closed: bool,
    item_count: usize,
    weight_bytes: usize,
    waiters: WakerSet,
}

impl AdmissionLimiter {
    /// Returns whether a request may be admitted. After [`AdmissionDecision::Wait`], `waker` is woken when that may
    /// have changed.
    pub(super) fn poll_admission(&self, waker: &Waker) -> AdmissionDecision {
        let mut state = self.0.lock();
        if state.is_closed {
            return AdmissionDecision::Closed;
        }
        if state.item_count < state.capacity && state.weight_bytes < MAX_QUEUED_BYTES {
            return AdmissionDecision::Admit;
        }
        state.waiters.register(waker);
        AdmissionDecision::Wait
    }

    pub(super) fn charge(&self, item_count: usize, weight_bytes: usize) {
        let mut state = self.0.lock();
        state.item_count += item_count;
        state.weight_bytes += weight_bytes;
    }

    /// Calls `send` unless the limiter is closed, and returns whether it did. No call happens after
    /// [`close`](Self::close) has returned.
    pub(super) fn run_if_open(&self, send: impl FnOnce()) -> bool {
        let state = self.0.lock();
        (!state.is_closed).then(send).is_some()
    }

    pub(super) fn release(&self, item_count: usize, weight_bytes: usize) {
        self.update(|state| {
            state.item_count -= item_count;
            state.weight_bytes -= weight_bytes;
        });
    }

    pub(super) fn start(&self, capacity: usize) {
        self.update(|state| state.capacity = capacity);
    }

    pub(super) fn close(&self) {
        self.update(|state| state.is_closed = true);
    }

    fn update(&self, update: impl FnOnce(&mut State)) {
        let mut state = self.0.lock();
        update(&mut state);
        let mut waiters = std::mem::take(&mut state.waiters);
        drop(state);
        waiters.wake_all();
    }
}
