//! A keyed task's state, by pane and key. A pane can be drained while a snapshot of it is in progress.

use std::ops::Range;

use super::pane_map::PaneMap;
use super::{KeyedMap, WindowAssigner};
use crate::Outcome;
use crate::window::Aggregate;
use crate::window::key::Key;
use crate::window::time::{MAX_TIMESTAMP, MIN_TIMESTAMP};

/// The approximate limit on the total capacity, in keys, of the emptied maps that are kept for reuse. The most recently
/// emptied map does not count towards it.
const MAX_SPARE_CAPACITY: usize = 1 << 17;

/// A pane that is no longer open.
struct RemovedPane<K, S> {
    start: i64,
    map: KeyedMap<K, S>,
}

pub(super) struct Panes<K, S> {
    open: PaneMap<KeyedMap<K, S>>,
    entries: usize,
    /// The pane whose entries are being drained.
    draining: Option<RemovedPane<K, S>>,
    /// Drained panes whose maps still hold copy-on-write copies that the snapshot in progress has yet to write.
    drained: Vec<RemovedPane<K, S>>,
    /// The starts of the panes that the snapshot has yet to write.
    unsaved: Vec<i64>,
}

impl<K: Key, S: Clone> Panes<K, S> {
    pub(super) fn new(assigner: WindowAssigner) -> Self {
        Self { open: PaneMap::new(assigner), entries: 0, draining: None, drained: Vec::new(), unsaved: Vec::new() }
    }

    pub(super) fn entry_count(&self) -> usize {
        self.entries
    }

    /// The start of the earliest pane.
    pub(super) fn get_first_start(&self) -> Option<i64> {
        self.open.get_first_start()
    }

    /// Adds `event` to the pane that contains `at`. Returns false if `at` lies between two windows.
    #[inline(always)]
    pub(super) fn add<T>(&mut self, key: &K, at: i64, event: &T, aggregate: &impl Aggregate<T, State = S>) -> bool {
        let Some((_, map)) = self.open.get_or_open(at) else { return false };
        match map.search(key) {
            Ok(index) => aggregate.add(map.get_value_mut(index), event),
            Err(hash) => {
                map.push_hashed(hash, key.clone(), aggregate.start(event));
                self.entries += 1;
            }
        }
        true
    }

    #[inline(always)]
    pub(super) fn merge<T>(&mut self, key: &K, pane: i64, state: S, aggregate: &impl Aggregate<T, State = S>) {
        let Some((_, map)) = self.open.get_or_open(pane) else { return };
        match map.search(key) {
            Ok(index) => aggregate.merge(map.get_value_mut(index), &state),
            Err(hash) => {
                map.push_hashed(hash, key.clone(), state);
                self.entries += 1;
            }
        }
    }

    /// See [`KeyedMap::append`].
    #[inline]
    pub(super) fn append(&mut self, key: K, pane: i64, state: S) {
        if let Some((_, map)) = self.open.get_or_open(pane) {
            map.append(key, state);
            self.entries += 1;
        }
    }

    pub(super) fn reindex(&mut self) {
        self.open.for_each(|_, map| map.reindex());
    }

