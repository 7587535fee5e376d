//! Address resolution, and binding of the listening socket.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs};

use mio::net::TcpListener;
use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};
use socket2::{Domain, Socket, Type};

use super::hosts::HostPolicy;
use crate::{Error, ErrorKind};

/// The characters that are percent-encoded in the path of a URL.
const PATH_ESCAPES: &AsciiSet = &CONTROLS.add(b' ').add(b'"').add(b'#').add(b'%').add(b'<').add(b'>').add(b'?');

/// Where to listen.
///
/// | Given | Listens on |
/// |---|---|
/// | `8080`, `"8080"`, `":8080"` | Loopback only |
/// | `"localhost:8080"`, `("localhost", 8080)` | The host's address; IPv4 if it has both kinds |
/// | `"[::1]:8080"`, a [`SocketAddr`] | That address |
/// | `"0.0.0.0:8080"`, `"[::]:8080"` | Every interface; the second over IPv4 too |
///
/// Port 0 picks a free port.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Address(String);

impl Address {
    fn resolve(&self) -> io::Result<Vec<SocketAddr>> {
        let text = self.0.trim();
        if let Ok(port) = text.strip_prefix(':').unwrap_or(text).parse() {
            return Ok(vec![(Ipv4Addr::LOCALHOST, port).into()]);
        }
        let mut addresses: Vec<_> = text.to_socket_addrs()?.collect();
        addresses.sort_by_key(SocketAddr::is_ipv6);
        Ok(addresses)
    }
}

macro_rules! address_from_text {
    ($($source:ty),*) => {$(
        impl From<$source> for Address {
            fn from(address: $source) -> Self {
                Self(address.to_string())
            }
        }
    )*};
}
address_from_text!(u16, &str, String, &String, SocketAddr);

impl From<(IpAddr, u16)> for Address {
    fn from(address: (IpAddr, u16)) -> Self {
        SocketAddr::from(address).into()
    }
}

impl From<(&str, u16)> for Address {
    fn from((host, port): (&str, u16)) -> Self {
        host.parse::<IpAddr>().map_or_else(|_| Self(format!("{host}:{port}")), |ip| (ip, port).into())
    }
}

/// A listening socket with its host policy and TLS settings. Dropping it frees the port.
#[derive(Debug)]
pub(crate) struct Port {
    /// `None` if another server accepts the connections and transfers them.
    pub(super) socket: Option<TcpListener>,
    pub(super) owner: &'static str,
    /// The bound address, with the port that the system chose for port 0.
    pub(super) address: SocketAddr,
    pub(crate) hosts: HostPolicy,
    /// If set, the port accepts only TLS connections.
    #[cfg(feature = "tls")]
    pub(crate) tls: Option<super::tls::Tls>,
}

impl Port {
    /// Binds `address`. `owner`, such as `listener`, is the prefix of every message about this port.
    pub(crate) fn bind(owner: &'static str, address: Address) -> Result<Self, Error> {
        let address_text = &address.0;
        let candidates = address.resolve().map_err(|error| {
            let forms = "give a port from 0 to 65535, host:port or [IPv6]:port";
            Error::new(ErrorKind::Config, format!("{owner}: cannot listen on {address_text:?}: {error}; {forms}"))
        })?;
        let mut failure = io::Error::from(io::ErrorKind::AddrNotAvailable);
        for candidate in candidates {
            match crate::topology::deployment::bind(candidate, listen) {
                Ok((socket, address)) => {
                    return Ok(Self {
                        socket: Some(TcpListener::from_std(socket)),
                        owner,
                        address,
                        hosts: HostPolicy::new(address_text, address),
                        #[cfg(feature = "tls")]
                        tls: None,
                    });
                }
                Err(error) => failure = error,
            }
            // Do not try the host name's next address: clients would reach the program that is bound to this one.
            if failure.kind() == io::ErrorKind::AddrInUse {
                break;
            }
        }
        let cause = match failure.kind() {
            io::ErrorKind::AddrInUse => "is in use; pass port 0 to pick a free one".into(),
            io::ErrorKind::AddrNotAvailable => "is not an address of this machine".into(),
            io::ErrorKind::PermissionDenied => "is not permitted; ports under 1024 need privileges".into(),
            _ => format!("cannot be bound: {failure}"),
        };
        let shown_address = if address_text.parse::<u16>().is_ok() {
            format!("127.0.0.1:{address_text}")
        } else {
            address_text.clone()
        };
        Err(Error::new(ErrorKind::Io, format!("{owner}: {shown_address} {cause}")))
    }

    /// Creates a port without a socket, for a server that receives its connections from the one on `address`.
    pub(super) fn attach(owner: &'static str, address: SocketAddr) -> Self {
        Self {
            socket: None,
            owner,
            address,
            hosts: HostPolicy::new("", address),
            #[cfg(feature = "tls")]
            tls: None,
        }
    }

    pub(super) fn is_secure(&self) -> bool {
        #[cfg(feature = "tls")]
        return self.tls.is_some();
        #[cfg(not(feature = "tls"))]
        false
    }
}

/// Returns a URL that reaches `path` at `address` from this machine. If `is_secure`, `s` is appended to `scheme`.
pub(super) fn format_url(scheme: &str, is_secure: bool, mut address: SocketAddr, path: &str) -> String {
    if address.ip().is_unspecified() {
        address.set_ip(if address.is_ipv4() { Ipv4Addr::LOCALHOST.into() } else { Ipv6Addr::LOCALHOST.into() });
    }
    format!("{scheme}{}://{address}{}", if is_secure { "s" } else { "" }, utf8_percent_encode(path, PATH_ESCAPES))
}

fn listen(address: SocketAddr) -> io::Result<(std::net::TcpListener, SocketAddr)> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    socket.set_reuse_address(true)?;
    if address.is_ipv6() {
        socket.set_only_v6(false)?;
    }
    socket.bind(&address.into())?;
    // The kernel caps this at `somaxconn`. With a short backlog, a burst of clients waits 1 s for SYN retransmission.
    socket.listen(65_535)?;
    socket.set_nonblocking(true)?;
    let socket = std::net::TcpListener::from(socket);
    let address = socket.local_addr()?;
    Ok((socket, address))
}
