//! The variant of an event stream that suits a client, chosen from its request.
//!
//! Items are the same bytes for every client. Only the chunk framing and the frames around the items vary, because
//! popular parsers depart from the HTML standard in ways that no single encoding satisfies. A wrong choice still gives a
//! valid event stream. `.ci/checks/clients` runs each client that is named here.

use crate::http::Request;

/// How a client's parser treats a block of lines that has no `data` field.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum SseParser {
    /// Records its `id` and fires no event, as the standard says.
    #[default]
    Standard,
    /// An `EventSource`. event-source-polyfill and npm's eventsource ignore such a block, so a position is sent as a
    /// named event, which reaches only a listener for that name.
    EventSource,
    /// Fires an event with empty data, as httpx-sse and fetch-event-source do. No such block is sent.
    EveryBlock,
    /// PyPI's sseclient. It is like `EveryBlock`, and also reads the socket without decoding chunks, so it takes the
    /// end of the last chunk for a blank line.
    RawChunks,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Dialect {
    pub(super) parser: SseParser,
    /// Whether the body has chunked transfer coding. Python's requests buffers a body that does not.
    pub(super) is_chunked: bool,
}

impl Dialect {
    pub(super) fn detect(request: &Request<'_>) -> Self {
        let user_agent = request.header("user-agent").unwrap_or("");
        let has_directive = |name, directive| request.header(name).is_some_and(|value| value.contains(directive));
        let (is_browser, is_requests) =
            (user_agent.starts_with("Mozilla/"), user_agent.starts_with("python-requests/"));
        let is_fetch = is_browser || request.header("sec-fetch-mode").is_some();
        // An `EventSource` must bypass the cache, which a plain `fetch` does not do.
        let parser = match has_directive("cache-control", "no-cache") {
            true if is_fetch => SseParser::EventSource,
            true if is_requests => SseParser::RawChunks,
            _ if is_fetch || user_agent.starts_with("python-httpx/") || has_directive("cache-control", "no-store") => {
                SseParser::EveryBlock
            }
            _ => SseParser::Standard,
        };
        // aiohttp does not buffer. aiohttp-sse-client reconnects at the end of a body, but raises if it is truncated.
        Self { parser, is_chunked: !is_http_1_0(request) && !user_agent.contains("aiohttp/") }
    }
}

pub(super) fn is_http_1_0(request: &Request<'_>) -> bool {
    request.raw_head().split(|&byte| byte == b'\n').next().is_some_and(|line| line.trim_ascii().ends_with(b"/1.0"))
}
