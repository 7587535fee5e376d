//! Binding, starting and stopping.

use std::net::{SocketAddr, TcpListener};

use spoutline::listener::{HttpListener, ReplyWhen};
use spoutline::{Topology, sink};

use crate::client::{Client, build_post};
use crate::support::*;

/// Another test's child process can hold a copy of the socket for a moment.
fn assert_free(address: SocketAddr) {
    wait_for(|| TcpListener::bind(address).is_ok());
}

#[test]
fn bind_defaults_to_loopback_and_reports_the_actual_port() {
    for address in ["0", ":0", "localhost:0", "127.0.0.1:0"] {
        let listener = HttpListener::bind(address).unwrap();
        let port = listener.local_addr().port();
        assert_ne!(port, 0);
        assert_eq!(listener.url("/a b"), format!("http://127.0.0.1:{port}/a%20b"));
    }
    let everywhere = HttpListener::bind("0.0.0.0:0").unwrap();
    assert!(everywhere.local_addr().ip().is_unspecified());
    assert!(everywhere.url("/").starts_with("http://127.0.0.1:"));
}

#[test]
fn bind_error_names_the_cause() {
    let taken = HttpListener::bind(0).unwrap();
    let error = HttpListener::bind(taken.local_addr().port()).unwrap_err().to_string();
    assert_eq!(error, format!("listener: {} is in use; pass port 0 to pick a free one", taken.local_addr()));
    for address in ["127.0.0.1", "127.0.0.1:65536", "70000"] {
        let error = HttpListener::bind(address).unwrap_err().to_string();
        assert!(error.contains(address) && error.contains("host:port"), "{error}");
    }
}

