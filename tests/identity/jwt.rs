//! Tokens that are verified with a secret or a public key.

use std::time::{Duration, SystemTime};

use serde_json::{Value, json};
use spoutline::net::{Auth, Jwt};

use crate::client::build_post;
use crate::issuer::*;
use crate::support::*;

const SECRET: &str = "0123456789abcdef0123456789abcdef";

fn create_token(claim_changes: Value) -> String {
    sign_with_secret(SECRET, json!({ "alg": "HS256" }), &build_claims(claim_changes))
}

#[test]
fn principal_has_the_subject_claims_and_expiry() {
    let (fixture, expiry) = (Fixture::start(Jwt::hs256(SECRET)), get_epoch_seconds() + 600);
    let token = create_token(json!({ "exp": expiry, "role": "admin" }));
    for _ in ["verified", "cached"] {
        let principal = fixture.authenticate(&token).unwrap();
        assert_eq!((principal.name(), &principal.claims()["role"]), ("alice", &json!("admin")));
        assert_eq!(principal.expires_at(), Some(SystemTime::UNIX_EPOCH + Duration::from_secs(expiry)));
    }
    fixture.request(build_post(&format!("/?access_token={token}"), &[], "item")).assert_status(200);
    assert_eq!(fixture.authenticate(&create_token(json!({ "sub": 7 }))).unwrap().name(), "7");
    let head = "POST / HTTP/1.1\r\nHost: test\r\nExpect: 100-continue\r\nContent-Length: 999\r\n\r\n";
    fixture.request(head).assert_status(401).assert_body_contains("access_token");
}

#[test]
fn each_invalid_claim_is_named() {
    let (fixture, now) = (Fixture::start(Jwt::hs256(SECRET)), get_epoch_seconds());
    for (changes, cause) in [
        (json!({ "exp": now - 1 }), "expired"),
        (json!({ "exp": -1e300 }), "expired"),
        (json!({ "exp": null }), "no `exp`"),
        (json!({ "exp": now * 1000 }), "`exp` is not a number of seconds"),
        (json!({ "exp": "tomorrow" }), "`exp` is not a number of seconds"),
        (json!({ "nbf": now + 600 }), "`nbf`"),
        (json!({ "sub": null }), "no `sub`"),
        (json!({ "sub": "" }), "no `sub`"),
        (json!({ "aud": "another-service" }), "`Jwt::audience`"),
        (json!({ "padding": "x".repeat(13_000) }), "limit of 16384 bytes"),
    ] {
        let token = create_token(changes);
        for _ in ["verified", "cached"] {
            fixture.assert_unauthorized(&token, cause);
        }
    }
    fixture.authenticate(&create_token(json!({ "nbf": now + 30, "exp": now as f64 + 600.5 })));
}

#[test]
fn issuer_audience_and_leeway_are_configurable() {
    let jwt = Jwt::hs256(SECRET).issuer(ISSUER).audience("a").audience("b").allow_missing_expiry();
    let (fixture, now) = (Fixture::start(jwt.leeway(Duration::from_secs(600))), get_epoch_seconds());
    let principal = fixture.authenticate(&create_token(json!({ "aud": ["c", "b"], "exp": now - 100 }))).unwrap();
    assert_eq!(principal.expires_at(), Some(SystemTime::UNIX_EPOCH + Duration::from_secs(now + 500)));
    assert_eq!(fixture.authenticate(&create_token(json!({ "aud": "a", "exp": null }))).unwrap().expires_at(), None);
    for (changes, cause) in [
        (json!({}), "no `aud`"),
        (json!({ "aud": ["c"] }), r#"audience ["c"] is not accepted"#),
        (json!({ "aud": "a", "iss": null }), "no `iss`"),
        (json!({ "aud": "a", "iss": "https://other.test" }), "issuer https://other.test is not accepted"),
        (json!({ "aud": "a", "exp": now - 601 }), "expired"),
    ] {
        fixture.assert_unauthorized(&create_token(changes), cause);
    }
}

#[test]
fn cached_token_expires() {
    let fixture = Fixture::start(Jwt::hs256(SECRET));
    let token = create_token(json!({ "exp": SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs_f64() + 0.2 }));
    wait_for(|| fixture.post_token(&token).body.contains("expired"));
}

#[test]
fn each_invalid_header_or_signature_is_named() {
    let (fixture, claims) = (Fixture::start(Jwt::hs256(SECRET)), build_claims(json!({})));
    for (header, cause) in [
        (json!({ "alg": "none" }), "not signed"),
        (json!({ "alg": "HS512" }), "algorithm is HS512, but the key is for HS256"),
        (json!({}), "no `alg`"),
        (json!({ "alg": "HS256", "crit": ["b64"] }), "`crit`"),
        (json!({ "alg": "HS256", "kid": 1 }), "`kid` is not a string"),
        (json!([]), "header is not a JSON object"),
    ] {
        fixture.assert_unauthorized(&sign_with_secret(SECRET, header, &claims), cause);
    }
    fixture.assert_unauthorized(&sign_with_secret("other", json!({ "alg": "HS256" }), &claims), "signature is wrong");
    fixture.assert_unauthorized("a.b", "three parts");
    fixture.assert_unauthorized("é.é.é", "not base64url");
    let token = sign_with_secret("", json!({ "alg": "HS256" }), &claims);
    Fixture::start(Jwt::hs256("")).assert_unauthorized(&token, "signature is wrong");
}

#[test]
fn no_modification_of_a_cached_token_passes() {
    let (fixture, token) = (Fixture::start(Jwt::hs256(SECRET)), create_token(json!({})));
    fixture.authenticate(&token);
    let mut rng = fastrand::Rng::with_seed(1);
    for index in 0..token.len() {
        let replacement = std::iter::repeat_with(|| rng.alphanumeric()).find(|&c| !token[index..].starts_with(c));
        let (before, after) = (&token[..index], &token[index + 1..]);
        fixture.post_token(&format!("{before}{}{after}", replacement.unwrap())).assert_status(401);
        fixture.post_token(before).assert_status(401);
    }
}

#[test]
fn rotated_secret_reports_the_cause_from_the_rule_that_recognized_the_token() {
    let fixture = Fixture::start(Auth::from(Jwt::hs256(SECRET)).or(Jwt::hs256("old").into()));
    fixture.assert_unauthorized(&create_token(json!({ "exp": 1 })), "expired");
}

#[test]
fn public_key_is_bound_to_its_algorithm() {
    let key = SigningKey::generate("first");
    let fixture = Fixture::start(Jwt::public_key("ES256", key.public_pem.replace('\n', "\\n")).unwrap());
    assert_eq!(fixture.authenticate(&key.sign(json!({}))).unwrap().name(), "alice");
    fixture.assert_unauthorized(&SigningKey::generate("first").sign(json!({})), "signature is wrong");
    let confused = sign_with_secret(&key.public_pem, json!({ "alg": "HS256" }), &build_claims(json!({})));
    fixture.assert_unauthorized(&confused, "the key is for ES256");

    let private_pem = rcgen::KeyPair::generate().unwrap().serialize_pem();
    for (algorithm, pem, cause) in [
        ("RS256", &*key.public_pem, "not RSA"),
        ("ES384", &key.public_pem, "not P-384"),
        ("HS256", &key.public_pem, "not a public-key algorithm"),
        ("ES256", &private_pem, "no PUBLIC KEY"),
        ("ES256", &key.public_pem[..60], "is invalid"),
    ] {
        let error = Jwt::public_key(algorithm, pem).unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
}
