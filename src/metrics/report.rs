//! A point-in-time report of a job's state and metrics.

use std::fmt;
use std::time::{Duration, SystemTime};

use hdrhistogram::Histogram;

use super::Metrics;
use crate::Failure;

/// A job's state and cumulative metrics. `Display` prints a table.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Report {
    /// The topology's name.
    pub name: String,
    /// The job's lifecycle state.
    pub state: JobState,
    /// How long the job has run.
    pub elapsed: Duration,
    /// Every stage, in the order it was added.
    pub stages: Vec<StageReport>,
    /// The last 32 tuple failures, oldest first.
    pub incidents: Vec<Incident>,
    /// The metrics that connectors and user code publish through [`Context::observe`](crate::Context::observe).
    pub metrics: Metrics,
}

/// A job's lifecycle state.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum JobState {
    /// The spouts are being polled.
    Running,
    /// The spouts are not polled until the job is resumed.
    Paused,
    /// The job accepts no new input, and is processing what it has accepted.
    Draining,
    /// The job has ended, and no stage failed.
    Finished,
    /// The job has stopped or is stopping because of the error, panic or abort that the string describes.
    Failed(String),
}

impl JobState {
    /// Returns the state as one lower-case word.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Running => "running",
            Self::Paused => "paused",
            Self::Draining => "draining",
            Self::Finished => "finished",
            Self::Failed(_) => "failed",
        }
    }
}

/// A tuple failure with its timestamp.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Incident {
    /// The wall-clock time of the failure.
    pub at: SystemTime,
    /// The cause of the failure.
    pub failure: Failure,
}

/// One stage's metrics, summed over its tasks.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct StageReport {
    /// The stage's name.
    pub name: String,
    /// The core of each task, or `None` where its thread is not pinned.
    pub cores: Vec<Option<usize>>,
    /// The stages that feed this one, as indexes into [`Report::stages`]. A spout has none.
    pub inputs: Vec<usize>,
    /// Tuples that a bolt has received.
    pub received: u64,
    /// Tuples emitted. A spout's retries are not counted again.
    pub emitted: u64,
    /// A tracked spout's tuples that were fully processed, or a bolt's inputs that it did not fail.
    pub acked: u64,
    /// Failed attempts, whether or not they were retried.
    pub failed: u64,
    /// A spout's attempts that exceeded the message timeout.
    pub timed_out: u64,
    /// Retries: attempts after the first.
    pub replayed: u64,
    /// Tuples that became dead letters.
    pub dead_letters: u64,
    /// Failed tuples that were not retried, dead-lettered or reported to a sender. If any, `Job::join` returns an
    /// error.
    pub lost: u64,
    /// A tracked spout's tuples that are neither acked nor failed yet.
    pub pending: u64,
    /// Tuples queued for this stage. After an abort, those that it never processed.
    pub queued: u64,
    /// The number of turns that the tasks have run. It does not increase while the stage is idle.
    pub turns: u64,
    /// Time spent in turns.
    pub busy: Duration,
    /// Time spent blocked by downstream back-pressure.
    pub blocked: Duration,
    /// The longest turn. A value far above 100 µs indicates blocking code.
    pub longest_turn: Duration,
    /// For a tracked spout, the time from emit to ack. Otherwise the time spent on a tuple, averaged within each turn.
    pub latency: Latency,
}

impl StageReport {
    pub(crate) fn add(&mut self, task: &Self) {
        self.received += task.received;
        self.emitted += task.emitted;
        self.acked += task.acked;
        self.failed += task.failed;
        self.timed_out += task.timed_out;
        self.replayed += task.replayed;
        self.dead_letters += task.dead_letters;
        self.lost += task.lost;
        self.pending += task.pending;
        self.queued += task.queued;
        self.turns += task.turns;
        self.busy += task.busy;
        self.blocked += task.blocked;
        self.longest_turn = self.longest_turn.max(task.longest_turn);
        self.latency.0 += &task.latency.0;
    }
}

impl Report {
    /// Returns the report of the stage called `name`.
    pub fn stage(&self, name: &str) -> Option<&StageReport> {
        self.stages.iter().find(|stage| stage.name == name)
    }

