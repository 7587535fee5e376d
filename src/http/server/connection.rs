//! The state machine of one connection: reads its requests, and writes their replies in order.
//!
//! The socket is read only while no reply is pending. This applies backpressure to the client, and bounds the memory
//! of a client that sends without reading. Pipelined requests from one read are still dispatched together.

use std::collections::VecDeque;
use std::io::{self, ErrorKind, Read};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::budget::GUARANTEED_BYTES;
use super::context::ConnectionContext;
use super::event_source::{convert_refusal, is_event_stream_request};
use super::handle::ServerHandle;
use super::handler::{Action, Handler, UpgradedConnection};
use super::line_upload::LineUpload;
use super::transfer_queue::TransferredConnection;
use crate::base::time::deadline_after;
use crate::http::head::Head;
use crate::http::origins::Cors;
use crate::http::reader::{ParseStatus, RequestReader};
use crate::http::reply::{Reply, ReplyOptions};
use crate::http::stream::Stream;

/// The reads, or rounds of pipelined requests, after which a connection yields to the others.
const MAX_STEPS_PER_ITERATION: usize = 8;
/// The minimum upload rate. The request timeout grows by one second each time this many bytes are received.
const MIN_BYTES_PER_SECOND: usize = 64 << 10;
/// The write timeout during a shutdown.
const STOP_WRITE_TIMEOUT: Duration = Duration::from_secs(2);
/// The capacity that the shared write buffer keeps after a large reply.
const MAX_KEPT_WRITE_BYTES: usize = 1 << 20;

/// What a connection is waiting for. Each state has a timeout.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum State {
    /// The TLS handshake and the first byte of the first request.
    Connected,
    /// The first byte of a later request.
    Idle,
    /// The rest of a request.
    Reading,
    /// Capacity in the buffer budget.
    Paused,
    /// The reply to a deferred request.
    AwaitingReply,
    /// The socket to become writable.
    Writing,
    /// The client's FIN. Closing a socket that has unread input sends a reset, which can discard the last reply.
    Lingering,
}

/// What the event loop must do next with a connection. To *drive* one is to call [`Connection::drive`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Next {
    /// Drive it at its next readiness event or reply.
    Wait,
    /// Drive it in the next iteration, because it may have more input.
    Yield,
    /// Drive it when the buffer budget has capacity.
    Pause,
    /// Remove it and call [`Connection::upgrade`].
    Upgrade,
    /// Remove it and call [`Connection::transfer`].
    Transfer,
    Close,
}

/// A reply that has not been written yet.
#[derive(Debug)]
struct PendingReply {
    /// The serial number of the request's id, or 0 if the handler never saw the request.
    serial: u64,
    options: ReplyOptions,
    cors: Cors,
    /// `None` while the request is deferred.
    reply: Option<Reply>,
}

pub(super) struct Connection<H: Handler> {
    pub(super) stream: Stream,
    /// Whether the event loop has this connection in `scheduled_keys`, after [`Next::Yield`].
    pub(super) is_scheduled: bool,
    /// Whether the event loop has this connection in `paused_keys`, after [`Next::Pause`].
    pub(super) is_in_paused_queue: bool,
    /// When the first byte of the current request arrived.
    pub(super) request_started_at: Instant,
    pub(super) key: usize,
    pub(super) reader: RequestReader,
    /// The bytes of `reader` that are charged to the budget.
    charged_bytes: usize,
    /// The result of routing the current request, from its head until its body is complete.
    pub(super) routed: Option<(Cors, Result<H::Route, Reply>)>,
    must_send_continue: bool,
    pending_replies: VecDeque<PendingReply>,
    /// Whether the last request reached its route's pipelining limit. The next waits until every reply is written.
    is_pipeline_full: bool,
    /// The response head and handler data of a protocol upgrade, which starts once `pending_replies` is empty.
    pending_upgrade: Option<Box<(Reply, H::Upgrade)>>,
    /// The server that takes the connection once `pending_replies` is empty, and the result of the origin check.
    pending_transfer: Option<Box<(Arc<ServerHandle>, Cors)>>,
    /// Whether another server has transferred the connection to this one, for one request.
    is_adopted: bool,
    /// Set from the head of a streaming request until its reply is queued.
    pub(super) upload: Option<Box<LineUpload>>,
    /// No further request will be read.
    is_closing: bool,
    pub(super) state: State,
    pub(super) state_entered_at: Instant,
    /// When the current upload counts as stalled. Each read postpones this by its size over [`MIN_BYTES_PER_SECOND`],
    /// to at most `ServerConfig::get_stall_timeout` after that read.
    stalls_at: Instant,
}

