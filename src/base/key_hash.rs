//! The stable hash of a key, and the assignment of keys to tasks.

use std::hash::{Hash, Hasher};

/// Returns the index, below `tasks`, of the task that owns the key with `hash`.
///
/// The key group is the top 16 bits of the hash, and each task owns a contiguous range of key groups. Both are part of
/// the stored format.
#[inline]
pub(crate) fn get_task_index(hash: u64, tasks: usize) -> usize {
    (((hash >> 48) * tasks as u64) >> 16) as usize
}

/// Returns the hash of `key`, which is stable across runs and processes.
#[inline]
pub(crate) fn key_hash<K: Hash + ?Sized>(key: &K) -> u64 {
    let mut hasher = KeyHasher(0);
    key.hash(&mut hasher);
    hasher.finish()
}

/// Hashes byte slices with XXH3, and mixes in each integer with one multiplication.
struct KeyHasher(u64);

impl Hasher for KeyHasher {
    #[inline]
    fn write(&mut self, bytes: &[u8]) {
        self.write_u64(xxhash_rust::xxh3::xxh3_64(bytes));
    }

    #[inline]
    fn write_u64(&mut self, n: u64) {
        // 2^64 divided by the golden ratio. Folding the halves together lets high input bits reach every output bit.
        let product = u128::from(self.0 ^ n) * 0x9E37_79B9_7F4A_7C15;
        self.0 = (product >> 64) as u64 ^ product as u64;
    }

    #[inline]
    fn write_u8(&mut self, n: u8) {
        self.write_u64(n.into());
    }

    #[inline]
    fn write_u16(&mut self, n: u16) {
        self.write_u64(n.into());
    }

    #[inline]
    fn write_u32(&mut self, n: u32) {
        self.write_u64(n.into());
    }

    #[inline]
    fn write_usize(&mut self, n: usize) {
        self.write_u64(n as u64);
    }

    #[inline]
    fn finish(&self) -> u64 {
        self.0
    }
}
