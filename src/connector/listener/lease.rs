//! A task's lease on its listener's port, and the start of the listener's threads.

use std::io;
use std::net::SocketAddr;
use std::sync::atomic::Ordering::Release;
use std::sync::{Arc, Weak};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use super::endpoint::Endpoint;
use super::http_handler::{ListenerHandler, Processors};
use super::limits::Limits;
use super::processor::RequestProcessor;
use super::state::ListenerState;
use super::transport::TinyHttpTransport;
use super::worker::WorkerLink;
use crate::api::control::Control;
use crate::http::server::{Server, ServerHandle};
use crate::http::{Auth, Origins, Port, PortLease, SharedPort, are_paths_equivalent, validate_path};
use crate::{Context, Outcome};

/// The bounds on how long a shutdown waits for clients to read their last replies.
const MIN_GRACE_PERIOD: Duration = Duration::from_millis(100);
const MAX_GRACE_PERIOD: Duration = Duration::from_secs(1);

/// The settings that apply to all routes of a listener.
#[derive(Clone, Debug, Default)]
pub(super) struct Settings {
    pub(super) limits: Limits,
    pub(super) auth: Auth,
    pub(super) origins: Origins,
    pub(super) is_inline: bool,
    pub(super) worker_count: Option<usize>,
}

/// The lease of a route, a feed or a query on the port. Dropping the last open one stops the listener.
#[derive(Debug)]
pub(crate) struct Lease {
    pub(super) state: Arc<ListenerState>,
    /// The deadline for closing the port. If `None`, that of the job's shutdown applies.
    pub(crate) deadline: Option<Instant>,
    job: Weak<Control>,
    port_lease: PortLease<Settings>,
}

impl Lease {
    pub(super) fn new(port: &Arc<SharedPort<Settings>>, state: &Arc<ListenerState>) -> Self {
        Self { state: Arc::clone(state), deadline: None, job: Weak::new(), port_lease: PortLease::new(port) }
    }

    pub(crate) fn get_server(&self) -> &ServerHandle {
        &self.state.server
    }

    /// Returns the listener's rule, which is final once a lease is open.
    pub(crate) fn get_auth(&self) -> Auth {
        self.get_settings().auth
    }

    /// Returns the most subscribers that an attached sink may have. Subscribers are never closed as idle, so a
    /// sixteenth of the connections is reserved for routes, queries and health checks.
    pub(crate) fn get_subscriber_limit(&self) -> usize {
        let connections = self.get_settings().limits.connections;
        connections - connections / 16
    }

    /// Calls `hook` after the listener has stopped, with the deadline of the job's shutdown, if it has one.
    pub(crate) fn add_close_hook(&self, hook: impl FnOnce(Option<Instant>) + Send + 'static) {
        self.state.close_hooks.lock().push(Box::new(hook));
    }

    pub(super) fn get_address(&self) -> SocketAddr {
        self.port_lease.port.address
    }

    pub(super) fn get_settings(&self) -> Settings {
        self.port_lease.port.lock_settings().clone()
    }

    /// Adds `endpoint` to the listener, and starts the listener's threads if it is the first.
    pub(super) fn open(&mut self, endpoint: &Arc<Endpoint>, cx: &Context) -> Outcome {
        let path = &endpoint.options.path;
        if !path.starts_with('/') || path.contains(['?', '#']) {
            return Err(format!("listener: the path {path:?} must begin with / and have no ? or #").into());
        }
        validate_path(path).map_err(|cause| format!("listener: {cause}"))?;
        if endpoint.options.is_streaming && endpoint.options.splitter.is_none() {
            return Err(
                format!("listener: the route {path} is `streaming`, which needs a `json` or `lines` route").into()
            );
        }
        // Locked until the endpoint is added, so that a concurrent `open` cannot start accepting without it.
        let state = Arc::clone(&self.state);
        let mut endpoints = state.endpoints.lock();
        self.open_lease(cx)?;
        if endpoints.iter().any(|other| are_paths_equivalent(&other.options.path, path)) {
            return Err(format!("listener: two routes have the path {path}; use one, and tee its stream").into());
        }
        endpoints.push(Arc::clone(endpoint));
        state.endpoint_count.store(endpoints.len(), Release);
        self.schedule_accepting(cx);
        Ok(())
    }

    /// Keeps the port open without a route, and starts the listener's threads if this is the first lease to open.
    pub(crate) fn open_port(&mut self, cx: &Context) -> Outcome {
        let state = Arc::clone(&self.state);
        let _endpoints = state.endpoints.lock();
        self.open_lease(cx)?;
        self.schedule_accepting(cx);
        Ok(())
    }

    fn open_lease(&mut self, cx: &Context) -> Outcome {
        self.job = Arc::downgrade(&cx.control);
        self.state.resources.add_job(cx).map_err(|cause| format!("listener: {cause}"))?;
        Ok(self.port_lease.open(|port, settings| start_server(port, settings, &self.state, cx))?)
    }

    /// Starts accepting clients once every lease is open or the job has started, so that none gets a premature 404.
    fn schedule_accepting(&self, cx: &Context) {
        let server = Arc::clone(&self.state.server);
        match self.port_lease.port.has_unopened_leases() {
            true => cx.control.start_hooks.lock().push(Box::new(move || server.start_accepting())),
            false => server.start_accepting(),
        }
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let (now, deadline) = (Instant::now(), self.deadline.or_else(|| self.job.upgrade()?.deadline()));
        if self.port_lease.close(deadline.unwrap_or(now).clamp(now + MIN_GRACE_PERIOD, now + MAX_GRACE_PERIOD)) {
            let hooks = std::mem::take(&mut *self.state.close_hooks.lock());
            hooks.into_iter().for_each(|hook| hook(deadline));
            self.state.resources.close();
        }
    }
}

/// Starts the workers and the event loop. Returns the event loop's thread.
fn start_server(
    port: Port,
    settings: &Settings,
    state: &Arc<ListenerState>,
    cx: &Context,
) -> io::Result<JoinHandle<()>> {
    let (limits, pin) = (settings.limits, cx.pin());
    let processors = if settings.is_inline {
        Processors::Inline(RequestProcessor::new(Arc::clone(state), limits, Arc::clone(&state.server.replies).into()))
    } else {
        let worker_count = settings.worker_count.unwrap_or(cx.cores() / 4).max(1);
        let start_worker = |index| {
            // Connectors get at most half of the cores. On a small machine the sink needs one of those, so the first
            // worker shares the event loop's core.
            let pin = if index == 0 && cx.cores() < 8 { pin } else { cx.pin() };
            WorkerLink::start::<TinyHttpTransport>(format!("listener-{index}"), state, limits, pin)
        };
        Processors::Workers((0..worker_count).map(start_worker).collect::<io::Result<_>>()?)
    };
    let (config, handler) = (
        limits.to_server_config(&settings.origins),
        ListenerHandler::new(Arc::clone(state), processors, settings.auth.clone(), limits.body_items),
    );
    let mut server = Server::new(port, config, Arc::clone(&state.server), handler)?;
    let observed_state = Arc::clone(state);
    cx.observe(move |metrics| observed_state.read_stats().observe(metrics));
    state.spawn("listener-loop".into(), move || {
        pin.apply();
        server.run()
    })
}