impl<H: Handler> Connection<H> {
    pub(super) fn new(stream: Stream, key: usize, now: Instant) -> Self {
        Self {
            stream,
            is_scheduled: false,
            is_in_paused_queue: false,
            request_started_at: now,
            key,
            reader: RequestReader::default(),
            charged_bytes: 0,
            routed: None,
            must_send_continue: false,
            pending_replies: VecDeque::new(),
            is_pipeline_full: false,
            pending_upgrade: None,
            pending_transfer: None,
            is_adopted: false,
            upload: None,
            is_closing: false,
            state: State::Connected,
            state_entered_at: now,
            stalls_at: now,
        }
    }

    /// Creates a connection from one that another server has transferred, and routes its request. If `is_full`, the
    /// request gets 503.
    pub(super) fn adopt(
        TransferredConnection { stream, reader, cors }: TransferredConnection,
        key: usize,
        is_full: bool,
        context: &mut ConnectionContext<H>,
    ) -> Self {
        let route = match is_full {
            true => Err(Reply::unavailable("too many connections")),
            false => context.handler.route(&reader.get_request(stream.peer()), &cors),
        };
        Self { reader, routed: Some((cors, route)), is_adopted: true, ..Self::new(stream, key, context.now) }
    }

    /// Stores the reply to the deferred request `serial`. Returns whether it is the next one to write.
    pub(super) fn set_reply(&mut self, serial: u64, reply: Reply) -> bool {
        if let Some(piece) = self.upload.as_mut().and_then(|upload| upload.pending.as_mut())
            && piece.serial == serial
        {
            piece.reply = Some(reply);
            return true;
        }
        let Some(index) = self.pending_replies.iter().position(|pending| pending.serial == serial) else {
            return false;
        };
        self.pending_replies[index].reply.get_or_insert(reply);
        index == 0
    }

    /// Reads, dispatches and writes until the connection has to wait.
    pub(super) fn drive(&mut self, context: &mut ConnectionContext<H>) -> Next {
        let next = self.advance(context).unwrap_or_else(|error| {
            log::debug!("{}: dropped {}: {error}", context.owner, self.stream.peer().address);
            Next::Close
        });
        if next == Next::Close {
            self.stop_reading(context);
        }
        self.reader.shrink_buffer();
        self.update_charge(context);
        self.report_hang_up(context);
        next
    }

    /// Calls [`Handler::on_hang_up`] if the client has closed its side while a reply is pending.
    pub(super) fn report_hang_up(&self, context: &mut ConnectionContext<H>) {
        if self.stream.has_hung_up() && !self.pending_replies.is_empty() {
            context.handler.on_hang_up(self.key);
        }
    }

    /// Returns whether the client has not started its first request yet, or has closed its side.
    pub(super) fn is_opening_or_closing(&self) -> bool {
        self.state == State::Connected || self.stream.has_hung_up()
    }

    /// Returns whether the connection buffers more than [`GUARANTEED_BYTES`] of an upload that has stalled.
    pub(super) fn has_stalled_upload(&self, now: Instant) -> bool {
        self.state == State::Reading && self.charged_bytes > GUARANTEED_BYTES && self.stalls_at < now
    }

    /// Returns when the connection began to wait for its next request, if it is waiting for one.
    pub(super) fn get_idle_start(&self) -> Option<Instant> {
        (self.state == State::Idle && !self.is_scheduled).then_some(self.state_entered_at)
    }

    pub(super) fn is_paused(&self) -> bool {
        self.state == State::Paused
    }

    /// Returns when the current state times out.
    pub(super) fn get_deadline(&self, context: &ConnectionContext<H>) -> Instant {
        let config = &context.config;
        if let Some(upload) = self.upload.as_ref().filter(|_| self.state == State::Reading) {
            let deadline = deadline_after(upload.progressed_at, config.idle_timeout);
            return upload.limits.expires_at.map_or(deadline, |expires_at| expires_at.min(deadline));
        }
        let timeout = match self.state {
            State::Connected => config.request_timeout,
            State::Idle => config.idle_timeout,
            State::Reading => {
                let extension = Duration::from_secs((self.charged_bytes / MIN_BYTES_PER_SECOND) as u64);
                config.request_timeout.saturating_add(extension)
            }
            State::Paused => config.budget_timeout,
            State::AwaitingReply => config.reply_timeout,
            State::Writing => match context.stopped_at {
                Some(stopped_at) => return stopped_at.max(self.state_entered_at) + STOP_WRITE_TIMEOUT,
                None => config.write_timeout,
            },
            State::Lingering => config.linger_timeout,
        };
        deadline_after(self.state_entered_at, timeout)
    }

