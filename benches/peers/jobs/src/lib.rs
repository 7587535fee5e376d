//! spoutline's side of the engine's comparisons, which stands beside Rust peers, Flink, Jet and Storm alike.

#[path = "../../../../examples/primes/prime.rs"]
pub mod prime;
mod primes;
pub mod sum;

use std::sync::LazyLock;
use std::time::Instant;

pub use primes::{count_primes, primes, primes_by, primes_latency};
use spoutline::Config;

/// The first two cores of the process, as they were when first asked for.
pub fn cores() -> [usize; 2] {
    static CORES: LazyLock<Vec<core_affinity::CoreId>> = LazyLock::new(|| core_affinity::get_core_ids().unwrap());
    [CORES[0].id, CORES[1].id]
}

/// Runs `first` and `second` at the same time, each on its own core.
pub fn on_two_cores<A: Send, B: Send>(first: impl FnOnce() -> A + Send, second: impl FnOnce() -> B + Send) -> (A, B) {
    std::thread::scope(|scope| {
        let first = scope.spawn(|| (pin(0), first()).1);
        let second = scope.spawn(|| (pin(1), second()).1);
        (first.join().unwrap(), second.join().unwrap())
    })
}

/// Pins the calling thread to the first or the second of those cores.
pub fn pin(nth: usize) {
    assert!(core_affinity::set_for_current(core_affinity::CoreId { id: cores()[nth] }));
}

/// The defaults, on those two cores.
pub fn config() -> Config {
    Config::default().cores(cores())
}

/// Millions of `items` a second, for a `run` that must give `expected`.
pub fn rate(items: u64, expected: u64, run: impl FnOnce() -> u64) -> f64 {
    let started = Instant::now();
    assert_eq!(run(), expected);
    items as f64 / started.elapsed().as_secs_f64() / 1e6
}

/// Millions of `u64` a second from a spout to a sum on the other core.
pub fn hop(tuples: u64) -> f64 {
    sum_of_numbers(tuples, false)
}

/// The same, with every tuple acked.
pub fn acked_hop(tuples: u64) -> f64 {
    sum_of_numbers(tuples, true)
}

fn sum_of_numbers(tuples: u64, acked: bool) -> f64 {
    rate(tuples, tuples * (tuples - 1) / 2, || sum::run::<u64>(sum::Work { tuples, keyed: false }, acked, false))
}
