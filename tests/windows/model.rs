//! Every kind of window against a brute-force model, with out-of-order events, several sources and any number of tasks.

use std::collections::BTreeMap;
use std::time::Duration;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use spoutline::testing::feed;
use spoutline::window::aggregate::{collect as collect_events, count, max, min, sum};
use spoutline::window::{Aggregate, Windowed};
use spoutline::{Config, Stream, Topology, spout};

use crate::support::{Event, collect, final_result, get_metric, keyed, ms, start};

#[derive(Clone, Copy, Debug)]
pub enum Shape {
    Sliding(u64, u64),
    Sessions(u64),
    Count(u32, u32),
}

pub type Summary = (u64, i128, i64, i64);
pub type Results<V> = Vec<Windowed<u8, V>>;

pub fn summary() -> impl Aggregate<Event, Out = Summary> {
    let value = |event: &Event| event.value;
    (count(), sum(value), min(value), max(value))
}

pub fn summarise(events: Vec<Event>) -> Summary {
    let values = || events.iter().map(|event| event.value);
    (events.len() as u64, values().map(i128::from).sum(), values().min().unwrap(), values().max().unwrap())
}

macro_rules! apply_window {
    ($events:expr, $shape:expr) => {{
        let events = $events;
        match $shape {
            Shape::Sliding(length, slide) => events.sliding(ms(length), ms(slide)),
            Shape::Sessions(gap) => events.sessions(ms(gap)),
            Shape::Count(length, slide) => events.sliding_count(length, slide),
        }
    }};
}
pub(crate) use apply_window;

/// Returns the bounds of each sliding window that contains `at`, by trying every start.
fn get_window_bounds(at: i64, length: u64, slide: u64) -> impl Iterator<Item = (i64, i64)> {
    let starts = (at - length as i64 + 1..=at).filter(move |start| start % slide as i64 == 0);
    starts.map(move |start| (start, start + length as i64))
}

/// Computes each window with its events, assuming that none is late.
pub fn compute_expected(shape: Shape, events: &[Event]) -> Results<Vec<Event>> {
    let mut keys = BTreeMap::<u8, Vec<Event>>::new();
    events.iter().for_each(|event| keys.entry(event.key).or_default().push(*event));
    let mut results = Vec::new();
    for (key, mut events) in keys {
        let to_window = |events: &[Event], after: i64| {
            let times = || events.iter().map(|event| event.at);
            final_result(key, times().min().unwrap(), times().max().unwrap() + after, events.to_vec())
        };
        match shape {
            Shape::Sliding(length, slide) => {
                let mut windows = BTreeMap::<_, Vec<_>>::new();
                for event in events {
                    get_window_bounds(event.at, length, slide)
                        .for_each(|bounds| windows.entry(bounds).or_default().push(event));
                }
                results.extend(windows.into_iter().map(|((start, end), events)| final_result(key, start, end, events)));
            }
            Shape::Sessions(gap) => {
                events.sort();
                let sessions = events.chunk_by(|a, b| b.at - a.at < gap as i64);
                results.extend(sessions.map(|session| to_window(session, gap as i64)));
            }
            Shape::Count(length, slide) => {
                let starts = (0..events.len()).step_by(slide as usize);
                results.extend(starts.map(|at| to_window(&events[at..events.len().min(at + length as usize)], 1)));
            }
        }
    }
    results
}

pub fn sorted<T: Ord>(mut items: Vec<T>) -> Vec<T> {
    items.sort();
    items
}

pub fn map_and_sort<V, U: Ord>(results: Results<V>, f: impl Fn(V) -> U) -> Results<U> {
    sorted(results.into_iter().map(|result| result.map(&f)).collect())
}

fn generate_sliding_shape() -> impl Strategy<Value = Shape> {
    prop_oneof![
        (1..30u64).prop_map(|length| Shape::Sliding(length, length)),
        (1..60u64, 1..25u64).prop_map(|(length, slide)| Shape::Sliding(length, slide)),
    ]
}

