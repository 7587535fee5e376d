//! The primes up to 20 M on two cores.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use harness::{Better, Comparison, Target};
use jobs::prime::{by_trial_division, is_prime};

use jobs::on_two_cores;

const LIMIT: u64 = 20_000_000;

/// Each thread takes the next thousand numbers, so neither waits for the other.
fn bare(test: fn(u64) -> bool) -> u64 {
    let next = AtomicU64::new(1);
    let count = || {
        let chunks = std::iter::repeat_with(|| next.fetch_add(1_000, Relaxed)).take_while(|first| *first <= LIMIT);
        chunks.flat_map(|first| first..first + 1_000).filter(|n| test(*n)).count() as u64
    };
    let (first, second) = on_two_cores(count, count);
    first + second
}

fn rates(name: &str, test: fn(u64) -> bool) -> Comparison<'static, 1> {
    let test = std::hint::black_box(test);
    Comparison::new(format!("P3: primes to 20 M by {name}"), [("M numbers/s", Better::Higher)])
        .with("spoutline, shuffled and acked", move || [jobs::primes_by(LIMIT, test)])
        .with("Two bare threads", move || [jobs::rate(LIMIT, jobs::count_primes(LIMIT), || bare(test))])
}

pub fn compare() {
    rates("trial division", by_trial_division).target(Target::new("P3", "Primes, shuffled and acked", 0.95)).run();
    rates("Miller-Rabin", is_prime).run();

    // With the same numbers and timing. All 5 M are due at once, so the latest tells how long they took.
    let top = || 5e6 * 1e9 / jobs::primes_latency(1e15, Duration::from_nanos(5)).max() as f64;
    let at = |share: f64| move || harness::percentiles(&jobs::primes_latency(top() * share, Duration::from_secs(1)));
    Comparison::latency("Primes, from due to acked")
        .with("10% of top rate", at(0.1))
        .with("50% of top rate", at(0.5))
        .with("90% of top rate", at(0.9))
        .with("A bare spinning hop", || crate::hop::bare(true))
        .run();
}
