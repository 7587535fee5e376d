//! What durability costs: requests a second, the pause of a checkpoint, and the time to recover.

mod keys;
mod requests;

use std::time::Duration;

use harness::Better::{Higher, Lower};
use harness::Comparison;
use requests::Load;
use spoutline::Job;

const TIMEOUT: Duration = Duration::from_secs(60);

fn metric(job: &Job, name: &str) -> f64 {
    let report = job.report();
    report.metrics.samples().iter().filter(|sample| sample.name == name).map(|sample| sample.value).sum()
}

fn wait_until(mut holds: impl FnMut() -> bool) {
    let started = std::time::Instant::now();
    while !holds() {
        assert!(started.elapsed() < TIMEOUT, "the job is stuck");
        std::thread::sleep(Duration::from_millis(1));
    }
}

fn main() {
    let columns = [("Requests/s", Higher), ("p50, ms", Lower), ("p99, ms", Lower)];
    let one = Load { connections: 1, lines: 1, keyed: false };
    Comparison::new("Durable, one connection", columns)
        .with("On disk", || one.serve(true))
        .with("No state directory", || one.serve(false))
        .with("Bare write and sync", requests::bare_syncs)
        .run();
    let many = Load { connections: 64, ..one };
    Comparison::new("Durable, 64 connections", columns)
        .with("On disk", || many.serve(true))
        .with("No state directory", || many.serve(false))
        .with("On disk, with keys", || Load { keyed: true, ..many }.serve(true))
        .run();
    Comparison::new("Replay of the journal", [("M items/s", Higher)])
        .with("1 line a request", || Load { connections: 1000, lines: 1, keyed: false }.replay())
        .with("1,000 lines a request", || Load { connections: 16, lines: 1000, keyed: false }.replay())
        .run();

    let headings = [
        "Size, MB",
        "Longest turn, none closing, ms",
        "Saving, ms",
        "Checkpoint, ms",
        "Restart, ms",
        "With 3 tasks, ms",
    ];
    Comparison::new("State by keys", headings.map(|heading| (heading, Lower)))
        .with("1 M keys", || keys::measure(1_000_000))
        .with("10 M keys", || keys::measure(10_000_000))
        .run();
}
