//! An append-only log of encoded keys and values, in which the last entry of a key is its value.
//!
//! Appending needs no lookup and no allocation per entry, the size in bytes is exact whatever the types own, and a
//! checkpoint copies the log as it is. The hash index is built by the first lookup, so on-time data never pays for it.

use std::fmt;
use std::hash::BuildHasher;
use std::marker::PhantomData;
use std::sync::Arc;

use foldhash::fast::RandomState;
use hashbrown::HashTable;
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

use super::hash_index::widen_hash;
use crate::Outcome;
use crate::storage::{decode, encode};
use crate::window::key::{Key, Storable};

/// The average size of an entry in the index. It counts towards a segment's size even before the index is built, so
/// that a lookup causes no eviction.
pub(super) const INDEX_ENTRY_BYTES: usize = 16;

/// Encoded entries. A checkpoint in progress shares the buffer, which is copied if it is appended to meanwhile.
#[derive(Clone, Default)]
pub(super) struct Log(Arc<Vec<u8>>);

impl Serialize for Log {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_bytes(&self.0)
    }
}

impl<'de> Deserialize<'de> for Log {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct LogVisitor;

        impl de::Visitor<'_> for LogVisitor {
            type Value = Log;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("bytes")
            }

            fn visit_bytes<E>(self, bytes: &[u8]) -> Result<Log, E> {
                Ok(Log(Arc::new(bytes.to_vec())))
            }
        }

        deserializer.deserialize_bytes(LogVisitor)
    }
}

/// The location of each key's last entry.
#[derive(Default)]
struct Index {
    /// The key's hash and the entry's offset.
    slots: HashTable<(u32, u32)>,
    seed: RandomState,
    /// The total size of the entries that later ones have replaced.
    stale_bytes: usize,
}

impl Index {
    fn hash_key(&self, key: &impl Key) -> u32 {
        self.seed.hash_one(key) as u32
    }

    fn find_offset<K: Key>(&self, log: &[u8], key: &K) -> Option<usize> {
        let hash = self.hash_key(key);
        self.slots.find(widen_hash(hash), |&slot| is_slot_of(slot, hash, key, log)).map(|slot| slot.1 as usize)
    }

    fn insert<K: Key, V: Storable>(&mut self, log: &[u8], key: &K, offset: usize) -> Outcome {
        let (hash, offset) = (self.hash_key(key), u32::try_from(offset)?);
        match self.slots.find_mut(widen_hash(hash), |&slot| is_slot_of(slot, hash, key, log)) {
            Some(slot) => {
                let replaced = std::mem::replace(&mut slot.1, offset) as usize;
                self.stale_bytes += read_entry::<K, V>(log, replaced)?.2 - replaced;
            }
            None => _ = self.slots.insert_unique(widen_hash(hash), (hash, offset), |slot| widen_hash(slot.0)),
        }
        Ok(())
    }
}

fn is_slot_of<K: Key>((slot_hash, offset): (u32, u32), hash: u32, key: &K, log: &[u8]) -> bool {
    slot_hash == hash && decode::<K>(&mut &log[offset as usize..]).is_ok_and(|stored| stored == *key)
}

/// Decodes the entry at `offset`. Also returns the offset of the next.
fn read_entry<K: Key, V: Storable>(log: &[u8], offset: usize) -> Outcome<(K, V, usize)> {
    let mut rest = &log[offset..];
    let entry = decode(&mut rest).and_then(|key| Ok((key, decode(&mut rest)?)));
    let (key, value) = entry.map_err(|error| {
        format!(
            "the retained state of a closed window cannot be read as `{}` ({error})",
            std::any::type_name::<(K, V)>()
        )
    })?;
    Ok((key, value, log.len() - rest.len()))
}

/// Calls `visit` with the key, offset and bytes of each entry.
fn scan_entries<K: Key, V: Storable>(log: &[u8], mut visit: impl FnMut(K, usize, &[u8]) -> Outcome) -> Outcome {
    let mut offset = 0;
    while offset < log.len() {
        let (key, _, end) = read_entry::<K, V>(log, offset)?;
        visit(key, offset, &log[offset..end])?;
        offset = end;
    }
    Ok(())
}

