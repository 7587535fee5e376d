//! Decoders for push deliveries, to give to the HTTP listener's `decode`.
//!
//! Such a route answers 200, which acks the message, only once every tuple derived from it is processed or, with a
//! state directory, once it is on disk. After a failure it answers 500, and the service pushes the message again.

use std::time::SystemTime;

use serde::Deserialize;

use super::message::parse_json;
use super::wire::{WireMessage, parse_time};
use super::{Message, Received};
use crate::Outcome;
use crate::http::Request;

/// Reads a push in the usual JSON envelope.
pub fn envelope(request: &Request<'_>, items: &mut Vec<Received>) -> Outcome {
    #[derive(Deserialize)]
    #[serde(expecting = "an object with a \"message\"")]
    struct Envelope {
        message: WireMessage,
        #[serde(rename = "deliveryAttempt")]
        attempt: Option<u32>,
    }

    let push: Envelope = parse_json(request.body()).map_err(|e| format!("not a Pub/Sub push: {e}"))?;
    let received = push.message.into_received(push.attempt);
    if received.data.is_empty() && received.attributes.is_empty() {
        return Err("not a Pub/Sub push: the message has neither data nor attributes".into());
    }
    items.push(received);
    Ok(())
}

/// Reads a push from a subscription with [`NoWrapper`](super::NoWrapper): the body is the data.
///
/// With `write_metadata`, the service sends the id, the time and each attribute as headers. Attributes cannot be
/// distinguished from other HTTP headers, so list the ones to keep in `attributes`.
pub fn unwrapped(
    attributes: &[&str],
) -> impl Fn(&Request<'_>, &mut Vec<Received>) -> Outcome + Clone + Send + Sync + use<> {
    let names: Vec<String> = attributes.iter().map(|&name| name.to_owned()).collect();
    move |request, items| {
        let header = |name: &str| request.header(name).map(str::to_owned);
        let time = request.header("x-goog-pubsub-publish-time").map(parse_time).transpose()?;
        items.push(Received {
            message: Message {
                data: request.body().to_vec(),
                attributes: names.iter().filter_map(|name| Some((name.clone(), header(name)?))).collect(),
                ordering_key: header("x-goog-pubsub-ordering-key").unwrap_or_default(),
            },
            id: header("x-goog-pubsub-message-id").unwrap_or_default(),
            publish_time: time.unwrap_or(SystemTime::UNIX_EPOCH),
            delivery_attempt: None,
        });
        Ok(())
    }
}
