//! The time logic of an input task: assigns timestamps, reports them to the registry, and reads the watermark from it.

use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use super::time::{MIN_EVENT_TIME, MIN_TIMESTAMP, TimeOf, WatermarkStrategy, to_millis};
use super::upstream_watermark::UpstreamWatermark;
use super::watermark_registry::{SharedRegistry, TimeSource};
use crate::api::control::Control;
use crate::base::time::deadline_after;
use crate::progress::Origin;
use crate::storage::{Restored, Snapshot};
use crate::{Context, Outcome, Output, Watermark};

pub(super) struct WatermarkGenerator<C> {
    clock: C,
    strategy: WatermarkStrategy,
    registry: SharedRegistry,
    side: &'static str,
    input: usize,
    /// The spout and window tasks that can reach this task, each with its subscription index in `registry`.
    origins: Vec<(Arc<Origin>, usize)>,
    /// Whether input carries no progress tokens, as on a cluster. This task is then the only entry in `origins`.
    is_own_origin: bool,
    /// The watermark that this task has emitted, or is about to. No keyed task's watermark exceeds it.
    floor: i64,
    /// The highest timestamp that has not been reported to the registry.
    latest_timestamp: i64,
    upstream: UpstreamWatermark,
    /// The last reading of the job's wall clock, in epoch milliseconds. It was taken at `wall_read_at`.
    wall_time: i64,
    wall_read_at: Option<Instant>,
    /// The length of the range of timestamps, starting at [`MIN_EVENT_TIME`], that were within `absurd_after` at the
    /// last reading of the wall clock.
    valid_range_len: u64,
    /// Set in `open`.
    control: Option<Arc<Control>>,
}

impl<C> WatermarkGenerator<C> {
    pub(super) fn new(clock: C, strategy: WatermarkStrategy, registry: SharedRegistry, side: &'static str) -> Self {
        Self {
            clock,
            strategy,
            registry,
            side,
            input: 0,
            origins: Vec::new(),
            is_own_origin: false,
            floor: MIN_TIMESTAMP,
            latest_timestamp: MIN_TIMESTAMP,
            upstream: UpstreamWatermark::new(),
            wall_time: MIN_TIMESTAMP,
            wall_read_at: None,
            valid_range_len: 0,
            control: None,
        }
    }

    pub(super) fn open(&mut self, cx: &Context) {
        self.input = self.registry.lock().add_input(cx.waker(), self.strategy.follows_upstream);
        self.control = Some(cx.control.clone());
        if !self.strategy.follows_upstream {
            self.is_own_origin = !self.strategy.reads_progress || cx.input_origins.is_empty();
            let origins = if self.is_own_origin { &vec![Origin::new(cx.notifier.clone())] } else { &cx.input_origins };
            let subscribe = |origin: &Arc<Origin>| {
                (origin.clone(), self.registry.lock().subscribe(origin, self.side, self.input, self.strategy))
            };
            self.origins = origins.iter().map(subscribe).collect();
        } else if self.strategy.reads_progress {
            self.upstream.subscribe_to_origins(cx);
        }
    }

    /// Returns this task's watermark. An event at or after it is guaranteed to be on time at its keyed task.
    #[inline]
    pub(super) fn get_floor(&self) -> i64 {
        self.floor
    }

    /// Returns the timestamp of `event`, as an `Err` if it is *absurd*: beyond `absurd_after`, or below
    /// `MIN_EVENT_TIME`.
    #[inline]
    pub(super) fn assign_timestamp<T, U>(&mut self, event: &T, out: &Output<U>) -> Result<i64, i64>
    where
        C: TimeOf<T>,
    {
        let Some(at) = self.clock.time(event) else {
            if self.wall_read_at != Some(out.now()) {
                self.read_wall_clock(out);
            }
            return Ok(out
                .progress
                .as_ref()
                .and_then(|token| token.arrival_time)
                .unwrap_or(self.wall_time.max(self.floor)));
        };
        if !self.is_valid(at) {
            self.read_wall_clock(out);
            if !self.is_valid(at) {
                return Err(at);
            }
        }
        self.observe_timestamp(at);
        Ok(at)
    }

    #[inline]
    pub(super) fn get_clock(&self) -> &C {
        &self.clock
    }

    /// Returns the part of `times` that is known to be on time and not absurd. Events in it need only
    /// [`observe_timestamp`](Self::observe_timestamp), not `assign_timestamp`.
    #[inline]
    pub(super) fn get_on_time_range(&self, times: Range<i64>) -> Range<i64> {
        times.start.max(self.floor).max(MIN_EVENT_TIME)
            ..times.end.min(MIN_EVENT_TIME.saturating_add_unsigned(self.valid_range_len))
    }

