//! A live dashboard: POST readings, and watch their counts and sums by key and window in a browser.
//!
//! ```sh
//! cargo run --example dashboard -- --demo    # then open http://127.0.0.1:8081/
//! curl -d "{\"key\":\"tea\",\"value\":3,\"at\":$(date +%s000)}" http://127.0.0.1:8080/
//! ```

mod reading;
#[path = "../support/mod.rs"]
mod support;
#[path = "../support/timestamp.rs"]
mod timestamp;

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use clap::Parser;
use reading::{Reading, Total};
use spoutline::dead_letter::Record;
use spoutline::listener::HttpListener;
use spoutline::sink::http::Page;
use spoutline::window::aggregate::{count, sum};
use spoutline::{Config, HttpSink, Outcome, Topology, sink, spout};

/// Counts and sums POSTed {"key","value","at"} readings by key and window, and pushes them to a live chart.
#[derive(Parser)]
struct Flags {
    /// The port that accepts readings; 0 picks a free one
    #[arg(long, default_value_t = 8080)]
    port: u16,
    /// The port of the chart and of /items
    #[arg(long, default_value_t = 8081)]
    sink_port: u16,
    /// The length of a window
    #[arg(long, default_value_t = 1_000)]
    window_ms: u64,
    /// How often a window starts [default: the window's length]
    #[arg(long)]
    slide_ms: Option<u64>,
    /// How long a window waits for readings that are out of order; later ones revise it
    #[arg(long, default_value_t = 1_000)]
    lag_ms: u64,
    /// Keep readings and open windows here, so that totals survive a crash
    #[arg(long)]
    state_dir: Option<PathBuf>,
    /// Generate random traffic, with a few late readings
    #[arg(long)]
    demo: bool,
}

fn main() -> ExitCode {
    support::main(run)
}

fn run(flags: Flags) -> Outcome {
    let listener = HttpListener::bind(flags.port)?;
    let http_sink = HttpSink::bind(flags.sink_port)?;
    http_sink.page("/", Page::html(include_str!("index.html")));
    http_sink.page("/spoutline.js", Page::client_script());
    http_sink.page("/chart.js", Page::new(200, "text/javascript; charset=utf-8", include_str!("chart.js")));

    let topology = Topology::new("dashboard");
    let mut readings = topology.spout("readings", listener.json::<Reading>("/"));
    if flags.demo {
        readings = readings.merge(topology.spout("demo", spout::rate(200.0, std::iter::repeat_with(Reading::demo))));
    }
    let ms = Duration::from_millis;
    readings
        .event_time(|reading| reading.at)
        .lag(ms(flags.lag_ms))
        .key_by_ref(|reading| &reading.key)
        .named("totals")
        .sliding(ms(flags.window_ms), ms(flags.slide_ms.unwrap_or(flags.window_ms)))
        .early_results(ms(500))
        .aggregate((count(), sum(Reading::integer_value), sum(Reading::float_value)))
        .map(Total::from)
        .sink("items", http_sink.json("/items"));
    // A state directory keeps the dead letters. Without one they go to standard error.
    if flags.state_dir.is_none() {
        topology.dead_letters().blocking().sink("warn", sink::for_each(|record: Record| support::print_status(record)));
    }

    let config = flags.state_dir.into_iter().fold(Config::default(), Config::state_dir);
    let job = topology.start(config)?;
    support::drain_on_signal(&job)?;
    support::print_urls(&listener, "/", &http_sink, "/items")?;
    support::print_status(format_args!("chart {}", http_sink.url("/")));
    job.join()?;
    Ok(())
}
