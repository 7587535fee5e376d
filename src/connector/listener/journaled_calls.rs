//! The spout of a `with_reply` route in a job with a state directory: a journal whose requests are answered when their
//! tuples settle, instead of when they are on disk.

use std::ops::Range;
use std::sync::Arc;

use crossbeam_channel::Receiver;
use serde_json::Value;

use super::durable::RouteSource;
use super::endpoint::{Endpoint, ReplyTarget};
use super::options::SlotSetter;
use super::pending_requests::PendingRequests;
use crate::http::Reply;
use crate::kit::Journaled;
use crate::storage::Snapshot;
use crate::{Context, Emitter, Failure, Next, Outcome, Spout};

pub(super) struct JournaledCalls<T: Send + 'static> {
    /// Dropped before `calls`: that stops the journal's thread, which sends to `calls`.
    journal: Journaled<RouteSource<T>>,
    calls: WrittenCalls,
    set_slot: SlotSetter<T>,
}

/// The requests of this run that are on disk and have no reply.
struct WrittenCalls {
    endpoint: Arc<Endpoint>,
    /// The requests that are not emitted yet, in the journal's order. Each has one item. The route's limiter bounds it.
    unemitted: Receiver<ReplyTarget>,
    emitted: PendingRequests,
    emitted_count: u64,
}

impl WrittenCalls {
    fn cancel_all(&mut self) {
        for target in self.unemitted.try_iter() {
            let message = "the job has stopped; this request is on disk, and is processed at the next start";
            self.endpoint.cancel_request(&target, Reply::text(504, message));
        }
        self.emitted.cancel_all();
    }
}

/// Replies to pending requests even if the task panicked, in which case it is dropped without being closed.
impl Drop for WrittenCalls {
    fn drop(&mut self) {
        self.cancel_all();
    }
}

impl<T: Send + 'static> JournaledCalls<T> {
    pub(super) fn new(
        journal: Journaled<RouteSource<T>>,
        endpoint: &Arc<Endpoint>,
        unemitted: Receiver<ReplyTarget>,
        set_slot: SlotSetter<T>,
    ) -> Self {
        let (endpoint, emitted) = (Arc::clone(endpoint), PendingRequests::new(Arc::clone(endpoint)));
        Self { journal, calls: WrittenCalls { endpoint, unemitted, emitted, emitted_count: 0 }, set_slot }
    }

    /// Pairs the newly emitted tuples with their requests. Replayed tuples have none, and precede all others.
    fn track_emitted(&mut self, out: &Emitter<T>) {
        let first_id = self.journal.get_source().replayed_count + self.calls.emitted_count;
        for (id, target) in (first_id..out.next_id()).zip(self.calls.unemitted.try_iter()) {
            self.calls.emitted.insert(id..id + 1, target);
            self.calls.emitted_count += 1;
        }
    }
}

impl<T: Send + 'static> Spout for JournaledCalls<T> {
    type Item = T;

    fn next(&mut self, out: &mut Emitter<T>) -> Outcome<Next> {
        self.journal.next(out).inspect(|_| self.track_emitted(out))
    }

    fn drain(&mut self, out: &mut Emitter<T>) -> Outcome<Next> {
        self.journal.drain(out).inspect(|_| self.track_emitted(out))
    }

    fn ack(&mut self, ids: Range<u64>) {
        self.calls.emitted.settle(ids.clone());
        self.journal.ack(ids);
    }

    fn fail(&mut self, id: u64, failure: Failure) -> Result<(), Failure> {
        self.calls.emitted.fail(id, &failure);
        self.journal.fail(id, failure)
    }

    fn on_timeout(&mut self, id: u64) {
        self.calls.emitted.send_timeout_reply(id);
    }

    fn on_final_failure(&mut self, id: u64, failure: &Failure) {
        self.calls.emitted.record_final_failure(id, failure);
    }

    fn reload(&mut self, id: u64) -> Outcome<Option<T>> {
        let mut item = self.journal.reload(id)?;
        if let Some((item, slot)) = item.as_mut().zip(self.calls.emitted.get_slot(id)) {
            (self.set_slot)(item, Arc::clone(slot));
        }
        Ok(item)
    }

    fn describe(&mut self, id: u64, failure: &Failure) -> Option<Value> {
        self.journal.describe(id, failure)
    }

    fn decode(&mut self, data: &Value) -> Outcome<Vec<T>> {
        self.journal.decode(data)
    }

    fn save(&mut self, state: &mut Snapshot) -> Outcome {
        self.journal.save(state)
    }

    fn save_unfinished(&mut self, ids: &[u64], state: &mut Snapshot) -> Outcome<bool> {
        self.journal.save_unfinished(ids, state)
    }

    fn committed(&mut self) {
        self.journal.committed();
    }

    fn queued(&self) -> usize {
        self.journal.queued()
    }

    fn close(&mut self, cx: &Context) -> Outcome {
        let result = self.journal.close(cx);
        self.calls.cancel_all();
        result
    }
}
