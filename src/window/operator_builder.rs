//! Adds the two stages of an operator to the topology.

use std::sync::Arc;
use std::time::Duration;

use super::Events;
use super::events::StageOptions;
use super::forward::ForwardBolt;
use super::key::{Key, KeyOf};
use super::keyed_operator::{KeyedOperatorBolt, Operator, OperatorSpec};
use super::keyed_record::KeyedRecord;
use super::operator_metrics::OperatorMetrics;
use super::query::KeyedServer;
use super::time::{EventTime, TimeOf, WatermarkStrategy};
use super::watermark_generator::WatermarkGenerator;
use super::watermark_registry::{SharedRegistry, WatermarkRegistry};
use crate::base::key_hash::{get_task_index, key_hash};
use crate::{Bolt, Stream};

impl<T: Send + 'static, C: TimeOf<T>, K: KeyOf<T>> Events<T, C, K> {
    pub(super) fn refuse(&self, message: impl Into<String>) {
        self.inputs[0].refuse(message);
    }

    pub(super) fn on_cluster(&self) -> bool {
        self.inputs[0].is_for_cluster()
    }

    /// The maximum delay between a window's end and its firing, if event time keeps up with the wall clock.
    /// `Duration::MAX` if firing may require new input.
    pub(super) fn get_firing_delay(&self) -> Duration {
        match (C::IS_EVENT_TIME, self.strategy.follows_upstream) {
            (false, _) => Duration::ZERO,
            (true, false) => self.strategy.lag.saturating_add(self.strategy.get_idle_timeout()),
            (true, true) => Duration::MAX,
        }
    }

    /// Starts to build an operator. Its default name is derived from `kind`.
    pub(super) fn start_operator(&self, kind: &'static str) -> OperatorBuilder {
        let name = self.stages.name.clone().unwrap_or_else(|| self.inputs[0].generate_name(kind));
        OperatorBuilder {
            name,
            first_stage: self.inputs[0].stage_count(),
            stages: self.stages.clone(),
            registry: WatermarkRegistry::new_shared(),
            is_prepartitioned: self.on_cluster(),
        }
    }

    /// Adds the input stage, named `{builder.name}-{side}`. `side` is `in`, or `left` or `right` in a join. `bolt`
    /// creates the bolt of each task.
    pub(super) fn add_input_stage<B: Bolt<T>>(
        self,
        side: &'static str,
        builder: &OperatorBuilder,
        mut bolt: impl FnMut(WatermarkGenerator<C>, K) -> B,
    ) -> Stream<B::Out> {
        let Self { inputs, clock, key, mut strategy, .. } = self;
        let name = &format!("{}-{side}", builder.name);
        let watermark_generator =
            |strategy| WatermarkGenerator::new(clock.clone(), strategy, builder.registry.clone(), side);
        if !builder.is_prepartitioned {
            return append_to_each(inputs, name, |input, name| {
                let tasks = 0..input.sending_tasks();
                input.bolts(name, tasks.map(|_| bolt(watermark_generator(strategy), key.clone())))
            });
        }
        let events = if C::IS_EVENT_TIME && !strategy.follows_upstream {
            add_watermarks(inputs, &format!("{name}-watermarks"), clock.clone(), strategy)
        } else {
            append_to_each(inputs, name, |input, _| input)
        };
        strategy.follows_upstream = C::IS_EVENT_TIME;
        let key_selector = key.clone();
        events
            .direct(move |event, tasks| get_task_index(key_hash(&*key_selector.key(event)), tasks))
            .tasks(builder.stages.tasks)
            .stage(name, (), |()| bolt(watermark_generator(strategy), key.clone()))
    }

    /// Adds an input stage that emits `wrap(event)` as a keyed record, with no pre-aggregation.
    pub(super) fn add_forward_stage<E: Send + 'static, S: Send + 'static>(
        self,
        side: &'static str,
        builder: &OperatorBuilder,
        wrap: impl Fn(T) -> E + Copy + Send + 'static,
    ) -> Stream<KeyedRecord<K::Key, E, S>> {
        self.add_input_stage(side, builder, |watermark_generator, key| {
            ForwardBolt::new(watermark_generator, move |event, timestamp| {
                KeyedRecord::event(key.key(&event).into_owned(), timestamp, wrap(event))
            })
        })
    }
}

