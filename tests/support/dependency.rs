//! A service that a stage calls, and that is down until the test restores it.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use crate::wait::wait_until;

#[derive(Clone, Default)]
pub struct Dependency {
    is_up: Arc<AtomicBool>,
    has_failed: Arc<AtomicBool>,
}

impl Dependency {
    pub fn call<T>(&self, value: T) -> Result<T, &'static str> {
        self.is_up.load(SeqCst).then_some(value).ok_or("down").inspect_err(|_| self.has_failed.store(true, SeqCst))
    }

    /// Ends the outage at least `duration` after the first failed call.
    pub fn restore_after(&self, duration: Duration) {
        wait_until("a call has failed", || self.has_failed.load(SeqCst));
        std::thread::sleep(duration);
        self.is_up.store(true, SeqCst);
    }
}
