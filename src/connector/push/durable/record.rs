//! The stored form of an item. `docs/format.md` has the layout.

use std::path::Path;

use crate::Error;
use crate::connector::push::framing::{Item, PayloadKind};
use crate::journal::RecordBuffer;
use crate::storage::disk::create_corruption_error;

/// The payload kind, and the lengths of the event name, the topic and the key.
const HEADER_BYTES: usize = 7;

/// The offset of the topic's length.
const KEY_ID_OFFSET: usize = 3;

/// Appends `item`, whose names are at most `MAX_NAME_BYTES` long, to `records`.
pub(super) fn encode_item(item: &Item<'_>, records: &mut RecordBuffer) {
    let kind = match item.kind {
        PayloadKind::Json => 0,
        PayloadKind::Text => 1,
        PayloadKind::Binary => 2,
    };
    let [event, topic, key] = [item.event, item.topic, item.key].map(|name| (name.len() as u16).to_le_bytes());
    let header = [kind, event[0], event[1], topic[0], topic[1], key[0], key[1]];
    records.push(&[&header, item.topic.as_bytes(), item.key.as_bytes(), item.event.as_bytes(), item.payload]);
}

/// Decodes `record`. An error names `path`, where it was read from.
#[inline]
pub(super) fn decode_item<'a>(mut record: &'a [u8], path: &Path) -> Result<Item<'a>, Error> {
    let mut decode = || {
        let header: &[u8; HEADER_BYTES] = record.split_off(..HEADER_BYTES)?.first_chunk()?;
        let kind = *[PayloadKind::Json, PayloadKind::Text, PayloadKind::Binary].get(usize::from(header[0]))?;
        let mut take_name = |offset: usize| match u16::from_le_bytes([header[offset], header[offset + 1]]) {
            0 => Some(""),
            len => str::from_utf8(record.split_off(..usize::from(len))?).ok(),
        };
        let (topic, key, event) = (take_name(3)?, take_name(5)?, take_name(1)?);
        Some(Item { kind, payload: record, event, topic, key })
    };
    decode().ok_or_else(|| create_corruption_error(path, "an item is malformed"))
}

/// Returns the bytes of `record` that identify its topic and key. `item` is the decoded record.
pub(super) fn get_key_id<'a>(record: &'a [u8], item: &Item<'_>) -> &'a [u8] {
    &record[KEY_ID_OFFSET..HEADER_BYTES + item.topic.len() + item.key.len()]
}