    /// Prefetches the entries for these keys and timestamps, in the two latest panes only.
    pub(super) fn prefetch<'a>(&self, events: impl Iterator<Item = (&'a K, i64)> + Clone) {
        let Some(latest) = events.clone().map(|(_, at)| at).max() else { return };
        for (times, map) in self.open.range(MIN_TIMESTAMP..latest.saturating_add(1)).rev().take(2) {
            map.prefetch(events.clone().filter(|(_, at)| times.contains(at)).map(|(key, _)| key), true);
        }
    }

    /// The panes that start within `times`, in order.
    pub(super) fn range(&self, times: Range<i64>) -> impl DoubleEndedIterator<Item = (i64, &KeyedMap<K, S>)> {
        self.open.range(times).map(|(times, map)| (times.start, map))
    }

    /// Returns the start of each pane that has `key`, and the key's state in it. That includes the pane that is being
    /// drained.
    pub(super) fn find_all<'a>(&'a self, key: &'a K) -> impl Iterator<Item = (i64, &'a S)> {
        let draining = self.draining.iter().filter_map(|pane| Some((pane.start, pane.map.get_remaining(key)?)));
        draining.chain(self.range(MIN_TIMESTAMP..MAX_TIMESTAMP).filter_map(|(start, map)| Some((start, map.get(key)?))))
    }

    /// Starts or continues to drain the earliest pane, if it starts before `time`. Returns its start and up to
    /// `max_len` of its entries, at least one unless `max_len` is 0. [`take`](Self::take) then removes those entries.
    pub(super) fn peek_before(&mut self, time: i64, max_len: usize) -> Option<(i64, &[K], &[S])> {
        loop {
            match self.draining.take_if(|pane| pane.map.len() == 0) {
                Some(emptied) if emptied.map.is_saving() => self.drained.push(emptied),
                Some(emptied) => self.recycle(emptied.map),
                None if self.draining.is_none() => {
                    let (start, map) = self.open.take_before(time)?;
                    self.draining = Some(RemovedPane { start, map });
                }
                None => {
                    let RemovedPane { start, map } = self.draining.as_ref()?;
                    let (keys, states) = map.peek_last(max_len);
                    return Some((*start, keys, states));
                }
            }
        }
    }

    /// Removes the `len` entries that [`peek_before`](Self::peek_before) has just returned.
    #[inline]
    pub(super) fn take(&mut self, len: usize) -> impl Iterator<Item = (K, S)> + use<'_, K, S> {
        self.entries -= len;
        self.draining.as_mut().expect("a pane is being drained").map.take_last(len)
    }

    /// Whether the pane that is being drained has no entries left.
    pub(super) fn is_draining_pane_empty(&self) -> bool {
        self.draining.as_ref().is_some_and(|pane| pane.map.len() == 0)
    }

    fn recycle(&mut self, mut map: KeyedMap<K, S>) {
        let len = map.reuse();
        self.open.spare.truncate((MAX_SPARE_CAPACITY / len.max(1)).min(16));
        if len < MAX_SPARE_CAPACITY || self.get_first_start().is_some() {
            self.open.spare.push(map);
        }
    }

    /// Starts an incremental snapshot of the current entries.
    pub(super) fn begin_save(&mut self) {
        self.open.for_each(|start, map| {
            map.begin_save();
            self.unsaved.push(start);
        });
    }

    /// Passes the next chunk of keys, with their pane starts and states, to `put`. Returns whether the snapshot is
    /// complete.
    pub(super) fn save_chunk(&mut self, mut put: impl FnMut(&K, i64, &S) -> Outcome) -> Outcome<bool> {
        let mut save = |start, map: &mut KeyedMap<K, S>| map.save_chunk(|key, state| put(key, start, state));
        if let Some(RemovedPane { start, map }) = self.drained.last_mut() {
            let is_complete = save(*start, map)?;
            self.drained.pop_if(|_| is_complete).into_iter().for_each(|pane| self.recycle(pane.map));
        } else if let Some(RemovedPane { start, map }) = self.draining.as_mut().filter(|pane| pane.map.is_saving()) {
            save(*start, map)?;
        } else if let Some(&start) = self.unsaved.last() {
            let is_complete = self.open.get_mut(start).map_or(Ok(true), |map| save(start, map))?;
            self.unsaved.pop_if(|_| is_complete);
        } else {
            return Ok(true);
        }
        Ok(false)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;
    use crate::window::aggregate::count;

    /// Panes of up to two chunks are filled and drained, and late events reopen them, during consecutive snapshots.
    #[test]
    fn snapshot_is_consistent_while_panes_are_drained() {
        let (mut panes, mut random) = (Panes::new(WindowAssigner { length: 1, slide: 1 }), fastrand::Rng::with_seed(1));
        let [mut model, mut expected, mut saved] = [(); 3].map(|()| BTreeMap::<(i64, u32), u64>::new());
        let mut drained_while_saving = 0;
        for time in 0..40 {
            for _ in 0..[3, 500, 30_000][random.usize(..3)] {
                let (pane, key) = (time + random.i64(-1..2), random.u32(..100_000));
                for _ in 0..random.u8(1..3) {
                    assert!(panes.add(&key, pane, &(), &count()));
                    *model.entry((pane, key)).or_default() += 1;
                }
            }
            while let Some((pane, len)) = panes.peek_before(time, 1_000).map(|(pane, keys, _)| (pane, keys.len())) {
                drained_while_saving += panes.draining.iter().filter(|pane| pane.map.is_saving()).count();
                panes.take(len).for_each(|(key, count)| assert_eq!(model.remove(&(pane, key)), Some(count)));
            }
            assert_eq!(panes.entry_count(), model.len());
            let mut put = |key: &u32, pane, count: &u64| {
                assert_eq!(saved.insert((pane, *key), *count), None);
                Ok(())
            };
            if (0..random.u8(..40)).any(|_| panes.save_chunk(&mut put).unwrap()) {
                assert!(std::mem::take(&mut saved) == std::mem::replace(&mut expected, model.clone()));
                assert!(panes.drained.is_empty());
                panes.begin_save();
            }
        }
        assert!(drained_while_saving > 20);
    }
}
