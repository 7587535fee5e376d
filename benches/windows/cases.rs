//! A job for each kind of window, aggregate, keyed operator and key. The peer benchmarks run these too.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use spoutline::window::aggregate::{collect, count, max, mean, min, quantiles, top_n};
use spoutline::window::{ByValue, EventTime, Events, KeyState, Process, Table};
use spoutline::{Bolt, Config, Outcome, Output, Stream, Topology, spout};

/// The numbers of events and keys at scale 1. At any scale, the events span 20 s.
pub const EVENTS: u64 = 500_000;
const KEYS: u64 = 25_000;
const SECOND: Duration = Duration::from_secs(1);

/// Builds a job that ends in [`Job::expect`].
pub type Case = fn(&Job);

pub const CASES: &[(&str, Case)] = &[
    ("Tumbling count", |job| job.count_sliding(job.keyed(), 1)),
    ("The same, 100 keys", |job| job.count_sliding(by_key(job.events(|random| random % 100)), 1)),
    ("The same, Zipf keys", |job| job.count_sliding(by_key(job.zipf()), 1)),
    ("The same, 16 tasks", |job| job.count_sliding(job.keyed().tasks(16), 1)),
    ("The same, string keys", |job| {
        let events =
            job.string_keyed_events().event_time(|(_, at)| *at).quiet_after(Duration::MAX).key_by_ref(|(name, _)| name);
        job.expect(job.count, events.tasks(2).tumbling(SECOND).count(), |window| window.value);
    }),
    ("The same, processing time", |job| {
        let counts = job.uniform().key_by(|event| event.key).tasks(2).tumbling(SECOND).count();
        job.expect(job.count, counts, |window| window.value);
    }),
    ("The same, early results", |job| {
        let counts = job.keyed().tumbling(SECOND).early_results(SECOND / 100).count();
        job.expect(job.count, counts, |window| window.value * u64::from(window.is_final));
    }),
    ("The same, no key", |job| {
        let counts = job.uniform().event_time(|event| event.at).quiet_after(Duration::MAX).tumbling(SECOND).count();
        job.expect(job.count, counts, |window| window.value);
    }),
    ("Sliding count, 10 s", |job| job.count_sliding(job.keyed(), 10)),
    ("Sliding count, 100 s", |job| job.count_sliding(job.keyed(), 100)),
    ("Sessions", |job| job.expect(job.count, job.keyed().sessions(SECOND).count(), |window| window.value)),
    ("Sessions, Zipf keys", |job| {
        job.expect(job.count, by_key(job.zipf()).sessions(SECOND).count(), |window| window.value);
    }),
    ("Windows of 10 events", |job| job.expect(job.count, job.keyed().tumbling_count(10).count(), |ten| ten.value)),
    ("The same, sliding by 1", |job| {
        job.expect(job.count, job.keyed().sliding_count(10, 1).count(), |_| 1);
    }),
    ("Count, min, max and mean", |job| {
        let all = job.keyed().tumbling(SECOND).aggregate((count(), min(value), max(value), mean(value)));
        job.expect(job.count, all, |window| window.value.0);
    }),
    ("Top 10", |job| {
        let tops = job.keyed().tumbling(SECOND).aggregate((count(), top_n(10, value)));
        job.expect(job.count, tops, |window| window.value.0);
    }),
    ("Two quantiles", |job| {
        let both = job.keyed().tumbling(SECOND).aggregate((count(), quantiles([0.5, 0.99], value)));
        job.expect(job.count, both, |window| window.value.0);
    }),
    ("`collect`", |job| {
        job.expect(job.count, job.keyed().tumbling(SECOND).aggregate(collect()), |window| window.value.len() as u64);
    }),
    ("`cogroup` with a hundredth as many", |job| {
        let others = by_key(job.generate_events("others", job.count / 100, job.uniform_key()));
        let groups = job.keyed().tumbling(SECOND).cogroup(others);
        job.expect(job.count + job.count / 100, groups, |group| (group.value.0.len() + group.value.1.len()) as u64);
    }),
    ("`join` with an event for each key and window", |job| {
        let keys = job.keys;
        let each = (0..21 * keys).map(move |n| Event { key: n % keys, value: 0, at: n / keys * 1_000 });
        let pairs = job.keyed().tumbling(SECOND).join(by_key(job.topology.spout("others", spout::iter(each))));
        job.expect(job.count, pairs, |_| 1);
    }),
    ("`map_with_state`", |job| job.expect(job.count, job.keyed().map_with_state(SECOND, increment), |_| 1)),
    ("`map_with_state`, string keys", |job| {
        let events =
            job.string_keyed_events().event_time(|(_, at)| *at).quiet_after(Duration::MAX).key_by_ref(|(name, _)| name);
        job.expect(job.count, events.tasks(2).map_with_state(SECOND, increment), |_| 1);
    }),
    ("`process` with timers", |job| job.expect(job.count, job.keyed().process(Batcher), |events| events)),
    ("`dedup`", |job| job.expect(job.keys, job.keyed().dedup(60 * SECOND), |_| 1)),
    ("`enrich`", |job| {
        let table = Table::new(vec![1; job.keys as usize]);
        job.expect(job.count, job.uniform().tasks(2).enrich(&table, |event, ones| ones[event.key as usize]), |one| one);
    }),
];

