//! `Idempotency-Key` without a state directory.

use hmac::{Hmac, KeyInit, Mac};
use spoutline::listener::{HttpListener, Limits, ReplyWhen};
use spoutline::net::{Auth, Denied, Request};
use spoutline::{Held, Topology, sink};

use crate::client::{Client, Response, build_post};
use crate::support::*;

const KEY: &str = "Idempotency-Key: order-1";

fn is_replayed(response: Response) -> bool {
    response.header("idempotent-replayed") == Some("true")
}

fn receive_held(fixture: &Fixture<(u64, Held)>) -> (u64, Held) {
    fixture.items.recv_timeout(TEST_TIMEOUT).unwrap()
}

/// Whether each of `requests`, given as a target and a header line, is counted. All have the same key and body.
fn list_counted<const N: usize>(fixture: &Fixture<u64>, requests: [(&str, &str); N]) -> [bool; N] {
    requests.map(|(target, header)| fixture.collect_items(build_post(target, &[KEY, header], "1")) == [1])
}

fn sign(secret: &str, body: &str) -> String {
    let mac = Hmac::<sha2::Sha256>::new_from_slice(secret.as_bytes()).unwrap().chain_update(body);
    format!("X-Signature: {}", hex::encode(mac.finalize().into_bytes()))
}

in_both_modes! {
    fn same_request_three_times_counts_once_and_another_body_gets_422(mode) {
        for (reply_when, status) in [(ReplyWhen::Processed, 200), (ReplyWhen::Queued, 202)] {
            let fixture = start_job(mode.bind(), |listener| listener.json::<u64>("/").reply_when(reply_when));
            fixture.request(build_post("/", &[KEY], "[1, x]")).assert_status(400);
            let replayed =
                [(); 3].map(|()| is_replayed(fixture.request(build_post("/", &[KEY], "[1, 2]")).assert_status(status)));
            assert_eq!(replayed, [false, true, true]);
            fixture
                .request(build_post("/", &["idempotency-key: \"order-1\"", "Content-Encoding: gzip"], gzip("[1, 2]")))
                .assert_status(status);
            fixture.request(build_post("/", &[KEY], "[3]")).assert_status(422).assert_body_contains("another body");
            (0..2)
                .for_each(|_| drop(fixture.request(build_post("/", &["Idempotency-Key:"], "4")).assert_status(status)));
            fixture.job.drain(TEST_TIMEOUT).unwrap();
            assert_eq!(fixture.items.take(), [1, 2, 4, 4]);
        }
    }

    fn concurrent_duplicate_shares_the_outcome_and_total_failure_releases_the_key(mode) {
        let fixture = start_holding_job(mode.bind(), |listener| listener.json("/"));
        let mut client = fixture.connect();
        for (body, status) in [("1", 500), ("2", 200)] {
            let repeat = build_post("/", &[KEY], body);
            client.send([repeat.clone(), repeat, build_post("/", &[KEY], "7"), build_post("/", &[], "9")].concat());
            // The requests of one connection are admitted in order, so the duplicates are admitted before 9 arrives.
            let [(_, first), (marker, last)] = [(); 2].map(|()| receive_held(&fixture));
            assert_eq!(marker, 9);
            last.ack();
            if status == 200 {
                first.ack()
            } else {
                first.fail("no")
            }
            assert_eq!([(); 4].map(|()| client.read_response().status), [status, status, 422, 200]);
        }
    }

    fn retry_after_a_partial_failure_emits_only_the_failed_items(mode) {
        let fixture = start_holding_job(mode.bind(), |listener| listener.json("/"));
        let mut client = fixture.connect();
        for (expected, failing, status) in
            [(&[1, 2, 3, 4][..], &[2, 4][..], 500), (&[2, 4], &[4], 500), (&[4], &[], 200), (&[], &[], 200)]
        {
            client.send(build_post("/", &[KEY], "[1, 2, 3, 4]"));
            for &expected_item in expected {
                let (item, held) = receive_held(&fixture);
                assert_eq!(item, expected_item);
                if failing.contains(&item) { held.fail("no") } else { held.ack() }
            }
            client.read_response().assert_status(status);
        }
        assert_eq!(fixture.listener.stats().items_admitted, 7);
    }

    fn retry_after_a_504_does_not_emit_the_item_again(mode) {
        let limits = Limits { processing_time: SHORT_TIMEOUT, ..create_limits() };
        let fixture = start_holding_job(mode.bind().limits(limits), |listener| listener.json("/"));
        let mut client = fixture.connect();
        client.request(build_post("/", &[KEY], "1")).assert_status(504);
        client.send(build_post("/", &[KEY], "1"));
        receive_held(&fixture).1.ack();
        assert!(is_replayed(client.read_response().assert_status(200)));
        assert_eq!(fixture.listener.stats().items_admitted, 1);
    }

    fn abort_replies_to_waiting_duplicates(mode) {
        let fixture = start_holding_job(mode.bind(), |listener| listener.json("/"));
        let mut client = fixture.connect();
        client.send([build_post("/", &[KEY], "1"), build_post("/", &[KEY], "1"), build_post("/", &[], "9")].concat());
        let _held = [(); 2].map(|()| receive_held(&fixture));
        fixture.job.abort().unwrap_err();
        assert_eq!([(); 3].map(|()| client.read_response().status), [504; 3]);
    }
}

