//! The `request` field of a route's dead letters, and decoding an item from it for a redelivery.
//!
//! Each failed item has a dead letter of its own. Where a copy of the body in each would take too much space, a dead
//! letter has only the text of its item, or for a custom format refers to the body in the request's first dead letter.

use std::collections::VecDeque;
use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use xxhash_rust::xxh3::xxh3_128;

use super::codec::{RecordCodec, decode_record};
use super::record::{Record, StoredPrincipal, UNKNOWN_ADDRESS};
use crate::Outcome;
use crate::http::Peer;
use crate::kit::{Describer, RecordDecoder};

/// The body is repeated in each dead letter if its size times its item count is at most this.
const MAX_REPEATED_BYTES: usize = 1 << 20;
/// The maximum bytes of shared bodies that are retained during a redelivery.
const MAX_SHARED_BODY_BYTES: usize = 128 << 20;

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
struct StoredRequest {
    head: String,
    /// The exact bytes of a head that is not UTF-8.
    #[serde(skip_serializing_if = "Option::is_none")]
    head_base64: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    body: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    body_base64: Option<String>,
    /// If `body` has only one item of the request: that item's index.
    #[serde(skip_serializing_if = "Option::is_none")]
    only_item: Option<usize>,
    /// The hash of the body, if only the request's first dead letter stores the body and the others refer to it.
    #[serde(skip_serializing_if = "Option::is_none")]
    body_hash: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    peer: Option<StoredPeer>,
    #[serde(skip_serializing_if = "Option::is_none")]
    principal: Option<StoredPrincipal<'static>>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct StoredPeer {
    address: std::net::SocketAddr,
    secure: bool,
    certificate_base64: Option<String>,
}

impl StoredRequest {
    fn from_head(record: &Record<'_>) -> Self {
        let Peer { address, secure, certificate } = record.peer.clone();
        let certificate_base64 = certificate.map(|der| BASE64_STANDARD.encode(der));
        Self {
            head: String::from_utf8_lossy(record.head).into(),
            head_base64: str::from_utf8(record.head).is_err().then(|| BASE64_STANDARD.encode(record.head)),
            peer: (address != UNKNOWN_ADDRESS).then_some(StoredPeer { address, secure, certificate_base64 }),
            principal: record.principal.as_ref().map(|principal| StoredPrincipal::new(principal).into_owned()),
            ..Self::default()
        }
    }

    fn with_body(self, body: &[u8]) -> Self {
        match str::from_utf8(body) {
            Ok(body) => Self { body: Some(body.into()), ..self },
            Err(_) => Self { body_base64: Some(BASE64_STANDARD.encode(body)), ..self },
        }
    }

    fn decode_body(&self) -> Outcome<Option<Bytes>> {
        Ok(match (&self.body, &self.body_base64) {
            // The text of one item is UTF-8 whatever the head's charset, so prepend a byte order mark to override that.
            (Some(body), _) if self.only_item.is_some() => Some(format!("\u{feff}{body}").into()),
            (Some(body), _) => Some(body.clone().into()),
            (None, encoded) => encoded.as_ref().map(|body| BASE64_STANDARD.decode(body)).transpose()?.map(Into::into),
        })
    }

    fn decode_peer(&self) -> Outcome<Peer> {
        let Some(StoredPeer { address, secure, certificate_base64 }) = &self.peer else {
            return Ok(Peer::new(UNKNOWN_ADDRESS));
        };
        let certificate = certificate_base64.as_ref().map(|der| BASE64_STANDARD.decode(der)).transpose()?;
        Ok(Peer { address: *address, secure: *secure, certificate: certificate.map(Into::into) })
    }
}

/// Decodes the stored requests of a route, for retries, replays and redeliveries.
pub(super) struct StoredRequestDecoder<T> {
    codec: Arc<RecordCodec<T>>,
    /// The bodies that later dead letters refer to, with their hashes, oldest first.
    shared_bodies: Mutex<VecDeque<(String, Bytes)>>,
    /// The last dead letter's request that was decoded, and those of its items that have not been taken.
    last_request: Mutex<(StoredRequest, Vec<Option<T>>)>,
}

