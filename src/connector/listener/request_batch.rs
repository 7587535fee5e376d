//! The wire format between the event loop and a worker: one HTTP request whose body is a sequence of records.
//!
//! A client's bytes appear only in length-prefixed fields, so they cannot forge a request id, a peer or a certificate.
//! A large body is not copied: it goes through a separate channel, and its record has only a flag.

use std::net::{IpAddr, Ipv6Addr, SocketAddr};

use bytes::{Buf, BufMut, Bytes};

use super::processor::RoutedRequest;
use crate::http::{Peer, Request, RequestId};

const HEAD_TEMPLATE: &[u8] = b"POST / HTTP/1.1\r\nContent-Length: 000000000000000\r\n\r\n";
/// The size limits of a batch. The first keeps its encoded bytes within the socket's buffer. The second applies to its
/// large bodies, and keeps the whole batch within the CPU cache.
const MAX_BATCH_BYTES: usize = 128 << 10;
const MAX_LARGE_BODY_BYTES: usize = 1 << 20;
/// A body of at least this size is *large*. Copying it three more times would cost more than the rest of the transfer.
const LARGE_BODY_THRESHOLD: usize = 16 << 10;

/// The encoded requests for one worker.
#[derive(Debug, Default)]
pub(super) struct RequestBatch {
    bytes: Vec<u8>,
    large_body_bytes: usize,
}

impl RequestBatch {
    /// Appends a request. Returns whether its body is large, and so must be sent separately.
    pub(super) fn push(&mut self, routed: RoutedRequest, request: Request<'_>) -> bool {
        let RoutedRequest { request_id, route, has_content_headers, has_idempotency_key } = routed;
        let is_large = request.body().len() >= LARGE_BODY_THRESHOLD;
        let body = if is_large { &[] } else { request.body() };
        self.large_body_bytes += request.body().len() - body.len();
        let out = &mut self.bytes;
        if out.is_empty() {
            out.put_slice(HEAD_TEMPLATE);
        }
        for number in [request_id.connection as u64, request_id.serial, request_id.bytes as u64, route as u64] {
            out.put_u64_ne(number);
        }
        out.put_u128_ne(match request.peer().ip() {
            IpAddr::V4(ip) => ip.to_ipv6_mapped().to_bits(),
            IpAddr::V6(ip) => ip.to_bits(),
        });
        out.put_u16_ne(request.peer().port());
        out.put_slice(&[request.is_secure(), has_content_headers, has_idempotency_key, is_large].map(u8::from));
        for field in [request.client_certificate().unwrap_or_default(), request.raw_head(), body] {
            out.put_u64_ne(field.len() as u64);
            out.put_slice(field);
        }
        is_large
    }

    /// Fills in `Content-Length`, and returns the whole HTTP request.
    pub(super) fn finish(&mut self) -> &[u8] {
        let mut digits = itoa::Buffer::new();
        let digits = digits.format(self.bytes.len() - HEAD_TEMPLATE.len());
        let end = HEAD_TEMPLATE.len() - "\r\n\r\n".len();
        self.bytes[end - digits.len()..end].copy_from_slice(digits.as_bytes());
        &self.bytes
    }

    pub(super) fn len(&self) -> usize {
        self.bytes.len()
    }

    /// Returns whether further requests belong in a new batch.
    pub(super) fn is_full(&self) -> bool {
        self.bytes.len() >= MAX_BATCH_BYTES || self.large_body_bytes >= MAX_LARGE_BODY_BYTES
    }

    pub(super) fn clear(&mut self) {
        self.bytes.clear();
        self.large_body_bytes = 0;
    }
}

/// Calls `on_request` for each request in the `body` of a batch. Returns `None` if `body` is truncated.
pub(super) fn decode_batch(
    mut body: &[u8],
    mut large_bodies: impl Iterator<Item = Bytes>,
    mut on_request: impl FnMut(RoutedRequest, Request<'_>, Option<&Bytes>),
) -> Option<()> {
    fn read_number(body: &mut &[u8]) -> Option<usize> {
        body.try_get_u64_ne().ok()?.try_into().ok()
    }
    fn read_field<'a>(body: &mut &'a [u8]) -> Option<&'a [u8]> {
        let len = read_number(body)?;
        body.split_off(..len)
    }
    let body = &mut body;
    while !body.is_empty() {
        let request_id = RequestId {
            connection: read_number(body)?,
            serial: body.try_get_u64_ne().ok()?,
            bytes: read_number(body)?,
        };
        let route = read_number(body)?;
        let ip = Ipv6Addr::from_bits(body.try_get_u128_ne().ok()?).to_canonical();
        let address = SocketAddr::new(ip, body.try_get_u16_ne().ok()?);
        let [secure, has_content_headers, has_idempotency_key, is_large] =
            body.split_off(..4)?.first_chunk::<4>()?.map(|flag| flag != 0);
        let large_body = if is_large { Some(large_bodies.next()?) } else { None };
        let certificate = Some(read_field(body)?).filter(|der| !der.is_empty()).map(Into::into);
        let peer = Peer { address, secure, certificate };
        let (head, content) = (read_field(body)?, read_field(body)?);
        let request = Request::new(head, large_body.as_deref().unwrap_or(content), &peer);
        let routed = RoutedRequest { request_id, route, has_content_headers, has_idempotency_key };
        on_request(routed, request, large_body.as_ref());
    }
    Some(())
}
