//! A sink that pushes items to WebSocket and SSE clients. Start at [`HttpSink`]; `docs/sinks.md` is the manual.

// Logic that does no I/O and reads no clock.
mod backlog;
mod broadcaster;
mod budget;
mod chunked_buffer;
mod cursor;
mod dialect;
mod frame_reader;
mod framing;
#[cfg(any(test, fuzzing))]
#[doc(hidden)]
pub mod fuzz;
#[cfg(test)]
mod model;
mod passive;
mod settings;
mod subscribe_request;
mod topics;

// Shared between the sink's thread and the job's tasks.
mod batch;
mod disconnects;
mod incoming_queue;
mod page;
mod state;
mod stats;

// The sink's thread.
mod clients;
mod feed;
mod http_handler;
mod router;
mod subscriber;

// The log of a path in a job with a state directory.
mod durable;

// The job's tasks.
mod endpoint;
mod incoming;
mod lease;

use std::fmt::{self, Display};
use std::io::Write as _;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use serde::Serialize;

pub use endpoint::Endpoint;
pub use incoming::Incoming;
pub use incoming_queue::{ClientId, Message, Received};
pub use page::Page;
pub use settings::SlowClients;
pub use stats::{PathStats, Stats};

use crate::connector::listener::HttpListener;
use crate::http::{Address, Auth, Origins, Reply, Request, Resource, Responder, Response, run_hook};
use crate::{Error, Outcome};
use framing::PayloadKind;
use lease::{Lease, Role, SharedSink};
use settings::PortSettings;

/// A port from which one thread pushes items to WebSocket and SSE clients, on any number of paths.
///
/// ```
/// use spoutline::sink::http::HttpSink;
/// use spoutline::{Config, Topology, spout};
///
/// let feed = HttpSink::bind("127.0.0.1:0")?;
/// println!("curl -N {}", feed.url("/squares"));
///
/// let topology = Topology::new("squares");
/// topology.spout("numbers", spout::iter(1..=10)).map(|n| n * n).sink("squares", feed.json("/squares"));
/// topology.start(Config::default())?.join()?;
/// assert_eq!(feed.stats().paths["/squares"].published, 10);
/// # Ok::<(), spoutline::Error>(())
/// ```
///
/// Clients are served from the start of the job. The port is freed when the job ends or, if it never starts, when the
/// port's sinks and spouts are dropped. Clones share the port.
///
/// # Panics
/// The methods that change a setting panic once the job has started.
#[derive(Clone)]
pub struct HttpSink {
    shared: Arc<SharedSink>,
}

impl HttpSink {
    /// Binds a port. A bare port number means loopback, and port 0 picks a free one.
    ///
    /// # Errors
    /// If the address cannot be resolved or bound.
    pub fn bind(address: impl Into<Address>) -> Result<Self, Error> {
        Ok(Self { shared: Arc::new(SharedSink::bind(address.into())?) })
    }

    /// Creates a sink on the port of `listener`. Its WebSocket and SSE clients are still served by the sink's thread.
    ///
    /// The listener's TLS settings, host names, origins, limits and authorization rule apply, and [`auth`](Self::auth)
    /// adds to that rule. Calling `tls`, [`origins`](Self::origins), [`allow_hosts`](Self::allow_hosts) or
    /// [`request_timeout`](Self::request_timeout) on this sink fails the job's start. The port is served until its last
    /// route or feed has closed, and needs no route.
    ///
    /// ```
    /// use spoutline::{HttpSink, Topology, listener::HttpListener};
    ///
    /// let listener = HttpListener::bind(0)?;
    /// let (feeds, topology) = (HttpSink::attach(&listener), Topology::new("relay"));
    /// topology.spout("in", listener.lines("/lines")).sink("out", feeds.display("/lines"));
    /// # Ok::<(), spoutline::Error>(())
    /// ```
    pub fn attach(listener: &HttpListener) -> Self {
        Self { shared: Arc::new(SharedSink::attach(listener)) }
    }

    /// On an attached sink, reports that `method` has no effect and that `listener_method` must be used.
    fn reject_if_attached(&self, method: &str, listener_method: &str) {
        if self.shared.listener.is_some() {
            let advice = format!("call `HttpListener::{listener_method}`");
            let error =
                format!("`HttpSink::{method}` does not apply to a sink that is attached to a listener; {advice}");
            self.shared.state.resources.report_error(error);
        }
    }

    #[track_caller]
    fn configure(self, update: impl FnOnce(&mut PortSettings)) -> Self {
        self.shared.port.configure(|_, settings| update(settings));
        self
    }

