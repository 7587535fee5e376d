//! The event loop: polls the sockets, accepts clients, and schedules their connections.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use mio::event::Event;
use mio::{Events, Poll, Token};
use slab::Slab;

use super::acceptor::Acceptor;
use super::config::ServerConfig;
use super::connection::{Connection, Next};
use super::context::ConnectionContext;
use super::handle::ServerHandle;
use super::handler::Handler;
use super::handshake_queue::HandshakeQueue;
use super::idle_connections::IdleConnections;
use crate::http::deadlines::Deadlines;
use crate::http::port::Port;

const ACCEPTOR_TOKEN: Token = Token(usize::MAX);
/// The token of events whose only effect is to wake the loop. A handler may register sources of its own under it.
pub(crate) const WAKE_TOKEN: Token = Token(usize::MAX - 1);

/// The interval between two scans for stalled uploads, while connections are paused.
const STALL_SCAN_INTERVAL: Duration = Duration::from_millis(50);

/// The event source that a token stands for.
enum Source {
    Waker,
    Acceptor,
    Connection(usize),
    Upgraded(usize),
}

impl From<Token> for Source {
    fn from(token: Token) -> Self {
        match token {
            WAKE_TOKEN => Self::Waker,
            ACCEPTOR_TOKEN => Self::Acceptor,
            Token(number) if number % 2 == 0 => Self::Connection(number / 2),
            Token(number) => Self::Upgraded(number / 2),
        }
    }
}

pub(crate) struct Server<H: Handler> {
    poll: Poll,
    /// `None` if the port has no socket, and once the shutdown has begun.
    acceptor: Option<Acceptor>,
    /// Whether the connections come from another server, and not from an acceptor.
    is_attached: bool,
    connections: Slab<Connection<H>>,
    deadlines: Deadlines,
    /// The keys of connections to drive without a readiness event.
    scheduled_keys: Vec<usize>,
    /// The keys of connections that wait for the buffer budget, oldest first.
    paused_keys: VecDeque<usize>,
    next_stall_scan: Instant,
    handshake_queue: HandshakeQueue,
    idle_connections: IdleConnections,
    context: ConnectionContext<H>,
}

impl<H: Handler> Server<H> {
    pub(crate) fn new(port: Port, config: ServerConfig, handle: Arc<ServerHandle>, handler: H) -> io::Result<Self> {
        let context = ConnectionContext::new(&port, config, handle, handler);
        let poll = Poll::new()?;
        let acceptor = Acceptor::new(port, Arc::clone(&context.handle), poll.registry(), ACCEPTOR_TOKEN)?;
        context.handle.replies.attach(&poll, WAKE_TOKEN)?;
        Ok(Self {
            poll,
            is_attached: acceptor.is_none(),
            acceptor,
            connections: Slab::new(),
            deadlines: Deadlines::default(),
            scheduled_keys: Vec::new(),
            paused_keys: VecDeque::new(),
            next_stall_scan: context.now,
            handshake_queue: HandshakeQueue::default(),
            idle_connections: IdleConnections::default(),
            context,
        })
    }

