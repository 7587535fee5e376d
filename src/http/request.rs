//! A request as hooks and decoders see it.
//!
//! A `Request` parses the head's bytes on demand, so fields that nothing reads cost nothing.

use std::borrow::Cow;
use std::fmt;
use std::net::SocketAddr;
use std::sync::Arc;

use percent_encoding::percent_decode_str;

use super::access::{Access, AccessLog};
use super::principal::Principal;

/// The properties of a client that come from its connection, and that a header cannot forge.
#[derive(Clone, Debug)]
pub(crate) struct Peer {
    pub(crate) address: SocketAddr,
    pub(crate) secure: bool,
    /// The client's verified certificate, in DER.
    pub(crate) certificate: Option<Arc<[u8]>>,
}

impl Peer {
    pub(crate) fn new(address: SocketAddr) -> Self {
        Self { address, secure: false, certificate: None }
    }
}

/// An HTTP request, borrowed from its connection. [`to_info`](Self::to_info) makes a copy to keep.
#[derive(Clone, Copy)]
pub struct Request<'a> {
    head: &'a [u8],
    body: &'a [u8],
    peer: &'a Peer,
    topic: Option<&'a str>,
    /// The path of the matched route, if it has parameters.
    path_pattern: Option<&'a Arc<str>>,
    principal: Option<&'a Principal>,
    access_log: Option<&'a AccessLog>,
}

impl<'a> Request<'a> {
    /// Creates a request. `head` must be a request line and headers that the parser has accepted.
    pub(crate) fn new(head: &'a [u8], body: &'a [u8], peer: &'a Peer) -> Self {
        Self { head, body, peer, topic: None, path_pattern: None, principal: None, access_log: None }
    }

    pub(crate) fn with_head(self, head: &'a [u8]) -> Self {
        Self { head, ..self }
    }

    pub(crate) fn with_body(self, body: &'a [u8]) -> Self {
        Self { body, ..self }
    }

    pub(crate) fn with_topic(self, topic: Option<&'a str>) -> Self {
        Self { topic, ..self }
    }

    pub(crate) fn with_path_pattern(self, path_pattern: Option<&'a Arc<str>>) -> Self {
        Self { path_pattern, ..self }
    }

    pub(crate) fn with_principal(self, principal: Option<&'a Principal>) -> Self {
        Self { principal, ..self }
    }

    /// Returns a view that appends each read to `access_log`, or logs nothing if it is `None`.
    pub(crate) fn with_access_log(self, access_log: Option<&'a AccessLog>) -> Self {
        Self { access_log, ..self }
    }

    #[inline]
    pub(super) fn log_access(&self, access: impl FnOnce() -> Access) {
        if let Some(access_log) = self.access_log {
            access_log.lock().push(access());
        }
    }

