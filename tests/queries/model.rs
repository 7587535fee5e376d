//! Compares queries with a brute-force model, while events, failures, checkpoints and restarts overlap with them.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, UNIX_EPOCH};

use fastrand::Rng;
use spoutline::testing::{Feed, TestJob, feed};
use spoutline::{Config, Spout, Step, Topology, sink};

use crate::support::{Event, Queries, Row, Shape, create_event, to_duration};

const KEYS: [&str; 5] = ["a", "b", "c", "d", "e"];

/// The start, the end and the event ids of a window.
type ModelRow = (i64, i64, Vec<u32>);

/// Any six consecutive seeds cover every kind of window.
fn generate_shape(seed: u64, random: &mut Rng) -> Shape {
    match seed % 6 {
        0 => Shape::Sliding { length: 20, slide: 20 },
        1..4 => Shape::Sliding { length: random.i64(1..60), slide: random.i64(5..25) },
        4 => Shape::Sessions { gap: random.i64(1..25) },
        _ => Shape::Count { length: random.u32(1..7), slide: random.u32(1..5) },
    }
}

/// Returns the time windows, or the open count windows, of one key's `events`, which are in arrival order.
fn compute_rows(shape: Shape, events: &[&Event]) -> Vec<ModelRow> {
    let mut rows: Vec<ModelRow> = Vec::new();
    match shape {
        Shape::Sliding { length, slide } => {
            let mut ids_by_start = BTreeMap::<_, Vec<_>>::new();
            for event in events {
                let starts = (event.at - length + 1..=event.at).filter(|start| start % slide == 0);
                starts.for_each(|start| ids_by_start.entry(start).or_default().push(event.id));
            }
            rows.extend(ids_by_start.into_iter().map(|(start, ids)| (start, start + length, ids)));
        }
        Shape::Sessions { gap } => {
            for (at, id) in events.iter().map(|event| (event.at, event.id)).collect::<BTreeSet<_>>() {
                match rows.last_mut().filter(|(_, end, _)| at < *end) {
                    Some((_, end, ids)) => {
                        *end = at + gap;
                        ids.push(id);
                    }
                    None => rows.push((at, at + gap, vec![id])),
                }
            }
        }
        Shape::Count { length, slide } => {
            let windows = (0..events.len()).step_by(slide as usize).map(|first| &events[first..]);
            for window in windows.filter(|window| window.len() < length as usize) {
                let times = window.iter().map(|event| event.at);
                let ids = window.iter().map(|event| event.id).collect();
                rows.push((times.clone().min().unwrap(), times.max().unwrap() + 1, ids));
            }
        }
    }
    rows.iter_mut().for_each(|(.., ids)| ids.sort_unstable());
    rows.sort();
    rows
}

struct Simulation {
    random: Rng,
    shape: Shape,
    queries: Queries,
    events: Vec<Event>,
    rejected_ids: BTreeSet<u32>,
    /// The last emitted result of each key and start.
    emitted: BTreeMap<(String, i64), Row>,
    time: i64,
}

impl Simulation {
    fn send_events(&mut self, feeds: &[Feed<Event>], max_count: usize) {
        let Self { random, events, time, .. } = self;
        for _ in 0..random.usize(..=max_count) {
            *time += random.i64(0..6);
            let delay = if random.u8(..5) == 0 { random.i64(0..80) } else { 0 };
            events.push(create_event(events.len() as u32, KEYS[random.usize(..KEYS.len())], *time - delay));
            feeds[random.usize(..feeds.len())].send(events[events.len() - 1].clone());
        }
    }

    /// Checks the result of a query that started when `sent_count` events had been sent.
    fn check_windows(&self, key: &str, sent_count: usize, rows: &[Row]) {
        assert!(rows.is_sorted_by_key(|row| row.start) && rows.iter().all(|row| row.key == key), "{rows:?}");
        let is_count = matches!(self.shape, Shape::Count { .. });
        let compared = rows.iter().filter(|row| !(is_count && row.is_final));
        let mut actual: Vec<_> = compared.map(|row| (row.start, row.end, row.value.clone())).collect();
        actual.sort();
        let accepted = self.events.iter().filter(|event| event.key == key && !self.rejected_ids.contains(&event.id));
        let is_required = |event: &Event| (event.id as usize) < sent_count;
        if is_count {
            let events: Vec<_> = accepted.collect();
            let mut counts = events.partition_point(|event| is_required(event))..=events.len();
            assert!(counts.any(|count| compute_rows(self.shape, &events[..count]) == actual), "{actual:?}");
        } else {
            // An event that was sent after the query started must be in all of its windows, or in none.
            let visible_ids: BTreeSet<_> = rows.iter().flat_map(|row| &row.value).collect();
            let events: Vec<_> =
                accepted.filter(|event| is_required(event) || visible_ids.contains(&event.id)).collect();
            assert_eq!(actual, compute_rows(self.shape, &events));
        }
    }

