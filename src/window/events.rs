//! [`Events`], the first builder step of every operator: a stream with a timestamp and a key, and their settings.

use std::time::Duration;

use super::key::{ByRef, ByValue, Global, Key, UseKeyByRefIfBorrowed};
use super::time::{EventTime, ProcessingTime, Timestamp, WatermarkStrategy};
use crate::Stream;

/// A stream whose events have a timestamp and a key: the input of a window or of keyed state.
///
/// Create it with [`Stream::event_time`], [`Stream::key_by`] or [`Stream::processing_time`]. Without `event_time` it
/// uses processing time, and without a key all events are in one group.
#[must_use = "choose a window, such as `tumbling`, or keyed state"]
pub struct Events<T, C = ProcessingTime, K = Global> {
    pub(super) inputs: Vec<Stream<T>>,
    pub(super) clock: C,
    pub(super) key: K,
    pub(super) strategy: WatermarkStrategy,
    pub(super) stages: StageOptions,
}

/// The settings for an operator's stages.
#[derive(Clone)]
pub(super) struct StageOptions {
    pub(super) name: Option<String>,
    pub(super) tasks: usize,
    pub(super) blocking: bool,
    pub(super) max_entries: usize,
    pub(super) accepts_loss: bool,
}

/// # Windows and keyed state
///
/// These methods return an [`Events`] builder. A grouping that precedes them has no effect.
impl<T: Send + 'static, P> Stream<T, P> {
    /// Uses processing time: each event's timestamp is its arrival time on the wall clock. Sets no key.
    pub fn processing_time(self) -> Events<T> {
        let (tasks, blocking) = (self.next_tasks(), self.is_blocking());
        let strategy = WatermarkStrategy { reads_progress: !self.is_for_cluster(), ..WatermarkStrategy::default() };
        Events {
            inputs: self.unmerge(),
            clock: ProcessingTime,
            key: Global,
            strategy,
            stages: StageOptions { name: None, tasks, blocking, max_entries: 100_000_000, accepts_loss: false },
        }
    }

    /// See [`Events::event_time`].
    pub fn event_time<S: Timestamp, F>(self, time: F) -> Events<T, EventTime<F>>
    where
        F: Fn(&T) -> S + Clone + Send + 'static,
    {
        self.processing_time().event_time(time)
    }

    /// See [`Events::key_by`]. To only route tuples by key, use [`by_key`](Self::by_key).
    #[allow(non_camel_case_types, reason = "the compiler prints the parameter's name in its error")]
    pub fn key_by<K, F, use_key_by_ref_for_a_borrowed_key>(self, key: F) -> Events<T, ProcessingTime, ByValue<F>>
    where
        K: Key + UseKeyByRefIfBorrowed<use_key_by_ref_for_a_borrowed_key>, // For a `&str` or another reference, call `key_by_ref`.
        F: Fn(&T) -> K + Clone + Send + Sync + 'static,
    {
        self.processing_time().with_key(ByValue(key))
    }

    /// See [`Events::key_by_ref`].
    pub fn key_by_ref<K: ToOwned<Owned: Key> + ?Sized, F>(self, key: F) -> Events<T, ProcessingTime, ByRef<F>>
    where
        F: Fn(&T) -> &K + Clone + Send + Sync + 'static,
    {
        self.processing_time().key_by_ref(key)
    }
}

impl<T, K> Events<T, ProcessingTime, K> {
    /// Uses event time: `time` extracts each event's timestamp.
    pub fn event_time<S: Timestamp, F>(self, time: F) -> Events<T, EventTime<F>, K>
    where
        F: Fn(&T) -> S + Clone + Send + 'static,
    {
        let Self { inputs, key, strategy, stages, .. } = self;
        Events { inputs, clock: EventTime(time), key, strategy, stages }
    }
}

impl<T, C> Events<T, C> {
    /// Gives each key its own windows and state. A key is owned: for a `&str`, use [`key_by_ref`](Self::key_by_ref).
    #[allow(non_camel_case_types, reason = "the compiler prints the parameter's name in its error")]
    pub fn key_by<K, F, use_key_by_ref_for_a_borrowed_key>(self, key: F) -> Events<T, C, ByValue<F>>
    where
        K: Key + UseKeyByRefIfBorrowed<use_key_by_ref_for_a_borrowed_key>, // For a `&str` or another reference, call `key_by_ref`.
        F: Fn(&T) -> K + Clone + Send + Sync + 'static,
    {
        self.with_key(ByValue(key))
    }

