//! Principals on streams: private topics, expiry and disconnection.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use serde_json::{Value, json};
use spoutline::net::{Auth, Denied, Principal};
use spoutline::sink::http::Received;
use spoutline::{HttpSink, Topology, sink, spout};

use crate::clients::{WebSocketClient, connect};
use crate::fixture::{Fixture, bind, create_config, get_prefix};

/// Binds a sink at which `?name=` is the principal, which expires `?lifetime=` milliseconds after the request.
fn bind_with_identity() -> HttpSink {
    bind().auth(Auth::identify(|request| {
        let principal = Principal::new(request.query("name").ok_or(Denied::unauthorized("no name"))?);
        Ok(match request.query("lifetime") {
            Some(millis) => principal.with_expiry(SystemTime::now() + Duration::from_millis(millis.parse().unwrap())),
            None => principal,
        })
    }))
}

fn get_epoch_millis() -> u128 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_millis()
}

#[test]
fn private_topic_is_the_name_of_the_principal_and_no_other() {
    let fixture = Fixture::on(bind_with_identity(), |sink| {
        sink.display("/items").topic(get_prefix).private_topics(true).allow_wildcard()
    });
    fixture.publish_all(["b:0", "a:0"]);
    let (mut sse, mut plain) = (fixture.open_sse("/items?name=a"), fixture.open_websocket("/items?name=b"));
    let mut named = fixture.open_sse("/items?name=a&topic=a&from=backlog");
    fixture.publish_all(["a:1", "c:1", "b:1"]);
    assert_eq!([sse.read_items(2), named.read_items(2)], [["a:0", "a:1"]; 2]);
    assert_eq!(plain.read_items(2), ["b:0", "b:1"]);

    for query in ["name=a&topic=b", "name=a&topic=a&topic=b", "name=a&topic=*", "name=*", "name=*&topic=*", "name="] {
        assert_eq!(fixture.request(&format!("GET /items?{query}"), "").status, 403, "{query}");
    }
    for topic in ["b", "*"] {
        let mut client = fixture.open_envelope("name=a");
        client.send(&json!({ "subscribe": topic }).to_string());
        assert_eq!(client.read_json()["notice"], "refused");
    }
}

#[test]
fn private_topics_need_a_principal_and_topics() {
    let fixture = Fixture::new(|items| items.topic(get_prefix).private_topics(true));
    assert_eq!(["GET /items", "GET /items?topic=a"].map(|line| fixture.request(line, "").status), [403; 2]);

    let (topology, (_input, spout)) = (Topology::new("test"), spout::input::<String>(1));
    topology.spout("input", spout).sink("feed", bind_with_identity().display("/items").private_topics(true));
    let error = topology.start(create_config()).unwrap_err().to_string();
    assert!(error.contains("`private_topics` but no topics"), "{error}");
}

#[test]
fn topic_in_the_path_is_the_topic_of_the_client() {
    let fixture = Fixture::on(bind(), |sink| sink.display("/rooms/{topic}").topic(get_prefix));
    let (mut sse, mut plain) = (fixture.open_sse("/rooms/a%20b"), fixture.open_websocket("/rooms/c"));
    fixture.publish_all(["c:1", "a b:2", "c:3"]);
    assert_eq!(sse.read_items(1), ["a b:2"]);
    assert_eq!(plain.read_items(2), ["c:1", "c:3"]);
    for target in ["/rooms/c?topic=d".to_owned(), format!("/rooms/{}", "x".repeat(2000))] {
        assert_eq!(fixture.request(&format!("GET {target}"), "").status, 400);
    }
}

