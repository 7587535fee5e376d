//! A subscription as the source of a topology.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use base64::prelude::{BASE64_STANDARD, Engine};
use parking_lot::Mutex;
use serde::Deserialize;
use serde_json::{Value, json};

use super::applied_ids::{AppliedIds, DeliveryStatus};
use super::id_map::{MessageId, get_message_id};
use super::lease_table::LeaseOutcome;
use super::ordering::LeaseId;
use super::subscriber_core::SubscriberCore;
use crate::connector::pubsub::wire::WireMessage;
use crate::connector::pubsub::{Client, Code, Error, Received, SubscriberBuilder};
use crate::kit::PendingRanges;
use crate::state::{Restored, Snapshot};
use crate::{Context, Emitter, Failure, Next, Outcome, Spout, Tracking};

/// Even an abort allows this long to nack messages. Otherwise they are redelivered only when their leases expire.
const MIN_CLOSE_TIMEOUT: Duration = Duration::from_secs(1);
/// How often a redelivery checks whether the earlier delivery, which another task may have, has left the job.
const DUPLICATE_POLL_INTERVAL: Duration = Duration::from_millis(100);

impl Client {
    /// A spout of the messages of `subscription`. For other settings, use [`SubscriberBuilder::spout`].
    pub fn spout(&self, subscription: &str) -> PubsubSpout {
        self.subscriber(subscription).spout()
    }
}

impl SubscriberBuilder {
    /// A spout with these settings. It begins to pull when its job starts.
    pub fn spout(self) -> PubsubSpout {
        PubsubSpout {
            builder: self,
            core: None,
            is_durable: false,
            keeps_copies: false,
            task_index: 0,
            applied_ids: None,
            taken: Vec::new(),
            waiting_duplicates: Vec::new(),
            pending: PendingRanges::default(),
            saved_ids: BTreeMap::new(),
        }
    }
}

/// Emits a subscription's messages. Each is acked once every tuple derived from it is processed, and is redelivered if
/// one fails. Its lease is extended meanwhile, so the spout has no timeout of its own.
///
/// If a stateful stage is downstream, a failed message is first retried within the job, and a message that has changed
/// state is never nacked. A redelivery of a message that is already applied to state is acked without being emitted.
///
/// Only one message of each ordering key is in the job at a time, so their order holds through any grouping.
pub struct PubsubSpout {
    builder: SubscriberBuilder,
    core: Option<Arc<SubscriberCore>>,
    is_durable: bool,
    /// Whether a retry, a dead-letter record or the error hook may need a message after it is emitted.
    keeps_copies: bool,
    task_index: usize,
    /// The ids of the messages applied to state, for dropping redeliveries. Set if a stateful stage is downstream.
    applied_ids: Option<Arc<Mutex<AppliedIds>>>,
    taken: Vec<(LeaseId, Received)>,
    /// Redeliveries of messages that are still in the job. They count towards `max_outstanding`.
    waiting_duplicates: Vec<(LeaseId, Received)>,
    pending: PendingRanges<PendingMessage>,
    /// By tuple id, the messages that were pending at the last `save`.
    saved_ids: BTreeMap<u64, MessageId>,
}

struct PendingMessage {
    lease_id: LeaseId,
    id: MessageId,
    copy: Option<Box<Received>>,
}

impl PubsubSpout {
    /// Emits the messages in `taken`, except for redeliveries of those that the job has applied or is applying.
    fn emit_taken(&mut self, core: &SubscriberCore, out: &mut Emitter<Received>) {
        let (mut applied_ids, mut duplicates) = (self.applied_ids.as_ref().map(|ids| ids.lock()), Vec::new());
        for (lease_id, message) in self.taken.drain(..) {
            let id = get_message_id(&message);
            match applied_ids.as_mut().map_or(DeliveryStatus::New, |ids| ids.begin_delivery(id)) {
                DeliveryStatus::Applied => duplicates.push(lease_id),
                DeliveryStatus::InFlight => self.waiting_duplicates.push((lease_id, message)),
                DeliveryStatus::New => {
                    let needs_copy = self.keeps_copies || message.delivery_attempt.is_some();
                    let copy = needs_copy.then(|| Box::new(message.clone()));
                    self.pending.insert(out.emit_all([message]), PendingMessage { lease_id, id, copy });
                }
            }
        }
        // Release `applied_ids` before `settle` locks the core's state: the ack threads take them in the other order.
        drop(applied_ids);
        if !duplicates.is_empty() {
            core.settle(duplicates, LeaseOutcome::Duplicate);
        }
    }

