//! Messages in the JSON of the REST API.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::sync::LazyLock;
use std::time::SystemTime;

use base64::Engine;
use base64::engine::general_purpose::{PAD_INDIFFERENT, URL_SAFE_PAD_INDIFFERENT};
use serde::{Deserialize, Deserializer, Serialize, de};

use super::{Code, Error, Message, Received};

#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
static BASE64: LazyLock<base64::engine::Simd> = LazyLock::new(|| base64::engine::Simd::standard(PAD_INDIFFERENT));
#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
static BASE64: LazyLock<base64::engine::GeneralPurpose> =
    LazyLock::new(|| base64::engine::GeneralPurpose::new(&base64::alphabet::STANDARD, PAD_INDIFFERENT));

/// Appends a value whose serialisation cannot fail: strings, and lists and maps of them.
pub(super) fn write_json<T: Serialize + ?Sized>(out: &mut Vec<u8>, value: &T) {
    let written = serde_json::to_writer(out, value);
    debug_assert!(written.is_ok());
}

/// The fields of a message's JSON object, whose length is known before they are written.
pub(super) struct MessageFields<'a> {
    data: &'a [u8],
    /// The other fields, each after a comma. Most messages have none, and so need no allocation.
    other_fields: Vec<u8>,
}

impl<'a> MessageFields<'a> {
    const DATA: &'static [u8] = br#""data":""#;

    #[inline]
    pub(super) fn new(message: &'a Message) -> Self {
        let mut other_fields = Vec::new();
        if !message.attributes.is_empty() || !message.ordering_key.is_empty() {
            other_fields.reserve(message.size() - message.data.len() + 64);
        }
        if !message.attributes.is_empty() {
            other_fields.extend_from_slice(br#","attributes":"#);
            write_json(&mut other_fields, &message.attributes);
        }
        if !message.ordering_key.is_empty() {
            other_fields.extend_from_slice(br#","orderingKey":"#);
            write_json(&mut other_fields, &message.ordering_key);
        }
        Self { data: &message.data, other_fields }
    }

    pub(super) fn len(&self) -> usize {
        match self.data.len() {
            0 => self.other_fields.len().saturating_sub(1),
            bytes => Self::DATA.len() + bytes.div_ceil(3) * 4 + 1 + self.other_fields.len(),
        }
    }

    /// Appends the fields, without the braces.
    pub(super) fn write(&self, out: &mut Vec<u8>) {
        if self.data.is_empty() {
            return out.extend_from_slice(self.other_fields.get(1..).unwrap_or_default());
        }
        out.extend_from_slice(Self::DATA);
        let offset = out.len();
        out.resize(offset + self.data.len().div_ceil(3) * 4, 0);
        let written = BASE64.encode_slice(self.data, &mut out[offset..]);
        debug_assert_eq!(written, Ok(out.len() - offset));
        out.push(b'"');
        if !self.other_fields.is_empty() {
            out.extend_from_slice(&self.other_fields);
        }
    }
}

/// The ids in the reply to a publish, in one string.
#[derive(Debug, Default, Deserialize)]
#[serde(from = "PublishReply")]
pub(super) struct MessageIds {
    text: String,
    ends: Vec<usize>,
}

impl MessageIds {
    pub(super) fn len(&self) -> usize {
        self.ends.len()
    }

    pub(super) fn get(&self, index: usize) -> &str {
        &self.text[index.checked_sub(1).map_or(0, |before| self.ends[before])..self.ends[index]]
    }
}

#[derive(Deserialize)]
struct PublishReply<'a> {
    #[serde(borrow, default, rename = "messageIds")]
    ids: Vec<Text<'a>>,
}

impl From<PublishReply<'_>> for MessageIds {
    fn from(PublishReply { ids }: PublishReply<'_>) -> Self {
        let mut text = String::with_capacity(ids.iter().map(|id| id.0.len()).sum());
        let ends = ids.iter().map(|id| {
            text.push_str(&id.0);
            text.len()
        });
        Self { ends: ends.collect(), text }
    }
}

/// Reads the body of a successful reply.
pub(super) fn read_reply<'a, T: Deserialize<'a>>(body: &'a [u8]) -> Result<T, Error> {
    // Checking the whole body for UTF-8 at once is quicker than checking string by string.
    let parsed = str::from_utf8(body).map_err(de::Error::custom).and_then(serde_json::from_str);
    parsed.map_err(|e: serde_json::Error| Error::new(Code::Internal, format!("the reply is not Pub/Sub's: {e}")))
}

