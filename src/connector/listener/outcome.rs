//! The outcome of each item of a request's body, and the reply that reports it.

use serde_json::json;

use super::options::{Options, ReplyWhen};
use crate::api::kit::CallError;
use crate::http::{Reply, Response};

/// Why an item is not processed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum ItemFailure {
    /// It failed and changed no state, so it may be sent again.
    Failed,
    /// It was a late event, or failed after it had changed state. It must not be sent again.
    Rejected,
    /// It timed out or the job stopped, so it may have been processed.
    Unknown,
}

/// The properties of a route that decide its replies.
#[derive(Clone, Copy, Debug)]
pub(super) struct ReplyPolicy {
    /// The status of a request that succeeded, unless a stage has set its response.
    success_status: u16,
    /// Whether the client needs the response that a stage has set, so that no other success can replace it.
    is_response_required: bool,
    /// Whether a stateful stage is downstream, which would count a resent item twice.
    feeds_state: bool,
}

impl ReplyPolicy {
    pub(super) fn new(options: &Options, feeds_state: bool) -> Self {
        // Slack requires exactly 200, and a webhook's sender treats 410 as a failure.
        let is_response_required = options.answers_calls && options.webhook.is_none();
        let is_queued = options.reply_when == ReplyWhen::Queued && !options.is_durable && options.webhook.is_none();
        let success_status = if is_response_required {
            204
        } else if is_queued {
            202
        } else {
            200
        };
        Self { success_status, is_response_required, feeds_state }
    }

    #[inline]
    pub(super) fn build_success_reply(self) -> Reply {
        Reply::new(self.success_status)
    }

    /// The reply to a duplicate of an accepted request, of which only the idempotency key is stored.
    pub(super) fn build_duplicate_reply(self) -> Reply {
        if !self.is_response_required {
            return self.build_success_reply();
        }
        let cause = "a request with this Idempotency-Key was accepted earlier, and its response is no longer stored";
        Reply::text(410, format!("{cause}; it was not executed again"))
    }

    /// The reply for the `result` of a call whose tuple was acked.
    pub(super) fn build_call_reply(self, result: Result<Response, CallError>) -> Reply {
        match result {
            Ok(response) => response.into(),
            Err(CallError::Unanswered) => self.build_success_reply(),
            Err(CallError::Failed(failure)) if failure.has_changed_state() => {
                BodyOutcome { item_count: 1, unprocessed: vec![(0, ItemFailure::Rejected)] }.build_reply(self)
            }
            Err(CallError::Failed(_)) => Reply::text(500, "the item failed in the job, and is now a dead letter"),
        }
    }
}

#[derive(Clone, Debug)]
pub(super) struct BodyOutcome {
    pub(super) item_count: usize,
    /// The index in the body of each item that is not processed, in ascending order.
    pub(super) unprocessed: Vec<(usize, ItemFailure)>,
}

impl BodyOutcome {
    pub(super) fn new(item_count: usize) -> Self {
        Self { item_count, unprocessed: Vec::new() }
    }

    pub(super) fn list_indexes(&self, failure: ItemFailure) -> impl Iterator<Item = usize> {
        self.unprocessed.iter().filter(move |item| item.1 == failure).map(|&(index, _)| index)
    }

    pub(super) fn count_items(&self, failure: ItemFailure) -> usize {
        self.list_indexes(failure).count()
    }

    /// The outcome of the whole body after `retry`, an attempt that had only the failed items.
    pub(super) fn merge_retry(mut self, retry: &Self) -> Self {
        let body_indexes = Vec::from_iter(self.list_indexes(ItemFailure::Failed));
        self.unprocessed.retain(|&(_, failure)| failure != ItemFailure::Failed);
        let retried = retry.unprocessed.iter();
        self.unprocessed.extend(retried.filter_map(|&(index, failure)| Some((*body_indexes.get(index)?, failure))));
        self.unprocessed.sort_unstable();
        self
    }

    /// Builds the reply. It omits a bolt's error text, which could leak details to clients; the job's report has that.
    #[inline]
    pub(super) fn build_reply(&self, policy: ReplyPolicy) -> Reply {
        if self.unprocessed.is_empty() { policy.build_success_reply() } else { self.build_error_reply(policy) }
    }

    #[cold]
    fn build_error_reply(&self, policy: ReplyPolicy) -> Reply {
        let (item_count, unprocessed_count) = (self.item_count, self.unprocessed.len());
        let [failed_count, rejected_count, unknown_count] =
            [ItemFailure::Failed, ItemFailure::Rejected, ItemFailure::Unknown].map(|failure| self.count_items(failure));
        // After a 500, a client sends the whole body again.
        let is_resend_safe = failed_count == item_count || (!policy.feeds_state && rejected_count == 0);
        if failed_count > 0 && is_resend_safe {
            Reply::text(500, format!("{unprocessed_count} of {item_count} items failed in the job"))
        } else if unknown_count > 0 {
            build_timeout_reply(unprocessed_count, item_count)
        } else {
            let counted = item_count - unprocessed_count;
            let body = json!({
                "message": format!("{unprocessed_count} of {item_count} items were rejected; the rest were counted"),
                "counted": counted,
                "rejected": Vec::from_iter(self.unprocessed.iter().map(|&(index, _)| index)),
                "retryable": Vec::from_iter(self.list_indexes(ItemFailure::Failed)),
            });
            Reply::new(422).body("application/json", format!("{body}\n"))
        }
    }
}

/// The 504 for a body of which `unknown_count` items are not known to be processed.
pub(super) fn build_timeout_reply(unknown_count: usize, item_count: usize) -> Reply {
    Reply::text(504, format!("the outcome of {unknown_count} of {item_count} items is unknown"))
}
