//! Keyed state: a value for each key, with timers and expiry, updated by the user's code.

use std::borrow::Cow;
use std::convert::{Infallible, identity};
use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;
use std::time::Duration;

use serde::Deserialize;

use super::Events;
use super::key::{Key, KeyOf, Storable};
use super::keyed_operator::{BorrowedRecord, InputRecord, Operator, OperatorSpec};
use super::keyed_record::Payload;
use super::operator_metrics::{CounterKind, OperatorMetrics};
use super::query::{QueryBinding, ReadableOperator};
use super::store::{Scheduled, TimerMap, get_step_budget};
use super::time::{MAX_TIMESTAMP, MIN_EVENT_TIME, MIN_TIMESTAMP, TimeOf, Timestamp, to_millis};
use super::tuple_encoding::serialize_as_tuple;
use crate::base::copier::Copier;
use crate::base::dataflow::{ProgressRole, RevisionHandling, StageTraits};
use crate::base::key_hash::key_hash;
use crate::base::ordering_key::to_ordering_key;
use crate::retry::{FailedKeys, OutputKind};
use crate::storage::{Restored, Snapshot, is_encoded_size_within};
use crate::task::StateChanged;
use crate::{Context, Needs, Outcome, Output, Stream};

/// The largest state of one key, as a checkpoint encodes it, that is copied before each tracked event so that an error
/// can undo its changes. Copying a larger state would cost more than processing the event.
const MAX_UNDO_BYTES: usize = 1024;

const FAILED_KEYS_SECTION: &str = "failed keys";

/// Code that keeps a state for each key of type `K`, for events of type `T`. Each task has a clone of it.
///
/// The states and timers are checkpointed; fields of `self` are not.
///
/// ```
/// use spoutline::window::{KeyState, Process};
/// use spoutline::{Outcome, Output};
///
/// /// Emits each sensor that has sent nothing for a minute.
/// #[derive(Clone)]
/// struct Watchdog;
///
/// impl Process<u32, f64> for Watchdog {
///     type State = ();
///     type Out = u32;
///
///     fn event(&mut self, _reading: f64, sensor: &mut KeyState<u32, ()>, _: &mut Output<u32>) -> Outcome {
///         sensor.cancel_timers();
///         sensor.set_timer(sensor.time() + 60_000);
///         Ok(())
///     }
///
///     fn timer(&mut self, sensor: &mut KeyState<u32, ()>, out: &mut Output<u32>) -> Outcome {
///         if !sensor.is_ending() {
///             out.emit(*sensor.key);
///         }
///         sensor.forget();
///         Ok(())
///     }
/// }
/// ```
#[diagnostic::on_unimplemented(
    message = "`{Self}` does not process events of `{T}` with keys of `{K}`",
    note = "implement `Process<{K}, {T}>`; for a closure, use `.map_with_state(..)`"
)]
#[allow(unused_variables)]
pub trait Process<K, T>: Clone + Send + 'static {
    /// The state of each key. It starts as its default.
    type State: Storable + Default;

    /// The output type. A failed output is retried from a clone.
    type Out: Clone + Send + 'static;

    /// How long after a key's latest event its state is dropped. A pending timer postpones the drop. Default: never.
    fn expiry(&self) -> Duration {
        Duration::MAX
    }

    /// Handles an event, in the order of arrival, even if it is behind the watermark.
    ///
    /// # Errors
    /// An error fails the tuple. If the tuple is tracked, the call's outputs and its changes to the state are undone,
    /// and the tuple is retried. If the key's state was larger than 1 KiB, the changes stay and the tuple becomes a
    /// dead letter, unless the error is [`transient`](crate::transient), which promises that the call changed nothing.
    fn event(&mut self, event: T, key: &mut KeyState<K, Self::State>, out: &mut Output<Self::Out>) -> Outcome;

    /// Called when the watermark reaches a timer. At the end of input, all remaining timers fire.
    ///
    /// # Errors
    /// An error stops the job.
    fn timer(&mut self, key: &mut KeyState<K, Self::State>, out: &mut Output<Self::Out>) -> Outcome {
        Ok(())
    }

    /// Called when a key's state expires, or at the end of input. Never called unless [`expiry`](Self::expiry) is set.
    fn expired(&mut self, key: &K, state: Self::State, out: &mut Output<Self::Out>) {}
}

/// One key's state and timers, borrowed by a [`Process`].
pub struct KeyState<'a, K, S> {
    /// The key.
    pub key: &'a K,
    /// Its state.
    pub state: &'a mut S,
    timers: &'a mut Vec<i64>,
    expires: &'a mut Option<i64>,
    time: i64,
    watermark: i64,
}

