//! Waves of new clients, made in small steps so that the same thread can time the established ones.

use std::io::{Read, Write};
use std::time::{Duration, Instant};

use mio::net::TcpStream;
use mio::{Events, Interest, Poll};

const WAVE: usize = 1000;
const PERIOD: Duration = Duration::from_millis(250);

/// Four times a second, 1,000 clients connect as fast as they can. Each sends its opening, and leaves once answered.
pub struct Storm {
    port: u16,
    opening: Vec<u8>,
    /// What each answer must begin with.
    answer: &'static [u8],
    poll: Poll,
    events: Events,
    clients: Vec<Option<TcpStream>>,
    answered: usize,
    start: Instant,
}

impl Storm {
    /// Clients that begin a TLS handshake.
    pub fn handshakes(port: u16, tls: &crate::Certificate) -> Self {
        Self::new(port, tls.hello(), &[0x16, 0x03])
    }

    pub fn new(port: u16, opening: Vec<u8>, answer: &'static [u8]) -> Self {
        let (poll, events) = (Poll::new().unwrap(), Events::with_capacity(1));
        Self { port, opening, answer, poll, events, clients: Vec::new(), answered: 0, start: Instant::now() }
    }

    /// Lets one client come or, between waves, one go.
    pub fn step(&mut self) {
        let wave = (self.clients.len() / WAVE) as u32;
        if self.start.elapsed() < PERIOD * wave + PERIOD / 10 {
            return self.leave();
        }
        let mut socket = crate::dial_polled(self.port, &self.poll, self.clients.len(), Interest::READABLE);
        socket.write_all(&self.opening).unwrap();
        self.clients.push(Some(socket));
    }

    /// Waits until every client has been answered.
    pub fn finish(mut self) {
        let deadline = Instant::now() + Duration::from_secs(20);
        while self.answered < self.clients.len() {
            assert!(Instant::now() < deadline, "some of the storm's clients got no answer");
            self.leave();
        }
    }

    fn leave(&mut self) {
        self.poll.poll(&mut self.events, Some(Duration::ZERO)).unwrap();
        for event in &self.events {
            let (mut socket, mut answer) = (self.clients[event.token().0].take().unwrap(), [0; 16]);
            assert!(socket.read(&mut answer).unwrap() > 0 && answer.starts_with(self.answer));
            self.answered += 1;
        }
    }
}
