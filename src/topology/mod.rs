//! The public builder API: a topology, and the streams that connect its stages.

pub(crate) mod deployment;
mod diagram;
pub(crate) mod graph;
mod groupings;
mod operators;
pub(crate) mod port;
mod retries;
mod stream;
pub(crate) mod wiring;

use std::sync::Arc;

use parking_lot::Mutex;

use graph::{Graph, Node, Nodes};
use port::Port;
pub use stream::{Copies, Many, One, Stream};
use wiring::Wiring;

use crate::api::control::Observer;
use crate::api::reliable::DeadLetter;
use crate::api::spout::Reliable;
use crate::base::time::Clock;
use crate::dead_letter::{self, Record};
use crate::runtime::{DeadLetterSetup, Plan};
use crate::task::{DeadLetterSpout, SpoutTask, Task, Threaded};
use crate::{Config, Counter, Error, Job, Spout, SteppedJob};

/// A graph of spouts and bolts, built once and then started.
///
/// Each stage consumes its input stream, so a cycle or a type mismatch does not compile. [`Topology::start`] reports
/// any other error, such as a duplicate stage name or an unconnected stream.
pub struct Topology {
    name: String,
    graph: Arc<Mutex<Graph>>,
    counters: Mutex<Vec<Observer>>,
    dead_letters: Mutex<DeadLetterSetup>,
}

impl Topology {
    /// Creates an empty topology. `name` appears in reports and logs.
    pub fn new(name: impl Into<String>) -> Self {
        Self::with_mode(name.into(), deployment::is_cluster())
    }

    /// Creates an empty topology whose operators get a cluster's ack semantics if `is_for_cluster`.
    pub(crate) fn with_mode(name: String, is_for_cluster: bool) -> Self {
        let graph = Arc::new(Mutex::new(Graph::new(is_for_cluster)));
        Self { name, graph, counters: Mutex::default(), dead_letters: Mutex::default() }
    }

    /// Adds a spout with one task, and returns its stream.
    pub fn spout<S: Spout>(&self, name: &str, spout: S) -> Stream<S::Item> {
        self.spouts(name, [spout])
    }

    /// Adds a spout with one task for each of `spouts`.
    pub fn spouts<S: Spout>(&self, name: &str, spouts: impl IntoIterator<Item = S>) -> Stream<S::Item> {
        self.add(name, spouts.into_iter().collect(), None)
    }

    /// Adds a reliable spout, and also returns the stream of its tuples that have exhausted their retries.
    ///
    /// The spout's tuple is acked once its dead letter is processed, and fails if the dead letter fails too.
    pub fn spout_with_dead_letters<S: Spout<Item: Clone>>(
        &self,
        name: &str,
        spout: Reliable<S>,
    ) -> (Stream<S::Item>, Stream<DeadLetter<S::Item>>) {
        let port = Port::new();
        let stream = self.add(name, vec![spout], Some(port.clone()));
        let dead_letters = stream.sibling(port);
        (stream, dead_letters)
    }

    /// Adds the stage `dead-letters`, and returns its stream: a [record](crate::dead_letter) of each item that the job
    /// could not process. Default: records go to the state directory, if there is one.
    ///
    /// A record that a stage fails is retried. With a state directory, a record is emitted once a checkpoint contains
    /// it, and an undelivered record survives a crash.
    pub fn dead_letters(&self) -> Stream<Record> {
        let queue = self.dead_letters.lock().queue.clone();
        if !queue.enable_stream() {
            self.graph.lock().refuse("`dead_letters` was called twice; use `tee` to feed two stages");
        }
        self.spout(dead_letter::STAGE, DeadLetterSpout::new(queue))
    }

    /// Like [`JobHandle::redeliver`](crate::JobHandle::redeliver), at the start of the job. A record from an iterator
    /// spout holds a position, so in a later run it can be redelivered only this way.
    ///
    /// Returns the records for which [`Record::can_redeliver`] is false. A record whose origin stage is missing fails
    /// the start.
    #[must_use = "these records will not be redelivered"]
    pub fn redeliver(&self, records: impl IntoIterator<Item = Record>) -> Vec<Record> {
        let (accepted, refused): (Vec<_>, _) = records.into_iter().partition(Record::can_redeliver);
        self.dead_letters.lock().to_redeliver.extend(accepted);
        refused
    }

