//! A task's lease on a sink's port and on one of its paths, and the start of the sink's thread.

use std::collections::HashMap;
use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, Sender};
use parking_lot::Mutex;

use super::batch::{Batch, BatchQueue};
use super::durable::store::delay_clients_until_started;
use super::durable::writer::NotifySink;
use super::feed::Feed;
use super::http_handler::SinkHandler;
use super::settings::{PortSettings, Routing};
use super::state::{PathState, SinkState};
use super::stats::Stats;
use crate::connector::listener::{self, HttpListener};
use crate::http::server::Server;
use crate::http::{Address, Port, PortLease, Resource, SharedPort, list_path_parameters, normalize_path};
use crate::{Context, Error, ErrorKind, Needs, Outcome};

/// How long clients may take to read the remaining items when a job ends without a deadline.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(30);

/// Returns when the sink's thread must stop. That is a little before the job's `deadline`, so that a stalled client
/// does not make the job miss it.
fn get_stop_deadline(deadline: Option<Instant>) -> Instant {
    let now = Instant::now();
    let timeout = deadline.map_or(CLOSE_TIMEOUT, |deadline| deadline.saturating_duration_since(now));
    now + timeout - (timeout / 4).min(Duration::from_secs(1))
}

/// The two kinds of stage that can use a path.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Role {
    Sink,
    Spout,
}

/// A path, and the stages and tasks that use it.
#[derive(Debug)]
struct PathRegistration {
    path: Arc<PathState>,
    /// The receiver of the path's batches. `None` once it has been sent to the sink's thread in a `Feed`.
    batches: Option<Receiver<Batch>>,
    /// The number of stages that use the path, indexed by [`Role`].
    stage_counts: [usize; 2],
    /// Of the tasks whose role is that of `get_owner`: how many have opened, and how many have finished.
    opened_count: usize,
    finished_count: usize,
}

impl PathRegistration {
    /// Returns the role whose tasks report the path's metrics and end its stream.
    fn get_owner(&self) -> Role {
        if self.stage_counts[Role::Sink as usize] > 0 { Role::Sink } else { Role::Spout }
    }
}

/// What all clones of an `HttpSink` and all of its leases share.
pub(super) struct SharedSink {
    pub(super) port: Arc<SharedPort<PortSettings>>,
    pub(super) state: Arc<SinkState>,
    /// The listener whose port the sink is attached to.
    pub(super) listener: Option<HttpListener>,
    paths: Mutex<HashMap<String, PathRegistration>>,
    /// Passes each new path to the sink's thread.
    feed_sender: Sender<Feed>,
    /// The receiver of `feed_sender`. `None` once the sink's thread has taken it.
    feed_receiver: Mutex<Option<Receiver<Feed>>>,
}

impl SharedSink {
    pub(super) fn bind(address: Address) -> Result<Self, Error> {
        Ok(Self::new(SharedPort::bind("sink", address)?, None))
    }

    pub(super) fn attach(listener: &HttpListener) -> Self {
        Self::new(SharedPort::attach("sink", listener.local_addr()), Some(listener.share()))
    }

    fn new(port: Arc<SharedPort<PortSettings>>, listener: Option<HttpListener>) -> Self {
        let resources = listener.as_ref().map(|listener| Arc::clone(listener.get_resources())).unwrap_or_default();
        let state = Arc::new(SinkState { resources, ..SinkState::default() });
        let (feed_sender, receiver) = crossbeam_channel::unbounded();
        Self { port, state, listener, paths: Mutex::default(), feed_sender, feed_receiver: Mutex::new(Some(receiver)) }
    }

    pub(super) fn format_url(&self, scheme: &str, path: &str) -> String {
        match &self.listener {
            Some(listener) => listener.format_url(scheme, &normalize_path(path)),
            None => self.port.format_url(scheme, &normalize_path(path)),
        }
    }

    pub(super) fn read_stats(&self) -> Stats {
        let paths = self.paths.lock().iter().map(|(name, entry)| (name.clone(), *entry.path.stats.lock())).collect();
        Stats { paths, ..Stats::read(&self.port.server, *self.state.waited.lock()) }
    }

