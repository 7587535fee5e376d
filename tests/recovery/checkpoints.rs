//! What a checkpoint covers, when one is taken, and how a job resumes from it.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::task::Waker;
use std::time::Duration;

use parking_lot::Mutex;
use spoutline::state::{Restored, Snapshot};
use spoutline::testing::feed;
use spoutline::{
    Bolt, Context, Emitter, Held, Next, Outcome, Output, Spout, Step, Stream, Topology, Tracking, Watermark, sink,
    spout,
};
use tempfile::tempdir;

use crate::support::*;

/// A user's spout, with no more than `save` and `restore`. It emits past its room, a few each millisecond.
struct Numbers(Range<u64>, Option<std::time::Instant>);

impl Spout for Numbers {
    type Item = u64;

    fn next(&mut self, out: &mut Emitter<u64>) -> Outcome<Next> {
        let due = self.1.get_or_insert(out.now());
        if *due <= out.now() {
            *due = out.now() + Duration::from_millis(1);
            out.emit_all(self.0.by_ref().take(7));
        }
        Ok(if self.0.is_empty() { Next::Done } else { Next::At(*due) })
    }

    fn save(&mut self, state: &mut Snapshot) -> Outcome {
        state.put("next", &self.0.start)
    }

    fn restore(&mut self, state: &Restored) -> Outcome {
        self.0.start = state.own("next")?[0];
        Ok(())
    }
}

/// Fails one tuple in five, and holds some of the rest until its next tick.
#[derive(Clone)]
struct FlakyBolt {
    random: fastrand::Rng,
    held: Arc<Mutex<Vec<(Held, u64)>>>,
}

impl FlakyBolt {
    fn attach(stream: Stream<u64>, random: &mut fastrand::Rng) -> Stream<u64> {
        let tasks = (0..random.usize(1..4)).map(|_| Self { random: random.fork(), held: Arc::default() });
        stream.shuffle().bolts("unsteady", tasks.collect::<Vec<_>>())
    }
}

impl Bolt<u64> for FlakyBolt {
    type Out = u64;

    fn open(&mut self, cx: &mut Context) -> Outcome {
        cx.tick_every(Duration::from_millis(7));
        Ok(())
    }

    fn execute(&mut self, n: u64, out: &mut Output<u64>) -> Outcome {
        match self.random.u8(..5) {
            0 => return Err("injected failure".into()),
            1 => self.held.lock().push((out.hold(), n)),
            _ => out.emit(n),
        }
        Ok(())
    }

    fn tick(&mut self, out: &mut Output<u64>) -> Outcome {
        for (held, n) in self.held.lock().drain(..) {
            out.emit_anchored(&held, n);
            held.ack();
        }
        Ok(())
    }

    fn flush(&mut self, out: &mut Output<u64>) -> Outcome {
        if out.is_ending() { self.tick(out) } else { Ok(()) }
    }
}

#[test]
fn totals_are_exact_through_crashes_failures_held_tuples_and_changes_of_tasks() {
    let (mut written_count, mut postponed_count) = (0.0, 0.0);
    for seed in 0..30 {
        let (directory, mut random) = (tempdir().unwrap(), fastrand::Rng::with_seed(seed));
        for run_index in (0..6).rev() {
            let (topology, ms) = (Topology::new("exact"), Duration::from_millis);
            let rate = spout::rate(2000.0, 0..300).reliable().retries(99).backoff(ms(1), ms(9));
            let own = Numbers(300..700, None).reliable().retries(99).backoff(ms(1), ms(3));
            let short = spout::iter(700..800).reliable().retries(99).max_pending(8);
            let numbers = (topology.spout("rate", rate))
                .merge(topology.spout("own", own.max_pending(20)))
                .merge(topology.spout("short", short));
            let (even, odd) = FlakyBolt::attach(numbers, &mut random).partition(|n| n % 2 == 0);
            let counter = CountingBolt::attach(even.map(|n| n).merge(odd), random.usize(1..6));
            let mut job =
                start_simulation(topology, random.u64(..), create_config(&directory).checkpoint_every(ms(10)));
            job.advance(if run_index == 0 { TEST_TIMEOUT } else { ms(random.u64(..60)) });
            (0..random.u8(..20)).for_each(|_| _ = job.step());
            written_count += get_metric(&job.report(), "checkpoints");
            postponed_count += get_metric(&job.report(), "checkpoints_put_off");
            if run_index == 0 || random.u8(..4) == 0 {
                job.drain().unwrap();
            }
            if run_index == 0 {
                assert!(counter.get_counts() == count_once_each(0..800), "seed {seed}");
            }
        }
    }
    assert!(
        written_count > 200.0 && postponed_count > 30.0,
        "{written_count} were written, and {postponed_count} postponed"
    );
}

