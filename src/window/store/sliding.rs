//! Tumbling and sliding windows. An event goes into one pane, however many windows it is in.
//!
//! A pane stays open until the first window that contains it closes. Without overlap, the pane is then that window's
//! result. With overlap, its entries move to each key's [`TwoStackQueue`], so that a window costs a few merges for each
//! key. In both cases a copy goes to [`Revisions`], for late events.

use std::ops::Range;

use super::keyed_map::SAVE_STEPS;
use super::pane_windows::PaneWindows;
use super::panes::Panes;
use super::revisions::Revisions;
use super::two_stack_queue::TwoStackQueue;
use super::window_store::clamp_time;
use super::{
    Cursor, EventDisposition, FiredWindow, KeyedMap, Rejection, Retention, RowStatus, WindowAssigner, WindowStore,
};
use crate::Outcome;
use crate::storage::{Restored, Snapshot};
use crate::window::key::{Key, Storable};
use crate::window::time::{MAX_TIMESTAMP, MIN_EVENT_TIME, MIN_TIMESTAMP};
use crate::window::{Aggregate, Windowed};

/// The number of per-key queues in a *block*, which are updated together when a window fires. Updating queues in random
/// order would miss the cache on each.
const BLOCK_LEN: usize = 1024;

pub(crate) struct SlidingStore<K, S> {
    assigner: WindowAssigner,
    open_panes: Panes<K, S>,
    /// The panes that have left `open_panes` and belong to the next window, by key.
    queues: KeyedMap<K, TwoStackQueue<S>>,
    queued_pane_count: usize,
    /// The watermark of the last `fire` that finished.
    time: i64,
    /// Every window that ends by this time has closed. It is ahead of `time` once input has ended.
    closed_until: i64,
    /// The end of the last window that has closed. The panes before it have left `open_panes`.
    last_closed_end: i64,
    firing: Option<Firing<S>>,
    retention: Retention,
    revisions: Revisions<K, S>,
    is_flushing: bool,
}

/// The progress of firing one window, which can take several turns.
struct Firing<S> {
    end: i64,
    /// For each block of queues, the pane entries that have yet to be inserted, each with its queue index and pane
    /// start.
    pending_entries: Vec<Vec<(usize, i64, S)>>,
    /// The queue indexes of the block that is being emitted. `next` is the position within it.
    block: Range<usize>,
    next: usize,
    /// The indexes in the block whose queues have become empty.
    emptied: Vec<usize>,
}

impl<K: Key, S: Storable> SlidingStore<K, S> {
    pub(crate) fn new(assigner: WindowAssigner) -> Self {
        Self {
            assigner,
            open_panes: Panes::new(assigner),
            queues: KeyedMap::default(),
            queued_pane_count: 0,
            time: MIN_TIMESTAMP,
            closed_until: MIN_TIMESTAMP,
            last_closed_end: MIN_TIMESTAMP,
            firing: None,
            retention: Retention::NONE,
            revisions: Revisions::new(assigner),
            is_flushing: false,
        }
    }

    fn advance_closed(&mut self, time: i64) {
        self.closed_until = self.closed_until.max(time);
        if self.closed_until > MIN_EVENT_TIME {
            self.last_closed_end = self.assigner.get_end_after(self.closed_until) - self.assigner.slide;
        }
    }

    fn advance_time(&mut self, time: i64) {
        self.time = self.time.max(clamp_time(time));
        self.advance_closed(self.time);
    }

    /// The end of the next window that has events.
    fn get_next_end(&self) -> i64 {
        if let Some(firing) = &self.firing {
            return firing.end;
        }
        let earliest = if self.queues.len() == 0 { self.open_panes.get_first_start() } else { Some(MIN_TIMESTAMP) };
        earliest.map_or(MAX_TIMESTAMP, |earliest| self.assigner.get_end_after(earliest.max(self.closed_until)))
    }

