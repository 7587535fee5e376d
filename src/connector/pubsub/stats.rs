//! Counts and health of publishers and subscribers.

use super::Error;
use crate::Metrics;

/// A publisher's counts since it started.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct PublisherStats {
    /// Messages that the service confirmed.
    pub published: u64,
    /// Messages that were rejected or timed out.
    pub failed: u64,
    /// Messages without a result yet.
    pub pending: usize,
    /// The bytes of the `pending` messages, as encoded for sending.
    pub pending_bytes: usize,
    /// Ordering keys that wait to be resumed.
    pub paused_keys: usize,
    /// Requests made, retries included.
    pub requests: u64,
    /// Requests that ended in a transient error.
    pub transient_errors: u64,
    /// The transient error of the last request, if it had one.
    pub outage: Option<Error>,
}

/// A subscriber's counts since it started.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct SubscriberStats {
    /// Messages pulled, redeliveries included.
    pub received: u64,
    /// Acks that the service confirmed.
    pub acked: u64,
    /// Acks that were rejected or timed out. Those messages may be redelivered.
    pub ack_failures: u64,
    /// Messages that failed, and were nacked for redelivery.
    pub nacked: u64,
    /// Messages nacked without being handled: at a stop, or behind a failed message with the same ordering key.
    pub released: u64,
    /// Redeliveries of messages that were already handled, acked without handling them again.
    pub duplicates: u64,
    /// Messages whose lease expired or was refused while they were held.
    pub expired: u64,
    /// Messages queued or being handled.
    pub outstanding: usize,
    /// The [bytes](super::Message::size) of the `outstanding` messages.
    pub outstanding_bytes: usize,
    /// Requests made, retries included.
    pub requests: u64,
    /// Requests that ended in a transient error.
    pub transient_errors: u64,
    /// The current transient error of pulls or acks, or the error that ended the subscriber.
    pub outage: Option<Error>,
}

impl PublisherStats {
    /// Adds these values to a job's metrics.
    pub(super) fn publish(&self, metrics: &mut Metrics, topic: &str) {
        let labels = &[("topic", topic)];
        metrics.counter("pubsub_published_total", "Messages that Pub/Sub confirmed.", labels, self.published);
        metrics.counter("pubsub_publish_failures_total", "Messages rejected or timed out.", labels, self.failed);
        metrics.gauge("pubsub_pending_messages", "Messages without a result yet.", labels, self.pending as f64);
        metrics.gauge(
            "pubsub_pending_bytes",
            "Bytes of messages without a result yet.",
            labels,
            self.pending_bytes as f64,
        );
        publish_health(metrics, labels, self.requests, self.transient_errors, self.outage.as_ref());
    }
}

impl SubscriberStats {
    /// Adds these values to a job's metrics.
    pub(super) fn publish(&self, metrics: &mut Metrics, subscription: &str) {
        let labels = &[("subscription", subscription)];
        for (name, help, value) in [
            ("pubsub_received_total", "Messages pulled, redeliveries included.", self.received),
            ("pubsub_acked_total", "Acks that Pub/Sub confirmed.", self.acked),
            ("pubsub_ack_failures_total", "Acks rejected or timed out.", self.ack_failures),
            ("pubsub_nacked_total", "Messages that failed and were nacked.", self.nacked),
            ("pubsub_released_total", "Messages nacked without being handled.", self.released),
            ("pubsub_duplicates_total", "Redeliveries acked without being handled again.", self.duplicates),
            ("pubsub_expired_total", "Messages whose lease ended while they were held.", self.expired),
        ] {
            metrics.counter(name, help, labels, value);
        }
        metrics.gauge("pubsub_outstanding_messages", "Messages held.", labels, self.outstanding as f64);
        metrics.gauge("pubsub_outstanding_bytes", "Bytes of messages held.", labels, self.outstanding_bytes as f64);
        publish_health(metrics, labels, self.requests, self.transient_errors, self.outage.as_ref());
    }
}

fn publish_health(metrics: &mut Metrics, labels: &[(&str, &str)], requests: u64, errors: u64, outage: Option<&Error>) {
    metrics.counter("pubsub_requests_total", "Requests to Pub/Sub, retries included.", labels, requests);
    metrics.counter("pubsub_transient_errors_total", "Requests that ended in a transient error.", labels, errors);
    if let Some(outage) = outage {
        metrics.unhealthy(outage);
    }
}
