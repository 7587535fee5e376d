//! One tracked batch (a *root*): which of its tuples are not yet acked or failed (*settled*), and which
//! ack tokens cover them.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::Instant;

use super::event_log::Event;
use super::{FailedAttempt, Ids, PartRecord, Span, TrackingMode};
use crate::Failure;
use crate::progress::ProgressToken;

/// The maximum number of tuples in a tracked batch, so that `Span::end` fits in `u16`.
pub(crate) const MAX_ROOT: usize = u16::MAX as usize;

/// The maximum number of `PartRecord`s (64 MiB) for one tracked batch. Above it, the batch's failed
/// tuples are not retried.
const MAX_PART_RECORDS: usize = 1 << 22;

pub(super) const ALL_SLOTS: Span = Span { start: 0, end: u16::MAX };

/// The attempt that a root's tuples are on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Attempt {
    /// Counted from 1.
    Nth(u32),
    /// The tuple is being delivered to the dead-letter output.
    DeadLetter,
}

/// An outcome or status change of some tuples. Each attempt gets exactly one `Acked` or `Failed`.
pub(crate) enum Settled<'a, T> {
    Acked {
        ids: Range<u64>,
        sent: Instant,
    },
    Failed {
        id: u64,
        attempt: Attempt,
        copy: Option<&'a T>,
        outcome: FailedAttempt,
    },
    /// The tuple has exceeded the message timeout, and is still pending.
    Overdue {
        id: u64,
    },
    /// No queued or executing work is left for the tuple, only `Held` handles. This can be reported more than once.
    Held {
        id: u64,
    },
}

/// The number of live ack tokens on one span: in `total`, and those that `Held` handles own.
#[derive(Clone, Copy)]
struct TokenCount {
    span: Span,
    total: u32,
    held: u32,
}

pub(super) struct Root<T> {
    pub(super) ids: Ids,
    pub(super) attempt: Attempt,
    pub(super) sent: Instant,
    pub(super) is_overdue: bool,
    /// A copy of each tuple, if the task retries.
    pub(super) copies: Vec<T>,
    /// The unsettled slots, as sorted, disjoint spans.
    open: Vec<Span>,
    /// Sorted by span.
    token_counts: Vec<TokenCount>,
    /// The slots that have failed while other tokens still cover them.
    failed: BTreeMap<u16, FailedAttempt>,
    parts: PartLog,
}

/// What stages have logged about the tuples that derive from this root, so that a retry can skip applied ones.
#[derive(Default)]
struct PartLog {
    records: Vec<PartRecord>,
    /// How many of `records`, from the front, are known to be sorted by slot.
    sorted_count: usize,
    /// The spans with a derived tuple that a stage has applied to state, but that `records` does not list.
    unidentified: Vec<Span>,
}

impl<T> Root<T> {
    pub(super) fn new(now: Instant) -> Self {
        let (copies, open, token_counts, failed, parts) = Default::default();
        let (ids, attempt) = (Ids::From(0), Attempt::Nth(1));
        Self { ids, attempt, sent: now, is_overdue: false, copies, open, token_counts, failed, parts }
    }

    /// Reinitializes a root that no token refers to, with one token on `span`.
    pub(super) fn reopen(&mut self, ids: Ids, span: Span, attempt: Attempt, now: Instant) {
        (self.ids, self.attempt, self.sent, self.is_overdue) = (ids, attempt, now, false);
        self.open.push(span);
        self.token_counts.push(TokenCount { span, total: 1, held: 0 });
        self.parts = PartLog::default();
    }

    pub(super) fn is_open(&self) -> bool {
        !self.open.is_empty()
    }

    pub(super) fn has_tokens(&self) -> bool {
        !self.token_counts.is_empty()
    }

    /// Applies one event from the log, and reports the tuples that it settles.
    #[inline]
    pub(super) fn apply(&mut self, span: Span, event: Event, mode: TrackingMode, report: &mut impl FnMut(Settled<T>)) {
        let index = self.token_counts.partition_point(|tokens| tokens.span < span);
        match (event, self.token_counts.get_mut(index).filter(|tokens| tokens.span == span)) {
            (Event::Acquired { is_held }, Some(tokens)) => {
                (tokens.total, tokens.held) = (tokens.total + 1, tokens.held + u32::from(is_held));
            }
            (Event::Acquired { is_held }, None) => {
                self.token_counts.insert(index, TokenCount { span, total: 1, held: is_held.into() });
            }
            (Event::Released { is_held }, tokens) => {
                if let Some(tokens) = tokens.filter(|tokens| tokens.total > 1) {
                    (tokens.total, tokens.held) = (tokens.total - 1, tokens.held - u32::from(is_held));
                } else {
                    self.token_counts.remove(index);
                    self.visit_gaps(span, |_| true, |root, gap| root.settle(gap, report));
                }
                if mode.reports_holds && !is_held {
                    self.visit_held(span, |root, held| {
                        root.get_open_ids(held).for_each(|id| report(Settled::Held { id }));
                    });
                }
            }
            (Event::Failed(outcome), _) => {
                self.record_failure(span, &outcome.failure, outcome.progress.as_ref());
                if !mode.defers_failures || outcome.failure.is_fatal() {
                    self.settle(span, report);
                }
            }
            (Event::Parts(parts), _) if self.parts.records.len() < MAX_PART_RECORDS => self.parts.records.extend(parts),
            (Event::Parts(_) | Event::AbsorbedWithoutPath, _) => {
                if !self.parts.unidentified.contains(&span) {
                    self.parts.unidentified.push(span);
                }
            }
        }
    }

