//! Durable feeds. An item reaches the backlog only after the checkpoint that covers it has committed, so no client ever
//! receives an item that a restart could withdraw or replace.
//!
//! | Runs on | Type |
//! |---|---|
//! | Each task of the sink | [`producer::Producer`] queues items under their checkpoint round |
//! | The feed's writer thread | [`writer::FeedWriter`] appends them to the log, and publishes them once committed |
//! | The starting thread and the checkpoint coordinator | [`store::DurableFeed`] loads, prepares and commits |
//! | The sink's thread | [`queue::LogQueue`] receives the backlog's range and the consumers' positions |

mod files;
pub(super) mod producer;
pub(super) mod queue;
mod record;
pub(super) mod store;
pub(super) mod writer;