    /// Runs one job with new task counts, and drains it.
    fn run_job(&mut self, config: Config) {
        let is_count = matches!(self.shape, Shape::Count { .. });
        // Count windows depend on the arrival order, so they get one source and no parallel or failing stage.
        let source_count = if is_count { 1 } else { 2 };
        let (feeds, spouts): (Vec<_>, Vec<_>) = (0..source_count).map(|_| feed()).unzip();
        let ((rows, collect_rows), (rejected, collect_rejected)) = (sink::collect(), sink::collect());
        let topology = Topology::new("model");
        let events = topology.spouts("events", spouts.into_iter().map(Spout::reliable));
        let events = events.shuffle().tasks(source_count).map(|event| event).named("parse");
        let events = self.queries.add_totals(events, self.random.usize(1..4));
        let (results, late) = self.queries.add_windows(events, self.shape, self.random.usize(1..4));
        results.sink("rows", collect_rows);
        late.sink("rejected", collect_rejected);
        let wall_clock = UNIX_EPOCH + Duration::from_secs(1_000_000);
        let mut job = TestJob::with(topology, self.random.u64(..), config, wall_clock).unwrap();

        for _ in 0..3 {
            match self.random.u8(..6) {
                0 => job.fail_next("rows", 1),
                1 if !is_count => job.fail_next("parse", 1),
                _ => {}
            }
            let (mut pending, mut answers) = (Vec::new(), Vec::new());
            for step_index in 0.. {
                assert!(step_index < 10_000, "{} queries got no result", pending.len());
                if step_index < 30 {
                    self.send_events(&feeds, if step_index % 8 == 0 { 8 } else { 1 });
                    let key = KEYS[self.random.usize(..KEYS.len())];
                    let (total, windows) = (self.queries.totals.get_async(key), self.queries.windows.get_async(key));
                    pending.push((key, self.events.len(), total, windows, None));
                } else if pending.is_empty() {
                    break;
                }
                if job.step() != Step::Busy || self.random.u8(..4) == 0 {
                    job.suspend(to_duration(5));
                }
                pending.retain_mut(|(key, sent_count, total, windows, total_result)| {
                    *total_result = total_result.or_else(|| total.try_take().map(Result::unwrap));
                    let answer = total_result.and_then(|total| Some((*key, *sent_count, total, windows.try_take()?)));
                    answer.map(|answer| answers.push(answer)).is_none()
                });
            }
            job.advance(to_duration(150));
            self.rejected_ids.extend(rejected.take());
            for (key, sent_count, total, windows) in answers {
                let count_events = |events: &[Event]| events.iter().filter(|event| event.key == key).count() as u64;
                assert!((count_events(&self.events[..sent_count])..=count_events(&self.events)).contains(&total));
                self.check_windows(key, sent_count, &windows.unwrap());
            }
        }

        // Once the job is idle, the closed windows are exactly the last emitted results, including their revisions.
        job.advance(Duration::from_secs(5));
        self.emitted.extend(rows.take().into_iter().map(|row| ((row.key.clone(), row.start), row)));
        for key in KEYS.into_iter().filter(|_| !is_count) {
            let mut pending = self.queries.windows.get_async(key);
            job.run();
            let closed: Vec<_> = pending.try_take().unwrap().unwrap().into_iter().filter(|row| row.is_final).collect();
            assert_eq!(closed, self.emitted.values().filter(|row| row.key == key).cloned().collect::<Vec<_>>());
        }
        // Leave open windows for the next job to restore.
        self.time += 6_000;
        self.send_events(&feeds, 10);
        job.drain().unwrap();
        self.rejected_ids.extend(rejected.take());
        self.emitted.extend(rows.take().into_iter().map(|row| ((row.key.clone(), row.start), row)));
    }
}

#[test]
fn queries_match_the_model_through_late_events_failures_and_restarts() {
    let seed_count = std::env::var("PROPTEST_CASES").map_or(6, |count| count.parse().unwrap());
    for seed in 0..seed_count {
        let mut random = Rng::with_seed(seed);
        let (shape, batch_size) = (generate_shape(seed, &mut random), [1, 3, 1_024][random.usize(..3)]);
        println!("seed {seed}: {shape:?}, batch_size {batch_size}");
        let (queries, events, rejected_ids, emitted) = Default::default();
        let mut simulation = Simulation { random, shape, queries, events, rejected_ids, emitted, time: 1_000 };
        let directory = tempfile::tempdir().unwrap();
        let config = Config::default().state_dir(directory.path()).checkpoint_every(to_duration(200));
        (0..2).for_each(|_| simulation.run_job(config.clone().batch_size(batch_size)));
    }
}
