//! Revisions of tumbling and sliding windows: retains closed panes, and applies late events to them.
//!
//! Late events are first combined by key and pane, with no lookup in the archive of closed panes. A *flush* then emits
//! the revisions: it visits each key's affected windows once, in order, so a revision costs a few merges however much
//! the windows overlap.

use std::collections::BTreeMap;

use super::archive::{Archive, RowStatus, SegmentId};
use super::pane_windows::PaneWindows;
use super::segment::INDEX_ENTRY_BYTES;
use super::two_stack_queue::TwoStackQueue;
use super::{FiredWindow, KeyedMap, PreviousResult, Retention, WindowAssigner};
use crate::Outcome;
use crate::window::key::{Key, Storable};
use crate::window::time::{MAX_TIMESTAMP, MIN_TIMESTAMP};
use crate::window::{Aggregate, Windowed};

/// A key's state in a pane, and the last revision of the window that starts with that pane.
type PaneEntry<S> = (Option<S>, u32);

pub(super) struct Revisions<K, S> {
    assigner: WindowAssigner,
    pub(super) archive: Archive<K, PaneEntry<S>>,
    /// The late events that are in no emitted result, by key and pane.
    pending: KeyedMap<K, BTreeMap<i64, S>>,
    pending_event_count: usize,
    sweep: Option<Sweep<K, S>>,
}

/// The progress of a flush through one key's windows.
struct Sweep<K, S> {
    key: K,
    /// The key's late events, by pane start, in the panes that start at or after `end`.
    remaining: BTreeMap<i64, S>,
    /// The end of the last window that was revised.
    end: i64,
    /// The panes of the window that ends at `end`, without the late events that are being flushed.
    previous: TwoStackQueue<S>,
    /// The late events in the panes that the window ending at `end` shares with the next window.
    added: TwoStackQueue<S>,
}

fn get_segment_id(start: i64) -> SegmentId {
    SegmentId { start, level: 0 }
}

impl<K: Key, S: Storable> Revisions<K, S> {
    pub(super) fn new(assigner: WindowAssigner) -> Self {
        Self { assigner, archive: Archive::new(), pending: KeyedMap::default(), pending_event_count: 0, sweep: None }
    }

    /// The number of late events since the last complete flush.
    pub(super) fn pending_event_count(&self) -> usize {
        self.pending_event_count
    }

    /// Marks the last slide of the window that ends at `end` as evicted, so that its `entry_count` entries are not
    /// retained, if they could never serve a revision. A revision needs every pane of its window, so that is the case
    /// when an earlier pane of this window has been evicted, and a window made of slides this large would exceed
    /// `retention.max_bytes`.
    pub(super) fn skip_oversized_slide(&mut self, end: i64, entry_count: usize, retention: Retention) {
        let WindowAssigner { length, slide } = self.assigner;
        let min_window_bytes = (entry_count * INDEX_ENTRY_BYTES).saturating_mul((length / slide) as usize);
        if length > slide
            && min_window_bytes > retention.max_bytes
            && self.archive.is_evicted(&(end - length..end - slide))
        {
            self.archive.mark_evicted(end - slide..end);
        }
    }

