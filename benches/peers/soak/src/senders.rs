//! Clients that post events, repeat some, and leave in every way.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use spoutline::net::rustls::{ClientConfig, ClientConnection, StreamOwned};

use crate::server::Event;
use crate::{Run, connect};

const EVENTS_A_REQUEST: u64 = 8;
const REST: Duration = Duration::from_millis(20);

trait Duplex: Read + Write {}
impl<T: Read + Write> Duplex for T {}

/// Posts until the load is over, on one connection after another. A `keyed` sender gives each request an `Idempotency-Key`.
pub fn send(run: &Run, address: SocketAddr, tls: Option<&Arc<ClientConfig>>, keyed: bool) {
    while run.is_loading() {
        let socket = connect(run, address);
        let mut stream = BufReader::<Box<dyn Duplex>>::new(match tls {
            Some(tls) => {
                let session = ClientConnection::new(tls.clone(), "localhost".try_into().unwrap()).unwrap();
                Box::new(StreamOwned::new(session, socket))
            }
            None => Box::new(socket),
        });
        for _ in (0..fastrand::u32(1..40)).take_while(|_| run.is_loading()) {
            let request = request(run, run.events.fetch_add(EVENTS_A_REQUEST, Relaxed), keyed);
            assert!(!post(&mut stream, &request), "a new request was taken for a repeat");
            if fastrand::u8(..10) == 0 {
                assert_eq!(post(&mut stream, &request), keyed, "a repeat is known by its key alone");
                match keyed {
                    true => run.repeated_requests.fetch_add(1, Relaxed),
                    false => run.repeated_events.fetch_add(EVENTS_A_REQUEST, Relaxed),
                };
            }
            // The warm-up is heavier, so that buffers which are kept for reuse reach their full size in it.
            std::thread::sleep(if run.warm.load(Relaxed) { REST } else { REST / 3 });
        }
        if fastrand::u8(..4) == 0 {
            // It leaves in the middle of a request, of which nothing may count.
            let request = request(run, u64::MAX / 2, keyed);
            stream.get_mut().write_all(&request[..fastrand::usize(..request.len())]).unwrap();
        }
    }
}

fn request(run: &Run, first: u64, keyed: bool) -> Vec<u8> {
    let events: Vec<_> = (first..first + EVENTS_A_REQUEST).map(|id| Event { id, topic: run.topic() }).collect();
    let body = serde_json::to_string(&events).unwrap();
    let key = if keyed { format!("Idempotency-Key: {first}\r\n") } else { String::new() };
    format!("POST / HTTP/1.1\r\nHost: localhost\r\n{key}Content-Length: {}\r\n\r\n{body}", body.len()).into_bytes()
}

/// Whether the reply, which must be 200, says that the request was a repeat.
fn post(stream: &mut BufReader<Box<dyn Duplex>>, request: &[u8]) -> bool {
    stream.get_mut().write_all(request).unwrap();
    let mut head = String::new();
    while !head.ends_with("\r\n\r\n") {
        assert!(stream.read_line(&mut head).unwrap() > 0, "the listener hung up");
    }
    assert!(head.starts_with("HTTP/1.1 200") && head.contains("Content-Length: 0"), "{head}");
    head.contains("Idempotent-Replayed")
}
