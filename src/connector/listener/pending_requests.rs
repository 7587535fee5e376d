//! The requests whose tuples are in the job. Each gets its reply when the last of its tuples settles.

use std::ops::Range;
use std::sync::Arc;

use super::endpoint::{Endpoint, ReplyTarget};
use super::outcome::{BodyOutcome, ItemFailure, build_timeout_reply};
use crate::Failure;
use crate::api::kit::{FailureSlot, ReplySlot};
use crate::http::{Reply, Response};
use crate::kit::{PendingRange, PendingRanges};

struct PendingRequest {
    target: ReplyTarget,
    /// Lists the items that have failed so far, in the order of failure.
    outcome: BodyOutcome,
}

impl PendingRange<PendingRequest> {
    fn build_timeout_reply(&self) -> Reply {
        let outcome = &self.value.outcome;
        build_timeout_reply(self.count_unsettled() as usize + outcome.unprocessed.len(), outcome.item_count)
    }
}

pub(super) struct PendingRequests {
    endpoint: Arc<Endpoint>,
    requests: PendingRanges<PendingRequest>,
}

impl PendingRequests {
    pub(super) fn new(endpoint: Arc<Endpoint>) -> Self {
        Self { endpoint, requests: PendingRanges::default() }
    }

    /// Adds the request whose items were emitted as the tuples `ids`.
    #[inline]
    pub(super) fn insert(&mut self, ids: Range<u64>, target: ReplyTarget) {
        let outcome = BodyOutcome::new((ids.end - ids.start) as usize);
        self.requests.insert(ids, PendingRequest { target, outcome });
    }

    /// Replies to each request whose last unsettled tuples are in `ids`.
    pub(super) fn settle(&mut self, ids: Range<u64>) {
        let pending_count = self.requests.len();
        self.requests.settle(ids, |PendingRange { value: PendingRequest { target, mut outcome }, .. }| {
            outcome.unprocessed.sort_unstable();
            self.endpoint.complete_request(target, outcome);
        });
        if self.requests.len() < pending_count {
            self.endpoint.replies.notify();
        }
    }

    /// Settles the tuple `id`, which changed no state unless it timed out or the job stopped.
    pub(super) fn fail(&mut self, id: u64, failure: &Failure) {
        let is_unknown = failure.is_timeout() || failure.is_stopped();
        self.settle_failed(id, if is_unknown { ItemFailure::Unknown } else { ItemFailure::Failed });
    }

    /// Lists the tuple `id` in its request's 422. Returns false, and does not settle the tuple, if neither that request
    /// nor a retry can be told.
    pub(super) fn reject(&mut self, id: u64) -> bool {
        // After a 504, the client's retry with the same key gets the 422.
        let has_recipient =
            self.get_target(id).is_some_and(|target| target.request_id.is_some() || target.key_id.is_some());
        if has_recipient {
            self.settle_failed(id, ItemFailure::Rejected);
        }
        has_recipient
    }

    fn settle_failed(&mut self, id: u64, failure: ItemFailure) {
        if let Some(request) = self.requests.get_mut(id) {
            let index = (id - request.get_ids().start) as usize;
            request.value.outcome.unprocessed.push((index, failure));
        }
        self.settle(id..id + 1);
    }

    /// Sends 504 for the request of the tuple `id`. Its idempotency key stays pending until its tuples settle.
    pub(super) fn send_timeout_reply(&mut self, id: u64) {
        if let Some(request) = self.requests.get_mut(id)
            && let Some(request_id) = request.value.target.request_id.take()
        {
            self.endpoint.replies.push(request_id, request.build_timeout_reply());
            self.endpoint.replies.notify();
        }
    }

    fn get_target(&self, id: u64) -> Option<&ReplyTarget> {
        self.requests.get(id).map(|request| &request.value.target)
    }

    /// Returns the reply slot of the tuple `id`, if it is a call.
    pub(super) fn get_slot(&self, id: u64) -> Option<&Arc<ReplySlot<Response>>> {
        self.get_target(id)?.slot.as_ref()
    }

    /// If the tuple `id` is a call, makes `failure` its result.
    pub(super) fn record_final_failure(&self, id: u64, failure: &Failure) {
        self.get_slot(id).into_iter().for_each(|slot| slot.set_failure(failure));
    }

    /// Sends 504 for every request, because the route is closing.
    pub(super) fn cancel_all(&mut self) {
        for request in self.requests.drain() {
            self.endpoint.cancel_request(&request.value.target, request.build_timeout_reply());
        }
        self.endpoint.replies.notify();
    }
}
