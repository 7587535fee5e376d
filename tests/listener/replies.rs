//! What a reply says about the items: processed, queued, failed, not admitted or unknown.

use std::time::Instant;

use spoutline::listener::{Limits, ReplyWhen};
use spoutline::{Held, Spout, Topology, sink};

use crate::client::{Client, build_post};
use crate::support::*;

fn receive_held(fixture: &Fixture<(u64, Held)>) -> (u64, Held) {
    fixture.items.recv_timeout(TEST_TIMEOUT).unwrap()
}

in_both_modes! {
    fn status_200_waits_for_every_item_and_does_not_delay_other_requests(mode) {
        let fixture = start_holding_job(mode.bind(), |listener| listener.json("/"));
        let (mut slow, mut quick) = (fixture.connect(), fixture.connect());
        slow.send(build_post("/", &[], "[1,2]"));
        let (one, two) = (receive_held(&fixture), receive_held(&fixture));
        two.1.ack();
        quick.send(build_post("/", &[], "3"));
        receive_held(&fixture).1.ack();
        quick.read_response().assert_status(200);
        assert_eq!(fixture.listener.stats().replies, [(200, 1)].into());
        one.1.ack();
        slow.read_response().assert_status(200);
    }

    fn failed_item_gives_500_without_the_bolt_error_message(mode) {
        let fixture = start_holding_job(mode.bind(), |listener| listener.json("/"));
        let mut client = fixture.connect();
        client.send([build_post("/", &[], "[1,2]"), build_post("/", &[], "3")].concat());
        let [one, two, three] = [(); 3].map(|()| receive_held(&fixture).1);
        three.ack();
        one.fail("the password is hunter2");
        two.ack();
        assert_eq!(client.read_response().assert_status(500).body, "1 of 2 items failed in the job\n");
        client.read_response().assert_status(200);
        let stats = fixture.listener.stats();
        assert_eq!((stats.items_admitted, stats.items_processed, stats.items_failed), (3, 2, 1));
        fixture.job.drain(TEST_TIMEOUT).unwrap();
    }

    fn reliable_route_replies_with_the_last_attempt(mode) {
        let fixture = start_holding_job(mode.bind(), |listener| listener.json("/").reliable().retries(1));
        let mut client = fixture.connect();
        client.send(build_post("/", &[], "1"));
        receive_held(&fixture).1.fail("once");
        receive_held(&fixture).1.ack();
        client.read_response().assert_status(200);
    }

    fn processing_timeout_gives_504_and_the_late_ack_is_ignored(mode) {
        let limits = Limits { processing_time: SHORT_TIMEOUT * 15, admission_time: SHORT_TIMEOUT, ..create_limits() };
        // The second route has no tuple timeout, so the server's reply timeout applies.
        for timeout in [Some(limits.processing_time), None] {
            let fixture = start_holding_job(mode.bind().limits(limits), |listener| {
                listener.json("/").reliable().retries(0).timeout(timeout)
            });
            let mut client = fixture.connect();
            // Until the spout is first polled, a request can run out of `admission_time`.
            wait_for(|| client.post("/", "[]").status == 200);
            client.post("/", "1").assert_status(504).assert_body_contains("unknown");
            let late = receive_held(&fixture).1;
            client.send(build_post("/", &[], "2"));
            let second = receive_held(&fixture).1;
            late.ack();
            second.fail("no");
            client.read_response().assert_status(500);
        }
    }

    fn status_202_is_immediate_and_the_job_reports_a_later_failure(mode) {
        let fixture = start_holding_job(mode.bind(), |listener| listener.json("/").reply_when(ReplyWhen::Queued));
        fixture.post("1").assert_status(202);
        fixture.post("[]").assert_status(202);
        receive_held(&fixture).1.fail(spoutline::permanent("the reply has been sent"));
        let error = fixture.job.drain(TEST_TIMEOUT).unwrap_err();
        assert_eq!(error.report().unwrap().stage("in").unwrap().lost, 1);
    }

    fn full_route_gives_503_after_the_admission_timeout_and_other_routes_continue(mode) {
        let listener = mode.bind().limits(Limits { admission_time: SHORT_TIMEOUT, ..create_limits() });
        let (topology, gate, (items, collect)) = (Topology::new("test"), GateBolt::default(), sink::collect());
        let route = listener.json::<u64>("/").reply_when(ReplyWhen::Queued).capacity(10);
        topology.spout("in", route).bolt("gate", gate.clone()).sink("out", collect);
        topology.spout("other", listener.text("/other")).sink("discard", sink::discard());
        let job = topology.start(create_config()).unwrap();
        let mut client = Client::connect(listener.local_addr());
        wait_for(|| client.post("/", "[]").status == 202);
        let mut admitted = 0;
        let (rejection, waited) = loop {
            let (started_at, reply) = (Instant::now(), client.post("/", format_lines(admitted..admitted + 1000)));
            match reply.status {
                202 => admitted += 1000,
                _ => break (reply, started_at.elapsed()),
            }
            assert!(admitted < 1_000_000, "the job never filled");
        };
        assert_eq!(rejection.assert_status(503).header("retry-after"), Some("1"));
        assert!(waited >= SHORT_TIMEOUT);
        wait_for(|| client.post("/other", "hello").status == 200);
        gate.release();
        job.drain(TEST_TIMEOUT).unwrap();
        assert_eq!(items.take(), (0..admitted).collect::<Vec<_>>());
    }

    fn route_capacity_counts_the_bytes_of_large_items(mode) {
        let limits = Limits { admission_time: SHORT_TIMEOUT * 5, ..create_limits() };
        let fixture = start_holding_job(mode.bind().limits(limits), |listener| {
            let one = |_: &spoutline::net::Request<'_>, items: &mut Vec<u64>| {
                items.push(1);
                Ok(())
            };
            listener.decode("/", one).reply_when(ReplyWhen::Queued)
        });
        let (mut client, request) = (fixture.connect(), build_post("/", &[], vec![0; 8 << 20]));
        wait_for(|| client.post("/", "").status == 202);
        receive_held(&fixture).1.ack();
        let admitted = (0..30).take_while(|_| client.request(&request).status == 202).count();
        assert!((1..=(128 + 16) / 8).contains(&admitted), "{admitted}");
        (0..admitted).for_each(|_| receive_held(&fixture).1.ack());
        wait_for(|| client.request(&request).status == 202);
        receive_held(&fixture).1.ack();
    }

    fn fast_client_gets_backpressure_and_no_error(mode) {
        let gate = GateBolt::default();
        let route =
            |listener: &spoutline::listener::HttpListener| listener.json::<u64>("/").reply_when(ReplyWhen::Queued);
        let fixture = start_gated_job(mode.bind(), route, gate.clone());
        let mut client = fixture.connect();
        std::thread::scope(|scope| {
            scope.spawn(move || {
                (0..100)
                    .for_each(|n| drop(client.post("/", format_lines(n * 1000..n * 1000 + 1000)).assert_status(202)))
            });
            wait_for(|| fixture.listener.stats().items_admitted >= 8192);
            std::thread::sleep(SHORT_TIMEOUT);
            assert!(fixture.listener.stats().items_admitted < 40_000);
            gate.release();
        });
        fixture.job.drain(TEST_TIMEOUT).unwrap();
        assert_eq!(fixture.items.take(), (0..100_000).collect::<Vec<_>>());
    }

    fn reply_for_a_closed_connection_does_not_reach_its_successor(mode) {
        let fixture = start_holding_job(mode.bind().limits(Limits { connections: 1, ..create_limits() }), |listener| {
            listener.json("/")
        });
        let mut disconnected_client = fixture.connect();
        disconnected_client.send([build_post("/", &[], "1"), build_post("/", &[], "2")].concat());
        let [first, orphan] = [(); 2].map(|()| receive_held(&fixture).1);
        socket2::SockRef::from(&*disconnected_client.socket()).set_linger(Some(std::time::Duration::ZERO)).unwrap();
        drop(disconnected_client);
        first.ack();
        wait_for(|| fixture.listener.stats().connections == 0);
        let mut client = fixture.connect();
        client.send(build_post("/", &[], "3"));
        let current = receive_held(&fixture).1;
        orphan.ack();
        current.fail("no");
        client.read_response().assert_status(500);
    }

    fn counters_are_in_the_job_report(mode) {
        let fixture = mode.start_numbers_job();
        fixture.post("[1,2,3]").assert_status(200);
        fixture.post("x").assert_status(400);
        let report = fixture.job.drain(TEST_TIMEOUT).unwrap();
        let value = |name: &str, label: Option<&str>| {
            let mut samples = report.metrics.samples().iter().filter(|sample| sample.name.starts_with(name));
            samples.find(|sample| sample.labels.first().map(|(_, value)| &**value) == label).unwrap().value
        };
        assert_eq!((value("listener_replies", Some("200")), value("listener_replies", Some("400"))), (1.0, 1.0));
        assert_eq!(value("listener_items", Some("processed")), 3.0);
        assert_eq!(value("listener_connections_accepted", None), 2.0);
    }
}
