//! The popular SSE and WebSocket clients of Python, Node and Chromium, through network faults and a restart.
//!
//! These tests are ignored unless `.ci/checks/clients`, which installs the clients and the proxies, runs them.
#![cfg(feature = "http")]

mod forwarder;
#[path = "../support/programs.rs"]
mod programs;
mod reports;
#[path = "../support/wait.rs"]
mod wait;

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, UNIX_EPOCH};

use serde_json::{Value, json};
use spoutline::net::{Auth, Principal};
use spoutline::sink::http::Page;
use spoutline::spout::InputHandle;
use spoutline::{Config, HttpListener, HttpSink, Job, Topology, spout};
use tempfile::TempDir;

use forwarder::Forwarder;
use programs::{Peer, find_free_address};
use reports::Reports;
use wait::wait_until;

/// The clients that the standard tells to give up for good at a proxy's 502 or 503.
const EVENT_SOURCES: [&str; 4] = ["node-EventSource", "eventsource", "chromium-EventSource", "event-source-polyfill"];

const OTHER_CLIENTS: [&str; 14] = [
    "requests",
    "sseclient-py",
    "sseclient",
    "httpx-sse",
    "aiohttp-sse-client",
    "websockets",
    "websocket-client",
    "node-WebSocket",
    "ws",
    "chromium-WebSocket",
    "fetch-event-source",
    "spoutline",
    "spoutline-renewing",
    "spoutline-timeout",
];

const CLIENT_COUNT: usize = EVENT_SOURCES.len() + OTHER_CLIENTS.len();

const PAGE: &str = "<!doctype html><script src=polyfill.js></script><script type=module src=clients.js></script>";

fn get_node_modules() -> PathBuf {
    std::env::var_os("NODE_MODULES").expect("NODE_MODULES is the directory of the npm packages").into()
}

/// A job that serves its feed, its pages and its health on one port.
struct Service {
    feeds: HttpSink,
    input: InputHandle<Value>,
    job: Job,
}

impl Service {
    fn start(address: SocketAddr, state_directory: &Path) -> Self {
        // A bearer token is the time at which it expires, in epoch milliseconds.
        let listener = HttpListener::bind(address).unwrap().auth(Auth::identify(|request| {
            let millis = request.header("authorization").map(|value| value["Bearer ".len()..].parse().unwrap());
            let expiry = millis.map(|millis| UNIX_EPOCH + Duration::from_millis(millis));
            Ok(expiry.into_iter().fold(Principal::new("user"), Principal::with_expiry))
        }));
        let feeds = HttpSink::attach(&listener).heartbeat(Duration::from_millis(600));
        feeds.page("/", Page::html(PAGE));
        feeds.page("/spoutline.js", Page::client_script());
        feeds.page("/clients.js", Page::new(200, "text/javascript", include_str!("clients.js")));
        for (path, file) in [
            ("/polyfill.js", "event-source-polyfill/src/eventsource.js"),
            ("/fetch-event-source/fetch", "@microsoft/fetch-event-source/lib/esm/fetch.js"),
            ("/fetch-event-source/parse", "@microsoft/fetch-event-source/lib/esm/parse.js"),
        ] {
            feeds.page(path, Page::new(200, "text/javascript", std::fs::read(get_node_modules().join(file)).unwrap()));
        }
        let (topology, (input, spout)) = (Topology::new("clients"), spout::input(16));
        // Held items would hide a client's failure to resume.
        topology.spout("input", spout).sink("feed", feeds.json("/items").hold_for_first_client(false));
        let job = topology.start(Config::default().pinning(false).state_dir(state_directory)).unwrap();
        Self { feeds, input, job }
    }

    fn publish(&self, numbers: [u64; 2]) {
        numbers.into_iter().for_each(|n| self.input.send_with_receipt(json!({ "n": n })).unwrap().wait().unwrap());
    }
}

