//! Maps ranges of tuple ids to the request, message or record that they came from, until every tuple has settled.

use std::collections::VecDeque;
use std::ops::Range;

/// The slots of completed ranges that follow a pending range are removed once they exceed both this count
/// and half of all slots.
const MIN_COMPACTION_COUNT: usize = 1024;

/// Keeps one value for each range of tuple ids until all of those tuples have been acked or failed.
///
/// Insert the ids that [`Emitter::emit_all`](crate::Emitter::emit_all) returns, and call [`settle`](Self::settle) from
/// [`Spout::ack`](crate::Spout::ack) and [`Spout::fail`](crate::Spout::fail). Tuples may settle in any order.
///
/// ```
/// let mut pending = spoutline::kit::PendingRanges::default();
/// pending.insert(0..3, "first request");
/// pending.insert(3..4, "second request");
///
/// let mut completed = Vec::new();
/// pending.settle(1..4, |range| completed.push(range.value));
/// assert_eq!(completed, ["second request"]);
/// assert_eq!(pending.get(0).unwrap().count_unsettled(), 1);
/// ```
#[derive(Debug)]
pub struct PendingRanges<V> {
    /// In ascending order of ids. The first slot always has a pending range.
    slots: VecDeque<Slot<V>>,
    empty_count: usize,
}

#[derive(Debug)]
struct Slot<V> {
    end_id: u64,
    /// `None` once the range has completed.
    range: Option<PendingRange<V>>,
}

/// One entry of [`PendingRanges`].
#[derive(Debug)]
pub struct PendingRange<V> {
    ids: Range<u64>,
    unsettled_count: u64,
    /// The value that was inserted with the ids.
    pub value: V,
}

impl<V> PendingRange<V> {
    /// All tuple ids of the range, settled or not.
    pub fn get_ids(&self) -> Range<u64> {
        self.ids.clone()
    }

    /// How many of its tuples have not settled.
    pub fn count_unsettled(&self) -> u64 {
        self.unsettled_count
    }
}

impl<V> Default for PendingRanges<V> {
    fn default() -> Self {
        Self { slots: VecDeque::new(), empty_count: 0 }
    }
}

impl<V> PendingRanges<V> {
    /// Keeps `value` until every tuple in `ids` has settled. If `ids` is empty, drops `value`.
    ///
    /// # Panics
    /// If `ids` starts before the end of a pending range.
    #[inline]
    pub fn insert(&mut self, ids: Range<u64>, value: V) {
        if ids.is_empty() {
            return;
        }
        let min_id = self.slots.back().map_or(0, |slot| slot.end_id);
        assert!(ids.start >= min_id, "`PendingRanges::insert`: `ids` is {ids:?}; it must start at {min_id} or later");
        let (end_id, unsettled_count) = (ids.end, ids.end - ids.start);
        self.slots.push_back(Slot { end_id, range: Some(PendingRange { ids, unsettled_count, value }) });
    }

    /// The pending range that contains the tuple `id`.
    pub fn get(&self, id: u64) -> Option<&PendingRange<V>> {
        self.slots.get(self.find_index(id))?.range.as_ref().filter(|range| range.ids.contains(&id))
    }

    /// Like [`get`](Self::get), but the value can be changed.
    pub fn get_mut(&mut self, id: u64) -> Option<&mut PendingRange<V>> {
        let index = self.find_index(id);
        self.slots.get_mut(index)?.range.as_mut().filter(|range| range.ids.contains(&id))
    }

    /// Counts the tuples `ids` as settled, and passes each range that this completes to `on_complete`.
    ///
    /// Ids outside every pending range are ignored. Pass each id only once: a range keeps a count, and
    /// cannot detect repeats.
    pub fn settle(&mut self, ids: Range<u64>, mut on_complete: impl FnMut(PendingRange<V>)) {
        let first_index = self.find_index(ids.start);
        for slot in self.slots.range_mut(first_index..) {
            if let Some(range) = &mut slot.range {
                let overlap_count = range.ids.end.min(ids.end).saturating_sub(range.ids.start.max(ids.start));
                range.unsettled_count = range.unsettled_count.saturating_sub(overlap_count);
            }
            if let Some(range) = slot.range.take_if(|range| range.unsettled_count == 0) {
                self.empty_count += 1;
                on_complete(range);
            }
            if slot.end_id >= ids.end {
                break;
            }
        }
        while self.slots.front().is_some_and(|slot| slot.range.is_none()) {
            self.slots.pop_front();
            self.empty_count -= 1;
        }
        // One slow tuple must not keep the slot of every later range in memory.
        if self.empty_count > MIN_COMPACTION_COUNT.max(self.slots.len() / 2) {
            self.slots.retain(|slot| slot.range.is_some());
            self.empty_count = 0;
        }
    }

    /// The pending ranges, in ascending order. The start of the first is a safe offset to commit.
    pub fn iter(&self) -> impl Iterator<Item = &PendingRange<V>> {
        self.slots.iter().filter_map(|slot| slot.range.as_ref())
    }

    /// Removes and returns all pending ranges, in ascending order.
    pub fn drain(&mut self) -> impl Iterator<Item = PendingRange<V>> {
        self.empty_count = 0;
        self.slots.drain(..).filter_map(|slot| slot.range)
    }

    /// The number of pending ranges.
    pub fn len(&self) -> usize {
        self.slots.len() - self.empty_count
    }

    /// Whether no range is pending.
    pub fn is_empty(&self) -> bool {
        self.slots.is_empty()
    }

    /// The index of the first slot that ends after `id`.
    fn find_index(&self, id: u64) -> usize {
        self.slots.partition_point(|slot| slot.end_id <= id)
    }
}
