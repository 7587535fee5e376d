//! The signature schemes of webhook senders. `peers` checks them against the senders' SDKs.

use std::time::Duration;

use aws_lc_rs::hmac;
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use spoutline::net::Webhook;

use crate::client::{Response, build_post};
use crate::support::*;

const BODY: &str = r#"{"id":"evt_1","type":"paid"}"#;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Sender {
    GitHub,
    Shopify,
    Stripe,
    Slack,
    Standard,
    Svix,
}

const SENDERS: [Sender; 6] =
    [Sender::GitHub, Sender::Shopify, Sender::Stripe, Sender::Slack, Sender::Standard, Sender::Svix];

impl Sender {
    fn format_secret(self, key: &str) -> String {
        match self {
            Self::Standard => format!("whsec_{}", STANDARD.encode(key)),
            Self::Svix => STANDARD.encode(key).replace('=', ""),
            _ => format!("{key}\n"),
        }
    }

    fn create_webhook(self, key: &str) -> Webhook {
        let secret = self.format_secret(key);
        match self {
            Self::GitHub => Webhook::github(secret),
            Self::Shopify => Webhook::shopify(secret),
            Self::Stripe => Webhook::stripe(secret),
            Self::Slack => Webhook::slack(secret),
            Self::Standard | Self::Svix => Webhook::standard(secret),
        }
    }

    /// Returns the header lines that sign `body`. Where a header can list signatures, the first two are wrong.
    fn sign(self, key: &str, timestamp: u64, body: &str) -> String {
        let key = hmac::Key::new(hmac::HMAC_SHA256, key.as_bytes());
        let sign = |prefix: &str| hmac::sign(&key, format!("{prefix}{body}").as_bytes());
        match self {
            Self::GitHub => format!("X-Hub-Signature-256: sha256={}", hex::encode(sign(""))),
            Self::Shopify => format!("X-Shopify-Hmac-Sha256: {}", STANDARD.encode(sign(""))),
            Self::Stripe => {
                let signature = hex::encode(sign(&format!("{timestamp}.")));
                format!("Stripe-Signature: t={timestamp},v0=00,v1=00,v1={signature}")
            }
            Self::Slack => {
                let signature = hex::encode(sign(&format!("v0:{timestamp}:")));
                format!("X-Slack-Request-Timestamp: {timestamp}\r\nX-Slack-Signature: v0={signature}")
            }
            Self::Standard | Self::Svix => {
                let name = if self == Self::Svix { "svix" } else { "webhook" };
                let signatures = format!("v1a,AA== v1,? v1,{}", STANDARD.encode(sign(&format!("msg_1.{timestamp}."))));
                format!("{name}-id: msg_1\r\n{name}-timestamp: {timestamp}\r\n{name}-signature: {signatures}")
            }
        }
    }
}

fn post_signed(fixture: &Fixture, headers: &str, body: &str) -> Response {
    fixture.request(build_post("/", &[headers], body))
}

#[test]
fn signature_must_match_the_body_and_one_secret() {
    for sender in SENDERS {
        let fixture = Fixture::start(sender.create_webhook("new key").or_secret(sender.format_secret("old key")));
        let sign = |key| sender.sign(key, get_epoch_seconds(), BODY);
        post_signed(&fixture, &sign("new key"), BODY).assert_status(200);
        post_signed(&fixture, &sign("old key"), BODY).assert_status(200);
        post_signed(&fixture, &sign("other key"), BODY).assert_status(401).assert_body_contains("wrong");
        post_signed(&fixture, &sign("new key"), "{}").assert_status(401).assert_body_contains("wrong");
        post_signed(&fixture, "X-Other: 1", BODY).assert_status(401).assert_body_contains("missing");
        let headers = sign("new key");
        post_signed(&fixture, &headers[..headers.len() - 4], BODY).assert_status(401);
    }
}

#[test]
fn empty_secret_matches_no_signature() {
    for sender in SENDERS {
        let fixture = Fixture::start(sender.create_webhook(""));
        post_signed(&fixture, &sender.sign("", get_epoch_seconds(), BODY), BODY).assert_status(401);
    }
}

#[test]
fn signed_timestamp_must_be_within_the_tolerance() {
    for sender in [Sender::Stripe, Sender::Slack, Sender::Standard] {
        let (fixture, now) = (Fixture::start(sender.create_webhook("key")), get_epoch_seconds());
        post_signed(&fixture, &sender.sign("key", now - 200, BODY), BODY).assert_status(200);
        let stale = sender.sign("key", now - 301, BODY);
        post_signed(&fixture, &stale, BODY).assert_status(401).assert_body_contains("s old; the tolerance is 300 s");
        post_signed(&fixture, &sender.sign("key", u64::MAX, BODY), BODY).assert_body_contains("in the future");
        let redated = stale.replace(&(now - 301).to_string(), &now.to_string());
        post_signed(&fixture, &redated, BODY).assert_status(401).assert_body_contains("wrong");
        let tolerant = Fixture::start(sender.create_webhook("key").tolerance(Duration::from_secs(3600)));
        post_signed(&tolerant, &stale, BODY).assert_status(200);
    }
}

#[test]
fn other_signature_version_or_delivery_id_is_rejected() {
    let (stripe, now) = (Fixture::start(Sender::Stripe.create_webhook("key")), get_epoch_seconds());
    let downgraded = Sender::Stripe.sign("key", now, BODY).replace("v1=", "v0=");
    post_signed(&stripe, &downgraded, BODY).assert_status(401).assert_body_contains("unsupported version");
    let renamed = Sender::Standard.sign("key", now, BODY).replace("msg_1", "msg_2");
    post_signed(&Fixture::start(Sender::Standard.create_webhook("key")), &renamed, BODY).assert_status(401);
}
