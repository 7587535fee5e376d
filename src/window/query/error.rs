//! The reasons for which a query has no result.

use std::fmt;

/// The maximum number of unanswered queries of one handle.
pub(super) const MAX_PENDING_QUERIES: usize = 65_536;

/// Why a [`Query`](crate::window::Query) has no result.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum QueryError {
    /// The input that precedes the query did not reach the state within the timeout.
    Timeout,
    /// The stage's input has ended, its job has stopped, or the handle is attached to no stage.
    Stopped,
    /// The handle already has 65,536 unanswered queries.
    TooManyPending,
    /// The retained state of a closed window does not deserialize. The log has the cause.
    Unreadable,
}

impl fmt::Display for QueryError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Timeout => f.write_str("the query timed out before the input that precedes it reached the state"),
            Self::Stopped => f.write_str("the queried stage is not running"),
            Self::TooManyPending => write!(f, "the queried stage already has {MAX_PENDING_QUERIES} pending queries"),
            Self::Unreadable => f.write_str("the retained state of a closed window does not deserialize"),
        }
    }
}

impl std::error::Error for QueryError {}
