//! Writing one task's state for a checkpoint.

use std::fmt;
use std::hash::Hash;
use std::sync::atomic::AtomicBool;

use serde::Serialize;

use super::codec::encode;
use crate::Outcome;
use crate::base::key_hash::{get_task_index, key_hash};

/// The value of an entry's length byte that means an 8-byte length follows.
pub(super) const LONG_LENGTH_MARKER: u8 = u8::MAX;

/// Returns the key group for `hash`. There are 65,536 key groups, and they are part of the stored format.
#[inline]
pub(super) fn get_key_group(hash: u64) -> u16 {
    (hash >> 48) as u16
}

/// Values saved under one name.
#[derive(Default)]
pub(super) struct Section {
    pub(super) name: String,
    pub(super) keyed: bool,
    pub(super) entries: u64,
    pub(super) bytes: Vec<u8>,
    /// Whether a task has read the section through `Restored`. An unread section fails the job's start.
    pub(super) read: AtomicBool,
}

/// A task's saved state, in named sections. Passed to [`Bolt::save`](crate::Bolt::save) and
/// [`Spout::save`](crate::Spout::save).
///
/// Values are serialized immediately. Checksums and disk writes happen on another thread.
pub struct Snapshot {
    pub(super) sections: Vec<Section>,
    /// The index of the section that was last written to.
    current: usize,
    index: usize,
    count: usize,
    pub(crate) checkpoint_id: u64,
    /// Whether this snapshot was passed to the default implementation of [`Bolt::save`](crate::Bolt::save).
    pub(crate) is_from_default_save: bool,
}

impl Snapshot {
    /// Creates an empty snapshot for task `index` of `count`.
    pub(crate) fn new(index: usize, count: usize) -> Self {
        Self { sections: Vec::new(), current: 0, index, count, checkpoint_id: 0, is_from_default_save: false }
    }

    /// Removes all entries, and keeps the allocated memory.
    pub(crate) fn into_cleared(mut self) -> Self {
        self.sections.retain(|section| section.entries > 0);
        for section in &mut self.sections {
            section.bytes.shrink_to(2 * section.bytes.len());
            section.bytes.clear();
            section.entries = 0;
        }
        self
    }

    /// Creates an empty snapshot for the same task.
    pub(crate) fn create_empty(&self) -> Self {
        Self::new(self.index, self.count)
    }

    /// Replaces this snapshot's sections with copies of the non-empty sections of `other`.
    pub(crate) fn copy_sections_from(&mut self, other: &Self) {
        let copy_section = |Section { name, keyed, entries, bytes, .. }: &Section| Section {
            name: name.clone(),
            keyed: *keyed,
            entries: *entries,
            bytes: bytes.clone(),
            read: false.into(),
        };
        self.sections = other.iter_nonempty().map(copy_section).collect();
    }

    /// Iterates over the sections that have entries.
    pub(super) fn iter_nonempty(&self) -> impl Iterator<Item = &Section> {
        self.sections.iter().filter(|section| section.entries > 0)
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.iter_nonempty().next().is_none()
    }

    /// Returns the id of the checkpoint in progress. See [`Bolt::prepare_checkpoint`](crate::Bolt::prepare_checkpoint).
    pub fn checkpoint_id(&self) -> u64 {
        self.checkpoint_id
    }

    /// Appends a value to this task's operator state. A section can hold any number of values.
    ///
    /// # Errors
    /// The value's `Serialize` failed, or the section holds keyed entries.
    pub fn put<V: Serialize + ?Sized>(&mut self, section: &str, value: &V) -> Outcome {
        self.append(section, false, |bytes| encode(bytes, value))
    }

    /// Appends a value to the keyed state of `key`, which is redistributed when the task count changes.
    ///
    /// `key` must be the key that [`by_key`](crate::Stream::by_key) routes this stage's input by.
    ///
    /// # Errors
    /// The key is routed to another task, a `Serialize` failed, or the section holds values without keys.
    #[inline]
    pub fn put_keyed<K, V>(&mut self, section: &str, key: &K, value: &V) -> Outcome
    where
        K: Hash + Serialize + ?Sized,
        V: Serialize + ?Sized,
    {
        let hash = key_hash(key);
        if get_task_index(hash, self.count) != self.index {
            return Err(format!(
                "section `{section}` has a key that is routed to another task, so a restart would misplace it; \
                 put `by_key` with that same key before the stage, or save with `put`"
            )
            .into());
        }
        self.append(section, true, |bytes| {
            let [low, high] = get_key_group(hash).to_le_bytes();
            bytes.extend_from_slice(&[low, high, LONG_LENGTH_MARKER]);
            let start = bytes.len();
            encode(bytes, key)?;
            encode(bytes, value)?;
            match bytes.len() - start {
                len if len < LONG_LENGTH_MARKER.into() => bytes[start - 1] = len as u8,
                len => _ = bytes.splice(start..start, (len as u64).to_le_bytes()),
            }
            Ok(())
        })
    }

    /// Appends one entry. If `write` fails, the section is unchanged.
    #[inline]
    fn append(&mut self, name: &str, keyed: bool, write: impl FnOnce(&mut Vec<u8>) -> Outcome) -> Outcome {
        let is_current = |section: &Section| section.name == name && section.keyed == keyed;
        if !self.sections.get(self.current).is_some_and(is_current) {
            self.select_section(name, keyed)?;
        }
        let section = &mut self.sections[self.current];
        let before = section.bytes.len();
        write(&mut section.bytes).map(|()| section.entries += 1).map_err(|error| {
            section.bytes.truncate(before);
            format!("cannot save section `{name}`: {error}").into()
        })
    }

    #[cold]
    fn select_section(&mut self, name: &str, keyed: bool) -> Outcome {
        let known = self.sections.iter().position(|section| section.name == name);
        self.current = known.unwrap_or_else(|| {
            self.sections.push(Section { name: name.into(), keyed, ..Section::default() });
            self.sections.len() - 1
        });
        let section = &mut self.sections[self.current];
        if section.keyed == keyed || section.entries == 0 {
            section.keyed = keyed;
            return Ok(());
        }
        Err(format!("section `{name}` is saved with both `put` and `put_keyed`; use a separate section for each")
            .into())
    }
}

impl fmt::Debug for Snapshot {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let sections = self.sections.iter().map(|section| (&section.name, section.entries));
        f.debug_map().entries(sections).finish()
    }
}
