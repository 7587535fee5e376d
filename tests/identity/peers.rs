//! Requests that the senders' own SDKs have signed. `.ci/checks/signatures` installs them and runs these tests.

use std::fs;
use std::path::Path;
use std::process::Command;

use serde_json::{Value, json};
use spoutline::net::{Jwt, Webhook};
use spoutline::{Topology, sink};

use crate::issuer::{ISSUER, JwksServer};
use crate::support::*;

/// Valid in every scheme. `senders.py` has the same value.
const SECRET: &str = "whsec_MDEyMzQ1Njc4OWFiY2RlZjAxMjM0NTY3ODlhYmNkZWYwMTIzNDU2Nzg5YWJjZGVm";

fn run_senders(command: &str, url: &str, key_directory: &Path) {
    let python = std::env::var("SENDERS_PYTHON").expect("run this test through .ci/checks/signatures");
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/identity/senders.py");
    assert!(Command::new(python).args([script, command, url]).arg(key_directory).status().unwrap().success());
}

#[test]
#[ignore = "needs the senders' SDKs"]
fn each_delivery_is_admitted_once() {
    let (listener, topology) = (bind_listener(), Topology::new("test"));
    let outputs = [
        ("github", Webhook::github(SECRET)),
        ("shopify", Webhook::shopify(SECRET)),
        ("stripe", Webhook::stripe(SECRET)),
        ("slack", Webhook::slack(SECRET)),
        ("standard", Webhook::standard(SECRET)),
    ]
    .map(|(name, webhook)| {
        let (output, collect) = sink::collect();
        let route = listener.webhook::<Value>(&format!("/{name}"), webhook);
        topology.spout(name, route).sink(&format!("{name}-output"), collect);
        output
    });
    let job = start_job(topology);
    run_senders("send-webhooks", &listener.url("/"), Path::new("."));
    // This drains the job: GitHub and Slack are answered before their items are processed.
    drop(job);
    let deliveries = outputs.iter().flat_map(|output| output.take());
    let actual: Vec<_> = deliveries.map(|it| json!([it.id, it.event_type, it.item["text"]])).collect();
    let expected = [
        (Some("json"), "push"),
        (Some("form"), "push"),
        (Some("first"), "orders/create"),
        (Some("third"), "orders/paid"),
        (Some("evt_1"), "invoice.paid"),
        (Some("Ev1"), "app_mention"),
        (None, "block_actions"),
        (None, "/deploy"),
        (Some("msg_1"), "user.created"),
        (Some("msg_2"), "user.created"),
    ];
    assert_eq!(actual, expected.map(|(id, event_type)| json!([id, event_type, "café & 1+1=2"])));
}

#[test]
#[ignore = "needs the senders' SDKs"]
fn tokens_of_every_algorithm_are_verified() {
    let directory = tempfile::tempdir().unwrap();
    run_senders("generate-keys", "", directory.path());
    let read_file = |name: &str| fs::read_to_string(directory.path().join(name)).unwrap();
    let server = JwksServer::start(None);
    server.set_response(200, "", &read_file("jwks.json"));
    assert!(Jwt::public_key("RS256", read_file("short.pem")).unwrap_err().to_string().contains("2,048"));

    let google = Jwt::google_push("https://service.test/push", "push@project.test").jwks_url(&server.url).unwrap();
    let mut rules = vec![
        ("HS256", Jwt::hs256(SECRET)),
        ("HS384", Jwt::hs384(SECRET)),
        ("HS512", Jwt::hs512(SECRET)),
        ("pkcs1", Jwt::public_key("RS256", read_file("pkcs1.pem")).unwrap()),
        ("certificate", Jwt::public_key("RS256", read_file("certificate.pem")).unwrap()),
        ("jwks", Jwt::jwks(&server.url, ISSUER).unwrap()),
        ("google", google),
    ];
    for name in ["RS256", "RS384", "RS512", "PS256", "PS384", "PS512", "ES256", "ES384", "ES512", "EdDSA"] {
        rules.push((name, Jwt::public_key(name, read_file(&format!("{name}.pem"))).unwrap()));
    }
    let (listener, topology) = (bind_listener(), Topology::new("test"));
    for (name, jwt) in rules {
        let route = listener.text(&format!("/{name}")).auth(jwt.into());
        topology.spout(name, route).sink(&format!("{name}-output"), sink::for_each(drop::<String>));
    }
    let _job = start_job(topology);
    run_senders("send-tokens", &listener.url("/"), directory.path());
}
