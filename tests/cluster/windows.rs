//! Keyed windows across processes: watermarks, held acks, and recovery from a killed process or a dropped batch.

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime};

use spoutline::cluster::Storm;
use spoutline::window::Windowed;
use spoutline::{Bolt, Emitter, Failure, Next, Outcome, Spout, Topology, Tracking, sink, spout};

use crate::fake_storm::{Cluster, contains};
use crate::process::record;

const SECOND: Duration = Duration::from_secs(1);

/// For tests that expect one row per window. A child that is descheduled for longer than the idle timeout splits rows.
const LONG_IDLE_TIMEOUT: Duration = Duration::from_secs(6);

type Counts = BTreeMap<(String, i64), u64>;

fn recording_sink() -> impl Bolt<Windowed<String, u64>, Out = ()> {
    sink::for_each(|window: Windowed<String, u64>| record(serde_json::json!(window)))
}

/// Sums the results for each key and window.
fn sum_results(cluster: &Cluster) -> Counts {
    let mut totals = Counts::new();
    for line in &cluster.read_results() {
        let window: Windowed<String, u64> = serde_json::from_str(line).unwrap();
        *totals.entry((window.key, window.start)).or_default() += window.value;
    }
    totals
}

/// Generates `count` events over seven keys, one every `step` milliseconds.
fn generate_events(count: i64, step: i64) -> impl Iterator<Item = (String, i64)> + Clone {
    (0..count).map(move |n| (format!("<{}>", n % 7), n * step))
}

fn expected_counts(events: impl Iterator<Item = (String, i64)>) -> Counts {
    let mut counts = Counts::new();
    events.for_each(|(key, at)| *counts.entry((key, at / 1_000 * 1_000)).or_default() += 1);
    counts
}

fn counting_topology<S: Spout<Item = (String, i64)>>(
    spouts: impl IntoIterator<Item = S>,
    absorb: bool,
    idle_timeout: Duration,
) -> Outcome<Topology> {
    let topology = Topology::new("test");
    let events = topology.spouts("events", spouts).portable().event_time(|(_, at)| *at).quiet_after(idle_timeout);
    let windows = events.key_by(|(key, _)| key.clone()).tasks(2).tumbling(SECOND);
    let windows = if absorb { windows.ack_on_absorption() } else { windows };
    windows.count().portable().sink("results", recording_sink());
    Ok(topology)
}

#[test]
fn windows_wait_for_the_slowest_sender_and_are_exact() {
    let (sparse, dense) = (generate_events(50, 400), generate_events(4_000, 5));
    let all = expected_counts(sparse.clone().chain(dense.clone()));
    let mut cluster = Cluster::run(|| {
        counting_topology(
            [sparse.clone(), dense.clone()].map(|events| spout::iter(events).reliable().timeout(None)),
            false,
            LONG_IDLE_TIMEOUT,
        )
    });
    cluster.run_until(|cluster| sum_results(cluster).values().sum::<u64>() >= 4_050);
    assert_eq!((sum_results(&cluster), cluster.read_results().len()), (all.clone(), all.len()));
}

#[test]
fn a_killed_window_task_loses_no_event() {
    let mut cluster = Cluster::run_with(Storm::new(), 4, || {
        counting_topology([spout::rate(500.0, generate_events(1_000, 2)).reliable()], false, SECOND)
    });
    cluster.run_until(|cluster| cluster.routed_count > 30);
    cluster.restart(1);
    cluster.run_until_metric("events.acked", 1_000);
    assert!(cluster.metrics["events.replayed"] > 0.0);
    let totals = sum_results(&cluster);
    for (window, count) in expected_counts(generate_events(1_000, 2)) {
        assert!(totals.get(&window) >= Some(&count), "{window:?} has {:?} of {count}", totals.get(&window));
    }
}

#[test]
fn watermark_does_not_overtake_dropped_batch() {
    let all = || generate_events(300, 20).map(|(key, at)| (if at == 500 { "lost".into() } else { key }, at));
    let mut cluster = Cluster::run_with(Storm::new(), 2, || {
        counting_topology([spout::iter(all()).reliable()], true, LONG_IDLE_TIMEOUT)
    });
    let mut has_dropped = false;
    cluster.should_drop = Box::new(move |bytes| contains(bytes, "lost") && !std::mem::replace(&mut has_dropped, true));
    cluster.run_until_metric("events.acked", 300);
    let all = expected_counts(all());
    cluster.run_until(|cluster| cluster.read_results().len() >= all.len());
    assert_eq!((sum_results(&cluster), cluster.read_results().len()), (all.clone(), all.len()));
}

#[test]
fn a_window_with_more_events_than_max_pending_loses_none() {
    let mut cluster = Cluster::run(|| {
        counting_topology([spout::iter(generate_events(900, 1)).reliable().max_pending(300)], false, SECOND)
    });
    cluster.run_until_metric("events.acked", 900);
    assert_eq!(sum_results(&cluster), expected_counts(generate_events(900, 1)));
}

/// Like Pub/Sub, redelivers a failed event as a new tuple.
struct RedeliveringSpout {
    queue: Vec<(String, i64)>,
    pending: BTreeMap<u64, (String, i64)>,
}

impl Spout for RedeliveringSpout {
    type Item = (String, i64);

    fn tracking(&self) -> Option<Tracking> {
        Some(Tracking::default())
    }

    fn next(&mut self, out: &mut Emitter<Self::Item>) -> Outcome<Next> {
        for event in self.queue.drain(..out.room().min(self.queue.len())) {
            self.pending.insert(out.emit(event.clone()), event);
        }
        Ok(if self.queue.is_empty() { Next::Idle } else { Next::More })
    }

    fn fail(&mut self, id: u64, _: Failure) -> Result<(), Failure> {
        self.queue.extend(self.pending.remove(&id));
        Ok(())
    }
}

#[test]
fn redelivered_event_is_not_dropped_as_late() {
    let all = || generate_events(100, 5).map(|(key, at)| (if at == 50 { "lost".into() } else { key }, at));
    let mut cluster = Cluster::run_with(Storm::new(), 4, || {
        counting_topology([RedeliveringSpout { queue: all().collect(), pending: BTreeMap::new() }], false, SECOND)
    });
    let mut has_dropped = false;
    cluster.should_drop = Box::new(move |bytes| contains(bytes, "lost") && !std::mem::replace(&mut has_dropped, true));
    cluster.run_until_metric("events.acked", 100);
    let totals = sum_results(&cluster);
    for (window, count) in expected_counts(all()) {
        assert!(totals.get(&window) >= Some(&count), "{window:?} of {totals:?}");
    }
}

#[test]
fn event_with_future_timestamp_does_not_time_out_its_batch() {
    let mut cluster = Cluster::run_with(Storm::new(), 20, || {
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap().as_millis() as i64;
        let queue = [now, now + 300_000, now].map(|at| ("key".into(), at)).into();
        counting_topology([RedeliveringSpout { queue, pending: BTreeMap::new() }], false, SECOND)
    });
    cluster.run_until_metric("events.acked", 3);
    assert_eq!(sum_results(&cluster).into_values().collect::<Vec<_>>(), [2, 1]);
}