impl<K, S: Default> KeyState<'_, K, S> {
    /// The timestamp of the current event or timer.
    pub fn time(&self) -> i64 {
        self.time
    }

    /// The current watermark, initially `i64::MIN`. An event with a lower timestamp is late.
    pub fn watermark(&self) -> i64 {
        self.watermark
    }

    /// Whether input has ended, so that the current timer is firing early. No more timers can be set.
    pub fn is_ending(&self) -> bool {
        self.watermark == MAX_TIMESTAMP
    }

    /// Schedules a call to [`Process::timer`] for when the watermark reaches `at`. Equal timers of a key are merged.
    pub fn set_timer(&mut self, at: i64) {
        if let (Err(index), false) = (self.search_timer(at), self.is_ending()) {
            self.timers.insert(index, at.clamp(MIN_EVENT_TIME, MAX_TIMESTAMP - 1));
        }
    }

    /// Cancels the timer at `at`, if there is one.
    pub fn cancel_timer(&mut self, at: i64) {
        if let Ok(index) = self.search_timer(at) {
            self.timers.remove(index);
        }
    }

    /// Cancels all of this key's timers.
    pub fn cancel_timers(&mut self) {
        self.timers.clear();
    }

    /// Resets the state and cancels the timers. The key's entry is removed when this callback returns or, if the
    /// callback then sets new timers, after they have fired.
    pub fn forget(&mut self) {
        (*self.state, *self.expires) = (S::default(), None);
        self.cancel_timers();
    }

    fn search_timer(&self, at: i64) -> Result<usize, usize> {
        self.timers.binary_search_by(|timer| at.clamp(MIN_EVENT_TIME, MAX_TIMESTAMP - 1).cmp(timer))
    }
}

impl<K, S> fmt::Debug for KeyState<'_, K, S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("KeyState").field("time", &self.time).finish_non_exhaustive()
    }
}

#[derive(Clone, Default, Deserialize)]
struct KeyEntry<S> {
    state: S,
    /// In descending order, so that the next to fire is last.
    timers: Vec<i64>,
    /// When the state expires. `None` after [`KeyState::forget`].
    expires: Option<i64>,
}

serialize_as_tuple!(KeyEntry<S> { state, timers, expires });

impl<S> KeyEntry<S> {
    fn as_key_state<'a, K>(&'a mut self, key: &'a K, time: i64, watermark: i64) -> KeyState<'a, K, S> {
        let Self { state, timers, expires } = self;
        KeyState { key, state, timers, expires, time, watermark }
    }
}

impl<S: Storable> Scheduled for KeyEntry<S> {
    fn get_due_time(&self) -> Option<i64> {
        self.timers.last().copied().or(self.expires)
    }
}

/// The builder method that created a keyed stage.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum KeyedStateKind {
    /// `Events::process`: runs a user's [`Process`], which can fail, set timers and act on an expiry.
    Process,
    MapWithState,
    Dedup,
}

impl KeyedStateKind {
    fn describe_operator(self, accepts_loss: bool, query_scope: u64) -> OperatorSpec {
        let (can_fail, is_dedup) = (self == Self::Process, self == Self::Dedup);
        let traits = StageTraits {
            absorbs_input: true,
            can_fail,
            fans_out: true,
            drops_duplicates: is_dedup,
            passes_through: is_dedup,
            revisions: RevisionHandling::Accumulates,
            // An event that awaits its retry keeps its progress token, which holds back the watermark. So no timer or
            // expiry overtakes the event.
            progress: if can_fail { ProgressRole::Reads } else { ProgressRole::Forwards },
            query_scope,
            ..StageTraits::INFALLIBLE
        };
        let advice = "add `.accept_state_loss()` before it if its state may be lost, or use a window";
        OperatorSpec {
            shape: "keyed state".into(),
            traits,
            needs: if accepts_loss { Needs::default() } else { Needs::default().loses_state(advice) },
            counters: if is_dedup { &[CounterKind::Absurd, CounterKind::Duplicate] } else { &[CounterKind::Absurd] },
        }
    }
}

