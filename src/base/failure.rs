//! The failure of one tuple, and its classification for retries.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use parking_lot::Mutex;

use crate::BoxError;

/// The number of distinct tuples that must fail consecutively at one task to count as an outage.
pub(crate) const OUTAGE_THRESHOLD: u64 = 3;

/// Marks `error` as an outage: the tuple is retried until [`Config::outage_timeout`](crate::Config::outage_timeout),
/// and those attempts do not count towards the default retry limit.
///
/// ```
/// # fn insert_row(_: u32) -> std::io::Result<()> { Ok(()) }
/// let sink = spoutline::sink::try_for_each(|row: u32| insert_row(row).map_err(spoutline::transient));
/// ```
pub fn transient(error: impl Into<BoxError>) -> BoxError {
    Box::new(ClassifiedError { class: ErrorClass::Transient, source: error.into() })
}

/// Marks `error` as caused by the tuple itself: the tuple is not retried, and does not count towards an outage.
pub fn permanent(error: impl Into<BoxError>) -> BoxError {
    Box::new(ClassifiedError { class: ErrorClass::Permanent, source: error.into() })
}

/// Returns whether `error` was marked with [`transient`].
pub(crate) fn is_transient(error: &BoxError) -> bool {
    error.downcast_ref::<ClassifiedError>().is_some_and(|error| error.class == ErrorClass::Transient)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum ErrorClass {
    Unclassified,
    Transient,
    Permanent,
}

#[derive(Debug)]
struct ClassifiedError {
    class: ErrorClass,
    source: BoxError,
}

impl fmt::Display for ClassifiedError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.source.fmt(f)
    }
}

impl std::error::Error for ClassifiedError {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        self.source.source()
    }
}

/// Identifies a tuple within the job. The id is the same in every retry of the tuple.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct TupleId {
    /// The address of the `AckEventLog` of the task that tracks the tuple.
    pub(crate) tracker: usize,
    pub(crate) id: u64,
}

/// The number of distinct tuples that one task has failed since its last success, up to [`OUTAGE_THRESHOLD`].
#[derive(Debug, Default)]
pub(crate) struct FailureStreak {
    /// The length of `tuple_ids`, or [`OUTAGE_THRESHOLD`] after a transient error, which alone counts as an outage.
    length: AtomicU64,
    tuple_ids: Mutex<Vec<TupleId>>,
    /// The number of times that a success has reset the streak.
    reset_count: AtomicU64,
}

impl FailureStreak {
    pub(crate) fn get_length(&self) -> u64 {
        self.length.load(Ordering::Relaxed)
    }

    /// Adds `failure` to the streak. `visit_tuples` must call its argument with the id of each tracked
    /// tuple that failed.
    pub(crate) fn record_failure(&self, failure: &Failure, visit_tuples: impl FnOnce(&mut dyn FnMut(TupleId))) {
        let mut tuple_ids = self.tuple_ids.lock();
        let length = match failure.get_class() {
            ErrorClass::Unclassified => {
                visit_tuples(&mut |tuple_id| {
                    if (tuple_ids.len() as u64) < OUTAGE_THRESHOLD && !tuple_ids.contains(&tuple_id) {
                        tuple_ids.push(tuple_id);
                    }
                });
                tuple_ids.len() as u64
            }
            ErrorClass::Transient => OUTAGE_THRESHOLD,
            ErrorClass::Permanent => return,
        };
        self.length.store(length, Ordering::Relaxed);
    }

    #[inline]
    pub(crate) fn record_success(&self) {
        if self.get_length() > 0 {
            self.reset();
        }
    }

    #[cold]
    fn reset(&self) {
        let mut tuple_ids = self.tuple_ids.lock();
        tuple_ids.clear();
        self.reset_count.fetch_add(1, Ordering::Relaxed);
        self.length.store(0, Ordering::Relaxed);
    }
}

/// The reason why one tuple failed.
#[derive(Clone, Debug)]
pub struct Failure {
    cause: Cause,
    finality: Finality,
    /// The number of attempts that a downstream retry point made before it gave up.
    pub(crate) attempts_downstream: u32,
    /// Every stage that failed the tuple in that retry point's last attempt.
    pub(crate) stages_downstream: Option<Arc<Vec<String>>>,
}

#[derive(Clone, Debug)]
enum Cause {
    Error(Arc<StageError>),
    Timeout(Duration),
    Stopped,
    /// The stage did not execute the tuple, because an earlier output with the same key awaits a retry.
    Deferred,
}

#[derive(Debug)]
struct StageError {
    stage: Arc<str>,
    error: BoxError,
    class: ErrorClass,
    streak: Arc<FailureStreak>,
    /// `streak.reset_count` at the time of the error. If the two differ, the task has had a success since.
    streak_number: u64,
}

/// Who may still repeat a failed tuple, from least to most restricted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Finality {
    /// The job may retry it.
    Retryable,
    /// A retry point has exhausted its retries. The tuple's sender may resend it.
    Exhausted,
    /// Some tuples derived from it have changed state. Only a dead-letter record, which lists those, may repeat it.
    PartlyApplied,
    /// The tuple has changed state, or it was late. Neither it nor any tuple derived from it may be repeated.
    Applied,
}

