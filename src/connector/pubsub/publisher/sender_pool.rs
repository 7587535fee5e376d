//! The threads that send batches to the service, and the state that they share with callers.

use std::sync::Arc;
use std::task::Waker;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex, MutexGuard};
use ureq::http::Method;

use super::backlog::{AddedMessage, Backlog, Batch, EncodedMessage, Thresholds};
use super::receipt::Receipt;
use crate::connector::pubsub::name::Name;
use crate::connector::pubsub::rpc_client::{Call, RpcClient, spawn};
use crate::connector::pubsub::wire::MessageIds;
use crate::connector::pubsub::{Code, Error, Message, PublisherStats};

#[derive(Clone, Copy, Debug)]
pub(super) struct Settings {
    pub(super) thresholds: Thresholds,
    pub(super) concurrency: usize,
    pub(super) max_messages: usize,
    pub(super) max_bytes: usize,
    pub(super) timeout: Duration,
}

pub(super) struct SenderPool {
    pub(super) topic: Name,
    path: String,
    rpc: Arc<RpcClient>,
    settings: Settings,
    /// If a sink owns this pool: the waker of its task, which is woken when a batch has a result.
    waker: Option<Waker>,
    pub(super) state: Mutex<State>,
    /// Senders wait here for a batch.
    work_available: Condvar,
    /// Callers wait here for capacity, or for a flush.
    batch_completed: Condvar,
}

#[derive(Default)]
pub(super) struct State {
    pub(super) backlog: Backlog,
    threads: Vec<JoinHandle<()>>,
    is_closed: bool,
    published: u64,
    failed: u64,
    /// The first failure that no flush has reported, and how many messages have failed since the last flush.
    unreported: Option<(Error, u64)>,
    /// For a sink, the batches that have a result, without their bodies.
    pub(super) batch_results: Vec<(Batch, Result<(), Error>)>,
}

impl SenderPool {
    /// Starts one thread. Pool threads start the others as needed, so none inherits the core of a pinned caller.
    pub(super) fn start(
        topic: Name,
        rpc: Arc<RpcClient>,
        settings: Settings,
        waker: Option<Waker>,
    ) -> Result<Arc<Self>, Error> {
        let state = Mutex::new(State { backlog: Backlog::new(settings.thresholds), ..State::default() });
        let (path, work_available, batch_completed) = (topic.get_path(":publish"), Condvar::new(), Condvar::new());
        let pool = Arc::new(Self { topic, path, rpc, settings, waker, state, work_available, batch_completed });
        pool.add_thread(&mut pool.state.lock())?;
        Ok(pool)
    }

    fn add_thread(self: &Arc<Self>, state: &mut State) -> Result<(), Error> {
        let pool = self.clone();
        state.threads.push(spawn("publish", move || pool.run())?);
        Ok(())
    }

    /// Queues a message. At capacity, blocks if `may_block`, and otherwise returns the message.
    pub(super) fn publish(&self, message: Message, may_block: bool) -> Result<Receipt, Message> {
        let encoded = EncodedMessage::new(&message);
        let mut state = self.state.lock();
        let encoded = match encoded {
            Ok(encoded) => encoded,
            Err(error) => {
                // Publishing later messages of this key would break its order.
                state.backlog.pause(&message.ordering_key, &error);
                return Ok(Receipt::from_error(state.count_failure(1, error)));
            }
        };
        while !self.has_capacity_for(&state, encoded.len()) {
            self.expire_delays(&mut state);
            if !may_block {
                return Err(message);
            }
            self.batch_completed.wait(&mut state);
        }
        let added = self.add(&mut state, &message.ordering_key, &encoded);
        Ok(added.map_or_else(Receipt::from_error, |added| added.receipt))
    }

    /// Queues a message even at capacity, and returns the number of its batch.
    pub(super) fn enqueue_unbounded(&self, message: &Message) -> Result<u64, Error> {
        let encoded = EncodedMessage::new(message);
        let mut state = self.state.lock();
        let encoded = encoded.map_err(|error| state.count_failure(1, error))?;
        self.add(&mut state, &message.ordering_key, &encoded).map(|added| added.batch_number)
    }

    fn add(&self, state: &mut State, key: &str, message: &EncodedMessage) -> Result<AddedMessage, Error> {
        let added = state.backlog.add(key, message, Instant::now).map_err(|error| state.count_failure(1, error))?;
        if added.needs_sender {
            self.work_available.notify_one();
        }
        Ok(added)
    }

    /// Returns whether a message of `bytes` is within the pending limits. An empty backlog accepts any size.
    fn has_capacity_for(&self, state: &State, bytes: usize) -> bool {
        let (backlog, settings) = (&state.backlog, &self.settings);
        backlog.messages == 0
            || (backlog.messages < settings.max_messages && backlog.bytes + bytes <= settings.max_bytes)
    }

    /// Makes every waiting batch ready to send, regardless of its delay.
    fn expire_delays(&self, state: &mut State) {
        state.backlog.expire(None);
        if state.backlog.has_work() {
            self.work_available.notify_one();
        }
    }

