//! Topic subscriptions and their authorization.

use serde_json::json;
use spoutline::net::{Auth, Denied};

use crate::fixture::{Fixture, bind, get_prefix};

#[test]
fn clients_choose_topics_by_url() {
    let fixture = Fixture::new(|items| items.topic(get_prefix));
    let (mut one, mut two) =
        (fixture.open_websocket("/items?topic=a"), fixture.open_sse("/items?topic=a&topic=%C3%A9+b&topic=a"));
    let (mut every, mut unnamed) = (fixture.open_websocket("/items?topic=*"), fixture.open_sse("/items"));
    let items = ["a:1", "é b:2", "c:3", "a:4"];
    fixture.publish_all(items);
    assert_eq!(one.read_items(2), ["a:1", "a:4"]);
    assert_eq!(two.read_items(3), ["a:1", "é b:2", "a:4"]);
    assert_eq!([every.read_items(4), unnamed.read_items(4)], [items; 2]);
}

#[test]
fn websocket_subscribes_and_unsubscribes_while_open() {
    let fixture = Fixture::new(|items| items.topic(get_prefix));
    let mut client = fixture.open_envelope("");
    fixture.publish_all(["a:held", "c:held"]);
    client.send(r#"{"subscribe": ["a", "b"]}"#);
    assert_eq!(client.read_json(), json!({ "notice": "subscribed", "topics": ["a", "b"] }));
    assert_eq!(client.read_json()["data"], "a:held");
    client.send(r#"{"unsubscribe": "a"}"#);
    assert_eq!(client.read_json()["notice"], "unsubscribed");
    fixture.publish_all(["a:1", "b:2"]);
    let item = client.read_json();
    assert_eq!([&item["topic"], &item["data"]], ["b", "b:2"]);

    client.send(r#"{"subscribe": 5}"#);
    assert_eq!(client.read_json()["reason"], "topics must be a string or an array of strings");
    client.send(&json!({ "subscribe": (0..1024).map(|n| n.to_string()).collect::<Vec<_>>() }).to_string());
    assert_eq!(client.read_json()["reason"], "a client may have at most 1024 topics");
}

#[test]
fn eviction_of_other_topics_is_not_a_gap() {
    let fixture = Fixture::new(|items| items.topic(get_prefix).backlog(3));
    let mut client = fixture.open_sse("/items?topic=quiet");
    fixture.publish("quiet:1").unwrap();
    client.read_items(1);
    let id = client.last_id.clone();
    fixture.disconnect(client);
    fixture.publish_all((0..20).map(|n| format!("busy:{n}")).chain(["quiet:2".into()]));
    assert_eq!(fixture.resume("/items?topic=quiet", &id).read_items(1), ["quiet:2"]);
    assert_eq!(fixture.resume("/items?topic=busy", &id).read_event().unwrap().name, "gap");
}

#[test]
fn hook_authorizes_each_topic_and_the_wildcard_does_not_bypass_it() {
    let auth = Auth::custom(|request| match request.topic() {
        Some("payroll") if request.query("role").as_deref() != Some("boss") => Err(Denied::forbidden("private")),
        _ => Ok(()),
    });
    let fixture = Fixture::on(bind().auth(auth.clone()), |sink| sink.display("/items").topic(get_prefix));
    for (query, status) in [("topic=a&topic=payroll", 403), ("topic=*", 403), ("", 403), ("topic=a", 200)] {
        assert_eq!(fixture.request(&format!("GET /items?{query}"), "").status, status, "{query}");
    }
    for (query, topic, notice) in
        [("", "payroll", "refused"), ("", "*", "refused"), ("role=boss", "payroll", "subscribed")]
    {
        let mut client = fixture.open_envelope(query);
        client.send(&json!({ "subscribe": topic }).to_string());
        assert_eq!(client.read_json()["notice"], notice);
    }
    let mut plain = fixture.open_websocket("/items");
    plain.send(r#"{"subscribe":"payroll"}"#);
    assert_eq!(plain.read_until_close(), (vec![], 1008, "refused: private".into()));

    let open = Fixture::on(bind().auth(auth), |sink| sink.display("/items").topic(get_prefix).allow_wildcard());
    assert_eq!(open.request("GET /items?topic=*", "").status, 200);
}
