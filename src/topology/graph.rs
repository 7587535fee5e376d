//! The logical graph of a topology, with its validation and dataflow analysis.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use super::port::ConnectionCheck;
use super::wiring::{LocalTasks, NodeDataflow, Wiring};
use crate::base::dataflow::{Downstream, StageTraits};
use crate::runtime::Stage;
use crate::{Error, Needs, Tracking};

/// The maximum number of tasks in a stage. An edge has up to one channel for each pair of tasks.
pub(crate) const MAX_TASKS: usize = 1024;

/// The maximum number of channels on one edge. Each takes about 4 KiB while empty.
const MAX_CHANNELS: usize = 65_536;

/// A stage in the logical graph. Its tasks and channels are created once it is known which run in this process.
#[cfg_attr(not(feature = "cluster"), allow(dead_code))]
pub(crate) struct Node {
    pub(crate) name: Arc<str>,
    pub(crate) tasks: usize,
    pub(super) blocking: bool,
    /// Empty for a spout.
    pub(crate) edges: Vec<Edge>,
    /// The cluster requirements of each task.
    pub(crate) needs: Vec<Needs>,
    /// The tracking settings of each task of a spout.
    pub(crate) tracking: Vec<Option<Tracking>>,
    /// `None` for a spout.
    pub(super) traits: Option<StageTraits>,
    pub(super) wire: Wire,
}

/// Adds a node's local tasks to the wiring, given the node's index.
type Wire = Box<dyn FnOnce(&mut Wiring, usize) + Send>;

/// One of a node's inputs.
#[cfg_attr(not(feature = "cluster"), allow(dead_code))]
pub(crate) struct Edge {
    pub(crate) from: usize,
    /// The name of its grouping, or empty for the default.
    pub(super) label: &'static str,
    pub(crate) portable: bool,
    /// Whether its grouping routes tuples to specific tasks, unlike a shuffle.
    pub(crate) is_routed: bool,
}

/// The validated nodes, in topological order.
pub(crate) struct Nodes(pub(crate) Vec<Node>);

impl Nodes {
    /// Returns the task assignment for a job that runs entirely in this process.
    pub(crate) fn local_tasks(&self) -> Vec<LocalTasks> {
        let local = |node: &Node| LocalTasks {
            name: node.name.clone(),
            blocking: node.blocking,
            tasks: 0..node.tasks,
            share: None,
        };
        self.0.iter().map(local).collect()
    }

    /// Computes the downstream properties of each node's output and of each of its input edges.
    ///
    /// With `assume_fallible`, every stage is treated as able to fail, because the test kit can inject failures.
    pub(super) fn analyze(&self, assume_fallible: bool, is_durable: bool) -> Vec<NodeDataflow> {
        let mut outputs = vec![None::<Downstream>; self.0.len()];
        let mut dataflow = Vec::new();
        for (index, node) in self.0.iter().enumerate().rev() {
            let traits = node.traits.unwrap_or(StageTraits::INFALLIBLE).resolve(is_durable);
            let traits = StageTraits { can_fail: traits.can_fail || assume_fallible, ..traits };
            let (output, input) = (outputs[index], Downstream::of_stage(traits, outputs[index]));
            let on_edge = |edge: &Edge| {
                let is_paired = edge.label.is_empty() && self.0[edge.from].tasks == node.tasks;
                // A non-shuffle grouping, such as by key, directly before a sink preserves the order
                // within each sink task.
                let is_routed_to_sink = edge.is_routed && output.is_none() && edge.label != "partial key";
                let is_parallel = node.tasks > 1 && !is_paired && !is_routed_to_sink && edge.label != "global";
                Downstream {
                    fans_out: input.fans_out || matches!(edge.label, "all" | "custom"),
                    merges: input.merges || node.edges.len() > 1,
                    reorders: input.reorders || (is_parallel && input.has_sink),
                    ..input
                }
            };
            let edges: Vec<_> = node.edges.iter().map(on_edge).collect();
            for (edge, &downstream) in node.edges.iter().zip(&edges) {
                outputs[edge.from] = Some(outputs[edge.from].map_or(downstream, |other| other.union(downstream)));
            }
            dataflow.push(NodeDataflow { output: output.unwrap_or_default(), edges });
        }
        dataflow.reverse();
        dataflow
    }

    pub(crate) fn wire(self, mut wiring: Wiring) -> Vec<Stage> {
        self.0.into_iter().enumerate().for_each(|(index, node)| (node.wire)(&mut wiring, index));
        wiring.stages
    }
}

