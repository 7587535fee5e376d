//! Valid and invalid HTTP. Each invalid case would crash or stall tiny_http if it faced the client.

use std::io::Write;
use std::net::Shutdown;

use crate::client::build_post;
use crate::support::*;

const CHUNKED: &str = "POST / HTTP/1.1\r\nHost: test\r\nTransfer-Encoding: chunked\r\n\r\n";

in_both_modes! {
    fn every_way_of_framing_a_request_works_on_one_connection(mode) {
        let fixture = mode.start_numbers_job();
        let mut client = fixture.connect();
        let requests = [
            b"PUT / HTTP/1.1\r\nHost: test\r\ncontent-length: 1\r\n\r\n7\r\n".to_vec(),
            b"POST http://test/?x=1 HTTP/1.1\nHost: test\nContent-Length: 1\n\n7".to_vec(),
            b"POST / HTTP/1.1\r\nHost: test\r\nX-Name: Zo\xeb \xc3\xa9\r\nContent-Length: 1\r\n\r\n7".to_vec(),
            format!("{CHUNKED}1;note=x\r\n[\r\n00A\r\n        7]\r\n0\r\nX-Sum: 1\r\nX-More: 2\r\n\r\n").into(),
            build_post("/?a=b&c", &[], "7"),
            build_post("/", &["Connection: Upgrade, HTTP2-Settings", "Upgrade: h2c", "HTTP2-Settings: AAMAAABk"], "7"),
            build_post("/", &["TE: chunked;q=NaN, identity;q=NaN, gzip;q=1"], "7"),
        ];
        for request in &requests {
            assert!(client.request(request).assert_status(200).header("date").unwrap().ends_with("GMT"));
        }
        assert_eq!(fixture.items.take(), [7; 7]);
    }

    fn http_1_0_closes_without_keep_alive(mode) {
        let fixture = mode.start_numbers_job();
        let mut client = fixture.connect();
        let reply = client
            .request("POST / HTTP/1.0\r\nConnection: Keep-Alive\r\nContent-Length: 1\r\n\r\n1")
            .assert_status(200);
        assert_eq!(reply.header("connection"), Some("keep-alive"));
        client.request("POST / HTTP/1.0\r\nContent-Length: 1\r\n\r\n2").assert_status(200);
        client.assert_closed();
        assert_eq!(fixture.items.take(), [1, 2]);
    }

    fn continue_is_sent_only_for_a_body_that_will_be_read(mode) {
        let fixture = mode.start_numbers_job();
        let head = |path, length| {
            format!("POST {path} HTTP/1.1\r\nHost: test\r\nExpect: 100-continue\r\nContent-Length: {length}\r\n\r\n")
        };
        let mut client = fixture.connect();
        client.request(head("/", 2u64)).assert_status(100);
        client.request("42").assert_status(200);
        fixture.request(head("/elsewhere", 2)).assert_status(404);
        fixture.request(head("/", 1 << 40)).assert_status(413);
        fixture.request(build_post("/", &["Expect: miracles"], "1")).assert_status(417);
        assert_eq!(fixture.items.take(), [42]);
    }

    fn pipelined_requests_keep_their_order_and_so_do_their_replies(mode) {
        let fixture = start_numbers_job(mode.bind().workers(3));
        let kind = |n: u64| [("/", 200), ("/nowhere", 404), ("/", 200), ("/", 400)][n as usize % 4];
        let request = |n| build_post(kind(n).0, &[], if kind(n).1 == 400 { "x".into() } else { n.to_string() });
        let mut client = fixture.connect();
        let mut writer = client.socket().try_clone().unwrap();
        std::thread::scope(|scope| {
            scope.spawn(move || {
                writer.write_all(&(0..4000).flat_map(request).collect::<Vec<_>>()).unwrap();
                writer.shutdown(Shutdown::Write).unwrap();
            });
            (0..4000).for_each(|n| drop(client.read_response().assert_status(kind(n).1)));
        });
        client.assert_closed();
        assert_eq!(fixture.items.take(), (0..4000).step_by(2).collect::<Vec<_>>());
    }

    fn unknown_path_gets_404_and_unsupported_method_gets_405(mode) {
        let fixture = start_job(mode.bind(), |listener| listener.json::<u64>("/events"));
        let mut client = fixture.connect();
        client.post("/", "1").assert_status(404);
        client.post("/events/more", "1").assert_status(404);
        let reply = client.request("GET /events HTTP/1.1\r\nHost: test\r\n\r\n").assert_status(405);
        assert_eq!(reply.header("allow"), Some("POST, PUT, OPTIONS"));
        client.send("HEAD /events HTTP/1.1\r\nHost: test\r\n\r\n").try_read_head().unwrap().assert_status(405);
        client.post("/events/", "2").assert_status(200);
        client.post("/%65vents", "3").assert_status(200);
        assert_eq!(fixture.items.take(), [2, 3]);
    }

    fn invalid_framing_closes_the_connection_and_discards_pipelined_requests(mode) {
        let fixture = mode.start_numbers_job();
        let with = |headers: &str| format!("POST / HTTP/1.1\r\nHost: test\r\n{headers}\r\n\r\n1");
        for (request, status) in [
            (format!("{CHUNKED}zz\r\n"), 400),
            (format!("{CHUNKED}\r\n"), 400),
            (format!("{CHUNKED}1\r\n12\r\n0\r\n\r\n"), 400),
            (format!("{CHUNKED}1;x\n1\r\n0\r\n\r\n"), 400),
            (format!("{CHUNKED}1\r\n1\r\n0\r\n"), 400),
            (format!("{CHUNKED}ffffffffffffffffff1\r\n"), 413),
            (format!("{CHUNKED}1;{}", "x".repeat(2000)), 400),
            (format!("{CHUNKED}0\r\n{}", "X: y\r\n".repeat(10_000)), 431),
            (with("Content-Length: 1\r\nContent-Length: 2"), 400),
            (with("Content-Length: +1"), 400),
            (with("Content-Length : 1"), 400),
            (with("Content-Length: 1\r\n folded"), 400),
            (with("Content-Length: 99999999999999999999999"), 413),
            (with("Content-Length: 1\r\nTransfer-Encoding: chunked"), 400),
            (with("Transfer-Encoding: gzip, chunked"), 400),
            (with(&format!("X: {}", "y".repeat(100_000))), 431),
            (with(&"X: y\r\n".repeat(200)), 431),
            ("GET / HTTP/2.0\r\n\r\n".into(), 505),
            ("PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n".into(), 505),
            ("\x16\x03\x01\x02\0".into(), 400),
        ] {
            let mut client = fixture.connect();
            let reply = client.request([request.as_bytes(), &build_post("/", &[], "666")].concat());
            assert_eq!((reply.status, reply.header("connection")), (status, Some("close")), "{request:.200}");
            client.assert_closed();
        }
        assert_eq!(fixture.collect_items(build_post("/", &[], "1")), [1]);
    }

    fn truncated_body_admits_nothing(mode) {
        let fixture = mode.start_numbers_job();
        for request in
            ["POST / HTTP/1.1\r\nHost: test\r\nContent-Length: 5\r\n\r\n123".into(), format!("{CHUNKED}3\r\n123\r\n")]
        {
            let mut client = fixture.connect();
            client.send(request).socket().shutdown(Shutdown::Write).unwrap();
            client.read_response().assert_status(400).assert_body_contains("closed");
        }
        assert_eq!(fixture.collect_items(build_post("/", &[], "1")), [1]);
    }

    fn stalled_clients_do_not_block_others(mode) {
        let fixture = mode.start_numbers_job();
        let partial_requests = [
            "",
            "POST / HT",
            "POST / HTTP/1.1\r\nHost: test\r\nContent-Length: 16000000\r\n\r\n1",
            "POST / HTTP/1.1\r\nHost: test\r\nExpect: 100-continue\r\nContent-Length: 2000\r\n\r\n",
            &format!("{CHUNKED}10\r\n1"),
        ];
        let mut clients: Vec<_> = (0..100).map(|_| fixture.connect()).collect();
        clients
            .iter_mut()
            .zip(partial_requests.iter().cycle())
            .for_each(|(client, partial_request)| _ = client.send(partial_request));
        assert_eq!(fixture.collect_items(build_post("/", &[], format_lines(0..100_000))).len(), 100_000);
        assert_eq!(fixture.listener.stats().replies, [(200, 1)].into());
        drop(clients);
        wait_for(|| fixture.listener.stats().connections == 0 && fixture.listener.stats().buffered_bytes == 0);
    }

    fn client_that_never_reads_gets_backpressure_and_does_not_block_others(mode) {
        let fixture = mode.start_numbers_job();
        let mut non_reading_client = fixture.connect();
        non_reading_client.socket().set_write_timeout(Some(SHORT_TIMEOUT)).unwrap();
        let requests = build_post("/", &[], "x").repeat(1000);
        let sent = (0..10_000).take_while(|_| non_reading_client.socket().write_all(&requests).is_ok()).count();
        assert!(sent < 10_000, "the listener applied no backpressure");
        assert!(fixture.listener.stats().buffered_bytes < 256 << 10);
        assert_eq!(fixture.collect_items(build_post("/", &[], "1")), [1]);
    }
}