struct ProcessOperator<K, T, P: Process<K, T>> {
    process: P,
    /// In milliseconds. `None` if state never expires.
    expiry: Option<i64>,
    keys: TimerMap<K, KeyEntry<P::State>>,
    metrics: Arc<OperatorMetrics>,
    /// Whether `process` is user code, which can fail and observe an expiry: the kind is [`KeyedStateKind::Process`].
    has_callbacks: bool,
    /// For each task of `dedup`, the keys whose first occurrence failed permanently, so that the next duplicate must be
    /// emitted. Shared with that task's retry point. Empty for other kinds.
    failed_keys: Arc<[FailedKeys]>,
    task_index: usize,
    /// Whether to keep state at the end of input instead of expiring it: the next run restores it, and no user callback
    /// depends on its expiry.
    keeps_state_at_end: bool,
    has_input_ended: bool,
    events: PhantomData<fn(T)>,
}

impl<K: Key, T: Send + 'static, P: Process<K, T>> Operator for ProcessOperator<K, T, P> {
    type Key = K;
    type Event = T;
    type Partial = Infallible;
    type Out = P::Out;

    fn open(&mut self, cx: &Context) {
        (self.task_index, self.keeps_state_at_end) = (cx.task_index(), cx.is_durable() && !self.has_callbacks);
    }

    fn prefetch(&self, records: &[InputRecord<Self>]) {
        self.keys.prefetch(records.iter().map(|record| &record.key));
    }

    #[inline(always)]
    fn process_record(&mut self, record: BorrowedRecord<Self>, time: i64, out: &mut Output<P::Out>) -> Outcome {
        let (event, at) = match record.payload {
            Payload::Event(event) => (event, record.at),
            Payload::ReturnedKey => return Ok(()),
            Payload::Absurd(event) => {
                self.metrics.increment(CounterKind::Absurd);
                (event, out.wall_clock().epoch_millis())
            }
        };
        let expires = self.expiry.map_or(MAX_TIMESTAMP, |expiry| at.max(time) + expiry);
        self.keys.update(record.key, KeyEntry::default, |key, entry| {
            // Expire by the event's timestamp, so that the result does not depend on how far the watermark lags.
            if entry.timers.is_empty() && entry.expires.is_some_and(|expires| expires <= at) {
                self.process.expired(key, std::mem::take(entry).state, out);
                if out.is_tracked() {
                    // Keep the outputs of `expired` even if the event then fails.
                    out.mark_with_paths();
                }
                out.set_ordering_key(|| to_ordering_key(key_hash(key)));
            }
            let may_retry = self.has_callbacks && out.is_tracked();
            let is_small =
                |entry: &_| !std::mem::needs_drop::<P::State>() || is_encoded_size_within(entry, MAX_UNDO_BYTES);
            let original = (may_retry && is_small(&*entry)).then(|| entry.clone());
            entry.expires = entry.expires.max(Some(expires));
            let outcome = self.process.event(event, &mut entry.as_key_state(key, at, time), out);
            out.set_ordering_key(|| to_ordering_key(key_hash(key)));
            match (outcome, original) {
                (Err(error), Some(original)) => {
                    *entry = original;
                    Err(error)
                }
                (Err(error), None) if may_retry && !crate::base::failure::is_transient(&error) => {
                    Err(StateChanged(error).into())
                }
                (outcome, _) => outcome,
            }
        })
    }

    fn get_due_time(&self) -> i64 {
        if self.has_input_ended { MAX_TIMESTAMP } else { self.keys.get_due_time() }
    }

    fn fire(&mut self, time: i64, out: &mut Output<P::Out>) -> Outcome<bool> {
        self.has_input_ended = self.keeps_state_at_end && time == MAX_TIMESTAMP;
        if self.has_input_ended {
            return Ok(true);
        }
        let mut outcome = Ok(());
        let done = self.keys.visit(MIN_TIMESTAMP, time, get_step_budget(out), |key, entry| {
            match entry.timers.pop() {
                Some(at) if outcome.is_ok() => {
                    outcome = self.process.timer(&mut entry.as_key_state(key, at, time), out)
                }
                Some(_) => {}
                None => self.process.expired(key, std::mem::take(entry).state, out),
            }
            out.set_ordering_key(|| to_ordering_key(key_hash(key)));
        });
        outcome.map(|()| done)
    }

    fn entry_count(&self) -> usize {
        self.keys.len()
    }

    fn begin_save(&mut self, state: &mut Snapshot) -> Outcome {
        self.keys.begin_save();
        let Some(failed_keys) = self.failed_keys.get(self.task_index) else { return Ok(()) };
        failed_keys.lock().iter().try_for_each(|key| state.put(FAILED_KEYS_SECTION, key))
    }

    fn save_chunk(&mut self, state: &mut Snapshot) -> Outcome<bool> {
        self.keys.save_chunk(state)
    }

    fn restore(&mut self, state: &Restored, _: i64) -> Outcome {
        if let Some(failed_keys) = self.failed_keys.get(self.task_index) {
            // Each entry is an ordering key, which keeps the high bits of the key's hash. Those bits select the task.
            let is_own = |&key: &u64| crate::base::key_hash::get_task_index(key, state.tasks()) == self.task_index;
            failed_keys.lock().extend(state.all(FAILED_KEYS_SECTION)?.into_iter().filter(is_own));
        }
        self.keys.restore(state)
    }
}

