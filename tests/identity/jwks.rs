//! Tokens that are verified with a key set, which a mock on loopback serves.

use std::sync::Arc;
use std::time::Instant;

use serde_json::json;
use spoutline::net::rustls::{self, ServerConfig};
use spoutline::net::{Auth, Jwt};

use crate::issuer::*;
use crate::support::*;

const SHORT_MAX_AGE: &str = "Cache-Control: public, max-age=601\r\nAge: 600\r\n";

/// Starts an issuer with one key, and a listener that has fetched it once.
fn start_with_key(headers: &str) -> (JwksServer, SigningKey, Fixture) {
    let (server, key) = (JwksServer::start(None), SigningKey::generate("first"));
    server.publish_keys(headers, &[json!({ "kty": "unknown" }), json!(7), key.to_jwk()]);
    let fixture = Fixture::start(Jwt::jwks(&server.url, ISSUER).unwrap());
    wait_for(|| server.get_fetch_count() == 1);
    fixture.post_token_with_retries(&key.sign(json!({}))).assert_status(200);
    (server, key, fixture)
}

#[test]
fn token_gets_503_until_the_keys_are_available() {
    let (server, key) = (JwksServer::start(None), SigningKey::generate("first"));
    let fixture = Fixture::start(Auth::from(Jwt::jwks(&server.url, ISSUER).unwrap()).or(Auth::bearer("static")));
    let token = key.sign(json!({}));
    assert_eq!(fixture.post_token(&token).assert_status(503).header("retry-after"), Some("1"));
    fixture.post_token(&key.sign(json!({ "iss": "https://other.test" }))).assert_status(401);
    fixture.authenticate("static");
    server.publish_keys("", &[key.to_jwk()]);
    fixture.post_token_with_retries(&token).assert_status(200);
}

#[test]
fn new_key_is_fetched_without_a_401_and_a_withdrawn_key_stops_working() {
    let (server, old_key, fixture) = start_with_key(SHORT_MAX_AGE);
    let (old_token, new_key) = (old_key.sign(json!({})), SigningKey::generate("second"));
    fixture.authenticate(&old_token);
    server.publish_keys(SHORT_MAX_AGE, &[new_key.to_jwk()]);
    fixture.post_token_with_retries(&new_key.sign(json!({}))).assert_status(200);
    fixture.post_token_with_retries(&old_token).assert_status(401).assert_body_contains("no key with");
}

#[test]
fn unknown_key_ids_cause_few_fetches() {
    let started_at = Instant::now();
    let (server, mut key, fixture) = start_with_key("");
    for index in 0..50 {
        key.id = index.to_string();
        fixture.post_token(&key.sign(json!({}))).assert_status(503);
    }
    wait_for(|| server.get_fetch_count() >= 2);
    assert!(server.get_fetch_count() as u64 <= 2 + started_at.elapsed().as_secs() / 5);
}

#[test]
fn refresh_follows_cache_control_and_keeps_the_keys_through_an_outage() {
    let (server, key, fixture) = start_with_key(SHORT_MAX_AGE);
    server.set_response(200, "", "<html>maintenance</html>");
    let fetch_count = server.get_fetch_count();
    wait_for(|| server.get_fetch_count() >= fetch_count + 2);
    fixture.authenticate(&key.sign(json!({ "sub": "bob" })));
    fixture.post_token(&SigningKey::generate("second").sign(json!({}))).assert_status(503);
}

#[test]
fn empty_key_set_withdraws_the_earlier_keys() {
    let (server, key, fixture) = start_with_key(SHORT_MAX_AGE);
    server.publish_keys("", &[]);
    let fetch_count = server.get_fetch_count();
    wait_for(|| server.get_fetch_count() >= fetch_count + 2);
    fixture.post_token(&key.sign(json!({}))).assert_status(503);
}

