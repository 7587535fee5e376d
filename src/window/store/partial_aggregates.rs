//! An input task's partial aggregates, by pane and key, that have not been sent to the keyed stage.
//!
//! Unlike a keyed task's state, they can be flushed at any time. So each pane uses a plain hash table that is never
//! rehashed or checkpointed: a full table is flushed and replaced by a larger one.

use std::borrow::{Borrow, Cow};
use std::collections::VecDeque;
use std::hash::{BuildHasher, Hash};
use std::ops::Range;

use foldhash::fast::RandomState;
use hashbrown::HashTable;

use super::WindowAssigner;
use super::pane_map::PaneMap;
use crate::window::Aggregate;
use crate::window::key::KeyOf;
use crate::window::time::{MAX_TIMESTAMP, MIN_TIMESTAMP};

/// The approximate total capacity, in keys, of the tables that are kept for reuse.
const MAX_SPARE_CAPACITY: usize = 1 << 18;

type Hashed<'a, Q> = (Cow<'a, Q>, u64);

struct Table<K, S> {
    entries: HashTable<(K, S)>,
    /// The bucket of each entry, in insertion order. Flushing in this order is deterministic despite the random seed.
    order: Vec<u32>,
    /// The maximum number of entries. It keeps a quarter of the buckets free, so that most lookups need one probe.
    capacity: usize,
}

impl<K, S> Table<K, S> {
    fn new(min_capacity: usize) -> Self {
        let entries = HashTable::with_capacity(min_capacity);
        let capacity = entries.num_buckets() * 3 / 4;
        Self { entries, order: Vec::with_capacity(capacity), capacity }
    }

    /// Adds a prefix of `events`, until the table is full or `time` returns `None`. Returns the length of the prefix
    /// and its highest timestamp.
    #[inline]
    fn add_events<T, Of: KeyOf<T, Key = K>>(
        &mut self,
        events: &[T],
        time: impl Fn(&T) -> Option<i64> + Copy,
        context @ (_, _, aggregate): (&RandomState, &Of, &impl Aggregate<T, State = S>),
    ) -> (usize, i64)
    where
        K: Borrow<Of::Borrowed>,
    {
        let (mut added, mut latest) = (0, i64::MIN);
        loop {
            let (known, at, new) = self.add_to_existing_keys(&events[added..], time, context);
            (added, latest) = (added + known, latest.max(at));
            let Some((key, hash)) = new.filter(|_| self.order.len() < self.capacity) else { return (added, latest) };
            let entry = (key.into_owned(), aggregate.start(&events[added]));
            let entry = self.entries.insert_unique(hash, entry, |_| unreachable!("the table has capacity"));
            self.order.push(entry.bucket_index() as u32);
            added += 1;
        }
    }

    /// Like `add_events`, but stops at the first key that is absent, and also returns that key and its hash. The
    /// highest timestamp includes that event's.
    ///
    /// The loop is a separate function with no calls, so that its variables stay in registers.
    #[inline(never)]
    fn add_to_existing_keys<'a, T, Of: KeyOf<T, Key = K>>(
        &mut self,
        events: &'a [T],
        time: impl Fn(&T) -> Option<i64>,
        (seed, key_of, aggregate): (&RandomState, &Of, &impl Aggregate<T, State = S>),
    ) -> (usize, i64, Option<Hashed<'a, Of::Borrowed>>)
    where
        K: Borrow<Of::Borrowed>,
    {
        let (seed, mut latest) = (seed.clone(), i64::MIN);
        for (added, event) in events.iter().enumerate() {
            let Some(at) = time(event) else { return (added, latest, None) };
            latest = latest.max(at);
            let key = key_of.key(event);
            let hash = seed.hash_one(&*key);
            match self.entries.find_mut(hash, |(known, _)| known.borrow() == &*key) {
                Some((_, state)) => aggregate.add(state, event),
                None => return (added, latest, Some((key, hash))),
            }
        }
        (events.len(), latest, None)
    }

    fn pop(&mut self) -> Option<(K, S)> {
        Some(self.entries.get_bucket_entry(self.order.pop()? as usize).ok()?.remove().0)
    }
}

impl<K, S> Default for Table<K, S> {
    fn default() -> Self {
        Self::new(0)
    }
}

struct FlushingTable<K, S> {
    pane_start: i64,
    table: Table<K, S>,
    /// False for a table that was replaced because it was too small.
    is_reusable: bool,
}

pub(crate) struct PartialAggregates<K, S> {
    open: PaneMap<Table<K, S>>,
    /// The tables whose entries are being flushed.
    flushing: VecDeque<FlushingTable<K, S>>,
    seed: RandomState,
    entries: usize,
    /// The total capacity of all tables.
    capacity: usize,
    /// The size of the last pane that was flushed, and so the initial size of a new table. Growing to it in steps would
    /// flush the same keys several times.
    last_pane_len: usize,
}

impl<K, S> PartialAggregates<K, S> {
    pub(crate) fn new(assigner: WindowAssigner) -> Self {
        let (flushing, seed, entries, capacity, last_pane_len) = Default::default();
        Self { open: PaneMap::new(assigner), flushing, seed, entries, capacity, last_pane_len }
    }

    pub(crate) fn entry_count(&self) -> usize {
        self.entries
    }

    /// The number of entries for which memory is allocated.
    pub(crate) fn capacity(&self) -> usize {
        self.capacity
    }