    /// Handles the timeout of the current state.
    pub(super) fn expire(&mut self, context: &mut ConnectionContext<H>) -> Next {
        let expires_at = self.upload.as_ref().and_then(|upload| upload.limits.expires_at);
        match self.state {
            // `advance_upload` sends the reply.
            State::Reading if expires_at.is_some_and(|expires_at| expires_at <= context.now) => {}
            State::Reading => self.reject(Reply::text(408, "the request did not arrive in time"), context),
            State::Paused => self.reject(Reply::overloaded(), context),
            State::AwaitingReply => {
                let piece = self.upload.as_mut().and_then(|upload| upload.pending.as_mut());
                let replies = self.pending_replies.iter_mut().map(|pending| &mut pending.reply);
                for reply in replies.chain(piece.map(|piece| &mut piece.reply)) {
                    reply.get_or_insert_with(|| Reply::text(504, "the job timed out; the outcome is unknown"));
                }
            }
            State::Connected | State::Idle | State::Writing | State::Lingering => {
                self.stream.shutdown();
                self.stop_reading(context);
                return Next::Close;
            }
        }
        self.drive(context)
    }

    /// Passes the socket to the handler, after [`Next::Upgrade`].
    pub(super) fn upgrade(mut self, context: &mut ConnectionContext<H>, registry: &mio::Registry) {
        let unread_bytes = std::mem::take(&mut self.reader).into_unread_bytes();
        self.stop_reading(context);
        let Some((head, upgrade)) = self.pending_upgrade.map(|pending| *pending) else { return };
        let mut response_head = Vec::new();
        context.reply_writer.write_head(&head, &mut response_head);
        context.handler.upgrade(
            upgrade,
            UpgradedConnection { stream: self.stream, response_head, unread_bytes },
            registry,
        );
    }

    /// Passes the socket and the current request to another server, after [`Next::Transfer`].
    pub(super) fn transfer(mut self, context: &mut ConnectionContext<H>, registry: &mio::Registry) {
        let reader = std::mem::take(&mut self.reader);
        self.stop_reading(context);
        let Some((server, cors)) = self.pending_transfer.map(|pending| *pending) else { return };
        if self.stream.deregister(registry).is_ok() {
            server.transfers.push(TransferredConnection { stream: self.stream, reader, cors });
            server.notify();
        }
    }

    fn advance(&mut self, context: &mut ConnectionContext<H>) -> io::Result<Next> {
        let mut step_count = 0;
        loop {
            self.stream.try_flush()?;
            self.parse_requests(context);
            let has_written = self.write_replies(context)?;
            if self.stream.has_unsent() {
                return Ok(self.enter_state(State::Writing, context));
            } else if !self.pending_replies.is_empty() {
                return Ok(self.enter_state(State::AwaitingReply, context));
            } else if self.is_closing {
                return self.linger(context);
            } else if self.pending_upgrade.is_some() {
                return Ok(Next::Upgrade);
            } else if self.pending_transfer.is_some() {
                return Ok(Next::Transfer);
            } else if has_written && !self.reader.is_empty() {
                step_count += 1;
                if step_count > MAX_STEPS_PER_ITERATION {
                    return Ok(Next::Yield);
                }
                continue;
            } else if std::mem::take(&mut self.must_send_continue) {
                self.stream.send(Reply::CONTINUE)?;
                continue;
            } else if self.upload.is_some() {
                match self.advance_upload(context)? {
                    Some(next) => return Ok(next),
                    None => continue,
                }
            }
            let read_limit = self.get_read_limit(context);
            if read_limit == 0 && !context.is_input_closed {
                self.enter_state(State::Paused, context);
                return Ok(Next::Pause);
            }
            if !self.reader.is_empty() {
                self.enter_state(State::Reading, context);
            } else if self.state != State::Connected {
                self.enter_state(State::Idle, context);
            }
            step_count += 1;
            if step_count > MAX_STEPS_PER_ITERATION {
                return Ok(Next::Yield);
            }
            match self.stream.read(&mut context.read_buffer[..read_limit]) {
                Ok(byte_count @ 1..) => self.buffer_input(byte_count, context),
                Err(error) if error.kind() != ErrorKind::WouldBlock => return Err(error),
                Err(_) if !context.is_input_closed => return Ok(Next::Wait),
                _ if self.reader.is_empty() => {
                    self.stream.shutdown();
                    return Ok(Next::Close);
                }
                _ => self.reject(context.build_truncation_reply(), context),
            }
        }
    }