pub fn generate_time_shape() -> impl Strategy<Value = Shape> {
    prop_oneof![2 => generate_sliding_shape(), 1 => (1..30u64).prop_map(Shape::Sessions)]
}

fn generate_count_shape() -> impl Strategy<Value = Shape> {
    (1..12u32, 1..12u32).prop_map(|(length, slide)| Shape::Count(length, slide))
}

pub fn generate_shape() -> impl Strategy<Value = Shape> {
    prop_oneof![3 => generate_time_shape(), 1 => generate_count_shape()]
}

pub const MAX_OUT_OF_ORDERNESS: u64 = 40;

/// Generates events that start before the epoch, with occasional gaps. Each is up to [`MAX_OUT_OF_ORDERNESS`] behind the latest.
pub fn generate_source() -> impl Strategy<Value = Vec<Event>> {
    let step = prop_oneof![30 => 0..6i64, 1 => 0..5_000i64];
    let steps = prop::collection::vec((step, 0..=MAX_OUT_OF_ORDERNESS as i64, 0..6u8, any::<i64>()), 0..150);
    steps.prop_map(|steps| {
        let mut latest = -100;
        let event = |(step, behind, key, value)| {
            latest += step;
            Event { key, at: latest - behind, value }
        };
        steps.into_iter().map(event).collect()
    })
}

/// The job's parallelism, batching and scheduling seed.
#[derive(Clone, Copy, Debug)]
struct Plan {
    tasks: usize,
    batch_size: usize,
    merged: bool,
    seed: u64,
}

fn generate_plan() -> impl Strategy<Value = Plan> {
    (1..5usize, 1..20usize, any::<bool>(), any::<u64>()).prop_map(|(tasks, batch_size, merged, seed)| Plan {
        tasks,
        batch_size,
        merged,
        seed,
    })
}

/// Replays `sources` at full speed.
fn replay<V: Send + 'static>(
    sources: &[Vec<Event>],
    plan: Plan,
    build: impl FnOnce(Stream<Event>) -> Stream<V>,
) -> Vec<V> {
    let topology = Topology::new("model");
    let spouts = sources.iter().cloned().map(spout::iter);
    let events = if plan.merged {
        let each = spouts.enumerate().map(|(number, spout)| topology.spout(&format!("source-{number}"), spout));
        each.reduce(Stream::merge).unwrap()
    } else {
        topology.spouts("sources", spouts)
    };
    let results = collect(build(events), "results");
    let report = start(topology, plan.seed, Config::default().batch_size(plan.batch_size)).drain().unwrap();
    assert_eq!(get_metric(&report, "late_events"), 0.0);
    assert_eq!(get_metric(&report, "state_entries"), 0.0);
    results.take()
}

pub fn proptest_config(cases: u32) -> ProptestConfig {
    ProptestConfig { cases, rng_seed: RngSeed::Fixed(5), failure_persistence: None, ..Default::default() }
}

