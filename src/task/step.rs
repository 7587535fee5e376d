//! The trait through which a worker runs a task.

use std::time::Instant;

use crate::base::failure::Panicked;
use crate::base::time::Clock;
use crate::storage::Restored;
use crate::{Context, Outcome};

/// When a task must run again after a turn.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Status {
    /// As soon as the worker's other tasks have had a turn.
    Busy,
    /// When it is notified, or at this deadline.
    Waiting(Option<Instant>),
    /// Never: it has ended.
    Done,
}

pub(crate) trait Task: Send {
    fn open(&mut self, cx: &mut Context) -> Outcome;

    /// Called after `open`, if the stage saved state.
    fn restore(&mut self, _: &Restored) -> Outcome {
        Ok(())
    }

    /// Called after a panic in `step`, in a job with a state directory. Fails the tuple that was being executed, if
    /// any.
    fn fail_panicked_tuple(&mut self, _: Panicked) {}

    /// Runs one turn. `clock` has a fresh reading on entry, and must have one on return.
    fn step(&mut self, clock: &mut Clock, cx: &Context) -> Outcome<Status>;

    /// The last call, also after an abort.
    fn close(&mut self, clock: &mut Clock, cx: &Context) -> Outcome;
}
