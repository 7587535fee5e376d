//! HTTP in, a count for each key and second, SSE or WebSocket out: in this process, or across a Storm cluster.

mod support;

use std::io::{Write, stdout};
use std::net::IpAddr;
use std::process::ExitCode;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use spoutline::cluster::Storm;
use spoutline::{Config, HttpListener, HttpSink, Outcome, Topology};

/// POST {"key", "at"} to /, with `at` in epoch milliseconds. Each second's counts go out on /items.
#[derive(clap::Parser)]
#[command(group(clap::ArgGroup::new("action")))]
struct Flags {
    /// The interface to listen on; 0.0.0.0 for all
    #[arg(long, default_value = "127.0.0.1")]
    host: IpAddr,
    /// The listener's port. On Storm, each further worker binds the next port
    #[arg(long, default_value_t = 8080)]
    port: u16,
    /// The sink's port
    #[arg(long, default_value_t = 8079)]
    sink_port: u16,
    /// Storm's worker processes, and the tasks that count
    #[arg(long, value_name = "N", default_value_t = 2)]
    workers: usize,
    /// Submit it to the cluster that STORM_HOME names
    #[arg(long, value_name = "NAME", group = "action")]
    submit: Option<String>,
    /// Print where the submitted topology listens
    #[arg(long, value_name = "NAME", group = "action")]
    find: Option<String>,
    /// Kill the submitted topology
    #[arg(long, value_name = "NAME", group = "action")]
    kill: Option<String>,
}

#[derive(Serialize, Deserialize)]
struct Event {
    key: String,
    at: i64,
}

fn build_topology(flags: &Flags) -> Outcome<Topology> {
    let listener = HttpListener::bind((flags.host, flags.port))?;
    let http_sink = HttpSink::bind((flags.host, flags.sink_port))?;
    let topology = Topology::new("tally");
    topology
        .spout("events", listener.json::<Event>("/")) // on every worker
        .portable()
        .event_time(|event| event.at)
        .key_by(|event| event.key.clone())
        .tasks(flags.workers)
        .tumbling(Duration::from_secs(1))
        .count()
        .portable()
        .sink("items", http_sink.json("/items")); // in one process
    Ok(topology)
}

fn run(flags: Flags) -> Outcome {
    let storm = Storm::new().workers(flags.workers).args(std::env::args_os().skip(1));
    if let Some(name) = &flags.submit {
        support::print_status(storm.submit(name, || build_topology(&flags))?);
    } else if let Some(name) = &flags.find {
        for endpoint in storm.endpoints(name)? {
            writeln!(stdout(), "{} http://{}", endpoint.stage, endpoint.address)?;
        }
    } else if let Some(name) = &flags.kill {
        storm.kill(name, Duration::from_secs(5))?;
    } else {
        let job = build_topology(&flags)?.start(Config::default())?;
        support::drain_on_signal(&job)?;
        support::print_status(format_args!("POST to port {}; read /items on {}", flags.port, flags.sink_port));
        job.join()?;
    }
    Ok(())
}

fn main() -> ExitCode {
    support::main(run)
}
