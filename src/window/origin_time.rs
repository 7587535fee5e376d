//! The watermark and the idleness of one *origin*: an upstream spout task or window task. Both are computed from the
//! origin's *delivered prefix*: its batches up to the first that is still in flight. Idleness is measured in *source
//! time*, the origin's own clock, which pauses while the origin has undelivered work. See `crate::progress`.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::time::{MAX_TIMESTAMP, MIN_TIMESTAMP, WatermarkStrategy, clamp_watermark, to_millis};
use crate::progress::{DeliveredPrefix, Origin, ProgressToken};

/// How recently an input has had an event.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Activity {
    Active,
    /// No event for the inactivity timeout. The input still holds back the watermark, but if no input is `Active`, the
    /// watermark advances with the wall clock.
    Inactive,
    /// No event for the idle timeout. The input does not hold back the watermark.
    Idle,
    Ended,
}

/// Summarizes the events of a batch that is not yet in the delivered prefix.
struct SeenBatch {
    latest_timestamp: i64,
    source_time: Duration,
}

pub(super) struct OriginTime {
    pub(super) origin: Arc<Origin>,
    /// The origin's watermark, as of the last [`refresh`](Self::refresh).
    pub(super) reached: i64,
    pub(super) activity: Activity,
    strategy: WatermarkStrategy,
    prefix: DeliveredPrefix,
    /// The batches that have had events and are not yet in `prefix`, by sequence number.
    unconfirmed: BTreeMap<u64, SeenBatch>,
    latest_timestamp: i64,
    /// The source time of the last batch in the delivered prefix that had an event.
    last_event_at: Duration,
    /// The source time at which the operator last had an event from any origin. The source time since then is the
    /// *drift*: how far the watermark may advance while no input is active.
    drift_from: Duration,
}

impl OriginTime {
    pub(super) fn new(origin: Arc<Origin>, strategy: WatermarkStrategy) -> Self {
        Self {
            origin,
            reached: MIN_TIMESTAMP,
            activity: Activity::Active,
            strategy,
            prefix: DeliveredPrefix::INITIAL,
            unconfirmed: BTreeMap::new(),
            latest_timestamp: MIN_TIMESTAMP,
            last_event_at: Duration::ZERO,
            drift_from: Duration::ZERO,
        }
    }

    pub(super) fn record(&mut self, token: &ProgressToken, latest_timestamp: i64) {
        let seen = self
            .unconfirmed
            .entry(token.sequence)
            .or_insert(SeenBatch { latest_timestamp, source_time: token.source_time });
        seen.latest_timestamp = seen.latest_timestamp.max(latest_timestamp);
    }

    /// Reads the origin's delivered prefix, and updates `reached` and `activity`. Returns whether the prefix has gained
    /// events since the last call.
    pub(super) fn refresh(&mut self, wall_time: i64, now: Instant) -> bool {
        self.prefix = self.origin.get_delivered_prefix(now);
        let mut has_events = false;
        while let Some(first) = self.unconfirmed.first_entry().filter(|first| *first.key() < self.prefix.next_sequence)
        {
            let SeenBatch { latest_timestamp, source_time } = first.remove();
            (self.latest_timestamp, self.last_event_at) = (self.latest_timestamp.max(latest_timestamp), source_time);
            has_events = true;
        }
        let declared = self.prefix.marks.watermark;
        self.reached = match declared {
            Some(watermark) => clamp_watermark(watermark.at),
            // Cap at the wall clock, so that a sender with a fast clock does not make other events late.
            None => self.latest_timestamp.min(wall_time).saturating_sub(to_millis(self.strategy.lag)),
        };
        self.activity = match self.prefix.marks.source_time.saturating_sub(self.last_event_at) {
            _ if self.prefix.has_ended => Activity::Ended,
            _ if !self.unconfirmed.is_empty() => Activity::Active,
            // A spout that emits watermarks also declares its own idleness.
            _ if declared.is_some() => {
                declared.filter(|watermark| watermark.quiet).map_or(Activity::Active, |_| Activity::Idle)
            }
            inactive_time if !self.prefix.can_be_idle || inactive_time < self.strategy.get_inactivity_timeout() => {
                Activity::Active
            }
            inactive_time if inactive_time < self.strategy.get_idle_timeout() => Activity::Inactive,
            _ => Activity::Idle,
        };
        has_events
    }

    /// Returns a lower bound on the arrival times of the origin's undelivered tuples.
    pub(super) fn get_min_arrival_time(&self) -> i64 {
        if self.prefix.has_ended { MAX_TIMESTAMP } else { self.prefix.marks.min_arrival_time }
    }

    pub(super) fn reset_drift(&mut self) {
        self.drift_from = self.prefix.marks.source_time;
    }

    /// The source time since [`reset_drift`](Self::reset_drift), unless the origin has ended.
    pub(super) fn get_drift(&self) -> Option<Duration> {
        (!self.prefix.has_ended).then(|| self.prefix.marks.source_time.saturating_sub(self.drift_from))
    }

    /// Asks the origin for a wake-up when its `activity` would change, or `get_drift` would reach `drift`. If the
    /// origin cannot send one, as during a blocking call, returns the delay for a timer that the caller must set.
    pub(super) fn request_wake(&self, drift: Option<Duration>) -> Option<Duration> {
        let can_change = self.prefix.can_be_idle && self.prefix.marks.watermark.is_none();
        let thresholds = [self.strategy.get_inactivity_timeout(), self.strategy.get_idle_timeout()]
            .into_iter()
            .filter(|_| can_change);
        let targets = thresholds.map(|threshold| self.last_event_at.saturating_add(threshold));
        let source_time = self.prefix.marks.source_time;
        let targets = targets.chain(drift.map(|drift| self.drift_from.saturating_add(drift)));
        let target = targets.filter(|&target| target > source_time && !self.prefix.has_ended).min()?;
        self.origin.set_alarm(target);
        self.prefix.is_free_running.then(|| target - source_time)
    }

    /// Asks the origin to publish its source time and minimum arrival time as soon as it has no undelivered work.
    pub(super) fn request_refresh(&self) {
        self.origin.set_alarm(Duration::ZERO);
    }
}
