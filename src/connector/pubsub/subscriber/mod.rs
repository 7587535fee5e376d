//! Subscribing with a handler.

mod ack;
mod applied_ids;
mod id_map;
mod lease_table;
mod ordering;
mod pull;
mod settings;
mod spout;
mod subscriber_core;

use std::fmt;
use std::sync::Arc;
use std::task::Waker;
use std::time::Duration;

use parking_lot::Mutex;

use self::applied_ids::AppliedIds;
use self::lease_table::LeaseOutcome;
use self::settings::{AckHook, Settings};
pub use self::spout::PubsubSpout;
use self::subscriber_core::SubscriberCore;
use super::error::{call_hook, format_hook_error};
use super::name::Kind;
use super::{Client, Error, Received, SubscriberStats, limits};
use crate::base::time::clamp_duration;
use crate::kit::Backoff;
use crate::{BoxError, Outcome};

type ErrorHook = Arc<dyn Fn(&Received, BoxError) -> Verdict + Send + Sync>;

/// What to do with a message whose handler failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// Have it delivered again, after the [delay](SubscriberBuilder::nack_delay).
    Nack,
    /// Ack it anyway, so that it is not redelivered.
    Ack,
    /// Nack it with no delay, and stop the subscriber.
    Stop,
}

impl Client {
    /// Runs `handler` on each message, on five threads. A message is acked when its handler returns `Ok`, and is
    /// redelivered if it fails or panics.
    ///
    /// This blocks, and returns only on an error that is not transient, such as a missing subscription. To be able
    /// to stop, use [`subscriber`](Self::subscriber).
    pub fn subscribe(
        &self,
        subscription: &str,
        handler: impl Fn(&Received) -> Outcome + Send + Sync + 'static,
    ) -> Result<(), Error> {
        self.subscriber(subscription).start(handler)?.join()
    }

    /// Sets up receiving from `subscription`.
    pub fn subscriber(&self, subscription: &str) -> SubscriberBuilder {
        SubscriberBuilder {
            client: self.clone(),
            subscription: subscription.to_owned(),
            settings: Settings::default(),
            lease: None,
            on_error: None,
            on_ack: None,
        }
    }
}

/// The settings of a [`Subscriber`] or of a spout.
#[derive(Clone)]
#[must_use]
pub struct SubscriberBuilder {
    client: Client,
    subscription: String,
    settings: Settings,
    lease: Option<Duration>,
    on_error: Option<ErrorHook>,
    on_ack: Option<AckHook>,
}

impl SubscriberBuilder {
    /// How many pulls are in flight, up to 64. They share [`max_outstanding`](Self::max_outstanding). Default: one
    /// until the first message and then two, so that the service prepares one reply while the previous one is handled.
    pub fn parallel_pulls(mut self, pulls: usize) -> Self {
        (self.settings.pullers, self.settings.initial_pullers) = (pulls, pulls);
        self
    }

    /// How many threads run the handler, up to 4,096. A spout has none. Default: 5, or 5 for each pull if
    /// [`parallel_pulls`](Self::parallel_pulls) is set.
    pub fn handler_threads(mut self, threads: usize) -> Self {
        self.settings.handlers = Some(threads);
        self
    }

    /// The maximum number of messages queued or being handled. Default: 1,000.
    pub fn max_outstanding(mut self, messages: usize) -> Self {
        self.settings.max_messages = messages;
        self
    }

    /// Pulling pauses at this many [bytes](super::Message::size) queued or being handled. A pull has no byte limit,
    /// so the last replies may exceed it. Default: 100 MiB.
    pub fn max_outstanding_bytes(mut self, bytes: usize) -> Self {
        self.settings.max_bytes = bytes;
        self
    }

    /// The shortest extension of a held message's deadline, from 1 to 600 s. Extensions grow with the message's age, up
    /// to a minute. Default: 10 s, or 60 s with [`on_ack`](Self::on_ack).
    pub fn lease(self, lease: Duration) -> Self {
        Self { lease: Some(lease), ..self }
    }

    /// The total time for which a message's lease is extended. After that it may be redelivered. Default: 1 hour.
    pub fn max_lease(mut self, total: Duration) -> Self {
        self.settings.max_lease = total;
        self
    }

    /// The delay before a failed message is redelivered: `first`, doubling with each failure up to `longest`, in whole
    /// seconds up to 600. Default: 1 s and 60 s. Use zero to leave the waiting to the subscription's retry policy.
    pub fn nack_delay(mut self, first: Duration, longest: Duration) -> Self {
        self.settings.nack_backoff = Backoff::new(clamp_duration(first), longest.max(first));
        self
    }

    /// The timeout of a pull. Keep it above the time for which the service holds an idle pull open. Default: 2 minutes.
    pub fn pull_timeout(mut self, timeout: Duration) -> Self {
        self.settings.pull_timeout = clamp_duration(timeout);
        self
    }

    /// Whether a message waits until the previous one with the same ordering key is acked. Default: yes, unless the
    /// subscription's settings can be read and have ordering disabled.
    pub fn keep_order(mut self, keep: bool) -> Self {
        self.settings.keep_order = Some(keep);
        self
    }

    /// Stops once this many messages are acked, and pulls no more than that takes. Default: never.
    pub fn stop_after(mut self, messages: u64) -> Self {
        self.settings.stop_after = Some(messages);
        self
    }

    /// Decides whether to ack or nack a message whose handler failed or panicked, or whose tuple failed in a topology.
    /// Default: log a warning, and [`Verdict::Nack`].
    pub fn on_error(self, decide: impl Fn(&Received, BoxError) -> Verdict + Send + Sync + 'static) -> Self {
        Self { on_error: Some(Arc::new(decide)), ..self }
    }