    /// Charges the buffered bytes to the budget, and returns how many more may be read now.
    pub(super) fn get_read_limit(&mut self, context: &mut ConnectionContext<H>) -> usize {
        self.update_charge(context);
        context.budget.get_read_limit(self.key, self.charged_bytes).min(context.read_buffer.len())
    }

    /// Appends the first `byte_count` bytes of the context's read buffer to the reader.
    pub(super) fn buffer_input(&mut self, byte_count: usize, context: &mut ConnectionContext<H>) {
        if self.reader.is_empty() {
            self.request_started_at = context.now;
        }
        self.reader.reuse_buffer(|| context.take_spare_buffer());
        self.reader.push(&context.read_buffer[..byte_count]);
        if self.state == State::Reading {
            let extension = Duration::from_secs_f64(byte_count as f64 / MIN_BYTES_PER_SECOND as f64);
            self.stalls_at =
                (self.stalls_at + extension).min(deadline_after(context.now, context.config.get_stall_timeout()));
        }
    }

    /// Routes and dispatches the requests in the reader.
    fn parse_requests(&mut self, context: &mut ConnectionContext<H>) {
        while !self.is_closing
            && !self.reader.is_empty()
            && self.pending_replies.len() < context.config.max_pipelined_requests
            && (!self.is_pipeline_full || self.pending_replies.is_empty())
            && self.pending_upgrade.is_none()
            && self.pending_transfer.is_none()
            && self.upload.is_none()
            && !self.stream.has_unsent()
        {
            match self.reader.parse(context.config.size_limits) {
                Ok(ParseStatus::Head(head)) => {
                    let (cors, route) = context.route(&head, &self.reader.get_request(self.stream.peer()));
                    if let Some(limits) = route.as_ref().ok().and_then(|route| context.handler.get_upload_limits(route))
                    {
                        self.upload = Some(Box::new(LineUpload::new(limits, context.now)));
                    }
                    self.routed = Some((cors, route));
                    self.must_send_continue = head.expects_continue;
                }
                Ok(ParseStatus::Complete(head)) => self.dispatch(&head, context),
                // Routing has rejected the request, so send that reply without waiting for the body.
                Ok(ParseStatus::Partial) if matches!(self.routed, Some((_, Err(_)))) => {
                    self.reject(Reply::new(400), context);
                }
                Ok(ParseStatus::Partial) => break,
                Err(reply) => self.reject(reply, context),
            }
        }
    }

    fn dispatch(&mut self, head: &Head, context: &mut ConnectionContext<H>) {
        let Some((cors, route)) = self.routed.take() else { unreachable!("a head is routed before its body") };
        let pipeline_limit = route.as_ref().ok().and_then(|route| context.handler.get_pipeline_limit(route));
        self.is_pipeline_full = pipeline_limit.is_some_and(|limit| self.pending_replies.len() + 1 >= limit);
        let (serial, mut action) = match route {
            Ok(route) => context.dispatch(self.key, route, head, &mut self.reader, self.stream.peer()),
            Err(reply) => (0, Action::Respond(reply)),
        };
        if let Action::Respond(reply) = &mut action
            && reply.status() == 503
            && is_event_stream_request(&self.reader.get_request(self.stream.peer()))
        {
            *reply = convert_refusal(reply);
        }
        if !matches!(action, Action::Transfer(_)) {
            self.finish_request(context);
        }
        let reply = match action {
            Action::Respond(reply) => Some(reply),
            Action::Defer => None,
            // Refuse the upgrade: the handler would assign data to the connection, and then see it close at once.
            Action::Upgrade(..) if self.stream.has_hung_up() => {
                return self.reject(Reply::text(400, "a stream needs a connection that is not half-closed"), context);
            }
            Action::Upgrade(head, upgrade) => {
                return self.pending_upgrade = Some(Box::new((cors.apply(head), upgrade)));
            }
            Action::Transfer(server) => return self.pending_transfer = Some(Box::new((server, cors))),
            Action::Disconnect => return self.stop_reading(context),
        };
        self.queue_reply(serial, head, cors, reply, context);
    }

    /// Removes the current request, which must be complete, from the reader.
    #[inline]
    pub(super) fn finish_request(&mut self, context: &mut ConnectionContext<H>) {
        self.must_send_continue = false;
        self.reader.finish(&mut context.spare_buffer);
        context.budget.release_priority(self.key);
    }