    /// The start of the earliest open pane.
    pub(crate) fn get_first_start(&self) -> Option<i64> {
        self.open.get_first_start()
    }

    /// Returns the partial aggregates of `key` with their pane starts, in the order in which they would be flushed.
    pub(crate) fn find_all<'a>(&'a self, key: &'a K) -> impl Iterator<Item = (i64, &'a S)>
    where
        K: Hash + Eq,
    {
        let hash = self.seed.hash_one(key);
        let flushing = self.flushing.iter().map(|flushing| (flushing.pane_start, &flushing.table));
        let open = self.open.range(MIN_TIMESTAMP..MAX_TIMESTAMP).map(|(times, table)| (times.start, table));
        flushing.chain(open).filter_map(move |(pane, table)| {
            table.entries.find(hash, |(known, _)| known == key).map(|(_, state)| (pane, state))
        })
    }

    /// Adds a prefix of `events` to the pane that contains `at`, or nothing if `at` lies between two windows. Returns
    /// the length of the prefix and its highest timestamp.
    ///
    /// Given the pane's bounds, `create_timestamp_filter` returns a function that yields an event's timestamp if the
    /// event belongs to the pane. The prefix ends at the first event that does not, or when the pane's table is full.
    #[inline(always)]
    pub(crate) fn add_events<T, Of: KeyOf<T, Key = K>, Time: Fn(&T) -> Option<i64> + Copy>(
        &mut self,
        at: i64,
        events: &[T],
        create_timestamp_filter: impl FnOnce(Range<i64>) -> Time,
        key_of: &Of,
        aggregate: &impl Aggregate<T, State = S>,
    ) -> (usize, i64)
    where
        K: Borrow<Of::Borrowed>,
    {
        let Some((times, table)) = self.open.get_or_open(at) else { return (0, at) };
        if table.order.len() == table.capacity {
            let full = std::mem::replace(table, Table::new(self.last_pane_len.max(table.entries.capacity() + 1)));
            self.capacity += table.capacity;
            self.flushing.extend((full.capacity > 0).then_some(FlushingTable {
                pane_start: times.start,
                table: full,
                is_reusable: false,
            }));
        }
        let before = table.order.len();
        let added = table.add_events(events, create_timestamp_filter(times), (&self.seed, key_of, aggregate));
        self.entries += table.order.len() - before;
        added
    }

    /// Removes an entry from a full table or from a pane that starts before `time`. Returns it with its pane's start.
    #[inline]
    pub(crate) fn pop(&mut self, time: i64) -> Option<(i64, K, S)> {
        loop {
            if let Some(FlushingTable { pane_start, table, .. }) = self.flushing.front_mut()
                && let Some((key, state)) = table.pop()
            {
                self.entries -= 1;
                return Some((*pane_start, key, state));
            }
            self.advance_flush(time)?;
        }
    }

    /// Recycles the table that has been emptied. If there is none, starts to flush the next pane before `time`.
    #[inline(never)]
    fn advance_flush(&mut self, time: i64) -> Option<()> {
        let Some(FlushingTable { mut table, is_reusable, .. }) = self.flushing.pop_front() else {
            let (pane_start, table) = self.open.take_before(time)?;
            self.last_pane_len = table.order.len();
            self.flushing.push_back(FlushingTable { pane_start, table, is_reusable: true });
            return Some(());
        };
        let spare = &mut self.open.spare;
        if is_reusable
            && spare.len() < 16
            && spare.iter().map(|spare| spare.capacity).sum::<usize>() < MAX_SPARE_CAPACITY
        {
            // Unlike `clear`, this also removes the tombstones of deleted entries.
            table.entries.drain();
            spare.push(table);
        } else {
            self.capacity -= table.capacity;
        }
        Some(())
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;
    use crate::window::aggregate::count;
    use crate::window::key::ByValue;

    /// Fills many panes, with few or many keys, and flushes those that are due. Checks the totals, and returns the
    /// output.
    fn fill_and_flush() -> Vec<(i64, u32, u64)> {
        let (mut partials, mut random) =
            (PartialAggregates::new(WindowAssigner { length: 1, slide: 1 }), fastrand::Rng::with_seed(1));
        let (mut sent, mut model) = (Vec::new(), BTreeMap::<_, u64>::new());
        for pane in 0..60 {
            let keys: Vec<_> = (0..[2, 200, 5_000][random.usize(..3)]).map(|_| random.u32(..3_000)).collect();
            keys.iter().for_each(|&key| *model.entry((pane, key)).or_default() += 1);
            let mut rest = &keys[..];
            while !rest.is_empty() {
                let (added, _) =
                    partials.add_events(pane, rest, |_| |_| Some(pane), &ByValue(|key: &u32| *key), &count());
                rest = &rest[added..];
            }
            sent.extend(std::iter::from_fn(|| partials.pop(if pane < 59 { pane - 2 } else { 60 })));
        }
        assert_eq!(partials.entry_count(), 0);
        assert_eq!(partials.capacity(), partials.open.spare.iter().map(|table| table.capacity).sum::<usize>());
        let mut totals = BTreeMap::new();
        sent.iter().for_each(|&(pane, key, count)| *totals.entry((pane, key)).or_default() += count);
        assert!(totals == model);
        sent
    }

    #[test]
    fn flush_is_complete_and_its_order_is_independent_of_the_seed() {
        assert!(fill_and_flush() == fill_and_flush());
    }
}