    /// Accepts only TLS connections. Default: no TLS.
    #[cfg(feature = "tls")]
    #[must_use]
    pub fn tls(self, tls: crate::http::Tls) -> Self {
        self.reject_if_attached("tls", "tls");
        self.shared.port.configure(|port, _| port.tls = Some(tls));
        self
    }

    /// Adds an authorization rule for every stream, topic subscription and page that is not public. Default: none.
    #[must_use]
    pub fn auth(self, auth: Auth) -> Self {
        let page_auth = Arc::clone(&self.shared.state.page_auth);
        self.configure(|settings| {
            settings.auth = settings.auth.clone().and(auth);
            *page_auth.write() = settings.auth.clone();
        })
    }

    /// Sets the origins from which browsers may connect. Default: only the port's own.
    #[must_use]
    pub fn origins(self, origins: Origins) -> Self {
        self.reject_if_attached("origins", "origins");
        self.configure(|settings| settings.server.origins = Some(origins))
    }

    /// Allows these host names in a `Host` header that has the bound port: `app.example`, `*.example`, or `*` for all.
    ///
    /// On a loopback address, other names get 403, which stops DNS rebinding. IP addresses, `localhost`, the bound
    /// name and the names in the certificate are always allowed. On any other address this call turns the check on.
    #[must_use]
    pub fn allow_hosts(self, names: impl IntoIterator<Item = impl AsRef<str>>) -> Self {
        self.reject_if_attached("allow_hosts", "allow_hosts");
        self.shared.port.configure(|port, _| port.hosts.allow(names));
        self
    }

    /// Sets the maximum number of open connections. A further client replaces a keep-alive connection that has been
    /// idle for 1 s or more, or else gets 503. Default: 100,000.
    ///
    /// On an attached sink it limits the WebSocket and SSE clients, and is at most 15/16 of the listener's limit.
    #[must_use]
    pub fn max_connections(self, connections: usize) -> Self {
        self.configure(|settings| settings.server.max_connections = connections)
    }

    /// Sets the timeout for a request to begin, the TLS handshake included, and then for it to complete.
    /// Default: 10 s, and 620 s for a later request on a keep-alive connection to begin.
    #[must_use]
    pub fn request_timeout(self, time: Duration) -> Self {
        self.reject_if_attached("request_timeout", "limits");
        self.configure(|PortSettings { server, .. }| {
            (server.request_timeout, server.idle_timeout, server.linger_timeout) = (time, time, time);
        })
    }

    /// Sets how long a client's socket may stay full, or its pings unanswered, before it is disconnected.
    /// Default: 60 s.
    #[must_use]
    pub fn client_timeout(self, time: Duration) -> Self {
        self.configure(|settings| settings.server.write_timeout = time)
    }

    /// Sets the interval between pings or SSE comments. Zero disables them. Default: 15 s.
    #[must_use]
    pub fn heartbeat(self, period: Duration) -> Self {
        let period = if period.is_zero() { Duration::MAX } else { period };
        self.configure(|settings| settings.heartbeat = period)
    }

    /// Sets how long the slow clients of all paths together may apply backpressure to the job. The budget refills at a
    /// tenth of elapsed time. Default: 1 s.
    #[must_use]
    pub fn wait_budget(self, time: Duration) -> Self {
        self.configure(|settings| settings.wait_budget = time)
    }

    /// Sets the WebSocket subprotocols that the port accepts. Default: `json`.
    ///
    /// The handshake selects the client's first offer that is in `names`, or none, which a browser treats as an error.
    /// The selection does not change the messages.
    #[must_use]
    pub fn subprotocols(self, names: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.configure(|settings| settings.subprotocols = names.into_iter().map(Into::into).collect())
    }

    /// Closes every stream of the [`Principal`](crate::net::Principal) named `principal_name`, with a `cutoff` notice and
    /// close code 4004. They get no item that is published after this call.
    ///
    /// Clients reconnect, so first make the port's [`Auth`] reject the principal.
    pub fn disconnect(&self, principal_name: &str) {
        self.shared.state.disconnects.push(principal_name);
        self.shared.port.server.notify();
    }

    fn create_endpoint<T>(
        &self,
        path: &str,
        format: impl Fn(&T, &mut Vec<u8>) -> Outcome<PayloadKind> + Send + Sync + 'static,
    ) -> Endpoint<T> {
        Endpoint::new(Lease::new(&self.shared, path, Role::Sink), Arc::new(format))
    }

    /// A sink that sends each item as JSON. The tuple of an item that cannot be serialised fails.
    pub fn json<T: Serialize>(&self, path: &str) -> Endpoint<T> {
        self.create_endpoint(path, |item: &T, out| Ok(serde_json::to_writer(out, item).map(|()| PayloadKind::Json)?))
    }

