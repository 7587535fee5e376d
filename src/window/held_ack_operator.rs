//! The window operator for a cluster. A dead worker loses its state, so each event's ack is held until its last window
//! closes, and the spout replays what was lost.
//!
//! An event that arrives after one of its windows has closed goes into a second set of windows, `immediate`, which fire
//! at once and emit extra results. No event is rejected as late: even a first attempt may be a retry by a broker or a
//! client, or may have been delayed by the acks that are held here.
//!
//! An event also goes there if its timestamp is so far ahead of the wall clock that the message timeout would expire
//! before its window closed.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use super::Aggregate;
use super::emit_mode::EmitMode;
use super::key::Key;
use super::keyed_operator::{BorrowedRecord, Operator};
use super::keyed_record::Payload;
use super::store::{SlidingStore, WindowAssigner};
use super::time::{MAX_TIMESTAMP, MIN_TIMESTAMP, Timestamp, to_millis};
use super::window_operator::WindowOperator;
use crate::storage::{Restored, Snapshot};
use crate::{Outcome, Output};

/// One set of windows. `Operator::open` is never called on it, so it retains no closed windows for revisions.
type Windows<K, T, A, M> = WindowOperator<K, T, A, SlidingStore<K, <A as Aggregate<T>>::State>, M>;

pub(super) struct HeldAckOperator<K, T, A: Aggregate<T>, M> {
    assigner: WindowAssigner,
    /// How far ahead of the wall clock an event's timestamp may be before holding its ack risks the message timeout.
    /// The cluster planner sets it, in `cluster/held_acks.rs`.
    timeout_slack: Arc<OnceLock<Duration>>,
    /// Cached upper bound on the timestamps whose acks can be held without a timeout.
    max_held_timestamp: i64,
    regular: Windows<K, T, A, M>,
    /// The windows for events whose acks cannot be held in `regular`, which fire without waiting for the watermark.
    /// They emit no early results, because their `end_turn` is never called.
    immediate: Windows<K, T, A, M>,
    /// Whether input is ending (`Output::is_ending`), so that only replays can arrive. All windows then fire at once.
    is_ending: bool,
}

impl<K: Key, T: Send + 'static, A: Aggregate<T>, M: EmitMode<T, A::State>> HeldAckOperator<K, T, A, M> {
    /// `create_windows` is called once for each of the two sets of windows.
    pub(super) fn new(
        assigner: WindowAssigner,
        timeout_slack: Arc<OnceLock<Duration>>,
        create_windows: impl Fn() -> Windows<K, T, A, M>,
    ) -> Self {
        let [regular, immediate] = [create_windows(), create_windows()].map(|windows| windows.with_held_acks(assigner));
        Self { assigner, timeout_slack, max_held_timestamp: MIN_TIMESTAMP, regular, immediate, is_ending: false }
    }

    /// Returns whether an event at `at` would time out, and fail its whole batch, before its window could close.
    fn is_too_early<U>(&mut self, at: i64, out: &Output<U>) -> bool {
        if at > self.max_held_timestamp {
            let wall = out.wall_clock().epoch_millis();
            self.max_held_timestamp =
                self.timeout_slack.get().map_or(MAX_TIMESTAMP, |&slack| wall.saturating_add(to_millis(slack)));
        }
        at > self.max_held_timestamp
    }
}

