//! The job settings that the runtime passes to each task.

use std::time::Duration;

use crate::base::time::Clock;

/// The job-wide settings that a task reads.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Settings {
    pub(crate) batch_size: Option<usize>,
    /// The largest task count among stages with shuffled input. Keyed input is excluded, because there one batch
    /// already occupies all tasks.
    pub(crate) widest: usize,
    pub(crate) debug: bool,
    pub(crate) outage_timeout: Duration,
    /// Whether the whole topology runs in this process.
    pub(crate) is_local: bool,
    pub(crate) clock: Clock,
}
