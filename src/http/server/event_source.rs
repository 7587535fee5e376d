//! Temporary refusals of an `EventSource`, which gives up for good at any status but 200. It does reconnect after a
//! stream that ends, and after a connection that closes without a response.

use crate::http::reply::Reply;
use crate::http::request::Request;

/// Returns whether `request` accepts nothing but an event stream.
pub(super) fn is_event_stream_request(request: &Request<'_>) -> bool {
    request.header("accept").is_some_and(|types| types.eq_ignore_ascii_case("text/event-stream"))
}

/// Converts a 503 to a stream that has only the cause, as a comment.
pub(super) fn convert_refusal(refusal: &Reply) -> Reply {
    let comment = format!(": {}\n", refusal.message().replace(['\r', '\n'], " "));
    Reply::new(200).body("text/event-stream", comment).header("Cache-Control", "no-store")
}
