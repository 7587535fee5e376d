//! The HTTP(S) listener: a source of the items that clients send with POST or PUT.
//!
//! ```no_run
//! use spoutline::listener::HttpListener;
//! use spoutline::{Config, Topology, sink};
//!
//! #[derive(Debug, serde::Deserialize)]
//! struct Employee {
//!     name: String,
//!     age: u32,
//! }
//!
//! let listener = HttpListener::bind("127.0.0.1:8080")?;
//! let topology = Topology::new("employees");
//! topology
//!     .spout("employees", listener.json::<Employee>("/"))
//!     .filter(|employee| employee.age < 25)
//!     .map(|employee| employee.name)
//!     .sink("print", sink::stdout());
//! topology.start(Config::default())?.join()?;
//! # Ok::<(), spoutline::Error>(())
//! ```
//!
//! A request's items are admitted atomically, and by default its 200 means that the job has processed them.
//! `docs/listener.md` describes the replies, the limits and the threads.

// The event loop's thread.
mod http_handler;
mod query_route;
mod streaming;
// From the event loop to a worker.
mod request_batch;
mod transport;
mod worker;
// A worker's thread, or the event loop's when inline.
mod admission_limiter;
mod codec;
mod compression;
mod content;
mod durable;
mod endpoint;
mod fields;
mod idempotency_key;
mod json;
mod memory;
mod metered;
mod options;
mod outcome_table;
mod processor;
mod producer;
mod response_cache;
// The spout's thread.
mod consumer;
mod dead_letters;
mod journaled_calls;
mod outcome;
mod pending_requests;
mod record;
mod route;
// The user's thread.
mod items;
mod lease;
mod limits;
mod state;
mod stats;
mod webhook_route;

#[cfg(fuzzing)]
#[doc(hidden)]
pub mod fuzz;

use std::net::SocketAddr;
use std::sync::Arc;

pub use items::{Delivery, Identified, Received};
pub(crate) use lease::Lease;
pub use limits::Limits;
pub use options::ReplyWhen;
pub use route::Route;
use serde::de::DeserializeOwned;
pub use stats::ListenerStats;

use self::content::Content;
use self::lease::Settings;
use self::options::Options;
use self::state::ListenerState;
use crate::http::{Address, Auth, Origins, Reply, Request, Resource, Resources, Responder, SharedPort};
use crate::{Error, Outcome};

/// A port that accepts POST and PUT requests. Each of its routes is a spout.
///
/// A path can have parameters, as in `/events/{tenant}`: see [`Request::param`]. The port answers `/livez`, `/readyz`
/// and `/healthz`, and [`HttpSink::attach`](crate::HttpSink::attach) adds feeds and pages to it.
///
/// Settings are read when the job starts, and changing one after that panics. The port is freed when the job ends or
/// its routes are dropped, even if the listener is kept for its [`stats`](Self::stats).
#[derive(Debug)]
pub struct HttpListener {
    port: Arc<SharedPort<Settings>>,
    state: Arc<ListenerState>,
}

impl HttpListener {
    /// Binds the port now, so that clients can connect at once. They are served when the job has started.
    ///
    /// A bare port means loopback, and port 0 picks a free one: see [`Address`].
    ///
    /// # Errors
    /// If the address cannot be resolved or bound.
    pub fn bind(address: impl Into<Address>) -> Result<Self, Error> {
        let port = SharedPort::bind("listener", address.into())?;
        Ok(Self { state: Arc::new(ListenerState { server: Arc::clone(&port.server), ..Default::default() }), port })
    }

    /// Accepts only TLS connections. Default: plain HTTP.
    #[cfg(feature = "tls")]
    #[must_use]
    pub fn tls(self, tls: crate::http::Tls) -> Self {
        self.port.configure(|port, _| port.tls = Some(tls));
        self
    }

    /// Adds an authorization rule for every route, query, feed and page. Default: none, so any client that reaches the port may send.
    #[must_use]
    pub fn auth(self, auth: Auth) -> Self {
        self.configure(|settings| settings.auth = settings.auth.clone().and(auth))
    }

    /// Sets the origins from which browsers may send requests. Default: only the port's own.
    #[must_use]
    pub fn origins(self, origins: Origins) -> Self {
        self.configure(|settings| settings.origins = origins)
    }

    /// Allows these host names in a `Host` header that has the bound port: `app.example`, `*.example`, or `*` for all.
    ///
    /// On a loopback address, other names get 403, which stops DNS rebinding. IP addresses, `localhost`, the bound
    /// name and the names in the certificate are always allowed. On any other address this call turns the check on.
    #[must_use]
    pub fn allow_hosts(self, names: impl IntoIterator<Item = impl AsRef<str>>) -> Self {
        self.port.configure(|port, _| port.hosts.allow(names));
        self
    }

    /// Sets the size limits and timeouts. Default: [`Limits::default`].
    #[must_use]
    pub fn limits(self, limits: Limits) -> Self {
        self.configure(|settings| settings.limits = limits.clamped())
    }

    /// Sets the number of pinned worker threads that decode requests. Default: one for every four cores, and at least
    /// one.
    #[must_use]
    pub fn workers(self, workers: usize) -> Self {
        self.configure(|settings| settings.worker_count = Some(workers))
    }

    /// Decodes requests on the event loop's thread, with no workers. Default: false.
    ///
    /// This saves one thread handoff for each batch of requests, but delays every client while a large body is decoded.
    #[must_use]
    pub fn inline(self, inline: bool) -> Self {
        self.configure(|settings| settings.is_inline = inline)
    }

    fn configure(self, update: impl FnOnce(&mut Settings)) -> Self {
        self.port.configure(|_, settings| update(settings));
        self
    }

