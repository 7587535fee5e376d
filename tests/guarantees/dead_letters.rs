//! No silent drop: what cannot be processed becomes a record, and can be redelivered.

use std::time::Duration;

use spoutline::dead_letter::{self, Kind, Record};
use spoutline::testing::feed;
use spoutline::{ErrorKind, Spout, Stream, Topology, sink, spout};

use crate::support::*;

fn count_without_revisions(timestamps: Stream<i64>) {
    let windows = timestamps.event_time(|at| *at).named("count").tumbling(SECOND);
    windows.allowed_lateness(Duration::ZERO).count().sink("rows", sink::discard());
}

#[test]
fn late_event_goes_to_the_stream_then_the_file_then_its_sender() {
    for (has_stream, has_state_dir) in [(true, true), (false, true), (false, false)] {
        let (state_dir, (events, spout), (streamed, collect)) = (tempfile::tempdir().unwrap(), feed(), sink::collect());
        let topology = Topology::new("test");
        count_without_revisions(topology.spout("events", spout));
        if has_stream {
            topology.dead_letters().sink("dead", collect);
        }
        let mut job =
            if has_state_dir { start_durable_job(topology, state_dir.path()) } else { start_job(topology, 0) };
        events.send(START);
        job.advance(MINUTE);
        events.send(START);
        job.drain().unwrap();
        let describe =
            |records: Vec<Record>| Vec::from_iter(records.into_iter().map(|record| (record.stage, record.kind)));
        let expected = |is_destination: bool| Vec::from_iter(is_destination.then(|| ("count".to_owned(), Kind::Late)));
        assert_eq!(describe(streamed.take()), expected(has_stream));
        assert_eq!(describe(dead_letter::read(state_dir.path()).unwrap()), expected(has_state_dir && !has_stream));
        let rejected = Vec::from_iter(events.failed().iter().map(|(id, failure)| (*id, failure.has_changed_state())));
        assert_eq!(rejected, Vec::from_iter((!has_state_dir).then_some((1, true))));
    }
}

#[test]
fn late_event_with_no_destination_makes_the_job_unhealthy_and_join_fail() {
    let (events, spout) = spout::input(8);
    let topology = Topology::new("test");
    count_without_revisions(topology.spout("events", spout));
    let mut job = start_job(topology, 0);
    for _ in 0..2 {
        assert!(job.report().is_healthy());
        events.send(START).unwrap();
        job.advance(MINUTE);
    }
    assert!(job.report().problems()[0].contains("has lost tuples"));
    assert_eq!(job.drain().unwrap_err().kind(), ErrorKind::Lost);
}

#[test]
fn record_is_redelivered_once_and_only_to_the_failed_branch() {
    let ((events, spout), (rows, collect), (dead, collect_dead)) = (feed(), sink::collect(), sink::collect());
    let (healthy, picky) = (FlakySink::new(), FlakySink::new());
    let topology = Topology::new("test");
    let (to_count, others) = topology.spout("events", spout.reliable().retries(0)).tee();
    let (to_healthy, to_picky) = others.tee();
    count_per_second(to_count).sink("rows", collect);
    to_healthy.sink("healthy", healthy.clone());
    to_picky.sink("picky", picky.clone());
    topology.dead_letters().sink("dead", collect_dead);
    picky.reject_if(|at| at % 10 == 0);
    let mut job = start_job(topology, 0);
    (0..100).for_each(|n| _ = events.send(START + n));
    job.advance(MINUTE);
    let records = dead.take();
    assert_eq!(
        (records.len(), records[0].stage.as_str(), records[0].reason.as_str()),
        (10, "picky", "the item is bad")
    );
    picky.reject_if(|_| false);
    for _ in 0..2 {
        assert_eq!(job.handle().redeliver(records.clone()).len(), 0);
        job.advance(MINUTE);
    }
    job.drain().unwrap();
    assert_eq!((sum_last_results(&rows.take()), healthy.get_stored().len(), picky.get_stored().len()), (100, 100, 100));
}

#[test]
fn output_of_keyed_state_is_redelivered_past_the_state_and_followed_by_the_newest() {
    let ((amounts, spout), (dead, collect), store) = (feed(), sink::collect(), FlakySink::new());
    let topology = Topology::new("test");
    let add = |total: &mut u64, amount: u64| (*total += amount, *total).1;
    topology.spout("amounts", spout).processing_time().map_with_state(Duration::MAX, add).sink("store", store.clone());
    topology.dead_letters().sink("dead", collect);
    let mut job = start_job(topology, 0);
    store.set_down(true);
    amounts.send(5);
    job.advance(MINUTE);
    store.set_down(false);
    amounts.send(1);
    job.run();
    assert_eq!(job.handle().redeliver(dead.take()).len(), 0);
    job.drain().unwrap();
    assert_eq!((store.get_stored(), amounts.acked()), (vec![6, 5, 6], vec![0, 1]));
}

#[test]
fn failed_row_is_stored_and_redelivered_after_a_restart_once() {
    let (state_dir, store) = (tempfile::tempdir().unwrap(), FlakySink::new());
    for run in 0..3 {
        let ((events, spout), topology) = (feed(), Topology::new("test"));
        count_per_second(topology.spout("events", spout)).sink("store", store.clone());
        store.set_down(run == 0);
        let records = dead_letter::read(state_dir.path()).unwrap();
        assert_eq!((records.len(), topology.redeliver(records).len()), (run.min(1), 0));
        let mut job = start_durable_job(topology, state_dir.path());
        (0..7).filter(|_| run == 0).for_each(|n| _ = events.send(START + n));
        job.advance(MINUTE);
        job.drain().unwrap();
    }
    assert_eq!(Vec::from_iter(store.get_stored().iter().map(|row| (row.start, row.value))), [(START, 7)]);
}

