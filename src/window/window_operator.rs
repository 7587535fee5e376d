//! The operator for every kind of window: adds events to a store, dead-letters those that it rejects, and emits early
//! results, final results and revisions.

use std::borrow::Cow;
use std::marker::PhantomData;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use super::emit_mode::EmitMode;
use super::held_acks::HeldAcks;
use super::key::Key;
use super::keyed_operator::{BorrowedRecord, InputRecord, Operator, create_mismatch_error};
use super::keyed_record::{KeyedRecord, Payload};
use super::operator_metrics::{CounterKind, OperatorMetrics};
use super::query::ReadableOperator;
use super::store::{
    Cursor, EventDisposition, FiredWindow, Rejection, Retention, RowStatus, WindowAssigner, WindowStore,
    get_step_budget,
};
use super::time::{MAX_TIMESTAMP, MIN_EVENT_TIME, MIN_TIMESTAMP, Timestamp, to_millis};
use super::{Aggregate, Late, Lateness, Windowed, dead_letters};
use crate::base::key_hash::key_hash;
use crate::base::time::deadline_after;
use crate::dead_letter::{Kind, Record};
use crate::storage::{Restored, Snapshot};
use crate::{Context, Either, Outcome, Output};

/// The approximate number of early results emitted between two batches of input.
const EARLY_CHUNK_SIZE: usize = 512;

/// The minimum time between two emissions of pending revisions, unless a checkpoint or a closing window needs one.
const REVISION_INTERVAL: Duration = Duration::from_millis(100);

/// The number of pending late events at which their revisions are emitted without waiting for `REVISION_INTERVAL`. It
/// bounds the memory that those events use.
const MAX_PENDING_EVENTS: usize = 1 << 16;

/// The settings that all tasks of a window share.
#[derive(Clone, Copy)]
pub(super) struct WindowOptions {
    /// The period of early results.
    pub(super) early: Option<Duration>,
    /// The limits on revising closed windows. `retention.max_bytes` is the total for all tasks.
    pub(super) retention: Retention,
    pub(super) absurd_after: Duration,
    /// The maximum distance, in milliseconds, from an event to the end of one of its windows.
    pub(super) max_end_offset: i64,
    /// Whether rejected events go to the side stream instead of becoming dead letters.
    pub(super) has_side_stream: bool,
}

pub(super) struct WindowOperator<K, T, A, S, M> {
    pub(super) store: S,
    aggregate: A,
    options: WindowOptions,
    /// If `None`, an event is acked as soon as it is in the store.
    held_acks: Option<HeldAcks<K>>,
    metrics: Arc<OperatorMetrics>,
    early: Option<EarlyFiring<S>>,
    next_flush: Option<Instant>,
    /// The watermark up to which windows have closed.
    closed_until: i64,
    /// The value of `closed_until` in the latest snapshot.
    saved_closed_until: i64,
    types: PhantomData<fn(T, M)>,
}

/// The state of early firing. Each *round*, one pass over all open windows, copies the store in chunks of a few keys
/// and fires every window of each copy. Input is processed between chunks.
struct EarlyFiring<S> {
    period: Duration,
    next: Option<Instant>,
    round: Option<EarlyRound>,
    /// The copy whose results are being emitted.
    chunk: Option<S>,
}

struct EarlyRound {
    cursor: Cursor,
    started_at: Instant,
}

impl<K: Key, T, A, S, M> WindowOperator<K, T, A, S, M> {
    pub(super) fn new(store: S, aggregate: A, options: WindowOptions, metrics: Arc<OperatorMetrics>) -> Self {
        Self {
            store,
            aggregate,
            options,
            held_acks: None,
            metrics,
            early: options.early.map(|period| EarlyFiring { period, next: None, round: None, chunk: None }),
            next_flush: None,
            closed_until: MIN_TIMESTAMP,
            saved_closed_until: MIN_TIMESTAMP,
            types: PhantomData,
        }
    }

    pub(super) fn with_held_acks(self, assigner: WindowAssigner) -> Self {
        Self { held_acks: Some(HeldAcks::new(assigner)), ..self }
    }
}

