//! The HTTP/1.1 server under the listener, the push sink, the monitor and the Pub/Sub emulator.
//!
//! One thread runs a [`Server`]: a `mio` event loop that owns the sockets, parses requests, enforces the limits and
//! timeouts of a [`ServerConfig`], and writes replies in request order. Its [`Handler`] returns an [`Action`] for each
//! request: respond now, defer the reply, take over the connection, or transfer it to another
//! server. Other threads use the [`ServerHandle`].

mod acceptor;
mod budget;
mod config;
mod connection;
mod context;
mod event_loop;
mod event_source;
mod handle;
mod handler;
mod handshake_queue;
mod idle_connections;
mod line_upload;
mod streaming;
mod transfer_queue;

pub(crate) use config::{DEFAULT_IDLE_TIMEOUT, ServerConfig};
pub(crate) use event_loop::{Server, WAKE_TOKEN};
pub(crate) use handle::ServerHandle;
pub(crate) use handler::{Action, CompleteRequest, Handler, UpgradedConnection, get_upgraded_token};
pub(crate) use line_upload::UploadLimits;
