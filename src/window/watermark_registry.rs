//! The watermark that all tasks of one operator share.
//!
//! Each input task records the timestamps that it has seen, by batch and by *origin*: the upstream spout task or window
//! task that emitted the batch. A timestamp advances the watermark only once its batch and all earlier batches of that
//! origin have been delivered. So a tuple that is queued, in a sibling task or awaiting a retry holds it back.
//!
//! Every input task emits the shared watermark as its own. So no keyed task's watermark exceeds any input task's, and
//! an event that is on time at an input task is on time at its keyed task. That makes pre-aggregation safe. Each keyed
//! task registers its *due time*, the watermark at which it next has work, so that an input task wakes exactly then.

use std::sync::Arc;
use std::task::Waker;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::origin_time::{Activity, OriginTime};
use super::time::{INITIAL_WATERMARK, MAX_TIMESTAMP, MIN_TIMESTAMP, WatermarkStrategy, to_millis};
use crate::Watermark;
use crate::progress::{Origin, ProgressToken};

pub(super) type SharedRegistry = Arc<Mutex<WatermarkRegistry>>;

/// What advances the watermark for one input task.
#[derive(Clone, Copy)]
pub(super) enum TimeSource {
    /// The timestamps of its origins, and their idleness.
    Timestamps(WatermarkStrategy),
    /// The watermark from upstream.
    Upstream(Watermark),
    /// The wall clock, capped at the arrival time of the oldest undelivered tuple.
    WallClock,
}

/// The result of [`WatermarkRegistry::update`].
pub(super) struct WatermarkUpdate {
    pub(super) watermark: Watermark,
    /// The delay after which the task needs a turn, unless an origin wakes it earlier.
    pub(super) wake_after: Option<Duration>,
}

struct Input {
    /// The upstream watermark, if the task follows it instead of generating its own.
    upstream: Option<Watermark>,
    has_ended: bool,
    /// The task is woken when the watermark reaches this time.
    alarm: i64,
    waker: Waker,
}

/// The watermark state of one origin for one input side of the operator.
struct Subscription {
    /// The suffix of the input stage's name. A join has two sides, each with its own timestamps and settings.
    side: &'static str,
    time: OriginTime,
    /// The index of the input task that the origin wakes. `subscriber_index` is the index of its waker in the origin.
    input: usize,
    subscriber_index: usize,
}

/// The point from which the watermark advances with the wall clock while no input is active.
#[derive(Clone, Copy)]
struct IdleBase {
    /// The watermark to advance from.
    from: i64,
    /// When the last event was seen.
    since: Instant,
}

pub(super) struct WatermarkRegistry {
    inputs: Vec<Input>,
    subscriptions: Vec<Subscription>,
    /// The next due time of each keyed task.
    due_times: Vec<i64>,
    time: i64,
    /// The highest watermark that the inputs had reached before a restart.
    reached_before: i64,
    idle_base: Option<IdleBase>,
    /// The watermark that `update` last returned.
    last_watermark: Watermark,
}

impl WatermarkRegistry {
    pub(super) fn new_shared() -> SharedRegistry {
        Arc::new(Mutex::new(Self {
            inputs: Vec::new(),
            subscriptions: Vec::new(),
            due_times: Vec::new(),
            time: MIN_TIMESTAMP,
            reached_before: MIN_TIMESTAMP,
            idle_base: None,
            last_watermark: INITIAL_WATERMARK,
        }))
    }

    /// Registers an input task, and returns its index.
    pub(super) fn add_input(&mut self, waker: Waker, follows_upstream: bool) -> usize {
        let upstream = follows_upstream.then_some(INITIAL_WATERMARK);
        self.inputs.push(Input { upstream, has_ended: false, alarm: MAX_TIMESTAMP, waker });
        self.inputs.len() - 1
    }

    /// Makes the watermark wait for `origin`, which can reach `input` on `side`. Returns the subscription index for
    /// [`record`](Self::record).
    pub(super) fn subscribe(
        &mut self,
        origin: &Arc<Origin>,
        side: &'static str,
        input: usize,
        strategy: WatermarkStrategy,
    ) -> usize {
        let is_same = |known: &Subscription| known.side == side && Arc::ptr_eq(&known.time.origin, origin);
        self.subscriptions.iter().position(is_same).unwrap_or_else(|| {
            let (time, subscriber_index) =
                (OriginTime::new(origin.clone(), strategy), origin.subscribe(self.inputs[input].waker.clone()));
            self.subscriptions.push(Subscription { side, time, input, subscriber_index });
            self.subscriptions.len() - 1
        })
    }

