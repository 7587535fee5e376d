//! A map whose values each have a due time, and are visited when the watermark reaches it.
//!
//! Postponing a value's due time costs nothing: its earlier timer stays in `timers`, and is rescheduled when it fires.

use std::collections::BTreeMap;
use std::ops::Bound;

use super::{Cursor, KeyedMap};
use crate::Outcome;
use crate::storage::{Restored, Snapshot};
use crate::window::key::{Key, Storable};
use crate::window::time::{MAX_TIMESTAMP, MIN_TIMESTAMP};

pub(crate) trait Scheduled: Storable {
    /// The watermark at which the value must next be visited, or `None` if it can be removed.
    fn get_due_time(&self) -> Option<i64>;
}

#[derive(Clone)]
struct TimerEntry<V> {
    value: V,
    /// The time of the key's current timer, or `MAX_TIMESTAMP`. Any other timer of the key is stale.
    timer: i64,
}

pub(crate) struct TimerMap<K, V> {
    values: KeyedMap<K, TimerEntry<V>>,
    /// The hashes of the keys that are due at each time, so that no key is cloned. Keys with an equal hash and time are
    /// interchangeable.
    timers: BTreeMap<i64, Vec<u32>>,
}

impl<K: Key, V: Scheduled> TimerMap<K, V> {
    pub(crate) fn new() -> Self {
        Self { values: KeyedMap::default(), timers: BTreeMap::new() }
    }

    pub(crate) fn len(&self) -> usize {
        self.values.len()
    }

    pub(crate) fn get_due_time(&self) -> i64 {
        self.timers.first_key_value().map_or(MAX_TIMESTAMP, |(&at, _)| at)
    }

    /// The time of the first timer after `time`.
    pub(crate) fn get_due_time_after(&self, time: i64) -> i64 {
        self.timers.range((Bound::Excluded(time), Bound::Unbounded)).next().map_or(MAX_TIMESTAMP, |(&at, _)| at)
    }

    pub(crate) fn get(&self, key: &K) -> Option<&V> {
        self.values.get(key).map(|entry| &entry.value)
    }

    /// Prefetches the values of `keys` into the CPU cache.
    pub(crate) fn prefetch<'a>(&self, keys: impl Iterator<Item = &'a K>) {
        self.values.prefetch(keys, true);
    }

    /// Calls `change` with the value of `key`, which `new` creates if it is absent. Then updates its timer.
    #[inline(always)]
    pub(crate) fn update<R>(&mut self, key: &K, new: impl FnOnce() -> V, change: impl FnOnce(&K, &mut V) -> R) -> R {
        let index = self.values.find_or_insert(key, || TimerEntry { value: new(), timer: MAX_TIMESTAMP });
        let (key, TimerEntry { value, .. }) = self.values.get_entry_mut(index);
        let result = change(key, value);
        self.update_timer(index);
        result
    }

    /// Visits the values that are due by `time`, earliest first, up to `steps` of them. Returns whether none remain.
    ///
    /// Skips the values that are due by `after`, unless that is `MIN_TIMESTAMP`.
    pub(crate) fn visit(&mut self, after: i64, time: i64, steps: usize, mut visit: impl FnMut(&K, &mut V)) -> bool {
        let times = (
            if after == MIN_TIMESTAMP { Bound::Unbounded } else { Bound::Excluded(after.min(time)) },
            Bound::Included(time),
        );
        let upcoming = self.timers.range(times).flat_map(|(_, hashes)| hashes.iter().rev());
        self.values.prefetch_hashed(upcoming.copied().take(steps), true);
        for _ in 0..steps {
            let Some((&at, hashes)) = self.timers.range_mut(times).next() else { return true };
            let hash = hashes.pop();
            if hashes.is_empty() {
                self.timers.remove(&at);
            }
            let is_set = |entry: &TimerEntry<V>| entry.timer == at;
            let Some(index) = hash.and_then(|hash| self.values.find_hashed(hash, is_set)) else { continue };
            let (key, TimerEntry { value, timer }) = self.values.get_entry_mut(index);
            *timer = MAX_TIMESTAMP;
            if value.get_due_time().is_some_and(|due| due <= at) {
                visit(key, value);
            }
            self.update_timer(index);
        }
        false
    }

    /// Sets a timer if the value at `index` is due before its current timer. Removes the value if it has no due time.
    #[inline]
    fn update_timer(&mut self, index: usize) {
        let (_, TimerEntry { value, timer }) = self.values.get_entry_mut(index);
        match value.get_due_time() {
            None => drop(self.values.remove(index)),
            Some(due) if due < *timer => {
                *timer = due;
                self.timers.entry(due).or_default().push(self.values.get_hash(index));
            }
            Some(_) => {}
        }
    }

    /// Copies the next `steps` values at `cursor`. Returns `None` at the end.
    pub(crate) fn copy_chunk(&self, cursor: &mut Cursor, steps: usize) -> Option<Self> {
        let mut copy = Self::new();
        for (key, TimerEntry { value, .. }) in self.values.iter_below(&mut cursor.index, steps) {
            copy.update(key, || value.clone(), |_, _| ());
        }
        (copy.len() > 0).then_some(copy)
    }

    pub(crate) fn begin_save(&mut self) {
        self.values.begin_save();
    }

    pub(crate) fn save_chunk(&mut self, state: &mut Snapshot) -> Outcome<bool> {
        self.values.save_chunk(|key, TimerEntry { value, .. }| state.put_keyed("keys", key, value))
    }

    pub(crate) fn restore(&mut self, state: &Restored) -> Outcome {
        state
            .for_each_keyed("keys", |key, value| self.values.append(key, TimerEntry { value, timer: MAX_TIMESTAMP }))?;
        self.values.reindex();
        (0..self.values.len()).rev().for_each(|index| self.update_timer(index));
        Ok(())
    }
}
