//! What each kind of window, aggregate and keyed operator costs for an event.

mod cases;

use std::time::Duration;

use criterion::{Criterion, SamplingMode, Throughput, criterion_group, criterion_main};

fn windows(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("windows");
    group.throughput(Throughput::Elements(cases::EVENTS)).sample_size(10).sampling_mode(SamplingMode::Flat);
    group.warm_up_time(Duration::from_millis(50)).measurement_time(Duration::from_millis(500));
    for (name, case) in cases::CASES {
        group.bench_function(*name, |bencher| bencher.iter(|| cases::run(*case, 1)));
    }
}

criterion_group!(benches, windows);
criterion_main!(benches);
