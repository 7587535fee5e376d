//! Windows and keyed state across drains and crashes. Dropping a job simulates a crash.

use std::collections::BTreeSet;
use std::path::Path;
use std::time::{Duration, UNIX_EPOCH};

use proptest::prelude::*;
use spoutline::testing::{TestJob, feed};
use spoutline::window::aggregate::{count, fold, max, min, named, quantiles, sum, top_n};
use spoutline::window::{Aggregate, Windowed};
use spoutline::{Config, Error, Stream, Topology, spout};

use crate::keyed::{Call, TimerProcess};
use crate::late_model::get_last_rows;
use crate::model::{
    MAX_OUT_OF_ORDERNESS, Shape, apply_window, compute_expected, generate_shape, generate_source, map_and_sort,
    proptest_config, summarise, summary,
};
use crate::support::{Event, Fixture, NOW, collect, count_each_second, final_result, get_metric, keyed, ms};

fn start_durable(topology: Topology, directory: &Path, wall_clock: i64, seed: u64) -> Result<TestJob, Error> {
    TestJob::with(topology, seed, Config::default().state_dir(directory), UNIX_EPOCH + ms(wall_clock as u64))
}

pub fn start_durable_fixture<T: Send + 'static>(
    directory: &Path,
    wall_clock: i64,
    build: impl FnOnce(Stream<Event>) -> Stream<T>,
) -> Result<Fixture<T>, Error> {
    let topology = Topology::new("durable");
    let (input, spout) = feed();
    let output = collect(build(topology.spout("input", spout)), "output");
    Ok(Fixture { feeds: [input], output, job: start_durable(topology, directory, wall_clock, 1)? })
}

const DAY: i64 = 86_400_000;

proptest! {
    #![proptest_config(proptest_config(40))]

    #[test]
    fn results_are_exact_after_crashes_and_changes_of_tasks(
        shape in generate_shape(),
        mut sources in prop::collection::vec(generate_source(), 1..3),
        runs in prop::collection::vec((1..5usize, 0..2_500u64), 1..4),
        seed: u64,
    ) {
        if let Shape::Count(..) = shape {
            sources.truncate(1);
        }
        let directory = tempfile::tempdir().unwrap();
        let mut results = BTreeSet::new();
        for (day, (tasks, run_millis)) in (0..).zip(runs.into_iter().chain([(2, 60_000)])) {
            let topology = Topology::new("crashes");
            let events = topology.spouts("sources", sources.iter().map(|events| spout::rate(40.0, events.clone())));
            let events = keyed(events).lag(ms(MAX_OUT_OF_ORDERNESS)).quiet_after(Duration::MAX).tasks(tasks);
            let output = collect(apply_window!(events, shape).aggregate(summary()), "output");
            let mut job = start_durable(topology, directory.path(), NOW + day * DAY, seed).unwrap();
            job.advance(ms(run_millis));
            results.extend(output.take());
        }
        prop_assert_eq!(results, map_and_sort(compute_expected(shape, &sources.concat()), summarise).into_iter().collect());
    }
}

#[test]
fn drain_keeps_open_windows_and_downtime_does_not_close_them() {
    let directory = tempfile::tempdir().unwrap();
    let mut first = start_durable_fixture(directory.path(), NOW, count_each_second).unwrap();
    first.send(1, NOW);
    assert_eq!(first.drain(), []);

    let mut second = start_durable_fixture(directory.path(), NOW + DAY, count_each_second).unwrap();
    assert_eq!((second.advance(500), second.send(1, NOW + 1)), (vec![], vec![]));
    assert_eq!(second.advance(2_000), [final_result(1, NOW, NOW + 1_000, 2)]);
}

#[test]
fn restored_windows_close_without_new_input_and_can_be_revised() {
    let directory = tempfile::tempdir().unwrap();
    let start = || start_durable_fixture(directory.path(), NOW, count_each_second).unwrap();
    let mut first = start();
    first.send(1, 500);
    assert_eq!((first.drain(), start().drain()), (vec![], vec![]));

    let mut third = start();
    assert_eq!(third.advance(3_000), [final_result(1, 0, 1_000, 1)]);
    third.drain();
    let mut fourth = start();
    assert_eq!(
        (fourth.send(1, 500), fourth.advance(5_000)),
        (vec![final_result(1, 0, 1_000, 2).with_revision(1)], vec![])
    );
}