    /// Returns the reasons why the job is unhealthy: it has failed, it is losing or delaying data, or a connector
    /// [reports a problem](Metrics::unhealthy). The list is empty for a healthy job.
    pub fn problems(&self) -> Vec<&str> {
        let failure = if let JobState::Failed(reason) = &self.state { Some(reason) } else { None };
        failure.into_iter().chain(self.metrics.problems()).map(String::as_str).collect()
    }

    /// Returns whether there are no [problems](Self::problems).
    pub fn is_healthy(&self) -> bool {
        self.problems().is_empty()
    }

    /// Returns whether the job is healthy and accepting input.
    pub fn is_ready(&self) -> bool {
        self.state == JobState::Running && self.is_healthy()
    }

    /// Returns the numbers of unprocessed tuples, as a suffix for an abort's error message.
    pub(crate) fn describe_unfinished(&self) -> String {
        let counts = self.stages.iter().flat_map(|stage| {
            let retried = stage.replayed + stage.dead_letters;
            let failed = if stage.inputs.is_empty() { stage.failed.saturating_sub(retried) } else { 0 };
            let counts = [(stage.queued, "still queued for"), (failed + stage.pending, "not acked to")];
            counts.into_iter().filter(|(n, _)| *n > 0).map(|(n, what)| format!("{n} {what} `{}`", stage.name))
        });
        match counts.collect::<Vec<_>>() {
            none if none.is_empty() => "; no unprocessed tuples".into(),
            some => format!("; unprocessed tuples: {}", some.join(", ")),
        }
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let width = self.stages.iter().map(|stage| stage.name.chars().count()).fold(5, usize::max);
        write!(f, "{:width$} tasks", "stage")?;
        for column in ["in", "out", "acked", "failed", "p50", "p99", "max turn"] {
            write!(f, " {column:>10}")?;
        }
        for stage in &self.stages {
            write!(f, "\n{:width$} {:5}", stage.name, stage.cores.len())?;
            for count in [stage.received, stage.emitted, stage.acked, stage.failed] {
                write!(f, " {count:10}")?;
            }
            for time in [stage.latency.percentile(50.0), stage.latency.percentile(99.0), stage.longest_turn] {
                write!(f, " {time:>10.1?}")?;
            }
        }
        Ok(())
    }
}

/// A histogram of durations from 1 ns to one hour, with 1% precision.
#[derive(Clone)]
pub struct Latency(Histogram<u64>);

impl Latency {
    /// Returns the latency at `percent`, as in `percentile(99.9)`, or zero if the histogram is empty.
    pub fn percentile(&self, percent: f64) -> Duration {
        Duration::from_nanos(self.0.value_at_percentile(percent))
    }

    /// Returns the number of recorded tuples.
    pub fn count(&self) -> u64 {
        self.0.len()
    }

    /// Returns the number of tuples whose latency was at most `time`.
    pub fn count_within(&self, time: Duration) -> u64 {
        self.0.count_between(0, time.as_nanos().try_into().unwrap_or(u64::MAX))
    }

    /// Returns the mean, or zero if the histogram is empty.
    pub fn mean(&self) -> Duration {
        Duration::from_secs_f64(self.0.mean() / 1e9)
    }

    /// Returns the samples recorded since `earlier`, or all samples if `earlier` is not a prior state of this
    /// histogram.
    pub fn since(&self, earlier: &Self) -> Self {
        let mut recent = self.clone();
        if recent.0.subtract(&earlier.0).is_ok() { recent } else { self.clone() }
    }

    pub(crate) fn record(&mut self, each: Duration, tuples: u64) {
        self.0.saturating_record_n(each.as_nanos() as u64, tuples);
    }

    /// Records `tuples` samples that each have an equal share of `total`.
    pub(crate) fn record_shared(&mut self, total: Duration, tuples: u64) {
        if tuples > 0 {
            self.0.saturating_record_n((total.as_nanos() as u64).div_ceil(tuples), tuples);
        }
    }
}

impl Default for Latency {
    fn default() -> Self {
        Self(Histogram::new_with_max(3_600_000_000_000, 2).expect("these bounds are valid"))
    }
}

impl fmt::Debug for Latency {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [p50, p99, max] = [50.0, 99.0, 100.0].map(|percent| self.percentile(percent));
        write!(f, "p50 {p50:.1?}, p99 {p99:.1?}, max {max:.1?}")
    }
}
