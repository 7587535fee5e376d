//! The REST API: routes and validates a request, applies injected faults, and returns an [`Action`] for the server.

use std::time::{Duration, Instant};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::faults::{Fault, LoggedRequest, Rpc};
use super::service::Service;
use crate::base::time::clamp_duration;
use crate::connector::pubsub::error::ACK_ID_FAILURE;
use crate::connector::pubsub::limits::{self, check_range};
use crate::connector::pubsub::name::{Kind, Name};
use crate::connector::pubsub::wire::{WireMessage, write_json};
use crate::connector::pubsub::{Code, Error, Subscription, Topic};
use crate::http::{Reply, Request};

/// How long a pull waits for a message before it gets an empty reply.
const PULL_TIMEOUT: Duration = Duration::from_secs(20);
const PAGE_SIZE: usize = 100;
/// The JSON fields of a topic or a subscription that the emulator accepts.
const TOPIC_FIELDS: &str = "name labels messageRetentionDuration";
const SUBSCRIPTION_FIELDS: &str = "name labels messageRetentionDuration topic ackDeadlineSeconds enableMessageOrdering \
    enableExactlyOnceDelivery filter retainAckedMessages expirationPolicy deadLetterPolicy retryPolicy pushConfig";

/// How the server responds to a request.
pub(super) enum Action {
    /// Sends the reply at this time.
    Reply(Reply, Instant),
    /// Replies once `subscription` has messages, or with none at `deadline`.
    Pull {
        subscription: String,
        max_count: usize,
        deadline: Instant,
    },
    Hang,
    Close,
}

impl From<Reply> for Action {
    fn from(reply: Reply) -> Self {
        Self::Reply(reply, Instant::now())
    }
}

/// The request body of `:publish`, `:pull`, `:acknowledge` or `:modifyAckDeadline`. Each uses some of the fields.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
struct Body {
    messages: Vec<WireMessage>,
    max_messages: u64,
    return_immediately: bool,
    ack_ids: Vec<String>,
    ack_deadline_seconds: u64,
}

pub(super) fn handle_request(service: &mut Service, request: &Request<'_>) -> Action {
    let path = request.path();
    let Some(path) = path.strip_prefix("/v1/") else {
        return Reply::text(404, "not found").into();
    };
    let (resource, verb) = path.rsplit_once(':').filter(|(_, verb)| !verb.contains('/')).unwrap_or((path, ""));
    let rpc = match (request.method(), verb) {
        ("POST", "publish") => Rpc::Publish,
        ("POST", "pull") => Rpc::Pull,
        ("POST", "acknowledge") => Rpc::Acknowledge,
        ("POST", "modifyAckDeadline") => Rpc::ModifyAckDeadline,
        _ => Rpc::Admin,
    };
    let bytes = request.body().len();
    let max_bytes =
        if matches!(rpc, Rpc::Publish | Rpc::Admin) { limits::REQUEST_BYTES } else { limits::ACK_REQUEST_BYTES };
    let body = check_range("the body's size", bytes, 0..=max_bytes);
    let body = body.and_then(|()| if rpc == Rpc::Admin { Ok(Body::default()) } else { parse_body(request.body()) });

    let items = body
        .as_ref()
        .map_or(0, |body| body.messages.len() + body.ack_ids.len() + body.max_messages.min(1 << 31) as usize);
    let [authorization, quota_project] =
        ["authorization", "x-goog-user-project"].map(|name| request.header(name).map(Into::into));
    let fault = service.faults.record_request(LoggedRequest { rpc, bytes, items, authorization, quota_project });
    match fault {
        Some(Fault::Error(code)) => {
            return build_error_reply(&Error::new(code, "injected by the emulator"), None).into();
        }
        Some(Fault::Hang) => return Action::Hang,
        Some(Fault::Disconnect) => return Action::Close,
        _ => {}
    }

    let now = service.advance_to_now();
    let result = body.and_then(|body| match rpc {
        Rpc::Admin if verb.is_empty() => handle_admin_call(service, request, resource).map(Action::from),
        Rpc::Admin => Err(Error::new(Code::Unimplemented, format!("the emulator has no {verb:?} call"))),
        Rpc::Publish => {
            let messages = body.messages.into_iter().map(|message| message.into_received(None).message).collect();
            Ok(build_reply(&json!({ "messageIds": service.publish(resource, messages)? })).into())
        }
        Rpc::Pull => {
            check_range("maxMessages", body.max_messages, 1..=i32::MAX as u64)?;
            // An injected fault applies to the reply, so such a pull replies immediately.
            let timeout = if body.return_immediately || fault.is_some() { Duration::ZERO } else { PULL_TIMEOUT };
            let (subscription, max_count) = (resource.to_owned(), body.max_messages as usize);
            Ok(poll_pull(service, Action::Pull { subscription, max_count, deadline: Instant::now() + timeout }))
        }
        Rpc::Acknowledge | Rpc::ModifyAckDeadline => {
            check_range("the number of ack ids", body.ack_ids.len(), 1..=usize::MAX)?;
            let (transient_ids, ack_ids) = body.ack_ids.split_at(usize::from(fault == Some(Fault::TransientAckId)));
            let seconds = (rpc == Rpc::ModifyAckDeadline).then_some(body.ack_deadline_seconds);
            Ok(build_ack_reply(&service.settle(resource, ack_ids, seconds, now)?, transient_ids).into())
        }
    });
    match (result.unwrap_or_else(|error| build_error_reply(&error, None).into()), fault) {
        (_, Some(Fault::LoseReply)) => Action::Close,
        (Action::Reply(reply, at), Some(Fault::Delay(delay))) => Action::Reply(reply, at + clamp_duration(delay)),
        (action, _) => action,
    }
}

