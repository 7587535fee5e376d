//! A job inside an existing service. The service's own threads push market ticks in by handle; the job makes a bar for
//! each symbol and second, and pushes each symbol's latest bar to clients.
//!
//! `curl -N 'http://127.0.0.1:8081/bars?topic=ACME&from=latest'` follows one symbol.

mod support;

use std::io::{Write, stdout};
use std::process::ExitCode;
use std::thread;
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};
use spoutline::monitor::Monitor;
use spoutline::sink::http::SlowClients;
use spoutline::spout::InputHandle;
use spoutline::window::{Aggregate, Windowed};
use spoutline::{Config, HttpSink, Outcome, Topology, spout};

/// Makes bars from random ticks, and serves them by WebSocket and SSE.
#[derive(clap::Parser)]
struct Flags {
    /// The port that serves the bars
    #[arg(long, value_name = "P", default_value_t = 8081)]
    sink_port: u16,
    /// The port of the monitor page and the metrics
    #[arg(long, value_name = "P", default_value_t = 9090)]
    monitor_port: u16,
}

struct Tick {
    symbol: &'static str,
    at: SystemTime,
    cents: u64,
    shares: u64,
}

#[derive(Clone, Serialize, Deserialize)]
struct Bar {
    open: u64,
    high: u64,
    low: u64,
    close: u64,
    shares: u64,
}

#[derive(Clone)]
struct Bars;

impl Aggregate<Tick> for Bars {
    type State = Bar;
    type Out = Bar;

    fn start(&self, &Tick { cents, shares, .. }: &Tick) -> Bar {
        Bar { open: cents, high: cents, low: cents, close: cents, shares }
    }

    fn merge(&self, bar: &mut Bar, later: &Bar) {
        (bar.high, bar.low) = (bar.high.max(later.high), bar.low.min(later.low));
        (bar.close, bar.shares) = (later.close, bar.shares + later.shares);
    }

    fn finish(&self, bar: Bar) -> Bar {
        bar
    }
}

/// Simulates the service's feed handler: sends a random walk until the job stops accepting ticks.
fn run_feed_handler(symbol: &'static str, ticks: &InputHandle<Tick>) {
    let mut cents = 10_000u64;
    while ticks.send(Tick { symbol, at: SystemTime::now(), cents, shares: fastrand::u64(0..500) }).is_ok() {
        cents = cents.saturating_add_signed(fastrand::i64(-3..=3));
        thread::sleep(Duration::from_micros(200));
    }
}

fn run(flags: Flags) -> Outcome {
    let (ticks, spout) = spout::input(4_096);
    let clients = HttpSink::bind(flags.sink_port)?;
    // A slow client skips to each symbol's latest bar, and never blocks the feed.
    let bars = clients
        .json("/bars")
        .topic(|bar: &Windowed<String, Bar>| bar.key.clone())
        .slow_clients(SlowClients::SkipToLatest);

    let topology = Topology::new("market");
    let empty = topology.counter("empty_ticks", "Ticks in which no shares were traded.");
    topology
        .spout("ticks", spout)
        .filter(move |tick: &Tick| {
            empty.add((tick.shares == 0).into());
            tick.shares > 0
        })
        .named("trades")
        .event_time(|tick| tick.at)
        .lag(Duration::from_millis(20))
        .key_by_ref(|tick| tick.symbol)
        .tumbling(Duration::from_secs(1))
        .early_results(Duration::from_millis(100))
        .aggregate(Bars)
        .sink("clients", bars);

    let job = topology.start(Config::default())?;
    support::drain_on_signal(&job)?;
    let monitor = Monitor::serve(flags.monitor_port, job.handle())?;
    writeln!(stdout(), "sse {}?topic=*&from=latest\nmonitor {}", clients.url("/bars"), monitor.url("/"))?;

    let ticks = &ticks;
    thread::scope(|scope| {
        for symbol in ["ACME", "BOLT", "CORE"] {
            scope.spawn(move || run_feed_handler(symbol, ticks));
        }
        support::print_status(job.join()?);
        Ok(())
    })
}

fn main() -> ExitCode {
    support::main(run)
}