    /// Queues the reply to the finished request of `head`. `reply` is `None` if the request `serial` is deferred.
    #[inline]
    pub(super) fn queue_reply(
        &mut self,
        serial: u64,
        head: &Head,
        cors: Cors,
        reply: Option<Reply>,
        context: &mut ConnectionContext<H>,
    ) {
        self.push_pending(PendingReply { serial, options: head.reply_options, cors, reply });
        if !head.reply_options.keep_alive || context.stopped_at.is_some() || self.is_adopted {
            self.stop_reading(context);
        }
    }

    /// Queues `reply` as the connection's last. An error from routing the current request takes precedence over it.
    pub(super) fn reject(&mut self, reply: Reply, context: &mut ConnectionContext<H>) {
        let reply = match self.upload.take() {
            Some(upload) => upload.build_error_reply(reply),
            None => reply,
        };
        let (cors, reply) = match self.routed.take() {
            Some((cors, route)) => (cors, route.err().unwrap_or(reply)),
            None => (Cors::default(), reply),
        };
        let options = self.reader.get_head().map_or(ReplyOptions::CLOSE, |head| head.reply_options);
        let options = ReplyOptions { keep_alive: false, ..options };
        self.push_pending(PendingReply { serial: 0, options, cors, reply: Some(reply) });
        self.stop_reading(context);
    }

    fn push_pending(&mut self, pending: PendingReply) {
        // Most connections never pipeline, and `push_back` would allocate four elements.
        if self.pending_replies.capacity() == 0 {
            self.pending_replies.reserve_exact(1);
        }
        self.pending_replies.push_back(pending);
    }

    fn stop_reading(&mut self, context: &mut ConnectionContext<H>) {
        self.is_closing = true;
        self.reader = RequestReader::default();
        context.budget.release_priority(self.key);
        self.update_charge(context);
    }

    fn update_charge(&mut self, context: &mut ConnectionContext<H>) {
        let buffered_bytes = self.reader.count_buffered_bytes();
        context.budget.update_charge(std::mem::replace(&mut self.charged_bytes, buffered_bytes), buffered_bytes);
    }

    /// Writes the completed replies at the front of the queue, in one write. Returns whether there were any.
    fn write_replies(&mut self, context: &mut ConnectionContext<H>) -> io::Result<bool> {
        context.write_buffer.clear();
        while let Some(reply) = self.pending_replies.front_mut().and_then(|pending| pending.reply.take()) {
            let Some(PendingReply { mut options, cors, .. }) = self.pending_replies.pop_front() else { break };
            let has_more_requests = !self.is_closing && (context.stopped_at.is_none() || !self.reader.is_empty());
            options.keep_alive &= has_more_requests || !self.pending_replies.is_empty();
            self.is_closing |= !options.keep_alive;
            context.handle.counters.count_reply(reply.status());
            context.reply_writer.write(&cors.apply(reply), options, &mut context.write_buffer);
        }
        if context.write_buffer.is_empty() {
            return Ok(false);
        }
        if self.pending_replies.is_empty() {
            self.pending_replies.shrink_to(1);
        }
        // Restarts the timeout of whichever state comes next.
        (self.state, self.state_entered_at) = (State::AwaitingReply, context.now);
        let result = self.stream.send(&context.write_buffer);
        context.write_buffer.clear();
        context.write_buffer.shrink_to(MAX_KEPT_WRITE_BYTES);
        result.map(|()| true)
    }

    /// Closes the sending side, and discards input until the client closes too.
    fn linger(&mut self, context: &mut ConnectionContext<H>) -> io::Result<Next> {
        if self.state != State::Lingering {
            self.stream.shutdown();
            self.enter_state(State::Lingering, context);
        }
        for _ in 0..MAX_STEPS_PER_ITERATION {
            match self.stream.discard(&mut context.read_buffer) {
                Ok(1..) => {}
                Err(error) if error.kind() == ErrorKind::WouldBlock && !context.is_input_closed => {
                    return Ok(Next::Wait);
                }
                _ => return Ok(Next::Close),
            }
        }
        Ok(Next::Yield)
    }

    /// Changes to `state` and starts its timeout, unless it is the current state. Returns [`Next::Wait`].
    pub(super) fn enter_state(&mut self, state: State, context: &ConnectionContext<H>) -> Next {
        if self.state != state {
            (self.state, self.state_entered_at) = (state, context.now);
            if state == State::Reading {
                self.stalls_at = deadline_after(context.now, context.config.get_stall_timeout());
            }
        }
        Next::Wait
    }
}
