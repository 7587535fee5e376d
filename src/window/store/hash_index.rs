//! A hash index over the entries of a vector. It uses linear hashing: it grows and shrinks one small shard at a time.
//!
//! Shards split in round-robin order, one for every [`ENTRIES_PER_SHARD`] entries added. If each split when it was
//! full, all would split at about the same time.

use hashbrown::HashTable;

use super::chunked_vec::{ChunkedVec, prefetch};

/// The average number of entries in a shard. A shard has twice as many when it splits, which still fits its table.
const ENTRIES_PER_SHARD: usize = 6_900;

/// A table of entry indexes. `Events::max_entries` keeps them within 32 bits, so that more shards stay in cache.
type Shard = HashTable<u32>;

/// Widens a hash to 64 bits for `HashTable`. A shard uses the lowest 14 bits and the highest 7 of `hash`, and the bits
/// between select the shard.
#[inline(always)]
pub(super) fn widen_hash(hash: u32) -> u64 {
    u64::from(hash) << 32 | u64::from(hash)
}

pub(super) struct HashIndex {
    shards: Vec<Shard>,
    /// The smallest bit mask that covers every shard index.
    mask: usize,
    /// The hash of each entry, so that rehashing needs no keys.
    hashes: ChunkedVec<u32>,
}

impl HashIndex {
    pub(super) fn new() -> Self {
        Self { shards: vec![Shard::new()], mask: 0, hashes: ChunkedVec::with_capacity(0) }
    }

    #[cfg(test)]
    pub(super) fn capacity(&self) -> usize {
        self.shards.iter().map(Shard::capacity).sum()
    }

    /// The approximate number of entries that the shards after the first have been allocated for.
    pub(super) fn estimate_capacity(&self) -> usize {
        (self.shards.len() - 1) * ENTRIES_PER_SHARD
    }

    #[inline(always)]
    fn get_shard_index(&self, hash: u32) -> usize {
        let shard_index = (hash >> 14) as usize & self.mask;
        std::hint::select_unpredictable(shard_index < self.shards.len(), shard_index, shard_index & self.mask >> 1)
    }

    /// Returns the index with this `hash` that satisfies `predicate`.
    #[inline(always)]
    pub(super) fn find(&self, hash: u32, predicate: impl Fn(usize) -> bool) -> Option<usize> {
        self.shards[self.get_shard_index(hash)]
            .find(widen_hash(hash), |&index| predicate(index as usize))
            .map(|&index| index as usize)
    }

    /// Prefetches the first bucket that a search for `hash` probes. It has no unpredictable branch, so many calls
    /// overlap.
    #[inline(always)]
    pub(super) fn prefetch(&self, hash: u32) {
        let shard = &self.shards[self.get_shard_index(hash)];
        let first = shard.get_bucket(hash as usize & (shard.num_buckets() - 1));
        prefetch(std::hint::black_box(first.unwrap_or(&0)));
    }

    #[inline]
    pub(super) fn get_hash(&self, index: usize) -> u32 {
        self.hashes[index]
    }

    /// Adds an entry at the end.
    #[inline(always)]
    pub(super) fn push(&mut self, hash: u32) {
        let index = self.hashes.len();
        if index >= ENTRIES_PER_SHARD * (self.shards.len() + 1) {
            self.split_shard();
        }
        self.hashes.push(hash);
        self.add(hash, index as u32);
    }

    #[inline(always)]
    fn add(&mut self, hash: u32, index: u32) {
        let shard_index = self.get_shard_index(hash);
        self.shards[shard_index]
            .insert_unique(widen_hash(hash), index, |&index| widen_hash(self.hashes[index as usize]));
    }

    /// Adds an entry at the end, which lookups find only after [`rebuild`](Self::rebuild).
    #[inline]
    pub(super) fn append(&mut self, hash: u32) {
        self.hashes.push(hash);
    }

    /// Rebuilds the index one shard at a time, so that each shard stays in cache while it is filled.
    pub(super) fn rebuild(&mut self) {
        let len = self.hashes.len();
        self.shards = vec![Shard::new(); (len / ENTRIES_PER_SHARD).max(1)];
        self.update_mask();
        let mut partitions = vec![Vec::new(); self.shards.len()];
        for (index, hash) in (0..len).map(|index| (index as u32, self.hashes[index])) {
            partitions[self.get_shard_index(hash)].push((hash, index));
        }
        for (shard_index, partition) in partitions.into_iter().enumerate() {
            self.shards[shard_index] = Shard::with_capacity(len.min(2 * ENTRIES_PER_SHARD));
            partition.into_iter().for_each(|(hash, index)| self.add(hash, index));
        }
    }

    /// Removes the entry at `index`, and moves the last entry there.
    #[inline]
    pub(super) fn swap_remove(&mut self, index: usize) {
        let (hash, last) = (self.hashes.swap_remove(index), self.hashes.len());
        let shard_index = self.get_shard_index(hash);
        if let Ok(entry) = self.shards[shard_index].find_entry(widen_hash(hash), |&stored| stored as usize == index) {
            entry.remove();
        }
        if index < last {
            let (hash, shard_index) = (self.hashes[index], self.get_shard_index(self.hashes[index]));
            if let Some(stored) = self.shards[shard_index].find_mut(widen_hash(hash), |&stored| stored as usize == last)
            {
                *stored = index as u32;
            }
        }
        if self.mask > 0 && last < self.shards.len() * ENTRIES_PER_SHARD / 4 {
            self.merge_last_shard();
        } else if last > 64 && last < self.shards[0].capacity() / 8 {
            self.shrink(last);
        }
    }

    /// Removes all entries, and keeps capacity for about as many. Returns how many there were.
    pub(super) fn clear(&mut self) -> usize {
        let len = self.hashes.len();
        self.hashes = ChunkedVec::with_capacity(len + len / 16);
        self.shards.truncate((len / ENTRIES_PER_SHARD).max(1));
        self.update_mask();
        self.shards.iter_mut().for_each(Shard::clear);
        self.shrink(len);
        len
    }

    #[cold]
    fn shrink(&mut self, len: usize) {
        self.shards[0].shrink_to(2 * len, |&index| widen_hash(self.hashes[index as usize]));
    }

    #[cold]
    fn split_shard(&mut self) {
        let new = self.shards.len();
        self.shards.push(Shard::with_capacity(2 * ENTRIES_PER_SHARD));
        self.update_mask();
        let indexes = self.shards[new & self.mask >> 1].drain().collect();
        self.reinsert(indexes);
    }

    #[cold]
    fn merge_last_shard(&mut self) {
        let indexes = self.shards.pop().into_iter().flatten().collect();
        self.update_mask();
        self.reinsert(indexes);
    }

    fn update_mask(&mut self) {
        self.mask = self.shards.len().next_power_of_two() - 1;
    }

    fn reinsert(&mut self, indexes: Vec<u32>) {
        // Load the hashes in a separate loop, so that the cache misses overlap.
        let hashes: Vec<_> = indexes.iter().map(|&index| self.hashes[index as usize]).collect();
        hashes.into_iter().zip(indexes).for_each(|(hash, index)| self.add(hash, index));
    }
}
