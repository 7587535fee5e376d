//! A listener's counters, and their names as metrics.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;

use crate::http::server::ServerHandle;
use crate::{Counter, Metrics};

/// A listener's counters since it was bound, over all its routes.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct ListenerStats {
    /// Replies by status code.
    pub replies: BTreeMap<u16, u64>,
    /// Connections open now.
    pub connections: u64,
    /// Connections accepted.
    pub connections_accepted: u64,
    /// Connections refused, because of [`Limits::connections`](super::Limits::connections) or a lack of descriptors.
    pub connections_refused: u64,
    /// Bytes of the requests that are being read or are waiting for a reply.
    pub buffered_bytes: u64,
    /// Items admitted to the job.
    pub items_admitted: u64,
    /// Admitted items that the job has processed.
    pub items_processed: u64,
    /// Admitted items that failed, timed out, or were pending at an abort.
    pub items_failed: u64,
}

impl ListenerStats {
    /// Reads the counters of `server`, and sums those of `routes`.
    pub(super) fn read<'a>(server: &ServerHandle, routes: impl IntoIterator<Item = &'a ItemCounts>) -> Self {
        let counters = &server.counters;
        let mut stats = Self {
            replies: counters.list_replies().collect(),
            connections: counters.open_connections.load(Relaxed),
            connections_accepted: counters.accepted_connections.load(Relaxed),
            connections_refused: counters.refused_connections.load(Relaxed),
            buffered_bytes: counters.buffered_bytes.load(Relaxed),
            ..Self::default()
        };
        for items in routes {
            stats.items_processed += items.processed.get();
            stats.items_failed += items.failed.get();
            stats.items_admitted += items.admitted.get();
        }
        stats
    }

    /// Reports the metrics of the port. Each route reports its own item counts.
    pub(super) fn observe(&self, metrics: &mut Metrics) {
        for (status, &count) in &self.replies {
            metrics.counter("listener_replies", "Replies, by status.", &[("status", &status.to_string())], count);
        }
        metrics.gauge("listener_connections", "Open connections.", &[], self.connections as f64);
        metrics.counter("listener_connections_accepted", "Connections accepted.", &[], self.connections_accepted);
        metrics.counter("listener_connections_refused", "Connections refused.", &[], self.connections_refused);
        metrics.gauge("listener_buffered_bytes", "Bytes of pending requests.", &[], self.buffered_bytes as f64);
    }
}

/// The item counters of one route.
#[derive(Clone, Debug, Default)]
pub(super) struct ItemCounts {
    pub(super) admitted: Counter,
    pub(super) processed: Counter,
    pub(super) failed: Counter,
}

impl ItemCounts {
    pub(super) fn observe(&self, metrics: &mut Metrics) {
        for (outcome, count) in [("admitted", &self.admitted), ("processed", &self.processed), ("failed", &self.failed)]
        {
            metrics.counter("listener_items", "Items, by outcome.", &[("outcome", outcome)], count.get());
        }
    }
}
