use std::time::{Duration, SystemTime};

use spoutline::testing::{TestBolt, TestJob, feed};
use spoutline::{Bolt, Context, ErrorKind, Outcome, Output, Topology, sink, spout};

use crate::support::*;

#[test]
fn a_seed_repeats_its_run_and_other_seeds_differ() {
    let order = |seed| {
        let (seen, collect) = sink::collect();
        let topology = Topology::new("test");
        topology.spouts("numbers", [0..500, 500..1_000].map(spout::iter)).tasks(3).map(|n| n).sink("end", collect);
        TestJob::new(topology, seed).unwrap().drain().unwrap();
        seen.take()
    };
    assert_eq!(order(1), order(1));
    assert_ne!(order(1), order(2));
    assert_eq!(sorted(order(1)), sorted(order(2)));
}

#[test]
fn ticks_follow_their_period_on_the_virtual_clock() {
    struct Hourly;
    impl Bolt<()> for Hourly {
        type Out = u64;
        fn open(&mut self, cx: &mut Context) -> Outcome {
            cx.tick_every(Duration::from_secs(3_600));
            Ok(())
        }
        fn execute(&mut self, (): (), _: &mut Output<u64>) -> Outcome {
            panic!("fed")
        }
        fn tick(&mut self, out: &mut Output<u64>) -> Outcome {
            out.emit(out.wall_clock().duration_since(SystemTime::UNIX_EPOCH)?.as_secs());
            Ok(())
        }
    }
    let mut bolt = TestBolt::new(Hourly).unwrap();
    assert_eq!(bolt.advance(Duration::from_secs(3_599)).unwrap(), [0; 0]);
    assert_eq!(bolt.advance(Duration::from_secs(7_201)).unwrap(), [3_600, 7_200, 10_800]);
    assert_eq!(bolt.feed([()]).unwrap_err().kind(), ErrorKind::Panic);
}

#[test]
fn a_held_tuple_times_out_after_thirty_virtual_seconds() {
    let mut held_tuples = Vec::new();
    let mut bolt = TestBolt::new(create_bolt(move |(): (), out: &mut Output<()>| {
        held_tuples.push(out.hold());
        Ok(())
    }))
    .unwrap();
    bolt.feed([()]).unwrap();
    bolt.advance(Duration::from_millis(29_999)).unwrap();
    assert!(bolt.failed().is_empty());
    bolt.advance(Duration::from_millis(1)).unwrap();
    assert!(bolt.failed()[0].1.is_timeout());
}

#[test]
fn injected_failures_reach_the_spout() {
    let (input, spout) = feed();
    let topology = Topology::new("test");
    topology.spout("in", spout).tasks(2).sink("end", sink::discard());
    let mut job = TestJob::new(topology, 0).unwrap();
    job.fail_next("end", 3);
    (0..10).for_each(|n| _ = input.send(n));
    job.drain().unwrap();
    assert_eq!((input.acked().len(), input.failed().len()), (7, 3));
}

#[test]
fn a_rate_spout_keeps_its_rate() {
    let (seen, collect) = sink::collect();
    let topology = Topology::new("test");
    topology.spout("paced", spout::rate(3.0, 0..)).sink("end", collect);
    TestJob::new(topology, 0).unwrap().advance(Duration::from_millis(100_100));
    assert_eq!(seen.take(), (0..=300).collect::<Vec<u32>>());
}
