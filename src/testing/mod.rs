//! The test kit: a bolt or a whole topology on the calling thread, with a virtual clock and a seeded schedule.
//!
//! [`TestBolt`] runs one bolt. [`TestJob`] runs a topology, fed through [`feed()`] and read through
//! [`sink::collect`](crate::sink::collect). Both use the engine's real tasks, channels and acks.
//!
//! [`simulate`] checks the engine itself: it runs a random topology with faults, and compares it with a batch model.

mod bolt;
mod feed;
mod job;
mod simulation;

pub use bolt::TestBolt;
pub use feed::{Feed, FeedSpout, feed};
pub use job::TestJob;
pub use simulation::{Mismatch, simulate, simulate_on_threads};
