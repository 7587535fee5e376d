//! The trait through which a task sends its output.

use std::time::Instant;

use super::batch::Batch;
use crate::Outcome;
use crate::base::dataflow::Downstream;

/// Accepts a task's output without blocking. It is called once for each batch, never for each tuple.
pub(crate) trait Outlet<T>: Send {
    /// Takes the contents of `batch`, and replaces it with an empty batch.
    fn send(&mut self, batch: &mut Batch<T>) -> Outcome;

    /// Sends waiting batches as far as possible, and returns how many more tuples the outlet can accept. After
    /// returning 0, the outlet notifies its task when capacity becomes available.
    fn room(&mut self) -> Outcome<usize>;

    /// Returns the number of batches that are waiting for capacity.
    fn get_backlog_len(&self) -> usize;

    /// Called at the start of each turn. A retry point processes acks, and sends the retries that are due by `now`.
    fn poll(&mut self, _now: Instant) -> Outcome {
        Ok(())
    }

    /// Returns the time at which the outlet next needs `poll` to be called.
    fn get_deadline(&self) -> Option<Instant> {
        None
    }

    fn get_downstream(&self) -> Downstream {
        Downstream::default()
    }

    /// Returns whether each output needs an ordering key in its batch's annotations.
    fn needs_keys(&self) -> bool {
        false
    }
}
