//! A non-blocking client socket, with or without TLS.
//!
//! Events are edge-triggered, so the stream caches its readiness. An idle stream without TLS owns no buffer.

use std::io::{self, ErrorKind, IoSlice, Read, Write};
use std::net::{Shutdown, SocketAddr};

use mio::event::Event;
use mio::net::TcpStream;
use mio::{Interest, Registry, Token};

use super::request::Peer;

const INTEREST: Interest = Interest::READABLE.add(Interest::WRITABLE);

/// A client's socket. [`Read`] and [`Write`] return `WouldBlock` as a raw socket does, and drive the TLS handshake.
#[derive(Debug)]
pub(crate) struct Stream {
    socket: Socket,
    #[cfg(feature = "tls")]
    tls: Option<Box<rustls::ServerConnection>>,
    peer: Peer,
    /// The bytes that [`Stream::send`] could not write. They are written before any others.
    unsent_bytes: Vec<u8>,
}

impl Stream {
    pub(super) fn new(tcp: TcpStream, address: SocketAddr) -> Self {
        Self {
            socket: Socket { tcp, is_readable: true, has_hung_up: false },
            #[cfg(feature = "tls")]
            tls: None,
            peer: Peer::new(address),
            unsent_bytes: Vec::new(),
        }
    }

    #[cfg(feature = "tls")]
    pub(super) fn with_tls(mut self, config: std::sync::Arc<rustls::ServerConfig>) -> io::Result<Self> {
        self.tls = Some(Box::new(rustls::ServerConnection::new(config).map_err(io::Error::other)?));
        self.peer.secure = true;
        Ok(self)
    }

    /// Registers for read and write readiness. Dropping the stream deregisters it.
    pub(super) fn register(&mut self, registry: &Registry, token: Token) -> io::Result<()> {
        registry.register(&mut self.socket.tcp, token, INTEREST)
    }

    /// Removes the stream from its poll, so that it can be registered with another.
    pub(super) fn deregister(&mut self, registry: &Registry) -> io::Result<()> {
        registry.deregister(&mut self.socket.tcp)
    }

    /// Changes the stream's token. The next poll reports its current readiness again.
    pub(crate) fn reregister(&mut self, registry: &Registry, token: Token) -> io::Result<()> {
        registry.reregister(&mut self.socket.tcp, token, INTEREST)
    }

    /// Records a readiness event. Once the socket has been emptied, reads return `WouldBlock` until this is called.
    pub(crate) fn update_readiness(&mut self, event: &Event) {
        self.socket.has_hung_up |= event.is_read_closed() || event.is_error();
        self.socket.is_readable |= event.is_readable() || self.socket.has_hung_up;
    }

    /// Returns whether an event has reported that the client closed its sending side.
    pub(crate) fn has_hung_up(&self) -> bool {
        self.socket.has_hung_up
    }

    /// Takes the socket's pending error, and returns whether there was one, such as a reset that followed a close.
    pub(crate) fn take_error(&self) -> bool {
        !matches!(self.socket.tcp.take_error(), Ok(None))
    }

    /// Returns the client's identity. Its certificate is set once a read has returned data.
    pub(crate) fn peer(&self) -> &Peer {
        &self.peer
    }

    /// Writes `bytes`, and buffers what the socket does not accept until [`flush`](Write::flush).
    ///
    /// To bound the buffer, the caller must not send more while [`has_unsent`](Self::has_unsent) is true.
    pub(crate) fn send(&mut self, mut bytes: &[u8]) -> io::Result<()> {
        while !bytes.is_empty() {
            match self.write(bytes) {
                Ok(0) => return Err(ErrorKind::WriteZero.into()),
                Ok(written) => bytes = &bytes[written..],
                Err(error) if error.kind() == ErrorKind::WouldBlock => break,
                Err(error) => return Err(error),
            }
        }
        self.unsent_bytes.extend_from_slice(bytes);
        Ok(())
    }

    /// Returns whether output is still buffered in this process.
    pub(crate) fn has_unsent(&self) -> bool {
        #[cfg(feature = "tls")]
        if self.tls.as_ref().is_some_and(|tls| tls.wants_write()) {
            return true;
        }
        !self.unsent_bytes.is_empty()
    }

    /// Flushes, and returns whether all output is written. Call it on every event, because a TLS handshake may need it.
    pub(crate) fn try_flush(&mut self) -> io::Result<bool> {
        match self.flush() {
            Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(false),
            other => other.map(|()| true),
        }
    }

    /// Delays the next writable event until the kernel's send buffer is empty. Returns false if that is unsupported.
    #[cfg_attr(not(target_os = "linux"), expect(unused_variables))]
    pub(crate) fn notify_when_sent(&mut self, registry: &Registry, token: Token) -> bool {
        #[cfg(target_os = "linux")]
        return socket2::SockRef::from(&self.socket.tcp).set_tcp_notsent_lowat(1).is_ok()
            && self.reregister(registry, token).is_ok();
        #[cfg(not(target_os = "linux"))]
        false
    }

    /// Sends `close_notify` under TLS, and then FIN. Flush first.
    pub(crate) fn shutdown(&mut self) {
        #[cfg(feature = "tls")]
        if let Some(tls) = &mut self.tls {
            tls.send_close_notify();
            let _ = write_records(tls, &mut self.socket);
        }
        let _ = self.socket.tcp.shutdown(Shutdown::Write);
    }

