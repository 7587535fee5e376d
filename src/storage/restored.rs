//! Reading a stage's state from a checkpoint.

use std::hash::Hash;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::Snapshot;
use super::codec::{Decoder, Input};
use super::snapshot::{LONG_LENGTH_MARKER, Section, get_key_group};
use crate::base::key_hash::{get_task_index, key_hash};
use crate::{BoxError, Outcome};

/// The state that a stage saved in the last checkpoint, as seen by one of its current tasks. Passed to
/// [`Bolt::restore`](crate::Bolt::restore) and [`Spout::restore`](crate::Spout::restore).
///
/// A section that was not saved reads as empty. A saved section that no task reads fails the start.
#[derive(Debug)]
pub struct Restored {
    /// One snapshot for each task that the stage had at the checkpoint.
    saved: Arc<[Snapshot]>,
    index: usize,
    count: usize,
    checkpoint_id: u64,
    redelivered_data: Vec<Value>,
}

impl Restored {
    /// Creates the view for task `index` of `count`.
    pub(crate) fn new(saved: Arc<[Snapshot]>, index: usize, count: usize) -> Self {
        Self { saved, index, count, checkpoint_id: 0, redelivered_data: Vec::new() }
    }

    pub(super) fn with_checkpoint_id(self, checkpoint_id: u64) -> Self {
        Self { checkpoint_id, ..self }
    }

    pub(crate) fn with_redelivered_data(self, redelivered_data: Vec<Value>) -> Self {
        Self { redelivered_data, ..self }
    }

    /// Returns the checkpoint's id, or 0 if it was written in state format 1, which has no ids. Anything that
    /// `Bolt::prepare_checkpoint` prepared for a higher id has been rolled back.
    pub fn checkpoint_id(&self) -> u64 {
        self.checkpoint_id
    }

    /// Returns the `data` of the dead letters that `Topology::redeliver` queued for this task before the job started.
    /// Each is later passed to `Spout::decode`.
    pub(crate) fn get_redelivered_data(&self) -> &[Value] {
        &self.redelivered_data
    }

    /// Returns the stage's current task count.
    pub(crate) fn tasks(&self) -> usize {
        self.count
    }

    pub(crate) fn task_index(&self) -> usize {
        self.index
    }

    /// Returns whether `key` is now routed to this task.
    pub(crate) fn owns_key(&self, key: &impl Hash) -> bool {
        get_task_index(key_hash(key), self.count) == self.index
    }

    /// Returns whether the stage's state is large enough to restore its tasks in parallel.
    pub(crate) fn is_large(&self) -> bool {
        self.saved.iter().flat_map(Snapshot::iter_nonempty).map(|section| section.bytes.len()).sum::<usize>() > 1 << 16
    }

    /// Returns the stage's task count at the time of the checkpoint.
    pub fn saved_tasks(&self) -> usize {
        self.saved.len()
    }

    /// Returns the values that this task saved with [`put`](Snapshot::put), in order.
    ///
    /// After scaling down, the values of old task `i` go to task `i % task_count`. After scaling up, new tasks get
    /// none.
    ///
    /// # Errors
    /// The section was saved as another type.
    pub fn own<V: Serialize + DeserializeOwned>(&self, section: &str) -> Outcome<Vec<V>> {
        self.decode_values(section, |task| task % self.count == self.index)
    }

    /// Returns the values that all tasks saved with [`put`](Snapshot::put).
    ///
    /// # Errors
    /// The section was saved as another type.
    pub fn all<V: Serialize + DeserializeOwned>(&self, section: &str) -> Outcome<Vec<V>> {
        self.decode_values(section, |_| true)
    }

    /// Returns the entries from [`put_keyed`](Snapshot::put_keyed) whose keys are now routed to this task.
    ///
    /// # Errors
    /// The section was saved as another type, or a key's hash has changed.
    pub fn keyed<K, V>(&self, section: &str) -> Outcome<Vec<(K, V)>>
    where
        K: Hash + Serialize + DeserializeOwned,
        V: Serialize + DeserializeOwned,
    {
        let mut entries = Vec::new();
        self.for_each_keyed(section, |key, value| entries.push((key, value))).map(|()| entries)
    }

    /// Calls `take` with each entry that [`keyed`](Self::keyed) would return, without collecting them.
    pub(crate) fn for_each_keyed<K, V>(&self, section: &str, mut take: impl FnMut(K, V)) -> Outcome
    where
        K: Hash + Serialize + DeserializeOwned,
        V: Serialize + DeserializeOwned,
    {
        let describe_type_change = |error| describe_type_change::<(K, V)>(section, error);
        let (same_tasks, input) = (self.saved.len() == self.count, Input::default());
        let mut from = Decoder::new(&input);
        for saved in self.find_sections(section, true, |task| !same_tasks || task == self.index)? {
            let mut rest = &saved.bytes[..];
            while !rest.is_empty() {
                let (group, mut entry) = split_entry(&mut rest).ok_or("a keyed entry is truncated")?;
                if get_task_index(u64::from(group) << 48, self.count) != self.index {
                    continue;
                }
                let key: K = from.decode(&mut entry).map_err(describe_type_change)?;
                if get_key_group(key_hash(&key)) != group {
                    return Err(describe_type_change("a key no longer has the hash that it had".into()));
                }
                take(key, from.decode(&mut entry).map_err(describe_type_change)?);
            }
        }
        Ok(())
    }

    fn decode_values<V: Serialize + DeserializeOwned>(
        &self,
        section: &str,
        from: impl Fn(usize) -> bool,
    ) -> Outcome<Vec<V>> {
        let (mut values, input) = (Vec::new(), Input::default());
        let mut decoder = Decoder::new(&input);
        for saved in self.find_sections(section, false, from)? {
            let mut rest = &saved.bytes[..];
            for _ in 0..saved.entries {
                values.push(decoder.decode(&mut rest).map_err(|error| describe_type_change::<V>(section, error))?);
            }
        }
        Ok(values)
    }

    /// Returns the sections called `name` of the saved tasks whose index `from` accepts, and marks them as read.
    fn find_sections(&self, name: &str, keyed: bool, from: impl Fn(usize) -> bool) -> Outcome<Vec<&Section>> {
        let mut found = Vec::new();
        for (task, saved) in self.saved.iter().enumerate().filter(|&(task, _)| from(task)) {
            let Some(section) = saved.sections.iter().find(|section| section.name == name) else {
                continue;
            };
            if section.keyed != keyed {
                let how = if section.keyed { "with" } else { "without" };
                return Err(format!("task {task} saved section `{name}` {how} keys").into());
            }
            section.read.store(true, Ordering::Relaxed);
            found.push(section);
        }
        Ok(found)
    }
}

/// Splits one keyed entry off the front of `bytes`, and returns its key group and its encoded key and value.
#[inline]
fn split_entry<'a>(bytes: &mut &'a [u8]) -> Option<(u16, &'a [u8])> {
    let &[low, high, len] = bytes.split_off(..3)?.first_chunk()?;
    let len = match len {
        LONG_LENGTH_MARKER => u64::from_le_bytes(*bytes.split_off(..8)?.first_chunk()?).try_into().ok()?,
        short => usize::from(short),
    };
    Some((u16::from_le_bytes([low, high]), bytes.split_off(..len)?))
}

fn describe_type_change<V>(section: &str, error: BoxError) -> BoxError {
    let now = std::any::type_name::<V>();
    format!(
        "the state type has changed: section `{section}` cannot be read as `{now}` ({error}); \
         go back to the old type, or discard the stage's state with `Config::discard_state`"
    )
    .into()
}
