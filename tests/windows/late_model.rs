//! Late events against the brute-force model: the last result of each window, excluding the rejected events, is the
//! batch result, whatever the arrival order, the retention, the restarts and the task counts.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::time::Duration;

use proptest::prelude::*;
use spoutline::testing::feed;
use spoutline::window::aggregate::collect as collect_events;
use spoutline::window::{Aggregate, Windowed};
use spoutline::{Config, Either, Stream, Topology};

use crate::model::{
    Results, Shape, apply_window, compute_expected, generate_time_shape, map_and_sort, proptest_config, sorted,
    summarise, summary,
};
use crate::support::{Event, collect, get_metric, keyed, ms, start};

/// What happens after an event has been sent.
#[derive(Clone, Copy, Debug)]
pub enum Action {
    Nothing,
    Advance(u64),
    /// Drains the job, and starts it again with this many tasks.
    Restart(usize),
}

pub type Script = Vec<(Event, Action)>;

/// Events with distinct values, a quarter of which are far behind the latest.
pub fn generate_script(has_restarts: bool) -> impl Strategy<Value = Script> {
    let action = prop_oneof![
        30 => Just(Action::Nothing),
        50 => Just(Action::Advance(0)),
        15 => (0..150u64).prop_map(Action::Advance),
        3 => (1..4usize).prop_map(move |tasks| if has_restarts { Action::Restart(tasks) } else { Action::Nothing }),
    ];
    let delay = prop_oneof![3 => 0..5i64, 1 => 0..300i64];
    prop::collection::vec((0..12i64, delay, 0..4u8, action), 0..120).prop_map(|steps| {
        let mut latest = -100;
        let to_step = |(value, (step, delay, key, action))| {
            latest += step;
            (Event { key, at: latest - delay, value }, action)
        };
        (1..).zip(steps).map(to_step).collect()
    })
}

/// Runs `script` and then ends the input. `build` gets the task count, and returns results and rejected events.
pub fn run_script<V: Send + 'static>(
    script: &Script,
    seed: u64,
    build: impl Fn(&Topology, Stream<Event>, usize) -> (Stream<V>, Stream<Event>),
) -> (Vec<V>, Vec<Event>) {
    let directory = tempfile::tempdir().unwrap();
    let has_restarts = script.iter().any(|(_, action)| matches!(action, Action::Restart(_)));
    let (mut results, mut rejected) = (Vec::new(), Vec::new());
    let (mut steps, mut next_task_count) = (script.iter(), Some(2));
    while let Some(task_count) = next_task_count.take() {
        let (topology, (input, spout)) = (Topology::new("late"), feed());
        let (rows, late) = build(&topology, topology.spout("input", spout), task_count);
        let (rows, late) = (collect(rows, "rows"), collect(late, "late"));
        let config = if has_restarts { Config::default().state_dir(directory.path()) } else { Config::default() };
        let mut job = start(topology, seed, config.batch_size(1 + seed as usize % 9));
        for &(event, action) in steps.by_ref() {
            input.send(event);
            match action {
                Action::Nothing => {}
                Action::Advance(millis) => _ = job.advance(ms(millis)),
                Action::Restart(task_count) => {
                    next_task_count = Some(task_count);
                    break;
                }
            }
        }
        job.run();
        if next_task_count.is_none() {
            // With a state directory a drain keeps windows open, so idle time closes them.
            job.advance(ms(10_000));
        }
        job.drain().unwrap();
        results.extend(rows.take());
        rejected.extend(late.take());
    }
    (results, rejected)
}

/// Returns the last version of each window, with revision 0. Checks that revisions are consecutive, and that no early
/// result follows a final one.
pub fn get_last_rows<K: Ord + Clone + Debug, V>(rows: Vec<Windowed<K, V>>) -> Vec<Windowed<K, V>> {
    let mut last_rows = BTreeMap::<_, Windowed<K, V>>::new();
    for row in rows {
        let id = (row.key.clone(), row.start);
        let previous = last_rows.get(&id).map(|previous| previous.revision);
        if row.is_final {
            assert_eq!(row.revision, previous.map_or(0, |revision| revision + 1), "{id:?}");
            last_rows.insert(id, row);
        } else {
            assert_eq!(previous, None, "an early result of {id:?} followed a final one");
        }
    }
    last_rows.into_values().map(|row| row.with_revision(0)).collect()
}

pub fn get_accepted(script: &Script, rejected: &[Event]) -> Vec<Event> {
    script.iter().map(|&(event, _)| event).filter(|event| !rejected.contains(event)).collect()
}

#[derive(Clone, Copy, Debug)]
struct Limits {
    retention_bytes: usize,
    allowed_lateness: Option<u64>,
}

fn generate_limits() -> impl Strategy<Value = Limits> {
    let retention_bytes = prop_oneof![2 => Just(usize::MAX), 2 => 0..20_000usize];
    let allowed_lateness = prop_oneof![4 => Just(None), 1 => Just(Some(0)), 1 => (1..200u64).prop_map(Some)];
    (retention_bytes, allowed_lateness)
        .prop_map(|(retention_bytes, allowed_lateness)| Limits { retention_bytes, allowed_lateness })
}

