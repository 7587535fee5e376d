//! The event log through which ack tokens report to the task that tracks their tuples.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use foldhash::HashMap;
use parking_lot::Mutex;

use super::{FailedAttempt, PartRecord, Span};
use crate::base::retry_policy::RetryPolicy;
use crate::sync::notifier::TaskNotifier;

pub(super) enum Event {
    Acquired {
        is_held: bool,
    },
    Released {
        is_held: bool,
    },
    Failed(Box<FailedAttempt>),
    Parts(Box<[PartRecord]>),
    /// A stage has applied to its state a tuple that was anchored to the span through a `Held`, so a retry has no path
    /// by which to identify and skip it.
    AbsorbedWithoutPath,
}

pub(super) struct LogEntry {
    pub(super) root: u32,
    pub(super) span: Span,
    pub(super) event: Event,
}

/// The optional tracking features that a task enables.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct TrackingMode {
    /// Whether stages log each derived tuple (*part*) that they apply to state, and the output count of each fan-out.
    pub(crate) logs_parts: bool,
    /// Whether a failure is reported only once all tokens on the tuple are released, so that every stage has logged
    /// what it did with the tuple.
    pub(crate) defers_failures: bool,
    /// Whether the task is notified when only `Held` handles still cover a tuple.
    pub(crate) reports_holds: bool,
    /// Whether a stage may fail a late tuple back to this task, which handles that without the source resending it.
    pub(crate) accepts_rejections: bool,
    /// Whether outputs with equal ordering keys are duplicates of one tuple.
    pub(crate) has_duplicate_keys: bool,
}

/// The token events that one tracking task has not read yet. A single log guarantees that a derived token's creation is
/// ordered before its parent's release.
pub(crate) struct AckEventLog {
    pub(super) entries: Mutex<Vec<LogEntry>>,
    pub(super) task_notifier: Arc<TaskNotifier>,
    pub(crate) mode: TrackingMode,
    /// Set if the task retries failed tuples.
    pub(crate) retry_policy: OnceLock<RetryPolicy>,
    /// By ordering key, the sequence number of the oldest output that has failed. Stages return newer outputs with that
    /// key unexecuted.
    blocked_keys: Mutex<HashMap<u64, u64>>,
    has_blocked_keys: AtomicBool,
    /// Set once this retry point has forwarded a tuple whose upstream tracking task [is serial](Self::is_serial).
    relays_serial_input: AtomicBool,
}

impl AckEventLog {
    pub(super) fn new(task_notifier: Arc<TaskNotifier>, mode: TrackingMode) -> Arc<Self> {
        let (entries, retry_policy, blocked_keys, has_blocked_keys, relays_serial_input) = Default::default();
        Arc::new(Self {
            entries,
            task_notifier,
            mode,
            retry_policy,
            blocked_keys,
            has_blocked_keys,
            relays_serial_input,
        })
    }

    /// Whether this task, or one upstream, keeps only one output of each key in flight. An ack then lets it send the
    /// key's next output, possibly through other tasks.
    pub(crate) fn is_serial(&self) -> bool {
        self.mode.reports_holds || self.relays_serial_input.load(Ordering::Relaxed)
    }

    pub(crate) fn mark_serial_input(&self) {
        self.relays_serial_input.store(true, Ordering::Relaxed);
    }

    pub(super) fn has_blocked_keys(&self) -> bool {
        self.has_blocked_keys.load(Ordering::Relaxed)
    }

    pub(super) fn is_blocked(&self, output: OutputId) -> bool {
        self.blocked_keys.lock().get(&output.key).is_some_and(|&failed| failed < output.sequence)
    }

    pub(super) fn block_key(&self, OutputId { key, sequence }: OutputId) {
        let mut blocked_keys = self.blocked_keys.lock();
        blocked_keys.entry(key).and_modify(|failed| *failed = sequence.min(*failed)).or_insert(sequence);
        self.has_blocked_keys.store(true, Ordering::Relaxed);
    }

    pub(crate) fn unblock_key(&self, key: u64) {
        if self.has_blocked_keys() {
            let mut blocked_keys = self.blocked_keys.lock();
            blocked_keys.remove(&key);
            self.has_blocked_keys.store(!blocked_keys.is_empty(), Ordering::Relaxed);
        }
    }
}

/// The ordering key and the sequence number of one output of a retry point.
#[derive(Clone, Copy, Debug)]
pub(crate) struct OutputId {
    pub(crate) key: u64,
    pub(crate) sequence: u64,
}