/// Runs a case on two workers with `scale` times the events and keys, and checks that every event is accounted for.
pub fn run(case: Case, scale: u64) {
    let (expected, actual) = Default::default();
    let job = Job { topology: Topology::new("windows"), count: EVENTS * scale, keys: KEYS * scale, expected, actual };
    case(&job);
    job.topology.start(Config::default().workers(2)).unwrap().join().unwrap();
    assert_eq!(job.actual.load(Relaxed), job.expected.load(Relaxed));
}

#[derive(Clone, Serialize, Deserialize)]
struct Event {
    key: u64,
    value: u64,
    at: u64,
}

type Keyed<A, B> = Events<Event, EventTime<A>, ByValue<B>>;

trait Field: Fn(&Event) -> u64 + Clone + Send + Sync + 'static {}

impl<F: Fn(&Event) -> u64 + Clone + Send + Sync + 'static> Field for F {}

fn by_key(events: Stream<Event>) -> Keyed<impl Field, impl Field> {
    events.event_time(|event| event.at).quiet_after(Duration::MAX).key_by(|event| event.key).tasks(2)
}

fn value(event: &Event) -> u64 {
    event.value
}

fn increment<T>(events: &mut u64, _: T) -> u64 {
    *events += 1;
    *events
}

pub struct Job {
    topology: Topology,
    count: u64,
    keys: u64,
    expected: AtomicU64,
    actual: Arc<AtomicU64>,
}

impl Job {
    /// Two sources of events that are up to half a second out of order. `key` is given 32 random bits.
    fn generate_events(
        &self,
        name: &str,
        count: u64,
        key: impl Fn(u64) -> u64 + Copy + Send + 'static,
    ) -> Stream<Event> {
        let step = 40_000.0 / count as f64;
        let source = |seed| {
            let mut random = fastrand::Rng::with_seed(seed);
            spout::iter((0..count / 2).map(move |n| {
                let bits = random.u64(..);
                let at = (n as f64 * step) as u64 + (((bits >> 16 & 0xFFFF) * 500) >> 16);
                Event { key: key(bits >> 32), value: bits & 0xFFFF, at }
            }))
        };
        self.topology.spouts(name, [source(count), source(count + 1)])
    }

    fn events(&self, key: impl Fn(u64) -> u64 + Copy + Send + 'static) -> Stream<Event> {
        self.generate_events("events", self.count, key)
    }

    fn uniform_key(&self) -> impl Fn(u64) -> u64 + Copy + use<> {
        let keys = self.keys;
        move |random| (random * keys) >> 32
    }

    fn uniform(&self) -> Stream<Event> {
        self.events(self.uniform_key())
    }

    /// The frequency of key `k` is about proportional to `1 / k`.
    fn zipf(&self) -> Stream<Event> {
        let bits = (self.keys as f32).log2() / u32::MAX as f32;
        self.events(move |random| (random as f32 * bits).exp2() as u64)
    }

    fn string_keyed_events(&self) -> Stream<(String, u64)> {
        self.uniform().tasks(2).map(|event| (format!("customer-{:012}", event.key), event.at))
    }

    fn keyed(&self) -> Keyed<impl Field + use<>, impl Field + use<>> {
        by_key(self.uniform())
    }

    fn count_sliding(&self, events: Keyed<impl Field, impl Field>, seconds: u32) {
        let counts = events.sliding(seconds * SECOND, SECOND).count();
        self.expect(self.count * u64::from(seconds), counts, |window| window.value);
    }

    /// Ends the job in a sink that sums `count_events` over `results`. The sum must equal `total`.
    fn expect<T: Send + 'static>(
        &self,
        total: u64,
        results: Stream<T>,
        count_events: impl Fn(T) -> u64 + Clone + Send + 'static,
    ) {
        self.expected.store(total, Relaxed);
        results.tasks(2).sink("total", TotalSink { subtotal: 0, total: self.actual.clone(), count_events });
    }
}

#[derive(Clone)]
struct TotalSink<F> {
    /// This task's sum, which `finish` adds to `total`.
    subtotal: u64,
    total: Arc<AtomicU64>,
    count_events: F,
}

impl<T, F: Fn(T) -> u64 + Send + 'static> Bolt<T> for TotalSink<F> {
    type Out = ();

    fn execute(&mut self, result: T, _: &mut Output<()>) -> Outcome {
        self.subtotal += (self.count_events)(std::hint::black_box(result));
        Ok(())
    }

    fn finish(&mut self, _: &mut Output<()>) -> Outcome {
        self.total.fetch_add(self.subtotal, Relaxed);
        Ok(())
    }
}

/// Emits how many events a key has had, a second after the first of them.
#[derive(Clone)]
struct Batcher;

impl Process<u64, Event> for Batcher {
    type State = u64;
    type Out = u64;

    fn event(&mut self, event: Event, key: &mut KeyState<u64, u64>, _: &mut Output<u64>) -> Outcome {
        if increment(key.state, event) == 1 {
            key.set_timer(key.time() + 1_000);
        }
        Ok(())
    }

    fn timer(&mut self, key: &mut KeyState<u64, u64>, out: &mut Output<u64>) -> Outcome {
        out.emit(*key.state);
        key.forget();
        Ok(())
    }
}
