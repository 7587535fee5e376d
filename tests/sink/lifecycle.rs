//! Starting, stopping and scale.

use std::io::{BufRead, BufReader, Write};
use std::net::{Shutdown, SocketAddr};
use std::process::{Command, Stdio};
use std::sync::{Arc, Barrier};
use std::time::Duration;

use spoutline::sink::http::{HttpSink, Page};
use spoutline::{Topology, spout};

use crate::clients::{HttpClient, TIMEOUT, WebSocketClient, connect};
use crate::fixture::{Fixture, bind, create_config, format_numbers, wait_until};

/// Another test's client may have the port for a moment.
fn rebind(address: SocketAddr) -> HttpSink {
    let mut sink = None;
    wait_until("the port is free", || {
        sink = HttpSink::bind(address).ok();
        sink.is_some()
    });
    sink.unwrap()
}

#[test]
fn drain_delivers_the_backlog_to_a_lagging_client() {
    let fixture = Fixture::new(|items| items.websocket_only().backlog_bytes(64 << 20));
    let mut client = fixture.open_websocket("/items");
    let items: Vec<_> = (0..1500).map(|n| format!("{n:10000}")).collect();
    fixture.publish_all(&items);
    fixture.job.handle().drain(TIMEOUT);
    let (received, code, _) = client.read_until_close();
    assert!(received == items && code == 1001);
    fixture.job.join().unwrap();
}

/// 1 MB fits the kernel's buffers, so the sink has written it long before the client reads it. 15 MB does not fit.
#[test]
#[cfg(target_os = "linux")]
fn drain_waits_for_lagging_clients_that_send_nothing() {
    let cases = [100, 1500].map(|item_count| {
        let fixture = Fixture::new(|items| items.backlog_bytes(64 << 20));
        let clients = (fixture.open_websocket("/items"), fixture.open_sse("/items"));
        let items: Vec<_> = (0..item_count).map(|n| format!("{n:10000}")).collect();
        fixture.publish_all(&items);
        (fixture, clients, items)
    });
    cases.iter().for_each(|(fixture, ..)| fixture.job.handle().drain(TIMEOUT));
    // The length of this pause is the input of the test. A longer one does not change the result.
    std::thread::sleep(Duration::from_secs(6));
    for (fixture, (mut websocket, mut sse), expected) in cases {
        websocket.send("still here");
        let (received, code, _) = websocket.read_until_close();
        assert!(received == expected && code == 1001);
        assert!(sse.read_until_notice().0 == expected);
        fixture.job.join().unwrap();
    }
}

#[test]
#[cfg(target_os = "linux")]
fn websocket_that_lags_at_the_deadline_counts_as_cut_off() {
    let fixture = Fixture::new(|items| items);
    let _stalled = fixture.open_websocket("/items");
    fixture.publish_all((0..100).map(|n| format!("{n:10000}")));
    fixture.job.drain(Duration::from_secs(4)).unwrap();
    assert_eq!(fixture.sink.stats().paths["/items"].cut_off, 1);
}

#[test]
fn each_of_many_clients_gets_heartbeats() {
    let fixture: Fixture = Fixture::on(bind().heartbeat(Duration::from_millis(50)), |sink| sink.display("/items"));
    let mut clients: Vec<_> = (0..100).map(|_| fixture.connect()).collect();
    clients.iter_mut().for_each(|socket| socket.write_all(b"GET /items HTTP/1.0\r\n\r\n").unwrap());
    for socket in &clients {
        assert!(BufReader::new(socket).lines().any(|line| line.unwrap() == ":"));
    }
}

#[test]
fn maximum_durations_disable_timeouts() {
    let never = Duration::MAX;
    let sink = bind().heartbeat(never).request_timeout(never).client_timeout(never).wait_budget(never);
    let fixture: Fixture = Fixture::on(sink, |sink| sink.display("/items").backlog(4));
    let (mut client, items) =
        (fixture.open_websocket("/items"), Vec::from_iter((0..1000).map(|n| format!("{n:10000}"))));
    assert_eq!(fixture.request("GET /nowhere", "").status, 404);
    std::thread::scope(|scope| {
        scope.spawn(|| fixture.publish_all(&items));
        wait_until("the sink waits", || fixture.stats().lag > 0);
        assert!(client.read_items(1000) == items);
    });
}

#[test]
fn drain_with_an_idle_and_a_stalled_client_succeeds_and_frees_the_port() {
    let fixture = Fixture::new(|items| items.sse_only());
    let _stalled = fixture.open_sse("/items");
    fixture.publish_all((0..1500).map(|n| format!("{n:10000}")));
    let (mut idle, _silent) = (fixture.open_sse("/items"), fixture.connect());
    fixture.job.drain(Duration::from_secs(4)).unwrap();
    assert_eq!((idle.read_event().unwrap().name.as_str(), idle.read_event()), ("end", None));
    assert_eq!((fixture.sink.stats().paths["/items"].cut_off, fixture.sink.stats().connections), (1, 0));
    rebind(fixture.sink.local_addr());
}

