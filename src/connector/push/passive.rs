//! Detection of *passive* requests for a stream, which no real subscriber made: navigations, images and prefetches.
//!
//! A passive request still gets the stream, but the items held for the first client stay held. A false positive
//! therefore causes a duplicate and never a loss, so the rules prefer false positives.

use crate::http::{Request, has_own_referer};

/// Headers with which browsers mark a prefetch, a prerender or a preview.
const PURPOSE_HEADERS: [&str; 4] = ["sec-purpose", "purpose", "x-purpose", "x-moz"];

/// Returns whether a `GET` for an event stream, which has passed the origin check, is passive.
pub(super) fn is_passive_request(request: &Request<'_>) -> bool {
    let has_header = |name| request.header_bytes(name).is_some();
    let accept = request.header("accept").unwrap_or("").to_ascii_lowercase();
    let expects_document = ["text/html", "text/css", "image/", "audio/", "video/"].iter().any(|it| accept.contains(it));
    if PURPOSE_HEADERS.into_iter().any(has_header)
        || request.header("sec-fetch-dest").is_some_and(|destination| destination != "empty")
        || request.header("sec-fetch-mode").is_some_and(|mode| matches!(mode, "navigate" | "no-cors"))
        || (expects_document && !accept.contains("text/event-stream"))
    {
        return true;
    }
    // A script on another origin can read the stream only through CORS, which sends `Origin`.
    if has_header("origin") {
        return false;
    }
    match request.header("sec-fetch-site") {
        Some(site) => matches!(site, "cross-site" | "same-site"),
        // Browsers send no fetch metadata over plain HTTP, except to loopback. Link crawlers send none either.
        None if has_header("referer") => !has_own_referer(request),
        None => request.header("user-agent").is_some_and(|agent| agent.starts_with("Mozilla/")),
    }
}
