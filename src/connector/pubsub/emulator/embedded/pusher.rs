//! The thread that delivers to push subscriptions, one message at a time.

use std::time::{Duration, Instant};

use ureq::http::Request;
use ureq::http::header::{CONTENT_TYPE, HeaderName, HeaderValue};

use super::queue::Delivered;
use super::service::{Service, write_delivery};
use crate::connector::pubsub::Subscription;
use crate::connector::pubsub::transport::Transport;
use crate::connector::pubsub::wire::write_json;
use crate::sync::watch::Watch;

/// The delay before a failed push is retried, and the interval at which leases are checked for expiry.
const RETRY_DELAY: Duration = Duration::from_millis(100);

/// Pushes one message of each subscription in turn, until `transport` is cancelled.
pub(super) fn run(service: &Watch<Service>, transport: &Transport) {
    while !transport.is_cancelled() {
        let subscriptions = service.wait_until(Some(Instant::now() + RETRY_DELAY), |service| {
            service.advance_to_now();
            let queues = service.queues.values().filter(|queue| queue.subscription.settings.push.is_some());
            let ready: Vec<_> =
                queues.filter(|queue| queue.has_ready()).map(|queue| queue.subscription.clone()).collect();
            (!ready.is_empty() || transport.is_cancelled()).then_some(ready)
        });
        for subscription in subscriptions.unwrap_or_default() {
            let delivered = service.update(|service| {
                let now = service.advance_to_now();
                service.queues.get_mut(&subscription.name)?.deliver(1, 1, now).pop()
            });
            let Some(delivered) = delivered else { continue };
            let is_acked = push_message(transport, &subscription, &delivered);
            service.update(|service| {
                let (now, id) = (service.advance_to_now(), delivered.stored.id);
                let queue = service.queues.get_mut(&subscription.name)?;
                Some(if is_acked {
                    queue.ack(id, delivered.attempt)
                } else {
                    queue.extend(id, delivered.attempt, now + RETRY_DELAY)
                })
            });
        }
    }
}

/// Posts `delivered` to the push endpoint. Returns whether the reply's status acks it.
fn push_message(transport: &Transport, subscription: &Subscription, delivered: &Delivered) -> bool {
    let Some(settings) = &subscription.settings.push else { return false };
    let (stored, mut head, mut body) = (&delivered.stored, Request::post(&settings.endpoint), Vec::new());
    match &settings.no_wrapper {
        None => {
            head = head.header(CONTENT_TYPE, "application/json");
            body.extend_from_slice(br#"{"subscription":"#);
            write_json(&mut body, &subscription.name);
            write_delivery(&mut body, subscription, delivered);
        }
        Some(no_wrapper) => {
            body.clone_from(&stored.message.data);
            let metadata = [
                ("x-goog-pubsub-subscription-name", &subscription.name),
                ("x-goog-pubsub-message-id", &stored.id.to_string()),
                ("x-goog-pubsub-publish-time", &stored.publish_time),
                ("x-goog-pubsub-ordering-key", &stored.message.ordering_key),
            ];
            let attributes = stored.message.attributes.iter().map(|(key, value)| (key.as_str(), value));
            let headers = metadata.into_iter().filter(|(_, value)| !value.is_empty()).chain(attributes);
            for (name, value) in headers.filter(|_| no_wrapper.write_metadata) {
                // Omits an attribute that is not a valid header, or whose name affects the request's framing.
                if let (Ok(name), Ok(value)) = (HeaderName::try_from(name), HeaderValue::try_from(value))
                    && !["host", "content-length", "transfer-encoding", "connection", "expect"].contains(&name.as_str())
                {
                    head = head.header(name, value);
                }
            }
        }
    }
    let timeout = Duration::from_secs(subscription.settings.ack_deadline_seconds.into());
    transport
        .send(head, Some(&body), timeout)
        .is_ok_and(|reply| matches!(reply.status().as_u16(), 200 | 201 | 202 | 204))
}
