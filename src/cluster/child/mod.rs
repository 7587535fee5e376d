//! The child process: this program as one task of a Storm shell spout or shell bolt.
//!
//! ```text
//! Storm ─► Shell ─► Inbox ─► RemoteInput ═► local stages ═► RemoteOutput ─► Outbox ─► Shell ─► Storm
//! ```
//!
//! `RemoteOutput` and `RemoteInput` are the two ends of a *cut edge*, an edge between two processes, and the only parts
//! that the engine sees. Between them, tuples travel in encoded batches. Each batch is a single Storm tuple.

mod completed_tuples;
mod console;
mod demultiplexer;
mod encoded_batch;
mod in_flight_batches;
mod inbox;
mod java;
mod java_values;
mod outbox;
mod piece;
mod protocol;
mod remote_edges;
mod remote_input;
mod remote_output;
mod sender;
mod shell;
mod status_reporter;

pub use java::{JavaTopology, shell_bolt};
pub(super) use piece::run_piece;
pub(super) use shell::default_config;

/// Whether a Storm worker has started this program to run a piece of its topology.
///
/// Use it to skip what only the submitter should do.
pub fn is_child() -> bool {
    std::env::var_os("SPOUTLINE_CHILD").is_some()
}
