//! The interface between the server and the application that it serves.

use std::io;
use std::sync::Arc;
use std::time::Instant;

use bytes::Bytes;
use mio::event::Event;
use mio::{Registry, Token};

use super::handle::ServerHandle;
use super::line_upload::UploadLimits;
use crate::http::head::Head;
use crate::http::origins::Cors;
use crate::http::reader::RequestReader;
use crate::http::reply::Reply;
use crate::http::reply_queue::{ReplyQueue, RequestId, Responder};
use crate::http::request::{Peer, Request};
use crate::http::stream::Stream;
use crate::sync::buffer_pool::BufferPool;

/// What the server does with a request.
#[derive(Debug)]
pub(crate) enum Action<U> {
    Respond(Reply),
    /// Wait until a reply for the request's [`RequestId`] is pushed to the server's reply queue.
    Defer,
    /// Pass the connection to [`Handler::upgrade`], with this response head, once all earlier replies are written.
    Upgrade(Reply, U),
    /// Move the connection to this server, which routes the request again, once all earlier replies are written. Unless
    /// it is upgraded there, the connection closes after that request.
    Transfer(Arc<ServerHandle>),
    /// Close the connection without a reply to this request.
    #[cfg_attr(not(feature = "pubsub-emulator"), expect(dead_code))]
    Disconnect,
}

/// A request whose body has been read, borrowed from its connection's buffer.
pub(crate) struct CompleteRequest<'a> {
    pub(crate) id: RequestId,
    pub(crate) head: &'a Head,
    /// The start of the current iteration of the event loop.
    pub(crate) now: Instant,
    pub(super) reader: &'a mut RequestReader,
    pub(super) peer: &'a Peer,
    pub(super) buffer_pool: &'a BufferPool<Vec<u8>>,
    pub(super) replies: &'a Arc<ReplyQueue>,
}

impl CompleteRequest<'_> {
    pub(crate) fn view(&self) -> Request<'_> {
        self.reader.get_request(self.peer)
    }

    /// Creates the request's one responder. The handler must then return [`Action::Defer`].
    pub(crate) fn create_responder(&self) -> Responder {
        Responder::new(self.id, Arc::clone(self.replies))
    }

    /// Returns the body without copying it. The server reuses the buffer after the body is dropped.
    pub(crate) fn into_body(self) -> Bytes {
        self.reader.take_body(self.buffer_pool)
    }
}

/// A connection that the server no longer reads or writes. It can be moved to another thread.
#[derive(Debug)]
pub(crate) struct UpgradedConnection {
    /// Still registered with the server's poll. Register it again under [`get_upgraded_token`].
    pub(crate) stream: Stream,
    /// The serialized response head, which the handler must write first.
    pub(crate) response_head: Vec<u8>,
    /// The bytes that the client sent after the request.
    pub(crate) unread_bytes: Vec<u8>,
}

/// Returns the token whose events go to [`Handler::on_upgraded_event`] with `key`, which must be a small index.
///
/// The server's own connections have the even tokens.
pub(crate) fn get_upgraded_token(key: usize) -> Token {
    Token(2 * key + 1)
}

/// The application of a server. Every method runs on the event loop's thread and must not block.
///
/// One iteration of the loop calls [`prepare_poll`](Self::prepare_poll), polls, calls
/// [`begin_iteration`](Self::begin_iteration), reads requests, calls [`flush`](Self::flush), writes replies, and calls
/// [`end_iteration`](Self::end_iteration). An error from any of these ends the server.
pub(crate) trait Handler {
    /// The result of routing, which is kept while the body is read.
    type Route: Clone;
    /// The data that [`Action::Upgrade`] passes to [`upgrade`](Self::upgrade).
    type Upgrade;

    /// Routes a request by its head, after the `Host` and `Origin` checks.
    ///
    /// An error is sent as the reply. If the body is still incomplete, the connection then closes.
    fn route(&mut self, request: &Request<'_>, cors: &Cors) -> Result<Self::Route, Reply>;

    /// Returns `Some` if `route` is a streaming request. [`handle`](Self::handle) then gets each piece of its body as a
    /// request with the same head, and must respond or defer.
    fn get_upload_limits(&self, _route: &Self::Route) -> Option<UploadLimits> {
        None
    }

    /// Returns a limit below `max_pipelined_requests`, if the reply to `route` can be much larger than its request. The
    /// buffer budget does not count replies.
    fn get_pipeline_limit(&self, _route: &Self::Route) -> Option<usize> {
        None
    }

    /// Handles a complete request. The server adds the CORS headers to its reply.
    fn handle(&mut self, route: Self::Route, request: CompleteRequest<'_>) -> Action<Self::Upgrade>;

    // Deferred requests.

    /// Called when the server takes the reply to a deferred request from the queue.
    fn on_reply(&mut self, _request_id: RequestId, _reply: &Reply, _now: Instant) {}

    /// Called when a client with deferred requests has closed its sending side. They still need replies.
    fn on_hang_up(&mut self, _connection_key: usize) {}

    // Upgraded connections.

    /// Takes ownership of a connection.
    fn upgrade(&mut self, _upgrade: Self::Upgrade, _connection: UpgradedConnection, _registry: &Registry) {}

    /// Returns the number of upgraded connections that are open. They count towards `max_connections`.
    fn count_upgraded_connections(&self) -> usize {
        0
    }

    /// Handles a readiness event. Returns true if the connection is closing and needs
    /// [`serve_closing`](Self::serve_closing).
    fn on_upgraded_event(&mut self, _key: usize, _event: &Event) -> bool {
        false
    }

    /// Does the I/O of an upgraded connection that is closing. It runs in the time slice of the handshake queue.
    fn serve_closing(&mut self, _key: usize) {}

    // The event loop.

    /// Returns true if the next poll must not block.
    fn has_work(&self) -> bool {
        false
    }

    /// Called before each poll. Returns the time at which the poll must return even without an event. `may_block` is
    /// false if it will return immediately.
    fn prepare_poll(&mut self, _registry: &Registry, _may_block: bool) -> io::Result<Option<Instant>> {
        Ok(None)
    }

    fn begin_iteration(&mut self, _now: Instant) {}

    /// Dispatches the requests that the poll's events have delivered, so that their replies can go out in this
    /// iteration.
    fn flush(&mut self, _now: Instant) -> io::Result<()> {
        Ok(())
    }

    fn end_iteration(&mut self, _now: Instant, _registry: &Registry) -> io::Result<()> {
        Ok(())
    }

    /// Called once, when the server has been told to stop and has closed its listening socket.
    fn on_stop(&mut self) {}

    /// Called after the last iteration.
    fn on_exit(&mut self) {}
}
