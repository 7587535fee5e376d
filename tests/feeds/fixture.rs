//! A job that publishes numbers to a feed, and the clients that read it.

use std::net::SocketAddr;
use std::ops::Range;
use std::path::{Path, PathBuf};

use serde_json::Value;
use spoutline::sink::http::{Endpoint, PathStats};
use spoutline::spout::InputHandle;
use spoutline::{Config, ErrorKind, HttpSink, Job, Report, Stream, Topology, spout};

use crate::clients::{HttpClient, WebSocketClient, connect};
use crate::support::*;

pub const PATH: &str = "/feed";

pub struct Fixture {
    pub job: Job,
    pub sink: HttpSink,
    pub input: InputHandle<u64>,
}

/// Returns a topology in which `connect_sinks` consumes an input handle's numbers.
pub fn build_topology(connect_sinks: impl FnOnce(Stream<u64>, &HttpSink)) -> (Topology, HttpSink, InputHandle<u64>) {
    let (sink, topology) = (HttpSink::bind("127.0.0.1:0").unwrap(), Topology::new("feeds"));
    let (input, spout) = spout::input(1024);
    connect_sinks(topology.spout("in", spout), &sink);
    (topology, sink, input)
}

impl Fixture {
    pub fn start(directory: impl AsRef<Path>) -> Self {
        Self::start_configured(directory, |endpoint| endpoint)
    }

    /// Starts a job whose stage `out` publishes JSON to [`PATH`], with the settings that `configure` makes.
    pub fn start_configured(directory: impl AsRef<Path>, configure: fn(Endpoint<u64>) -> Endpoint<u64>) -> Self {
        Self::start_with(create_config(directory), |numbers, sink| numbers.sink("out", configure(sink.json(PATH))))
    }

    /// Periodic checkpoints are disabled, so that only a feed's requests cause one.
    pub fn start_with(config: Config, connect_sinks: impl FnOnce(Stream<u64>, &HttpSink)) -> Self {
        let (topology, sink, input) = build_topology(connect_sinks);
        Self { job: topology.start(config.checkpoint_every(3600 * SECOND)).unwrap(), sink, input }
    }

    pub fn send(&self, numbers: Range<u64>) {
        numbers.for_each(|number| self.input.send(number).unwrap());
    }

    /// Sends `numbers`, and waits until they are in the backlog.
    pub fn publish(&self, numbers: Range<u64>) {
        let expected_count = self.get_stats().published + (numbers.end - numbers.start);
        self.send(numbers);
        wait_until("the items are published", || self.get_stats().published == expected_count);
    }

    pub fn get_stats(&self) -> PathStats {
        self.sink.stats().paths[PATH]
    }

    pub fn get_metric(&self, name: &str) -> f64 {
        get_metric(&self.job.report(), name)
    }

    /// Opens a WebSocket with the envelope.
    pub fn subscribe(&self, query: &str) -> Subscriber {
        Subscriber::connect(self.sink.local_addr(), PATH, query)
    }

    pub fn subscribe_sse(&self, last_id: &str) -> HttpClient {
        let header = format!("Last-Event-ID: {last_id}\r\n");
        HttpClient::request(connect(self.sink.local_addr()), &format!("GET {PATH}"), &header).unwrap()
    }

    pub fn drain(self) -> Report {
        self.job.drain(TEST_TIMEOUT).unwrap()
    }

    pub fn abort(self) {
        assert_eq!(self.job.abort().unwrap_err().kind(), ErrorKind::Aborted);
    }
}

/// An item's id and number.
pub type Item = (String, u64);

pub struct Subscriber(WebSocketClient);

impl Subscriber {
    pub fn connect(address: SocketAddr, path: &str, query: &str) -> Self {
        Self(WebSocketClient::open(connect(address), &format!("{path}?envelope&{query}")).unwrap())
    }

    /// Returns the next item or notice, or `None` if the connection has closed.
    pub fn read_message(&mut self) -> Option<Value> {
        let message =
            std::iter::repeat_with(|| self.0.0.read()).find(|it| !it.as_ref().is_ok_and(|it| it.is_ping()))?;
        message.ok().filter(|it| it.is_text()).map(|it| serde_json::from_str(it.to_text().unwrap()).unwrap())
    }

    /// Returns the next item, or else the name of the next notice other than `position`.
    fn read_item_or_notice(&mut self) -> Result<Item, String> {
        let message = std::iter::from_fn(|| self.read_message()).find(|message| message["notice"] != "position");
        let message = message.expect("the connection closed");
        match message["notice"].as_str() {
            Some(notice) => Err(notice.into()),
            None => Ok(parse_item(&message)),
        }
    }

    #[track_caller]
    pub fn read_items(&mut self, count: usize) -> Vec<Item> {
        (0..count).map(|_| self.read_item_or_notice()).collect::<Result<_, _>>().unwrap()
    }

    #[track_caller]
    pub fn read_numbers(&mut self, count: usize) -> Vec<u64> {
        self.read_items(count).into_iter().map(|(_, number)| number).collect()
    }

    #[track_caller]
    pub fn read_notice(&mut self) -> String {
        self.read_item_or_notice().unwrap_err()
    }
}

/// A text item is a number followed by padding.
pub fn parse_item(message: &Value) -> Item {
    let parse_text = || message["data"].as_str().unwrap().trim_end().parse().unwrap();
    (message["id"].as_str().unwrap().into(), message["data"].as_u64().unwrap_or_else(parse_text))
}

/// Returns a sink at [`PATH`] whose items are padded to 1 MiB if `is_large` accepts their number.
pub fn create_padded_endpoint(sink: &HttpSink, is_large: fn(u64) -> bool) -> Endpoint<u64> {
    let format = move |&number: &u64| number.to_string() + &" ".repeat(usize::from(is_large(number)) << 20);
    sink.text(PATH, format).websocket_only()
}

/// Returns the directory of each stored feed.
pub fn list_feed_directories(directory: impl AsRef<Path>) -> Vec<PathBuf> {
    let entries = std::fs::read_dir(directory.as_ref().join("feeds")).into_iter().flatten();
    entries.map(|entry| entry.unwrap().path()).collect()
}

/// Returns the segments of the only stored feed, oldest first.
pub fn list_segments(directory: impl AsRef<Path>) -> Vec<PathBuf> {
    let paths = std::fs::read_dir(&list_feed_directories(directory)[0]).unwrap().map(|entry| entry.unwrap().path());
    let mut segments = Vec::from_iter(paths.filter(|path| path.extension().is_some_and(|it| it == "log")));
    segments.sort();
    segments
}