    /// Opens both leases. The first call starts the sink's thread, which then runs until the listener has stopped, so
    /// that it serves every connection that the listener transfers.
    fn open_attached(
        &self,
        port_lease: &mut PortLease<PortSettings>,
        listener_lease: &mut listener::Lease,
        cx: &Context,
    ) -> Outcome {
        listener_lease.open_port(cx)?;
        let (listener_auth, mut is_first) = (listener_lease.get_auth(), false);
        let subscriber_limit = listener_lease.get_subscriber_limit();
        port_lease.open(|port, settings| {
            is_first = true;
            let mut settings = PortSettings { auth: listener_auth.and(settings.auth.clone()), ..settings.clone() };
            settings.server.max_connections = settings.server.max_connections.min(subscriber_limit);
            self.start_server(port, &settings, cx)
        })?;
        if is_first {
            let mut last_lease = port_lease.share();
            listener_lease.get_server().attach(&self.port.server);
            listener_lease.add_close_hook(move |deadline| _ = last_lease.close(get_stop_deadline(deadline)));
        }
        Ok(())
    }

    /// Starts the sink's thread, and registers the metrics of the port.
    fn start_server(&self, port: Port, settings: &PortSettings, cx: &Context) -> io::Result<JoinHandle<()>> {
        let new_feeds = self.feed_receiver.lock().take().expect("a port's server starts only once");
        let (handle, state, pin) = (Arc::clone(&self.port.server), Arc::clone(&self.state), cx.pin());
        let handler = SinkHandler::new(settings, Arc::clone(&state), new_feeds);
        let mut server = Server::new(port, settings.server.clone(), Arc::clone(&handle), handler)?;
        handle.start_accepting();
        cx.observe(move |metrics| {
            Stats::read(&handle, *state.waited.lock()).observe(metrics);
            handle.get_failure().iter().for_each(|failure| metrics.unhealthy(format!("sink: {failure}")));
        });
        let run = move || {
            pin.apply();
            server.run()
        };
        // Dropping the server closes the paths' queues, which wakes their tasks.
        self.port.server.spawn("spoutline-sink".into(), run, || ())
    }
}

/// One task's lease on the port and on one path.
pub(super) struct Lease {
    pub(super) sink: Arc<SharedSink>,
    pub(super) path: Arc<PathState>,
    port_lease: PortLease<PortSettings>,
    /// On an attached sink, keeps the listener open until this lease closes.
    listener_lease: Option<listener::Lease>,
    role: Role,
    is_finished: bool,
}

impl Lease {
    /// Registers a new stage for `path`. The stage's further tasks clone the lease.
    pub(super) fn new(sink: &Arc<SharedSink>, path: &str, role: Role) -> Self {
        let mut paths = sink.paths.lock();
        let registration = paths.entry(normalize_path(path)).or_insert_with_key(|name| {
            let (outgoing, batches) = BatchQueue::new();
            let (settings, log_queue, incoming, stats, is_finished) = Default::default();
            let path =
                Arc::new(PathState { name: name.clone(), settings, outgoing, log_queue, incoming, stats, is_finished });
            PathRegistration { path, batches: Some(batches), stage_counts: [0; 2], opened_count: 0, finished_count: 0 }
        });
        registration.stage_counts[role as usize] += 1;
        let (path, port_lease) = (Arc::clone(&registration.path), PortLease::new(&sink.port));
        let listener_lease = sink.listener.as_ref().map(HttpListener::create_lease);
        Self { sink: Arc::clone(sink), path, port_lease, listener_lease, role, is_finished: false }
    }

