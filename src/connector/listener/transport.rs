//! The transport that carries request batches from the event loop to a worker. Only this file uses tiny_http.
//!
//! Each worker has a tiny_http server on a private Unix socket, whose only client is the event loop. A batch is one
//! HTTP request. It gets no HTTP response: replies go through the reply queue, and a response would cost two wake-ups.
//!
//! The code relies on two undocumented behaviours of tiny_http, which is why its version is pinned: the accept thread
//! exits at its first error, and `Request::into_writer` suppresses the automatic response.

use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::sync::{Arc, Weak};
use std::task::{Wake, Waker};
use std::time::{Duration, Instant};

use tiny_http::{Method, Server};

const HANDSHAKE_REQUEST: &[u8] = b"GET / HTTP/1.1\r\n\r\n";
/// The request that makes [`BatchTransport::receive`] return [`TransportEvent::Shutdown`].
pub(super) const SHUTDOWN_REQUEST: &[u8] = b"DELETE / HTTP/1.1\r\nConnection: close\r\n\r\n";
/// The timeout of each blocking socket operation while a worker starts or stops.
pub(super) const TRANSPORT_TIMEOUT: Duration = Duration::from_secs(10);

pub(super) enum TransportEvent<'a> {
    /// The body of a batch.
    Batch(&'a [u8]),
    /// The deadline has passed, or the waker was woken.
    Interrupted,
    Shutdown,
}

/// A worker's blocking source of request batches.
pub(super) trait BatchTransport: Sized {
    /// Creates the worker's end, and the non-blocking socket to which the event loop writes.
    ///
    /// Call it on the worker's thread after pinning, because the threads that it spawns inherit the core.
    fn connect() -> io::Result<(Self, UnixStream)>;

    /// Returns a waker that interrupts [`receive`](Self::receive).
    fn create_waker(&self) -> Waker;

    /// Blocks until the next event, or until `deadline`.
    fn receive(&mut self, deadline: Option<Instant>) -> io::Result<TransportEvent<'_>>;
}

pub(super) struct TinyHttpTransport {
    server: Arc<Server>,
    buffer: Vec<u8>,
}

impl BatchTransport for TinyHttpTransport {
    fn connect() -> io::Result<(Self, UnixStream)> {
        // A socket's path is limited to about 100 bytes, which TMPDIR can exceed.
        let (server, socket) =
            start_server(&std::env::temp_dir()).or_else(|error| start_server(Path::new("/tmp")).map_err(|_| error))?;
        Ok((Self { server: Arc::new(server), buffer: Vec::new() }, socket))
    }

    fn create_waker(&self) -> Waker {
        Arc::new(ServerWaker(Arc::downgrade(&self.server))).into()
    }

    fn receive(&mut self, deadline: Option<Instant>) -> io::Result<TransportEvent<'_>> {
        // An error only means that `unblock` interrupted the wait.
        let request = match deadline {
            None => self.server.recv().ok(),
            Some(deadline) => {
                let timeout = deadline.saturating_duration_since(Instant::now()) + Duration::from_millis(1);
                self.server.recv_timeout(timeout).ok().flatten()
            }
        };
        let Some(mut request) = request else { return Ok(TransportEvent::Interrupted) };
        let (is_shutdown, length) = (*request.method() == Method::Delete, request.body_length().unwrap_or(0));
        self.buffer.resize(length.max(self.buffer.len()), 0);
        request.as_reader().read_exact(&mut self.buffer[..length])?;
        drop_without_response(request);
        Ok(if is_shutdown { TransportEvent::Shutdown } else { TransportEvent::Batch(&self.buffer[..length]) })
    }
}

/// Starts a server and connects to it. The socket file is then removed, so that no other client can connect.
fn start_server(parent_directory: &Path) -> io::Result<(Server, UnixStream)> {
    let permissions = std::fs::Permissions::from_mode(0o700);
    let directory =
        tempfile::Builder::new().prefix("spoutline-").permissions(permissions).tempdir_in(parent_directory)?;
    let path = directory.path().join(format!("{:08x}", crate::base::random::create_rng().u32(..)));
    let listener = UnixListener::bind(&path)?;
    let mut socket = UnixStream::connect(&path)?;
    let server = Server::from_listener(listener.try_clone()?, None).map_err(io::Error::other)?;
    socket.write_all(HANDSHAKE_REQUEST)?;
    drop_without_response(server.recv_timeout(TRANSPORT_TIMEOUT)?.ok_or(ErrorKind::TimedOut)?);
    socket.set_nonblocking(true)?;
    // Make the next `accept` fail with `WouldBlock`, which ends tiny_http's accept thread and its idle pool threads.
    listener.set_nonblocking(true)?;
    UnixStream::connect(&path)?;
    Ok((server, socket))
}

/// Drops `request` without a response. A plain `drop` would make tiny_http send a 500.
fn drop_without_response(request: tiny_http::Request) {
    drop(request.into_writer());
}

struct ServerWaker(Weak<Server>);

impl Wake for ServerWaker {
    fn wake(self: Arc<Self>) {
        if let Some(server) = self.0.upgrade() {
            server.unblock();
        }
    }
}