    /// Ends the leases of the pending tuples among `ids`.
    fn settle_tuples(&mut self, ids: Range<u64>, outcome: LeaseOutcome) {
        let mut messages = Vec::new();
        self.pending.settle(ids, |range| messages.push(range.value));
        if let Some(applied_ids) = &self.applied_ids {
            let (mut applied_ids, now) = (applied_ids.lock(), Instant::now());
            for PendingMessage { id, .. } in &messages {
                if outcome == LeaseOutcome::Ack {
                    applied_ids.mark_applied(*id, now)
                } else {
                    applied_ids.cancel_delivery(*id)
                }
            }
        }
        if let Some(core) = &self.core {
            core.settle(messages.iter().map(|message| message.lease_id), outcome);
        }
    }

    fn get_copy(&self, id: u64) -> Option<&Received> {
        self.pending.get(id)?.value.copy.as_deref()
    }

    /// Whether to retry the tuple `id` here after a transient `failure`, because a nack would use up one of its
    /// attempts before the dead-letter topic. If a stateful stage is downstream, that is left to the job's own retries.
    fn can_retry_locally(&self, id: u64, failure: &Failure) -> bool {
        let has_dead_letter_topic = self.get_copy(id).is_some_and(|message| message.delivery_attempt.is_some());
        failure.is_transient() && has_dead_letter_topic && self.applied_ids.is_none() && self.builder.on_error.is_none()
    }

    /// The outcome that the error hook chooses, if there is one.
    fn call_error_hook(&self, id: u64, failure: &Failure) -> Option<LeaseOutcome> {
        let message = self.get_copy(id).filter(|_| self.builder.on_error.is_some())?;
        Some(self.builder.decide_on_failure(self.core.as_ref()?, message, failure.clone().into()))
    }
}

impl Spout for PubsubSpout {
    type Item = Received;

    fn tracking(&self) -> Option<Tracking> {
        Some(Tracking { max_pending: self.builder.settings.max_messages, timeout: None })
    }

    fn open(&mut self, cx: &mut Context) -> Outcome {
        self.applied_ids = cx.feeds_state().then(|| cx.get_stage_shared());
        let core = self.builder.start_core(Some(cx.waker()), self.applied_ids.clone())?;
        (self.core, self.is_durable, self.task_index) = (Some(core.clone()), cx.is_durable(), cx.task_index());
        self.keeps_copies = cx.feeds_state() || cx.keeps_dead_letters() || self.builder.on_error.is_some();
        cx.observe(move |metrics| core.get_stats().publish(metrics, core.name.as_str()));
        Ok(())
    }

    fn next(&mut self, out: &mut Emitter<Received>) -> Outcome<Next> {
        let core = self.core.clone().ok_or("the Pub/Sub spout is not open")?;
        if self.applied_ids.is_some() {
            out.enable_reload();
        }
        self.taken.append(&mut self.waiting_duplicates);
        let (room, duplicate_count, pending_count) = (out.room(), self.taken.len(), self.pending.len());
        let is_running = core.take(room, &mut self.taken)?;
        let is_filled = self.taken.len() - duplicate_count == room;
        self.emit_taken(&core, out);
        // With a state directory, acks wait for a checkpoint.
        if self.is_durable && self.pending.len() > pending_count && core.state.lock().table.is_blocked_on_acks() {
            out.request_checkpoint();
        }
        Ok(match (is_running, is_filled) {
            (false, _) => Next::Done,
            (true, true) => Next::More,
            (true, false) if self.waiting_duplicates.is_empty() => Next::Idle,
            (true, false) => Next::At(out.now() + DUPLICATE_POLL_INTERVAL),
        })
    }

    fn drain(&mut self, _: &mut Emitter<Received>) -> Outcome<Next> {
        self.core.iter().for_each(|core| core.stop());
        Ok(Next::Done)
    }

    fn ack(&mut self, ids: Range<u64>) {
        self.settle_tuples(ids, LeaseOutcome::Ack);
    }

    fn fail(&mut self, id: u64, failure: Failure) -> Result<(), Failure> {
        let Some(core) = self.core.as_ref().filter(|_| self.pending.get(id).is_some()) else {
            return Err(failure);
        };
        if is_job_stopped(&failure) {
            self.settle_tuples(id..id + 1, LeaseOutcome::Release);
        } else if let Some(outcome) = self.call_error_hook(id, &failure) {
            self.settle_tuples(id..id + 1, outcome);
        } else if self.can_retry_locally(id, &failure) {
            log::warn!("pubsub: a message of {} will be retried: {failure}", core.name);
            self.pending.settle(id..id + 1, |range| {
                if let PendingMessage { lease_id, copy: Some(message), .. } = range.value {
                    core.update_table(|table, now| table.retry_locally(lease_id, *message, now));
                }
            });
        } else {
            log::warn!("pubsub: a message of {} will be redelivered: {failure}", core.name);
            self.settle_tuples(id..id + 1, LeaseOutcome::Nack);
        }
        Ok(())
    }

