//! Every job ends in a sum of one figure for each result, which must be what a plain loop makes it.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Instant;

use spoutline::{Bolt, Config, Outcome, Output, Report, Stream, Topology};

#[derive(Default)]
pub struct Check(Arc<AtomicU64>);

impl Check {
    pub fn sum<T: Send + 'static>(&self, results: Stream<T>, figure: impl Fn(T) -> u64 + Clone + Send + 'static) {
        results.tasks(2).sink("check", Sum { own: 0, total: self.0.clone(), figure });
    }

    /// Runs the job on two workers, and gives millions of `events` a second.
    pub fn run(self, topology: Topology, config: Config, events: u64, expected: u64) -> (f64, Report) {
        let started = Instant::now();
        let report = topology.start(config.workers(2)).unwrap().join().unwrap();
        let took = started.elapsed();
        assert_eq!(self.0.load(Relaxed), expected, "wrong results");
        (events as f64 / took.as_secs_f64() / 1e6, report)
    }
}

#[derive(Clone)]
struct Sum<F> {
    own: u64,
    total: Arc<AtomicU64>,
    figure: F,
}

impl<T, F: Fn(T) -> u64 + Send + 'static> Bolt<T> for Sum<F> {
    type Out = ();

    fn execute(&mut self, result: T, _: &mut Output<()>) -> Outcome {
        self.own = self.own.wrapping_add((self.figure)(result));
        Ok(())
    }

    fn flush(&mut self, _: &mut Output<()>) -> Outcome {
        self.total.fetch_add(std::mem::take(&mut self.own), Relaxed);
        Ok(())
    }
}

/// How many checkpoints a job took.
pub fn checkpoints(report: &Report) -> f64 {
    report.metrics.samples().iter().find(|sample| sample.name == "checkpoints").map_or(0.0, |sample| sample.value)
}
