//! One hop between cores at 10,000 tuples a second, timed from when each was due. The sender always spins.

use std::time::{Duration, Instant};

use harness::{Comparison, Target};
use spoutline::{Emitter, Idle, Next, Outcome, Spout, Topology, sink};

use jobs::on_two_cores;

const TUPLES: u32 = 10_000;

/// Yields each due time once it has come.
fn on_time() -> impl Iterator<Item = Instant> + Send {
    // Long enough for both threads to have reached their cores.
    let first = Instant::now() + Duration::from_millis(100);
    (0..TUPLES).map(move |n| first + Duration::from_micros(100) * n).inspect(|&due| while Instant::now() < due {})
}

struct OneAtATime<I>(I);

impl<I: Iterator<Item = Instant> + Send + 'static> Spout for OneAtATime<I> {
    type Item = Instant;

    fn next(&mut self, out: &mut Emitter<Instant>) -> Outcome<Next> {
        Ok(self.0.next().map_or(Next::Done, |due| (out.emit(due), Next::More).1))
    }
}

fn ours(idle: Idle) -> [f64; 5] {
    let (times, collect) = sink::collect();
    let topology = Topology::new("hop");
    topology.spout("due", OneAtATime(on_time())).shuffle().map(|due| due.elapsed()).sink("times", collect);
    topology.start(jobs::config().idle(idle)).unwrap().join().unwrap();
    percentiles(times.take())
}

pub fn bare(spin: bool) -> [f64; 5] {
    let (send, receive) = crossbeam_channel::bounded(1024);
    let next = || if spin { spin_on(&receive) } else { receive.recv().unwrap() };
    let time = || (0..TUPLES).map(|_| Instant::elapsed(&next())).collect();
    percentiles(on_two_cores(|| on_time().for_each(|due| send.send(due).unwrap()), time).1)
}

/// The least that a lane can be: a channel of buffers, and one that brings them back.
fn bare_batches() -> [f64; 5] {
    let ((send, full), (give_back, empty)) = (crossbeam_channel::bounded(8), crossbeam_channel::bounded(8));
    (0..2).for_each(|_| give_back.send(Vec::with_capacity(8)).unwrap());
    let fill = || {
        for (mut batch, due) in empty.iter().take(TUPLES as usize).zip(on_time()) {
            batch.push(due);
            send.send(batch).unwrap();
        }
    };
    let time = |_| {
        let mut batch: Vec<Instant> = spin_on(&full);
        (batch.pop().unwrap().elapsed(), give_back.send(batch)).0
    };
    percentiles(on_two_cores(fill, || (0..TUPLES).map(time).collect()).1)
}

fn spin_on<T>(channel: &crossbeam_channel::Receiver<T>) -> T {
    std::iter::repeat_with(|| channel.try_recv()).find_map(Result::ok).unwrap()
}

fn percentiles(times: Vec<Duration>) -> [f64; 5] {
    assert_eq!(times.len(), TUPLES as usize);
    let mut histogram = harness::histogram();
    times.into_iter().for_each(|time| histogram += time.as_nanos() as u64);
    harness::percentiles(&histogram)
}

fn beside_a_channel(name: &str, idle: Idle) -> Comparison<'static, 5> {
    const BARE: &str = "A bare crossbeam channel";
    let target = |percentile| Target::new("P4", format!("One hop, {name}, {percentile}"), 0.8).against(&[BARE]);
    Comparison::latency(format!("P4: one hop, {name}"))
        .with("spoutline", move || ours(idle))
        .with(BARE, move || bare(idle == Idle::Spin))
        .target(target("p50"))
        .target(target("p99").column(2))
}

pub fn compare() {
    beside_a_channel("spinning", Idle::Spin).with("A bare channel of recycled buffers", bare_batches).run();
    beside_a_channel("parked", Idle::Park).run();
}
