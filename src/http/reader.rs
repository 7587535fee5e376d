//! Incremental parsing of requests from a connection's bytes. Does no I/O and reads no clock.

use bytes::Bytes;

use super::chunks::{BodySpan, ChunkDecoder};
use super::head::{Framing, Head, SizeLimits};
use super::reply::Reply;
use super::request::{Peer, Request};
use crate::sync::buffer_pool::BufferPool;

/// The maximum ratio of a buffer's capacity to its length, so that `Content-Length` alone reserves no memory.
const MAX_CAPACITY_FACTOR: usize = 16;
/// The maximum capacity of a buffer that is reused for another request.
const MAX_REUSED_BYTES: usize = 128 << 10;

/// The result of [`RequestReader::parse`].
#[derive(Clone, Copy, Debug)]
pub(crate) enum ParseStatus {
    /// More bytes are needed.
    Partial,
    /// The head is complete. Returned once for each request: route it, send [`Reply::CONTINUE`] if it expects that, and
    /// parse again.
    Head(Head),
    /// The body is complete too. Returned until [`RequestReader::finish`] is called.
    Complete(Head),
}

/// The input buffer and parser state of one connection. It holds no memory between requests.
#[derive(Debug, Default)]
pub(crate) struct RequestReader {
    buffer: Vec<u8>,
    /// The offset in `buffer` at which the current request begins.
    start: usize,
    head: Option<(Head, ChunkDecoder)>,
    body: BodySpan,
}

impl RequestReader {
    /// Appends bytes read from the connection. Call it only after [`ParseStatus::Partial`], which bounds the buffer.
    pub(crate) fn push(&mut self, bytes: &[u8]) {
        // Drop earlier requests, and the framing of chunks already decoded.
        self.buffer.drain(self.body.end..self.body.next);
        self.buffer.drain(..self.start);
        let (start, end) = (self.body.start - self.start, self.body.end - self.start);
        (self.start, self.body) = (0, BodySpan { start, end, next: end });
        let total_bytes = self.buffer.len() + bytes.len();
        if let Some((Head { framing: Framing::Length(length), .. }, _)) = self.head
            && total_bytes > self.buffer.capacity()
        {
            // A reallocation can copy the buffer, so grow in large steps.
            let request_end = start.saturating_add(length as usize);
            self.buffer.reserve_exact(
                request_end.clamp(total_bytes, total_bytes.saturating_mul(MAX_CAPACITY_FACTOR)) - self.buffer.len(),
            );
        }
        self.buffer.extend_from_slice(bytes);
    }

    /// Parses the buffered bytes. After an error the framing is unknown: send the reply and close the connection.
    pub(crate) fn parse(&mut self, limits: SizeLimits) -> Result<ParseStatus, Reply> {
        let Some((head, chunks)) = &mut self.head else { return self.parse_head(limits) };
        let is_complete = match head.framing {
            Framing::Length(length) if length > limits.body_bytes as u64 => {
                return Err(Reply::too_large(limits.body_bytes));
            }
            Framing::Length(length) => {
                let received_bytes = (self.buffer.len() - self.body.start).min(length as usize);
                self.body.end = self.body.start + received_bytes;
                self.body.next = self.body.end;
                received_bytes == length as usize
            }
            Framing::Chunked => chunks.decode(&mut self.buffer, &mut self.body, limits)?,
        };
        Ok(if is_complete { ParseStatus::Complete(*head) } else { ParseStatus::Partial })
    }

    fn parse_head(&mut self, limits: SizeLimits) -> Result<ParseStatus, Reply> {
        // Some clients send a line end after a body.
        let blank_count = self.buffer[self.start..].iter().take_while(|byte| matches!(byte, b'\r' | b'\n')).count();
        self.begin_at(self.start + blank_count);
        if self.is_empty() {
            return Ok(ParseStatus::Partial);
        }
        let Some(head) = Head::parse(&self.buffer[self.start..], limits.head_bytes)? else {
            return Ok(ParseStatus::Partial);
        };
        let start = self.start + head.len;
        self.body = BodySpan { start, end: start, next: start };
        self.head = Some((head, ChunkDecoder::Size));
        Ok(ParseStatus::Head(head))
    }