    /// Reads and discards up to one buffer of input. Returns `Ok(0)` once the client has closed.
    ///
    /// Closing a socket that has unread input sends a reset, which can discard the last reply. So after
    /// [`shutdown`](Self::shutdown), discard input until the client closes or a timeout expires.
    pub(crate) fn discard(&mut self, scratch: &mut [u8]) -> io::Result<usize> {
        self.socket.read(scratch)
    }

    fn write_unbuffered(&mut self, slices: &[IoSlice<'_>]) -> io::Result<usize> {
        #[cfg(feature = "tls")]
        if let Some(tls) = &mut self.tls {
            // rustls buffers at most 64 KiB. Give it more only when that has been written.
            write_records(tls, &mut self.socket)?;
            let byte_count = tls.writer().write_vectored(slices)?;
            return match write_records(tls, &mut self.socket) {
                Err(error) if error.kind() != ErrorKind::WouldBlock => Err(error),
                _ => Ok(byte_count),
            };
        }
        self.socket.write_vectored(slices)
    }
}

impl Read for Stream {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        #[cfg(feature = "tls")]
        if let Some(tls) = &mut self.tls {
            let result = decrypt(tls, &mut self.socket, buffer);
            if self.peer.certificate.is_none() && !tls.is_handshaking() {
                self.peer.certificate = tls.peer_certificates().and_then(<[_]>::first).map(|der| der[..].into());
            }
            return result;
        }
        self.socket.read(buffer)
    }
}

impl Write for Stream {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.write_vectored(&[IoSlice::new(bytes)])
    }

    /// A writable event is guaranteed only after `WouldBlock`. Under TLS, a short write does not imply a full socket.
    fn write_vectored(&mut self, slices: &[IoSlice<'_>]) -> io::Result<usize> {
        if !self.unsent_bytes.is_empty() {
            self.flush()?;
        }
        self.write_unbuffered(slices)
    }

    fn flush(&mut self) -> io::Result<()> {
        while !self.unsent_bytes.is_empty() {
            let mut unsent_bytes = std::mem::take(&mut self.unsent_bytes);
            let result = self.write_unbuffered(&[IoSlice::new(&unsent_bytes)]);
            unsent_bytes.drain(..*result.as_ref().unwrap_or(&0));
            if !unsent_bytes.is_empty() {
                self.unsent_bytes = unsent_bytes;
            }
            if result? == 0 {
                return Err(ErrorKind::WriteZero.into());
            }
        }
        #[cfg(feature = "tls")]
        if let Some(tls) = &mut self.tls {
            write_records(tls, &mut self.socket)?;
        }
        Ok(())
    }
}

#[cfg(feature = "tls")]
fn write_records(tls: &mut rustls::ServerConnection, socket: &mut Socket) -> io::Result<()> {
    while tls.wants_write() {
        if tls.write_tls(socket)? == 0 {
            return Err(ErrorKind::WriteZero.into());
        }
    }
    Ok(())
}

#[cfg(feature = "tls")]
fn decrypt(tls: &mut rustls::ServerConnection, socket: &mut Socket, buffer: &mut [u8]) -> io::Result<usize> {
    loop {
        match tls.reader().read(buffer) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => {}
            // HTTP and WebSocket frame their own messages, so truncation is detected without close_notify.
            Err(error) if error.kind() == ErrorKind::UnexpectedEof => return Ok(0),
            other => return other,
        }
        tls.read_tls(socket)?;
        // A user's certificate resolver or verifier runs in here.
        let processed = super::hook::run_hook("a TLS hook", || tls.process_new_packets().map(drop));
        // Writes handshake messages, or the alert that rejects the client.
        let _ = write_records(tls, socket);
        processed.ok_or(ErrorKind::Other)?.map_err(|error| io::Error::new(ErrorKind::InvalidData, error))?;
    }
}

/// A TCP socket that skips reads which would return `WouldBlock`.
#[derive(Debug)]
struct Socket {
    tcp: TcpStream,
    is_readable: bool,
    has_hung_up: bool,
}

impl Read for Socket {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if !self.is_readable {
            return Err(ErrorKind::WouldBlock.into());
        }
        let result = retry_interrupted(|| self.tcp.read(buffer));
        self.is_readable = match &result {
            // A short read empties the socket, and later input produces a new event. A FIN that has already been
            // reported produces no new event, so the socket must then stay readable.
            Ok(count) => *count == buffer.len() || *count == 0 || self.has_hung_up,
            Err(error) => error.kind() != ErrorKind::WouldBlock,
        };
        result
    }
}

impl Write for Socket {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        retry_interrupted(|| self.tcp.write(bytes))
    }

    fn write_vectored(&mut self, slices: &[IoSlice<'_>]) -> io::Result<usize> {
        if let [only] = slices {
            return self.write(only);
        }
        // Unlike `writev`, this cannot raise SIGPIPE in a host application that has not ignored the signal.
        #[cfg(target_os = "linux")]
        {
            use rustix::net::{SendFlags, sendmsg};

            const IOV_MAX: usize = 1024;
            let slices = &slices[..slices.len().min(IOV_MAX)];
            retry_interrupted(|| Ok(sendmsg(&self.tcp, slices, &mut Default::default(), SendFlags::NOSIGNAL)?))
        }
        #[cfg(not(target_os = "linux"))]
        retry_interrupted(|| self.tcp.write_vectored(slices))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn retry_interrupted(mut call: impl FnMut() -> io::Result<usize>) -> io::Result<usize> {
    loop {
        match call() {
            Err(error) if error.kind() == ErrorKind::Interrupted => {}
            other => return other,
        }
    }
}
