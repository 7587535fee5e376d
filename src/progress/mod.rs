//! Progress tracking: which batches of a source have been fully delivered, and how long that source has been idle.
//!
//! Each batch that an [`Origin`] emits carries a [`ProgressToken`], and so does every batch derived from it. A queued
//! batch, a `Held` tuple and a tuple that awaits a retry each keep a clone. The origin's *delivered prefix* ends at the
//! first batch whose token is still alive. Tokens travel only on edges that lead to a window or to keyed state.
//!
//! A query waits for the same tokens, behind a [`Fence`].

mod fence;
mod origin;
mod source_clock;

pub(crate) use fence::{Fence, FenceRequest};
pub(crate) use origin::{DeliveredPrefix, Origin, ProgressMarks, ProgressToken};
pub(crate) use source_clock::SourceClock;
