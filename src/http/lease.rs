//! The life cycle of a port: bound, then serving, then closed.
//!
//! Each task that uses the port holds a [`PortLease`]. The first lease to open starts the server's thread, and the last
//! open lease to close stops it. If the server never starts, the socket closes when the last lease is dropped.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::Instant;

use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};

use super::port::{Address, Port, format_url};
use super::server::ServerHandle;
use crate::{Error, ErrorKind};

/// A port, with the settings `S` that its server starts with.
#[derive(Debug)]
pub(crate) struct SharedPort<S> {
    pub(crate) address: SocketAddr,
    pub(crate) server: Arc<ServerHandle>,
    owner: &'static str,
    state: Mutex<PortState<S>>,
}

#[derive(Debug, Default)]
struct PortState<S> {
    /// The bound socket. `None` once the server has taken it, or once no unopened lease is left to start a server.
    port: Option<Port>,
    settings: S,
    is_secure: bool,
    has_started: bool,
    /// The event loop's thread, while any lease is open.
    thread: Option<JoinHandle<()>>,
    unopened_lease_count: usize,
    open_lease_count: usize,
}

impl<S: Default> SharedPort<S> {
    /// Binds `address`. `owner`, such as `listener`, is the prefix of every message about this port.
    pub(crate) fn bind(owner: &'static str, address: Address) -> Result<Arc<Self>, Error> {
        Port::bind(owner, address).map(Self::new)
    }

    /// Creates a port without a socket, whose server receives its connections from the one on `address`.
    pub(crate) fn attach(owner: &'static str, address: SocketAddr) -> Arc<Self> {
        Self::new(Port::attach(owner, address))
    }

    fn new(port: Port) -> Arc<Self> {
        let (owner, address, state) =
            (port.owner, port.address, PortState { port: Some(port), ..PortState::default() });
        Arc::new(Self { address, server: Arc::default(), owner, state: Mutex::new(state) })
    }
}

impl<S> SharedPort<S> {
    /// Calls `update` with the port and its settings.
    ///
    /// # Panics
    /// If the server has started. Ignoring a late authorization rule or certificate would leave the port unprotected.
    #[track_caller]
    pub(crate) fn configure(&self, update: impl FnOnce(&mut Port, &mut S)) {
        let state = &mut *self.state.lock();
        assert!(!state.has_started, "{}: a port's settings must be set before its job starts", self.owner);
        if let Some(port) = &mut state.port {
            update(port, &mut state.settings);
            state.is_secure = port.is_secure();
            #[cfg(feature = "tls")]
            port.hosts.tls.clone_from(&port.tls);
        }
    }

    pub(crate) fn lock_settings(&self) -> MappedMutexGuard<'_, S> {
        MutexGuard::map(self.state.lock(), |state| &mut state.settings)
    }

    /// Returns a URL that reaches `path` from this machine. With TLS, `s` is appended to `scheme`.
    pub(crate) fn format_url(&self, scheme: &str, path: &str) -> String {
        format_url(scheme, self.state.lock().is_secure, self.address, path)
    }

    pub(crate) fn has_unopened_leases(&self) -> bool {
        self.state.lock().unopened_lease_count > 0
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum LeaseState {
    Unopened,
    Open,
    Closed,
}

/// One task's reference to a port. Dropping the lease calls `close` with the current time as the deadline.
#[derive(Debug)]
pub(crate) struct PortLease<S> {
    pub(crate) port: Arc<SharedPort<S>>,
    state: LeaseState,
}

impl<S> PortLease<S> {
    pub(crate) fn new(port: &Arc<SharedPort<S>>) -> Self {
        port.state.lock().unopened_lease_count += 1;
        Self { port: Arc::clone(port), state: LeaseState::Unopened }
    }

    /// Opens the lease. The first one to open calls `start_server`, which returns the thread of the event loop.
    ///
    /// # Errors
    /// If `start_server` fails, or the port has been closed.
    pub(crate) fn open(
        &mut self,
        start_server: impl FnOnce(Port, &S) -> io::Result<JoinHandle<()>>,
    ) -> Result<(), Error> {
        let SharedPort { owner, address, .. } = *self.port;
        let state = &mut *self.port.state.lock();
        if let Some(port) = state.port.take() {
            state.has_started = true;
            let to_error = |error| Error::new(ErrorKind::Io, format!("{owner}: cannot serve {address}: {error}"));
            state.thread = Some(start_server(port, &state.settings).map_err(to_error)?);
        } else if state.thread.is_none() {
            let message = format!("{owner}: {address} was closed when its last job ended; bind it again");
            return Err(Error::new(ErrorKind::Config, message));
        }
        if self.state == LeaseState::Unopened {
            self.state = LeaseState::Open;
            state.unopened_lease_count -= 1;
            state.open_lease_count += 1;
        }
        Ok(())
    }

    /// Returns another open lease on the port. This lease must be open.
    pub(crate) fn share(&self) -> Self {
        debug_assert_eq!(self.state, LeaseState::Open);
        self.port.state.lock().open_lease_count += 1;
        Self { port: Arc::clone(&self.port), state: LeaseState::Open }
    }

    /// Closes the lease. If it was the last open one, stops the server by `deadline`, joins it and returns true.
    pub(crate) fn close(&mut self, deadline: Instant) -> bool {
        let mut state = self.port.state.lock();
        match std::mem::replace(&mut self.state, LeaseState::Closed) {
            LeaseState::Unopened => state.unopened_lease_count -= 1,
            LeaseState::Open => state.open_lease_count -= 1,
            LeaseState::Closed => return false,
        }
        if state.unopened_lease_count == 0 {
            state.port = None;
        }
        let is_last = state.open_lease_count == 0;
        let Some(thread) = state.thread.take_if(|_| is_last) else { return false };
        drop(state);
        self.port.server.stop(deadline);
        let _ = thread.join();
        true
    }
}

impl<S> Drop for PortLease<S> {
    fn drop(&mut self) {
        self.close(Instant::now());
    }
}
