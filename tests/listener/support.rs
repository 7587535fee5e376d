//! Fixtures: jobs whose source is a listener.

use std::io::Write;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::task::Waker;
use std::time::Duration;

use parking_lot::Mutex;
use serde::Deserialize;
use spoutline::listener::{HttpListener, Limits};
use spoutline::sink::OutputHandle;
use spoutline::{Bolt, Config, Context, Held, Job, Outcome, Output, Spout, Topology, sink};

use crate::client::{Client, Response};

pub use crate::wait::{TEST_TIMEOUT, wait_for};
/// A timeout that a test expects to expire.
pub const SHORT_TIMEOUT: Duration = Duration::from_millis(200);

/// Where the listener decodes requests.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Mode {
    Workers,
    Inline,
}

/// Returns the default limits, with an admission timeout that a loaded machine does not exceed.
pub fn create_limits() -> Limits {
    Limits { admission_time: TEST_TIMEOUT, ..Limits::default() }
}

impl Mode {
    pub fn bind(self) -> HttpListener {
        self.bind_to(0)
    }

    pub fn bind_to(self, address: impl Into<spoutline::net::Address>) -> HttpListener {
        HttpListener::bind(address).unwrap().inline(self == Self::Inline).limits(create_limits())
    }

    /// Starts a job that collects the numbers posted to `/`.
    pub fn start_numbers_job(self) -> Fixture<u64> {
        start_numbers_job(self.bind())
    }
}

#[derive(Clone, Debug, Deserialize, PartialEq)]
pub struct Employee {
    pub name: String,
    pub age: u32,
}

pub fn create_config() -> Config {
    Config::default().pinning(false)
}

/// A running job that collects a route's items.
pub struct Fixture<T> {
    pub listener: HttpListener,
    pub items: OutputHandle<T>,
    pub job: Job,
}

pub fn start_numbers_job(listener: HttpListener) -> Fixture<u64> {
    start_job(listener, |listener| listener.json("/"))
}

pub fn start_job<S: Spout>(listener: HttpListener, route: impl FnOnce(&HttpListener) -> S) -> Fixture<S::Item> {
    start_gated_job(listener, route, GateBolt::new_open())
}

pub fn start_gated_job<S: Spout>(
    listener: HttpListener,
    route: impl FnOnce(&HttpListener) -> S,
    gate: GateBolt,
) -> Fixture<S::Item> {
    let (topology, (items, collect)) = (Topology::new("test"), sink::collect());
    topology.spout("in", route(&listener)).bolt("gate", gate).sink("out", collect);
    Fixture { listener, items, job: topology.start(create_config()).unwrap() }
}

impl<T> Fixture<T> {
    pub fn connect(&self) -> Client {
        Client::connect(self.listener.local_addr())
    }

    #[track_caller]
    pub fn request(&self, request: impl AsRef<[u8]>) -> Response {
        self.connect().request(request)
    }

    #[track_caller]
    pub fn post(&self, body: impl AsRef<[u8]>) -> Response {
        self.connect().post("/", body)
    }

    /// Sends `request`, asserts status 200, and returns the items that the job has collected.
    #[track_caller]
    pub fn collect_items(&self, request: impl AsRef<[u8]>) -> Vec<T> {
        self.request(request).assert_status(200);
        self.items.take()
    }
}

/// A bolt that accepts no input until it is released.
#[derive(Clone, Default)]
pub struct GateBolt {
    is_open: Arc<AtomicBool>,
    waker: Arc<Mutex<Option<Waker>>>,
}

impl GateBolt {
    pub fn new_open() -> Self {
        let gate = Self::default();
        gate.release();
        gate
    }

    pub fn release(&self) {
        self.is_open.store(true, SeqCst);
        self.waker.lock().iter().for_each(Waker::wake_by_ref);
    }
}

impl<T: Send + 'static> Bolt<T> for GateBolt {
    type Out = T;

    fn open(&mut self, cx: &mut Context) -> Outcome {
        *self.waker.lock() = Some(cx.waker());
        Ok(())
    }

    fn ready(&mut self) -> bool {
        self.is_open.load(SeqCst)
    }

    fn execute(&mut self, input: T, out: &mut Output<T>) -> Outcome {
        out.emit(input);
        Ok(())
    }
}

/// A bolt that emits each tuple with its `Held`, so that the test acks or fails it.
struct HoldBolt;

impl Bolt<u64> for HoldBolt {
    type Out = (u64, Held);

    fn execute(&mut self, input: u64, out: &mut Output<Self::Out>) -> Outcome {
        let held = out.hold();
        out.emit((input, held));
        Ok(())
    }
}

/// Starts a job whose tuples stay pending until the test acks or fails them.
pub fn start_holding_job<S: Spout<Item = u64>>(
    listener: HttpListener,
    route: impl FnOnce(&HttpListener) -> S,
) -> Fixture<(u64, Held)> {
    let (topology, (items, collect)) = (Topology::new("test"), sink::collect());
    topology.spout("in", route(&listener)).bolt("hold", HoldBolt).sink("out", collect);
    Fixture { listener, items, job: topology.start(create_config()).unwrap() }
}

pub fn gzip(bytes: impl AsRef<[u8]>) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(bytes.as_ref()).unwrap();
    encoder.finish().unwrap()
}

pub fn format_lines(numbers: std::ops::Range<u64>) -> String {
    numbers.map(|number| format!("{number}\n")).collect()
}
