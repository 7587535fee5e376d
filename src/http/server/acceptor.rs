//! Accepts clients up to a connection limit, and recovers when the process runs out of file descriptors.

use std::collections::VecDeque;
use std::io::{self, Read, Write};
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use mio::net::{TcpListener, TcpStream};
use mio::{Interest, Registry, Token};
use rustix::io::Errno;
use socket2::{SockRef, Socket};

use super::event_source::is_event_stream_request;
use super::handle::ServerHandle;
use crate::http::port::Port;
use crate::http::reply::{Reply, ReplyOptions, ReplyWriter};
use crate::http::request::{Peer, Request};
use crate::http::stream::Stream;

/// The most consecutive accepts before established connections are served.
const MAX_ACCEPT_BURST: usize = 128;
/// The pause after an accept error that closing the spare descriptor did not resolve.
const ERROR_BACKOFF: Duration = Duration::from_millis(50);
/// How long a refused client has to send its request, which decides how it is refused.
const REFUSAL_DELAY: Duration = Duration::from_millis(50);
/// The most refused clients that wait for that delay. Further ones are refused at once.
const MAX_DELAYED_REFUSALS: usize = 64;

/// The listening socket of a port. Dropping it frees the port.
#[derive(Debug)]
pub(super) struct Acceptor {
    socket: TcpListener,
    port: Port,
    /// The server's handle, whose counters record the clients refused for a lack of connections or descriptors.
    handle: Arc<ServerHandle>,
    /// Closed briefly when descriptors run out, so that a waiting client can be accepted and sent 503.
    spare_descriptor: Option<Socket>,
    /// When [`accept`](Self::accept) must be called again. Set it to now at each readiness event.
    pub(super) deadline: Option<Instant>,
    burst_count: usize,
    /// Refused clients, each with the time at which it is answered, oldest first.
    delayed_refusals: VecDeque<(Instant, TcpStream)>,
}

impl Acceptor {
    /// Registers the socket of `port` under `token`. Returns `None` if it has no socket.
    pub(super) fn new(
        mut port: Port,
        handle: Arc<ServerHandle>,
        registry: &Registry,
        token: Token,
    ) -> io::Result<Option<Self>> {
        let Some(mut socket) = port.socket.take() else { return Ok(None) };
        registry.register(&mut socket, token, Interest::READABLE)?;
        let spare_descriptor = duplicate_descriptor(&socket);
        Ok(Some(Self {
            socket,
            port,
            handle,
            spare_descriptor,
            deadline: None,
            burst_count: 0,
            delayed_refusals: VecDeque::new(),
        }))
    }

    /// Accepts the next client. If `is_full` or no descriptor is free, calls `close_idle_connection`, and refuses the
    /// client if that returns false.
    ///
    /// Call it in every iteration until it returns `None`; it makes no system call when no client is waiting.
    pub(super) fn accept(
        &mut self,
        is_full: bool,
        now: Instant,
        mut close_idle_connection: impl FnMut() -> bool,
    ) -> Option<Stream> {
        while self.deadline? <= now {
            self.burst_count += 1;
            if self.burst_count > MAX_ACCEPT_BURST {
                self.burst_count = 0;
                break;
            }
            match self.socket.accept() {
                Ok((socket, _)) if (is_full || !self.has_free_descriptor()) && !close_idle_connection() => {
                    self.refuse(socket, now)
                }
                Ok((socket, peer)) => match self.create_stream(socket, peer, now) {
                    Ok(stream) => return Some(stream),
                    Err(error) => log::debug!("{}: dropped {peer}: {error}", self.port.owner),
                },
                Err(error) if is_out_of_descriptors(&error) && close_idle_connection() => {}
                Err(error) => self.handle_accept_error(&error, now),
            }
        }
        None
    }

    /// Returns whether a descriptor is still free. A client must not keep the last one, which may be the spare
    /// descriptor that another port needs to refuse its clients.
    fn has_free_descriptor(&mut self) -> bool {
        self.spare_descriptor = self.spare_descriptor.take().or_else(|| duplicate_descriptor(&self.socket));
        duplicate_descriptor(&self.socket).is_some()
    }

