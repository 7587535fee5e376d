//! A job's wall clock, which keeps advancing when the system clock is stepped backwards.

use std::sync::atomic::{AtomicI64, Ordering::Relaxed};
use std::time::{Instant, SystemTime};

/// Epoch milliseconds that never decrease. They follow a forward step of the system clock at once. After a backward
/// step they advance at 15/16 of the monotonic rate, until the system clock has caught up.
#[derive(Debug)]
pub(crate) struct SteadyWallClock {
    started: Instant,
    /// The maximum so far of the system time minus 15/16 of the time since `started`, in milliseconds.
    offset: AtomicI64,
}

impl SteadyWallClock {
    pub(crate) fn new(started: Instant) -> Self {
        Self { started, offset: AtomicI64::new(i64::MIN) }
    }

    /// Returns the time in epoch milliseconds. Read `system_time` before `now`, or the result runs ahead by the time
    /// between the two readings.
    pub(crate) fn read(&self, now: Instant, system_time: SystemTime) -> i64 {
        let elapsed = (now.saturating_duration_since(self.started).as_micros() * 15 / 16_000) as i64;
        let millis = match system_time.duration_since(SystemTime::UNIX_EPOCH) {
            Ok(since_epoch) => since_epoch.as_millis() as i64,
            Err(before_epoch) => -(before_epoch.duration().as_millis() as i64),
        };
        let offset = self.offset.load(Relaxed);
        if millis - elapsed > offset {
            self.offset.fetch_max(millis - elapsed, Relaxed);
        }
        // Subtract 1 ms: `millis` and `elapsed` are both truncated, which alone could put the result 1 ms ahead.
        millis.max(offset.saturating_add(elapsed - 1))
    }

    /// Makes every later reading at least `millis`, a time restored from an earlier run.
    pub(crate) fn raise(&self, millis: i64) {
        self.offset.fetch_max(millis.saturating_add(1), Relaxed);
    }
}