impl<T: Send + 'static, F> Events<T, EventTime<F>>
where
    EventTime<F>: TimeOf<T>,
{
    /// Emits the events unchanged, with watermarks for a downstream [`follow_watermarks`](Self::follow_watermarks) or
    /// [`Bolt::watermark`].
    pub fn watermarks(self) -> Stream<T> {
        let name = self.start_operator("watermarks").name;
        add_watermarks(self.inputs, &name, self.clock, self.strategy)
    }
}

/// Calls `add` to append a stage to each of `inputs`, and merges their outputs. A stage that has as many tasks as its
/// input is fused to it.
fn append_to_each<T, U: Send + 'static>(
    inputs: Vec<Stream<T>>,
    name: &str,
    mut add: impl FnMut(Stream<T>, &str) -> Stream<U>,
) -> Stream<U> {
    let stages = inputs.into_iter().zip(1..).map(|(input, ordinal)| match ordinal {
        1 => add(input, name),
        _ => add(input, &format!("{name}-{ordinal}")),
    });
    stages.reduce(Stream::merge).expect("a stream has a source")
}

fn add_watermarks<T: Send + 'static>(
    inputs: Vec<Stream<T>>,
    name: &str,
    clock: impl TimeOf<T>,
    strategy: WatermarkStrategy,
) -> Stream<T> {
    // Downstream stages cannot tell this stage's registry which watermark they wait for, so emit watermarks more often
    // while input is idle.
    let strategy = WatermarkStrategy { heartbeat: Duration::from_millis(100), ..strategy };
    let registry = WatermarkRegistry::new_shared();
    let bolt = |_| {
        let watermark_generator = WatermarkGenerator::new(clock.clone(), strategy, registry.clone(), "in");
        ForwardBolt::new(watermark_generator, |event, _| event).standalone()
    };
    append_to_each(inputs, name, |input, name| {
        let tasks = 0..input.sending_tasks();
        input.before_portable_edge(|input| input.bolts(name, tasks.map(bolt)))
    })
}

/// The name and the settings that the two stages of one operator share.
pub(super) struct OperatorBuilder {
    name: String,
    first_stage: usize,
    stages: StageOptions,
    registry: SharedRegistry,
    /// Whether events are partitioned by key before the input stage. On a cluster, that keeps all users of one
    /// `registry` in one process.
    is_prepartitioned: bool,
}

impl OperatorBuilder {
    /// Adds the keyed stage. `operator` creates the operator of each task, and `create_query_server` its query server.
    pub(super) fn add_keyed_stage<K: Key, E: Send + 'static, S: Send + 'static, O>(
        self,
        mut records: Stream<KeyedRecord<K, E, S>>,
        spec: &OperatorSpec,
        mut operator: impl FnMut(Arc<OperatorMetrics>) -> O,
        create_query_server: impl Fn() -> Option<Box<dyn KeyedServer<O>>>,
    ) -> Stream<O::Out>
    where
        O: Operator<Key = K, Event = E, Partial = S>,
    {
        let StageOptions { tasks, blocking, max_entries, .. } = self.stages;
        if tasks > 1 && !self.is_prepartitioned {
            records = records.by_key_ref(|record| &record.key);
        }
        if blocking {
            records = records.blocking();
        }
        let results = records.tasks(tasks).stage(&self.name, (), |()| {
            let metrics = OperatorMetrics::new();
            let (operator, query_server) = (operator(metrics.clone()), create_query_server());
            KeyedOperatorBolt::new(operator, query_server, spec.clone(), self.registry.clone(), metrics, max_entries)
        });
        results.group_stages_from(self.first_stage)
    }
}
