//! Selects the idle keep-alive connection to close when a new client finds the server full.
//!
//! The connections are scanned on demand, so a server below its limit keeps no LRU list.

use std::time::{Duration, Instant};

/// A connection that has been idle for less than this is likely to be in use, and is not closed.
const MIN_IDLE_TIME: Duration = Duration::from_secs(1);
const MIN_SCAN_INTERVAL: Duration = Duration::from_millis(100);

#[derive(Debug, Default)]
pub(super) struct IdleConnections {
    /// When each became idle, and its key. The oldest is last.
    candidates: Vec<(Instant, usize)>,
    scanned_at: Option<Instant>,
}

impl IdleConnections {
    /// Returns the key of the connection that has been idle longest. `get_idle_start` is `None` for any other key below
    /// `key_limit` than that of an idle connection.
    pub(super) fn pop_oldest(
        &mut self,
        now: Instant,
        key_limit: usize,
        get_idle_start: impl Fn(usize) -> Option<Instant>,
    ) -> Option<usize> {
        loop {
            match self.candidates.pop() {
                Some((idle_start, key)) if get_idle_start(key) == Some(idle_start) => return Some(key),
                Some(_) => {}
                None if self.scanned_at.is_some_and(|scanned_at| now < scanned_at + MIN_SCAN_INTERVAL) => return None,
                None => {
                    self.scanned_at = Some(now);
                    let idle = (0..key_limit).filter_map(|key| Some((get_idle_start(key)?, key)));
                    self.candidates.extend(idle.filter(|&(idle_start, _)| idle_start + MIN_IDLE_TIME <= now));
                    self.candidates.sort_unstable_by(|first, second| second.cmp(first));
                }
            }
        }
    }
}
