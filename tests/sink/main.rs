//! The WebSocket and SSE sink, over real sockets.
#![cfg(feature = "http")]

mod clients;
mod fixture;

mod dialects;
mod formats;
mod held_items;
mod hosts;
mod identity;
mod incoming;
mod jet;
mod lifecycle;
mod peers;
#[path = "../support/programs.rs"]
mod programs;
mod requests;
mod resume;
mod slow_clients;
#[cfg(feature = "tls")]
mod tls;
mod topics;
#[path = "../support/wait.rs"]
mod wait;
