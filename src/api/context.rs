//! The runtime context of one spout or bolt task.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Wake, Waker};
use std::time::{Duration, Instant};

use crate::ack::FailureHandler;
use crate::api::control::{Control, Phase};
use crate::api::placement::Placement;
use crate::base::dataflow::Downstream;
use crate::checkpoint::CheckpointHandle;
use crate::dead_letter::Mailbox;
use crate::metrics::TaskMetrics;
use crate::progress::Origin;
use crate::storage::{Directory, Restored};
use crate::sync::notifier::TaskNotifier;
use crate::{Counter, Gauge, Metrics, Pin};

/// A task's identity and its access to the job's services, passed to `open` and `close`.
pub struct Context {
    pub(crate) index: usize,
    pub(crate) count: usize,
    pub(crate) tick: Option<Duration>,
    /// The value of [`Config::outage_timeout`](crate::Config::outage_timeout).
    pub(crate) outage_timeout: Duration,
    /// The value of [`Config::idempotency_keys`](crate::Config::idempotency_keys).
    pub(crate) idempotency_keys: usize,
    pub(crate) notifier: Arc<TaskNotifier>,
    pub(crate) metrics: Arc<TaskMetrics>,
    pub(crate) failures: Arc<FailureHandler>,
    pub(crate) control: Arc<Control>,
    pub(crate) placement: Arc<Placement>,
    /// `directory` and `checkpoint_handle` are set if the job has a state directory. The coordinator has no handle.
    pub(crate) directory: Option<Arc<Directory>>,
    pub(crate) checkpoint_handle: Option<CheckpointHandle>,
    /// Whether the task's bolt is itself a feed that a state directory makes durable, and not a wrapper around one.
    #[cfg_attr(not(feature = "http"), allow(dead_code))]
    pub(crate) is_feed_stage: bool,
    /// The properties of the stages downstream of this one.
    pub(crate) downstream: Downstream,
    /// The origins (spout and window tasks) whose tuples can reach this task. Empty if no stage reads progress tokens.
    pub(crate) input_origins: Vec<Arc<Origin>>,
    /// This task's own origin. Set if the task issues progress tokens that a downstream stage reads.
    pub(crate) origin: Option<Arc<Origin>>,
    pub(crate) mailbox: Arc<Mailbox>,
    pub(crate) external_waker: Arc<ExternalWaker>,
    /// Whether the task is still registered as a producer of the dead-letter stream.
    pub(crate) is_producer: AtomicBool,
}

/// Notifies a task, and records that the notification came from user code and not from the engine.
pub(crate) struct ExternalWaker {
    notifier: Arc<TaskNotifier>,
    was_woken: AtomicBool,
}

impl ExternalWaker {
    pub(crate) fn new(notifier: Arc<TaskNotifier>) -> Arc<Self> {
        Arc::new(Self { notifier, was_woken: false.into() })
    }
}

impl Wake for ExternalWaker {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        self.was_woken.store(true, Ordering::Relaxed);
        self.notifier.notify();
    }
}

impl Context {
    /// Returns the stage's name.
    pub fn stage(&self) -> &str {
        &self.metrics.stage
    }

    /// Returns this task's index within its stage, from 0.
    pub fn task_index(&self) -> usize {
        self.index
    }

    /// Returns the number of tasks in the stage.
    pub fn task_count(&self) -> usize {
        self.count
    }

    /// Schedules a call to [`Bolt::tick`](crate::Bolt::tick) every `period`. By default there are no ticks.
    ///
    /// A spout schedules its next call with [`Next::At`](crate::Next::At) instead.
    pub fn tick_every(&mut self, period: Duration) {
        self.tick = Some(period);
    }

    /// Returns a waker that schedules a turn of this task from any thread.
    pub fn waker(&self) -> Waker {
        if self.is_durable() { self.external_waker.clone().into() } else { self.notifier.clone().into() }
    }

    /// Returns whether [`waker`](Self::waker) was woken since the last call. Always `false` without a state directory.
    pub(crate) fn take_external_wake(&self) -> bool {
        let was_woken = &self.external_waker.was_woken;
        was_woken.load(Ordering::Relaxed) && was_woken.swap(false, Ordering::Relaxed)
    }

    /// Returns whether a stateful stage is downstream, so that a tuple that is sent twice could be counted twice.
    pub fn feeds_state(&self) -> bool {
        self.downstream.has_state
    }

