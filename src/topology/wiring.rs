//! Converts the graph's nodes into stages, and creates the channels between those that run in this process.

use std::any::Any;
use std::ops::Range;
use std::sync::Arc;

use super::port::{Outlets, Port};
use crate::api::settings::Settings;
use crate::base::dataflow::{Downstream, ProgressRole};
use crate::channel::batch_channel::{BatchReceiver, BatchSender, create_channel};
use crate::channel::grouping::Grouping;
use crate::runtime::Stage;
use crate::sync::notifier::TaskNotifier;
use crate::task::{BoltTask, InputGate, Partitioner, Task};
use crate::{Bolt, Context, Error};

/// Creates one grouping for each sending task.
pub(crate) type MakeGrouping<T> = Arc<dyn Fn() -> Grouping<T> + Send + Sync>;

/// Builds this process's end of an edge to or from another process, given the receiving node and the edge's index among
/// its inputs. For the receiving end, returns the stage and the port that emit the received tuples.
pub(crate) type ConnectRemote<T> = fn(&mut Wiring, (usize, usize), Source<T>) -> Option<(usize, Port<T>)>;

/// One of the upstream outputs that a stream merges.
pub(crate) struct Source<T> {
    /// The sending node.
    pub(crate) node: usize,
    pub(crate) port: Port<T>,
    pub(crate) grouping: Option<MakeGrouping<T>>,
    /// The grouping's name, for diagrams.
    pub(super) label: &'static str,
    /// Set if the edge is portable, which lets it cross between processes on a cluster.
    pub(crate) connect_remote: Option<ConnectRemote<T>>,
}

/// The result of `Nodes::analyze` for one node.
pub(super) struct NodeDataflow {
    pub(super) output: Downstream,
    /// The downstream properties of each of the node's input edges.
    pub(super) edges: Vec<Downstream>,
}

/// The subset of a node's tasks that runs in this process.
#[derive(Clone)]
pub(crate) struct LocalTasks {
    pub(crate) name: Arc<str>,
    pub(crate) blocking: bool,
    /// The indexes of the node's spout or bolt instances that run here. Empty if all run elsewhere.
    pub(crate) tasks: Range<usize>,
    /// If other processes also run tasks of the node: the index of the first local task, and the total task count.
    pub(crate) share: Option<(usize, usize)>,
}

impl LocalTasks {
    /// Returns the instances in `all` that run in this process.
    pub(super) fn select_local<B>(&self, mut all: Vec<B>) -> Vec<B> {
        all.drain(self.tasks.clone()).collect()
    }
}

pub(crate) struct Wiring {
    /// The local tasks of each node.
    pub(crate) local_tasks: Vec<LocalTasks>,
    /// The index in `stages` of each node that has been wired.
    stage_indexes: Vec<Option<usize>>,
    pub(super) stages: Vec<Stage>,
    /// The dataflow analysis of each node. Empty on a cluster, where Storm performs retries.
    pub(super) dataflow: Vec<NodeDataflow>,
    /// The connections to other processes, which only a [`ConnectRemote`] function reads.
    #[cfg_attr(not(feature = "cluster"), allow(dead_code))]
    pub(crate) remote_edges: Option<Box<dyn Any>>,
}

impl Wiring {
    pub(crate) fn new(local_tasks: Vec<LocalTasks>) -> Self {
        Self {
            stage_indexes: vec![None; local_tasks.len()],
            local_tasks,
            stages: Vec::new(),
            dataflow: Vec::new(),
            remote_edges: None,
        }
    }

    fn get_downstream(&self, node: usize) -> Downstream {
        self.dataflow.get(node).map(|dataflow| dataflow.output).unwrap_or_default()
    }

    /// Adds a stage with no inputs, and returns its index.
    pub(crate) fn add_source_stage(
        &mut self,
        local: &LocalTasks,
        build: impl FnOnce(&[Context], Settings) -> Result<Vec<Box<dyn Task>>, Error> + Send + 'static,
    ) -> usize {
        self.stages.push(Stage {
            has_shuffled_input: false,
            name: local.name.clone(),
            notifiers: local.tasks.clone().map(|_| TaskNotifier::new()).collect(),
            inputs: Vec::new(),
            channels: Vec::new(),
            fused_to: None,
            blocking: local.blocking,
            share: local.share,
            downstream: Downstream::default(),
            is_origin: true,
            build: Box::new(build),
        });
        self.stages.len() - 1
    }

