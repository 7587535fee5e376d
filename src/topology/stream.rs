//! [`Stream`]: the output of a stage, and the methods that add the next stage.

use std::fmt::Debug;
use std::marker::PhantomData;
use std::sync::Arc;

use parking_lot::Mutex;

use super::graph::{Edge, Graph, MAX_TASKS, Node};
use super::port::Port;
use super::wiring::Source;
use crate::api::settings::Settings;
use crate::base::copier::Copier;
use crate::channel::batch::Batch;
use crate::channel::outlet::Outlet;
use crate::retry::{OutputKind, RetryPoint};
use crate::task::{Discard, Tee};
use crate::{Bolt, Context};

/// A stream of tuples of type `T`, whose consuming stage has not been added yet.
///
/// A grouping, [`tasks`](Stream::tasks) and [`blocking`](Stream::blocking) apply to the next stage only. Without a
/// grouping, a stage with as many tasks as the preceding one is *fused* (chained) to it: task `i` of both runs on the
/// same worker, so each batch is still in cache. Otherwise the default is [`shuffle`](Stream::shuffle). If either stage
/// is blocking, tasks are still paired by index, but run on separate threads.
///
/// ```
/// use spoutline::{Config, Topology, sink, spout};
///
/// let (lengths, collect) = sink::collect();
/// let topology = Topology::new("lengths");
/// topology
///     .spout("words", spout::iter(["spout", "", "bolt"]))
///     .filter(|word| !word.is_empty())    // one task, fused to the spout
///     .by_key(|word| *word)
///     .tasks(4)
///     .map(str::len)                      // four tasks
///     .sink("collect", collect);          // one task
/// topology.start(Config::default())?.join()?;
/// assert_eq!(lengths.take().iter().sum::<usize>(), 9);
/// # Ok::<(), spoutline::Error>(())
/// ```
#[must_use = "a stream must end in a sink"]
pub struct Stream<T, P = One> {
    pub(super) graph: Arc<Mutex<Graph>>,
    pub(crate) sources: Vec<Source<T>>,
    tasks: usize,
    blocking: bool,
    parallelism: PhantomData<P>,
}

/// Marks a [`Stream`] whose next stage has one task, so its bolt or closure need not be `Clone`.
#[derive(Debug)]
pub enum One {}

/// Marks a [`Stream`] whose next stage may have several tasks, each with its own clone of the bolt or closure.
#[derive(Debug)]
pub enum Many {}

/// How a stage gets a `B` for each task: [`One`] moves it, and [`Many`] clones it.
#[diagnostic::on_unimplemented(
    message = "a stage with several tasks needs a clone of `{B}` for each",
    note = "make it `Clone`, share what it owns through an `Arc`, or pass one for each task to `bolts`"
)]
pub trait Copies<B> {
    /// Returns `tasks` copies of `original`.
    #[doc(hidden)]
    fn copies(original: B, tasks: usize) -> Vec<B>;
}

impl<B> Copies<B> for One {
    fn copies(original: B, _: usize) -> Vec<B> {
        vec![original]
    }
}

#[diagnostic::do_not_recommend]
impl<B: Clone> Copies<B> for Many {
    fn copies(original: B, tasks: usize) -> Vec<B> {
        vec![original; tasks]
    }
}

