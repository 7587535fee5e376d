//! Which requests consume the items that are held for the first client.

use std::io::{Read, Write};

use crate::clients::HttpClient;
use crate::fixture::{Fixture, bind, format_numbers, get_prefix, wait_until};

const NAVIGATION: &str = "Sec-Fetch-Site: cross-site\r\nSec-Fetch-Mode: navigate\r\nSec-Fetch-Dest: document\r\n";

fn start_with_held_items() -> Fixture {
    let fixture = Fixture::new(|items| items);
    fixture.publish_all(0..100);
    fixture
}

/// Publishes one more item first, so that a client which gets no held item fails without a timeout.
#[track_caller]
fn assert_next_client_starts_at(fixture: &Fixture, expected_start: usize, context: &str) {
    let mut client = fixture.open_sse("/items");
    fixture.publish("100").unwrap();
    assert_eq!(client.read_items(1), [expected_start.to_string()], "{context}");
    assert_eq!(client.read_items(100 - expected_start), format_numbers(expected_start + 1..101), "{context}");
    assert_eq!(fixture.stats().dropped, 0, "{context}");
}

#[test]
fn passive_request_reads_held_items_without_consuming_them() {
    for headers in [
        NAVIGATION,
        "Sec-Fetch-Site: none\r\nSec-Fetch-Mode: navigate\r\nSec-Fetch-Dest: document\r\n",
        "Sec-Fetch-Site: same-origin\r\nSec-Fetch-Mode: no-cors\r\nSec-Fetch-Dest: image\r\n",
        "Sec-Fetch-Site: none\r\nSec-Fetch-Dest: empty\r\nSec-Purpose: prefetch\r\n",
        "X-Moz: prefetch\r\n",
        "Accept: text/html,application/xhtml+xml,*/*;q=0.8\r\n",
        "Accept: image/avif,image/webp,*/*\r\n",
        "Accept: */*\r\nReferer: http://other.example/page\r\n",
        "Accept: text/event-stream\r\nUser-Agent: Mozilla/5.0\r\n",
    ] {
        let fixture = start_with_held_items();
        let mut passive_client = fixture.request("GET /items", headers);
        assert_eq!(passive_client.read_items(100), format_numbers(0..100), "{headers}");
        fixture.disconnect(passive_client);
        assert_next_client_starts_at(&fixture, 0, headers);
    }
}

#[test]
fn feed_client_consumes_held_items() {
    for headers in [
        "Accept: */*\r\nUser-Agent: curl/8.0\r\n",
        "Sec-Fetch-Site: same-origin\r\nSec-Fetch-Mode: cors\r\nSec-Fetch-Dest: empty\r\nUser-Agent: Mozilla/5.0\r\n",
        "Accept: text/event-stream\r\nUser-Agent: Mozilla/5.0\r\nReferer: http://sink.test/page?a=b\r\n",
        "User-Agent: Mozilla/5.0\r\nOrigin: http://sink.test\r\n",
    ] {
        let fixture = start_with_held_items();
        let mut client = fixture.request("GET /items", headers);
        assert_eq!(client.read_items(100), format_numbers(0..100), "{headers}");
        fixture.disconnect(client);
        assert_next_client_starts_at(&fixture, 100, headers);
    }
}

#[test]
fn items_stay_held_while_a_passive_client_is_connected() {
    let sink = bind().origins(spoutline::net::Origins::any());
    let fixture = Fixture::on(sink, |sink| sink.display("/items").topic(get_prefix));
    fixture.publish_all(["a:0", "b:0"]);
    let mut navigation = fixture.request("GET /items?from=now", NAVIGATION);
    let mut image = fixture.request("GET /items?topic=a", "Sec-Fetch-Site: cross-site\r\nSec-Fetch-Dest: image\r\n");
    fixture.publish_all(["a:1", "b:1"]);
    assert_eq!([navigation.read_items(2), image.read_items(2)], [["a:1", "b:1"], ["a:0", "a:1"]]);
    assert_eq!(fixture.open_websocket("/items?topic=*").read_items(4), ["a:0", "b:0", "a:1", "b:1"]);
}

#[test]
fn head_and_options_consume_nothing() {
    let fixture = start_with_held_items();
    assert_eq!([fixture.request("HEAD /items", "").status, fixture.request("OPTIONS /items", "").status], [200, 204]);
    assert_next_client_starts_at(&fixture, 0, "HEAD and OPTIONS");
}

#[test]
fn client_that_disconnects_without_reading_the_items_consumes_nothing() {
    let upgrade = "Connection: Upgrade\r\nUpgrade: websocket\r\nSec-WebSocket-Version: 13\r\n\
                   Sec-WebSocket-Key: dGhlIHNhbXBsZSBub25jZQ==\r\n";
    for (headers, reads_head, awaits_items) in
        [("", false, false), ("", true, false), ("", true, true), (upgrade, true, false), (upgrade, true, true)]
    {
        let fixture = start_with_held_items();
        let mut socket = fixture.connect();
        socket.write_all(format!("GET /items HTTP/1.1\r\nHost: sink.test\r\n{headers}\r\n").as_bytes()).unwrap();
        let mut head = Vec::new();
        while reads_head && !head.ends_with(b"\r\n\r\n") {
            let mut byte = [0];
            socket.read_exact(&mut byte).unwrap();
            head.extend(byte);
        }
        wait_until("the items have arrived", || !awaits_items || socket.peek(&mut [0; 300]).unwrap() == 300);
        drop(socket);
        wait_until("the request was handled", || fixture.stats().connections + fixture.sink.stats().rejected == 1);
        fixture.disconnect(());
        assert_next_client_starts_at(&fixture, 0, &format!("{headers} {reads_head} {awaits_items}"));
    }
}

#[test]
fn disconnect_holds_again_only_what_no_client_received() {
    let fixture = Fixture::new(|items| items.topic(get_prefix));
    fixture.publish_all(["a:0", "b:0"]);
    let mut client = fixture.open_sse("/items?topic=a");
    assert_eq!(client.read_items(1), ["a:0"]);
    fixture.disconnect(client);
    fixture.publish("a:1").unwrap();

    let mut socket = fixture.connect();
    socket.write_all(b"GET /items HTTP/1.0\r\n\r\n").unwrap();
    socket.peek(&mut [0]).unwrap();
    fixture.disconnect(socket);
    assert_eq!(fixture.open_sse("/items?topic=a").read_items(1), ["a:1"]);
    assert_eq!(HttpClient::request(fixture.connect(), "GET /items?topic=b", "").unwrap().read_items(1), ["b:0"]);
}
