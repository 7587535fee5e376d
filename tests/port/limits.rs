//! The connection limit of a shared port, and the defaults that outside services depend on.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use spoutline::HttpSink;
use spoutline::listener::Limits;
use spoutline::net::Response;

use crate::client::Client;
use crate::support::*;

#[test]
fn subscribers_count_towards_the_limit_of_the_listener() {
    let listener = bind().limits(Limits { connections: 2, ..create_limits() });
    let feeds = HttpSink::attach(&listener);
    let _job = try_start_relay(listener.lines("/"), feeds.display("/feed")).unwrap();
    let [_first, second] = [(); 2].map(|()| subscribe(connect(&listener), "/feed"));
    connect(&listener).read_response().assert_status(503);
    drop(second);
    wait_for(|| feeds.stats().connections == 1);
    connect(&listener).post("/", "1").assert_status(200);
}

#[test]
fn limit_of_an_attached_sink_leaves_connections_for_routes() {
    let listener = bind();
    let feed = HttpSink::attach(&listener).max_connections(1).display("/feed");
    let _job = try_start_relay(listener.lines("/"), feed).unwrap();
    let _subscriber = subscribe(connect(&listener), "/feed");
    request(&listener, "GET /feed").assert_status(503);
    connect(&listener).post("/", "1").assert_status(200);
}

#[test]
fn event_source_is_refused_without_a_status_that_would_end_it() {
    let head = "GET /feed HTTP/1.1\r\nHost: test\r\nAccept: text/event-stream\r\n\r\n";
    let listener = bind();
    let feed = HttpSink::attach(&listener).max_connections(1).display("/feed");
    let _job = try_start_relay(listener.lines("/"), feed).unwrap();
    let _subscriber = subscribe(connect(&listener), "/feed");
    let response = connect(&listener).request(head).assert_status(200).assert_body_contains(": too many connections");
    assert_eq!(response.header("Content-Type"), Some("text/event-stream"));

    // Both connect before the job starts, so the request has arrived when the second is refused.
    let listener = bind().limits(Limits { connections: 1, ..create_limits() });
    let (_first, mut second) = (connect(&listener), std::net::TcpStream::connect(listener.local_addr()).unwrap());
    std::io::Write::write_all(&mut second, head.as_bytes()).unwrap();
    let _job = try_start_relay(listener.lines("/"), HttpSink::attach(&listener).display("/feed")).unwrap();
    assert_eq!(std::io::read_to_string(second).unwrap(), "");
}

#[test]
fn subscribers_leave_connections_for_routes_by_default() {
    let listener = bind().limits(Limits { connections: 32, ..create_limits() });
    let _job = try_start_relay(listener.lines("/"), HttpSink::attach(&listener).display("/feed")).unwrap();
    let _subscribers = [(); 30].map(|()| subscribe(connect(&listener), "/feed"));
    request(&listener, "GET /feed").assert_status(503);
    connect(&listener).post("/", "1").assert_status(200);
}

#[test]
fn pipelined_requests_for_a_page_buffer_one_response_at_a_time() {
    // Larger than the socket buffers, so the first response stays in the server.
    const PAGE_BYTES: usize = 32 << 20;
    let (listener, call_count) = (bind(), Arc::new(AtomicUsize::new(0)));
    let page_call_count = Arc::clone(&call_count);
    HttpSink::attach(&listener).page_with("/page", move |_| {
        Response::text("x".repeat(if page_call_count.fetch_add(1, SeqCst) == 0 { PAGE_BYTES } else { 1 }))
    });
    let (_job, _items) = start_collector(listener.lines("/"));
    let mut client = connect(&listener);
    client.send(build_request("GET /page").repeat(4)).socket().peek(&mut [0]).unwrap();
    assert_eq!(call_count.load(SeqCst), 1);
    assert_eq!([(); 4].map(|()| client.read_response().body.len()), [PAGE_BYTES, 1, 1, 1]);
}

#[test]
fn new_client_replaces_the_oldest_idle_connection_at_the_limit() {
    let listener = bind().limits(Limits { connections: 2, ..create_limits() });
    let sink = HttpSink::bind(0).unwrap().max_connections(2);
    let _job = try_start_relay(listener.lines("/"), sink.display("/feed")).unwrap();
    let open_connection = |address| {
        let mut client = Client::connect(address);
        client.try_request(build_request("GET /livez")).is_ok_and(|response| response.status == 200).then_some(client)
    };
    let ports = [listener.local_addr(), sink.local_addr()];
    let ports = ports.map(|address| (address, [(); 2].map(|()| open_connection(address).unwrap())));
    for (address, [mut older, mut newer]) in ports {
        wait_for(|| open_connection(address).is_some());
        older.assert_closed();
        newer.request(build_request("GET /livez")).assert_status(200);
    }
}

#[test]
fn defaults_suit_load_balancers_and_github() {
    assert!(Limits::default().idle_time > Duration::from_secs(600));
    let listener = bind();
    let (_job, _items) = start_collector(listener.text("/"));
    let length = "payload=".len() + 3 * (25 << 20);
    let head = format!("POST / HTTP/1.1\r\nHost: test\r\nExpect: 100-continue\r\nContent-Length: {length}\r\n\r\n");
    connect(&listener).request(&head).assert_status(100);
    connect(&listener).request(head.replace("Length: ", "Length: 1")).assert_status(413);
    connect(&listener).request(head.replace("POST /", "GET /livez")).assert_status(413);
}

#[test]
fn missing_or_doubled_host_gets_400() {
    let (listener, sink) = (bind(), HttpSink::bind(0).unwrap());
    let _job = try_start_relay(listener.lines("/"), sink.display("/feed")).unwrap();
    for address in [listener.local_addr(), sink.local_addr()] {
        for hosts in ["", "Host: a\r\nHost: a\r\n"] {
            let response = Client::connect(address).request(format!("GET /livez HTTP/1.1\r\n{hosts}\r\n"));
            response.assert_status(400).assert_body_contains("expected one Host header");
        }
    }
}
