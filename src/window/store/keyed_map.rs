//! A hash map that stores its entries in a vector, in insertion order. No operation on the event path takes time
//! proportional to its size: it grows incrementally, and its snapshots are incremental and copy-on-write.
//!
//! The hash has a random seed, to prevent collision attacks. The order does not depend on the seed, so runs are
//! deterministic, and an iteration can be resumed from an index.

use std::hash::{BuildHasher, Hash};

use foldhash::fast::RandomState;

use super::chunked_vec::{ChunkedVec, prefetch};
use super::hash_index::HashIndex;
use crate::Outcome;

/// A map up to this size is assumed to stay in the CPU cache, and is not prefetched.
const MAX_CACHED_BYTES: usize = 1 << 20;

/// The number of entries that one call of [`KeyedMap::save_chunk`] iterates over.
pub(super) const SAVE_STEPS: usize = 64;

/// The maximum number of copy-on-write copies that one call of `save_chunk` writes. It exceeds the number that a
/// typical turn makes, so the copies are still in cache and do not accumulate.
const SAVE_COPIES: usize = 2_048;

pub(crate) struct KeyedMap<K, V> {
    /// Separate from the values, so that more of what a lookup reads stays in cache.
    keys: ChunkedVec<K>,
    values: ChunkedVec<V>,
    hash_index: HashIndex,
    seed: RandomState,
    /// The snapshot in progress iterates in descending order, and has yet to write the indexes below this.
    unsaved: usize,
    saving: Option<Box<SnapshotProgress<K, V>>>,
}

/// The copy-on-write state of a snapshot in progress.
struct SnapshotProgress<K, V> {
    /// The original contents of the entries that changed before the snapshot reached them.
    originals: Vec<(K, V)>,
    /// A bitmap of the indexes of those entries, which the iteration skips.
    changed: Vec<u64>,
    copy: fn(&K, &V) -> (K, V),
}

impl<K, V> SnapshotProgress<K, V> {
    fn has_changed(&self, index: usize) -> bool {
        self.changed[index / 64] >> (index % 64) & 1 == 1
    }
}

impl<K, V> Default for KeyedMap<K, V> {
    fn default() -> Self {
        let (seed, unsaved, saving) = Default::default();
        Self {
            keys: ChunkedVec::with_capacity(0),
            values: ChunkedVec::with_capacity(0),
            hash_index: HashIndex::new(),
            seed,
            unsaved,
            saving,
        }
    }
}

#[inline]
fn hash_key(seed: &RandomState, key: &impl Hash) -> u32 {
    seed.hash_one(key) as u32
}

impl<K: Hash + Eq, V> KeyedMap<K, V> {
    pub(crate) fn len(&self) -> usize {
        self.keys.len()
    }

    /// The keys and the values that [`take_last`](Self::take_last) would return.
    pub(crate) fn peek_last(&self, max_len: usize) -> (&[K], &[V]) {
        (self.keys.last(max_len), self.values.last(max_len))
    }

