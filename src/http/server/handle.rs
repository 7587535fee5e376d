//! The part of a server that other threads use. It outlives the event loop.

use std::io;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};
use std::thread::{self, JoinHandle};
use std::time::Instant;

use parking_lot::Mutex;

use super::transfer_queue::TransferQueue;
use crate::http::hook::run_hook;
use crate::http::reply_queue::ReplyQueue;

#[derive(Debug, Default)]
pub(crate) struct ServerHandle {
    pub(crate) replies: Arc<ReplyQueue>,
    pub(crate) counters: ServerCounters,
    /// The connections that another server has transferred to this one.
    pub(crate) transfers: TransferQueue,
    /// The servers to which this one transfers connections.
    attached_servers: Mutex<Vec<Arc<ServerHandle>>>,
    is_accepting: AtomicBool,
    stop_deadline: OnceLock<Instant>,
    failure: OnceLock<String>,
}

impl ServerHandle {
    /// Makes the event loop run another iteration.
    pub(crate) fn notify(&self) {
        self.replies.notify();
    }

    /// Lets the server accept connections. Until then they wait in the kernel's listen backlog, so that no client
    /// gets 404 for a route that is not yet registered.
    pub(crate) fn start_accepting(&self) {
        self.is_accepting.store(true, Ordering::SeqCst);
        self.notify();
    }

    pub(super) fn is_accepting(&self) -> bool {
        self.is_accepting.load(Ordering::SeqCst)
    }

    /// Makes the connections of `server` count towards this server's limit.
    pub(crate) fn attach(&self, server: &Arc<Self>) {
        self.attached_servers.lock().push(Arc::clone(server));
    }

    pub(super) fn count_transferred_connections(&self) -> usize {
        let count_connections = |server: &Arc<Self>| {
            let open_count = &server.counters.open_connections;
            server.transfers.with_connections(|queued| queued.len() + open_count.load(Ordering::Relaxed) as usize)
        };
        self.attached_servers.lock().iter().map(count_connections).sum()
    }

    /// Starts a graceful shutdown. The event loop exits when all connections have closed, or at `deadline`.
    pub(crate) fn stop(&self, deadline: Instant) {
        let _ = self.stop_deadline.set(deadline);
        self.notify();
    }

    pub(super) fn get_stop_deadline(&self) -> Option<Instant> {
        self.stop_deadline.get().copied()
    }

    /// Returns the message of the first error or panic in a thread from [`spawn`](Self::spawn).
    pub(crate) fn get_failure(&self) -> Option<&str> {
        self.failure.get().map(String::as_str)
    }

    /// Spawns a thread that calls `run` once. If that fails or panics, records the failure and calls `on_failure`.
    ///
    /// `run` is dropped after the failure is recorded, so a thread that its destructor wakes finds the cause.
    pub(crate) fn spawn(
        self: &Arc<Self>,
        name: String,
        mut run: impl FnMut() -> io::Result<()> + Send + 'static,
        on_failure: impl FnOnce() + Send + 'static,
    ) -> io::Result<JoinHandle<()>> {
        let handle = Arc::clone(self);
        thread::Builder::new().name(name.clone()).spawn(move || {
            if let Err(error) = run_hook(&name, &mut run).unwrap_or_else(|| Err(io::Error::other("it panicked"))) {
                let _ = handle.failure.set(format!("the thread {name} has failed: {error}"));
                drop(run);
                on_failure();
            }
        })
    }
}

/// Counters and gauges that only the event loop writes.
#[derive(Debug, Default)]
pub(crate) struct ServerCounters {
    /// Indexed by status code. Allocated at the first reply.
    replies: OnceLock<Box<[AtomicU64]>>,
    /// Upgraded connections included.
    pub(crate) open_connections: AtomicU64,
    pub(crate) accepted_connections: AtomicU64,
    pub(crate) refused_connections: AtomicU64,
    pub(crate) buffered_bytes: AtomicU64,
    /// The number of polls that were allowed to block.
    pub(crate) wake_ups: AtomicU64,
}

impl ServerCounters {
    pub(super) fn count_reply(&self, status: u16) {
        let replies = self.replies.get_or_init(|| (0..600).map(|_| 0.into()).collect());
        if let Some(count) = replies.get(usize::from(status)) {
            count.fetch_add(1, Ordering::Relaxed);
        }
    }

    /// Returns each status code that has been sent, with its number of replies.
    pub(crate) fn list_replies(&self) -> impl Iterator<Item = (u16, u64)> {
        let counts = self.replies.get().into_iter().flatten().map(|count| count.load(Ordering::Relaxed));
        (0..).zip(counts).filter(|&(_, count)| count > 0)
    }
}
