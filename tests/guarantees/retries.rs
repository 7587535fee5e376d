//! A retry is not applied twice, and never overwrites a newer result.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use parking_lot::Mutex;
use spoutline::testing::feed;
use spoutline::window::{KeyState, Process};
use spoutline::{
    Bolt, Config, Emitter, ErrorKind, Held, Next, Outcome, Output, RetryPolicy, Spout, Statefulness, Stream, Topology,
    sink, spout,
};

use crate::support::*;

fn count_by_parity(numbers: Stream<u64>) -> Stream<(u64, u64)> {
    numbers.key_by(|n| n % 2).map_with_state(Duration::MAX, |count: &mut u64, n| {
        *count += 1;
        (n % 2, *count)
    })
}

#[test]
fn running_count_survives_sink_outage() {
    for outage in [2 * SECOND, 15 * SECOND, 5 * MINUTE] {
        let store = FlakySink::new();
        let topology = Topology::new("test");
        count_by_parity(topology.spout("numbers", spout::iter((0..100).map(|n| n * 2)).reliable()))
            .sink("store", store.clone());
        store.set_down(true);
        let mut job = start_job(topology, 0);
        job.advance(outage);
        assert!(!job.report().is_healthy());
        store.set_down(false);
        assert!(job.drain().unwrap().is_healthy());
        assert_eq!(store.get_stored(), Vec::from_iter((1..=100).map(|count| (0, count))));
    }
}

#[test]
fn outputs_of_a_key_stay_in_order_through_retries_and_parallel_stages() {
    for (seed, task_count) in (0..10).zip([1, 3].into_iter().cycle()) {
        let (counts, collect) = sink::collect();
        let topology = Topology::new("test");
        let checked = count_by_parity(topology.spout("numbers", spout::iter(0..400)))
            .tasks(task_count)
            .try_map(fail_once(|(_, count): (u64, u64)| count % 7 == 0));
        checked.sink("counts", collect);
        start_job(topology, seed).drain().unwrap();
        let counts = counts.take();
        for key in 0..2 {
            assert_eq!(
                Vec::from_iter(counts.iter().filter(|row| row.0 == key).map(|row| row.1)),
                Vec::from_iter(1..=200)
            );
        }
    }
}

/// Hands each tuple to the test, with the handle that settles it.
struct AsyncSink(Arc<Mutex<Vec<(u64, Held)>>>);

impl Bolt<(u64, u64)> for AsyncSink {
    type Out = ();

    fn execute(&mut self, (_, count): (u64, u64), out: &mut Output<()>) -> Outcome {
        self.0.lock().push((count, out.hold()));
        Ok(())
    }
}

#[test]
fn newer_outputs_are_repeated_after_an_older_one_that_failed_late() {
    let ((numbers, spout), held) = (feed(), Arc::<Mutex<Vec<_>>>::default());
    let topology = Topology::new("test");
    count_by_parity(topology.spout("numbers", spout)).sink("store", AsyncSink(held.clone()));
    let mut job = start_job(topology, 0);
    (0..3).for_each(|_| _ = numbers.send(0));
    job.run();
    let mut written = Vec::new();
    for round in 0..4 {
        for (count, tuple) in held.lock().drain(..) {
            if (round, count) == (0, 1) { tuple.fail("timeout") } else { (written.push(count), tuple.ack()).1 }
        }
        job.advance(SECOND);
    }
    assert_eq!((written, sort(numbers.acked())), (vec![2, 3, 1, 2, 3], vec![0, 1, 2]));
}

#[test]
fn window_counts_once_when_the_other_branch_of_a_tee_fails() {
    for has_copies in [true, false] {
        let ((events, spout), (rows, collect), store) = (feed(), sink::collect(), FlakySink::new());
        let topology = Topology::new("test");
        let stream =
            if has_copies { topology.spout("events", spout.reliable()) } else { topology.spout("events", spout) };
        let (to_count, to_store) = stream.tee();
        count_per_second(to_count).sink("rows", collect);
        to_store.sink("store", store.clone());
        store.set_down(true);
        let mut job = start_job(topology, 0);
        (0..100).for_each(|n| _ = events.send(START + n));
        job.advance(millis(500));
        store.set_down(false);
        job.advance(5 * SECOND);
        job.drain().unwrap();
        assert_eq!((sum_last_results(&rows.take()), store.get_stored().len(), events.acked().len()), (100, 100, 100));
    }
}

#[test]
fn message_timeout_does_not_replay_a_tuple_behind_a_blocked_sink() {
    let gate = GatedSink::default();
    let topology = Topology::new("test");
    topology.spout("numbers", spout::iter(0..3_000).reliable()).sink("store", gate.clone());
    gate.set_closed(true);
    let mut job = start_job(topology, 0);
    job.advance(33 * SECOND);
    assert!(job.report().problems()[0].contains("message timeout"));
    gate.set_closed(false);
    assert!(job.drain().unwrap().is_healthy());
    assert_eq!(gate.received.load(SeqCst), 3_000);
}

