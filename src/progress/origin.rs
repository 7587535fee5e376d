//! One source task's batches in flight, and the progress tokens that represent them.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::Waker;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use smallvec::SmallVec;

use super::fence::{Epoch, FenceRequest};
use crate::Watermark;
use crate::base::dataflow::Downstream;
use crate::sync::notifier::TaskNotifier;

/// The progress that an origin (a spout or window task) has reached once a batch and all earlier batches
/// have been delivered.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct ProgressMarks {
    /// The source's running time, less the time for which it had undelivered work. Idleness is measured on this clock.
    pub(crate) source_time: Duration,
    /// No later tuple has an arrival time below this. `i64::MAX` if the source records no arrival times.
    pub(crate) min_arrival_time: i64,
    /// The watermark that the spout itself has emitted, if it emits any.
    pub(crate) watermark: Option<Watermark>,
}

impl ProgressMarks {
    pub(crate) const INITIAL: Self = Self { source_time: Duration::ZERO, min_arrival_time: i64::MIN, watermark: None };
}

/// How far an origin has progressed: the end of the longest prefix of its batches that are all fully delivered.
#[derive(Clone, Copy, Debug)]
pub(crate) struct DeliveredPrefix {
    /// The sequence number of the first batch that is not fully delivered.
    pub(crate) next_sequence: u64,
    pub(crate) marks: ProgressMarks,
    /// Whether `marks.source_time` advances with no notification, so that a reader needs its own timer.
    pub(crate) is_free_running: bool,
    pub(crate) can_be_idle: bool,
    pub(crate) has_ended: bool,
}

impl DeliveredPrefix {
    pub(crate) const INITIAL: Self = Self {
        next_sequence: 0,
        marks: ProgressMarks::INITIAL,
        is_free_running: false,
        can_be_idle: true,
        has_ended: false,
    };
}

/// A task that issues progress tokens: a spout task or a window task.
#[derive(Debug)]
pub(crate) struct Origin {
    task_notifier: Arc<TaskNotifier>,
    state: Mutex<OriginState>,
    /// Whether `OriginState::fence_requests` is not empty. Written only under the lock.
    has_fence_requests: AtomicBool,
}

#[derive(Debug)]
struct OriginState {
    /// The sequence number of the front of `in_flight`.
    next_sequence: u64,
    in_flight: VecDeque<BatchInFlight>,
    delivered: ProgressMarks,
    /// The marks that apply once `in_flight` is empty.
    latest: ProgressMarks,
    /// Set while the task cannot publish marks, as during a blocking call. `latest.source_time` is as of this instant.
    free_running_since: Option<Instant>,
    /// The earliest source time at which a subscriber (a downstream reader of this progress) has asked to be woken.
    alarm: Option<Duration>,
    can_be_idle: bool,
    has_ended: bool,
    subscribers: Vec<Waker>,
    /// The current epoch of each queryable stage downstream.
    epochs: Vec<Arc<Epoch>>,
    /// Whether the task may have accepted items that it has not emitted, so that it must insert each fence itself.
    has_backlog: bool,
    fence_requests: Vec<FenceRequest>,
}

#[derive(Debug)]
struct BatchInFlight {
    marks: ProgressMarks,
    is_delivered: bool,
}

impl Origin {
    pub(crate) fn new(task_notifier: Arc<TaskNotifier>) -> Arc<Self> {
        let state = OriginState {
            next_sequence: 0,
            in_flight: VecDeque::new(),
            delivered: ProgressMarks::INITIAL,
            latest: ProgressMarks::INITIAL,
            free_running_since: None,
            alarm: None,
            can_be_idle: true,
            has_ended: false,
            subscribers: Vec::new(),
            epochs: Vec::new(),
            has_backlog: false,
            fence_requests: Vec::new(),
        };
        Arc::new(Self { task_notifier, state: Mutex::new(state), has_fence_requests: false.into() })
    }