    /// Copies a *chain* of the open panes of `key` into `copy`, for early results. The chain has the panes that start
    /// at or after `first`, up to the first that is too far from its predecessor to share a window with it.
    ///
    /// `last` is the start of the latest pane that has already been copied.
    fn copy_chain<T, A>(&self, key: &K, first: i64, mut last: i64, copy: &mut Self, aggregate: &A)
    where
        A: Aggregate<T, State = S>,
    {
        for (pane, map) in self.open_panes.range(first..MAX_TIMESTAMP) {
            if pane >= last.saturating_add(self.assigner.length) {
                break;
            } else if let Some(state) = map.get(key) {
                copy.open_panes.merge(key, pane, state.clone(), aggregate);
                last = last.max(pane);
            }
        }
    }

    /// Whether `copy_chain` reaches this `pane` of `key` from an earlier pane or from the key's queue.
    fn is_chained(&self, key: &K, pane: i64) -> bool {
        (pane < self.closed_until.saturating_add(self.assigner.length) && self.queues.find(key).is_some())
            || self
                .open_panes
                .range(pane - self.assigner.length + 1..pane)
                .rev()
                .any(|(_, map)| map.find(key).is_some())
    }
}

impl<K: Key, T, A: Aggregate<T>> WindowStore<K, T, A> for SlidingStore<K, A::State> {
    fn set_retention(&mut self, retention: Retention) {
        self.retention = retention;
    }