#[test]
fn record_that_the_stream_has_not_delivered_survives_a_crash() {
    let (state_dir, dead) = (tempfile::tempdir().unwrap(), FlakySink::<Record>::new());
    for is_first_run in [true, false] {
        let ((events, spout), topology) = (feed(), Topology::new("test"));
        count_without_revisions(topology.spout("events", spout));
        topology.dead_letters().sink("dead", dead.clone());
        dead.set_down(is_first_run);
        let mut job = start_durable_job(topology, state_dir.path());
        for _ in (0..2).filter(|_| is_first_run) {
            events.send(START);
            job.advance(4 * SECOND);
        }
        job.run();
        assert_eq!(events.acked().len(), if is_first_run { 2 } else { 0 });
    }
    assert_eq!(Vec::from_iter(dead.get_stored().iter().map(|record| record.kind)), [Kind::Late]);
}

#[test]
fn file_reads_whole_after_an_editor_or_a_torn_write() {
    let state_dir = tempfile::tempdir().unwrap();
    let line = r#"{"id":"1","stage":"a","origin":"In","kind":"late","reason":"r","body":"x"}"#;
    let old_line = r#"{"failed":[{"item":1,"reason":"one"},{"item":2,"reason":"two"}],"record":0,"request":{}}"#;
    std::fs::create_dir(state_dir.path().join("set-aside")).unwrap();
    let path = state_dir.path().join("set-aside/%49n.jsonl");
    std::fs::write(&path, format!("\u{feff}{line}\r\n\r\n{}\n{line}\n{old_line}", &line[..20])).unwrap();
    let records = dead_letter::read(state_dir.path()).unwrap();
    assert_eq!(
        Vec::from_iter(records.iter().map(|record| (&*record.origin, &*record.reason))),
        [("In", "r"), ("In", "one"), ("In", "two")]
    );
    assert_eq!(records[0].data["body"], "x");
    std::fs::write(&path, format!("{line}\nnot JSON\n")).unwrap();
    assert!(
        dead_letter::read(state_dir.path()).unwrap_err().to_string().contains("line 2 is not a dead-letter record")
    );
}

#[test]
fn stateful_consumer_of_the_stream_counts_each_record_once_across_crashes() {
    for seed in 0..10 {
        let (state_dir, counts) = (tempfile::tempdir().unwrap(), FlakySink::new());
        let mut random = fastrand::Rng::with_seed(seed);
        for is_last_run in [false, false, false, true] {
            let topology = Topology::new("test");
            let numbers = topology.spout("numbers", spout::rate(10.0, 0..100).reliable().retries(0));
            numbers.sink("even", sink::try_for_each(|n: u32| if n.is_multiple_of(2) { Ok(()) } else { Err("odd") }));
            let count = |count: &mut u64, _: Record| (*count += 1, *count).1;
            topology
                .dead_letters()
                .processing_time()
                .map_with_state(Duration::MAX, count)
                .sink("counts", counts.clone());
            let mut job = start_job_with(topology, seed, spoutline::Config::default().state_dir(state_dir.path()));
            job.advance(if is_last_run { MINUTE } else { millis(2_099) });
            job.suspend(millis(1));
            (0..random.usize(..40)).for_each(|_| _ = job.step());
        }
        assert_eq!(counts.get_stored().into_iter().max(), Some(50), "seed {seed}");
    }
}

#[test]
fn records_of_an_event_and_of_its_duplicate_count_once_when_redelivered() {
    for has_copies in [true, false] {
        let ((events, spout), (dead, collect), store) = (feed(), sink::collect(), FlakySink::new());
        let topology = Topology::new("test");
        let ids = if has_copies { topology.spout("events", spout.reliable()) } else { topology.spout("events", spout) };
        ids.key_by(|id: &u32| *id).dedup(60 * MINUTE).sink("store", store.clone());
        topology.dead_letters().sink("dead", collect);
        store.reject_if(|_| true);
        let mut job = start_job(topology, 0);
        (0..2).for_each(|_| _ = events.send(7));
        job.advance(MINUTE);
        store.reject_if(|_| false);
        let records = dead.take();
        // A spout with copies makes the records, since only it has the source's form of the item.
        assert_eq!(Vec::from_iter(records.iter().map(|record| record.origin == "events")), [has_copies; 2]);
        assert_eq!(job.handle().redeliver(records).len(), 0);
        job.advance(MINUTE);
        events.send(7);
        job.drain().unwrap();
        assert_eq!(store.get_stored(), [7]);
    }
}

#[test]
fn redelivery_skips_a_branch_whose_retry_succeeded_after_another_was_given_up() {
    let ((events, spout), store) = (feed(), FlakySink::new());
    let ((rows, collect_rows), (records, collect_records)) = (sink::collect(), sink::collect());
    let topology = Topology::new("test");
    let (to_count, to_store) = topology.spout("events", spout.reliable()).tee();
    count_per_second(to_count.try_map(fail_once(|_: i64| true))).sink("rows", collect_rows);
    let rejecting_store = store.clone();
    to_store.sink("store", sink::try_for_each(move |at| rejecting_store.store(at).map_err(spoutline::permanent)));
    topology.dead_letters().sink("dead", collect_records);
    store.set_down(true);
    let mut job = start_job(topology, 0);
    events.send(START);
    job.run();
    store.set_down(false);
    job.advance(SECOND);
    let records = records.take();
    assert_eq!(records.len(), 1);
    assert!(job.handle().redeliver(records).is_empty());
    job.drain().unwrap();
    assert_eq!((sum_last_results(&rows.take()), store.get_stored().last()), (1, Some(&START)));
}
