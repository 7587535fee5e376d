//! The sink's counters, and their names as metrics.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::framing::Protocol;
use crate::Metrics;
use crate::http::server::ServerHandle;

/// The counters of a port and of each of its paths, from [`HttpSink::stats`](super::HttpSink::stats).
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// Open connections, including those that are not subscribed to a stream.
    pub connections: u64,
    /// Connections refused, because of the connection limit or a lack of descriptors.
    pub refused: u64,
    /// Requests answered with a status of 400 or above.
    pub rejected: u64,
    /// The total time for which slow clients have applied backpressure to the job.
    pub waited: Duration,
    /// The number of times that the sink's thread has woken from a blocking poll.
    pub wake_ups: u64,
    /// The counters of each path that streams.
    pub paths: BTreeMap<String, PathStats>,
}

impl Stats {
    /// Reads the counters of `server`. `paths` is left empty.
    pub(super) fn read(server: &ServerHandle, waited: Duration) -> Self {
        let counters = &server.counters;
        Self {
            connections: counters.open_connections.load(Relaxed),
            refused: counters.refused_connections.load(Relaxed),
            rejected: counters.list_replies().filter(|&(status, _)| status >= 400).map(|(_, count)| count).sum(),
            waited,
            wake_ups: counters.wake_ups.load(Relaxed),
            paths: BTreeMap::new(),
        }
    }

    /// Returns the number of subscribed clients, on all paths.
    pub fn clients(&self) -> u64 {
        self.paths.values().map(PathStats::clients).sum()
    }

    pub(super) fn observe(&self, metrics: &mut Metrics) {
        metrics.gauge("sink_connections", "Connections open", &[], self.connections as f64);
        metrics.counter("sink_refused_total", "Connections refused", &[], self.refused);
        metrics.counter("sink_rejected_total", "Requests answered with an error", &[], self.rejected);
        metrics.seconds("sink_waited_seconds_total", "Time spent waiting for slow clients", &[], self.waited);
    }
}

/// The counters of one path.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct PathStats {
    /// WebSocket clients that are subscribed now.
    pub websocket_clients: u64,
    /// SSE clients that are subscribed now.
    pub sse_clients: u64,
    /// The total number of clients that have connected.
    pub connections: u64,
    /// Items appended to the backlog.
    pub published: u64,
    /// Items that were published while no client was subscribed, and that no later client got as held items.
    pub dropped: u64,
    /// Items in the backlog now.
    pub backlog_items: u64,
    /// The size of those items, with their frames for each protocol.
    pub backlog_bytes: u64,
    /// The number of items by which the slowest client lags.
    pub lag: u64,
    /// Clients disconnected for being too slow or for not answering pings.
    pub cut_off: u64,
    /// Times that a slow client skipped to the latest items.
    pub skips: u64,
    /// Times that a client resumed after the items that it needed next had been evicted.
    pub gaps: u64,
    /// Times that a client resumed with an event id from another run of the sink.
    pub resets: u64,
    /// Keys whose retained item was discarded because of the limits of [`keep_latest`](super::Endpoint::keep_latest).
    pub keys_forgotten: u64,
    /// Bytes written to clients, before TLS.
    pub bytes_sent: u64,
    /// Messages from WebSocket clients that went to the spout.
    pub received: u64,
    /// Messages from WebSocket clients that were discarded because the path has no open spout.
    pub ignored: u64,
}

impl PathStats {
    /// Returns the number of subscribed clients.
    pub fn clients(&self) -> u64 {
        self.websocket_clients + self.sse_clients
    }

    pub(super) fn get_client_count_mut(&mut self, protocol: Protocol) -> &mut u64 {
        if protocol == Protocol::Sse { &mut self.sse_clients } else { &mut self.websocket_clients }
    }

    pub(super) fn observe(&self, path: &str, metrics: &mut Metrics) {
        for (protocol, clients) in [("websocket", self.websocket_clients), ("sse", self.sse_clients)] {
            let labels = [("path", path), ("protocol", protocol)];
            metrics.gauge("sink_clients", "Subscribed clients", &labels, clients as f64);
        }
        let labels = [("path", path)];
        for (name, help, value) in [
            ("sink_backlog_items", "Items in the backlog", self.backlog_items),
            ("sink_backlog_bytes", "Bytes in the backlog", self.backlog_bytes),
            ("sink_lag_items", "Items that the slowest client is behind", self.lag),
        ] {
            metrics.gauge(name, help, &labels, value as f64);
        }
        for (name, help, value) in [
            ("sink_clients_accepted_total", "Clients that have connected", self.connections),
            ("sink_published_total", "Items put in the backlog", self.published),
            ("sink_dropped_total", "Items that no client received", self.dropped),
            ("sink_cut_off_total", "Clients disconnected as too slow or silent", self.cut_off),
            ("sink_skips_total", "Times that a slow client skipped to the latest items", self.skips),
            ("sink_gaps_total", "Resumes whose items had been evicted", self.gaps),
            ("sink_resets_total", "Resumes with an id of another run", self.resets),
            ("sink_keys_forgotten_total", "Keys whose latest item was discarded", self.keys_forgotten),
            ("sink_sent_bytes_total", "Bytes written to clients", self.bytes_sent),
            ("sink_received_total", "Client messages handed to the spout", self.received),
            ("sink_ignored_total", "Client messages with no spout to take them", self.ignored),
        ] {
            metrics.counter(name, help, &labels, value);
        }
    }
}
