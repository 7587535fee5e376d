//! The parts of a queryable stage that run in its tasks. They are trait objects, so that a stage without a handle
//! instantiates none of this code.

use std::any::Any;
use std::borrow::Cow;
use std::cell::Cell;
use std::sync::Arc;

use super::coordinator::{Coordinator, PendingRequest, TaskSignal};
use super::error::QueryError;
use super::handle::{OpenHooks, Query};
use crate::api::control::{Control, Phase};
use crate::progress::Fence;
use crate::topology::graph::MAX_TASKS;
use crate::window::key::{Key, Storable};
use crate::window::store::PartialAggregates;
use crate::{Context, Outcome, Stream};

/// The maximum number of queries that a keyed task answers in one turn.
const MAX_ANSWERS_PER_TURN: usize = 64;

/// An operator whose state can be read by key.
pub(crate) trait ReadableOperator<K>: 'static {
    /// The type of a key's state.
    type View: Clone;

    /// The type of a partial aggregate.
    type PartialState: 'static;

    /// Returns whether a partial aggregate of the pane that starts at `pane` would be added without a lateness check.
    fn is_on_time(&self, _pane: i64) -> bool {
        true
    }

    /// Returns the state that `key` would have with `partials` added, which must be on time. It may be called while
    /// `fire` or a snapshot is unfinished.
    fn read_key(&mut self, key: &K, partials: Vec<(i64, Self::PartialState)>) -> Outcome<Cow<'_, Self::View>>;
}

/// Answers the queries of one keyed task from its operator of type `O`.
pub(crate) trait KeyedServer<O>: Send {
    fn open(&mut self, cx: &Context) -> Outcome;

    /// Answers the queries that are ready. If `has_input_ended`, that is all of them, and later ones are rejected.
    fn serve(&mut self, operator: &mut O, has_input_ended: bool);
}

/// Makes the partial aggregates of one input task visible to queries.
pub(crate) trait InputServer<K, S>: Send {
    fn open(&mut self, cx: &Context);

    /// Returns whether a query needs all partial aggregates to be flushed.
    fn needs_flush(&self) -> bool;

    /// Call it before the output of a flush is sent. `is_complete` is whether no partial aggregate remains.
    fn record_flush(&mut self, has_output: bool, is_complete: bool);

    /// Call it after the turn's output has been sent, so that the output has its progress token.
    fn serve(&mut self, partials: &PartialAggregates<K, S>, has_input_ended: bool);
}

/// Creates the servers of a stage whose operator has the view `View`. `()` stands for a stage without a handle.
pub(crate) trait QueryBinding<K, View> {
    /// The stage's bit in `Downstream::query_scopes`, or 0.
    fn get_scope(&self) -> u64 {
        0
    }

    /// Must be called once for each keyed task, in the order of their indexes.
    fn create_keyed_server<O: ReadableOperator<K, View = View>>(&self) -> Option<Box<dyn KeyedServer<O>>> {
        None
    }

    fn create_input_server<S: Storable>(&self) -> Option<Box<dyn InputServer<K, S>>> {
        None
    }
}

impl<K, View> QueryBinding<K, View> for () {}

/// The binding of a stage to a handle. `project` converts a key's view to the value of type `V`.
pub(crate) struct StageBinding<K, V, F> {
    coordinator: Arc<Coordinator<K, V>>,
    project: F,
    open_hooks: OpenHooks,
    next_task_index: Cell<usize>,
}

impl<K, V, F> StageBinding<K, V, F> {
    /// Attaches `query` to a stage with `task_count` keyed tasks that reads `input`.
    pub(crate) fn new<T: Send + 'static>(
        query: &Query<K, V>,
        input: &Stream<T>,
        task_count: usize,
        project: F,
    ) -> Self {
        let coordinator = Coordinator::new(input.allocate_query_scope(), task_count.clamp(1, MAX_TASKS));
        if input.is_for_cluster() {
            input.refuse(
                "a queryable stage cannot run on a cluster, where its keys are in other processes; \
                 write its results to a database with a sink instead",
            );
        } else if !query.try_attach(&coordinator) {
            input.refuse("a `Query` is already attached to another stage; create one for each stage");
        }
        Self { coordinator, project, open_hooks: query.open_hooks.clone(), next_task_index: Cell::new(0) }
    }
}

