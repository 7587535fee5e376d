//! The state that one task retains to revise closed windows: [`Segment`]s within a limit in bytes, evicted least
//! recently updated first. It also records the ranges of event time whose state has been evicted.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::range_set::RangeSet;
use super::segment::{Log, Segment};
use crate::Outcome;
use crate::storage::{Restored, Snapshot};
use crate::window::key::{Key, Storable};
use crate::window::time::MIN_TIMESTAMP;

/// The approximate size of a segment with no entries, with its nodes in the maps.
const SEGMENT_OVERHEAD_BYTES: usize = 384;

/// Identifies a segment. For a pane, `level` is 0. For sessions, `level` is a class of lengths, and `start` begins the
/// interval in which they start: see `get_segment_id` in `sessions.rs`.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) struct SegmentId {
    pub(super) start: i64,
    pub(super) level: u32,
}

struct Slot<K, V> {
    segment: Segment<K, V>,
    /// The event times that the segment's entries cover.
    times: Range<i64>,
    /// The value of `Archive::update_count` at the segment's last update.
    last_update: u64,
    /// The segment's key in `Archive::eviction_queue`. It is raised to `last_update` only when it reaches the front.
    queued_update: u64,
}

/// A segment in a checkpoint: its id, the start and end of its times, its last update, and its entries.
type StoredSegment = (SegmentId, i64, i64, u64, Log);

/// Whether a result that a store emitted earlier is still its window's latest. It decides whether a dead letter of that
/// result is redelivered.
pub(crate) enum RowStatus {
    /// No later revision has been emitted.
    Current,
    Superseded,
    /// The window's state has been evicted, and a later revision may have been emitted.
    Unknown,
}

pub(super) struct Archive<K, V> {
    slots: BTreeMap<SegmentId, Slot<K, V>>,
    eviction_queue: BTreeSet<(u64, SegmentId)>,
    update_count: u64,
    size_in_bytes: usize,
    evicted: RangeSet,
    /// The starts of the windows that have been revised for any key. It is kept after their state is evicted.
    revised: RangeSet,
    /// The segments that the checkpoint in progress has yet to write.
    unsaved: Vec<StoredSegment>,
}

impl<K: Key, V: Storable> Archive<K, V> {
    pub(super) fn new() -> Self {
        let (slots, eviction_queue, evicted, revised, unsaved) = Default::default();
        Self { slots, eviction_queue, update_count: 0, size_in_bytes: 0, evicted, revised, unsaved }
    }

    pub(super) fn size_in_bytes(&self) -> usize {
        self.size_in_bytes
    }

    /// Whether any state within `times` has been evicted.
    pub(super) fn is_evicted(&self, times: &Range<i64>) -> bool {
        self.evicted.overlaps(times)
    }

    pub(super) fn mark_evicted(&mut self, times: Range<i64>) {
        self.evicted.insert(times);
    }

    pub(super) fn mark_revised(&mut self, window_start: i64) {
        self.revised.insert(window_start..window_start + 1);
    }

    /// Returns the status of an emitted result with `revision`. `retained` is the revision that is stored for its key
    /// and window, if any.
    pub(super) fn get_row_status(&self, window_start: i64, revision: u32, retained: Option<u32>) -> RowStatus {
        match retained {
            Some(retained) if retained > revision => RowStatus::Superseded,
            None if self.revised.overlaps(&(window_start..window_start.saturating_add(1))) => RowStatus::Unknown,
            _ => RowStatus::Current,
        }
    }

    /// The highest level of any segment.
    pub(super) fn find_max_level(&self) -> u32 {
        self.slots.keys().map(|id| id.level).max().unwrap_or(0)
    }

    pub(super) fn get(&mut self, id: SegmentId, key: &K) -> Outcome<Option<V>> {
        self.slots.get_mut(&id).map_or(Ok(None), |slot| slot.segment.get(key))
    }

    /// Calls `visit` with the value of `key` in each segment that starts within `starts`, in order.
    pub(super) fn visit_values(&mut self, starts: Range<i64>, key: &K, mut visit: impl FnMut(i64, V)) -> Outcome {
        let first_id = |start| SegmentId { start, level: 0 };
        for (id, slot) in self.slots.range_mut(first_id(starts.start)..first_id(starts.end)) {
            slot.segment.get(key)?.into_iter().for_each(|value| visit(id.start, value));
        }
        Ok(())
    }

    /// Stores `entries`, which cover the event times `times`, in the segment `id`. If one cannot be encoded, the
    /// segment is evicted.
    #[inline]
    pub(super) fn append<'a>(
        &mut self,
        id: SegmentId,
        times: Range<i64>,
        entries: impl Iterator<Item = (&'a K, impl Serialize)>,
    ) -> Outcome {
        self.update_count += 1;
        self.update_segment(id, times, self.update_count, |segment| segment.append(entries))
            .inspect_err(|_| self.evict_segment(id))
    }

