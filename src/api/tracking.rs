//! The limits and retry settings of a tracked spout.

use std::time::Duration;

use crate::RetryPolicy;
use crate::base::copier::Copier;

/// The limits on a tracked spout's tuples.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tracking {
    /// The maximum number of pending tuples for each task. Default: 16,384.
    pub max_pending: usize,
    /// The message timeout for one attempt; `None` disables it. Default: 30 s.
    ///
    /// A tuple that exceeds it fails, unless a retry could duplicate a tuple that is still in the job: if a stateful
    /// stage is downstream, or if the spout has retries and the tuple is queued or executing. It then stays pending,
    /// [`on_timeout`](crate::Spout::on_timeout) is called, and the job is unhealthy until the tuple is acked or fails.
    pub timeout: Option<Duration>,
}

impl Default for Tracking {
    fn default() -> Self {
        Self { max_pending: 16_384, timeout: Some(Duration::from_secs(30)) }
    }
}

/// The retry settings of a spout.
pub(crate) struct Retry<T> {
    pub(crate) policy: RetryPolicy,
    /// `None` if copies come from [`Spout::reload`](crate::Spout::reload).
    pub(crate) copier: Option<Copier<T>>,
    /// The limits to use if the spout declared none, as when a wrapper does not forward `Spout::tracking`.
    pub(crate) tracking: Tracking,
}

impl<T> Clone for Retry<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Retry<T> {}
