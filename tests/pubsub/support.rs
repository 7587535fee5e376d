//! Shared test helpers: an emulator with a topic and a subscription, a message log and a latch.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, SystemTime};

use parking_lot::Mutex;
use spoutline::Report;
use spoutline::pubsub::emulator::{Emulator, Rpc};
use spoutline::pubsub::{Client, Message, Received, SubscriberBuilder, SubscriptionSettings};

pub use crate::wait::{TEST_TIMEOUT, wait_until};
pub const HOUR: Duration = Duration::from_secs(3_600);

/// An emulator, and a project of its own there with the topic `topic` and the subscription `sub`.
pub struct Fixture {
    pub embedded: Option<Emulator>,
    pub host: String,
    pub client: Client,
}

impl Fixture {
    pub fn new() -> Self {
        Self::with(SubscriptionSettings::default())
    }

    pub fn with(settings: SubscriptionSettings) -> Self {
        Self::embedded().set_up(settings)
    }

    pub fn embedded() -> Self {
        let emulator = Emulator::start().unwrap();
        Self { host: emulator.host(), client: emulator.client("test").unwrap(), embedded: Some(emulator) }
    }

    pub fn google() -> Self {
        static NEXT: AtomicU32 = AtomicU32::new(0);
        let host = std::env::var("GOOGLE_EMULATOR_HOST").expect("run this through .ci/checks/pubsub");
        let run = SystemTime::UNIX_EPOCH.elapsed().unwrap().as_micros();
        let project = format!("test-{run}-{}", NEXT.fetch_add(1, Ordering::Relaxed));
        Self { client: Client::builder(&project).emulator(&host).build().unwrap(), host, embedded: None }
    }

    pub fn set_up(self, settings: SubscriptionSettings) -> Self {
        self.client.create_topic("topic").unwrap();
        self.client.create_subscription_with("topic", "sub", &settings).unwrap();
        self
    }

    pub fn emulator(&self) -> &Emulator {
        self.embedded.as_ref().unwrap()
    }

    pub fn publish<M: Into<Message>>(&self, messages: impl IntoIterator<Item = M>) -> Vec<String> {
        // One request at a time, so that the topic stores the messages in this order.
        self.client.publisher("topic").concurrency(1).publish(messages).unwrap()
    }

    pub fn subscriber(&self) -> SubscriberBuilder {
        self.client.subscriber("sub")
    }

    /// Receives and acks this many messages.
    pub fn receive(&self, subscription: &str, count: usize) -> Vec<Received> {
        let message_log = MessageLog::default();
        let subscriber = self.client.subscriber(subscription).handler_threads(1).stop_after(count as u64);
        let subscriber = subscriber.start(message_log.create_handler(|_| Ok(()))).unwrap();
        wait_until("the messages to come", || subscriber.is_finished());
        subscriber.join().unwrap();
        message_log.get_messages()
    }

    /// How many messages or ack ids each call of this kind carried.
    pub fn get_item_counts(&self, rpc: Rpc) -> Vec<usize> {
        self.emulator().requests(rpc).iter().map(|request| request.items).collect()
    }
}

/// The messages that a handler was given, in order.
#[derive(Clone, Default)]
pub struct MessageLog(Arc<Mutex<Vec<Received>>>);

impl MessageLog {
    pub fn create_handler<F>(&self, then: F) -> impl Fn(&Received) -> spoutline::Outcome + Clone + use<F>
    where
        F: Fn(&Received) -> spoutline::Outcome + Clone,
    {
        let message_log = self.clone();
        move |message| {
            message_log.0.lock().push(message.clone());
            then(message)
        }
    }

    pub fn get_messages(&self) -> Vec<Received> {
        self.0.lock().clone()
    }

    pub fn count(&self) -> usize {
        self.0.lock().len()
    }
}

/// The function blocks until the sender sends or is dropped.
pub fn create_latch() -> (crossbeam_channel::Sender<()>, impl Fn() + Clone + Send + Sync) {
    let (open, wait) = crossbeam_channel::bounded(0);
    (open, move || _ = wait.recv_timeout(TEST_TIMEOUT))
}

pub fn get_metric(report: &Report, name: &str) -> f64 {
    report.metrics.samples().iter().filter(|sample| sample.name == name).map(|sample| sample.value).sum()
}

pub fn format_numbers(range: std::ops::Range<usize>) -> Vec<String> {
    range.map(|n| format!("{n:05}")).collect()
}

pub fn create_keyed_message(key: &str, data: &str) -> Message {
    Message::new(data).with_ordering_key(key)
}

pub fn collect_texts<'a>(messages: impl IntoIterator<Item = &'a Received>) -> Vec<String> {
    messages.into_iter().map(|message| message.text().unwrap().to_owned()).collect()
}

pub fn sorted(mut texts: Vec<String>) -> Vec<String> {
    texts.sort();
    texts
}

pub fn create_ordered_settings() -> SubscriptionSettings {
    SubscriptionSettings { ordered: true, ..Default::default() }
}

pub fn create_exactly_once_settings() -> SubscriptionSettings {
    SubscriptionSettings { exactly_once: true, ..Default::default() }
}

/// Makes each function a test on the embedded emulator, and an ignored one on Google's.
macro_rules! on_both_emulators {
    ($($test:ident),+ $(,)?) => {
        mod embedded {
            $(#[test] fn $test() { super::$test(crate::support::Fixture::embedded()) })+
        }
        mod google {
            $(#[test] #[ignore = "needs Google's emulator"] fn $test() { super::$test(crate::support::Fixture::google()) })+
        }
    };
}
pub(crate) use on_both_emulators;
