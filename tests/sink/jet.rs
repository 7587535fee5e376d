//! The scenarios that Hazelcast Jet's connector is tested with, for each protocol. Those with TLS are in `tls`.

use spoutline::sink::http::{Endpoint, HttpSink};

use crate::fixture::{Fixture, bind, format_numbers};

/// Publishes `before` items, connects, publishes `after` more, and returns all that the client got by the end.
fn run_scenario(fixture: Fixture, path: &str, websocket: bool, before: usize, after: usize) -> Vec<String> {
    fixture.publish_all(0..before);
    let rest: Box<dyn FnOnce() -> Vec<String> + Send> = if websocket {
        let mut client = fixture.open_websocket(path);
        Box::new(move || client.read_until_close().0)
    } else {
        let mut client = fixture.open_sse(path);
        Box::new(move || client.read_until_notice().0)
    };
    let reader = std::thread::spawn(rest);
    fixture.publish_all(before..before + after);
    fixture.drain();
    reader.join().unwrap()
}

fn assert_both_protocols(
    configure: fn(Endpoint<String>) -> Endpoint<String>,
    before: usize,
    after: usize,
    expected: &[String],
) {
    for websocket in [true, false] {
        assert_eq!(run_scenario(Fixture::new(configure), "/items", websocket, before, after), expected);
    }
}

#[test]
fn items_published_before_the_first_client_are_delivered() {
    assert_both_protocols(|items| items.backlog(100), 10, 0, &format_numbers(0..10));
}

#[test]
fn held_items_come_before_live_ones() {
    assert_both_protocols(|items| items.backlog(100), 10, 10, &format_numbers(0..20));
}

#[test]
fn with_holding_off_only_live_items_arrive() {
    assert_both_protocols(|items| items.hold_for_first_client(false), 10, 10, &format_numbers(10..20));
}

#[test]
fn full_backlog_drops_the_oldest() {
    assert_both_protocols(|items| items.backlog(5), 10, 10, &format_numbers(5..20));
}

#[test]
fn url_contains_the_port_and_the_path() {
    for websocket in [true, false] {
        let fixture = Fixture::on(HttpSink::bind("localhost:0").unwrap(), |sink| {
            let (users, port) = (sink.display("/user"), sink.local_addr().port());
            assert_eq!(users.websocket_url(), format!("ws://127.0.0.1:{port}/user"));
            assert_eq!(users.sse_url(), format!("http://127.0.0.1:{port}/user"));
            users
        });
        assert_eq!(run_scenario(fixture, "/user", websocket, 0, 10), format_numbers(0..10));
    }
}

#[test]
fn custom_formatter_produces_the_text() {
    for websocket in [true, false] {
        let fixture = Fixture::on(bind(), |sink| sink.text("/", |n: &String| format!("item {n}").to_uppercase()));
        assert_eq!(run_scenario(fixture, "/", websocket, 1, 1), ["ITEM 0", "ITEM 1"]);
    }
}
