//! Requests other than a plain subscription: pages, rejections and limits.

use std::io::{Read, Write};
use std::sync::atomic::{AtomicU16, Ordering};
use std::time::Duration;

use spoutline::net::{Auth, Origins};
use spoutline::sink::http::Page;

use crate::clients::{WebSocketClient, connect};
use crate::fixture::{Fixture, bind, get_prefix, wait_until};

#[test]
fn any_get_is_an_event_stream_with_proxy_buffering_disabled() {
    let fixture = Fixture::new(|items| items);
    for (target, headers) in
        [("/items", "Accept: text/html\r\n"), ("/items/?x=1", "Connection: Upgrade\r\nUpgrade: h2c\r\n")]
    {
        let mut client = fixture.request(&format!("GET {target}"), headers);
        assert_eq!(client.header("content-type"), Some("text/event-stream; charset=utf-8"));
        assert_eq!(client.header("x-accel-buffering"), Some("no"));
        assert!(client.header("cache-control").unwrap().contains("no-transform"));
        fixture.publish("1").unwrap();
        assert_eq!(client.read_items(1), ["1"]);
    }
}

#[test]
fn rejection_names_its_cause_and_consumes_no_held_item() {
    let fixture = Fixture::new(|items| items);
    fixture.publish("held").unwrap();
    let upgrade = "Connection: Upgrade\r\nUpgrade: websocket\r\nSec-WebSocket-Version: 13\r\nSec-WebSocket-Key: x\r\n";
    for (line, headers, status, cause) in [
        ("GET /itemsx", "", 404, "nothing is served"),
        ("POST /items", "", 405, "use GET"),
        ("GET /items?from=5", "", 400, "`from` must be"),
        ("GET /items?topic=a", "", 400, "no topics"),
        ("GET /items", upgrade, 400, "handshake"),
        ("GET /items", "Origin: https://elsewhere.test\r\n", 403, "not allowed"),
        ("GET /items", &format!("X: {}\r\n", "x".repeat(40_000)), 431, "head is over"),
    ] {
        let mut reply = fixture.request(line, headers);
        let body = reply.read_body();
        assert!(reply.status == status && body.contains(cause), "{line}: {} {body}", reply.status);
    }
    assert_eq!(fixture.request("HEAD /items", "").status, 200);
    assert_eq!(fixture.open_sse("/items").read_items(1), ["held"]);
    wait_until("the rejections are counted", || fixture.sink.stats().rejected == 7);
}

#[test]
fn path_can_offer_one_protocol() {
    assert_eq!(Fixture::new(|items| items.websocket_only()).request("GET /items", "").status, 426);
    let fixture = Fixture::new(|items| items.sse_only());
    assert!(WebSocketClient::open(fixture.connect(), "/items").err().unwrap().contains("400"));
}

#[test]
fn handshake_selects_the_first_offered_subprotocol_that_the_port_accepts() {
    let select = |fixture: &Fixture, offers: &[&str]| {
        let mut headers = "Connection: Upgrade\r\nUpgrade: websocket\r\nSec-WebSocket-Version: 13\r\n\
                           Sec-WebSocket-Key: dGhlIHNhbXBsZSBub25jZQ==\r\n"
            .to_owned();
        headers.extend(offers.iter().map(|offer| format!("Sec-WebSocket-Protocol: {offer}\r\n")));
        let reply = fixture.request("GET /items", &headers);
        assert_eq!(reply.status, 101);
        reply.header("sec-websocket-protocol").unwrap_or("none").to_owned()
    };
    let default = Fixture::new(|items| items);
    for (offers, expected) in [
        (&["json"][..], "json"),
        (&["mqtt, json"], "json"),
        (&["mqtt", "json"], "json"),
        (&["mqtt"], "none"),
        (&[], "none"),
    ] {
        assert_eq!(select(&default, offers), expected, "{offers:?}");
    }
    let custom: Fixture = Fixture::on(bind().subprotocols(["v1", "v2"]), |sink| sink.display("/items"));
    assert_eq!(select(&custom, &["json,v2,v1"]), "v2");
}

