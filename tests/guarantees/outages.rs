//! An outage delays output and loses none, and a bad item is not an outage.

use spoutline::testing::feed;
use spoutline::{
    Bolt, Config, ErrorKind, JobState, Outcome, Output, RetryPolicy, Spout, Topology, permanent, sink, spout, transient,
};

use crate::support::*;

#[test]
fn outage_backs_off_is_unhealthy_and_loses_nothing() {
    let store = FlakySink::new();
    let topology = Topology::new("test");
    topology.spout("numbers", spout::iter(0..50_000).reliable()).sink("store", store.clone());
    store.set_down(true);
    let mut job = start_job(topology, 0);
    job.advance(10 * MINUTE);
    let report = job.report();
    assert!(report.problems()[0].contains("outage: stage `store`: the store is down"), "{:?}", report.problems());
    assert!(store.get_attempt_count() < 2_000, "{} attempts", store.get_attempt_count());
    store.set_down(false);
    job.advance(3 * SECOND);
    assert_eq!(sort(store.get_stored()), Vec::from_iter(0..50_000));
    assert!(job.drain().unwrap().is_healthy());
}

#[test]
fn outage_timeout_stops_the_job_and_the_next_start_repeats_the_output() {
    let (state_dir, store) = (tempfile::tempdir().unwrap(), FlakySink::new());
    for is_down in [true, false] {
        let topology = Topology::new("test");
        count_per_second(topology.spout("file", spout::iter(0..10_000))).sink("store", store.clone());
        store.set_down(is_down);
        let mut job = start_durable_job(topology, state_dir.path());
        job.advance(14 * MINUTE);
        assert_eq!(job.report().state == JobState::Running, is_down);
        job.advance(2 * MINUTE);
        assert_eq!(job.drain().is_err_and(|error| error.to_string().contains("outage_timeout")), is_down);
    }
    assert_eq!(sum_last_results(&store.get_stored()), 10_000);
}

#[test]
fn window_results_are_retried_through_an_outage() {
    let (state_dir, (events, spout), store) = (tempfile::tempdir().unwrap(), feed(), FlakySink::new());
    let topology = Topology::new("test");
    count_per_second(topology.spout("events", spout)).sink("store", store.clone());
    let mut job = start_durable_job(topology, state_dir.path());
    for tick in 0..500 {
        store.set_down((150..450).contains(&tick));
        events.send(START + tick * 10);
        job.advance(millis(10));
    }
    job.advance(10 * SECOND);
    job.drain().unwrap();
    assert_eq!((sum_last_results(&store.get_stored()), events.acked().len()), (500, 500));
}

#[test]
fn superseded_row_is_dropped_and_not_resent() {
    let ((events, spout), store) = (feed(), FlakySink::new());
    let topology = Topology::new("test");
    count_per_second(topology.spout("events", spout)).sink("store", store.clone());
    let mut job = start_job(topology, 0);
    store.set_down(true);
    events.send(START);
    job.advance(5 * SECOND);
    store.set_down(false);
    events.send(START);
    job.advance(MINUTE);
    assert_eq!(Vec::from_iter(store.get_stored().iter().map(|row| (row.value, row.revision))), [(2, 1)]);
}

#[test]
fn failed_tuple_with_no_copy_stops_a_durable_job_before_a_checkpoint_passes_it() {
    let (state_dir, store) = (tempfile::tempdir().unwrap(), FlakySink::new());
    for is_first_run in [true, false] {
        store.reject_if(if is_first_run { |n| (5_000..15_000).contains(n) } else { |_| false });
        let topology = Topology::new("test");
        topology.spout("file", spout::iter(0..20_000)).sink("store", store.clone());
        let config = Config::default().state_dir(state_dir.path()).checkpoint_every(millis(1));
        let result = topology.start(config).unwrap().join();
        assert_eq!(result.is_err_and(|error| error.to_string().contains("no copy to retry")), is_first_run);
    }
    let mut stored = sort(store.get_stored());
    stored.dedup();
    assert_eq!(stored, Vec::from_iter(0..20_000));
}

