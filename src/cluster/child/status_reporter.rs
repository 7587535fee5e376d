//! Periodically reports the job's counters to Storm as a metric, and its latest tuple failure as an error.

use std::collections::BTreeMap;
use std::time::{Duration, Instant, SystemTime};

use super::outbox::Outbox;
use super::protocol::Command;
use crate::{JobHandle, Report};

const REPORT_INTERVAL: Duration = Duration::from_secs(1);

pub(super) struct StatusReporter {
    /// The name of the metric that the Java side has registered. Sending any other name kills the worker.
    metric: Option<String>,
    next_report_at: Instant,
    /// The time of the latest failure that has been reported.
    last_failure_at: Option<SystemTime>,
}

impl StatusReporter {
    pub(super) fn new(metric: Option<String>) -> Self {
        Self { metric, next_report_at: Instant::now() + REPORT_INTERVAL, last_failure_at: None }
    }

    /// Queues a report if one is due, and if so schedules the next and returns true.
    ///
    /// `resent` is the number of tuples that a spout's process has resent.
    pub(super) fn report_if_due(
        &mut self,
        job: &JobHandle,
        resent: Option<u64>,
        outbox: &Outbox,
        now: Instant,
    ) -> bool {
        if now < self.next_report_at {
            return false;
        }
        self.next_report_at = now + REPORT_INTERVAL;
        let report = job.report();
        if let Some(latest) = report.incidents.last().filter(|latest| Some(latest.at) != self.last_failure_at) {
            self.last_failure_at = Some(latest.at);
            outbox.push_command(Command::Error { msg: format!("a tuple has failed: {}", latest.failure) });
        }
        if let Some(name) = self.metric.clone() {
            let mut params = collect_metrics(&report);
            params.extend(resent.map(|resent| ("resent".into(), resent as f64)));
            outbox.push_command(Command::Metrics { name, params });
        }
        true
    }
}

fn collect_metrics(report: &Report) -> BTreeMap<String, f64> {
    let mut values = BTreeMap::new();
    for stage in &report.stages {
        let counts = [
            ("received", stage.received),
            ("emitted", stage.emitted),
            ("acked", stage.acked),
            ("failed", stage.failed),
            ("replayed", stage.replayed),
            ("lost", stage.lost),
            ("pending", stage.pending),
            ("queued", stage.queued),
        ];
        values.extend(counts.map(|(counter, count)| (format!("{}.{counter}", stage.name), count as f64)));
    }
    for sample in report.metrics.samples() {
        let mut name = format!("{}.{}", sample.stage, sample.name);
        name.extend(sample.labels.iter().flat_map(|(_, value)| [".", value]));
        values.insert(name, sample.value);
    }
    values
}
