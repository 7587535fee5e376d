//! The engine beside timely, disruptor-rs, crossbeam and bare threads, on the first two cores.

mod handles;
mod hop;
mod idle;
mod primes;
mod throughput;
mod wide;

fn main() {
    if let Some(stages) = std::env::args().nth(1) {
        return idle::child(stages.parse().unwrap());
    }
    throughput::compare();
    primes::compare();
    hop::compare();
    idle::compare();
    wide::measure();
    handles::measure();
}
