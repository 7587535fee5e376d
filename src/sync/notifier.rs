//! The wake-up protocol: how a task is scheduled, and how its worker parks without losing a notification.
//!
//! The notifying thread and the worker each write their own flag, fence, and then read the other's, so at least one of
//! them sees both writes. `tests/loom` checks every interleaving.

use std::sync::{Arc, OnceLock};
use std::task::{Wake, Waker};

use crossbeam_utils::CachePadded;

use super::atomic::{AtomicBool, Ordering, fence};

/// A flag by which one waiter asks to be notified of a change.
#[derive(Debug, Default)]
pub(crate) struct WaiterFlag(CachePadded<AtomicBool>);

impl WaiterFlag {
    /// Sets the flag. Recheck the condition afterwards: a writer that did not see the flag sends no notification.
    pub(crate) fn set(&self) {
        self.0.store(true, Ordering::Relaxed);
        fence(Ordering::SeqCst);
    }

    pub(crate) fn clear(&self) {
        self.0.store(false, Ordering::Relaxed);
    }

    /// Returns whether the waiter must be notified. Call it after making the change.
    pub(crate) fn is_set(&self) -> bool {
        fence(Ordering::SeqCst);
        self.0.load(Ordering::Relaxed)
    }
}

/// A worker's parked flag, and the waker that unparks it.
#[derive(Debug)]
pub(crate) struct Parker {
    parked: WaiterFlag,
    unpark: Waker,
}

impl Parker {
    pub(crate) fn new(unpark: Waker) -> Self {
        Self { parked: WaiterFlag::default(), unpark }
    }

    /// Returns whether the worker may park, because no task is notified. From now on, a notification wakes `unpark`.
    pub(crate) fn prepare_park<'a>(&self, mut notifiers: impl Iterator<Item = &'a TaskNotifier>) -> bool {
        self.parked.set();
        !notifiers.any(TaskNotifier::is_notified)
    }

    pub(crate) fn finish_park(&self) {
        self.parked.clear();
    }
}

/// Schedules one task's next turn. Notifications that arrive before that turn are coalesced.
#[derive(Debug)]
pub(crate) struct TaskNotifier {
    is_notified: CachePadded<AtomicBool>,
    worker: OnceLock<Arc<Parker>>,
}

impl TaskNotifier {
    /// Creates a notifier in the notified state, so that nothing is lost before the task has a worker.
    pub(crate) fn new() -> Arc<Self> {
        Arc::new(Self { is_notified: CachePadded::new(AtomicBool::new(true)), worker: OnceLock::new() })
    }

    /// Sets the worker to unpark. Must precede the first [`TaskNotifier::take_notification`].
    pub(crate) fn attach(&self, worker: &Arc<Parker>) {
        self.worker.get_or_init(|| worker.clone());
    }

    pub(crate) fn shares_worker_with(&self, other: &Self) -> bool {
        self.worker.get().zip(other.worker.get()).is_some_and(|(ours, theirs)| Arc::ptr_eq(ours, theirs))
    }

    pub(crate) fn notify(&self) {
        // Always swap, even if the flag is set: the swap publishes the caller's earlier writes to the task's next turn.
        if !self.is_notified.swap(true, Ordering::AcqRel)
            && let Some(worker) = self.worker.get()
            && worker.parked.is_set()
        {
            worker.unpark.wake_by_ref();
        }
    }

    pub(crate) fn is_notified(&self) -> bool {
        self.is_notified.load(Ordering::Relaxed)
    }

    /// Clears the notification and returns whether there was one. A notification during the turn schedules another.
    pub(crate) fn take_notification(&self) -> bool {
        self.is_notified() && self.is_notified.swap(false, Ordering::AcqRel)
    }
}

impl Wake for TaskNotifier {
    fn wake(self: Arc<Self>) {
        self.notify();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        self.notify();
    }
}