#[test]
fn a_replayed_timestamp_that_was_in_the_future_loses_no_event() {
    for checkpointed in [false, true] {
        let directory = tempfile::tempdir().unwrap();
        let mut first = start_durable_fixture(directory.path(), NOW, count_each_second).unwrap();
        if checkpointed {
            first.send(2, NOW);
            first.drain();
        } else {
            drop(first);
        }

        let mut second = start_durable_fixture(directory.path(), NOW + 7 * DAY, count_each_second).unwrap();
        let mut rows = [NOW, NOW + 60_000, NOW + 1, NOW + DAY, NOW + 2].map(|at| second.send(1, at)).concat();
        rows.extend(second.advance(1_000));
        assert!(get_last_rows(rows).contains(&final_result(1, NOW, NOW + 1_000, 3)));
    }
}

#[test]
fn changed_window_is_rejected_and_the_state_is_kept() {
    let directory = tempfile::tempdir().unwrap();
    let start =
        |shape| start_durable_fixture(directory.path(), NOW, |events| apply_window!(keyed(events), shape).count());
    let mut first = start(Shape::Sliding(1_000, 500)).unwrap();
    first.send(1, 0);
    first.drain();

    for shape in
        [Shape::Sliding(2_000, 500), Shape::Sliding(1_000, 250), Shape::Sessions(1_000), Shape::Count(1_000, 500)]
    {
        let error = start(shape).err().expect("the start should have failed").to_string();
        assert!(error.contains("holds windows of 1000 ms that slide by 500 ms"), "{error}");
    }
    assert_eq!(start(Shape::Sliding(1_000, 500)).unwrap().advance(5_000).len(), 2);
}

/// Stores a window of `stored`, open or closed, and returns the error from a start with `changed`.
fn get_restore_error(stored: impl Aggregate<Event>, changed: impl Aggregate<Event>) -> String {
    let errors = [0, 5_000].map(|idle_millis| {
        let directory = tempfile::tempdir().unwrap();
        let start_stored = || {
            start_durable_fixture(directory.path(), NOW, |events| {
                keyed(events).tumbling(ms(1_000)).aggregate(stored.clone())
            })
        };
        let mut first = start_stored().unwrap();
        first.send(1, 0);
        first.advance(idle_millis);
        first.drain();
        let second = start_durable_fixture(directory.path(), NOW, |events| {
            keyed(events).tumbling(ms(1_000)).aggregate(changed.clone())
        });
        let error = second.err().expect("the start should have failed").to_string();
        start_stored().unwrap();
        error
    });
    errors.into_iter().min_by_key(String::len).unwrap()
}

#[test]
fn changed_aggregate_is_rejected() {
    let (value, at) = (|event: &Event| event.value, |event: &Event| event.at);
    let cases = [
        (get_restore_error(sum(value), count()), "`sum`, but the stage now has `count`"),
        (
            get_restore_error((min(value), max(value)), (max(value), min(value))),
            "`(min, max)`, but the stage now has `(max, min)`",
        ),
        (get_restore_error(top_n(2, value), top_n(3, value)), "`top_n(2)`, but the stage now has `top_n(3)`"),
        (get_restore_error(quantiles([0.5], value), quantiles([0.9], value)), "`quantiles(0.5)`, but"),
        (get_restore_error(count(), fold(0u64, |_, _: &Event| (), |_, _| ())), "now has `fold`"),
        (
            get_restore_error(named("value", sum(value)), named("at", sum(at))),
            "`value: sum`, but the stage now has `at: sum`",
        ),
        (get_restore_error(max(value), max(|event: &Event| event.value.to_string())), "the state type has changed"),
    ];
    for (error, expected) in cases {
        assert!(error.contains(expected), "{error}");
    }
}

