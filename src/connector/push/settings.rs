//! The settings of a path and of a port, and their defaults.

use std::time::Duration;

use super::framing::Protocol;
use crate::http::server::{DEFAULT_IDLE_TIMEOUT, ServerConfig};
use crate::http::{Auth, Origins, SizeLimits};

/// During a shutdown, how long a client has to send its request, or to close its side after the last byte.
pub(super) const STOP_LINGER_TIMEOUT: Duration = Duration::from_millis(500);

/// The policy when the backlog is full and a client with a full socket has not received its oldest item.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum SlowClients {
    /// Apply backpressure within the sink's [budget](super::HttpSink::wait_budget), then disconnect the client.
    #[default]
    Wait,
    /// Disconnect the client at once.
    CutOff,
    /// Neither wait nor disconnect: the client skips to the latest item of each key.
    SkipToLatest,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Capacity {
    pub(super) items: usize,
    pub(super) bytes: usize,
}

/// How clients of a path are matched with items.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Routing {
    /// Every client gets every item.
    Broadcast,
    /// Clients choose topics.
    Topics,
    /// Each client has a topic of its own, named after its id.
    Direct,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct PathSettings {
    pub(super) backlog: Capacity,
    pub(super) latest: Capacity,
    /// Whether items published without a consumer are held for the first client.
    pub(super) holds_items: bool,
    /// Whether the backlog is stored, if the job has a state directory and the routing is not direct.
    pub(super) is_durable: bool,
    pub(super) slow_client_policy: SlowClients,
    pub(super) routing: Routing,
    /// Whether clients may subscribe to `*` although the port has an authorization rule.
    pub(super) allows_wildcard: bool,
    /// Whether a client's only topic is the name of its principal.
    pub(super) has_private_topics: bool,
    pub(super) websocket: bool,
    pub(super) sse: bool,
    /// The maximum size of a client's message. The default is for a path without a spout, which gets only commands.
    pub(super) max_message_bytes: usize,
}

impl Default for PathSettings {
    fn default() -> Self {
        Self {
            backlog: Capacity { items: 65_536, bytes: 32 << 20 },
            latest: Capacity { items: 100_000, bytes: 64 << 20 },
            holds_items: true,
            is_durable: true,
            slow_client_policy: SlowClients::Wait,
            routing: Routing::Broadcast,
            allows_wildcard: false,
            has_private_topics: false,
            websocket: true,
            sse: true,
            max_message_bytes: 64 << 10,
        }
    }
}

impl PathSettings {
    /// Returns the limits on the retained items of a stored feed. They allow for the keys that have a newer item in the
    /// ring, which do not count towards `latest`, because a stored item is superseded only when that one is loaded.
    pub(super) fn get_stored_latest_capacity(&self) -> Capacity {
        let Self { backlog, latest, .. } = self;
        let items = if latest.items == 0 { 0 } else { latest.items.saturating_add(backlog.items) };
        Capacity { items, bytes: latest.bytes.saturating_add(backlog.bytes) }
    }

    /// Returns whether a state directory makes the path durable. A client id is valid for one connection only.
    pub(super) fn uses_state_directory(&self) -> bool {
        self.is_durable && self.routing != Routing::Direct
    }

    pub(super) fn supports(&self, protocol: Protocol) -> bool {
        if protocol == Protocol::Sse { self.sse } else { self.websocket }
    }
}

#[derive(Clone, Debug)]
pub(super) struct PortSettings {
    /// The server's limits. Its write timeout and its linger timeout also apply to upgraded connections.
    pub(super) server: ServerConfig,
    pub(super) auth: Auth,
    pub(super) heartbeat: Duration,
    pub(super) wait_budget: Duration,
    /// The WebSocket subprotocols that a handshake may select.
    pub(super) subprotocols: Vec<String>,
}

impl Default for PortSettings {
    fn default() -> Self {
        let request_timeout = Duration::from_secs(10);
        let server = ServerConfig {
            origins: Some(Origins::default()),
            size_limits: SizeLimits { head_bytes: 32 << 10, body_bytes: 16 << 10 },
            max_connections: 100_000,
            request_timeout,
            idle_timeout: DEFAULT_IDLE_TIMEOUT,
            write_timeout: Duration::from_secs(60),
            linger_timeout: request_timeout,
            stop_read_timeout: STOP_LINGER_TIMEOUT,
            ..ServerConfig::default()
        };
        Self {
            server,
            auth: Auth::default(),
            heartbeat: Duration::from_secs(15),
            wait_budget: Duration::from_secs(1),
            subprotocols: vec!["json".into()],
        }
    }
}
