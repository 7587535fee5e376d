//! Runs a topology on Apache Storm, which provides scheduling, transport, acks across machines and restarts.
//!
//! The topology is cut at the edges marked [`portable`](crate::Stream::portable). Each resulting group of stages, a
//! *piece*, becomes one of Storm's shell components: a copy of this program, which builds the same topology and runs
//! only that piece.
//!
//! ```no_run
//! use spoutline::cluster::Storm;
//! use spoutline::{Outcome, Spout, Topology, sink, spout};
//!
//! fn squares() -> Outcome<Topology> {
//!     let topology = Topology::new("squares");
//!     topology
//!         .spout("numbers", spout::iter(1..=1_000_000u64).reliable())
//!         .portable()
//!         .tasks(8)
//!         .filter(|n| n.isqrt().pow(2) == *n)
//!         .tasks(8)
//!         .sink("print", sink::stdout());
//!     Ok(topology)
//! }
//!
//! Storm::new().workers(4).submit("squares", squares)?;
//! # Ok::<(), spoutline::Error>(())
//! ```
//!
//! [`shell_bolt`] makes a program one bolt of a topology that is written in Java. `docs/cluster.md` has the guarantees
//! and limits of both.

mod child;
mod errors;
mod held_acks;
mod jar;
mod layout;
mod nimbus;
mod planner;
mod storm;

pub use child::{JavaTopology, is_child, shell_bolt};
pub use layout::{Layout, Piece};
pub use nimbus::Endpoint;
pub use storm::Storm;
