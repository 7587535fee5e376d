//! What the listener's and the sink's benchmarks share: server processes, TLS, connections, and storms of new ones.

mod process;
mod storm;
mod tls;

use std::io::{self, ErrorKind, Read, Write};
use std::net::TcpStream;
use std::time::Duration;

pub use process::Process;
pub use storm::Storm;
pub use tls::{Certificate, server_config};

/// A connection, plain or TLS.
pub trait Line: Read + Write {}

impl<T: Read + Write> Line for T {}

/// Connects over loopback. The close is a reset, so that no port is left waiting and a run cannot use them all up.
pub fn dial(port: u16) -> TcpStream {
    let socket = TcpStream::connect(("127.0.0.1", port)).unwrap();
    socket.set_nodelay(true).unwrap();
    socket2::SockRef::from(&socket).set_linger(Some(Duration::ZERO)).unwrap();
    socket
}

/// Connects, and has `poll` report on the socket, which no longer blocks.
pub fn dial_polled(port: u16, poll: &mio::Poll, token: usize, interest: mio::Interest) -> mio::net::TcpStream {
    let socket = dial(port);
    socket.set_nonblocking(true).unwrap();
    let mut socket = mio::net::TcpStream::from_std(socket);
    poll.registry().register(&mut socket, mio::Token(token), interest).unwrap();
    socket
}

/// `None` if the call would block. Any other error ends the benchmark.
#[track_caller]
pub fn unless_blocked<T>(result: io::Result<T>) -> Option<T> {
    match result {
        Err(error) if error.kind() == ErrorKind::WouldBlock => None,
        other => Some(other.unwrap()),
    }
}
