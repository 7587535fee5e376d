//! Count windows: sliding windows over each key's event sequence numbers, in arrival order.

use std::collections::VecDeque;

use serde::Deserialize;

use super::two_stack_queue::TwoStackQueue;
use super::{Cursor, EventDisposition, FiredWindow, KeyedMap, WindowAssigner, WindowStore};
use crate::Outcome;
use crate::storage::{Restored, Snapshot};
use crate::window::key::Key;
use crate::window::time::{MAX_TIMESTAMP, MIN_TIMESTAMP};
use crate::window::tuple_encoding::serialize_as_tuple;
use crate::window::{Aggregate, Windowed};

/// An aggregate's state, with the lowest and the highest timestamp of its events.
#[derive(Clone, Deserialize)]
struct Spanned<S> {
    first: i64,
    last: i64,
    state: S,
}

serialize_as_tuple!(Spanned<S> { first, last, state });

/// Wraps an aggregate so that its state is [`Spanned`].
#[derive(Clone)]
struct SpanAggregate<A>(A);

impl<T, A: Aggregate<T>> Aggregate<(i64, &T)> for SpanAggregate<A> {
    type State = Spanned<A::State>;
    type Out = ();
    const GROWS: bool = A::GROWS;

    fn start(&self, &(at, event): &(i64, &T)) -> Self::State {
        Spanned { first: at, last: at, state: self.0.start(event) }
    }

    fn add(&self, Spanned { first, last, state }: &mut Self::State, &(at, event): &(i64, &T)) {
        (*first, *last) = (at.min(*first), at.max(*last));
        self.0.add(state, event);
    }

    fn merge(&self, Spanned { first, last, state }: &mut Self::State, other: &Self::State) {
        (*first, *last) = (other.first.min(*first), other.last.max(*last));
        self.0.merge(state, &other.state);
    }

    fn finish(&self, _: Self::State) {}
}

/// The open windows of one key.
#[derive(Clone, Deserialize)]
struct KeyWindows<S> {
    event_count: i64,
    /// The value of `event_count` at which `open_pane` is full.
    pane_end: i64,
    open_pane: Option<Spanned<S>>,
    /// The full panes that open windows contain.
    queue: TwoStackQueue<Spanned<S>>,
}

serialize_as_tuple!(KeyWindows<S> { event_count, pane_end, open_pane, queue });

pub(crate) struct CountStore<K, A, S> {
    assigner: WindowAssigner,
    span_aggregate: SpanAggregate<A>,
    keys: KeyedMap<K, KeyWindows<S>>,
    /// Windows that are full, and not yet emitted.
    full_windows: VecDeque<(K, Spanned<S>)>,
}

impl<K: Key, A, S: Clone> CountStore<K, A, S> {
    pub(crate) fn new(assigner: WindowAssigner, aggregate: A) -> Self {
        Self {
            assigner,
            span_aggregate: SpanAggregate(aggregate),
            keys: KeyedMap::default(),
            full_windows: VecDeque::new(),
        }
    }

    /// Counts one event of `key`, and calls `add` to put it in the open pane, unless it falls between two windows.
    #[inline(always)]
    fn insert<T>(&mut self, key: &K, add: impl FnOnce(&SpanAggregate<A>, &mut Option<Spanned<S>>)) -> EventDisposition
    where
        A: Aggregate<T, State = S>,
    {
        let Self { assigner, span_aggregate, keys, full_windows, .. } = self;
        let index = keys.find_or_insert(key, || KeyWindows {
            event_count: 0,
            pane_end: 0,
            open_pane: None,
            queue: TwoStackQueue::new(*assigner),
        });
        let (key, KeyWindows { event_count, pane_end, open_pane, queue }) = keys.get_entry_mut(index);
        if open_pane.is_some() {
            add(span_aggregate, open_pane);
        } else if let Some((_, end)) = assigner.get_pane(*event_count) {
            *pane_end = end;
            add(span_aggregate, open_pane);
        }
        let disposition = if open_pane.is_some() { EventDisposition::Added } else { EventDisposition::Skipped };
        *event_count += 1;

        if let Some(state) = open_pane.take_if(|_| event_count == pane_end) {
            let start = *event_count - assigner.length;
            if !assigner.overlaps() {
                full_windows.push_back((key.clone(), state));
            } else if let Some((pane, _)) = assigner.get_pane(*event_count - 1) {
                queue.insert(pane, state, span_aggregate);
                if start >= 0 && start % assigner.slide == 0 {
                    full_windows.extend(queue.total(span_aggregate).map(|total| (key.clone(), total)));
                    queue.evict(start + assigner.slide, span_aggregate);
                }
            }
        }
        if !assigner.overlaps() && *event_count == assigner.slide {
            keys.remove(index);
        }
        disposition
    }