    /// Fails the unsettled slots in `span` at once.
    pub(super) fn fail(&mut self, span: Span, failure: &Failure, report: &mut impl FnMut(Settled<T>)) {
        self.record_failure(span, failure, None);
        self.settle(span, report);
    }

    /// Calls `visit` with each subrange of `span` that only `Held` handles cover, or no token does.
    pub(super) fn visit_held(&mut self, span: Span, visit: impl FnMut(&mut Self, Span)) {
        self.visit_gaps(span, |tokens| tokens.held < tokens.total, visit);
    }

    pub(super) fn get_open_ids(&self, span: Span) -> impl Iterator<Item = u64> {
        self.get_open_slots(span).map(|slot| self.ids.get_id(slot))
    }

    fn get_open_slots(&self, span: Span) -> impl Iterator<Item = u16> + use<'_, T> {
        let first = self.open.partition_point(|open| open.end <= span.start);
        let overlapping = self.open[first..].iter().take_while(move |open| open.start < span.end);
        overlapping.flat_map(move |open| open.start.max(span.start)..open.end.min(span.end))
    }

    /// Records `failure` for the unsettled slots in `span`. It is reported when they settle.
    #[cold]
    pub(super) fn record_failure(&mut self, span: Span, failure: &Failure, progress: Option<&ProgressToken>) {
        for slot in self.get_open_slots(span).collect::<Vec<_>>() {
            let outcome = FailedAttempt::new(failure.clone(), progress.cloned());
            match self.failed.get_mut(&slot) {
                Some(earlier) if !failure.is_fatal() => earlier.merge(outcome),
                _ => _ = self.failed.insert(slot, outcome),
            }
        }
    }

    /// Calls `visit` with each subrange of `span` that no token covers, ignoring tokens for which `counts` is false.
    #[inline]
    fn visit_gaps(&mut self, span: Span, counts: impl Fn(TokenCount) -> bool, mut visit: impl FnMut(&mut Self, Span)) {
        let (Span { mut start, end }, mut index) = (span, 0);
        while start < end {
            let token_counts = match self.token_counts.get(index) {
                Some(&tokens) if counts(tokens) => tokens.span,
                Some(_) => Span { start, end: start },
                None => Span { start: end, end },
            };
            if start < token_counts.start {
                visit(self, Span { start, end: end.min(token_counts.start) });
            }
            start = start.max(token_counts.end);
            index += 1;
        }
    }

    /// Reports each unsettled slot in `span`: as failed if a failure is recorded for it, and otherwise as acked.
    fn settle(&mut self, span: Span, report: &mut impl FnMut(Settled<T>)) {
        let mut index = self.open.partition_point(|open| open.end <= span.start);
        while let Some(open) = self.open.get(index).copied().filter(|open| open.start < span.end) {
            let (mut start, end) = (open.start.max(span.start), open.end.min(span.end));
            self.open.remove(index);
            for rest in [Span { start: open.start, end: start }, Span { start: end, end: open.end }] {
                if rest.start < rest.end {
                    self.open.insert(index, rest);
                    index += 1;
                }
            }
            while let Some(&slot) = self.failed.range(start..end).next().map(|(slot, _)| slot) {
                self.report_acks(start..slot, report);
                self.report_failure(slot, report);
                start = slot + 1;
            }
            self.report_acks(start..end, report);
        }
        if self.open.is_empty() {
            self.copies.clear();
        }
    }

    fn report_acks(&self, slots: Range<u16>, report: &mut impl FnMut(Settled<T>)) {
        let mut ack =
            |first: u64, count: usize| report(Settled::Acked { ids: first..first + count as u64, sent: self.sent });
        match self.ids {
            Ids::From(_) if slots.is_empty() => {}
            Ids::From(_) => ack(self.ids.get_id(slots.start), slots.len()),
            Ids::Listed(_) => slots.for_each(|slot| ack(self.ids.get_id(slot), 1)),
        }
    }

    #[cold]
    fn report_failure(&mut self, slot: u16, report: &mut impl FnMut(Settled<T>)) {
        let Some(mut outcome) = self.failed.remove(&slot) else { return };
        let PartLog { records, sorted_count, unidentified } = &mut self.parts;
        if std::mem::replace(sorted_count, records.len()) < records.len() {
            records.sort_by_key(|part| part.slot);
        }
        let parts = &records[records.partition_point(|part| part.slot < slot)..];
        outcome.parts.extend(parts.iter().take_while(|part| part.slot == slot));
        outcome.has_unidentified_parts = unidentified.iter().any(|span| (span.start..span.end).contains(&slot));
        let copy = self.copies.get(usize::from(slot));
        report(Settled::Failed { id: self.ids.get_id(slot), attempt: self.attempt, copy, outcome });
    }
}
