//! What one seed stands for: a topology, its input, its faults and a script.

use std::fmt;

use super::event::Event;

/// The wall clock at the start of a simulation, in epoch milliseconds.
pub(super) const START_TIME: i64 = 1_000_000_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Runtime {
    Virtual,
    Threads,
}

pub(super) struct Scenario {
    pub(super) seed: u64,
    pub(super) settings: Settings,
    /// In topological order, with the sources first.
    pub(super) nodes: Vec<Node>,
    /// The events of each source, in the order of arrival.
    pub(super) inputs: Vec<Vec<Event>>,
    pub(super) script: Vec<Action>,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Settings {
    pub(super) runtime: Runtime,
    pub(super) has_state_directory: bool,
    pub(super) has_dead_letter_stream: bool,
    pub(super) redelivers: bool,
    pub(super) batch_size: Option<usize>,
    pub(super) max_tasks: usize,
    pub(super) checkpoint_millis: u64,
    /// Whether `outage_timeout` is shorter than the longest outages.
    pub(super) has_short_outage_timeout: bool,
}

#[derive(Debug)]
pub(super) struct Node {
    pub(super) operator: Operator,
    pub(super) inputs: Vec<Port>,
    pub(super) grouping: Grouping,
    /// `None` for a stage that never fails.
    pub(super) faults: Option<Faults>,
    /// Whether all its input comes in timestamp order from sources that are never idle.
    pub(super) has_ordered_input: bool,
}

/// One of a node's outputs. Only a tee and a split have a second.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Port {
    pub(super) node: usize,
    pub(super) output: usize,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Operator {
    Source(SourceOptions),
    Map,
    TryMap,
    Filter,
    FlatMap,
    Tee,
    Split,
    Merge,
    Retry {
        buffer: Option<usize>,
    },
    /// `dedup`, followed by a fallible stage.
    Dedup,
    MapWithState,
    Process,
    StatefulBolt,
    Window(WindowOptions),
    Join(WindowOptions),
    /// A count window, then a `flat_map` that emits the first `slide` events of each result, and so each event once.
    CountWindow {
        length: u32,
        slide: u32,
    },
    /// A tumbling processing-time window, and a `flat_map` that emits the events of each row.
    ProcessingTimeWindow {
        length: i64,
    },
    RollUp {
        length: i64,
    },
    /// With `hold_millis`, it holds each tuple for that long, and then acks or fails it.
    Sink {
        hold_millis: Option<u64>,
    },
}

#[derive(Clone, Copy, Debug)]
pub(super) struct SourceOptions {
    pub(super) kind: SourceKind,
    pub(super) is_live: bool,
    pub(super) max_pending: usize,
    /// Whether the source ends after its last event, instead of at the end of the script.
    pub(super) ends_early: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum SourceKind {
    /// The job retries from clones.
    Cloned,
    /// The job retries through `Spout::reload`.
    Reloaded,
    /// The job keeps no copy. An external sender resends an event after `Spout::fail`, but not after `Spout::reject`.
    Sender,
    /// The spout is untracked, and a `Stream::retry` follows it.
    Untracked,
}

/// All times are in milliseconds.
#[derive(Clone, Copy, Debug)]
pub(super) struct WindowOptions {
    pub(super) shape: Shape,
    pub(super) lag: u64,
    pub(super) follows_watermarks: bool,
    pub(super) has_early_results: bool,
    pub(super) allowed_lateness: Option<u64>,
    pub(super) retention_bytes: Option<usize>,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Shape {
    Sliding { length: i64, slide: i64 },
    Sessions { gap: i64 },
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Grouping {
    Default,
    Shuffle,
    LocalOrShuffle,
    ByKey,
    PartialKey,
    Global,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Faults {
    /// The share of events for which one or two attempts fail.
    pub(super) flaky_percent: u64,
    /// The share of events that fail with a permanent error.
    pub(super) bad_percent: u64,
    /// Whether one event fails every attempt with an error that is neither `permanent` nor `transient`.
    pub(super) has_unclassified_bad_event: bool,
    /// Whether the errors of an outage are marked as transient.
    pub(super) declares_outages: bool,
}

/// One step of a script. All times are in milliseconds.
#[derive(Clone, Copy, Debug)]
pub(super) enum Action {
    /// `Send(source, count)`: `count` more events arrive at `source`.
    Send(usize, usize),
    /// The job takes at most this many steps, without advancing the clock.
    Step(usize),
    Advance(u64),
    Suspend(u64),
    StepWallClock(i64),
    /// An outage begins at a node.
    BeginOutage(usize),
    EndOutages,
    /// The job is dropped, and started again with other task counts.
    Crash,
    /// The job is drained, and started again with other task counts.
    Drain,
    /// Bad events stop failing.
    Repair,
    /// All dead letters so far are redelivered.
    Redeliver,
}

impl Settings {
    pub(super) fn has_dead_letter_destination(&self) -> bool {
        self.has_state_directory || self.has_dead_letter_stream
    }
}

/// The name of the main stage of `node`.
pub(super) fn get_stage_name(node: usize) -> String {
    format!("n{node}")
}

impl fmt::Display for Scenario {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "  {:?}", self.settings)?;
        for (index, Node { operator, inputs, grouping, faults, .. }) in self.nodes.iter().enumerate() {
            write!(f, "  {} = {operator:?}", get_stage_name(index))?;
            inputs.iter().try_for_each(|port| write!(f, " <- {}.{}", get_stage_name(port.node), port.output))?;
            match self.inputs.get(index) {
                Some(events) => write!(f, ", {} events", events.len())?,
                None => write!(f, ", {grouping:?}")?,
            }
            faults.iter().try_for_each(|faults| write!(f, ", {faults:?}"))?;
            writeln!(f)?;
        }
        write!(f, "  script: {:?}", self.script)
    }
}