fn start_clients(address: SocketAddr, reports: &Arc<Reports>) -> [Peer; 3] {
    let python = Peer::start("python", |command, _| {
        command.args(["tests/clients/clients.py", &address.to_string()]).stdout(reports.create_pipe());
    });
    let node = Peer::start("node", |command, directory| {
        let client_script = include_str!("../../src/connector/push/spoutline.js");
        let files = [("clients.js", include_str!("clients.js")), ("spoutline.js", client_script)];
        for (name, text) in files.into_iter().chain([("package.json", r#"{"type":"module"}"#)]) {
            std::fs::write(directory.join(name), text).unwrap();
        }
        #[cfg(unix)]
        std::os::unix::fs::symlink(get_node_modules(), directory.join("node_modules")).unwrap();
        command.args(["--no-warnings", "--experimental-eventsource", "clients.js", &address.to_string()]);
        command.current_dir(directory).stdout(reports.create_pipe());
    });
    [python, node, Peer::start_chromium(&format!("http://{address}/"), reports.create_pipe())]
}

/// Runs every client against `entry_address`, which leads to `job_address`. `outage_status` is what a proxy there
/// answers while the job is down.
fn follow_feed(entry_address: SocketAddr, job_address: SocketAddr, outage_status: Option<u16>) {
    let (state_directory, reports) = (TempDir::new().unwrap(), Arc::new(Reports::default()));
    let service = Service::start(job_address, state_directory.path());
    let (forwarder, address) = Forwarder::start(entry_address);
    wait_until("the job is reachable", || is_ready(entry_address));
    let _clients = start_clients(address, &reports);
    let expect_items =
        |last| EVENT_SOURCES.iter().chain(&OTHER_CLIENTS).for_each(|name| reports.expect_items(name, last));
    let wait_for_heartbeats = || {
        wait_until("all clients are connected", || service.feeds.stats().clients() == CLIENT_COUNT as u64);
        let expected_count = forwarder.count_heartbeats() + 2 * CLIENT_COUNT;
        wait_until("all clients have had a heartbeat", || forwarder.count_heartbeats() >= expected_count);
    };

    // The first fault precedes the first item, so a client has only the position to resume from.
    wait_for_heartbeats();
    forwarder.interrupt(|| service.publish([1, 2]));
    expect_items(2);
    service.publish([3, 4]);
    expect_items(4);
    wait_for_heartbeats();
    forwarder.interrupt(|| service.publish([5, 6]));
    expect_items(6);

    reports.expect_text("spoutline-renewing", "the credential has expired");
    reports.expect_text("spoutline-expired:status", "closed HTTP 401");
    reports.expect_text("spoutline-timeout:status", "reconnecting no data for 400 ms");

    // A stream with no item in it ends, and then the job is down.
    service.feeds.disconnect("user");
    reports.expect_text("chromium-WebSocket", "disconnected the principal");
    wait_for_heartbeats();
    service.job.drain(Duration::from_secs(30)).unwrap();
    let error = outage_status.map_or("Failed to fetch".into(), |status| format!("HTTP {status}"));
    reports.expect_text("spoutline:status", &format!("reconnecting {error}"));

    let service = Service::start(job_address, state_directory.path());
    service.publish([7, 8]);
    let event_sources = EVENT_SOURCES.iter().filter(|_| outage_status.is_none());
    event_sources.chain(&OTHER_CLIENTS).for_each(|name| reports.expect_items(name, 8));
}

fn is_ready(address: SocketAddr) -> bool {
    let mut status_line = [0; 12];
    let response = TcpStream::connect(address).and_then(|mut socket| {
        socket.write_all(b"GET /readyz HTTP/1.0\r\n\r\n")?;
        socket.read_exact(&mut status_line)
    });
    response.is_ok() && status_line.ends_with(b" 200")
}

#[test]
#[ignore = "needs the clients"]
fn every_client_gets_each_item_once() {
    let address = find_free_address();
    follow_feed(address, address, None);
}

#[test]
#[ignore = "needs the clients and nginx"]
fn every_client_gets_each_item_once_behind_nginx() {
    let (proxy_address, job_address) = (find_free_address(), find_free_address());
    let _nginx = Peer::start_nginx(include_str!("nginx.conf"), proxy_address, job_address);
    follow_feed(proxy_address, job_address, Some(502));
}

#[test]
#[ignore = "needs the clients and HAProxy"]
fn every_client_gets_each_item_once_behind_haproxy() {
    let (proxy_address, job_address) = (find_free_address(), find_free_address());
    let _haproxy = Peer::start("haproxy", |command, _| {
        command.args(["-db", "-q", "-f", "tests/clients/haproxy.cfg"]);
        command.env("FRONT", proxy_address.to_string()).env("BACK", job_address.to_string());
    });
    follow_feed(proxy_address, job_address, Some(503));
}
