//! The checks behind the fuzz target `sink`, which are also run as a seeded property test.

use super::dialect::SseParser;
use super::frame_reader::FrameReader;
use super::framing::{EventId, Framer, Item, Notice, PayloadKind, Protocol};
use super::subscribe_request::{Command, MAX_TOPICS, SubscribeRequest};
use super::topics::MAX_NAME_BYTES;

const LIMIT: usize = 300;

/// Panics if any parser mishandles `data`.
pub fn check(data: &[u8]) {
    let Some((&packet, bytes)) = data.split_first() else { return };
    assert_eq!(read_messages(bytes, usize::MAX), read_messages(bytes, usize::from(packet % 32) + 1));

    let text = String::from_utf8_lossy(bytes);
    let within_limits =
        |topics: &[String]| topics.len() <= MAX_TOPICS && topics.iter().all(|name| name.len() <= MAX_NAME_BYTES);
    assert!(SubscribeRequest::parse(&text, None).iter().all(|options| within_limits(&options.topics)));
    if let Some(Ok(Command::Subscribe(topics) | Command::Unsubscribe(topics))) = Command::parse(&text) {
        assert!(within_limits(&topics));
    }
    assert!(EventId::parse(&text).is_none_or(|id| EventId::parse(&id.to_string()) == Some(id)));
    assert!(Notice::Refused(text.to_string()).encode(Protocol::Plain, SseParser::Standard).len() <= 127);

    let item = Item { kind: PayloadKind::Text, payload: text.as_bytes(), event: "", topic: "", key: "" };
    let event =
        String::from_utf8_lossy(Framer::default().encode(Protocol::Sse, EventId { run: *b"abcdef", seq: 2 }, &item))
            .into_owned();
    let fields = event.strip_prefix("id: abcdef2\n").and_then(|rest| rest.strip_suffix("\n\n")).expect("one event");
    let lines: Vec<_> =
        fields.split(['\r', '\n']).map(|line| line.strip_prefix("data: ").expect("only data")).collect();
    assert_eq!(lines.join("\n"), text.replace("\r\n", "\n").replace('\r', "\n"));
}

/// Parses `bytes` in packets of `packet` bytes. Returns the messages, and the close code of any violation.
fn read_messages(bytes: &[u8], packet: usize) -> (Vec<tungstenite::Message>, Option<u16>) {
    let (mut reader, mut messages) = (FrameReader::default(), Vec::new());
    for packet in bytes.chunks(packet) {
        if let Err(violation) = reader.push(packet, LIMIT, &mut messages) {
            return (messages, Some(violation.code.into()));
        }
        assert!(reader.count_buffered_bytes() <= LIMIT + 140 && messages.iter().all(|message| message.len() <= LIMIT));
        if messages.last().is_some_and(tungstenite::Message::is_close) {
            break;
        }
    }
    (messages, None)
}
