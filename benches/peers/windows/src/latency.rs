//! Whether large state holds anything up: while its table grows, is checkpointed, or is shown in early results.

use std::cell::Cell;
use std::rc::Rc;
use std::sync::{Arc, OnceLock, mpsc};
use std::time::{Duration, Instant};

use harness::{Comparison, Histogram, Sweep};
use spoutline::{Bolt, Config, Emitter, Next, Outcome, Output, Spout, Stream, Topology, spout};

use crate::check::{self, Check};
use crate::{MILLION, below, mix};

const RUN: Duration = Duration::from_millis(1_000);

/// Often enough that a run has several.
const CHECKPOINT_EVERY: Duration = Duration::from_millis(400);

/// One result in this many is timed, so that timing is not most of the work.
const SAMPLE: u64 = 16;

/// How many events each window has.
const WINDOW: u64 = 250_000;

/// Each event's number and key. There are steadily more keys, until `grown` events have made it a million.
fn events(count: u64, grown: u64) -> impl Iterator<Item = (u64, u64)> + Clone + use<> {
    let step = (MILLION << 32) / grown;
    (0..count).map(move |n| {
        let [before, keys] = [n, n + 1].map(|n| ((n.min(grown) * step) >> 32) + 1);
        (n, if keys > before { before } else { below(keys, mix(n)) })
    })
}

/// A spout at a fixed rate, which notes when its first event was due.
struct Noted<S>(S, Arc<OnceLock<Instant>>);

impl<S: Spout> Spout for Noted<S> {
    type Item = S::Item;

    fn next(&mut self, out: &mut Emitter<S::Item>) -> Outcome<Next> {
        self.1.get_or_init(|| out.now());
        self.0.next(out)
    }
}

/// Adds up results, and records how long after the event that made it due each has come.
struct Timer {
    first: Arc<OnceLock<Instant>>,
    gap: f64,
    turn: Vec<u64>,
    results: u64,
    times: Histogram<u64>,
    sum: u64,
    done: mpsc::Sender<(Histogram<u64>, u64)>,
}

impl Bolt<(u64, u64)> for Timer {
    type Out = ();

    fn execute(&mut self, (n, count): (u64, u64), _: &mut Output<()>) -> Outcome {
        self.turn.extend(self.results.is_multiple_of(SAMPLE).then_some(n));
        (self.results, self.sum) = (self.results + 1, self.sum + count);
        Ok(())
    }

    fn flush(&mut self, _: &mut Output<()>) -> Outcome {
        let now = self.first.get().map_or(0, |first| first.elapsed().as_nanos() as u64);
        self.turn.drain(..).for_each(|n| self.times += now.saturating_sub((n as f64 * self.gap) as u64));
        Ok(())
    }

    fn finish(&mut self, _: &mut Output<()>) -> Outcome {
        Ok(self.done.send((self.times.clone(), self.sum))?)
    }
}

/// A job that counts each key's events.
#[derive(Clone, Copy)]
enum Counting {
    /// With a result for each event, while the keys grow.
    Running,
    /// In tumbling windows, with all the keys from the start.
    Windowed,
}

impl Counting {
    /// Gives each count with the number of the event that made it due.
    fn count(self, events: Stream<(u64, u64)>) -> Stream<(u64, u64)> {
        match self {
            Self::Running => events.key_by(|(_, key)| *key).map_with_state(Duration::MAX, |count: &mut u64, (n, _)| {
                *count += 1;
                (n, *count)
            }),
            Self::Windowed => {
                let timed = events.event_time(|(n, _)| n / WINDOW).lag(Duration::ZERO).quiet_after(Duration::MAX);
                let counts = timed.key_by(|(n, _)| below(MILLION, mix(*n))).tumbling(Duration::from_millis(1)).count();
                counts.map(|count| (count.end as u64 * WINDOW, count.value))
            }
        }
    }

    fn sum_of_counts(self, events: impl Iterator<Item = (u64, u64)>) -> u64 {
        let mut counts = vec![0u64; MILLION as usize + 1];
        events.for_each(|(_, key)| counts[key as usize] += 1);
        match self {
            Self::Running => counts.into_iter().map(|count| count * (count + 1) / 2).sum(),
            Self::Windowed => counts.into_iter().sum(),
        }
    }

