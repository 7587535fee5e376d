//! Faults that users of similar systems have reported.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use spoutline::{Bolt, Context, Outcome, Output, Spout, Topology, sink, spout};

use crate::support::*;

#[test]
fn late_ack_is_delivered_when_timeout_is_disabled() {
    let ((sender, held), (outcomes, spout)) = (crossbeam_channel::unbounded(), numbers(2));
    let topology = Topology::new("test");
    let hold = create_bolt(move |_, out| sender.send(out.hold()).map_err(|_| "the test is over".into()));
    topology.spout("numbers", spout.reliable().timeout(None).max_pending(1)).sink("hold", hold);
    let job = start(topology);
    let first = held.recv().unwrap();
    wait_for(|| job.report().elapsed > Duration::from_millis(300));
    first.ack();
    held.recv().unwrap().ack();
    join(job).unwrap();
    assert_eq!(outcomes.lock().acked, [0, 1]);
}

#[test]
fn a_blocked_bolt_stops_neither_other_bolts_ticks_nor_the_spouts_timeouts() {
    struct Ticker(Arc<AtomicU64>);
    impl Bolt<u64> for Ticker {
        type Out = u64;
        fn open(&mut self, cx: &mut Context) -> Outcome {
            cx.tick_every(Duration::from_millis(1));
            Ok(())
        }
        fn execute(&mut self, n: u64, out: &mut Output<u64>) -> Outcome {
            out.emit(n);
            Ok(())
        }
        fn tick(&mut self, _: &mut Output<u64>) -> Outcome {
            self.0.fetch_add(1, Relaxed);
            Ok(())
        }
    }
    let ((release, blocker), ticks) = (crossbeam_channel::bounded::<()>(0), Arc::<AtomicU64>::default());
    let (outcomes, mut spout) = numbers(u64::MAX);
    spout.tracking.timeout = Some(Duration::from_millis(50));
    let topology = Topology::new("test");
    let ticked = topology.spout("numbers", spout).bolt("ticker", Ticker(ticks.clone()));
    ticked.blocking().sink("blocked", sink::for_each(move |_| _ = blocker.recv()));
    let job = start(topology);
    wait_for(|| outcomes.lock().failed.len() > 8 && !job.report().stages[1].blocked.is_zero());
    let previous = ticks.load(Relaxed);
    wait_for(|| ticks.load(Relaxed) > previous + 20);
    drop(release);
    job.drain(TEST_TIMEOUT).unwrap();
    outcomes.lock().assert_one_outcome_per_tuple();
}

#[test]
fn slow_sink_with_high_max_pending_causes_no_timeouts() {
    let topology = Topology::new("test");
    let spout = spout::iter(0u64..).reliable().max_pending(1_000).timeout(Duration::from_secs(2));
    let slow = sink::for_each(|_| std::thread::sleep(Duration::from_millis(10)));
    topology.spout("numbers", spout).map(|n| n).blocking().sink("slow", slow);
    let job = start(topology);
    wait_for(|| job.report().stages[0].acked >= 300);
    assert_eq!(job.drain(TEST_TIMEOUT).unwrap().stages[0].replayed, 0);
}

#[test]
fn two_hundred_idle_stages_are_not_woken() {
    let (input, spout) = spout::input(1);
    let topology = Topology::new("test");
    (0..200)
        .fold(topology.spout("in", spout.reliable()), |stream, _| stream.shuffle().map(|n: u8| n))
        .sink("end", sink::discard());
    let job = start(topology);
    input.send_with_receipt(1).unwrap().wait().unwrap();
    let turns = || job.report().stages.iter().map(|stage| stage.turns).sum::<u64>();
    wait_for(|| {
        let before = turns();
        std::thread::sleep(Duration::from_millis(300));
        turns() == before
    });
    assert!(turns() < 202 * 5);
}

#[test]
fn large_flat_map_expansion_respects_back_pressure() {
    let [produced, consumed, max_in_flight] = [(); 3].map(|()| Arc::<AtomicU64>::default());
    let (producer_count, observed_max) = (produced.clone(), max_in_flight.clone());
    let topology = Topology::new("test");
    topology
        .spout("one", spout::iter([10_000_000u32]).reliable().timeout(None))
        .flat_map(move |n| {
            let producer_count = producer_count.clone();
            (0..n).inspect(move |n| producer_count.store((*n).into(), Relaxed))
        })
        .by_key(|n| *n)
        .tasks(2)
        .sink(
            "keyed",
            sink::for_each(move |n: u32| {
                if n.is_multiple_of(1_000) {
                    observed_max
                        .fetch_max(produced.load(Relaxed).saturating_sub(consumed.fetch_add(1_000, Relaxed)), Relaxed);
                }
            }),
        );
    let report = run(topology).unwrap();
    assert_eq!((report.stages[0].acked, report.stages[2].received), (1, 10_000_000));
    assert!(max_in_flight.load(Relaxed) < 250_000, "{max_in_flight:?} tuples were in flight");
}
