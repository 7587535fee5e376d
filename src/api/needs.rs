//! A stage's requirements for running on a cluster. A local job ignores them.

use std::fmt;
use std::net::SocketAddr;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

/// A stage's cluster requirements, returned by [`Spout::needs`](crate::Spout::needs) or
/// [`Bolt::needs`](crate::Bolt::needs).
///
/// By default there are none, and its tasks may run in any process.
#[derive(Clone, Default)]
#[must_use]
#[cfg_attr(not(feature = "cluster"), allow(dead_code))]
pub struct Needs {
    pub(crate) every_worker: bool,
    pub(crate) once: bool,
    pub(crate) port: Option<SocketAddr>,
    pub(crate) max_ack_delay: Option<Duration>,
    /// The time for which the stage may hold an ack beyond `max_ack_delay` without risking the message timeout. The
    /// cluster planner sets it, in `cluster/held_acks.rs`.
    pub(crate) timeout_slack: Arc<OnceLock<Duration>>,
    pub(crate) refusal_reason: Option<String>,
    /// If set, the stage is rejected because it could lose state, with this advice. This also applies to a bolt in a
    /// Java topology.
    pub(crate) state_loss_advice: Option<&'static str>,
    pub(crate) switch: Option<Arc<dyn Fn(bool) + Send + Sync>>,
}

impl Needs {
    /// Runs a copy of this spout on every worker, together with the stages connected to it without
    /// crossing a portable edge.
    pub fn every_worker(self) -> Self {
        Self { every_worker: true, ..self }
    }

    /// Runs all of the stage's tasks in one process.
    pub fn once(self) -> Self {
        Self { once: true, ..self }
    }

    /// Declares that the stage serves the port bound at `local`. Stages that share a port run in one process.
    #[cfg_attr(not(feature = "http"), allow(dead_code))]
    pub(crate) fn port(self, local: SocketAddr) -> Self {
        Self { port: Some(local), ..self }
    }

    /// Declares that the stage delays acks by up to `longest`, which must be within the message timeout.
    pub fn holds_acks(self, longest: Duration) -> Self {
        Self { max_ack_delay: Some(longest), ..self }
    }

    /// Rejects the stage on a cluster, where it cannot keep its guarantee. `reason` explains why, and
    /// what to use instead.
    pub fn refuse(self, reason: impl Into<String>) -> Self {
        Self { refusal_reason: Some(reason.into()), ..self }
    }

    /// Rejects the stage on a cluster because it acks tuples that exist only in its state, which is lost with its
    /// worker. `advice` explains how a user can accept that loss.
    pub fn loses_state(self, advice: &'static str) -> Self {
        Self { state_loss_advice: Some(advice), ..self }
    }

    /// For a spout, registers `switch`. It is called with `false` before the spout opens and when the topology is
    /// deactivated, and with `true` when the topology is activated.
    pub fn on_activation(self, switch: impl Fn(bool) + Send + Sync + 'static) -> Self {
        Self { switch: Some(Arc::new(switch)), ..self }
    }
}

impl fmt::Debug for Needs {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Needs").finish_non_exhaustive()
    }
}