    /// Moves each open window of `key` to `full_windows`, although it is not full. Called at the end of input.
    fn close_all<T>(&mut self, key: K, KeyWindows { event_count, open_pane, mut queue, .. }: KeyWindows<S>)
    where
        A: Aggregate<T, State = S>,
    {
        if let (Some(state), Some((pane, _))) = (open_pane, self.assigner.get_pane(event_count - 1)) {
            queue.insert(pane, state, &self.span_aggregate);
        }
        let mut start = (self.assigner.get_end_after(event_count) - self.assigner.length).max(0);
        while let Some(total) = queue.total(&self.span_aggregate) {
            self.full_windows.push_back((key.clone(), total));
            start += self.assigner.slide;
            queue.evict(start, &self.span_aggregate);
        }
    }
}

impl<K: Key, T, A: Aggregate<T>> WindowStore<K, T, A> for CountStore<K, A, A::State> {
    fn prefetch<'a>(&self, events: impl Iterator<Item = (&'a K, i64)> + Clone) {
        self.keys.prefetch(events.map(|(key, _)| key), true);
    }

    #[inline(always)]
    fn add(&mut self, key: &K, at: i64, event: &T, _: &A) -> EventDisposition {
        self.insert(key, |span_aggregate, open_pane| match open_pane {
            Some(state) => span_aggregate.add(state, &(at, event)),
            None => *open_pane = Some(span_aggregate.start(&(at, event))),
        })
    }

    fn merge(&mut self, key: &K, at: i64, state: A::State, _: &A) {
        self.insert(key, |span_aggregate, open_pane| match open_pane {
            Some(total) => {
                Aggregate::<(i64, &T)>::merge(span_aggregate, total, &Spanned { first: at, last: at, state })
            }
            None => *open_pane = Some(Spanned { first: at, last: at, state }),
        });
    }

    fn get_due_time(&self) -> i64 {
        if self.full_windows.is_empty() { MAX_TIMESTAMP } else { MIN_TIMESTAMP }
    }

    fn fire(
        &mut self,
        time: i64,
        steps: usize,
        _: &A,
        mut emit: impl FnMut(FiredWindow<K, A::State>) -> u32,
    ) -> Outcome<bool> {
        for _ in 0..steps {
            if let Some((key, Spanned { first, last, state })) = self.full_windows.pop_front() {
                emit(FiredWindow::new(key, first, last + 1, state));
            } else if let Some((key, windows)) = { self.keys.take_last((time == MAX_TIMESTAMP).into()).next() } {
                self.close_all(key, windows);
            } else {
                return Ok(true);
            }
        }
        Ok(false)
    }

    fn entry_count(&self) -> usize {
        self.keys.len()
    }

    fn copy_chunk(&self, cursor: &mut Cursor, steps: usize, aggregate: &A) -> Option<Self> {
        let mut copy = Self::new(self.assigner, aggregate.clone());
        for (key, windows) in self.keys.iter_below(&mut cursor.index, self.assigner.estimate_key_count(steps)) {
            copy.keys.find_or_insert(key, || windows.clone());
        }
        (copy.keys.len() > 0).then_some(copy)
    }

    /// Count windows are not pre-aggregated, and are not retained once they have been emitted.
    fn read_windows(&mut self, key: &K, _: Vec<(i64, A::State)>, aggregate: &A) -> Outcome<Vec<Windowed<K, A::State>>> {
        let mut copy = Self::new(self.assigner, aggregate.clone());
        copy.full_windows.extend(self.full_windows.iter().filter(|(known, _)| known == key).cloned());
        let full_count = copy.full_windows.len();
        self.keys.get(key).into_iter().for_each(|windows| copy.close_all(key.clone(), windows.clone()));
        let to_row = |(index, (key, Spanned { first, last, state }))| {
            Windowed::new(key, first, last + 1, state).with_final(index < full_count)
        };
        let mut rows: Vec<_> = copy.full_windows.into_iter().enumerate().map(to_row).collect();
        rows.sort_by_key(|row| row.start);
        Ok(rows)
    }

    fn begin_save(&mut self, state: &mut Snapshot) -> Outcome {
        self.keys.begin_save();
        self.full_windows.iter().try_for_each(|(key, window)| state.put_keyed("full", key, window))
    }

    fn save_chunk(&mut self, state: &mut Snapshot) -> Outcome<bool> {
        self.keys.save_chunk(|key, windows| state.put_keyed("keys", key, windows))
    }

    fn restore(&mut self, state: &Restored, _: i64) -> Outcome {
        state.for_each_keyed("keys", |key, windows| self.keys.append(key, windows))?;
        self.keys.reindex();
        self.full_windows.extend(state.keyed::<K, Spanned<A::State>>("full")?);
        Ok(())
    }
}
