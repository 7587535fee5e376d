//! Computes the tumbling or sliding windows of one key from copies of its panes, for a query.

use std::iter::Peekable;

use super::WindowAssigner;
use super::two_stack_queue::TwoStackQueue;
use crate::window::{Aggregate, Windowed};

pub(super) struct PaneWindows<S> {
    assigner: WindowAssigner,
    /// The panes that the window that ends at `last_end` shares with the next window.
    queue: TwoStackQueue<S>,
    last_end: i64,
    /// The other panes, by ascending start.
    panes: Peekable<std::vec::IntoIter<(i64, S)>>,
}

impl<S: Clone> PaneWindows<S> {
    /// Starts after the window that ends at `last_end`. Entries of `panes` with equal starts are merged in their order.
    pub(super) fn new(
        assigner: WindowAssigner,
        queue: TwoStackQueue<S>,
        last_end: i64,
        mut panes: Vec<(i64, S)>,
    ) -> Self {
        panes.sort_by_key(|&(start, _)| start);
        Self { assigner, queue, last_end, panes: panes.into_iter().peekable() }
    }

    /// Returns the next window that has events, as a final result of `key`.
    pub(super) fn pop_window<K: Clone, T>(
        &mut self,
        key: &K,
        aggregate: &impl Aggregate<T, State = S>,
    ) -> Option<Windowed<K, S>> {
        let earliest = if self.queue.len() == 0 { self.panes.peek()?.0.max(self.last_end) } else { self.last_end };
        let end = self.assigner.get_end_after(earliest);
        while let Some((pane, state)) = self.panes.next_if(|&(pane, _)| pane < end) {
            self.queue.insert(pane, state, aggregate);
        }
        let (start, total) = (end - self.assigner.length, self.queue.total(aggregate)?);
        self.queue.evict(start + self.assigner.slide, aggregate);
        self.last_end = end;
        Some(Windowed::new(key.clone(), start, end, total))
    }
}
