//! `HttpListener::webhook`.

use std::time::{SystemTime, UNIX_EPOCH};

use base64::prelude::{BASE64_STANDARD, Engine};
use hmac::{Hmac, KeyInit, Mac};
use serde_json::{Value, json};
use sha2::Sha256;
use spoutline::listener::Delivery;
use spoutline::net::{self, Webhook};
use spoutline::sink::OutputHandle;
use spoutline::{Call, HttpListener, Job, Topology, sink};

use crate::client::Response;
use crate::setup::{Setup, is_replayed, post};
use crate::support::{GateBolt, TEST_TIMEOUT};

const SECRET: &str = "signing-secret";

fn sign(message: &str) -> Vec<u8> {
    Hmac::<Sha256>::new_from_slice(SECRET.as_bytes()).unwrap().chain_update(message).finalize().into_bytes().to_vec()
}

/// Posts `body` to the path of `sender`, with the headers that this sender adds.
#[track_caller]
fn deliver(listener: &HttpListener, sender: &str, id: &str, body: &str) -> Response {
    let time = SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_secs();
    let headers = match sender {
        "github" => vec![
            format!("X-Hub-Signature-256: sha256={}", hex::encode(sign(body))),
            format!("X-GitHub-Delivery: {id}"),
            "X-GitHub-Event: push".into(),
        ],
        "stripe" => vec![format!("Stripe-Signature: t={time},v1={}", hex::encode(sign(&format!("{time}.{body}"))))],
        "slack" => vec![
            format!("X-Slack-Signature: v0={}", hex::encode(sign(&format!("v0:{time}:{body}")))),
            format!("X-Slack-Request-Timestamp: {time}"),
        ],
        "shopify" => vec![
            format!("X-Shopify-Hmac-Sha256: {}", BASE64_STANDARD.encode(sign(body))),
            format!("X-Shopify-Webhook-Id: {id}"),
            "X-Shopify-Topic: orders/create".into(),
        ],
        _ => vec![
            format!("webhook-signature: v1,{}", BASE64_STANDARD.encode(sign(&format!("{id}.{time}.{body}")))),
            format!("webhook-id: {id}"),
            format!("webhook-timestamp: {time}"),
        ],
    };
    post(listener, &format!("/{sender}"), &Vec::from_iter(headers.iter().map(String::as_str)), body)
}

fn encode_form(payload: &str) -> String {
    form_urlencoded::Serializer::new(String::new()).append_pair("payload", payload).finish()
}

struct Service {
    listener: HttpListener,
    job: Job,
    deliveries: OutputHandle<Delivery<Value>>,
}

impl Service {
    fn start(setup: &Setup, gate: GateBolt) -> Self {
        let (listener, topology, (deliveries, collect)) = (setup.mode.bind(), Topology::new("test"), sink::collect());
        let streams = [
            ("github", Webhook::github(SECRET)),
            ("stripe", Webhook::stripe(SECRET)),
            ("slack", Webhook::slack(SECRET)),
            ("shopify", Webhook::shopify(SECRET)),
            ("standard", Webhook::standard(BASE64_STANDARD.encode(SECRET))),
        ]
        .map(|(name, webhook)| topology.spout(name, listener.webhook::<Value>(&format!("/{name}"), webhook)));
        streams.into_iter().reduce(|all, stream| all.merge(stream)).unwrap().bolt("gate", gate).sink("out", collect);
        Self { job: topology.start(setup.create_config()).unwrap(), listener, deliveries }
    }

    /// Drains the job, and returns the id, event type and payload of each delivery, in the order of their ids.
    fn finish(self) -> Value {
        self.job.drain(TEST_TIMEOUT).unwrap();
        let mut deliveries = self.deliveries.take();
        deliveries.sort_by_key(|delivery| delivery.id.clone());
        deliveries.into_iter().map(|delivery| json!([delivery.id, delivery.event_type, delivery.item])).collect()
    }
}

