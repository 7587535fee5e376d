//! A bounded set of time ranges. Beyond the bound it over-approximates, by merging the ranges that are closest.

use std::ops::Range;

use serde::{Deserialize, Serialize};

/// The maximum number of disjoint ranges.
const MAX_RANGES: usize = 1_024;

/// Disjoint, non-adjacent `(start, end)` pairs in ascending order.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct RangeSet(Vec<(i64, i64)>);

impl RangeSet {
    pub(super) fn overlaps(&self, times: &Range<i64>) -> bool {
        let index = self.0.partition_point(|&(_, end)| end <= times.start);
        self.0.get(index).is_some_and(|&(start, _)| start < times.end)
    }

    pub(super) fn insert(&mut self, times: Range<i64>) {
        if times.is_empty() {
            return;
        }
        let ranges = &mut self.0;
        let first = ranges.partition_point(|&(_, end)| end < times.start);
        let last = ranges.partition_point(|&(start, _)| start <= times.end);
        let merged =
            ranges[first..last].iter().fold((times.start, times.end), |(start, end), &(other_start, other_end)| {
                (start.min(other_start), end.max(other_end))
            });
        ranges.splice(first..last, [merged]);
        if ranges.len() > MAX_RANGES
            && let Some(index) = (1..ranges.len()).min_by_key(|&index| ranges[index].0.abs_diff(ranges[index - 1].1))
        {
            ranges[index - 1].1 = ranges.remove(index).1;
        }
    }

    pub(super) fn insert_all(&mut self, other: Self) {
        other.0.into_iter().for_each(|(start, end)| self.insert(start..end));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_set_is_exact_within_the_bound() {
        let (mut set, mut model, mut random) = (RangeSet::default(), [false; 2_010], fastrand::Rng::with_seed(1));
        for _ in 0..400 {
            let start = random.usize(..2_000);
            let end = start + random.usize(..10);
            set.insert(start as i64..end as i64);
            model[start..end].fill(true);
        }
        assert!((0..).zip(model).all(|(at, expected)| set.overlaps(&(at..at + 1)) == expected));
    }

    #[test]
    fn merging_loses_no_range_and_keeps_the_widest_gap() {
        let mut set = RangeSet::default();
        let starts = || (0..5_000).map(|number| number * 10).chain([-1_000_000]);
        starts().for_each(|start| set.insert(start..start + 1));
        assert_eq!(set.0.len(), MAX_RANGES);
        assert!(starts().all(|start| set.overlaps(&(start..start + 1))));
        assert!(!set.overlaps(&(-999_999..0)));
    }
}