#[test]
fn totals_are_exact_on_real_threads_that_are_aborted() {
    let directory = tempdir().unwrap();
    for tasks in [1, 3, 2, 7, 2] {
        let topology = Topology::new("threads");
        let numbers = topology.spouts("numbers", [0..150_000, 150_000..300_000].map(spout::iter));
        let counter = CountingBolt::attach(numbers.blocking().map(|n| n % 1000), tasks);
        let job = topology.start(create_config(&directory).checkpoint_every(Duration::ZERO)).unwrap();
        wait_until("it has saved", || get_metric(&job.report(), "checkpoints") > 0.0);
        drop((job.abort(), counter));
    }
    let topology = Topology::new("threads");
    let numbers = topology.spouts("numbers", [0..150_000, 150_000..300_000].map(spout::iter));
    let counter = CountingBolt::attach(numbers.map(|n| n % 1000), 4);
    topology.start(create_config(&directory)).unwrap().join().unwrap();
    assert_eq!(counter.get_counts(), (0..1000).map(|n| (n, 300)).collect());
}

#[test]
fn a_tuple_that_keeps_failing_blocks_neither_checkpoints_nor_the_rest() {
    let directory = tempdir().unwrap();
    let start = |failing_digit: u64| {
        let topology = Topology::new("failing");
        let numbers = topology.spout("numbers", spout::rate(10.0, 0..100).reliable().retries(999));
        let checked = numbers.try_map(move |n| if n % 10 == failing_digit { Err("no") } else { Ok(n) });
        (CountingBolt::attach(checked, 2), start_simulation(topology, 0, create_config(&directory)))
    };
    let (_, mut job) = start(3);
    job.advance(5 * SECOND);
    assert_eq!(get_metric(&job.report(), "checkpoints"), 5.0);
    assert_eq!(job.report().stage("numbers").unwrap().emitted, 51);
    drop(job);
    let (counter, mut job) = start(10);
    job.advance(TEST_TIMEOUT);
    job.drain().unwrap();
    assert_eq!(counter.get_counts(), count_once_each(0..100));
}

#[test]
fn acks_wait_for_the_covering_checkpoint_without_counting_as_pending_or_timing_out() {
    let (directory, (numbers, spout), topology) = (tempdir().unwrap(), feed(), Topology::new("acks"));
    let spout = spout.reliable().max_pending(2).timeout(SECOND / 10);
    CountingBolt::attach(topology.spout("numbers", spout), 1);
    let mut job = start_simulation(topology, 0, create_config(&directory));
    (0..10).for_each(|n| _ = numbers.send(n));
    job.advance(SECOND * 9 / 10);
    assert_eq!(job.report().stage("tally").unwrap().received, 10);
    assert_eq!((numbers.acked().len(), numbers.failed().len()), (0, 0));
    job.advance(SECOND / 10);
    assert_eq!(numbers.acked().len(), 10);

    let late = numbers.send(10);
    job.run();
    drop(job);
    assert_eq!(numbers.acked().len(), 10);
    assert!(matches!(&numbers.failed()[..], [(id, failure)] if *id == late && failure.is_stopped()));
}

#[test]
fn a_spout_whose_drain_waits_for_its_acks_gets_them_at_once() {
    struct Broker(u64, u64);
    impl Spout for Broker {
        type Item = u64;
        fn tracking(&self) -> Option<Tracking> {
            Some(Tracking::default())
        }
        fn next(&mut self, out: &mut Emitter<u64>) -> Outcome<Next> {
            out.emit_all(std::mem::replace(&mut self.0, 5)..5);
            Ok(Next::Idle)
        }
        fn ack(&mut self, ids: Range<u64>) {
            self.1 += ids.end - ids.start;
        }
        fn drain(&mut self, _: &mut Emitter<u64>) -> Outcome<Next> {
            Ok(if self.1 == 5 { Next::Done } else { Next::Idle })
        }
    }
    let (directory, topology) = (tempdir().unwrap(), Topology::new("broker"));
    let counter = CountingBolt::attach(topology.spout("broker", Broker(0, 0)), 1);
    start_simulation(topology, 0, create_config(&directory).checkpoint_every(Duration::MAX)).drain().unwrap();
    assert_eq!(counter.get_counts(), count_once_each(0..5));
}

