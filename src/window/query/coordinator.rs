//! The pending queries of one stage, and the protocol that decides when they can be answered.
//!
//! Queries are served in *rounds*, one at a time. Each round covers the queries that were submitted before it started,
//! and each of its phases ends when a [`Fence`] is released:
//!
//! 1. `Sources`: the items that the sources had accepted have been applied, or pre-aggregated in an input task.
//! 2. `Partials`: each pre-aggregating input task has copied its partial aggregates of the queried keys.
//! 3. `Delivery`: the partial aggregates that had already left the input tasks have been applied.
//!
//! A stage without pre-aggregation has only the first phase. If an input task flushes between its copy and the answer,
//! the copy could be counted twice. The query then joins another round, in which the input tasks flush instead.

use std::any::Any;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::task::Wake;

use parking_lot::{Mutex, MutexGuard};

use super::error::{MAX_PENDING_QUERIES, QueryError};
use crate::Context;
use crate::base::key_hash::{get_task_index, key_hash};
use crate::progress::{Fence, FenceRequest, Origin};
use crate::sync::notifier::TaskNotifier;
use crate::window::key::Key;

type Callback<V> = Box<dyn FnOnce(Result<V, QueryError>) + Send>;

/// Receives the result of one query. If it is dropped without one, the result is [`QueryError::Stopped`].
pub(super) struct Completion<V>(Option<Callback<V>>);

impl<V> Completion<V> {
    pub(super) fn new(callback: impl FnOnce(Result<V, QueryError>) + Send + 'static) -> Self {
        Self(Some(Box::new(callback)))
    }

    pub(super) fn complete(mut self, result: Result<V, QueryError>) {
        if let Some(callback) = self.0.take() {
            callback(result);
        }
    }
}

impl<V> Drop for Completion<V> {
    fn drop(&mut self) {
        if let Some(callback) = self.0.take() {
            callback(Err(QueryError::Stopped));
        }
    }
}

/// Identifies a pending query.
#[derive(Clone, Copy)]
pub(super) struct QueryId {
    task_index: usize,
    sequence: u64,
}

pub(super) struct PendingRequest<K, V> {
    id: QueryId,
    pub(super) key: K,
    pub(super) completion: Completion<V>,
    /// The round after which the query can be answered.
    round: u64,
    /// The key's partial aggregates that input tasks have copied, by pane start. Each is an `Aggregate::State`.
    pub(super) partials: Vec<(i64, Box<dyn Any + Send>)>,
    /// The value of `Coordinator::flush_count` when the first of `partials` was copied.
    flush_count: u64,
}

/// Tells a task that the coordinator has work for it, so that its other turns take no lock.
pub(super) struct TaskSignal {
    is_set: AtomicBool,
    /// Unlike `Context::waker`, it does not make a checkpoint due.
    notifier: Arc<TaskNotifier>,
}

impl TaskSignal {
    /// The signal starts set, so that the task reports to the coordinator in its first turn.
    fn new(cx: &Context) -> Arc<Self> {
        Arc::new(Self { is_set: true.into(), notifier: cx.notifier.clone() })
    }

    pub(super) fn set(&self) {
        self.is_set.store(true, Relaxed);
        self.notifier.notify();
    }

    pub(super) fn take(&self) -> bool {
        self.is_set.load(Relaxed) && self.is_set.swap(false, Relaxed)
    }
}

struct KeyedTask<K, V> {
    /// By sequence number. `None` once the task has stopped.
    requests: Option<BTreeMap<u64, PendingRequest<K, V>>>,
    /// `None` until the task opens.
    signal: Option<Arc<TaskSignal>>,
}

struct InputTask {
    /// `None` once the task's input has ended and it has flushed.
    signal: Option<Arc<TaskSignal>>,
    /// The fence of the `Partials` phase, until the task takes it.
    fence: Option<Arc<Fence>>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    /// Some tasks may not have opened, so no round can start.
    Starting,
    Idle,
    Sources,
    Partials,
    Delivery,
}

struct State<K, V> {
    keyed_tasks: Vec<KeyedTask<K, V>>,
    input_tasks: Vec<InputTask>,
    /// The spout and window tasks whose tuples can reach the stage.
    origins: Arc<[Arc<Origin>]>,
    phase: Phase,
    /// The number of the last round that has started, from 1.
    round: u64,
    /// The highest round that a query waits for.
    requested_round: u64,
    /// Whether the input tasks must flush instead of copying, in the current round and in the next.
    is_flush_round: bool,
    needs_flush_round: bool,
    next_sequence: u64,
    pending_count: usize,
}

impl<K, V> State<K, V> {
    fn is_in_round(&self) -> bool {
        !matches!(self.phase, Phase::Starting | Phase::Idle)
    }

    fn is_running(&self) -> bool {
        self.keyed_tasks.iter().any(|task| task.requests.is_some())
    }
}

