//! The ack threads and the lease thread. The lease thread sends both extensions and nacks, so that a late extension
//! cannot undo a nack.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use parking_lot::MutexGuard;
use serde::de::IgnoredAny;
use ureq::http::Method;

use super::lease_table::PendingAck;
use super::subscriber_core::{State, SubscriberCore};
use crate::connector::pubsub::error::call_hook;
use crate::connector::pubsub::rpc_client::{Call, RpcClient};
use crate::connector::pubsub::wire::write_json;
use crate::connector::pubsub::{Code, Error, limits};
use crate::kit::Backoff;

/// How long an ack waits for others to share its request.
const ACK_LINGER: Duration = Duration::from_millis(50);
/// Replaces `ACK_LINGER` for nacks, and for acks if ordering keys are in use: the service blocks a key until its ack.
const SHORT_LINGER: Duration = Duration::from_millis(5);
/// How often leases are checked while any are held.
const LEASE_CHECK_INTERVAL: Duration = Duration::from_millis(100);
/// A failed extension is retried after 300 to 600 ms.
const EXTENSION_BACKOFF: Backoff = Backoff::new(Duration::from_millis(600), Duration::from_millis(600));
const ACK_TIMEOUT: Duration = Duration::from_secs(10);
/// How long an ack is retried.
const ACK_RETRY_TIMEOUT: Duration = Duration::from_secs(600);
/// How long an ack or a nack is retried once the subscriber is stopping, and a nack at any time.
const STOP_TIMEOUT: Duration = Duration::from_secs(10);
/// The maximum delay between the retries that `STOP_TIMEOUT` limits.
const MAX_STOP_BACKOFF: Duration = Duration::from_secs(1);

/// What a failed request means for one of its ack ids.
enum AckFailure {
    Retry,
    /// The service refused this id.
    Refused(Error),
    /// The request as a whole was refused.
    Failed,
}

fn classify_failure(rpc: &RpcClient, error: &Error, ack_id: &str) -> AckFailure {
    match error.ack_results.as_ref().filter(|results| !results.is_empty()).map(|results| results.get(ack_id)) {
        Some(Some(result)) if !result.starts_with("TRANSIENT_") => {
            AckFailure::Refused(Error::new(Code::InvalidArgument, format!("the ack id was refused: {result}")))
        }
        // The reply has no result for the ids that it omits, so those are retried too.
        Some(_) => AckFailure::Retry,
        None if rpc.may_retry(error) => AckFailure::Retry,
        None => AckFailure::Failed,
    }
}

/// How many of these ack ids, from the first, fit in one request.
fn count_fitting<'a>(ack_ids: impl Iterator<Item = &'a String>) -> usize {
    let mut bytes = 1_024;
    let fitting_ids = ack_ids.take(limits::ACK_REQUEST_IDS).take_while(|ack_id| {
        bytes += ack_id.len() + 4;
        bytes <= limits::ACK_REQUEST_BYTES
    });
    fitting_ids.count().max(1)
}

/// The time after which `ack` is not retried.
fn get_retry_deadline(state: &State, ack: &PendingAck) -> Instant {
    state.stopped_at.map_or(ack.since + ACK_RETRY_TIMEOUT, |stop| stop.max(ack.since) + STOP_TIMEOUT)
}

fn take_request_batch(pending_acks: &mut VecDeque<PendingAck>) -> Vec<PendingAck> {
    let count = count_fitting(pending_acks.iter().map(|ack| &ack.ack_id)).min(pending_acks.len());
    pending_acks.drain(..count).collect()
}

