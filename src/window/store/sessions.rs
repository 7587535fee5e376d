//! Session windows: each event opens a window one gap long, and overlapping windows of a key are merged.
//!
//! A late event that overlaps an emitted session reopens it from the archive. An emitted session's start never changes,
//! so its next result replaces its previous one, and no two emitted sessions of a key overlap.

use std::collections::VecDeque;

use serde::Deserialize;

use super::archive::{Archive, SegmentId};
use super::window_store::clamp_time;
use super::{
    Cursor, EventDisposition, FiredWindow, PreviousResult, Rejection, Retention, RowStatus, Scheduled, TimerMap,
    WindowStore,
};
use crate::Outcome;
use crate::storage::{Restored, Snapshot};
use crate::window::key::{Key, Storable};
use crate::window::time::{MAX_TIMESTAMP, MIN_TIMESTAMP};
use crate::window::tuple_encoding::serialize_as_tuple;
use crate::window::{Aggregate, Windowed};

#[derive(Clone, Deserialize)]
struct Session<S> {
    start: i64,
    end: i64,
    /// The aggregate state of the events that no emitted result includes.
    state: S,
    /// The session's last emitted result, if a late event has reopened it. Absent in state format 1.
    #[serde(default = "Option::default")]
    previous: Option<Box<PreviousResult<S>>>,
}

serialize_as_tuple!(Session<S> { start, end, state, previous });

/// A key's open sessions in order.
type OpenSessions<S> = VecDeque<Session<S>>;

impl<S: Storable> Scheduled for OpenSessions<S> {
    fn get_due_time(&self) -> Option<i64> {
        self.front().map(|session| session.end)
    }
}

/// A session in the archive, with its last result.
#[derive(Clone, Deserialize)]
struct EmittedSession<S> {
    start: i64,
    end: i64,
    revision: u32,
    state: S,
}

serialize_as_tuple!(EmittedSession<S> { start, end, revision, state });

/// Returns the archive segment for the session from `start` to `end`. A session has level `n` if it is at least
/// `gap << n` long, and less than twice that. A segment holds the sessions of one level that start in one interval of
/// `gap << n`, and so at most one session for each key.
fn get_segment_id(start: i64, end: i64, gap: i64) -> SegmentId {
    let level = ((end - start) / gap).max(1).ilog2();
    SegmentId { start: start - start.rem_euclid(gap << level), level }
}

pub(crate) struct SessionStore<K, S> {
    gap: i64,
    keys: TimerMap<K, OpenSessions<S>>,
    /// The watermark of the last `fire` that finished. An open session that ends by then comes from late events, and is
    /// emitted only after `request_flush`.
    time: i64,
    /// No emitted session ends after this. It is ahead of `time` once input has ended.
    closed_until: i64,
    retention: Retention,
    /// The emitted sessions. A value of `None` is the tombstone of a session that has been reopened.
    archive: Archive<K, Option<EmittedSession<S>>>,
    max_level: u32,
    late_event_count: usize,
    is_flushing: bool,
}

impl<K: Key, S: Storable> SessionStore<K, S> {
    pub(crate) fn new(gap: i64) -> Self {
        Self {
            gap,
            keys: TimerMap::new(),
            time: MIN_TIMESTAMP,
            closed_until: MIN_TIMESTAMP,
            retention: Retention::NONE,
            archive: Archive::new(),
            max_level: 0,
            late_event_count: 0,
            is_flushing: false,
        }
    }

    /// Adds `input` to the open session that it overlaps, with `add`, or opens one with `start`.
    #[inline(always)]
    fn insert<T, I>(
        &mut self,
        (key, at, input): (&K, i64, I),
        start: impl FnOnce(I) -> S,
        add: impl FnOnce(&mut S, I),
        aggregate: &impl Aggregate<T, State = S>,
    ) {
        let until = at + self.gap;
        self.keys.update(
            key,
            || OpenSessions::with_capacity(1),
            |_, open| {
                let index = open.partition_point(|session| session.end <= at);
                if open.get(index).is_none_or(|session| session.start >= until) {
                    return open.insert(index, Session { start: at, end: until, state: start(input), previous: None });
                }
                let session = &mut open[index];
                add(&mut session.state, input);
                (session.start, session.end) = (at.min(session.start), until.max(session.end));
                merge_next_session(open, index, aggregate);
            },
        );
    }

    /// Returns the emitted sessions of `key` that overlap `at..at + gap`.
    fn find_emitted(&mut self, key: &K, at: i64) -> Outcome<Vec<EmittedSession<S>>> {
        let (until, mut sessions) = (at + self.gap, Vec::new());
        for level in 0..=self.max_level {
            let width = self.gap << level;
            let last = (until - 1) - (until - 1).rem_euclid(width);
            // A session ends less than three widths after its segment's start.
            for start in (0..4).filter_map(|back: i64| last.checked_sub(back.checked_mul(width)?)) {
                let session = self.archive.get(SegmentId { start, level }, key)?.flatten();
                sessions.extend(session.filter(|session| session.start < until && at < session.end));
            }
        }
        Ok(sessions)
    }

