//! The errors of Pub/Sub calls, classified by Google's status codes.

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;

use serde_json::Value;

/// The class of an [`Error`]: a status of Google's APIs. Client-side failures use the closest one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Code {
    /// A name, message or setting was refused.
    InvalidArgument,
    /// The resource is in the wrong state, or the ordering key is paused.
    FailedPrecondition,
    /// A value lies outside its range.
    OutOfRange,
    /// There are no credentials, or they were refused.
    Unauthenticated,
    /// The credentials lack a permission.
    PermissionDenied,
    /// There is no such topic or subscription.
    NotFound,
    /// The topic or subscription exists already.
    AlreadyExists,
    /// The call conflicted with a concurrent one.
    Aborted,
    /// A quota or a limit was reached.
    ResourceExhausted,
    /// The call was cancelled.
    Cancelled,
    /// The service failed, or its reply was malformed.
    Internal,
    /// The service gave no known status.
    Unknown,
    /// The service lost data.
    DataLoss,
    /// The service does not offer the call.
    Unimplemented,
    /// The service could not be reached.
    Unavailable,
    /// The call timed out.
    DeadlineExceeded,
}

/// Each code with its name and HTTP status. Of those that share a status, the first is the default for it.
const CODES: [(Code, &str, u16); 16] = [
    (Code::InvalidArgument, "INVALID_ARGUMENT", 400),
    (Code::FailedPrecondition, "FAILED_PRECONDITION", 400),
    (Code::OutOfRange, "OUT_OF_RANGE", 400),
    (Code::Unauthenticated, "UNAUTHENTICATED", 401),
    (Code::PermissionDenied, "PERMISSION_DENIED", 403),
    (Code::NotFound, "NOT_FOUND", 404),
    (Code::AlreadyExists, "ALREADY_EXISTS", 409),
    (Code::Aborted, "ABORTED", 409),
    (Code::ResourceExhausted, "RESOURCE_EXHAUSTED", 429),
    (Code::Cancelled, "CANCELLED", 499),
    (Code::Internal, "INTERNAL", 500),
    (Code::Unknown, "UNKNOWN", 500),
    (Code::DataLoss, "DATA_LOSS", 500),
    (Code::Unimplemented, "UNIMPLEMENTED", 501),
    (Code::Unavailable, "UNAVAILABLE", 503),
    (Code::DeadlineExceeded, "DEADLINE_EXCEEDED", 504),
];

impl Code {
    /// The name on the wire, such as `NOT_FOUND`.
    pub fn name(self) -> &'static str {
        CODES[self as usize].1
    }

    /// The HTTP status that carries this code.
    pub fn http_status(self) -> u16 {
        CODES[self as usize].2
    }

    /// Whether the same call may succeed later. The client retries these by itself.
    pub fn is_transient(self) -> bool {
        use Code::*;
        matches!(self, Aborted | Cancelled | DeadlineExceeded | Internal | ResourceExhausted | Unavailable | Unknown)
    }

    pub(super) fn from_http(status: u16) -> Self {
        match CODES.iter().find(|row| row.2 == status) {
            Some(row) => row.0,
            None if status == 408 => Self::DeadlineExceeded,
            None if status >= 500 => Self::Unavailable,
            None => Self::InvalidArgument,
        }
    }
}

/// Why a Pub/Sub call failed. It never holds a credential.
#[derive(Clone)]
pub struct Error {
    code: Code,
    message: Arc<str>,
    /// The result for each ack id, as an exactly-once subscription reports it.
    pub(super) ack_results: Option<Arc<HashMap<String, String>>>,
}

/// The `reason` of the error detail in which the service lists a result for each ack id.
pub(super) const ACK_ID_FAILURE: &str = "EXACTLY_ONCE_ACKID_FAILURE";

impl Error {
    pub(super) fn new(code: Code, message: impl Into<Arc<str>>) -> Self {
        Self { code, message: message.into(), ack_results: None }
    }

    pub(super) fn invalid(message: impl Into<Arc<str>>) -> Self {
        Self::new(Code::InvalidArgument, message)
    }

    /// The error for a failure to read credentials or to get a token.
    pub(super) fn unauthenticated(message: impl Into<Arc<str>>) -> Self {
        Self::new(Code::Unauthenticated, message)
    }

    /// Parses an error reply, whose body need not be JSON. `secret` is redacted, in case the service echoes it.
    pub(super) fn from_reply(status: u16, body: &[u8], secret: Option<&str>) -> Self {
        let json: Value = serde_json::from_slice(body).unwrap_or_default();
        let error = &json["error"];
        let code = CODES.iter().find(|row| error["status"] == row.1).map_or(Code::from_http(status), |row| row.0);
        let mut text = match error["message"].as_str() {
            Some(text) => text.to_owned(),
            None if json.is_null() => String::from_utf8_lossy(body).into_owned(),
            None => String::new(),
        };
        if let Some(secret) = secret {
            text = text.replace(secret, "[token]");
        }
        let line: String = text.trim().chars().take(500).map(|c| if c.is_control() { ' ' } else { c }).collect();
        let line = if line.is_empty() { format!("HTTP {status}") } else { line };
        let details = error["details"].as_array().into_iter().flatten();
        let ack_results = details
            .filter(|detail| detail["reason"] == ACK_ID_FAILURE)
            .find_map(|detail| serde_json::from_value(detail["metadata"].clone()).ok());
        Self { code, message: format!("{}: {line}", code.name()).into(), ack_results: ack_results.map(Arc::new) }
    }

    /// Prefixes the message with `operation`.
    pub(super) fn context(self, operation: impl fmt::Display) -> Self {
        Self { message: format!("{operation}: {}", self.message).into(), ..self }
    }

    /// The class of this error.
    pub fn code(&self) -> Code {
        self.code
    }

    /// The message without the `pubsub:` that `Display` puts before it.
    pub fn message(&self) -> &str {
        &self.message
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "pubsub: {}", self.message)
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl std::error::Error for Error {}

/// Runs a user's hook, and turns a panic into an error.
pub(super) fn call_hook<T>(hook: impl FnOnce() -> crate::Outcome<T>) -> crate::Outcome<T> {
    crate::error::catch_panic(hook).unwrap_or_else(|text| Err(format!("panicked: {text}").into()))
}

/// The text of a hook's error. Its `Display` is user code too, and may panic.
pub(super) fn format_hook_error(error: crate::BoxError) -> String {
    call_hook(move || Ok(error.to_string())).unwrap_or_else(|panic| panic.to_string())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_table_is_in_the_order_of_the_enum() {
        assert!(CODES.iter().enumerate().all(|(index, row)| row.0 as usize == index));
    }

    #[test]
    fn the_status_name_decides_over_the_http_status() {
        let error = Error::from_reply(409, br#"{"error":{"status":"ABORTED"}}"#, None);
        assert_eq!((error.code(), error.message()), (Code::Aborted, "ABORTED: HTTP 409"));
    }

    #[test]
    fn a_reply_that_is_not_json_becomes_one_line_without_the_token() {
        let error = Error::from_reply(502, b"bad\ngateway for s3cret\n", Some("s3cret"));
        assert_eq!((error.code(), error.message()), (Code::Unavailable, "UNAVAILABLE: bad gateway for [token]"));
    }
}
