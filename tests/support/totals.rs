//! The rows of a counting window as a consumer sees them, for the suites that send timed events over HTTP.

#![allow(dead_code, reason = "no suite uses all of this")]

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use parking_lot::Mutex;
use spoutline::window::Windowed;
use spoutline::{Stream, sink};

use crate::wait::TEST_TIMEOUT;

/// The `quiet_after` of these tests. Their pauses are scaled down with it.
pub const IDLE_TIMEOUT: Duration = Duration::from_millis(50);

/// The last count of each window, by its start.
#[derive(Clone, Default)]
pub struct Totals(Arc<Mutex<BTreeMap<i64, u64>>>);

impl Totals {
    /// Counts `times` in tumbling windows of `size`, and collects the results.
    pub fn count_events(times: Stream<u64>, size: Duration) -> Self {
        let totals = Self::default();
        let writer = totals.clone();
        count_windows(times, size).sink("totals", sink::for_each(move |row| writer.upsert(&row)));
        totals
    }

    pub fn upsert(&self, row: &Windowed<(), u64>) {
        self.0.lock().insert(row.start, row.value);
    }

    pub fn get_sum(&self) -> u64 {
        self.0.lock().values().sum()
    }

    #[track_caller]
    pub fn wait_for_sum(&self, expected: u64) {
        let deadline = Instant::now() + TEST_TIMEOUT;
        while self.get_sum() < expected && Instant::now() < deadline {
            std::thread::sleep(Duration::from_millis(1));
        }
        assert_eq!(self.get_sum(), expected);
    }
}

pub fn count_windows(times: Stream<u64>, size: Duration) -> Stream<Windowed<(), u64>> {
    times.event_time(|time| *time as i64).quiet_after(IDLE_TIMEOUT).tumbling(size).count().named("counts")
}

pub fn get_epoch_millis() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap().as_millis() as u64
}

/// A JSON body with an event for each millisecond of `times`.
pub fn format_events(times: Range<u64>) -> String {
    format!("{:?}", Vec::from_iter(times))
}
