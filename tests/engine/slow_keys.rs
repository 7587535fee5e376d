//! One slow task of a keyed stage applies back-pressure to the spout, however fast the other tasks are.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use spoutline::{Topology, sink, spout};

use crate::support::{start, wait_for};

#[test]
fn fast_task_does_not_lengthen_the_queue_of_a_slow_task() {
    let slow = Arc::new(AtomicU64::new(0));
    let done = slow.clone();
    let store = sink::for_each(move |n: u64| {
        if n % 2 == 1 {
            std::thread::sleep(Duration::from_millis(2));
            done.fetch_add(1, SeqCst);
        }
    });
    let topology = Topology::new("uneven");
    let numbers = topology.spout("numbers", spout::iter(0..));
    numbers.direct(|n, _| *n as usize % 2).tasks(2).blocking().sink("store", store);
    let job = start(topology);
    wait_for(|| slow.load(SeqCst) >= 300);
    // A long queue would exceed the message timeout, and each retry would then wait just as long.
    let waiting = (job.report().stages[0].emitted / 2).saturating_sub(slow.load(SeqCst));
    job.abort().unwrap_err();
    assert!(waiting < 30, "{waiting} slow tuples are queued");
}