    pub(crate) fn set_can_be_idle(&self, can_be_idle: bool) {
        self.state.lock().can_be_idle = can_be_idle;
    }

    /// Makes the source time follow the monotonic clock from `now` on, until the next [`publish`](Self::publish).
    pub(crate) fn start_free_running(&self, now: Instant) {
        let mut state = self.state.lock();
        let is_new = state.free_running_since.is_none();
        state.free_running_since.get_or_insert(now);
        state.latest.min_arrival_time = i64::MAX;
        // The task may not get a turn to fire the alarm, so wake the subscribers to set timers of their own.
        if is_new && state.in_flight.is_empty() && state.alarm.take().is_some() {
            state.wake_subscribers();
        }
    }

    /// Issues the token of a new batch, with `marks` or else with the latest marks.
    pub(crate) fn issue_token(
        self: &Arc<Self>,
        marks: Option<ProgressMarks>,
        arrival_time: Option<i64>,
        now: Instant,
    ) -> ProgressToken {
        let mut state = self.state.lock();
        if let Some(marks) = marks {
            (state.latest, state.free_running_since) = (marks, None);
        }
        let marks = state.get_latest_marks(now);
        let sequence = state.next_sequence + state.in_flight.len() as u64;
        state.in_flight.push_back(BatchInFlight { marks, is_delivered: false });
        let token = ProgressToken(Arc::new(BatchId {
            origin: self.clone(),
            sequence,
            source_time: marks.source_time,
            arrival_time,
            parts: None,
        }));
        if state.epochs.is_empty() { token } else { token.combine([token.clone()].into(), state.epochs[..].into()) }
    }

    /// Makes all tokens reference an epoch of `scope`. Returns `false` if they already do.
    pub(crate) fn add_scope(&self, scope: u64) -> bool {
        let epochs = &mut self.state.lock().epochs;
        let is_new = epochs.iter().all(|epoch| epoch.scope != scope);
        epochs.extend(is_new.then(|| Epoch::new(scope)));
        is_new
    }

    pub(crate) fn set_has_backlog(&self, has_backlog: bool) {
        self.state.lock().has_backlog = has_backlog;
    }

    /// Inserts a fence behind the items that the task has accepted, whether or not it has emitted them.
    pub(crate) fn request_fence(&self, request: FenceRequest) {
        let mut state = self.state.lock();
        if !state.has_backlog {
            drop(state);
            return self.insert_fence(request);
        }
        state.fence_requests.push(request);
        self.has_fence_requests.store(true, Relaxed);
        drop(state);
        self.task_notifier.notify();
    }

    /// Takes the requests that the task must pass to [`insert_fence`](Self::insert_fence).
    pub(crate) fn take_fence_requests(&self) -> Vec<FenceRequest> {
        if !self.has_fence_requests.load(Relaxed) {
            return Vec::new();
        }
        let mut state = self.state.lock();
        self.has_fence_requests.store(false, Relaxed);
        std::mem::take(&mut state.fence_requests)
    }

    /// Inserts a fence behind the batches whose tokens have been issued.
    pub(crate) fn insert_fence(&self, FenceRequest { scope, fence }: FenceRequest) {
        let mut state = self.state.lock();
        let current = state.epochs.iter_mut().find(|epoch| epoch.scope == scope);
        let _ended = current.map(|current| Epoch::end(current, fence.clone()));
        drop(state);
    }

    /// Sets the `marks` that apply once all issued batches are delivered. Returns the source time until the next alarm,
    /// if one is set.
    pub(crate) fn publish(&self, marks: ProgressMarks) -> Option<Duration> {
        let mut state = self.state.lock();
        let has_new_watermark = state.latest.watermark != marks.watermark;
        // The first marks always wake the subscribers, which cannot otherwise know whether arrival times are recorded.
        let is_first = state.latest.min_arrival_time == i64::MIN;
        (state.latest, state.free_running_since) = (marks, None);
        let is_alarm_due = state.alarm.take_if(|alarm| *alarm <= marks.source_time).is_some();
        if state.in_flight.is_empty() && (is_alarm_due || has_new_watermark || is_first) {
            state.wake_subscribers();
        }
        state.alarm.map(|alarm| alarm - marks.source_time)
    }

