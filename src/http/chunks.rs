//! Incremental, in-place decoding of `Transfer-Encoding: chunked`.

use super::head::{SizeLimits, parse_digits};
use super::reply::Reply;

/// The maximum length of a chunk's size line, extensions included.
const MAX_SIZE_LINE: usize = 1024;

/// The state of the decoder: the part of the body that it expects next.
#[derive(Clone, Copy, Debug)]
pub(super) enum ChunkDecoder {
    Size,
    /// Holds the number of bytes that remain in the chunk.
    Data(usize),
    EndOfData,
    /// Holds the number of trailer bytes skipped so far.
    Trailers(usize),
    Done,
}

/// Three offsets into the buffer: the body so far is `start..end`, and undecoded bytes begin at `next`.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct BodySpan {
    pub(super) start: usize,
    pub(super) end: usize,
    pub(super) next: usize,
}

impl ChunkDecoder {
    /// Decodes the buffered bytes. Returns whether the body is complete.
    pub(super) fn decode(&mut self, buffer: &mut [u8], body: &mut BodySpan, limits: SizeLimits) -> Result<bool, Reply> {
        loop {
            let rest = &buffer[body.next..];
            *self = match *self {
                Self::Size => {
                    let Some(line) =
                        read_line(rest, MAX_SIZE_LINE, || build_malformed_reply("a chunk's size line is too long"))?
                    else {
                        return Ok(false);
                    };
                    let size = parse_chunk_size(line)
                        .ok_or_else(|| build_malformed_reply("a chunk's size is not a hexadecimal number"))?;
                    if size > limits.body_bytes - (body.end - body.start) {
                        return Err(Reply::too_large(limits.body_bytes));
                    }
                    body.next += line.len() + 2;
                    if size == 0 { Self::Trailers(0) } else { Self::Data(size) }
                }
                Self::Data(0) => Self::EndOfData,
                Self::Data(_) if rest.is_empty() => return Ok(false),
                Self::Data(remaining_bytes) => {
                    let count = remaining_bytes.min(rest.len());
                    buffer.copy_within(body.next..body.next + count, body.end);
                    body.end += count;
                    body.next += count;
                    Self::Data(remaining_bytes - count)
                }
                Self::EndOfData => match rest {
                    [] | [b'\r'] => return Ok(false),
                    [b'\r', b'\n', ..] => {
                        body.next += 2;
                        Self::Size
                    }
                    _ => return Err(build_malformed_reply("a chunk is longer than its stated size")),
                },
                Self::Trailers(trailer_bytes) => {
                    let too_long = || Reply::text(431, format!("the trailers are over {} bytes", limits.head_bytes));
                    let Some(line) = read_line(rest, limits.head_bytes - trailer_bytes, too_long)? else {
                        return Ok(false);
                    };
                    body.next += line.len() + 2;
                    match line {
                        [] => Self::Done,
                        _ if line.contains(&b':') => Self::Trailers(trailer_bytes + line.len() + 2),
                        _ => return Err(build_malformed_reply("a trailer is not a header")),
                    }
                }
                Self::Done => return Ok(true),
            };
        }
    }
}

/// Returns the first line of `bytes` without its CRLF. Rejects a bare CR or LF, which proxies parse inconsistently.
fn read_line(bytes: &[u8], max_len: usize, too_long: impl Fn() -> Reply) -> Result<Option<&[u8]>, Reply> {
    let window = &bytes[..bytes.len().min(max_len)];
    let end = memchr::memchr2(b'\r', b'\n', window).unwrap_or(window.len());
    match &window[end..] {
        [b'\r', b'\n', ..] => Ok(Some(&window[..end])),
        [] | [b'\r'] if bytes.len() < max_len => Ok(None),
        [] | [b'\r'] => Err(too_long()),
        _ => Err(build_malformed_reply("a line does not end in CRLF")),
    }
}

fn parse_chunk_size(line: &[u8]) -> Option<usize> {
    let digits = line.split(|&byte| byte == b';').next()?.trim_ascii_end();
    parse_digits(digits, 16).map(|size| size.try_into().unwrap_or(usize::MAX))
}

fn build_malformed_reply(cause: &str) -> Reply {
    Reply::text(400, format!("malformed chunked body: {cause}"))
}
