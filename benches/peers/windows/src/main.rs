//! Everything that stands beside Flink and Jet, and windows and keyed state by themselves.

mod check;
mod engine;
mod jvm;
mod latency;
mod nexmark;
mod sums;

use harness::Better;

const MILLION: u64 = 1_000_000;
const RATE: [(&str, Better); 1] = [("M events/s", Better::Higher)];

/// 64 random-looking bits for each number. `jvm/Work.java` has the same.
#[inline]
fn mix(n: u64) -> u64 {
    let mixed = n.wrapping_mul(0x9E37_79B9_7F4A_7C15);
    (mixed ^ (mixed >> 32)).wrapping_mul(0x9E37_79B9_7F4A_7C15)
}

/// A number below `bound`, from the upper half of `bits`.
#[inline]
fn below(bound: u64, bits: u64) -> u64 {
    ((bits >> 32) * bound) >> 32
}

fn main() {
    sums::compare();
    sums::checkpoints();
    engine::compare();
    nexmark::compare();
    latency::compare();
    latency::longest_turns();
}