    /// Serves until [`ServerHandle::stop`] is called, and then until all connections close or the stop deadline passes.
    pub(crate) fn run(&mut self) -> io::Result<()> {
        let handle = Arc::clone(&self.context.handle);
        let mut events = Events::with_capacity(1024);
        loop {
            self.poll_events(&mut events)?;
            let now = Instant::now();
            self.context.now = now;
            // Read before `begin_iteration`, so that the handler sees all that was sent to it before the stop.
            let stop_deadline = handle.get_stop_deadline();
            self.context.handler.begin_iteration(now);
            self.handle_events(&events);
            if self.is_attached {
                self.adopt_connections(stop_deadline.is_some());
            }
            if stop_deadline.is_some() {
                self.advance_shutdown();
            }
            self.context.handler.flush(now)?;
            self.deliver_replies();
            self.evict_stalled_uploads();
            self.resume_paused();
            while let Some(key) = self.deadlines.pop_expired(now) {
                self.drive(key, Connection::expire);
            }
            HandshakeQueue::run_time_slice(self, |server| &mut server.handshake_queue, Self::serve_handshake_queue);
            self.resume_paused();
            self.context.handler.end_iteration(now, self.poll.registry())?;

            let connection_count = self.count_connections();
            handle.counters.open_connections.store(connection_count as u64, Relaxed);
            handle.counters.buffered_bytes.store(self.context.budget.get_used_bytes() as u64, Relaxed);
            let is_drained = || connection_count == 0 && !self.context.handler.has_work();
            if stop_deadline.is_some_and(|deadline| deadline <= now || is_drained()) {
                self.context.handler.on_exit();
                return Ok(());
            }
        }
    }

    fn count_connections(&self) -> usize {
        self.connections.len() + self.context.handler.count_upgraded_connections()
    }

    /// Polls for events. Blocks until the earliest deadline if there is no other work.
    fn poll_events(&mut self, events: &mut Events) -> io::Result<()> {
        let ConnectionContext { handler, handle, config, stopped_at, is_input_closed, .. } = &mut self.context;
        let stop_deadline = handle.get_stop_deadline();
        let may_block = self.scheduled_keys.is_empty()
            && self.handshake_queue.is_empty()
            && handle.replies.is_empty()
            && !handler.has_work()
            && stop_deadline.is_some() == stopped_at.is_some();
        let deadlines = [
            handler.prepare_poll(self.poll.registry(), may_block)?,
            self.acceptor.as_ref().and_then(|acceptor| acceptor.deadline).filter(|_| handle.is_accepting()),
            self.paused_keys.front().map(|_| self.next_stall_scan),
            self.deadlines.get_earliest(),
            stopped_at.filter(|_| !*is_input_closed).map(|stopped_at| stopped_at + config.stop_read_timeout),
            stop_deadline,
        ];
        if handle.replies.poll(&mut self.poll, events, may_block, deadlines.into_iter().flatten().min())? {
            handle.counters.wake_ups.fetch_add(1, Relaxed);
        }
        Ok(())
    }

    fn handle_events(&mut self, events: &Events) {
        // Upgraded connections go first: an upgrade can reuse the key of one that has a later event in this batch.
        for event in events {
            if let Source::Upgraded(key) = event.token().into()
                && self.context.handler.on_upgraded_event(key, event)
            {
                self.handshake_queue.push(event.token());
            }
        }
        for event in events {
            match event.token().into() {
                Source::Waker | Source::Upgraded(_) => {}
                Source::Acceptor => {
                    self.acceptor.iter_mut().for_each(|acceptor| acceptor.deadline = Some(self.context.now))
                }
                Source::Connection(key) => self.handle_connection_event(key, event),
            }
        }
    }

    fn handle_connection_event(&mut self, key: usize, event: &Event) {
        let Some(connection) = self.connections.get_mut(key) else { return };
        connection.stream.update_readiness(event);
        if connection.is_opening_or_closing() {
            connection.report_hang_up(&mut self.context);
            self.handshake_queue.push(event.token());
        } else {
            self.drive(key, Connection::drive);
        }
    }

    /// Closes the listening socket at the first call, and ends the wait for input after `stop_read_timeout`.
    fn advance_shutdown(&mut self) {
        let now = self.context.now;
        if self.context.stopped_at.is_none() {
            // A short job can end before the clients in the listen backlog have been accepted.
            self.acceptor.iter_mut().for_each(|acceptor| acceptor.deadline = Some(now));
            while self.accept() {}
            (self.acceptor, self.context.stopped_at) = (None, Some(now));
            self.context.handler.on_stop();
        }
        let context = &mut self.context;
        if !context.is_input_closed && context.stopped_at.is_some_and(|at| at + context.config.stop_read_timeout <= now)
        {
            context.is_input_closed = true;
            self.scheduled_keys.extend(self.connections.iter().map(|(key, _)| key));
        }
    }

