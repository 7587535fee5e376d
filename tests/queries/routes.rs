//! `HttpListener::query`, over real sockets.

use std::net::SocketAddr;
use std::time::Duration;

use spoutline::listener::{HttpListener, Limits};
use spoutline::net::{Auth, Denied, Principal, Response};
use spoutline::spout::InputHandle;
use spoutline::window::PendingQuery;
use spoutline::{Config, Job, Topology, sink, spout};

use crate::client::{self, Client, build_post};
use crate::support::{Event, Queries, TEST_TIMEOUT, create_config, create_event};

fn add_usage_route(listener: &HttpListener, queries: &Queries) {
    listener.query(
        "/usage/{tenant}",
        &queries.totals,
        |request| match (request.param("tenant").unwrap(), request.principal()) {
            (tenant, Some(principal)) if tenant != principal.name() => Err(Denied::forbidden("another tenant")),
            (tenant, _) if tenant == "panic" => panic!("get_key"),
            (tenant, _) => Ok(tenant.into()),
        },
        |total| match total {
            2 => panic!("respond"),
            3 => Response::json(&total).header("cache-control", "max-age=5"),
            _ => Response::json(&total),
        },
    );
}

fn get(address: SocketAddr, target: &str) -> client::Response {
    Client::connect(address).request(format!("GET {target} HTTP/1.1\r\nHost: test\r\n\r\n"))
}

/// Starts a job whose listener has only a query route.
fn start_query_only_job(listener: &HttpListener) -> (InputHandle<Event>, Job) {
    let ((input, spout), queries, topology) = (spout::input(16), Queries::default(), Topology::new("query-only"));
    add_usage_route(listener, &queries);
    queries.add_totals(topology.spout("events", spout), 2).sink("end", sink::discard());
    (input, topology.start(create_config()).unwrap())
}

#[test]
fn query_only_listener_serves_get_and_head_and_survives_panics_in_hooks() {
    let listener = HttpListener::bind(0).unwrap();
    let (address, (input, job)) = (listener.local_addr(), start_query_only_job(&listener));
    input.send(create_event(0, "a b", 0)).unwrap();
    let response = get(address, "/usage/a%20b").assert_status(200);
    assert_eq!((&*response.body, response.header("cache-control")), ("1", Some("no-store")));
    let mut client = Client::connect(address);
    let head = client.send("HEAD /usage/x HTTP/1.1\r\nHost: test\r\n\r\n").try_read_head().unwrap();
    assert_eq!((head.status, head.header("content-length")), (200, Some("1")));
    client.post("/usage/x", "1").assert_status(405);

    get(address, "/usage/panic").assert_status(500);
    input.send(create_event(1, "a b", 0)).unwrap();
    get(address, "/usage/a%20b").assert_status(500);
    input.send(create_event(2, "a b", 0)).unwrap();
    let response = get(address, "/usage/a%20b").assert_status(200);
    assert!(response.head.contains("max-age=5") && !response.head.contains("no-store"), "{response:?}");
    job.drain(TEST_TIMEOUT).unwrap();
}

#[test]
fn inline_listener_answers_with_each_accepted_event() {
    let (listener, queries) = (HttpListener::bind(0).unwrap().inline(true), Queries::default());
    listener.query("/total", &queries.totals, |_| Ok("a".to_owned()), |total| Response::json(&total));
    let topology = Topology::new("inline");
    queries.add_totals(topology.spout("events", listener.json("/events")), 2).sink("end", sink::discard());
    let (address, job) = (listener.local_addr(), topology.start(create_config()).unwrap());
    for count in 1..=20 {
        let body = serde_json::to_vec(&create_event(count, "a", 0)).unwrap();
        Client::connect(address).request(build_post("/events", &[], &body)).assert_status(200);
        assert_eq!(get(address, "/total").assert_status(200).body, count.to_string());
    }
    job.drain(TEST_TIMEOUT).unwrap();
}

#[test]
fn get_key_receives_the_principal_and_can_refuse() {
    let auth =
        Auth::identify(|request| request.query("user").map(Principal::new).ok_or(Denied::unauthorized("no user")));
    let listener = HttpListener::bind(0).unwrap().auth(auth);
    let (address, (_input, job)) = (listener.local_addr(), start_query_only_job(&listener));
    get(address, "/usage/a").assert_status(401);
    get(address, "/usage/a?user=b").assert_status(403).assert_body_contains("another tenant");
    get(address, "/usage/a?user=a").assert_status(200);
    job.drain(TEST_TIMEOUT).unwrap();
}

#[test]
fn incomplete_state_gives_504_and_a_stage_that_is_not_running_503() {
    let timeout = Duration::from_millis(250);
    let limits = Limits { admission_time: timeout, processing_time: timeout, ..Limits::default() };
    let listener = HttpListener::bind(0).unwrap().limits(limits);
    let detached = Queries::default();
    listener.query("/detached", &detached.totals, |_| Ok(String::new()), |total| Response::json(&total));
    let (address, (input, job)) = (listener.local_addr(), start_query_only_job(&listener));
    let response = get(address, "/detached").assert_status(503).assert_body_contains("not running");
    assert!(response.header("retry-after").is_some());
    job.pause();
    input.send(create_event(0, "a", 0)).unwrap();
    get(address, "/usage/a").assert_status(504);
    job.drain(TEST_TIMEOUT).unwrap();
}

fn start_durable_job(config: Config) -> (SocketAddr, Job, PendingQuery<String, u64>) {
    let (listener, queries, topology) = (HttpListener::bind(0).unwrap(), Queries::default(), Topology::new("durable"));
    add_usage_route(&listener, &queries);
    queries.add_totals(topology.spout("events", listener.json("/events")), 2).sink("end", sink::discard());
    let before_start = queries.totals.get_async("a");
    (listener.local_addr(), topology.start(config).unwrap(), before_start)
}

#[test]
fn first_query_after_a_crash_waits_for_the_replay_of_records_with_many_items() {
    let directory = tempfile::tempdir().unwrap();
    let config = create_config().state_dir(directory.path()).checkpoint_every(Duration::from_secs(3_600));
    let body = serde_json::to_vec(&vec![create_event(0, "a", 0); 1_500]).unwrap();
    let mut expected = 0;
    for _ in 0..3 {
        let (address, job, mut before_start) = start_durable_job(config.clone());
        assert_eq!(get(address, "/usage/a").assert_status(200).body, expected.to_string());
        assert_eq!(before_start.try_take(), Some(Ok(expected)));
        for _ in 0..2 {
            Client::connect(address).request(build_post("/events", &[], &body)).assert_status(200);
            expected += 1_500;
            assert_eq!(get(address, "/usage/a").assert_status(200).body, expected.to_string());
        }
        _ = job.abort();
    }
}
