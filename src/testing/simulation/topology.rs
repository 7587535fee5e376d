//! Builds the topology of a scenario for one run.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use fastrand::Rng;

use super::environment::SharedEnvironment;
use super::event::{Event, RetrySource, Total, get_row_id};
use super::faults::FaultInjector;
use super::scenario::{Grouping, Node, Operator, Port, Scenario, Shape, WindowOptions, get_stage_name};
use super::source::SourceSpout;
use super::stages::{EventList, HoldingSink, TotalBolt, TotalProcess, Write, record_total};
use crate::window::aggregate::fold;
use crate::window::{ByValue, EventTime, Events, Windowed, Windows};
use crate::{Many, RetryPolicy, Stream, Topology, sink};

/// Function pointers, so that all operators share one instantiation.
type Clock = EventTime<fn(&Event) -> i64>;
type KeyFunction = ByValue<fn(&Event) -> u8>;

/// The number of keys in the result of a roll-up.
pub(super) const ROLL_UP_KEY_COUNT: u8 = 2;

/// Builds the topology of `scenario`, with random task counts from `rng`.
pub(super) fn build_topology(scenario: &Scenario, environment: &SharedEnvironment, rng: &mut Rng) -> Topology {
    let topology = Topology::new("simulation");
    let mut streams = BTreeMap::new();
    for (index, node) in scenario.nodes.iter().enumerate() {
        let outputs = if let Operator::Source(options) = node.operator {
            let spout = SourceSpout::new(environment.clone(), index, options, &scenario.inputs[index]);
            vec![topology.spout(&get_stage_name(index), spout)]
        } else {
            let injector = FaultInjector::new(scenario, index, environment.clone());
            let inputs = node.inputs.iter().filter_map(|port| streams.remove(port)).collect();
            NodeBuilder { node, index, task_count: rng.usize(1..=scenario.settings.max_tasks), injector }.build(inputs)
        };
        streams.extend(outputs.into_iter().enumerate().map(|(output, stream)| (Port { node: index, output }, stream)));
    }
    if scenario.settings.has_dead_letter_stream {
        let environment = environment.clone();
        topology.dead_letters().sink("records", sink::for_each(move |record| environment.lock().add_record(record)));
    }
    topology
}

struct NodeBuilder<'a> {
    node: &'a Node,
    index: usize,
    task_count: usize,
    injector: FaultInjector,
}

