//! The builder steps that choose the kind of window and its aggregate.

use std::convert::identity;
use std::sync::Arc;
use std::time::Duration;

use super::aggregate::{self, Number};
use super::emit_mode::{EmitMode, FullResults};
use super::held_ack_operator::HeldAckOperator;
use super::key::{Key, KeyOf};
use super::keyed_operator::OperatorSpec;
use super::keyed_record::KeyedRecord;
use super::operator_builder::OperatorBuilder;
use super::operator_metrics::{CounterKind, OperatorMetrics};
use super::pre_aggregate::PreAggregateBolt;
use super::query::QueryBinding;
use super::store::{CountStore, Retention, SessionStore, SlidingStore, WindowAssigner};
use super::time::{TimeOf, to_millis};
use super::window_operator::{WindowOperator, WindowOptions};
use super::{Aggregate, Events, Late, Windowed, dead_letters};
use crate::base::dataflow::{ProgressRole, RevisionHandling, StageTraits};
use crate::retry::RowCodec;
use crate::{Needs, Stream};

/// A windowed stream, on which to choose an aggregate or a join. A window with no events emits no result.
#[must_use = "choose an aggregate, such as `.count()` or `.aggregate(..)`"]
pub struct Windows<T, C, K> {
    pub(super) events: Events<T, C, K>,
    pub(super) spec: WindowSpec,
}

/// The kind of window, and its settings for early results, held acks and revisions.
#[derive(Clone, Copy)]
pub(super) struct WindowSpec {
    kind: WindowKind,
    /// Set if acks are held until windows close: the maximum delay between a window's end and its firing.
    ack_hold_delay: Option<Duration>,
    options: WindowOptions,
}

#[derive(Clone, Copy)]
enum WindowKind {
    Time(WindowAssigner),
    Sessions(i64),
    Count(WindowAssigner),
}

/// A stream of results, and the side stream of rejected events.
pub(super) type WithLate<K, V, T> = (Stream<Windowed<K, V>>, Stream<Late<T>>);

/// # Windows
///
/// A window includes its start and not its end. Each duration must be a whole number of milliseconds, above 0.
impl<T: Send + 'static, C: TimeOf<T>, K: KeyOf<T>> Events<T, C, K> {
    /// Consecutive, non-overlapping windows of `length`, aligned to the Unix epoch.
    pub fn tumbling(self, length: Duration) -> Windows<T, C, K> {
        self.sliding(length, length)
    }

    /// Windows of `length` that start at each multiple of `slide`, counted from the Unix epoch.
    ///
    /// The cost of an event does not depend on the number of windows that contain it. If `slide` exceeds `length`,
    /// events that fall between two windows are counted and dropped.
    pub fn sliding(self, length: Duration, slide: Duration) -> Windows<T, C, K> {
        let assigner = WindowAssigner {
            length: self.validate_duration("length", length),
            slide: self.validate_duration("slide", slide),
        };
        self.with_windows(WindowKind::Time(assigner))
    }

    /// Windows that last while a key's events are less than `gap` apart. Each ends one gap after its last event.
    pub fn sessions(self, gap: Duration) -> Windows<T, C, K> {
        let gap = self.validate_duration("gap", gap);
        self.with_windows(WindowKind::Sessions(gap))
    }

    /// Consecutive, non-overlapping windows of `length` events of a key. See [`sliding_count`](Self::sliding_count).
    pub fn tumbling_count(self, length: u32) -> Windows<T, C, K> {
        self.sliding_count(length, length)
    }

    /// Windows of `length` events of a key, in arrival order. One starts every `slide` events.
    ///
    /// A window closes when it is full, so no event is late. Its bounds span the timestamps of its events.
    pub fn sliding_count(self, length: u32, slide: u32) -> Windows<T, C, K> {
        if length == 0 || slide == 0 {
            self.refuse(format!("a window of {length} events slides by {slide}; both must be above 0"));
        }
        self.with_windows(WindowKind::Count(WindowAssigner {
            length: length.max(1).into(),
            slide: slide.max(1).into(),
        }))
    }

    fn with_windows(self, kind: WindowKind) -> Windows<T, C, K> {
        let ack_hold_delay = self.on_cluster().then(|| self.get_firing_delay());
        let max_end_offset = match kind {
            WindowKind::Time(assigner) => assigner.length,
            WindowKind::Sessions(gap) => gap,
            WindowKind::Count(_) => 0,
        };
        let (retention, absurd_after) = (Retention::DEFAULT, self.strategy.absurd_after);
        let options = WindowOptions { early: None, retention, absurd_after, max_end_offset, has_side_stream: false };
        Windows { events: self, spec: WindowSpec { kind, ack_hold_delay, options } }
    }

    fn validate_duration(&self, parameter: &str, duration: Duration) -> i64 {
        if duration.is_zero() || !duration.subsec_nanos().is_multiple_of(1_000_000) {
            self.refuse(format!(
                "a window's {parameter} is {duration:?}; it must be a whole number of milliseconds, above 0"
            ));
        }
        to_millis(duration).max(1)
    }
}

