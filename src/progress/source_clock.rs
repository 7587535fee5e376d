//! The clock on which a spout task's idleness is measured. Its reading, the *source time*, pauses during a *stall*:
//! while the source has undelivered work.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::{Origin, ProgressMarks, ProgressToken};
use crate::Watermark;
use crate::base::time::deadline_after;

/// The maximum that one stall (a period with undelivered work) adds to the source time. It is above zero so that a
/// saturated source still becomes idle for an operator behind a filter that drops all its tuples. It is small so that
/// one long stall, such as a slow `fsync`, adds almost nothing.
const MAX_TIME_PER_STALL: Duration = Duration::from_millis(25);

pub(crate) struct SourceClock {
    origin: Arc<Origin>,
    marks: ProgressMarks,
    /// When `marks.source_time` was last advanced.
    sampled_at: Option<Instant>,
    /// Whether the source has had undelivered work since `sampled_at`.
    is_stalled: bool,
    has_arrival_times: bool,
}

impl SourceClock {
    pub(crate) fn new(origin: Arc<Origin>) -> Self {
        Self { origin, marks: ProgressMarks::INITIAL, sampled_at: None, is_stalled: false, has_arrival_times: false }
    }

    pub(crate) fn get_origin(&self) -> &Arc<Origin> {
        &self.origin
    }

    pub(crate) fn has_arrival_times(&self) -> bool {
        self.has_arrival_times
    }

    /// Issues the token of a batch that the spout has just emitted.
    pub(crate) fn issue_token(&mut self, arrival_time: Option<i64>, now: Instant) -> ProgressToken {
        self.advance(now);
        self.has_arrival_times |= arrival_time.is_some();
        if arrival_time.is_some() || !self.has_arrival_times {
            self.marks.min_arrival_time = arrival_time.unwrap_or(i64::MAX);
        }
        self.origin.issue_token(Some(self.marks), arrival_time, now)
    }

    /// Records the results of a call to the spout. `watermark` is published with the next token, or at the end of the
    /// turn.
    pub(crate) fn record_call(&mut self, has_arrival_times: bool, watermark: Option<Watermark>) {
        self.has_arrival_times |= has_arrival_times;
        self.marks.watermark = watermark.or(self.marks.watermark);
    }

    /// Lets the source time advance on its own during a spout call that blocks until the source has data.
    pub(crate) fn begin_blocking_call(&mut self, now: Instant) {
        self.advance(now);
        self.origin.publish(self.marks);
        self.origin.start_free_running(now);
    }

    /// Ends a turn that left the source with undelivered work.
    pub(crate) fn record_stall(&mut self) {
        self.is_stalled = true;
    }

    /// Ends a turn that left the source with no undelivered work, as of `wall_time` in epoch milliseconds. Returns the
    /// time at which the task must run again for `Origin::set_alarm`, if an alarm is set.
    pub(crate) fn record_caught_up(&mut self, wall_time: Option<i64>, now: Instant) -> Option<Instant> {
        self.advance(now);
        self.marks.min_arrival_time = wall_time.unwrap_or(i64::MAX);
        self.origin.publish(self.marks).map(|delay| deadline_after(now, delay))
    }

    fn advance(&mut self, now: Instant) {
        let elapsed = self.sampled_at.replace(now).map_or(Duration::ZERO, |sampled_at| now - sampled_at);
        let was_stalled = std::mem::take(&mut self.is_stalled);
        self.marks.source_time += if was_stalled { elapsed.min(MAX_TIME_PER_STALL) } else { elapsed };
    }
}