    /// A route for JSON. A body is one value, JSON lines, or an array whose elements are the items.
    pub fn json<T: DeserializeOwned + Send + 'static>(&self, path: &str) -> Route<T> {
        self.route(Options { splitter: Some(Arc::new(split_json)), ..Options::new(path) }, json::decode)
    }

    /// A route for text. Each body is one item.
    pub fn text(&self, path: &str) -> Route<String> {
        self.route(Options::new(path), |content, items| {
            let text = content.text()?;
            content.push_item(items, text.len(), || text.into_owned())
        })
    }

    /// A route for lines of text. Each line that is not blank is an item, without its line end.
    pub fn lines(&self, path: &str) -> Route<String> {
        self.route(Options { splitter: Some(Arc::new(decode_lines)), ..Options::new(path) }, decode_lines)
    }

    /// A route for bytes. Each body is one item, decompressed and otherwise untouched.
    pub fn bytes(&self, path: &str) -> Route<Vec<u8>> {
        self.route(Options::new(path), |content, items| {
            let bytes = content.bytes()?;
            content.push_item(items, bytes.len(), || bytes.to_vec())
        })
    }

    /// A route for any other format. `decoder` sees the request with its body decompressed, and pushes its items.
    ///
    /// An error from `decoder` is sent to the client with 400, and a panic gives 500; in both cases nothing is
    /// admitted. It runs on a thread that serves other clients, so it must not block. It runs again to retry or replay
    /// an item, so it must be deterministic. A journal keeps only the headers and query parameters that it reads by
    /// name.
    ///
    /// ```
    /// # let listener = spoutline::listener::HttpListener::bind(0)?;
    /// let numbers = listener.decode("/numbers", |request, items: &mut Vec<u64>| {
    ///     for number in str::from_utf8(request.body())?.split(',') {
    ///         items.push(number.trim().parse()?);
    ///     }
    ///     Ok(())
    /// });
    /// # Ok::<(), spoutline::Error>(())
    /// ```
    pub fn decode<T: Send + 'static>(
        &self,
        path: &str,
        decoder: impl Fn(&Request<'_>, &mut Vec<T>) -> Outcome + Send + Sync + 'static,
    ) -> Route<T> {
        self.route(Options { decoder_reads_head: true, ..Options::new(path) }, move |content, items| {
            // A separate list, so that the decoder cannot read or change the items of other requests.
            let mut decoded = Vec::new();
            decoder(&content.request, &mut decoded)
                .map_err(|error| Reply::text(400, format!("{:.1000}", error.to_string())))?;
            content.meter.charge(2 * size_of_val(decoded.as_slice()))?;
            items.append(&mut decoded);
            Ok(())
        })
    }

    fn route<T: Send + 'static>(
        &self,
        options: Options,
        decoder: impl Fn(&Content<'_>, &mut Vec<T>) -> Result<(), Reply> + Send + Sync + 'static,
    ) -> Route<T> {
        Route::new(Some(self.create_lease()), options, Arc::new(decoder))
    }

    /// Creates an unopened lease on the port.
    pub(crate) fn create_lease(&self) -> Lease {
        Lease::new(&self.port, &self.state)
    }

    /// Returns another handle to the same port.
    pub(crate) fn share(&self) -> Self {
        Self { port: Arc::clone(&self.port), state: Arc::clone(&self.state) }
    }

    pub(crate) fn get_resources(&self) -> &Arc<Resources> {
        &self.state.resources
    }

    /// Serves GET and HEAD at `path`, to clients that pass the listener's rule and `auth`.
    ///
    /// `handler` runs on the event loop, so it must not block. It may send its reply from any thread.
    pub(crate) fn mount(
        &self,
        path: &str,
        auth: Auth,
        handler: impl Fn(&Request<'_>, Responder) + Send + Sync + 'static,
    ) {
        let auth = Some(Arc::new(auth.into()));
        self.state.resources.insert(path, Resource::Handler { auth, is_page: false, handle: Arc::new(handler) });
    }

    /// Returns a URL that reaches `path` from this machine. With TLS, `s` is appended to `scheme`.
    pub(crate) fn format_url(&self, scheme: &str, path: &str) -> String {
        self.port.format_url(scheme, path)
    }

    /// The bound address, with the real port.
    pub fn local_addr(&self) -> SocketAddr {
        self.port.address
    }

    /// A URL that reaches `path` from this machine, such as `http://127.0.0.1:8080/`.
    pub fn url(&self, path: &str) -> String {
        self.format_url("http", path)
    }

    /// Returns the current counters. They are also in the job's [`Report::metrics`](crate::Report::metrics).
    pub fn stats(&self) -> ListenerStats {
        self.state.read_stats()
    }
}

fn decode_lines(content: &Content<'_>, items: &mut Vec<String>) -> Result<(), Reply> {
    let text = content.text()?;
    let mut start = 0;
    let ends = memchr::memchr2_iter(b'\n', b'\r', text.as_bytes()).chain([text.len()]);
    let lines = ends.map(|end| &text[std::mem::replace(&mut start, end + 1)..end]);
    let lines = lines.filter(|line| !line.trim_start().is_empty());
    // Take one line over the limit, so that the caller's check detects it.
    let mut lines = lines.take(content.max_items.saturating_add(1));
    lines.try_for_each(|line| content.push_item(items, line.len(), || line.into()))
}

/// Appends, for each item of a JSON body, a body that has only that item.
fn split_json(content: &Content<'_>, bodies: &mut Vec<String>) -> Result<(), Reply> {
    let mut items = Vec::<Box<serde_json::value::RawValue>>::new();
    json::decode(content, &mut items)?;
    bodies.extend(items.iter().map(|item| if content.keep_arrays { item.to_string() } else { format!("[{item}]") }));
    Ok(())
}
