//! A soak of the whole path. This process has the Pub/Sub emulator and every client, and watches a server process.

mod gauges;
mod readers;
mod senders;
mod server;

use std::fmt::Write as _;
use std::io::{BufRead, BufReader, Write};
use std::net::{SocketAddr, TcpStream};
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use gauges::{GAUGES, Sample, get, metric};
use readers::Protocol::{Sse, WebSocket};
use spoutline::net::rustls::{self, ClientConfig, RootCertStore};
use spoutline::pubsub::emulator::Emulator;

const TIMEOUT: Duration = Duration::from_secs(60);

/// What the clients share.
#[derive(Default)]
struct Run {
    seconds: AtomicU64,
    /// Whether clients other than the followers are at work.
    loading: AtomicBool,
    warm: AtomicBool,
    over: AtomicBool,
    events: AtomicU64,
    repeated_requests: AtomicU64,
    repeated_events: AtomicU64,
    connections: AtomicU64,
    resumes: AtomicU64,
    visitor_items: AtomicU64,
    /// The events that the WebSocket and the SSE follower have had, and the sum of the windows' counts.
    followed: [AtomicU64; 3],
}

impl Run {
    fn is_loading(&self) -> bool {
        self.loading.load(Relaxed)
    }

    fn is_over(&self) -> bool {
        self.over.load(Relaxed)
    }

    /// One of eight topics, of which one is replaced each second.
    fn topic(&self) -> String {
        format!("topic-{}", self.seconds.load(Relaxed) + fastrand::u64(..8))
    }
}

/// One connection in three will end in a reset.
fn connect(run: &Run, address: SocketAddr) -> TcpStream {
    let socket = TcpStream::connect(address).unwrap();
    socket.set_read_timeout(Some(TIMEOUT)).and_then(|()| socket.set_nodelay(true)).unwrap();
    socket2::SockRef::from(&socket).set_linger((fastrand::u8(..3) == 0).then_some(Duration::ZERO)).unwrap();
    run.connections.fetch_add(1, Relaxed);
    socket
}

/// Writes the server's certificate to `dir`, and gives a client that trusts it.
fn certify(dir: &Path) -> Arc<ClientConfig> {
    let made = rcgen::generate_simple_self_signed(["localhost".into()]).unwrap();
    fs::write(dir.join("cert.pem"), made.cert.pem()).unwrap();
    fs::write(dir.join("key.pem"), made.signing_key.serialize_pem()).unwrap();
    let mut roots = RootCertStore::empty();
    roots.add(made.cert.der().clone()).unwrap();
    let builder = ClientConfig::builder_with_provider(rustls::crypto::aws_lc_rs::default_provider().into());
    builder.with_safe_default_protocol_versions().unwrap().with_root_certificates(roots).with_no_client_auth().into()
}

fn start_load<'a>(
    scope: &'a thread::Scope<'a, '_>,
    run: &'a Run,
    [http, https, feed]: [SocketAddr; 3],
    tls: &'a Arc<ClientConfig>,
) {
    run.loading.store(true, Relaxed);
    for (protocol, keyed) in [(WebSocket, false), (Sse, true)] {
        scope.spawn(move || senders::send(run, http, None, keyed));
        scope.spawn(move || senders::send(run, https, Some(tls), keyed));
        (0..10).for_each(|_| _ = scope.spawn(move || readers::visit(run, feed, protocol)));
        (0..2).for_each(|_| _ = scope.spawn(move || readers::stall(run, feed, protocol)));
    }
}

fn start_followers<'a>(scope: &'a thread::Scope<'a, '_>, run: &'a Run, feed: SocketAddr) {
    for (index, protocol) in [WebSocket, Sse].into_iter().enumerate() {
        let mut seen = std::collections::HashSet::new();
        let once = move |event: serde_json::Value| {
            let id = event["id"].as_u64().unwrap();
            assert!(id < run.events.load(Relaxed) && seen.insert(id), "{protocol:?} has a wrong or repeated {event}");
            1
        };
        scope.spawn(move || readers::follow(run, (feed, protocol, "/events"), &run.followed[index], once));
    }
    let count = |window: serde_json::Value| window["value"].as_u64().unwrap();
    scope.spawn(move || readers::follow(run, (feed, Sse, "/counts"), &run.followed[2], count));
}

/// Each count, with what it is and what it should be.
fn counts(run: &Run, metrics: &str, emulator: &Emulator) -> Vec<(&'static str, u64, u64)> {
    let [events, requests, repeats] =
        [&run.events, &run.repeated_requests, &run.repeated_events].map(|count| count.load(Relaxed));
    let metric = |name, label| metric(metrics, name, label);
    vec![
        ("Requests repeated with their key", metric("journal_requests", "repeated"), requests),
        ("Events repeated with no key, and dropped", metric("duplicate_events", "\"fresh\""), repeats),
        ("Events published to Pub/Sub", metric("pubsub_published", ""), events),
        ("Messages left in Pub/Sub", emulator.backlog("events") as u64, 0),
        ("Events at the WebSocket follower", run.followed[0].load(Relaxed), events),
        ("Events at the SSE follower", run.followed[1].load(Relaxed), events),
        ("Events in the windows' results", run.followed[2].load(Relaxed), events),
        ("Tuples failed", metric("stage_failed", ""), 0),
        ("Keys left in state", metric("state_entries", ""), 0),
    ]
}