    /// Returns whether there is capacity. If not, or with `must_flush`, the waiting batches are sent without delay.
    pub(super) fn has_capacity(&self, must_flush: bool) -> bool {
        let mut state = self.state.lock();
        let has_capacity = self.has_capacity_for(&state, 1);
        if must_flush || !has_capacity {
            self.expire_delays(&mut state);
        }
        has_capacity
    }

    pub(super) fn flush(&self) -> Result<(), Error> {
        let mut state = self.state.lock();
        let end = state.backlog.next_number;
        self.expire_delays(&mut state);
        self.batch_completed.wait_while(&mut state, |state| state.backlog.has_batch_below(end));
        match state.unreported.take() {
            None => Ok(()),
            Some((error, 1)) => Err(error),
            Some((error, count)) => Err(error.context(format_args!("{count} messages failed; the first"))),
        }
    }

    /// Sends what is left, and joins the threads.
    pub(super) fn close(&self) -> Result<(), Error> {
        self.state.lock().is_closed = true;
        let flushed = self.flush();
        self.work_available.notify_all();
        // Nothing is left to send, so no thread will start another.
        let threads = std::mem::take(&mut self.state.lock().threads);
        threads.into_iter().for_each(|thread| drop(thread.join()));
        flushed
    }

    /// Fails all that is left, and joins the threads.
    pub(super) fn abort(&self) -> Result<(), Error> {
        self.rpc.transport.cancel();
        self.close()
    }

    pub(super) fn get_stats(&self) -> PublisherStats {
        let state = self.state.lock();
        PublisherStats {
            published: state.published,
            failed: state.failed,
            pending: state.backlog.messages,
            pending_bytes: state.backlog.bytes,
            paused_keys: state.backlog.paused.len(),
            requests: self.rpc.request_count.get(),
            transient_errors: self.rpc.transient_error_count.get(),
            outage: self.rpc.get_outage(),
        }
    }

    fn run(self: Arc<Self>) {
        let mut state = self.state.lock();
        loop {
            let Some(batch) = state.backlog.take(Instant::now()) else {
                match state.backlog.get_next_deadline() {
                    Some(due) => drop(self.work_available.wait_until(&mut state, due)),
                    None if state.is_closed && state.backlog.messages == 0 => return,
                    None => self.work_available.wait(&mut state),
                }
                continue;
            };
            self.ensure_idle_sender(&mut state);
            let ids = MutexGuard::unlocked(&mut state, || self.send(&batch));
            let successors = state.backlog.finish(&batch, ids.as_ref().err());
            self.complete_batch(&mut state, batch, ids);
            successors.into_iter().for_each(|(batch, error)| self.complete_batch(&mut state, batch, Err(error)));
            self.batch_completed.notify_all();
            if let Some(waker) = &self.waker {
                waker.wake_by_ref();
            }
        }
    }

    /// Wakes or starts another thread to serve the backlog, before this one blocks in a request.
    fn ensure_idle_sender(self: &Arc<Self>, state: &mut State) {
        let has_work = state.backlog.has_work();
        if state.threads.len() > state.backlog.in_flight.len() {
            if has_work {
                self.work_available.notify_one();
            }
        } else if state.threads.len() < self.settings.concurrency
            && (has_work || !state.is_closed)
            && let Err(error) = self.add_thread(state)
        {
            log::warn!("{error}; publishing with fewer");
        }
    }

    fn send(&self, batch: &Batch) -> Result<MessageIds, Error> {
        let deadline = batch.opened + self.settings.thresholds.delay + self.settings.timeout;
        let reply = if Instant::now() < deadline {
            self.rpc.call::<MessageIds>(&Call::new(Method::POST, &self.path, Some(&batch.body)), deadline)
        } else {
            Err(Error::new(Code::DeadlineExceeded, "timed out behind earlier messages"))
        };
        let ids = reply.and_then(|ids| match ids.len() {
            count if count == batch.count => Ok(ids),
            count => Err(Error::new(Code::Internal, format!("got {count} ids for {} messages", batch.count))),
        });
        ids.map_err(|error| error.context(format_args!("publishing to {}", self.topic)))
    }

    fn complete_batch(&self, state: &mut State, mut batch: Batch, ids: Result<MessageIds, Error>) {
        let result = match &ids {
            Ok(_) => {
                state.published += batch.count as u64;
                Ok(())
            }
            Err(error) => Err(state.count_failure(batch.count, error.clone())),
        };
        batch.result_slot.update(|slot| *slot = Some(ids));
        if self.waker.is_some() {
            batch.body = Vec::new();
            state.batch_results.push((batch, result));
        }
    }
}

impl State {
    fn count_failure(&mut self, messages: usize, error: Error) -> Error {
        self.failed += messages as u64;
        self.unreported.get_or_insert_with(|| (error.clone(), 0)).1 += messages as u64;
        error
    }
}