in_both_modes! {
    fn each_route_type_feeds_a_filter_on_a_named_host_and_port(mode) {
        // Another process can take a free port between the two binds.
        let mut attempts = (0..100).filter_map(|_| {
            let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
            Some((port, HttpListener::bind(("localhost", port.port())).ok()?))
        });
        let (port, listener) = attempts.next().unwrap();
        let listener = listener.inline(mode == Mode::Inline).limits(create_limits());
        assert_eq!(listener.local_addr(), port);
        let (topology, (kept, collect)) = (Topology::new("test"), sink::collect());
        let custom = listener.decode("/custom", |request, ids: &mut Vec<u32>| {
            ids.push(request.body()[0].into());
            Ok(())
        });
        topology
            .spout("json", listener.json::<Employee>("/json"))
            .map(|employee| employee.age)
            .merge(topology.spout("text", listener.text("/text")).try_map(|text| text.parse::<u32>()))
            .merge(topology.spout("custom", custom))
            .filter(|id| *id >= 80)
            .sink("kept", collect);
        // A client that connects before the start is served after it, even by the last route to open.
        let mut client = Client::connect(port);
        client.send(build_post("/custom", &[], [0]));
        let _job = topology.start(create_config()).unwrap();
        client.read_response().assert_status(200);
        type Body = fn(u8) -> Vec<u8>;
        let bodies: [(_, Body); 3] = [
            ("/json", |id| format!(r#"{{"name":"n","age":{id}}}"#).into()),
            ("/text", |id| id.to_string().into()),
            ("/custom", |id| vec![id]),
        ];
        for (route, body) in bodies {
            (0..100).for_each(|id| drop(client.post(route, body(id)).assert_status(200)));
            assert_eq!(kept.take(), (80..100).collect::<Vec<_>>());
        }
    }

    fn ipv6_works_where_the_machine_has_it(mode) {
        if TcpListener::bind("[::1]:0").is_err() {
            return assert!(HttpListener::bind("[::1]:0").is_err());
        }
        let fixture = start_job(mode.bind_to(("::1", 0)), |listener| listener.json::<u64>("/").with_request());
        assert!(fixture.listener.url("/").starts_with("http://[::1]:"));
        assert!(fixture.collect_items(build_post("/", &[], "1"))[0].request.view().peer().is_ipv6());
    }

    fn port_is_freed_when_the_job_ends_or_never_starts(mode) {
        let fixture = mode.start_numbers_job();
        let mut idle = fixture.connect();
        idle.post("/", "1").assert_status(200);
        fixture.job.drain(TEST_TIMEOUT).unwrap();
        idle.assert_closed();
        assert_free(fixture.listener.local_addr());

        let listener = mode.bind();
        Topology::new("dropped").spout("in", listener.text("/")).sink("out", sink::discard());
        assert_free(listener.local_addr());

        for (second, cause) in [("/a/", "two routes have the path"), ("b", "must begin with /")] {
            let (listener, topology) = (mode.bind(), Topology::new("refused"));
            topology.spout("a", listener.text("/a")).sink("out a", sink::discard());
            topology.spout("b", listener.text(second)).sink("out b", sink::discard());
            let error = topology.start(create_config()).unwrap_err().to_string();
            assert!(error.contains(cause), "{error}");
            assert_free(listener.local_addr());
        }
    }

    fn two_jobs_share_a_port_until_both_have_ended(mode) {
        let listener = mode.bind();
        let [first, second] = ["/first", "/second"].map(|route| {
            let topology = Topology::new(route);
            topology.spout("in", listener.text(route)).sink("out", sink::discard());
            topology.start(create_config()).unwrap()
        });
        let mut client = Client::connect(listener.local_addr());
        client.post("/first", "x").assert_status(200);
        first.drain(TEST_TIMEOUT).unwrap();
        client.post("/first", "x").assert_status(503);
        client.post("/second", "x").assert_status(200);
        second.drain(TEST_TIMEOUT).unwrap();
        assert_free(listener.local_addr());
    }

    fn drain_under_load_processes_exactly_the_requests_that_got_2xx(mode) {
        for when in [ReplyWhen::Processed, ReplyWhen::Queued] {
            let fixture = start_job(mode.bind().workers(2), |listener| listener.json::<u64>("/").reply_when(when));
            let send = |index: u64| {
                let mut client = fixture.connect();
                let accepted = move |n: &u64| {
                    client.try_request(build_post("/", &[], n.to_string())).is_ok_and(|reply| reply.status < 300)
                };
                std::thread::spawn(move || (index << 32..).take_while(accepted).collect::<Vec<_>>())
            };
            let senders: Vec<_> = (0..8).map(send).collect();
            wait_for(|| fixture.listener.stats().items_admitted > 500);
            fixture.job.drain(TEST_TIMEOUT).unwrap();
            let accepted: Vec<_> = senders.into_iter().flat_map(|sender| sender.join().unwrap()).collect();
            let mut kept = fixture.items.take();
            kept.sort_by_key(|n| n >> 32);
            assert_eq!(kept, accepted);
        }
    }

    fn drain_completes_in_flight_requests_and_rejects_new_ones(mode) {
        let fixture = start_holding_job(mode.bind(), |listener| listener.json("/"));
        let (mut waiting, mut partial) = (fixture.connect(), fixture.connect());
        waiting.send(build_post("/", &[], "1"));
        partial.send("POST / HTTP/1.1\r\nHost: test\r\nContent-Length: 5\r\n\r\n1");
        let (_, held) = fixture.items.recv_timeout(TEST_TIMEOUT).unwrap();
        fixture.job.handle().drain(TEST_TIMEOUT);
        wait_for(|| fixture.post("[]").status == 503);
        held.ack();
        fixture.job.join().unwrap();
        waiting.read_response().assert_status(200);
        partial.read_response().assert_status(503);
    }

    fn abort_gives_504_to_in_flight_requests_and_counts_queued_items(mode) {
        let fixture = start_holding_job(mode.bind(), |listener| listener.json("/"));
        let mut waiting = fixture.connect();
        waiting.send(build_post("/", &[], "1"));
        let _held = fixture.items.recv_timeout(TEST_TIMEOUT).unwrap();
        drop(fixture.job.abort());
        waiting.read_response().assert_status(504);

        let route = |listener: &HttpListener| listener.json::<u64>("/").reply_when(ReplyWhen::Queued).capacity(100_000);
        let fixture = start_gated_job(mode.bind(), route, GateBolt::default());
        (0..40).for_each(|_| drop(fixture.post(format_lines(0..1000)).assert_status(202)));
        let report = fixture.job.abort().unwrap_or_else(|error| error.report().unwrap().clone());
        let stage = report.stage("in").unwrap();
        assert_eq!(stage.lost + stage.queued, 40_000);
    }

    fn panicking_bolt_never_gives_200(mode) {
        let (listener, topology) = (mode.bind(), Topology::new("test"));
        topology.spout("in", listener.json::<u64>("/")).sink("out", sink::for_each(|n| assert_eq!(n, 0)));
        let job = topology.start(create_config()).unwrap();
        let status = Client::connect(listener.local_addr()).post("/", "1").status;
        assert!(matches!(status, 500 | 504), "{status}");
        job.join().unwrap_err();
        assert_free(listener.local_addr());
    }
}
