//! The collector that a bolt emits into. It buffers one turn's output, and anchors each output to its input.

use std::fmt;
use std::hash::Hash;
use std::ops::Range;
use std::sync::Arc;
use std::time::{Instant, SystemTime};

use serde_json::Value;

use crate::ack::{AckToken, FailureHandler, Holds, Span, extend_path};
use crate::base::failure::{Finality, Panicked};
use crate::base::key_hash::key_hash;
use crate::base::ordering_key::to_ordering_key;
use crate::base::time::{Clock, earliest};
use crate::channel::batch::Batch;
use crate::dead_letter::{DeadLetterQueue, Kind, Record};
use crate::progress::ProgressToken;
use crate::{BoxError, Context, Held, Watermark};

/// Collects a bolt's output. No method blocks.
pub struct Output<T> {
    pub(crate) batch: Batch<T>,
    /// The number of tuples that downstream can accept.
    pub(crate) room: usize,
    /// The output count at which the bolt should suspend to keep the turn short, regardless of `room`.
    pub(crate) turn_limit: usize,
    pub(crate) suspended: bool,
    pub(crate) wake_at: Option<Instant>,
    pub(crate) is_input_ending: bool,
    /// Whether a checkpoint is waiting for held tuples.
    pub(crate) is_releasing_holds: bool,
    /// Whether `save` follows the next flush that does not suspend.
    pub(crate) is_save_pending: bool,
    /// Whether the next checkpoint should start without waiting for the interval.
    pub(crate) requests_checkpoint: bool,
    pub(crate) holds: Option<Arc<Holds>>,
    pub(crate) clock: Clock,
    /// The input that is being executed.
    anchor: Anchor,
    /// The slot of the current tuple, within the span of the anchor's token.
    pub(crate) slot: u16,
    /// The current tuple's path and output count, if the tracking task logs derived tuples. See `ack/history.rs`.
    pub(crate) part: Option<CurrentPart>,
    /// The progress token of this turn's input.
    pub(crate) progress: Option<ProgressToken>,
    /// Whether a retry point follows, which needs the key of each output.
    pub(crate) needs_keys: bool,
    /// Whether the stage applies its input to state.
    pub(crate) absorbs_input: bool,
    /// The *round* (checkpoint number within this run) that will include the bolt's current state changes.
    pub(crate) round: u64,
    /// Whether the bolt held a tuple in this turn, and in the previous turn with input. If either is set, the task's
    /// failure streak is reset only by `Held::ack`, not by a successful `execute`.
    has_held: [bool; 2],
    turn: Turn,
    failures: Arc<FailureHandler>,
    dead_letters: Arc<DeadLetterQueue>,
}

enum Anchor {
    /// No input tuple is being executed, as in `tick` or `flush`.
    None,
    Untracked,
    Tracked(AckToken),
}

/// What is logged about the tuple being executed, so that a retry can skip it or check its output count.
#[derive(Clone, Copy)]
pub(crate) struct CurrentPart {
    pub(crate) path: u64,
    pub(crate) output_count: u32,
    pub(crate) fans_out: bool,
    /// Whether the tuple left the stage's state unchanged.
    pub(crate) is_passed_through: bool,
}

/// The input that this turn has executed and not yet acked.
#[derive(Default)]
struct Turn {
    /// Each token, its range in `slots`, and whether some output has a token derived from it.
    tokens: Vec<(AckToken, Range<usize>, bool)>,
    slots: Vec<u16>,
    tuples: u64,
    untracked: u64,
}

impl<T> Output<T> {
    /// Emits `item`. In `execute` and `resume` it is anchored: the input is acked only after `item` is fully processed.
    #[inline]
    pub fn emit(&mut self, item: T) {
        self.batch.items.push(item);
    }

    /// Like [`emit`](Self::emit), for a [stateful](crate::Bolt::statefulness) bolt whose `item` is a result for `key`.
    ///
    /// The outputs of one key reach a sink in order, across retries and parallel stages, and a failing key does not
    /// block other keys. Plain `emit` keeps all of a task's outputs in one order, unless parallel stages follow.
    #[inline]
    pub fn emit_keyed<K: Hash + ?Sized>(&mut self, key: &K, item: T) {
        self.set_ordering_key(|| 0);
        self.emit(item);
        self.set_ordering_key(|| to_ordering_key(key_hash(key)));
    }

    /// Emits `item`, anchored to all of `inputs` instead of the current tuple. If it fails, they all fail.
    pub fn emit_anchored(&mut self, inputs: &Held, item: T) {
        self.end_run();
        self.batch.lineage.skip(self.batch.items.len());
        self.emit(item);
        self.batch.lineage.mark(self.batch.items.len(), 0);
        self.batch.lineage.close(inputs.anchor());
        self.progress = ProgressToken::join(self.progress.take(), inputs.progress.clone());
    }

