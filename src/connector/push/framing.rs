//! The encoding of items, event ids and notices for each protocol.

use std::borrow::Cow;
use std::fmt;

use base64::Engine as _;
use bytes::Bytes;
use serde_json::{Value, json};
use tungstenite::protocol::frame::coding::{CloseCode, Data, OpCode};
use tungstenite::protocol::frame::{CloseFrame, Frame, FrameHeader};

use super::dialect::SseParser;

/// The SSE event names that are reserved for notices.
pub(super) const NOTICE_NAMES: [&str; 6] = ["gap", "reset", "skip", "cutoff", "end", POSITION_EVENT];

/// The SSE event name of a position notice. It has a prefix because applications name their own events `position`.
const POSITION_EVENT: &str = "spoutline.position";

/// The end of every chunk of a chunked body, and the last chunk.
pub(super) const CHUNK_END: &[u8] = b"\r\n";
pub(super) const LAST_CHUNK: &[u8] = b"0\r\n\r\n";

/// The format of a client's stream.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Protocol {
    /// WebSocket, with one message for each item and no notices.
    #[default]
    Plain,
    /// WebSocket, each item or notice wrapped in a JSON object.
    Envelope,
    /// Server-sent events.
    Sse,
}

impl Protocol {
    pub(super) const ALL: [Protocol; 3] = [Protocol::Plain, Protocol::Envelope, Protocol::Sse];
}

/// The type of a payload. `Json` and `Text` payloads are valid UTF-8.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum PayloadKind {
    Json,
    Text,
    Binary,
}

/// A formatted item. An empty name means that there is none.
#[derive(Clone, Copy, Debug)]
pub(super) struct Item<'a> {
    pub(super) kind: PayloadKind,
    pub(super) payload: &'a [u8],
    pub(super) event: &'a str,
    pub(super) topic: &'a str,
    pub(super) key: &'a str,
}

/// A random id for one run of a path. It is six letters, because every SSE event contains it.
pub(super) type RunId = [u8; 6];

pub(super) fn create_run_id() -> RunId {
    let mut random = crate::base::random::create_rng();
    std::array::from_fn(|_| random.alphabetic() as u8)
}

/// The id of an item: the run that published it, and its sequence number. Only a durable feed's ids outlive their run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct EventId {
    pub(super) run: RunId,
    pub(super) seq: u64,
}

impl EventId {
    pub(super) fn parse(text: &str) -> Option<EventId> {
        let (run, seq) = text.trim().split_at_checked(size_of::<RunId>())?;
        let run = run.as_bytes().try_into().ok().filter(|run: &RunId| run.iter().all(u8::is_ascii_alphabetic))?;
        Some(EventId { run, seq: seq.parse().ok()? })
    }

    fn write(self, out: &mut Vec<u8>) {
        out.extend_from_slice(&self.run);
        out.extend_from_slice(itoa::Buffer::new().format(self.seq).as_bytes());
    }
}

impl fmt::Display for EventId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", self.run.escape_ascii(), self.seq)
    }
}

/// Encodes items as frames, and reuses its buffers.
#[derive(Debug, Default)]
pub(super) struct Framer {
    frame: Vec<u8>,
    envelope: Vec<u8>,
}

impl Framer {
    /// Returns the frame of `item` for `protocol`.
    pub(super) fn encode(&mut self, protocol: Protocol, id: EventId, item: &Item<'_>) -> &[u8] {
        clear_buffer(&mut self.frame);
        match protocol {
            Protocol::Plain if item.kind == PayloadKind::Binary => {
                write_message(Data::Binary, item.payload, &mut self.frame)
            }
            Protocol::Plain => write_message(Data::Text, item.payload, &mut self.frame),
            Protocol::Envelope => {
                clear_buffer(&mut self.envelope);
                write_envelope(id, item, &mut self.envelope);
                write_message(Data::Text, &self.envelope, &mut self.frame);
            }
            Protocol::Sse => {
                self.frame.extend_from_slice(b"id: ");
                id.write(&mut self.frame);
                self.frame.push(b'\n');
                write_sse_event(item.event, &as_text(item), &mut self.frame);
            }
        }
        &self.frame
    }
}

/// Clears `buffer`, and shrinks it if a very large item has grown it.
pub(super) fn clear_buffer(buffer: &mut Vec<u8>) {
    buffer.clear();
    buffer.shrink_to(1 << 20);
}

