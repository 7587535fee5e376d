//! The chunk framing of an event stream, and the frames around its items, for each kind of client.

use std::time::Duration;

use crate::clients::HttpClient;
use crate::fixture::{Fixture, bind, get_prefix};

const END: &str = "event: end\ndata: {\"notice\":\"end\",\"reason\":\"the stream has ended\"}\n";

#[test]
fn body_is_chunked_unless_the_client_is_http_1_0_or_aiohttp() {
    let fixture = Fixture::new(|items| items);
    let clients = [
        (fixture.open_sse("/items"), true),
        (HttpClient::send_raw(fixture.connect(), "GET /items HTTP/1.0\r\n\r\n"), false),
        (fixture.request("GET /items", "User-Agent: Python/3.11 aiohttp/3.14.5\r\n"), false),
    ];
    fixture.publish("1").unwrap();
    fixture.drain();
    for (client, is_chunked) in clients {
        assert_eq!(client.header("transfer-encoding"), is_chunked.then_some("chunked"));
        let body = client.read_raw();
        assert!(body.ends_with(if is_chunked { "}\n\n\r\n0\r\n\r\n" } else { "}\n\n" }), "{body:?}");
        assert_eq!(body.contains('\r'), is_chunked);
    }
}

#[test]
fn position_and_last_notice_suit_the_parser_of_the_client() {
    let event_source = "event: spoutline.position\ndata: {\"id\":\"RUN0\",\"notice\":\"position\"}\n\n";
    let fixture = Fixture::new(|items| items);
    let clients = [
        ("User-Agent: curl/8\r\n", "\n", "\n"),
        ("User-Agent: python-requests/2\r\n", "\n", "\n"),
        ("User-Agent: Mozilla/5.0\r\nCache-Control: no-cache\r\n", event_source, "\n"),
        ("Sec-Fetch-Mode: cors\r\nCache-Control: no-cache\r\n", event_source, "\n"),
        ("User-Agent: Mozilla/5.0\r\n", "", "\n"),
        ("User-Agent: python-httpx/0.29\r\n", "", "\n"),
        ("Cache-Control: no-store\r\n", "", "\n"),
        ("User-Agent: python-requests/2\r\nCache-Control: no-cache\r\n", "", ""),
    ]
    .map(|case| (fixture.request("GET /items", case.0), case));
    fixture.publish("1").unwrap();
    fixture.drain();
    for (mut client, (headers, after_position, after_end)) in clients {
        let body: String = std::iter::from_fn(|| client.read_line()).map(|line| line + "\n").collect();
        let expected = format!("id: RUN0\n{after_position}id: RUN1\ndata: 1\n\n{END}{after_end}");
        assert_eq!(body.replace(&body[4..10], "RUN"), expected, "{headers}");
    }
}

#[test]
fn heartbeat_has_no_blank_line() {
    let fixture: Fixture = Fixture::on(bind().heartbeat(Duration::from_millis(5)), |sink| sink.display("/items"));
    let mut client = fixture.request("GET /items", "User-Agent: python-httpx/0.29\r\n");
    assert!(client.read_line().unwrap().starts_with("id: "));
    assert_eq!([(); 3].map(|()| client.read_line().unwrap()), [":"; 3]);
}

#[test]
fn chunks_stay_whole_through_partial_writes() {
    let fixture = Fixture::new(|items| items.topic(get_prefix).backlog_bytes(256 << 20).sse_only());
    let mut random = fastrand::Rng::with_seed(7);
    let build_item = |index: usize| {
        let size = if random.u8(..100) == 0 { random.usize(10_000..200_000) } else { random.usize(..300) };
        format!("{}:{index}{}", ["a", "a", "b"][random.usize(..3)], "x".repeat(size))
    };
    // The clients read nothing until all 12 MB are published, which is more than their sockets hold.
    let items: Vec<String> = (0..10_000).map(build_item).collect();
    let clients =
        [("*", ""), ("a", "a")].map(|(topic, prefix)| (fixture.open_sse(&format!("/items?topic={topic}")), prefix));
    fixture.publish_all(&items);
    for (mut client, prefix) in clients {
        let expected: Vec<String> = items.iter().filter(|item| item.starts_with(prefix)).cloned().collect();
        assert!(client.read_items(expected.len()) == expected, "topic {prefix:?}");
    }
}
