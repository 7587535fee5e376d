//! Decompresses a request's body, within the limits on its size and on decoded memory.

use std::borrow::Cow;
use std::io::Read;

use flate2::bufread::{MultiGzDecoder, ZlibDecoder};
use zstd::zstd_safe::zstd_sys::ZSTD_ErrorCode;
use zstd::zstd_safe::{self, DCtx};

use super::limits::Limits;
use super::memory::MemoryMeter;
use crate::http::{Reply, Request};

/// The smallest step in which the buffer of a decompressed body grows.
const MIN_BUFFER_STEP: usize = 8 << 10;
/// The compression ratio that is assumed for a zstd body that does not state its size.
const ASSUMED_ZSTD_RATIO: usize = 8;

/// Decompresses the body as its `Content-Encoding` says. Returns 413 if it expands past `limits.body_bytes`.
pub(super) fn decompress<'a>(
    request: &Request<'a>,
    limits: &Limits,
    meter: &MemoryMeter<'_>,
) -> Result<Cow<'a, [u8]>, Reply> {
    let (body, max_bytes) = (request.body(), limits.body_bytes);
    let values = request.headers().filter(|(name, _)| name.eq_ignore_ascii_case("content-encoding"));
    let codings = values.flat_map(|(_, value)| value.split(|&byte| byte == b',')).map(<[u8]>::trim_ascii);
    let codings: Vec<_> = codings.filter(|name| !name.is_empty() && !name.eq_ignore_ascii_case(b"identity")).collect();
    let coding = String::from_utf8_lossy(&codings.join(&b',')).to_ascii_lowercase();
    let decompressed = match coding.as_str() {
        "" => return Ok(body.into()),
        "gzip" | "x-gzip" => read_stream(&mut MultiGzDecoder::new(body), &coding, max_bytes, meter),
        "deflate" => read_stream(&mut ZlibDecoder::new(body), &coding, max_bytes, meter),
        "zstd" => decompress_zstd(body, max_bytes, meter),
        _ => {
            let message = format!("Content-Encoding {coding:?} is not supported; use gzip, zstd or none");
            Err(Reply::text(415, message).header("Accept-Encoding", "gzip, deflate, zstd"))
        }
    };
    decompressed.map(Cow::Owned)
}

fn read_stream(
    decoder: &mut dyn Read,
    coding: &str,
    max_bytes: usize,
    meter: &MemoryMeter<'_>,
) -> Result<Vec<u8>, Reply> {
    let mut decompressed = Vec::new();
    while decompressed.len() <= max_bytes {
        let step = decompressed.len().max(MIN_BUFFER_STEP).min(max_bytes + 1 - decompressed.len());
        meter.charge(step)?;
        decompressed.reserve_exact(step);
        match decoder.take(step as u64).read_to_end(&mut decompressed) {
            Ok(byte_count) if byte_count < step => return Ok(decompressed),
            Ok(_) => {}
            Err(error) => return Err(Reply::text(400, format!("the body is not valid {coding}: {error}"))),
        }
    }
    Err(build_expansion_reply(max_bytes))
}

/// Decompresses all frames in one pass, and starts again with twice the buffer if the output does not fit.
///
/// A streaming decoder would allocate the window that each frame's header asks for, which can be gigabytes. In one
/// pass the output is the window, so the header does not affect memory use.
fn decompress_zstd(body: &[u8], max_bytes: usize, meter: &MemoryMeter<'_>) -> Result<Vec<u8>, Reply> {
    let mut context = DCtx::try_create().ok_or_else(Reply::overloaded)?;
    let first_frame_bytes = zstd_safe::get_frame_content_size(body).ok().flatten();
    let mut capacity = match first_frame_bytes.map(usize::try_from) {
        Some(Ok(byte_count)) if byte_count <= max_bytes => byte_count.max(body.len()),
        Some(_) => return Err(build_expansion_reply(max_bytes)),
        None => body.len().saturating_mul(ASSUMED_ZSTD_RATIO),
    };
    let used_bytes = meter.get_used_bytes();
    loop {
        capacity = capacity.max(MIN_BUFFER_STEP).min(max_bytes);
        meter.charge(capacity)?;
        let mut decompressed = Vec::with_capacity(capacity);
        match context.decompress(&mut decompressed, body) {
            Ok(_) => return Ok(decompressed),
            Err(code) if !zstd_safe::is_error_kind(code, ZSTD_ErrorCode::ZSTD_error_dstSize_tooSmall) => {
                let is_truncated = zstd_safe::is_error_kind(code, ZSTD_ErrorCode::ZSTD_error_srcSize_wrong);
                let cause = if is_truncated { "a frame is incomplete" } else { zstd_safe::get_error_name(code) };
                return Err(Reply::text(400, format!("the body is not valid zstd: {cause}")));
            }
            Err(_) if capacity == max_bytes => return Err(build_expansion_reply(max_bytes)),
            Err(_) => capacity *= 2,
        }
        meter.rewind(used_bytes);
    }
}

fn build_expansion_reply(max_bytes: usize) -> Reply {
    Reply::text(413, format!("the body expands past the limit of {max_bytes} bytes"))
}
