//! The load: one thread that posts items and reads them at every client.
//!
//! Each client must end with the right count of items and the right sum of their numbers.

use std::collections::VecDeque;
use std::io::{Read, Write};
use std::time::{Duration, Instant};

use harness::Histogram;
use mio::{Events, Interest, Poll, Token};
use sockets::{Certificate, Line, Storm, unless_blocked};

use crate::servers::Server;

/// An item is `[NNNNNNNNxxx...]`. No protocol's framing holds its first byte, at the sizes used here.
const NUMBER_AT: usize = 1;

const POSTERS: usize = 256;

/// Clients read between two looks at the posting connections.
const READS: usize = 16;

#[derive(Clone, Copy, Debug)]
pub enum Protocol {
    WebSocket,
    /// WebSocket, with each item in a JSON object.
    Envelope,
    /// WebSocket, where the clients send the items in turn, and each gets its own back.
    Echo,
    Sse,
}

/// Who listens, and to what.
#[derive(Clone, Copy)]
pub struct Audience<'a> {
    pub protocol: Protocol,
    pub clients: usize,
    pub tls: Option<&'a Certificate>,
    pub item_bytes: usize,
    /// Whether each client has a topic of its own, and so takes every `clients`th item.
    pub by_topic: bool,
}

impl Audience<'_> {
    pub const fn new(clients: usize, protocol: Protocol) -> Self {
        Self { protocol, clients, tls: None, item_bytes: 100, by_topic: false }
    }

    /// The request that opens a stream, and how its answer begins.
    pub fn opening(&self, query: &str) -> (Vec<u8>, &'static [u8]) {
        let (headers, answer) = match self.protocol {
            Protocol::Sse => ("Accept: text/event-stream", b"HTTP/1.1 200"),
            _ => (
                "Connection: Upgrade\r\nUpgrade: websocket\r\nSec-WebSocket-Version: 13\r\n\
                 Sec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==",
                b"HTTP/1.1 101",
            ),
        };
        (format!("GET /items{query} HTTP/1.1\r\nHost: localhost\r\n{headers}\r\n\r\n").into(), answer)
    }
}

struct Client {
    stream: Box<dyn Line>,
    /// The start of an item that a read cut in two.
    torn: Vec<u8>,
    count: u64,
    sum: u64,
}

/// A connection for POSTs, and what has come of its reply.
struct Poster(mio::net::TcpStream, Vec<u8>);

/// When each item of a paced run was due, and how late they arrived.
struct Schedule {
    first: u64,
    start: Instant,
    gap: f64,
    latencies: Histogram<u64>,
}

pub struct Load {
    clients: Vec<Client>,
    posters: Vec<Poster>,
    idle: VecDeque<usize>,
    /// One for the clients and one for the posters, so that a reply does not queue behind a thousand clients.
    polls: [Poll; 2],
    events: Events,
    buffer: Vec<u8>,
    secure: bool,
    echo: bool,
    posted: u64,
    item_bytes: usize,
    /// The count and the sum of the items posted for each topic, or for all clients.
    expected: Vec<(u64, u64)>,
    delivered: u64,
    schedule: Option<Schedule>,
    /// Goes on during the next paced run.
    pub storm: Option<Storm>,
}

impl Load {
    pub fn connect(server: &Server, audience: Audience) -> Self {
        let Audience { clients, tls, item_bytes, by_topic, protocol } = audience;
        let echo = matches!(protocol, Protocol::Echo);
        let polls = [0, 1].map(|_| Poll::new().unwrap());
        let client = |token| {
            let socket = sockets::dial_polled(server.ports.items, &polls[0], token, Interest::READABLE);
            let (mut stream, mut head) = (Certificate::wrap(tls, socket), [0; 1024]);
            let (request, answer) = audience.opening(&match protocol {
                Protocol::Envelope => "?envelope".into(),
                _ if by_topic => format!("?topic={token}"),
                _ => String::new(),
            });
            write_all(&mut stream, &request);
            persist(|| stream.read(&mut head));
            assert!(head.starts_with(answer), "{}", head.escape_ascii());
            Client { stream, torn: Vec::new(), count: 0, sum: 0 }
        };
        Self {
            clients: (0..clients).map(client).collect(),
            posters: Vec::new(),
            idle: VecDeque::new(),
            polls,
            events: Events::with_capacity(READS),
            buffer: vec![0; 256 << 10],
            secure: tls.is_some(),
            echo,
            posted: 0,
            item_bytes,
            expected: vec![(0, 0); if by_topic || echo { clients } else { 1 }],
            delivered: 0,
            schedule: None,
            storm: None,
        }
    }

