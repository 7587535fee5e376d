//! HTTP, JSON, string-keyed windows and a feed with one client, with or without a state directory.

use std::io::{BufRead, BufReader, Write};
use std::net::{SocketAddr, TcpStream};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use harness::run_wrk;
use spoutline::window::Windowed;
use spoutline::{Config, HttpListener, HttpSink, Topology};

use crate::events::{Event, format_post_script};

const CONNECTION_COUNT: u64 = 64;
const TIMEOUT: Duration = Duration::from_secs(60);

/// Returns the figures of three seconds of load. Checks that the feed's rows add up to the events that were sent.
pub fn measure(events_per_request: u64, is_durable: bool) -> [f64; 3] {
    let (listener, topology) = (HttpListener::bind(0).unwrap(), Topology::new("usage"));
    let http_sink = HttpSink::attach(&listener);
    topology
        .spout("events", listener.json::<Event>("/events"))
        .key_by_ref(|event| &event.tenant)
        .named("totals")
        .tumbling(Duration::from_secs(1))
        .sum(|event| event.units)
        .sink("feed", http_sink.json("/feed"));
    let (directory, config) = (tempfile::tempdir().unwrap(), Config::default());
    let job = topology.start(if is_durable { config.state_dir(directory.path()) } else { config }).unwrap();

    let (address, feed_total) = (listener.local_addr(), AtomicU64::new(0));
    thread::scope(|scope| {
        scope.spawn(|| sum_feed(address, &feed_total));
        let report = run_wrk(&listener.url("/"), CONNECTION_COUNT, 3, &format_post_script(events_per_request));
        let started_at = Instant::now();
        while feed_total.load(Relaxed) < report.request_count * events_per_request && started_at.elapsed() < TIMEOUT {
            thread::sleep(Duration::from_millis(5));
        }
        job.drain(TIMEOUT).unwrap();
        let expected = report.request_count..=report.request_count + CONNECTION_COUNT;
        assert!(expected.contains(&(feed_total.load(Relaxed) / events_per_request)));
        report.figures
    })
}

/// Adds the value of each row to `total`, until the feed ends.
fn sum_feed(address: SocketAddr, total: &AtomicU64) {
    let mut stream = TcpStream::connect(address).unwrap();
    stream.write_all(b"GET /feed?from=backlog HTTP/1.0\r\n\r\n").unwrap();
    for line in BufReader::new(stream).lines().map(Result::unwrap) {
        if let Some(data) = line.strip_prefix("data: ").filter(|data| data.starts_with("{\"key\"")) {
            total.fetch_add(serde_json::from_str::<Windowed<&str, u64>>(data).unwrap().value, Relaxed);
        }
    }
}
