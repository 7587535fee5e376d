//! How rules establish a principal and pass it on, and which `Origin` values mean a browser.

use std::time::{Duration, SystemTime};

use spoutline::net::{Auth, Denied, Principal};
use spoutline::{HttpSink, Topology, spout};

use crate::client::{Client, build_post};
use crate::support::*;

fn create_token_rules() -> Auth {
    Auth::bearer("a").named("alice").or(Auth::bearer("b").named("bob")).or(Auth::bearer("anonymous"))
}

#[test]
fn route_rule_sees_the_principal_of_the_rule_that_passed() {
    let fixture = Fixture::start(create_token_rules());
    assert_eq!(fixture.authenticate("a"), Some(Principal::new("alice")));
    assert_eq!(fixture.authenticate("b"), Some(Principal::new("bob")));
    assert_eq!(fixture.authenticate("anonymous"), None);
    fixture.assert_unauthorized("c", "the bearer token is wrong");
    let head = "POST / HTTP/1.1\r\nHost: test\r\nExpect: 100-continue\r\nContent-Length: 999\r\n\r\n";
    fixture.request(head).assert_status(401);
}

#[test]
fn principal_of_a_failed_alternative_is_discarded() {
    let failing = Auth::bearer("a").named("admin").and(Auth::custom(|_| Err(Denied::forbidden("never"))));
    assert_eq!(Fixture::start(failing.or(Auth::bearer("a"))).authenticate("a"), None);
}

#[test]
fn optional_credential_still_gives_a_principal() {
    let fixture = Fixture::start(create_token_rules().or(Auth::default()));
    assert_eq!(fixture.authenticate("a"), Some(Principal::new("alice")));
    assert_eq!(fixture.authenticate("c"), None);
}

#[test]
fn later_principal_replaces_the_earlier_and_keeps_the_first_expiry() {
    let build_time = |hours: u64| SystemTime::UNIX_EPOCH + Duration::from_secs((1_000_000 + hours) * 3600);
    for (first_hours, second_hours) in [(1, None), (1, Some(2)), (2, Some(1))] {
        let user = Auth::identify(move |_| Ok(Principal::new("alice").with_expiry(build_time(first_hours))));
        let tenant = Auth::identify(move |request| {
            let tenant = Principal::new(format!("tenant of {}", request.principal().unwrap().name()));
            Ok(second_hours.map(build_time).into_iter().fold(tenant, Principal::with_expiry))
        });
        let expected = Principal::new("tenant of alice").with_expiry(build_time(1));
        assert_eq!(Fixture::start(user.and(tenant)).authenticate(""), Some(expected));
    }
}

#[test]
fn hook_error_sets_the_status() {
    let fixture = Fixture::start(Auth::identify(|request| match request.body() {
        b"invalid" => Err(Denied::bad_request("no tenant")),
        b"early" => Err(Denied::unavailable("sessions are loading")),
        _ => panic!("in the hook"),
    }));
    fixture.request(build_post("/", &[], "invalid")).assert_status(400).assert_body_contains("no tenant");
    assert_eq!(fixture.request(build_post("/", &[], "early")).assert_status(503).header("retry-after"), Some("1"));
    fixture.request(build_post("/", &[], "other")).assert_status(500);
}

#[test]
fn topic_rule_sees_the_principal() {
    let own_topic = Auth::custom(|request| match request.topic() {
        Some(topic) if Some(topic) != request.principal().map(Principal::name) => Err(Denied::forbidden("private")),
        _ => Ok(()),
    });
    let feeds = HttpSink::bind(0).unwrap().auth(create_token_rules()).auth(own_topic);
    let (topology, (_input, items)) = (Topology::new("test"), spout::input::<String>(1));
    topology.spout("in", items).sink("feed", feeds.json("/feed").topic(|item: &String| item.clone()));
    let _job = start_job(topology);
    for (query, status) in
        [("alice&access_token=a", 200), ("alice&access_token=b", 403), ("alice&topic=bob&access_token=a", 403)]
    {
        let mut client = Client::connect(feeds.local_addr());
        client.send(format!("GET /feed?topic={query} HTTP/1.1\r\nHost: test\r\n\r\n"));
        client.try_read_head().unwrap().assert_status(status);
    }
}

#[test]
fn origin_that_no_browser_sends_is_ignored() {
    let fixture = Fixture::start(Auth::default());
    for value in ["python-sample", "sensor 7, hall B", "example.com", "gs://bucket/object"] {
        let origin = format!("origin: {value}");
        let response = fixture.request(build_post("/", &[&origin], "item")).assert_status(200);
        assert_eq!(response.header("access-control-allow-origin"), None);
        fixture.request(build_post("/", &[&origin, "Sec-Fetch-Site: cross-site"], "item")).assert_status(403);
    }
    for value in ["null", "https://other.test", "chrome-extension://abc", "file://", "null, https://other.test"] {
        fixture.request(build_post("/", &[&format!("Origin: {value}")], "item")).assert_status(403);
    }
}