    /// Opens the posting connections. They come last, so that they do not count as idle clients' memory.
    pub fn with_posters(mut self, server: &Server) -> Self {
        for token in 0..POSTERS {
            let socket = sockets::dial_polled(server.ports.posts, &self.polls[1], token, Interest::READABLE);
            self.posters.push(Poster(socket, Vec::new()));
            self.idle.push_back(token);
        }
        self
    }

    /// Posts the next items, unless every connection is waiting for a reply.
    fn post(&mut self, items: u64) -> bool {
        if self.idle.is_empty() {
            return false;
        }
        let length = items as usize * (self.item_bytes + 1) - 1;
        let mut request =
            format!("POST / HTTP/1.1\r\nHost: localhost\r\nContent-Length: {length}\r\n\r\n").into_bytes();
        for _ in 0..items {
            let start = request.len();
            write!(request, "[{:08}", self.posted).unwrap();
            request.resize(start + self.item_bytes - 1, b'x');
            request.extend_from_slice(b"]\n");
            let topic = self.posted as usize % self.expected.len();
            let (count, sum) = &mut self.expected[topic];
            (*count, *sum) = (*count + 1, sum.wrapping_add(digits(&request[start..])));
            self.posted += 1;
            if self.echo {
                // A short text frame, masked with zeros.
                let header = [0x81, 0x80 | self.item_bytes as u8, 0, 0, 0, 0];
                write_all(&mut self.clients[topic].stream, &[&header, &request[start..][..self.item_bytes]].concat());
            }
        }
        if let Some(poster) = (!self.echo).then(|| self.idle.pop_back()).flatten() {
            write_all(&mut self.posters[poster].0, &request[..request.len() - 1]);
        }
        true
    }

    /// Takes the replies that have come, and reads a few clients.
    fn turn(&mut self) {
        if self.idle.len() < POSTERS {
            self.polls[1].poll(&mut self.events, Some(Duration::ZERO)).unwrap();
            for Token(token) in self.events.iter().map(|event| event.token()) {
                let Poster(socket, reply) = &mut self.posters[token];
                let count = socket.read(&mut self.buffer).unwrap_or(0);
                reply.extend_from_slice(&self.buffer[..count]);
                if is_whole(reply) {
                    reply.clear();
                    self.idle.push_back(token);
                }
            }
        }
        self.polls[0].poll(&mut self.events, Some(Duration::ZERO)).unwrap();
        let tokens: Vec<Token> = self.events.iter().map(|event| event.token()).collect();
        tokens.into_iter().for_each(|Token(token)| self.read(token));
    }

    fn read(&mut self, token: usize) {
        let (client, size) = (&mut self.clients[token], self.item_bytes);
        let mut schedule = self.schedule.as_mut().filter(|_| token.is_multiple_of(17));
        while let Some(count) = unless_blocked(client.stream.read(&mut self.buffer)) {
            assert!(count > 0, "the server closed a client");
            let (mut rest, before) = (&self.buffer[..count], client.count);
            let elapsed = schedule.as_ref().map_or(0.0, |schedule| schedule.start.elapsed().as_secs_f64());
            let mut take = |item: &[u8]| {
                assert!(item[size - 1] == b']', "a damaged item");
                (client.count, client.sum) = (client.count + 1, client.sum.wrapping_add(digits(item)));
                if let Some(Schedule { first, gap, latencies, .. }) = &mut schedule {
                    latencies.record(((elapsed - (number(item) - *first) as f64 * *gap) * 1e9) as u64).unwrap();
                }
            };
            if !client.torn.is_empty() {
                client.torn.extend_from_slice(rest.split_off(..count.min(size - client.torn.len())).unwrap());
                if client.torn.len() == size {
                    take(&client.torn);
                    client.torn.clear();
                }
            }
            // The framing is nearly always as long as the last item's, and searching would make this side the limit.
            let mut framing = 0;
            loop {
                if rest.get(framing) != Some(&b'[') {
                    let Some(start) = memchr::memchr(b'[', rest) else { break };
                    framing = start;
                }
                let Some(item) = rest.get(framing..framing + size) else {
                    client.torn.extend_from_slice(&rest[framing..]);
                    break;
                };
                take(item);
                rest = &rest[framing + size..];
            }
            self.delivered += client.count - before;
            if count < self.buffer.len() && !self.secure {
                return;
            }
        }
    }

