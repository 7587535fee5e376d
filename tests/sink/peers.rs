//! Real peers. These tests are ignored unless `.ci/checks/sink`, which installs the peers, runs them.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::process::{Command, Stdio};
use std::time::Duration;

use serde_json::{Value, json};
use spoutline::sink::http::{Page, Received};
use spoutline::{Topology, sink, spout};
use tempfile::TempDir;

use crate::clients::{HttpClient, WebSocketClient, connect};
use crate::fixture::{Fixture, bind, create_config, format_numbers, wait_until};
use crate::incoming::start_echo_job;
use crate::programs::{Peer, find_free_address};

fn start_nginx(proxy_address: SocketAddr, sink_address: SocketAddr) -> Peer {
    Peer::start_nginx(include_str!("nginx.conf"), proxy_address, sink_address)
}

#[test]
#[ignore = "needs curl"]
fn curl_reads_a_stream_to_its_clean_end() {
    let fixture = Fixture::new(|items| items);
    fixture.publish("held").unwrap();
    let mut curl = Command::new("curl");
    curl.args(["--disable", "--silent", "--fail", "--no-buffer", "--http2", "--noproxy", "*", "--max-time", "60"]);
    let curl = curl.arg(fixture.sink.url("/items")).stdout(Stdio::piped()).spawn().unwrap();
    wait_until("curl listens", || fixture.stats().sse_clients == 1);
    fixture.publish("two\nlines").unwrap();
    fixture.drain();
    let output = curl.wait_with_output().unwrap();
    let text = String::from_utf8(output.stdout).unwrap();
    let lines: Vec<_> = text.lines().filter(|line| !line.starts_with("id: ")).collect();
    assert_eq!(lines[..7], ["", "data: held", "", "data: two", "data: lines", "", "event: end"]);
    assert!(output.status.success());
}

#[test]
#[ignore = "needs nginx"]
fn nginx_does_not_buffer_events_or_time_out_idle_streams() {
    // Without heartbeats, no later write could flush the event from a proxy's buffer.
    for heartbeat in [Duration::ZERO, Duration::from_millis(250)] {
        let fixture: Fixture = Fixture::on(bind().heartbeat(heartbeat), |sink| sink.display("/items"));
        let proxy_address = find_free_address();
        let _nginx = start_nginx(proxy_address, fixture.sink.local_addr());
        let mut socket = connect(proxy_address);
        std::io::Write::write_all(&mut socket, b"GET /items HTTP/1.0\r\nHost: sink.test\r\n\r\n").unwrap();
        let (mut sse, mut plain) =
            (HttpClient::read(socket).unwrap(), WebSocketClient::open(connect(proxy_address), "/items").unwrap());
        while !heartbeat.is_zero() && sse.comment_count < 16 {
            assert_eq!(sse.read_block(), Some(None));
        }
        fixture.publish("now").unwrap();
        assert_eq!([sse.read_items(1), plain.read_items(1)], [["now"]; 2]);
        assert_eq!(fixture.stats().clients(), 2);
    }
}