    /// Removes up to `max_len` entries, last first. No lookup is allowed until [`reuse`](Self::reuse) is called.
    #[inline]
    pub(crate) fn take_last(&mut self, max_len: usize) -> impl ExactSizeIterator<Item = (K, V)> + use<'_, K, V> {
        let first = self.len() - self.keys.last(max_len).len();
        (first..self.len().min(self.unsaved)).for_each(|index| self.keep_original(index));
        self.keys.take_last(max_len).rev().zip(self.values.take_last(max_len).rev())
    }

    /// Resets a map that [`take_last`](Self::take_last) has emptied, keeping its capacity. Returns its former length.
    pub(crate) fn reuse(&mut self) -> usize {
        self.hash_index.clear()
    }

    /// Returns up to `max_len` entries below the index `index`, and lowers `index` past them.
    ///
    /// An iteration from the end returns every entry that is present throughout, but may return one twice if others are
    /// removed.
    pub(crate) fn iter_below(
        &self,
        index: &mut usize,
        max_len: usize,
    ) -> impl Iterator<Item = (&K, &V)> + use<'_, K, V> {
        let end = self.len().min(*index);
        *index = end.saturating_sub(max_len);
        (*index..end).map(|index| (&self.keys[index], &self.values[index]))
    }

    #[inline]
    pub(crate) fn find(&self, key: &K) -> Option<usize> {
        self.search(key).ok()
    }

    pub(crate) fn get(&self, key: &K) -> Option<&V> {
        self.find(key).map(|index| self.get_value(index))
    }

    /// Like [`get`](Self::get), for a map from which [`take_last`](Self::take_last) has removed entries.
    pub(crate) fn get_remaining(&self, key: &K) -> Option<&V> {
        let is_match = |index| index < self.len() && self.keys[index] == *key;
        self.hash_index.find(hash_key(&self.seed, key), is_match).map(|index| self.get_value(index))
    }

    #[inline]
    pub(crate) fn get_value(&self, index: usize) -> &V {
        &self.values[index]
    }

    #[inline(always)]
    pub(crate) fn get_value_mut(&mut self, index: usize) -> &mut V {
        self.preserve(index);
        &mut self.values[index]
    }

    #[inline(always)]
    pub(crate) fn get_entry_mut(&mut self, index: usize) -> (&K, &mut V) {
        self.preserve(index);
        (&self.keys[index], &mut self.values[index])
    }

    /// Returns the index of `key`, or else its hash for [`push_hashed`](Self::push_hashed).
    #[inline(always)]
    pub(crate) fn search(&self, key: &K) -> Result<usize, u32> {
        let hash = hash_key(&self.seed, key);
        self.hash_index.find(hash, |index| self.keys[index] == *key).ok_or(hash)
    }

    /// Inserts a key that is absent, and returns its index.
    #[inline(always)]
    pub(crate) fn push_hashed(&mut self, hash: u32, key: K, value: V) -> usize {
        let index = self.len();
        self.hash_index.push(hash);
        self.keys.push(key);
        self.values.push(value);
        index
    }

    /// Inserts a key that is absent, during a restore. No lookup is allowed until [`reindex`](Self::reindex) is called.
    #[inline]
    pub(crate) fn append(&mut self, key: K, value: V) {
        self.hash_index.append(hash_key(&self.seed, &key));
        self.keys.push(key);
        self.values.push(value);
    }

    pub(crate) fn reindex(&mut self) {
        self.hash_index.rebuild();
    }

    /// Returns the index of `key`, after inserting it with the value `new()` if it is absent.
    #[inline(always)]
    pub(crate) fn find_or_insert(&mut self, key: &K, new: impl FnOnce() -> V) -> usize
    where
        K: Clone,
    {
        self.search(key).unwrap_or_else(|hash| self.push_hashed(hash, key.clone(), new()))
    }

    /// The hash of the key at `index`. Unlike an index, it stays valid when entries move. It is specific to this map.
    #[inline]
    pub(crate) fn get_hash(&self, index: usize) -> u32 {
        self.hash_index.get_hash(index)
    }

    /// Returns the index of a key with this `hash` whose value satisfies `predicate`.
    #[inline]
    pub(crate) fn find_hashed(&self, hash: u32, predicate: impl Fn(&V) -> bool) -> Option<usize> {
        self.hash_index.find(hash, |index| predicate(&self.values[index]) && self.get_hash(index) == hash)
    }

    /// Prefetches the entries of `keys` into the CPU cache, if the map is large. The cache misses overlap in this short
    /// loop, which they would not in the loop that uses the entries.
    pub(crate) fn prefetch<'a>(&self, keys: impl Iterator<Item = &'a K>, with_values: bool)
    where
        K: 'a,
    {
        self.prefetch_hashed(keys.map(|key| hash_key(&self.seed, key)), with_values);
    }

    #[inline(never)]
    pub(crate) fn prefetch_hashed(&self, hashes: impl Iterator<Item = u32>, with_values: bool) {
        if self.len() == 0
            || self.len().max(self.hash_index.estimate_capacity()) * (size_of::<(K, V)>() + 8) <= MAX_CACHED_BYTES
        {
            return;
        }
        // One loop for each level of indirection, so that no load waits for the prefetch just before it.
        let mut buffer = Vec::with_capacity(hashes.size_hint().1.unwrap_or(0));
        hashes.for_each(|hash| buffer.push(hash));
        buffer.iter().for_each(|&hash| self.hash_index.prefetch(hash));
        for hash in buffer {
            let index = self.hash_index.find(hash, |_| true).unwrap_or(0);
            prefetch(&self.keys[index]);
            if with_values {
                prefetch(&self.values[index]);
            }
        }
    }

    /// Removes the entries at `indexes`, which must be in ascending order.
    pub(crate) fn remove_all(&mut self, indexes: &[usize]) {
        let moved = self.len() - indexes.len()..self.len();
        indexes.iter().copied().chain(moved).for_each(|index| self.hash_index.prefetch(self.get_hash(index)));
        indexes.iter().rev().for_each(|&index| _ = self.remove(index));
    }

    /// Removes the entry at `index`, and moves the last entry there.
    pub(crate) fn remove(&mut self, index: usize) -> (K, V) {
        self.preserve(index);
        self.preserve(self.len() - 1);
        self.hash_index.swap_remove(index);
        (self.keys.swap_remove(index), self.values.swap_remove(index))
    }

    /// Starts an incremental snapshot of the current entries.
    pub(crate) fn begin_save(&mut self)
    where
        K: Clone,
        V: Clone,
    {
        self.unsaved = self.len();
        let changed = vec![0; self.unsaved.div_ceil(64)];
        let copy = |key: &K, value: &V| (key.clone(), value.clone());
        self.saving = Some(Box::new(SnapshotProgress { originals: Vec::new(), changed, copy }));
    }

    pub(crate) fn is_saving(&self) -> bool {
        self.saving.is_some()
    }

    /// Returns the index below which the snapshot in progress has yet to write entries. Changing an entry at or above
    /// it makes no copy.
    pub(crate) fn get_unsaved_len(&self) -> usize {
        self.unsaved
    }

    /// Passes the next chunk of the snapshot to `put`. Returns whether the snapshot is complete.
    pub(crate) fn save_chunk(&mut self, mut put: impl FnMut(&K, &V) -> Outcome) -> Outcome<bool> {
        let Some(saving) = &mut self.saving else { return Ok(true) };
        let remaining = saving.originals.len().saturating_sub(SAVE_COPIES);
        saving.originals.drain(remaining..).try_for_each(|(key, value)| put(&key, &value))?;
        // Entries beyond the current length have been removed, and were copied then.
        let end = self.unsaved.min(self.keys.len());
        self.unsaved = end.saturating_sub(SAVE_STEPS);
        for index in (self.unsaved..end).rev().filter(|&index| !saving.has_changed(index)) {
            put(&self.keys[index], &self.values[index])?;
        }
        Ok(self.saving.take_if(|_| self.unsaved == 0 && remaining == 0).is_some())
    }

    /// Copies the entry at `index` if the snapshot still needs it. Must precede any change to the entry.
    #[inline]
    fn preserve(&mut self, index: usize) {
        if index < self.unsaved {
            self.keep_original(index);
        }
    }

    #[cold]
    fn keep_original(&mut self, index: usize) {
        if let Some(saving) = self.saving.as_mut().filter(|saving| !saving.has_changed(index)) {
            saving.changed[index / 64] |= 1 << (index % 64);
            saving.originals.push((saving.copy)(&self.keys[index], &self.values[index]));
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;

    use super::*;

    /// The map grows through several chunks and shards and then shrinks to empty, during consecutive snapshots.
    #[test]
    fn map_matches_model_and_snapshots_are_consistent() {
        let (mut map, mut model, mut random) = (KeyedMap::default(), HashMap::new(), fastrand::Rng::with_seed(1));
        let (mut expected, mut saved, mut saves) = (HashMap::new(), HashMap::new(), 0);
        for step in 0..400_000u32 {
            if random.u8(..10) < if step < 150_000 { 8 } else { 2 } {
                let key = random.u32(..100_000);
                let index = map.find_or_insert(&key, || 0);
                assert_eq!(std::mem::replace(map.get_value_mut(index), step), model.insert(key, step).unwrap_or(0));
            } else if map.len() > 0 {
                let (key, value) = map.remove(random.usize(..map.len()));
                assert_eq!((model.remove(&key), map.find(&key)), (Some(value), None));
            }
            let put = |key: &u32, value: &u32| {
                assert_eq!(saved.insert(*key, *value), None);
                Ok(())
            };
            if step % 100 == 0 && map.save_chunk(put).unwrap() {
                assert_eq!(std::mem::take(&mut saved), std::mem::replace(&mut expected, model.clone()));
                assert!(model.iter().all(|(key, value)| map.get(key) == Some(value)));
                saves += usize::from(model.len() > 30_000);
                map.begin_save();
            }
        }
        assert!(saves > 1 && map.len() < 100);
        assert!(map.hash_index.capacity() < 1_000);
    }

    #[test]
    fn appended_keys_are_found_after_reindex_and_growth() {
        for len in [0, 1, 13_799, 13_800, 50_000] {
            let mut map = KeyedMap::default();
            (0..len).for_each(|key| map.append(key, key));
            map.reindex();
            assert!((0..len + 20_000).all(|key| map.find_or_insert(&key, || key) == key));
            assert!((0..len + 20_000).all(|key| map.get(&key) == Some(&key)));
        }
    }
}
