//! Sinks: the terminal stages of a stream.
//!
//! | Sink | Does with each tuple |
//! |---|---|
//! | [`stdout()`], [`writer()`] | Writes it as a line |
//! | [`log()`] | Logs it through the `log` facade |
//! | [`for_each()`], [`for_each_ref()`], [`try_for_each()`] | Calls a closure |
//! | [`try_for_each_batch()`] | Calls a closure with the batch that it is in |
//! | [`output()`], [`collect()`] | Passes it to the host application through an [`OutputHandle`] |
//! | [`discard()`] | Nothing |
//!
//! Any [`Bolt`](crate::Bolt) whose `Out` is `()` is a sink.

pub use ::log::Level;

pub use crate::connector::closure::{
    ForEach, ForEachRef, TryForEach, TryForEachBatch, discard, for_each, for_each_ref, log, try_for_each,
    try_for_each_batch,
};
pub use crate::connector::output::{IntoIter, OutputHandle, OutputSink, collect, output};
#[cfg(feature = "http")]
pub use crate::connector::push as http;
pub use crate::connector::writer::{Writer, stdout, writer};
