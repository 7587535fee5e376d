//! The journal: a write-ahead log that makes a push source replayable after a restart.
//!
//! A *record* is the bytes that the source received as one unit, such as a request, and decodes to some *items*. The
//! items are emitted only after the record is on disk, and the record is deleted once a checkpoint covers all of them.
//!
//! | Runs on | Type |
//! |---|---|
//! | The source's I/O threads | [`JournalHandle`] queues batches of records |
//! | The journal's thread | [`JournalWriter`](writer::JournalWriter) deduplicates, syncs and trims |
//! | The spout's task | [`Journaled`] replays, emits and checkpoints |

mod append;
mod dead_letters;
mod extent;
mod journaled;
mod key;
mod key_store;
mod log;
mod metrics;
#[cfg(feature = "http")]
mod output_log;
mod pending;
mod poison;
mod record;
mod recovery;
mod replay;
mod segment;
mod source;
mod writer;

pub use append::{AppendOutcome, AppendReceipt, JournalHandle};
pub use journaled::Journaled;
pub use key::IdempotencyKey;
pub use record::{Describer, RecordBatch, RecordDecoder};
pub use source::PushSource;
#[cfg(feature = "http")]
pub(crate) use {
    self::log::SEGMENT_BYTES,
    key::{KeyId, RecentKeys},
    output_log::{LogReader, OutputLog, RecordBuffer},
    pending::PendingRecords,
};
