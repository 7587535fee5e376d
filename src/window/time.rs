//! Event time and processing time, the watermark settings, and the range of timestamps in which arithmetic cannot
//! overflow.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use crate::Watermark;

/// The initial watermark.
pub(super) const MIN_TIMESTAMP: i64 = i64::MIN;

pub(super) const INITIAL_WATERMARK: Watermark = Watermark { at: MIN_TIMESTAMP, quiet: false };

/// The final watermark, at the end of input. As a due time, it means that nothing is scheduled.
pub(super) const MAX_TIMESTAMP: i64 = i64::MAX;

/// The lowest valid event timestamp, about 146 million years ago. Subtracting a result of [`to_millis`] from it cannot
/// overflow.
pub(super) const MIN_EVENT_TIME: i64 = -(1 << 62);

/// About 36,000 years. Longer durations are clamped to it.
const MAX_DURATION_MILLIS: u128 = 1 << 50;

/// Converts `duration` to whole milliseconds, rounded up and clamped to [`MAX_DURATION_MILLIS`].
pub(super) fn to_millis(duration: Duration) -> i64 {
    duration.as_nanos().div_ceil(1_000_000).min(MAX_DURATION_MILLIS) as i64
}

/// Clamps the watermark `at`, which any spout or bolt can emit, so that adding a duration cannot overflow.
pub(super) fn clamp_watermark(at: i64) -> i64 {
    if at < MIN_EVENT_TIME { MIN_TIMESTAMP } else { at.min(-MIN_EVENT_TIME) }
}

/// When an event happened: epoch milliseconds as an `i64` or a `u64`, or a `SystemTime`.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a timestamp",
    note = "return milliseconds since the Unix epoch as an `i64` or a `u64`, or a `SystemTime`"
)]
pub trait Timestamp {
    /// Milliseconds since the Unix epoch.
    fn epoch_millis(self) -> i64;
}

impl Timestamp for i64 {
    #[inline]
    fn epoch_millis(self) -> i64 {
        self
    }
}

impl Timestamp for u64 {
    #[inline]
    fn epoch_millis(self) -> i64 {
        self.try_into().unwrap_or(i64::MAX)
    }
}

impl Timestamp for SystemTime {
    fn epoch_millis(self) -> i64 {
        match self.duration_since(UNIX_EPOCH) {
            Ok(after) => after.as_millis().try_into().unwrap_or(i64::MAX),
            Err(before) => -to_millis(before.duration()),
        }
    }
}

/// Extracts an event's timestamp: [`ProcessingTime`] or [`EventTime`].
pub trait TimeOf<T>: Clone + Send + 'static {
    /// Whether events carry their own time.
    #[doc(hidden)]
    const IS_EVENT_TIME: bool;

    /// The time that `event` carries.
    #[doc(hidden)]
    fn time(&self, event: &T) -> Option<i64>;
}

/// An event's timestamp is its arrival time on the wall clock. No event is late.
#[derive(Clone, Copy, Debug)]
pub struct ProcessingTime;

impl<T> TimeOf<T> for ProcessingTime {
    const IS_EVENT_TIME: bool = false;

    #[inline]
    fn time(&self, _: &T) -> Option<i64> {
        None
    }
}

/// The timestamp extractor that [`Events::event_time`](super::Events::event_time) sets.
#[derive(Clone)]
pub struct EventTime<F>(pub(super) F);

impl<T, S: Timestamp, F: Fn(&T) -> S + Clone + Send + 'static> TimeOf<T> for EventTime<F> {
    const IS_EVENT_TIME: bool = true;

    #[inline]
    fn time(&self, event: &T) -> Option<i64> {
        Some((self.0)(event).epoch_millis())
    }
}

/// The settings for generating watermarks.
#[derive(Clone, Copy, Debug)]
pub(super) struct WatermarkStrategy {
    pub(super) lag: Duration,
    pub(super) quiet_after: Option<Duration>,
    pub(super) absurd_after: Duration,
    /// Whether to use upstream watermarks instead of generating them.
    pub(super) follows_upstream: bool,
    /// The interval between watermarks while all input is idle and no window or timer is due.
    pub(super) heartbeat: Duration,
    /// Whether the watermark waits for the tuples that upstream spouts and windows still have in flight. False on a
    /// cluster, where events stay pending until their windows close.
    pub(super) reads_progress: bool,
}

impl WatermarkStrategy {
    const SECOND: Duration = Duration::from_secs(1);

    /// The time without an event after which an input no longer holds back the watermark.
    pub(super) fn get_idle_timeout(&self) -> Duration {
        self.quiet_after.unwrap_or(Self::SECOND)
    }

    /// The time without an event on any input after which the watermark advances with the wall clock. By default it is
    /// the lag, clamped to between 50 ms and 1 s, so that the wait adds little latency.
    pub(super) fn get_inactivity_timeout(&self) -> Duration {
        self.quiet_after.unwrap_or(self.lag.clamp(Duration::from_millis(50), Self::SECOND))
    }
}

impl Default for WatermarkStrategy {
    fn default() -> Self {
        Self {
            lag: Self::SECOND,
            quiet_after: None,
            absurd_after: Duration::from_secs(600),
            follows_upstream: false,
            heartbeat: Self::SECOND,
            reads_progress: true,
        }
    }
}

opaque_debug!(EventTime<F>);
