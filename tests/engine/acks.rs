use std::time::{Duration, Instant};

use spoutline::{Bolt, ErrorKind, Held, Outcome, Output, Spout, Topology, sink, spout};

use crate::support::*;

fn fail_if(n: u64, should_fail: bool) -> Result<u64, String> {
    if should_fail { Err(format!("{n} is bad")) } else { Ok(n) }
}

/// Creates a sink that holds each tuple, and sends it to the test with its `Held` handle.
fn create_holding_sink() -> (crossbeam_channel::Receiver<(u64, Held)>, impl Bolt<u64, Out = ()>) {
    let (sender, take) = crossbeam_channel::unbounded();
    (take, create_bolt(move |n: u64, out| sender.send((n, out.hold())).map_err(|_| "the test is over".into())))
}

#[test]
fn only_tuples_that_fail_in_some_branch_are_failed() {
    let (outcomes, spout) = numbers(5_000);
    let topology = Topology::new("test");
    let (left, right) = topology.spout("numbers", spout).flat_map(|n| [n, n]).tee();
    let left = left.by_key(|n| *n).tasks(3).try_map(|n| fail_if(n, n % 10 == 0));
    let right = right.all().tasks(2).try_map(|n| fail_if(n, n % 7 == 0));
    left.merge(right).sink("end", sink::discard());
    run(topology).unwrap();

    let outcomes = outcomes.lock();
    outcomes.assert_one_outcome_per_tuple();
    assert_eq!(outcomes.failed_ids(), (0..5_000).filter(|n| n % 10 == 0 || n % 7 == 0).collect::<Vec<_>>());
    let (_, ten) = outcomes.failed.iter().find(|(id, _)| *id == 10).unwrap();
    assert_eq!(ten.to_string(), "stage `map-1`: 10 is bad");
}

#[test]
fn a_held_tuple_delays_no_other_and_is_settled_from_another_thread() {
    let ((outcomes, spout), (held, hold)) = (numbers(3_000), create_holding_sink());
    let topology = Topology::new("test");
    topology.spout("numbers", spout).shuffle().sink("hold", hold);
    let job = start(topology);

    let mut held_tuples = Vec::new();
    for (n, held) in held.iter().take(3_000) {
        if (2_500..2_503).contains(&n) { held_tuples.push(held) } else { held.ack() }
    }
    wait_for(|| outcomes.lock().acked.len() == 2_997);
    held_tuples.remove(0).ack();
    held_tuples.remove(0).fail("no");
    drop(held_tuples);
    join(job).unwrap();

    let outcomes = outcomes.lock();
    outcomes.assert_one_outcome_per_tuple();
    let reasons: Vec<_> = outcomes.failed.iter().map(|(id, failure)| format!("{id} {failure}")).collect();
    assert_eq!(reasons, ["2501 stage `hold`: no", "2502 stage `hold`: a held tuple was dropped without an ack"]);
}

#[test]
fn max_pending_is_never_exceeded() {
    let ((outcomes, mut spout), (held, hold)) = (numbers(1_000), create_holding_sink());
    spout.tracking.max_pending = 10;
    let topology = Topology::new("test");
    topology.spout("numbers", spout).sink("hold", hold);
    let job = start(topology);
    for round in 0..100 {
        let ten: Vec<_> = held.iter().take(10).collect();
        wait_for(|| job.report().stages[0].pending == 10);
        assert!(held.is_empty(), "an eleventh tuple came in round {round}");
        ten.into_iter().for_each(|(_, held)| held.ack());
    }
    join(job).unwrap();
    assert_eq!(outcomes.lock().acked.len(), 1_000);
}

/// Emits the sum of each ten tuples, anchored to them all.
#[derive(Default)]
struct SumOfTen(Vec<u64>, Option<Held>);

impl Bolt<u64> for SumOfTen {
    type Out = u64;

    fn execute(&mut self, n: u64, out: &mut Output<u64>) -> Outcome {
        self.0.push(n);
        match &mut self.1 {
            Some(held) => held.merge(out.hold()),
            None => self.1 = Some(out.hold()),
        }
        if self.0.len() == 10 { self.emit(out) } else { Ok(()) }
    }

    fn flush(&mut self, out: &mut Output<u64>) -> Outcome {
        if out.is_ending() { self.emit(out) } else { Ok(()) }
    }
}

impl SumOfTen {
    fn emit(&mut self, out: &mut Output<u64>) -> Outcome {
        if let Some(held) = self.1.take() {
            out.emit_anchored(&held, self.0.drain(..).sum());
            held.ack();
        }
        Ok(())
    }
}

#[test]
fn multi_anchored_failure_fails_all_anchors_and_held_tuples_flush_at_end() {
    let (outcomes, spout) = numbers(45);
    let topology = Topology::new("test");
    let sums = topology.spout("numbers", spout).bolt("tens", SumOfTen::default());
    sums.shuffle().try_map(|sum| fail_if(sum, sum == 145)).sink("end", sink::discard());
    run(topology).unwrap();
    outcomes.lock().assert_one_outcome_per_tuple();
    assert_eq!(outcomes.lock().failed_ids(), (10..20).collect::<Vec<_>>());
}

