//! Messages, as published and as received.

use std::collections::BTreeMap;
use std::ops::Deref;
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use super::{Error, limits};

/// A message to publish. Text and bytes convert into one.
///
/// ```
/// use spoutline::pubsub::Message;
///
/// let message = Message::new("shipped").with_attribute("carrier", "post").with_ordering_key("order-17");
/// assert_eq!(message.text().unwrap(), "shipped");
/// ```
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Message {
    /// The payload: up to about 7.8 MB, which fills a request once in base64. May be empty if there is an attribute.
    pub data: Vec<u8>,
    /// Up to 100 attributes, with keys of up to 256 bytes and values of up to 1,024.
    pub attributes: BTreeMap<String, String>,
    /// Messages with the same key, of up to 1,024 bytes, stay in order. Empty means unordered.
    pub ordering_key: String,
}

impl Message {
    /// A message with this payload.
    pub fn new(data: impl Into<Vec<u8>>) -> Self {
        Self { data: data.into(), ..Self::default() }
    }

    /// A message whose payload is `value` as JSON.
    pub fn from_json<T: Serialize + ?Sized>(value: &T) -> Result<Self, Error> {
        serde_json::to_vec(value).map(Self::new).map_err(|e| Error::invalid(format!("cannot write JSON: {e}")))
    }

    /// Adds an attribute.
    #[must_use]
    pub fn with_attribute(mut self, key: impl Into<String>, value: impl Into<String>) -> Self {
        self.attributes.insert(key.into(), value.into());
        self
    }

    /// Sets the ordering key.
    #[must_use]
    pub fn with_ordering_key(mut self, key: impl Into<String>) -> Self {
        self.ordering_key = key.into();
        self
    }

    /// The payload as text, if it is UTF-8.
    pub fn text(&self) -> Result<&str, Error> {
        str::from_utf8(&self.data).map_err(|e| Error::invalid(format!("the message is not UTF-8 text: {e}")))
    }

    /// The payload read as JSON.
    pub fn json<'a, T: Deserialize<'a>>(&'a self) -> Result<T, Error> {
        parse_json(&self.data).map_err(|e| Error::invalid(format!("the message is not the expected JSON: {e}")))
    }

    /// The bytes of payload, attributes and ordering key. Batch thresholds and flow control use this size.
    pub fn size(&self) -> usize {
        let attributes: usize = self.attributes.iter().map(|(key, value)| key.len() + value.len()).sum();
        self.data.len() + attributes + self.ordering_key.len()
    }

    /// Applies the service's rules for one message, so that a bad one cannot fail the others in its request.
    pub(super) fn check(&self) -> Result<(), Error> {
        if self.data.is_empty() && self.attributes.is_empty() {
            return Err(Error::invalid("a message needs data or an attribute"));
        }
        limits::check_range("the number of attributes", self.attributes.len(), 0..=limits::ATTRIBUTES)?;
        limits::check_range("the ordering key's size", self.ordering_key.len(), 0..=limits::ORDERING_KEY_BYTES)?;
        for (key, value) in &self.attributes {
            limits::check_range("an attribute key's size", key.len(), 0..=limits::ATTRIBUTE_KEY_BYTES)?;
            limits::check_range("its value's size", value.len(), 0..=limits::ATTRIBUTE_VALUE_BYTES)
                .map_err(|e| e.context(format_args!("attribute {key:?}")))?;
            // Google's own clients put `googclient_` attributes on messages, which a relay must be able to pass on.
            if key.is_empty() || (key.starts_with("goog") && !key.starts_with("googclient_")) {
                return Err(Error::invalid(format!(
                    "attribute key {key:?} is empty or has the reserved prefix \"goog\""
                )));
            }
        }
        Ok(())
    }
}

/// Parses JSON, and ignores a leading byte order mark.
pub(super) fn parse_json<'a, T: Deserialize<'a>>(bytes: &'a [u8]) -> serde_json::Result<T> {
    serde_json::from_slice(bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes))
}

macro_rules! message_from {
    ($($data:ty),*) => {$(
        impl From<$data> for Message {
            fn from(data: $data) -> Self {
                Self::new(data)
            }
        }
    )*};
}
message_from!(&str, String, &[u8], Vec<u8>);

impl From<&String> for Message {
    fn from(data: &String) -> Self {
        Self::new(data.as_str())
    }
}

impl<const N: usize> From<&[u8; N]> for Message {
    fn from(data: &[u8; N]) -> Self {
        Self::new(data)
    }
}

/// A message that the service delivered. It dereferences to its [`Message`].
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Received {
    /// What was published.
    pub message: Message,
    /// The id that the service gave it. A redelivery has the same id.
    pub id: String,
    /// When the service accepted it.
    pub publish_time: SystemTime,
    /// The delivery attempt, counted from 1. `None` unless the subscription has a dead-letter topic.
    pub delivery_attempt: Option<u32>,
}

impl Deref for Received {
    type Target = Message;

    fn deref(&self) -> &Message {
        &self.message
    }
}

impl From<Received> for Message {
    fn from(received: Received) -> Self {
        received.message
    }
}
