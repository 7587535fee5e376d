//! A whole service on one port, over real sockets: attached sinks, path parameters, health checks and streaming routes.

#![cfg(feature = "http")]

#[path = "../listener/client.rs"]
#[allow(dead_code, reason = "the listener's suite uses the rest")]
mod client;
mod health;
mod limits;
mod paths;
mod sharing;
mod streaming;
mod support;
#[path = "../support/wait.rs"]
mod wait;
