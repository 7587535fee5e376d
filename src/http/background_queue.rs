//! Runs work that is too slow for an event loop, on a thread that exists only while there is work.

use std::collections::VecDeque;
use std::sync::Arc;

use parking_lot::Mutex;

use super::hook::run_hook;

/// The most closures that wait in one queue.
const CAPACITY: usize = 1024;

type Work = Box<dyn FnOnce() + Send>;

/// A FIFO queue of closures. It holds `None` while it has no thread.
#[derive(Default)]
pub(crate) struct BackgroundQueue(Arc<Mutex<Option<VecDeque<Work>>>>);

impl BackgroundQueue {
    /// Enqueues `work`. Drops it if the queue is at [`CAPACITY`] or no thread can be spawned.
    pub(crate) fn submit(&self, work: impl FnOnce() + Send + 'static) {
        let mut state = self.0.lock();
        if state.is_none() {
            let shared = Arc::clone(&self.0);
            let run = move || {
                while let Some(work) = pop_work(&shared) {
                    run_hook("a background request", work);
                }
            };
            *state =
                std::thread::Builder::new().name("spoutline-report".into()).spawn(run).ok().map(|_| VecDeque::new());
        }
        if let Some(queue) = state.as_mut().filter(|queue| queue.len() < CAPACITY) {
            queue.push_back(Box::new(work));
        }
    }
}

/// Removes the oldest closure. If there is none, records that the thread exits.
fn pop_work(state: &Mutex<Option<VecDeque<Work>>>) -> Option<Work> {
    let mut state = state.lock();
    let work = state.as_mut()?.pop_front();
    if work.is_none() {
        *state = None;
    }
    work
}
