//! Spouts: the sources of a stream.
//!
//! | Spout | Emits |
//! |---|---|
//! | [`iter()`] | The items of an iterator, as fast as back-pressure allows |
//! | [`rate()`] | The items of an iterator, at a fixed rate |
//! | [`input()`] | The items that the host application sends through an [`InputHandle`] |
//! | [`channel()`] | The items received from a crossbeam channel |
//!
//! Implement [`Spout`] for any other source. The [connector kit](crate::kit) has the common parts.

pub use crate::api::emitter::Emitter;
pub use crate::api::kit::{CallError, CallReceipt, InputHandle, Receipt, SendError, TrySendError};
pub use crate::api::reliable::DeadLetter;

pub use crate::api::spout::{Next, Reliable, Spout};
pub use crate::api::tracking::Tracking;
pub use crate::connector::channel::{Channel, channel};
pub use crate::connector::input::{Input, input};
pub use crate::connector::iter::{Iter, iter};
pub use crate::connector::rate::{Rate, rate};
