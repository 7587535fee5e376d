//! The sockets of WebSocket and SSE clients, from the upgrade to the close.

use std::collections::VecDeque;
use std::io::{ErrorKind, Read, Write};
use std::ops::Range;
use std::time::{Duration, Instant, SystemTime};

use mio::Registry;
use mio::event::Event;
use slab::Slab;
use tungstenite::protocol::frame::coding::CloseCode;

use super::cursor::Mode;
use super::feed::Feed;
use super::frame_reader::{FrameReader, ProtocolViolation};
use super::framing::{Notice, Protocol, encode_close_frame};
use super::router::{Admission, Router};
use super::settings::{PortSettings, STOP_LINGER_TIMEOUT};
use super::subscriber::Subscriber;
use crate::base::time::deadline_after;
use crate::http::server::{UpgradedConnection, get_upgraded_token};
use crate::http::{Deadlines, Principal, Stream};

/// The limit on the bytes of incomplete messages over all clients, in addition to one message of the maximum size.
const MAX_BUFFERED_BYTES: usize = 64 << 20;

/// Reading from a client pauses while this many pongs and notices to it are unsent.
const MAX_UNSENT_REPLIES: usize = 256;

/// The reads after which a client yields to the others.
const MAX_READS_PER_ITERATION: usize = 8;

/// The delay between the response head and the held items. It lets a client that only probes the path disconnect
/// without consuming them.
const HELD_ITEMS_DELAY: Duration = Duration::from_millis(50);

/// A connection that is reset this soon after it joined counts as having read none of its items.
const EARLY_RESET_WINDOW: Duration = Duration::from_secs(5);

/// During a shutdown, the write timeout of a client that has no items left to receive.
const STOP_WRITE_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Debug)]
struct Client {
    stream: Stream,
    state: State,
    /// Whether its key is in [`Clients::readable_keys`] or in a feed's `paused_keys`.
    is_read_scheduled: bool,
}

impl Client {
    /// Ends the client's stream with `notice`, unless it is already closing.
    fn close(&self, feeds: &mut [Feed], notice: &Notice) {
        if let State::Streaming(subscriber) = &self.state {
            feeds[subscriber.feed_index].broadcaster.send_notice(subscriber.cursor_id, notice);
        }
    }
}

#[derive(Debug)]
enum State {
    Streaming(Subscriber),
    /// The end of a WebSocket stream is still in the kernel's send buffer. Closing now would discard it at the client's
    /// next pong. Partial progress is not observable, so this state lasts until that buffer is empty, or until the
    /// client timeout or the shutdown's deadline.
    Draining {
        feed_index: usize,
    },
    /// Everything is written, and input is discarded until the client closes, because a reset could lose output.
    Lingering,
}

/// All upgraded connections of a sink, and the feeds that they subscribe to.
pub(super) struct Clients {
    pub(super) router: Router,
    pub(super) feeds: Vec<Feed>,
    /// The keys of clients that may have input for which no further readiness event will come.
    pub(super) readable_keys: Vec<usize>,
    /// The start of the current iteration of the event loop.
    pub(super) now: Instant,
    /// The clients that connected before their feed was loaded.
    pub(super) waiting_clients: VecDeque<(Admission, UpgradedConnection)>,
    clients: Slab<Client>,
    deadlines: Deadlines,
    /// When each streaming client's credential expires.
    expiries: Deadlines,
    /// The bytes of incomplete messages, over all clients.
    buffered_bytes: usize,
    read_buffer: Box<[u8]>,
    client_timeout: Duration,
    linger_timeout: Duration,
    is_stopping: bool,
}

