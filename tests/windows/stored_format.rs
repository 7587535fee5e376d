//! Restores format 1 checkpoints of each kind of window and of keyed state. Every later release must read them, so they
//! are never regenerated.

use std::path::{Path, PathBuf};
use std::time::Duration;

use spoutline::Stream;
use spoutline::window::Windowed;
use spoutline::window::aggregate::{collect, first, mean, quantiles, top_n};

use crate::keyed::{Call, TimerProcess};
use crate::model::{Shape, Summary, apply_window, compute_expected, map_and_sort, sorted, summarise, summary};
use crate::restarts::start_durable_fixture;
use crate::support::{Event, NOW, keyed, ms};

const SHAPES: [(&str, Shape); 3] =
    [("sliding", Shape::Sliding(100, 20)), ("sessions", Shape::Sessions(50)), ("counted", Shape::Count(8, 2))];

/// Each stored checkpoint has processed the first half of these events. Some sums exceed 64 bits.
fn generate_events() -> Vec<Event> {
    (0..120).map(|n| Event { key: n as u8 % 3, at: NOW + 7 * n, value: [n, -n, i64::MAX][n as usize % 3] }).collect()
}

fn get_fixture_path(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/windows/fixtures/format-1").join(name)
}

fn copy_fixture(name: &str) -> tempfile::TempDir {
    let copy = tempfile::tempdir().unwrap();
    for file in ["format", "checkpoint"] {
        std::fs::copy(get_fixture_path(name).join(file), copy.path().join(file)).unwrap();
    }
    copy
}

/// Sends `events`, advances the clock by `idle_millis`, drains the job, and returns all output.
fn run_job<T: Send + 'static>(
    directory: &Path,
    events: &[Event],
    idle_millis: u64,
    build: impl FnOnce(Stream<Event>) -> Stream<T>,
) -> Vec<T> {
    let mut fixture = start_durable_fixture(directory, NOW + 1_000, build).unwrap();
    let mut results = Vec::new();
    for &event in events {
        fixture.feeds[0].send(event);
        results.extend(fixture.advance(0));
    }
    results.extend(fixture.advance(idle_millis));
    results.extend(fixture.drain());
    results
}

fn build_windows(shape: Shape, tasks: usize) -> impl FnOnce(Stream<Event>) -> Stream<Windowed<u8, Summary>> {
    move |events| apply_window!(keyed(events).lag(ms(30)).tasks(tasks), shape).aggregate(summary())
}

type OtherAggregates = (f64, i64, Vec<Event>, [f64; 1], Vec<Event>);

/// The built-in aggregates that [`summary`] lacks, over all events.
fn build_aggregates(events: Stream<Event>) -> Stream<OtherAggregates> {
    let offset = |event: &Event| (event.at - NOW) as f64;
    let at = |event: &Event| event.at;
    let all = (mean(offset), first(at, at), top_n(2, at), quantiles([0.0], offset), collect());
    events.event_time(at).tumbling(Duration::from_secs(1)).aggregate(all).map(|window| window.value)
}

#[test]
#[ignore = "it generated the fixtures, and documents their contents"]
fn write_fixtures() {
    assert!(!get_fixture_path("").exists(), "a new format gets new fixtures");
    let first_half = &generate_events()[..60];
    for (name, shape) in SHAPES {
        run_job(&get_fixture_path(name), first_half, 0, build_windows(shape, 2));
    }
    run_job(&get_fixture_path("aggregates"), first_half, 0, build_aggregates);
    run_job(&get_fixture_path("process"), first_half, 0, |events| keyed(events).tasks(2).process(TimerProcess));
}

#[test]
fn format_1_windows_restore_with_any_task_count() {
    let events = generate_events();
    for ((name, shape), tasks) in SHAPES.into_iter().flat_map(|shape| [(shape, 1), (shape, 3)]) {
        let before = run_job(tempfile::tempdir().unwrap().path(), &events[..60], 0, build_windows(shape, 2));
        let after = run_job(copy_fixture(name).path(), &events[60..], 10_000, build_windows(shape, tasks));
        let mut expected = map_and_sort(compute_expected(shape, &events), summarise);
        // A drain keeps the count windows that are not full.
        expected.retain(|window| name != "counted" || window.value.0 == 8);
        assert_eq!(sorted([before, after].concat()), expected, "{name}");
    }
}

#[test]
fn format_1_closed_windows_count_as_evicted_and_newer_ones_are_revised() {
    let events = generate_events();
    for (name, shape) in &SHAPES[..2] {
        let (directory, mut late) = (copy_fixture(name), None);
        let mut fixture = start_durable_fixture(directory.path(), NOW + 1_000, |events| {
            let windows = apply_window!(keyed(events).lag(ms(30)), *shape);
            let (results, side_stream) = windows.aggregate_with_late(summary());
            late = Some(crate::support::collect(side_stream, "late"));
            results
        })
        .unwrap();
        let old = Event { key: 9, at: NOW + 100, value: 1 };
        [&[old], &events[60..]].concat().into_iter().for_each(|event| _ = fixture.feeds[0].send(event));
        assert!(fixture.advance(10_000).iter().all(|row| row.key != old.key && row.revision == 0));
        assert_eq!(late.unwrap().take().iter().map(|late| late.event).collect::<Vec<_>>(), [old]);

        let newer = Event { key: 0, at: NOW + 800, value: 1 };
        let mut expected = map_and_sort(compute_expected(*shape, &[&events[..], &[newer]].concat()), summarise);
        expected.retain(|row| row.key == newer.key && (row.start..row.end).contains(&newer.at));
        let expected: Vec<_> = expected.into_iter().map(|row| row.with_revision(1)).collect();
        assert_eq!(fixture.send(newer.key, newer.at), expected, "{name}");
    }
}

#[test]
fn format_1_aggregates_restore() {
    let events = generate_events();
    let results = run_job(copy_fixture("aggregates").path(), &events[60..], 10_000, build_aggregates);
    assert_eq!(results, [(7.0 * 59.5, NOW, vec![events[119], events[118]], [0.0], events)]);
}

#[test]
fn format_1_states_and_timers_restore() {
    let calls = run_job(copy_fixture("process").path(), &[], 10_000, |events| keyed(events).process(TimerProcess));
    for Event { key, at, .. } in generate_events().drain(57..60) {
        assert!(calls.contains(&Call::Timer { key, at: at + 300, events: 20 }), "{calls:?}");
        assert!(calls.contains(&Call::Expired { key, events: 20 }), "{calls:?}");
    }
}