    /// Serves one connection from the handshake queue and accepts one. Returns false if there was neither.
    fn serve_handshake_queue(&mut self) -> bool {
        let token = self.handshake_queue.pop();
        match token.map(Source::from) {
            Some(Source::Connection(key)) => self.drive(key, Connection::drive),
            Some(Source::Upgraded(key)) => self.context.handler.serve_closing(key),
            _ => {}
        }
        self.accept() || token.is_some()
    }

    /// Adds the connections that another server has transferred. If `is_stopping`, they are the last.
    fn adopt_connections(&mut self, is_stopping: bool) {
        let handle = &self.context.handle;
        if is_stopping {
            handle.transfers.close();
        }
        let transferred = handle.transfers.with_connections(|queued| {
            // Counted under the queue's lock, so that the other server never misses them.
            handle.counters.open_connections.fetch_add(queued.len() as u64, Relaxed);
            std::mem::take(queued)
        });
        for mut connection in transferred {
            let key = self.connections.vacant_key();
            let is_full = self.count_connections() >= self.context.config.max_connections;
            self.context.handle.counters.refused_connections.fetch_add(is_full.into(), Relaxed);
            match connection.stream.register(self.poll.registry(), Token(2 * key)) {
                Ok(()) => _ = self.connections.insert(Connection::adopt(connection, key, is_full, &mut self.context)),
                Err(error) => {
                    log::warn!("{}: dropped {}: {error}", self.context.owner, connection.stream.peer().address)
                }
            }
        }
    }

    /// Closes the keep-alive connection that has been idle longest. Returns false if there is none to close.
    fn close_idle_connection(&mut self) -> bool {
        let get_idle_start = |key| self.connections.get(key).and_then(Connection::get_idle_start);
        let key = self.idle_connections.pop_oldest(self.context.now, self.connections.capacity(), get_idle_start);
        key.map(|key| self.drive(key, Connection::expire)).is_some()
    }

    /// Accepts one client. Returns whether there was one.
    fn accept(&mut self) -> bool {
        let ConnectionContext { handle, config, now, .. } = &self.context;
        if self.acceptor.as_ref().is_none_or(|acceptor| acceptor.deadline.is_none()) || !handle.is_accepting() {
            return false;
        }
        let connection_count = self.count_connections() + handle.count_transferred_connections();
        let (is_full, now) = (connection_count >= config.max_connections, *now);
        // Connections in the handshake queue may have closed, so do not refuse a client before they are served.
        if !self.handshake_queue.is_empty() && is_full {
            return false;
        }
        let mut acceptor = self.acceptor.take();
        let stream =
            acceptor.as_mut().and_then(|acceptor| acceptor.accept(is_full, now, || self.close_idle_connection()));
        self.acceptor = acceptor;
        let (Some(mut stream), context) = (stream, &self.context) else { return false };
        let key = self.connections.vacant_key();
        // Registering produces an event at once, because the socket is writable.
        match stream.register(self.poll.registry(), Token(2 * key)) {
            Ok(()) => _ = self.connections.insert(Connection::new(stream, key, context.now)),
            Err(error) => log::warn!("{}: dropped {}: {error}", context.owner, stream.peer().address),
        }
        context.handle.counters.accepted_connections.fetch_add(1, Relaxed);
        true
    }