impl NodeBuilder<'_> {
    fn build(&self, mut inputs: Vec<Stream<Event>>) -> Vec<Stream<Event>> {
        let (index, name, mut injector) = (self.index, get_stage_name(self.index), self.injector.clone());
        let input = inputs.remove(0);
        let output = match self.node.operator {
            Operator::Source(_) => input,
            Operator::Map => self.group_input(input).map(move |event| event.replace_id(index)),
            Operator::TryMap => self
                .group_input(input)
                .try_map(move |event| injector.attempt_event(&event).map(|()| event))
                .named(&name),
            Operator::Filter => self.group_input(input).filter(move |event| event.is_selected(index)),
            Operator::FlatMap => self.group_input(input).flat_map(move |event| event.expand_parts(index)),
            Operator::Tee => return <[_; 2]>::from(input.tee()).into(),
            Operator::Split => {
                return <[_; 2]>::from(self.group_input(input).partition(move |event| event.is_selected(index))).into();
            }
            Operator::Merge => input.merge(inputs.remove(0)),
            Operator::Retry { buffer } => {
                let policy = RetryPolicy::default();
                input.retry(buffer.map_or(policy, |capacity| policy.buffer(capacity))).named(&name)
            }
            Operator::Dedup => {
                let events = input.event_time(get_timestamp as fn(&Event) -> i64).key_by(|event| event.dedup_key);
                let distinct = events.tasks(self.task_count).named(&format!("{name}-dedup")).dedup(Duration::MAX);
                let normalize = move |event| injector.attempt_event(&event).map(|()| event.normalize_duplicate(index));
                self.group_input(distinct).try_map(normalize).named(&name)
            }
            Operator::MapWithState => self.key_events(input).map_with_state(Duration::MAX, move |total, event| {
                Total::add_event(total, &event);
                record_total(&injector, event, *total)
            }),
            Operator::Process => self.key_events(input).process(TotalProcess(injector)),
            Operator::StatefulBolt => {
                let bolt = TotalBolt { injector, totals: BTreeMap::new() };
                input.by_key(get_key).tasks(self.task_count).bolt(&name, bolt)
            }
            Operator::Window(options) => {
                let rows = self.assign_windows(input, options).aggregate(EventList);
                self.convert_rows(rows, move |row| {
                    Event::new_row(index, row.key, (row.start, row.end), Total::from_events(&row.value))
                })
            }
            Operator::Join(options) => {
                let right = self.key_events(inputs.remove(0)).lag(Duration::from_millis(options.lag));
                self.convert_rows(self.assign_windows(input, options).join(right), move |pair| {
                    Event::new_pair(index, (pair.start, pair.end), &pair.value.0, &pair.value.1)
                })
            }
            Operator::CountWindow { length, slide } => {
                let rows = self.key_events(input).sliding_count(length, slide).aggregate(EventList);
                self.emit_events(rows, slide as usize)
            }
            Operator::ProcessingTimeWindow { length } => {
                let events = input.key_by(get_key).tasks(self.task_count).named(&name);
                self.emit_events(events.tumbling(to_duration(length)).aggregate(EventList), usize::MAX)
            }
            Operator::RollUp { length } => self.add_roll_up(input, length),
            Operator::Sink { hold_millis } => {
                self.add_sink(self.group_input(input), hold_millis);
                return Vec::new();
            }
        };
        vec![output]
    }

    fn group_input(&self, input: Stream<Event>) -> Stream<Event, Many> {
        let grouped = match self.node.grouping {
            Grouping::Default => input,
            Grouping::Shuffle => input.shuffle(),
            Grouping::LocalOrShuffle => input.local_or_shuffle(),
            Grouping::ByKey => input.by_key(get_key),
            Grouping::PartialKey => input.partial_key(get_key),
            Grouping::Global => input.global(),
        };
        grouped.tasks(self.task_count)
    }

    fn key_events(&self, input: Stream<Event>) -> Events<Event, Clock, KeyFunction> {
        let events = input.event_time(get_timestamp as fn(&Event) -> i64).key_by(get_key as fn(&Event) -> u8);
        events.tasks(self.task_count).named(&get_stage_name(self.index))
    }

    fn assign_windows(&self, input: Stream<Event>, options: WindowOptions) -> Windows<Event, Clock, KeyFunction> {
        let mut events = self.key_events(input).lag(Duration::from_millis(options.lag));
        if options.follows_watermarks {
            events = events.follow_watermarks();
        }
        let mut windows = match options.shape {
            Shape::Sliding { length, slide } => events.sliding(to_duration(length), to_duration(slide)),
            Shape::Sessions { gap } => events.sessions(to_duration(gap)),
        };
        if options.has_early_results {
            windows = windows.early_results(Duration::from_millis(700));
        }
        if let Some(lateness) = options.allowed_lateness {
            windows = windows.allowed_lateness(Duration::from_millis(lateness));
        }
        if let Some(max_bytes) = options.retention_bytes {
            windows = windows.retention_bytes(max_bytes);
        }
        windows
    }

    /// Emits the first `max_count` events of each row.
    fn emit_events(&self, rows: Stream<Windowed<u8, Vec<Event>>>, max_count: usize) -> Stream<Event> {
        let (index, retry_source) = (self.index, RetrySource::Job);
        rows.flat_map(move |row| {
            let root_id = get_row_id(index, row.key, row.start);
            let events = row.value.into_iter().take(max_count);
            events.map(move |event| Event { root_id, version: None, retry_source, ..event })
        })
    }

    /// Converts each final window result to an event, and records the first revision in `NodeLog::revised_row`.
    fn convert_rows<V: Send + 'static>(
        &self,
        rows: Stream<Windowed<u8, V>>,
        convert: impl Fn(&Windowed<u8, V>) -> Event + Clone + Send + 'static,
    ) -> Stream<Event> {
        let (environment, index) = (self.injector.environment.clone(), self.index);
        rows.tasks(self.task_count).filter_map(move |row| {
            let event = Event { revision: row.revision, ..convert(&row) };
            if row.revision > 0 {
                environment.lock().nodes[index].revised_row.get_or_insert(event);
            }
            row.is_final.then_some(event)
        })
    }

    fn add_roll_up(&self, input: Stream<Event>, length: i64) -> Stream<Event> {
        let rows = self.group_input(input).map(|event| {
            Windowed::new(event.key, event.start, event.timestamp + 1, event).with_revision(event.revision)
        });
        let add_row = |total: &mut Total, row: &Windowed<u8, Event>| total.add_event(&row.value);
        let totals = rows
            .roll_up()
            .key_by(|key| key % ROLL_UP_KEY_COUNT)
            .tumbling(to_duration(length))
            .tasks(self.task_count)
            .named(&get_stage_name(self.index))
            .aggregate(fold(Total::default(), add_row, |total, other| total.merge(*other)));
        let index = self.index;
        self.convert_rows(totals, move |row| Event::new_row(index, row.key, (row.start, row.end), row.value))
    }

    fn add_sink(&self, input: Stream<Event, Many>, hold_millis: Option<u64>) {
        let (name, mut injector) = (get_stage_name(self.index), self.injector.clone());
        if let Some(delay) = hold_millis.map(Duration::from_millis) {
            return input.sink(&name, HoldingSink { injector, delay, queue: VecDeque::new() });
        }
        let mut write_event = move |event| Write::new(&injector, event).commit(&mut injector);
        match self.node.faults {
            Some(_) => input.sink(&name, sink::try_for_each(write_event)),
            None => input.sink(&name, sink::for_each(move |event| _ = write_event(event))),
        }
    }
}

fn get_timestamp(event: &Event) -> i64 {
    event.timestamp
}

fn get_key(event: &Event) -> u8 {
    event.key
}

fn to_duration(millis: i64) -> Duration {
    Duration::from_millis(millis.unsigned_abs())
}
