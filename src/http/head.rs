//! Parses a request head and determines the framing of its body.
//!
//! Ambiguous framing is rejected, which prevents request smuggling through a proxy.

use std::mem::MaybeUninit;

use super::reply::{Reply, ReplyOptions};

/// The most header lines in a request.
const MAX_HEADERS: usize = 128;

/// The largest head and body that a server accepts.
#[derive(Clone, Copy, Debug)]
pub(crate) struct SizeLimits {
    pub(crate) head_bytes: usize,
    pub(crate) body_bytes: usize,
}

/// How the end of a body is found.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Framing {
    Length(u64),
    Chunked,
}

/// The properties of a valid head that the server needs. Its text stays in the reader's buffer.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Head {
    /// The length in bytes, including the final blank line.
    pub(crate) len: usize,
    pub(crate) framing: Framing,
    pub(crate) reply_options: ReplyOptions,
    /// The client waits for [`Reply::CONTINUE`] before it sends the body.
    pub(crate) expects_continue: bool,
    /// There is an `Origin` or `Sec-Fetch-Site` header. If not, the origin check can be skipped.
    pub(crate) is_from_browser: bool,
    /// There is a `Content-Encoding`, or a `Content-Type` that is multipart or has parameters.
    pub(crate) has_content_headers: bool,
    /// There is an `Idempotency-Key` header.
    pub(crate) has_idempotency_key: bool,
}

impl Head {
    /// Parses the head at the start of `bytes`. Returns `None` if it is incomplete.
    pub(super) fn parse(bytes: &[u8], max_len: usize) -> Result<Option<Self>, Reply> {
        let mut headers = [const { MaybeUninit::uninit() }; MAX_HEADERS];
        let mut request = httparse::Request::new(&mut []);
        match request.parse_with_uninit_headers(&bytes[..bytes.len().min(max_len)], &mut headers) {
            Ok(httparse::Status::Complete(len)) => Self::from_parsed(&request, len).map(Some),
            Ok(httparse::Status::Partial) if bytes.len() < max_len => Ok(None),
            Ok(httparse::Status::Partial) => Err(Reply::text(431, format!("the head is over {max_len} bytes"))),
            Err(httparse::Error::TooManyHeaders) => Err(Reply::text(431, format!("over {MAX_HEADERS} headers"))),
            Err(httparse::Error::Version) if has_unsupported_version(bytes) => {
                Err(Reply::text(505, "only HTTP/1.1 and HTTP/1.0 are supported"))
            }
            Err(_) if bytes.starts_with(&[0x16, 0x03]) => Err(Reply::text(400, "this port does not use TLS")),
            Err(error) => Err(Reply::text(400, format!("malformed request head: {error}"))),
        }
    }

    fn from_parsed(request: &httparse::Request<'_, '_>, len: usize) -> Result<Self, Reply> {
        let is_http_1_0 = request.version == Some(0);
        let mut head = Self {
            len,
            framing: Framing::Length(0),
            reply_options: ReplyOptions {
                keep_alive: !is_http_1_0,
                is_http_1_0,
                is_head_request: request.method == Some("HEAD"),
            },
            expects_continue: false,
            is_from_browser: false,
            has_content_headers: false,
            has_idempotency_key: false,
        };
        let (mut length, mut chunked, mut close) = (None, false, false);
        let mut host_count = 0;
        for &httparse::Header { name, value } in request.headers.iter() {
            let is = |expected: &str| name.eq_ignore_ascii_case(expected);
            if is("content-length") {
                let declared =
                    parse_digits(value, 10).ok_or_else(|| Reply::text(400, "Content-Length is not a number"))?;
                if length.replace(declared).is_some_and(|earlier| earlier != declared) {
                    return Err(Reply::text(400, "two Content-Length headers disagree"));
                }
            } else if is("host") {
                host_count += 1;
            } else if is("transfer-encoding") {
                if chunked || is_http_1_0 || !value.eq_ignore_ascii_case(b"chunked") {
                    return Err(Reply::text(400, "Transfer-Encoding must be just \"chunked\", over HTTP/1.1"));
                }
                chunked = true;
            } else if is("connection") {
                for option in value.split(|&byte| byte == b',').map(<[u8]>::trim_ascii) {
                    close |= option.eq_ignore_ascii_case(b"close");
                    head.reply_options.keep_alive |= option.eq_ignore_ascii_case(b"keep-alive");
                }
            } else if is("expect") && !is_http_1_0 && !value.is_empty() {
                if !value.eq_ignore_ascii_case(b"100-continue") {
                    return Err(Reply::text(417, "only Expect: 100-continue is supported"));
                }
                head.expects_continue = true;
            } else if is("content-type") {
                let multipart = value.get(..9).is_some_and(|start| start.eq_ignore_ascii_case(b"multipart"));
                head.has_content_headers |= multipart || value.contains(&b';');
            } else {
                head.has_content_headers |= is("content-encoding");
                head.has_idempotency_key |= is("idempotency-key");
                head.is_from_browser |= is("origin") || is("sec-fetch-site");
            }
        }
        if host_count > 1 || (host_count == 0 && !is_http_1_0) {
            return Err(Reply::text(400, format!("expected one Host header, found {host_count}")));
        }
        head.reply_options.keep_alive &= !close;
        head.framing = match (length, chunked) {
            (Some(_), true) => {
                return Err(Reply::text(400, "both Content-Length and Transfer-Encoding are given"));
            }
            (None, true) => Framing::Chunked,
            (length, false) => Framing::Length(length.unwrap_or(0)),
        };
        Ok(head)
    }
}

/// Parses ASCII digits in base `radix`. Saturates on overflow, so that the request gets 413.
pub(super) fn parse_digits(text: &[u8], radix: u32) -> Option<u64> {
    let digit = |sum: u64, &byte: &u8| {
        Some(sum.saturating_mul(radix.into()).saturating_add(char::from(byte).to_digit(radix)?.into()))
    };
    text.iter().try_fold(0, digit).filter(|_| !text.is_empty())
}

fn has_unsupported_version(bytes: &[u8]) -> bool {
    let third_word = bytes.split(|&byte| byte == b' ').nth(2);
    third_word.and_then(|word| word.strip_prefix(b"HTTP/")).is_some_and(|version| !version.starts_with(b"1.1"))
}