impl<K: Key, T: Send + 'static, A: Aggregate<T>, M: EmitMode<T, A::State>> Operator for HeldAckOperator<K, T, A, M> {
    type Key = K;
    type Event = T;
    type Partial = A::State;
    type Out = <Windows<K, T, A, M> as Operator>::Out;

    fn process_record(&mut self, record: BorrowedRecord<Self>, time: i64, out: &mut Output<Self::Out>) -> Outcome {
        let is_event = matches!(record.payload, Payload::Event(_));
        let fires_immediately =
            is_event && (self.assigner.get_end_after(record.at) <= time || self.is_too_early(record.at, out));
        let windows = if fires_immediately || self.is_ending { &mut self.immediate } else { &mut self.regular };
        windows.process_record(record, time, out)
    }

    fn get_due_time(&self) -> i64 {
        if self.immediate.entry_count() > 0 { MIN_TIMESTAMP } else { self.regular.get_due_time() }
    }

    fn fire(&mut self, time: i64, out: &mut Output<Self::Out>) -> Outcome<bool> {
        if !self.regular.fire(if self.is_ending { MAX_TIMESTAMP } else { time }, out)?
            || !self.immediate.fire(MAX_TIMESTAMP, out)?
        {
            return Ok(false);
        }
        self.immediate.store = SlidingStore::new(self.assigner);
        Ok(true)
    }

    fn end_turn(&mut self, out: &mut Output<Self::Out>) -> Outcome<bool> {
        self.is_ending = out.is_ending();
        if self.is_ending { Ok(self.regular.entry_count() > 0) } else { self.regular.end_turn(out) }
    }

    fn entry_count(&self) -> usize {
        self.regular.entry_count()
    }

    /// A cluster has no checkpoints.
    fn begin_save(&mut self, _: &mut Snapshot) -> Outcome {
        Ok(())
    }

    fn save_chunk(&mut self, _: &mut Snapshot) -> Outcome<bool> {
        Ok(true)
    }

    fn restore(&mut self, _: &Restored, _: i64) -> Outcome {
        Ok(())
    }
}

#[cfg(all(test, feature = "testing"))]
mod tests {
    use std::time::Duration;

    use crate::sink::{self, OutputHandle};
    use crate::testing::{Feed, TestJob, feed};
    use crate::window::Windowed;
    use crate::{Config, Spout, Topology};

    /// Builds a cluster-mode job that counts timestamps in windows of 200 ms that slide by 100 ms.
    fn start_job(holds_acks: bool) -> (Feed<i64>, TestJob, OutputHandle<Windowed<i64, u64>>) {
        let ((times, spout), (counts, collect)) = (feed(), sink::collect());
        let topology = Topology::with_mode("held".into(), true);
        let events = topology.spout("times", spout.reliable()).portable().event_time(|at| *at);
        let keyed = events.lag(Duration::ZERO).key_by(|at| at % 2).tasks(2);
        let windows = keyed.sliding(Duration::from_millis(200), Duration::from_millis(100));
        if holds_acks { windows } else { windows.ack_on_absorption() }.count().sink("counts", collect);
        let now = std::time::UNIX_EPOCH + Duration::from_secs(1_000);
        (times, TestJob::with(topology, 1, Config::default(), now).unwrap(), counts)
    }

    fn take_results(counts: &OutputHandle<Windowed<i64, u64>>) -> Vec<(i64, i64, u64)> {
        counts.take().iter().map(|count| (count.key, count.end, count.value)).collect()
    }

    #[test]
    fn event_is_pending_until_its_last_window_closes() {
        let (times, mut job, counts) = start_job(true);
        for (at, results, acked) in [(0, vec![], vec![]), (101, vec![(0, 100, 1)], vec![])] {
            times.send(at);
            job.run();
            assert_eq!((take_results(&counts), times.acked()), (results, acked));
        }
        job.advance(Duration::from_millis(150));
        assert_eq!((counts.take().len(), times.acked()), (2, vec![0]));
        job.drain().unwrap();
        assert_eq!((take_results(&counts), times.acked()), (vec![(1, 300, 1)], vec![0, 1]));
    }

    #[test]
    fn a_failed_result_is_replayed_into_extra_results() {
        let (times, mut job, counts) = start_job(true);
        job.fail_next("counts", 1);
        times.send(0);
        job.advance(Duration::from_secs(5));
        let mut results = take_results(&counts);
        results.sort_unstable();
        assert_eq!(results, [(0, 100, 1), (0, 200, 1), (0, 200, 1)]);
        assert_eq!(times.acked(), [0]);
    }

    #[test]
    fn ack_on_absorption_acks_immediately() {
        let (times, mut job, counts) = start_job(false);
        times.send(0);
        job.run();
        assert_eq!((take_results(&counts), times.acked()), (vec![], vec![0]));
        job.advance(Duration::from_secs(1));
        assert_eq!(take_results(&counts), [(0, 100, 1), (0, 200, 1)]);
    }
}