    /// Adds the local tasks of the source `node`. `make` receives their outlets.
    pub(super) fn spout<T: Send + 'static>(
        &mut self,
        node: usize,
        port: Port<T>,
        make: impl FnOnce(Outlets<T>, &[Context], Settings) -> Result<Vec<Box<dyn Task>>, Error> + Send + 'static,
    ) {
        let local = self.local_tasks[node].clone();
        if !local.tasks.is_empty() {
            let build =
                move |contexts: &[Context], settings| make(port.resolve(contexts, settings)?, contexts, settings);
            let stage = self.add_source_stage(&local, build);
            (self.stage_indexes[node], self.stages[stage].downstream) = (Some(stage), self.get_downstream(node));
        }
    }

    /// Adds the local tasks of the bolt `node`, and this process's end of each of its input edges.
    pub(super) fn bolt<T: Send + 'static, B: Bolt<T>>(
        &mut self,
        node: usize,
        sources: Vec<Source<T>>,
        bolts: Vec<B>,
        port: Port<B::Out>,
    ) {
        let local = self.local_tasks[node].clone();
        let bolts = local.select_local(bolts);
        let notifiers: Vec<_> = bolts.iter().map(|_| TaskNotifier::new()).collect();
        let mut receivers: Vec<_> = notifiers.iter().map(|_| Vec::new()).collect();
        let (mut inputs, mut fused_to, mut has_shuffled_input) = (Vec::new(), None, false);
        for (index, source) in sources.into_iter().enumerate() {
            let (input, port, grouping, paired) = match (self.stage_indexes[source.node], &notifiers[..]) {
                (None, []) => continue,
                (Some(input), [_, ..]) => {
                    let from = &self.stages[input];
                    let paired = source.grouping.is_none() && from.notifiers.len() == notifiers.len();
                    (input, source.port, source.grouping, paired)
                }
                _ => match source.connect_remote.and_then(|connect_remote| connect_remote(self, (node, index), source))
                {
                    Some((input, port)) => (input, port, None, true),
                    None => continue,
                },
            };
            inputs.push(input);
            has_shuffled_input |= grouping.as_ref().map_or(!paired, |make| make().is_shuffle());
            let fuses = paired && !local.blocking && !self.stages[input].blocking;
            fused_to = fused_to.or(fuses.then_some(input));
            let routes = create_channels(&self.stages[input].notifiers, &notifiers, grouping, paired, &mut receivers);
            let downstream = self.dataflow.get(node).map(|dataflow| dataflow.edges[index]).unwrap_or_default();
            port.connect(move |_, _| {
                Ok(routes
                    .into_iter()
                    .map(|(channels, grouping)| Box::new(Partitioner::new(channels, grouping, downstream)) as _)
                    .collect())
            });
        }
        if bolts.is_empty() {
            return;
        }

        let channels = receivers.iter().flatten().map(|receiver| receiver.channel.clone()).collect();
        let (downstream, is_origin) =
            (self.get_downstream(node), bolts[0].get_traits().progress == ProgressRole::Restarts);
        let build = Box::new(move |contexts: &[Context], settings| {
            let tasks = bolts.into_iter().zip(receivers).zip(port.resolve(contexts, settings)?).zip(contexts);
            let task =
                |(((bolt, channels), outlet), cx)| BoltTask::new(bolt, InputGate::new(channels), outlet, cx, settings);
            Ok(tasks.map(task).map(|task| Box::new(task) as Box<dyn Task>).collect())
        });
        let LocalTasks { name, blocking, share, .. } = local;
        self.stage_indexes[node] = Some(self.stages.len());
        self.stages.push(Stage {
            name,
            notifiers,
            inputs,
            channels,
            fused_to,
            blocking,
            has_shuffled_input,
            share,
            downstream,
            is_origin,
            build,
        });
    }
}

/// Creates a channel from each sending task to each receiving task, or only between equal indexes if `paired`.
fn create_channels<T: Send + 'static>(
    from: &[Arc<TaskNotifier>],
    to: &[Arc<TaskNotifier>],
    grouping: Option<MakeGrouping<T>>,
    paired: bool,
    receivers: &mut [Vec<BatchReceiver<T>>],
) -> Vec<(Vec<BatchSender<T>>, Grouping<T>)> {
    let routes = from.iter().enumerate().map(|(index, sender)| {
        let targets = if paired { index..index + 1 } else { 0..to.len() };
        let channels = targets.map(|target| {
            let (sender, receiver) = create_channel(sender, &to[target]);
            receivers[target].push(receiver);
            sender
        });
        let grouping = grouping.as_ref().map_or(Grouping::Shuffle, |make| make());
        (channels.collect(), grouping)
    });
    routes.collect()
}
