//! A task's tracked batches (*roots*) in flight: reads the ack event log, applies the message timeout, and reports each
//! tuple as acked or failed exactly once.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::event_log::LogEntry;
use super::root::{ALL_SLOTS, Root};
use super::token::RootToken;
use super::{AckEventLog, AckToken, Attempt, Ids, RootDetails, Settled, Span, TrackingMode};
use crate::Failure;
use crate::base::time::deadline_after;
use crate::sync::notifier::TaskNotifier;

/// The action on a tuple that exceeds the message timeout. One that is not failed is reported as [`Settled::Overdue`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum TimeoutAction {
    Fail,
    /// Fail it only if no tuple derived from it is queued or executing, so that only `Held` handles are outstanding.
    FailIfHeld,
    Report,
}

pub(crate) struct Pending<T> {
    pub(crate) event_log: Arc<AckEventLog>,
    pub(crate) timeout: Option<Duration>,
    pub(crate) timeout_action: TimeoutAction,
    /// Swapped with the event log's buffer, so that neither allocates.
    entries: Vec<LogEntry>,
    roots: Vec<Root<T>>,
    /// The indexes of the roots that no token refers to.
    free: Vec<u32>,
    next_expiry: Option<Instant>,
    /// The number of open roots that have exceeded the timeout.
    overdue_count: usize,
}

impl<T> Pending<T> {
    /// Creates a tracker with no timeout.
    pub(crate) fn new(task_notifier: Arc<TaskNotifier>, mode: TrackingMode) -> Self {
        let (timeout, entries, roots, free, next_expiry, overdue_count) = Default::default();
        let (event_log, timeout_action) = (AckEventLog::new(task_notifier, mode), TimeoutAction::Fail);
        Self { event_log, timeout, timeout_action, entries, roots, free, next_expiry, overdue_count }
    }

    /// Starts tracking `len` tuples. Returns their token, and a buffer for their copies.
    pub(crate) fn open(
        &mut self,
        ids: Ids,
        len: u16,
        attempt: Attempt,
        details: Option<Arc<RootDetails>>,
        now: Instant,
    ) -> (AckToken, &mut Vec<T>) {
        let index = self.free.pop().unwrap_or_else(|| {
            self.roots.push(Root::new(now));
            self.roots.len() as u32 - 1
        });
        let (root, span) = (&mut self.roots[index as usize], Span { start: 0, end: len });
        root.reopen(ids.clone(), span, attempt, now);
        if let Some(failure) = details.as_ref().and_then(|details| details.history.as_ref()?.final_failure.as_ref()) {
            root.record_failure(span, failure, None);
        }
        self.next_expiry = self.next_expiry.or_else(|| self.timeout.map(|timeout| deadline_after(now, timeout)));
        let attempt = if let Attempt::Nth(nth) = attempt { nth } else { 1 };
        let event_log = self.event_log.clone();
        let token = AckToken::first(RootToken { event_log, details, root: index, ids, span, attempt, is_held: false });
        (token, &mut root.copies)
    }

    /// Returns when [`Pending::settle`] should next check for timeouts.
    pub(crate) fn next_expiry(&self) -> Option<Instant> {
        self.next_expiry.filter(|_| self.free.len() < self.roots.len())
    }

    pub(crate) fn has_overdue_tuples(&self) -> bool {
        self.overdue_count > 0
    }

    /// Reports every tuple that has been acked, has failed or has timed out since the last call.
    pub(crate) fn settle(&mut self, now: Instant, report: &mut impl FnMut(Settled<'_, T>)) {
        std::mem::swap(&mut self.entries, &mut self.event_log.entries.lock());
        for LogEntry { root: index, span, event } in self.entries.drain(..) {
            let root = &mut self.roots[index as usize];
            root.apply(span, event, self.event_log.mode, report);
            if root.is_overdue && !root.is_open() {
                (root.is_overdue, self.overdue_count) = (false, self.overdue_count - 1);
            }
            if !root.has_tokens() {
                self.free.push(index);
            }
        }
        if let Some(timeout) = self.timeout
            && self.next_expiry.is_some_and(|expiry| now >= expiry)
        {
            self.expire(timeout, now, report);
        }
    }

    /// Fails every unsettled tuple.
    pub(crate) fn fail_all(&mut self, failure: &Failure, report: &mut impl FnMut(Settled<'_, T>)) {
        self.roots.iter_mut().for_each(|root| root.fail(ALL_SLOTS, failure, report));
    }

    #[cold]
    fn expire(&mut self, timeout: Duration, now: Instant, report: &mut impl FnMut(Settled<'_, T>)) {
        let failure = Failure::timeout(timeout);
        let mut next_expiry = None;
        for root in self.roots.iter_mut().filter(|root| root.is_open()) {
            let mut expiry = deadline_after(root.sent, timeout);
            if expiry <= now {
                match self.timeout_action {
                    TimeoutAction::Fail => root.fail(ALL_SLOTS, &failure, report),
                    TimeoutAction::FailIfHeld => {
                        root.visit_held(ALL_SLOTS, |root, held| root.fail(held, &failure, report))
                    }
                    TimeoutAction::Report => {}
                }
                if !root.is_overdue {
                    root.get_open_ids(ALL_SLOTS).for_each(|id| report(Settled::Overdue { id }));
                }
                root.is_overdue = root.is_open();
                // Scan again later: a tuple that is still queued may by then be in a `Held`, which `FailIfHeld` fails.
                expiry = deadline_after(now, timeout);
            }
            if root.is_open() && (!root.is_overdue || self.timeout_action == TimeoutAction::FailIfHeld) {
                next_expiry = crate::base::time::earliest(next_expiry, Some(expiry));
            }
        }
        self.overdue_count = self.roots.iter().filter(|root| root.is_overdue).count();
        // Limit the scan rate, so that roots that expire close together share one scan.
        self.next_expiry = next_expiry.map(|expiry| expiry.max(deadline_after(now, timeout / 32)));
    }
}
