//! The encoding of items for each protocol.

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed, TestRunner};
use serde_json::json;
use serde_json::value::RawValue;
use tungstenite::Message;

use crate::clients::Event;
use crate::fixture::{Fixture, bind, get_prefix};

#[test]
fn any_text_round_trips_without_field_injection() {
    let fixture = Fixture::new(|items| items);
    let clients = std::cell::RefCell::new((
        fixture.open_sse("/items"),
        fixture.open_websocket("/items"),
        fixture.open_envelope(""),
    ));
    let piece = prop_oneof!["[\r\n :\"\\\\\0\u{feff}\u{2028}]{1,3}", "(data|id|event|retry): ?", ".{0,40}"];
    let texts = prop::collection::vec(piece, 0..8).prop_map(|pieces| pieces.concat());
    let config = Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, cases: 500, ..Config::default() };
    let outcome = TestRunner::new(config).run(&texts, |text| {
        let (sse, plain, envelope) = &mut *clients.borrow_mut();
        fixture.publish(&text).unwrap();
        // An event stream has only one kind of line break.
        prop_assert_eq!(sse.read_items(1), [text.replace("\r\n", "\n").replace('\r', "\n")]);
        prop_assert_eq!(plain.read_items(1), [text.clone()]);
        prop_assert_eq!(envelope.read_json(), json!({ "id": sse.last_id, "data": text }));
        Ok(())
    });
    outcome.unwrap();
}

#[test]
fn raw_json_keeps_its_line_breaks_and_digits() {
    let fixture: Fixture<Box<RawValue>> = Fixture::on(bind(), |sink| sink.json("/items"));
    let (mut sse, mut plain, mut envelope) =
        (fixture.open_sse("/items"), fixture.open_websocket("/items"), fixture.open_envelope(""));
    let pretty = "{\n\n  \"n\": 1.50\n}";
    fixture.publish(RawValue::from_string(pretty.into()).unwrap()).unwrap();
    assert_eq!(sse.read_items(1), [pretty]);
    assert_eq!(plain.read_items(1), [pretty]);
    assert_eq!(envelope.read_json()["data"], json!({ "n": 1.5 }));
}

#[test]
fn bytes_go_as_binary_messages_or_as_base64() {
    let fixture: Fixture<Vec<u8>> = Fixture::on(bind(), |sink| sink.binary("/items", Vec::clone));
    let (mut sse, mut plain, mut envelope) =
        (fixture.open_sse("/items"), fixture.open_websocket("/items"), fixture.open_envelope(""));
    fixture.publish([0xff, 0, b'\n']).unwrap();
    assert_eq!(plain.read_message(), Message::binary(vec![0xff, 0, b'\n']));
    assert_eq!(sse.read_items(1), ["/wAK"]);
    assert_eq!(envelope.read_json()["base64"], "/wAK");
}

#[test]
fn events_are_named_and_an_invalid_name_fails_its_tuple() {
    let fixture = Fixture::new(|items| items.event(get_prefix));
    let (mut sse, mut envelope) = (fixture.open_sse("/items"), fixture.open_envelope(""));
    for (item, cause) in [("a\ndata", "line break"), ("gap", "is reserved"), (&"x".repeat(2000), "over 1024 bytes")] {
        let failure = fixture.publish(item).unwrap_err().to_string();
        assert!(failure.contains(cause), "{failure}");
    }
    fixture.publish_all(["tick:1", ":2"]);
    assert_eq!(sse.read_event(), Some(Event { name: "tick".into(), data: "tick:1".into() }));
    assert_eq!(sse.read_items(1), [":2"]);
    assert_eq!(envelope.read_json()["event"], "tick");
}

#[test]
fn serialization_error_fails_only_its_item() {
    type Map = std::collections::BTreeMap<(u8, u8), u8>;
    let fixture: Fixture<Map> = Fixture::on(bind(), |sink| sink.json("/items"));
    let mut client = fixture.open_websocket("/items");
    assert!(fixture.publish([((1, 2), 3)]).unwrap_err().to_string().contains("key must be a string"));
    fixture.publish([]).unwrap();
    assert_eq!(client.read_items(1), ["{}"]);
}

#[test]
fn item_larger_than_the_backlog_is_delivered_and_one_over_the_limit_fails() {
    let fixture = Fixture::new(|items| items.backlog_bytes(4096).max_item(300_000));
    let huge = "x".repeat(300_000);
    fixture.publish(&huge).unwrap();
    let mut client = fixture.open_sse("/items");
    assert!(fixture.publish(format!("{huge}x")).unwrap_err().to_string().contains("raise `max_item`"));
    assert_eq!(client.read_items(1), [huge]);
    fixture.publish("after").unwrap();
    assert_eq!(client.read_items(1), ["after"]);
    assert!(fixture.stats().backlog_bytes <= 4096);
}
