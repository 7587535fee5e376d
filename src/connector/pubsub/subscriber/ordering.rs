//! Per-key state for ordered delivery, and what a failure means on a subscription with a dead-letter topic.
//!
//! With a dead-letter topic, every nack counts as a delivery attempt, so messages behind a failed one must not be
//! nacked with it. The failed message is retried in this process while all leases are extended. After `max_attempts`
//! failures it alone is nacked, and its successors are handled. The service then redelivers it *and its successors,
//! even acked ones*, until its own count reaches `max_attempts`. [`Resolutions`] settles those redeliveries without
//! handling them again.

use std::collections::VecDeque;

use super::id_map::IdMap;
use crate::connector::pubsub::Received;

/// Identifies a leased message within one subscriber.
pub(super) type LeaseId = u64;

/// The service's default and minimum for `max_attempts`, assumed if the subscription cannot be read.
pub(super) const DEFAULT_MAX_ATTEMPTS: u32 = 5;
/// The service's maximum for `max_attempts`. More deliveries mean that forwarding to the dead-letter topic is failing.
pub(super) const LARGEST_MAX_ATTEMPTS: u32 = 100;
const MAX_RESOLUTIONS: usize = 100_000;

/// How the messages of one ordering key are delivered.
#[derive(Clone, Copy, Debug)]
pub(super) struct OrderPolicy {
    /// The `max_attempts` of the dead-letter policy. It applies only to messages that have a `delivery_attempt`.
    pub(super) max_attempts: u32,
}

/// The messages of a key behind the one that is ready, being handled or awaiting a retry.
#[derive(Default)]
pub(super) struct KeyQueue {
    pub(super) successors: VecDeque<(LeaseId, Received)>,
    /// Whether an earlier message was nacked, so that the service will redeliver these.
    pub(super) follows_nack: bool,
}

/// The final result of a message that the service is expected to redeliver.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Resolution {
    Acked,
    /// It failed `max_attempts` times, and belongs in the dead-letter topic.
    Exhausted,
}

/// The resolutions, by message. Each is removed at the next delivery of its message.
pub(super) type Resolutions = IdMap<Resolution, MAX_RESOLUTIONS>;
