//! Durable state: the types that the `save` and `restore` methods of spouts and bolts receive.
//!
//! A job with a [state directory](crate::Config::state_dir) takes checkpoints automatically, and restores the latest
//! one at startup. Windows, keyed operators and the built-in spouts need no further code. A custom bolt writes its
//! state to a [`Snapshot`], and reads it from [`Restored`]:
//!
//! ```
//! use spoutline::state::{Restored, Snapshot};
//! use spoutline::{Bolt, Config, Outcome, Output, Topology, sink, spout};
//!
//! struct Total(u64);
//!
//! impl Bolt<u64> for Total {
//!     type Out = u64;
//!
//!     fn execute(&mut self, n: u64, out: &mut Output<u64>) -> Outcome {
//!         self.0 += n;
//!         out.emit(self.0);
//!         Ok(())
//!     }
//!
//!     fn save(&mut self, state: &mut Snapshot) -> Outcome {
//!         state.put("total", &self.0)
//!     }
//!
//!     fn restore(&mut self, state: &Restored) -> Outcome {
//!         self.0 = state.own::<u64>("total")?.iter().sum();
//!         Ok(())
//!     }
//! }
//!
//! let dir = tempfile::tempdir()?;
//! for (last, expected) in [(2, [1, 3]), (4, [6, 10])] {
//!     let (totals, collect) = sink::collect();
//!     let topology = Topology::new("totals");
//!     let numbers = spout::iter(1..=last).resumable(true);
//!     topology.spout("numbers", numbers).bolt("total", Total(0)).sink("collect", collect);
//!     topology.start(Config::default().state_dir(dir.path()))?.join()?;
//!     assert_eq!(totals.take(), expected);
//! }
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! `docs/state.md` describes checkpoints and recovery.

pub use crate::storage::{Restored, Snapshot};
