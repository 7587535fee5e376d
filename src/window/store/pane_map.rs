//! A map from each open pane to its state. Every event looks up its pane here, so the two most recently used panes are
//! cached.

use std::collections::BTreeMap;
use std::ops::Range;

use super::WindowAssigner;

/// The bounds of a pane, and its index in `PaneMap::maps`. The default contains no timestamp.
#[derive(Clone, Copy, Default)]
struct PaneRef {
    start: i64,
    length: u64,
    index: usize,
}

impl PaneRef {
    #[inline(always)]
    fn contains(self, at: i64) -> bool {
        (at.wrapping_sub(self.start) as u64) < self.length
    }

    #[inline(always)]
    fn get_times(self) -> Range<i64> {
        self.start..self.start + self.length as i64
    }
}

pub(crate) struct PaneMap<M> {
    assigner: WindowAssigner,
    /// The open panes, by start.
    panes: BTreeMap<i64, PaneRef>,
    maps: Vec<M>,
    free_indexes: Vec<usize>,
    /// The most recently used pane.
    current: PaneRef,
    /// The pane used before `current`. Out-of-order events typically alternate between two panes.
    previous: PaneRef,
    /// The emptied maps of removed panes, kept so that new panes reuse their capacity.
    pub(super) spare: Vec<M>,
}

impl<M: Default> PaneMap<M> {
    pub(super) fn new(assigner: WindowAssigner) -> Self {
        let (panes, maps, free_indexes, current, previous, spare) = Default::default();
        Self { assigner, panes, maps, free_indexes, current, previous, spare }
    }

    /// The start of the earliest pane.
    pub(super) fn get_first_start(&self) -> Option<i64> {
        self.panes.first_key_value().map(|(&start, _)| start)
    }

    /// Returns the bounds and the map of the pane that contains `at`, opening it if necessary. `None` if `at` lies
    /// between two windows.
    #[inline(always)]
    pub(super) fn get_or_open(&mut self, at: i64) -> Option<(Range<i64>, &mut M)> {
        if !self.current.contains(at) {
            std::mem::swap(&mut self.current, &mut self.previous);
            if !self.current.contains(at) {
                self.current = self.find_or_open(at)?;
            }
        }
        Some((self.current.get_times(), &mut self.maps[self.current.index]))
    }

    #[inline(never)]
    fn find_or_open(&mut self, at: i64) -> Option<PaneRef> {
        if let Some((_, &pane)) = self.panes.range(..=at).next_back().filter(|(_, pane)| pane.contains(at)) {
            return Some(pane);
        }
        let (start, end) = self.assigner.get_pane(at)?;
        let index = self.free_indexes.pop().unwrap_or_else(|| {
            self.maps.push(M::default());
            self.maps.len() - 1
        });
        if let Some(spare) = self.spare.pop() {
            self.maps[index] = spare;
        }
        let pane = PaneRef { start, length: end.abs_diff(start), index };
        self.panes.insert(start, pane);
        Some(pane)
    }

    /// The map of the pane that starts at `start`, if it is open.
    pub(super) fn get_mut(&mut self, start: i64) -> Option<&mut M> {
        self.panes.get(&start).map(|pane| &mut self.maps[pane.index])
    }

    /// The bounds and maps of the panes that start within `times`, in order.
    pub(super) fn range(&self, times: Range<i64>) -> impl DoubleEndedIterator<Item = (Range<i64>, &M)> {
        self.panes.range(times).map(|(_, pane)| (pane.get_times(), &self.maps[pane.index]))
    }

    pub(super) fn for_each(&mut self, mut visit: impl FnMut(i64, &mut M)) {
        self.panes.values().for_each(|pane| visit(pane.start, &mut self.maps[pane.index]));
    }

    /// Removes the earliest pane, if it starts before `time`.
    pub(super) fn take_before(&mut self, time: i64) -> Option<(i64, M)> {
        let PaneRef { start, index, .. } = self.panes.first_entry().filter(|first| *first.key() < time)?.remove();
        let map = std::mem::take(&mut self.maps[index]);
        self.free_indexes.push(index);
        (self.current, self.previous) = Default::default();
        if self.panes.is_empty() {
            (self.maps, self.free_indexes) = Default::default();
        }
        Some((start, map))
    }
}