#[test]
fn replays_back_off_and_the_bolt_sees_each_attempt() {
    let (attempts, collect) = sink::collect();
    let flaky = create_bolt(|_: u8, out| {
        out.emit((out.attempt(), Instant::now()));
        if out.attempt() < 4 { Err("not yet".into()) } else { Ok(()) }
    });
    let step = Duration::from_millis(10);
    let topology = Topology::new("test");
    topology
        .spout("one", spout::iter([0]).reliable().backoff(step, 3 * step))
        .bolt("flaky", flaky)
        .sink("end", collect);
    let report = run(topology).unwrap();

    let (attempts, times): (Vec<_>, Vec<_>) = attempts.take().into_iter().unzip();
    assert_eq!(attempts, [1, 2, 3, 4]);
    for (pair, steps) in times.windows(2).zip([1, 2, 3]) {
        assert!(pair[1] - pair[0] >= step * steps - Duration::from_millis(5));
    }
    let spout = &report.stages[0];
    assert_eq!((spout.emitted, spout.acked, spout.failed, spout.replayed), (1, 1, 3, 3));
}

#[test]
fn exhausted_retries_produce_a_dead_letter_with_the_failure() {
    let ((outcomes, spout), (dead, collect)) = (numbers(100), sink::collect());
    let topology = Topology::new("test");
    let (live, letters) = topology.spout_with_dead_letters("numbers", spout.reliable().retries(2));
    live.try_map(|n| fail_if(n, n >= 98)).named("check").sink("end", sink::discard());
    letters.try_filter(|letter| fail_if(letter.item, letter.item == 99).map(|_| true)).sink("dead", collect);
    let report = run(topology).unwrap();

    let dead: Vec<_> =
        dead.take().into_iter().map(|dead| (dead.item, dead.attempts, dead.failure.to_string())).collect();
    assert_eq!(dead, [(98, 3, "stage `check`: 98 is bad".into())]);
    outcomes.lock().assert_one_outcome_per_tuple();
    assert_eq!(outcomes.lock().failed_ids(), [99], "only a dead letter that fails too reaches the spout as a fail");
    assert_eq!(report.stages[0].dead_letters, 2);
}

#[test]
fn unhandled_failure_is_reported_as_lost_and_other_tuples_are_delivered() {
    for reliable in [true, false] {
        let (seen, collect) = sink::collect();
        let topology = Topology::new("test");
        let numbers = match reliable {
            true => topology.spout("numbers", spout::iter(0..10).reliable().retries(1)),
            false => topology.spout("numbers", spout::iter(0..10)),
        };
        numbers.try_map(|n| fail_if(n, n == 4)).sink("end", collect);
        let error = run(topology).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Lost);
        assert!(
            error.to_string().starts_with("1 tuple(s) failed") && error.to_string().ends_with("4 is bad"),
            "{error}"
        );
        assert_eq!(seen.take().len(), 9);
    }
}

#[test]
fn only_the_tuple_that_is_late_times_out_and_its_late_ack_is_ignored() {
    let ((outcomes, mut spout), (held, hold)) = (numbers(500), create_holding_sink());
    spout.tracking.timeout = Some(Duration::from_secs(2));
    let topology = Topology::new("test");
    topology.spout("numbers", spout).sink("hold", hold);
    let job = start(topology);
    let late: Vec<_> = held
        .iter()
        .take(500)
        .filter_map(|(n, held)| {
            if n == 400 {
                Some(held)
            } else {
                held.ack();
                None
            }
        })
        .collect();
    wait_for(|| !outcomes.lock().failed.is_empty());
    late.into_iter().for_each(Held::ack);
    assert_eq!(join(job).unwrap().stages[0].timed_out, 1);
    let outcomes = outcomes.lock();
    outcomes.assert_one_outcome_per_tuple();
    assert!(matches!(&outcomes.failed[..], [(400, failure)] if failure.is_timeout()));
}

#[test]
fn tuples_are_not_acked_when_the_flush_after_them_fails() {
    struct Broken;
    impl std::io::Write for Broken {
        fn write(&mut self, _: &[u8]) -> std::io::Result<usize> {
            Err(std::io::ErrorKind::StorageFull.into())
        }
        fn flush(&mut self) -> std::io::Result<()> {
            Ok(())
        }
    }
    let (outcomes, spout) = numbers(100);
    let topology = Topology::new("test");
    topology.spout("numbers", spout).sink("file", sink::writer(Broken));
    let error = run(topology).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Stage);
    assert!(std::error::Error::source(&error).unwrap().is::<std::io::Error>());
    outcomes.lock().assert_one_outcome_per_tuple();
    assert_eq!(outcomes.lock().acked, [0; 0]);
}