    #[cfg_attr(not(feature = "tls"), expect(unused_variables))]
    fn create_stream(&self, socket: TcpStream, peer: SocketAddr, now: Instant) -> io::Result<Stream> {
        socket.set_nodelay(true)?;
        let stream = Stream::new(socket, SocketAddr::new(peer.ip().to_canonical(), peer.port()));
        #[cfg(feature = "tls")]
        if let Some(tls) = &self.port.tls {
            return stream.with_tls(tls.get_config(now));
        }
        Ok(stream)
    }

    fn handle_accept_error(&mut self, error: &io::Error, now: Instant) {
        match error.kind() {
            io::ErrorKind::WouldBlock => self.pause_accepting(now),
            io::ErrorKind::Interrupted | io::ErrorKind::ConnectionAborted => {}
            _ => {
                let had_spare = self.spare_descriptor.take().is_some();
                match self.socket.accept() {
                    Ok((socket, _)) => {
                        self.count_refusal();
                        self.send_refusal(socket);
                    }
                    Err(error) if error.kind() == io::ErrorKind::WouldBlock => self.pause_accepting(now),
                    Err(_) => {
                        log::warn!("{}: cannot accept clients for now: {error}", self.port.owner);
                        self.deadline = Some(now + ERROR_BACKOFF);
                    }
                }
                self.spare_descriptor = had_spare.then(|| duplicate_descriptor(&self.socket)).flatten();
            }
        }
    }

    /// Sends the delayed refusals that are due, and sets the deadline for the next. No client is waiting to be accepted.
    fn pause_accepting(&mut self, now: Instant) {
        let due_count = self.delayed_refusals.partition_point(|(due_at, _)| *due_at <= now);
        let waiting = self.delayed_refusals.split_off(due_count);
        for (_, socket) in std::mem::replace(&mut self.delayed_refusals, waiting) {
            self.send_refusal(socket);
        }
        (self.deadline, self.burst_count) = (self.delayed_refusals.front().map(|(due_at, _)| *due_at), 0);
    }

    /// Refuses a client, after [`REFUSAL_DELAY`] if it can keep its descriptor until then.
    fn refuse(&mut self, socket: TcpStream, now: Instant) {
        self.count_refusal();
        if !self.port.is_secure() && self.delayed_refusals.len() < MAX_DELAYED_REFUSALS && self.has_free_descriptor() {
            self.delayed_refusals.push_back((now + REFUSAL_DELAY, socket));
        } else {
            self.send_refusal(socket);
        }
    }

    fn count_refusal(&self) {
        let count = self.handle.counters.refused_connections.fetch_add(1, Relaxed) + 1;
        if count.is_power_of_two() {
            log::warn!("{}: out of connections or descriptors; {count} clients refused so far", self.port.owner);
        }
    }

    /// Closes `socket`, after a best-effort 503 unless the port is TLS or the client has asked for an event stream.
    fn send_refusal(&self, mut socket: TcpStream) {
        if self.port.is_secure() {
            return;
        }
        // Closing a socket that has unread input sends a reset, which can discard the reply.
        let mut head = [0; 4096];
        let head_len = socket.read(&mut head).unwrap_or(0);
        if !is_event_stream_request(&Request::new(&head[..head_len], &[], &Peer::new(self.port.address))) {
            let mut bytes = Vec::new();
            ReplyWriter::default().write(&Reply::unavailable("too many connections"), ReplyOptions::CLOSE, &mut bytes);
            let _ = socket.write(&bytes);
        }
    }
}

fn duplicate_descriptor(socket: &TcpListener) -> Option<Socket> {
    SockRef::from(socket).try_clone().ok()
}

fn is_out_of_descriptors(error: &io::Error) -> bool {
    matches!(Errno::from_io_error(error), Some(Errno::MFILE | Errno::NFILE))
}