#[test]
fn topic_rules_and_incoming_messages_see_the_principal() {
    let feed = bind_with_identity().auth(Auth::custom(|request| match (request.topic(), request.principal()) {
        (Some(topic), Some(principal)) if topic.starts_with(principal.name()) => Ok(()),
        (Some(_), _) => Err(Denied::forbidden("private")),
        (None, _) => Ok(()),
    }));
    let (topology, (_input, spout)) = (Topology::new("test"), spout::input::<String>(1));
    let (messages, collect) = sink::collect::<Received>();
    topology.spout("input", spout).sink("feed", feed.display("/items").topic(get_prefix));
    topology.spout("incoming", feed.incoming("/items")).sink("collect", collect);
    let _job = topology.start(create_config()).unwrap();

    let open = |query: &str| WebSocketClient::open(connect(feed.local_addr()), &format!("/items?envelope&{query}"));
    assert!(open("name=a&topic=b1").err().unwrap().contains("403"));
    let mut client = open("name=a&topic=a1").unwrap();
    client.read_json();
    for (topic, notice) in [("a2", "subscribed"), ("b2", "refused")] {
        client.send(&json!({ "subscribe": topic }).to_string());
        assert_eq!(client.read_json()["notice"], notice);
    }
    client.send("hello");
    let received = messages.recv_timeout(crate::clients::TIMEOUT).unwrap();
    assert_eq!(received.request.view().principal().map(Principal::name), Some("a"));
}

#[test]
fn idle_stream_closes_when_its_credential_expires_and_resumes_with_a_new_one() {
    let fixture: Fixture = Fixture::on(bind_with_identity(), |sink| sink.display("/items"));
    let mut lasting = fixture.open_sse("/items?name=a");
    let until = get_epoch_millis() + 1000;
    let target = "/items?name=a&lifetime=1000";
    let (mut sse, mut plain) = (fixture.open_sse(target), fixture.open_websocket(target));

    let notice = sse.read_event().unwrap();
    assert!(get_epoch_millis() + 1 >= until);
    let expected = json!({ "notice": "cutoff", "code": 4003, "reason": "the credential has expired" });
    assert_eq!((notice.name.as_str(), serde_json::from_str::<Value>(&notice.data).unwrap()), ("cutoff", expected));
    assert_eq!(sse.read_event(), None);
    assert_eq!(plain.read_until_close(), (vec![], 4003, "cutoff: the credential has expired".into()));

    fixture.publish("1").unwrap();
    assert_eq!(lasting.read_items(1), ["1"]);
    assert_eq!(fixture.resume("/items?name=a&lifetime=0", &sse.last_id).status, 401);
    assert_eq!(fixture.resume("/items?name=a", &sse.last_id).read_items(1), ["1"]);
}

#[test]
fn busy_stream_gets_no_item_that_was_published_after_the_expiry() {
    let fixture: Fixture = Fixture::on(bind_with_identity(), |sink| sink.display("/items"));
    let mut client = fixture.open_sse("/items?name=a&lifetime=1000");
    let until = get_epoch_millis() + 1001;
    while get_epoch_millis() < until + 20 {
        fixture.publish(get_epoch_millis().to_string()).unwrap();
    }
    let (items, notice) = client.read_until_notice();
    assert_eq!(notice.name, "cutoff");
    assert!(items.iter().all(|at| at.parse::<u128>().unwrap() < until), "{:?} is not before {until}", items.last());
}

#[test]
fn disconnect_closes_every_stream_of_one_principal() {
    let fixture: Fixture = Fixture::on(bind_with_identity(), |sink| sink.display("/items"));
    let (mut sse, mut plain) = (fixture.open_sse("/items?name=a"), fixture.open_websocket("/items?name=a"));
    let (mut idle, mut other) = (fixture.open_envelope("name=idle"), fixture.open_sse("/items?name=b"));
    fixture.sink.disconnect("idle");
    assert_eq!(idle.read_json()["code"], 4004);

    fixture.sink.disconnect("a");
    fixture.publish("1").unwrap();
    let (items, notice) = sse.read_until_notice();
    assert!(items.is_empty() && notice.name == "cutoff" && notice.data.contains("4004"), "{items:?} {notice:?}");
    let (items, code, _) = plain.read_until_close();
    assert_eq!((items.len(), code), (0, 4004));
    assert_eq!(other.read_items(1), ["1"]);
    assert_eq!(fixture.resume("/items?name=a", &sse.last_id).read_items(1), ["1"]);
}