    /// Decides whether a late event at `at` is accepted. If so, returns the emitted session that it reopens, if any.
    fn check_late(&mut self, key: &K, at: i64) -> Outcome<Result<Option<EmittedSession<S>>, Rejection>> {
        let until = at + self.gap;
        let open = self.keys.get(key).into_iter().flatten();
        let mut is_covered = false;
        for session in open.filter(|session| session.start < until && at < session.end) {
            if at < session.start && session.previous.is_some() {
                return Ok(Err(Rejection::SessionConflict));
            }
            is_covered |= session.start <= at && session.end >= until.min(self.closed_until);
        }
        let expiry = self.retention.get_expiry(self.time).unwrap_or(MIN_TIMESTAMP);
        if is_covered {
            return Ok(Ok(None));
        } else if until <= expiry {
            return Ok(Err(Rejection::Expired));
        } else if self.archive.is_evicted(&(at..until)) {
            return Ok(Err(Rejection::Evicted));
        }
        let mut emitted = self.find_emitted(key, at)?;
        Ok(if emitted.iter().any(|session| at < session.start) {
            Err(Rejection::SessionConflict)
        } else if emitted.iter().any(|session| session.end <= expiry || !self.retention.allows_revisions()) {
            Err(Rejection::Expired)
        } else {
            Ok(emitted.pop())
        })
    }

    fn enforce_retention(&mut self) {
        if let Some(expired) = self.retention.get_expiry(self.time) {
            // Keep one more gap: an event up to a gap before `expired` is still accepted, and must be checked against
            // the emitted sessions that it overlaps.
            self.archive.evict_before(expired - self.gap);
        }
        self.archive.evict_to_size(self.retention.max_bytes);
    }
}

/// Returns the total of a session whose last result was `previous`, and which has since gained `state`.
#[inline]
fn merge_previous<T, S: Clone>(
    previous: Option<&PreviousResult<S>>,
    state: &S,
    aggregate: &impl Aggregate<T, State = S>,
) -> S {
    let Some(previous) = previous else { return state.clone() };
    let mut total = previous.state.clone();
    aggregate.merge(&mut total, state);
    total
}

/// Merges `open[index + 1]` into `open[index]`, if they overlap. Sessions are at least one gap long, so one event can
/// join at most two.
#[inline]
fn merge_next_session<T, S>(open: &mut OpenSessions<S>, index: usize, aggregate: &impl Aggregate<T, State = S>) {
    if open.get(index + 1).is_some_and(|next| next.start < open[index].end)
        && let Some(next) = open.remove(index + 1)
    {
        open[index].end = next.end;
        aggregate.merge(&mut open[index].state, &next.state);
    }
}

impl<K: Key, T, A: Aggregate<T>> WindowStore<K, T, A> for SessionStore<K, A::State> {
    fn set_retention(&mut self, retention: Retention) {
        self.retention = retention;
    }

