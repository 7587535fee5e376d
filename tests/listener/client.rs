//! A client that sends exactly the bytes it is given.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpStream};

use crate::support::TEST_TIMEOUT;

#[derive(Debug)]
pub struct Response {
    pub status: u16,
    pub head: String,
    pub body: String,
}

impl Response {
    pub fn header(&self, name: &str) -> Option<&str> {
        let mut headers = self.head.lines().filter_map(|line| line.split_once(": "));
        headers.find(|(key, _)| key.eq_ignore_ascii_case(name)).map(|(_, value)| value)
    }

    #[track_caller]
    pub fn assert_status(self, status: u16) -> Self {
        assert_eq!(self.status, status, "{self:?}");
        self
    }

    #[track_caller]
    pub fn assert_body_contains(self, text: &str) -> Self {
        assert!(self.body.contains(text), "no {text:?} in {self:?}");
        self
    }
}

/// Builds a POST request. Each of `headers` is a line without CRLF.
pub fn build_post(path: &str, headers: &[&str], body: impl AsRef<[u8]>) -> Vec<u8> {
    let (body, headers) = (body.as_ref(), headers.iter().map(|line| format!("{line}\r\n")).collect::<String>());
    let head = format!("POST {path} HTTP/1.1\r\nHost: test\r\n{headers}Content-Length: {}\r\n\r\n", body.len());
    [head.as_bytes(), body].concat()
}

pub struct Client<S = TcpStream>(pub BufReader<S>);

pub fn connect_socket(address: SocketAddr) -> TcpStream {
    let socket = TcpStream::connect(address).unwrap();
    socket.set_read_timeout(Some(TEST_TIMEOUT)).unwrap();
    socket.set_write_timeout(Some(TEST_TIMEOUT)).unwrap();
    socket.set_nodelay(true).unwrap();
    socket
}

impl Client {
    pub fn connect(address: SocketAddr) -> Self {
        Self(BufReader::with_capacity(512, connect_socket(address)))
    }
}

impl<S: Read + Write> Client<S> {
    pub fn socket(&mut self) -> &mut S {
        self.0.get_mut()
    }

    #[track_caller]
    pub fn send(&mut self, bytes: impl AsRef<[u8]>) -> &mut Self {
        self.socket().write_all(bytes.as_ref()).unwrap();
        self
    }

    pub fn try_request(&mut self, bytes: impl AsRef<[u8]>) -> io::Result<Response> {
        self.socket().write_all(bytes.as_ref())?;
        self.try_read_response()
    }

    #[track_caller]
    pub fn request(&mut self, bytes: impl AsRef<[u8]>) -> Response {
        self.try_request(bytes).unwrap()
    }

    #[track_caller]
    pub fn post(&mut self, path: &str, body: impl AsRef<[u8]>) -> Response {
        self.request(build_post(path, &[], body))
    }

    #[track_caller]
    pub fn read_response(&mut self) -> Response {
        self.try_read_response().unwrap()
    }

    pub fn try_read_head(&mut self) -> io::Result<Response> {
        let mut head = String::new();
        while !head.ends_with("\r\n\r\n") {
            if self.0.read_line(&mut head)? == 0 {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
        }
        let status = head.strip_prefix("HTTP/1.1 ").and_then(|rest| rest[..3].parse().ok());
        Ok(Response { status: status.ok_or(io::ErrorKind::InvalidData)?, head, body: String::new() })
    }

    pub fn try_read_response(&mut self) -> io::Result<Response> {
        let head = self.try_read_head()?;
        let mut body = vec![0; head.header("content-length").map_or(0, |length| length.parse().unwrap())];
        self.0.read_exact(&mut body)?;
        Ok(Response { body: String::from_utf8(body).unwrap(), ..head })
    }

    #[track_caller]
    pub fn assert_closed(&mut self) {
        let mut rest = String::new();
        self.0.read_to_string(&mut rest).unwrap();
        assert_eq!(rest, "");
    }
}
