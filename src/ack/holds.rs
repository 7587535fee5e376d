//! The count of one task's live [`Held`](super::Held) handles, which a checkpoint waits to reach zero.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};

use crate::sync::notifier::TaskNotifier;

pub(crate) struct Holds {
    count: AtomicUsize,
    watched: AtomicBool,
    task: Arc<TaskNotifier>,
}

/// A guard that decrements the count when dropped.
pub(crate) struct Hold(Arc<Holds>);

impl Holds {
    pub(crate) fn new(task: Arc<TaskNotifier>) -> Arc<Self> {
        Arc::new(Self { count: 0.into(), watched: false.into(), task })
    }

    pub(crate) fn add(self: &Arc<Self>) -> Hold {
        self.count.fetch_add(1, SeqCst);
        Hold(self.clone())
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.count.load(SeqCst) == 0
    }

    /// Returns whether the count is zero. From now on, the last [`Hold`] to be dropped notifies the task.
    pub(crate) fn watch(&self) -> bool {
        self.watched.store(true, SeqCst);
        self.is_empty()
    }

    pub(crate) fn unwatch(&self) {
        self.watched.store(false, SeqCst);
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        if self.0.count.fetch_sub(1, SeqCst) == 1 && self.0.watched.load(SeqCst) {
            self.0.task.notify();
        }
    }
}
