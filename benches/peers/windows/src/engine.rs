//! The engine's own jobs beside Flink and Jet: a hop from one core to another, and primes.

use harness::{Comparison, Target, wanted};

use crate::jvm::{Jvm, Work};
use crate::{MILLION, RATE};

pub fn compare() {
    let title = "P1: u64 beside Flink and Jet";
    if wanted(title) {
        let (work, mut jvms) = (Work::new("hop", 20 * MILLION), Jvm::both());
        Jvm::warm_up(&mut jvms, work);
        let ([jet, flink], sum) = (&mut jvms, work.events * (work.events - 1) / 2);
        Comparison::new(title, RATE)
            .with("spoutline", || [jobs::hop(300 * MILLION)])
            .with("Jet", || jet.run(work, sum))
            .with("Flink", || flink.run(work, sum))
            .target(Target::new("P1", "`u64` to another core, beside Flink and Jet", 25.0))
            .run();
    }
    let title = "P3: primes beside Flink and Jet";
    if wanted(title) {
        let (work, mut jvms) = (Work::new("primes", 20 * MILLION), Jvm::both());
        Jvm::warm_up(&mut jvms, Work { events: 5 * MILLION, ..work });
        let ([jet, flink], primes) = (&mut jvms, jobs::count_primes(work.events));
        Comparison::new(title, RATE)
            .with("spoutline, shuffled and acked", || [jobs::primes(work.events)])
            .with("Jet", || jet.run(work, primes))
            .with("Flink", || flink.run(work, primes))
            .target(Target::new("P3", "Primes to 20 M, beside Flink and Jet", 1.0))
            .run();
    }
}