    /// Drains the reply queue before driving any connection, so that a connection's replies share one write.
    fn deliver_replies(&mut self) {
        for (request_id, reply) in self.context.handle.replies.drain() {
            self.context.budget.update_charge(request_id.bytes, 0);
            self.context.handler.on_reply(request_id, &reply, self.context.now);
            let connection = self.connections.get_mut(request_id.connection);
            if connection.is_some_and(|connection| connection.set_reply(request_id.serial, reply)) {
                self.scheduled_keys.push(request_id.connection);
            }
        }
        let scheduled_count = self.scheduled_keys.len();
        for index in 0..scheduled_count {
            let key = self.scheduled_keys[index];
            if let Some(connection) = self.connections.get_mut(key) {
                connection.is_scheduled = false;
                self.drive(key, Connection::drive);
            }
        }
        self.scheduled_keys.drain(..scheduled_count);
    }

    /// Sends 408 for stalled uploads while other connections wait for the buffer budget that they hold.
    fn evict_stalled_uploads(&mut self) {
        let now = self.context.now;
        if self.paused_keys.is_empty() || now < self.next_stall_scan {
            return;
        }
        self.next_stall_scan = now + STALL_SCAN_INTERVAL;
        let stalled = self.connections.iter().filter(|(_, connection)| connection.has_stalled_upload(now));
        let mut stalled_keys: Vec<_> = stalled.map(|(key, _)| key).collect();
        if stalled_keys.is_empty() {
            return;
        }
        stalled_keys.sort_by_key(|&key| !self.context.budget.has_priority(key));
        for key in stalled_keys {
            if self.context.budget.has_priority(key) || !self.context.budget.has_capacity() {
                self.drive(key, Connection::expire);
            }
        }
        // Resume the newest request first. The older ones may each stall in turn, until the newest has timed out.
        let get_start_time = |&key: &usize| self.connections.get(key).map(|connection| connection.request_started_at);
        let is_paused = |key: &usize| self.connections.get(*key).is_some_and(Connection::is_paused);
        if let Some(newest_key) = self.paused_keys.iter().copied().filter(is_paused).max_by_key(get_start_time)
            && self.context.budget.try_grant_priority(newest_key)
        {
            self.paused_keys.retain(|&key| key != newest_key);
            self.paused_keys.push_front(newest_key);
        }
    }

    fn resume_paused(&mut self) {
        while let Some(&key) = self.paused_keys.front()
            && (self.context.budget.has_capacity() || self.context.budget.has_priority(key))
        {
            self.paused_keys.pop_front();
            if let Some(connection) = self.connections.get_mut(key) {
                connection.is_in_paused_queue = false;
                self.drive(key, Connection::drive);
            }
        }
    }

    /// Calls `step` on the connection `key`, and then schedules or removes it as the result says.
    fn drive(&mut self, key: usize, step: impl FnOnce(&mut Connection<H>, &mut ConnectionContext<H>) -> Next) {
        let Some(connection) = self.connections.get_mut(key) else { return };
        match step(connection, &mut self.context) {
            Next::Close => return drop(self.remove(key)),
            Next::Upgrade => return self.remove(key).upgrade(&mut self.context, self.poll.registry()),
            Next::Transfer => return self.remove(key).transfer(&mut self.context, self.poll.registry()),
            Next::Yield if !std::mem::replace(&mut connection.is_scheduled, true) => self.scheduled_keys.push(key),
            Next::Pause if !std::mem::replace(&mut connection.is_in_paused_queue, true) => {
                self.paused_keys.push_back(key);
            }
            _ => {}
        }
        self.deadlines.set(key, connection.get_deadline(&self.context));
    }

    fn remove(&mut self, key: usize) -> Connection<H> {
        let connection = self.connections.remove(key);
        if connection.is_in_paused_queue {
            self.paused_keys.retain(|&paused_key| paused_key != key);
        }
        self.deadlines.clear(key);
        connection
    }
}

impl<H: Handler> Drop for Server<H> {
    fn drop(&mut self) {
        let handle = &self.context.handle;
        handle.replies.detach();
        handle.transfers.close();
        handle.transfers.with_connections(Vec::clear);
        handle.counters.open_connections.store(0, Relaxed);
        handle.counters.buffered_bytes.store(0, Relaxed);
    }
}
