//! The input stage of a tumbling or sliding window: pre-aggregates by key and pane before the shuffle, like a combiner.
//!
//! A pane's partial aggregates are flushed before the first watermark that closes one of its windows, and before a
//! checkpoint barrier. An event that may be late is forwarded unchanged, and the keyed task decides.

use std::time::{Duration, Instant};

use super::Aggregate;
use super::key::KeyOf;
use super::keyed_record::{KeyedRecord, Payload};
use super::query::InputServer;
use super::store::{PartialAggregates, WindowAssigner, get_step_budget};
use super::time::{MAX_TIMESTAMP, MIN_TIMESTAMP, TimeOf};
use super::watermark_generator::WatermarkGenerator;
use super::window_operator::WindowOptions;
use crate::base::dataflow::{ProgressRole, StageTraits};
use crate::base::time::deadline_after;
use crate::storage::{Restored, Snapshot};
use crate::{Bolt, Context, Outcome, Output, Watermark};

/// The maximum number of partial aggregates. More would not fit in cache, so pre-aggregation would gain nothing.
const MAX_ENTRIES: usize = 1 << 17;

/// The number of events that bypass pre-aggregation after it has proved ineffective, before it is tried again.
const BYPASS_EVENT_COUNT: usize = 32 * MAX_ENTRIES;

/// Measures how much pre-aggregation reduces the number of tuples.
#[derive(Default)]
struct ReductionStats {
    event_count: usize,
    entry_count: usize,
}

pub(super) struct PreAggregateBolt<T, C, K: KeyOf<T>, A: Aggregate<T>> {
    watermark_generator: WatermarkGenerator<C>,
    key: K,
    aggregate: A,
    assigner: WindowAssigner,
    /// The window's `allowed_lateness` in milliseconds, or 0. Keyed tasks need a watermark at each window's end, and
    /// another this long after it.
    lateness: i64,
    panes: PartialAggregates<K::Key, A::State>,
    /// The panes that start before this time are being flushed.
    flush_before: i64,
    /// The watermark to emit once the panes before `flush_before` have been flushed.
    watermark: Option<i64>,
    /// Decides whether to bypass pre-aggregation. Evaluated and reset after every [`MAX_ENTRIES`] new entries.
    reduction: ReductionStats,
    /// The number of events that are still to bypass pre-aggregation.
    bypass_remaining: usize,
    /// With early results, the maximum time for which an event is buffered here.
    max_buffer_time: Option<Duration>,
    flush_at: Option<Instant>,
    has_ended: bool,
    query_server: Option<Box<dyn InputServer<K::Key, A::State>>>,
}

type Out<T, K, A> = KeyedRecord<<K as KeyOf<T>>::Key, T, <A as Aggregate<T>>::State>;

impl<T, C, K: KeyOf<T>, A: Aggregate<T>> PreAggregateBolt<T, C, K, A> {
    pub(super) fn new(
        watermark_generator: WatermarkGenerator<C>,
        key: K,
        aggregate: A,
        assigner: WindowAssigner,
        options: WindowOptions,
        query_server: Option<Box<dyn InputServer<K::Key, A::State>>>,
    ) -> Self {
        Self {
            watermark_generator,
            key,
            aggregate,
            assigner,
            lateness: options.retention.allowed_lateness.unwrap_or(0),
            panes: PartialAggregates::new(assigner),
            flush_before: MIN_TIMESTAMP,
            watermark: None,
            reduction: ReductionStats::default(),
            bypass_remaining: 0,
            max_buffer_time: options.early.map(|period| period / 4),
            flush_at: None,
            has_ended: false,
            query_server,
        }
    }

    /// Returns whether all panes must be flushed: for a checkpoint, for early results, for a query, to limit memory,
    /// or to precede events that bypass pre-aggregation.
    fn must_flush_all(&mut self, out: &mut Output<Out<T, K, A>>) -> bool {
        let entries = self.panes.entry_count();
        if self.reduction.entry_count > MAX_ENTRIES {
            let ReductionStats { event_count, entry_count } = std::mem::take(&mut self.reduction);
            self.bypass_remaining = if event_count < 2 * entry_count { BYPASS_EVENT_COUNT } else { 0 };
        }
        if out.is_save_pending
            || self.query_server.as_ref().is_some_and(|server| server.needs_flush())
            || self.bypass_remaining > 0
            || entries > MAX_ENTRIES
            || self.panes.capacity() > 8 * MAX_ENTRIES
        {
            return true;
        }
        let Some(max_buffer_time) = self.max_buffer_time.filter(|_| entries > 0) else { return false };
        let at = *self.flush_at.get_or_insert(deadline_after(out.now(), max_buffer_time));
        if at > out.now() {
            out.wake_at(at);
        }
        self.flush_at.take_if(|at| *at <= out.now()).is_some()
    }

