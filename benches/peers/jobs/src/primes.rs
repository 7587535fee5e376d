//! Primes from one spout, shuffled to two tasks and acked.

use std::ops::Range;
use std::time::{Duration, Instant};

use crossbeam_channel::Sender;
use harness::Histogram;
use spoutline::{Emitter, Next, Outcome, Spout, Topology, sink, spout};

use crate::prime::{by_trial_division, is_prime};

fn found(numbers: impl Spout<Item = u64>, test: fn(u64) -> bool) -> u64 {
    let topology = Topology::new("primes");
    let numbers = topology.spout("numbers", numbers.reliable().max_pending(5_000));
    numbers.shuffle().tasks(2).filter(move |n| test(*n)).tasks(2).sink("count", sink::discard());
    let report = topology.start(crate::config()).unwrap().join().unwrap();
    assert_eq!(report.stages[0].acked, report.stages[0].emitted);
    report.stages[2].received
}

/// How many primes there are up to `limit`, by a sieve.
pub fn count_primes(limit: u64) -> u64 {
    let mut is_prime = vec![true; limit as usize + 1];
    for n in 2..=limit.isqrt() as usize {
        if is_prime[n] {
            is_prime[n * n..].iter_mut().step_by(n).for_each(|multiple| *multiple = false);
        }
    }
    is_prime[2..].iter().filter(|is_prime| **is_prime).count() as u64
}

/// Millions of numbers a second up to `limit`, by trial division.
pub fn primes(limit: u64) -> f64 {
    primes_by(limit, by_trial_division)
}

/// The same, by any test.
pub fn primes_by(limit: u64, test: fn(u64) -> bool) -> f64 {
    crate::rate(limit, count_primes(limit), || found(spout::iter(1..=limit), test))
}

/// Nanoseconds from when each number was due to its ack. The numbers are spread evenly over the first 20 million.
pub fn primes_latency(per_second: f64, duration: Duration) -> Histogram<u64> {
    let numbers = (0..(per_second * duration.as_secs_f64()) as u64).map(|n| n * 1_000_003 % 20_000_000 + 1);
    let (done, times) = crossbeam_channel::bounded(1);
    let spout = spout::rate(per_second, numbers.clone());
    let primes = found(Timed { spout, per_second, first: None, times: harness::histogram(), done }, by_trial_division);
    assert_eq!(primes, numbers.filter(|n| is_prime(*n)).count() as u64);
    times.recv().unwrap()
}

/// A spout at a fixed rate, which times its acks.
struct Timed<S> {
    spout: S,
    per_second: f64,
    first: Option<Instant>,
    times: Histogram<u64>,
    done: Sender<Histogram<u64>>,
}

impl<S: Spout> Spout for Timed<S> {
    type Item = S::Item;

    fn next(&mut self, out: &mut Emitter<S::Item>) -> Outcome<Next> {
        self.first.get_or_insert(out.now());
        self.spout.next(out)
    }

    fn ack(&mut self, ids: Range<u64>) {
        let (now, gap) = (self.first.unwrap().elapsed().as_nanos() as u64, 1e9 / self.per_second);
        ids.for_each(|id| self.times += now.saturating_sub((id as f64 * gap) as u64));
    }

    fn close(&mut self, _: &spoutline::Context) -> Outcome {
        Ok(self.done.send(self.times.clone())?)
    }
}
