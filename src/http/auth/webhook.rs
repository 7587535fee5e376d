//! Webhook senders: where each puts the id, the event type and the payload of a delivery.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

use serde::Deserialize;
use serde_json::value::RawValue;
use sha2::{Digest, Sha256};

use super::rule::Auth;
use super::signature::{STANDARD_ID_HEADERS, Scheme, SignatureVerifier, find_header};
use crate::http::request::Request;
use crate::http::response::Response;

/// A webhook sender and its signing secret.
///
/// Pass it to `HttpListener::webhook`, or convert it into an [`Auth`] to verify only the signature. Whitespace around a
/// secret is ignored, and an empty secret matches no signature.
///
/// ```
/// use spoutline::net::{Auth, Webhook};
///
/// let auth: Auth = Webhook::stripe("whsec_new").or_secret("whsec_old").into();
/// ```
#[derive(Clone)]
pub struct Webhook(SignatureVerifier);

impl Webhook {
    fn new(scheme: Scheme, secret: &[u8]) -> Self {
        Self(SignatureVerifier::new(scheme).with_secret(secret))
    }

    /// GitHub, with either content type. It signs only the body, so only TLS protects a request from replay.
    pub fn github(secret: impl AsRef<[u8]>) -> Self {
        Self::new(Scheme::GitHub, secret.as_ref())
    }

    /// Stripe. `secret` is the endpoint's signing secret, including `whsec_`.
    pub fn stripe(secret: impl AsRef<[u8]>) -> Self {
        Self::new(Scheme::Stripe, secret.as_ref())
    }

    /// Slack's events, interactions and slash commands. `secret` is the app's signing secret.
    pub fn slack(secret: impl AsRef<[u8]>) -> Self {
        Self::new(Scheme::Slack, secret.as_ref())
    }

    /// Shopify. `secret` is the app's client secret. It signs only the body, so only TLS protects a request from replay.
    pub fn shopify(secret: impl AsRef<[u8]>) -> Self {
        Self::new(Scheme::Shopify, secret.as_ref())
    }

    /// Standard Webhooks with `v1` signatures, in `webhook-*` or `svix-*` headers. `secret` is base64, with or without
    /// `whsec_`.
    pub fn standard(secret: impl AsRef<[u8]>) -> Self {
        Self::new(Scheme::Standard, secret.as_ref())
    }

    /// Also accepts signatures made with `secret`. Use it to rotate a secret.
    #[must_use]
    pub fn or_secret(self, secret: impl AsRef<[u8]>) -> Self {
        Self(self.0.with_secret(secret.as_ref()))
    }

    /// Sets the maximum difference between a signed timestamp and the clock, in whole seconds. Default: 5 minutes.
    ///
    /// GitHub and Shopify sign no timestamp.
    #[must_use]
    pub fn tolerance(mut self, tolerance: Duration) -> Self {
        self.0.tolerance = tolerance;
        self
    }

    /// Returns whether the sender retries a delivery that has failed.
    pub(crate) fn is_retried(&self) -> bool {
        self.0.scheme != Scheme::GitHub
    }

    /// Returns whether the response may wait for the job. Slack waits only 3 s, and GitHub would not resend an item
    /// that failed.
    pub(crate) fn can_wait_for_processing(&self) -> bool {
        !matches!(self.0.scheme, Scheme::GitHub | Scheme::Slack)
    }