    /// Registers a keyed task, and returns its index.
    pub(super) fn add_keyed_task(&mut self) -> usize {
        self.due_times.push(MAX_TIMESTAMP);
        self.due_times.len() - 1
    }

    /// Restores a keyed task's watermark.
    pub(super) fn restore_watermark(&mut self, time: i64) {
        self.time = self.time.max(time);
    }

    /// Restores the value of [`get_reached`](Self::get_reached) that an input task saved.
    pub(super) fn restore_reached(&mut self, reached: i64) {
        self.reached_before = self.reached_before.max(reached);
    }

    pub(super) fn get_watermark(&self) -> i64 {
        self.time
    }

    /// The highest watermark that the inputs have reached, for a checkpoint.
    pub(super) fn get_reached(&self) -> i64 {
        self.time.max(self.reached_before)
    }

    /// Records that the batch of `token` contained events up to `latest_timestamp`.
    pub(super) fn record(&mut self, subscription: usize, token: &ProgressToken, latest_timestamp: i64) {
        self.subscriptions[subscription].time.record(token, latest_timestamp);
    }

    /// Updates the watermark at the end of a turn of `input`. The task must emit the watermark that is returned.
    ///
    /// `due` is the watermark at which that task next has work to do, and `wall_time` is the job's wall clock.
    pub(super) fn update(
        &mut self,
        input: usize,
        source: TimeSource,
        due: i64,
        wall_time: i64,
        now: Instant,
    ) -> WatermarkUpdate {
        let mut has_events = false;
        for subscription in &mut self.subscriptions {
            has_events |= subscription.time.refresh(wall_time, now);
        }
        if let TimeSource::Upstream(watermark) = source {
            self.inputs[input].upstream = Some(watermark);
        }
        match source {
            TimeSource::WallClock => self.time = self.time.max(self.get_min_arrival_time().min(wall_time)),
            _ => self.advance_event_time(has_events, source, wall_time, now),
        }

        let time = self.time;
        self.inputs[input].alarm = MAX_TIMESTAMP;
        let watermark = Watermark { at: time, quiet: self.get_activity() >= Activity::Idle };
        self.wake(|other| other.alarm <= time);
        // Without keyed tasks, the watermark goes to stages that cannot register their due times. Any change to it then
        // wakes every input task.
        if std::mem::replace(&mut self.last_watermark, watermark) != watermark && self.due_times.is_empty() {
            let others = self.inputs.iter().enumerate().filter(|&(index, _)| index != input);
            others.for_each(|(_, other)| other.waker.wake_by_ref());
        }
        // Also wake for the first watermark (`MIN_TIMESTAMP + 1`): the periodic `heartbeat` starts only after it.
        let due_times = self.due_times.iter().copied().chain([due, MIN_TIMESTAMP + 1]);
        self.inputs[input].alarm = due_times.filter(|&due| due > time).fold(MAX_TIMESTAMP, i64::min);
        let alarm = self.inputs.iter().map(|input| input.alarm).fold(MAX_TIMESTAMP, i64::min);
        let wake_after = match source {
            TimeSource::Timestamps(strategy) => self.schedule_idle_check(alarm, strategy, wall_time, now),
            TimeSource::WallClock => self.schedule_wall_clock_check(alarm, wall_time),
            TimeSource::Upstream(_) => None,
        };
        WatermarkUpdate { watermark, wake_after }
    }

    /// Marks `input` as ended. The other input tasks take over its subscriptions and its timers.
    pub(super) fn end_input(&mut self, input: usize) {
        let ended = &mut self.inputs[input];
        (ended.has_ended, ended.alarm) = (true, MAX_TIMESTAMP);
        self.wake(|other| !other.has_ended);
        let Some(successor) = self.inputs.iter().position(|other| !other.has_ended) else { return };
        for subscription in self.subscriptions.iter_mut().filter(|subscription| subscription.input == input) {
            subscription.input = successor;
            subscription.time.origin.resubscribe(subscription.subscriber_index, self.inputs[successor].waker.clone());
        }
    }

    /// Records the watermark at which a keyed task next has work to do.
    pub(super) fn set_due(&mut self, keyed_task: usize, due: i64) {
        self.due_times[keyed_task] = due;
        self.wake(|input| due < input.alarm && !input.has_ended);
    }

