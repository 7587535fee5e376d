//! The builder steps that attach a [`Query`] to keyed state or to a window.

use std::borrow::Cow;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use super::aggregate::{self, Number};
use super::key::{KeyOf, Storable};
use super::process::{KeyedStateKind, MapWithState};
use super::query::{Query, StageBinding, WindowQuery};
use super::time::TimeOf;
use super::windows::WithLate;
use super::{Aggregate, Events, Process, Windowed, Windows};
use crate::Stream;

/// Keyed events whose state of type `S` a [`Query`] reads as a `V`. Created by [`Events::queryable`].
#[must_use = "choose keyed state: `map_with_state` or `process`"]
pub struct QueryableEvents<T, C, K: KeyOf<T>, S, V> {
    events: Events<T, C, K>,
    query: Query<K::Key, V>,
    project: Arc<dyn Fn(&S) -> V + Send + Sync>,
}

/// # Queries
impl<T: Send + 'static, C: TimeOf<T>, K: KeyOf<T>> Events<T, C, K> {
    /// Lets `query` read each key's state in the `map_with_state` or `process` that follows. A key without state has
    /// the state's default.
    ///
    /// For a window, call [`Windows::queryable`] instead.
    pub fn queryable<S: Storable>(self, query: &Query<K::Key, S>) -> QueryableEvents<T, C, K, S, S> {
        self.queryable_with(query, S::clone)
    }

    /// Like [`queryable`](Self::queryable), but a query gives `project(state)` instead of a clone of the state.
    ///
    /// `project` runs in the task that owns the key, so it must not block.
    pub fn queryable_with<S, V>(
        self,
        query: &Query<K::Key, V>,
        project: impl Fn(&S) -> V + Send + Sync + 'static,
    ) -> QueryableEvents<T, C, K, S, V> {
        QueryableEvents { events: self, query: query.clone(), project: Arc::new(project) }
    }
}

impl<T: Send + 'static, C: TimeOf<T>, K: KeyOf<T>, S: Storable + Default, V: 'static> QueryableEvents<T, C, K, S, V> {
    /// See [`Events::map_with_state`].
    pub fn map_with_state<U: Clone + Send + 'static>(
        self,
        expiry: Duration,
        f: impl FnMut(&mut S, T) -> U + Clone + Send + 'static,
    ) -> Stream<U> {
        self.build(KeyedStateKind::MapWithState, MapWithState::new(expiry, f))
    }

    /// See [`Events::process`].
    pub fn process<P: Process<K::Key, T, State = S>>(self, process: P) -> Stream<P::Out> {
        self.build(KeyedStateKind::Process, process)
    }

    fn build<P: Process<K::Key, T, State = S>>(self, kind: KeyedStateKind, process: P) -> Stream<P::Out> {
        let Self { events, query, project } = self;
        let project = move |state: Cow<'_, S>| project(&state);
        let binding = StageBinding::new(&query, &events.inputs[0], events.stages.tasks, project);
        events.add_keyed_state(kind, |_| process.clone(), &binding)
    }
}

/// Windows whose results of type `V` a [`WindowQuery`] reads. Created by [`Windows::queryable`].
#[must_use = "choose an aggregate, such as `.count()` or `.aggregate(..)`"]
pub struct QueryableWindows<T, C, K: KeyOf<T>, V> {
    windows: Windows<T, C, K>,
    query: WindowQuery<K::Key, V>,
}

/// # Queries
impl<T: Send + 'static, C: TimeOf<T>, K: KeyOf<T>> Windows<T, C, K> {
    /// Lets `query` read each key's open and retained windows. Call it directly before the aggregate.
    ///
    /// An open window is not [final](Windowed::is_final). A closed one has the `revision` of its last emitted result,
    /// and its value includes the late events whose revision is still to be emitted.
    pub fn queryable<V>(self, query: &WindowQuery<K::Key, V>) -> QueryableWindows<T, C, K, V> {
        QueryableWindows { windows: self, query: query.clone() }
    }
}

impl<T: Send + 'static, C: TimeOf<T>, K: KeyOf<T>> QueryableWindows<T, C, K, u64> {
    /// See [`Windows::count`].
    pub fn count(self) -> Stream<Windowed<K::Key, u64>> {
        self.aggregate(aggregate::count())
    }
}

impl<T: Send + 'static, C: TimeOf<T>, K: KeyOf<T>, V: Send + 'static> QueryableWindows<T, C, K, V> {
    /// See [`Windows::sum`].
    pub fn sum<N: Number<Sum = V>>(
        self,
        value: impl Fn(&T) -> N + Clone + Send + 'static,
    ) -> Stream<Windowed<K::Key, V>> {
        self.aggregate(aggregate::sum(value))
    }

    /// See [`Windows::aggregate`].
    pub fn aggregate<A: Aggregate<T, Out = V>>(self, aggregate: A) -> Stream<Windowed<K::Key, V>> {
        let (results, late) = self.build(aggregate, false);
        late.discard();
        results
    }

    /// See [`Windows::aggregate_with_late`].
    pub fn aggregate_with_late<A: Aggregate<T, Out = V>>(self, aggregate: A) -> WithLate<K::Key, V, T> {
        self.build(aggregate, true)
    }

    fn build<A: Aggregate<T, Out = V>>(self, aggregate: A, has_side_stream: bool) -> WithLate<K::Key, V, T> {
        let (Self { windows, query }, finisher) = (self, aggregate.clone());
        #[allow(clippy::owned_cow, reason = "the operator's view is a sized type")]
        let project = move |rows: Cow<'_, Vec<Windowed<K::Key, A::State>>>| -> Vec<_> {
            rows.into_owned().into_iter().map(|row| row.map(|state| finisher.finish(state))).collect()
        };
        let binding = StageBinding::new(&query, &windows.events.inputs[0], windows.events.stages.tasks, project);
        windows.build(aggregate, has_side_stream, &binding)
    }
}

impl<T, C, K: KeyOf<T>, S, V> fmt::Debug for QueryableEvents<T, C, K, S, V> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("QueryableEvents").finish_non_exhaustive()
    }
}

impl<T, C, K: KeyOf<T>, V> fmt::Debug for QueryableWindows<T, C, K, V> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("QueryableWindows").finish_non_exhaustive()
    }
}