fn aggregate_script<A: Aggregate<Event>>(
    script: &Script,
    (shape, limits, seed): (Shape, Limits, u64),
    aggregate: A,
) -> (Results<A::Out>, Vec<Event>) {
    let (rows, rejected) = run_script(script, seed, |_, events, task_count| {
        let mut windows = apply_window!(keyed(events).lag(ms(3)).tasks(task_count), shape)
            .early_results(ms(90))
            .retention_bytes(limits.retention_bytes);
        if let Some(lateness) = limits.allowed_lateness {
            windows = windows.allowed_lateness(ms(lateness));
        }
        let (rows, late) = windows.aggregate_with_late(aggregate.clone());
        (rows, late.map(|late| late.event))
    });
    assert!(limits.allowed_lateness != Some(0) || rows.iter().all(|row| row.revision == 0));
    let is_unlimited = limits.retention_bytes == usize::MAX && limits.allowed_lateness.is_none();
    assert!(rejected.is_empty() || !is_unlimited || matches!(shape, Shape::Sessions(_)), "{rejected:?}");
    (get_last_rows(rows), get_accepted(script, &rejected))
}

proptest! {
    #![proptest_config(proptest_config(120))]

    #[test]
    fn the_last_revisions_equal_the_model_less_rejected_events(
        script in generate_script(true), shape in generate_time_shape(), limits in generate_limits(), seed: u64,
    ) {
        let (rows, accepted) = aggregate_script(&script, (shape, limits, seed), summary());
        prop_assert_eq!(rows, map_and_sort(compute_expected(shape, &accepted), summarise));
        let (rows, accepted) = aggregate_script(&script, (shape, limits, seed), collect_events());
        prop_assert_eq!(map_and_sort(rows, sorted), map_and_sort(compute_expected(shape, &accepted), sorted));
    }

    #[test]
    fn a_join_emits_each_pair_once(script in generate_script(true), shape in generate_time_shape(), seed: u64) {
        let is_left = |event: &Event| event.value % 2 == 0;
        let (pairs, rejected) = run_script(&script, seed, |topology, events, task_count| {
            // The state of a rejected event is a pair of lists, of which one has the event.
            let records = topology.dead_letters().map(|record| {
                let (left, right): (Vec<Event>, Vec<Event>) = serde_json::from_value(record.data["state"].clone()).unwrap();
                [left, right].concat()[0]
            });
            let (left, right) = events.partition(is_left);
            let pairs = apply_window!(keyed(left).lag(ms(3)).tasks(task_count), shape).join(keyed(right).lag(ms(3)));
            (pairs, records)
        });
        let mut expected = Vec::new();
        for window in compute_expected(shape, &get_accepted(&script, &rejected)) {
            let (left, right): (Vec<Event>, Vec<Event>) = window.value.into_iter().partition(is_left);
            expected.extend(left.iter().flat_map(|&a| right.iter().map(move |&b| (window.start, (a, b)))));
        }
        let pairs = pairs.into_iter().map(|pair| (pair.start, pair.value));
        prop_assert_eq!(sorted(pairs.collect()), sorted(expected));
    }

    #[test]
    fn a_revised_cogroup_has_all_events_of_its_window(script in generate_script(false), shape in generate_time_shape(), seed: u64) {
        let (groups, rejected) = run_script(&script, seed, |_, events, task_count| {
            let (left, right) = events.partition(|event| event.value % 2 == 0);
            let (groups, late) = apply_window!(keyed(left).lag(ms(3)).tasks(task_count), shape).cogroup_with_late(keyed(right).lag(ms(3)));
            (groups, late.map(|late| match late.event { Either::Left(event) | Either::Right(event) => event }))
        });
        let groups = map_and_sort(get_last_rows(groups), |(left, right)| sorted([left, right].concat()));
        prop_assert_eq!(groups, map_and_sort(compute_expected(shape, &get_accepted(&script, &rejected)), sorted));
    }
}

#[test]
fn retained_state_stays_within_its_limit_with_large_keys() {
    let (topology, (input, spout)) = (Topology::new("limit"), feed::<(String, i64)>());
    let events = topology.spout("input", spout).event_time(|(_, at)| *at).lag(Duration::ZERO);
    let windows = events.key_by_ref(|(key, _)| key).tasks(2).tumbling(ms(10)).retention_bytes(1 << 20);
    let (counts, late) = windows.aggregate_with_late(spoutline::window::aggregate::count());
    let (counts, late) = (collect(counts, "counts"), collect(late, "late"));
    let mut job = start(topology, 1, Config::default());
    let get_key = |at: i64| format!("{at:>10000}");
    for at in 0..1_000 {
        input.send((get_key(at), at));
        job.run();
        assert!(get_metric(&job.report(), "retained_bytes") <= f64::from(1 << 20));
    }
    assert!(get_metric(&job.report(), "retained_bytes") > f64::from(1 << 19));
    counts.take();

    [5, 985].into_iter().for_each(|at| _ = input.send((get_key(at), at)));
    job.run();
    assert_eq!(late.take().iter().map(|late| late.at).collect::<Vec<_>>(), [5]);
    assert_eq!(counts.take(), [Windowed::new(get_key(985), 980, 990, 2).with_revision(1)]);
}