pub(super) struct Coordinator<K, V> {
    /// The stage's bit in `Downstream::query_scopes`.
    pub(super) scope: u64,
    task_count: usize,
    /// How often an input task has flushed partial aggregates.
    flush_count: AtomicU64,
    state: Mutex<State<K, V>>,
}

impl<K, V> Coordinator<K, V> {
    pub(super) fn new(scope: u64, task_count: usize) -> Arc<Self> {
        let state = State {
            keyed_tasks: (0..task_count).map(|_| KeyedTask { requests: Some(BTreeMap::new()), signal: None }).collect(),
            input_tasks: Vec::new(),
            origins: Arc::default(),
            phase: Phase::Starting,
            round: 0,
            requested_round: 0,
            is_flush_round: false,
            needs_flush_round: false,
            next_sequence: 0,
            pending_count: 0,
        };
        Arc::new(Self { scope, task_count, flush_count: AtomicU64::new(0), state: Mutex::new(state) })
    }

    pub(super) fn is_running(&self) -> bool {
        self.state.lock().is_running()
    }

    /// Removes a query, so that it no longer counts as pending.
    pub(super) fn cancel(&self, id: QueryId) {
        let mut state = self.state.lock();
        let request = state.keyed_tasks[id.task_index].requests.as_mut().and_then(|all| all.remove(&id.sequence));
        state.pending_count -= usize::from(request.is_some());
        // Dropping `request` runs its callback.
        drop(state);
    }

    /// Makes the keyed task reject further queries, and returns those that are pending.
    pub(super) fn close_keyed_task(&self, task_index: usize) -> Vec<PendingRequest<K, V>> {
        let mut state = self.state.lock();
        let requests = state.keyed_tasks[task_index].requests.take().unwrap_or_default();
        state.pending_count -= requests.len();
        // An origin can hold a fence, which references the coordinator.
        let origins = (!state.is_running()).then(|| std::mem::take(&mut state.origins));
        drop(state);
        drop(origins);
        requests.into_values().collect()
    }

    /// Excludes an input task from all further rounds.
    pub(super) fn close_input_task(&self, index: usize) {
        let closed = InputTask { signal: None, fence: None };
        // The binding drops the task's fence after the lock is released.
        let _task = std::mem::replace(&mut self.state.lock().input_tasks[index], closed);
    }
}