#[test]
#[ignore = "needs Chromium and nginx"]
fn chromium_subscribes_and_reconnects_without_loss() {
    let (feed, topology) = (bind().heartbeat(Duration::from_millis(250)), Topology::new("browser"));
    feed.page("/", Page::html("<!doctype html><script type=module src=page.js></script>"));
    feed.page("/page.js", Page::new(200, "text/javascript", include_str!("page.js")));
    let ((input, spout), (reports, collect)) = (spout::input::<&str>(16), sink::collect::<Received>());
    let items = feed.display("/items").event(|item: &&str| if *item == "named" { "tick" } else { "" });
    topology.spout("input", spout).sink("items", items);
    topology.spout("reports", feed.incoming("/report")).sink("collect", collect);
    let _job = topology.start(create_config()).unwrap();

    let publish =
        |items: &[&'static str]| items.iter().for_each(|item| input.send_with_receipt(item).unwrap().wait().unwrap());
    let expect = |expected: Value| {
        let mut last = String::new();
        while serde_json::from_str::<Value>(&last).ok().as_ref() != Some(&expected) {
            let report = reports.recv_timeout(Duration::from_secs(60));
            last = report.unwrap_or_else(|| panic!("the page last saw {last}")).message.as_text().unwrap().into();
        }
    };
    let (proxy_address, sink_address) = (find_free_address(), feed.local_addr());
    let proxy = start_nginx(proxy_address, sink_address);
    let _browser = Peer::start_chromium(&format!("http://{proxy_address}/?direct={sink_address}"), Stdio::null());
    let foreign = ["refused"; 2];
    expect(json!({ "sse": [], "named": [], "plain": [], "envelope": ["position"], "foreign": foreign }));
    wait_until("all three listen", || feed.stats().paths["/items"].clients() == 3);

    let (text, in_sse) = (" é\r\n\nevent: forged\rid: 9", " é\n\nevent: forged\nid: 9");
    publish(&[text, "", "named"]);
    let (plain, mut sse, mut envelope) = ([text, "", "named"], vec![in_sse, ""], vec!["position", text, "", "named"]);
    expect(json!({ "sse": sse, "named": ["named"], "plain": plain, "envelope": envelope, "foreign": foreign }));

    drop(proxy);
    wait_until("all are gone", || feed.stats().clients() == 0);
    publish(&["while away", "too"]);
    let _proxy = start_nginx(proxy_address, sink_address);
    wait_until("two are back", || feed.stats().paths["/items"].clients() == 2);
    publish(&["live"]);
    [&mut sse, &mut envelope].into_iter().for_each(|seen| seen.extend(["while away", "too", "live"]));
    expect(json!({ "sse": sse, "named": ["named"], "plain": plain, "envelope": envelope, "foreign": foreign }));
}

#[test]
#[ignore = "needs Chromium"]
fn chromium_link_from_another_origin_leaves_held_items_for_the_feed_client() {
    let (feed, site) = (Fixture::new(|items| items), Fixture::new(|items| items));
    feed.publish_all(0..100);
    let url = feed.sink.url("/items");
    let html = format!("<link rel=prefetch href={url}?a><img src={url}?b><body onload=\"location = '{url}'\">");
    site.sink.page("/", Page::html(html));
    let browser = Peer::start_chromium(&site.sink.url("/"), Stdio::null());
    wait_until("the browser has been sent the items", || feed.stats().bytes_sent > 2000);
    assert_eq!(feed.open_sse("/items").read_items(100), format_numbers(0..100));
    drop(browser);
}

#[test]
#[ignore = "needs the Autobahn suite"]
fn autobahn_finds_no_failed_case() {
    let ((feed, _job), directory) = (start_echo_job(16 << 20), TempDir::new().unwrap());
    // Groups 12 and 13 test compression, which the sink does not offer.
    let servers = json!([{ "agent": "sink", "url": feed.websocket_url("/") }]);
    let spec = json!({ "outdir": "reports", "servers": servers, "cases": ["*"], "exclude-cases": ["12.*", "13.*"] });
    std::fs::write(directory.path().join("spec.json"), spec.to_string()).unwrap();
    let mut wstest = Command::new(std::env::var("WSTEST").expect("WSTEST is the path of wstest"));
    let output = wstest.args(["-m", "fuzzingclient", "-s", "spec.json"]).current_dir(&directory).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));

    let index: Value =
        serde_json::from_slice(&std::fs::read(directory.path().join("reports/index.json")).unwrap()).unwrap();
    let (cases, mut counts) = (index["sink"].as_object().unwrap(), BTreeMap::<_, usize>::new());
    for (case, result) in cases {
        let results = ["behavior", "behaviorClose"].map(|field| result[field].as_str().unwrap());
        assert!(
            results.iter().all(|behavior| ["OK", "NON-STRICT", "INFORMATIONAL"].contains(behavior)),
            "{case}: {result}"
        );
        *counts.entry(results[0]).or_default() += 1;
    }
    println!("Autobahn: {counts:?}");
    assert!(cases.len() >= 301);
}
