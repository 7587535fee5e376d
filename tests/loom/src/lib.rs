//! Model-checks the library's own `sync/notifier.rs`. A lost wake-up shows as a deadlock.

#![cfg(test)]

#[allow(dead_code)]
#[path = "../../../src/sync/notifier.rs"]
mod notifier;

mod atomic {
    pub use loom::sync::atomic::{AtomicBool, Ordering, fence};
}

use std::sync::Arc;
use std::task::{Wake, Waker};

use loom::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use loom::sync::{Condvar, Mutex};
use loom::thread;
use notifier::{Parker, TaskNotifier, WaiterFlag};

/// `park` and `unpark`.
#[derive(Default)]
struct ThreadWaker(Mutex<bool>, Condvar);

impl Wake for ThreadWaker {
    fn wake(self: Arc<Self>) {
        *self.0.lock().unwrap() = true;
        self.1.notify_one();
    }
}

/// Runs a worker's loop over one task, until `turn` returns `true`.
fn run_worker(notifier: &TaskNotifier, mut turn: impl FnMut() -> bool) {
    let parker = Arc::new(ThreadWaker::default());
    let worker_parker = Arc::new(Parker::new(Waker::from(parker.clone())));
    notifier.attach(&worker_parker);
    while !(notifier.take_notification() && turn()) {
        if worker_parker.prepare_park([notifier].into_iter()) {
            let mut woken = parker.0.lock().unwrap();
            while !std::mem::take(&mut *woken) {
                woken = parker.1.wait(woken).unwrap();
            }
        }
        worker_parker.finish_park();
        // Yield, so that loom does not explore executions that read the same stale value forever.
        thread::yield_now();
    }
}

#[test]
fn task_observes_the_writes_of_every_notifying_thread() {
    // Three threads have too many interleavings to try them all.
    let mut model = loom::model::Builder::new();
    model.preemption_bound = Some(3);
    model.check(|| {
        let (notifier, work_done) = (TaskNotifier::new(), Arc::new(AtomicUsize::new(0)));
        for _ in 0..2 {
            let (notifier, work_done) = (notifier.clone(), work_done.clone());
            thread::spawn(move || {
                work_done.fetch_add(1, Relaxed);
                notifier.notify();
            });
        }
        run_worker(&notifier, || work_done.load(Relaxed) == 2);
    });
}

#[test]
fn a_sender_with_no_credit_is_woken_by_a_returned_buffer() {
    loom::model(|| {
        let (notifier, channel) = (TaskNotifier::new(), Arc::new((AtomicUsize::new(0), WaiterFlag::default())));
        let (sender, receiver_side) = (notifier.clone(), channel.clone());
        thread::spawn(move || {
            let (credit, credit_waiter) = &*receiver_side;
            credit.store(1, Relaxed);
            if credit_waiter.is_set() {
                sender.notify();
            }
        });
        let (credit, credit_waiter) = &*channel;
        run_worker(&notifier, || {
            credit_waiter.set();
            credit.load(Relaxed) == 1
        });
    });
}