    /// Records that an event with the timestamp `at` has been seen.
    #[inline]
    pub(super) fn observe_timestamp<T>(&mut self, at: i64)
    where
        C: TimeOf<T>,
    {
        if C::IS_EVENT_TIME {
            self.latest_timestamp = self.latest_timestamp.max(at);
        }
    }

    #[inline]
    fn is_valid(&self, at: i64) -> bool {
        (at.wrapping_sub(MIN_EVENT_TIME) as u64) < self.valid_range_len
    }

    #[cold]
    fn read_wall_clock<U>(&mut self, out: &Output<U>) {
        if self.wall_read_at.replace(out.now()).is_none() {
            self.floor = self.registry.lock().get_watermark();
        }
        self.wall_time =
            self.control.as_ref().map_or(MIN_TIMESTAMP, |control| out.clock.read_steady(&control.wall_clock));
        self.valid_range_len =
            self.wall_time.saturating_add(to_millis(self.strategy.absurd_after) + 1).abs_diff(MIN_EVENT_TIME);
    }

    pub(super) fn follow(&mut self, upstream: Watermark) {
        self.upstream.set_latest(upstream);
    }

    /// Reports the highest timestamp since the last call to the registry, as that of the input batch in `out.progress`.
    pub(super) fn end_batch<U>(&mut self, out: &Output<U>) {
        let Some(token) =
            out.progress.as_ref().filter(|_| !self.is_own_origin && self.latest_timestamp > MIN_TIMESTAMP)
        else {
            return;
        };
        if let Some(&(_, subscription)) = self.origins.iter().find(|(origin, _)| Arc::ptr_eq(origin, &token.origin)) {
            self.registry.lock().record(
                subscription,
                token,
                std::mem::replace(&mut self.latest_timestamp, MIN_TIMESTAMP),
            );
        }
    }

    /// Ends a turn, and returns the shared watermark, which the caller must emit.
    ///
    /// `due` is the watermark at which this task needs its next turn.
    pub(super) fn advance<T, U>(&mut self, due: i64, out: &mut Output<U>) -> Watermark
    where
        C: TimeOf<T>,
    {
        self.read_wall_clock(out);
        let now = out.now();
        if let Some((origin, subscription)) = self.origins.first() {
            if self.is_own_origin {
                origin.start_free_running(now);
            }
            // Events that came with no progress token count as one batch of the first origin, under a new token.
            if self.latest_timestamp > MIN_TIMESTAMP {
                let latest_timestamp = std::mem::replace(&mut self.latest_timestamp, MIN_TIMESTAMP);
                let token = origin.issue_token(None, None, now);
                self.registry.lock().record(*subscription, &token, latest_timestamp);
            }
        }
        let source = match (C::IS_EVENT_TIME, self.strategy.follows_upstream) {
            (false, _) => TimeSource::WallClock,
            (true, false) => TimeSource::Timestamps(self.strategy),
            (true, true) => TimeSource::Upstream(self.upstream.poll_released(now)),
        };
        let update = self.registry.lock().update(self.input, source, due, self.wall_time, now);
        update.wake_after.into_iter().for_each(|delay| out.wake_at(deadline_after(now, delay)));
        update.watermark
    }

    /// Raises this task's watermark to `at`. Returns whether it has advanced.
    pub(super) fn raise(&mut self, at: i64) -> bool {
        let has_advanced = at > self.floor;
        self.floor = self.floor.max(at);
        has_advanced
    }

    pub(super) fn end(&self) {
        self.origins.iter().filter(|_| self.is_own_origin).for_each(|(origin, _)| origin.end());
        self.registry.lock().end_input(self.input);
    }

    pub(super) fn save(&self, state: &mut Snapshot) -> Outcome {
        // While input is idle, the shared watermark may be ahead of any that has been emitted.
        state.put("reached", &self.registry.lock().get_reached())
    }

    pub(super) fn restore<T>(&mut self, state: &Restored) -> Outcome
    where
        C: TimeOf<T>,
    {
        let reached = state.all("reached")?.into_iter().fold(MIN_TIMESTAMP, i64::max);
        // State format 1 also has a `wall` section. Read and discard it: an unread section would fail the restore.
        state.all::<i64>("wall")?;
        self.registry.lock().restore_reached(reached);
        if let Some(control) = self.control.as_ref().filter(|_| !C::IS_EVENT_TIME) {
            control.wall_clock.raise(reached);
        }
        Ok(())
    }
}