impl Clients {
    pub(super) fn new(mut router: Router, settings: &PortSettings) -> Self {
        router.subprotocols.clone_from(&settings.subprotocols);
        router.state.disconnects.set_open(true);
        Self {
            router,
            feeds: Vec::new(),
            readable_keys: Vec::new(),
            now: Instant::now(),
            waiting_clients: VecDeque::new(),
            clients: Slab::new(),
            deadlines: Deadlines::default(),
            expiries: Deadlines::default(),
            buffered_bytes: 0,
            read_buffer: vec![0; 64 << 10].into(),
            client_timeout: settings.server.write_timeout,
            linger_timeout: settings.server.linger_timeout,
            is_stopping: false,
        }
    }

    pub(super) fn count(&self) -> usize {
        self.clients.len()
    }

    pub(super) fn contains(&self, key: usize) -> bool {
        self.clients.contains(key)
    }

    /// Returns a range that contains the key of every client.
    pub(super) fn get_key_range(&self) -> Range<usize> {
        0..self.clients.capacity()
    }

    pub(super) fn get_deadline(&self) -> Option<Instant> {
        self.deadlines.get_earliest().into_iter().chain(self.expiries.get_earliest()).min()
    }

    /// Subscribes an upgraded connection to its feed.
    pub(super) fn add(&mut self, admission: Admission, connection: UpgradedConnection, registry: &Registry) {
        let UpgradedConnection { mut stream, response_head, unread_bytes } = connection;
        let key = self.clients.vacant_key();
        if let Err(error) = stream.reregister(registry, get_upgraded_token(key)) {
            return log::warn!("sink: dropped {}: {error}", stream.peer().address);
        }
        let feed = &mut self.feeds[admission.feed_index];
        let cursor_id = feed.broadcaster.join(key, admission.protocol, response_head.into(), &admission.options);
        if feed.broadcaster.defer_delivery(cursor_id, &admission.options) {
            self.deadlines.set(key, self.now + HELD_ITEMS_DELAY);
        }
        feed.publish_stats();
        if let Some(expires_at) = admission.principal.as_ref().and_then(Principal::expires_at) {
            let lifetime = expires_at.duration_since(SystemTime::now()).unwrap_or_default();
            self.expiries.set(key, deadline_after(Instant::now(), lifetime));
        }
        let subscriber = Subscriber::new(admission, cursor_id, self.now);
        self.clients.insert(Client { stream, state: State::Streaming(subscriber), is_read_scheduled: false });
        self.handle_input(key, &unread_bytes);
        // TLS may have buffered input, for which no event will come.
        self.schedule_read(key);
    }

    /// Handles a readiness event. Returns true, without reading, if the connection is closing.
    pub(super) fn handle_event(&mut self, key: usize, event: &Event) -> bool {
        let Some(client) = self.clients.get_mut(key) else { return false };
        client.stream.update_readiness(event);
        match (client.stream.try_flush(), &client.state) {
            (Err(_), _) => self.handle_reset(key),
            (Ok(true), State::Streaming(subscriber)) if event.is_writable() || event.is_error() => {
                self.feeds[subscriber.feed_index].broadcaster.unblock(subscriber.cursor_id);
            }
            (Ok(true), State::Draining { .. }) if event.is_writable() => self.linger(key),
            _ => {}
        }
        match self.clients.get(key) {
            Some(Client { state: State::Streaming(_), stream, .. }) if !stream.has_hung_up() => {
                self.read_unless_scheduled(key);
                false
            }
            client => client.is_some(),
        }
    }

    pub(super) fn read_unless_scheduled(&mut self, key: usize) {
        if self.clients.get(key).is_some_and(|client| !client.is_read_scheduled) {
            self.read(key);
        }
    }

    /// Reads from the clients in `readable_keys`.
    pub(super) fn read_scheduled(&mut self) {
        for key in std::mem::take(&mut self.readable_keys) {
            if let Some(client) = self.clients.get_mut(key) {
                client.is_read_scheduled = false;
                self.read(key);
            }
        }
    }

    fn schedule_read(&mut self, key: usize) {
        if self.clients.get_mut(key).is_some_and(|client| !std::mem::replace(&mut client.is_read_scheduled, true)) {
            self.readable_keys.push(key);
        }
    }