/// Converts a pull to its reply if it has messages or has reached its deadline. Returns any other `action` unchanged.
pub(super) fn poll_pull(service: &mut Service, action: Action) -> Action {
    let Action::Pull { subscription, max_count, deadline } = &action else { return action };
    let now = service.advance_to_now();
    match service.pull(subscription, *max_count, now) {
        Ok(Some(body)) => Reply::new(200).body("application/json", body).into(),
        Ok(None) if Instant::now() >= *deadline => build_reply(&json!({})).into(),
        Ok(None) => action,
        Err(error) => build_error_reply(&error, None).into(),
    }
}

fn handle_admin_call(service: &mut Service, request: &Request<'_>, path: &str) -> Result<Reply, Error> {
    let name = |kind| Name::new(kind, "", path).map(|name| name.to_string());
    let in_project = |name: &str| name.strip_prefix(path).is_some_and(|id| id.starts_with('/'));
    match (request.method(), &path.split('/').collect::<Vec<_>>()[..]) {
        ("PUT", ["projects", _, "topics", _]) => {
            let topic = Topic { name: name(Kind::Topic)?, ..parse_resource(request, TOPIC_FIELDS)? };
            service.create_topic(topic).map(build_reply)
        }
        ("PUT", ["projects", _, "subscriptions", _]) => {
            let subscription =
                Subscription { name: name(Kind::Subscription)?, ..parse_resource(request, SUBSCRIPTION_FIELDS)? };
            service.create_subscription(subscription).map(build_reply)
        }
        ("GET", ["projects", _, "topics", _]) => service.get_topic(path).map(build_reply),
        ("GET", ["projects", _, "subscriptions", _]) => {
            service.get_queue(path).map(|queue| build_reply(&queue.subscription))
        }
        ("DELETE", ["projects", _, "topics", _]) => service.delete_topic(path).map(|()| build_reply(&json!({}))),
        ("DELETE", ["projects", _, "subscriptions", _]) => {
            service.get_queue(path)?;
            service.queues.remove(path);
            Ok(build_reply(&json!({})))
        }
        ("GET", ["projects", _, "topics"]) => {
            list_page(request, "topics", service.topics.iter().filter(|(name, _)| in_project(name)))
        }
        ("GET", ["projects", _, "subscriptions"]) => {
            let queues = service.queues.iter().filter(|(name, _)| in_project(name));
            list_page(request, "subscriptions", queues.map(|(name, queue)| (name, &queue.subscription)))
        }
        ("GET", ["projects", _, "topics", _, "subscriptions"]) => {
            let topic = &service.get_topic(path.strip_suffix("/subscriptions").unwrap_or(path))?.name;
            let queues = service.queues.iter().filter(|(_, queue)| queue.subscription.topic == *topic);
            list_page(request, "subscriptions", queues.map(|(name, _)| (name, name)))
        }
        (method, _) => Err(Error::new(Code::Unimplemented, format!("the emulator has no {method} call on this path"))),
    }
}

