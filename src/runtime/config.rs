//! A job's settings.

use std::path::PathBuf;
use std::time::Duration;

use crate::Error;
use crate::storage::Options;

/// The largest batch size that may be set.
const MAX_BATCH_SIZE: usize = 16_384;

/// A job's runtime settings. The defaults suit a service with dedicated cores.
///
/// ```
/// use spoutline::{Config, Idle};
///
/// let config = Config::default().cores([2, 3]).idle(Idle::Spin);
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Config {
    pub(crate) cores: Option<Vec<usize>>,
    pub(crate) pinning: bool,
    pub(crate) workers: Option<usize>,
    pub(crate) idle: Idle,
    pub(crate) batch_size: Option<usize>,
    pub(crate) debug: bool,
    pub(crate) outage_timeout: Duration,
    pub(crate) state: Options,
}

/// What a worker does when none of its tasks has work.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Idle {
    /// Spin for 20 µs, then park until notified. A worker that shares its core with a connector does not spin.
    #[default]
    SpinThenPark,
    /// Park immediately. Use it for cores shared with other jobs or with the host application.
    Park,
    /// Never park. This has the lowest latency, and uses a full core for each worker.
    Spin,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            cores: None,
            pinning: true,
            workers: None,
            idle: Idle::default(),
            batch_size: None,
            debug: false,
            outage_timeout: Duration::from_secs(15 * 60),
            state: Options {
                dir: None,
                interval: Duration::from_secs(1),
                discarded: Default::default(),
                idempotency_keys: 1_000_000,
            },
        }
    }
}

impl Config {
    /// Sets the cores to run on, which must be in the starting thread's affinity mask.
    ///
    /// Default: the whole mask. Under a CPU quota smaller than the mask, as many unpinned threads as the quota.
    pub fn cores(self, cores: impl IntoIterator<Item = usize>) -> Self {
        Self { cores: Some(cores.into_iter().collect()), ..self }
    }

    /// Sets whether threads are pinned to their cores. Default: `true`.
    pub fn pinning(self, pinning: bool) -> Self {
        Self { pinning, ..self }
    }

    /// Sets the maximum number of workers. Default and upper limit: one for each core. A worker with no task is not
    /// started.
    pub fn workers(self, workers: usize) -> Self {
        Self { workers: Some(workers), ..self }
    }

    /// Sets the idle strategy of workers. Default: [`Idle::SpinThenPark`].
    pub fn idle(self, idle: Idle) -> Self {
        Self { idle, ..self }
    }

    /// Sets the maximum batch size, from 1 to 16,384. Default: 8,192, or 1,024 for a tuple type that needs `Drop`, such
    /// as one that owns heap memory.
    ///
    /// No task waits for a batch to fill. A channel holds 8 batches, so lower this if tuples own a lot of memory.
    pub fn batch_size(self, batch_size: usize) -> Self {
        Self { batch_size: Some(batch_size), ..self }
    }

    /// Sets whether to log each emit, ack and fail at the `log` facade's debug level. Default: `false`.
    ///
    /// Values are shown for streams marked with [`Stream::debug`](crate::Stream::debug).
    pub fn debug(self, debug: bool) -> Self {
        Self { debug, ..self }
    }

    /// Sets how long a tuple is retried during an outage before the job stops with an error. Default: 15 minutes.
    ///
    /// No checkpoint covers the undelivered output, so with a state directory the next start replays it.
    pub fn outage_timeout(self, outage_timeout: Duration) -> Self {
        Self { outage_timeout, ..self }
    }

    /// Enables checkpoints of the job's [state](crate::state) in `dir`, and restores from it at startup. Default:
    /// disabled.
    ///
    /// The directory is created if necessary. Only one job at a time may use it.
    pub fn state_dir(mut self, dir: impl Into<PathBuf>) -> Self {
        self.state.dir = Some(dir.into());
        self
    }

    /// Sets the checkpoint interval. No checkpoint is taken while no state changes. Default: 1 s.
    ///
    /// A checkpoint starts earlier if a spout [requests one](crate::Emitter::request_checkpoint), and later if
    /// checkpoints would otherwise take over 10% of some task's time.
    pub fn checkpoint_every(mut self, interval: Duration) -> Self {
        self.state.interval = interval;
        self
    }

    /// Deletes the state and the journal of `stage` at every start. Default: nothing is deleted.
    ///
    /// Use it for one start after removing a stage or changing its state type, which would otherwise fail the start.
    pub fn discard_state(mut self, stage: impl Into<String>) -> Self {
        self.state.discarded.insert(stage.into());
        self
    }

    /// How many of the latest idempotency keys each journal or listener route retains. Default: 1,000,000.
    ///
    /// With a state directory they outlast a restart. Without one they are kept in memory, for one run.
    pub fn idempotency_keys(mut self, keys: usize) -> Self {
        self.state.idempotency_keys = keys;
        self
    }

    pub(crate) fn validate(&self) -> Result<(), Error> {
        if self.workers == Some(0) {
            Err(Error::config("`workers` is 0; it must be at least 1"))
        } else if let Some(size) = self.batch_size.filter(|size| !(1..=MAX_BATCH_SIZE).contains(size)) {
            Err(Error::config(format!("`batch_size` is {size}; it must be from 1 to {MAX_BATCH_SIZE}")))
        } else {
            Ok(())
        }
    }
}
