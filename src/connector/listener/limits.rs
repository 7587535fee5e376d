//! The listener's limits on size, number and time.

use std::time::Duration;

use crate::base::time::clamp_duration;
use crate::http::server::{DEFAULT_IDLE_TIMEOUT, ServerConfig};
use crate::http::{Origins, SizeLimits};

/// A listener's size limits and timeouts. Override the fields that you need:
///
/// ```
/// use spoutline::listener::Limits;
///
/// let limits = Limits { body_bytes: 1 << 20, ..Limits::default() };
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limits {
    /// The maximum size of a request line with its headers; 32 KiB by default. A larger one gets 431.
    pub head_bytes: usize,
    /// The maximum size of a body, both as sent and decompressed, and of a line on a streaming route. A larger one
    /// gets 413. The default of 80 MiB admits GitHub's 25 MB payloads, which form encoding can triple.
    pub body_bytes: usize,
    /// The maximum number of items in one body; 1,000,000 by default. A body with more gets 413.
    pub body_items: usize,
    /// The maximum number of open connections; 16,384 by default. Those of attached sinks count too. A further one
    /// replaces a keep-alive connection that has been idle for 1 s or more, or else gets 503 and is closed.
    pub connections: usize,
    /// The maximum total size of the requests that are being read or are waiting for a reply; 256 MiB by default.
    ///
    /// At the limit, requests over 16 KiB are read one at a time, and each waits up to `admission_time` for its turn.
    /// While any is waiting, an upload that lags a rate of 64 KiB/s by half of `admission_time` gets 408.
    ///
    /// The decoded items of large bodies have a second budget of this size. A body that exceeds it by itself gets 413;
    /// one that exceeds it together with other pending requests waits for them.
    pub buffered_bytes: usize,
    /// Timeout for reading a request, extended by 1 s for each 64 KiB received; 20 s by default. On expiry: 408.
    ///
    /// The same timeout applies to the TLS handshake, and to writing a reply.
    pub request_time: Duration,
    /// Timeout between the requests of a connection, and for progress on a streaming route; 620 s by default, which is
    /// above the keep-alive timeout of common load balancers.
    pub idle_time: Duration,
    /// Timeout for a request that waits under backpressure; 2 s by default. On expiry: 503.
    pub admission_time: Duration,
    /// Timeout for the job to process a request's items; 30 s by default. On expiry: 504.
    pub processing_time: Duration,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            head_bytes: 32 << 10,
            body_bytes: 80 << 20,
            body_items: 1_000_000,
            connections: 16_384,
            buffered_bytes: 256 << 20,
            request_time: Duration::from_secs(20),
            idle_time: DEFAULT_IDLE_TIMEOUT,
            admission_time: Duration::from_secs(2),
            processing_time: Duration::from_secs(30),
        }
    }
}

impl Limits {
    /// Clamps values such as `usize::MAX` and `Duration::MAX`, so that sums of them cannot overflow.
    pub(super) fn clamped(mut self) -> Self {
        for time in [&mut self.request_time, &mut self.idle_time, &mut self.admission_time, &mut self.processing_time] {
            *time = clamp_duration(*time);
        }
        for size in [&mut self.head_bytes, &mut self.body_bytes, &mut self.buffered_bytes] {
            *size = (usize::MAX / 4).min(*size);
        }
        self
    }

    pub(super) fn to_server_config(self, origins: &Origins) -> ServerConfig {
        ServerConfig {
            origins: Some(origins.clone()),
            size_limits: SizeLimits { head_bytes: self.head_bytes, body_bytes: self.body_bytes },
            max_connections: self.connections,
            max_pipelined_requests: 256,
            max_buffered_bytes: self.buffered_bytes,
            request_timeout: self.request_time,
            idle_timeout: self.idle_time,
            budget_timeout: self.admission_time,
            reply_timeout: self.admission_time + self.processing_time,
            write_timeout: self.request_time,
            linger_timeout: Duration::from_secs(5),
            stop_read_timeout: Duration::ZERO,
        }
    }
}