/// A message as the service writes it. Any field may be absent, and a push has the id and the publish time in both
/// camelCase and snake_case.
#[derive(Debug, Deserialize)]
#[serde(rename_all = "camelCase", expecting = "a Pub/Sub message")]
pub(super) struct WireMessage {
    data: Option<Data>,
    attributes: Option<BTreeMap<String, String>>,
    ordering_key: Option<String>,
    message_id: Option<String>,
    publish_time: Option<Time>,
    #[serde(rename = "ordering_key")]
    snake_key: Option<String>,
    #[serde(rename = "message_id")]
    snake_id: Option<String>,
    #[serde(rename = "publish_time")]
    snake_time: Option<Time>,
}

impl WireMessage {
    pub(super) fn into_received(self, delivery_attempt: Option<u32>) -> Received {
        Received {
            message: Message {
                data: self.data.map(|data| data.0).unwrap_or_default(),
                attributes: self.attributes.unwrap_or_default(),
                ordering_key: self.ordering_key.or(self.snake_key).unwrap_or_default(),
            },
            id: self.message_id.or(self.snake_id).unwrap_or_default(),
            publish_time: self.publish_time.or(self.snake_time).map_or(SystemTime::UNIX_EPOCH, |time| time.0),
            delivery_attempt: delivery_attempt.filter(|&attempt| attempt > 0),
        }
    }
}

/// The reply to a pull.
#[derive(Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct PullReply {
    #[serde(default)]
    pub(super) received_messages: Vec<Delivery>,
}

/// One message of a pull reply.
#[derive(Debug, Deserialize)]
#[serde(from = "WireDelivery")]
pub(super) struct Delivery {
    pub(super) ack_id: String,
    pub(super) message: Received,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct WireDelivery {
    ack_id: String,
    message: WireMessage,
    delivery_attempt: Option<u32>,
}

impl From<WireDelivery> for Delivery {
    fn from(WireDelivery { ack_id, message, delivery_attempt }: WireDelivery) -> Self {
        Self { ack_id, message: message.into_received(delivery_attempt) }
    }
}

/// Base64 in either alphabet, padded or not.
#[derive(Debug)]
struct Data(Vec<u8>);

impl<'de> Deserialize<'de> for Data {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let Text(text) = Text::deserialize(deserializer)?;
        let decoded = BASE64.decode(&*text).or_else(|e| URL_SAFE_PAD_INDIFFERENT.decode(&*text).map_err(|_| e));
        decoded.map(Self).map_err(|e| de::Error::custom(format_args!("data is not base64: {e}")))
    }
}

#[derive(Debug)]
struct Time(SystemTime);

impl<'de> Deserialize<'de> for Time {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        parse_time(&Text::deserialize(deserializer)?.0).map(Self).map_err(de::Error::custom)
    }
}

pub(super) fn parse_time(text: &str) -> Result<SystemTime, String> {
    text.parse::<jiff::Timestamp>()
        .and_then(SystemTime::try_from)
        .map_err(|_| format!("{text:?} is not an RFC 3339 time"))
}

/// A JSON string, which is copied only if it has escapes.
#[derive(Deserialize)]
struct Text<'a>(#[serde(borrow)] Cow<'a, str>);

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn any_message_round_trips_through_json(
            data in prop::collection::vec(any::<u8>(), 0..300),
            attributes in prop::collection::btree_map("(?s).{0,8}", "(?s).{0,8}", 0..3),
            ordering_key in "(?s).{0,8}",
        ) {
            let message = Message { data, attributes, ordering_key };
            let mut json = b"{".to_vec();
            MessageFields::new(&message).write(&mut json);
            prop_assert_eq!(json.len(), 1 + MessageFields::new(&message).len());
            json.push(b'}');
            prop_assert_eq!(read_reply::<WireMessage>(&json).unwrap().into_received(None).message, message);
        }
    }

    #[test]
    fn every_form_of_base64_is_read() {
        for data in ["+/8=", "+/8", "-_8=", "-_8", r"+\/8\u003d"] {
            let message: WireMessage = read_reply(format!(r#"{{"data":"{data}"}}"#).as_bytes()).unwrap();
            assert_eq!(message.into_received(None).data, [0xfb, 0xff], "{data}");
        }
    }
}