    /// Records that no further batch follows, and wakes the subscribers.
    pub(crate) fn end(&self) {
        let mut state = self.state.lock();
        state.has_ended = true;
        state.wake_subscribers();
    }

    /// Registers `waker` to be woken when the delivered prefix grows. Returns the index for `resubscribe`.
    pub(crate) fn subscribe(&self, waker: Waker) -> usize {
        let subscribers = &mut self.state.lock().subscribers;
        subscribers.push(waker);
        subscribers.len() - 1
    }

    pub(crate) fn resubscribe(&self, index: usize, waker: Waker) {
        self.state.lock().subscribers[index] = waker;
    }

    /// Asks the source task to publish its marks, and to wake the subscribers, once it reaches `source_time`.
    pub(crate) fn set_alarm(&self, source_time: Duration) {
        let mut state = self.state.lock();
        if state.alarm.is_none_or(|alarm| source_time < alarm) {
            state.alarm = Some(source_time);
            if state.free_running_since.is_none() {
                self.task_notifier.notify();
            }
        }
    }

    /// How many tokens have been issued.
    pub(crate) fn get_issued_count(&self) -> u64 {
        let state = self.state.lock();
        state.next_sequence + state.in_flight.len() as u64
    }

    pub(crate) fn get_delivered_prefix(&self, now: Instant) -> DeliveredPrefix {
        let state = self.state.lock();
        let is_caught_up = state.in_flight.is_empty();
        DeliveredPrefix {
            next_sequence: state.next_sequence,
            marks: if is_caught_up { state.get_latest_marks(now) } else { state.delivered },
            is_free_running: is_caught_up && state.free_running_since.is_some(),
            can_be_idle: state.can_be_idle,
            has_ended: is_caught_up && state.has_ended,
        }
    }

    fn mark_delivered(&self, sequence: u64) {
        let state = &mut *self.state.lock();
        let index = (sequence - state.next_sequence) as usize;
        state.in_flight[index].is_delivered = true;
        while let Some(batch) = state.in_flight.front().filter(|batch| batch.is_delivered) {
            state.delivered = batch.marks;
            state.in_flight.pop_front();
            state.next_sequence += 1;
        }
        if index == 0 {
            state.wake_subscribers();
        }
    }
}

impl OriginState {
    fn get_latest_marks(&self, now: Instant) -> ProgressMarks {
        let elapsed = self.free_running_since.map_or(Duration::ZERO, |since| now.saturating_duration_since(since));
        ProgressMarks { source_time: self.latest.source_time + elapsed, ..self.latest }
    }

    fn wake_subscribers(&self) {
        self.subscribers.iter().for_each(Waker::wake_by_ref);
    }
}

/// Marks one batch of an origin as in flight. The batch counts as delivered once the last clone is dropped.
#[derive(Clone, Debug)]
pub(crate) struct ProgressToken(Arc<BatchId>);

#[derive(Debug)]
pub(crate) struct BatchId {
    pub(crate) origin: Arc<Origin>,
    pub(crate) sequence: u64,
    pub(crate) source_time: Duration,
    /// When the batch's tuples reached the source, in epoch milliseconds, if the source records that.
    pub(crate) arrival_time: Option<i64>,
    /// `None` for an *issued* token, which is the one that represents its batch in the origin.
    parts: Option<TokenParts>,
}

/// What a token that was not issued keeps alive.
#[derive(Debug)]
struct TokenParts {
    /// The oldest issued token of each origin whose watermark it holds back.
    issued: SmallVec<[ProgressToken; 1]>,
    epochs: SmallVec<[Arc<Epoch>; 2]>,
}