    fn prefetch<'a>(&self, events: impl Iterator<Item = (&'a K, i64)> + Clone) {
        self.keys.prefetch(events.map(|(key, _)| key));
    }

    #[inline(always)]
    fn is_late(&self, at: i64) -> bool {
        at < self.closed_until
    }

    #[inline(always)]
    fn add(&mut self, key: &K, at: i64, event: &T, aggregate: &A) -> EventDisposition {
        let (start, add) = (|event| aggregate.start(event), |state: &mut _, event| aggregate.add(state, event));
        self.insert((key, at, event), start, add, aggregate);
        EventDisposition::Added
    }

    fn merge(&mut self, key: &K, at: i64, state: A::State, aggregate: &A) {
        self.insert((key, at, state), |state| state, |total, state| aggregate.merge(total, &state), aggregate);
    }

    fn merge_late(&mut self, key: &K, at: i64, state: &A::State, aggregate: &A) -> Outcome<EventDisposition> {
        match self.check_late(key, at)? {
            Err(rejection) => return Ok(EventDisposition::Rejected(rejection)),
            Ok(None) => self.merge(key, at, state.clone(), aggregate),
            Ok(Some(EmittedSession { start, end, revision, state: emitted })) => {
                let id = get_segment_id(start, end, self.gap);
                self.archive.append(id, start..end, [(key, None::<()>)].into_iter())?;
                self.archive.mark_revised(start);
                let previous = Some(Box::new(PreviousResult { revision, state: emitted }));
                let session = Session { start, end: end.max(at + self.gap), state: state.clone(), previous };
                self.keys.update(key, OpenSessions::new, |_, open| {
                    let index = open.partition_point(|session| session.start < start);
                    open.insert(index, session);
                    merge_next_session(open, index, aggregate);
                });
            }
        }
        self.late_event_count += 1;
        Ok(EventDisposition::Added)
    }

    fn pending_event_count(&self) -> usize {
        if self.keys.get_due_time() <= self.time { self.late_event_count.max(1) } else { 0 }
    }

    fn request_flush(&mut self) {
        self.is_flushing = true;
    }

    fn get_row_status(&mut self, key: &K, start: i64, revision: u32) -> Outcome<RowStatus> {
        if self.keys.get(key).into_iter().flatten().any(|open| open.start == start && open.previous.is_some()) {
            return Ok(RowStatus::Superseded);
        }
        let retained = self
            .find_emitted(key, start)?
            .iter()
            .find(|session| session.start == start)
            .map(|session| session.revision);
        Ok(self.archive.get_row_status(start, revision, retained))
    }

    fn get_due_time(&self) -> i64 {
        if self.is_flushing { MIN_TIMESTAMP } else { self.keys.get_due_time_after(self.time) }
    }

    fn fire(
        &mut self,
        time: i64,
        steps: usize,
        aggregate: &A,
        mut emit: impl FnMut(FiredWindow<K, A::State>) -> u32,
    ) -> Outcome<bool> {
        let after = if self.is_flushing || time == MAX_TIMESTAMP { MIN_TIMESTAMP } else { self.time };
        let is_done = self.keys.visit(after, time, steps, |key, open| {
            let Some(Session { start, end, state, previous }) = open.pop_front() else { return };
            let previous = previous.map(|previous| *previous);
            let total = (self.retention.max_bytes > 0).then(|| merge_previous(previous.as_ref(), &state, aggregate));
            let revision = emit(FiredWindow { key: key.clone(), start, end, state, previous });
            self.closed_until = self.closed_until.max(end);
            let Some(total) = total else { return self.archive.mark_evicted(start..end) };
            let id = get_segment_id(start, end, self.gap);
            self.max_level = self.max_level.max(id.level);
            // An error evicts the segment, so it affects late events only.
            _ = self.archive.append(
                id,
                start..end,
                [(key, Some(EmittedSession { start, end, revision, state: total }))].into_iter(),
            );
        });
        if is_done && time < MAX_TIMESTAMP {
            self.time = self.time.max(clamp_time(time));
            self.closed_until = self.closed_until.max(self.time);
        }
        if is_done && after == MIN_TIMESTAMP {
            (self.is_flushing, self.late_event_count) = (false, 0);
        }
        self.enforce_retention();
        Ok(is_done)
    }

    fn entry_count(&self) -> usize {
        self.keys.len()
    }

    fn retained_bytes(&self) -> usize {
        self.archive.size_in_bytes()
    }

    fn copy_chunk(&self, cursor: &mut Cursor, steps: usize, _: &A) -> Option<Self> {
        self.keys.copy_chunk(cursor, steps).map(|keys| Self { keys, ..Self::new(self.gap) })
    }

    /// Sessions are not pre-aggregated, so there are no partial aggregates.
    fn read_windows(&mut self, key: &K, _: Vec<(i64, A::State)>, aggregate: &A) -> Outcome<Vec<Windowed<K, A::State>>> {
        let mut rows = Vec::new();
        self.archive.visit_values(MIN_TIMESTAMP..MAX_TIMESTAMP, key, |_, session| {
            if let Some(EmittedSession { start, end, revision, state }) = session {
                rows.push(Windowed::new(key.clone(), start, end, state).with_revision(revision));
            }
        })?;
        for Session { start, end, state, previous } in self.keys.get(key).into_iter().flatten() {
            let (value, revision) = (
                merge_previous(previous.as_deref(), state, aggregate),
                previous.as_ref().map_or(0, |previous| previous.revision),
            );
            let row = Windowed::new(key.clone(), *start, *end, value);
            rows.push(row.with_revision(revision).with_final(*end <= self.time));
        }
        rows.sort_by_key(|row| row.start);
        Ok(rows)
    }

    fn begin_save(&mut self, state: &mut Snapshot) -> Outcome {
        self.keys.begin_save();
        self.archive.begin_save(self.closed_until, state)
    }

    fn save_chunk(&mut self, state: &mut Snapshot) -> Outcome<bool> {
        Ok(self.keys.save_chunk(state)? && self.archive.save_chunk(state)?)
    }

    fn restore(&mut self, state: &Restored, time: i64) -> Outcome {
        self.time = clamp_time(time);
        match self.archive.restore(state)? {
            Some(closed_until) => self.closed_until = closed_until,
            None => self.archive.evict_before(self.time),
        }
        (self.closed_until, self.max_level) = (self.closed_until.max(self.time), self.archive.find_max_level());
        self.keys.restore(state)
    }
}
