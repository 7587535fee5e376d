//! Keeps the employees under 25 who are posted to port 8080, and pushes them to WebSocket and SSE clients on 8081.
//!
//! ```sh
//! curl -N http://127.0.0.1:8081/items &
//! curl -d '{"name":"Ann","age":23}' http://127.0.0.1:8080/
//! ```

mod support;

use std::process::ExitCode;

use serde::{Deserialize, Serialize};
use spoutline::{Config, HttpListener, HttpSink, Outcome, Topology};

#[derive(Deserialize, Serialize)]
struct Employee {
    name: String,
    age: u32,
}

/// POST {"name","age"} to / on port 8080; those under 25 are pushed on /items on port 8081.
#[derive(clap::Parser)]
#[command(name = "employees")]
struct Flags;

fn main() -> ExitCode {
    support::main(run)
}

fn run(_: Flags) -> Outcome {
    let listener = HttpListener::bind("127.0.0.1:8080")?;
    let http_sink = HttpSink::bind("127.0.0.1:8081")?;

    let topology = Topology::new("employees");
    topology
        .spout("employees", listener.json::<Employee>("/"))
        .filter(|employee| employee.age < 25)
        .sink("items", http_sink.json("/items"));
    let job = topology.start(Config::default())?;

    support::drain_on_signal(&job)?;
    support::print_urls(&listener, "/", &http_sink, "/items")?;
    job.join()?;
    Ok(())
}