/// Waits until `holds`, or until it is plain that it will not.
fn settle(mut holds: impl FnMut() -> bool) {
    let deadline = Instant::now() + TIMEOUT;
    while !holds() && Instant::now() < deadline {
        thread::sleep(Duration::from_millis(500));
    }
}

/// A table of the gauges' medians in each quarter and their lows in both rests, and the names of those that rose.
fn judge(samples: &[Sample], rests: &[Vec<Sample>]) -> (String, Vec<&'static str>) {
    let mut table = "| Gauge | Warm-up | Second quarter | Third | Last | First rest | Last rest | May rise by |\n\
                     |---|---|---|---|---|---|---|---|\n"
        .to_owned();
    let mut rising = Vec::new();
    for (index, (name, allowed)) in GAUGES.into_iter().enumerate() {
        let sorted = |samples: &[Sample]| {
            let mut values: Vec<_> = samples.iter().map(|sample| sample[index]).collect();
            values.sort_by(f64::total_cmp);
            values
        };
        let medians = samples.chunks(samples.len() / 4).map(|quarter| sorted(quarter)[quarter.len() / 2]);
        let [first, last] = [0, 1].map(|rest| sorted(&rests[rest])[0]);
        let cells: Vec<_> = medians.chain([first, last, allowed]).map(|value| format!("{value:.1}")).collect();
        writeln!(table, "| {name} | {} |", cells.join(" | ")).unwrap();
        rising.extend((last > first + allowed).then_some(name));
    }
    (table, rising)
}

fn main() -> spoutline::Outcome {
    if let [_, dir, emulator] = &env::args().collect::<Vec<_>>()[..] {
        return server::serve(dir.as_ref(), emulator);
    }
    // A client's failure ends the run at once. The server then finds its standard input closed.
    std::panic::set_hook(Box::new(|panic| {
        eprintln!("{panic}");
        std::process::exit(1);
    }));
    let minutes: u64 = env::var("MINUTES").map_or(Ok(20), |minutes| minutes.parse())?;
    let (dir, emulator, run) = (tempfile::tempdir()?, Emulator::start()?, Run::default());
    let (tls, pubsub) = (certify(dir.path()), emulator.client("soak")?);
    pubsub.create_topic("events")?;
    pubsub.create_subscription("events", "events")?;
    let mut command = Command::new(env::current_exe()?);
    let mut server =
        command.arg(dir.path()).arg(emulator.host()).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
    let mut output = BufReader::new(server.stdout.take().unwrap()).lines();
    let line = output.next().ok_or("the server did not start")??;
    let addresses: Vec<SocketAddr> = line.split(' ').map(str::parse).collect::<Result<_, _>>()?;
    let [http, https, feed, monitor] = addresses[..] else { panic!("{line}") };

    let mut sample = |pause| {
        thread::sleep(pause);
        server.stdin.as_ref().unwrap().write_all(b"\n").unwrap();
        let heap = output.next().expect("the server is running").unwrap();
        gauges::sample(server.id(), &heap, &emulator.host(), dir.path())
    };
    let (mut samples, mut rests) = (Vec::new(), Vec::new());
    thread::scope(|scope| {
        start_followers(scope, &run, feed);
        for quarters in [1, 3] {
            thread::scope(|scope| {
                start_load(scope, &run, [http, https, feed], &tls);
                let started = Instant::now();
                for due in 1..=quarters * minutes * 15 {
                    samples.push(sample(Duration::from_secs(due).saturating_sub(started.elapsed())));
                    let second = run.seconds.fetch_add(1, Relaxed) + 1;
                    get(monitor, ["/metrics", "/healthz", "/"][second as usize % 3]);
                    if second % 60 == 0 {
                        eprintln!("minute {}: {:.1?}", second / 60, samples[samples.len() - 1]);
                    }
                }
                run.loading.store(false, Relaxed);
            });
            settle(|| counts(&run, &get(monitor, "/metrics"), &emulator).iter().all(|(_, is, should)| is == should));
            rests.push((0..50).map(|_| sample(Duration::from_millis(100))).collect());
            run.warm.store(true, Relaxed);
        }
        run.over.store(true, Relaxed);
    });
    let open = |metrics: &str| metric(metrics, "sink_connections", "") + metric(metrics, "listener_connections{", "");
    settle(|| open(&get(monitor, "/metrics")) == 0);
    let metrics = get(monitor, "/metrics");
    let mut counts = counts(&run, &metrics, &emulator);
    counts.push(("Connections left open", open(&metrics), 0));

    let [connections, resumes, visited] = [run.connections, run.resumes, run.visitor_items].map(AtomicU64::into_inner);
    let (cut_off, checkpoints) = (metric(&metrics, "sink_cut_off", ""), metric(&metrics, "checkpoints_total", ""));
    let (table, mut wrong) = judge(&samples, &rests);
    let mut text = format!(
        "{minutes} minutes, with {connections} connections, {resumes} resumes, {cut_off} stalled clients cut off,\n\
         {visited} items for visitors and {checkpoints} checkpoints.\n\n{table}\n| Count | Is | Should be |\n|---|---|---|\n"
    );
    for (name, is, should) in counts {
        writeln!(text, "| {name} | {is} | {should} |")?;
        wrong.extend((is != should).then_some(name));
    }
    wrong.extend((!server.wait()?.success()).then_some("The drain"));
    let verdict = if wrong.is_empty() { "Passed.".into() } else { format!("**Failed:** {}.", wrong.join("; ")) };
    harness::record("Soak", &format!("{text}\n{verdict}\n"));
    if wrong.is_empty() { Ok(()) } else { Err(verdict.into()) }
}
