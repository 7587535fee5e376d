//! One key's panes in a sliding window, stored so that their total costs one merge however many there are.
//!
//! This is the Two-Stacks algorithm for sliding-window aggregation. Each pane of the older part holds the suffix total
//! from itself to the end of that part, and one more state holds the total of the newer part. When the older part is
//! empty, the newer part is converted into it.

use std::collections::VecDeque;

use serde::{Deserialize, Serialize, Serializer};

use super::WindowAssigner;
use super::chunked_vec::prefetch;
use crate::window::Aggregate;

#[derive(Clone, Deserialize)]
#[serde(from = "StoredQueue<Vec<i64>, Vec<S>, S>")]
pub(super) struct TwoStackQueue<S> {
    /// The start and the state of each pane, in ascending order.
    panes: VecDeque<(i64, S)>,
    /// The number of panes in the older part.
    older_len: usize,
    /// The total of the newer part.
    newer_total: Option<S>,
}

/// The checkpoint encoding: the delta-encoded pane starts, the pane states, `older_len` and `newer_total`.
#[derive(Serialize, Deserialize)]
struct StoredQueue<Deltas, States, S>(Deltas, States, usize, Option<S>);

/// Serializes an iterator as a sequence.
struct SerializeIter<I>(I);

impl<I: Iterator<Item: Serialize> + Clone> Serialize for SerializeIter<I> {
    #[inline]
    fn serialize<To: Serializer>(&self, serializer: To) -> Result<To::Ok, To::Error> {
        serializer.collect_seq(self.0.clone())
    }
}

impl<S: Serialize> Serialize for TwoStackQueue<S> {
    fn serialize<To: Serializer>(&self, serializer: To) -> Result<To::Ok, To::Error> {
        let (Self { panes, older_len, newer_total }, mut last) = (self, 0);
        let deltas = panes.iter().map(move |&(start, _)| start - std::mem::replace(&mut last, start));
        StoredQueue(
            SerializeIter(deltas),
            SerializeIter(panes.iter().map(|(_, state)| state)),
            *older_len,
            newer_total.as_ref(),
        )
        .serialize(serializer)
    }
}

impl<S> From<StoredQueue<Vec<i64>, Vec<S>, S>> for TwoStackQueue<S> {
    fn from(StoredQueue(deltas, states, older_len, newer_total): StoredQueue<Vec<i64>, Vec<S>, S>) -> Self {
        let mut start = 0;
        let starts = deltas.into_iter().map(|delta| {
            start += delta;
            start
        });
        Self { panes: starts.zip(states).collect(), older_len, newer_total }
    }
}

impl<S: Clone> TwoStackQueue<S> {
    /// Preallocates room for one window's panes, up to 384 bytes, so that the queues lie in memory in the order in
    /// which they are visited.
    pub(super) fn new(assigner: WindowAssigner) -> Self {
        let pane_count = if assigner.overlaps() { assigner.length / assigner.slide } else { 0 };
        let capacity = pane_count.min(384 / size_of::<(i64, S)>() as i64) as usize;
        Self { panes: VecDeque::with_capacity(capacity), older_len: 0, newer_total: None }
    }

    /// Prefetches both ends into the CPU cache.
    #[inline]
    pub(super) fn prefetch(&self) {
        if let (Some(front), Some(back)) = (self.panes.front(), self.panes.back()) {
            prefetch(front);
            prefetch(back);
        }
    }

    /// Prefetches the whole queue, if it is short.
    #[inline]
    pub(super) fn prefetch_all(&self) {
        self.prefetch();
        self.panes.iter().step_by(2).take(8).for_each(prefetch);
    }

    pub(super) fn len(&self) -> usize {
        self.panes.len()
    }

    /// Merges `state` into the pane that starts at `pane`. Returns the number of panes added: 0 if it existed, or else
    /// 1.
    #[inline]
    pub(super) fn insert<T, A: Aggregate<T, State = S>>(&mut self, pane: i64, mut state: S, aggregate: &A) -> usize {
        let Self { panes, older_len, newer_total } = self;
        let before = panes.len();
        let index = match panes.back() {
            Some(&(last, _)) if pane <= last => panes.partition_point(|&(start, _)| start < pane),
            _ => panes.len(),
        };
        if index < *older_len {
            panes.range_mut(..index).for_each(|(_, total)| aggregate.merge(total, &state));
        } else if !A::GROWS {
            match newer_total {
                Some(total) => aggregate.merge(total, &state),
                None => *newer_total = Some(state.clone()),
            }
        }
        match panes.get_mut(index) {
            None => panes.push_back((pane, state)),
            Some((start, existing)) if *start == pane => aggregate.merge(existing, &state),
            Some((_, next)) => {
                if index < *older_len {
                    aggregate.merge(&mut state, next);
                    *older_len += 1;
                }
                panes.insert(index, (pane, state));
            }
        }
        panes.len() - before
    }

    /// The total of all panes, if there are any.
    #[inline]
    pub(super) fn total<T, A: Aggregate<T, State = S>>(&self, aggregate: &A) -> Option<S> {
        let Self { panes, older_len, newer_total } = self;
        if A::GROWS {
            let mut total = panes.front().map(|(_, state)| state.clone())?;
            panes.range(1..).for_each(|(_, state)| aggregate.merge(&mut total, state));
            return Some(total);
        }
        let Some((_, first)) = panes.front().filter(|_| *older_len > 0) else { return newer_total.clone() };
        let mut total = first.clone();
        newer_total.iter().for_each(|newer_total| aggregate.merge(&mut total, newer_total));
        Some(total)
    }

    /// Drops the panes that start before `time`, and returns how many.
    #[inline]
    pub(super) fn evict<T, A: Aggregate<T, State = S>>(&mut self, time: i64, aggregate: &A) -> usize {
        let Self { panes, older_len, newer_total } = self;
        let before = panes.len();
        while panes.front().is_some_and(|&(start, _)| start < time) {
            panes.pop_front();
            if *older_len > 0 {
                *older_len -= 1;
            } else if !A::GROWS {
                (*older_len, *newer_total) = (panes.len(), None);
                panes.iter_mut().rev().map(|(_, state)| state).reduce(|later, state| {
                    aggregate.merge(state, later);
                    state
                });
            }
        }
        before - panes.len()
    }
}