    fn read(&mut self, key: usize) {
        for _ in 0..MAX_READS_PER_ITERATION {
            let client = &mut self.clients[key];
            let result = match &client.state {
                State::Draining { .. } | State::Lingering => client.stream.discard(&mut self.read_buffer),
                State::Streaming(subscriber) => {
                    let feed = &mut self.feeds[subscriber.feed_index];
                    if subscriber.unsent_reply_count >= MAX_UNSENT_REPLIES {
                        return;
                    } else if subscriber.request.is_some() && !feed.path.incoming.has_room() {
                        client.is_read_scheduled = true;
                        return feed.paused_keys.push(key);
                    }
                    client.stream.read(&mut self.read_buffer)
                }
            };
            match result {
                Err(error) if error.kind() == ErrorKind::WouldBlock => return,
                Ok(0) if !client.stream.take_error() => return self.remove(key),
                Ok(0) | Err(_) => return self.handle_reset(key),
                Ok(byte_count) => {
                    let buffer = std::mem::take(&mut self.read_buffer);
                    self.handle_input(key, &buffer[..byte_count]);
                    self.read_buffer = buffer;
                }
            }
        }
        self.schedule_read(key);
    }

    /// Parses `bytes` as WebSocket frames, and handles the messages that they complete.
    fn handle_input(&mut self, key: usize, bytes: &[u8]) {
        self.close_if_unauthorized(key);
        let State::Streaming(subscriber) = &mut self.clients[key].state else { return };
        let feed = &mut self.feeds[subscriber.feed_index];
        if subscriber.protocol == Protocol::Sse
            || feed.broadcaster.get_cursor(subscriber.cursor_id).mode == Mode::Closing
        {
            return;
        }
        (subscriber.pinged_at, feed.is_dirty) = (None, true);

        let (mut messages, limit) = (Vec::new(), feed.path.settings.lock().max_message_bytes);
        let reader = &mut subscriber.frame_reader;
        self.buffered_bytes -= reader.count_buffered_bytes();
        let mut result = reader.push(bytes, limit, &mut messages);
        if self.buffered_bytes + reader.count_buffered_bytes() > MAX_BUFFERED_BYTES.saturating_add(limit) {
            *reader = FrameReader::default();
            result = Err(ProtocolViolation { code: CloseCode::Again, reason: "too many incomplete messages".into() });
        }
        self.buffered_bytes += reader.count_buffered_bytes();

        messages.into_iter().for_each(|message| subscriber.handle_message(message, feed, &self.router));
        if let Err(ProtocolViolation { code, reason }) = result {
            feed.broadcaster.close(subscriber.cursor_id, encode_close_frame(code, &reason));
        }
    }

    /// Closes the client if its credential has expired or its principal is disconnected.
    ///
    /// The timer and the notification for these can be late, so this precedes every write and every input.
    #[inline]
    fn close_if_unauthorized(&mut self, key: usize) {
        if let State::Streaming(subscriber @ Subscriber { principal: Some(_), .. }) = &self.clients[key].state {
            if subscriber.is_expired() {
                self.clients[key].close(&mut self.feeds, &Notice::Expired);
            }
            self.disconnect_principals();
        }
    }

    /// Closes the clients whose principals the host has disconnected.
    fn disconnect_principals(&mut self) {
        let Some(names) = self.router.state.disconnects.take() else { return };
        let is_disconnected = |principal: &Principal| names.contains(principal.name());
        self.waiting_clients.retain(|(admission, _)| !admission.principal.as_ref().is_some_and(is_disconnected));
        for (_, client) in &self.clients {
            if let State::Streaming(Subscriber { principal: Some(principal), .. }) = &client.state
                && is_disconnected(principal)
            {
                client.close(&mut self.feeds, &Notice::Disconnected);
            }
        }
    }

