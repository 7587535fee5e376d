//! Runs tasks on threads: the settings, the workers and the job that owns them.

mod checkpoint_coordinator;
mod checkpoint_metrics;
mod config;
mod handle;
mod job;
mod origins;
mod plan;
mod stage;
mod stepped;
mod worker;

pub use config::{Config, Idle};
pub use handle::JobHandle;
pub use job::Job;
pub(crate) use plan::{DeadLetterSetup, Plan};
pub(crate) use stage::Stage;
pub use stepped::{Step, SteppedJob};
