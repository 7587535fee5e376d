//! An opened route, as the listener's threads and the route's spout share it.

use std::sync::Arc;
use std::task::Waker;

use parking_lot::Mutex;

use super::admission_limiter::AdmissionLimiter;
use super::content::Content;
use super::options::Options;
use super::outcome::{BodyOutcome, ReplyPolicy};
use super::outcome_table::OutcomeTable;
use super::stats::ItemCounts;
use crate::api::kit::ReplySlot;
use crate::http::{Reply, ReplyQueue, RequestId, Response};
use crate::journal::{IdempotencyKey, KeyId};

/// An opened route, with its item type erased.
pub(super) struct Endpoint {
    pub(super) options: Options,
    pub(super) limiter: Arc<AdmissionLimiter>,
    pub(super) counts: ItemCounts,
    pub(super) policy: ReplyPolicy,
    /// The outcomes of requests, by idempotency key.
    pub(super) outcomes: Mutex<OutcomeTable>,
    pub(super) replies: Arc<ReplyQueue>,
    /// Wakes the route's spout.
    pub(super) spout: Waker,
    /// Creates the producer for one request processor.
    pub(super) create_producer: Box<dyn Fn() -> Box<dyn RouteProducer> + Send + Sync>,
}

impl Endpoint {
    /// Sends the reply for `outcome` to `target` and to the duplicate requests that wait for it.
    #[inline]
    pub(super) fn complete_request(&self, target: ReplyTarget, outcome: BodyOutcome) {
        let reply = match (target.slot.filter(|_| outcome.unprocessed.is_empty()), target.key_id) {
            (Some(slot), key_id) => {
                let reply = self.policy.build_call_reply(slot.take_result());
                key_id.into_iter().for_each(|key_id| self.outcomes.lock().complete_call(key_id, &reply, &self.replies));
                reply
            }
            (None, Some(key_id)) => self.outcomes.lock().complete(key_id, outcome, &self.replies),
            (None, None) => outcome.build_reply(self.policy),
        };
        if let Some(request_id) = target.request_id {
            self.replies.push(request_id, reply);
        }
    }

    /// Sends `reply` to `target` and the duplicate requests that wait for it, without storing an outcome.
    pub(super) fn cancel_request(&self, target: &ReplyTarget, reply: Reply) {
        if let Some(key_id) = target.key_id {
            self.outcomes.lock().cancel(key_id, &reply, &self.replies);
        }
        if let Some(request_id) = target.request_id {
            self.replies.push(request_id, reply);
        }
    }
}

impl std::fmt::Debug for Endpoint {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Endpoint").field(&self.options.path).finish()
    }
}

/// The recipients of a request's outcome.
#[derive(Debug)]
pub(super) struct ReplyTarget {
    /// The request to reply to. `None` once it has timed out and been answered with 504.
    pub(super) request_id: Option<RequestId>,
    /// The request's key in [`Endpoint::outcomes`].
    pub(super) key_id: Option<KeyId>,
    /// The reply slot, if the request's item is a call.
    pub(super) slot: Option<Arc<ReplySlot<Response>>>,
}

/// Collects the requests of one request processor for one route into a batch.
pub(super) trait RouteProducer: Send {
    /// Adds all items of a body to the batch, or on an error none. Returns the batch's new item count.
    fn stage(
        &mut self,
        endpoint: &Endpoint,
        request_id: RequestId,
        key: Option<IdempotencyKey>,
        content: &Content<'_>,
    ) -> Result<usize, Reply>;

    /// Sends the batch to the spout. Its requests are admitted from this point on.
    fn submit(&mut self, endpoint: &Arc<Endpoint>);
}
