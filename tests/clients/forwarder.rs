//! A TCP forwarder that can break its connections, as a network fault does.

use std::io::{Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::thread;

use parking_lot::Mutex;

#[derive(Default)]
pub struct Forwarder {
    sockets: Mutex<Vec<TcpStream>>,
    heartbeat_count: AtomicUsize,
}

impl Forwarder {
    /// Forwards each connection at the returned address to `target`, until the process ends.
    pub fn start(target: SocketAddr) -> (Arc<Self>, SocketAddr) {
        let (forwarder, listener) = (Arc::new(Self::default()), TcpListener::bind("127.0.0.1:0").unwrap());
        let result = (forwarder.clone(), listener.local_addr().unwrap());
        thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let mut sockets = forwarder.sockets.lock();
                let Ok(server) = TcpStream::connect(target) else { continue };
                for (from, to) in [(&client, &server), (&server, &client)] {
                    let (forwarder, from, to) = (forwarder.clone(), from.try_clone().unwrap(), to.try_clone().unwrap());
                    thread::spawn(move || forwarder.copy_bytes(from, to));
                }
                sockets.extend([client, server]);
            }
        });
        result
    }

    fn copy_bytes(&self, mut from: TcpStream, mut to: TcpStream) {
        let mut buffer = [0; 16 << 10];
        while let Ok(count @ 1..) = from.read(&mut buffer)
            && to.write_all(&buffer[..count]).is_ok()
        {
            let is_heartbeat = matches!(&buffer[..count], b":\n" | b"2\r\n:\n\r\n" | b"\x89\x00");
            self.heartbeat_count.fetch_add(is_heartbeat.into(), SeqCst);
        }
        let _ = to.shutdown(Shutdown::Write);
    }

    /// Returns the number of SSE comments and WebSocket pings that it has forwarded.
    pub fn count_heartbeats(&self) -> usize {
        self.heartbeat_count.load(SeqCst)
    }

    /// Closes every connection, and forwards no new one until `during_outage` returns.
    pub fn interrupt(&self, during_outage: impl FnOnce()) {
        let mut sockets = self.sockets.lock();
        sockets.drain(..).for_each(|socket| _ = socket.shutdown(Shutdown::Both));
        during_outage();
    }
}
