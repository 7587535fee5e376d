//! HTTP/1.1 responses and their serialization.

use std::time::{SystemTime, UNIX_EPOCH};

/// The end of the message of each 503 that refuses items.
pub(super) const NOT_ADMITTED_SUFFIX: &str = "; nothing of this request was admitted";

/// The properties of a request that affect how its reply is written.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct ReplyOptions {
    /// Whether the connection stays open. If false, the reply has `Connection: close`.
    pub(crate) keep_alive: bool,
    pub(crate) is_http_1_0: bool,
    /// If true, the body is omitted.
    pub(crate) is_head_request: bool,
}

impl ReplyOptions {
    /// The options for a request that could not be parsed.
    pub(crate) const CLOSE: Self = Self { keep_alive: false, is_http_1_0: false, is_head_request: false };
}

/// A status, headers and a body. A reply with only a status does not allocate.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Reply {
    status: u16,
    /// Header lines, each ending in CRLF.
    headers: String,
    body: Vec<u8>,
}

impl Reply {
    /// The interim response to `Expect: 100-continue`.
    pub(crate) const CONTINUE: &[u8] = b"HTTP/1.1 100 Continue\r\n\r\n";

    pub(crate) const fn new(status: u16) -> Self {
        Self { status, headers: String::new(), body: Vec::new() }
    }

    /// Creates a reply whose body is one line of plain text, with MIME sniffing disabled.
    pub(crate) fn text(status: u16, message: impl Into<String>) -> Self {
        let line = message.into() + "\n";
        Self::new(status).body("text/plain; charset=utf-8", line).header("X-Content-Type-Options", "nosniff")
    }

    /// 503, with `Retry-After`.
    pub(crate) fn unavailable(message: impl Into<String>) -> Self {
        Self::text(503, message).header("Retry-After", "1")
    }

    /// 503, for a request of which no item was admitted because of `cause`.
    pub(crate) fn refuse(cause: &str) -> Self {
        Self::unavailable(format!("{cause}{NOT_ADMITTED_SUFFIX}"))
    }

    /// 503, for a request that timed out while it waited for capacity.
    pub(crate) fn overloaded() -> Self {
        Self::refuse("the job is full")
    }

    /// 503, for a request that arrived during a shutdown.
    pub(crate) fn stopping() -> Self {
        Self::refuse("the job is stopping")
    }

    /// Returns whether this is a 503 for a request whose items were not admitted.
    #[inline]
    pub(crate) fn is_refusal(&self) -> bool {
        self.status == 503 && self.body.trim_ascii_end().ends_with(NOT_ADMITTED_SUFFIX.as_bytes())
    }

    /// 413, for a body that is over `limit` bytes.
    pub(crate) fn too_large(limit: usize) -> Self {
        Self::text(413, format!("the body is over the limit of {limit} bytes"))
    }

    /// Adds a header. Control characters in `value` become spaces, which prevents header injection.
    pub(crate) fn header(mut self, name: &str, value: &str) -> Self {
        self.headers.extend([name, ": "]);
        self.headers.extend(value.chars().map(|c| if c.is_ascii_control() { ' ' } else { c }));
        self.headers.push_str("\r\n");
        self
    }

    pub(crate) fn has_header(&self, name: &str) -> bool {
        self.headers.lines().any(|line| line.split_once(':').is_some_and(|(known, _)| known.eq_ignore_ascii_case(name)))
    }

    /// Sets the status. Drops the body if `status` does not allow one.
    pub(super) fn with_status(self, status: u16) -> Self {
        Self { status, body: if matches!(status, 204 | 304) { Vec::new() } else { self.body }, ..self }
    }

    pub(crate) fn body(mut self, content_type: &str, body: impl Into<Vec<u8>>) -> Self {
        self.body = body.into();
        self.header("Content-Type", content_type)
    }

    /// Replaces the body and its `Content-Type`, and keeps the other headers.
    pub(super) fn replace_body(self, content_type: &str, body: impl Into<Vec<u8>>) -> Self {
        Self { body: body.into(), ..self }.replace_content_type(content_type)
    }

    pub(super) fn replace_content_type(mut self, content_type: &str) -> Self {
        self.headers = self.headers.split_inclusive('\n').filter(|line| !line.starts_with("Content-Type:")).collect();
        self.header("Content-Type", content_type)
    }

    /// Returns the body, if its `Content-Type` is JSON.
    pub(super) fn parse_json_body(&self) -> Option<serde_json::Value> {
        self.headers.contains("Content-Type: application/json").then(|| serde_json::from_slice(&self.body).ok())?
    }

    /// Returns the size of the headers and the body.
    pub(crate) fn count_bytes(&self) -> usize {
        self.headers.len() + self.body.len()
    }

    /// Returns the message of a reply from [`text`](Self::text).
    pub(crate) fn message(&self) -> String {
        String::from_utf8_lossy(self.body.trim_ascii_end()).into()
    }

    pub(crate) fn status(&self) -> u16 {
        self.status
    }
}

/// Serializes replies. It caches the `Date` header for one second.
#[derive(Debug, Default)]
pub(crate) struct ReplyWriter {
    date_second: u64,
    date: String,
}

impl ReplyWriter {
    /// Appends the head and body of `reply` to `out`.
    pub(crate) fn write(&mut self, reply: &Reply, reply_options: ReplyOptions, out: &mut Vec<u8>) {
        self.write_status_and_headers(reply, out);
        if !matches!(reply.status, 204 | 304) {
            append(out, ["Content-Length: ", itoa::Buffer::new().format(reply.body.len()), "\r\n"]);
        }
        out.extend_from_slice(match reply_options {
            ReplyOptions { keep_alive: false, .. } => b"Connection: close\r\n\r\n",
            ReplyOptions { is_http_1_0: true, .. } => b"Connection: keep-alive\r\n\r\n",
            _ => b"\r\n",
        });
        if !reply_options.is_head_request {
            out.extend_from_slice(&reply.body);
        }
    }

    /// Appends only the head, without `Content-Length` or `Connection`, for an upgrade or an unbounded stream.
    pub(crate) fn write_head(&mut self, reply: &Reply, out: &mut Vec<u8>) {
        self.write_status_and_headers(reply, out);
        out.extend_from_slice(b"\r\n");
    }

    fn write_status_and_headers(&mut self, reply: &Reply, out: &mut Vec<u8>) {
        let since_epoch = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
        if self.date_second != since_epoch.as_secs() || self.date.is_empty() {
            (self.date_second, self.date) = (since_epoch.as_secs(), httpdate::fmt_http_date(UNIX_EPOCH + since_epoch));
        }
        let status = http::StatusCode::from_u16(reply.status).unwrap_or(http::StatusCode::INTERNAL_SERVER_ERROR);
        let reason = status.canonical_reason().unwrap_or("");
        append(out, ["HTTP/1.1 ", status.as_str(), " ", reason, "\r\nDate: ", &self.date, "\r\n", &reply.headers]);
    }
}

#[inline]
fn append<const N: usize>(out: &mut Vec<u8>, parts: [&str; N]) {
    for part in parts {
        out.extend_from_slice(part.as_bytes());
    }
}
