//! The load: one thread that never sleeps, and has one request at a time on each connection.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use harness::Histogram;
use mio::{Events, Interest, Poll};
use sockets::{Certificate, Line, Storm, unless_blocked};

use crate::contender::Contender;
use crate::work::Work;

struct Client {
    line: Box<dyn Line>,
    /// When its request was due, if it has one, and how much of that is sent.
    due: Option<Instant>,
    sent: usize,
}

struct Load<'a> {
    server: &'a Contender<'a>,
    work: &'a Work,
    poll: Poll,
    events: Option<Events>,
    clients: Vec<Client>,
    idle: VecDeque<usize>,
    answered: u64,
    deadline: Instant,
    latencies: Option<Histogram<u64>>,
}

impl<'a> Load<'a> {
    /// Opens the connections, and has one request answered on each.
    fn new(server: &'a Contender<'a>, work: &'a Work, spell: Duration) -> Self {
        let (poll, events) = (Poll::new().unwrap(), Some(Events::with_capacity(64)));
        let (clients, idle, deadline) = (Vec::new(), VecDeque::new(), Instant::now() + spell + Duration::from_secs(60));
        let mut load = Self { server, work, poll, events, clients, idle, answered: 0, deadline, latencies: None };
        for token in 0..work.connections {
            load.clients.push(load.connect(token));
            load.idle.push_front(token);
            load.send(Instant::now());
            // No server's queue of new connections may overflow, or the client would wait a second to try again.
            while load.clients.len() - load.idle.len() > 32 {
                load.turn();
            }
        }
        load.settle();
        load
    }

    fn connect(&self, token: usize) -> Client {
        let socket = sockets::dial_polled(self.server.port, &self.poll, token, Interest::READABLE | Interest::WRITABLE);
        Client { line: Certificate::wrap(self.server.tls, socket), due: None, sent: 0 }
    }

    /// Begins a request, unless every connection has one.
    fn send(&mut self, due: Instant) -> bool {
        let Some(token) = self.idle.pop_front() else { return false };
        (self.clients[token].due, self.clients[token].sent) = (Some(due), 0);
        self.write(token);
        true
    }

    fn write(&mut self, token: usize) -> Option<()> {
        let Client { line, sent, .. } = &mut self.clients[token];
        while *sent < self.work.request.len() {
            *sent += unless_blocked(line.write(&self.work.request[*sent..])).filter(|&count| count > 0)?;
        }
        unless_blocked(line.flush())
    }

    fn drive(&mut self, token: usize) -> Option<()> {
        let (due, mut reply) = (self.clients[token].due?, [0; 512]);
        self.write(token)?;
        let count = unless_blocked(self.clients[token].line.read(&mut reply))?;
        let reply = &reply[..count];
        assert!(reply.starts_with(b"HTTP/1.1 20") && reply.ends_with(b"\r\n\r\n"), "{}", reply.escape_ascii());
        if let Some(latencies) = &mut self.latencies {
            latencies.record(due.elapsed().as_nanos() as u64).unwrap();
        }
        if self.work.closes {
            self.clients[token] = self.connect(token);
        }
        self.clients[token].due = None;
        self.idle.push_back(token);
        self.answered += 1;
        Some(())
    }

    fn turn(&mut self) {
        let mut events = self.events.take().unwrap();
        self.poll.poll(&mut events, Some(Duration::ZERO)).unwrap();
        assert!(!events.is_empty() || Instant::now() < self.deadline, "a request got no reply");
        events.iter().for_each(|event| _ = self.drive(event.token().0));
        self.events = Some(events);
    }

    fn settle(&mut self) {
        while self.idle.len() < self.clients.len() {
            self.turn();
        }
    }
}

/// Each connection sends its next request as soon as the last is answered. Gives the requests a second, and the
/// server's nanoseconds of CPU for each.
pub fn flat_out(server: &mut Contender, work: &Work, spell: Duration) -> [f64; 2] {
    server.check(|server| {
        let mut load = Load::new(server, work, spell);
        let (before, cpu, start) = (load.answered, server.process.cpu(), Instant::now());
        while start.elapsed() < spell {
            while load.send(start) {}
            load.turn();
        }
        load.settle();
        let requests = (load.answered - before) as f64;
        let figures = [requests / start.elapsed().as_secs_f64(), (server.process.cpu() - cpu) / requests];
        (figures, load.answered * work.counted)
    })
}

/// Sends `rate` requests a second, and times each from when it was due. Over TLS, a storm of handshakes goes on too.
pub fn paced(server: &mut Contender, work: &Work, rate: f64, spell: Duration) -> [f64; 5] {
    server.check(|server| {
        let mut load = Load::new(server, work, spell);
        let mut storm = server.tls.map(|tls| Storm::handshakes(server.port, tls));
        load.latencies = Some(harness::histogram());
        let (start, gap) = (Instant::now(), Duration::from_secs_f64(1.0 / rate));
        let mut due = start;
        while due < start + spell {
            let now = Instant::now().min(start + spell);
            while due <= now && load.send(due) {
                due += gap;
            }
            load.turn();
            storm.iter_mut().filter(|_| now < start + spell).for_each(Storm::step);
        }
        load.settle();
        storm.into_iter().for_each(Storm::finish);
        (harness::percentiles(load.latencies.as_ref().unwrap()), load.answered * work.counted)
    })
}