impl<K: Key, V: 'static, View: Clone, F> QueryBinding<K, View> for StageBinding<K, V, F>
where
    F: Fn(Cow<'_, View>) -> V + Clone + Send + 'static,
{
    fn get_scope(&self) -> u64 {
        self.coordinator.scope
    }

    fn create_keyed_server<O: ReadableOperator<K, View = View>>(&self) -> Option<Box<dyn KeyedServer<O>>> {
        let task_index = self.next_task_index.replace(self.next_task_index.get() + 1);
        let (coordinator, project) = (self.coordinator.clone(), self.project.clone());
        let (open_hooks, resources) = (self.open_hooks.clone(), Vec::new());
        Some(Box::new(KeyedTaskServer { coordinator, project, task_index, open_hooks, resources, opened: None }))
    }

    fn create_input_server<S: Storable>(&self) -> Option<Box<dyn InputServer<K, S>>> {
        Some(Box::new(InputTaskServer { coordinator: self.coordinator.clone(), opened: None, flush: None }))
    }
}

struct KeyedTaskServer<K, V, F> {
    coordinator: Arc<Coordinator<K, V>>,
    project: F,
    task_index: usize,
    open_hooks: OpenHooks,
    /// The results of the hooks that this task has run.
    resources: Vec<Box<dyn Send>>,
    /// Set from `open` until the end of input.
    opened: Option<(Arc<TaskSignal>, Arc<Control>)>,
}

impl<K: Key, V: 'static, F> KeyedTaskServer<K, V, F> {
    fn answer<O: ReadableOperator<K>>(&self, mut request: PendingRequest<K, V>, operator: &mut O)
    where
        F: Fn(Cow<'_, O::View>) -> V,
    {
        let is_on_time = request.partials.iter().all(|&(pane, _)| operator.is_on_time(pane));
        if !is_on_time || self.coordinator.has_stale_partials(&request) {
            return self.coordinator.resubmit(request);
        }
        let partials = request.partials.drain(..).map(|(pane, state)| {
            (pane, *state.downcast().expect("both stages of an operator have the same aggregate"))
        });
        let result = operator.read_key(&request.key, partials.collect()).map(&self.project).map_err(|error| {
            log::error!("cannot answer a query: {error}");
            QueryError::Unreadable
        });
        request.completion.complete(result);
    }
}

impl<K: Key, V: 'static, O: ReadableOperator<K>, F> KeyedServer<O> for KeyedTaskServer<K, V, F>
where
    F: Fn(Cow<'_, O::View>) -> V + Send,
{
    fn open(&mut self, cx: &Context) -> Outcome {
        self.opened = Some((self.coordinator.open_keyed_task(self.task_index, cx), cx.control.clone()));
        let hooks = std::mem::take(&mut *self.open_hooks.lock());
        self.resources = hooks.into_iter().map(|hook| hook(cx)).collect::<Outcome<_>>()?;
        Ok(())
    }

    fn serve(&mut self, operator: &mut O, has_input_ended: bool) {
        let Some((signal, control)) = &self.opened else { return };
        let mut requests = Vec::new();
        if has_input_ended {
            requests = self.coordinator.close_keyed_task(self.task_index);
            // The input tasks have flushed, so the operator has every partial aggregate.
            requests.iter_mut().for_each(|request| request.partials.clear());
        } else if signal.take() {
            requests = self.coordinator.take_ready(self.task_index, MAX_ANSWERS_PER_TURN);
            if requests.len() == MAX_ANSWERS_PER_TURN {
                signal.set();
            }
        }
        // An abort drops unprocessed batches, which releases their fences.
        if !requests.is_empty() && control.phase() != Phase::Aborting {
            requests.into_iter().for_each(|request| self.answer(request, operator));
        }
        self.opened.take_if(|_| has_input_ended);
    }
}

impl<K, V, F> Drop for KeyedTaskServer<K, V, F> {
    fn drop(&mut self) {
        self.coordinator.close_keyed_task(self.task_index);
    }
}

/// A flush that a round waits for.
struct RequestedFlush {
    _fence: Arc<Fence>,
    is_complete: bool,
}

struct InputTaskServer<K, V> {
    coordinator: Arc<Coordinator<K, V>>,
    /// The task's index in the coordinator, and its signal. Set from `open` until the last flush.
    opened: Option<(usize, Arc<TaskSignal>)>,
    flush: Option<RequestedFlush>,
}

impl<K, V> InputTaskServer<K, V> {
    fn close(&mut self) {
        self.opened.take().into_iter().for_each(|(index, _)| self.coordinator.close_input_task(index));
    }
}

impl<K: Key, V: 'static, S: Storable> InputServer<K, S> for InputTaskServer<K, V> {
    fn open(&mut self, cx: &Context) {
        self.opened = Some(self.coordinator.open_input_task(cx));
    }

    fn needs_flush(&self) -> bool {
        self.flush.as_ref().is_some_and(|flush| !flush.is_complete)
    }

    fn record_flush(&mut self, has_output: bool, is_complete: bool) {
        if has_output {
            self.coordinator.record_flush();
        }
        self.flush.iter_mut().for_each(|flush| flush.is_complete |= is_complete);
    }

    fn serve(&mut self, partials: &PartialAggregates<K, S>, has_input_ended: bool) {
        let is_empty = partials.entry_count() == 0;
        if let Some((index, signal)) = self.opened.as_ref().filter(|(_, signal)| signal.take()) {
            let copy = |(pane, state): (i64, &S)| (pane, Box::new(state.clone()) as Box<dyn Any + Send>);
            let fence = self.coordinator.copy_partials(*index, |key| partials.find_all(key).map(copy).collect());
            if let Some(fence) = fence {
                self.flush = Some(RequestedFlush { _fence: fence, is_complete: false });
                // Request the turn that flushes.
                signal.set();
            }
        }
        self.flush.take_if(|flush| flush.is_complete || is_empty);
        if has_input_ended && is_empty {
            self.close();
        }
    }
}

impl<K, V> Drop for InputTaskServer<K, V> {
    fn drop(&mut self) {
        self.close();
    }
}
