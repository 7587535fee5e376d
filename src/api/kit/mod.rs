//! The parts of the [connector kit](crate::kit) that a spout uses to queue its input and to track its tuples.

mod call;
mod call_receipt;
mod input_handle;
mod pending_ranges;
mod source_queue;

pub use call::{Call, CallError};
#[cfg(feature = "http")]
pub(crate) use call::{FailureSlot, ReplySlot};
pub use call_receipt::CallReceipt;
pub(crate) use input_handle::{CloseGuard, QueueState};
pub use input_handle::{InputHandle, Receipt, SendError, TrySendError};
pub use pending_ranges::{PendingRange, PendingRanges};
pub use source_queue::SourceQueue;
