//! The threads that pull.

use std::time::{Duration, Instant};

use parking_lot::MutexGuard;
use ureq::http::Method;

use super::ordering::{DEFAULT_MAX_ATTEMPTS, OrderPolicy};
use super::subscriber_core::{State, SubscriberCore};
use crate::connector::pubsub::rpc_client::Call;
use crate::connector::pubsub::wire::{Delivery, PullReply};
use crate::connector::pubsub::{Code, Error, Subscription, SubscriptionSettings};
use crate::kit::Backoff;

/// The interval between consecutive pulls that return no message.
const POLL_BACKOFF: Backoff = Backoff::new(Duration::from_millis(4), Duration::from_millis(200));
/// The timeout of a pull with `returnImmediately`.
const SHORT_PULL_TIMEOUT: Duration = Duration::from_secs(30);
const LOOKUP_TIMEOUT: Duration = Duration::from_secs(2);
/// At a stop, a pull that started less than this long ago is not cancelled, since its reply may be in transit.
const MIN_PULL_AGE_TO_CANCEL: Duration = Duration::from_millis(250);
/// At a stop, how long to wait for a reply that is arriving or is expected.
const REPLY_GRACE_PERIOD: Duration = Duration::from_secs(2);

impl SubscriberCore {
    pub(super) fn run_pull_thread(&self) {
        let (mut backoff, mut poll_backoff) = (Backoff::default(), POLL_BACKOFF);
        let mut state = self.state.lock();
        state.puller_count += 1;
        while state.stopped_at.is_none() {
            let max_count = state.get_pull_size(&self.settings);
            if max_count == 0 {
                self.pullers.wait(&mut state);
                continue;
            }
            let started_at = Instant::now();
            (state.requested_count, state.last_pull) = (state.requested_count + max_count, Some(started_at));
            self.notify_waiters(&mut state);
            // During an outage use a short pull, which returns immediately, so that health shows a recovery at once.
            let is_long_pull = self.pulls.endpoint.long_pulls && self.pulls.get_outage().is_none();
            let pulled = MutexGuard::unlocked(&mut state, || self.pull_once(max_count, is_long_pull));
            state.requested_count -= max_count;
            state.has_backlog = pulled.as_ref().is_ok_and(|(messages, _)| messages.len() == max_count);
            let next_pull = match pulled {
                Ok((messages, _)) if messages.is_empty() => {
                    backoff.reset();
                    started_at + poll_backoff.next_delay()
                }
                Ok((messages, order)) => {
                    backoff.reset();
                    poll_backoff.reset();
                    self.admit(&mut state, messages, order);
                    continue;
                }
                Err(_) if state.stopped_at.is_some() => break,
                Err(error) if self.pulls.may_retry(&error) => {
                    if error.code() == Code::ResourceExhausted {
                        // The reply may have been too large, so ask for one message next.
                        state.message_bytes = usize::MAX;
                    }
                    Instant::now() + backoff.next_delay()
                }
                Err(error) => {
                    let error = error.context(format_args!("pulling from {}", self.name));
                    MutexGuard::unlocked(&mut state, || log::error!("{error}"));
                    state.stopped_at.get_or_insert_with(Instant::now);
                    state.error.get_or_insert(error);
                    break;
                }
            };
            self.poll_delay.wait_while_until(&mut state, |state| state.stopped_at.is_none(), next_pull);
        }
        state.puller_count -= 1;
        self.notify_waiters(&mut state);
    }

    /// Makes one pull. Returns its deliveries, and the policy for in-order delivery if that applies to them.
    fn pull_once(&self, max_count: usize, is_long_pull: bool) -> Result<(Vec<Delivery>, Option<OrderPolicy>), Error> {
        let return_immediately = if is_long_pull { "" } else { r#","returnImmediately":true"# };
        let body = format!(r#"{{"maxMessages":{max_count}{return_immediately}}}"#);
        let path = self.name.get_path(":pull");
        let call = Call { allows_empty_timeout: is_long_pull, ..Call::new(Method::POST, &path, Some(body.as_bytes())) };
        let timeout =
            if is_long_pull { self.settings.pull_timeout } else { self.settings.pull_timeout.min(SHORT_PULL_TIMEOUT) };
        let PullReply { received_messages: messages } = self.pulls.call_once(&call, timeout)?;
        let keyed_message = messages.iter().find(|delivery| !delivery.message.ordering_key.is_empty());
        let order =
            keyed_message.and_then(|delivery| self.get_order_policy(delivery.message.delivery_attempt.is_some()));
        Ok((messages, order))
    }

    /// Returns the policy for in-order delivery by ordering key, or `None` if that is disabled. Without `keep_order`,
    /// it follows the subscription's `ordered` setting, and is enabled if that setting cannot be read.
    fn get_order_policy(&self, has_dead_letter_topic: bool) -> Option<OrderPolicy> {
        let is_ordered = || self.get_subscription().is_none_or(|settings| settings.ordered);
        self.settings.keep_order.unwrap_or_else(is_ordered).then(|| {
            let policy = has_dead_letter_topic.then(|| self.get_subscription()?.dead_letter.as_ref()).flatten();
            OrderPolicy { max_attempts: policy.map_or(0, |policy| policy.max_attempts).max(DEFAULT_MAX_ATTEMPTS) }
        })
    }

    /// Returns the subscription's settings, requested only once. `None` if that failed, as it does without permission.
    fn get_subscription(&self) -> Option<&SubscriptionSettings> {
        let request_settings = || {
            let path = self.name.get_path("");
            let found = self.pulls.call_once::<Subscription>(&Call::new(Method::GET, &path, None), LOOKUP_TIMEOUT);
            found.ok().map(|subscription| subscription.settings)
        };
        self.subscription.get_or_init(request_settings).as_ref()
    }

    fn admit(&self, state: &mut State, messages: Vec<Delivery>, order: Option<OrderPolicy>) {
        let (count, bytes, now) = (messages.len(), state.table.stats.outstanding_bytes, Instant::now());
        messages.into_iter().for_each(|delivery| state.table.admit(delivery.ack_id, delivery.message, order, now));
        state.has_keys |= order.is_some();
        state.message_bytes = ((state.table.stats.outstanding_bytes - bytes) / count).max(1);
        self.notify_waiters(state);
    }

    /// During a stop, cancels the pulls, unless one may be about to return messages: those would stay leased.
    pub(super) fn cancel_idle_pulls(&self, state: &State, now: Instant) {
        let Some(stopped) = state.stopped_at.filter(|_| state.puller_count > 0) else { return };
        let expects_reply = state.has_backlog || self.pulls.transport.is_reading() || !self.pulls.endpoint.long_pulls;
        let has_young_pull = state.last_pull.is_some_and(|started_at| now < started_at + MIN_PULL_AGE_TO_CANCEL);
        let must_wait = if expects_reply { now < stopped + REPLY_GRACE_PERIOD } else { has_young_pull };
        if !must_wait {
            self.pulls.transport.cancel();
        }
    }
}
