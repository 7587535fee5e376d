//! Shared test helpers: an event type, and a job fixture.

use std::time::{Duration, UNIX_EPOCH};

use serde::{Deserialize, Serialize};
use spoutline::sink::{self, OutputHandle};
use spoutline::testing::{Feed, TestJob, feed};
use spoutline::window::{ByValue, EventTime, Events, Windowed};
use spoutline::{Config, Report, Stream, Topology};

/// The initial time of the virtual wall clock: a multiple of every window length in use.
pub const NOW: i64 = 1_800_000_000_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Event {
    pub key: u8,
    pub at: i64,
    pub value: i64,
}

pub type ByKey = Events<Event, EventTime<fn(&Event) -> i64>, ByValue<fn(&Event) -> u8>>;

/// Uses each event's `at` as its timestamp and `key` as its key.
pub fn keyed(events: Stream<Event>) -> ByKey {
    events.event_time((|event| event.at) as fn(&Event) -> i64).key_by((|event| event.key) as fn(&Event) -> u8)
}

pub fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

pub fn collect<T: Send + 'static>(stream: Stream<T>, name: &str) -> OutputHandle<T> {
    let (items, sink) = sink::collect();
    stream.sink(name, sink);
    items
}

pub fn start(topology: Topology, seed: u64, config: Config) -> TestJob {
    TestJob::with(topology, seed, config, UNIX_EPOCH + ms(NOW as u64)).unwrap()
}

/// Returns the sum of the metric samples named `name`.
pub fn get_metric(report: &Report, name: &str) -> f64 {
    let samples: Vec<_> = report.metrics.samples().iter().filter(|sample| sample.name == name).collect();
    assert!(!samples.is_empty(), "no sample is called {name}");
    samples.iter().map(|sample| sample.value).sum()
}

/// A job with `N` inputs and one output.
pub struct Fixture<T, const N: usize = 1> {
    pub feeds: [Feed<Event>; N],
    pub output: OutputHandle<T>,
    pub job: TestJob,
}

impl<T: Send + 'static> Fixture<T> {
    pub fn new(build: impl FnOnce(Stream<Event>) -> Stream<T>) -> Self {
        Self::with_inputs(|[input]| build(input))
    }

    pub fn send(&mut self, key: u8, at: i64) -> Vec<T> {
        self.send_to(0, key, at)
    }
}

impl<T: Send + 'static, const N: usize> Fixture<T, N> {
    pub fn with_inputs(build: impl FnOnce([Stream<Event>; N]) -> Stream<T>) -> Self {
        let topology = Topology::new("test");
        let mut feeds = Vec::new();
        let inputs = std::array::from_fn(|index| {
            let (input, spout) = feed();
            feeds.push(input);
            topology.spout(&format!("input-{index}"), spout)
        });
        let output = collect(build(inputs), "output");
        Self { feeds: feeds.try_into().unwrap(), output, job: start(topology, 1, Config::default()) }
    }

    /// Sends an event whose value is 1, and returns the resulting output.
    pub fn send_to(&mut self, input: usize, key: u8, at: i64) -> Vec<T> {
        self.feeds[input].send(Event { key, at, value: 1 });
        self.advance(0)
    }

    /// Advances the virtual clock by `millis`, and returns the new output.
    pub fn advance(&mut self, millis: u64) -> Vec<T> {
        self.job.advance(ms(millis));
        self.output.take()
    }

    pub fn get_metric(&self, name: &str) -> f64 {
        get_metric(&self.job.report(), name)
    }

    pub fn drain(self) -> Vec<T> {
        self.job.drain().unwrap();
        self.output.take()
    }
}

/// Counts each key's events in tumbling windows of 1 s.
pub fn count_each_second(events: Stream<Event>) -> Stream<Windowed<u8, u64>> {
    keyed(events).tumbling(ms(1_000)).count()
}

/// A final result.
pub fn final_result<K, V>(key: K, start: i64, end: i64, value: V) -> Windowed<K, V> {
    Windowed::new(key, start, end, value)
}