    /// Makes one write to a client. Returns the number of bytes written.
    pub(super) fn write(&mut self, key: usize, registry: &Registry) -> usize {
        self.close_if_unauthorized(key);
        let Client { stream, state: State::Streaming(subscriber), .. } = &mut self.clients[key] else {
            return 0;
        };
        let (feed_index, cursor_id) = (subscriber.feed_index, subscriber.cursor_id);
        let Feed { broadcaster, is_dirty, .. } = &mut self.feeds[feed_index];
        *is_dirty = true;
        let result = broadcaster
            .write(cursor_id, |slices| if slices.is_empty() { Ok(0) } else { stream.write_vectored(slices) });
        let (written_bytes, is_socket_full) = match result {
            Ok(written_bytes) => (written_bytes, stream.has_unsent()),
            Err(error) if error.kind() == ErrorKind::WouldBlock => (0, true),
            Err(_) => {
                self.handle_reset(key);
                return 0;
            }
        };
        if subscriber.is_stalled && (written_bytes > 0 || !is_socket_full) {
            (subscriber.is_stalled, subscriber.pinged_at) = (false, None);
            self.deadlines.clear(key);
        }
        let cursor = broadcaster.get_cursor(cursor_id);
        let is_flushed = cursor.queued_bytes == 0;
        if is_socket_full {
            // The shutdown's own deadline applies as well.
            let timeout =
                if self.is_stopping && !cursor.expects_items() { STOP_WRITE_TIMEOUT } else { self.client_timeout };
            broadcaster.block(cursor_id);
            if !std::mem::replace(&mut subscriber.is_stalled, true) {
                self.deadlines.set(key, deadline_after(self.now, timeout));
            }
        } else if is_flushed && cursor.has_ended && subscriber.protocol != Protocol::Sse {
            self.start_draining(key, feed_index, registry);
        } else if is_flushed && cursor.mode == Mode::Closing {
            self.linger(key);
        } else if is_flushed && std::mem::take(&mut subscriber.unsent_reply_count) >= MAX_UNSENT_REPLIES {
            self.schedule_read(key);
        }
        written_bytes
    }

    /// Queues a heartbeat, or closes a WebSocket client that has sent nothing within the client timeout of a ping.
    pub(super) fn send_heartbeat(&mut self, key: usize) {
        let Client { state: State::Streaming(subscriber), is_read_scheduled, .. } = &mut self.clients[key] else {
            return;
        };
        let broadcaster = &mut self.feeds[subscriber.feed_index].broadcaster;
        if subscriber.protocol != Protocol::Sse && !subscriber.is_stalled {
            // While reading is paused, a pong may be waiting unread.
            subscriber.pinged_at.take_if(|_| *is_read_scheduled);
            if self.now - *subscriber.pinged_at.get_or_insert(self.now) >= self.client_timeout {
                broadcaster.counts.cut_off += 1;
                return broadcaster
                    .close(subscriber.cursor_id, encode_close_frame(CloseCode::Policy, "no answer to pings"));
            }
        }
        broadcaster.send_heartbeat(subscriber.cursor_id);
    }

    pub(super) fn expire_deadlines(&mut self, registry: &Registry) {
        self.disconnect_principals();
        while let Some(key) = self.expiries.pop_expired(self.now) {
            self.clients[key].close(&mut self.feeds, &Notice::Expired);
        }
        while let Some(key) = self.deadlines.pop_expired(self.now) {
            let State::Streaming(Subscriber { feed_index, cursor_id, is_stalled, .. }) = self.clients[key].state else {
                self.cut_off(key);
                continue;
            };
            if !is_stalled {
                self.feeds[feed_index].broadcaster.start_delivery(cursor_id);
                continue;
            }
            // The kernel reports a socket as writable only when much of its buffer is free, so try a write first.
            self.feeds[feed_index].broadcaster.unblock(cursor_id);
            let is_stalled = |client: &Client| matches!(&client.state, State::Streaming(state) if state.is_stalled);
            if self.write(key, registry) == 0 && self.clients.get(key).is_some_and(is_stalled) {
                self.cut_off(key);
            }
        }
    }

