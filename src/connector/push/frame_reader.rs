//! Parses a WebSocket client's input into messages, with tungstenite.
//!
//! tungstenite gets only complete frames. Between messages its `WebSocketContext` is empty and is dropped, so an idle
//! client has no buffer.

use std::io::{self, Cursor, Read, Write};

use tungstenite::protocol::frame::FrameHeader;
use tungstenite::protocol::frame::coding::{CloseCode, OpCode};
use tungstenite::protocol::{Role, WebSocketConfig, WebSocketContext};
use tungstenite::{Error, Message};

/// An error that closes the client's connection.
#[derive(Debug)]
pub(super) struct ProtocolViolation {
    pub(super) code: CloseCode,
    pub(super) reason: String,
}

impl From<Error> for ProtocolViolation {
    fn from(error: Error) -> Self {
        let code = if matches!(error, Error::Utf8(_)) { CloseCode::Invalid } else { CloseCode::Protocol };
        Self { code, reason: error.to_string() }
    }
}

#[derive(Debug, Default)]
pub(super) struct FrameReader {
    /// The bytes of an incomplete frame.
    partial: Vec<u8>,
    /// While a fragmented message is incomplete: tungstenite's parser state, and the number of bytes received.
    fragments: Option<(Box<WebSocketContext>, usize)>,
}

impl FrameReader {
    /// Returns the buffered bytes of an incomplete message.
    pub(super) fn count_buffered_bytes(&self) -> usize {
        self.partial.len() + self.fragments.as_ref().map_or(0, |(_, bytes)| *bytes)
    }

    /// Appends to `messages` those that `bytes` completes. Stops at a close frame or a violation.
    pub(super) fn push(
        &mut self,
        bytes: &[u8],
        limit: usize,
        messages: &mut Vec<Message>,
    ) -> Result<(), ProtocolViolation> {
        let mut joined = std::mem::take(&mut self.partial);
        if joined.is_empty() {
            self.partial = self.read_frames(bytes, limit, messages)?.to_vec();
        } else {
            joined.extend_from_slice(bytes);
            let rest = self.read_frames(&joined, limit, messages)?;
            self.partial = if rest.len() == joined.len() { joined } else { rest.to_vec() };
        }
        Ok(())
    }

    /// Reads the whole frames at the start of `bytes`, and returns the rest.
    fn read_frames<'a>(
        &mut self,
        mut bytes: &'a [u8],
        limit: usize,
        messages: &mut Vec<Message>,
    ) -> Result<&'a [u8], ProtocolViolation> {
        let (mut context, mut fragment_bytes) = self.fragments.take().unzip();
        loop {
            let mut cursor = Cursor::new(bytes);
            let Some((header, length)) = FrameHeader::parse(&mut cursor)? else { break };
            let is_data = matches!(header.opcode, OpCode::Data(_));
            if is_data && length > (limit - fragment_bytes.unwrap_or(0)) as u64 {
                return Err(ProtocolViolation {
                    code: CloseCode::Size,
                    reason: format!("a message may hold {limit} bytes"),
                });
            } else if !is_data && length > 125 {
                return Err(Error::Protocol(tungstenite::error::ProtocolError::ControlFrameTooBig).into());
            }
            let size = (cursor.position() as usize).saturating_add(length as usize);
            let Some((frame, rest)) = bytes.split_at_checked(size) else { break };
            bytes = rest;
            if is_data {
                fragment_bytes = (!header.is_final).then(|| fragment_bytes.unwrap_or(0) + length as usize);
            }
            let context = context.get_or_insert_with(|| {
                let config = WebSocketConfig::default().read_buffer_size(size.min(4096));
                let config = config.max_frame_size(None).max_message_size(None);
                Box::new(WebSocketContext::new(Role::Server, Some(config)))
            });
            match context.read(&mut SingleFrameStream(frame)) {
                Ok(close @ Message::Close(_)) => {
                    messages.push(close);
                    return Ok(&[]);
                }
                Ok(message) => messages.push(message),
                Err(Error::Io(_)) => {}
                Err(error) => return Err(error.into()),
            }
        }
        self.fragments = context.zip(fragment_bytes);
        Ok(bytes)
    }
}

/// A stream that yields one frame and then `WouldBlock`. It discards writes: control frames are sent through the
/// cursor, between items.
struct SingleFrameStream<'a>(&'a [u8]);

impl Read for SingleFrameStream<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.0.is_empty() { Err(io::ErrorKind::WouldBlock.into()) } else { self.0.read(buffer) }
    }
}

impl Write for SingleFrameStream<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
