//! Google Cloud Pub/Sub: a synchronous client, and a spout and a sink built on it.
//!
//! ```no_run
//! # fn main() -> spoutline::Outcome {
//! let client = spoutline::pubsub::Client::new("my-project")?;
//! client.publish("my-topic", ["msg1", "msg2"])?;
//! client.subscribe("my-subscription", |message| Ok(println!("{}", message.text()?)))?;
//! # Ok(()) }
//! ```
//!
//! | For | Start at |
//! |---|---|
//! | A long-lived publisher, or other thresholds | [`Client::publisher`] |
//! | A subscriber that can be stopped, or other limits | [`Client::subscriber`] |
//! | A topology | [`Client::spout`], [`Client::sink`] |
//! | Topics and subscriptions | [`Client::create_topic`] and the other admin calls |
//! | Other credentials, or another endpoint | [`Client::builder`] |
//! | Tests | [`emulator`] |
//!
//! It speaks the REST API. It is tested against Google's emulator, and its credentials against mocks; the real service
//! has not been tried. `docs/pubsub.md` is the manual.

mod admin;
mod auth;
mod client;
pub mod emulator;
mod environment;
mod error;
mod limits;
mod message;
mod name;
mod publisher;
#[cfg(feature = "http")]
pub mod push;
mod rpc_client;
mod settings;
mod stats;
mod subscriber;
mod transport;
mod wire;

pub use auth::{Credentials, Token};
pub use client::{Client, ClientBuilder};
pub use environment::Environment;
pub use error::{Code, Error};
pub use message::{Message, Received};
pub use publisher::{PublishError, Publisher, PublisherBuilder, PubsubSink, Receipt};
pub use settings::{
    DeadLetter, Expiration, NoWrapper, OidcToken, PushSettings, RetryPolicy, Subscription, SubscriptionSettings, Topic,
    TopicSettings,
};
pub use stats::{PublisherStats, SubscriberStats};
pub use subscriber::{PubsubSpout, StopHandle, Subscriber, SubscriberBuilder, Verdict};
