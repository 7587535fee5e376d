//! Messages from WebSocket clients, and their flow control between the sink's thread and a spout.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use arc_swap::ArcSwapOption;

use crate::api::kit::{InputHandle, SourceQueue};
use crate::http::RequestInfo;

/// Reading from clients pauses while the queue is at this size.
const MAX_QUEUED_BYTES: usize = 4 << 20;

/// A smaller message counts as this size, which also limits the queue to 4,096 messages.
const MIN_MESSAGE_BYTES: usize = 1 << 10;

/// A WebSocket message.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Message {
    /// A text message.
    Text(String),
    /// A binary message.
    Binary(Vec<u8>),
}

impl Message {
    /// The text, if it is a text message.
    pub fn as_text(&self) -> Option<&str> {
        if let Message::Text(text) = self { Some(text) } else { None }
    }

    /// The bytes of either kind.
    pub fn as_bytes(&self) -> &[u8] {
        match self {
            Message::Text(text) => text.as_bytes(),
            Message::Binary(bytes) => bytes,
        }
    }
}

/// Identifies one connection to a port. Ids are never reused, so a client that reconnects gets a new one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ClientId(pub(super) u64);

impl fmt::Display for ClientId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// A message from a client.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Received {
    /// The sender. [`Endpoint::to`](super::Endpoint::to) sends an item to that client only.
    pub client: ClientId,
    /// The request that opened the connection, with its headers, query, peer, certificate and principal.
    pub request: RequestInfo,
    /// The content.
    pub message: Message,
}

impl Received {
    /// Returns the size that counts towards [`MAX_QUEUED_BYTES`].
    pub(super) fn get_queued_size(&self) -> usize {
        self.message.as_bytes().len().max(MIN_MESSAGE_BYTES)
    }
}

/// The sending side of the [`SourceQueue`] of a path's spout.
///
/// The sink's thread cannot block, and must enqueue every message that one read completes. So the queue itself accepts
/// them all, and the thread checks [`has_room`](Self::has_room) before each read.
#[derive(Debug, Default)]
pub(super) struct IncomingQueue {
    /// `None` if the path has no spout, or the queue is closed.
    input: ArcSwapOption<InputHandle<Received>>,
    queued_bytes: AtomicUsize,
}

impl IncomingQueue {
    /// Starts accepting messages, and returns the receiving side.
    pub(super) fn open(&self) -> SourceQueue<Received> {
        let (input, queue) = SourceQueue::new(usize::MAX);
        self.input.store(Some(Arc::new(input)));
        queue
    }

    pub(super) fn is_open(&self) -> bool {
        self.input.load().is_some()
    }

    pub(super) fn has_room(&self) -> bool {
        self.queued_bytes.load(SeqCst) < MAX_QUEUED_BYTES || !self.is_open()
    }

    /// Enqueues `received`. Returns false if the path has no spout, or the queue is closed.
    pub(super) fn push(&self, received: Received) -> bool {
        let size = received.get_queued_size();
        self.queued_bytes.fetch_add(size, SeqCst);
        let is_sent = self.input.load().as_ref().is_some_and(|input| input.try_send(received).is_ok());
        if !is_sent {
            self.release(size);
        }
        is_sent
    }

    /// Records that messages of this total `size` have left the queue. Returns whether it was full.
    pub(super) fn release(&self, size: usize) -> bool {
        self.queued_bytes.fetch_sub(size, SeqCst) >= MAX_QUEUED_BYTES
    }

    /// Rejects further messages. The spout ends once it has emitted those in the queue.
    pub(super) fn close(&self) {
        if self.is_open() {
            self.input.store(None);
        }
    }
}