proptest! {
    #![proptest_config(proptest_config(150))]

    #[test]
    fn events_out_of_order_within_the_lag_match_the_model(
        shape in generate_time_shape(), sources in prop::collection::vec(generate_source(), 1..4), plan in generate_plan(),
    ) {
        let windows = |events| apply_window!(keyed(events).lag(ms(MAX_OUT_OF_ORDERNESS)).tasks(plan.tasks), shape);
        let expected = compute_expected(shape, &sources.concat());
        let summaries = replay(&sources, plan, |events| windows(events).aggregate(summary()));
        prop_assert_eq!(sorted(summaries), map_and_sort(expected.clone(), summarise));
        let contents = replay(&sources, plan, |events| windows(events).aggregate(collect_events()));
        prop_assert_eq!(map_and_sort(contents, sorted), map_and_sort(expected, sorted));
    }

    #[test]
    fn count_windows_match_the_model(shape in generate_count_shape(), source in generate_source(), plan in generate_plan()) {
        let windows = |events| apply_window!(keyed(events).tasks(plan.tasks), shape);
        let (expected, sources) = (compute_expected(shape, &source), [source]);
        let summaries = replay(&sources, plan, |events| windows(events).aggregate(summary()));
        prop_assert_eq!(sorted(summaries), map_and_sort(expected.clone(), summarise));
        let contents = replay(&sources, plan, |events| windows(events).aggregate(collect_events()));
        prop_assert_eq!(sorted(contents), sorted(expected));
    }

    #[test]
    fn a_global_window_is_one_key(shape in generate_time_shape(), mut source in generate_source(), plan in generate_plan()) {
        source.iter_mut().for_each(|event| event.key = 0);
        let results = replay(std::slice::from_ref(&source), plan, |events| {
            apply_window!(events.event_time(|event| event.at).lag(ms(MAX_OUT_OF_ORDERNESS)).tasks(plan.tasks), shape).aggregate(summary())
        });
        let results = results.into_iter().map(|window| final_result(0, window.start, window.end, window.value));
        prop_assert_eq!(results.collect::<Vec<_>>(), map_and_sort(compute_expected(shape, &source), summarise));
    }

    #[test]
    fn a_window_of_windows_follows_their_watermarks(sources in prop::collection::vec(generate_source(), 1..4), plan in generate_plan()) {
        let results = replay(&sources, plan, |events| {
            let fine = keyed(events).lag(ms(MAX_OUT_OF_ORDERNESS)).tasks(plan.tasks).tumbling(ms(5)).count();
            let coarse = fine.event_time(|fine| fine.end - 1).follow_watermarks().key_by(|fine| fine.key).tasks(2);
            coarse.tumbling(ms(20)).sum(|fine| fine.value)
        });
        let expected = compute_expected(Shape::Sliding(20, 20), &sources.concat());
        prop_assert_eq!(sorted(results), map_and_sort(expected, |events| events.len() as i128));
    }

    #[test]
    fn with_no_allowed_lateness_an_event_is_in_all_of_its_windows_or_none(
        shape in generate_sliding_shape(), source in generate_source(), lag in 0..MAX_OUT_OF_ORDERNESS, plan in generate_plan(),
    ) {
        let Shape::Sliding(length, slide) = shape else { unreachable!() };
        let topology = Topology::new("late");
        let (input, spout) = feed();
        let windows = keyed(topology.spout("input", spout)).lag(ms(lag)).tasks(plan.tasks);
        let (results, late) = apply_window!(windows, shape).allowed_lateness(ms(0)).aggregate_with_late(summary());
        let (results, late) = (collect(results, "results"), collect(late, "late"));
        let mut job = start(topology, plan.seed, Config::default());

        let (mut watermark, mut windows, mut too_late) = (i64::MIN, BTreeMap::<_, Vec<_>>::new(), Vec::new());
        for event in source {
            input.send(event);
            job.run();
            let (open, closed_windows): (Vec<_>, Vec<_>) = get_window_bounds(event.at, length, slide).partition(|&(_, end)| end > watermark);
            if closed_windows.is_empty() {
                open.into_iter().for_each(|bounds| windows.entry((event.key, bounds)).or_default().push(event));
            } else {
                too_late.push(event);
            }
            watermark = watermark.max(event.at - lag as i64);
        }
        let expected = windows.into_iter().map(|((key, (start, end)), events)| final_result(key, start, end, events));
        let (before, after): (Vec<_>, Vec<_>) = map_and_sort(expected.collect(), summarise).into_iter().partition(|window| window.end <= watermark);
        prop_assert_eq!(sorted(results.take()), before);
        prop_assert_eq!(get_metric(&job.drain().unwrap(), "late_events"), too_late.len() as f64);
        prop_assert_eq!(sorted(results.take()), after);
        prop_assert_eq!(late.take().iter().map(|late| late.event).collect::<Vec<_>>(), too_late);
    }

    /// Sources pause, become idle and resume, interleaved with each other's turns.
    #[test]
    fn each_event_is_in_one_final_result_or_late_whatever_the_pauses(
        length in 1..30u64,
        sources in prop::collection::vec(generate_source(), 1..4),
        steps in prop::collection::vec((0..3usize, 0..12u64), 400),
        plan in generate_plan(),
    ) {
        let topology = Topology::new("pauses");
        let (inputs, spouts): (Vec<_>, Vec<_>) = sources.iter().map(|_| feed()).unzip();
        let events = keyed(topology.spouts("inputs", spouts)).lag(ms(10)).quiet_after(ms(8)).tasks(plan.tasks);
        let (results, late) = events.tumbling(ms(length)).early_results(ms(7)).allowed_lateness(ms(0)).aggregate_with_late(collect_events());
        let (results, late) = (collect(results, "results"), collect(late, "late"));
        let mut job = start(topology, plan.seed, Config::default().batch_size(plan.batch_size));

        let (mut sent, mut sources) = (Vec::new(), sources.into_iter().map(Vec::into_iter).collect::<Vec<_>>());
        for (from, pause) in steps {
            let from = from % inputs.len();
            sent.extend(sources[from].next().inspect(|&event| _ = inputs[from].send(event)));
            _ = if pause < 9 { job.step() } else { job.advance(ms(pause)) };
        }
        job.drain().unwrap();

        let finals: Vec<_> = results.take().into_iter().filter(|result| result.is_final).collect();
        let windows = sorted(finals.iter().map(|result| (result.key, result.start)).collect());
        prop_assert!(windows.is_sorted_by(|a, b| a < b), "a window closed twice");
        prop_assert!(finals.iter().all(|result| result.value.iter().all(|event| (result.start..result.end).contains(&event.at))));
        let seen = finals.into_iter().flat_map(|result| result.value).chain(late.take().into_iter().map(|late| late.event));
        prop_assert_eq!(sorted(seen.collect()), sorted(sent));
    }

    #[test]
    fn early_results_cover_the_open_windows_and_live_input_matches_replay(shape in generate_shape(), source in generate_source(), plan in generate_plan()) {
        let topology = Topology::new("live");
        let (input, spout) = feed();
        let events = keyed(topology.spout("input", spout)).lag(ms(MAX_OUT_OF_ORDERNESS)).quiet_after(Duration::MAX).tasks(plan.tasks);
        let results = collect(apply_window!(events, shape).early_results(ms(1_000)).aggregate(summary()), "results");
        let mut job = start(topology, plan.seed, Config::default());
        for &event in &source {
            input.send(event);
            job.advance(ms(1));
        }
        job.advance(ms(2_000));
        let finals: Vec<_> = results.take().into_iter().filter(|result| result.is_final).collect();
        job.advance(ms(1_000));
        let early = results.take();
        prop_assert!(early.iter().all(|result| !result.is_final));
        let expected = map_and_sort(compute_expected(shape, &source), summarise);
        let early_as_final = early.into_iter().map(|result| result.with_final(true));
        prop_assert_eq!(&sorted(finals.iter().copied().chain(early_as_final).collect()), &expected);
        job.drain().unwrap();
        prop_assert_eq!(sorted([finals, results.take()].concat()), expected);
    }
}

#[test]
fn more_keys_than_are_combined_lose_nothing_on_real_threads() {
    let (keys, events) = (300_000, 700_000);
    let topology = Topology::new("keys");
    let half = |half| spout::iter((half..events).step_by(2));
    let counts = topology
        .spouts("numbers", [half(0i64), half(1)])
        .event_time(|n| n / 1_000)
        .quiet_after(Duration::MAX)
        .key_by(move |n| n % keys)
        .tasks(2)
        .tumbling(ms(10_000))
        .count();
    let counts = collect(counts, "counts");
    topology.start(Config::default()).unwrap().join().unwrap();
    let counts = counts.take();
    assert_eq!(counts.len() as i64, keys);
    assert!(counts.iter().all(|count| count.value == if count.key < events % keys { 3 } else { 2 }));
}