impl SubscriberCore {
    /// Acks `ack_ids`, or if `seconds` is set, sets their ack deadline to that.
    fn send_request<'a>(&self, ack_ids: impl Iterator<Item = &'a String>, seconds: Option<u64>) -> Result<(), Error> {
        let mut body = br#"{"ackIds":"#.to_vec();
        write_json(&mut body, &ack_ids.collect::<Vec<_>>());
        body.extend(seconds.map_or("}".to_owned(), |seconds| format!(r#","ackDeadlineSeconds":{seconds}}}"#)).bytes());
        // A hung extension must leave time for another before the lease ends.
        let extension_timeout = (self.settings.lease / 4).clamp(Duration::from_secs(2), ACK_TIMEOUT);
        let (rpc, verb, timeout) = match seconds {
            None => (&self.acks, ":acknowledge", ACK_TIMEOUT),
            Some(_) => (&self.leases, ":modifyAckDeadline", extension_timeout),
        };
        rpc.call_once::<IgnoredAny>(&Call::new(Method::POST, &self.name.get_path(verb), Some(&body)), timeout).map(drop)
    }

    /// Whether an idle ack thread should be woken: the queued acks fill a request, or no ack thread is waiting yet to
    /// send them at their linger deadline.
    pub(super) fn needs_ack_thread(&self, state: &State) -> bool {
        let acks = state.table.acks.len();
        acks >= limits::ACK_REQUEST_IDS || (acks > 0 && !state.is_lingering)
    }

    pub(super) fn run_ack_thread(&self) {
        let mut state = self.state.lock();
        loop {
            let now = Instant::now();
            let is_urgent = state.stopped_at.is_some() || state.table.acks.len() >= limits::ACK_REQUEST_IDS;
            let linger = if state.has_keys { SHORT_LINGER } else { ACK_LINGER };
            let linger_deadline = state.table.acks.front().map(|ack| if is_urgent { now } else { ack.since + linger });
            let retry = state.ack_retries.front().map(|(due_at, _)| *due_at);
            let pending_acks = if linger_deadline.is_some_and(|due_at| due_at <= now) {
                take_request_batch(&mut state.table.acks)
            } else if let Some(due_at) = retry
                && (due_at <= now
                    || self.acks.transport.is_cancelled()
                    || (state.stopped_at.is_some() && due_at > now + MAX_STOP_BACKOFF))
            {
                state.ack_retries.pop_front().map(|(_, pending_acks)| pending_acks).unwrap_or_default()
            } else {
                let lingers = linger_deadline.is_some() && !std::mem::replace(&mut state.is_lingering, true);
                match linger_deadline.filter(|_| lingers).into_iter().chain(retry).min() {
                    Some(due_at) => drop(self.ack_threads.wait_until(&mut state, due_at)),
                    None if state.is_drained() => return,
                    None => self.ack_threads.wait(&mut state),
                }
                state.is_lingering &= !lingers;
                continue;
            };
            if self.needs_ack_thread(&state) {
                self.ack_threads.notify_one();
            }
            // During an outage, fail expired acks unsent. Otherwise each queued request would wait for its own timeout.
            let is_expired = pending_acks.iter().all(|ack| now >= get_retry_deadline(&state, ack));
            let result = match self.acks.get_outage().filter(|_| is_expired) {
                Some(outage) => Err(outage),
                None => MutexGuard::unlocked(&mut state, || {
                    self.send_request(pending_acks.iter().map(|ack| &ack.ack_id), None)
                }),
            };
            let results = self.record_ack_results(&mut state, pending_acks, result);
            if state.get_pull_size(&self.settings) > 0 {
                self.pullers.notify_one();
            }
            MutexGuard::unlocked(&mut state, || self.call_ack_hook(results));
        }
    }

    /// Counts the acks that have a final result, which it returns, and schedules the others for another try.
    fn record_ack_results(
        &self,
        state: &mut State,
        pending_acks: Vec<PendingAck>,
        result: Result<(), Error>,
    ) -> Vec<(PendingAck, Result<(), Error>)> {
        let Err(error) = result else {
            state.table.stats.acked += pending_acks.len() as u64;
            if let Some(applied_ids) = &self.applied_ids {
                applied_ids.lock().confirm_acks(pending_acks.iter().map(|ack| ack.message_id), Instant::now());
            }
            return pending_acks.into_iter().map(|ack| (ack, Ok(()))).collect();
        };
        let (now, mut retries, mut results) = (Instant::now(), Vec::new(), Vec::new());
        for ack in pending_acks {
            match classify_failure(&self.acks, &error, &ack.ack_id) {
                AckFailure::Retry if now < get_retry_deadline(state, &ack) => retries.push(ack),
                AckFailure::Refused(error) => results.push((ack, Err(error))),
                AckFailure::Retry | AckFailure::Failed => results.push((ack, Err(error.clone()))),
            }
        }
        if let Some(first) = retries.first_mut() {
            let delay = first.backoff.next_delay();
            let due_at = now + if state.stopped_at.is_some() { delay.min(MAX_STOP_BACKOFF) } else { delay };
            let index = state.ack_retries.partition_point(|(other, _)| *other <= due_at);
            state.ack_retries.insert(index, (due_at, retries));
        }
        state.table.stats.ack_failures += results.len() as u64;
        // `join` must report that messages will be redelivered. A refused ack id is reported only to `on_ack`.
        if !results.is_empty() && state.stopped_at.is_some() && error.ack_results.is_none() && state.error.is_none() {
            state.error = Some(error.context(format_args!("acking on {}, so messages will be redelivered", self.name)));
        }
        results
    }

    fn call_ack_hook(&self, results: Vec<(PendingAck, Result<(), Error>)>) {
        if let Some(error) = results.iter().find_map(|(_, result)| result.as_ref().err()) {
            log::warn!("{error}; {} messages of {} may be redelivered", results.len(), self.name);
        }
        let Some(on_ack) = &self.on_ack else { return };
        for (ack, result) in results {
            let reported = call_hook(|| {
                on_ack(&ack.id, result);
                Ok(())
            });
            reported.unwrap_or_else(|error| log::error!("pubsub: the ack hook {error}"));
        }
    }

    pub(super) fn run_lease_thread(&self) {
        let (mut next_renewal, mut next_nack) = (Instant::now(), Instant::now());
        let mut state = self.state.lock();
        loop {
            let now = Instant::now();
            self.cancel_idle_pulls(&state, now);
            // A message that is nacked before this subscriber's pulls have ended would be redelivered to them.
            let pulls_ending = state.stopped_at.is_some() && state.puller_count > 0;
            if now >= next_renewal {
                state.table.requeue_due_retries(now);
                self.notify_waiters(&mut state);
                self.extend_leases(&mut state, now);
                // Counted from the end of the requests, so that slow extensions cannot starve nacks.
                next_renewal = Instant::now() + LEASE_CHECK_INTERVAL;
            } else if !state.table.nacks.is_empty() && now >= next_nack && !pulls_ending {
                next_nack = self.send_nacks(&mut state);
            } else if state.is_drained() && state.table.nacks.is_empty() {
                return;
            } else if pulls_ending || !state.table.nacks.is_empty() {
                self.lease_thread.wait_for(&mut state, SHORT_LINGER);
            } else if state.table.stats.outstanding > 0 {
                self.lease_thread.wait_until(&mut state, next_renewal);
            } else {
                state.is_lease_thread_idle = true;
                self.lease_thread.wait(&mut state);
                state.is_lease_thread_idle = false;
            }
        }
    }

    fn extend_leases(&self, state: &mut MutexGuard<'_, State>, now: Instant) {
        let (due, seconds) = state.table.renew(now);
        let mut rest = &due[..];
        while !rest.is_empty() {
            let (request, later) = rest.split_at(count_fitting(rest.iter().map(|(_, ack_id)| ack_id)));
            let result = MutexGuard::unlocked(state, || {
                self.send_request(request.iter().map(|(_, ack_id)| ack_id), Some(seconds))
            });
            if let Err(error) = result {
                // After a failure, the requests not yet made also wait until `retry_at`.
                let mut backoff = EXTENSION_BACKOFF;
                let retry_at = Instant::now() + backoff.next_delay();
                for (lease_id, ack_id) in rest {
                    let refused = matches!(classify_failure(&self.leases, &error, ack_id), AckFailure::Refused(_));
                    state.table.record_failed_extension(*lease_id, (!refused).then_some(retry_at));
                }
                return;
            }
            rest = later;
        }
    }

    /// Sends one request of nacks, and returns when the next may be sent. If a nack times out, its lease expires.
    fn send_nacks(&self, state: &mut MutexGuard<'_, State>) -> Instant {
        let Some(mut first) = state.table.nacks.first_entry() else { return Instant::now() };
        let (seconds, mut pending_acks) = (*first.key(), take_request_batch(first.get_mut()));
        if first.get().is_empty() {
            first.remove();
        }
        let result = MutexGuard::unlocked(state, || {
            self.send_request(pending_acks.iter().map(|ack| &ack.ack_id), Some(seconds))
        });
        let now = Instant::now();
        let mut delay = if state.table.nacks.is_empty() { SHORT_LINGER } else { Duration::ZERO };
        if let Err(error) = result {
            pending_acks.retain(|ack| matches!(classify_failure(&self.leases, &error, &ack.ack_id), AckFailure::Retry));
            if let Some(ack) = pending_acks.first_mut() {
                delay = ack.backoff.next_delay().min(MAX_STOP_BACKOFF);
                let queue = state.table.nacks.entry(seconds).or_default();
                pending_acks.into_iter().rev().for_each(|ack| queue.push_front(ack));
            }
            state.table.nacks.retain(|_, pending_acks| {
                pending_acks.retain(|ack| now < ack.since + STOP_TIMEOUT);
                !pending_acks.is_empty()
            });
        }
        self.pullers.notify_one();
        now + delay
    }
}
