//! Reads back, in order, the items that the previous run wrote and the restored checkpoint does not cover.

use std::collections::{BTreeSet, VecDeque};
use std::path::PathBuf;

use bytes::Bytes;

use super::dead_letters::{ExcludedItems, read_dead_letters};
use super::poison::PoisonItems;
use super::record::{ItemId, RecordDecoder, WHOLE_RECORD};
use super::segment::{Segment, SegmentIndex};
use crate::Outcome;
use crate::storage::{Restored, Snapshot};

/// The checkpoint section with the number of the first record that has not been read.
pub(super) const POSITION_SECTION: &str = "journal position";
/// The checkpoint section with the items that must be replayed although their records precede the saved position.
pub(super) const UNFINISHED_SECTION: &str = "journal unfinished";
/// The checkpoint section, in state format 1 only, with failed items that may be missing from the dead-letter file.
const LEGACY_FAILURES_SECTION: &str = "journal set aside";

/// Consecutive items of one record.
pub(super) struct ReplayedRun<T> {
    pub(super) first_id: ItemId,
    pub(super) values: VecDeque<T>,
    pub(super) record: Bytes,
    pub(super) arrival_time: i64,
}

impl<T> ReplayedRun<T> {
    pub(super) fn iter_item_ids(&self) -> impl Iterator<Item = ItemId> + use<T> {
        let (number, first_index) = self.first_id;
        (first_index..first_index + self.values.len() as u64).map(move |index| (number, index))
    }
}

/// What remains to be read of the previous run.
#[derive(Debug, Default)]
pub(super) struct Replay {
    pub(super) segments: SegmentIndex,
    cache: Segment,
    /// The number of the first record that has not been read or emitted. New records advance it too.
    pub(super) position: u64,
    /// The number of the first record that this run appends.
    pub(super) end_number: u64,
    /// A lower bound on all arrival times. Records from state format 1, which stored none, get this time.
    pub(super) min_arrival_time: i64,
    /// The items before `position` that must still be emitted, and have not been decoded.
    unread: BTreeSet<ItemId>,
    pub(super) poison_items: PoisonItems,
    /// The entries of [`LEGACY_FAILURES_SECTION`], until they have become dead letters.
    pub(super) legacy_failures: Vec<(ItemId, String)>,
    pub(super) dead_letter_path: PathBuf,
}

impl Replay {
    pub(super) fn restore(&mut self, state: &Restored) -> Outcome {
        self.position = state.own(POSITION_SECTION)?.pop().unwrap_or(0);
        self.unread = state.own::<ItemId>(UNFINISHED_SECTION)?.into_iter().collect();
        self.legacy_failures = state.own(LEGACY_FAILURES_SECTION)?;
        Ok(())
    }

    pub(super) fn save(&self, state: &mut Snapshot) -> Outcome {
        state.put(POSITION_SECTION, &self.position)?;
        self.unread.iter().try_for_each(|item_id| state.put(UNFINISHED_SECTION, item_id))?;
        self.legacy_failures.iter().try_for_each(|entry| state.put(LEGACY_FAILURES_SECTION, entry))
    }

    /// The number of the next record to read.
    pub(super) fn get_next_number(&self) -> u64 {
        self.unread.first().map_or(self.position, |&(number, _)| number)
    }

    /// The number of the first record that must not be trimmed.
    pub(super) fn get_first_needed_number(&self) -> u64 {
        self.legacy_failures.iter().map(|&((number, _), _)| number).fold(self.get_next_number(), u64::min)
    }

    /// How many items must still be read. An unread record counts as one item.
    pub(super) fn count_remaining(&self) -> usize {
        self.end_number.saturating_sub(self.position) as usize + self.unread.len()
    }

    /// The record with this `number`, and its arrival time.
    fn read_record(&mut self, number: u64) -> Outcome<(Bytes, i64)> {
        let found = self.segments.read_record(number, &mut self.cache)?;
        let (header, record) = found.ok_or_else(|| format!("record {number} is missing from the journal"))?;
        Ok((Bytes::copy_from_slice(record), header.arrival_time.unwrap_or(self.min_arrival_time)))
    }

    /// Calls `on_excluded` with the items in `legacy_failures` that the dead-letter file lacks, by record.
    pub(super) fn take_legacy_failures<T: 'static>(
        &mut self,
        decoder: &dyn RecordDecoder<T>,
        mut on_excluded: impl FnMut(ExcludedItems),
    ) -> Outcome {
        let mut failures = std::mem::take(&mut self.legacy_failures);
        failures.sort_unstable();
        failures.dedup_by_key(|&mut (item_id, _)| item_id);
        let Some(&((first_number, _), _)) = failures.first() else { return Ok(()) };
        let dead_letters = read_dead_letters(&self.dead_letter_path, first_number)?;
        for failures in failures.chunk_by(|(left, _), (right, _)| left.0 == right.0) {
            let ((number, _), _) = failures[0];
            let (record, _) = self.read_record(number)?;
            let reasons = failures.iter().map(|((_, index), reason)| (*index, reason.clone())).collect();
            let mut excluded = ExcludedItems { number, record, reasons };
            excluded.remove_recorded(decoder, &dead_letters);
            on_excluded(excluded);
        }
        Ok(())
    }

    /// Decodes the next record, and appends the items that must be replayed to `runs`. Returns those that must become
    /// dead letters instead, because they caused a panic or no longer decode.
    pub(super) fn decode_next<T: 'static>(
        &mut self,
        decoder: &dyn RecordDecoder<T>,
        runs: &mut VecDeque<ReplayedRun<T>>,
    ) -> Outcome<ExcludedItems> {
        let number = self.get_next_number();
        let (record, arrival_time) = self.read_record(number)?;
        let later = self.unread.split_off(&(number + 1, 0));
        let mut unfinished = std::mem::replace(&mut self.unread, later);
        let is_whole = unfinished.is_empty();
        self.position = self.position.max(number + 1);
        if self.count_remaining() == 0 {
            self.cache = Segment::default();
        }

        let (mut reasons, mut missing_reason) = (Vec::new(), "its request now decodes to fewer items".to_owned());
        let values = decoder.decode(&record).unwrap_or_else(|cause| {
            missing_reason = format!("it no longer decodes: {cause}");
            reasons.extend(is_whole.then(|| (WHOLE_RECORD, missing_reason.clone())));
            Vec::new()
        });
        let items = (0..).map(|index| (number, index)).zip(values);
        for (item_id, value) in items.filter(|(item_id, _)| is_whole || unfinished.remove(item_id)) {
            if let Some(reason) = self.poison_items.get_reason(item_id) {
                reasons.push((item_id.1, reason.clone()));
                continue;
            }
            match runs.back_mut() {
                Some(run) if (run.first_id.0, run.first_id.1 + run.values.len() as u64) == item_id => {
                    run.values.push_back(value)
                }
                _ => {
                    let (values, record) = ([value].into(), record.clone());
                    runs.push_back(ReplayedRun { first_id: item_id, values, record, arrival_time });
                }
            }
        }
        // These unfinished items were not decoded. Exclude each by its index, not the whole record, because the
        // record's other items have been processed.
        reasons.extend(unfinished.into_iter().map(|(_, index)| (index, missing_reason.clone())));
        Ok(ExcludedItems { number, record, reasons })
    }
}
