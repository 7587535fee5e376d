//! The spout of the messages that WebSocket clients send.

use std::fmt;

use super::incoming_queue::Received;
use super::lease::Lease;
use crate::api::kit::SourceQueue;
use crate::{Context, Emitter, Needs, Next, Outcome, Spout};

const DEFAULT_MAX_MESSAGE_BYTES: usize = 1 << 20;

/// A spout of the messages that WebSocket clients send on a path, from
/// [`HttpSink::incoming`](super::HttpSink::incoming).
///
/// Each client's messages keep their order. Under backpressure, the sink stops reading from clients. The spout ends
/// when the job drains, or when the sink on the same path ends.
pub struct Incoming {
    lease: Lease,
    queue: SourceQueue<Received>,
}

impl Incoming {
    pub(super) fn new(lease: Lease) -> Self {
        Self { queue: lease.path.incoming.open(), lease }.max_message(DEFAULT_MAX_MESSAGE_BYTES)
    }

    /// Sets the maximum size of a message. A client that sends a larger one is closed with code 1009. Default: 1 MiB.
    #[must_use]
    pub fn max_message(self, bytes: usize) -> Self {
        self.lease.path.settings.lock().max_message_bytes = bytes;
        self
    }
}

impl Spout for Incoming {
    type Item = Received;

    fn needs(&self) -> Needs {
        self.lease.needs()
    }

    fn open(&mut self, cx: &mut Context) -> Outcome {
        self.queue.open(cx)?;
        self.lease.open(cx)
    }

    fn next(&mut self, out: &mut Emitter<Received>) -> Outcome<Next> {
        let mut size = 0;
        let next = self.queue.take(out.room(), |messages| {
            out.emit_all(messages.inspect(|received| size += received.get_queued_size()));
        });
        if self.lease.path.incoming.release(size) {
            self.lease.notify_sink();
        }
        Ok(next)
    }

    fn drain(&mut self, out: &mut Emitter<Received>) -> Outcome<Next> {
        self.lease.path.incoming.close();
        self.lease.finish();
        self.lease.notify_sink();
        self.next(out)
    }

    fn queued(&self) -> usize {
        self.queue.count_queued()
    }

    fn close(&mut self, cx: &Context) -> Outcome {
        self.lease.path.incoming.close();
        self.lease.close(cx.deadline())
    }
}

impl fmt::Debug for Incoming {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Incoming({})", self.lease.sink.format_url("ws", &self.lease.path.name))
    }
}