    fn add<S: Spout>(&self, name: &str, spouts: Vec<S>, dead: Option<Port<DeadLetter<S::Item>>>) -> Stream<S::Item> {
        let (port, stage_port) = Port::pair();
        let node = Node {
            name: name.into(),
            tasks: spouts.len(),
            blocking: spouts.iter().any(S::is_blocking),
            edges: Vec::new(),
            needs: spouts.iter().map(S::needs).collect(),
            tracking: spouts.iter().map(S::tracking).collect(),
            traits: None,
            wire: Box::new(move |wiring, node| {
                let spouts = wiring.local_tasks[node].select_local(spouts);
                wiring.spout(node, stage_port, move |outlets, contexts, settings| {
                    let dead = dead.map(|port| port.resolve(contexts, settings)).transpose()?;
                    let mut dead_outlets = dead.into_iter().flatten();
                    let task = |((spout, outlet), cx): ((S, _), &crate::Context)| -> Box<dyn Task> {
                        let dead_outlet = dead_outlets.next();
                        if spout.is_blocking() && cx.is_durable() && !settings.clock.is_virtual() {
                            Box::new(SpoutTask::new(Threaded::new(spout, cx), outlet, dead_outlet, cx, settings))
                        } else {
                            Box::new(SpoutTask::new(spout, outlet, dead_outlet, cx, settings))
                        }
                    };
                    Ok(spouts.into_iter().zip(outlets).zip(contexts).map(task).collect())
                });
            }),
        };
        let node = self.graph.lock().add(node);
        Stream::new(&self.graph, node, port)
    }

    /// Adds a single-task source stage that is implemented as a [`Task`] instead of a [`Spout`].
    #[cfg(feature = "cluster")]
    pub(crate) fn add_source_task<T: Send + 'static, K: Task + 'static>(
        &self,
        name: &str,
        make: impl Fn(Box<dyn crate::channel::outlet::Outlet<T>>, &crate::Context) -> K + Send + 'static,
    ) -> Stream<T> {
        let (port, stage_port) = Port::pair();
        let wire = Box::new(move |wiring: &mut Wiring, node| {
            wiring.spout(node, stage_port, move |outlets, contexts, _| {
                let tasks = outlets.into_iter().zip(contexts);
                Ok(tasks.map(|(outlet, cx)| Box::new(make(outlet, cx)) as _).collect())
            });
        });
        let (blocking, edges, needs, tracking) = Default::default();
        let node = Node { name: name.into(), tasks: 1, blocking, edges, needs, tracking, traits: None, wire };
        let node = self.graph.lock().add(node);
        Stream::new(&self.graph, node, port)
    }

    /// Creates a counter that the job's reports and Prometheus output include as `name`, described by `help`.
    pub fn counter(&self, name: &str, help: &str) -> Counter {
        let (counter, name, help) = (Counter::default(), name.to_owned(), help.to_owned());
        let observed = counter.clone();
        let observe = move |metrics: &mut crate::Metrics| metrics.counter(&name, &help, &[], observed.get());
        self.counters.lock().push(("".into(), Box::new(observe)));
        counter
    }

    /// Opens every task on this thread, then runs the job on worker threads. This thread's affinity is not changed.
    ///
    /// # Errors
    /// The topology or `config` is not valid, or a task's `open` failed. Nothing is left running.
    pub fn start(self, config: Config) -> Result<Job, Error> {
        Job::start(self.plan(&config, Clock::real())?, &config)
    }

    /// Like [`start`](Self::start), but starts no worker: the caller runs the tasks from its own event loop.
    ///
    /// `waker` is woken when a job that [is idle](crate::Step::Idle) gets work.
    pub fn start_stepped(self, config: Config, waker: std::task::Waker) -> Result<SteppedJob, Error> {
        Ok(SteppedJob::new(self.plan(&config, Clock::real())?, waker))
    }

    pub(crate) fn plan(self, config: &Config, clock: Clock) -> Result<Plan, Error> {
        let counters = std::mem::take(&mut *self.counters.lock());
        let dead_letters = std::mem::take(&mut *self.dead_letters.lock());
        let (name, nodes) = self.finish()?;
        let mut wiring = Wiring::new(nodes.local_tasks());
        wiring.dataflow = nodes.analyze(clock.is_virtual(), config.state.dir.is_some());
        let plan = Plan::new(name, nodes.wire(wiring), dead_letters, config, clock)?;
        plan.control.observers.lock().extend(counters);
        Ok(plan)
    }

    /// Like [`finish`](Self::finish), and rejects a topology with operators that were built for a local job.
    #[cfg(feature = "cluster")]
    pub(crate) fn finish_for_cluster(self) -> Result<(String, Nodes), Error> {
        if self.graph.lock().has_local_operator {
            let reason = "its windows were built for a local job; call `Topology::new` inside the `build` closure";
            return Err(Error::config(format!("topology `{}` cannot run on a cluster: {reason}", self.name)));
        }
        self.finish()
    }

    /// Validates the topology, and returns its name and its nodes.
    pub(crate) fn finish(self) -> Result<(String, Nodes), Error> {
        Ok((self.name, std::mem::take(&mut *self.graph.lock()).finish()?))
    }
}

impl std::fmt::Debug for Topology {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Topology").field("name", &self.name).finish_non_exhaustive()
    }
}
