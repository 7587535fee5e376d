//! The handle that controls and monitors a threaded or stepped job.

use std::fmt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::api::control::{Control, Observer, Phase};
use crate::base::time::deadline_after;
use crate::channel::batch_channel::BatchChannel;
use crate::dead_letter::Record;
use crate::error::run_user_code;
use crate::metrics::TaskMetrics;
use crate::{Error, ErrorKind, JobState, Metrics, Report, StageReport};

/// The sources of one stage's report.
pub(crate) struct StageMetrics {
    pub(super) name: Arc<str>,
    pub(super) inputs: Vec<usize>,
    pub(super) channels: Vec<Arc<BatchChannel>>,
    pub(super) task_metrics: Vec<Arc<TaskMetrics>>,
    pub(super) cores: Vec<Option<usize>>,
}

impl StageMetrics {
    /// Creates the observer that makes the job unhealthy after this stage has lost a tuple.
    fn create_loss_observer(&self) -> Observer {
        let task_metrics = self.task_metrics.clone();
        let observe = move |metrics: &mut Metrics| {
            if let Some(failure) = task_metrics.iter().find_map(|metrics| metrics.get_recent_loss()) {
                metrics.unhealthy(format_args!("it has lost tuples in the last minute; the latest: {failure}"));
            }
        };
        (Arc::clone(&self.name), Box::new(observe))
    }

    fn read(&self, now: Instant) -> StageReport {
        let (name, cores, inputs) = (self.name.to_string(), self.cores.clone(), self.inputs.clone());
        let mut stage = StageReport { name, cores, inputs, ..StageReport::default() };
        self.task_metrics.iter().for_each(|metrics| metrics.add_to(&mut stage, now));
        if !self.inputs.is_empty() {
            stage.acked = stage.received.saturating_sub(stage.failed);
            stage.queued =
                self.channels.iter().map(|channel| channel.sent_count()).sum::<u64>().saturating_sub(stage.received);
        }
        stage
    }
}

/// Controls and monitors a job from any thread. Returned by [`Job::handle`](crate::Job::handle). No method blocks.
#[derive(Clone)]
pub struct JobHandle(Arc<JobShared>);

struct JobShared {
    name: String,
    started: Instant,
    control: Arc<Control>,
    stage_metrics: Vec<StageMetrics>,
}

impl JobHandle {
    pub(super) fn new(name: String, started: Instant, control: Arc<Control>, stage_metrics: Vec<StageMetrics>) -> Self {
        control.observers.lock().extend(stage_metrics.iter().map(StageMetrics::create_loss_observer));
        std::mem::take(&mut *control.start_hooks.lock()).into_iter().for_each(|hook| hook());
        Self(Arc::new(JobShared { name, started, control, stage_metrics }))
    }

    pub(crate) fn control(&self) -> &Control {
        &self.0.control
    }

    /// Stops polling the spouts. Tuples already emitted are still processed, acked and retried.
    ///
    /// A spout call that is in progress completes. Items that an input handle accepts from now on are queued.
    pub fn pause(&self) {
        self.0.control.set_phase(Phase::Paused);
    }

    /// Undoes [`pause`](Self::pause).
    pub fn resume(&self) {
        self.0.control.set_phase(Phase::Running);
    }

    /// Begins a graceful shutdown: stop accepting input, process what was accepted, deliver acks and close the tasks.
    /// The job aborts if that takes longer than `within`.
    pub fn drain(&self, within: Duration) {
        self.0.control.drain(deadline_after(Instant::now(), within));
    }

    /// Begins an immediate shutdown. Pending tuples fail, and [`Job::join`](crate::Job::join) reports their number.
    pub fn abort(&self) {
        self.0.control.abort(Error::new(ErrorKind::Aborted, "the job was aborted"), Instant::now());
    }

    /// Redelivers [dead letters](crate::dead_letter), each to the branch that failed it. A record that was redelivered
    /// before is skipped, also after a restart. One that fails again becomes a new record.
    ///
    /// Returns the rejected records: those for which [`Record::can_redeliver`] is false, or whose origin stage is
    /// missing or has ended.
    #[must_use = "these records were not redelivered"]
    pub fn redeliver(&self, records: impl IntoIterator<Item = Record>) -> Vec<Record> {
        self.0.control.dead_letters.redeliver(records)
    }

    /// Returns whether every task has closed, so that [`Job::join`](crate::Job::join) will not block.
    pub fn is_finished(&self) -> bool {
        self.0.control.shutdown.read(|shutdown| shutdown.ended_at.is_some())
    }

    /// Resolves once the job [is finished](Self::is_finished), for an async host.
    pub async fn finished(&self) {
        self.0.control.shutdown.until(|shutdown| shutdown.ended_at).await;
    }

    /// Returns the current metrics, without pausing the workers.
    pub fn report(&self) -> Report {
        self.report_at(Instant::now())
    }

    pub(crate) fn report_at(&self, now: Instant) -> Report {
        let JobShared { name, started, control, stage_metrics } = &*self.0;
        let (ended, failure) = control.shutdown.read(|shutdown| (shutdown.ended_at, shutdown.failure.clone()));
        let state = match (failure, ended, control.phase()) {
            (Some(reason), ..) => JobState::Failed(reason),
            (_, Some(_), _) => JobState::Finished,
            (.., Phase::Running) => JobState::Running,
            (.., Phase::Paused) => JobState::Paused,
            (.., Phase::Draining | Phase::Aborting) => JobState::Draining,
        };
        let now = ended.unwrap_or(now);
        let mut metrics = Metrics::default();
        for (stage, observe) in &*control.observers.lock() {
            metrics.stage = stage.to_string();
            let observed = run_user_code(stage, || {
                observe(&mut metrics);
                Ok(())
            });
            observed.unwrap_or_else(|_| metrics.unhealthy("its observer panicked"));
        }
        let stages = stage_metrics.iter().map(|stage_metrics| stage_metrics.read(now)).collect();
        let incidents = control.incidents.recent();
        Report { name: name.clone(), state, elapsed: now - *started, stages, incidents, metrics }
    }

    /// Returns the job's final report or error. An error that stopped the job is returned only once.
    pub(crate) fn take_result(&self) -> Result<Report, Error> {
        let (control, report) = (&self.0.control, self.report());
        let lost = control.incidents.first_loss.get().map(|first| {
            let lost: u64 = report.stages.iter().map(|stage| stage.lost).sum();
            let why = "failed with no retry or dead-letter output left";
            Error::new(ErrorKind::Lost, format!("{lost} tuple(s) {why}; the first: {first}"))
        });
        match control.shutdown.update(|shutdown| shutdown.error.take()).or(lost) {
            Some(error) => Err(error.with_report(report)),
            None => Ok(report),
        }
    }
}

impl fmt::Debug for JobHandle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "job `{}` ({:?})", self.0.name, self.0.control.phase())
    }
}
