//! The engine's hot paths. `benches/peers` has the comparisons, and a wider range of inputs.

#[path = "../examples/primes/prime.rs"]
mod prime;

use std::hint::black_box;
use std::time::Duration;

use criterion::{Criterion, Throughput, criterion_group, criterion_main};
use spoutline::{Config, Idle, Spout, Stream, Topology, sink, spout};

type Shape = fn(Stream<u64>) -> Stream<u64>;

/// Measures the time for `tuples` to pass through `shape` to a sink with `tasks` tasks.
fn measure_job(tuples: u64, acked: bool, tasks: usize, shape: impl Fn(Stream<u64>) -> Stream<u64>) -> Duration {
    let (topology, numbers) = (Topology::new("bench"), spout::iter(0..tuples));
    let numbers = if acked { topology.spout("in", numbers.reliable()) } else { topology.spout("in", numbers) };
    shape(numbers).tasks(tasks).sink("end", sink::for_each(|n| _ = black_box(n)));
    let report = topology.start(Config::default()).unwrap().join().unwrap();
    assert!(report.stage("end").unwrap().received >= tuples);
    report.elapsed
}

fn primes(c: &mut Criterion) {
    let mut group = c.benchmark_group("prime test");
    group.throughput(Throughput::Elements(10_000));
    for (name, test, from) in [
        ("trial division from 10 M", prime::by_trial_division as fn(u64) -> bool, 10_000_000),
        ("Miller-Rabin from 10 M", prime::is_prime, 10_000_000),
        ("Miller-Rabin from 2^63", prime::is_prime, 1 << 63),
    ] {
        group.bench_function(name, |b| b.iter(|| (from..from + 10_000).filter(|n| test(black_box(*n))).count()));
    }
}

fn hops(c: &mut Criterion) {
    let shapes: [(_, _, Shape); 4] = [
        ("hop", 1, Stream::shuffle),
        ("fused map", 1, |stream| stream.map(|n| n + 1)),
        ("shuffle", 2, Stream::shuffle),
        ("by key", 2, |stream| stream.by_key(|n| *n)),
    ];
    for (title, acked) in [("untracked", false), ("acked", true)] {
        let mut group = c.benchmark_group(title);
        group.throughput(Throughput::Elements(1));
        for (name, tasks, shape) in shapes {
            group.bench_function(name, |b| b.iter_custom(|tuples| measure_job(tuples, acked, tasks, shape)));
        }
    }
}

fn hop_latency(c: &mut Criterion) {
    for idle in [Idle::Spin, Idle::Park] {
        let ((input, spout), topology) = (spout::input(1), Topology::new("bench"));
        topology.spout("in", spout).sink("end", sink::discard());
        let _job = topology.start(Config::default().idle(idle)).unwrap();
        let round_trip = || input.send_with_receipt(0).unwrap().wait().unwrap();
        c.bench_function(&format!("hop latency, send to receipt, {idle:?}"), |b| b.iter(round_trip));
    }
}

criterion_group! {
    name = benches;
    config = Criterion::default().sample_size(10).warm_up_time(Duration::from_millis(200)).measurement_time(Duration::from_millis(600));
    targets = primes, hops, hop_latency
}
criterion_main!(benches);
