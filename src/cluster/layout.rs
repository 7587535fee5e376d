//! The mapping of a topology to Storm's components. The Java launcher builds Storm's topology from it, and each child
//! process looks up its piece in it.
//!
//! It is serialized as JSON, so the launcher depends on the field names.

use std::fmt;
use std::net::SocketAddr;
use std::time::Duration;

use serde::{Deserialize, Serialize};

/// The [`Storm`](super::Storm) settings that affect a [`Layout`].
#[derive(Clone, Copy, Debug)]
pub(super) struct LayoutSettings {
    pub(super) workers: usize,
    /// In batches, for each spout process. `None` selects the default.
    pub(super) max_pending: Option<usize>,
    /// Storm's message timeout.
    pub(super) timeout: Duration,
}

impl Default for LayoutSettings {
    fn default() -> Self {
        Self { workers: 1, max_pending: None, timeout: Duration::from_secs(30) }
    }
}

/// The pieces that a topology is cut into. `Display` prints one line for each piece.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Layout {
    /// The name given to [`Topology::new`](crate::Topology::new).
    pub name: String,
    /// The number of Storm worker processes that the topology requests.
    pub workers: usize,
    /// Its pieces, in the order of their first stages.
    pub pieces: Vec<Piece>,
    pub(super) cuts: Vec<CutEdge>,
}

/// Stages that run together, as one of Storm's spouts or bolts.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Piece {
    /// Its name in Storm, which is that of its first stage.
    pub name: String,
    /// The number of its tasks in Storm. Each is a process that runs an equal share of every stage's tasks.
    pub tasks: usize,
    /// Each stage's name and total task count.
    pub stages: Vec<(String, usize)>,
    /// Whether each process runs a full replica of every stage, instead of a share of its tasks.
    pub(super) copied: bool,
    /// Whether the piece contains or feeds a stage that delays its acks, such as a window.
    pub(super) holds_acks: bool,
    /// For a piece with spouts, the maximum number of unacked batches of one task.
    pub(super) max_pending: usize,
    /// Each stage that serves a port, and the address that it requested.
    pub(super) ports: Vec<(String, SocketAddr)>,
}

/// A portable edge whose ends are in different pieces.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct CutEdge {
    /// The id of its Storm stream.
    pub(super) stream: String,
    /// The index of the receiving node, and the index of the edge among that node's inputs.
    pub(super) edge: (usize, usize),
    /// The name of the sending piece.
    pub(super) from: String,
    /// The name of the receiving piece.
    pub(super) to: String,
    /// The total task count of the sending stage.
    pub(super) senders: usize,
    /// The total task count of the receiving stage.
    pub(super) targets: usize,
    /// The number of the receiving stage's tasks in each process.
    pub(super) per_process: usize,
    /// The stream on which receivers return credit. Set if the sending piece is a bolt: Storm reports acks only to
    /// spouts, so a bolt needs its own flow control.
    pub(super) receipts: Option<ReceiptStream>,
}

/// The reverse stream of a cut edge, for credit-based flow control. On it, each receiving task sends *receipts*, which
/// report how many bytes it has consumed.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct ReceiptStream {
    /// The id of its Storm stream.
    pub(super) stream: String,
    /// The number of the sending stage's tasks in each process.
    pub(super) per_process: usize,
}

impl Piece {
    /// The address that task `index` binds for a stage that requested `address`. `None` if the port exceeds 65535.
    pub(super) fn get_task_address(address: SocketAddr, index: usize) -> Option<SocketAddr> {
        let port = u16::try_from(usize::from(address.port()) + index).ok()?;
        Some((address.ip(), port).into())
    }
}

impl fmt::Display for Layout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "`{}` on {} worker(s):", self.name, self.workers)?;
        for piece in &self.pieces {
            let stages: Vec<_> = piece.stages.iter().map(|(name, tasks)| format!("{name} ×{tasks}")).collect();
            write!(f, "\n  {} process(es) for {}", piece.tasks, stages.join(", "))?;
        }
        Ok(())
    }
}
