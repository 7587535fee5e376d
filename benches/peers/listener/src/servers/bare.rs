//! A bare readiness loop: one read and one write a request, with no limits, deadlines or error handling.

use std::io::{ErrorKind, Read, Write};

use mio::net::{TcpListener, TcpStream};
use mio::{Events, Interest, Poll, Token};
use slab::Slab;

const ACCEPT: Token = Token(usize::MAX);

pub fn serve(socket: std::net::TcpListener) {
    socket.set_nonblocking(true).unwrap();
    let (mut listener, mut poll) = (TcpListener::from_std(socket), Poll::new().unwrap());
    poll.registry().register(&mut listener, ACCEPT, Interest::READABLE).unwrap();
    let (mut events, mut scratch) = (Events::with_capacity(1024), vec![0; 64 << 10]);
    let mut clients = Slab::new();
    loop {
        let _ = poll.poll(&mut events, None);
        for token in events.iter().map(|event| event.token()) {
            if token == ACCEPT {
                while let Ok((mut socket, _)) = listener.accept() {
                    poll.registry().register(&mut socket, Token(clients.vacant_key()), Interest::READABLE).unwrap();
                    clients.insert((socket, Vec::new()));
                }
            } else if let Some((socket, buffer)) = clients.get_mut(token.0)
                && turn(socket, buffer, &mut scratch).is_none()
            {
                clients.remove(token.0);
            }
        }
    }
}

/// Gives `None` when the client has gone.
fn turn(socket: &mut TcpStream, buffer: &mut Vec<u8>, scratch: &mut [u8]) -> Option<()> {
    loop {
        let count = match socket.read(scratch) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => break,
            other => other.ok().filter(|&count| count > 0)?,
        };
        buffer.extend_from_slice(&scratch[..count]);
        if count < scratch.len() {
            break;
        }
    }
    let mut headers = [httparse::EMPTY_HEADER; 16];
    let mut request = httparse::Request::new(&mut headers);
    let httparse::Status::Complete(start) = request.parse(buffer).ok()? else { return Some(()) };
    let length = request.headers.iter().find(|header| header.name.eq_ignore_ascii_case("content-length"))?;
    let end = start + str::from_utf8(length.value).ok()?.parse::<usize>().ok()?;
    if let Some(body) = buffer.get(start..end) {
        (super::ingest::<super::Employee>(body) == 202).then_some(())?;
        socket.write_all(b"HTTP/1.1 202 Accepted\r\nContent-Length: 0\r\n\r\n").ok()?;
        buffer.drain(..end);
    }
    Some(())
}
