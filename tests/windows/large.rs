//! State so large that firing, snapshots and early results each take many turns, with input between them.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use spoutline::testing::feed;
use spoutline::window::Windowed;
use spoutline::{Config, Stream, Topology, spout};

use crate::support::{collect, get_metric, ms, start};
use crate::wait::wait_until;

const LENGTH: i64 = 300;
const SLIDE: i64 = 100;

/// Generates `(key, timestamp)` events. The set of keys drifts, and timestamps are up to one slide out of order.
fn generate_events(count: i64) -> Vec<(u32, i64)> {
    let mut random = fastrand::Rng::with_seed(1);
    (0..count).map(|n| ((n / 20) as u32 + random.u32(..6_000), n / 40 + random.i64(0..SLIDE))).collect()
}

/// Each window's key, end and count.
fn compute_expected(events: &[(u32, i64)]) -> BTreeSet<(u32, i64, u64)> {
    let mut windows = BTreeMap::new();
    for &(key, at) in events {
        (1..=LENGTH / SLIDE).for_each(|n| *windows.entry((key, (at / SLIDE + n) * SLIDE)).or_default() += 1);
    }
    windows.into_iter().map(|((key, end), count)| (key, end, count)).collect()
}

fn count_in_windows(events: Stream<(u32, i64)>, lag: u64, early: Duration) -> Stream<Windowed<u32, u64>> {
    let events = events.event_time(|&(_, at)| at).lag(ms(lag)).quiet_after(Duration::MAX).key_by(|&(key, _)| key);
    events.sliding(ms(LENGTH as u64), ms(SLIDE as u64)).early_results(early).count()
}

fn summarize(window: &Windowed<u32, u64>) -> (u32, i64, u64) {
    (window.key, window.end, window.value)
}

#[test]
fn round_of_early_results_emits_each_open_window_once() {
    let (topology, (input, spout), events) = (Topology::new("early"), feed(), generate_events(40_000));
    // With this lag, a key's panes are spread over its two-stack queue and several open panes.
    let results = collect(count_in_windows(topology.spout("input", spout), 600, ms(1_000)), "results");
    let mut job = start(topology, 1, Config::default());
    events.iter().for_each(|&event| _ = input.send(event));
    job.advance(ms(1_500));
    let finals = results.take().into_iter().filter(|window| window.is_final);
    job.advance(ms(1_000));
    let mut emitted: Vec<_> = finals.chain(results.take()).map(|window| summarize(&window)).collect();
    emitted.sort_unstable();
    assert!(emitted == Vec::from_iter(compute_expected(&events)));
}

#[test]
fn no_early_result_follows_a_final_one_and_crashes_change_neither() {
    let (directory, events, mut finals) = (tempfile::tempdir().unwrap(), generate_events(120_000), BTreeSet::new());
    for crash_after in [20_000, 20_000, 20_000, u64::MAX] {
        let topology = Topology::new("crashes");
        let results = collect(
            count_in_windows(topology.spout("input", spout::rate(1e5, events.clone())), 100, ms(20)),
            "results",
        );
        let job = topology.start(Config::default().state_dir(directory.path()).checkpoint_every(ms(1))).unwrap();
        if crash_after == u64::MAX {
            job.join().unwrap();
        } else {
            wait_until("input and a checkpoint", || {
                let report = job.report();
                let has_ended = report.state == spoutline::JobState::Finished;
                has_ended || (report.stages[0].emitted >= crash_after && get_metric(&report, "checkpoints") > 1.0)
            });
            _ = job.abort();
        }
        let mut closed_windows = BTreeSet::new();
        for window in results.take() {
            assert!(!closed_windows.contains(&(window.key, window.end)), "{window:?} came after a final result");
            if window.is_final {
                closed_windows.insert((window.key, window.end));
                finals.insert(summarize(&window));
            }
        }
    }
    assert!(finals == compute_expected(&events));
}
