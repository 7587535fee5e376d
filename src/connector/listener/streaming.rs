//! The checks on a request to a streaming route. The server cuts its body into pieces.

use std::time::{Instant, SystemTime};

use crate::base::time::deadline_after;
use crate::http::{Access, AccessLog, Auth, Reply, Request};

/// Authorizes `request`, and rejects the features that need a whole body. Returns when its credential expires.
///
/// The request processor applies `auth` again to each piece.
pub(super) fn check_streaming_head(auth: &Auth, request: &Request<'_>) -> Result<Option<Instant>, Reply> {
    let access_log = AccessLog::default();
    let principal = auth.check(&request.with_access_log(Some(&access_log))).map_err(|denied| {
        if !access_log.lock().contains(&Access::Body) {
            return Reply::from(denied);
        }
        let cause = "a streaming route authorizes a request before its body, so a signature of the body cannot pass";
        Reply::text(Reply::from(denied).status(), cause)
    })?;
    for (name, value) in request.headers() {
        let has_name = |expected: &str| name.eq_ignore_ascii_case(expected);
        if has_name("idempotency-key") {
            let advice = "resume after the accepted lines, or remove duplicates with `dedup`";
            return Err(Reply::text(400, format!("a streaming route takes no Idempotency-Key; {advice}")));
        } else if has_name("content-encoding") && !value.is_empty() && !value.eq_ignore_ascii_case(b"identity") {
            let reply = Reply::text(415, "a streaming route takes no Content-Encoding; send the lines uncompressed");
            return Err(reply.header("Accept-Encoding", "identity"));
        } else if has_name("content-type") && value.windows(6).any(|part| part.eq_ignore_ascii_case(b"utf-16")) {
            return Err(build_utf16_reply());
        }
    }
    let expires_at = principal.and_then(|principal| principal.expires_at());
    Ok(expires_at.map(|at| deadline_after(Instant::now(), at.duration_since(SystemTime::now()).unwrap_or_default())))
}

/// Rejects a `piece` that starts with a UTF-16 byte order mark, which would apply to that piece and not to later ones.
pub(super) fn check_streaming_piece(piece: &[u8]) -> Result<(), Reply> {
    if matches!(piece, [0xFE, 0xFF, ..] | [0xFF, 0xFE, ..]) { Err(build_utf16_reply()) } else { Ok(()) }
}

fn build_utf16_reply() -> Reply {
    Reply::text(415, "a streaming route takes no UTF-16; send UTF-8")
}