impl<K: Key, T: 'static, P: Process<K, T>> ReadableOperator<K> for ProcessOperator<K, T, P> {
    type View = P::State;
    type PartialState = Infallible;

    fn read_key(&mut self, key: &K, _: Vec<(i64, Infallible)>) -> Outcome<Cow<'_, P::State>> {
        Ok(self.keys.get(key).map_or_else(|| Cow::Owned(P::State::default()), |entry| Cow::Borrowed(&entry.state)))
    }
}

/// The process behind [`Events::map_with_state`].
#[derive(Clone)]
pub(super) struct MapWithState<F, S> {
    f: F,
    expiry: Duration,
    state: PhantomData<fn(S)>,
}

impl<F, S> MapWithState<F, S> {
    pub(super) fn new(expiry: Duration, f: F) -> Self {
        Self { f, expiry, state: PhantomData }
    }
}

impl<K, T, S, U, F> Process<K, T> for MapWithState<F, S>
where
    S: Storable + Default,
    U: Clone + Send + 'static,
    F: FnMut(&mut S, T) -> U + Clone + Send + 'static,
{
    type State = S;
    type Out = U;

    fn expiry(&self) -> Duration {
        self.expiry
    }

    #[inline]
    fn event(&mut self, event: T, key: &mut KeyState<K, S>, out: &mut Output<U>) -> Outcome {
        out.emit((self.f)(key.state, event));
        Ok(())
    }
}

/// # Keyed state
impl<T: Send + 'static, C: TimeOf<T>, K: KeyOf<T>> Events<T, C, K> {
    /// Maps each event with `f`, which also receives the state of its key, as in `|total: &mut u64, sale| ...`.
    ///
    /// The state starts as its default, and is dropped `expiry` after the key's latest event. `Duration::MAX` disables
    /// expiry.
    pub fn map_with_state<S: Storable + Default, U: Clone + Send + 'static>(
        self,
        expiry: Duration,
        f: impl FnMut(&mut S, T) -> U + Clone + Send + 'static,
    ) -> Stream<U> {
        let process = MapWithState::new(expiry, f);
        self.add_keyed_state(KeyedStateKind::MapWithState, |_| process.clone(), &())
    }

    /// Runs `process` with a state and timers for each key.
    pub fn process<P: Process<K::Key, T>>(self, process: P) -> Stream<P::Out> {
        self.add_keyed_state(KeyedStateKind::Process, |_| process.clone(), &())
    }

    pub(super) fn add_keyed_state<P: Process<K::Key, T>>(
        self,
        kind: KeyedStateKind,
        process: impl Fn(&Arc<OperatorMetrics>) -> P,
        binding: &impl QueryBinding<K::Key, P::State>,
    ) -> Stream<P::Out> {
        let is_dedup = kind == KeyedStateKind::Dedup;
        let builder = self.start_operator(if is_dedup { "dedup" } else { "process" });
        let spec = kind.describe_operator(self.stages.accepts_loss, binding.get_scope());
        let task_count = if is_dedup { self.stages.tasks.min(crate::topology::graph::MAX_TASKS) } else { 0 };
        let failed_keys: Arc<[_]> = (0..task_count).map(|_| FailedKeys::default()).collect();
        let records = self.add_forward_stage("in", &builder, identity);
        let create_operator = |metrics| {
            let process = process(&metrics);
            ProcessOperator {
                expiry: Some(process.expiry()).filter(|&expiry| expiry < Duration::MAX).map(to_millis),
                process,
                keys: TimerMap::new(),
                metrics,
                has_callbacks: kind == KeyedStateKind::Process,
                failed_keys: failed_keys.clone(),
                task_index: 0,
                keeps_state_at_end: false,
                has_input_ended: false,
                events: PhantomData,
            }
        };
        let outputs = builder.add_keyed_stage(records, &spec, create_operator, || binding.create_keyed_server());
        outputs.add_retry_point(Copier::default(), move |cx| {
            failed_keys.get(cx.task_index()).cloned().map_or(OutputKind::Stateful, OutputKind::Dedup)
        })
    }
}