/// A window result or a rejected event. The result holds the aggregate's state, which can be cloned for a retry.
/// `Aggregate::finish` runs downstream, after the retry point has taken its copy.
type Out<K, T, A> = Either<Windowed<K, <A as Aggregate<T>>::State>, Late<T>>;

impl<K: Key, T: Send + 'static, A: Aggregate<T>, S: WindowStore<K, T, A>, M: EmitMode<T, A::State>>
    WindowOperator<K, T, A, S, M>
{
    /// Adds the aggregate `state` of late events. `event` is the original, or `None` if `state` was pre-aggregated.
    #[cold]
    fn process_late(
        &mut self,
        key: &K,
        at: i64,
        state: A::State,
        event: Option<T>,
        out: &mut Output<Out<K, T, A>>,
    ) -> Outcome {
        if event.as_ref().is_some_and(M::is_provisional) {
            return Ok(());
        }
        match self.store.merge_late(key, at, &state, &self.aggregate)? {
            EventDisposition::Added => {}
            EventDisposition::Skipped => self.metrics.increment(CounterKind::Skipped),
            EventDisposition::Rejected(rejection) => {
                // Request a checkpoint: until one records the window as closed, a replay after a crash would add the
                // rejected event to it.
                out.requests_checkpoint |= at.saturating_add(self.options.max_end_offset) > self.saved_closed_until;
                self.metrics.increment(CounterKind::Late);
                match event.filter(|_| self.options.has_side_stream) {
                    Some(event) => emit_side_event(Late { event, at, reason: Lateness::Closed }, out),
                    None => {
                        let data = dead_letters::encode_event(key, at, &state);
                        out.reject(Kind::Late, describe_rejection(rejection, at), key_hash(key), data);
                    }
                }
            }
        }
        Ok(())
    }

    #[cold]
    fn process_absurd(&mut self, key: &K, at: i64, event: T, out: &mut Output<Out<K, T, A>>) {
        self.metrics.increment(CounterKind::Absurd);
        if self.options.has_side_stream {
            emit_side_event(Late { event, at, reason: Lateness::Absurd }, out);
        } else {
            self.reject_absurd(key, at, &self.aggregate.start(&event), out);
        }
    }

    fn reject_absurd(&self, key: &K, at: i64, state: &A::State, out: &mut Output<Out<K, T, A>>) {
        let limit = self.options.absurd_after;
        let reason = match at < MIN_EVENT_TIME {
            true => format!("the timestamp {at} is before the earliest supported, {MIN_EVENT_TIME}"),
            false => format!("the timestamp {at} is more than `absurd_after` ({limit:?}) ahead of the wall clock"),
        };
        out.reject(Kind::Absurd, reason, key_hash(key), dead_letters::encode_event(key, at, state));
    }

    fn redeliver_event(&mut self, record: &Record, out: &mut Output<Out<K, T, A>>) -> Outcome {
        let (key, at, state) = dead_letters::decode(&record.data)?;
        let latest = out.wall_clock().epoch_millis().saturating_add(to_millis(self.options.absurd_after));
        if at < MIN_EVENT_TIME || (at > latest && record.kind == Kind::Absurd) {
            self.reject_absurd(&key, at, &state, out);
        } else if self.store.is_late(at) {
            self.process_late(&key, at, state, None, out)?;
        } else {
            self.store.merge(&key, at, state, &self.aggregate);
        }
        Ok(())
    }

    fn redeliver_row(&mut self, record: &Record, out: &mut Output<Out<K, T, A>>) -> Outcome {
        let row: Windowed<K, A::State> = dead_letters::decode(&record.data)?;
        let status = match row.is_final {
            false => RowStatus::Superseded,
            true if M::IS_INCREMENTAL => RowStatus::Current,
            true => self.store.get_row_status(&row.key, row.start, row.revision)?,
        };
        match status {
            RowStatus::Current => out.emit(Either::Left(row)),
            RowStatus::Superseded => {}
            RowStatus::Unknown => {
                let Windowed { start, revision, .. } = row;
                return Err(format!(
                    "revision {revision} of the window that starts at {start} was not resent: the window's state \
                     has been evicted, and a later revision may have been delivered"
                )
                .into());
            }
        }
        Ok(())
    }

    /// Makes the next `fire` emit the pending revisions and returns true, or else sets a timer to do so later.
    fn schedule_flush(&mut self, out: &mut Output<Out<K, T, A>>) -> bool {
        let event_count = self.store.pending_event_count();
        if event_count == 0 {
            return false;
        }
        let may_wait = !out.is_save_pending && event_count < MAX_PENDING_EVENTS;
        if let Some(at) = self.next_flush.filter(|&at| may_wait && at > out.now()) {
            out.wake_at(at);
            return false;
        }
        self.next_flush = Some(deadline_after(out.now(), REVISION_INTERVAL));
        self.store.request_flush();
        true
    }
}

