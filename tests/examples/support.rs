//! An example's process, and HTTP/1.0 clients, which need no chunked decoding.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::process::{Child, Command, Stdio};
use std::time::Duration;

pub const TIMEOUT: Duration = Duration::from_secs(60);

/// A running example. Dropping it sends SIGKILL.
pub struct Example {
    child: Child,
    /// The three lines that it prints once it is ready.
    pub lines: Vec<String>,
    pub listener_address: SocketAddr,
    pub feed_address: SocketAddr,
}

impl Example {
    pub fn start(name: &str, arguments: &[&str]) -> Self {
        let path = std::env::current_exe().unwrap().parent().unwrap().with_file_name("examples").join(name);
        let mut child =
            Command::new(path).args(["--port", "0"]).args(arguments).stdout(Stdio::piped()).spawn().unwrap();
        let output = BufReader::new(child.stdout.as_mut().unwrap());
        let lines: Vec<_> = output.lines().take(3).map(Result::unwrap).collect();
        let parse_address = |line: &str| line.split('/').nth(2).unwrap().parse().unwrap();
        Self { listener_address: parse_address(&lines[0]), feed_address: parse_address(&lines[2]), child, lines }
    }

    /// Sends SIGTERM, and asserts that the example exits with 0.
    pub fn terminate(mut self) {
        assert!(Command::new("sh").arg("-c").arg(format!("kill {}", self.child.id())).status().unwrap().success());
        assert!(self.child.wait().unwrap().success());
    }
}

impl Drop for Example {
    fn drop(&mut self) {
        self.child.kill().unwrap();
        self.child.wait().unwrap();
    }
}

/// Sends a request such as `GET /path`. Each line of `headers` must end in CRLF.
fn write_request(address: SocketAddr, request: &str, headers: &str, body: &str) -> io::Result<TcpStream> {
    let mut stream = TcpStream::connect(address)?;
    stream.set_read_timeout(Some(TIMEOUT))?;
    let text = format!("{request} HTTP/1.0\r\n{headers}Content-Length: {}\r\n\r\n{body}", body.len());
    stream.write_all(text.as_bytes()).map(|()| stream)
}

/// Returns the status and the body of the response, or `None` if the connection fails.
pub fn send_request(address: SocketAddr, request: &str, headers: &str, body: &str) -> Option<(u16, String)> {
    let mut text = String::new();
    write_request(address, request, headers, body).ok()?.read_to_string(&mut text).ok()?;
    Some((text.get(9..12)?.parse().ok()?, text.split_once("\r\n\r\n")?.1.into()))
}

pub struct FeedItem {
    pub id: String,
    pub data: String,
}

/// Iterates over the complete items of an SSE feed until the connection ends. Panics on a `gap` or `reset` notice.
pub fn read_feed(address: SocketAddr, path: &str, headers: &str) -> impl Iterator<Item = FeedItem> + use<> {
    let stream = write_request(address, &format!("GET {path}"), headers, "");
    let mut lines = stream.into_iter().flat_map(|stream| BufReader::new(stream).lines().map_while(Result::ok));
    std::iter::from_fn(move || {
        let (mut id, mut data, mut is_named) = (None, None, false);
        loop {
            let line = lines.next()?;
            match line.split_once(": ") {
                Some(("id", value)) => id = Some(value.to_owned()),
                Some(("data", value)) => data = Some(value.to_owned()),
                Some(("event", name @ ("gap" | "reset"))) => panic!("the feed sent a {name} notice"),
                Some(("event", _)) => is_named = true,
                _ if line.is_empty() => match (id.take(), data.take(), std::mem::take(&mut is_named)) {
                    (Some(id), Some(data), false) => return Some(FeedItem { id, data }),
                    _ => continue,
                },
                _ => {}
            }
        }
    })
}

/// Returns the header that resumes a feed after the last of `items`.
pub fn format_resume_header(items: &[FeedItem]) -> String {
    items.last().map_or(String::new(), |item| format!("Last-Event-ID: {}\r\n", item.id))
}