#[test]
fn only_the_failed_part_of_a_flat_map_takes_effect_again() {
    let (rows, collect) = sink::collect();
    let topology = Topology::new("test");
    let parts = topology.spout("batches", spout::iter(0..100i64).reliable()).flat_map(|n| n * 10..n * 10 + 10);
    count_per_second(parts.shuffle().tasks(2).try_map(fail_once(|at: i64| at % 4 == 0))).sink("rows", collect);
    start_job(topology, 0).drain().unwrap();
    assert_eq!(sum_last_results(&rows.take()), 1_000);
}

#[test]
fn flat_map_that_changes_its_output_needs_a_retry_point() {
    for has_retry_point in [false, true] {
        let ((rows, collect), mut part_count) = (sink::collect(), 2);
        let topology = Topology::new("test");
        let parts = topology.spout("batch", spout::iter([0]).reliable()).flat_map(move |_| {
            part_count += 1;
            0..part_count
        });
        let parts = if has_retry_point { parts.retry(RetryPolicy::default()) } else { parts };
        count_per_second(parts.try_map(fail_once(|at: i64| at == 1))).sink("rows", collect);
        let mut job = start_job(topology, 0);
        job.advance(SECOND);
        match job.drain() {
            Ok(_) => assert_eq!((has_retry_point, sum_last_results(&rows.take())), (true, 3)),
            Err(error) => {
                assert_eq!(
                    (has_retry_point, error.kind(), sum_last_results(&rows.take())),
                    (false, ErrorKind::Lost, 2)
                );
                assert!(error.to_string().contains("emitted 4 tuple(s) for a retry and 3 before"), "{error}");
            }
        }
    }
}

struct RunningTotal(u64);

impl Bolt<u64> for RunningTotal {
    type Out = u64;

    fn statefulness(&self) -> Statefulness<u64> {
        Statefulness::stateful()
    }

    fn execute(&mut self, amount: u64, out: &mut Output<u64>) -> Outcome {
        self.0 += amount;
        out.emit(self.0);
        Ok(())
    }
}

#[test]
fn bolt_that_declares_state_sees_each_tuple_once() {
    let (totals, copies) = (FlakySink::new(), FlakySink::new());
    let topology = Topology::new("test");
    let (to_total, to_copy) = topology.spout("ones", spout::iter([1; 100]).reliable()).tee();
    to_total.bolt("total", RunningTotal(0)).sink("totals", totals.clone());
    to_copy.sink("copies", copies.clone());
    let mut job = start_job(topology, 0);
    for is_down in [true, false] {
        totals.set_down(is_down);
        job.advance(SECOND);
        copies.set_down(is_down);
        job.advance(5 * SECOND);
    }
    job.drain().unwrap();
    assert_eq!(totals.get_stored(), Vec::from_iter(1..=100));
}

/// Counts, emits, and then fails the first attempt at every third event.
#[derive(Clone)]
struct CountThenFail;

impl Process<(), u64> for CountThenFail {
    type State = Vec<u64>;
    type Out = usize;

    fn event(&mut self, n: u64, key: &mut KeyState<(), Vec<u64>>, out: &mut Output<usize>) -> Outcome {
        key.state.push(n);
        out.emit(key.state.len());
        if n.is_multiple_of(3) && out.attempt() == 1 { Err("first attempt".into()) } else { Ok(()) }
    }
}

#[test]
fn error_in_process_undoes_its_changes_before_the_retry() {
    let (counts, collect) = sink::collect();
    let topology = Topology::new("test");
    topology
        .spout("numbers", spout::iter(0..100).reliable())
        .processing_time()
        .process(CountThenFail)
        .sink("counts", collect);
    let mut job = start_job(topology, 0);
    job.advance(SECOND);
    job.drain().unwrap();
    assert_eq!(counts.take(), Vec::from_iter(1..=100));
}

#[test]
fn dedup_drops_duplicates_that_an_earlier_stage_had_failed() {
    let ((ids, spout), (unique, collect), lookup) = (feed(), sink::collect(), FlakySink::new());
    let topology = Topology::new("test");
    let stage = lookup.clone();
    let checked = topology.spout("ids", spout.reliable()).try_map(move |id: u64| stage.store(id).map(|()| id));
    checked.key_by(|id| *id).dedup(MINUTE).sink("unique", collect);
    lookup.set_down(true);
    let mut job = start_job(topology, 0);
    (0..200).for_each(|n| _ = ids.send(n % 100));
    job.advance(millis(300));
    lookup.set_down(false);
    job.drain().unwrap();
    assert_eq!(sort(unique.take()), Vec::from_iter(0..100));
}