    /// Receives the final result of each ack, with the message's id. On an exactly-once subscription, `Ok` means that
    /// the message will not be redelivered. It runs on a thread that sends acks, so keep it short. Default: none.
    pub fn on_ack(self, hook: impl Fn(&str, Result<(), Error>) + Send + Sync + 'static) -> Self {
        Self { on_ack: Some(Arc::new(hook)), ..self }
    }

    /// Starts pulling, and runs `handler` on each message. A message is acked when its handler returns `Ok`.
    pub fn start(self, handler: impl Fn(&Received) -> Outcome + Send + Sync + 'static) -> Result<Subscriber, Error> {
        let threads = self.settings.handlers.unwrap_or(self.settings.initial_pullers.saturating_mul(5));
        let core = self.start_core(None, None)?;
        let shared = Arc::new((self, handler));
        core.add_threads("handler", threads, move |core| {
            let (builder, handler) = &*shared;
            let mut done = None;
            while let Some((lease_id, message)) = core.settle_and_take(done) {
                let outcome = call_hook(|| handler(&message))
                    .map_or_else(|e| builder.decide_on_failure(core, &message, e), |()| LeaseOutcome::Ack);
                done = Some((lease_id, outcome));
            }
        })?;
        Ok(Subscriber(StopHandle(core)))
    }

    /// Starts the threads that pull, ack and extend leases. A spout passes its task's `waker`.
    fn start_core(
        &self,
        waker: Option<Waker>,
        applied_ids: Option<Arc<Mutex<AppliedIds>>>,
    ) -> Result<Arc<SubscriberCore>, Error> {
        let settings = self.validate_settings()?;
        let name = self.client.resolve_name(Kind::Subscription, &self.subscription)?;
        SubscriberCore::start(&self.client.rpc.endpoint, name, settings, self.on_ack.clone(), waker, applied_ids)
    }

    /// The outcome for a message that has failed with `error`.
    fn decide_on_failure(&self, core: &SubscriberCore, message: &Received, error: BoxError) -> LeaseOutcome {
        let verdict = match &self.on_error {
            Some(decide) => call_hook(|| Ok(decide(message, error))),
            None => Err(error),
        };
        match verdict {
            Ok(Verdict::Ack) => LeaseOutcome::Ack,
            Ok(Verdict::Nack) => LeaseOutcome::Nack,
            Ok(Verdict::Stop) => {
                core.stop();
                LeaseOutcome::Release
            }
            Err(error) => {
                let error = format_hook_error(error);
                log::warn!("pubsub: message {} of {} will be redelivered: {error}", message.id, core.name);
                LeaseOutcome::Nack
            }
        }
    }

    fn validate_settings(&self) -> Result<Settings, Error> {
        let settings = self.settings;
        limits::check_range("parallel_pulls", settings.pullers, 1..=64)?;
        limits::check_range("handler_threads", settings.handlers.unwrap_or(1), 1..=4_096)?;
        limits::check_range("max_outstanding", settings.max_messages, 1..=usize::MAX)?;
        limits::check_range("max_outstanding_bytes", settings.max_bytes, 1..=usize::MAX)?;
        let lease = self.lease.unwrap_or(if self.on_ack.is_some() { Duration::from_secs(60) } else { settings.lease });
        limits::check_range("the lease in seconds", lease.as_secs(), 1..=*limits::LEASE_SECONDS.end())?;
        Ok(Settings { lease, ..settings })
    }
}

impl fmt::Debug for SubscriberBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("SubscriberBuilder").field(&self.subscription).field(&self.settings).finish()
    }
}

/// A running subscriber. Dropping it stops it, and waits as [`stop`](Self::stop) does.
#[derive(Debug)]
#[must_use = "dropping a subscriber stops it"]
pub struct Subscriber(StopHandle);

impl Subscriber {
    /// A handle to stop this subscriber from another thread, a handler or a signal hook.
    pub fn stop_handle(&self) -> StopHandle {
        self.0.clone()
    }

    /// Stops pulling, lets running handlers finish, sends their acks, nacks the queued messages, and waits for all
    /// that.
    pub fn stop(self) -> Result<(), Error> {
        self.0.stop();
        self.join()
    }

    /// Waits until the subscriber has been stopped and its threads have ended.
    ///
    /// # Errors
    /// If pulling failed permanently, or if the last acks could not be sent within 10 s of the stop.
    pub fn join(self) -> Result<(), Error> {
        self.0.0.join()
    }

    /// Whether [`join`](Self::join) would return at once.
    pub fn is_finished(&self) -> bool {
        self.0.0.is_finished()
    }

    /// Counts and health.
    pub fn stats(&self) -> SubscriberStats {
        self.0.stats()
    }
}

impl Drop for Subscriber {
    fn drop(&mut self) {
        self.0.stop();
        // Any error was logged when it occurred.
        drop(self.0.0.join());
    }
}

/// Stops a [`Subscriber`], and reads its counts, from anywhere.
#[derive(Clone)]
pub struct StopHandle(Arc<SubscriberCore>);

impl StopHandle {
    /// Begins the stop that [`Subscriber::stop`] describes, without waiting for it.
    pub fn stop(&self) {
        self.0.stop();
    }

    /// Counts and health, also after the end.
    pub fn stats(&self) -> SubscriberStats {
        self.0.get_stats()
    }
}

impl fmt::Debug for StopHandle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("StopHandle").field(&self.0.name).finish()
    }
}
