//! Queryable state: on the test kit's virtual clock, on worker threads, and over HTTP.

#![cfg(feature = "testing")]

#[cfg(feature = "http")]
#[allow(dead_code, reason = "this suite uses only a part of the client")]
#[path = "../listener/client.rs"]
mod client;
mod model;
#[cfg(feature = "http")]
mod routes;
mod stepped;
mod support;
mod threaded;
#[path = "../support/wait.rs"]
mod wait;
