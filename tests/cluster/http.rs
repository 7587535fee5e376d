//! HTTP connectors on a cluster: a listener runs on every worker, and an HTTP sink in one process.

use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::thread;
use std::time::{Duration, SystemTime};

use serde_json::{Value, json};
use spoutline::cluster::Storm;
use spoutline::listener::ReplyWhen;
use spoutline::{HttpListener, HttpSink, Topology, sink};

use crate::fake_storm::Cluster;
use crate::layout::{assert_rejected, describe_layout};
use crate::process::{TEST_TIMEOUT, get_shared_port, record};

/// Returns the first of three consecutive free ports, below the ephemeral range.
fn find_free_ports() -> u16 {
    let is_free = |port| TcpListener::bind(("127.0.0.1", port)).is_ok();
    std::iter::repeat_with(|| fastrand::u16(10_000..30_000)).find(|&first| (first..first + 3).all(is_free)).unwrap()
}

/// Sends a request, and returns the response's status code and the connection.
fn send_request(port: u16, line: &str, body: &str) -> (u16, BufReader<TcpStream>) {
    let mut socket = TcpStream::connect(("127.0.0.1", port)).unwrap();
    socket.set_read_timeout(Some(TEST_TIMEOUT)).unwrap();
    write!(socket, "{line} HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Length: {}\r\n\r\n{body}", body.len()).unwrap();
    let (mut reply, mut status) = (BufReader::new(socket), String::new());
    reply.read_line(&mut status).unwrap();
    (status.split(' ').nth(1).unwrap().parse().unwrap(), reply)
}

/// Runs `client` on another thread, and steps the cluster until it returns.
fn run_client<T: Send>(cluster: &mut Cluster, client: impl FnOnce() -> T + Send) -> T {
    thread::scope(|scope| {
        let client = scope.spawn(client);
        cluster.run_until(|_| client.is_finished());
        client.join().unwrap()
    })
}

#[test]
fn each_worker_listens_and_one_sink_serves_keyed_counts() {
    let port = get_shared_port(find_free_ports);
    let mut cluster = Cluster::run(|| {
        let (listener, http_sink) = (HttpListener::bind(port)?, HttpSink::bind(port + 2)?);
        let topology = Topology::new("test");
        let events = topology.spout("events", listener.json::<Value>("/")).portable();
        let events =
            events.event_time(|event| event["at"].as_i64().unwrap_or(0)).key_by(|event| event["key"].to_string());
        events.tasks(2).tumbling(Duration::from_secs(1)).count().portable().sink("items", http_sink.json("/items"));
        Ok(topology)
    });
    cluster.set_active(true);
    let (_, items) = send_request(port + 2, "GET /items", "");
    let at = SystemTime::UNIX_EPOCH.elapsed().unwrap().as_millis() as u64 + 2_000;
    let body = json!((0..60).map(|n| json!({ "key": n % 6, "at": at })).collect::<Vec<_>>()).to_string();
    let post = |port| send_request(port, "POST /", &body).0;
    let statuses = run_client(&mut cluster, || {
        thread::scope(|scope| {
            [port, port + 1].map(|port| scope.spawn(move || post(port))).map(|client| client.join().unwrap())
        })
    });
    assert_eq!(statuses, [200, 200]);

    // A reply means that the window has closed, and its result is in the sink.
    let results =
        items.lines().filter_map(|line| serde_json::from_str::<Value>(line.unwrap().strip_prefix("data:")?).ok());
    let mut counts: Vec<_> =
        results.take(6).map(|result| format!("{}={}", result["key"].as_str().unwrap(), result["value"])).collect();
    counts.sort();
    assert_eq!(counts, ["0=20", "1=20", "2=20", "3=20", "4=20", "5=20"]);
}

