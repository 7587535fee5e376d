//! When revisions are emitted, what is evicted, and what a restart keeps.

use spoutline::testing::feed;
use spoutline::window::Windowed;
use spoutline::window::aggregate::count;
use spoutline::{Config, Stream, Topology, spout};

use crate::restarts::start_durable_fixture;
use crate::support::{Event, Fixture, NOW, collect, final_result, get_metric, keyed, ms, start};

fn count_without_lag(events: Stream<Event>) -> Stream<Windowed<u8, u64>> {
    keyed(events).lag(ms(0)).tumbling(ms(1_000)).count()
}

#[test]
fn backfill_behind_a_live_event_is_coalesced_into_few_revisions() {
    let mut fixture = Fixture::new(count_without_lag);
    fixture.send(1, NOW);
    let mut rows: Vec<_> = (0..20_000).flat_map(|number| fixture.send(1, number % 2_000)).collect();
    rows.extend(fixture.advance(100));
    let expected = [
        final_result(1, 0, 1_000, 1),
        final_result(1, 0, 1_000, 10_000).with_revision(1),
        final_result(1, 1_000, 2_000, 10_000),
    ];
    assert_eq!(rows, expected);
    assert_eq!((fixture.get_metric("revised_results"), fixture.get_metric("late_events")), (1.0, 0.0));
}

#[test]
fn late_events_of_a_session_are_coalesced() {
    let mut fixture = Fixture::new(|events| keyed(events).lag(ms(0)).sessions(ms(10)).count());
    fixture.send(1, NOW);
    let mut rows: Vec<_> = (0..500).flat_map(|at| fixture.send(2, at)).collect();
    rows.extend(fixture.drain().into_iter().filter(|row| row.key == 2));
    assert_eq!(rows, [final_result(2, 0, 10, 1), final_result(2, 0, 509, 500).with_revision(1)]);
}

#[test]
fn pending_revisions_are_emitted_by_a_drain() {
    let directory = tempfile::tempdir().unwrap();
    for mut fixture in
        [Fixture::new(count_without_lag), start_durable_fixture(directory.path(), NOW, count_without_lag).unwrap()]
    {
        fixture.send(2, 5_000);
        assert_eq!((fixture.send(1, 0), fixture.send(1, 1)), (vec![final_result(1, 0, 1_000, 1)], vec![]));
        assert_eq!(fixture.drain()[0], final_result(1, 0, 1_000, 2).with_revision(1));
    }
}

#[test]
fn least_recently_updated_window_is_evicted_and_empty_ranges_accept_events() {
    let mut late = None;
    let mut fixture = Fixture::new(|events| {
        // Capacity for three windows with one key each.
        let windows = keyed(events).lag(ms(0)).tumbling(ms(1_000)).retention_bytes(1_500);
        let (counts, side_stream) = windows.aggregate_with_late(count());
        late = Some(collect(side_stream, "late"));
        counts
    });
    for at in [0, 10_000, 20_000, 30_000, 1, 40_000] {
        fixture.send(1, at);
        fixture.advance(100);
    }
    assert_eq!(fixture.send(1, 10_001), []);
    assert_eq!(late.unwrap().take()[0].at, 10_001);
    assert_eq!(fixture.send(1, 2), [final_result(1, 0, 1_000, 3).with_revision(2)]);
    fixture.send(1, 11_000);
    assert_eq!(fixture.advance(100), [final_result(1, 11_000, 12_000, 1)]);
}

#[test]
fn allowed_lateness_ends_revisions_and_frees_the_state() {
    let mut fixture = Fixture::new(|events| {
        let windows = keyed(events).lag(ms(0)).tumbling(ms(1_000)).allowed_lateness(ms(500));
        let (counts, late) = windows.aggregate_with_late(count());
        collect(late, "late");
        counts
    });
    fixture.send(1, 0);
    fixture.send(1, 1_499);
    assert_eq!(fixture.send(1, 1), [final_result(1, 0, 1_000, 2).with_revision(1)]);
    fixture.send(1, 1_500);
    assert_eq!((fixture.send(1, 2), fixture.advance(100)), (vec![], vec![]));
    assert_eq!((fixture.get_metric("late_events"), fixture.get_metric("retained_bytes")), (1.0, 0.0));
}

