//! The queue through which any thread replies to a deferred request (one whose handler returned `Action::Defer`).
//!
//! Waking the event loop to drain the queue takes a system call only if the loop is blocked in `poll`.

use std::io::{self, ErrorKind};
use std::sync::Arc;
use std::task::Wake;
use std::time::Instant;

use crossbeam_channel::{Receiver, Sender};
use mio::{Events, Poll, Token};
use parking_lot::Mutex;

use super::reply::Reply;
use crate::sync::notifier::{Parker, TaskNotifier};

/// Identifies a deferred request. Exactly one reply must be pushed for each id.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct RequestId {
    /// The key of the connection, which is reused after the connection closes.
    pub(crate) connection: usize,
    /// Unique within the server, so a late reply cannot reach the next connection with the same key.
    pub(crate) serial: u64,
    /// The bytes charged to the server's buffer budget until the reply is pushed.
    pub(crate) bytes: usize,
}

/// Multi-producer queue of `(RequestId, Reply)` that the event loop drains.
#[derive(Debug)]
pub(crate) struct ReplyQueue {
    sender: Sender<(RequestId, Reply)>,
    /// Unbounded, but holds at most one entry for each deferred request.
    receiver: Receiver<(RequestId, Reply)>,
    notifier: Arc<TaskNotifier>,
    parker: Arc<Parker>,
    poll_waker: Arc<PollWaker>,
}

impl Default for ReplyQueue {
    fn default() -> Self {
        let (sender, receiver) = crossbeam_channel::unbounded();
        let (notifier, poll_waker) = (TaskNotifier::new(), Arc::<PollWaker>::default());
        let parker = Arc::new(Parker::new(Arc::clone(&poll_waker).into()));
        notifier.attach(&parker);
        Self { sender, receiver, notifier, parker, poll_waker }
    }
}

impl ReplyQueue {
    /// Enqueues `reply`. From another thread, call [`notify`](Self::notify) after a batch of pushes.
    pub(crate) fn push(&self, request_id: RequestId, reply: Reply) {
        let _ = self.sender.send((request_id, reply));
    }

    /// Makes the event loop run another iteration. Makes a system call only if the loop is blocked in `poll`.
    pub(crate) fn notify(&self) {
        self.notifier.notify();
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.receiver.is_empty()
    }

    /// Removes the replies that are queued at the time of the call.
    pub(super) fn drain(&self) -> impl Iterator<Item = (RequestId, Reply)> {
        self.receiver.try_iter().take(self.receiver.len())
    }

    /// Registers a waker with `poll`, so that a notification while the loop is blocked produces an event for `token`.
    pub(super) fn attach(&self, poll: &Poll, token: Token) -> io::Result<()> {
        mio::Waker::new(poll.registry(), token).map(|waker| *self.poll_waker.0.lock() = Some(waker))
    }

    /// Closes the waker's descriptor, which handles that outlive the loop would otherwise keep open.
    pub(super) fn detach(&self) {
        *self.poll_waker.0.lock() = None;
    }

    /// Polls for events. Blocks until `deadline` at most, and only if `may_block` and no notification is pending.
    /// Returns whether it was allowed to block.
    pub(super) fn poll(
        &self,
        poll: &mut Poll,
        events: &mut Events,
        may_block: bool,
        deadline: Option<Instant>,
    ) -> io::Result<bool> {
        let blocks = may_block && self.parker.prepare_park(std::iter::once(&*self.notifier));
        let get_timeout = || deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
        let result = poll.poll(events, if blocks { get_timeout() } else { Some(Default::default()) });
        self.parker.finish_park();
        self.notifier.take_notification();
        match result {
            Err(error) if error.kind() != ErrorKind::Interrupted => Err(error),
            _ => Ok(blocks),
        }
    }
}

/// The obligation to reply to one deferred request, from any thread. Dropping it sends 503, or 500 during a panic.
#[derive(Debug)]
pub(crate) struct Responder {
    request_id: RequestId,
    replies: Arc<ReplyQueue>,
    reply: Option<Reply>,
}

impl Responder {
    pub(super) fn new(request_id: RequestId, replies: Arc<ReplyQueue>) -> Self {
        Self { request_id, replies, reply: None }
    }

    pub(crate) fn send(mut self, reply: Reply) {
        self.reply = Some(reply);
    }
}

impl Drop for Responder {
    fn drop(&mut self) {
        let reply = self.reply.take().unwrap_or_else(|| match std::thread::panicking() {
            true => Reply::text(500, "the request's handler failed"),
            false => Reply::unavailable("the request cannot be served now"),
        });
        self.replies.push(self.request_id, reply);
        self.replies.notify();
    }
}

/// Unparks a thread that blocks in a `mio` poll.
#[derive(Debug, Default)]
struct PollWaker(Mutex<Option<mio::Waker>>);

impl Wake for PollWaker {
    fn wake(self: Arc<Self>) {
        if let Some(Err(error)) = self.0.lock().as_ref().map(mio::Waker::wake) {
            log::error!("cannot wake a port's thread: {error}");
        }
    }
}

impl Wake for ReplyQueue {
    fn wake(self: Arc<Self>) {
        self.notify();
    }
}
