//! The limit on how long slow clients may apply backpressure to the job. Reads no clock.

use std::time::{Duration, Instant};

/// The budget refills by the elapsed time divided by this.
const REFILL_DIVISOR: u32 = 10;

/// The resolution of the poll's timeout. A smaller remaining budget counts as zero.
pub(super) const TIMER_RESOLUTION: Duration = Duration::from_millis(1);

/// Accumulated wait time that decays linearly, as in a leaky bucket.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct DecayingWaitTime {
    total: Duration,
    updated_at: Option<Instant>,
}

impl DecayingWaitTime {
    pub(super) fn get(&self, now: Instant) -> Duration {
        self.updated_at.map_or(self.total, |updated_at| {
            self.total.saturating_sub(now.saturating_duration_since(updated_at) / REFILL_DIVISOR)
        })
    }

    /// Records a wait from `started_at` to `now`.
    pub(super) fn add(&mut self, started_at: Instant, now: Instant) {
        *self = Self { total: self.get(started_at) + now.saturating_duration_since(started_at), updated_at: Some(now) };
    }
}

/// The wait budget that all slow clients of a sink share.
#[derive(Debug)]
pub(super) struct WaitBudget {
    limit: Duration,
    wait_time: DecayingWaitTime,
    /// The sum of all waits, without decay.
    pub(super) total_wait: Duration,
}

impl WaitBudget {
    pub(super) fn new(limit: Duration) -> Self {
        Self { limit, wait_time: DecayingWaitTime::default(), total_wait: Duration::ZERO }
    }

    pub(super) fn get_remaining(&self, now: Instant) -> Duration {
        self.limit.saturating_sub(self.wait_time.get(now))
    }

    pub(super) fn charge(&mut self, started_at: Instant, now: Instant) {
        self.wait_time.add(started_at, now);
        self.total_wait += now.saturating_duration_since(started_at);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn budget_refills_at_a_tenth_of_elapsed_time_up_to_its_limit() {
        let (start, ms) = (Instant::now(), Duration::from_millis);
        let mut budget = WaitBudget::new(ms(1000));
        budget.charge(start, start + ms(1000));
        assert_eq!(budget.get_remaining(start + ms(1000)), ms(0));
        assert_eq!(budget.get_remaining(start + ms(3000)), ms(200));
        assert_eq!(budget.get_remaining(start + ms(60_000)), ms(1000));
    }

    #[test]
    fn continuous_waiting_is_limited_to_a_tenth_of_elapsed_time() {
        let (start, step) = (Instant::now(), Duration::from_millis(1));
        let mut budget = WaitBudget::new(Duration::from_secs(1));
        for now in (0..100_000).map(|n| start + step * n) {
            if budget.get_remaining(now) >= TIMER_RESOLUTION {
                budget.charge(now, now + step);
            }
        }
        assert!((9.0..=10.1).contains(&budget.total_wait.as_secs_f64()), "{:?}", budget.total_wait);
    }
}
