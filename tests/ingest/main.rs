//! Request and reply, principals, webhooks and body formats at the listener, over real sockets.

#![cfg(feature = "http")]

mod bodies;
mod calls;
#[allow(dead_code, reason = "shared with the listener's suite")]
#[path = "../listener/client.rs"]
mod client;
mod host_calls;
mod journal;
mod principals;
mod setup;
#[allow(dead_code, reason = "shared with the listener's suite")]
#[path = "../listener/support.rs"]
mod support;
#[path = "../support/wait.rs"]
mod wait;
mod webhooks;