#[test]
fn duplicate_waits_for_the_first_occurrence_and_passes_if_that_fails() {
    let ((events, spout), store) = (feed(), FlakySink::new());
    let topology = Topology::new("test");
    topology.spout("events", spout).key_by(|&(id, _): &(u8, &str)| id).dedup(60 * MINUTE).sink("store", store.clone());
    store.reject_if(|&(_, text)| text == "bad");
    let mut job = start_job(topology, 0);
    job.fail_next("store", 1);
    [(1, "slow"), (1, "duplicate"), (0, "good"), (2, "bad"), (2, "mended"), (3, "bad")]
        .into_iter()
        .for_each(|event| _ = events.send(event));
    job.run();
    assert_eq!(events.acked(), [2]);
    job.advance(MINUTE);
    [(3, "resent"), (3, "duplicate")].into_iter().for_each(|event| _ = events.send(event));
    job.drain().unwrap();
    assert_eq!(sort(store.get_stored()), [(0, "good"), (1, "slow"), (2, "mended"), (3, "resent")]);
    let failed = events.failed().into_iter().map(|(id, failure)| (id, failure.has_changed_state()));
    assert_eq!(sort(failed.collect()), [(3, false), (5, false)]);
}

/// Forwards only what it must.
struct Wrapper<S>(S);

impl<S: Spout> Spout for Wrapper<S> {
    type Item = S::Item;

    fn next(&mut self, out: &mut Emitter<S::Item>) -> Outcome<Next> {
        self.0.next(out)
    }
}

#[test]
fn spout_that_wraps_a_reliable_one_has_its_retries() {
    let (numbers, collect) = sink::collect();
    let topology = Topology::new("test");
    let wrapped = topology.spout("numbers", Wrapper(spout::iter(0..10).reliable()));
    wrapped.try_map(fail_once(|n: u64| n == 3)).sink("numbers-out", collect);
    topology.start(Config::default()).unwrap().join().unwrap();
    assert_eq!(sort(numbers.take()), Vec::from_iter(0..10));
}

#[test]
fn retry_point_delivers_every_part_of_a_row() {
    let (parts, collect) = sink::collect();
    let topology = Topology::new("test");
    let row_parts = count_per_second(topology.spout("events", spout::iter([0]))).flat_map(|_| 0..3u64);
    row_parts.retry(RetryPolicy::default()).try_map(fail_once(|part: u64| part == 0)).sink("parts", collect);
    start_job(topology, 0).drain().unwrap();
    assert_eq!(parts.take(), [0, 1, 2]);
}

#[test]
fn sender_is_not_asked_to_resend_what_a_window_has_counted() {
    let ((events, spout), store) = (feed(), FlakySink::new());
    let topology = Topology::new("test");
    let (to_count, to_store) = topology.spout("events", spout).tee();
    count_per_second(to_count).sink("rows", FlakySink::new());
    to_store.sink("store", store.clone());
    store.set_down(true);
    let mut job = start_job(topology, 0);
    events.send(START);
    job.advance(MINUTE);
    assert!(events.failed()[0].1.has_changed_state());
}

#[test]
fn copies_from_two_tees_in_series_are_each_counted_once() {
    let (rows, collect) = sink::collect();
    let topology = Topology::new("test");
    let (left, right) = topology.spout("events", spout::iter(0..100).reliable()).tee();
    let (left, right) = left.merge(right.try_map(fail_once(|_: i64| true))).tee();
    count_per_second(left.merge(right)).sink("rows", collect);
    let mut job = start_job(topology, 0);
    job.advance(MINUTE);
    job.drain().unwrap();
    assert_eq!(sum_last_results(&rows.take()), 400);
}

#[test]
fn rows_of_two_merged_windows_do_not_supersede_each_other() {
    let store = FlakySink::new();
    let topology = Topology::new("test");
    let few = count_per_second(topology.spout("few", spout::iter(0..3)));
    let many = count_per_second(topology.spout("many", spout::iter(0..50)));
    few.merge(many).retry(RetryPolicy::default()).sink("store", store.clone());
    store.set_down(true);
    let mut job = start_job(topology, 0);
    job.advance(SECOND);
    store.set_down(false);
    job.drain().unwrap();
    assert_eq!(sort(store.get_stored().iter().map(|row| row.value).collect()), [3, 50]);
}

#[test]
fn attempts_for_one_failing_key_grow_linearly_with_its_outputs() {
    let topology = Topology::new("test");
    let counts = count_by_parity(topology.spout("numbers", spout::iter((0..4_000).map(|n| n * 2))));
    let checked = counts.try_map(fail_once(|(_, count): (u64, u64)| count % 10 == 0)).named("check");
    checked.sink("counts", sink::discard());
    let report = start_job(topology, 0).drain().unwrap();
    assert_eq!(report.stage("counts").unwrap().received, 4_000);
    let attempt_count = report.stage("check").unwrap().received;
    assert!(attempt_count < 20_000, "{attempt_count} attempts");
}
