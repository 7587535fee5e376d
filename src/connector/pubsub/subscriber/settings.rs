//! The settings of a subscriber, and their defaults. [`SubscriberBuilder`](super::SubscriberBuilder) documents them.

use std::sync::Arc;
use std::time::Duration;

use crate::connector::pubsub::Error;
use crate::kit::Backoff;

pub(super) type AckHook = Arc<dyn Fn(&str, Result<(), Error>) + Send + Sync>;

#[derive(Clone, Copy, Debug)]
pub(super) struct Settings {
    pub(super) pullers: usize,
    /// How many of the `pullers` pull before a reply has shown the message size: one, unless `parallel_pulls` is set.
    pub(super) initial_pullers: usize,
    pub(super) handlers: Option<usize>,
    pub(super) max_messages: usize,
    pub(super) max_bytes: usize,
    pub(super) lease: Duration,
    pub(super) max_lease: Duration,
    pub(super) nack_backoff: Backoff,
    pub(super) pull_timeout: Duration,
    pub(super) keep_order: Option<bool>,
    pub(super) stop_after: Option<u64>,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            pullers: 2,
            initial_pullers: 1,
            handlers: None,
            max_messages: 1_000,
            max_bytes: 100 << 20,
            lease: Duration::from_secs(10),
            max_lease: Duration::from_secs(3_600),
            nack_backoff: Backoff::new(Duration::from_secs(1), Duration::from_secs(60)),
            pull_timeout: Duration::from_secs(120),
            keep_order: None,
            stop_after: None,
        }
    }
}