    /// Returns the current request, from [`ParseStatus::Head`] on. Its body is partial until [`ParseStatus::Complete`].
    pub(crate) fn get_request<'a>(&'a self, peer: &'a Peer) -> Request<'a> {
        Request::new(&self.buffer[self.start..self.body.start], &self.buffer[self.body.start..self.body.end], peer)
    }

    /// Takes the empty buffer from `spare` if the reader has none. Call [`shrink_buffer`](Self::shrink_buffer) before
    /// waiting for input.
    pub(crate) fn reuse_buffer(&mut self, spare: impl FnOnce() -> Vec<u8>) {
        if self.buffer.capacity() == 0 {
            self.buffer = spare();
        }
    }

    /// Discards the current request, after [`ParseStatus::Complete`]. The next one may already be buffered. If it is
    /// not, moves the buffer to `spare`.
    pub(crate) fn finish(&mut self, spare: &mut Vec<u8>) {
        if self.body.next == self.buffer.len() && (1..=MAX_REUSED_BYTES).contains(&self.buffer.capacity()) {
            *spare = std::mem::take(self).buffer;
            spare.clear();
        }
        self.head = None;
        self.begin_at(self.body.next);
    }

    /// Shrinks the buffer's capacity to [`MAX_CAPACITY_FACTOR`] times its length.
    pub(crate) fn shrink_buffer(&mut self) {
        self.buffer.shrink_to(self.buffer.len().saturating_mul(MAX_CAPACITY_FACTOR));
    }

    /// Finishes the current request and returns its body without a copy. Dropping the body returns the buffer to
    /// `pool`.
    pub(crate) fn take_body(&mut self, pool: &BufferPool<Vec<u8>>) -> Bytes {
        let Self { mut buffer, body, .. } = std::mem::take(self);
        self.buffer = buffer.split_off(body.next);
        Bytes::from_owner(PooledBuffer { buffer, pool: pool.clone() }).slice(body.start..body.end)
    }

    /// Returns a reader whose complete request has the current head and the first `byte_count` bytes of the body.
    pub(super) fn copy_request(&self, byte_count: usize) -> Self {
        let buffer = self.buffer[self.start..self.body.start + byte_count].to_vec();
        let body = BodySpan { start: buffer.len() - byte_count, end: buffer.len(), next: buffer.len() };
        Self { buffer, start: 0, head: self.head, body }
    }

    /// Removes the first `byte_count` bytes of the body, as if the client had not sent them.
    pub(super) fn consume_body(&mut self, byte_count: usize) {
        self.buffer.drain(self.body.start..self.body.start + byte_count);
        self.body.end -= byte_count;
        self.body.next -= byte_count;
        if let Some((Head { framing: Framing::Length(length), .. }, _)) = &mut self.head {
            *length -= byte_count as u64;
        }
    }

    fn begin_at(&mut self, start: usize) {
        if start == self.buffer.len() {
            *self = Self::default();
        } else {
            (self.start, self.body) = (start, BodySpan { start, end: start, next: start });
        }
    }

    /// Returns the bytes after the last finished request, for a protocol upgrade.
    pub(crate) fn into_unread_bytes(mut self) -> Vec<u8> {
        self.buffer.split_off(self.start)
    }

    /// Returns whether no byte of a request is buffered.
    pub(crate) fn is_empty(&self) -> bool {
        self.buffer.is_empty()
    }

    /// Returns the head of the current request, if it is complete.
    pub(crate) fn get_head(&self) -> Option<Head> {
        self.head.map(|(head, _)| head)
    }

    pub(crate) fn count_buffered_bytes(&self) -> usize {
        self.buffer.len()
    }
}

/// A buffer that returns to its pool when dropped. If all the buffers of an event loop iteration were freed, glibc
/// would release their pages and fault them in again for the next iteration.
struct PooledBuffer {
    buffer: Vec<u8>,
    pool: BufferPool<Vec<u8>>,
}

impl AsRef<[u8]> for PooledBuffer {
    fn as_ref(&self) -> &[u8] {
        &self.buffer
    }
}

impl Drop for PooledBuffer {
    fn drop(&mut self) {
        if self.buffer.capacity() <= MAX_REUSED_BYTES {
            self.buffer.clear();
            self.pool.recycle(std::mem::take(&mut self.buffer));
        }
    }
}
