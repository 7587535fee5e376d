//! How often, and how soon, a failed tuple is retried.

use std::time::Duration;

use super::backoff::Backoff;

const DEFAULT_RETRIES: u32 = 10;

/// The retry limit, backoff and buffer for failed tuples. See [`Stream::retry`](crate::Stream::retry).
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct RetryPolicy {
    /// The retry limit. `None` selects `DEFAULT_RETRIES`, which attempts during an outage do not count towards.
    pub(crate) retries: Option<u32>,
    backoff: Backoff,
    pub(crate) buffer: Option<usize>,
}

impl Default for RetryPolicy {
    fn default() -> Self {
        Self { retries: None, backoff: Backoff::new(Duration::from_millis(10), Duration::from_secs(5)), buffer: None }
    }
}

impl RetryPolicy {
    /// Sets the maximum number of retries, including those during an outage. Default: 10, excluding those in an outage.
    pub fn retries(self, retries: u32) -> Self {
        Self { retries: Some(retries), ..self }
    }

    /// The delay before the first retry, which doubles for each further one up to `longest`. Default: 10 ms and 5 s.
    pub fn backoff(self, first: Duration, longest: Duration) -> Self {
        Self { backoff: Backoff::new(first, longest), ..self }
    }

    /// Acks each tuple on arrival, and keeps up to `capacity` undelivered ones before it applies back-pressure. An
    /// outage downstream of the retry point then does not stall other branches. Default: no buffer.
    ///
    /// The buffer is in memory. With a state directory, a checkpoint completes only once every tuple that was buffered
    /// before its barrier has left the buffer.
    pub fn buffer(self, capacity: usize) -> Self {
        Self { buffer: Some(capacity.max(1)), ..self }
    }

    pub(crate) fn get_limit(&self) -> u32 {
        self.retries.unwrap_or(DEFAULT_RETRIES)
    }

    /// The delay after failed attempt number `attempt`, counted from 1.
    pub(crate) fn get_backoff(&self, attempt: u32) -> Duration {
        self.backoff.get_delay(attempt)
    }
}