    /// Pre-aggregates the longest prefix of `events` that is on time, and returns its length.
    #[inline(never)]
    fn pre_aggregate(&mut self, events: &[T], out: &Output<Out<T, K, A>>) -> usize
    where
        C: TimeOf<T>,
    {
        let Self { watermark_generator, key, aggregate, panes, .. } = self;
        let (mut rest, before) = (events, panes.entry_count());
        while let Some(event) = rest.first()
            && let Ok(at) = watermark_generator.assign_timestamp(event, out)
            && at >= watermark_generator.get_floor()
        {
            // Fast path: most of the following events are in the same pane.
            let create_timestamp_filter = |pane| {
                let (valid_range, clock) =
                    (watermark_generator.get_on_time_range(pane), watermark_generator.get_clock());
                let length = valid_range.end.saturating_sub(valid_range.start).max(0) as u64;
                move |event: &T| match clock.time(event) {
                    Some(at) => ((at.wrapping_sub(valid_range.start) as u64) < length).then_some(at),
                    None => Some(at),
                }
            };
            let (added @ 1.., latest) = panes.add_events(at, rest, create_timestamp_filter, key, aggregate) else {
                break;
            };
            rest = &rest[added..];
            watermark_generator.observe_timestamp(latest);
        }
        self.reduction.event_count += events.len() - rest.len();
        self.reduction.entry_count += self.panes.entry_count() - before;
        events.len() - rest.len()
    }

    /// Continues the flush, and reports it to the query server.
    fn flush_partials(&mut self, out: &mut Output<Out<T, K, A>>) {
        let count_before = self.panes.entry_count();
        self.emit_partials(out);
        if let Some(server) = &mut self.query_server {
            server.record_flush(self.panes.entry_count() < count_before, self.panes.entry_count() == 0);
        }
    }

    fn emit_partials(&mut self, out: &mut Output<Out<T, K, A>>) {
        for _ in 0..get_step_budget(out) {
            let Some((at, key, state)) = self.panes.pop(self.flush_before) else {
                if let Some(at) = self.watermark.take() {
                    out.watermark(Watermark { at, quiet: false });
                }
                return;
            };
            out.emit(KeyedRecord { key, at, payload: Payload::Partial(state) });
        }
        out.suspend();
    }
}

impl<T: Send + 'static, C: TimeOf<T>, K: KeyOf<T>, A: Aggregate<T>> Bolt<T> for PreAggregateBolt<T, C, K, A> {
    type Out = Out<T, K, A>;

    fn get_traits(&self) -> StageTraits {
        StageTraits {
            absorbs_input: true,
            passes_through: true,
            progress: ProgressRole::Reads,
            ..StageTraits::INFALLIBLE
        }
    }

    fn open(&mut self, cx: &mut Context) -> Outcome {
        self.watermark_generator.open(cx);
        self.query_server.iter_mut().for_each(|server| server.open(cx));
        Ok(())
    }

    fn look_ahead(&mut self, events: &[T], out: &Output<Self::Out>) -> usize {
        if self.bypass_remaining > 0 { 0 } else { self.pre_aggregate(events, out) }
    }

    #[inline(always)]
    fn execute(&mut self, event: T, out: &mut Output<Self::Out>) -> Outcome {
        if self.bypass_remaining > 0 {
            self.bypass_remaining -= 1;
        } else if out.token().is_some_and(|token| token.get_history().is_some()) {
            // Forward a retry unchanged: an earlier attempt may have reached the keyed task, and only that task can
            // detect the duplicate.
        } else if self.pre_aggregate(std::slice::from_ref(&event), out) == 1 {
            return Ok(());
        }
        let timestamp = self.watermark_generator.assign_timestamp(&event, out);
        out.pass_through();
        out.emit(KeyedRecord::event(self.key.key(&event).into_owned(), timestamp, event));
        Ok(())
    }

    fn end_batch(&mut self, out: &Output<Self::Out>) {
        self.watermark_generator.end_batch(out);
    }

    fn watermark(&mut self, watermark: Watermark, _: &mut Output<Self::Out>) -> Outcome {
        self.watermark_generator.follow(watermark);
        Ok(())
    }

    fn resume(&mut self, out: &mut Output<Self::Out>) -> Outcome {
        self.flush_partials(out);
        Ok(())
    }

    fn flush(&mut self, out: &mut Output<Self::Out>) -> Outcome {
        if self.has_ended || out.suspended {
            return Ok(());
        }
        loop {
            let first = self.panes.get_first_start();
            let due = first.map_or(MAX_TIMESTAMP, |pane| self.assigner.get_end_after(pane));
            let time = self.watermark_generator.advance(due, out).at;
            let get_last_end = |time| self.assigner.get_end_after(time) - self.assigner.slide;
            if time > MIN_TIMESTAMP {
                let floor = get_last_end(time).max(get_last_end(time - self.lateness) + self.lateness);
                if self.watermark_generator.raise(floor) {
                    self.watermark = Some(floor);
                }
            }
            self.flush_before =
                if self.must_flush_all(out) { MAX_TIMESTAMP } else { self.watermark_generator.get_floor() };
            self.flush_partials(out);
            // Repeat if the earliest pane has changed, so that `advance` registers the new pane's due time.
            if out.suspended || self.panes.get_first_start() == first {
                return Ok(());
            }
        }
    }

    fn serve_queries(&mut self, has_input_ended: bool) {
        if let Some(server) = &mut self.query_server {
            server.serve(&self.panes, has_input_ended);
        }
    }

    fn finish(&mut self, out: &mut Output<Self::Out>) -> Outcome {
        (self.has_ended, self.flush_before) = (true, MAX_TIMESTAMP);
        self.watermark_generator.end();
        self.resume(out)
    }

    fn save(&mut self, state: &mut Snapshot) -> Outcome {
        if self.panes.entry_count() > 0 {
            return Err("partial aggregates have not been flushed, and the checkpoint would lose them".into());
        }
        self.watermark_generator.save(state)
    }

    fn restore(&mut self, state: &Restored) -> Outcome {
        self.watermark_generator.restore(state)
    }
}