fn as_text<'a>(item: &Item<'a>) -> Cow<'a, [u8]> {
    match item.kind {
        PayloadKind::Binary => base64::engine::general_purpose::STANDARD.encode(item.payload).into_bytes().into(),
        PayloadKind::Json | PayloadKind::Text => item.payload.into(),
    }
}

fn write_message(data: Data, payload: &[u8], out: &mut Vec<u8>) {
    let header = FrameHeader { opcode: OpCode::Data(data), ..FrameHeader::default() };
    header.format(payload.len() as u64, out).expect("writing to a Vec cannot fail");
    out.extend_from_slice(payload);
}

fn write_envelope(id: EventId, item: &Item<'_>, out: &mut Vec<u8>) {
    let string = |out: &mut Vec<u8>, field: &[u8], text: &str| {
        out.extend_from_slice(field);
        serde_json::to_writer(out, text).expect("writing to a Vec cannot fail");
    };
    fn text(bytes: &[u8]) -> &str {
        str::from_utf8(bytes).expect("a text payload was made from a string")
    }
    out.extend_from_slice(b"{\"id\":\"");
    id.write(out);
    out.push(b'"');
    for (field, name) in [(b",\"event\":", item.event), (b",\"topic\":", item.topic)] {
        if !name.is_empty() {
            string(out, field, name);
        }
    }
    match item.kind {
        PayloadKind::Json => {
            out.extend_from_slice(b",\"data\":");
            out.extend_from_slice(item.payload);
        }
        PayloadKind::Text => string(out, b",\"data\":", text(item.payload)),
        PayloadKind::Binary => string(out, b",\"base64\":", text(&as_text(item))),
    }
    out.push(b'}');
}

/// Writes an SSE event. CR, LF and CRLF each end a line for the client, so each starts a new `data` field here.
fn write_sse_event(name: &str, mut text: &[u8], out: &mut Vec<u8>) {
    if !name.is_empty() {
        out.extend_from_slice(b"event: ");
        out.extend_from_slice(name.as_bytes());
        out.push(b'\n');
    }
    loop {
        let end = memchr::memchr2(b'\r', b'\n', text);
        out.extend_from_slice(b"data: ");
        out.extend_from_slice(&text[..end.unwrap_or(text.len())]);
        out.push(b'\n');
        let Some(end) = end else { break };
        text = &text[end + if text[end..].starts_with(b"\r\n") { 2 } else { 1 }..];
    }
    out.push(b'\n');
}

/// The first line of a chunk of a chunked body: the size of its data in hexadecimal.
#[derive(Clone, Copy, Debug)]
pub(super) struct ChunkHeader {
    bytes: [u8; 18],
    start: u8,
}

impl ChunkHeader {
    pub(super) fn new(mut size: u64) -> Self {
        let mut header = Self { bytes: *b"0000000000000000\r\n", start: 16 };
        while size > 0 {
            header.start -= 1;
            header.bytes[usize::from(header.start)] = b"0123456789abcdef"[(size & 15) as usize];
            size >>= 4;
        }
        header
    }

    pub(super) fn as_bytes(&self) -> &[u8] {
        &self.bytes[self.start.into()..]
    }
}

/// A control message from the sink to a client.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Notice {
    /// The current position, so that a client can resume before it has received an item.
    Position(EventId),
    /// Requested items have been evicted. Their number is known only for a subscription to all topics.
    Gap(Option<u64>),
    /// The client's resume id is from another run.
    Reset,
    /// The client is too slow, and gets only the latest item of each key until it has caught up.
    Skip,
    /// The client is too slow and is disconnected. It can resume after the id.
    Cutoff(EventId),
    /// No more items will come.
    End,
    /// The job has stopped before its input ended.
    Aborted,
    /// The client's credential has expired. It can resume with a new one.
    Expired,
    /// The host has disconnected the client's principal.
    Disconnected,
    Subscribed(Vec<String>),
    Unsubscribed(Vec<String>),
    /// A command was rejected.
    Refused(String),
}

