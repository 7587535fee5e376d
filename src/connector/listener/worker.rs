//! A pinned worker thread that decodes requests, and the event loop's link to it.

use std::collections::VecDeque;
use std::io::{self, ErrorKind, Read, Write};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::thread::JoinHandle;
use std::time::Instant;

use bytes::Bytes;
use crossbeam_channel::{Receiver, Sender};
use mio::{Interest, Registry, Token};

use super::limits::Limits;
use super::processor::{RequestProcessor, RoutedRequest};
use super::request_batch::{RequestBatch, decode_batch};
use super::state::ListenerState;
use super::transport::{BatchTransport, SHUTDOWN_REQUEST, TRANSPORT_TIMEOUT, TransportEvent};
use crate::Pin;
use crate::http::Request;

/// The most batches that have been sent to a worker and not yet processed.
const MAX_IN_FLIGHT_BATCHES: usize = 2;
/// The most empty batches that a link keeps for reuse.
const MAX_SPARE_BATCHES: usize = 16;

/// The flow control between a link and its worker.
#[derive(Debug, Default)]
struct WorkerProgress {
    processed_count: AtomicUsize,
    /// Set while the link has a batch that waits for `processed_count` to grow.
    link_is_waiting: crate::sync::notifier::WaiterFlag,
}

/// The event loop's end of a worker. Dropping it stops the worker.
#[derive(Debug)]
pub(super) struct WorkerLink {
    socket: mio::net::UnixStream,
    thread: Option<JoinHandle<()>>,
    queue: VecDeque<RequestBatch>,
    /// The bytes of the first batch in `queue` that have been written.
    written_bytes: usize,
    /// Whether the last flush ended with `WouldBlock`.
    is_socket_full: bool,
    is_registered: bool,
    spare_batches: Vec<RequestBatch>,
    /// Unbounded, but the server's buffer budget limits its bytes.
    large_bodies: Sender<Bytes>,
    sent_count: usize,
    progress: Arc<WorkerProgress>,
}

impl WorkerLink {
    /// Spawns the worker thread `name`, and waits until it is connected.
    pub(super) fn start<T: BatchTransport>(
        name: String,
        state: &Arc<ListenerState>,
        limits: Limits,
        pin: Pin,
    ) -> io::Result<Self> {
        let (socket_sender, socket_receiver) = crossbeam_channel::bounded(1);
        let (large_bodies, body_receiver) = crossbeam_channel::unbounded();
        let progress = Arc::<WorkerProgress>::default();
        let (worker_state, worker_progress) = (Arc::clone(state), Arc::clone(&progress));
        let thread = state.spawn(name, move || {
            pin.apply();
            match T::connect() {
                Ok((transport, socket)) => {
                    let _ = socket_sender.send(Ok(socket));
                    run_worker(transport, &worker_state, limits, &body_receiver, &worker_progress)
                }
                Err(error) => socket_sender.send(Err(error)).map_err(io::Error::other),
            }
        })?;
        let socket = socket_receiver.recv().map_err(io::Error::other)?.map_err(|error: io::Error| {
            let advice = "set TMPDIR to a writable directory, or use inline(true)";
            io::Error::other(format!("cannot create a worker's private socket: {error}; {advice}"))
        })?;
        Ok(Self {
            socket: mio::net::UnixStream::from_std(socket),
            thread: Some(thread),
            queue: VecDeque::new(),
            written_bytes: 0,
            is_socket_full: false,
            is_registered: false,
            spare_batches: Vec::new(),
            large_bodies,
            sent_count: 0,
            progress,
        })
    }

    /// Registers the socket under `token` only while it is full. Otherwise each read by the worker would be an event.
    pub(super) fn update_registration(&mut self, registry: &Registry, token: Token) -> io::Result<()> {
        match (std::mem::replace(&mut self.is_registered, self.is_socket_full), self.is_socket_full) {
            (false, true) => registry.register(&mut self.socket, token, Interest::WRITABLE),
            (true, false) => registry.deregister(&mut self.socket),
            _ => Ok(()),
        }
    }

