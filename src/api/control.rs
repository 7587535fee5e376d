//! The control state shared by a job's handles, workers and tasks: its phase, its first error and its observers.

use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering};
use std::time::Instant;

use parking_lot::Mutex;

use crate::ack::JobFailureState;
use crate::base::dataflow::StageGraph;
use crate::base::time::{SteadyWallClock, earliest};
use crate::dead_letter::DeadLetterQueue;
use crate::metrics::Incidents;
use crate::sync::notifier::TaskNotifier;
use crate::sync::watch::Watch;
use crate::{Error, Metrics};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Phase {
    Running,
    Paused,
    Draining,
    Aborting,
}

pub(crate) type Observer = (Arc<str>, Box<dyn Fn(&mut Metrics) + Send>);

#[derive(Debug, Default)]
pub(crate) struct ShutdownState {
    /// The deadline for the job to stop, once a drain or an abort has begun.
    pub(crate) deadline: Option<Instant>,
    /// The error that aborted the job, or the first error from closing a task.
    pub(crate) error: Option<Error>,
    /// The message of `error`, which remains after `join` has taken the error.
    pub(crate) failure: Option<String>,
    /// The number of workers that have not finished.
    pub(crate) running_workers: usize,
    /// The time at which the last worker finished.
    pub(crate) ended_at: Option<Instant>,
}

pub(crate) struct Control {
    phase: AtomicU8,
    notifiers: Vec<Arc<TaskNotifier>>,
    pub(crate) shutdown: Watch<ShutdownState>,
    pub(crate) incidents: Arc<Incidents>,
    pub(crate) failure_state: Arc<JobFailureState>,
    pub(crate) observers: Mutex<Vec<Observer>>,
    /// Called once every task has opened. They are dropped uncalled if the job fails to start.
    pub(crate) start_hooks: Mutex<Vec<Box<dyn FnOnce() + Send>>>,
    pub(crate) dead_letters: Arc<DeadLetterQueue>,
    pub(crate) stage_graph: StageGraph,
    pub(crate) wall_clock: SteadyWallClock,
    /// While any spout holds a clone of this `Arc`, bolts execute tuples one at a time, so that a panic
    /// identifies its tuple.
    pub(crate) tuple_isolation: Arc<()>,
    /// By stage name, the value that the tasks of that stage share.
    pub(crate) stage_shared: Mutex<std::collections::HashMap<Arc<str>, Arc<dyn std::any::Any + Send + Sync>>>,
    /// By stage name, the remaining number of failures that the test kit injects.
    #[cfg(feature = "testing")]
    pub(crate) faults: std::sync::OnceLock<Mutex<std::collections::HashMap<Arc<str>, u64>>>,
}

impl Control {
    /// Creates a job's control state. `notifiers` has the notifier of each of its tasks.
    pub(crate) fn new(
        notifiers: Vec<Arc<TaskNotifier>>,
        stage_graph: StageGraph,
        dead_letters: Arc<DeadLetterQueue>,
        now: Instant,
    ) -> Arc<Self> {
        let (phase, shutdown, incidents, observers) = Default::default();
        Arc::new(Self {
            phase,
            notifiers,
            shutdown,
            incidents,
            failure_state: Arc::default(),
            observers,
            start_hooks: Mutex::default(),
            dead_letters,
            stage_graph,
            wall_clock: SteadyWallClock::new(now),
            tuple_isolation: Arc::default(),
            stage_shared: Mutex::default(),
            #[cfg(feature = "testing")]
            faults: Default::default(),
        })
    }

    #[inline]
    pub(crate) fn phase(&self) -> Phase {
        [Phase::Running, Phase::Paused, Phase::Draining, Phase::Aborting][self.phase.load(Ordering::Acquire) as usize]
    }

    /// Returns whether spouts must emit nothing. An abort counts too, since it may replace a pause during a turn.
    #[inline]
    pub(crate) fn is_input_suspended(&self) -> bool {
        matches!(self.phase(), Phase::Paused | Phase::Aborting)
    }

    /// Consumes one failure that the test kit has injected for `stage`, and returns whether there was one.
    #[cfg(feature = "testing")]
    pub(crate) fn take_fault(&self, stage: &str) -> bool {
        // Initialized on the first injection, so that other jobs in a build with this feature take no lock.
        let Some(faults) = self.faults.get() else { return false };
        faults.lock().get_mut(stage).filter(|remaining| **remaining > 0).map(|remaining| *remaining -= 1).is_some()
    }

    #[cfg(not(feature = "testing"))]
    pub(crate) fn take_fault(&self, _: &str) -> bool {
        false
    }

    pub(crate) fn deadline(&self) -> Option<Instant> {
        self.shutdown.read(|shutdown| shutdown.deadline)
    }

    /// Sets `phase` and notifies every task. A draining or aborting job never returns to an earlier phase.
    pub(crate) fn set_phase(&self, phase: Phase) {
        let _ = self.phase.fetch_update(Ordering::AcqRel, Ordering::Acquire, |now| {
            (now < Phase::Draining as u8 || now < phase as u8).then_some(phase as u8)
        });
        self.notifiers.iter().for_each(|notifier| notifier.notify());
    }

    pub(crate) fn drain(&self, deadline: Instant) {
        self.shutdown.update(|shutdown| shutdown.deadline = earliest(shutdown.deadline, Some(deadline)));
        self.set_phase(Phase::Draining);
    }

    /// Aborts the job. Only the first error is reported, and an error after the job has ended is ignored.
    pub(crate) fn abort(&self, error: Error, now: Instant) {
        self.shutdown.update(|shutdown| {
            if shutdown.ended_at.is_none() {
                shutdown.deadline = earliest(shutdown.deadline, Some(now));
                shutdown.failure.get_or_insert_with(|| error.to_string());
                shutdown.error.get_or_insert(error);
            }
        });
        self.failure_state.is_aborting.store(true, Ordering::Release);
        self.set_phase(Phase::Aborting);
    }
}