impl ProgressToken {
    /// Returns a token for tuples that derive from both `first` and `second`. It holds back the watermark of each.
    ///
    /// Timestamps are attributed to the newer batch of one origin, so that they count only once both are delivered.
    pub(crate) fn join(first: Option<Self>, second: Option<Self>) -> Option<Self> {
        match (first, second) {
            (Some(first), Some(second)) => Some(first.join_with(second)),
            (first, second) => first.or(second),
        }
    }

    /// Like [`join`](Self::join), for two tokens that are present.
    pub(crate) fn join_with(self, other: Self) -> Self {
        let (left, right) = (&self, &other);
        let is_same_origin = Arc::ptr_eq(&left.origin, &right.origin);
        let is_same_batch = is_same_origin && left.sequence == right.sequence;
        if left == right || (is_same_batch && right.parts.is_none() && !left.get_issued_tokens().is_empty()) {
            return self;
        }
        let mut joined = [left.get_issued_tokens(), right.get_issued_tokens()].concat();
        joined.sort_by_key(|token| (Arc::as_ptr(&token.origin), token.sequence));
        joined.dedup_by_key(|token| Arc::as_ptr(&token.origin));
        let primary: &BatchId = if is_same_origin && right.sequence > left.sequence { right } else { left };
        let mut epochs = [left.get_epochs(), right.get_epochs()].concat();
        epochs.sort_by_key(Arc::as_ptr);
        epochs.dedup_by_key(|epoch| Arc::as_ptr(epoch));
        primary.combine(joined.into(), epochs.into())
    }

    /// If `token` delays queries, replaces it with one that holds back only what `downstream` waits for.
    #[inline]
    pub(crate) fn restrict(token: &mut Option<Self>, downstream: Downstream) {
        if let Some(current) = token.take_if(|token| !token.get_epochs().is_empty()) {
            *token = current.into_restricted(downstream);
        }
    }

    fn into_restricted(self, downstream: Downstream) -> Option<Self> {
        let issued = if downstream.needs_progress { self.get_issued_tokens() } else { &[] };
        let epochs = self.get_epochs().iter().filter(|epoch| epoch.scope & downstream.query_scopes != 0);
        if issued.len() == self.get_issued_tokens().len() && epochs.clone().count() == self.get_epochs().len() {
            return Some(self);
        }
        downstream.needs_tokens().then(|| self.combine(issued.into(), epochs.cloned().collect()))
    }

    /// Returns whether the token holds back all that `downstream` waits for. That of a retry may not, if its tuple
    /// failed on another branch.
    #[inline]
    pub(crate) fn covers(&self, downstream: Downstream) -> bool {
        let scopes = self.get_epochs().iter().fold(0, |scopes, epoch| scopes | epoch.scope);
        downstream.query_scopes & !scopes == 0 && !(downstream.needs_progress && self.get_issued_tokens().is_empty())
    }

    fn get_issued_tokens(&self) -> &[Self] {
        self.parts.as_ref().map_or(std::slice::from_ref(self), |parts| &parts.issued)
    }

    #[inline]
    fn get_epochs(&self) -> &[Arc<Epoch>] {
        self.parts.as_ref().map_or(&[], |parts| &parts.epochs)
    }
}

impl BatchId {
    /// Returns a token for this batch that keeps `issued` and `epochs` alive.
    fn combine(&self, issued: SmallVec<[ProgressToken; 1]>, epochs: SmallVec<[Arc<Epoch>; 2]>) -> ProgressToken {
        let parts = Some(TokenParts { issued, epochs });
        ProgressToken(Arc::new(Self { origin: self.origin.clone(), parts, ..*self }))
    }
}

impl std::ops::Deref for ProgressToken {
    type Target = BatchId;

    fn deref(&self) -> &BatchId {
        &self.0
    }
}

impl PartialEq for ProgressToken {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Drop for BatchId {
    fn drop(&mut self) {
        if self.parts.is_none() {
            self.origin.mark_delivered(self.sequence);
        }
    }
}