#[test]
fn run_of_bad_items_does_not_stop_the_job() {
    let ((dead, collect), store) = (sink::collect(), FlakySink::new());
    let topology = Topology::new("test");
    topology.spout("numbers", spout::iter(0..1_000).reliable().max_pending(10)).sink("store", store.clone());
    topology.dead_letters().sink("dead", collect);
    store.reject_if(|n| (100..120).contains(n));
    let mut job = start_job(topology, 0);
    job.advance(5 * MINUTE);
    assert_eq!(job.report().state, JobState::Finished);
    assert_eq!(sort(dead.take().iter().filter_map(|record| record.item::<i32>()).collect()), Vec::from_iter(100..120));
    assert_eq!(store.get_stored().len(), 980);
}

#[test]
fn error_class_and_explicit_limit_decide_the_attempt_count() {
    type Classify = fn(spoutline::BoxError) -> spoutline::BoxError;
    let cases: [(Classify, _, _); 4] = [
        (|error| error, None, 11..=11),
        (permanent, None, 1..=1),
        (transient, Some(2), 3..=3),
        (transient, None, 50..=100),
    ];
    for (classify, retries, expected_attempts) in cases {
        let store = FlakySink::new();
        let (topology, stage, spout) = (Topology::new("test"), store.clone(), spout::iter([0]).reliable());
        let spout = if let Some(retries) = retries { spout.retries(retries) } else { spout };
        topology.spout("one", spout).sink("store", sink::try_for_each(move |n: u8| stage.store(n).map_err(classify)));
        store.set_down(true);
        let mut job = start_job(topology, 0);
        job.advance(MINUTE);
        assert!(expected_attempts.contains(&store.get_attempt_count()), "{}", store.get_attempt_count());
        store.set_down(false);
        assert_eq!(
            job.drain().err().map(|error| error.kind()),
            (*expected_attempts.end() < 100).then_some(ErrorKind::Lost)
        );
    }
}

#[test]
fn buffered_sink_does_not_stall_the_other_branch() {
    let ((live, collect), store) = (sink::collect(), FlakySink::new());
    let topology = Topology::new("test");
    let (to_show, to_store) = topology.spout("numbers", spout::iter(0..30_000).reliable()).tee();
    to_show.sink("live", collect);
    to_store.retry(RetryPolicy::default().buffer(25_000)).sink("store", store.clone());
    store.set_down(true);
    let mut job = start_job(topology, 0);
    job.advance(MINUTE);
    assert!(live.take().len() >= 25_000 && !job.report().is_healthy());
    store.set_down(false);
    job.advance(MINUTE);
    assert_eq!(sort(store.get_stored()), Vec::from_iter(0..30_000));
}

/// Writes each turn's tuples in one call.
struct BatchSink(Vec<u32>, FlakySink<Vec<u32>>);

impl Bolt<u32> for BatchSink {
    type Out = ();

    fn execute(&mut self, row: u32, _: &mut Output<()>) -> Outcome {
        self.0.push(row);
        Ok(())
    }

    fn flush(&mut self, _: &mut Output<()>) -> Outcome {
        if self.0.is_empty() { Ok(()) } else { self.1.store(std::mem::take(&mut self.0)).map_err(transient) }
    }
}

#[test]
fn transient_error_from_flush_retries_the_turn() {
    let (store, topology) = (FlakySink::new(), Topology::new("test"));
    topology.spout("rows", spout::iter(0..1_000).reliable()).sink("store", BatchSink(Vec::new(), store.clone()));
    store.set_down(true);
    let mut job = start_job(topology, 0);
    job.advance(MINUTE);
    assert!(!job.report().is_healthy());
    store.set_down(false);
    job.advance(MINUTE);
    assert_eq!(sort(store.get_stored().concat()), Vec::from_iter(0..1_000));
}

