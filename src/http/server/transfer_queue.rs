//! The queue through which a server receives connections that another server has accepted.

use parking_lot::Mutex;

use crate::http::origins::Cors;
use crate::http::reader::RequestReader;
use crate::http::stream::Stream;

/// A connection whose current request is complete, and has passed the `Host` and `Origin` checks.
#[derive(Debug)]
pub(super) struct TransferredConnection {
    /// Not registered with any poll.
    pub(super) stream: Stream,
    pub(super) reader: RequestReader,
    pub(super) cors: Cors,
}

/// It is bounded by the connection limit of the sending server, which counts its entries.
#[derive(Debug, Default)]
pub(crate) struct TransferQueue(Mutex<State>);

#[derive(Debug, Default)]
struct State {
    connections: Vec<TransferredConnection>,
    is_closed: bool,
}

impl TransferQueue {
    pub(crate) fn is_open(&self) -> bool {
        !self.0.lock().is_closed
    }

    /// Enqueues `connection`, or drops it if the queue is closed.
    pub(super) fn push(&self, connection: TransferredConnection) {
        let mut state = self.0.lock();
        if !state.is_closed {
            state.connections.push(connection);
        }
    }

    /// Makes [`push`](Self::push) drop further connections.
    pub(super) fn close(&self) {
        self.0.lock().is_closed = true;
    }

    /// Calls `access` with the queued connections, under the queue's lock.
    pub(super) fn with_connections<R>(&self, access: impl FnOnce(&mut Vec<TransferredConnection>) -> R) -> R {
        access(&mut self.0.lock().connections)
    }
}
