//! The state that a listener's threads and spouts share.

use std::io;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::thread::JoinHandle;
use std::time::Instant;

use parking_lot::Mutex;

use super::endpoint::Endpoint;
use super::memory::MemoryPool;
use super::stats::ListenerStats;
use crate::http::Resources;
use crate::http::server::ServerHandle;

/// Its argument is the deadline of the shutdown of the job that closed the port, if it has one.
pub(super) type CloseHook = Box<dyn FnOnce(Option<Instant>) + Send>;

#[derive(Default)]
pub(super) struct ListenerState {
    pub(super) server: Arc<ServerHandle>,
    pub(super) memory: MemoryPool,
    /// Append-only, so an index identifies a route permanently.
    pub(super) endpoints: Mutex<Vec<Arc<Endpoint>>>,
    /// The length of `endpoints`, which the event loop reads without the lock.
    pub(super) endpoint_count: AtomicUsize,
    /// What the port serves for GET and HEAD. Attached sinks share it.
    pub(super) resources: Arc<Resources>,
    /// Called after the event loop has exited.
    pub(super) close_hooks: Mutex<Vec<CloseHook>>,
}

impl std::fmt::Debug for ListenerState {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("ListenerState").field("endpoints", &self.endpoints).finish_non_exhaustive()
    }
}

impl ListenerState {
    pub(super) fn list_endpoints(&self) -> Vec<Arc<Endpoint>> {
        self.endpoints.lock().clone()
    }

    pub(super) fn read_stats(&self) -> ListenerStats {
        ListenerStats::read(&self.server, self.list_endpoints().iter().map(|endpoint| &endpoint.counts))
    }

    /// Spawns a thread. If it fails, every route's spout is woken, finds the failure in `server`, and fails its job.
    pub(super) fn spawn(
        self: &Arc<Self>,
        name: String,
        run: impl FnMut() -> io::Result<()> + Send + 'static,
    ) -> io::Result<JoinHandle<()>> {
        let state = Arc::clone(self);
        self.server.spawn(name, run, move || {
            state.list_endpoints().iter().for_each(|endpoint| endpoint.spout.wake_by_ref());
        })
    }
}