    pub(crate) fn raw_head(&self) -> &'a [u8] {
        self.head
    }

    fn get_request_line_part(&self, index: usize) -> &'a str {
        let word = self.head.split(|byte| matches!(byte, b' ' | b'\r' | b'\n')).nth(index);
        word.and_then(|word| str::from_utf8(word).ok()).unwrap_or("")
    }

    /// Returns the path and the query, both undecoded.
    fn split_target(&self) -> (&'a str, &'a str) {
        let target = self.get_request_line_part(1);
        let (path, query) =
            target.bytes().position(|b| b == b'?').map_or((target, ""), |at| (&target[..at], &target[at + 1..]));
        if path.starts_with('/') {
            return (path, query);
        }
        // The target is in absolute form, as a client sends it to a proxy.
        let after_host = |(_, rest): (&str, &'a str)| rest.find('/').map_or("/", |at| &rest[at..]);
        (path.split_once("://").map_or(path, after_host), query)
    }

    /// Returns the host and port of an absolute-form target, such as `http://user@host:port/path`.
    pub(super) fn get_target_authority(&self) -> Option<&'a [u8]> {
        let mut words = self.head.splitn(3, |&byte| byte == b' ');
        if self.head.get(words.next()?.len() + 1) == Some(&b'/') {
            return None;
        }
        let target = words.next()?;
        let after_scheme = &target[memchr::memmem::find(target, b"://")? + 3..];
        let authority = after_scheme.split(|byte| matches!(byte, b'/' | b'?')).next()?;
        authority.rsplit(|&byte| byte == b'@').next()
    }

    /// The method, such as `POST`.
    pub fn method(&self) -> &'a str {
        self.get_request_line_part(0)
    }

    /// The path, percent-decoded, without the query.
    pub fn path(&self) -> Cow<'a, str> {
        percent_decode_str(self.raw_path()).decode_utf8_lossy()
    }

    /// The path as sent, without the query.
    pub fn raw_path(&self) -> &'a str {
        self.split_target().0
    }

    /// The percent-decoded path segment that matches `{name}` in the route's path, as `tenant` does in
    /// `/usage/{tenant}`. `None` if the route has no such parameter.
    pub fn param(&self, name: &str) -> Option<Cow<'a, str>> {
        let mut segments = self.path_pattern?.split('/').zip(self.raw_path().split('/'));
        let is_named = |pattern: &str| pattern.strip_prefix('{').and_then(|rest| rest.strip_suffix('}')) == Some(name);
        segments.find(|(pattern, _)| is_named(pattern)).map(|(_, value)| percent_decode_str(value).decode_utf8_lossy())
    }

    /// The query string as sent, without the `?`. Empty if there is none.
    pub fn raw_query(&self) -> &'a str {
        self.log_access(|| Access::All("raw_query"));
        self.split_target().1
    }

    /// The first value of a query parameter, decoded.
    pub fn query(&self, name: &str) -> Option<Cow<'a, str>> {
        self.log_access(|| Access::Parameter(name.into()));
        self.with_access_log(None).query_pairs().find(|(key, _)| key == name).map(|(_, value)| value)
    }

    /// Every query parameter, decoded, in order.
    pub fn query_pairs(&self) -> impl Iterator<Item = (Cow<'a, str>, Cow<'a, str>)> + use<'a> {
        self.log_access(|| Access::All("query_pairs"));
        form_urlencoded::parse(self.split_target().1.as_bytes())
    }

    /// The first value of the header `name`, matched case-insensitively. `None` if it is absent or not UTF-8.
    pub fn header(&self, name: &str) -> Option<&'a str> {
        str::from_utf8(self.header_bytes(name)?).ok()
    }

    /// The first value of the header `name`, matched case-insensitively, as raw bytes.
    pub fn header_bytes(&self, name: &str) -> Option<&'a [u8]> {
        self.log_access(|| Access::Header(name.into()));
        self.with_access_log(None).headers().find(|(key, _)| key.eq_ignore_ascii_case(name)).map(|(_, value)| value)
    }

    /// Every header's name and value, in order.
    pub fn headers(&self) -> impl Iterator<Item = (&'a str, &'a [u8])> + use<'a> {
        self.log_access(|| Access::All("headers"));
        let head = self.head;
        let mut ends = memchr::memchr_iter(b'\n', head);
        let mut start = ends.next().map_or(0, |end| end + 1);
        ends.filter_map(move |end| {
            let line = &head[std::mem::replace(&mut start, end + 1)..end];
            let colon = line.iter().position(|&byte| byte == b':')?;
            Some((str::from_utf8(&line[..colon]).ok()?, line[colon + 1..].trim_ascii()))
        })
    }

    /// The body: as sent for an authorization hook, and decompressed for a decoder. Empty at a push sink.
    pub fn body(&self) -> &'a [u8] {
        self.log_access(|| Access::Body);
        self.body
    }

    /// At a push sink, the topic that the client subscribes to. `None` when a hook authorizes the connection itself.
    pub fn topic(&self) -> Option<&'a str> {
        self.topic
    }

    /// The client's identity, once an [`Auth`](super::Auth) rule has established one.
    pub fn principal(&self) -> Option<&'a Principal> {
        self.log_access(|| Access::Principal);
        self.principal
    }

    /// The remote address of the connection. Behind a proxy, this is the proxy's address.
    pub fn peer(&self) -> SocketAddr {
        self.log_access(|| Access::Peer);
        self.peer.address
    }

    /// Whether the connection uses TLS.
    pub fn is_secure(&self) -> bool {
        self.log_access(|| Access::Peer);
        self.peer.secure
    }

    /// The client's verified certificate in DER, under mutual TLS.
    pub fn client_certificate(&self) -> Option<&'a [u8]> {
        self.log_access(|| Access::Peer);
        self.peer.certificate.as_deref()
    }

    /// A copy of everything but the body and the topic.
    pub fn to_info(&self) -> RequestInfo {
        self.log_access(|| Access::All("to_info"));
        let (path_pattern, principal) = (self.path_pattern.cloned(), self.principal.cloned());
        RequestInfo(Arc::new(OwnedRequest { head: self.head.into(), peer: self.peer.clone(), path_pattern, principal }))
    }
}

/// Headers and the query are left out, because they carry credentials.
impl fmt::Debug for Request<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {} from {}", self.method(), self.raw_path().escape_debug(), self.peer())
    }
}

/// A request without its body, owned and cheap to clone.
#[derive(Clone)]
pub struct RequestInfo(Arc<OwnedRequest>);

struct OwnedRequest {
    head: Box<[u8]>,
    peer: Peer,
    path_pattern: Option<Arc<str>>,
    principal: Option<Principal>,
}

impl RequestInfo {
    /// Borrows this as a [`Request`] with its method, path, query, headers, peer and certificate, and an empty body.
    pub fn view(&self) -> Request<'_> {
        Request::new(&self.0.head, &[], &self.0.peer)
            .with_path_pattern(self.0.path_pattern.as_ref())
            .with_principal(self.0.principal.as_ref())
    }
}

impl fmt::Debug for RequestInfo {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.view().fmt(f)
    }
}