    /// Keeps input pending until the returned handle is acked. In `execute` it holds the current tuple; in `flush`, all
    /// tuples of the turn.
    pub fn hold(&mut self) -> Held {
        let (tokens, tuples, untracked) = match &self.anchor {
            Anchor::Tracked(token) => ([token.derive_held(&[self.slot])].into(), 1, 0),
            Anchor::Untracked => (Default::default(), 1, 1),
            Anchor::None => {
                let Turn { tokens, slots, tuples, untracked } = &self.turn;
                let tokens = tokens.iter().map(|(token, at, _)| token.derive_held(&slots[at.clone()]));
                (tokens.collect(), *tuples, *untracked)
            }
        };
        let hold = self.holds.as_ref().filter(|_| tuples > 0).map(Holds::add);
        self.has_held[0] |= tuples > 0;
        let finality = if self.absorbs_input { Finality::Applied } else { Finality::Retryable };
        let (failures, progress) = (self.failures.clone(), self.progress.clone());
        Held { tokens, joint: Default::default(), tuples, untracked, failures, hold, progress, finality }
    }

    /// Returns the current tuple's attempt number, counted from 1 at the spout or retry point that sent it.
    pub fn attempt(&self) -> u32 {
        self.token().map_or(1, AckToken::attempt)
    }

    /// Returns whether downstream capacity or this turn's output limit is reached. Further output is buffered in
    /// memory.
    #[inline]
    pub fn is_full(&self) -> bool {
        self.batch.items.len() >= self.room.min(self.turn_limit)
    }

    /// Ends the turn while the bolt has more to emit. [`Bolt::resume`](crate::Bolt::resume) is called once downstream
    /// has capacity, and its outputs are anchored to the same input.
    ///
    /// Together with [`Output::is_full`], this bounds the memory of a large output and the turn length of a slow one.
    pub fn suspend(&mut self) {
        self.suspended = true;
    }

    /// Returns whether the spouts have ended or the job is draining. Only retries can still arrive, so a bolt that
    /// holds tuples to fill a batch should release them.
    ///
    /// It is also `true` temporarily, while a checkpoint waits for the tuples that this task holds.
    pub fn is_ending(&self) -> bool {
        self.is_input_ending || self.is_releasing_holds
    }

    /// Returns a recently cached reading of the monotonic clock. It is cheaper than `Instant::now`.
    pub fn now(&self) -> Instant {
        self.clock.now()
    }

    /// Returns the wall-clock time.
    pub fn wall_clock(&self) -> SystemTime {
        self.clock.get_system_time()
    }

    /// Schedules a turn, and so a `flush`, at `at`. Only the earliest of several requests is kept.
    pub fn wake_at(&mut self, at: Instant) {
        self.wake_at = earliest(self.wake_at, Some(at));
    }

    /// Emits `watermark` after all of this turn's output.
    pub fn watermark(&mut self, watermark: Watermark) {
        self.batch.tail.watermark = Some(watermark);
    }
}

/// Methods for built-in operators.
impl<T> Output<T> {
    /// Assigns the ordering key that `get_key` returns to each output of this turn that has none yet.
    #[inline]
    pub(crate) fn set_ordering_key(&mut self, get_key: impl FnOnce() -> u64) {
        if self.needs_keys {
            let keys = &mut self.batch.annotations.get_or_insert_default().keys;
            if keys.len() < self.batch.items.len() {
                keys.resize(self.batch.items.len(), get_key());
            }
        }
    }

    /// Records that the current tuple has not changed the stage's state, so that a retry must not skip it.
    #[inline]
    pub(crate) fn pass_through(&mut self) {
        if let Some(part) = &mut self.part {
            part.is_passed_through = true;
        }
    }

    /// Dead-letters the current tuple. On redelivery, the stage's task that owns `key_hash` receives `data`.
    #[cold]
    pub(crate) fn reject(&mut self, kind: Kind, reason: String, key_hash: u64, data: Value) {
        let mut record = Record::new(&self.failures.metrics.stage, kind, reason.clone()).with_data(data);
        record.redelivery.key_hash = Some(key_hash);
        if self.dead_letters.submit(record, self.round, &self.failures.metrics) {
            return;
        }
        let failure = self.failures.create_failure(1, crate::permanent(reason)).escalate(Finality::Applied);
        match self.token().filter(|token| token.has_event_log(|event_log| event_log.mode.accepts_rejections)) {
            Some(token) => token.fail(Some(Span::of(self.slot)), &failure),
            None => self.failures.metrics.record_loss(1, &failure),
        }
    }

    /// Returns whether a failure of the current tuple would be retried or reported to its sender.
    pub(crate) fn is_tracked(&self) -> bool {
        self.token().is_some()
    }
}