    /// A rejected message is always acked. It counts as lost unless the error hook returns `Verdict::Ack`.
    fn reject(&mut self, id: u64, failure: Failure) -> Result<(), Failure> {
        if is_job_stopped(&failure) || self.call_error_hook(id, &failure) != Some(LeaseOutcome::Ack) {
            return Err(failure);
        }
        self.settle_tuples(id..id + 1, LeaseOutcome::Ack);
        Ok(())
    }

    fn reload(&mut self, id: u64) -> Outcome<Option<Received>> {
        Ok(self.get_copy(id).cloned())
    }

    /// Returns the dead-letter data of a message, or `None` if the message can still be nacked and the error hook or
    /// the subscription's dead-letter policy will handle it.
    fn describe(&mut self, id: u64, failure: &Failure) -> Option<Value> {
        let message = self.get_copy(id)?;
        let has_other_policy = self.builder.on_error.is_some() || message.delivery_attempt.is_some();
        (failure.has_changed_state() || !has_other_policy).then(|| describe_message(message)).flatten()
    }

    fn decode(&mut self, data: &Value) -> Outcome<Vec<Received>> {
        let message = WireMessage::deserialize(&data["message"])
            .map_err(|error| format!("the record's `message` is not a Pub/Sub message: {error}"))?;
        Ok(vec![message.into_received(None)])
    }

    fn save(&mut self, state: &mut Snapshot) -> Outcome {
        let Some(applied_ids) = &self.applied_ids else { return Ok(()) };
        self.saved_ids = self.pending.iter().map(|range| (range.get_ids().start, range.value.id)).collect();
        applied_ids.lock().save(self.task_index, self.saved_ids.values().copied(), state)
    }

    /// Records that the checkpoint lacks the effect of the tuples `ids`. They are not acked, so they are redelivered.
    fn save_unfinished(&mut self, ids: &[u64], state: &mut Snapshot) -> Outcome<bool> {
        let mut message_ids = ids.iter().filter_map(|id| self.saved_ids.get(id));
        message_ids.try_for_each(|&id| AppliedIds::save_unfinished(id, state)).map(|()| true)
    }

    /// Restores the ids of the applied messages. If the job no longer has a stateful stage, they are read and dropped.
    fn restore(&mut self, state: &Restored) -> Outcome {
        self.applied_ids.clone().unwrap_or_default().lock().restore(state, Instant::now())
    }

    fn queued(&self) -> usize {
        self.core.as_ref().map_or(0, |core| core.state.lock().table.get_queued_count())
    }

    fn close(&mut self, cx: &Context) -> Outcome {
        let deadline = cx.deadline().map(|deadline| deadline.max(Instant::now() + MIN_CLOSE_TIMEOUT));
        Ok(self.core.take().map_or(Ok(()), |core| core.abort(deadline))?)
    }
}

/// `message` in the JSON form of the REST API, as in a push delivery.
fn describe_message(message: &Received) -> Option<Value> {
    let publish_time = jiff::Timestamp::try_from(message.publish_time).ok()?.to_string();
    Some(json!({ "message": {
        "data": BASE64_STANDARD.encode(&message.data),
        "attributes": message.attributes,
        "orderingKey": message.ordering_key,
        "messageId": message.id,
        "publishTime": publish_time,
    } }))
}

/// Whether the job ended before the tuple did. A Pub/Sub sink that closes before this spout reports `Cancelled`.
fn is_job_stopped(failure: &Failure) -> bool {
    let error = failure.error().and_then(|error| error.downcast_ref::<Error>());
    failure.is_stopped() || error.is_some_and(|error| error.code() == Code::Cancelled)
}

/// A spout with the same settings, not yet open. Tasks that share a subscription share its messages.
impl Clone for PubsubSpout {
    fn clone(&self) -> Self {
        self.builder.clone().spout()
    }
}

impl Drop for PubsubSpout {
    fn drop(&mut self) {
        // After a panic in its task, a spout is not closed.
        if let Some(core) = self.core.take() {
            drop(core.abort(Some(Instant::now() + MIN_CLOSE_TIMEOUT)));
        }
    }
}

impl fmt::Debug for PubsubSpout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("PubsubSpout").field(&self.builder).finish()
    }
}