    fn prefetch<'a>(&self, events: impl Iterator<Item = (&'a K, i64)> + Clone) {
        self.open_panes.prefetch(events);
    }

    #[inline(always)]
    fn is_late(&self, at: i64) -> bool {
        at < self.last_closed_end
    }

    #[inline(always)]
    fn add(&mut self, key: &K, at: i64, event: &T, aggregate: &A) -> EventDisposition {
        if self.open_panes.add(key, at, event, aggregate) { EventDisposition::Added } else { EventDisposition::Skipped }
    }

    #[inline(always)]
    fn merge(&mut self, key: &K, pane: i64, state: A::State, aggregate: &A) {
        self.open_panes.merge(key, pane, state, aggregate);
    }

    fn merge_late(&mut self, key: &K, at: i64, state: &A::State, aggregate: &A) -> Outcome<EventDisposition> {
        let Some((pane, _)) = self.assigner.get_pane(at) else { return Ok(EventDisposition::Skipped) };
        let (first_end, last_end) = (self.assigner.get_end_after(at), self.assigner.get_last_end(at));
        if !self.retention.allows_revisions() || self.retention.get_expiry(self.time) >= Some(first_end) {
            return Ok(EventDisposition::Rejected(Rejection::Expired));
        }
        if self.revisions.archive.is_evicted(&(first_end - self.assigner.length..last_end.min(self.last_closed_end))) {
            return Ok(EventDisposition::Rejected(Rejection::Evicted));
        }
        if last_end > self.closed_until {
            let index = self.queues.find_or_insert(key, || TwoStackQueue::new(self.assigner));
            self.queued_pane_count += self.queues.get_value_mut(index).insert(pane, state.clone(), aggregate);
        }
        self.revisions.add_late(key, pane, state.clone(), aggregate);
        Ok(EventDisposition::Added)
    }

    fn pending_event_count(&self) -> usize {
        self.revisions.pending_event_count()
    }

    fn request_flush(&mut self) {
        self.is_flushing = true;
    }

    fn get_row_status(&mut self, key: &K, start: i64, revision: u32) -> Outcome<RowStatus> {
        self.revisions.get_row_status(key, start, revision)
    }

    fn get_due_time(&self) -> i64 {
        if self.is_flushing { MIN_TIMESTAMP } else { self.get_next_end() }
    }

    fn fire(
        &mut self,
        time: i64,
        mut steps: usize,
        aggregate: &A,
        mut emit: impl FnMut(FiredWindow<K, A::State>) -> u32,
    ) -> Outcome<bool> {
        // Flush revisions first: a closing window already contains its late events, and retaining its panes may evict
        // others.
        if self.is_flushing || (self.revisions.pending_event_count() > 0 && self.get_next_end() <= time) {
            self.is_flushing = !self.revisions.flush(self.closed_until, steps, aggregate, &mut emit)?;
            if self.is_flushing {
                return Ok(false);
            }
        }
        // Moving entries to their queues emits nothing, so `steps` need not limit it.
        let mut drain_budget = if self.assigner.overlaps() { BLOCK_LEN } else { steps };
        loop {
            let end = self.get_next_end();
            if self.firing.is_none() && (end > time || end == MAX_TIMESTAMP) {
                self.advance_time(if time < MAX_TIMESTAMP { time } else { MIN_TIMESTAMP });
                self.revisions.enforce_retention(self.retention, self.time);
                return Ok(true);
            }
            let firing = self.firing.get_or_insert_with(|| {
                let blocks = self.queues.len().div_ceil(BLOCK_LEN);
                let entry_count: usize = self.open_panes.range(MIN_TIMESTAMP..end).map(|(_, map)| map.len()).sum();
                self.revisions.skip_oversized_slide(end, entry_count, self.retention);
                let block_capacity = entry_count / blocks.max(1) * 9 / 8;
                let pending_entries = (0..blocks).map(|_| Vec::with_capacity(block_capacity)).collect();
                Firing { end, pending_entries, block: 0..0, next: 0, emptied: Vec::new() }
            });
            let start = end - self.assigner.length;

            while let Some((pane, keys, states)) = self.open_panes.peek_before(end, drain_budget) {
                let len = keys.len();
                if len == 0 {
                    return Ok(false);
                }
                drain_budget -= len;
                self.revisions.retain_entries(pane, keys.iter().zip(states), self.retention);
                self.queues.prefetch(keys.iter(), false);
                if self.assigner.overlaps() {
                    for (key, state) in self.open_panes.take(len) {
                        let index = self.queues.find_or_insert(&key, || TwoStackQueue::new(self.assigner));
                        if index / BLOCK_LEN == firing.pending_entries.len() {
                            firing.pending_entries.push(Vec::new());
                        }
                        firing.pending_entries[index / BLOCK_LEN].push((index, pane, state));
                    }
                } else {
                    self.open_panes
                        .take(len)
                        .for_each(|(key, state)| _ = emit(FiredWindow::new(key, start, end, state)));
                }
                if self.open_panes.is_draining_pane_empty() {
                    self.revisions.seal_pane(pane);
                }
            }

            // Process blocks in descending order, so that a queue that is swapped into an emptied index has already
            // been visited.
            loop {
                while firing.next < firing.block.end {
                    if steps == 0 {
                        return Ok(false);
                    }
                    if let Some(prefetch_index) = firing.next.checked_sub(BLOCK_LEN) {
                        self.queues.get_value(prefetch_index).prefetch();
                    }
                    let (key, queue) = self.queues.get_entry_mut(firing.next);
                    steps = steps.saturating_sub(if A::GROWS { queue.len() } else { 1 });
                    if let Some(total) = queue.total(aggregate) {
                        emit(FiredWindow::new(key.clone(), start, end, total));
                    }
                    self.queued_pane_count -= queue.evict(start + self.assigner.slide, aggregate);
                    if queue.len() == 0 {
                        firing.emptied.push(firing.next);
                    }
                    firing.next += 1;
                }
                self.queues.remove_all(&firing.emptied);
                firing.emptied.clear();
                let first = firing.pending_entries.len().saturating_sub(1) * BLOCK_LEN;
                // A snapshot in progress also iterates in descending order. Waiting until it has written the next block
                // is cheaper than a copy-on-write copy of each queue.
                if self.queues.get_unsaved_len() > first {
                    return Ok(false);
                }
                let Some(entries) = firing.pending_entries.pop() else { break };
                let last = if firing.block.is_empty() { self.queues.len() } else { firing.block.start };
                (firing.block, firing.next) = (first..last, first);
                for (index, pane, state) in entries {
                    self.queued_pane_count += self.queues.get_value_mut(index).insert(pane, state, aggregate);
                }
            }
            self.firing = None;
            self.advance_closed(end);
        }
    }

    fn entry_count(&self) -> usize {
        self.open_panes.entry_count() + self.queued_pane_count
    }

    fn retained_bytes(&self) -> usize {
        self.revisions.archive.size_in_bytes()
    }

    fn copy_chunk(&self, cursor: &mut Cursor, steps: usize, aggregate: &A) -> Option<Self> {
        let mut copy = Self { closed_until: self.closed_until, ..Self::new(self.assigner) };
        let keys = self.assigner.estimate_key_count(steps);
        let next_pane =
            self.open_panes.range(MIN_TIMESTAMP..cursor.pane.saturating_add((cursor.index > 0).into())).next_back();
        let pane = next_pane.map_or(MIN_TIMESTAMP, |(pane, _)| pane);
        if pane < cursor.pane {
            *cursor = Cursor { pane, ..Cursor::START };
        }
        if let Some((_, map)) = next_pane {
            for (key, _) in map.iter_below(&mut cursor.index, keys).filter(|(key, _)| !self.is_chained(key, pane)) {
                self.copy_chain(key, pane, pane, &mut copy, aggregate);
            }
        } else if cursor.index.min(self.queues.len()) == 0 {
            return None;
        } else {
            for (key, queue) in self.queues.iter_below(&mut cursor.index, keys) {
                copy.queued_pane_count += queue.len();
                copy.queues.find_or_insert(key, || queue.clone());
                self.copy_chain(key, MIN_TIMESTAMP, self.closed_until, &mut copy, aggregate);
            }
        }
        Some(copy)
    }

    fn read_windows(
        &mut self,
        key: &K,
        partials: Vec<(i64, A::State)>,
        aggregate: &A,
    ) -> Outcome<Vec<Windowed<K, A::State>>> {
        let queue_index = self.queues.find(key);
        let mut panes: Vec<_> = self.open_panes.find_all(key).map(|(pane, state)| (pane, state.clone())).collect();
        let mut last_end = self.last_closed_end;
        // A window that is firing is closed for the keys that it has emitted, and open for the others.
        if let Some(firing) = &self.firing {
            let pending = queue_index.and_then(|index| firing.pending_entries.get(index / BLOCK_LEN));
            let is_queue_due =
                pending.is_some() || queue_index.is_some_and(|index| (firing.next..firing.block.end).contains(&index));
            if !is_queue_due && panes.iter().all(|&(pane, _)| pane >= firing.end) {
                last_end = firing.end;
            }
            let own_entries = pending.into_iter().flatten().filter(|(index, ..)| Some(*index) == queue_index);
            panes.extend(own_entries.map(|(_, pane, state)| (*pane, state.clone())));
        }
        panes.extend(partials);
        let queue =
            queue_index.map_or_else(|| TwoStackQueue::new(self.assigner), |index| self.queues.get_value(index).clone());
        let mut open_windows = PaneWindows::new(self.assigner, queue, last_end, panes);
        let mut rows = self.revisions.read_windows(key, last_end, aggregate)?;
        rows.extend(std::iter::from_fn(|| open_windows.pop_window(key, aggregate)).map(|row| row.with_final(false)));
        Ok(rows)
    }

    fn begin_save(&mut self, state: &mut Snapshot) -> Outcome {
        if self.revisions.pending_event_count() > 0 {
            return Err("pending revisions have not been emitted, and the checkpoint would lose them".into());
        }
        self.open_panes.begin_save();
        self.queues.begin_save();
        self.revisions.archive.begin_save(self.closed_until, state)
    }

    fn save_chunk(&mut self, state: &mut Snapshot) -> Outcome<bool> {
        let mut prefetch_index = self.queues.get_unsaved_len().saturating_sub(SAVE_STEPS);
        self.queues.iter_below(&mut prefetch_index, SAVE_STEPS).for_each(|(_, queue)| queue.prefetch_all());
        Ok(self.queues.save_chunk(|key, queue| state.put_keyed("runs", key, queue))?
            && self.open_panes.save_chunk(|key, pane, partial| state.put_keyed("panes", key, &(pane, partial)))?
            && self.revisions.archive.save_chunk(state)?)
    }

    fn restore(&mut self, state: &Restored, time: i64) -> Outcome {
        self.advance_time(time);
        match self.revisions.archive.restore(state)? {
            Some(closed_until) => self.advance_closed(closed_until),
            None => self.revisions.archive.evict_before(self.last_closed_end),
        }
        state.for_each_keyed("panes", |key, (pane, partial)| self.open_panes.append(key, pane, partial))?;
        self.open_panes.reindex();
        state.for_each_keyed("runs", |key, queue: TwoStackQueue<_>| {
            self.queued_pane_count += queue.len();
            self.queues.append(key, queue);
        })?;
        self.queues.reindex();
        Ok(())
    }
}