    /// Shortens the timeouts of the clients that have no items left to receive.
    pub(super) fn begin_shutdown(&mut self) {
        (self.is_stopping, self.linger_timeout) = (true, STOP_LINGER_TIMEOUT);
        for (key, client) in &self.clients {
            match client.state {
                State::Streaming(Subscriber { feed_index, cursor_id, is_stalled: true, .. })
                    if !self.feeds[feed_index].broadcaster.get_cursor(cursor_id).expects_items() =>
                {
                    self.deadlines.set(key, self.now + STOP_WRITE_TIMEOUT);
                }
                State::Lingering => self.deadlines.set(key, self.now + STOP_LINGER_TIMEOUT),
                State::Streaming(_) | State::Draining { .. } => {}
            }
        }
    }

    /// Removes every client, when the sink's thread exits.
    pub(super) fn cut_off_all(&mut self) {
        self.router.state.disconnects.set_open(false);
        Vec::from_iter(self.clients.iter().map(|(key, _)| key)).into_iter().for_each(|key| self.cut_off(key));
    }

    fn start_draining(&mut self, key: usize, feed_index: usize, registry: &Registry) {
        if !self.clients[key].stream.notify_when_sent(registry, get_upgraded_token(key)) {
            return self.linger(key);
        }
        self.unsubscribe(key);
        self.clients[key].state = State::Draining { feed_index };
        self.deadlines.set(key, deadline_after(self.now, self.client_timeout));
        self.schedule_read(key);
    }

    fn linger(&mut self, key: usize) {
        let is_sse = matches!(self.clients[key].state, State::Streaming(Subscriber { protocol: Protocol::Sse, .. }));
        self.unsubscribe(key);
        self.clients[key].stream.shutdown();
        // An SSE client sends nothing that could cause a reset, so a shutdown need not wait for it.
        if is_sse && self.is_stopping {
            return self.remove(key);
        }
        self.deadlines.set(key, deadline_after(self.now, self.linger_timeout));
        self.schedule_read(key);
    }

    /// Removes the client's cursor from its feed, and changes its state to `Lingering`.
    fn unsubscribe(&mut self, key: usize) {
        if let State::Streaming(subscriber) = std::mem::replace(&mut self.clients[key].state, State::Lingering) {
            self.expiries.clear(key);
            self.buffered_bytes -= subscriber.frame_reader.count_buffered_bytes();
            self.feeds[subscriber.feed_index].broadcaster.leave(subscriber.cursor_id);
            self.feeds[subscriber.feed_index].is_dirty = true;
        }
    }

    /// Removes a client that may have missed output. Counts it as cut off unless it was already closing.
    fn cut_off(&mut self, key: usize) {
        let feed_index = match self.clients[key].state {
            State::Streaming(Subscriber { feed_index, cursor_id, .. }) => {
                (self.feeds[feed_index].broadcaster.get_cursor(cursor_id).mode != Mode::Closing).then_some(feed_index)
            }
            State::Draining { feed_index } => Some(feed_index),
            State::Lingering => None,
        };
        if let Some(feed) = feed_index.map(|index| &mut self.feeds[index]) {
            feed.broadcaster.counts.cut_off += 1;
            feed.is_dirty = true;
        }
        self.remove(key);
    }

    /// Removes a client whose connection has failed. A peer that closes with unread data causes such a failure.
    fn handle_reset(&mut self, key: usize) {
        if let State::Streaming(subscriber) = &self.clients[key].state
            && self.now < subscriber.joined_at + EARLY_RESET_WINDOW
        {
            self.feeds[subscriber.feed_index].broadcaster.discard_progress(subscriber.cursor_id);
        }
        self.remove(key);
    }

    fn remove(&mut self, key: usize) {
        self.unsubscribe(key);
        self.deadlines.clear(key);
        self.clients.remove(key);
    }
}