#[test]
fn each_delivery_is_one_item_despite_retries_and_restarts() {
    let form = encode_form(r#"{"ref":"a+b é"}"#);
    let slack_event = r#"{"event_id":"3","event":{"type":"message"}}"#;
    let deliveries = [
        ("github", "1", form.as_str(), r#"{"ref":"a+b é"}"#),
        (
            "stripe",
            "",
            r#"{"id":"2","type":"paid","pending_webhooks":2}"#,
            r#"{"id":"2","type":"paid","pending_webhooks":1}"#,
        ),
        ("slack", "", slack_event, slack_event),
        ("shopify", "4", "[1,2]", "[1,2]"),
        ("standard", "5", r#"{"type":"created"}"#, r#"{"type": "created"}"#),
    ];
    for setup in Setup::create_all() {
        let mut service = Service::start(&setup, GateBolt::new_open());
        for (sender, id, body, _) in deliveries {
            assert!(!is_replayed(&deliver(&service.listener, sender, id, body).assert_status(200)), "{sender}");
        }
        if setup.directory.is_some() {
            let _ = service.job.abort();
            assert!(!setup.read_state_files().to_lowercase().contains("signature"));
            service = Service::start(&setup, GateBolt::new_open());
        }
        for (sender, id, _, retry_body) in deliveries {
            assert!(is_replayed(&deliver(&service.listener, sender, id, retry_body).assert_status(200)), "{sender}");
        }
        let expected = json!([
            ["1", "push", { "ref": "a+b é" }],
            ["2", "paid", { "id": "2", "type": "paid", "pending_webhooks": 2 }],
            ["3", "message", { "event_id": "3", "event": { "type": "message" } }],
            ["4", "orders/create", [1, 2]],
            ["5", "created", { "type": "created" }],
        ]);
        assert_eq!(service.finish(), expected);
    }
}

#[test]
fn challenge_and_invalid_deliveries_are_not_emitted() {
    let service = Service::start(&Setup::create_in_memory(), GateBolt::new_open());
    let challenge = r#"{"type":"url_verification","challenge":"3eZb"}"#;
    post(&service.listener, "/slack", &[], challenge).assert_status(401);
    assert_eq!(deliver(&service.listener, "slack", "", challenge).assert_status(200).body, "3eZb");
    deliver(&service.listener, "github", "1", "{} {}").assert_status(400).assert_body_contains("2 JSON values");
    deliver(&service.listener, "github", "1", "payload=%7B").assert_status(400);
    assert_eq!(service.finish(), json!([]));
}

#[test]
fn github_and_slack_get_200_before_processing() {
    let gate = GateBolt::default();
    let service = Service::start(&Setup::create_in_memory(), gate.clone());
    deliver(&service.listener, "github", "1", "{}").assert_status(200);
    deliver(&service.listener, "github", "2", "{}").assert_status(200);
    deliver(&service.listener, "slack", "", &encode_form(r#"{"type":"shortcut"}"#)).assert_status(200);
    gate.release();
    let expected = json!([[null, "shortcut", { "type": "shortcut" }], ["1", "push", {}], ["2", "push", {}]]);
    assert_eq!(service.finish(), expected);
}

#[test]
fn slash_command_gets_a_reply() {
    let (listener, topology) = (HttpListener::bind(0).unwrap(), Topology::new("test"));
    let reply = |call: Call<Delivery<Value>, net::Response>| {
        if call.event_type.as_deref() == Some("/echo") {
            call.reply(net::Response::json(&call["text"]));
        }
    };
    let route = listener.webhook::<Value>("/slack", Webhook::slack(SECRET)).with_reply();
    topology.spout("in", route).sink("reply", sink::for_each(reply));
    let _job = topology.start(Setup::create_in_memory().create_config()).unwrap();
    assert_eq!(deliver(&listener, "slack", "", "command=%2Fecho&text=a+b").assert_status(200).body, "\"a b\"");
    assert_eq!(deliver(&listener, "slack", "", "command=%2Fother&text=a").assert_status(200).body, "");
}