#[test]
fn a_receipt_means_that_the_effect_is_on_disk_and_does_not_wait_for_the_interval() {
    let directory = tempdir().unwrap();
    for n in 0..3 {
        let ((input, spout), topology) = (spout::input(8), Topology::new("receipts"));
        let counter = CountingBolt::attach(topology.spout("in", spout), 2);
        let job = topology.start(create_config(&directory).checkpoint_every(Duration::MAX)).unwrap();
        input.send_with_receipt(n).unwrap().wait_timeout(TEST_TIMEOUT).unwrap().unwrap();
        job.abort().unwrap_err();
        assert_eq!(counter.get_counts(), count_once_each(0..=n));
    }
}

#[test]
fn an_idle_job_takes_no_checkpoint_and_asks_for_no_wake_up_and_a_paused_one_saves() {
    let (directory, (numbers, spout), topology) = (tempdir().unwrap(), feed(), Topology::new("idle"));
    CountingBolt::attach(topology.spout("numbers", spout), 2);
    let mut job = start_simulation(topology, 0, create_config(&directory));
    assert_eq!(job.run(), Step::Idle(None));
    numbers.send(1);
    job.run();
    job.handle().pause();
    assert_eq!(job.advance(SECOND), Step::Idle(None));
    job.advance(TEST_TIMEOUT);
    let report = job.report();
    assert_eq!((get_metric(&report, "checkpoints"), numbers.acked()), (1.0, vec![0]));
    let size = std::fs::metadata(directory.path().join("checkpoint")).unwrap().len();
    assert_eq!(get_metric(&report, "checkpoint_bytes"), size as f64);
}

/// Sums its input, and emits the sum when that ends.
#[derive(Default)]
struct Sum(u64);

impl Bolt<u64> for Sum {
    type Out = u64;

    fn execute(&mut self, n: u64, _: &mut Output<u64>) -> Outcome {
        self.0 += n;
        Ok(())
    }

    fn finish(&mut self, out: &mut Output<u64>) -> Outcome {
        out.emit(std::mem::take(&mut self.0));
        Ok(())
    }

    fn save(&mut self, state: &mut Snapshot) -> Outcome {
        state.put("sum", &self.0)
    }

    fn restore(&mut self, state: &Restored) -> Outcome {
        self.0 = state.own::<u64>("sum")?.iter().sum();
        Ok(())
    }
}

#[test]
fn a_drain_keeps_state_for_the_next_start_and_the_end_of_input_finishes_it() {
    let directory = tempdir().unwrap();
    let run = |time| {
        let ((sums, collect), topology) = (sink::collect(), Topology::new("sum"));
        let numbers = topology.spout("numbers", spout::rate(1.0, 1..=10));
        numbers.bolt("sum", Sum::default()).sink("collect", collect);
        let mut job = start_simulation(topology, 0, create_config(&directory).checkpoint_every(Duration::MAX));
        job.advance(time);
        job.drain().unwrap();
        sums.take()
    };
    assert_eq!([run(3 * SECOND), run(TEST_TIMEOUT), run(TEST_TIMEOUT)], [vec![], vec![55], vec![0]]);
}

#[test]
fn a_drain_finishes_a_bolt_that_saves_nothing() {
    struct Unsaved(Vec<u64>);
    impl Bolt<u64> for Unsaved {
        type Out = u64;
        fn execute(&mut self, n: u64, _: &mut Output<u64>) -> Outcome {
            self.0.push(n);
            Ok(())
        }
        fn finish(&mut self, out: &mut Output<u64>) -> Outcome {
            self.0.drain(..).for_each(|n| out.emit(n));
            Ok(())
        }
    }
    let (directory, (numbers, spout), topology) = (tempdir().unwrap(), feed(), Topology::new("unsaved"));
    let counter = CountingBolt::attach(topology.spout("in", spout).bolt("unsaved", Unsaved(Vec::new())), 1);
    numbers.send(4);
    start_simulation(topology, 0, create_config(&directory)).drain().unwrap();
    assert_eq!(counter.get_counts(), count_once_each([4]));
}

