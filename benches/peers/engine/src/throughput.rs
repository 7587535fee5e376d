//! Tuples from a source on one core to a sum on the other.

use std::cell::Cell;
use std::mem::needs_drop;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use disruptor::{BusySpin, ProcessorSettings, Producer};
use harness::{Better, Comparison, Target};
use jobs::sum::{self, Tuple, Work};
use timely::dataflow::InputHandle;
use timely::dataflow::channels::pact::Exchange;
use timely::dataflow::operators::{Input, Operator, Probe};

use jobs::{on_two_cores, pin};

/// Keeps a few epochs in flight, since timely's queues have no bound.
fn timely<T: Tuple + timely::ExchangeData>(work: Work) -> u64 {
    const EPOCH: u64 = 1 << 14;
    let workers = timely::execute(timely::Config::process(2), move |worker| {
        pin(worker.index());
        let (mut input, sum) = (InputHandle::new(), Rc::new(Cell::new(0)));
        let total = sum.clone();
        let probe =
            worker.dataflow::<u64, _, _>(|scope| {
                let route = Exchange::new(move |tuple: &T| {
                    if work.keyed { tuple.number().wrapping_mul(0x9E37_79B9_7F4A_7C15) >> 63 } else { 1 }
                });
                let summed = scope.input_from(&mut input).container::<Vec<T>>().unary(route, "sum", |_, _| {
                    move |input, output| {
                        let _: &mut timely::dataflow::operators::generic::OutputBuilderSession<
                            _,
                            timely::container::CapacityContainerBuilder<Vec<()>>,
                        > = output;
                        input.for_each(|_, batch| {
                            total.set(total.get() + batch.drain(..).map(|tuple| tuple.number()).sum::<u64>())
                        })
                    }
                });
                summed.container::<Vec<()>>().probe().0
            });
        if worker.index() == 0 {
            for epoch in 0..work.tuples.div_ceil(EPOCH) {
                (epoch * EPOCH..work.tuples.min((epoch + 1) * EPOCH)).for_each(|n| input.send(T::make(n)));
                input.advance_to(epoch + 1);
                worker.step();
                worker.step_while(|| probe.less_than(&epoch.saturating_sub(2)));
            }
        }
        input.close();
        worker.step_while(|| !probe.done());
        sum.get()
    });
    workers.unwrap().join().into_iter().map(Result::unwrap).sum()
}

fn disruptor<T: Tuple>(work: Work, batch: u64) -> u64 {
    let (total, mut sum) = (Arc::new(AtomicU64::new(0)), 0);
    let result = total.clone();
    let add = move |tuple: &T, sequence: i64, _| {
        sum += tuple.number();
        if sequence as u64 + 1 == work.tuples {
            total.store(sum, Relaxed);
        }
    };
    let builder = disruptor::build_single_producer(1 << 14, T::default, BusySpin).pin_at_core(jobs::cores()[1]);
    let mut producer = builder.handle_events_with(add).build();
    let publish = move || {
        for first in (0..work.tuples).step_by(batch as usize) {
            match batch {
                1 => producer.publish(|slot| *slot = T::make(first)),
                _ => producer.batch_publish(batch.min(work.tuples - first) as usize, |slots| {
                    slots.zip(first..).for_each(|(slot, n)| *slot = T::make(n));
                }),
            }
        }
    };
    on_two_cores(publish, || ());
    result.load(Relaxed)
}

/// Recycled batches through crossbeam, with no engine around them.
fn bare<T: Tuple>(work: Work) -> u64 {
    let ((send, full), (give_back, empty)) = (crossbeam_channel::bounded(8), crossbeam_channel::bounded(8));
    (0..8).for_each(|_| give_back.send(Vec::<T>::new()).unwrap());
    let fill = move || {
        for (first, mut batch) in (0..work.tuples).step_by(1024).zip(empty) {
            batch.extend((first..work.tuples.min(first + 1024)).map(T::make));
            send.send(batch).unwrap();
        }
    };
    let add =
        move |mut batch: Vec<T>| (batch.drain(..).map(|tuple| tuple.number()).sum::<u64>(), give_back.send(batch)).0;
    on_two_cores(fill, || full.into_iter().map(add).sum()).1
}

const ACKED: &str = "spoutline, every tuple acked";
const FREEING: &str = "spoutline, freeing where it is used";
const DISRUPTOR: [&str; 2] = ["disruptor-rs, a tuple at a time", "disruptor-rs, batches of 1,024"];

fn compare_on<T: Tuple + timely::ExchangeData>(title: &str, work: Work, targets: Vec<Target>) {
    if !harness::wanted(title) {
        return;
    }
    let expected: u64 = (0..work.tuples).map(|n| T::make(n).number()).sum();
    let rate = move |run: fn(Work) -> u64| move || [jobs::rate(work.tuples, expected, || run(work))];
    let mut comparison = Comparison::new(title, [("M tuples/s", Better::Higher)])
        .with("spoutline", rate(|work| sum::run::<T>(work, false, needs_drop::<T>())))
        .with(ACKED, rate(|work| sum::run::<T>(work, true, needs_drop::<T>())));
    if needs_drop::<T>() {
        comparison = comparison.with(FREEING, rate(|work| sum::run::<T>(work, false, false)));
    }
    comparison = comparison.with("timely", rate(timely::<T>));
    if !work.keyed {
        comparison = comparison
            .with(DISRUPTOR[0], rate(|work| disruptor::<T>(work, 1)))
            .with(DISRUPTOR[1], rate(|work| disruptor::<T>(work, 1024)))
            .with("Bare batches through crossbeam", rate(bare::<T>));
    }
    targets.into_iter().fold(comparison, Comparison::target).run();
}

pub fn compare() {
    let timely = |work, lead| Target::new("P1", work, lead).against(&["timely"]);
    let targets = vec![
        timely("`u64` between cores", 3.0),
        Target::new("P1", "`u64`, beside a ring by tuple", 1.0).against(&DISRUPTOR[..1]),
        Target::new("P1", "`u64`, beside a ring in batches", 1.0).against(&DISRUPTOR[1..]),
        Target::new("P2", "`u64` acked, beside our own untracked rate", 1.0 / 3.0).ours(ACKED).against(&["spoutline"]),
    ];
    compare_on::<u64>("P1, P2: u64", Work { tuples: 200_000_000, keyed: false }, targets);
    let targets = vec![timely("104-byte structs", 2.0)];
    compare_on::<[u64; 13]>("P1: 104-byte structs", Work { tuples: 10_000_000, keyed: false }, targets);
    let targets = vec![timely("Strings, given back", 2.0), timely("Strings, freed where used", 2.0).ours(FREEING)];
    compare_on::<String>("P1: strings", Work { tuples: 4_000_000, keyed: false }, targets);
    let targets = vec![timely("`u64` by key", 2.0)];
    compare_on::<u64>("P1: u64 by key to two tasks", Work { tuples: 100_000_000, keyed: true }, targets);
}