impl<T: Send + 'static, C: TimeOf<T>, K: KeyOf<T>> Windows<T, C, K> {
    /// Also emits the current result of each open window, once every `period`. Default: only final results.
    ///
    /// Every open window is emitted in each period, whether or not it has changed.
    pub fn early_results(mut self, period: Duration) -> Self {
        if period.is_zero() {
            self.events.refuse("the period of early results is 0; choose a longer one");
        }
        self.spec.options.early = Some(period);
        self
    }

    /// How far the watermark may pass a window's end before late events no longer revise it. Default: for as long as
    /// its state is retained.
    ///
    /// An event becomes a dead letter if any of its windows ended at least `lateness` before the watermark.
    /// `Duration::ZERO` gives one final result for each window.
    pub fn allowed_lateness(mut self, lateness: Duration) -> Self {
        self.spec.options.retention.allowed_lateness = Some(to_millis(lateness));
        self
    }

    /// The limit on the state that is retained to revise closed windows, shared equally by the tasks. Default: 64 MiB.
    ///
    /// The least recently updated state is evicted first. An event that needs evicted state is a dead letter.
    pub fn retention_bytes(mut self, max_bytes: usize) -> Self {
        self.spec.options.retention.max_bytes = max_bytes;
        self
    }

    /// On a cluster, acks each event as soon as it is in a window's state, as a local job does. A dead worker then
    /// loses its open windows. By default, a cluster holds each ack until the event's windows close, which session and
    /// count windows do not support.
    pub fn ack_on_absorption(mut self) -> Self {
        self.spec.ack_hold_delay = None;
        self
    }

    /// Counts the events in each window.
    pub fn count(self) -> Stream<Windowed<K::Key, u64>> {
        self.aggregate(aggregate::count())
    }

    /// The [`sum`](aggregate::sum) of `value` in each window.
    pub fn sum<N: Number>(self, value: impl Fn(&T) -> N + Clone + Send + 'static) -> Stream<Windowed<K::Key, N::Sum>> {
        self.aggregate(aggregate::sum(value))
    }

    /// Computes an [`aggregate`], or a tuple of them, for each window.
    ///
    /// An event is acked once it is in a window's state. Each task closes windows in the order of their ends. A late
    /// event causes a [`revision`](Windowed::revision), or else is a [dead letter](crate::dead_letter).
    pub fn aggregate<A: Aggregate<T>>(self, aggregate: A) -> Stream<Windowed<K::Key, A::Out>> {
        let (results, late) = self.build(aggregate, false, &());
        late.discard();
        results
    }

    /// Like [`aggregate`](Self::aggregate), but events that would be dead letters go to a second stream.
    pub fn aggregate_with_late<A: Aggregate<T>>(self, aggregate: A) -> WithLate<K::Key, A::Out, T> {
        self.build(aggregate, true, &())
    }

    pub(super) fn build<A: Aggregate<T>>(
        self,
        aggregate: A,
        has_side_stream: bool,
        binding: &impl QueryBinding<K::Key, Vec<Windowed<K::Key, A::State>>>,
    ) -> WithLate<K::Key, A::Out, T> {
        let Self { events, spec } = self;
        let builder = events.start_operator("window");
        let records = match spec.kind {
            WindowKind::Time(assigner) if spec.ack_hold_delay.is_none() => {
                events.add_input_stage("in", &builder, |watermark_generator, key| {
                    let server = binding.create_input_server();
                    PreAggregateBolt::new(watermark_generator, key, aggregate.clone(), assigner, spec.options, server)
                })
            }
            _ => events.add_forward_stage("in", &builder, identity),
        };
        let (rows, late) =
            spec.add_keyed_stage::<FullResults, _, _, _>(builder, records, aggregate.clone(), has_side_stream, binding);
        (rows.map_inline(move |row| row.map(|state| aggregate.finish(state))), late)
    }
}

impl WindowSpec {
    /// Extends the time for which acks are held to cover another input, whose firing delay is `delay`.
    pub(super) fn with_min_hold_delay(self, delay: Duration) -> Self {
        Self { ack_hold_delay: self.ack_hold_delay.map(|current| current.max(delay)), ..self }
    }

