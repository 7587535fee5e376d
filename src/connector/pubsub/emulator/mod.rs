//! For tests: helpers that work only on an emulator, and an emulator to embed.
//!
//! The functions here act on the emulator in `PUBSUB_EMULATOR_HOST`. Without that variable they fail, so a test suite
//! cannot reach the real service by accident. `Emulator`, with the feature `pubsub-emulator`, needs no variable and no
//! Java.

#[cfg(feature = "pubsub-emulator")]
mod embedded;

#[cfg(feature = "pubsub-emulator")]
pub use embedded::{Emulator, Fault, LoggedRequest, Rpc};

use super::{Client, Code, Environment, Error, Subscription, SubscriptionSettings, Topic};

/// The `host:port` in `PUBSUB_EMULATOR_HOST`.
///
/// # Errors
/// If the variable is unset, is no address, or names the real service.
pub fn ensure_host_configured() -> Result<String, Error> {
    let unset =
        "PUBSUB_EMULATOR_HOST is not set, and this only works on an emulator; set it to one, such as localhost:8085";
    Environment::default().get_emulator_host()?.ok_or_else(|| Error::new(Code::FailedPrecondition, unset))
}

/// A client for the emulator. It never falls back to the real service.
pub fn client(project: &str) -> Result<Client, Error> {
    Client::builder(project).emulator(&ensure_host_configured()?).build()
}

/// [`Client::create_topic`] on the emulator.
pub fn create_topic(project: &str, topic: &str) -> Result<Topic, Error> {
    client(project)?.create_topic(topic)
}

/// [`Client::get_topic`] on the emulator.
pub fn get_topic(project: &str, topic: &str) -> Result<Topic, Error> {
    client(project)?.get_topic(topic)
}

/// [`Client::list_topics`] on the emulator.
pub fn list_topics(project: &str) -> Result<Vec<Topic>, Error> {
    client(project)?.list_topics()
}

/// [`Client::delete_topic`] on the emulator.
pub fn delete_topic(project: &str, topic: &str) -> Result<(), Error> {
    client(project)?.delete_topic(topic)
}

/// [`Client::create_subscription`] on the emulator.
pub fn create_subscription(project: &str, topic: &str, subscription: &str) -> Result<Subscription, Error> {
    client(project)?.create_subscription(topic, subscription)
}

/// [`Client::create_subscription_with`] on the emulator.
pub fn create_subscription_with(
    project: &str,
    topic: &str,
    subscription: &str,
    settings: &SubscriptionSettings,
) -> Result<Subscription, Error> {
    client(project)?.create_subscription_with(topic, subscription, settings)
}

/// [`Client::get_subscription`] on the emulator.
pub fn get_subscription(project: &str, subscription: &str) -> Result<Subscription, Error> {
    client(project)?.get_subscription(subscription)
}

/// [`Client::list_subscriptions`] on the emulator.
pub fn list_subscriptions(project: &str) -> Result<Vec<Subscription>, Error> {
    client(project)?.list_subscriptions()
}

/// [`Client::delete_subscription`] on the emulator.
pub fn delete_subscription(project: &str, subscription: &str) -> Result<(), Error> {
    client(project)?.delete_subscription(subscription)
}