    /// Archives `entries` of the pane that starts at `pane`, whose first window is closing. All pending revisions must
    /// have been flushed.
    #[inline]
    pub(super) fn retain_entries<'a>(
        &mut self,
        pane: i64,
        entries: impl Iterator<Item = (&'a K, &'a S)>,
        retention: Retention,
    ) {
        let Some((start, end)) = self.assigner.get_pane(pane) else { return };
        if retention.max_bytes == 0 || !retention.allows_revisions() {
            self.archive.mark_evicted(start..end);
        } else if !self.archive.is_evicted(&(start..end)) {
            // An error evicts the pane, so it affects late events only.
            _ = self.archive.append(
                get_segment_id(start),
                start..end,
                entries.map(|(key, state)| (key, (Some(state), 0u32))),
            );
            self.archive.evict_to_size(retention.max_bytes);
        }
    }

    pub(super) fn seal_pane(&mut self, pane: i64) {
        self.archive.seal_segment(get_segment_id(pane));
    }

    /// Evicts what `retention` does not allow at the watermark `time`, unless a pending revision may need it.
    pub(super) fn enforce_retention(&mut self, retention: Retention, time: i64) {
        if self.pending_event_count == 0 {
            if let Some(expired) = retention.get_expiry(time) {
                self.archive.evict_before(self.assigner.get_end_after(expired) - self.assigner.length);
            }
            self.archive.evict_to_size(retention.max_bytes);
        }
    }

    pub(super) fn add_late<T>(&mut self, key: &K, pane: i64, state: S, aggregate: &impl Aggregate<T, State = S>) {
        let index = self.pending.find_or_insert(key, BTreeMap::new);
        self.pending
            .get_value_mut(index)
            .entry(pane)
            .and_modify(|known| aggregate.merge(known, &state))
            .or_insert(state);
        self.pending_event_count += 1;
    }

    pub(super) fn get_row_status(&mut self, key: &K, start: i64, revision: u32) -> Outcome<RowStatus> {
        let retained = self.archive.get(get_segment_id(start), key)?.map(|(_, revision)| revision);
        // A window that has never been revised has an entry only if its first pane has events. So a missing entry means
        // revision 0, unless that pane has been evicted.
        let retained = retained.or((!self.archive.is_evicted(&(start..start.saturating_add(1)))).then_some(0));
        Ok(self.archive.get_row_status(start, revision, retained))
    }

    /// Returns the retained windows of `key` that end by `closed_until`, including their pending late events.
    pub(super) fn read_windows<T, A: Aggregate<T, State = S>>(
        &mut self,
        key: &K,
        closed_until: i64,
        aggregate: &A,
    ) -> Outcome<Vec<Windowed<K, S>>> {
        let (mut panes, mut revisions) = (Vec::new(), BTreeMap::new());
        self.archive.visit_values(MIN_TIMESTAMP..MAX_TIMESTAMP, key, |pane, (state, revision)| {
            panes.extend(state.map(|state| (pane, state)));
            revisions.extend((revision > 0).then_some((pane, revision)));
        })?;
        let swept = self.sweep.as_ref().filter(|sweep| sweep.key == *key).map(|sweep| &sweep.remaining);
        let late = swept.into_iter().chain(self.pending.get(key)).flatten();
        panes.extend(late.map(|(&pane, state)| (pane, state.clone())));

        let mut windows = PaneWindows::new(self.assigner, TwoStackQueue::new(self.assigner), MIN_TIMESTAMP, panes);
        let rows = std::iter::from_fn(|| windows.pop_window(key, aggregate)).take_while(|row| row.end <= closed_until);
        let retained = rows.filter(|row| !self.archive.is_evicted(&(row.start..row.end)));
        Ok(retained.map(|row| Windowed { revision: revisions.get(&row.start).copied().unwrap_or(0), ..row }).collect())
    }

    /// Emits up to `steps` revisions of the windows that end by `closed_until`. Returns whether none remain.
    pub(super) fn flush<T, A: Aggregate<T, State = S>>(
        &mut self,
        closed_until: i64,
        steps: usize,
        aggregate: &A,
        emit: &mut impl FnMut(FiredWindow<K, S>) -> u32,
    ) -> Outcome<bool> {
        let Self { assigner, archive, pending, .. } = self;
        for _ in 0..steps {
            let sweep = match &mut self.sweep {
                Some(sweep) => sweep,
                None if pending.len() == 0 => {
                    self.pending_event_count = 0;
                    return Ok(true);
                }
                None => {
                    let (key, remaining) = pending.remove(pending.len() - 1);
                    let (previous, added) = (TwoStackQueue::new(*assigner), TwoStackQueue::new(*assigner));
                    self.sweep.insert(Sweep { key, remaining, end: MIN_TIMESTAMP, previous, added })
                }
            };
            match sweep.find_next_end(*assigner).filter(|&end| end <= closed_until) {
                Some(end) => sweep.revise_window(end, *assigner, archive, aggregate, emit)?,
                None => self.sweep = None,
            }
        }
        Ok(false)
    }
}

impl<K: Key, S: Storable> Sweep<K, S> {
    /// The end of the next window that has a late event.
    fn find_next_end(&self, assigner: WindowAssigner) -> Option<i64> {
        match self.added.len() {
            0 => self.remaining.first_key_value().map(|(&pane, _)| assigner.get_end_after(pane)),
            _ => Some(self.end + assigner.slide),
        }
    }

    fn revise_window<T, A: Aggregate<T, State = S>>(
        &mut self,
        end: i64,
        assigner: WindowAssigner,
        archive: &mut Archive<K, PaneEntry<S>>,
        aggregate: &A,
        emit: &mut impl FnMut(FiredWindow<K, S>) -> u32,
    ) -> Outcome {
        let Self { key, remaining, previous, added, .. } = self;
        let store = |archive: &mut Archive<_, _>, pane, entry: PaneEntry<S>| {
            let (start, end) = assigner.get_pane(pane).unwrap_or((pane, pane));
            archive.append(get_segment_id(pane), start..end, [(&*key, entry)].into_iter())
        };
        let start = end - assigner.length;
        previous.evict(start, aggregate);
        // Read the archived panes into `previous` before the loop below merges the late events into them.
        archive.visit_values(start.max(self.end)..end, key, |pane, (state, _)| {
            state.into_iter().for_each(|state| _ = previous.insert(pane, state, aggregate));
        })?;
        while let Some(first) = remaining.first_entry().filter(|first| *first.key() < end) {
            let (pane, late) = first.remove_entry();
            let (mut state, revision) = archive.get(get_segment_id(pane), key)?.unwrap_or_default();
            match &mut state {
                Some(state) => aggregate.merge(state, &late),
                None => state = Some(late.clone()),
            }
            store(archive, pane, (state, revision))?;
            added.insert(pane, late, aggregate);
        }
        if let Some(state) = added.total(aggregate) {
            let (first_state, revision) = archive.get(get_segment_id(start), key)?.unwrap_or_default();
            let previous = previous.total(aggregate).map(|state| PreviousResult { revision, state });
            let revision = emit(FiredWindow { key: key.clone(), start, end, state, previous });
            if revision > 0 {
                store(archive, start, (first_state, revision))?;
                archive.mark_revised(start);
            }
        }
        added.evict(start + assigner.slide, aggregate);
        self.end = end;
        Ok(())
    }
}