#[derive(Default)]
pub(super) struct Graph {
    /// Whether operators are built with the ack semantics of a cluster. Fixed when the topology is created.
    is_for_cluster: bool,
    /// Whether some operator was built with the ack semantics of a local job.
    pub(super) has_local_operator: bool,
    pub(super) nodes: Vec<Node>,
    /// For each output, its node and a check that it is connected. A cluster submitter needs this because it creates no
    /// channels, and so would not notice an unconnected output.
    pub(super) outputs: Vec<(usize, ConnectionCheck)>,
    /// Maps the last node of a multi-stage operator to its first node.
    pub(super) operators: HashMap<usize, usize>,
    /// The first validation error, deferred to `start` so that builder methods need not return a `Result`.
    error: Option<String>,
    /// The number of generated names so far, by operator kind.
    kinds: HashMap<&'static str, usize>,
    queryable_stage_count: u32,
}

impl Graph {
    pub(super) fn new(is_for_cluster: bool) -> Self {
        Self { is_for_cluster, ..Self::default() }
    }

    /// Returns whether an operator must use a cluster's ack semantics. If not, sets `has_local_operator`.
    pub(super) fn is_for_cluster(&mut self) -> bool {
        self.has_local_operator |= !self.is_for_cluster;
        self.is_for_cluster
    }

    pub(super) fn add(&mut self, node: Node) -> usize {
        self.check_tasks(&node.name, node.tasks);
        for edge in &node.edges {
            let senders = self.nodes[edge.from].tasks;
            if senders * node.tasks > MAX_CHANNELS && (senders != node.tasks || !edge.label.is_empty()) {
                let (name, tasks) = (&node.name, node.tasks);
                self.refuse(format!(
                    "stage `{name}` needs {senders} × {tasks} channels; use fewer tasks, for at most {MAX_CHANNELS}"
                ));
            }
        }
        self.nodes.push(node);
        self.nodes.len() - 1
    }

    /// Renames `node` and the other stages of its operator, whose saved state is also identified by stage name.
    pub(super) fn rename(&mut self, node: usize, name: &str) {
        let first = self.operators.get(&node).copied().unwrap_or(node);
        let Some(old) = self.nodes.get(node).map(|stage| stage.name.clone()) else { return };
        for stage in &mut self.nodes[first..=node] {
            if let Some(suffix) = stage.name.strip_prefix(&*old) {
                stage.name = format!("{name}{suffix}").into();
            }
        }
    }

    pub(super) fn check_tasks(&mut self, stage: &str, tasks: usize) {
        if !(1..=MAX_TASKS).contains(&tasks) {
            self.refuse(format!("stage `{stage}` has {tasks} tasks; choose from 1 to {MAX_TASKS}"));
        }
    }

    pub(super) fn refuse(&mut self, error: impl Into<String>) {
        self.error.get_or_insert_with(|| error.into());
    }

    /// Returns the next name for `kind`: `map-1`, `map-2` and so on.
    pub(super) fn generate_name(&mut self, kind: &'static str) -> String {
        let count = self.kinds.entry(kind).or_default();
        *count += 1;
        format!("{kind}-{count}")
    }

    /// Returns an unused value for `StageTraits::query_scope`.
    pub(super) fn allocate_query_scope(&mut self) -> u64 {
        self.queryable_stage_count += 1;
        1u64.checked_shl(self.queryable_stage_count - 1).unwrap_or_else(|| {
            self.refuse(format!("a topology can have at most {} queryable stages", u64::BITS));
            0
        })
    }

    pub(super) fn finish(mut self) -> Result<Nodes, Error> {
        let mut names = HashSet::new();
        if let Some(stage) = self.nodes.iter().find(|stage| stage.name.is_empty() || !names.insert(stage.name.clone()))
        {
            self.refuse(match &*stage.name {
                "" => "a stage has an empty name".into(),
                name => format!("two stages are called `{name}`; give each its own name"),
            });
        }
        let check = |(node, check_connected): &(usize, ConnectionCheck)| check_connected(&self.nodes.get(*node)?.name);
        if let Some(error) = self.outputs.iter().find_map(check) {
            self.refuse(error);
        }
        if self.nodes.is_empty() {
            self.refuse("the topology is empty; add a spout and a sink");
        }
        self.error.map_or(Ok(Nodes(self.nodes)), |error| Err(Error::config(error)))
    }
}