#[test]
fn a_window_that_closed_at_the_end_of_input_is_revised_by_the_next_run() {
    type Build = fn(Stream<Event>) -> Stream<Windowed<u8, u64>>;
    let builds: [(Build, usize); 3] = [
        (|events| keyed(events).tumbling(ms(60_000)).count(), 1),
        (|events| keyed(events).tasks(2).sliding(ms(60_000), ms(20_000)).count(), 3),
        (|events| keyed(events).sessions(ms(60_000)).count(), 1),
    ];
    for (build, window_count) in builds {
        let directory = tempfile::tempdir().unwrap();
        for (event_count, expected) in [(100, (100, 0)), (50, (150, 1))] {
            let (topology, (input, spout)) = (Topology::new("ends"), spout::input(128));
            let rows = collect(build(topology.spout("input", spout)), "rows");
            (0..event_count).for_each(|_| input.send(Event { key: 1, at: NOW, value: 1 }).unwrap());
            drop(input);
            let mut job = start(topology, 1, Config::default().state_dir(directory.path()));
            job.advance(ms(500));
            job.drain().unwrap();
            let rows: Vec<_> = rows.take().iter().map(|row| (row.value, row.revision)).collect();
            assert_eq!(rows, vec![expected; window_count]);
        }
    }
}

#[test]
fn retained_state_and_revision_numbers_survive_a_crash() {
    let directory = tempfile::tempdir().unwrap();
    for (task_count, revision) in [(1, 0), (3, 1), (2, 2)] {
        let mut fixture = start_durable_fixture(directory.path(), NOW, |events| {
            keyed(events).tasks(task_count).tumbling(ms(1_000)).count()
        })
        .unwrap();
        (0..20).for_each(|key| _ = fixture.feeds[0].send(Event { key, at: 0, value: 1 }));
        let expected = (0..20).map(|key| final_result(key, 0, 1_000, u64::from(revision) + 1).with_revision(revision));
        assert_eq!(crate::model::sorted(fixture.advance(10_000)), expected.collect::<Vec<_>>());
    }
}

#[test]
fn a_window_whose_rows_would_be_counted_twice_does_not_revise() {
    let (topology, (input, spout)) = (Topology::new("chained"), feed());
    let seconds = count_without_lag(topology.spout("input", spout)).map(|row| row);
    let totals = seconds.event_time(|row| row.start).follow_watermarks().tumbling(ms(60_000)).sum(|row| row.value);
    let (totals, records) = (collect(totals, "totals"), collect(topology.dead_letters(), "records"));
    let mut job = start(topology, 1, Config::default());
    for at in [0, 1, 5_000, 2] {
        input.send(Event { key: 1, at, value: 1 });
        job.run();
    }
    assert_eq!(get_metric(&job.drain().unwrap(), "revised_results"), 0.0);
    assert_eq!(totals.take(), [final_result((), 0, 60_000, 3)]);
    assert_eq!(records.take().iter().map(|record| record.data["at"].clone()).collect::<Vec<_>>(), [2]);
}

#[test]
fn sliding_window_is_revisable_again_after_a_load_that_exceeded_its_retention() {
    let mut late = None;
    let mut fixture = Fixture::new(|events| {
        let windows = keyed(events).lag(ms(0)).sliding(ms(4_000), ms(1_000)).retention_bytes(10_000);
        let (counts, side_stream) = windows.aggregate_with_late(count());
        late = Some(collect(side_stream, "late"));
        counts
    });
    for (second, key_count) in (0..16).zip([250; 10].into_iter().chain([1; 6])) {
        (0..key_count).for_each(|key| _ = fixture.send(key, second * 1_000));
    }
    assert_eq!(fixture.send(0, 9_500), []);
    assert_eq!(late.unwrap().take()[0].at, 9_500);
    let mut rows = fixture.send(0, 14_500);
    rows.extend(fixture.advance(100));
    assert_eq!(rows, [final_result(0, 11_000, 15_000, 5).with_revision(1)]);
}
