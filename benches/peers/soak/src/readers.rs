//! WebSocket and SSE clients: followers that must get every item once, visitors to one topic, and clients that stall.

use std::io::{BufRead, BufReader, ErrorKind, Write};
use std::net::{SocketAddr, TcpStream};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use serde_json::{Value, json};
use tungstenite::{Message, WebSocket};

use crate::{Run, connect};

#[derive(Clone, Copy, Debug)]
pub enum Protocol {
    WebSocket,
    Sse,
}

enum Stream {
    WebSocket(Box<WebSocket<TcpStream>>),
    /// With the event that has begun to arrive.
    Sse(BufReader<TcpStream>, String),
}

impl Stream {
    /// `target` must have a query. The stream resumes `after` that id, unless it is empty.
    fn open(run: &Run, address: SocketAddr, protocol: Protocol, target: &str, after: &str) -> Self {
        let mut socket = connect(run, address);
        let timer = socket.try_clone().unwrap();
        run.resumes.fetch_add((!after.is_empty()).into(), Relaxed);
        let stream = match protocol {
            Protocol::WebSocket => {
                let url = format!("ws://{address}{target}&envelope&after={after}");
                Self::WebSocket(tungstenite::client(url, socket).unwrap().0.into())
            }
            Protocol::Sse => {
                // HTTP/1.0, so that the stream is not in chunks.
                let request = format!("GET {target} HTTP/1.0\r\nHost: {address}\r\nLast-Event-ID: {after}\r\n\r\n");
                socket.write_all(request.as_bytes()).unwrap();
                let mut reader = BufReader::new(socket);
                let head: Vec<_> = (&mut reader).lines().map(Result::unwrap).take_while(|l| !l.is_empty()).collect();
                assert!(head[0].contains(" 200 "), "{head:?}");
                Self::Sse(reader, String::new())
            }
        };
        timer.set_read_timeout(Some(Duration::from_millis(200))).unwrap();
        stream
    }

    /// The next item or notice, if one comes soon. `id` becomes the one to resume after.
    fn next(&mut self, id: &mut String) -> Option<Value> {
        match self {
            Self::WebSocket(socket) => {
                let text = match socket.read() {
                    Err(tungstenite::Error::Io(error)) if error.kind() == ErrorKind::WouldBlock => return None,
                    Ok(Message::Ping(_)) => return None,
                    message => message.unwrap().into_text().unwrap(),
                };
                let mut envelope: Value = serde_json::from_str(&text).expect(&text);
                envelope["id"].as_str().inspect(|new| (*new).clone_into(id));
                match envelope["notice"].as_str() {
                    None => Some(envelope["data"].take()),
                    Some("position") => None,
                    Some(_) => Some(envelope),
                }
            }
            Self::Sse(reader, event) => {
                while !event.ends_with("\n\n") {
                    match reader.read_line(event) {
                        Err(error) if error.kind() == ErrorKind::WouldBlock => return None,
                        read => assert!(read.unwrap() > 0, "the sink hung up"),
                    }
                }
                let event = std::mem::take(event);
                let field = |name| event.lines().find_map(|line| line.strip_prefix(name));
                field("id: ").inspect(|new| (*new).clone_into(id));
                let notice = field("event: ").map(|name| json!({ "notice": name }));
                notice.or_else(|| field("data: ").map(|data| serde_json::from_str(data).unwrap()))
            }
        }
    }

    /// Gives `take` the items of up to three seconds, and leaves.
    fn read_a_while(mut self, id: &mut String, mut take: impl FnMut(Value)) {
        let until = Instant::now() + Duration::from_millis(fastrand::u64(..3_000));
        while Instant::now() < until {
            self.next(id).into_iter().for_each(&mut take);
        }
        if let (Self::WebSocket(mut socket), true) = (self, fastrand::bool()) {
            socket.close(None).unwrap();
            while socket.read().is_ok() {}
        }
    }
}

/// Follows all of `path` across many connections, and adds each item's `weight` to `total`.
pub fn follow(
    run: &Run,
    (address, protocol, path): (SocketAddr, Protocol, &str),
    total: &AtomicU64,
    mut weight: impl FnMut(Value) -> u64,
) {
    let mut id = String::new();
    while !run.is_over() {
        let stream = Stream::open(run, address, protocol, &format!("{path}?topic=*&from=backlog"), &id);
        stream.read_a_while(&mut id, |item| {
            assert!(item["notice"].is_null(), "a follower of {path} was told {item}");
            total.fetch_add(weight(item), Relaxed);
        });
        std::thread::sleep(Duration::from_millis(fastrand::u64(..300)));
    }
}

/// Listens to one of the present topics after another.
pub fn visit(run: &Run, address: SocketAddr, protocol: Protocol) {
    while run.is_loading() {
        let (topic, from) = (run.topic(), fastrand::choice(["now", "latest", "backlog"]).unwrap());
        let stream = Stream::open(run, address, protocol, &format!("/events?topic={topic}&from={from}"), "");
        stream.read_a_while(&mut String::new(), |event| {
            // The sink says so once it has forgotten the latest item of any topic.
            let is_forgetful = from == "latest" && event["notice"] == "gap";
            assert!(event["topic"] == topic || is_forgetful, "a visitor to {topic} got {event}");
            run.visitor_items.fetch_add(1, Relaxed);
        });
    }
}

/// Asks for everything, and reads nothing for up to a minute.
pub fn stall(run: &Run, address: SocketAddr, protocol: Protocol) {
    while run.is_loading() {
        let _stream = Stream::open(run, address, protocol, "/events?topic=*&from=backlog", "");
        let until = Instant::now() + Duration::from_secs(fastrand::u64(1..60));
        while run.is_loading() && Instant::now() < until {
            std::thread::sleep(Duration::from_millis(200));
        }
    }
}