pub(super) struct Segment<K, V> {
    log: Log,
    entry_count: usize,
    index: Option<Box<Index>>,
    types: PhantomData<fn() -> (K, V)>,
}

impl<K: Key, V: Storable> Segment<K, V> {
    pub(super) fn new() -> Self {
        Self { log: Log::default(), entry_count: 0, index: None, types: PhantomData }
    }

    /// The heap memory that the segment needs, including its index even if that has not been built.
    pub(super) fn size_in_bytes(&self) -> usize {
        self.log.0.capacity() + self.entry_count * INDEX_ENTRY_BYTES
    }

    pub(super) fn share_log(&self) -> Log {
        self.log.clone()
    }

    pub(super) fn shrink_to_fit(&mut self) {
        Arc::get_mut(&mut self.log.0).map(Vec::shrink_to_fit);
    }

    /// Sets the values of keys. Each value must encode as a `V` does. After an error the segment must be dropped.
    #[inline]
    pub(super) fn append<'a>(&mut self, entries: impl Iterator<Item = (&'a K, impl Serialize)>) -> Outcome {
        let log = Arc::make_mut(&mut self.log.0);
        for (key, value) in entries {
            let offset = log.len();
            encode(log, key)?;
            encode(log, &value)?;
            self.entry_count += 1;
            if let Some(index) = &mut self.index {
                index.insert::<K, V>(log, key, offset)?;
            }
        }
        if u32::try_from(log.len()).is_err() {
            return Err("the retained state of one window exceeds 4 GiB in one task".into());
        }
        if self.index.as_ref().is_some_and(|index| index.stale_bytes > log.len() / 2) { self.compact() } else { Ok(()) }
    }

    /// Appends the entries of `source` whose keys `filter` accepts.
    pub(super) fn append_log(&mut self, source: &Log, filter: impl Fn(&K, usize) -> Outcome<bool>) -> Outcome {
        let log = Arc::make_mut(&mut self.log.0);
        self.index = None;
        scan_entries::<K, V>(&source.0, |key, offset, bytes| {
            if filter(&key, offset)? {
                log.extend_from_slice(bytes);
                self.entry_count += 1;
            }
            Ok(())
        })?;
        self.shrink_to_fit();
        Ok(())
    }

    pub(super) fn get(&mut self, key: &K) -> Outcome<Option<V>> {
        let log = &self.log.0[..];
        let index = match &mut self.index {
            Some(index) => index,
            None => {
                let mut index = Index { slots: HashTable::with_capacity(self.entry_count), ..Index::default() };
                scan_entries::<K, V>(log, |key, offset, _| index.insert::<K, V>(log, &key, offset))?;
                self.index.insert(Box::new(index))
            }
        };
        index.find_offset(log, key).map(|offset| Ok(read_entry::<K, V>(log, offset)?.1)).transpose()
    }

    /// Drops the entries that later ones have replaced.
    #[cold]
    fn compact(&mut self) -> Outcome {
        let Some(index) = self.index.take() else { return Ok(()) };
        let source = std::mem::replace(self, Self::new()).log;
        self.append_log(&source, |key, offset| Ok(index.find_offset(&source.0, key) == Some(offset)))
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;

    use super::*;

    #[test]
    fn the_last_value_of_a_key_wins_and_replaced_entries_are_freed() {
        let (mut segment, mut model) = (Segment::<String, u64>::new(), HashMap::new());
        let mut random = fastrand::Rng::with_seed(1);
        for value in 0..20_000 {
            let key = random.u8(..100).to_string();
            if value > 300 {
                assert_eq!(segment.get(&key).unwrap(), model.get(&key).copied());
            }
            segment.append([(&key, value)].into_iter()).unwrap();
            model.insert(key, value);
        }
        assert!(segment.size_in_bytes() < 8_000, "{}", segment.size_in_bytes());
    }
}