impl<T: Send + 'static> Stream<T> {
    pub(super) fn new(graph: &Arc<Mutex<Graph>>, node: usize, port: Port<T>) -> Self {
        graph.lock().outputs.push((node, port.check_connected()));
        let sources = vec![Source { node, port, grouping: None, label: "", connect_remote: None }];
        Self { graph: graph.clone(), sources, tasks: 1, blocking: false, parallelism: PhantomData }
    }

    /// Creates a stream for another output `port` of the preceding stage.
    pub(super) fn sibling<U: Send + 'static>(&self, port: Port<U>) -> Stream<U> {
        Stream::new(&self.graph, self.sources[0].node, port)
    }

    /// Sets the next stage's parallelism to `tasks`, from 1 to 1,024. Default: 1.
    pub fn tasks(self, tasks: usize) -> Stream<T, Many> {
        let Self { graph, sources, blocking, .. } = self;
        Stream { graph, sources, tasks, blocking, parallelism: PhantomData }
    }

    /// Adds a bolt with one task for each of `bolts`. Use it for instances that differ or cannot be cloned.
    pub fn bolts<B: Bolt<T>>(self, name: &str, bolts: impl IntoIterator<Item = B>) -> Stream<B::Out> {
        self.add(name, bolts.into_iter().collect())
    }

    /// Merges two streams into one. Each keeps its own order and its own grouping.
    pub fn merge(mut self, other: Self) -> Self {
        if Arc::ptr_eq(&self.graph, &other.graph) {
            self.sources.extend(other.sources);
            self.blocking |= other.blocking;
        } else {
            self.graph
                .lock()
                .refuse("streams of two topologies were merged; join jobs with an output and an input handle");
        }
        self
    }

    /// Returns two streams that each receive every tuple. A tuple is acked once both branches have processed it.
    ///
    /// If one branch has state and the spout keeps no copy of the tuple, a failure in the other branch is retried from
    /// a copy made here.
    pub fn tee(mut self) -> (Self, Self)
    where
        T: Clone,
    {
        let mut second_stream = Self { graph: self.graph.clone(), sources: Vec::new(), ..self };
        for source in &mut self.sources {
            let ((left, first), (right, second)) = (Port::pair(), Port::pair());
            self.graph.lock().outputs.extend([&left, &right].map(|port| (source.node, port.check_connected())));
            second_stream.sources.push(Source {
                node: source.node,
                connect_remote: source.connect_remote,
                port: right,
                grouping: source.grouping.clone(),
                label: source.label,
            });
            std::mem::replace(&mut source.port, left).connect(move |contexts, settings| {
                let pairs = first.resolve(contexts, settings)?.into_iter().zip(second.resolve(contexts, settings)?);
                Ok(pairs.zip(contexts).map(|(outlets, cx)| new_tee(outlets, cx, settings)).collect())
            });
        }
        (self, second_stream)
    }

    /// Renames the preceding stage. Stages such as `map` are otherwise named `map-1`, `map-2` and so on.
    ///
    /// After a window or keyed state, it renames each of that operator's stages.
    pub fn named(self, name: &str) -> Self {
        let mut graph = self.graph.lock();
        match &self.sources[..] {
            [source] => graph.rename(source.node, name),
            _ => graph.refuse(format!("`named(\"{name}\")` follows a merge; name each stage before merging")),
        }
        drop(graph);
        self
    }

    /// Makes [`Config::debug`](crate::Config::debug) log this stream's values. Otherwise it logs only their type.
    pub fn debug(self) -> Self
    where
        T: Debug,
    {
        self.sources.iter().for_each(|source| source.port.set_formatter(|item| item));
        self
    }
}

