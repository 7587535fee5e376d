//! Replies of a sink that are not streams.

use crate::http::Response;

/// A [`Response`] that browsers revalidate before each use, for [`HttpSink::page`](super::HttpSink::page).
#[derive(Clone, Debug)]
pub struct Page(Response);

impl From<Page> for Response {
    fn from(page: Page) -> Self {
        page.0
    }
}

impl Page {
    /// A page with this status, `Content-Type` and body. A status outside 200 to 599 is sent as 500.
    pub fn new(status: u16, content_type: &str, body: impl Into<Vec<u8>>) -> Self {
        Self(Response::new(content_type, body).status(status).header("Cache-Control", "no-cache"))
    }

    /// An HTML page in UTF-8, with status 200.
    pub fn html(body: impl Into<String>) -> Self {
        Self::new(200, "text/html; charset=utf-8", body.into())
    }

    /// Plain text in UTF-8, with status 200.
    pub fn text(body: impl Into<String>) -> Self {
        Self::new(200, "text/plain; charset=utf-8", body.into())
    }

    /// The browser client: an ES module whose `subscribe` follows a feed through restarts, proxy errors and network
    /// loss. `docs/sinks.md` describes it.
    pub fn client_script() -> Self {
        Self::new(200, "text/javascript; charset=utf-8", include_str!("spoutline.js"))
    }
}
