//! The connector kit: building blocks for sources and sinks of your own. The built-in connectors use the same ones.
//!
//! | To | Use |
//! |---|---|
//! | Pass items from an I/O thread to a [`Spout`](crate::Spout), with back-pressure | [`SourceQueue`] |
//! | Learn when all tuples of a request or a message have been acked or failed | [`PendingRanges`] |
//! | Delay reconnects and retries | [`Backoff`] |
//! | Make a source that cannot replay, such as a socket, survive restarts | [`PushSource`] and [`Journaled`] |
//! | Checkpoint the offset of a source that can replay | [`Spout::save`](crate::Spout::save), [`restore`](crate::Spout::restore) and [`committed`](crate::Spout::committed) |
//! | Commit a sink's transaction in two phases | [`Bolt::prepare_checkpoint`](crate::Bolt::prepare_checkpoint) and [`on_checkpoint_complete`](crate::Bolt::on_checkpoint_complete) |
//! | Ack a sink's input after an asynchronous write | [`Output::hold`](crate::Output::hold) |
//! | Read the job's settings, or publish metrics | [`Context`](crate::Context) |

pub use crate::api::kit::{PendingRange, PendingRanges, SourceQueue};
pub use crate::base::backoff::Backoff;
pub use crate::journal::{
    AppendOutcome, AppendReceipt, Describer, IdempotencyKey, JournalHandle, Journaled, PushSource, RecordBatch,
    RecordDecoder,
};
