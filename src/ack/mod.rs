//! Ack tracking: how a spout or a retry point learns each tuple's outcome, at a cost per batch instead of per tuple.
//!
//! Each tracked batch is a *root*, and a *slot* is a tuple's index in it. Any batch or handle with unfinished work for
//! some slots holds an [`AckToken`] on their span, and derives tokens for its outputs before it releases its own. A
//! slot is acked once no token covers it.

mod event_log;
mod failure_handler;
mod held;
mod history;
mod holds;
mod lineage;
mod pending;
mod root;
mod span;
mod token;

pub(crate) use event_log::{AckEventLog, OutputId, TrackingMode};
pub(crate) use failure_handler::{FailureHandler, JobFailureState};
pub use held::Held;
pub(crate) use history::{ABSORBED, FailedAttempt, History, PartRecord, extend_path};
pub(crate) use holds::{Hold, Holds};
pub(crate) use lineage::RunSlots;
pub(crate) use pending::{Pending, TimeoutAction};
pub(crate) use root::{Attempt, MAX_ROOT, Settled};
pub(crate) use span::{Ids, Span};
pub(crate) use token::{AckToken, Lineage, RootDetails};