fn emit_side_event<R, T>(event: Late<T>, out: &mut Output<Either<R, Late<T>>>) {
    out.pass_through();
    out.emit(Either::Right(event));
}

fn describe_rejection(rejection: Rejection, at: i64) -> String {
    let cause = match rejection {
        Rejection::Expired => {
            "is in a window that may no longer be revised, because of `allowed_lateness` or because a later stage \
             would count a revision twice"
        }
        Rejection::Evicted => "needs closed windows whose state is no longer retained; see `retention_bytes`",
        Rejection::SessionConflict => "would move the start of an emitted session, or merge two",
    };
    format!("the event at {at} {cause}")
}

impl<K: Key, T: 'static, A: Aggregate<T>, S: WindowStore<K, T, A>, M: 'static> ReadableOperator<K>
    for WindowOperator<K, T, A, S, M>
{
    type View = Vec<Windowed<K, A::State>>;
    type PartialState = A::State;

    fn is_on_time(&self, pane: i64) -> bool {
        !self.store.is_late(pane)
    }

    fn read_key(&mut self, key: &K, partials: Vec<(i64, A::State)>) -> Outcome<Cow<'_, Self::View>> {
        self.store.read_windows(key, partials, &self.aggregate).map(Cow::Owned)
    }
}

impl<K, T, A, S, M> Operator for WindowOperator<K, T, A, S, M>
where
    K: Key,
    T: Send + 'static,
    A: Aggregate<T>,
    S: WindowStore<K, T, A>,
    M: EmitMode<T, A::State>,
{
    type Key = K;
    type Event = T;
    type Partial = A::State;
    type Out = Out<K, T, A>;

    fn open(&mut self, cx: &Context) {
        let mut retention = self.options.retention;
        retention.max_bytes /= cx.task_count();
        if cx.downstream.counts_revisions && !M::IS_INCREMENTAL {
            retention.allowed_lateness = Some(0);
        }
        self.store.set_retention(retention);
    }

    fn prefetch(&self, records: &[InputRecord<Self>]) {
        self.store.prefetch(records.iter().map(|record| (&record.key, record.at)));
    }

    #[inline(always)]
    fn process_record(&mut self, record: BorrowedRecord<Self>, _: i64, out: &mut Output<Self::Out>) -> Outcome {
        let KeyedRecord { key, at, payload } = record;
        match payload {
            Payload::Partial(state) if self.store.is_late(at) => return self.process_late(key, at, state, None, out),
            Payload::Partial(state) => self.store.merge(key, at, state, &self.aggregate),
            Payload::Event(event) if self.store.is_late(at) => {
                return self.process_late(key, at, self.aggregate.start(&event), Some(event), out);
            }
            Payload::Event(event) => match (self.store.add(key, at, &event, &self.aggregate), &mut self.held_acks) {
                (EventDisposition::Skipped, _) => self.metrics.increment(CounterKind::Skipped),
                (_, Some(held_acks)) => held_acks.add(key, at, out.hold()),
                (_, None) => {}
            },
            Payload::Absurd(event) => self.process_absurd(key, at, event, out),
            Payload::ReturnedKey => {}
        }
        Ok(())
    }

    fn redeliver(&mut self, record: &Record, out: &mut Output<Self::Out>) -> Outcome {
        match record.kind {
            Kind::Late | Kind::Absurd => self.redeliver_event(record, out),
            _ => self.redeliver_row(record, out),
        }
    }

    fn get_due_time(&self) -> i64 {
        self.store.get_due_time()
    }

    fn fire(&mut self, time: i64, out: &mut Output<Self::Out>) -> Outcome<bool> {
        let (store, until, is_final) = match &mut self.early {
            Some(EarlyFiring { chunk: Some(copy), .. }) => (copy, MAX_TIMESTAMP, false),
            _ => (&mut self.store, time, true),
        };
        if is_final {
            self.closed_until = time;
        }
        let (aggregate, metrics, mut held_acks) =
            (&self.aggregate, &self.metrics, self.held_acks.as_mut().filter(|_| is_final));
        let done = store.fire(
            until,
            get_step_budget(out),
            aggregate,
            #[inline(always)]
            |FiredWindow { key, start, end, state, previous }| {
                let (value, revision) = match previous {
                    None => (state, 0),
                    // No early result follows a final one.
                    Some(_) if !is_final => return 0,
                    Some(mut previous) => {
                        let was_emitted = M::has_final_result(&previous.state);
                        M::mark_emitted(&mut previous.state);
                        aggregate.merge(&mut previous.state, &state);
                        was_emitted.then(|| metrics.increment(CounterKind::Revision));
                        (previous.state, previous.revision.saturating_add(was_emitted.into()))
                    }
                };
                if is_final && !M::has_final_result(&value) {
                    return revision;
                }
                let anchor = held_acks.as_mut().and_then(|held_acks| held_acks.close(&key, start, end));
                let row = Either::Left(Windowed { key, start, end, value, is_final, revision });
                match anchor {
                    None => out.emit(row),
                    Some(anchor) => {
                        out.emit_anchored(&anchor, row);
                        anchor.ack();
                    }
                }
                revision
            },
        )?;
        if let Some(early) = self.early.as_mut().filter(|_| done) {
            early.chunk = None;
        }
        Ok(done)
    }

    fn end_turn(&mut self, out: &mut Output<Self::Out>) -> Outcome<bool> {
        self.metrics.retained_bytes.store(self.store.retained_bytes(), Relaxed);
        if self.schedule_flush(out) {
            return Ok(true);
        }
        let Some(early) = &mut self.early else { return Ok(false) };
        if self.store.entry_count() == 0 {
            (early.next, early.round) = (None, None);
            return Ok(false);
        }
        let next = *early.next.get_or_insert(deadline_after(out.now(), early.period));
        if next > out.now() {
            out.wake_at(next);
            return Ok(false);
        }
        // Request another turn, to copy the next chunk or to schedule the next round.
        out.wake_at(out.now());
        let EarlyRound { cursor, started_at } =
            early.round.get_or_insert(EarlyRound { cursor: Cursor::START, started_at: out.now() });
        early.chunk = self.store.copy_chunk(cursor, EARLY_CHUNK_SIZE, &self.aggregate);
        if early.chunk.is_some() {
            return self.fire(MAX_TIMESTAMP, out).map(|done| !done);
        }
        // Space the rounds so that early firing takes at most half of the time, however many windows are open.
        early.next = Some(deadline_after(*started_at, early.period.max((out.now() - *started_at) * 2)));
        early.round = None;
        Ok(false)
    }

    fn entry_count(&self) -> usize {
        self.store.entry_count()
    }

    fn begin_save(&mut self, state: &mut Snapshot) -> Outcome {
        self.saved_closed_until = self.closed_until;
        state.put("aggregate", &self.aggregate.describe())?;
        self.store.begin_save(state)
    }

    fn save_chunk(&mut self, state: &mut Snapshot) -> Outcome<bool> {
        self.store.save_chunk(state)
    }

    fn restore(&mut self, state: &Restored, time: i64) -> Outcome {
        let aggregate = self.aggregate.describe();
        if let Some(saved) = state.all::<String>("aggregate")?.iter().find(|&saved| *saved != aggregate) {
            return Err(create_mismatch_error(
                &format!("the state of the aggregate `{saved}`"),
                &format!("`{aggregate}`"),
            ));
        }
        (self.closed_until, self.saved_closed_until) = (time, time);
        self.store.restore(state, time)
    }
}