impl Failure {
    pub(crate) const STOPPED: Self = Self::from_cause(Cause::Stopped);
    pub(crate) const DEFERRED: Self = Self::from_cause(Cause::Deferred);

    const fn from_cause(cause: Cause) -> Self {
        Self { cause, finality: Finality::Retryable, attempts_downstream: 0, stages_downstream: None }
    }

    pub(crate) fn new(stage: &Arc<str>, error: BoxError) -> Self {
        Self::in_streak(stage, error, Arc::default())
    }

    /// Creates a failure at the task whose consecutive failures `streak` counts.
    pub(crate) fn in_streak(stage: &Arc<str>, error: BoxError, streak: Arc<FailureStreak>) -> Self {
        let (class, error) = match error.downcast::<ClassifiedError>() {
            Ok(classified) => (classified.class, classified.source),
            Err(error) => (ErrorClass::Unclassified, error),
        };
        let streak_number = streak.reset_count.load(Ordering::Relaxed);
        Self::from_cause(Cause::Error(Arc::new(StageError {
            stage: stage.clone(),
            error,
            class,
            streak,
            streak_number,
        })))
    }

    pub(crate) fn timeout(after: Duration) -> Self {
        Self::from_cause(Cause::Timeout(after))
    }

    /// Returns this failure with a finality of at least `finality`.
    pub(crate) fn escalate(self, finality: Finality) -> Self {
        Self { finality: self.finality.max(finality), ..self }
    }

    /// Combines two failures of tuples that derive from one tracked tuple. The result keeps the cause of `self`.
    pub(crate) fn combine(self, other: Self) -> Self {
        let mut stages = [self.get_failed_stages(), other.get_failed_stages()].concat();
        stages.sort_unstable();
        stages.dedup();
        Self { stages_downstream: Some(stages.into()), ..self }.escalate(other.finality)
    }

    /// Returns whether the tuple exceeded the message timeout. It may still be processed.
    pub fn is_timeout(&self) -> bool {
        matches!(self.cause, Cause::Timeout(_))
    }

    /// Returns whether the job stopped before the tuple completed. It may have been partly processed.
    pub fn is_stopped(&self) -> bool {
        matches!(self.cause, Cause::Stopped)
    }

    /// Returns whether the tuple must not be resent, because it has already changed a stage's state or it was late.
    pub fn has_changed_state(&self) -> bool {
        self.finality >= Finality::PartlyApplied
    }

    /// Returns the name of the stage that failed the tuple, if a stage did.
    pub fn stage(&self) -> Option<&str> {
        self.get_stage_error().map(|error| &*error.stage)
    }

    /// Returns the stage's error, which supports `downcast_ref`.
    pub fn error(&self) -> Option<&(dyn std::error::Error + Send + Sync + 'static)> {
        self.get_stage_error().map(|error| &*error.error)
    }

    /// Returns the stages that failed the tuple. A redelivery of its dead letter goes only to their branches.
    pub(crate) fn get_failed_stages(&self) -> Vec<String> {
        self.stages_downstream
            .as_deref()
            .cloned()
            .unwrap_or_else(|| self.stage().map(str::to_owned).into_iter().collect())
    }

    pub(crate) fn get_finality(&self) -> Finality {
        self.finality
    }

    pub(crate) fn is_deferred(&self) -> bool {
        matches!(self.cause, Cause::Deferred)
    }

    pub(crate) fn is_transient(&self) -> bool {
        self.get_class() == ErrorClass::Transient
    }

    /// Returns whether the job stops with this failure: it was aborted, or a bolt panicked on the tuple.
    pub(crate) fn is_fatal(&self) -> bool {
        self.is_stopped() || Panicked::caused(self).is_some()
    }

    pub(crate) fn is_retryable(&self) -> bool {
        self.finality == Finality::Retryable && self.get_class() != ErrorClass::Permanent && !self.is_fatal()
    }

    /// Returns how many distinct tuples the failing task has failed since its last success, as of now.
    pub(crate) fn get_streak_length(&self) -> u64 {
        self.get_stage_error().map_or(0, |error| error.streak.get_length())
    }

    /// Returns whether the failing task has processed another tuple successfully since this failure.
    pub(crate) fn is_followed_by_success(&self) -> bool {
        self.get_stage_error()
            .is_some_and(|error| error.streak.reset_count.load(Ordering::Relaxed) != error.streak_number)
    }

    fn get_class(&self) -> ErrorClass {
        self.get_stage_error().map_or(ErrorClass::Unclassified, |error| error.class)
    }

    fn get_stage_error(&self) -> Option<&StageError> {
        if let Cause::Error(error) = &self.cause { Some(error) } else { None }
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.cause {
            Cause::Error(error) => write!(f, "stage `{}`: {}", error.stage, error.error),
            Cause::Timeout(after) => write!(f, "not acked within {after:?}"),
            Cause::Stopped => f.write_str("the job stopped before the tuple completed"),
            Cause::Deferred => f.write_str("an earlier output with the same key awaits a retry"),
        }
    }
}

impl std::error::Error for Failure {}

/// The error of a tuple that a bolt has panicked on.
#[derive(Debug)]
pub(crate) struct Panicked(pub(crate) String);

impl Panicked {
    pub(crate) fn caused(failure: &Failure) -> Option<&Self> {
        failure.error()?.downcast_ref()
    }
}

impl fmt::Display for Panicked {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Panicked {}
