//! The built-in sources and sinks.

pub(crate) mod channel;
pub(crate) mod closure;
pub(crate) mod input;
pub(crate) mod iter;
#[cfg(feature = "http")]
pub mod listener;
pub(crate) mod output;
#[cfg(feature = "pubsub")]
pub mod pubsub;
#[cfg(feature = "http")]
pub mod push;
pub(crate) mod rate;
pub(crate) mod writer;