/// One page of a list sorted by name. `nextPageToken` is the name of the first item of the next page.
fn list_page<'a>(
    request: &Request<'_>,
    field: &str,
    sorted_items: impl Iterator<Item = (&'a String, impl Serialize)>,
) -> Result<Reply, Error> {
    let size = request
        .query("pageSize")
        .map_or(Ok(0), |size| size.parse())
        .map_err(|_| Error::invalid("`pageSize` is not a non-negative integer"))?;
    let page_token = request.query("pageToken").unwrap_or_default();
    let mut rest = sorted_items.skip_while(|(name, _)| name.as_str() < &*page_token);
    let items: Vec<_> = rest.by_ref().take(if size == 0 { PAGE_SIZE } else { size }).map(|(_, item)| item).collect();
    let mut reply = Map::new();
    reply.extend((!items.is_empty()).then(|| (field.to_owned(), json!(items))));
    reply.extend(rest.next().map(|(name, _)| ("nextPageToken".to_owned(), json!(name))));
    Ok(build_reply(&reply))
}

fn parse_resource<T: DeserializeOwned>(request: &Request<'_>, known_fields: &str) -> Result<T, Error> {
    let fields: Map<String, Value> = parse_body(request.body())?;
    match fields.keys().find(|field| !known_fields.split_whitespace().any(|known| known == *field)) {
        Some(unknown) => Err(Error::invalid(format!("the emulator does not support the field {unknown:?}"))),
        None => parse_body(request.body()),
    }
}

fn parse_body<T: DeserializeOwned>(body: &[u8]) -> Result<T, Error> {
    let body = if body.is_empty() { b"{}" } else { body };
    serde_json::from_slice(body).map_err(|e| Error::invalid(format!("invalid JSON: {e}")))
}

/// An error reply with a result for each ack id that failed, or a success if none did.
fn build_ack_reply(refused_ids: &[&String], transient_ids: &[String]) -> Reply {
    let refused = refused_ids.iter().map(|&id| (id.clone(), json!("PERMANENT_FAILURE_INVALID_ACK_ID")));
    let transient = transient_ids.iter().map(|id| (id.clone(), json!("TRANSIENT_FAILURE_ACK_ID")));
    let results: Map<_, _> = refused.chain(transient).collect();
    if results.is_empty() {
        return build_reply(&json!({}));
    }
    let details =
        json!([{ "@type": "type.googleapis.com/google.rpc.ErrorInfo", "reason": ACK_ID_FAILURE, "metadata": results }]);
    build_error_reply(&Error::invalid("some ack ids were refused"), Some(details))
}

fn build_reply(value: &impl Serialize) -> Reply {
    let mut body = Vec::new();
    write_json(&mut body, value);
    Reply::new(200).body("application/json", body)
}

fn build_error_reply(error: &Error, details: Option<Value>) -> Reply {
    let code = error.code();
    let mut error = json!({ "code": code.http_status(), "message": error.message(), "status": code.name() });
    if let Some(details) = details {
        error["details"] = details;
    }
    Reply::new(code.http_status()).body("application/json", json!({ "error": error }).to_string())
}
