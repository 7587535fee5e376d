//! Dead letters: the records of items that a job could not process, and their redelivery.
//!
//! An item that has exhausted its retries, is too late for its window or cannot be decoded goes to the first of these:
//!
//! 1. The stream from [`Topology::dead_letters`](crate::Topology::dead_letters).
//! 2. A file in the state directory, which [`read`] loads.
//! 3. Its sender, if that is still waiting.
//! 4. The log. The job is then unhealthy for a minute, and [`Job::join`](crate::Job::join) returns an error.
//!
//! [`JobHandle::redeliver`](crate::JobHandle::redeliver) sends records into the job again, to the failed branch only.
//!
//! ```
//! use spoutline::{Config, Spout, Topology, sink, spout};
//!
//! let (records, collect) = sink::collect();
//! let topology = Topology::new("parse");
//! let texts = topology.spout("texts", spout::iter(["7", "seven"]).reliable().retries(1));
//! texts.try_map(str::parse::<u8>).named("parse").sink("print", sink::stdout());
//! topology.dead_letters().sink("dead", collect);
//! topology.start(Config::default())?.join()?;
//!
//! let record = &records.take()[0];
//! assert_eq!((record.stage.as_str(), record.item::<&str>()), ("parse", Some("seven")));
//! # Ok::<(), spoutline::Error>(())
//! ```

mod file;
mod queue;
mod record;

pub use file::read;
pub(crate) use queue::DeadLetterQueue;
pub(crate) use record::Mailbox;
pub use record::{Kind, Record};

/// The name of the stage that emits the dead-letter stream.
pub(crate) const STAGE: &str = "dead-letters";
