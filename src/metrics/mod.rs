//! The metrics of a running job, and the report that is built from them.

mod counter;
mod gauge;
mod report;
mod samples;
mod task_metrics;

pub use counter::Counter;
pub use gauge::Gauge;
pub use report::{Incident, JobState, Latency, Report, StageReport};
pub use samples::{Metrics, Sample, SampleKind};
pub(crate) use task_metrics::{Incidents, TaskMetrics};
