//! A log of the parts of a request that a hook or a decoder has read.

use parking_lot::Mutex;

/// One read of a [`Request`](super::Request).
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Access {
    /// The header with this name, whether or not the request has it.
    Header(String),
    /// The query parameter with this name, whether or not the request has it.
    Parameter(String),
    /// Every header or every query parameter, through the method with this name.
    All(&'static str),
    /// The peer's address or certificate, or whether it uses TLS.
    Peer,
    Principal,
    Body,
    /// A separator: the reads that follow belong to another authorization rule.
    NextRule,
}

/// The reads of a request, in order. It has a lock so that a request stays `Sync`.
pub(crate) type AccessLog = Mutex<Vec<Access>>;