impl Notice {
    /// Returns the name, the JSON fields, and the WebSocket close code if the notice closes the connection.
    fn describe(&self) -> (&'static str, Value, u16) {
        match self {
            Notice::Position(id) => ("position", json!({ "id": id.to_string() }), 0),
            Notice::Gap(missed) => ("gap", json!({ "reason": "items have left the backlog", "missed": missed }), 4001),
            Notice::Reset => ("reset", json!({ "reason": "the id is not from this feed's history" }), 4002),
            Notice::Skip => ("skip", json!({ "reason": "too slow; skipping to the latest item of each key" }), 0),
            Notice::Cutoff(id) => ("cutoff", json!({ "reason": format!("too slow; resume after {id}") }), 1013),
            Notice::End => ("end", json!({ "reason": "the stream has ended" }), 1001),
            Notice::Aborted => ("cutoff", json!({ "reason": "the job was aborted" }), 1011),
            Notice::Expired => ("cutoff", json!({ "reason": "the credential has expired" }), 4003),
            Notice::Disconnected => ("cutoff", json!({ "reason": "the server has disconnected the principal" }), 4004),
            Notice::Subscribed(topics) => ("subscribed", json!({ "topics": topics }), 0),
            Notice::Unsubscribed(topics) => ("unsubscribed", json!({ "topics": topics }), 0),
            Notice::Refused(reason) => ("refused", json!({ "reason": reason }), 1008),
        }
    }

    /// Returns whether this notice closes the connection. On a plain WebSocket, a close frame is the only way to report
    /// an error.
    pub(super) fn closes_connection(&self, protocol: Protocol) -> bool {
        match self {
            Notice::Cutoff(_) | Notice::End | Notice::Aborted | Notice::Expired | Notice::Disconnected => true,
            Notice::Gap(_) | Notice::Reset | Notice::Refused(_) => protocol == Protocol::Plain,
            _ => false,
        }
    }

    /// Returns the frame for `protocol`, which is empty if the protocol cannot carry this notice.
    pub(super) fn encode(&self, protocol: Protocol, parser: SseParser) -> Bytes {
        let (name, mut fields, code) = self.describe();
        fields["notice"] = name.into();
        if name == "cutoff" {
            fields["code"] = code.into();
        }
        let mut out = Vec::new();
        match (protocol, self) {
            (Protocol::Sse, Notice::Position(id)) => {
                out = format!("id: {id}\n").into_bytes();
                match parser {
                    SseParser::Standard => out.push(b'\n'),
                    SseParser::EventSource => write_sse_event(POSITION_EVENT, fields.to_string().as_bytes(), &mut out),
                    // The line becomes part of the next event, whose own `id` overrides it.
                    SseParser::EveryBlock | SseParser::RawChunks => {}
                }
            }
            (Protocol::Sse, _) => {
                write_sse_event(name, fields.to_string().as_bytes(), &mut out);
                if parser == SseParser::RawChunks && self.closes_connection(protocol) {
                    // The last chunk ends this event. After a blank line, it would be another, empty event.
                    out.pop();
                }
            }
            (Protocol::Envelope, _) => write_message(Data::Text, fields.to_string().as_bytes(), &mut out),
            (Protocol::Plain, _) => {}
        }
        if protocol != Protocol::Sse && self.closes_connection(protocol) {
            let reason = format!("{name}: {}", fields["reason"].as_str().unwrap_or_default());
            out.extend_from_slice(&encode_close_frame(code.into(), &reason));
        }
        out.into()
    }
}

/// Encodes a WebSocket close frame. `reason` is truncated to the limit of 123 bytes.
pub(super) fn encode_close_frame(code: CloseCode, reason: &str) -> Bytes {
    let end = (0..=reason.len().min(123)).rfind(|&end| reason.is_char_boundary(end)).unwrap_or(0);
    encode_control_frame(Frame::close(Some(CloseFrame { code, reason: reason[..end].into() })))
}

pub(super) fn encode_control_frame(frame: Frame) -> Bytes {
    let mut out = Vec::with_capacity(frame.len());
    frame.format(&mut out).expect("writing to a Vec cannot fail");
    out.into()
}

/// Encodes the keep-alive frame for an idle connection and any proxy on it.
pub(super) fn encode_heartbeat(protocol: Protocol) -> Bytes {
    match protocol {
        // No blank line follows, because some parsers fire an event at each one.
        Protocol::Sse => Bytes::from_static(b":\n"),
        Protocol::Plain | Protocol::Envelope => encode_control_frame(Frame::ping(Bytes::new())),
    }
}
