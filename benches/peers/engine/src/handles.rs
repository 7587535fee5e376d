//! The handles through which a host sends items in and takes them out.

use std::time::{Duration, Instant};

use harness::{Comparison, Sweep};
use spoutline::spout::InputHandle;
use spoutline::{Config, Topology, sink, spout};

fn send(items: u64, threads: u64, send: impl Fn(&InputHandle<u64>, u64) + Sync) -> f64 {
    let ((input, spout), topology) = (spout::input(16_384), Topology::new("send"));
    topology.spout("in", spout).sink("end", sink::discard());
    let job = topology.start(jobs::config()).unwrap();
    jobs::rate(items, items, || {
        std::thread::scope(|scope| (0..threads).for_each(|_| _ = scope.spawn(|| send(&input, items / threads))));
        job.drain(Duration::MAX).unwrap().stages[0].acked
    })
}

fn receive(items: u64, count: impl Fn(sink::OutputHandle<u64>) -> usize) -> f64 {
    let ((output, sink), topology) = (sink::output(16_384), Topology::new("receive"));
    topology.spout("in", spout::iter(0..items)).sink("out", sink);
    let _job = topology.start(jobs::config()).unwrap();
    jobs::rate(items, items, || count(output) as u64)
}

fn rates() {
    let one_by_one = |input: &InputHandle<u64>, items| (0..items).for_each(|n| input.send(n).unwrap());
    let batches =
        |input: &InputHandle<u64>, items| (0..items / 1_000).for_each(|n| input.send_batch(vec![n; 1_000]).unwrap());
    let in_step =
        |input: &InputHandle<u64>, items| (0..items).for_each(|n| input.send_with_receipt(n).unwrap().wait().unwrap());
    let ahead = |input: &InputHandle<u64>, items| {
        let receipts = |_| (0..1_000).map(|n| input.send_with_receipt(n).unwrap()).collect::<Vec<_>>();
        (0..items / 1_000).flat_map(receipts).for_each(|receipt| receipt.wait().unwrap());
    };
    Sweep::new("Handles", "M items/s")
        .case("`send`", |scale| send(400_000 * scale, 1, one_by_one))
        .case("`send` from eight threads", |scale| send(400_000 * scale, 8, one_by_one))
        .case("`send_batch` of 1,000", |scale| send(4_000_000 * scale, 1, batches))
        .case("Receipts, 1,000 at a time", |scale| send(50_000 * scale, 1, ahead))
        .case("Receipts, one at a time", |scale| send(2_000 * scale, 1, in_step))
        .case("`recv`", |scale| receive(400_000 * scale, |output| output.into_iter().count()))
        .case("`recv_batch`", |scale| {
            receive(4_000_000 * scale, |output| {
                std::iter::from_fn(|| output.recv_batch()).map(|batch| batch.len()).sum()
            })
        })
        .run();
}

/// Sends items from one core, `gap` apart, to a job on the other. Gives the time taken for each, and their latencies.
fn paced(items: u32, gap: Duration) -> (Duration, [f64; 5]) {
    let ((input, spout), topology, mut times) = (spout::input(16_384), Topology::new("paced"), harness::histogram());
    // The clock is read for one item in 16, so that it is not the limit.
    let (timed, collect) = sink::collect();
    topology.spout("in", spout).filter_map(|due: Option<Instant>| Some(due?.elapsed())).sink("times", collect);
    let job = topology.start(Config::default().cores([jobs::cores()[1]])).unwrap();
    let first = Instant::now() + Duration::from_millis(10);
    let send = || {
        let mut now = Instant::now();
        for (n, due) in (0..items).map(|n| (n, first + gap * n)) {
            while now < due {
                now = Instant::now();
            }
            input.send((n % 16 == 0).then_some(due)).unwrap();
        }
    };
    jobs::on_two_cores(send, || ());
    let each = first.elapsed() / items;
    assert_eq!(job.drain(Duration::MAX).unwrap().stages[0].acked, u64::from(items));
    timed.take().into_iter().for_each(|time| times += time.as_nanos() as u64);
    (each, harness::percentiles(&times))
}

pub fn measure() {
    rates();
    let title = "From `send` to a bolt";
    if harness::wanted(title) {
        let (least, _) = paced(4_000_000, Duration::from_nanos(1));
        let at = |percent: u32| move || paced(40_000 * percent, least * 100 / percent).1;
        let rows = [10, 50, 90].map(|percent| (format!("{percent}% of top rate"), at(percent)));
        rows.into_iter().fold(Comparison::latency(title), |table, (name, run)| table.with(name, run)).run();
    }
}
