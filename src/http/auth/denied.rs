//! The error with which a rule or a hook rejects a request.

use std::borrow::Cow;
use std::fmt;

use crate::http::reply::Reply;

/// The rejection of a request by a rule or a hook. Its reason is sent to the client.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Denied {
    status: u16,
    reason: Cow<'static, str>,
    /// Whether the rule recognized the credential as its own, for example an authentic token that has expired.
    is_recognized: bool,
}

impl Denied {
    pub(super) fn new(status: u16, reason: impl Into<Cow<'static, str>>) -> Self {
        Self { status, reason: reason.into(), is_recognized: false }
    }

    /// 400: the request or one of its items is invalid.
    pub fn bad_request(reason: impl Into<Cow<'static, str>>) -> Self {
        Self::new(400, reason)
    }

    /// 401: the credentials are missing or wrong.
    pub fn unauthorized(reason: impl Into<Cow<'static, str>>) -> Self {
        Self::new(401, reason)
    }

    /// 403: the client is authenticated but not permitted.
    pub fn forbidden(reason: impl Into<Cow<'static, str>>) -> Self {
        Self::new(403, reason)
    }

    /// 503, with `Retry-After`: the request cannot be checked yet, and the client should send it again.
    pub fn unavailable(reason: impl Into<Cow<'static, str>>) -> Self {
        Self::new(503, reason)
    }

    /// Puts `context`, such as the position of an item, before the reason.
    pub(crate) fn add_context(self, context: fmt::Arguments<'_>) -> Self {
        Self { reason: format!("{context}: {}", self.reason).into(), ..self }
    }

    pub(super) fn mark_recognized(self) -> Self {
        Self { is_recognized: true, ..self }
    }

    /// Selects the error to send when two alternative rules have failed: the one that says more, or else `second`.
    pub(super) fn select(first: Self, second: Self) -> Self {
        let get_priority = |denied: &Self| (denied.is_recognized, denied.status == 503);
        if get_priority(&first) > get_priority(&second) { first } else { second }
    }
}

impl fmt::Display for Denied {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.reason)
    }
}

impl std::error::Error for Denied {}

impl From<Denied> for Reply {
    fn from(Denied { status, reason, .. }: Denied) -> Self {
        match status {
            401 => Self::text(status, reason).header("WWW-Authenticate", "Bearer"),
            503 => Self::unavailable(reason),
            _ => Self::text(status, reason),
        }
    }
}