#[test]
fn a_channel_that_a_drain_ends_does_not_move_event_time() {
    struct WatermarkProbe(Arc<AtomicU64>);
    impl Bolt<u64> for WatermarkProbe {
        type Out = u64;
        fn execute(&mut self, at: u64, out: &mut Output<u64>) -> Outcome {
            out.watermark(Watermark { at: at as i64, quiet: false });
            Ok(())
        }
        fn watermark(&mut self, watermark: Watermark, _: &mut Output<u64>) -> Outcome {
            self.0.store(watermark.at as u64, SeqCst);
            Ok(())
        }
    }
    for seed in 0..10 {
        let (directory, topology, last_watermark) = (tempdir().unwrap(), Topology::new("time"), Arc::default());
        let [slow, fast] = [10, 99].map(|at| {
            let (times, spout) = feed();
            times.send(at);
            topology.spout(&format!("in {at}"), spout).bolt(&format!("at {at}"), WatermarkProbe(Arc::default()))
        });
        slow.merge(fast).bolt("both", WatermarkProbe(Arc::clone(&last_watermark))).sink("end", sink::discard());
        start_simulation(topology, seed, create_config(&directory)).drain().unwrap();
        assert_eq!(last_watermark.load(SeqCst), 10);
    }
}

/// A sink that holds its input until the test acks it.
#[derive(Clone, Default)]
struct Unconfirmed(Arc<Mutex<Vec<Held>>>);

impl Bolt<u64> for Unconfirmed {
    type Out = ();

    fn execute(&mut self, _: u64, out: &mut Output<()>) -> Outcome {
        self.0.lock().push(out.hold());
        Ok(())
    }
}

#[test]
fn no_checkpoint_passes_untracked_output_that_is_not_confirmed() {
    let (directory, sink, topology) = (tempdir().unwrap(), Unconfirmed::default(), Topology::new("out"));
    topology.spout("numbers", spout::rate(0.001, 0..)).sink("slow", sink.clone());
    let mut job = start_simulation(topology, 0, create_config(&directory));
    job.advance(9 * SECOND);
    assert_eq!(get_metric(&job.report(), "checkpoints"), 0.0);
    job.advance(3 * SECOND);
    let report = job.report();
    assert_eq!((get_metric(&report, "checkpoints"), get_metric(&report, "checkpoint_failures")), (0.0, 1.0));
    assert!(report.metrics.problems()[0].contains("stage `slow` still holds tuples"));

    sink.0.lock().drain(..).for_each(Held::ack);
    job.advance(TEST_TIMEOUT);
    assert_eq!(get_metric(&job.report(), "checkpoints"), 1.0);
    assert!(job.report().metrics.problems().is_empty());
}

#[test]
fn a_blocked_spout_does_not_block_the_others_and_stores_no_position() {
    let directory = tempdir().unwrap();
    for run_index in 1..=2 {
        let ((lines, live), (input, spout)) = (std::sync::mpsc::channel(), spout::input(8));
        let topology = Topology::new("blocked");
        let live = topology.spout("live", spout::iter(live).blocking());
        let counter = CountingBolt::attach(live.merge(topology.spout("in", spout)), 1);
        let job = topology.start(create_config(&directory).checkpoint_every(Duration::ZERO)).unwrap();
        lines.send(1).unwrap();
        for sent in 2..20 {
            input.send(2).unwrap();
            wait_until("it arrives", || job.report().stage("tally").unwrap().received == sent);
        }
        drop((lines, input));
        job.join().unwrap();
        assert_eq!(counter.get_counts(), [(1, run_index), (2, 18 * run_index)].into());
    }
}

#[test]
fn a_stepped_job_keeps_its_state_too() {
    let directory = tempdir().unwrap();
    for end in [10, 25] {
        let topology = Topology::new("stepped");
        let counter = CountingBolt::attach(topology.spout("numbers", spout::iter(0..end).resumable(true)), 2);
        let mut job = topology.start_stepped(create_config(&directory), Waker::noop().clone()).unwrap();
        wait_until("it is done", || (0..100).any(|_| job.step() == Step::Done));
        job.finish().unwrap();
        assert_eq!(counter.get_counts(), count_once_each(0..end));
    }
}

#[test]
fn a_key_that_the_stage_is_not_routed_by_stops_the_job_before_it_is_misplaced() {
    let (directory, topology) = (tempdir().unwrap(), Topology::new("misrouted"));
    let numbers = topology.spout("numbers", spout::iter(0..100)).by_key(|n| n / 10);
    numbers.tasks(2).sink("tally", CountingBolt::default());
    let error = topology.start(create_config(&directory)).unwrap().join().unwrap_err();
    assert!(error.to_string().contains("a key that is routed to another task"), "{error}");
    assert_eq!(get_metric(error.report().unwrap(), "checkpoints"), 0.0);
}