    /// Returns the response to a request that only verifies the endpoint's URL, and has no item.
    pub(crate) fn get_challenge_response(&self, request: &Request<'_>) -> Option<Response> {
        let envelope = (self.0.scheme == Scheme::Slack).then(|| Envelope::parse(request.body()))?;
        parse_string(envelope.r#type).filter(|name| name == "url_verification")?;
        parse_string(envelope.challenge).map(Response::text)
    }

    /// Returns the id that a delivery shares with its retries. Slack's interactions and slash commands have none.
    pub(crate) fn get_delivery_id(&self, request: &Request<'_>) -> Option<String> {
        match self.0.scheme {
            Scheme::Header(_) => None,
            Scheme::GitHub => copy_header(request, &["X-GitHub-Delivery"]),
            Scheme::Shopify => copy_header(request, &["X-Shopify-Webhook-Id", "Shopify-Webhook-Id"]),
            Scheme::Stripe => parse_string(Envelope::parse(request.body()).id),
            Scheme::Slack => parse_string(Envelope::parse(request.body()).event_id),
            Scheme::Standard => copy_header(request, STANDARD_ID_HEADERS),
        }
        .filter(|id| !id.is_empty())
    }

    /// Returns the event type, such as `push` or `invoice.paid`.
    pub(crate) fn get_event_type(&self, request: &Request<'_>) -> Option<String> {
        match self.0.scheme {
            Scheme::Header(_) => None,
            Scheme::GitHub => copy_header(request, &["X-GitHub-Event"]),
            Scheme::Shopify => copy_header(request, &["X-Shopify-Topic", "Shopify-Topic"]),
            Scheme::Stripe | Scheme::Standard => parse_string(Envelope::parse(request.body()).r#type),
            Scheme::Slack => {
                let payload = self.get_payload(request);
                let envelope = Envelope::parse(&payload);
                let inner_type = envelope.event.and_then(|event| Envelope::parse(event.get().as_bytes()).r#type);
                parse_string(inner_type.or(envelope.r#type).or(envelope.command))
            }
        }
    }

    /// Returns the digest that a delivery shares with its duplicates, or `None` if they cannot be recognized.
    ///
    /// The bodies of duplicates can differ: Stripe's has a count of pending deliveries.
    pub(crate) fn get_deduplication_key(&self, request: &Request<'_>) -> Option<[u8; 32]> {
        let (id, body) = (self.get_delivery_id(request), request.body());
        Some(match self.0.scheme {
            // An unsigned id is combined with the body, so that a replayed body cannot use up another delivery's id.
            // The body alone is no key, because distinct events can have equal bodies.
            Scheme::GitHub => hash_parts(&[b"github", id?.as_bytes(), body]),
            Scheme::Shopify => {
                // Shopify can deliver one event under several delivery ids, and under several topics.
                let event_id = copy_header(request, &["X-Shopify-Event-Id", "Shopify-Event-Id"]);
                let id = event_id.filter(|id| !id.is_empty()).or(id)?;
                let topic = self.get_event_type(request).unwrap_or_default();
                hash_parts(&[b"shopify", id.as_bytes(), topic.as_bytes(), body])
            }
            _ => match id {
                Some(id) => hash_parts(&[b"id", id.as_bytes()]),
                // This recognizes a replay within the tolerance.
                None => hash_parts(&[b"time", self.0.scheme.parse_head(request).ok()?.timestamp?.as_bytes(), body]),
            },
        })
    }

    /// Returns the JSON payload: the body, or the `payload` field of a form, or a form's fields as an object.
    ///
    /// A form is recognized by its content, because `Content-Type` is not signed.
    pub(crate) fn get_payload<'a>(&self, request: &Request<'a>) -> Cow<'a, [u8]> {
        let body = request.body();
        let can_be_form = matches!(self.0.scheme, Scheme::GitHub | Scheme::Slack);
        if !can_be_form || !body.first().is_some_and(u8::is_ascii_alphabetic) || !body.contains(&b'=') {
            return body.into();
        }
        match form_urlencoded::parse(body).find(|(name, _)| name == "payload") {
            Some((_, payload)) => payload.into_owned().into_bytes().into(),
            None => {
                let fields: BTreeMap<_, _> = form_urlencoded::parse(body).collect();
                serde_json::to_vec(&fields).map_or(body.into(), Cow::Owned)
            }
        }
    }
}

impl From<Webhook> for Auth {
    fn from(webhook: Webhook) -> Self {
        Self::custom(move |request| webhook.0.verify(request))
    }
}

/// The secrets are left out.
impl fmt::Debug for Webhook {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Webhook").field(&self.0.scheme).finish()
    }
}

/// The top-level fields in which senders describe a JSON payload. They are raw, so that any type is accepted.
#[derive(Default, Deserialize)]
struct Envelope<'a> {
    #[serde(borrow)]
    id: Option<&'a RawValue>,
    r#type: Option<&'a RawValue>,
    event_id: Option<&'a RawValue>,
    event: Option<&'a RawValue>,
    command: Option<&'a RawValue>,
    challenge: Option<&'a RawValue>,
}

impl<'a> Envelope<'a> {
    /// Returns an empty envelope if `json` is not a JSON object.
    fn parse(json: &'a [u8]) -> Self {
        let is_object = json.trim_ascii_start().starts_with(b"{");
        if is_object { serde_json::from_slice(json).unwrap_or_default() } else { Self::default() }
    }
}

fn parse_string(value: Option<&RawValue>) -> Option<String> {
    serde_json::from_str(value?.get()).ok()
}

fn copy_header(request: &Request<'_>, names: &[&str]) -> Option<String> {
    find_header(request, names).map(|(_, value)| value.to_owned())
}

fn hash_parts(parts: &[&[u8]]) -> [u8; 32] {
    let mut hasher = Sha256::new();
    for part in parts {
        hasher.update((part.len() as u64).to_le_bytes());
        hasher.update(part);
    }
    hasher.finalize().into()
}
