//! Metrics, health and the live page, over real sockets.

#![cfg(feature = "monitor")]

#[path = "../support/wait.rs"]
mod wait;

use std::io::{Read, Write};
use std::net::TcpStream;
use std::process::{Command, Stdio};
use std::time::Duration;

use spoutline::monitor::{Monitor, prometheus};
use spoutline::{Bolt, Config, Context, Job, Outcome, Output, Spout, Topology, sink, spout};
use wait::wait_for;

const SPECIAL_TEXT: &str = "a\"b\\c\n<script>&";

fn request(monitor: &Monitor, method: &str, path: &str) -> (u16, String) {
    request_with_host(monitor, "127.0.0.1", method, path)
}

/// Sends `Host: {host}:PORT`, with the bound port.
fn request_with_host(monitor: &Monitor, host: &str, method: &str, path: &str) -> (u16, String) {
    let url = monitor.url("/");
    let address = url.trim_start_matches("http://").trim_end_matches('/');
    let port = address.rsplit_once(':').unwrap().1;
    let (mut socket, mut reply) = (TcpStream::connect(address).unwrap(), String::new());
    socket.set_read_timeout(Some(wait::TEST_TIMEOUT)).unwrap();
    write!(socket, "{method} {path} HTTP/1.1\r\nHost: {host}:{port}\r\nConnection: close\r\n\r\n").unwrap();
    socket.read_to_string(&mut reply).unwrap();
    (reply[9..12].parse().unwrap(), reply.split_once("\r\n\r\n").unwrap().1.to_owned())
}

fn get(monitor: &Monitor, path: &str) -> (u16, String) {
    request(monitor, "GET", path)
}

fn start_monitored(topology: Topology) -> (Job, Monitor) {
    let job = topology.start(Config::default()).unwrap();
    let monitor = Monitor::serve(0, job.handle()).unwrap();
    (job, monitor)
}

/// Reports a metric whose name and labels have special characters, and fails each tuple with such text.
struct SpecialTextBolt;

impl Bolt<u32> for SpecialTextBolt {
    type Out = ();

    fn open(&mut self, cx: &mut Context) -> Outcome {
        cx.observe(|metrics| {
            metrics.gauge("Odd name!", SPECIAL_TEXT, &[("stage", SPECIAL_TEXT), ("1st", "x")], f64::INFINITY)
        });
        Ok(())
    }

    fn execute(&mut self, _: u32, _: &mut Output<()>) -> Outcome {
        Err(SPECIAL_TEXT.into())
    }
}

fn run_special_text_job() -> Monitor {
    let topology = Topology::new(SPECIAL_TEXT);
    let seen = topology.counter("seen", "Numbers seen.");
    topology.spout("numbers", spout::iter(0..3)).inspect(move |_| seen.add(2)).sink(SPECIAL_TEXT, SpecialTextBolt);
    let (job, monitor) = start_monitored(topology);
    job.join().unwrap_err();
    monitor
}

#[test]
fn health_and_readiness_follow_the_job_and_outlive_it() {
    let (input, spout) = spout::input(1);
    let topology = Topology::new("test");
    topology.spout("in", spout).sink("divide", sink::for_each(|n: u32| _ = std::hint::black_box(1 / n)));
    let (job, monitor) = start_monitored(topology);
    let statuses = || ["/healthz", "/readyz"].map(|path| get(&monitor, path).0);
    assert!(monitor.url("/").starts_with("http://127.0.0.1:"));
    assert_eq!(statuses(), [200, 200]);
    job.pause();
    assert_eq!(statuses(), [200, 503]);
    job.resume();
    input.send(0).unwrap();
    job.join().unwrap_err();
    let (status, body) = get(&monitor, "/healthz");
    assert_eq!(status, 503);
    assert!(body.starts_with("failed\nstage `divide` panicked: attempt to divide by zero\n"), "{body}");
    assert!(body.contains("stage `in`: it has lost tuples"), "{body}");
    assert_eq!(request(&monitor, "POST", "/").0, 405);

    let address = monitor.url("/")[7..].trim_end_matches('/').to_owned();
    drop(monitor);
    // Another test can be given the port for a moment.
    wait_for(|| std::net::TcpListener::bind(&address).is_ok());
}

#[test]
fn foreign_host_gets_403_on_every_path_unless_allowed() {
    let ((_input, spout), topology) = (spout::input::<u8>(1), Topology::new("idle"));
    topology.spout("in", spout).sink("end", sink::discard());
    let (job, monitor) = start_monitored(topology);
    let port = spoutline::HttpSink::bind(0).unwrap().allow_hosts(["other.example"]);
    let aliased_monitor = Monitor::serve_on(port, job.handle()).unwrap();
    for path in ["/", "/metrics", "/healthz", "/readyz"] {
        assert_eq!(request_with_host(&monitor, "other.example", "GET", path).0, 403);
        assert_eq!(request_with_host(&monitor, "localhost", "GET", path).0, 200);
        assert_eq!(request_with_host(&aliased_monitor, "other.example", "GET", path).0, 200);
    }
}