impl<T: Send + 'static> RecordDecoder<T> for StoredRequestDecoder<T> {
    fn decode(&self, record: &[u8]) -> Result<Vec<T>, String> {
        let record = Record::read(record).ok_or("the record is not a stored request")?;
        decode_record(&self.codec.decoder, &record, &self.codec.options)
    }

    fn create_describer(&self, record: &[u8]) -> Describer {
        create_describer(&self.codec, record)
    }

    /// Decodes a dead letter's `data` to its one failed item, or to all items if its request had failed to decode.
    fn decode_dead_letter(&self, data: &Value) -> Outcome<Vec<T>> {
        let request = StoredRequest::deserialize(&data["request"])?;
        let mut items = Vec::new();
        for failure in data["failed"].as_array().ok_or("the dead letter has no `failed` list")? {
            match Option::<usize>::deserialize(&failure["item"])? {
                Some(index) => items.push(self.decode_item(&request, index)?),
                None => items.extend(self.decode_request(&request)?),
            }
        }
        Ok(items)
    }
}

fn create_describer<T>(codec: &RecordCodec<T>, bytes: &[u8]) -> Describer {
    let Some(record) = Record::read(bytes) else { return Box::new(|_, _| Value::Null) };
    let (mut head, body, body_start) =
        (StoredRequest::from_head(&record), record.body, bytes.len() - record.body.len());
    let (item_count, mut item_bodies) = match &codec.options.splitter {
        Some(splitter) => {
            let item_bodies = decode_record(splitter, &record, &codec.options).unwrap_or_default();
            (item_bodies.len(), item_bodies)
        }
        None => (decode_record(&codec.decoder, &record, &codec.options).map_or(0, |items| items.len()), Vec::new()),
    };
    if item_count <= 1 || body.len().saturating_mul(item_count) <= MAX_REPEATED_BYTES {
        item_bodies = Vec::new();
    } else if item_bodies.is_empty() {
        head.body_hash = Some(format!("{:032x}", xxh3_128(body)));
    }
    let mut is_body_written = false;
    Box::new(move |bytes, index| {
        let request = match index.and_then(|index| item_bodies.get(index)) {
            Some(item_body) => StoredRequest { only_item: index, ..head.clone() }.with_body(item_body.as_bytes()),
            None if head.body_hash.is_some() && std::mem::replace(&mut is_body_written, true) => head.clone(),
            None => head.clone().with_body(&bytes[body_start..]),
        };
        serde_json::to_value(request).unwrap_or_default()
    })
}

impl<T> StoredRequestDecoder<T> {
    pub(super) fn new(codec: Arc<RecordCodec<T>>) -> Self {
        Self { codec, shared_bodies: Mutex::default(), last_request: Mutex::default() }
    }

    fn decode_item(&self, request: &StoredRequest, index: usize) -> Outcome<T> {
        let body_index = if request.only_item == Some(index) { 0 } else { index };
        let (last_request, items) = &mut *self.last_request.lock();
        if last_request != request || items.get(body_index).is_none_or(Option::is_none) {
            *items = self.decode_request(request)?.into_iter().map(Some).collect();
            *last_request = request.clone();
        }
        let item = items.get_mut(body_index).and_then(Option::take);
        Ok(item.ok_or_else(|| format!("`item` is {index}, and the request decodes to {} items", items.len()))?)
    }

    fn decode_request(&self, request: &StoredRequest) -> Outcome<Vec<T>> {
        let body = self.resolve_body(request)?;
        let head = request.head_base64.as_ref().map(|head| BASE64_STANDARD.decode(head)).transpose()?;
        let head = head.as_deref().unwrap_or(request.head.as_bytes());
        let principal = request.principal.clone().map(StoredPrincipal::into_principal);
        let record = Record { head, peer: request.decode_peer()?, principal, body: &body };
        Ok(decode_record(&self.codec.decoder, &record, &self.codec.options)?)
    }

    fn resolve_body(&self, request: &StoredRequest) -> Outcome<Bytes> {
        let body = request.decode_body()?;
        let Some(hash) = &request.body_hash else { return Ok(body.ok_or("`request` has no `body`")?) };
        let mut shared_bodies = self.shared_bodies.lock();
        if let Some((_, body)) = shared_bodies.iter().rfind(|(known, _)| known == hash) {
            return Ok(body.clone());
        }
        let body = body.ok_or_else(|| format!("first feed back the dead letter that has the body with hash {hash}"))?;
        let mut byte_count = body.len() + shared_bodies.iter().map(|(_, body)| body.len()).sum::<usize>();
        while byte_count > MAX_SHARED_BODY_BYTES
            && let Some((_, oldest)) = shared_bodies.pop_front()
        {
            byte_count -= oldest.len();
        }
        shared_bodies.push_back((hash.clone(), body.clone()));
        Ok(body)
    }
}
