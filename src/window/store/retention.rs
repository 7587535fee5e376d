//! The limits on revising closed windows, and the reasons for rejecting a late event.

use crate::window::time::MIN_EVENT_TIME;

#[derive(Clone, Copy)]
pub(crate) struct Retention {
    /// The limit on the retained state of closed windows.
    pub(crate) max_bytes: usize,
    /// For how many milliseconds of event time after its end a window may be revised. `None` is no limit.
    pub(crate) allowed_lateness: Option<i64>,
}

impl Retention {
    pub(crate) const DEFAULT: Self = Self { max_bytes: 64 << 20, allowed_lateness: None };
    pub(super) const NONE: Self = Self { max_bytes: 0, allowed_lateness: Some(0) };

    pub(super) fn allows_revisions(self) -> bool {
        self.allowed_lateness != Some(0)
    }

    /// At the watermark `time`, windows that end by the returned time may no longer be revised.
    pub(super) fn get_expiry(self, time: i64) -> Option<i64> {
        self.allowed_lateness.filter(|_| time > MIN_EVENT_TIME).map(|lateness| time - lateness)
    }
}

/// Why a late event was rejected.
#[derive(Clone, Copy)]
pub(crate) enum Rejection {
    /// A window of the event may no longer be revised.
    Expired,
    /// State that a revision would need has been evicted.
    Evicted,
    /// The event would move the start of an emitted session, or merge two emitted sessions.
    SessionConflict,
}
