//! The state that all connections of a server share: the handler, the buffer budget and scratch buffers.

use std::sync::Arc;
use std::time::Instant;

use super::budget::BufferBudget;
use super::config::ServerConfig;
use super::handle::ServerHandle;
use super::handler::{Action, CompleteRequest, Handler};
use crate::http::head::Head;
use crate::http::hosts::HostPolicy;
use crate::http::origins::Cors;
use crate::http::port::Port;
use crate::http::reader::RequestReader;
use crate::http::reply::{Reply, ReplyWriter};
use crate::http::reply_queue::RequestId;
use crate::http::request::{Peer, Request};
use crate::sync::buffer_pool::BufferPool;

/// The bytes charged to the budget for a deferred request, in addition to its head and body.
const REQUEST_OVERHEAD_BYTES: usize = 128;
/// The most buffers from [`CompleteRequest::into_body`] that are kept for reuse.
const BUFFER_POOL_CAPACITY: usize = 32;

pub(super) struct ConnectionContext<H> {
    /// The prefix of log messages, such as `listener`.
    pub(super) owner: &'static str,
    pub(super) handler: H,
    pub(super) config: ServerConfig,
    pub(super) handle: Arc<ServerHandle>,
    pub(super) budget: BufferBudget,
    /// The start of the current iteration of the event loop.
    pub(super) now: Instant,
    /// When the shutdown began. From then on each connection closes after its current request.
    pub(super) stopped_at: Option<Instant>,
    /// Becomes true `stop_read_timeout` after `stopped_at`. From then on a connection closes if a read would block.
    pub(super) is_input_closed: bool,
    pub(super) reply_writer: ReplyWriter,
    pub(super) read_buffer: Box<[u8]>,
    pub(super) write_buffer: Vec<u8>,
    /// The buffer of the last complete request, for reuse by the next request of any connection.
    pub(super) spare_buffer: Vec<u8>,
    buffer_pool: BufferPool<Vec<u8>>,
    hosts: HostPolicy,
    last_serial: u64,
}

impl<H: Handler> ConnectionContext<H> {
    pub(super) fn new(port: &Port, config: ServerConfig, handle: Arc<ServerHandle>, handler: H) -> Self {
        Self {
            owner: port.owner,
            handler,
            budget: BufferBudget::new(config.max_buffered_bytes, config.size_limits.body_bytes),
            config,
            handle,
            now: Instant::now(),
            stopped_at: None,
            is_input_closed: false,
            reply_writer: ReplyWriter::default(),
            read_buffer: vec![0; 64 << 10].into(),
            write_buffer: Vec::new(),
            spare_buffer: Vec::new(),
            buffer_pool: BufferPool::new(BUFFER_POOL_CAPACITY),
            hosts: port.hosts.clone(),
            last_serial: 0,
        }
    }

    /// Returns an empty buffer, which is a reused one if there is any.
    pub(super) fn take_spare_buffer(&mut self) -> Vec<u8> {
        match self.spare_buffer.capacity() {
            0 => self.buffer_pool.take().unwrap_or_default(),
            _ => std::mem::take(&mut self.spare_buffer),
        }
    }

    /// Builds the reply to a request whose remaining bytes will not be read.
    pub(super) fn build_truncation_reply(&self) -> Reply {
        match self.is_input_closed {
            true => Reply::stopping(),
            false => Reply::text(400, "the connection closed in the middle of a request"),
        }
    }

    /// Applies the `Host` and `Origin` checks, and then has the handler route the request.
    pub(super) fn route(&mut self, head: &Head, request: &Request<'_>) -> (Cors, Result<H::Route, Reply>) {
        let Some(origins) = &self.config.origins else {
            return (Cors::default(), self.handler.route(request, &Cors::default()));
        };
        let check_origin = |()| if head.is_from_browser { origins.check(request) } else { Ok(Cors::default()) };
        match self.hosts.check(request).and_then(check_origin) {
            Ok(cors) => {
                let route = self.handler.route(request, &cors);
                (cors, route)
            }
            Err(reply) => (Cors::default(), Err(reply)),
        }
    }

    /// Passes the complete request in `reader` to the handler. Also returns the serial number of its [`RequestId`].
    pub(super) fn dispatch(
        &mut self,
        connection: usize,
        route: H::Route,
        head: &Head,
        reader: &mut RequestReader,
        peer: &Peer,
    ) -> (u64, Action<H::Upgrade>) {
        self.last_serial += 1;
        let bytes = REQUEST_OVERHEAD_BYTES + head.len + reader.get_request(peer).body().len();
        let id = RequestId { connection, serial: self.last_serial, bytes };
        let (buffer_pool, replies) = (&self.buffer_pool, &self.handle.replies);
        let request = CompleteRequest { id, head, now: self.now, reader, peer, buffer_pool, replies };
        let action = self.handler.handle(route, request);
        if matches!(action, Action::Defer) {
            self.budget.update_charge(0, bytes);
        }
        (id.serial, action)
    }
}
