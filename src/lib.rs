//! A synchronous, thread-per-core stream engine to embed in latency-sensitive services.
//!
//! A [`Topology`] connects [spouts](spout) (sources) through [bolts](Bolt) (operators) to [sinks](sink). Starting it
//! returns a [`Job`] that runs on pinned worker threads. There is no async runtime.
//!
//! ```
//! use spoutline::{Config, Spout, Topology, sink, spout};
//!
//! let topology = Topology::new("squares");
//! topology
//!     .spout("numbers", spout::iter(1..=1_000u64).reliable().max_pending(100))
//!     .shuffle()
//!     .tasks(2)
//!     .filter(|n| n.isqrt().pow(2) == *n)
//!     .sink("print", sink::stdout());
//! let report = topology.start(Config::default())?.join()?;
//! assert_eq!(report.stage("print").unwrap().received, 31);
//! # Ok::<(), spoutline::Error>(())
//! ```
//!
//! [`Stream`] has the operators and groupings. The host application sends items with [`spout::input`] and receives
//! results with [`sink::output`].
//!
//! A panic in user code stops that job, fails its pending tuples and is reported by [`Job::join`]; the host process
//! keeps running. This requires unwinding: with `panic = "abort"`, any panic terminates the process.

#![deny(clippy::print_stdout, clippy::print_stderr, clippy::exit)]
#![warn(unreachable_pub)]

/// Implements `Debug` as the type's name alone, for types that contain user closures or data.
macro_rules! opaque_debug {
    ($($name:ident<$($parameter:ident),+>),+) => {$(
        impl<$($parameter),+> std::fmt::Debug for $name<$($parameter),+> {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.debug_struct(stringify!($name)).finish_non_exhaustive()
            }
        }
    )+};
}

mod ack;
mod api;
mod base;
mod channel;
mod checkpoint;
mod connector;
mod error;
#[cfg(feature = "http")]
mod http;
mod journal;
#[cfg(doctest)]
mod manual;
mod metrics;
mod progress;
mod retry;
mod runtime;
mod storage;
mod sync;
mod task;
mod topology;

#[cfg(feature = "cluster")]
pub mod cluster;
pub mod dead_letter;
pub mod kit;
#[cfg(feature = "monitor")]
pub mod monitor;
#[cfg(feature = "http")]
pub mod net;
pub mod sink;
pub mod spout;
pub mod state;
#[cfg(feature = "testing")]
pub mod testing;
pub mod window;

pub use ack::Held;
pub use api::bolt::{Bolt, Statefulness};
pub use api::context::Context;
pub use api::kit::Call;
pub use api::needs::Needs;
pub use api::operator::Either;
pub use api::output::Output;
pub use api::placement::Pin;
pub use base::failure::{Failure, permanent, transient};
pub use base::outcome::{BoxError, Outcome};
pub use base::retry_policy::RetryPolicy;
pub use base::time::Watermark;
#[cfg(feature = "http")]
pub use connector::listener;
#[cfg(feature = "pubsub")]
pub use connector::pubsub;
pub use error::{Error, ErrorKind};
#[cfg(feature = "http")]
pub use listener::HttpListener;
pub use metrics::{Counter, Gauge, Incident, JobState, Latency, Metrics, Report, Sample, SampleKind, StageReport};
pub use runtime::{Config, Idle, Job, JobHandle, Step, SteppedJob};
#[cfg(feature = "http")]
pub use sink::http::HttpSink;
pub use spout::{Emitter, Next, Spout, Tracking};
pub use topology::{Copies, Many, One, Stream, Topology};
