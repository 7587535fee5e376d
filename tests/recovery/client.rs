//! A listener that feeds a `CountingBolt`, and a client for it.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::path::Path;

use spoutline::listener::HttpListener;
use spoutline::{Config, Job, Stream, Topology};

use crate::support::*;

/// One connection.
pub struct Client(BufReader<TcpStream>);

impl Client {
    pub fn connect(address: SocketAddr) -> io::Result<Self> {
        let stream = TcpStream::connect(address)?;
        stream.set_read_timeout(Some(TEST_TIMEOUT))?;
        Ok(Self(BufReader::new(stream)))
    }

    /// Posts `body` with these header lines, and returns the status.
    pub fn post(&mut self, headers: &str, body: impl AsRef<[u8]>) -> io::Result<u16> {
        self.post_to("/", headers, body)
    }

    pub fn post_to(&mut self, target: &str, headers: &str, body: impl AsRef<[u8]>) -> io::Result<u16> {
        let body = body.as_ref();
        let head = format!("POST {target} HTTP/1.1\r\nHost: test\r\n{headers}Content-Length: {}\r\n\r\n", body.len());
        self.0.get_mut().write_all(&[head.as_bytes(), body].concat())?;
        let mut reply = String::new();
        while !reply.ends_with("\r\n\r\n") {
            if self.0.read_line(&mut reply)? == 0 {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
        }
        let length = reply.lines().find_map(|line| line.strip_prefix("Content-Length: "));
        self.0.read_exact(&mut vec![0; length.map_or(0, |length| length.parse().unwrap())])?;
        Ok(reply[9..12].parse().unwrap())
    }
}

pub fn format_key_header(key: impl std::fmt::Display) -> String {
    format!("Idempotency-Key: {key}\r\n")
}

/// Numbers arrive as JSON at a stage called `in`, pass through `transform`, and are counted.
pub fn create_listener_topology(
    transform: impl FnOnce(Stream<u64>) -> Stream<u64>,
) -> (Topology, CountingBolt, SocketAddr) {
    let (listener, topology) = (HttpListener::bind("127.0.0.1:0").unwrap(), Topology::new("served"));
    let counter = CountingBolt::attach(transform(topology.spout("in", listener.json("/"))), 2);
    (topology, counter, listener.local_addr())
}

/// Settings under which only a drain takes a checkpoint, so that an abort leaves everything in the journal.
pub fn create_drain_only_config(directory: impl AsRef<Path>) -> Config {
    create_config(directory).checkpoint_every(std::time::Duration::MAX)
}

pub struct Server {
    pub job: Job,
    pub address: SocketAddr,
    counter: CountingBolt,
}

impl Server {
    pub fn start(config: Config) -> Self {
        Self::with(config, |numbers| numbers)
    }

    pub fn with(config: Config, transform: impl FnOnce(Stream<u64>) -> Stream<u64>) -> Self {
        let (topology, counter, address) = create_listener_topology(transform);
        Self { job: topology.start(config).unwrap(), address, counter }
    }

    pub fn post(&self, headers: &str, body: impl AsRef<[u8]>) -> u16 {
        Client::connect(self.address).unwrap().post(headers, body).unwrap()
    }

    #[track_caller]
    pub fn post_expecting_200(&self, body: impl AsRef<[u8]>) {
        assert_eq!(self.post("", body), 200);
    }

    pub fn get_metric(&self, name: &str) -> f64 {
        get_metric(&self.job.report(), name)
    }

    pub fn get_problems(&self) -> String {
        self.job.report().metrics.problems().join("; ")
    }

    pub fn abort(self) {
        assert_eq!(self.job.abort().unwrap_err().kind(), spoutline::ErrorKind::Aborted);
    }

    pub fn drain(self) -> Counts {
        self.job.drain(TEST_TIMEOUT).unwrap();
        self.counter.get_counts()
    }
}

/// A directory with the numbers 0 to 2 in its journal, a frame each, and none in its checkpoint.
pub fn create_crashed_directory() -> tempfile::TempDir {
    let directory = tempfile::tempdir().unwrap();
    let server = Server::start(create_drain_only_config(&directory));
    (0..3).for_each(|n| server.post_expecting_200(n.to_string()));
    server.abort();
    directory
}

/// The dead letters of stage `in`. A line that a failed write has torn is skipped.
pub fn read_dead_letters(directory: impl AsRef<Path>) -> Vec<serde_json::Value> {
    let text = std::fs::read_to_string(directory.as_ref().join("set-aside/in.jsonl")).unwrap_or_default();
    let lines = text.lines().map(serde_json::from_str);
    lines.filter(|line| !line.as_ref().is_err_and(serde_json::Error::is_eof)).map(Result::unwrap).collect()
}

/// The journal's segments that hold records, with their contents.
pub fn read_segments(directory: impl AsRef<Path>) -> Vec<(std::path::PathBuf, Vec<u8>)> {
    let is_log = |path: &Path| path.extension().is_some_and(|extension| extension == "log");
    read_files(directory).into_iter().filter(|(path, bytes)| is_log(path) && !bytes.is_empty()).collect()
}
