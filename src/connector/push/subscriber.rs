//! The state of a client that is subscribed to a feed, and the handling of its WebSocket messages.

use std::time::{Instant, SystemTime};

use tungstenite::protocol::frame::Frame;

use super::feed::Feed;
use super::frame_reader::FrameReader;
use super::framing::{Notice, Protocol, encode_control_frame};
use super::incoming_queue::{ClientId, Message, Received};
use super::router::{Admission, Router};
use super::settings::Routing;
use super::subscribe_request::Command;
use crate::http::{Principal, RequestInfo};

#[derive(Debug)]
pub(super) struct Subscriber {
    id: ClientId,
    pub(super) feed_index: usize,
    /// The id of its cursor in the feed's broadcaster.
    pub(super) cursor_id: usize,
    pub(super) protocol: Protocol,
    /// The client's upgrade request. Kept only if its WebSocket messages are commands or go to a spout.
    pub(super) request: Option<RequestInfo>,
    pub(super) principal: Option<Principal>,
    pub(super) joined_at: Instant,
    pub(super) frame_reader: FrameReader,
    /// The number of pongs and notices that this client has caused since its output queue was last empty.
    pub(super) unsent_reply_count: usize,
    /// When the client was sent a ping, if it has neither sent nor read anything since.
    pub(super) pinged_at: Option<Instant>,
    /// Whether the client's socket has accepted nothing since it became full. If so, its write timeout is running.
    pub(super) is_stalled: bool,
}

impl Subscriber {
    pub(super) fn new(admission: Admission, cursor_id: usize, joined_at: Instant) -> Self {
        let Admission { id, feed_index, protocol, request, principal, .. } = admission;
        Self {
            id,
            feed_index,
            cursor_id,
            protocol,
            request,
            principal,
            joined_at,
            frame_reader: FrameReader::default(),
            unsent_reply_count: 0,
            pinged_at: None,
            is_stalled: false,
        }
    }

    /// Returns whether the client's credential has expired. Reads the clock only if it has an expiry time.
    #[inline]
    pub(super) fn is_expired(&self) -> bool {
        self.principal.as_ref().and_then(Principal::expires_at).is_some_and(|at| at <= SystemTime::now())
    }

    pub(super) fn handle_message(&mut self, message: tungstenite::Message, feed: &mut Feed, router: &Router) {
        match message {
            tungstenite::Message::Text(text) => self.handle_data(Message::Text(text.as_str().into()), feed, router),
            tungstenite::Message::Binary(bytes) => self.handle_data(Message::Binary(bytes.to_vec()), feed, router),
            tungstenite::Message::Ping(bytes) => {
                self.unsent_reply_count += 1;
                feed.broadcaster.enqueue_frame(self.cursor_id, encode_control_frame(Frame::pong(bytes)));
            }
            tungstenite::Message::Close(reply) => {
                feed.broadcaster.close(self.cursor_id, encode_control_frame(Frame::close(reply)));
            }
            _ => {}
        }
    }

    /// Executes `message` if it is a command, and otherwise queues it for the path's spout.
    fn handle_data(&mut self, message: Message, feed: &mut Feed, router: &Router) {
        let (broadcaster, cursor_id) = (&mut feed.broadcaster, self.cursor_id);
        let Some(request) = &self.request else { return broadcaster.counts.ignored += 1 };
        let has_topics = broadcaster.settings.routing == Routing::Topics;
        let command = message.as_text().filter(|_| has_topics).and_then(Command::parse);
        self.unsent_reply_count += usize::from(command.is_some());
        match command {
            Some(Ok(Command::Subscribe(topics))) => {
                match router.authorize_topics(&request.view(), &broadcaster.settings, &topics) {
                    Ok(()) => broadcaster.subscribe(cursor_id, topics),
                    Err(denied) => broadcaster.send_notice(cursor_id, &Notice::Refused(denied.to_string())),
                }
            }
            Some(Ok(Command::Unsubscribe(topics))) => broadcaster.unsubscribe(cursor_id, topics),
            Some(Err(cause)) => broadcaster.send_notice(cursor_id, &Notice::Refused(cause)),
            None if feed.path.incoming.push(Received { client: self.id, request: request.clone(), message }) => {
                broadcaster.counts.received += 1;
            }
            None => broadcaster.counts.ignored += 1,
        }
    }
}
