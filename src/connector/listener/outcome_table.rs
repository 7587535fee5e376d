//! An in-memory table of the outcome of each request that has an idempotency key. A route with a journal uses it only
//! for `with_reply`, to share a response with duplicates.
//!
//! An item is emitted again only if its last attempt is known to have failed without changing state.

use super::outcome::{BodyOutcome, ItemFailure, ReplyPolicy};
use super::response_cache::ResponseCache;
use crate::http::{Reply, ReplyQueue, RequestId};
use crate::journal::{IdempotencyKey, KeyId, RecentKeys};

/// The maximum number of duplicates that wait for one request. A further one gets 503.
const MAX_WAITERS: usize = 256;
/// The maximum number of unprocessed item indexes that one route stores, at 16 bytes each.
const MAX_STORED_INDEXES: usize = 1 << 20;

/// What to do with a request that has an idempotency key.
#[derive(Debug)]
pub(super) enum Admission {
    /// Emit all of its items.
    All,
    /// Emit the items at these indexes, which ascend.
    Only(Vec<usize>),
    /// Emit nothing. The table replies when the request with the same key completes.
    Deferred,
    /// Emit nothing, and send this reply.
    Reply(Reply),
}

#[derive(Debug)]
struct PendingKey {
    body_hash: u64,
    /// The outcome before this attempt, if this attempt has only the items that had failed.
    previous: Option<BodyOutcome>,
    waiters: Vec<RequestId>,
}

#[derive(Debug)]
struct CompletedKey {
    body_hash: u64,
    /// The outcome, or `None` if every item was processed. Its `unprocessed` list is left empty if storing the list
    /// would have exceeded [`MAX_STORED_INDEXES`].
    partial: Option<Box<BodyOutcome>>,
}

impl CompletedKey {
    fn count_indexes(&self) -> usize {
        self.partial.as_ref().map_or(0, |outcome| outcome.unprocessed.len())
    }
}

#[derive(Debug)]
pub(super) struct OutcomeTable {
    policy: ReplyPolicy,
    /// One entry for each key whose request is queued or being processed, so the route's limits bound its size.
    pending: foldhash::HashMap<KeyId, PendingKey>,
    completed: RecentKeys<CompletedKey>,
    stored_index_count: usize,
    responses: ResponseCache,
}

impl OutcomeTable {
    /// With `has_journal`, the table keeps no completed key without its response, because the journal has those.
    pub(super) fn new(key_limit: usize, policy: ReplyPolicy, has_journal: bool) -> Self {
        let (completed, responses) =
            (RecentKeys::new(if has_journal { 0 } else { key_limit }), ResponseCache::new(key_limit));
        Self { policy, pending: Default::default(), completed, stored_index_count: 0, responses }
    }

    /// Decides which items of a request with `key` to emit. After [`Admission::All`] or [`Admission::Only`], the caller
    /// must [`complete`](Self::complete) or [`cancel`](Self::cancel) the key.
    pub(super) fn admit(&mut self, key: &IdempotencyKey, item_count: usize, request_id: RequestId) -> Admission {
        if let Some(pending) = self.pending.get_mut(&key.id) {
            if pending.body_hash != key.body_hash {
                return Admission::Reply(build_conflict_reply());
            } else if pending.waiters.len() >= MAX_WAITERS {
                let message = format!("{MAX_WAITERS} requests with this Idempotency-Key already wait for the first");
                return Admission::Reply(Reply::unavailable(message));
            }
            pending.waiters.push(request_id);
            return Admission::Deferred;
        }
        let replay = |reply| Admission::Reply(mark_replayed(reply));
        match self.responses.get(&key.id) {
            Some(cached) if cached.body_hash == key.body_hash => return replay(cached.reply.clone()),
            Some(_) => return Admission::Reply(build_conflict_reply()),
            None => {}
        }
        let (admission, previous) = match self.completed.get(&key.id) {
            None => (Admission::All, None),
            Some(completed) if completed.body_hash != key.body_hash => return Admission::Reply(build_conflict_reply()),
            Some(completed) => match completed.partial.as_deref() {
                None => return replay(self.policy.build_duplicate_reply()),
                Some(outcome) if outcome.unprocessed.is_empty() => {
                    let message =
                        "only part of this request was counted, and the list of its items is no longer stored";
                    return replay(Reply::text(422, message));
                }
                // The same bytes decode to other items under another `Content-Type` or query.
                Some(outcome) if outcome.item_count != item_count => {
                    return Admission::Reply(build_conflict_reply());
                }
                Some(outcome) => match Vec::from_iter(outcome.list_indexes(ItemFailure::Failed)) {
                    indexes if indexes.is_empty() => return replay(outcome.build_reply(self.policy)),
                    indexes => (Admission::Only(indexes), Some(outcome.clone())),
                },
            },
        };
        self.pending.insert(key.id, PendingKey { body_hash: key.body_hash, previous, waiters: Vec::new() });
        admission
    }