    fn describe_operator<M: EmitMode<T, S>, T, S>(self, query_scope: u64) -> OperatorSpec {
        let shape = match self.kind {
            WindowKind::Time(WindowAssigner { length, slide }) => {
                format!("windows of {length} ms that slide by {slide} ms")
            }
            WindowKind::Sessions(gap) => format!("sessions with a gap of {gap} ms"),
            WindowKind::Count(WindowAssigner { length, slide }) => {
                format!("windows of {length} events that slide by {slide}")
            }
        };
        // A window issues new progress tokens for its results. A rejected event may pass through to the side stream.
        let traits = StageTraits {
            absorbs_input: true,
            passes_through: true,
            revisions: if M::ACCEPTS_REVISIONS { RevisionHandling::Replaces } else { RevisionHandling::Accumulates },
            progress: ProgressRole::Restarts,
            query_scope,
            ..StageTraits::INFALLIBLE
        };
        let needs = match (self.kind, self.ack_hold_delay) {
            (_, None) => Needs::default(),
            // The maximum time for which an event stays pending, if event time keeps up with the wall clock.
            (WindowKind::Time(assigner), Some(delay)) => {
                Needs::default().holds_acks(Duration::from_millis(assigner.length.unsigned_abs()).saturating_add(delay))
            }
            (_, Some(_)) => Needs::default().loses_state(
                "a session or count window may stay open indefinitely, so it cannot hold its acks until it closes; \
                 add `.ack_on_absorption()` if a dead worker's open windows may be lost",
            ),
        };
        let counters = &[CounterKind::Late, CounterKind::Absurd, CounterKind::Skipped, CounterKind::Revision];
        OperatorSpec { shape, traits, needs, counters }
    }

    /// Adds the keyed stage. Its results contain the aggregate's state, to which the caller applies
    /// `Aggregate::finish`.
    pub(super) fn add_keyed_stage<M: EmitMode<T, A::State>, K: Key, T: Send + 'static, A: Aggregate<T>>(
        self,
        builder: OperatorBuilder,
        records: Stream<KeyedRecord<K, T, A::State>>,
        aggregate: A,
        has_side_stream: bool,
        binding: &impl QueryBinding<K, Vec<Windowed<K, A::State>>>,
    ) -> WithLate<K, A::State, T> {
        let holds_acks = self.ack_hold_delay.is_some();
        let options = WindowOptions { has_side_stream: has_side_stream || holds_acks, ..self.options };
        let spec = self.describe_operator::<M, T, A::State>(binding.get_scope());
        let create_sliding = |assigner, metrics| {
            WindowOperator::<_, _, _, _, M>::new(SlidingStore::new(assigner), aggregate.clone(), options, metrics)
        };
        let outputs = match self.kind {
            WindowKind::Time(assigner) if holds_acks => {
                let create_operator = |metrics: Arc<OperatorMetrics>| {
                    let timeout_slack = spec.needs.timeout_slack.clone();
                    HeldAckOperator::new(assigner, timeout_slack, || create_sliding(assigner, metrics.clone()))
                };
                builder.add_keyed_stage(records, &spec, create_operator, || None)
            }
            WindowKind::Time(assigner) => {
                let create_operator = |metrics| create_sliding(assigner, metrics);
                builder.add_keyed_stage(records, &spec, create_operator, || binding.create_keyed_server())
            }
            WindowKind::Sessions(gap) => {
                let create_operator = |metrics| {
                    WindowOperator::<_, _, _, _, M>::new(SessionStore::new(gap), aggregate.clone(), options, metrics)
                };
                builder.add_keyed_stage(records, &spec, create_operator, || binding.create_keyed_server())
            }
            WindowKind::Count(assigner) => {
                let create_operator = |metrics| {
                    let store = CountStore::new(assigner, aggregate.clone());
                    WindowOperator::<_, _, _, _, M>::new(store, aggregate.clone(), options, metrics)
                };
                builder.add_keyed_stage(records, &spec, create_operator, || binding.create_keyed_server())
            }
        };
        let (rows, late) = outputs.unzip();
        if holds_acks {
            // Failed results need no local retry: the spout's replay of their events recomputes them.
            return (rows, late);
        }
        // A join's revision adds pairs, and two count windows of a key may have the same start. So neither replaces an
        // earlier result with the same key and start.
        let rows_replace = !M::IS_INCREMENTAL && !matches!(self.kind, WindowKind::Count(_));
        let row_id = rows_replace.then_some(dead_letters::get_row_id as _);
        (rows.retry_rows(RowCodec { row_id, describe: dead_letters::encode_row }), late)
    }
}

opaque_debug!(Windows<T, C, K>);