    /// How many clients get each item.
    fn reach(&self) -> u64 {
        (self.clients.len() / self.expected.len()) as u64
    }

    /// Reads until every client has every item, and checks them. False if that is not so by `deadline`.
    fn settle(&mut self, deadline: Instant) -> bool {
        while self.delivered < self.posted * self.reach() {
            if Instant::now() > deadline {
                return false;
            }
            self.turn();
        }
        let mut pairs = self.clients.iter().zip(self.expected.iter().cycle());
        assert!(pairs.all(|(client, expected)| (client.count, client.sum) == *expected));
        true
    }

    /// Keeps `window` POSTs ahead of the average client. Returns the deliveries, and the time until the last one.
    pub fn saturate(&mut self, per_post: u64, window: usize, spell: Duration) -> (f64, Duration) {
        let (start, before) = (Instant::now(), self.delivered);
        while start.elapsed() < spell {
            let reached = self.delivered / self.reach();
            while self.posted - reached <= (window as u64 - 1) * per_post && self.post(per_post) {}
            self.turn();
        }
        assert!(self.settle(start + Duration::from_secs(30)), "items went missing");
        ((self.delivered - before) as f64, start.elapsed())
    }

    /// Posts single items on a fixed schedule. Returns the percentiles of the time from when each was due, at every
    /// 17th client, or `None` if they have not all arrived within `grace` of the end.
    pub fn pace(&mut self, rate: f64, spell: Duration, grace: Duration) -> Option<[f64; 5]> {
        let (first, latencies, start) = (self.posted, harness::histogram(), Instant::now());
        self.schedule = Some(Schedule { first, start, gap: 1.0 / rate, latencies });
        let (last, deadline) = (first + (rate * spell.as_secs_f64()) as u64, start + spell + grace);
        while self.posted < last {
            let due = first + (start.elapsed().as_secs_f64() * rate) as u64;
            while self.posted <= due.min(last - 1) && self.post(1) {}
            self.turn();
            self.storm.iter_mut().for_each(Storm::step);
            if Instant::now() > deadline {
                return None;
            }
        }
        let settled = self.settle(deadline);
        self.storm.take().into_iter().for_each(Storm::finish);
        Some(harness::percentiles(&self.schedule.take().filter(|_| settled)?.latencies))
    }
}

/// Repeats `call` until it no longer would block.
fn persist(mut call: impl FnMut() -> std::io::Result<usize>) -> usize {
    let deadline = Instant::now() + Duration::from_secs(20);
    loop {
        assert!(Instant::now() < deadline, "the server has stalled");
        if let Some(count) = unless_blocked(call()) {
            return count;
        }
    }
}

fn write_all(line: &mut impl Write, mut bytes: &[u8]) {
    while !bytes.is_empty() {
        bytes = &bytes[persist(|| line.write(bytes))..];
    }
}

pub fn number(item: &[u8]) -> u64 {
    str::from_utf8(&item[NUMBER_AT..NUMBER_AT + 8]).unwrap().parse().unwrap()
}

/// An item's number, as its eight characters.
fn digits(item: &[u8]) -> u64 {
    u64::from_le_bytes(item[NUMBER_AT..NUMBER_AT + 8].try_into().unwrap())
}

fn is_whole(reply: &[u8]) -> bool {
    let Some(end) = memchr::memmem::find(reply, b"\r\n\r\n") else { return false };
    assert!(reply[9] == b'2', "{}", String::from_utf8_lossy(reply));
    let head = str::from_utf8(&reply[..end]).unwrap().to_ascii_lowercase();
    let length = head.lines().find_map(|line| line.strip_prefix("content-length: "));
    reply.len() >= end + 4 + length.map_or(0, |length| length.parse().unwrap())
}