#[test]
fn abort_sends_no_end_notice() {
    let fixture = Fixture::new(|items| items);
    let mut client = fixture.open_sse("/items");
    let _ = fixture.job.abort();
    assert!(client.read_event().is_none_or(|notice| notice.name == "cutoff"));
    rebind(fixture.sink.local_addr());
}

#[test]
fn panicking_formatter_stops_the_job_and_frees_the_port() {
    let fixture: Fixture = Fixture::on(bind(), |sink| sink.text("/items", |_| -> String { panic!("on purpose") }));
    assert!(fixture.publish("1").is_err());
    assert!(fixture.job.join().unwrap_err().to_string().contains("feed"));
    rebind(fixture.sink.local_addr());
}

#[test]
fn port_is_freed_if_the_job_never_starts() {
    let get_start_error = |second: fn(&HttpSink, &Topology)| {
        let (feed, topology) = (bind(), Topology::new("refused"));
        topology.spout("one", spout::iter([1])).sink("first", feed.json("/items"));
        second(&feed, &topology);
        let error = topology.start(create_config()).unwrap_err().to_string();
        rebind(feed.local_addr());
        error
    };
    let twice =
        get_start_error(|feed, topology| topology.spout("two", spout::iter([2])).sink("second", feed.json("items/")));
    assert!(twice.contains("is used twice"), "{twice}");
    assert!(get_start_error(|feed, _| feed.page("/items", Page::text(""))).contains("both a page and a stream"));

    let address = bind().local_addr();
    rebind(address);
}

#[test]
fn job_can_be_stopped_and_started_on_one_port() {
    let mut sink = bind();
    for round in 0..100 {
        let (address, fixture) = (sink.local_addr(), Fixture::on(sink, |sink| sink.display("/items")));
        fixture.publish_all([round]);
        assert_eq!(fixture.open_sse("/items").read_items(1), [round.to_string()]);
        fixture.drain();
        sink = rebind(address);
    }
}

#[test]
fn client_in_the_listen_backlog_gets_all_items_of_a_short_job() {
    let (feed, topology) = (bind(), Topology::new("short"));
    let mut socket = connect(feed.local_addr());
    socket.write_all(b"GET /items HTTP/1.0\r\n\r\n").unwrap();
    topology.spout("numbers", spout::iter(0..3)).sink("feed", feed.json("/items"));
    topology.start(create_config()).unwrap().join().unwrap();
    let stream = std::io::read_to_string(socket).unwrap();
    let data: Vec<_> = stream.lines().filter_map(|line| line.strip_prefix("data: ")).collect();
    assert_eq!(data[..3], format_numbers(0..3));
}

#[test]
fn half_closed_client_consumes_no_held_item() {
    let fixture = Fixture::new(|items| items);
    fixture.publish("held").unwrap();
    // A page blocks the sink's thread, which then polls the request and the half-close together.
    let barrier = Arc::new(Barrier::new(2));
    let page_barrier = barrier.clone();
    fixture.sink.page_with("/", move |_| {
        page_barrier.wait();
        page_barrier.wait();
        Page::text("")
    });
    let mut busy = fixture.connect();
    busy.write_all(b"GET / HTTP/1.0\r\n\r\n").unwrap();
    barrier.wait();
    let mut half_closed = fixture.connect();
    half_closed.write_all(b"GET /items HTTP/1.0\r\n\r\n").unwrap();
    half_closed.shutdown(Shutdown::Write).unwrap();
    barrier.wait();
    assert_eq!(HttpClient::read(half_closed).unwrap().status, 400);
    assert_eq!(fixture.open_sse("/items").read_items(1), ["held"]);
}

#[test]
fn reconnect_at_the_connection_limit_is_accepted() {
    let fixture: Fixture = Fixture::on(bind().max_connections(3), |sink| sink.display("/items"));
    // A page blocks the sink's thread, which then polls a request, the close and the new client together.
    let barrier = Arc::new(Barrier::new(2));
    let page_barrier = barrier.clone();
    fixture.sink.page_with("/", move |_| {
        (0..2).for_each(|_| _ = page_barrier.wait());
        Page::text("")
    });
    let (mut busy, mut other, leaving) = (fixture.connect(), fixture.connect(), fixture.connect());
    HttpClient::request(leaving.try_clone().unwrap(), "GET /items", "").unwrap();
    busy.write_all(b"GET / HTTP/1.1\r\nHost: test\r\n\r\n").unwrap();
    barrier.wait();
    other.write_all(b"GET /items HTTP/1.1\r\nHost: test\r\n\r\n").unwrap();
    // A child process of another test can hold a copy of the descriptor, so a drop might not close it.
    leaving.shutdown(Shutdown::Both).unwrap();
    let reconnected = fixture.connect();
    barrier.wait();
    assert_eq!(HttpClient::request(reconnected, "GET /items", "").unwrap().status, 200);
}