#[test]
fn states_and_timers_are_repartitioned_on_rescale() {
    let directory = tempfile::tempdir().unwrap();
    let start = |tasks| {
        start_durable_fixture(directory.path(), NOW, |events| keyed(events).tasks(tasks).process(TimerProcess)).unwrap()
    };
    let mut first = start(3);
    (0..20).for_each(|key| _ = first.send(key, 0));
    assert_eq!(first.drain(), []);

    let calls = start(2).advance(5_000);
    assert_eq!(calls.len(), 60);
    assert!((0..20).all(|key| calls.contains(&Call::Timer { key, at: 300, events: 1 })));
}

#[test]
fn dedup_and_join_state_survive_a_restart() {
    let directory = tempfile::tempdir().unwrap();
    let build = |events| {
        let (even, odd) = keyed(events).dedup(ms(60_000)).partition(|event| event.key % 2 == 0);
        let by_time = |side: Stream<Event>| side.event_time(|event| event.at).follow_watermarks();
        by_time(even)
            .tumbling(ms(1_000))
            .join(by_time(odd))
            .map(|Windowed { value: (even, odd), .. }| (even.key, odd.key))
    };
    let mut first = start_durable_fixture(directory.path(), NOW, build).unwrap();
    first.send(2, 0);
    first.drain();

    let mut second = start_durable_fixture(directory.path(), NOW + DAY, build).unwrap();
    second.send(2, 1);
    second.send(3, 2);
    assert_eq!(second.advance(5_000), [(2, 3)]);
}

#[test]
fn watermark_advanced_while_idle_survives_a_restart() {
    let directory = tempfile::tempdir().unwrap();
    let start = || start_durable_fixture(directory.path(), NOW, |events| keyed(events).tumbling(ms(60_000)).count());
    let mut first = start().unwrap();
    assert_eq!((first.send(1, 0), first.advance(58_000), first.drain()), (vec![], vec![], vec![]));
    assert_eq!(start().unwrap().advance(5_000), [final_result(1, 0, 60_000, 1)]);
}

#[test]
fn back_pressure_from_a_slow_sink_does_not_count_as_idle_time() {
    for seed in 0..4 {
        let (directory, topology) = (tempfile::tempdir().unwrap(), Topology::new("slow"));
        let events = (0..3_000).map(|n| Event { key: n as u8, at: n / 100, value: 1 });
        let (counts, slow) = spoutline::sink::output(16);
        keyed(topology.spout("events", spout::iter(events))).lag(ms(0)).tumbling(ms(1)).count().sink("slow", slow);
        let config = Config::default().state_dir(directory.path()).batch_size(8);
        let mut job = crate::support::start(topology, seed, config);
        let mut total = 0;
        for _ in 0..400 {
            job.advance(ms(3_000));
            total += counts.take().iter().map(|count| count.value).sum::<u64>();
        }
        assert_eq!(total, 3_000, "with seed {seed}");
    }
}

#[test]
fn back_pressure_before_a_checkpoint_does_not_delay_the_next() {
    let (directory, topology, (input, spout)) = (tempfile::tempdir().unwrap(), Topology::new("slow"), feed());
    let (counts, slow) = spoutline::sink::output(1);
    keyed(topology.spout("input", spout))
        .lag(ms(0))
        .quiet_after(Duration::MAX)
        .tumbling(ms(10))
        .count()
        .sink("slow", slow);
    let mut job = crate::support::start(topology, 1, Config::default().state_dir(directory.path()).batch_size(2));
    let send = |keys, at| (0..keys).for_each(|key| _ = input.send(Event { key, at, value: 1 }));
    let results = |job: &mut TestJob| {
        let run_and_count = |_| {
            job.run();
            counts.take().len()
        };
        (0..600).map(run_and_count).sum::<usize>()
    };
    // The first window leaves a large table for the third, so the third's keys stay in the input task.
    send(255, 0);
    send(100, 10);
    assert_eq!(results(&mut job), 255);
    // The second window's results fill the channel to the sink, so the third's keys cannot be flushed before the
    // barrier.
    send(100, 20);
    job.advance(ms(5_000));
    assert_eq!(get_metric(&job.report(), "checkpoints"), 0.0);
    assert_eq!((results(&mut job), get_metric(&job.report(), "checkpoints")), (100, 1.0));

    send(1, 20);
    job.advance(ms(1_100));
    assert_eq!(get_metric(&job.report(), "checkpoints"), 2.0);
}
