//! The bounds of tumbling and sliding windows, and of their panes.
//!
//! A *pane* is the interval between two consecutive window boundaries, starts or ends. So there are at most two panes
//! for each slide, whatever the length.

/// Windows of `length` that start at each multiple of `slide`. Both are above 0.
#[derive(Clone, Copy, Debug)]
pub(crate) struct WindowAssigner {
    pub(crate) length: i64,
    pub(crate) slide: i64,
}

impl WindowAssigner {
    pub(crate) fn overlaps(self) -> bool {
        self.length > self.slide
    }

    /// The number of keys that have about `windows` open windows in total. At least 1.
    pub(crate) fn estimate_key_count(self, windows: usize) -> usize {
        (windows as i64 / (self.length / self.slide).max(1)).max(1) as usize
    }

    /// The end of the first window that ends after `at`.
    pub(crate) fn get_end_after(self, at: i64) -> i64 {
        at + self.slide - (at - self.length).rem_euclid(self.slide)
    }

    /// The end of the last window that starts at or before `at`.
    pub(crate) fn get_last_end(self, at: i64) -> i64 {
        at - at.rem_euclid(self.slide) + self.length
    }

    /// The start and end of the pane that contains `at`, or `None` if `at` lies between two windows.
    pub(crate) fn get_pane(self, at: i64) -> Option<(i64, i64)> {
        let (start, end) = (self.get_last_end(at) - self.length, self.get_end_after(at));
        (at < start + self.length).then(|| (start.max(end - self.slide), end.min(start + self.slide)))
    }
}