impl<T: Send + 'static, P> Stream<T, P> {
    /// Allows the next stage to block: each of its tasks gets a dedicated, unpinned thread. Default: it must not block.
    pub fn blocking(self) -> Self {
        Self { blocking: true, ..self }
    }

    /// Allows the next edge to cross machines on a cluster. Without the `cluster` feature, it has no effect.
    #[cfg(not(feature = "cluster"))]
    pub fn portable(self) -> Self
    where
        T: serde::Serialize + serde::de::DeserializeOwned,
    {
        self
    }

    /// Adds a bolt, and returns its stream.
    pub fn bolt<B: Bolt<T>>(self, name: &str, bolt: B) -> Stream<B::Out>
    where
        P: Copies<B>,
    {
        self.stage(name, bolt, |bolt| bolt)
    }

    /// Ends the stream in a sink.
    pub fn sink<B>(self, name: &str, sink: B)
    where
        B: Bolt<T, Out = ()>, // A sink emits nothing. Add any other bolt with `bolt`, and a sink after it.
        P: Copies<B>,
    {
        self.bolt(name, sink).discard();
    }

    /// Connects each sending task to the outlet that `make` returns, instead of to a next stage.
    pub(crate) fn connect_outlets<O: Outlet<T> + 'static>(self, make: impl Fn(&Context) -> O + Clone + Send + 'static) {
        for Source { port, .. } in self.sources {
            let make = make.clone();
            port.connect(move |contexts, _| Ok(contexts.iter().map(|cx| Box::new(make(cx)) as _).collect()));
        }
    }

    /// Returns whether the topology was created for a cluster.
    pub(crate) fn is_for_cluster(&self) -> bool {
        self.graph.lock().is_for_cluster()
    }

    /// Calls `add` to insert stages on the sending side of a [`portable`](Self::portable) edge.
    pub(crate) fn before_portable_edge(mut self, add: impl FnOnce(Self) -> Stream<T>) -> Stream<T> {
        let connect_remote = self.sources.iter_mut().filter_map(|source| source.connect_remote.take()).last();
        let mut stream = add(self);
        stream.sources.iter_mut().for_each(|source| source.connect_remote = connect_remote);
        stream
    }

    /// Returns whether the next stage may block.
    pub(crate) fn is_blocking(&self) -> bool {
        self.blocking
    }

    /// Returns each merged stream separately, without a grouping. A stage added to one of them preserves its order, if
    /// it has as many tasks as the sending stage.
    pub(crate) fn unmerge(self) -> Vec<Stream<T>> {
        let Self { graph, sources, blocking, .. } = self;
        let single = |source| {
            let sources = vec![Source { grouping: None, label: "", ..source }];
            Stream { graph: graph.clone(), sources, tasks: 1, blocking, parallelism: PhantomData }
        };
        sources.into_iter().map(single).collect()
    }

    /// Acks and drops the tuples, without adding a stage.
    pub(crate) fn discard(self) {
        self.connect_outlets(|_| Discard);
    }

    /// Adds a stage whose tasks each run the bolt that `wrap` builds from a copy of `seed`.
    pub(crate) fn stage<S, B: Bolt<T>>(self, name: &str, seed: S, wrap: impl FnMut(S) -> B) -> Stream<B::Out>
    where
        P: Copies<S>,
    {
        self.graph.lock().check_tasks(name, self.tasks);
        let bolts = P::copies(seed, self.tasks.clamp(1, MAX_TASKS)).into_iter().map(wrap).collect();
        self.add(name, bolts)
    }

    /// Like [`stage`](Self::stage), with a name generated from `kind`.
    pub(crate) fn operator<S, B: Bolt<T>>(self, kind: &'static str, seed: S, wrap: impl FnMut(S) -> B) -> Stream<B::Out>
    where
        P: Copies<S>,
    {
        let name = self.generate_name(kind);
        self.stage(&name, seed, wrap)
    }

    /// Returns the task count of the next stage.
    pub(crate) fn next_tasks(&self) -> usize {
        self.tasks
    }

    /// Returns the largest task count among the stages that feed this stream. A stage with that count is fused to it.
    pub(crate) fn sending_tasks(&self) -> usize {
        let graph = self.graph.lock();
        self.sources.iter().filter_map(|source| graph.nodes.get(source.node)).map(|from| from.tasks).fold(1, usize::max)
    }

    /// Generates a name such as `map-2` for the next stage of this `kind`.
    pub(crate) fn generate_name(&self, kind: &'static str) -> String {
        self.graph.lock().generate_name(kind)
    }

    /// Returns the bit that identifies a new queryable stage.
    pub(crate) fn allocate_query_scope(&self) -> u64 {
        self.graph.lock().allocate_query_scope()
    }

    /// Returns the number of stages added to the topology so far.
    pub(crate) fn stage_count(&self) -> usize {
        self.graph.lock().nodes.len()
    }

    /// Groups the stages from index `first` to the preceding stage into one operator, so that they are renamed
    /// together.
    pub(crate) fn group_stages_from(self, first: usize) -> Self {
        self.graph.lock().operators.insert(self.sources[0].node, first);
        self
    }

    /// Records a validation error, which `start` returns.
    pub(crate) fn refuse(&self, error: impl Into<String>) {
        self.graph.lock().refuse(error);
    }

    fn add<B: Bolt<T>>(self, name: &str, bolts: Vec<B>) -> Stream<B::Out> {
        let Self { graph, mut sources, blocking, .. } = self;
        let mut nodes = graph.lock();
        // The graph is empty if the stream has outlived the start of its topology.
        sources.retain(|source| source.node < nodes.nodes.len());
        let edge = |source: &Source<T>| Edge {
            from: source.node,
            label: source.label,
            portable: source.connect_remote.is_some(),
            is_routed: source.grouping.as_ref().is_some_and(|make| !make().is_shuffle()),
        };
        let copier = bolts.first().and_then(|bolt| bolt.statefulness().copier);
        let (port, stage_port) = Port::pair();
        let node = nodes.add(Node {
            name: name.into(),
            tasks: bolts.len(),
            blocking: blocking || bolts.iter().any(B::is_blocking),
            edges: sources.iter().map(edge).collect(),
            needs: bolts.iter().map(B::needs).collect(),
            tracking: Vec::new(),
            traits: bolts.first().map(crate::api::bolt::get_traits),
            wire: Box::new(move |wiring, node| wiring.bolt(node, sources, bolts, stage_port)),
        });
        drop(nodes);
        let stream = Stream::new(&graph, node, port);
        match copier {
            Some(copier) => stream.add_retry_point(copier, |_| OutputKind::Stateful),
            None => stream,
        }
    }
}

type BoxOutlet<T> = Box<dyn Outlet<T>>;

/// Creates a tee to both `outlets`. If either branch has state, which a resend from upstream would update twice, each
/// branch that can fail gets a retry point.
fn new_tee<T: Clone + Send + 'static>(
    outlets: (BoxOutlet<T>, BoxOutlet<T>),
    cx: &Context,
    settings: Settings,
) -> BoxOutlet<T> {
    let has_state = outlets.0.get_downstream().has_state || outlets.1.get_downstream().has_state;
    let guard = |outlet: BoxOutlet<T>| match has_state && outlet.get_downstream().can_fail {
        true => RetryPoint::wrap(outlet, OutputKind::Branch, Copier::default(), cx, settings),
        false => outlet,
    };
    Box::new(Tee { outlets: (guard(outlets.0), guard(outlets.1)), copy: Batch::default() })
}

opaque_debug!(Stream<T, P>);