    /// A sink that sends each item as text, formatted with [`Display`].
    pub fn display<T: Display>(&self, path: &str) -> Endpoint<T> {
        self.create_endpoint(path, |item: &T, out| Ok(write!(out, "{item}").map(|()| PayloadKind::Text)?))
    }

    /// A sink that sends the text that `format` makes of each item.
    pub fn text<T, S: AsRef<str>>(&self, path: &str, format: impl Fn(&T) -> S + Send + Sync + 'static) -> Endpoint<T> {
        self.create_endpoint(path, move |item, out| append(PayloadKind::Text, format(item).as_ref().as_bytes(), out))
    }

    /// A sink that sends the bytes that `format` makes of each item: as a binary message, or in base64 over SSE.
    pub fn binary<T, B: AsRef<[u8]>>(
        &self,
        path: &str,
        format: impl Fn(&T) -> B + Send + Sync + 'static,
    ) -> Endpoint<T> {
        self.create_endpoint(path, move |item, out| append(PayloadKind::Binary, format(item).as_ref(), out))
    }

    /// A sink whose `format` chooses text or binary for each item, or fails its tuple.
    pub fn messages<T>(
        &self,
        path: &str,
        format: impl Fn(&T) -> Outcome<Message> + Send + Sync + 'static,
    ) -> Endpoint<T> {
        self.create_endpoint(path, move |item, out| match format(item)? {
            Message::Text(text) => append(PayloadKind::Text, text.as_bytes(), out),
            Message::Binary(bytes) => append(PayloadKind::Binary, &bytes, out),
        })
    }

    /// A spout of the messages that WebSocket clients send on `path`, which may have a sink too.
    pub fn incoming(&self, path: &str) -> Incoming {
        Incoming::new(Lease::new(&self.shared, path, Role::Spout))
    }

    /// Serves `page`, a [`Page`] or a [`Response`], at `path`. It replaces any earlier page or health check there.
    ///
    /// Pages may be added while the job runs. A `path` that is malformed, or is that of a feed or a query, fails the
    /// job's start; after the start, the error is logged.
    pub fn page(&self, path: &str, page: impl Into<Response>) {
        let response = page.into();
        self.page_with(path, move |_| response.clone());
    }

    /// Like [`page`](Self::page), but applies no authorization rule. Use it for the HTML and scripts that a browser
    /// must load before it can send a token.
    pub fn public_page(&self, path: &str, page: impl Into<Response>) {
        let reply = Reply::from(page.into());
        self.add_page(path, true, move |_, responder| responder.send(reply.clone()));
    }

    /// Serves what `page` returns for each request. `path` can have [parameters](Request::param).
    ///
    /// It runs on the port's event loop, so it must not block. If it panics, the client gets 500.
    pub fn page_with<R: Into<Response>>(&self, path: &str, page: impl Fn(&Request<'_>) -> R + Send + Sync + 'static) {
        self.add_page(path, false, move |request, responder| {
            let response = run_hook("a page", || page(request).into());
            responder.send(response.map_or_else(|| Reply::text(500, "the page failed"), Reply::from));
        });
    }

    /// Adds a page whose `handler` may reply from any thread. If `is_public`, no authorization rule applies.
    pub(crate) fn add_page(
        &self,
        path: &str,
        is_public: bool,
        handler: impl Fn(&Request<'_>, Responder) + Send + Sync + 'static,
    ) {
        let state = &self.shared.state;
        let auth = (!is_public).then(|| Arc::clone(&state.page_auth));
        state.resources.insert(path, Resource::Handler { auth, is_page: true, handle: Arc::new(handler) });
    }

    /// The bound address, with the real port.
    pub fn local_addr(&self) -> SocketAddr {
        self.shared.port.address
    }

    /// The `http://` or `https://` address of an event stream or a page.
    pub fn url(&self, path: &str) -> String {
        self.shared.format_url("http", path)
    }

    /// The `ws://` or `wss://` address of a path.
    pub fn websocket_url(&self, path: &str) -> String {
        self.shared.format_url("ws", path)
    }

    /// Returns the current counters. They stay readable after the job has ended.
    pub fn stats(&self) -> Stats {
        self.shared.read_stats()
    }
}

fn append(kind: PayloadKind, bytes: &[u8], out: &mut Vec<u8>) -> Outcome<PayloadKind> {
    out.extend_from_slice(bytes);
    Ok(kind)
}

impl fmt::Debug for HttpSink {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "HttpSink({})", self.url("/"))
    }
}
