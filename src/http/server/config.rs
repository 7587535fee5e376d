//! The limits and timeouts of a server.

use std::time::Duration;

use crate::http::head::SizeLimits;
use crate::http::origins::Origins;

/// The default keep-alive timeout of listeners and sinks. It must exceed that of a load balancer in front, or the load
/// balancer reuses connections as they close. Google Cloud's is 600 s.
pub(crate) const DEFAULT_IDLE_TIMEOUT: Duration = Duration::from_secs(620);

/// The default has no timeouts, no limit on buffered bytes and no pipelining.
#[derive(Clone, Debug)]
pub(crate) struct ServerConfig {
    /// The allowed origins. `None` disables both the `Origin` check and the `Host` check.
    pub(crate) origins: Option<Origins>,
    pub(crate) size_limits: SizeLimits,
    /// Upgraded and transferred connections count too. A further client replaces an idle one, or else gets 503.
    pub(crate) max_connections: usize,
    /// The most requests of one connection that are passed to the handler before their replies are written.
    pub(crate) max_pipelined_requests: usize,
    /// The limit on the total size of partly read and deferred requests.
    pub(crate) max_buffered_bytes: usize,
    /// The timeout for the first byte of the first request, and then for the rest of each request, which otherwise gets
    /// 408.
    pub(crate) request_timeout: Duration,
    /// The timeout between two requests of a connection, and for progress in a streaming request.
    pub(crate) idle_timeout: Duration,
    /// The timeout for a connection that is paused by `max_buffered_bytes`, which then gets 503.
    pub(crate) budget_timeout: Duration,
    /// The timeout for the reply to a deferred request, which then gets 504.
    pub(crate) reply_timeout: Duration,
    /// The timeout for a client to read a reply.
    pub(crate) write_timeout: Duration,
    /// The timeout for a client to close its side after the last reply.
    pub(crate) linger_timeout: Duration,
    /// How long connections may still wait for input after the server has been told to stop.
    pub(crate) stop_read_timeout: Duration,
}

impl Default for ServerConfig {
    fn default() -> Self {
        Self {
            origins: None,
            size_limits: SizeLimits { head_bytes: 32 << 10, body_bytes: 16 << 20 },
            max_connections: 4_096,
            max_pipelined_requests: 1,
            max_buffered_bytes: usize::MAX / 4,
            request_timeout: Duration::MAX,
            idle_timeout: Duration::MAX,
            budget_timeout: Duration::MAX,
            reply_timeout: Duration::MAX,
            write_timeout: Duration::MAX,
            linger_timeout: Duration::MAX,
            stop_read_timeout: Duration::ZERO,
        }
    }
}

impl ServerConfig {
    /// Returns how long an upload may stall while other connections wait for its share of the buffer budget.
    ///
    /// It is half of `budget_timeout` (250 ms at least), so that those connections get the memory before they time out.
    pub(super) fn get_stall_timeout(&self) -> Duration {
        (self.budget_timeout / 2).max(Duration::from_millis(250))
    }
}