#[test]
fn key_is_scoped_by_the_credentials_of_its_sender() {
    let requests = [
        ("/", "Authorization: Bearer ann"),
        ("/", "Authorization: Bearer bob"),
        ("/?access_token=ann", "X-Attempt: 2"),
        ("/", "Authorization: Basic YW5uOg=="),
        ("/", "X-Attempt: 1"),
        ("/", "X-Attempt: 2"),
        ("/", "Authorization: Digest username=\"ann\", nonce=\"1\""),
    ];
    assert_eq!(
        list_counted(&Mode::Workers.start_numbers_job(), requests),
        [true, true, false, true, true, false, false]
    );
}

#[test]
fn fields_read_by_an_auth_rule_scope_the_key_unless_it_verifies_a_signature() {
    let api_key = Auth::custom(|request| request.header("x-api-key").map(drop).ok_or(Denied::unauthorized("no key")));
    let signature = Auth::custom(|request| {
        let is_signed = request.query("signature").is_some() && !request.body().is_empty();
        is_signed.then_some(()).ok_or(Denied::unauthorized("no signature"))
    });
    let fixture = start_numbers_job(Mode::Workers.bind().auth(api_key.and(signature)));
    let requests =
        [("/?signature=1", "X-Api-Key: ann"), ("/?signature=2", "X-Api-Key: ann"), ("/?signature=1", "X-Api-Key: bob")];
    assert_eq!(list_counted(&fixture, requests), [true, false, true]);
}

#[test]
fn each_hmac_secret_is_a_sender_and_its_signature_of_another_body_gets_422() {
    let auth = Auth::hmac_sha256("x-signature", "ann").or(Auth::hmac_sha256("x-signature", "bob"));
    let fixture = start_numbers_job(Mode::Workers.bind().auth(auth));
    let (ann, bob) = (sign("ann", "1"), sign("bob", "1"));
    assert_eq!(
        list_counted(&fixture, [("/", &ann), ("/", &bob), ("/", &ann), ("/", &bob)]),
        [true, true, false, false]
    );
    fixture.request(build_post("/", &[KEY, &sign("ann", "2")], "2")).assert_status(422);
}

#[test]
fn scope_function_replaces_the_credentials() {
    let get_tenant = |request: &Request<'_>| request.query("tenant").unwrap().into_owned();
    let fixture = start_job(Mode::Workers.bind(), |listener| listener.json("/").idempotency_scope(get_tenant));
    let (old_token, new_token) = ("Authorization: Bearer old", "Authorization: Bearer new");
    let requests = [("/?tenant=a", old_token), ("/?tenant=a", new_token), ("/?tenant=b", new_token)];
    assert_eq!(list_counted(&fixture, requests), [true, false, true]);
    fixture.request(build_post("/", &[KEY], "1")).assert_status(500).assert_body_contains("idempotency_scope");
}

#[test]
fn only_the_latest_keys_are_retained() {
    let (listener, topology, (items, collect)) =
        (HttpListener::bind(0).unwrap(), Topology::new("keys"), sink::collect());
    topology.spout("in", listener.json::<u64>("/")).sink("out", collect);
    let _job = topology.start(create_config().idempotency_keys(2)).unwrap();
    let mut client = Client::connect(listener.local_addr());
    for key in [1, 2, 3, 2, 3, 1] {
        client.request(build_post("/", &[&format!("Idempotency-Key: {key}")], key.to_string())).assert_status(200);
    }
    assert_eq!(items.take(), [1, 2, 3, 1]);
}
