//! A job's allocations and threads. This is a separate test binary because it measures the whole process.

use std::alloc::System;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use spoutline::{Config, Spout, Topology, sink, spout};
use stats_alloc::{INSTRUMENTED_SYSTEM, Region, StatsAlloc};

#[global_allocator]
static ALLOCATOR: &StatsAlloc<System> = &INSTRUMENTED_SYSTEM;

fn count_threads() -> usize {
    std::fs::read_dir("/proc/self/task").unwrap().count()
}

#[test]
fn a_steady_job_allocates_nothing_and_a_stopped_one_leaves_no_thread() {
    let (threads_before, seen) = (count_threads(), Arc::new(AtomicU64::new(0)));
    let count = seen.clone();
    let topology = Topology::new("steady");
    let numbers = topology.spout("numbers", spout::iter(0u64..).reliable().timeout(None));
    let (left, right) = numbers.shuffle().tasks(2).flat_map(|n| [n, n + 1]).tee();
    let (even, odd) = left.by_key(|n| *n).tasks(2).partition(|n| n % 2 == 0);
    even.merge(odd)
        .merge(right.filter(|n| n % 3 == 0))
        .sink("count", sink::for_each(move |_| _ = count.fetch_add(1, Relaxed)));
    let job = topology.start(Config::default().batch_size(64)).unwrap();

    // Buffers grow until each has seen its largest batch. From then on, 50,000 tuples pass with no allocation at all.
    let deadline = Instant::now() + Duration::from_secs(120);
    loop {
        let (region, target) = (Region::new(ALLOCATOR), seen.load(Relaxed) + 50_000);
        while seen.load(Relaxed) < target {
            std::thread::sleep(Duration::from_millis(1));
        }
        let change = region.change();
        if change.allocations + change.reallocations == 0 {
            break;
        }
        assert!(Instant::now() < deadline, "still allocating: {change:?}");
    }

    job.drain(Duration::from_secs(60)).unwrap();
    // A joined thread can stay listed for a moment.
    while count_threads() != threads_before {
        assert!(Instant::now() < deadline + Duration::from_secs(60), "a thread is still running");
        std::thread::yield_now();
    }
}