    /// Frees the spare capacity of a segment to which only late events will add.
    pub(super) fn seal_segment(&mut self, id: SegmentId) {
        if let Some(Slot { segment, .. }) = self.slots.get_mut(&id) {
            self.size_in_bytes -= segment.size_in_bytes();
            segment.shrink_to_fit();
            self.size_in_bytes += segment.size_in_bytes();
        }
    }

    #[inline]
    fn update_segment(
        &mut self,
        id: SegmentId,
        times: Range<i64>,
        update: u64,
        change: impl FnOnce(&mut Segment<K, V>) -> Outcome,
    ) -> Outcome {
        let slot = self.slots.entry(id).or_insert_with(|| {
            self.size_in_bytes += SEGMENT_OVERHEAD_BYTES;
            self.eviction_queue.insert((update, id));
            Slot { segment: Segment::new(), times: times.clone(), last_update: update, queued_update: update }
        });
        slot.times = slot.times.start.min(times.start)..slot.times.end.max(times.end);
        slot.last_update = slot.last_update.max(update);
        self.size_in_bytes -= slot.segment.size_in_bytes();
        let outcome = change(&mut slot.segment);
        self.size_in_bytes += slot.segment.size_in_bytes();
        outcome
    }

    /// Evicts the least recently updated segments until at most `max_bytes` remain.
    pub(super) fn evict_to_size(&mut self, max_bytes: usize) {
        while self.size_in_bytes > max_bytes
            && let Some((queued_update, id)) = self.eviction_queue.pop_first()
        {
            match self.slots.get_mut(&id) {
                Some(slot) if slot.last_update > queued_update => {
                    slot.queued_update = slot.last_update;
                    self.eviction_queue.insert((slot.last_update, id));
                }
                _ => self.evict_segment(id),
            }
        }
    }

    /// Marks all times before `time` as evicted, and frees the segments that lie entirely before it.
    pub(super) fn evict_before(&mut self, time: i64) {
        self.evicted.insert(MIN_TIMESTAMP..time);
        let earlier = self.slots.range(..SegmentId { start: time, level: 0 });
        let expired: Vec<_> = earlier.filter(|(_, slot)| slot.times.end <= time).map(|(&id, _)| id).collect();
        expired.into_iter().for_each(|id| self.evict_segment(id));
    }

    fn evict_segment(&mut self, id: SegmentId) {
        if let Some(slot) = self.slots.remove(&id) {
            self.eviction_queue.remove(&(slot.queued_update, id));
            self.size_in_bytes -= SEGMENT_OVERHEAD_BYTES + slot.segment.size_in_bytes();
            self.evicted.insert(slot.times);
        }
    }

    /// Starts an incremental snapshot of the archive. Every window that ends by `closed_until` has closed.
    pub(super) fn begin_save(&mut self, closed_until: i64, state: &mut Snapshot) -> Outcome {
        let slots = self.slots.iter();
        self.unsaved = slots
            .map(|(&id, slot)| (id, slot.times.start, slot.times.end, slot.last_update, slot.segment.share_log()))
            .collect();
        state.put("retention", &(closed_until, &self.evicted, &self.revised))
    }

    /// Saves one more segment. Returns true, without saving any, once all have been saved.
    pub(super) fn save_chunk(&mut self, state: &mut Snapshot) -> Outcome<bool> {
        self.unsaved.pop().map_or(Ok(true), |segment| state.put("retained", &segment).map(|()| false))
    }

    /// Restores this task's segments. Returns the latest `closed_until` that any task saved, or `None` for state format
    /// 1, which retained nothing.
    pub(super) fn restore(&mut self, state: &Restored) -> Outcome<Option<i64>> {
        let is_rescaled = state.saved_tasks() != state.tasks();
        let mut latest_closed = None;
        for (task, (closed_until, evicted, revised)) in
            state.all::<(i64, RangeSet, RangeSet)>("retention")?.into_iter().enumerate()
        {
            latest_closed = latest_closed.max(Some(closed_until));
            if is_rescaled || task == state.task_index() {
                self.evicted.insert_all(evicted);
                self.revised.insert_all(revised);
            }
        }
        let is_owned = |key: &K, _| match state.owns_key(key) {
            false if !is_rescaled => Err("a key no longer has the hash that it had".into()),
            is_owned => Ok(is_owned),
        };
        let segments: Vec<StoredSegment> = if is_rescaled { state.all("retained")? } else { state.own("retained")? };
        for (id, start, end, update, log) in segments {
            self.update_count = self.update_count.max(update);
            self.update_segment(id, start..end, update, |segment| segment.append_log(&log, is_owned)).map_err(
                |error| {
                    format!(
                        "the state type has changed: {error}; \
                     restore the old type, or reset the stage with `Config::discard_state`"
                    )
                },
            )?;
        }
        Ok(latest_closed)
    }
}