    /// Starts serving the path, and starts the sink's thread if this is the first task to open.
    pub(super) fn open(&mut self, cx: &Context) -> Outcome {
        let (sink, name) = (&self.sink, &self.path.name);
        let to_error = |cause| Error::new(ErrorKind::Config, format!("sink: {name} on {} {cause}", sink.port.address));
        let mut paths = sink.paths.lock();
        if paths[name].stage_counts[self.role as usize] > 1 {
            return Err(to_error("is used twice; merge the streams, clone the sink, or give each its own path").into());
        } else if list_path_parameters(name).any(|parameter| parameter != "topic") {
            return Err(to_error("has a parameter other than {topic}, which is the only one that a feed takes").into());
        } else if list_path_parameters(name).next().is_some() && self.path.settings.lock().routing != Routing::Topics {
            return Err(to_error("has the parameter {topic} but no topics; call `topic` or `topic_by_key`").into());
        }

        // Send every known path before the server starts, so that no client in the listen backlog gets 404.
        for registration in paths.values_mut() {
            if let Some(batches) = registration.batches.take() {
                delay_clients_until_started(&registration.path, self.create_notifier(), cx);
                let _ = sink.feed_sender.send(Feed::new(Arc::clone(&registration.path), batches));
                sink.state.resources.insert(&registration.path.name, Resource::Feed(Arc::clone(&sink.port.server)));
            }
        }
        sink.state.resources.add_job(cx).map_err(|cause| Error::new(ErrorKind::Config, format!("sink: {cause}")))?;
        match &mut self.listener_lease {
            Some(listener_lease) => sink.open_attached(&mut self.port_lease, listener_lease, cx)?,
            None => self.port_lease.open(|port, settings| sink.start_server(port, settings, cx))?,
        }
        self.notify_sink();

        let registration = paths.get_mut(name).expect("paths are never removed");
        if self.role == registration.get_owner() {
            registration.opened_count += 1;
            if registration.opened_count == 1 {
                let path = Arc::clone(&self.path);
                cx.observe(move |metrics| path.stats.lock().observe(&path.name, metrics));
            }
        }
        Ok(())
    }

    /// On a cluster, one worker serves the port.
    pub(super) fn needs(&self) -> Needs {
        Needs::default().once().port(self.sink.port.address)
    }

    pub(super) fn notify_sink(&self) {
        self.sink.port.server.notify();
    }

    /// Returns a function that does what [`Lease::notify_sink`] does, and does not keep the port open.
    pub(super) fn create_notifier(&self) -> NotifySink {
        let server = Arc::clone(&self.sink.port.server);
        Arc::new(move || server.notify())
    }

    /// Returns an error if the sink's thread or its listener's has failed.
    pub(super) fn check_failure(&self) -> Outcome {
        let get_listener_failure = || self.listener_lease.as_ref()?.get_server().get_failure();
        let failure = self.sink.port.server.get_failure().or_else(get_listener_failure);
        failure.map_or(Ok(()), |failure| Err(format!("sink: {failure}").into()))
    }

    /// Records that this task sends no more items. The stream ends when all tasks of the path's sink have finished, or
    /// those of its spout if it has no sink.
    pub(super) fn finish(&mut self) {
        if std::mem::replace(&mut self.is_finished, true) {
            return;
        }
        let mut paths = self.sink.paths.lock();
        let registration = paths.get_mut(&self.path.name).expect("paths are never removed");
        if self.role == registration.get_owner() {
            registration.finished_count += 1;
            if registration.finished_count == registration.opened_count {
                self.path.is_finished.store(true, SeqCst);
                self.notify_sink();
            }
        }
    }

    /// Closes the lease. If it was the port's last, stops the sink's thread before `deadline` and joins it.
    pub(super) fn close(&mut self, deadline: Option<Instant>) -> Outcome {
        if self.port_lease.close(get_stop_deadline(deadline)) && self.sink.listener.is_none() {
            self.sink.state.resources.close();
        }
        if let Some(mut listener_lease) = self.listener_lease.take() {
            listener_lease.deadline = deadline;
        }
        self.check_failure()
    }
}

impl Clone for Lease {
    fn clone(&self) -> Self {
        let (sink, path) = (Arc::clone(&self.sink), Arc::clone(&self.path));
        let listener_lease = sink.listener.as_ref().map(HttpListener::create_lease);
        Self { port_lease: PortLease::new(&sink.port), listener_lease, sink, path, role: self.role, is_finished: false }
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        // A task that panicked is dropped without being closed.
        let _ = self.close(Some(Instant::now()));
    }
}
