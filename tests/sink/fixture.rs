//! A fixture: a running job to which the test publishes items.

use std::net::TcpStream;
use std::ops::Range;
use std::time::Duration;

use spoutline::sink::http::{Endpoint, HttpSink, PathStats};
use spoutline::spout::InputHandle;
use spoutline::{Config, Failure, Job, Report, Topology, spout};

use crate::clients::{HttpClient, TIMEOUT, WebSocketClient, connect};
pub use crate::wait::wait_until;

/// Binds a sink without heartbeats, which would arrive in a slow run and keep a read from timing out.
pub fn bind() -> HttpSink {
    HttpSink::bind(0).unwrap().heartbeat(Duration::ZERO).request_timeout(TIMEOUT)
}

pub fn create_config() -> Config {
    Config::default().pinning(false)
}

pub fn format_numbers(range: Range<usize>) -> Vec<String> {
    range.map(|n| n.to_string()).collect()
}

/// Returns the text before the first colon, which tests use as a topic or a key.
#[expect(clippy::ptr_arg, reason = "it is passed where a function of `&String` is needed")]
pub fn get_prefix(item: &String) -> String {
    item.split(':').next().unwrap().to_owned()
}

pub struct Fixture<T = String> {
    pub sink: HttpSink,
    pub input: InputHandle<T>,
    pub job: Job,
}

impl Fixture {
    /// Starts a job that publishes strings unchanged on `/items`.
    pub fn new(configure: impl FnOnce(Endpoint<String>) -> Endpoint<String>) -> Self {
        Self::on(bind(), |sink| configure(sink.display("/items")))
    }

    pub fn publish_all<S: ToString>(&self, items: impl IntoIterator<Item = S>) {
        let receipts = items.into_iter().map(|item| self.input.send_with_receipt(item.to_string()).unwrap());
        receipts.collect::<Vec<_>>().into_iter().for_each(|receipt| receipt.wait().unwrap());
    }
}

impl<T: Send + 'static> Fixture<T> {
    pub fn on(sink: HttpSink, endpoint: impl FnOnce(&HttpSink) -> Endpoint<T>) -> Self {
        let (input, spout) = spout::input(1024);
        let topology = Topology::new("test");
        topology.spout("input", spout).sink("feed", endpoint(&sink));
        Self { sink, input, job: topology.start(create_config()).unwrap() }
    }

    /// Returns once the item is in the backlog, or has failed.
    pub fn publish(&self, item: impl Into<T>) -> Result<(), Failure> {
        self.input.send_with_receipt(item.into()).unwrap().wait()
    }

    pub fn connect(&self) -> TcpStream {
        connect(self.sink.local_addr())
    }

    pub fn request(&self, line: &str, headers: &str) -> HttpClient {
        HttpClient::request(self.connect(), line, headers).unwrap()
    }

    pub fn open_sse(&self, target: &str) -> HttpClient {
        let http = self.request(&format!("GET {target}"), "");
        assert_eq!(http.status, 200);
        http
    }

    pub fn resume(&self, target: &str, id: &str) -> HttpClient {
        self.request(&format!("GET {target}"), &format!("Last-Event-ID: {id}\r\n"))
    }

    pub fn open_websocket(&self, target: &str) -> WebSocketClient {
        WebSocketClient::open(self.connect(), target).unwrap()
    }

    /// Opens a WebSocket with envelopes, and reads its position notice.
    pub fn open_envelope(&self, query: &str) -> WebSocketClient {
        let mut client = self.open_websocket(&format!("/items?envelope&{query}"));
        assert_eq!(client.read_json()["notice"], "position");
        client
    }

    pub fn stats(&self) -> PathStats {
        self.sink.stats().paths["/items"]
    }

    /// Closes `client`, and waits until the sink has no clients.
    pub fn disconnect<C>(&self, client: C) {
        drop(client);
        wait_until("no client is left", || self.stats().clients() == 0);
    }

    pub fn drain(self) -> Report {
        self.job.drain(TIMEOUT).unwrap()
    }
}
