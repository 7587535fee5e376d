//! Exponential backoff, with or without jitter.

use std::time::Duration;

/// A retry delay that doubles from `initial_delay` up to `max_delay`. Default: 100 ms and 10 s.
///
/// ```
/// use std::time::Duration;
///
/// let mut backoff = spoutline::kit::Backoff::default();
/// assert_eq!(backoff.get_delay(3), Duration::from_millis(400));
/// assert!(backoff.next_delay() <= Duration::from_millis(100));
/// ```
#[derive(Clone, Copy, Debug)]
pub struct Backoff {
    initial_delay: Duration,
    max_delay: Duration,
    failure_count: u32,
}

impl Default for Backoff {
    fn default() -> Self {
        Self::new(Duration::from_millis(100), Duration::from_secs(10))
    }
}

impl Backoff {
    /// Creates a backoff that has counted no failure.
    pub const fn new(initial_delay: Duration, max_delay: Duration) -> Self {
        Self { initial_delay, max_delay, failure_count: 0 }
    }

    /// The delay after `failure_count` consecutive failures, without jitter. It is `initial_delay` after the first.
    pub fn get_delay(&self, failure_count: u32) -> Duration {
        self.initial_delay.saturating_mul(2u32.saturating_pow(failure_count.saturating_sub(1))).min(self.max_delay)
    }

    /// Counts a failure, and returns between half and all of [`get_delay`](Self::get_delay), at random, so that many
    /// clients do not retry at the same time.
    pub fn next_delay(&mut self) -> Duration {
        self.failure_count = self.failure_count.saturating_add(1);
        let delay = self.get_delay(self.failure_count);
        delay - delay.mul_f64(super::random::create_rng().f64() / 2.0)
    }

    /// Sets the failure count to 0. Call it after a success.
    pub fn reset(&mut self) {
        self.failure_count = 0;
    }
}
