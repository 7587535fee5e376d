//! Entry points for the fuzz targets under `tests/fuzz`, which hold the assertions.

use serde::de::DeserializeOwned;

use super::compression::decompress;
use super::content::Content;
use super::json;
use super::limits::Limits;
use super::memory::MemoryMeter;
use crate::http::{Auth, Origins, ParseStatus, Peer, Request, RequestReader, SizeLimits};

fn create_peer() -> Peer {
    Peer::new(([127, 0, 0, 1], 1).into())
}

/// Reads `packets` as one connection, and calls `each` for its requests. An error is the status that ended it.
pub fn read_requests<'a>(
    packets: impl Iterator<Item = &'a [u8]>,
    mut each: impl FnMut(Request<'_>),
) -> Result<(), u16> {
    let limits = Limits { head_bytes: 512, body_bytes: 256, ..Limits::default() };
    let size_limits = SizeLimits { head_bytes: limits.head_bytes, body_bytes: limits.body_bytes };
    let (mut reader, peer) = (RequestReader::default(), create_peer());
    let auth = Auth::bearer("token").or(Auth::hmac_sha256("sig", "secret"));
    for packet in packets {
        reader.push(packet);
        loop {
            match reader.parse(size_limits).map_err(|reply| reply.status())? {
                ParseStatus::Partial => break,
                ParseStatus::Head(_) => {}
                ParseStatus::Complete(_) => {
                    let request = reader.get_request(&peer);
                    let meter = &MemoryMeter::unlimited();
                    let content =
                        Content { request, has_content_headers: true, keep_arrays: false, max_items: 1, meter };
                    let _ = (Origins::default().check(&request), auth.check(&request));
                    let _ = (decompress(&request, &limits, meter), content.text());
                    each(request);
                    reader.finish(&mut Vec::new());
                }
            }
        }
    }
    Ok(())
}

/// Returns the items of a JSON body, or `None` if it is rejected.
pub fn json_items<T: DeserializeOwned>(body: &[u8]) -> Option<Vec<T>> {
    let (peer, mut items) = (create_peer(), Vec::new());
    let request = Request::new(b"POST / HTTP/1.1\r\n\r\n", body, &peer);
    let meter = &MemoryMeter::unlimited();
    let content = Content { request, has_content_headers: false, keep_arrays: false, max_items: usize::MAX, meter };
    json::decode(&content, &mut items).ok().map(|()| items)
}
