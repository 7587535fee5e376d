//! The Pub/Sub client, against the embedded emulator and mocks on loopback.
//!
//! The ignored tests, all in modules named `google`, need Google's emulator. `.ci/checks/pubsub` runs them.

#![cfg(feature = "pubsub-emulator")]

mod admin;
mod conformance;
mod credentials;
mod exactness;
mod example;
mod failures;
mod google;
mod mock;
mod ordering;
mod publish;
mod subscribe;
mod support;
mod topology;
#[path = "../support/wait.rs"]
mod wait;
