//! A value under a lock, whose changes threads, futures and tasks can wait for.

use std::task::{Poll, Waker};
use std::time::Instant;

use parking_lot::{Condvar, Mutex, MutexGuard};

use super::waker_set::WakerSet;

#[derive(Debug, Default)]
pub(crate) struct Watch<T> {
    state: Mutex<State<T>>,
    changed: Condvar,
}

#[derive(Debug, Default)]
struct State<T> {
    value: T,
    wakers: WakerSet,
}

impl<T> Watch<T> {
    pub(crate) fn new(value: T) -> Self {
        Self { state: Mutex::new(State { value, wakers: WakerSet::default() }), changed: Condvar::new() }
    }

    pub(crate) fn read<R>(&self, read: impl FnOnce(&T) -> R) -> R {
        read(&self.state.lock().value)
    }

    /// Applies `change` to the value, and wakes all waiters.
    pub(crate) fn update<R>(&self, change: impl FnOnce(&mut T) -> R) -> R {
        let mut state = self.state.lock();
        let result = change(&mut state.value);
        self.notify(state);
        result
    }

    /// Calls `take` once. On `Some`, wakes the other waiters. On `None`, registers `waker` for the next change.
    pub(crate) fn poll<R>(&self, waker: &Waker, take: impl FnOnce(&mut T) -> Option<R>) -> Poll<R> {
        let mut state = self.state.lock();
        if let Some(result) = take(&mut state.value) {
            self.notify(state);
            return Poll::Ready(result);
        }
        state.wakers.register(waker);
        Poll::Pending
    }

    /// Returns whether `condition` holds. If it does not, registers `waker` for the next change.
    pub(crate) fn poll_condition(&self, waker: &Waker, condition: impl FnOnce(&T) -> bool) -> bool {
        let mut state = self.state.lock();
        let is_met = condition(&state.value);
        if !is_met {
            state.wakers.register(waker);
        }
        is_met
    }

    /// Calls `take` after each change, and resolves when it returns `Some`.
    pub(crate) async fn until<R>(&self, mut take: impl FnMut(&mut T) -> Option<R>) -> R {
        std::future::poll_fn(|cx| self.poll(cx.waker(), &mut take)).await
    }

    /// Blocks, calling `take` after each change until it returns `Some`.
    pub(crate) fn wait<R>(&self, take: impl FnMut(&mut T) -> Option<R>) -> R {
        self.wait_until(None, take).expect("with no deadline, the wait ends only in success")
    }

    /// Like [`wait`](Self::wait), but returns `None` at `deadline`.
    pub(crate) fn wait_until<R>(
        &self,
        deadline: Option<Instant>,
        mut take: impl FnMut(&mut T) -> Option<R>,
    ) -> Option<R> {
        let mut state = self.state.lock();
        loop {
            if let Some(result) = take(&mut state.value) {
                self.notify(state);
                return Some(result);
            }
            match deadline {
                Some(deadline) if Instant::now() >= deadline => return None,
                Some(deadline) => _ = self.changed.wait_until(&mut state, deadline),
                None => self.changed.wait(&mut state),
            }
        }
    }

    /// Unlocks before waking, so that a woken thread does not block on the lock.
    fn notify(&self, mut state: MutexGuard<'_, State<T>>) {
        let mut wakers = std::mem::take(&mut state.wakers);
        drop(state);
        self.changed.notify_all();
        wakers.wake_all();
    }
}