#[test]
fn unusable_key_set_is_not_loaded() {
    let key = SigningKey::generate("first");
    let build_document = |name: &str, value: serde_json::Value| {
        let mut jwk = key.to_jwk();
        jwk[name] = value;
        json!({ "keys": [jwk] }).to_string()
    };
    let target = JwksServer::start(None);
    target.publish_keys("", &[key.to_jwk()]);
    for (status, body) in [
        (200, build_document("use", json!("enc"))),
        (200, build_document("key_ops", json!(["encrypt"]))),
        (200, build_document("alg", json!("ES384"))),
        (200, build_document("padding", json!("x".repeat(1 << 20)))),
        (302, build_document("use", json!("sig"))),
    ] {
        let server = JwksServer::start(None);
        server.set_response(status, &format!("Location: {}\r\n", target.url), &body);
        let (fixture, token) = (Fixture::start(Jwt::jwks(&server.url, ISSUER).unwrap()), key.sign(json!({})));
        fixture.post_token(&token).assert_status(503);
        wait_for(|| server.get_fetch_count() >= 2);
        fixture.post_token(&token).assert_status(503);
    }
}

#[test]
#[cfg(target_os = "linux")]
fn stalled_fetch_blocks_no_request_and_its_thread_ends_with_the_rule() {
    let socket = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let fixture = Fixture::start(Jwt::jwks(&format!("http://{}/", socket.local_addr().unwrap()), ISSUER).unwrap());
    let _fetch = socket.accept().unwrap();
    fixture.post_token(&SigningKey::generate("first").sign(json!({}))).assert_status(503);
    // This includes the threads of concurrent tests, which end too.
    let tasks = std::fs::read_dir("/proc/self/task").unwrap().map(|task| task.unwrap().path());
    let threads: Vec<_> = tasks
        .filter(|task| std::fs::read_to_string(task.join("comm")).is_ok_and(|name| name == "spoutline-jwks\n"))
        .collect();
    assert!(!threads.is_empty());
    drop(fixture);
    wait_for(|| !threads.iter().any(|task| task.exists()));
}

#[test]
fn https_needs_a_trusted_certificate() {
    let identity = rcgen::generate_simple_self_signed(["127.0.0.1".into()]).unwrap();
    let config = ServerConfig::builder_with_provider(Arc::new(rustls::crypto::aws_lc_rs::default_provider()))
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_no_client_auth()
        .with_single_cert(vec![identity.cert.der().clone()], identity.signing_key.serialize_der().try_into().unwrap());
    let (server, key) = (JwksServer::start(Some(config.unwrap().into())), SigningKey::generate("first"));
    server.publish_keys("", &[key.to_jwk()]);
    let (jwt, token) = (Jwt::jwks(&server.url, ISSUER).unwrap(), key.sign(json!({})));
    let untrusting = Fixture::start(jwt.clone());
    wait_for(|| server.get_fetch_count() >= 2);
    untrusting.post_token(&token).assert_status(503);
    let trusting = Fixture::start(jwt.root_certificates(identity.cert.pem()).unwrap());
    trusting.post_token_with_retries(&token).assert_status(200);
}

#[test]
fn url_must_be_https_or_on_loopback() {
    for url in ["http://issuer.test/jwks", "http://localhost@issuer.test/", "ftp://localhost/", "localhost", ""] {
        assert!(Jwt::jwks(url, ISSUER).unwrap_err().to_string().contains("must be https"), "{url}");
    }
}

#[test]
fn google_push_token_must_name_the_audience_and_the_account() {
    let (server, key) = (JwksServer::start(None), SigningKey::generate("first"));
    server.publish_keys("", &[key.to_jwk()]);
    let (audience, account) = ("https://service.test/push", "push@project.test");
    let fixture = Fixture::start(Jwt::google_push(audience, account).jwks_url(&server.url).unwrap());
    for (issuer, audience, email, is_verified, status) in [
        ("https://accounts.google.com", audience, account, true, 200),
        ("accounts.google.com", audience, account, true, 200),
        (ISSUER, audience, account, true, 401),
        ("accounts.google.com", "https://other.test", account, true, 401),
        ("accounts.google.com", audience, "other@project.test", true, 403),
        ("accounts.google.com", audience, account, false, 401),
    ] {
        let token = key.sign(json!({ "iss": issuer, "aud": audience, "email": email, "email_verified": is_verified }));
        fixture.post_token_with_retries(&token).assert_status(status);
    }
}