    fn iter_origins(&self) -> impl Iterator<Item = &OriginTime> + Clone {
        self.subscriptions.iter().map(|subscription| &subscription.time)
    }

    /// The watermark and the activity of each origin, and of each input that follows upstream watermarks.
    fn iter_positions(&self) -> impl Iterator<Item = (i64, Activity)> + Clone {
        let followed = self.inputs.iter().filter_map(|input| match input.upstream? {
            Watermark { at, .. } if input.has_ended => Some((at, Activity::Ended)),
            Watermark { at, quiet } => Some((at, if quiet { Activity::Idle } else { Activity::Active })),
        });
        self.iter_origins().map(|origin| (origin.reached, origin.activity)).chain(followed)
    }

    /// The activity of the most active input.
    fn get_activity(&self) -> Activity {
        self.iter_positions().map(|(_, activity)| activity).min().unwrap_or(Activity::Ended)
    }

    fn get_min_arrival_time(&self) -> i64 {
        self.iter_origins().map(OriginTime::get_min_arrival_time).fold(MAX_TIMESTAMP, i64::min)
    }

    /// Advances the watermark to the minimum over the inputs that are not idle. If all are idle, advances it to their
    /// maximum, and from there at the rate of the wall clock.
    fn advance_event_time(&mut self, has_events: bool, source: TimeSource, wall_time: i64, now: Instant) {
        let positions = self.iter_positions();
        let slowest =
            positions.clone().filter(|&(_, activity)| activity < Activity::Idle).map(|(reached, _)| reached).min();
        let frontier =
            slowest.unwrap_or_else(|| positions.map(|(reached, _)| reached).fold(self.reached_before, i64::max));
        self.time = self.time.max(frontier);
        let (from, since) = match self.idle_base {
            Some(IdleBase { from, since }) if !has_events => (from.max(frontier), since),
            _ => {
                self.subscriptions.iter_mut().for_each(|subscription| subscription.time.reset_drift());
                (self.time, now)
            }
        };
        self.idle_base = Some(IdleBase { from, since });
        if let TimeSource::Timestamps(strategy) = source
            && from > MIN_TIMESTAMP
            && self.get_activity() > Activity::Active
            && let Some(drift) = self.iter_origins().filter_map(OriginTime::get_drift).min()
        {
            let drifted = from.saturating_add(drift.min(now.saturating_duration_since(since)).as_millis() as i64);
            self.time = self.time.max(drifted.min(wall_time.saturating_sub(to_millis(strategy.lag))));
        }
    }

    /// Schedules a turn for when an origin would become inactive or idle, or when the watermark, advancing with the
    /// wall clock, would reach `alarm`. Returns the delay of a timer that the caller must set.
    fn schedule_idle_check(
        &self,
        alarm: i64,
        strategy: WatermarkStrategy,
        wall_time: i64,
        now: Instant,
    ) -> Option<Duration> {
        let IdleBase { from, since } = self.idle_base?;
        let is_drifting = from > MIN_TIMESTAMP && self.get_activity() > Activity::Active;
        let alarm = alarm.min(self.time.saturating_add(to_millis(strategy.heartbeat)));
        let drift = is_drifting.then(|| Duration::from_millis(alarm.saturating_sub(from).max(0) as u64));
        let origin_delay = self.iter_origins().filter_map(|origin| origin.request_wake(drift)).min();
        let until_ceiling = Duration::from_millis(
            alarm.saturating_add(to_millis(strategy.lag)).saturating_sub(wall_time).max(0) as u64,
        );
        let own_delay =
            drift.map(|drift| drift.saturating_sub(now.saturating_duration_since(since)).max(until_ceiling));
        origin_delay.into_iter().chain(own_delay.filter(|delay| !delay.is_zero())).min()
    }

    /// Schedules a turn for when processing time can reach `alarm`.
    fn schedule_wall_clock_check(&self, alarm: i64, wall_time: i64) -> Option<Duration> {
        if alarm <= wall_time {
            self.iter_origins()
                .filter(|origin| origin.get_min_arrival_time() < alarm)
                .for_each(OriginTime::request_refresh);
        }
        (alarm > wall_time && alarm < MAX_TIMESTAMP).then(|| Duration::from_millis(alarm.abs_diff(wall_time)))
    }

    fn wake(&mut self, predicate: impl Fn(&Input) -> bool) {
        for input in self.inputs.iter_mut().filter(|input| predicate(input)) {
            input.alarm = MAX_TIMESTAMP;
            input.waker.wake_by_ref();
        }
    }
}
