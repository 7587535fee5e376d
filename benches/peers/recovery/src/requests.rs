//! wrk against a listener whose items are counted, with and without the journal.

use std::io::Write;
use std::time::{Duration, Instant};

use harness::{WrkReport, run_wrk};
use spoutline::listener::HttpListener;
use spoutline::{Config, Job, Topology, sink};

use crate::{TIMEOUT, metric, wait_until};

const LINE: &str = r#"{"name":"Ada Lovelace","age":36,"department":"engines"}"#;

#[derive(serde::Deserialize)]
#[allow(dead_code)]
struct Employee {
    name: String,
    age: u32,
    department: String,
}

#[derive(Clone, Copy)]
pub struct Load {
    pub connections: u64,
    pub lines: u64,
    /// Whether each request has an `Idempotency-Key` of its own.
    pub keyed: bool,
}

fn start(config: Config) -> (String, Job) {
    let (listener, topology) = (HttpListener::bind("127.0.0.1:0").unwrap(), Topology::new("requests"));
    topology.spout("in", listener.json::<Employee>("/")).sink("end", sink::discard());
    (listener.url("/"), topology.start(config.cores([0])).unwrap())
}

impl Load {
    fn send(self, url: &str, seconds: u32) -> WrkReport {
        let keys = r#"n = 0
            function request() n = n + 1; return wrk.format(nil, nil, {["Idempotency-Key"] = tostring(n)}) end"#;
        let body = format!(r#"wrk.method = "POST"; wrk.body = string.rep('{LINE}\n', {})"#, self.lines);
        run_wrk(url, self.connections, seconds, &format!("{body}\n{}", if self.keyed { keys } else { "" }))
    }

    /// Requests a second, p50 and p99, over two seconds and so across a checkpoint.
    pub fn serve(self, durable: bool) -> [f64; 3] {
        let dir = tempfile::tempdir().unwrap();
        let (url, job) = start(if durable { Config::default().state_dir(dir.path()) } else { Config::default() });
        let WrkReport { request_count, figures } = self.send(&url, 2);
        let seen = job.drain(TIMEOUT).unwrap().stage("end").unwrap().received;
        // wrk leaves without the last reply of each connection.
        assert!((request_count..=request_count + self.connections).contains(&(seen / self.lines)));
        figures
    }

    /// Millions of items a second, from the start of a job until it has replayed a second of this load.
    pub fn replay(self) -> [f64; 1] {
        let dir = tempfile::tempdir().unwrap();
        let config = || Config::default().state_dir(dir.path()).checkpoint_every(Duration::MAX);
        let (url, job) = start(config());
        let items = (self.send(&url, 1).request_count * self.lines) as f64;
        job.abort().unwrap_err();
        let started = Instant::now();
        let (_, job) = start(config());
        wait_until(|| metric(&job, "journal_replayed") >= items);
        [items / started.elapsed().as_secs_f64() / 1e6]
    }
}

/// The limit for one client: a thread that appends the same line and syncs it, for half a second.
pub fn bare_syncs() -> [f64; 3] {
    let (mut file, started, mut times) = (tempfile::tempfile().unwrap(), Instant::now(), Vec::new());
    while started.elapsed() < Duration::from_millis(500) {
        let before = Instant::now();
        file.write_all(LINE.as_bytes()).and_then(|()| file.sync_data()).unwrap();
        times.push(before.elapsed().as_secs_f64() * 1e3);
    }
    times.sort_by(f64::total_cmp);
    [times.len() as f64 / started.elapsed().as_secs_f64(), times[times.len() / 2], times[times.len() * 99 / 100]]
}