#[test]
fn pages_are_static_or_generated_for_each_request() {
    let fixture = Fixture::new(|items| items);
    let (large, status) = ("<p>".repeat(3_000_000), AtomicU16::new(200));
    fixture.sink.page("/", Page::html(&large));
    fixture.sink.page_with("/broken", |_| -> Page { panic!("on purpose") });
    fixture.sink.page_with("health", move |request| {
        Page::new(status.swap(503, Ordering::Relaxed), "text/csv", request.raw_query())
    });
    let mut client = fixture.request("GET /", "");
    assert!(client.header("content-type") == Some("text/html; charset=utf-8") && client.read_body() == large);
    for (target, status, body) in
        [("/broken", 500, "the page failed\n"), ("/health?a", 200, "a"), ("/health?b", 503, "b")]
    {
        client.send_next_request(&format!("GET {target}"), "").unwrap();
        assert_eq!((client.status, client.read_body().as_str()), (status, body));
    }
}

#[test]
fn tokens_and_origins_apply_to_streams_and_pages() {
    let sink = bind().auth(Auth::bearer("secret")).origins(Origins::allow(["https://app.test"]).unwrap());
    sink.page("/", Page::text("hello"));
    let fixture: Fixture = Fixture::on(sink, |sink| sink.display("/items"));
    assert_eq!([fixture.request("GET /items", "").status, fixture.request("GET /", "").status], [401, 401]);
    assert!(WebSocketClient::open(fixture.connect(), "/items?access_token=wrong").is_err());
    fixture.open_websocket("/items?access_token=secret");

    let origin = "Origin: https://app.test\r\n";
    let preflight =
        fixture.request("OPTIONS /items", &format!("{origin}Access-Control-Request-Headers: last-event-id\r\n"));
    assert_eq!((preflight.status, preflight.header("access-control-allow-headers")), (204, Some("last-event-id")));
    let stream = fixture.request("GET /items", &format!("{origin}Authorization: Bearer secret\r\n"));
    assert_eq!((stream.status, stream.header("access-control-allow-origin")), (200, Some("https://app.test")));
}

#[test]
fn second_rule_adds_to_the_first_and_the_default_is_no_rule() {
    let sink = bind().auth(Auth::bearer("secret")).auth(Auth::custom(|_| Ok(())));
    let fixture: Fixture = Fixture::on(sink, |sink| sink.display("/items"));
    assert_eq!(fixture.request("GET /items", "").status, 401);
    fixture.open_sse("/items?access_token=secret");

    let open = Fixture::on(bind().auth(Auth::default()), |sink| sink.display("/items").topic(get_prefix));
    open.open_sse("/items?topic=*");
}

#[test]
fn incomplete_request_times_out() {
    let sink = bind().request_timeout(Duration::from_millis(300));
    // Sent before the job starts, so the timeout cannot expire before the bytes arrive.
    let (mut socket, mut reply) = (connect(sink.local_addr()), String::new());
    socket.write_all(b"GET /items HT").unwrap();
    let _fixture: Fixture = Fixture::on(sink, |sink| sink.display("/items"));
    socket.read_to_string(&mut reply).unwrap();
    assert!(reply.starts_with("HTTP/1.1 408"), "{reply}");
}

#[test]
fn clients_over_the_connection_limit_are_refused_until_one_closes() {
    let fixture: Fixture = Fixture::on(bind().max_connections(1), |sink| sink.display("/items"));
    let (first, mut status) = (fixture.open_sse("/items"), [0; 12]);
    fixture.connect().read_exact(&mut status).unwrap();
    assert_eq!(&status, b"HTTP/1.1 503");
    fixture.disconnect(first);
    fixture.open_sse("/items");
    wait_until("the refusal is counted", || fixture.sink.stats().refused == 1);
}

#[test]
fn heartbeats_reach_idle_clients_and_a_websocket_that_never_answers_is_dropped() {
    let sink = bind().heartbeat(Duration::from_millis(10)).client_timeout(Duration::from_millis(200));
    let fixture: Fixture = Fixture::on(sink, |sink| sink.display("/items"));
    let (mut sse, mut silent) = (fixture.open_sse("/items"), fixture.open_websocket("/items"));
    wait_until("the silent client is disconnected", || fixture.stats().cut_off == 1);
    assert!(silent.0.read().unwrap().is_ping());
    while sse.comment_count < 3 {
        assert_eq!(sse.read_block(), Some(None));
    }
    assert_eq!(fixture.stats().sse_clients, 1);
}
