//! The output types of a window: its results, and the events on its side stream.

use std::fmt;

use serde::{Deserialize, Serialize};

/// The result of one window for one key, also called a *row*. A later row with the same `key` and `start` replaces it,
/// except for count windows and the pairs of a join.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Windowed<K, V> {
    /// The key, or `()` in a global window.
    pub key: K,
    /// The window's first millisecond.
    pub start: i64,
    /// The first millisecond after the window.
    pub end: i64,
    /// The aggregate's result.
    pub value: V,
    /// Whether the window has closed. Only [`early_results`](super::Windows::early_results) emits non-final results.
    #[serde(rename = "final")]
    pub is_final: bool,
    /// 0 for early results and the first final result, and incremented each time that late events revise the result.
    #[serde(default)]
    pub revision: u32,
}

/// Writes one line such as `"eu" [0, 60000): 42`, followed by ` (early)` or ` (revision 1)` where that applies.
///
/// The key and the value use `Debug`, so that `()`, tuples and lists can be printed too.
impl<K: fmt::Debug, V: fmt::Debug> fmt::Display for Windowed<K, V> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?} [{}, {}): {:?}", self.key, self.start, self.end, self.value)?;
        match (self.is_final, self.revision) {
            (false, _) => f.write_str(" (early)"),
            (true, 0) => Ok(()),
            (true, revision) => write!(f, " (revision {revision})"),
        }
    }
}

impl<K, V> Windowed<K, V> {
    /// A final result with revision 0, for example as the expected value in a test.
    pub fn new(key: K, start: i64, end: i64, value: V) -> Self {
        Self { key, start, end, value, is_final: true, revision: 0 }
    }

    /// The same row with another `revision`.
    #[must_use]
    pub fn with_revision(self, revision: u32) -> Self {
        Self { revision, ..self }
    }

    /// The same row with another `is_final`.
    #[must_use]
    pub fn with_final(self, is_final: bool) -> Self {
        Self { is_final, ..self }
    }

    /// Applies `f` to the value, and keeps the other fields.
    pub fn map<U>(self, f: impl FnOnce(V) -> U) -> Windowed<K, U> {
        let Self { key, start, end, value, is_final, revision } = self;
        Windowed { key, start, end, value: f(value), is_final, revision }
    }
}

/// An event that was added to no window, on the side stream of
/// [`Windows::aggregate_with_late`](super::Windows::aggregate_with_late).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Late<T> {
    /// The event.
    pub event: T,
    /// Its timestamp.
    pub at: i64,
    /// Why it was rejected.
    pub reason: Lateness,
}

/// Why an event is on the side stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Lateness {
    /// One of its windows had closed and could not be revised.
    Closed,
    /// Its timestamp is further ahead of the wall clock than [`absurd_after`](super::Events::absurd_after) allows.
    Absurd,
}
