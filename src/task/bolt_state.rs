//! The lifecycle states of a bolt task.
//!
//! ```text
//! Running ── barrier aligned ──► AtBarrier ── saved ──► Running
//! Running ── Signal::Ending ───► InputEnding ─────────► Running
//! Running ── Signal::End ──────► InputEnded
//!
//! InputEnded ── input resumes at the next start ──► Stopping ── saved state ──► Ended
//!     │                                                │ saved nothing
//!     └────────────────► ReadyToFinish ◄───────────────┘
//!                              │ `finish` called
//!                          Finishing ── `ready` ──► Finished ── flushed and saved ──► Ended
//! ```
//!
//! A bolt can call `Output::suspend` in any state. No transition happens until it has resumed.

/// A bolt task's lifecycle state. `BoltTask::advance` and `release_batch` make the transitions before a turn's flush,
/// and `flush` and `save_if_due` those after it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum TaskState {
    /// The task executes input.
    Running,
    /// Every input channel has delivered a barrier. No input is read until the bolt has saved.
    AtBarrier,
    /// Every input channel has delivered `Signal::Ending`, which the task must forward.
    InputEnding,
    /// Every input channel has ended. Redelivered dead letters may still be queued.
    InputEnded,
    /// A job with a state directory is draining. The bolt saves, and `finish` is called only if it has no state.
    Stopping,
    /// `finish` must be called next.
    ReadyToFinish,
    /// `finish` has been called, and the task waits for `ready` to return `true`.
    Finishing,
    /// The task waits for a flush that does not suspend, and for its final save.
    Finished,
    /// `Signal::End` has been passed to the outlet.
    Ended,
}

impl TaskState {
    /// Returns whether the bolt may process a redelivered dead letter.
    pub(super) fn accepts_redelivery(self) -> bool {
        matches!(self, Self::Running | Self::InputEnding | Self::InputEnded)
    }

    /// Returns whether every input channel has ended.
    pub(super) fn has_input_ended(self) -> bool {
        !matches!(self, Self::Running | Self::AtBarrier | Self::InputEnding)
    }

    /// Returns whether the bolt must save after its next flush, if the job has a state directory.
    pub(super) fn is_save_due(self) -> bool {
        matches!(self, Self::AtBarrier | Self::Stopping | Self::Finished)
    }
}
