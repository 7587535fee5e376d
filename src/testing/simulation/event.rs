//! The one tuple type of a simulation, and the pure functions that both its stages and its model apply.

use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64_with_seed;

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(super) struct Event {
    /// Unique in its stream, except that the revisions of a window's result (a *row*) share one.
    pub(super) id: u64,
    /// The id of the source event or row that this event derives from. A dead letter covers all with one `root_id`.
    pub(super) root_id: u64,
    /// Equal for duplicates, which differ only in `id` and `root_id`.
    pub(super) dedup_key: u64,
    /// The `dedup_key` of the event `root_id`. Duplicates that fail downstream of `dedup` count as one failing tuple.
    pub(super) root_dedup_key: u64,
    pub(super) key: u8,
    pub(super) timestamp: i64,
    pub(super) value: Total,
    /// For a row: the start of its window, and its revision.
    pub(super) start: i64,
    pub(super) revision: u32,
    pub(super) version: Option<Version>,
    pub(super) retry_source: RetrySource,
}

/// A multiset of events, as its size and a hash that does not depend on order.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(super) struct Total {
    pub(super) count: u32,
    digest: u64,
}

/// Orders the outputs of one key of the stateful `node`: by the job's `run`, then by the state's event `count`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) struct Version {
    pub(super) node: usize,
    pub(super) run: usize,
    pub(super) count: u32,
}

/// Who retries an event that has failed: the job, or the external sender.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum RetrySource {
    #[default]
    Job,
    Sender,
    /// Possibly nothing: the job has no copy, and the sender may not resend it.
    Missing,
}

pub(super) fn hash_pair(left: u64, right: u64) -> u64 {
    xxh3_64_with_seed(&left.to_le_bytes(), right)
}

/// Derives a new id from `id` and `salt`. It has 48 bits, to keep error messages short.
pub(super) fn derive_id(id: u64, salt: u64) -> u64 {
    hash_pair(id, salt) >> 16
}

pub(super) fn get_row_id(node: usize, key: u8, start: i64) -> u64 {
    derive_id(start as u64, (node as u64) << 8 | u64::from(key))
}

impl Total {
    pub(super) fn add_event(&mut self, event: &Event) {
        self.merge(Self { count: 1, digest: hash_pair(event.id, event.value.digest) });
    }

    pub(super) fn merge(&mut self, other: Self) {
        (self.count, self.digest) = (self.count + other.count, self.digest.wrapping_add(other.digest));
    }

    pub(super) fn from_events<'a>(events: impl IntoIterator<Item = &'a Event>) -> Self {
        let mut total = Self::default();
        events.into_iter().for_each(|event| total.add_event(event));
        total
    }
}

impl Event {
    /// The row of `node` for `key` and the window from `start` to `end`.
    pub(super) fn new_row(node: usize, key: u8, (start, end): (i64, i64), value: Total) -> Self {
        let id = get_row_id(node, key, start);
        Self {
            id,
            root_id: id,
            dedup_key: id,
            root_dedup_key: id,
            key,
            timestamp: end - 1,
            value,
            start,
            ..Self::default()
        }
    }

    /// The output of the join `node` for two events of one window.
    pub(super) fn new_pair(node: usize, bounds: (i64, i64), left: &Self, right: &Self) -> Self {
        let row = Self::new_row(node, left.key, bounds, Total::from_events([left, right]));
        let id = derive_id(hash_pair(left.id, right.id), row.id);
        Self { id, dedup_key: id, ..row }
    }

    /// The same event with another id, so that the two branches of a `tee` can be merged.
    pub(super) fn replace_id(self, node: usize) -> Self {
        Self { id: derive_id(self.id, node as u64), ..self }
    }

    /// Returns the event that this event and all its duplicates are mapped to downstream of the `dedup` at `node`.
    pub(super) fn normalize_duplicate(self, node: usize) -> Self {
        let id = derive_id(self.dedup_key, node as u64);
        Self { id, dedup_key: id, version: None, ..self }
    }

    /// Whether the filter or the split at `node` accepts this event. It accepts two events in three.
    pub(super) fn is_selected(&self, node: usize) -> bool {
        !hash_pair(self.id, !(node as u64)).is_multiple_of(3)
    }

    /// The 0 to 3 outputs of the `flat_map` at `node`.
    pub(super) fn expand_parts(self, node: usize) -> Vec<Self> {
        let retry_source = if self.retry_source == RetrySource::Job { RetrySource::Job } else { RetrySource::Missing };
        let to_part = |ordinal: u64| {
            let salt = (node as u64) << 8 | ordinal;
            Self { id: derive_id(self.id, salt), dedup_key: derive_id(self.dedup_key, salt), retry_source, ..self }
        };
        (0..hash_pair(self.dedup_key, node as u64) % 4).map(to_part).collect()
    }
}
