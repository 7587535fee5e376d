//! Fixtures: jobs that relay or collect the strings of a listener's routes.

use std::io::{BufRead, Read, Write};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use spoutline::listener::{HttpListener, Limits, Route};
use spoutline::sink::OutputHandle;
use spoutline::sink::http::Endpoint;
use spoutline::{Bolt, Config, Context, Error, Job, Outcome, Output, Topology, sink};

use crate::client::{Client, Response};
pub use crate::wait::{TEST_TIMEOUT, wait_for};

/// Returns the default limits, with an admission timeout that a loaded machine does not exceed.
pub fn create_limits() -> Limits {
    Limits { admission_time: TEST_TIMEOUT, ..Limits::default() }
}

pub fn bind() -> HttpListener {
    HttpListener::bind(0).unwrap().limits(create_limits())
}

pub fn create_config() -> Config {
    Config::default().pinning(false)
}

pub fn connect(listener: &HttpListener) -> Client {
    Client::connect(listener.local_addr())
}

/// Builds a request without a body. `line` is its method and target.
pub fn build_request(line: &str) -> String {
    format!("{line} HTTP/1.1\r\nHost: test\r\n\r\n")
}

#[track_caller]
pub fn request(listener: &HttpListener, line: &str) -> Response {
    connect(listener).request(build_request(line))
}

pub fn try_start_relay(route: Route<String>, feed: Endpoint<String>) -> Result<Job, Error> {
    let topology = Topology::new("relay");
    topology.spout("in", route).sink("out", feed);
    topology.start(create_config())
}

/// Starts a job that collects the items of `routes`.
pub fn try_start_collector(routes: Vec<Route<String>>, config: Config) -> Result<(Job, OutputHandle<String>), Error> {
    let (topology, (items, collect)) = (Topology::new("collector"), sink::collect());
    let streams = routes.into_iter().enumerate().map(|(index, route)| topology.spout(&format!("in-{index}"), route));
    streams.reduce(|first, second| first.merge(second)).unwrap().sink("out", collect);
    Ok((topology.start(config)?, items))
}

pub fn start_collector(route: Route<String>) -> (Job, OutputHandle<String>) {
    try_start_collector(vec![route], create_config()).unwrap()
}

/// Subscribes over HTTP/1.0, so that the event stream has no chunked framing.
#[track_caller]
pub fn subscribe<S: Read + Write>(mut client: Client<S>, target: &str) -> Client<S> {
    client.send(format!("GET {target} HTTP/1.0\r\n\r\n")).try_read_head().unwrap().assert_status(200);
    client
}

/// Returns the data of the next event.
pub fn read_event<S: Read>(client: &mut Client<S>) -> String {
    let mut lines = client.0.by_ref().lines().map(Result::unwrap);
    lines.find_map(|line| line.strip_prefix("data: ").map(str::to_owned)).expect("the stream has ended")
}

/// A bolt that accepts no input and reports a problem while `is_blocked` is set.
#[derive(Clone, Default)]
pub struct OutageBolt {
    pub is_blocked: Arc<AtomicBool>,
    waker: Arc<parking_lot::Mutex<Option<std::task::Waker>>>,
}

impl OutageBolt {
    pub fn set_blocked(&self, is_blocked: bool) {
        self.is_blocked.store(is_blocked, SeqCst);
        self.waker.lock().iter().for_each(std::task::Waker::wake_by_ref);
    }

    /// Starts a job that collects the items of `route` after this bolt.
    pub fn start_job(&self, route: Route<String>) -> (Job, OutputHandle<String>) {
        let (topology, (items, collect)) = (Topology::new("outage"), sink::collect());
        topology.spout("in", route).bolt("outage", self.clone()).sink("out", collect);
        (topology.start(create_config()).unwrap(), items)
    }
}

impl Bolt<String> for OutageBolt {
    type Out = String;

    fn open(&mut self, cx: &mut Context) -> Outcome {
        *self.waker.lock() = Some(cx.waker());
        let is_blocked = Arc::clone(&self.is_blocked);
        cx.observe(move |metrics| {
            if is_blocked.load(SeqCst) {
                metrics.unhealthy("the database is unreachable");
            }
        });
        Ok(())
    }

    fn ready(&mut self) -> bool {
        !self.is_blocked.load(SeqCst)
    }

    fn execute(&mut self, input: String, out: &mut Output<String>) -> Outcome {
        if input == "fail" {
            return Err("on purpose".into());
        }
        out.emit(input);
        Ok(())
    }
}
