//! The state that the sink's thread shares with the job's tasks and the user's handles.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use parking_lot::Mutex;

use super::batch::BatchQueue;
use super::disconnects::DisconnectQueue;
use super::durable::queue::LogQueue;
use super::incoming_queue::IncomingQueue;
use super::settings::PathSettings;
use super::stats::PathStats;
use crate::http::{Resources, SharedAuth};

/// The shared state of the whole port.
#[derive(Default)]
pub(super) struct SinkState {
    /// The pages and the paths of the feeds. On an attached sink, the table is the listener's.
    pub(super) resources: Arc<Resources>,
    /// The sink's own rule, which its pages apply.
    pub(super) page_auth: SharedAuth,
    /// The total time for which slow clients have applied backpressure to the job.
    pub(super) waited: Mutex<Duration>,
    pub(super) disconnects: DisconnectQueue,
}

/// The shared state of a path that streams.
#[derive(Debug)]
pub(super) struct PathState {
    pub(super) name: String,
    pub(super) settings: Mutex<PathSettings>,
    pub(super) outgoing: BatchQueue,
    pub(super) log_queue: Arc<LogQueue>,
    pub(super) incoming: IncomingQueue,
    pub(super) stats: Mutex<PathStats>,
    /// Set after the last batch has been sent to `outgoing` or `log_queue`.
    pub(super) is_finished: AtomicBool,
}
