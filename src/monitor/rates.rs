//! A job's rates between two reports, and the detection of its bottleneck.

use std::time::Duration;

use crate::{Latency, Report, StageReport};

/// The minimum period over which rates are computed, however often the page is requested.
const MIN_RATE_PERIOD: Duration = Duration::from_millis(900);

/// A stage that is blocked for more than this fraction of the time is under backpressure.
const BACKPRESSURED_RATIO: f64 = 0.2;

/// A stage that is busy for more than this fraction of the time is saturated.
const SATURATED_RATIO: f64 = 0.8;

/// The last two sampled reports.
pub(super) struct ReportWindow {
    previous: Report,
    latest: Report,
}

impl ReportWindow {
    pub(super) fn new(report: Report) -> Self {
        Self { previous: report.clone(), latest: report }
    }

    pub(super) fn advance(&mut self, report: Report) -> Rates {
        if report.elapsed >= self.latest.elapsed + MIN_RATE_PERIOD {
            self.previous = std::mem::replace(&mut self.latest, report.clone());
        }
        Rates::between(&self.previous, report)
    }
}

pub(super) struct Rates {
    pub(super) report: Report,
    pub(super) period: Duration,
    pub(super) stages: Vec<StageRates>,
}

pub(super) struct StageRates {
    /// Tuples per second.
    pub(super) received: f64,
    pub(super) emitted: f64,
    /// Fractions of a task's time.
    pub(super) busy: f64,
    pub(super) blocked: f64,
    pub(super) latency: Latency,
}

impl Rates {
    fn between(earlier: &Report, report: Report) -> Self {
        let period = report.elapsed.saturating_sub(earlier.elapsed);
        let seconds = period.as_secs_f64().max(1e-9);
        let rates = |(previous, now): (&StageReport, &StageReport)| {
            let ratio = |time: Duration| (time.as_secs_f64() / seconds / now.cores.len() as f64).min(1.0);
            StageRates {
                received: (now.received - previous.received) as f64 / seconds,
                emitted: (now.emitted - previous.emitted) as f64 / seconds,
                busy: ratio(now.busy - previous.busy),
                blocked: ratio(now.blocked.saturating_sub(previous.blocked)),
                latency: now.latency.since(&previous.latency),
            }
        };
        Self { period, stages: earlier.stages.iter().zip(&report.stages).map(rates).collect(), report }
    }

    /// Returns the index of the stage that limits the job's throughput, if any does.
    pub(super) fn find_bottleneck(&self) -> Option<usize> {
        let is_backpressured = |index: usize| self.stages[index].blocked > BACKPRESSURED_RATIO;
        // The stage at which backpressure originates. It may look idle, as when it waits for a slow client.
        let causes_backpressure = |index: usize| {
            let stage = &self.report.stages[index];
            !is_backpressured(index) && stage.queued > 0 && stage.inputs.iter().copied().any(is_backpressured)
        };
        let get_score = |index: &usize| self.stages[*index].busy + f64::from(causes_backpressure(*index));
        let worst = (0..self.stages.len()).max_by(|a, b| get_score(a).total_cmp(&get_score(b)))?;
        // A spout at its max pending limit is slowed by the busiest stage, although no channel is full.
        let is_limited = get_score(&worst) > SATURATED_RATIO
            || (0..self.stages.len()).any(is_backpressured) && get_score(&worst) > BACKPRESSURED_RATIO;
        is_limited.then_some(worst)
    }
}
