//! Tumbling and sliding sums on two cores: beside Flink and Jet, and with and without checkpoints.
//!
//! Two sources make the even and the odd events, a million for each second of event time, with keys at random.

use std::time::Duration;

use harness::{Better, Comparison, Target, wanted};
use spoutline::{Config, Topology, spout};

use crate::check::{self, Check};
use crate::jvm::{Jvm, Work};
use crate::{MILLION, RATE, below, mix};

const SLIDE: u64 = 1_000;

/// A name, the keys and the windows' length. Then millions of events: ours, the peers', and ours with checkpoints.
const CASES: [(&str, u64, u64, [u64; 3]); 4] = [
    ("tumbling, 10,000 keys", 10_000, 1_000, [120, 12, 600]),
    ("sliding, 10,000 keys", 10_000, 10_000, [120, 12, 600]),
    ("tumbling, 1 M keys", MILLION, 1_000, [5, 5, 70]),
    ("sliding, 1 M keys", MILLION, 10_000, [12, 12, 40]),
];

struct Event {
    key: u64,
    value: i64,
    at: u64,
}

/// `jvm/Work.java` has the same events.
#[inline]
fn event(n: u64, keys: u64) -> Event {
    Event { key: below(keys, mix(n)), value: (n & 0xFF) as i64, at: n / 1_000 }
}

/// What `value` at `at` adds to the sum of `(key + end) * sum` over all results.
fn figure(Event { key, value, at }: Event, length: u64) -> u64 {
    let windows = length / SLIDE;
    let ends = windows * (at - at % SLIDE) + SLIDE * windows * (windows + 1) / 2;
    (windows * key + ends).wrapping_mul(value as u64)
}

/// The work, and that sum for its right results, worked out event by event.
fn checked(millions: u64, keys: u64, length: u64) -> (Work, u64) {
    let work = Work { job: "sums", events: millions * MILLION, keys, length };
    (work, (0..work.events).map(|n| figure(event(n, keys), length)).fold(0, u64::wrapping_add))
}

/// Only the first step of the job: each thread sums its own events by key and pane. Nothing is shuffled or merged.
fn bare((work, expected): (Work, u64)) -> [f64; 1] {
    let half = |half| {
        let (mut sums, mut check) = (foldhash::HashMap::<u64, i64>::default(), 0u64);
        for pane in 0..work.events / MILLION {
            let events = (pane * MILLION / 2..(pane + 1) * MILLION / 2).map(|n| event(2 * n + half, work.keys));
            events.for_each(|event| *sums.entry(event.key).or_default() += event.value);
            let figures = sums.drain().map(|(key, value)| figure(Event { key, value, at: pane * SLIDE }, work.length));
            check = figures.fold(check, u64::wrapping_add);
        }
        check
    };
    [jobs::rate(work.events, expected, || {
        let (even, odd) = jobs::on_two_cores(|| half(0), || half(1));
        even.wrapping_add(odd)
    })]
}

/// The rate, and how many checkpoints were taken.
fn ours((work, expected): (Work, u64), config: Config) -> [f64; 2] {
    let (topology, check) = (Topology::new("sums"), Check::default());
    let source = |half| spout::iter((0..work.events / 2).map(move |n| event(2 * n + half, work.keys)));
    let sums = topology
        .spouts("events", [source(0), source(1)])
        .event_time(|event| event.at as i64)
        .lag(Duration::ZERO)
        .quiet_after(Duration::MAX)
        .key_by(|event| event.key)
        .tasks(2)
        .sliding(Duration::from_millis(work.length), Duration::from_millis(SLIDE))
        .sum(|event| event.value);
    check.sum(sums, |sum| (sum.key + sum.end as u64).wrapping_mul(sum.value as u64));
    let (rate, report) = check.run(topology, config, work.events, expected);
    [rate, check::checkpoints(&report)]
}

pub fn compare() {
    let mut jvms = None;
    for (name, keys, length, [for_us, for_peers, _]) in CASES {
        let title = format!("P9: {name}");
        if wanted(&title) {
            let jvms = jvms.get_or_insert_with(Jvm::both);
            Jvm::warm_up(jvms, checked(8, 10_000, length).0);
            let ([jet, flink], (work, expected)) = (jvms, checked(for_peers, keys, length));
            let (for_us, lead) = (checked(for_us, keys, length), if keys < MILLION { 25.0 } else { 5.0 });
            Comparison::new(title, RATE)
                .with("spoutline", || [ours(for_us, Config::default())[0]])
                .with("Jet", || jet.run(work, expected))
                .with("Flink", || flink.run(work, expected))
                .with("Two bare threads, summing panes only", || bare(for_us))
                .target(Target::new("P9", format!("Sums, {name}"), lead).against(&["Jet", "Flink"]))
                .run();
        }
    }
}

pub fn checkpoints() {
    // With few keys, tumbling windows have a tenth of the state of sliding ones, and nothing more to show.
    for &(name, keys, length, [.., millions]) in &CASES[1..] {
        let title = format!("Checkpoints: {name}");
        if wanted(&title) {
            let (work, mut gaps) = (checked(millions, keys, length), Vec::new());
            Comparison::new(title, RATE)
                .with("With a state directory", || {
                    let directory = tempfile::tempdir().unwrap();
                    let [rate, checkpoints] = ours(work, Config::default().state_dir(directory.path()));
                    gaps.push(work.0.events as f64 / rate / 1e6 / checkpoints);
                    [rate]
                })
                .with("No state directory", || [ours(work, Config::default())[0]])
                .target(Target::new("P9", format!("Rate with checkpoints, {name}"), 0.9))
                .run();
            // Slow checkpoints are spaced out, so the rate alone could meet its target with too few.
            Comparison::new(format!("Checkpoints: {name}, how often"), [("Seconds for each", Better::Lower)])
                .with("The same runs", || [gaps.pop().unwrap()])
                .target(Target::bound("P9", format!("Seconds for each checkpoint, {name}"), 1.1))
                .run();
        }
    }
}