#[test]
fn paths_share_a_port_end_independently_and_allow_several_tasks() {
    let (feed, topology) = (bind(), Topology::new("paths"));
    let ((short, first), (long, second)) = (spout::input::<u32>(64), spout::input::<u32>(64));
    topology.spout("short", first).shuffle().tasks(3).sink("a", feed.json("/a"));
    topology.spout("long", second).sink("b", feed.display("/b"));
    let job = topology.start(create_config()).unwrap();
    let mut a = HttpClient::request(connect(feed.local_addr()), "GET /a", "").unwrap();
    let mut b = WebSocketClient::open(connect(feed.local_addr()), "/b").unwrap();

    (0..1000).for_each(|n| short.send(n).unwrap());
    drop(short);
    let (mut items, notice) = a.read_until_notice();
    items.sort_by_key(|n| n.parse::<u32>().unwrap());
    assert_eq!((items, notice.name.as_str()), (format_numbers(0..1000), "end"));
    long.send(7).unwrap();
    assert_eq!(b.read_items(1), ["7"]);
    drop(b);

    let report = job.drain(TIMEOUT).unwrap();
    let published = report.metrics.samples().iter().filter(|sample| sample.name.ends_with("sink_published_total"));
    let mut published: Vec<_> = published.map(|sample| sample.value as u64).collect();
    published.sort_unstable();
    assert_eq!(published, [1, 1000]);
}

#[test]
fn undelivered_items_count_as_dropped() {
    let fixture = Fixture::new(|items| items.backlog(4));
    fixture.publish_all(0..10);
    assert_eq!(fixture.stats().dropped, 6);
    fixture.job.drain(TIMEOUT).unwrap();
    assert_eq!(fixture.sink.stats().paths["/items"].dropped, 10);
}

#[test]
fn idle_sink_does_not_wake() {
    let fixture = Fixture::new(|items| items);
    let _clients: Vec<_> = (0..50).map(|_| (fixture.open_sse("/items"), fixture.open_websocket("/items"))).collect();
    wait_until("an interval has no wake-up", || {
        let before = fixture.sink.stats().wake_ups;
        std::thread::sleep(Duration::from_millis(1200));
        fixture.sink.stats().wake_ups == before
    });
}

/// The clients run in a second copy of this test, so that neither process needs a descriptor for both ends.
#[test]
fn ten_thousand_clients_share_one_thread() {
    let limit = rlimit::increase_nofile_limit(12_000).unwrap();
    assert!(limit >= 12_000, "this test needs 12,000 descriptors, and the hard limit is {limit}");
    if let Ok(address) = std::env::var("SINK_UNDER_TEST") {
        let connect = || connect(address.parse().unwrap());
        let mut sse: Vec<_> = (0..5000).map(|_| HttpClient::request(connect(), "GET /items", "").unwrap()).collect();
        let mut plain: Vec<_> = (0..5000).map(|_| WebSocketClient::open(connect(), "/items").unwrap()).collect();
        assert!(sse.iter_mut().all(|client| client.read_items(3) == format_numbers(0..3)));
        assert!(plain.iter_mut().all(|client| client.read_items(3) == format_numbers(0..3)));
        return;
    }

    let fixture = Fixture::new(|items| items);
    let mut clients = Command::new(std::env::current_exe().unwrap());
    clients.args(["--exact", "lifecycle::ten_thousand_clients_share_one_thread"]).stdout(Stdio::piped());
    let clients = clients.env("SINK_UNDER_TEST", fixture.sink.local_addr().to_string()).spawn().unwrap();
    for connected in (1000..=10_000).step_by(1000) {
        wait_until("more clients have connected", || fixture.stats().clients() >= connected);
    }
    if let Ok(threads) = std::fs::read_dir("/proc/self/task") {
        assert!(threads.count() < 1000);
    }
    fixture.publish_all(0..3);
    let outcome = clients.wait_with_output().unwrap();
    assert!(outcome.status.success(), "{}", String::from_utf8_lossy(&outcome.stdout));
    fixture.disconnect(());
}

#[test]
fn ids_differ_between_runs_when_the_host_seeds_its_random_generator() {
    let read_first_id = || {
        fastrand::seed(42);
        let fixture = Fixture::new(|items| items);
        let mut client = fixture.open_sse("/items");
        fixture.publish("item").unwrap();
        assert_eq!(client.read_items(1), ["item"]);
        client.last_id
    };
    assert_ne!(read_first_id(), read_first_id());
}