#[test]
fn sink_that_goes_down_again_at_once_starts_a_new_outage() {
    let (store, topology, mut success_budget) = (FlakySink::new(), Topology::new("test"), 100);
    let stage = store.clone();
    let flapping = sink::try_for_each(move |n: u32| {
        stage.store(n)?;
        success_budget -= 1;
        stage.set_down(success_budget == 0);
        Outcome::Ok(())
    });
    topology.spout("numbers", spout::iter(0..500).reliable()).sink("store", flapping);
    store.set_down(true);
    let mut job = start_job(topology, 0);
    for _ in 0..2 {
        job.advance(10 * MINUTE);
        assert!(!job.report().is_healthy());
        store.set_down(false);
    }
    job.drain().unwrap();
    assert_eq!(sort(store.get_stored()), Vec::from_iter(0..500));
}

#[test]
fn run_of_bad_outputs_of_one_key_does_not_stop_the_job() {
    let (state_dir, (dead, collect), store) = (tempfile::tempdir().unwrap(), sink::collect(), FlakySink::new());
    let topology = Topology::new("test");
    let count = |count: &mut u64, _: u8| (*count += 1, *count).1;
    let counts =
        topology.spout("ones", spout::iter([1; 20])).processing_time().map_with_state(std::time::Duration::MAX, count);
    counts.sink("store", store.clone());
    topology.dead_letters().sink("dead", collect);
    store.reject_if(|count| (5..10).contains(count));
    let mut job = start_durable_job(topology, state_dir.path());
    job.advance(5 * MINUTE);
    assert_eq!((job.report().state, dead.take().len(), store.get_stored().last()), (JobState::Finished, 5, Some(&20)));
}

#[test]
fn scattered_bad_items_are_no_outage_once_the_input_is_quiet() {
    let ((dead, collect), store) = (sink::collect(), FlakySink::new());
    let topology = Topology::new("test");
    topology.spout("numbers", spout::iter(0..1_000).reliable()).sink("store", store.clone());
    topology.dead_letters().sink("dead", collect);
    store.reject_if(|n| n % 100 == 50);
    let mut job = start_job(topology, 0);
    job.advance(11 * SECOND);
    assert_eq!((job.report().state, dead.take().len(), store.get_stored().len()), (JobState::Finished, 10, 990));
}

#[test]
fn outage_of_a_second_stage_is_recognized_after_that_of_a_first() {
    let (lookup, store) = (FlakySink::new(), FlakySink::new());
    let ((numbers, spout), topology) = (feed(), Topology::new("test"));
    let checked_lookup = lookup.clone();
    let checked =
        topology.spout("numbers", spout.reliable()).try_map(move |n: u64| checked_lookup.store(n).map(|()| n));
    checked.sink("store", store.clone());
    lookup.set_down(true);
    store.set_down(true);
    let mut job = start_job(topology, 0);
    (0..5).for_each(|n| _ = numbers.send(n));
    job.advance(5 * SECOND);
    lookup.set_down(false);
    job.advance(MINUTE);
    assert!(!job.report().is_healthy());
    store.set_down(false);
    job.drain().unwrap();
    assert_eq!(sort(store.get_stored()), [0, 1, 2, 3, 4]);
}

#[test]
fn duplicates_of_one_bad_item_are_not_an_outage() {
    let (store, (records, collect)) = (FlakySink::new(), sink::collect());
    let topology = Topology::new("test");
    topology.spout("ids", spout::iter([7u64; 4])).key_by(|id| *id).dedup(MINUTE).sink("store", store.clone());
    topology.dead_letters().sink("dead", collect);
    store.reject_if(|_| true);
    start_job(topology, 0).drain().unwrap();
    assert_eq!(records.take().len(), 4);
}

#[test]
fn item_that_is_bad_on_both_branches_of_a_tee_is_not_an_outage() {
    let (check, store, (records, collect)) = (FlakySink::new(), FlakySink::new(), sink::collect());
    let topology = Topology::new("test");
    let (to_count, to_store) = topology.spout("events", spout::iter(0..10).reliable()).tee();
    check.reject_if(|&at: &i64| at == 5);
    store.reject_if(|&at| at == 5);
    count_per_second(to_count.try_map(move |at| check.store(at).map(|()| at))).sink("rows", sink::discard());
    to_store.sink("store", store.clone());
    topology.dead_letters().sink("dead", collect);
    start_job(topology, 0).drain().unwrap();
    assert_eq!((records.take().len(), store.get_stored().len()), (1, 9));
}