#[test]
fn user_text_is_escaped_in_the_metrics_and_on_the_page() {
    let monitor = run_special_text_job();
    let (metrics, escaped) = (get(&monitor, "/metrics").1, r#"a\"b\\c\n<script>&"#);
    for line in [
        format!(r#"spoutline_seen_total{{topology="{escaped}",stage=""}} 6"#),
        format!(r#"spoutline_stage_lost_total{{topology="{escaped}",stage="{escaped}"}} 3"#),
        format!(r#"spoutline_stage_latency_seconds_count{{topology="{escaped}",stage="inspect-1"}} 3"#),
        format!(
            r#"spoutline_odd_name_{{topology="{escaped}",stage="{escaped}",exported_stage="{escaped}",exported_1st="x"}} +Inf"#
        ),
    ] {
        assert!(metrics.lines().any(|actual| actual == line), "{line} is not in\n{metrics}");
    }
    let page = get(&monitor, "/").1;
    assert!(!page.contains("<script") && page.contains("stage `a&#34;b\\c\n&#60;script&#62;&#38;`"), "{page}");
}

#[test]
fn several_jobs_share_each_family() {
    let reports = ["one", "two"].map(|name| {
        let topology = Topology::new(name);
        topology.spout("numbers", spout::iter(0..3)).sink("end", sink::discard());
        topology.start(Config::default()).unwrap().join().unwrap()
    });
    let text = prometheus(&reports);
    assert_eq!(text.matches("# TYPE spoutline_stage_emitted_total counter").count(), 1);
    assert_eq!(text.lines().filter(|line| line.starts_with("spoutline_stage_emitted_total")).count(), 4);
}

fn start_job_with_slow_stage() -> (Job, Monitor) {
    let topology = Topology::new("orders");
    let orders = topology.spout("orders", spout::iter(0u64..).reliable().retries(0)).map(|n| n).named("parse");
    let (to_price, to_audit) = orders.tee();
    let price = |n: u64| {
        std::thread::sleep(Duration::from_micros(200));
        if n % 4_000 == 7 { Err(format!("order {n} names an unknown product")) } else { Ok(n) }
    };
    to_price.by_key(|n| *n).tasks(2).blocking().try_map(price).named("price").sink("ship", sink::discard());
    to_audit.filter(|n| n % 10 == 0).named("sample").sink("audit", sink::discard());
    start_monitored(topology)
}

fn marks_as_bottleneck(page: &str, stage: &str) -> bool {
    page.split_once("<g class=\"bottleneck\"")
        .is_some_and(|(_, card)| card.split("<title>").nth(1).unwrap().starts_with(stage))
}

#[test]
fn page_marks_a_slow_or_blocked_stage_as_bottleneck_but_not_an_idle_one() {
    let (_job, monitor) = start_job_with_slow_stage();
    wait_for(|| marks_as_bottleneck(&get(&monitor, "/").1, "price"));

    let ((unread, sink), topology) = (sink::output(1), Topology::new("stalled"));
    topology.spout("numbers", spout::iter(0u64..)).map(|n| n).sink("unread", sink);
    let (_job, monitor) = start_monitored(topology);
    wait_for(|| marks_as_bottleneck(&get(&monitor, "/").1, "unread"));
    drop(unread);

    let ((_input, spout), topology) = (spout::input::<u8>(1), Topology::new("idle"));
    topology.spout("in", spout).sink("end", sink::discard());
    let (job, monitor) = start_monitored(topology);
    wait_for(|| job.report().elapsed > Duration::from_millis(200));
    // A worker that is descheduled during its first turn looks busy until the next sample.
    wait_for(|| !get(&monitor, "/").1.contains("<g class=\"bottleneck\""));
}

fn build_diagram_topology() -> Topology {
    let topology = Topology::new(SPECIAL_TEXT);
    topology.spout("in", spout::iter(0..1)).by_key(|n| *n).tasks(4).map(|n| n).sink("say \"hi\"", sink::discard());
    topology
}

#[test]
fn topology_exports_as_mermaid() {
    let lines =
        ["flowchart LR", "s0[\"in\"]", "s1[\"map-1 × 4\"]", "s0 -->|by key| s1", "s2[\"say #34;hi#34;\"]", "s1 --> s2"];
    assert_eq!(build_diagram_topology().to_mermaid().lines().map(str::trim).collect::<Vec<_>>(), lines);
}

/// Run by `.ci/checks/monitor`, which installs the programs.
mod peers {
    use super::*;

    fn run_with_input(command: &mut Command, input: &str) -> String {
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        child.stdin.take().unwrap().write_all(input.as_bytes()).unwrap();
        let output = child.wait_with_output().unwrap();
        assert!(output.status.success(), "{command:?} failed");
        String::from_utf8(output.stdout).unwrap()
    }

    #[test]
    #[ignore = "needs promtool"]
    fn promtool_accepts_special_characters() {
        run_with_input(
            Command::new("promtool").args(["check", "metrics"]),
            &get(&run_special_text_job(), "/metrics").1,
        );
    }

    #[cfg(feature = "pubsub-emulator")]
    #[test]
    #[ignore = "needs promtool"]
    fn promtool_accepts_every_connectors_metrics() {
        use spoutline::pubsub::emulator::Emulator;

        let (emulator, state) = (Emulator::start().unwrap(), tempfile::tempdir().unwrap());
        let client = emulator.client("test").unwrap();
        client.create_topic("words").unwrap();
        client.create_subscription("words", "count").unwrap();
        let (listener, feed) = (spoutline::HttpListener::bind(0).unwrap(), spoutline::HttpSink::bind(0).unwrap());
        let topology = Topology::new("everything");
        topology.spout("posts", listener.text("/")).sink("publish", client.sink("words"));
        let words = topology.spout("pulled", client.spout("count")).key_by(|word| word.id.clone());
        let words = words.dedup(Duration::from_secs(60)).processing_time();
        words.tumbling(Duration::from_millis(10)).count().sink("counts", feed.json("/"));
        let job = topology.start(Config::default().state_dir(state.path())).unwrap();
        run_with_input(Command::new("curl").args(["-fsS", "--noproxy", "*", "-d", "@-", &listener.url("/")]), "word");
        wait_for(|| job.report().stage("counts").unwrap().received > 0);

        let text = prometheus([&job.drain(Duration::from_secs(60)).unwrap()]);
        for family in ["listener_replies", "sink_lag", "pubsub_", "watermark", "late_events", "checkpoints", "journal_"]
        {
            assert!(text.contains(&format!("\nspoutline_{family}")), "no {family} in\n{text}");
        }
        run_with_input(Command::new("promtool").args(["check", "metrics"]), &text);
    }

    #[test]
    #[ignore = "needs Graphviz"]
    fn graphviz_draws_the_topology() {
        let svg = run_with_input(Command::new("dot").arg("-Tsvg"), &build_diagram_topology().to_dot());
        assert!(["say &quot;hi&quot;<", "× 4<", ">by key<"].iter().all(|text| svg.contains(text)), "{svg}");
    }

    /// Returns the DOM of `url` after it has loaded.
    fn load_in_chromium(url: &str, flag: Option<String>) -> String {
        let (profile, mut chromium) = (tempfile::tempdir().unwrap(), Command::new("chromium"));
        chromium.args(["--headless", "--disable-gpu", "--no-first-run", "--disable-background-networking"]);
        chromium.args(["--disable-component-update", "--window-size=1000,800", "--dump-dom"]);
        chromium.args((run_with_input(Command::new("id").arg("-u"), "").trim() == "0").then_some("--no-sandbox"));
        run_with_input(chromium.args(flag).arg(format!("--user-data-dir={}", profile.path().display())).arg(url), "")
    }

    #[test]
    #[ignore = "needs Chromium, and Mermaid's script in MERMAID"]
    fn mermaid_draws_the_topology() {
        let (script, text) = (std::env::var("MERMAID").unwrap(), build_diagram_topology().to_mermaid());
        let file = tempfile::Builder::new().suffix(".html").tempfile().unwrap();
        let html =
            format!("<meta charset=utf-8><pre class=mermaid>{text}</pre><script src='file://{script}'></script>");
        std::fs::write(&file, html).unwrap();
        let url = format!("file://{}", file.path().display());
        let page = load_in_chromium(&url, Some("--virtual-time-budget=10000".into()));
        assert!([">say \"hi\"<", "× 4<", ">by key<"].iter().all(|text| page.contains(text)), "{page}");
    }

    /// With `SCREENSHOT` set to a file, it also saves what the page looks like.
    #[test]
    #[ignore = "needs Chromium"]
    fn chromium_shows_the_bottleneck_and_the_errors() {
        let (job, monitor) = start_job_with_slow_stage();
        wait_for(|| job.report().incidents.len() >= 3 && marks_as_bottleneck(&get(&monitor, "/").1, "price"));
        let screenshot = std::env::var("SCREENSHOT").map(|file| format!("--screenshot={file}"));
        let page = load_in_chromium(&monitor.url("/"), screenshot.ok());
        assert!(marks_as_bottleneck(&page, "price"), "{page}");
        assert!(page.contains("<td>stage `price`: order 7 names an unknown product</td>"), "{page}");
        assert_eq!(page.matches("<path").count(), 5);
    }
}
