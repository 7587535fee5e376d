//! The metrics and health problems of the checkpoint coordinator.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::{Context, Counter, Error, Gauge, Metrics};

/// A checkpoint round that has lasted this long makes the job unhealthy.
const OVERDUE_AFTER: Duration = Duration::from_secs(60);

pub(super) struct CheckpointMetrics {
    written: Counter,
    failed: Counter,
    postponed: Counter,
    bytes: Gauge,
    duration: Gauge,
    pause: Gauge,
    status: Arc<Mutex<CheckpointStatus>>,
}

/// The values from which each report derives the checkpoint's age and the health problems.
#[derive(Default)]
struct CheckpointStatus {
    /// The error of the latest round, if it failed.
    failure: Option<String>,
    /// The error from appending dead letters to their files, if the latest attempt failed.
    append_failure: Option<String>,
    started_at: Option<Instant>,
    committed_at: Option<Instant>,
}

impl CheckpointMetrics {
    pub(super) fn new(cx: &Context) -> Self {
        let metrics = Self {
            written: cx.counter("checkpoints", "Checkpoints written to disk."),
            failed: cx.counter("checkpoint_failures", "Checkpoints that failed."),
            postponed: cx.counter("checkpoints_put_off", "Checkpoints postponed until retries had settled."),
            bytes: cx.gauge("checkpoint_bytes", "The size of the last checkpoint."),
            duration: cx.gauge("checkpoint_seconds", "The total duration of the last checkpoint."),
            pause: cx.gauge("checkpoint_pause_seconds", "The longest pause of a task for the last checkpoint."),
            status: Arc::default(),
        };
        let status = metrics.status.clone();
        cx.observe(move |metrics| status.lock().publish(metrics));
        metrics
    }

    /// Sets the start time of the round in progress, or `None` if there is no such round.
    pub(super) fn set_started_at(&self, started_at: Option<Instant>) {
        self.status.lock().started_at = started_at;
    }

    /// Records a round's `result`: the checkpoint's size, `None` if it was postponed, or an error.
    pub(super) fn record(
        &self,
        result: &Result<Option<u64>, Error>,
        now: Instant,
        duration: Duration,
        pause: Duration,
    ) {
        let mut status = self.status.lock();
        status.started_at = None;
        match result {
            Ok(Some(bytes)) => {
                (status.failure, status.committed_at) = (None, Some(now));
                self.bytes.set(*bytes as f64);
                self.duration.set(duration.as_secs_f64());
                self.pause.set(pause.as_secs_f64());
                self.written.add(1);
            }
            Ok(None) => self.postponed.add(1),
            Err(error) => {
                self.failed.add(1);
                if status.failure.replace(error.to_string()).is_none() {
                    log::error!("a checkpoint failed, and will be tried again: {error}");
                }
            }
        }
    }

    /// Records the result of appending dead letters to their files. Only the first of consecutive failures is logged.
    pub(super) fn record_append(&self, failure: Option<Error>) {
        let failure = failure.map(|error| format!("dead letters stay in the checkpoint for now: {error}"));
        let previous = std::mem::replace(&mut self.status.lock().append_failure, failure.clone());
        if let (None, Some(failure)) = (previous, failure) {
            log::error!("{failure}");
        }
    }
}

impl CheckpointStatus {
    fn publish(&self, metrics: &mut Metrics) {
        if let Some(committed_at) = self.committed_at {
            let age = committed_at.elapsed().as_secs_f64();
            metrics.gauge("checkpoint_age_seconds", "Time since the last checkpoint.", &[], age);
        }
        if let Some(failure) = &self.failure {
            metrics.unhealthy(format_args!("the latest checkpoint failed: {failure}"));
        }
        self.append_failure.iter().for_each(|failure| metrics.unhealthy(failure));
        if self.started_at.is_some_and(|started_at| started_at.elapsed() >= OVERDUE_AFTER) {
            metrics.unhealthy(format_args!("a checkpoint has waited over {OVERDUE_AFTER:?} for a stage"));
        }
    }
}
