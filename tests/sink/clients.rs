//! Blocking clients. The SSE one parses as the HTML standard says a browser does.

use std::collections::VecDeque;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::time::Duration;

use serde_json::Value;
use tungstenite::client::client_with_config;
use tungstenite::protocol::WebSocketConfig;
use tungstenite::{Message, WebSocket};

/// Long enough for a loaded machine.
pub const TIMEOUT: Duration = Duration::from_secs(60);

pub trait Io: Read + Write + Send {}
impl<T: Read + Write + Send> Io for T {}

pub fn connect(address: SocketAddr) -> TcpStream {
    let socket = TcpStream::connect(address).unwrap();
    socket.set_read_timeout(Some(TIMEOUT)).unwrap();
    socket.set_nodelay(true).unwrap();
    socket
}

fn write_request(socket: &mut impl Write, line: &str, headers: &str) -> io::Result<()> {
    socket.write_all(format!("{line} HTTP/1.1\r\nHost: sink.test\r\n{headers}\r\n").as_bytes())
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Event {
    pub name: String,
    pub data: String,
}

/// A reply, whose body may be an event stream.
pub struct HttpClient {
    pub status: u16,
    pub last_id: String,
    pub comment_count: usize,
    head: String,
    reader: BufReader<Box<dyn Io>>,
    /// The unread lines of the current chunk.
    chunk_lines: VecDeque<String>,
}

impl HttpClient {
    /// `line` is a method and a target, and `headers` are whole lines.
    pub fn request(mut socket: impl Io + 'static, line: &str, headers: &str) -> io::Result<Self> {
        write_request(&mut socket, line, headers)?;
        Self::read(socket)
    }

    /// Sends `request` as it is, and reads the response head.
    pub fn send_raw(mut socket: impl Io + 'static, request: &str) -> Self {
        socket.write_all(request.as_bytes()).unwrap();
        Self::read(socket).unwrap()
    }

    /// Reads the response head of a request that has been sent.
    pub fn read(socket: impl Io + 'static) -> io::Result<Self> {
        let reader = BufReader::with_capacity(1024, Box::new(socket) as Box<dyn Io>);
        let (last_id, head, chunk_lines) = Default::default();
        let mut http = Self { status: 0, last_id, comment_count: 0, head, reader, chunk_lines };
        http.read_head().map(|()| http)
    }

    /// Sends another request on the same connection.
    pub fn send_next_request(&mut self, line: &str, headers: &str) -> io::Result<()> {
        write_request(self.reader.get_mut(), line, headers)?;
        self.read_head()
    }

    fn read_head(&mut self) -> io::Result<()> {
        self.head.clear();
        while !self.head.ends_with("\r\n\r\n") {
            if self.reader.read_line(&mut self.head)? == 0 {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
        }
        self.status = self.head[9..12].parse().unwrap();
        Ok(())
    }

    pub fn header(&self, name: &str) -> Option<&str> {
        let mut headers = self.head.lines().filter_map(|line| line.split_once(": "));
        headers.find(|(key, _)| key.eq_ignore_ascii_case(name)).map(|(_, value)| value)
    }

    pub fn read_body(&mut self) -> String {
        let mut body = vec![0; self.header("content-length").unwrap().parse().unwrap()];
        self.reader.read_exact(&mut body).unwrap();
        String::from_utf8(body).unwrap()
    }

    /// Returns the next line of the body without its LF, or `None` at the end of the body or of the connection.
    ///
    /// Asserts that each chunk ends with a line, which clients that do not decode chunks rely on.
    pub fn read_line(&mut self) -> Option<String> {
        if self.chunk_lines.is_empty() {
            let mut line = String::new();
            self.reader.read_line(&mut line).unwrap();
            if self.header("transfer-encoding") != Some("chunked") {
                return line.strip_suffix('\n').map(str::to_owned);
            }
            let size = usize::from_str_radix(line.strip_suffix("\r\n")?, 16).unwrap();
            let mut chunk = vec![0; size + 2];
            match self.reader.read_exact(&mut chunk) {
                Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => return None,
                result => result.unwrap(),
            }
            let chunk = String::from_utf8(chunk).unwrap();
            assert!(chunk == "\r\n" || chunk.ends_with("\n\r\n"), "a chunk ends inside a line: {chunk:?}");
            self.chunk_lines.extend(chunk[..size].split_terminator('\n').map(str::to_owned));
        }
        self.chunk_lines.pop_front()
    }

    /// Reads the rest of the connection, without decoding it.
    pub fn read_raw(self) -> String {
        io::read_to_string(self.reader).unwrap()
    }

    /// Reads up to the next blank line, or a comment between events. The outer `None` is the end of the stream.
    pub fn read_block(&mut self) -> Option<Option<Event>> {
        let (mut event, mut id) = (Event::default(), None);
        loop {
            let line = &*self.read_line()?;
            assert!(!line.contains('\r'), "a browser would end the line at the CR in {line:?}");
            if line.is_empty() {
                self.last_id = id.unwrap_or(self.last_id.clone());
                return Some(event.data.pop().map(|_| event));
            }
            let (field, value) = line.split_once(':').unwrap_or((line, ""));
            let value = value.strip_prefix(' ').unwrap_or(value);
            match field {
                "" => {
                    assert!(id.is_none() && event == Event::default(), "a comment is inside an event");
                    self.comment_count += 1;
                    return Some(None);
                }
                "id" => id = Some(value.to_owned()),
                "event" => event.name = value.into(),
                "data" => event.data.extend([value, "\n"]),
                _ => panic!("unexpected field in {line:?}"),
            }
        }
    }

    pub fn read_event(&mut self) -> Option<Event> {
        loop {
            if let Some(event) = self.read_block()? {
                return Some(event);
            }
        }
    }

    /// Returns the data of the next `count` events, which must be unnamed.
    pub fn read_items(&mut self, count: usize) -> Vec<String> {
        let unnamed = |event: Event| {
            if event.name.is_empty() { event.data } else { panic!("not an item: {event:?}") }
        };
        (0..count).map(|_| unnamed(self.read_event().expect("the stream ended"))).collect()
    }

    /// Returns the items before the first notice, and that notice.
    pub fn read_until_notice(&mut self) -> (Vec<String>, Event) {
        let mut items = Vec::new();
        loop {
            match self.read_event().expect("the stream ended with no notice") {
                event if event.name.is_empty() => items.push(event.data),
                notice => return (items, notice),
            }
        }
    }
}

pub struct WebSocketClient(pub WebSocket<Box<dyn Io>>);

impl WebSocketClient {
    pub fn open(socket: impl Io + 'static, target: &str) -> Result<Self, String> {
        let (url, config) = (format!("ws://sink.test{target}"), WebSocketConfig::default().read_buffer_size(8192));
        let opened = client_with_config(url, Box::new(socket) as Box<dyn Io>, Some(config));
        opened.map(|(socket, _)| Self(socket)).map_err(|error| error.to_string())
    }

    pub fn send(&mut self, text: &str) {
        self.0.send(Message::text(text)).unwrap();
    }

    /// The next message that is not a ping.
    pub fn read_message(&mut self) -> Message {
        std::iter::repeat_with(|| self.0.read().unwrap()).find(|message| !message.is_ping()).unwrap()
    }

    pub fn read_items(&mut self, count: usize) -> Vec<String> {
        let text = |message| {
            if let Message::Text(text) = message { text.to_string() } else { panic!("{message:?}") }
        };
        (0..count).map(|_| text(self.read_message())).collect()
    }

    pub fn read_json(&mut self) -> Value {
        serde_json::from_str(&self.read_items(1)[0]).unwrap()
    }

    /// Returns the text messages before the close frame, with its code and reason.
    pub fn read_until_close(&mut self) -> (Vec<String>, u16, String) {
        let mut texts = Vec::new();
        loop {
            match self.read_message() {
                Message::Close(Some(close)) => {
                    let _ = self.0.flush();
                    return (texts, close.code.into(), close.reason.to_string());
                }
                message => texts.push(message.into_text().unwrap().to_string()),
            }
        }
    }
}