#[test]
fn status_reflects_own_items_and_is_503_while_deactivated() {
    let port = get_shared_port(find_free_ports);
    let mut cluster = Cluster::run(|| {
        let topology = Topology::new("test");
        let numbers = topology.spout("numbers", HttpListener::bind(port)?.json::<u64>("/")).portable();
        numbers.sink("check", sink::try_for_each(|n| if n == 13 { Err("unlucky") } else { Ok(()) }));
        Ok(topology)
    });
    cluster.set_active(true);
    let post = |n: u64| send_request(port, "POST /", &n.to_string()).0;
    let statuses = run_client(&mut cluster, || {
        thread::scope(|scope| {
            let clients: Vec<_> = (0..30).map(|n| scope.spawn(move || post(n))).collect();
            clients.into_iter().map(|client| client.join().unwrap()).collect::<Vec<_>>()
        })
    });
    assert_eq!(statuses, (0..30).map(|n| if n == 13 { 500 } else { 200 }).collect::<Vec<_>>());
    cluster.set_active(false);
    assert_eq!(post(1), 503);
    cluster.set_active(true);
    assert_eq!(run_client(&mut cluster, || post(1)), 200);
}

#[test]
fn listener_restarted_while_deactivated_rejects_requests() {
    let port = get_shared_port(find_free_ports);
    let mut cluster = Cluster::run(|| {
        let topology = Topology::new("test");
        let numbers = HttpListener::bind(port)?.json::<u64>("/").reply_when(ReplyWhen::Queued);
        topology.spout("numbers", numbers).portable().sink("seen", sink::for_each(record));
        Ok(topology)
    });
    cluster.set_active(false);
    cluster.restart(0);
    assert_eq!(send_request(port, "POST /", "1").0, 503);
    cluster.set_active(true);
    assert_eq!(send_request(port, "POST /", "2").0, 202);
    cluster.run_until(|cluster| !cluster.read_results().is_empty());
    assert_eq!(cluster.read_numbers(""), [2]);
}

#[test]
fn conflicting_or_ephemeral_ports_are_rejected() {
    let relay = |listener: u16, sink: u16, portable: bool| {
        move |topology: &Topology| {
            let items = topology.spout("in", HttpListener::bind(listener).unwrap().json::<Value>("/"));
            let items = if portable { items.portable() } else { items };
            items.sink("out", HttpSink::bind(sink).unwrap().json("/items"));
        }
    };
    let storm = Storm::new().workers(3);
    // The submitter binds none of the ports that the topology requests.
    let occupied = TcpListener::bind("127.0.0.1:0").unwrap();
    let pieces = describe_layout(&storm, relay(8080, occupied.local_addr().unwrap().port(), true));
    assert_eq!(pieces.unwrap(), ["3 process(es) for in ×3", "1 process(es) for out ×1"]);
    assert_rejected(&storm, "`in` has port 0", relay(0, 9000, true));
    assert_rejected(&storm, "`in` and `out` would both bind port 8082", relay(8080, 8082, true));
    assert_rejected(&storm, "up to 65535", relay(65_535, 9000, true));
    assert_rejected(&storm, "`in` runs on every worker and `out` cannot", relay(8080, 9000, false));
    assert_rejected(&Storm::new(), "`in` and `out` would both bind port 8080", relay(8080, 8080, false));
    let prebound = HttpListener::bind(0).unwrap();
    assert_rejected(&storm, "was already bound", |topology| {
        topology.spout("in", prebound.text("/")).sink("end", sink::discard())
    });
}

#[test]
fn stages_that_share_a_port_share_a_process() {
    let pieces = describe_layout(&Storm::new().workers(2), |topology| {
        let (listener, http_sink) = (HttpListener::bind(8080).unwrap(), HttpSink::bind(9000).unwrap());
        for path in ["/a", "/b"] {
            topology
                .spout(&format!("in{path}"), listener.text(path))
                .portable()
                .sink(&format!("out{path}"), http_sink.json(path));
        }
    });
    assert_eq!(pieces.unwrap(), ["2 process(es) for in/a ×2, in/b ×2", "1 process(es) for out/a ×1, out/b ×1"]);
}
