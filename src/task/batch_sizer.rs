//! Adaptive batch sizing, which keeps a task's turns short regardless of the cost of a tuple.

use std::time::Duration;

/// The target duration of a turn.
pub(super) const TARGET_TURN_DURATION: Duration = Duration::from_micros(100);

/// A bolt starts another batch only within this time from the start of its turn, because acks and output are sent at
/// the end of the turn and other workers may be waiting for them.
pub(super) const MAX_INPUT_DELAY: Duration = Duration::from_micros(10);

/// The maximum size of a batch, excluding its tuples' heap memory, so that it is still in cache when the
/// next stage receives it.
const MAX_BATCH_BYTES: usize = 64 << 10;

#[derive(Debug)]
pub(super) struct BatchSizer {
    target_size: usize,
    max_size: usize,
}

impl BatchSizer {
    /// Starts with a target of one tuple of type `T`, in case tuples are slow to process.
    pub(super) fn new<T>(batch_size: Option<usize>) -> Self {
        // A tuple's heap size is unknown, so types that may own memory get smaller batches.
        let batch_size = batch_size.unwrap_or(if std::mem::needs_drop::<T>() { 1024 } else { 8192 });
        Self { target_size: 1, max_size: (MAX_BATCH_BYTES / size_of::<T>().max(1)).clamp(1, batch_size) }
    }

    pub(super) fn target_size(&self) -> usize {
        self.target_size
    }

    /// Returns how many of a batch's `len` tuples to process now. The result may exceed `target_size` to avoid a small
    /// remainder, whose duration would be a poor estimate for the next batch.
    pub(super) fn get_take_count(&self, len: usize) -> usize {
        if len <= self.max_size.min(2 * self.target_size - 1) { len } else { self.target_size }
    }

    /// Adjusts the target after `taken` inputs took `duration` and produced `emitted` outputs for a downstream capacity
    /// of `room`. The target can drop to any size, but at most doubles.
    pub(super) fn update(&mut self, taken: usize, duration: Duration, emitted: usize, room: usize) {
        let scaled = |budget: u64, used: u64| (taken as u64 * budget).checked_div(used).unwrap_or(u64::MAX);
        let fitting_size = scaled(TARGET_TURN_DURATION.as_nanos() as u64, duration.as_nanos() as u64)
            .min(scaled(room as u64, emitted as u64));
        self.target_size = fitting_size.clamp(1, self.max_size.min(self.target_size * 2) as u64) as usize;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn take_count_avoids_small_remainders_within_max_size() {
        assert_eq!([7, 8].map(|len| BatchSizer { target_size: 4, max_size: 10 }.get_take_count(len)), [7, 4]);
        assert_eq!([10, 11].map(|len| BatchSizer { target_size: 8, max_size: 10 }.get_take_count(len)), [10, 8]);
    }
}
