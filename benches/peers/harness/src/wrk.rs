//! Closed-loop HTTP load from wrk, pinned to core 1.

use std::io::Write;
use std::process::Command;

/// The Lua function that prints a run's figures after `=`.
const REPORT_FUNCTION: &str = r#"
    function done(all, latency)
        local errors = all.errors.status + all.errors.read + all.errors.write + all.errors.timeout
        print("=", errors, all.requests, all.duration / 1e6, latency:percentile(50) / 1e3, latency:percentile(99) / 1e3)
    end"#;

/// The figures of one run of wrk.
#[derive(Clone, Copy)]
pub struct WrkReport {
    /// The requests that were answered. wrk exits without reading the last response of each connection.
    pub request_count: u64,
    /// Requests per second, and the p50 and p99 latency in milliseconds.
    pub figures: [f64; 3],
}

/// Runs wrk against `url` with the Lua `script`. Panics if any request fails.
pub fn run_wrk(url: &str, connection_count: u64, seconds: u32, script: &str) -> WrkReport {
    let mut file = tempfile::NamedTempFile::new().unwrap();
    write!(file, "{script}{REPORT_FUNCTION}").unwrap();
    let flags = [format!("-c{connection_count}"), format!("-d{seconds}s"), url.into()];
    let output = Command::new("taskset").args(["-c", "1", "wrk", "-t1", "-s"]).arg(file.path()).args(flags).output();
    let text = String::from_utf8(output.unwrap().stdout).unwrap();
    let mut words = text.rsplit('=').next().unwrap().split_whitespace();
    assert_eq!(words.next(), Some("0"), "{text}");
    let [requests, seconds, median, tail]: [f64; 4] = [(); 4].map(|()| words.next().unwrap().parse().unwrap());
    WrkReport { request_count: requests as u64, figures: [requests / seconds, median, tail] }
}
