//! The default health checks of listeners and sinks.

use std::net::SocketAddr;
use std::sync::{Arc, Barrier};
use std::time::Duration;

use spoutline::listener::{Limits, ReplyWhen};
use spoutline::net::{Auth, Response};
use spoutline::{Bolt, Context, HttpSink, Outcome, Output, Topology, spout};

use crate::client::Client;
use crate::support::*;

/// Returns the statuses of `/livez`, `/readyz` and `/healthz`.
fn get_statuses(address: SocketAddr) -> [u16; 3] {
    ["/livez", "/readyz", "/healthz"]
        .map(|path| Client::connect(address).request(build_request(&format!("GET {path}"))).status)
}

#[test]
fn probes_need_no_credentials_and_work_as_haproxy_and_kubernetes_send_them() {
    let (listener, sink) = (bind().auth(Auth::bearer("a")), HttpSink::bind(0).unwrap().auth(Auth::bearer("a")));
    let job = try_start_relay(listener.lines("/events"), sink.display("/feed")).unwrap();
    for address in [listener.local_addr(), sink.local_addr()] {
        let requests = [
            ("OPTIONS / HTTP/1.0\r\n\r\n".into(), 204),
            ("OPTIONS /readyz HTTP/1.0\r\ncontent-length: 0\r\n\r\n".into(), 204),
            ("HEAD /readyz HTTP/1.0\r\n\r\n".into(), 200),
            (format!("GET /readyz HTTP/1.1\r\nHost: 10.1.2.3:{}\r\nConnection: close\r\n\r\n", address.port()), 200),
        ];
        let get_status = |request: &String| Client::connect(address).send(request).try_read_head().unwrap().status;
        requests.iter().for_each(|(request, status)| assert_eq!(get_status(request), *status, "{request}"));
        assert_eq!(get_statuses(address), [200, 200, 200]);
        job.pause();
        requests.iter().for_each(|(request, _)| assert_eq!(get_status(request), 503, "{request}"));
        assert_eq!(get_statuses(address), [200, 503, 200]);
        job.resume();
    }
}

#[test]
fn page_replaces_a_probe_and_a_route_does_not() {
    let listener = bind();
    HttpSink::attach(&listener).page("/healthz", Response::text("custom"));
    let (_job, _items) = start_collector(listener.lines("/livez"));
    assert_eq!(request(&listener, "GET /healthz").body, "custom");
    assert_eq!(request(&listener, "GET /livez").body, "ok\n");
    connect(&listener).post("/livez", "1").assert_status(200);
}

#[test]
fn outage_fails_health_and_fails_readiness_only_once_input_is_refused() {
    let listener = bind().limits(Limits { admission_time: Duration::from_millis(20), ..Limits::default() });
    let (address, bolt) = (listener.local_addr(), OutageBolt::default());
    let (_job, _items) = bolt.start_job(listener.lines("/").capacity(1).reply_when(ReplyWhen::Queued));
    bolt.set_blocked(true);
    assert_eq!(get_statuses(address), [200, 200, 503]);
    assert_eq!(request(&listener, "GET /healthz").body, "unavailable\n");
    wait_for(|| connect(&listener).post("/", "1\n".repeat(10_000)).status == 503);
    assert_eq!(get_statuses(address), [200, 503, 503]);
    bolt.set_blocked(false);
    wait_for(|| get_statuses(address) == [200, 200, 200]);
}

/// Waits twice on its barrier in each of `open`, its observer and `finish`.
#[derive(Clone)]
struct BarrierBolt(Arc<Barrier>);

impl BarrierBolt {
    fn wait_twice(&self) {
        (0..2).for_each(|_| _ = self.0.wait());
    }
}

impl Bolt<String> for BarrierBolt {
    type Out = ();

    fn open(&mut self, cx: &mut Context) -> Outcome {
        let (bolt, once) = (self.clone(), std::sync::Once::new());
        cx.observe(move |_| once.call_once(|| bolt.wait_twice()));
        self.wait_twice();
        Ok(())
    }

    fn execute(&mut self, _: String, _: &mut Output<()>) -> Outcome {
        Ok(())
    }

    fn finish(&mut self, _: &mut Output<()>) -> Outcome {
        self.wait_twice();
        Ok(())
    }
}

#[test]
fn port_is_live_while_starting_and_draining_and_while_an_observer_blocks() {
    let (listener, barrier) = (bind(), Arc::new(Barrier::new(2)));
    let [feed, slow_feed] = ["/feed", "/slow"].map(|path| HttpSink::attach(&listener).display(path));
    let (route, bolt) = (listener.lines("/"), BarrierBolt(Arc::clone(&barrier)));
    // This job keeps the port open after the other has drained or failed.
    let _feed_job = try_start_relay(listener.lines("/other"), feed).unwrap();
    let get_status = |path| request(&listener, &format!("GET {path}")).status;
    let starter = std::thread::spawn(move || {
        let topology = Topology::new("slow");
        topology.spout("in", route).sink("out", bolt);
        // Stages open in reverse order, so this feed is open while the bolt blocks.
        topology.spout("empty", spout::iter(Vec::<String>::new())).sink("feed", slow_feed);
        topology.start(create_config()).unwrap()
    });
    barrier.wait();
    let starting_statuses = ["/livez", "/readyz"].map(get_status);
    barrier.wait();
    let job = starter.join().unwrap();

    let mut blocked = connect(&listener);
    blocked.send(build_request("GET /healthz"));
    barrier.wait();
    let blocked_statuses = ["/livez", "/readyz"].map(get_status);
    barrier.wait();
    blocked.read_response().assert_status(200);

    job.handle().drain(TEST_TIMEOUT);
    barrier.wait();
    let draining_statuses = ["/livez", "/readyz"].map(get_status);
    job.handle().abort();
    let failed_statuses = get_statuses(listener.local_addr());
    barrier.wait();
    assert_eq!([starting_statuses, blocked_statuses, draining_statuses], [[200, 503], [200, 200], [200, 503]]);
    assert_eq!(failed_statuses, [503; 3]);
}