    /// Queues `request`. Returns whether its body must follow through [`send_large_body`](Self::send_large_body).
    pub(super) fn push(&mut self, routed: RoutedRequest, request: Request<'_>) -> bool {
        let is_last_being_written = self.written_bytes > 0 && self.queue.len() == 1;
        if is_last_being_written || self.queue.back().is_none_or(RequestBatch::is_full) {
            self.queue.push_back(self.spare_batches.pop().unwrap_or_default());
        }
        self.queue.back_mut().is_some_and(|batch| batch.push(routed, request))
    }

    pub(super) fn send_large_body(&self, body: Bytes) {
        // This fails only if the worker has failed, which ends the job.
        let _ = self.large_bodies.send(body);
    }

    /// Writes queued batches. A batch that is not full waits until the worker is idle, so batches grow with load.
    pub(super) fn flush(&mut self) -> io::Result<()> {
        self.is_socket_full = false;
        while let Some(batch) = self.queue.front() {
            let max_in_flight = if batch.is_full() { MAX_IN_FLIGHT_BATCHES } else { 1 };
            if self.written_bytes == 0 && !self.poll_capacity(max_in_flight) {
                break;
            }
            match self.write_front() {
                Err(error) if error.kind() == ErrorKind::WouldBlock => {
                    self.is_socket_full = true;
                    break;
                }
                result => result?,
            }
        }
        Ok(())
    }

    /// Returns whether fewer than `max_in_flight` batches are in flight. If not, the worker notifies the event loop
    /// after its next batch.
    fn poll_capacity(&self, max_in_flight: usize) -> bool {
        let has_capacity = || self.sent_count.wrapping_sub(self.progress.processed_count.load(SeqCst)) < max_in_flight;
        has_capacity() || {
            self.progress.link_is_waiting.set();
            has_capacity()
        }
    }

    /// Makes one write of the first batch in the queue, and removes the batch if that completes it.
    fn write_front(&mut self) -> io::Result<()> {
        let Some(batch) = self.queue.front_mut() else { return Ok(()) };
        self.written_bytes += self.socket.write(&batch.finish()[self.written_bytes..])?;
        if self.written_bytes == batch.len() {
            batch.clear();
            self.spare_batches.extend(self.queue.pop_front());
            self.spare_batches.truncate(MAX_SPARE_BATCHES);
            self.written_bytes = 0;
            self.sent_count += 1;
        }
        Ok(())
    }

    /// Completes any partly written batch, which would block the transport forever, and then stops the worker.
    fn shut_down(&mut self) -> io::Result<()> {
        let socket = socket2::SockRef::from(&self.socket);
        socket.set_nonblocking(false)?;
        socket.set_write_timeout(Some(TRANSPORT_TIMEOUT))?;
        socket.set_read_timeout(Some(TRANSPORT_TIMEOUT))?;
        while self.written_bytes > 0 {
            self.write_front()?;
        }
        self.socket.write_all(SHUTDOWN_REQUEST)?;
        self.socket.read_to_end(&mut Vec::new()).map(drop)
    }
}

impl Drop for WorkerLink {
    fn drop(&mut self) {
        let Some(thread) = self.thread.take().filter(|thread| !thread.is_finished()) else {
            return;
        };
        match self.shut_down() {
            Ok(()) => drop(thread.join()),
            Err(error) => log::error!("listener: detached a worker that is blocked in a decoder or a hook: {error}"),
        }
    }
}

fn run_worker(
    mut transport: impl BatchTransport,
    state: &Arc<ListenerState>,
    limits: Limits,
    large_bodies: &Receiver<Bytes>,
    progress: &WorkerProgress,
) -> io::Result<()> {
    let mut processor = RequestProcessor::new(Arc::clone(state), limits, transport.create_waker());
    loop {
        let event = transport.receive(processor.get_deadline())?;
        let now = Instant::now();
        match event {
            TransportEvent::Shutdown => return Ok(()),
            TransportEvent::Interrupted => {
                processor.flush(now);
                state.server.notify();
            }
            TransportEvent::Batch(body) => {
                decode_batch(body, large_bodies.try_iter(), |routed, request, body| {
                    processor.process(routed, request, body, now)
                })
                .ok_or(ErrorKind::InvalidData)?;
                processor.flush(now);
                progress.processed_count.fetch_add(1, SeqCst);
                if progress.link_is_waiting.is_set() || !state.server.replies.is_empty() {
                    progress.link_is_waiting.clear();
                    state.server.notify();
                }
            }
        }
    }
}
