//! A route of a job with a state directory: requests go through the journal, and are answered once they are on disk.

use std::sync::Arc;

use crossbeam_channel::Sender;

use super::admission_limiter::AdmissionLimiter;
use super::endpoint::{Endpoint, ReplyTarget};
use super::outcome::ReplyPolicy;
use super::outcome_table::{build_conflict_reply, mark_replayed};
use crate::http::Reply;
use crate::kit::{AppendOutcome, JournalHandle, PushSource, RecordBatch};
use crate::{Context, Counter, Outcome};

/// The source of a journaled route. Converts the journal's callbacks to item counts and back-pressure.
pub(super) struct RouteSource<T> {
    pub(super) limiter: Arc<AdmissionLimiter>,
    pub(super) admitted_count: Counter,
    /// The number of items of earlier runs that have been emitted.
    pub(super) replayed_count: u64,
    /// Set by `open`.
    pub(super) journal: Option<JournalHandle<T>>,
}

impl<T: Send + 'static> PushSource for RouteSource<T> {
    type Item = T;

    fn open(&mut self, _: &mut Context, journal: JournalHandle<T>) -> Outcome {
        self.journal = Some(journal);
        Ok(())
    }

    fn on_dequeued(&mut self, item_count: usize, weight_bytes: usize) {
        self.limiter.release(item_count, weight_bytes);
    }

    fn on_replayed(&mut self, item_count: usize) {
        self.admitted_count.add(item_count as u64);
        self.replayed_count += item_count as u64;
    }
}

/// Closes the limiter even if the task panicked, in which case it is dropped without being closed.
impl<T> Drop for RouteSource<T> {
    fn drop(&mut self) {
        self.limiter.close();
    }
}

/// The producers' end of a route's journal.
pub(super) struct RouteJournal<T> {
    pub(super) handle: JournalHandle<T>,
    /// On a `with_reply` route, receives each request that is on disk, before the spout can emit its item.
    pub(super) written_calls: Option<Sender<ReplyTarget>>,
}

impl<T: 'static> RouteJournal<T> {
    /// Appends the `records` of `requests`. Replies to each when its outcome is known, unless it is a written call.
    pub(super) fn append_requests(
        &self,
        records: RecordBatch<T>,
        requests: Vec<(ReplyTarget, usize)>,
        endpoint: &Arc<Endpoint>,
    ) {
        let (endpoint, written_calls) = (Arc::clone(endpoint), self.written_calls.clone());
        self.handle.append_batch(records, move |outcomes| {
            for ((target, item_count), &outcome) in requests.into_iter().zip(outcomes) {
                if outcome == AppendOutcome::Written {
                    endpoint.counts.admitted.add(item_count as u64);
                }
                match (outcome, &written_calls) {
                    // The spout stops the journal's thread before it drops the receiver.
                    (AppendOutcome::Written, Some(written_calls)) => _ = written_calls.send(target),
                    _ => endpoint.cancel_request(&target, build_reply(outcome, endpoint.policy)),
                }
            }
            if !endpoint.replies.is_empty() {
                endpoint.replies.notify();
            }
        });
    }
}

fn build_reply(outcome: AppendOutcome, policy: ReplyPolicy) -> Reply {
    match outcome {
        AppendOutcome::Written => policy.build_success_reply(),
        AppendOutcome::Repeated => mark_replayed(policy.build_duplicate_reply()),
        AppendOutcome::Conflict => build_conflict_reply(),
        AppendOutcome::Refused => Reply::refuse("the journal cannot be written"),
        AppendOutcome::Unknown => Reply::text(500, "the disk has failed; this request may or may not count"),
    }
}