/// Methods for the bolt task.
impl<T> Output<T> {
    pub(crate) fn new(cx: &Context, clock: Clock) -> Self {
        Self {
            batch: Batch::default(),
            room: 0,
            turn_limit: usize::MAX,
            suspended: false,
            wake_at: None,
            is_input_ending: false,
            is_releasing_holds: false,
            is_save_pending: false,
            requests_checkpoint: false,
            holds: None,
            clock,
            anchor: Anchor::None,
            slot: 0,
            part: None,
            progress: None,
            needs_keys: false,
            absorbs_input: false,
            round: 1,
            has_held: [false; 2],
            turn: Turn::default(),
            failures: cx.failures.clone(),
            dead_letters: cx.control.dead_letters.clone(),
        }
    }

    pub(crate) fn token(&self) -> Option<&AckToken> {
        if let Anchor::Tracked(token) = &self.anchor { Some(token) } else { None }
    }

    /// Returns the ack token of the last tracked input that completed in this turn.
    pub(crate) fn get_last_token(&self) -> Option<&AckToken> {
        self.turn.tokens.last().map(|(token, ..)| token)
    }

    /// Begins a run of input tuples that share one ack token.
    pub(crate) fn begin(&mut self, token: Option<AckToken>) {
        if token.is_some() {
            self.batch.lineage.skip(self.batch.items.len());
        }
        self.anchor = token.map_or(Anchor::Untracked, Anchor::Tracked);
    }

    /// Anchors the outputs since the last call to the current tuple. Use it only while `part` is `None`.
    #[inline]
    pub(crate) fn mark(&mut self) {
        self.batch.lineage.mark(self.batch.items.len(), self.slot);
    }

    /// Like [`mark`](Self::mark), for any tracked tuple. If `part` is set, each output also gets a path, which
    /// identifies it in a retry.
    #[inline]
    pub(crate) fn mark_with_paths(&mut self) {
        let Some(part) = &mut self.part else { return self.mark() };
        while self.batch.lineage.len() < self.batch.items.len() {
            let path = if part.fans_out { extend_path(part.path, part.output_count.into()) } else { part.path };
            self.batch.lineage.push(self.slot, path);
            part.output_count = part.output_count.wrapping_add(1);
        }
    }

    /// Discards the outputs of the current tracked tuple that are not anchored to it yet.
    pub(crate) fn discard_unmarked(&mut self) {
        let len = self.batch.lineage.len();
        self.batch.items.truncate(len);
        self.batch.annotations.iter_mut().for_each(|annotations| annotations.keys.truncate(len));
    }

    /// Records that the bolt has executed a tuple successfully.
    #[inline]
    pub(crate) fn record_success(&self) {
        if self.has_held == [false; 2] {
            self.failures.streak.record_success();
        }
    }

    /// Fails the current tuple.
    #[cold]
    pub(crate) fn fail(&mut self, error: BoxError, finality: Finality) {
        let failure = self.failures.create_failure(1, error).escalate(finality);
        self.failures.streak.record_failure(&failure, |visit| {
            self.token()
                .into_iter()
                .for_each(|token| token.visit_tuples(Some(Span::of(self.slot)), &self.failures.metrics.stage, visit));
        });
        match self.token() {
            Some(token) => token.fail_with_progress(Some(Span::of(self.slot)), &failure, self.progress.as_ref()),
            None => self.failures.handle_unretried(1, &failure),
        }
    }

    /// Fails the tuple that the bolt panicked on, if it derives from exactly one tracked tuple.
    pub(crate) fn fail_on_panic(&mut self, panic: Panicked) {
        if self.token().is_some_and(|token| !token.is_joint()) {
            self.fail(panic.into(), Finality::Retryable);
        }
    }

    /// Ends the run of `tuples` inputs that [`Output::begin`] started. If those inputs are tracked, their slots are the
    /// first `tuples` entries of `slots`.
    pub(crate) fn end(&mut self, tuples: usize, slots: &[u16]) {
        let has_descendants = self.end_run();
        self.part = None;
        self.turn.tuples += tuples as u64;
        match std::mem::replace(&mut self.anchor, Anchor::None) {
            Anchor::Tracked(token) => {
                let first = self.turn.slots.len();
                self.turn.slots.extend_from_slice(&slots[..tuples]);
                self.turn.tokens.push((token, first..first + tuples, has_descendants));
            }
            _ => self.turn.untracked += tuples as u64,
        }
    }

    fn end_run(&mut self) -> bool {
        if !self.is_tracked() {
            return false;
        }
        self.mark_with_paths();
        let Anchor::Tracked(token) = &self.anchor else { return false };
        self.batch.lineage.inherit(Some(token))
    }

    /// Acks the turn's input. Must be called before the turn's output is sent.
    pub(crate) fn release(&mut self) {
        if self.turn.tuples > 0 {
            self.has_held = [false, self.has_held[0]];
        }
        (self.turn.tuples, self.turn.untracked) = (0, 0);
        self.turn.slots.clear();
        for (token, _, has_descendants) in self.turn.tokens.drain(..) {
            if has_descendants { token.release_silently() } else { token.release() }
        }
    }
}

impl<T> fmt::Debug for Output<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Output").field("stage", &self.failures.metrics.stage).finish_non_exhaustive()
    }
}