    /// Returns whether input that ends now will resume from a checkpoint at the job's next start.
    pub(crate) fn will_resume(&self) -> bool {
        self.is_durable() && self.control.phase() >= Phase::Draining
    }

    /// Records that the task has sent its last output, and so submits no more dead letters.
    pub(crate) fn end_output(&self) {
        if self.is_producer.swap(false, Ordering::Relaxed) {
            self.control.dead_letters.remove_producer();
        }
    }

    /// The job's [`Config::outage_timeout`](crate::Config::outage_timeout), for a connector that retries by itself.
    pub fn get_outage_timeout(&self) -> Duration {
        self.outage_timeout
    }

    /// The job's [`Config::idempotency_keys`](crate::Config::idempotency_keys), for a source that deduplicates.
    pub fn get_idempotency_key_limit(&self) -> usize {
        self.idempotency_keys
    }

    /// Whether dead letters are stored or streamed, so that a spout must be able to [describe](crate::Spout::describe)
    /// them.
    pub fn keeps_dead_letters(&self) -> bool {
        self.is_durable() || self.control.dead_letters.has_stream()
    }

    /// The value that all tasks of this stage in this process share. A stage must always ask for the same type.
    pub fn get_stage_shared<T: Default + Send + Sync + 'static>(&self) -> Arc<T> {
        let mut values = self.control.stage_shared.lock();
        let value = values.entry(self.metrics.stage.clone()).or_insert_with(|| Arc::new(T::default()));
        value.clone().downcast().unwrap_or_default()
    }

    /// Returns a copy for a thread that outlives the job. It omits the state directory, so that the directory's lock is
    /// released when the job ends.
    pub(crate) fn detach(&self) -> Self {
        Self {
            notifier: self.notifier.clone(),
            metrics: self.metrics.clone(),
            failures: self.failures.clone(),
            control: self.control.clone(),
            placement: self.placement.clone(),
            directory: None,
            checkpoint_handle: None,
            is_feed_stage: false,
            input_origins: Vec::new(),
            origin: None,
            mailbox: self.mailbox.clone(),
            external_waker: self.external_waker.clone(),
            is_producer: false.into(),
            ..*self
        }
    }

    /// Returns the number of cores that the job may use.
    pub fn cores(&self) -> usize {
        self.placement.cores()
    }

    /// Reserves a core for a connector's own thread. Call it in `open`.
    ///
    /// With four or more cores, connectors get at most half, and workers do not use those. With fewer, cores are
    /// shared.
    pub fn pin(&self) -> Pin {
        self.placement.pin_connector()
    }

    /// Returns whether the job has a state directory, and so takes checkpoints.
    pub fn is_durable(&self) -> bool {
        self.directory.is_some()
    }

    /// Returns whether a spout needs every panic to identify its tuple, which rules out batch processing.
    pub(crate) fn must_isolate_tuples(&self) -> bool {
        Arc::strong_count(&self.control.tuple_isolation) > 1
    }

    /// Returns the stage's state in the checkpoint that the job is restored from.
    pub(crate) fn restored(&self) -> Option<Restored> {
        let restored = self.directory.as_ref()?.restored(self.stage(), self.index, self.count)?;
        Some(restored.with_redelivered_data(self.mailbox.peek_data()))
    }

    /// Returns the deadline for the job to stop, once a drain or an abort has begun.
    pub fn deadline(&self) -> Option<Instant> {
        self.control.deadline()
    }

    /// Creates a counter that every report includes as `name`, described by `help`. Tasks' values are summed.
    pub fn counter(&self, name: &'static str, help: &'static str) -> Counter {
        let counter = Counter::default();
        let observed = counter.clone();
        self.observe(move |metrics| metrics.counter(name, help, &[], observed.get()));
        counter
    }

    /// Creates a gauge that every report includes as `name`, described by `help`. Tasks' values are summed.
    pub fn gauge(&self, name: &'static str, help: &'static str) -> Gauge {
        let gauge = Gauge::default();
        let observed = gauge.clone();
        self.observe(move |metrics| observed.get().into_iter().for_each(|value| metrics.gauge(name, help, &[], value)));
        gauge
    }

    /// Registers `observer` to add metrics to every report. It runs on the reporting thread, also after the job ends.
    pub fn observe(&self, observer: impl Fn(&mut Metrics) + Send + 'static) {
        self.control.observers.lock().push((self.metrics.stage.clone(), Box::new(observer)));
    }
}

impl fmt::Debug for Context {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "task {} of {} in `{}`", self.index, self.count, self.stage())
    }
}