impl<K: Key, V: 'static> Coordinator<K, V> {
    /// Queues a query of `key`. Returns `None` if it was rejected, in which case `completion` has the error.
    pub(super) fn submit(self: &Arc<Self>, key: K, completion: Completion<V>) -> Option<QueryId> {
        let task_index = get_task_index(key_hash(&key), self.task_count);
        let mut state = self.state.lock();
        if state.pending_count >= MAX_PENDING_QUERIES {
            drop(state);
            completion.complete(Err(QueryError::TooManyPending));
            return None;
        }
        let id = QueryId { task_index, sequence: state.next_sequence };
        state.next_sequence += 1;
        let request = PendingRequest { id, key, completion, round: 0, partials: Vec::new(), flush_count: 0 };
        self.add_to_next_round(state, request).then_some(id)
    }

    /// Queues `request` again, for a round in which the input tasks flush.
    pub(super) fn resubmit(self: &Arc<Self>, mut request: PendingRequest<K, V>) {
        request.partials.clear();
        let mut state = self.state.lock();
        state.needs_flush_round = true;
        self.add_to_next_round(state, request);
    }

    /// Returns `false`, and drops `request`, if its task has stopped.
    fn add_to_next_round(self: &Arc<Self>, mut state: MutexGuard<State<K, V>>, request: PendingRequest<K, V>) -> bool {
        let (round, QueryId { task_index, sequence }) = (state.round + 1, request.id);
        let Some(requests) = &mut state.keyed_tasks[task_index].requests else {
            drop(state);
            return false;
        };
        requests.insert(sequence, PendingRequest { round, ..request });
        (state.requested_round, state.pending_count) = (round, state.pending_count + 1);
        if state.phase == Phase::Idle {
            self.advance(state);
        }
        true
    }

    /// Ends the current phase, and starts the following ones until one must wait or no query needs another round.
    fn advance<'a>(self: &'a Arc<Self>, mut state: MutexGuard<'a, State<K, V>>) {
        loop {
            let was_in_round = state.is_in_round();
            state.phase = match state.phase {
                Phase::Sources if !state.input_tasks.is_empty() => Phase::Partials,
                Phase::Partials => Phase::Delivery,
                _ if state.requested_round > state.round => Phase::Sources,
                _ => Phase::Idle,
            };
            let mut signals = Vec::new();
            if was_in_round && matches!(state.phase, Phase::Sources | Phase::Idle) {
                let has_requests = |task: &&KeyedTask<K, V>| task.requests.as_ref().is_some_and(|all| !all.is_empty());
                signals.extend(state.keyed_tasks.iter().filter(has_requests).filter_map(|task| task.signal.clone()));
            }
            let fence = (state.phase != Phase::Idle).then(|| Fence::new(self.clone().into()));
            match state.phase {
                Phase::Sources => {
                    state.round += 1;
                    state.is_flush_round = std::mem::take(&mut state.needs_flush_round);
                }
                Phase::Partials => {
                    for task in state.input_tasks.iter_mut().filter(|task| task.signal.is_some()) {
                        task.fence.clone_from(&fence);
                        signals.extend(task.signal.clone());
                    }
                }
                _ => {}
            }
            let (phase, origins) = (state.phase, state.origins.clone());
            drop(state);
            signals.iter().for_each(|signal| signal.set());
            let Some(fence) = fence else { return };
            for origin in origins.iter().filter(|_| phase != Phase::Partials) {
                let request = FenceRequest { scope: self.scope, fence: fence.clone() };
                if phase == Phase::Sources { origin.request_fence(request) } else { origin.insert_fence(request) }
            }
            if !Fence::release(fence) {
                return;
            }
            state = self.state.lock();
        }
    }

    pub(super) fn open_keyed_task(&self, task_index: usize, cx: &Context) -> Arc<TaskSignal> {
        let added: Vec<_> = cx.input_origins.iter().filter(|origin| origin.add_scope(self.scope)).cloned().collect();
        let mut state = self.state.lock();
        state.origins = state.origins.iter().cloned().chain(added).collect();
        state.keyed_tasks[task_index].signal.insert(TaskSignal::new(cx)).clone()
    }

    /// Removes up to `max_count` queries of a keyed task whose rounds have completed. The first call, which follows the
    /// `open` and `restore` of every task, starts the first round.
    pub(super) fn take_ready(self: &Arc<Self>, task_index: usize, max_count: usize) -> Vec<PendingRequest<K, V>> {
        let mut state = self.state.lock();
        if state.phase == Phase::Starting {
            self.advance(state);
            return Vec::new();
        }
        let completed_round = state.round - u64::from(state.is_in_round());
        let Some(requests) = &mut state.keyed_tasks[task_index].requests else { return Vec::new() };
        let ready = requests.iter().filter(|(_, request)| request.round <= completed_round);
        let sequences: Vec<_> = ready.map(|(&sequence, _)| sequence).take(max_count).collect();
        let ready: Vec<_> = sequences.iter().filter_map(|sequence| requests.remove(sequence)).collect();
        state.pending_count -= ready.len();
        ready
    }

    /// Returns whether the partial aggregates that were copied for `request` may since have reached its keyed task.
    pub(super) fn has_stale_partials(&self, request: &PendingRequest<K, V>) -> bool {
        !request.partials.is_empty() && request.flush_count != self.flush_count.load(Relaxed)
    }

    /// Registers a pre-aggregating input task, and returns its index.
    pub(super) fn open_input_task(&self, cx: &Context) -> (usize, Arc<TaskSignal>) {
        let (signal, input_tasks) = (TaskSignal::new(cx), &mut self.state.lock().input_tasks);
        input_tasks.push(InputTask { signal: Some(signal.clone()), fence: None });
        (input_tasks.len() - 1, signal)
    }

    /// Must precede the sending of partial aggregates. The channel then publishes the new count to the keyed task.
    pub(super) fn record_flush(&self) {
        self.flush_count.fetch_add(1, Relaxed);
    }

    /// Performs an input task's part of the `Partials` phase, if one is due. `copy` returns the task's partial
    /// aggregates of a key. If the task must flush instead, returns the fence to drop once it has done so.
    pub(super) fn copy_partials(
        &self,
        index: usize,
        copy: impl Fn(&K) -> Vec<(i64, Box<dyn Any + Send>)>,
    ) -> Option<Arc<Fence>> {
        let mut state = self.state.lock();
        let fence = state.input_tasks[index].fence.take()?;
        if state.is_flush_round {
            return Some(fence);
        }
        let (round, flush_count) = (state.round, self.flush_count.load(Relaxed));
        let requests = state.keyed_tasks.iter_mut().flat_map(|task| task.requests.iter_mut().flatten());
        for (_, request) in requests.filter(|(_, request)| request.round == round) {
            if request.partials.is_empty() {
                request.flush_count = flush_count;
            }
            request.partials.extend(copy(&request.key));
        }
        // Dropping `fence` may start the next phase.
        drop(state);
        None
    }
}

/// A released fence wakes the coordinator.
impl<K: Key, V: 'static> Wake for Coordinator<K, V> {
    fn wake(self: Arc<Self>) {
        self.advance(self.state.lock());
    }
}