    /// Runs on one worker, which leaves the other core to write checkpoints.
    fn paced(self, per_second: f64, count: u64, grown: u64, durable: bool) -> Histogram<u64> {
        let (topology, (done, ending)) = (Topology::new("counts"), mpsc::channel());
        let (first, gap, directory) = (Arc::new(OnceLock::new()), 1e9 / per_second, tempfile::tempdir().unwrap());
        let spout = Noted(spout::rate(per_second, events(count, grown)), first.clone());
        let timer = Timer { first, gap, turn: Vec::new(), results: 0, times: harness::histogram(), sum: 0, done };
        self.count(topology.spout("events", spout)).sink("timer", timer);
        let config = Config::default().workers(1);
        let config =
            if durable { config.state_dir(directory.path()).checkpoint_every(CHECKPOINT_EVERY) } else { config };
        let report = topology.start(config).unwrap().join().unwrap();
        let (times, sum) = ending.recv().unwrap();
        assert_eq!(sum, self.sum_of_counts(events(count, grown)), "wrong counts");
        assert!(!durable || check::checkpoints(&report) > 1.0, "no checkpoint while it ran");
        times
    }

    /// Events a second with nearly all of the million keys there, which is when the job is slowest.
    fn top_rate(self, durable: bool) -> f64 {
        let count = 20 * MILLION;
        // All are due at once, so the latest tells how long they took.
        count as f64 * 1e9 / self.paced(1e15, count, MILLION, durable).max() as f64
    }

    /// The machine's speed drifts, so each round finds the top rates afresh.
    fn compare(self, title: &str) -> Comparison<'static, 5> {
        let mut comparison = Comparison::latency(title);
        for (durable, words) in [(false, ""), (true, ", with checkpoints")] {
            let top = Rc::new(Cell::new(0.0));
            for percent in [90, 50, 10] {
                let top = top.clone();
                comparison = comparison.with(format!("{percent}% of top rate{words}"), move || {
                    if percent == 90 {
                        top.set(self.top_rate(durable));
                    }
                    let per_second = top.get() * f64::from(percent) / 100.0;
                    let count = ((per_second * RUN.as_secs_f64()) as u64).next_multiple_of(WINDOW);
                    harness::percentiles(&self.paced(per_second, count, count, durable))
                });
            }
        }
        comparison
    }
}

/// How late a thread that only reads the clock is, for something due each microsecond.
fn bare_thread() -> Histogram<u64> {
    let (first, mut times, mut due) = (Instant::now(), harness::histogram(), 0);
    while due < RUN.as_nanos() as u64 {
        let now = first.elapsed().as_nanos() as u64;
        while due <= now {
            times += now - due;
            due += 1_000;
        }
    }
    times
}

pub fn compare() {
    let bare = || harness::percentiles(&bare_thread());
    Counting::Running.compare("Latency of keyed state").with("A bare spinning thread", bare).run();
    Counting::Windowed.compare("Latency of window results").run();
}

/// The longest turn, in milliseconds, of two tasks that have one open window over all of their keys.
fn longest_turn(keys: u64, early: bool, durable: bool) -> f64 {
    let (topology, check, directory) = (Topology::new("turns"), Check::default(), tempfile::tempdir().unwrap());
    let events = topology.spout("keys", spout::iter((0..2 * keys).map(move |n| n % keys)));
    let windows = events.event_time(|_| 0i64).key_by(|key| *key).tasks(2).named("window").tumbling(RUN);
    let counts = if early { windows.early_results(Duration::from_millis(5)) } else { windows }.count();
    check.sum(counts, |count| count.value * u64::from(count.is_final));
    let config = Config::default();
    let config =
        if durable { config.state_dir(directory.path()).checkpoint_every(Duration::from_millis(5)) } else { config };
    check.run(topology, config, 2 * keys, 2 * keys).1.stage("window").unwrap().longest_turn.as_secs_f64() * 1e3
}

pub fn longest_turns() {
    Sweep::new("Longest turn", "At 1 M keys, ms")
        .case("Growing", |scale| longest_turn(scale * MILLION, false, false))
        .case("With early results", |scale| longest_turn(scale * MILLION, true, false))
        .case("With checkpoints", |scale| longest_turn(scale * MILLION, false, true))
        .run();
}
