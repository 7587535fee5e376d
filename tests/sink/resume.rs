//! The start position of a client's stream.

use serde_json::{Value, json};

use crate::fixture::{Fixture, format_numbers, get_prefix};

#[test]
fn last_event_id_resumes_exactly_and_overrides_the_query() {
    let fixture = Fixture::new(|items| items);
    let mut client = fixture.open_sse("/items");
    fixture.publish_all(0..10);
    client.read_items(1);
    let older = client.last_id.clone();
    client.read_items(3);
    let mut resumed = fixture.resume(&format!("/items?after={older}"), &client.last_id);
    fixture.publish_all(10..12);
    assert_eq!(resumed.read_items(8), format_numbers(4..12));
    assert_eq!(fixture.open_sse(&format!("/items?after={older}")).read_items(11), format_numbers(1..12));
}

#[test]
fn polyfill_parameter_resumes_and_ranks_between_the_header_and_after() {
    let fixture = Fixture::new(|items| items);
    let mut client = fixture.open_sse("/items");
    fixture.publish_all(1..=7);
    let [first, second, third] = [(); 3].map(|()| {
        client.read_items(1);
        client.last_id.clone()
    });
    for name in ["lastEventId", "lastEventID", "last_event_id", "Last-Event-ID", "evs_last_event_id"] {
        let target = format!("/items?{name}={second}&after={first}");
        assert_eq!(fixture.open_sse(&target).read_items(5), format_numbers(3..8), "{name}");
        assert_eq!(fixture.resume(&target, &third).read_items(4), format_numbers(4..8), "{name}");
    }
    assert_eq!(fixture.open_websocket(&format!("/items?after={first}&lastEventId=")).read_items(1), ["2"]);
}

#[test]
fn client_that_had_no_item_yet_can_resume() {
    let fixture = Fixture::new(|items| items.hold_for_first_client(false));
    let mut client = fixture.open_sse("/items");
    assert_eq!(client.read_block(), Some(None));
    let id = client.last_id.clone();
    fixture.disconnect(client);
    fixture.publish_all(0..3);
    assert_eq!(fixture.resume("/items", &id).read_items(3), format_numbers(0..3));
}

#[test]
fn envelope_resumes_a_websocket() {
    let fixture = Fixture::new(|items| items);
    let mut client = fixture.open_envelope("");
    fixture.publish_all(0..3);
    let id = client.read_json()["id"].as_str().unwrap().to_owned();
    let mut resumed = fixture.open_websocket(&format!("/items?envelope&after={id}"));
    assert_eq!([&resumed.read_json()["data"], &resumed.read_json()["data"]], ["1", "2"]);
}

#[test]
fn gap_notice_comes_first_on_every_protocol() {
    let fixture = Fixture::new(|items| items.backlog(5));
    let mut client = fixture.open_sse("/items");
    fixture.publish("0").unwrap();
    client.read_items(1);
    let id = client.last_id.clone();
    fixture.disconnect(client);
    fixture.publish_all(1..8);

    let (items, code, reason) = fixture.open_websocket(&format!("/items?after={id}")).read_until_close();
    assert!(items.is_empty() && code == 4001 && reason.starts_with("gap"), "{code} {reason}");
    let notice = fixture.open_websocket(&format!("/items?envelope&after={id}")).read_json();
    assert_eq!([&notice["notice"], &notice["missed"]], [&json!("gap"), &json!(2)]);
    let mut resumed = fixture.resume("/items", &id);
    let notice = resumed.read_event().unwrap();
    assert_eq!(notice.name, "gap");
    assert_eq!(serde_json::from_str::<Value>(&notice.data).unwrap()["missed"], 2);
    assert_eq!(resumed.read_items(5), format_numbers(3..8));
    assert_eq!((fixture.stats().gaps, fixture.stats().dropped), (3, 2));
}

#[test]
fn invalid_future_or_stale_id_gets_a_reset_and_then_live_items() {
    let first_id = |fixture: &Fixture| {
        let mut client = fixture.open_sse("/items");
        fixture.publish("old").unwrap();
        client.read_items(1);
        client.last_id
    };
    let (earlier, fixture) = (Fixture::new(|items| items), Fixture::new(|items| items));
    for id in [
        "garbage",
        "7",
        "-",
        "é",
        "abcdeé1",
        "3061540971-0",
        &format!("{}000", first_id(&fixture)),
        &first_id(&earlier),
    ] {
        let mut client = fixture.resume("/items", id);
        assert_eq!(client.read_event().unwrap().name, "reset", "{id}");
        fixture.publish("live").unwrap();
        assert_eq!(client.read_items(1), ["live"]);
    }
    assert_eq!(fixture.open_websocket("/items?after=garbage").read_until_close().1, 4002);
    assert_eq!(fixture.stats().resets, 9);
}

#[test]
fn only_the_first_client_gets_held_items_unless_others_ask_for_the_backlog() {
    let fixture = Fixture::new(|items| items.backlog(5));
    fixture.publish_all(0..8);
    let (mut first, mut second) = (fixture.open_websocket("/items"), fixture.open_sse("/items"));
    let (mut whole, mut now) = (fixture.open_websocket("/items?from=backlog"), fixture.open_sse("/items?FROM=Now"));
    fixture.publish("8").unwrap();
    assert_eq!([first.read_items(6), whole.read_items(6)], [format_numbers(3..9), format_numbers(3..9)]);
    assert_eq!([second.read_items(1), now.read_items(1)], [["8"], ["8"]]);
    assert_eq!(fixture.stats().dropped, 3);

    fixture.disconnect((first, second, whole, now));
    fixture.publish("9").unwrap();
    assert_eq!(fixture.open_sse("/items").read_items(1), ["9"]);
}

#[test]
fn from_latest_gets_the_latest_of_each_key_and_then_live_items() {
    for backlog in [0, 5, 1000] {
        let fixture = Fixture::new(|items| items.backlog(backlog).key(get_prefix));
        fixture.publish("A:0").unwrap();
        fixture.publish_all((0..50).flat_map(|n| [format!("B:{n}"), format!("C:{n}")]));
        let (mut sse, mut plain) =
            (fixture.open_sse("/items?from=latest"), fixture.open_websocket("/items?from=latest"));
        assert_eq!([sse.read_items(3), plain.read_items(3)], [["A:0", "B:49", "C:49"]; 2]);
        fixture.publish_all(["A:1", "A:2"]);
        assert_eq!([sse.read_items(2), plain.read_items(2)], [["A:1", "A:2"]; 2]);
    }
}

#[test]
fn retained_items_are_bounded_and_discarded_keys_cause_a_gap_notice() {
    let fixture = Fixture::new(|items| items.backlog(2).key(get_prefix).keep_latest(3, 1 << 20));
    fixture.publish_all(0..100);
    let mut client = fixture.open_sse("/items?from=latest");
    assert_eq!(client.read_event().unwrap().name, "gap");
    assert_eq!(client.read_items(5), format_numbers(95..100));
    assert_eq!(fixture.stats().keys_forgotten, 95);
}
