//! Clocks and deadlines. The runtime passes a [`Clock`] to each task, so tests can substitute virtual time.

mod wall_clock;
mod watermark;

use std::time::{Duration, Instant, SystemTime};

pub(crate) use wall_clock::SteadyWallClock;
pub use watermark::Watermark;
pub(crate) use watermark::WatermarkCombiner;

/// A real or virtual clock that caches its last reading.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Clock {
    now: Instant,
    /// For a virtual clock, a reference instant and its wall-clock time. `None` for the real clock.
    origin: Option<(Instant, SystemTime)>,
}

impl Clock {
    pub(crate) fn real() -> Self {
        Self { now: Instant::now(), origin: None }
    }

    #[cfg(feature = "testing")]
    pub(crate) fn new_virtual(wall: SystemTime) -> Self {
        let now = Instant::now();
        Self { now, origin: Some((now, wall)) }
    }

    #[cfg(feature = "testing")]
    pub(crate) fn advance_to(&mut self, now: Instant) {
        self.now = self.now.max(now);
    }

    /// Shifts a virtual clock's wall-clock time by `millis`, without changing its monotonic time.
    #[cfg(feature = "testing")]
    pub(crate) fn step_wall_clock(&mut self, millis: i64) {
        let step = Duration::from_millis(millis.unsigned_abs());
        if let Some((_, wall)) = &mut self.origin {
            *wall = if millis < 0 { *wall - step } else { *wall + step };
        }
    }

    /// Reads the job's non-decreasing `wall_clock`, in epoch milliseconds.
    pub(crate) fn read_steady(mut self, wall_clock: &SteadyWallClock) -> i64 {
        let system_time = self.get_system_time();
        wall_clock.read(self.read(), system_time)
    }

    /// Returns whether the clock advances only through `advance_to`.
    pub(crate) fn is_virtual(&self) -> bool {
        self.origin.is_some()
    }

    /// Returns the cached reading.
    pub(crate) fn now(&self) -> Instant {
        self.now
    }

    /// Takes, caches and returns a new reading.
    pub(crate) fn read(&mut self) -> Instant {
        if self.origin.is_none() {
            self.now = Instant::now();
        }
        self.now
    }

    /// Returns the wall-clock time.
    pub(crate) fn get_system_time(&self) -> SystemTime {
        self.origin.map_or_else(SystemTime::now, |(at, wall)| wall + (self.now - at))
    }
}

/// Limits `duration` to 100 years, so that adding it to an `Instant` cannot overflow. Users pass `Duration::MAX`.
pub(crate) fn clamp_duration(duration: Duration) -> Duration {
    duration.min(Duration::from_secs(100 * 365 * 86_400))
}

/// Returns `start + delay`, with `delay` clamped so that the sum cannot overflow.
pub(crate) fn deadline_after(start: Instant, delay: Duration) -> Instant {
    start + clamp_duration(delay)
}

/// Returns the earlier of two deadlines, where `None` means no deadline.
pub(crate) fn earliest(a: Option<Instant>, b: Option<Instant>) -> Option<Instant> {
    a.into_iter().chain(b).min()
}