    /// Like [`key_by`](Self::key_by), for a key that is a field of the event, as in `|order| &order.customer`. The key
    /// is cloned only when necessary. A `&str` gives keys of `String`.
    pub fn key_by_ref<K: ToOwned<Owned: Key> + ?Sized, F>(self, key: F) -> Events<T, C, ByRef<F>>
    where
        F: Fn(&T) -> &K + Clone + Send + Sync + 'static,
    {
        self.with_key(ByRef(key))
    }

    fn with_key<K>(self, key: K) -> Events<T, C, K> {
        let Self { inputs, clock, strategy, stages, .. } = self;
        Events { inputs, clock, key, strategy, stages }
    }
}

/// # Event time
impl<T, F, K> Events<T, EventTime<F>, K> {
    /// The maximum out-of-orderness: the watermark stays `lag` behind the highest timestamp. Default: 1 s.
    pub fn lag(mut self, lag: Duration) -> Self {
        self.strategy.lag = lag;
        self
    }

    /// The idle timeout: a live source that emits no event for `wait` is marked idle. Default: 1 s.
    ///
    /// An idle source does not hold back the watermark. Once no source has emitted an event for `wait`, the watermark
    /// advances at the rate of the wall clock. Without this call, that advance starts after the lag, clamped to between
    /// 50 ms and 1 s. `Duration::MAX` disables both idleness and the advance. The timeout does not run while a source
    /// has undelivered tuples, and a file or a plain iterator is never idle.
    pub fn quiet_after(mut self, wait: Duration) -> Self {
        self.strategy.quiet_after = Some(wait);
        self
    }

    /// How far ahead of the wall clock a timestamp may be. Default: 10 minutes.
    ///
    /// An event beyond that limit is counted and does not advance the watermark. A window rejects it like a late event.
    /// Keyed state replaces its timestamp with the current time.
    pub fn absurd_after(mut self, ahead: Duration) -> Self {
        self.strategy.absurd_after = ahead;
        self
    }

    /// Uses the watermarks that arrive with the stream, instead of generating them from timestamps. Default: no.
    ///
    /// They come from an earlier window or keyed stage, from [`watermarks`](Events::watermarks), or from a bolt's
    /// [`Output::watermark`](crate::Output::watermark). If none arrives, no window closes until input ends. So on a
    /// cluster, where held acks could block that input, a window with this setting must call
    /// [`ack_on_absorption`](super::Windows::ack_on_absorption).
    pub fn follow_watermarks(mut self) -> Self {
        self.strategy.follows_upstream = true;
        self
    }
}

/// # Stages
impl<T, C, K> Events<T, C, K> {
    /// Partitions the keys among `tasks` tasks, from 1 to 1,024. Default: 1, or the preceding [`Stream::tasks`].
    pub fn tasks(mut self, tasks: usize) -> Self {
        self.stages.tasks = tasks;
        self
    }

    /// Names the stage that holds the state `name`, and the stage before it, which assigns timestamps, `NAME-in`.
    /// Default: `window-1`, `process-1` and so on.
    ///
    /// A checkpoint identifies state by these names.
    pub fn named(mut self, name: &str) -> Self {
        self.stages.name = Some(name.into());
        self
    }

    /// The maximum number of state entries in a task: keys or, in tumbling and sliding windows, pairs of key and pane
    /// (the interval between two consecutive window boundaries). Exceeding it fails the job.
    ///
    /// Default: 100 million. At most 4 billion.
    pub fn max_entries(mut self, entries: usize) -> Self {
        self.stages.max_entries = entries.min(4_000_000_000);
        self
    }

    /// Allows keyed state on a cluster, where a dead worker's keys lose their state: values return to their default,
    /// timers are lost, and duplicates pass. Default: such a topology is rejected.
    ///
    /// Windows have [`ack_on_absorption`](super::Windows::ack_on_absorption) instead.
    pub fn accept_state_loss(mut self) -> Self {
        self.stages.accepts_loss = true;
        self
    }
}

opaque_debug!(Events<T, C, K>);