    /// Stores the outcome of an attempt, replies to its waiting duplicates, and returns the reply for the whole body.
    pub(super) fn complete(&mut self, id: KeyId, attempt: BodyOutcome, replies: &ReplyQueue) -> Reply {
        let Some(PendingKey { body_hash, previous, waiters }) = self.pending.remove(&id) else {
            return attempt.build_reply(self.policy);
        };
        let outcome = match previous {
            Some(previous) => previous.merge_retry(&attempt),
            None => attempt,
        };
        let reply = outcome.build_reply(self.policy);
        waiters.into_iter().for_each(|request_id| replies.push(request_id, mark_replayed(reply.clone())));
        // A request that had no effect does not use up its key.
        if outcome.count_items(ItemFailure::Failed) < outcome.item_count {
            self.store(id, body_hash, outcome);
        }
        reply
    }

    /// Stores `reply` as the response to a call whose tuple was acked, and sends it to the waiting duplicates.
    pub(super) fn complete_call(&mut self, id: KeyId, reply: &Reply, replies: &ReplyQueue) {
        let Some(PendingKey { body_hash, waiters, .. }) = self.pending.remove(&id) else { return };
        waiters.into_iter().for_each(|request_id| replies.push(request_id, mark_replayed(reply.clone())));
        self.store(id, body_hash, BodyOutcome::new(1));
        self.responses.insert(id, body_hash, reply);
    }

    fn store(&mut self, id: KeyId, body_hash: u64, outcome: BodyOutcome) {
        let replaced_count = self.completed.get(&id).map_or(0, CompletedKey::count_indexes);
        let is_listed = self.stored_index_count - replaced_count + outcome.unprocessed.len() <= MAX_STORED_INDEXES;
        let is_partial = !outcome.unprocessed.is_empty();
        let partial = is_partial.then(|| if is_listed { outcome } else { BodyOutcome::new(outcome.item_count) });
        let completed = CompletedKey { body_hash, partial: partial.map(Box::new) };
        self.stored_index_count += completed.count_indexes();
        self.stored_index_count -= self.completed.insert(id, completed).map_or(0, |removed| removed.count_indexes());
    }

    /// Ends an attempt without storing an outcome. The duplicates that wait for it get `reply`.
    pub(super) fn cancel(&mut self, id: KeyId, reply: &Reply, replies: &ReplyQueue) {
        let waiters = self.pending.remove(&id).into_iter().flat_map(|pending| pending.waiters);
        waiters.for_each(|request_id| replies.push(request_id, reply.clone()));
    }
}

/// Marks `reply` as that of an earlier request with the same key.
pub(super) fn mark_replayed(reply: Reply) -> Reply {
    reply.header("Idempotent-Replayed", "true")
}

/// The reply to a request whose key was used with another body.
pub(super) fn build_conflict_reply() -> Reply {
    Reply::text(422, "this Idempotency-Key was used with another body; nothing of this request was admitted")
}
