//! Runs a range of seeds on all cores. `SPOUTLINE_SEEDS=FIRST..END`, or one seed, replaces the default range.

use std::ops::Range;
use std::panic::catch_unwind;
use std::sync::atomic::{AtomicU64, Ordering};
use std::thread;

use parking_lot::Mutex;
use spoutline::testing::{Mismatch, simulate, simulate_on_threads};

/// No further seed is started once this many have failed.
const MAX_FAILURES: usize = 20;

fn read_seed_range(default: Range<u64>) -> Range<u64> {
    let Ok(text) = std::env::var("SPOUTLINE_SEEDS") else { return default };
    let parse_seed = |seed: &str| seed.parse::<u64>().expect("SPOUTLINE_SEEDS must be `SEED` or `FIRST..END`");
    match text.split_once("..") {
        Some((first, end)) => parse_seed(first)..parse_seed(end),
        None => parse_seed(&text)..parse_seed(&text) + 1,
    }
}

fn check_seeds(seeds: Range<u64>, simulate_seed: fn(u64) -> Result<(), Mismatch>) {
    let (next_seed, failures) = (AtomicU64::new(seeds.start), Mutex::new(Vec::new()));
    let run_seeds = || {
        while failures.lock().len() < MAX_FAILURES {
            let seed = next_seed.fetch_add(1, Ordering::Relaxed);
            if seed >= seeds.end {
                break;
            }
            match catch_unwind(|| simulate_seed(seed)) {
                Ok(Ok(())) => {}
                Ok(Err(mismatch)) => failures.lock().push((seed, mismatch.to_string())),
                Err(_) => failures.lock().push((seed, format!("seed {seed}: the simulation panicked"))),
            }
        }
    };
    let thread_count = thread::available_parallelism().map_or(1, usize::from);
    thread::scope(|scope| (0..thread_count).for_each(|_| _ = scope.spawn(run_seeds)));
    let mut failures = failures.into_inner();
    failures.sort();
    let messages: Vec<_> = failures.into_iter().map(|(_, message)| message).collect();
    assert!(messages.is_empty(), "{} seed(s) of {seeds:?} failed:\n{}", messages.len(), messages.join("\n"));
}

#[test]
fn results_match_the_batch_model_on_the_virtual_clock() {
    check_seeds(read_seed_range(0..400), simulate);
}

/// Under the test kit every stage counts as fallible. Only a real start omits the retry points that nothing needs.
#[test]
fn results_match_the_batch_model_on_threads() {
    check_seeds(read_seed_range(0..30), simulate_on_threads);
}

/// Each of these once failed, in a way that about one seed in 100,000 reaches. A change to the generator invalidates them.
#[test]
fn results_match_the_batch_model_for_rare_scenarios() {
    [54_768, 58_436, 67_628, 75_248, 80_009].into_iter().for_each(|seed| simulate(seed).unwrap());
}
