//! Panics that recur at every start. They lose no data: only a journal skips the item, and it makes a dead letter of it.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::{Duration, UNIX_EPOCH};

use serde::{Deserialize, Serialize, Serializer};
use spoutline::state::{Restored, Snapshot};
use spoutline::testing::TestJob;
use spoutline::window::aggregate::fold;
use spoutline::window::{Aggregate, Events, KeyState, Process, Windowed};
use spoutline::{Bolt, Context, ErrorKind, Outcome, Output, Stream, Topology, sink, spout};
use tempfile::tempdir;

use crate::client::*;
use crate::support::*;

thread_local!(static FIXED: Cell<bool> = const { Cell::new(false) });

fn panic_on_five(n: u64) -> u64 {
    assert!(n != 5 || FIXED.get(), "five");
    n
}

/// Runs 0 to 9 through `build`. Each of many starts must stop, and the first with `panic_on_five` fixed must emit every item.
#[track_caller]
fn assert_no_loss_until_fixed(build: impl Fn(Stream<u64>) -> Stream<u64>) {
    let (directory, mut seen) = (tempdir().unwrap(), BTreeSet::new());
    for start in 0..=5 {
        FIXED.set(start == 5);
        let (topology, (output, collect)) = (Topology::new("panics"), sink::collect());
        // It never ends, so that windows and timers go by the clock, long after a checkpoint has their state.
        let (_input, idle) = spout::input(1);
        build(topology.spout("numbers", spout::iter(0..10)).merge(topology.spout("idle", idle))).sink("out", collect);
        let mut job = TestJob::with(topology, 1, create_config(&directory), UNIX_EPOCH + 1_000 * SECOND).unwrap();
        job.advance(60 * SECOND);
        match job.drain() {
            Ok(_) => assert!(FIXED.get(), "start {start} ran on after the panic"),
            Err(error) => assert!(!FIXED.get() && error.to_string().ends_with("panicked: five"), "{error}"),
        }
        seen.extend(output.take());
    }
    assert_eq!(seen, (0..10).collect());
}

macro_rules! keyed {
    ($numbers:expr) => {
        Events::key_by($numbers.event_time(|_| 0i64), |n: &u64| *n)
    };
}

fn count_by_key(numbers: Stream<u64>) -> Stream<Windowed<u64, u64>> {
    keyed!(numbers).tumbling(10 * SECOND).count()
}

#[test]
fn a_result_that_panics_a_later_stage_is_not_lost() {
    assert_no_loss_until_fixed(|numbers| count_by_key(numbers).map(|count| panic_on_five(count.key)));
    assert_no_loss_until_fixed(|numbers| {
        count_by_key(numbers).by_key(|count| panic_on_five(count.key)).tasks(2).map(|count| count.key)
    });
}

#[test]
fn an_item_that_a_spout_replays_is_not_lost() {
    assert_no_loss_until_fixed(|numbers| numbers.map(panic_on_five));
    assert_no_loss_until_fixed(|numbers| {
        numbers.event_time(|_| 0i64).key_by(|n| panic_on_five(*n)).tumbling(10 * SECOND).count().map(|count| count.key)
    });
}

#[test]
fn a_stage_that_panics_throughout_an_outage_loses_no_result() {
    assert_no_loss_until_fixed(|numbers| {
        count_by_key(numbers).inspect(|_| _ = panic_on_five(5)).map(|count| count.key)
    });
}

#[test]
fn a_tick_that_panics_is_not_skipped() {
    #[derive(Clone)]
    struct Ticker(u64);
    impl Bolt<u64> for Ticker {
        type Out = u64;
        fn open(&mut self, cx: &mut Context) -> Outcome {
            cx.tick_every(SECOND);
            Ok(())
        }
        fn execute(&mut self, _: u64, _: &mut Output<u64>) -> Outcome {
            Ok(())
        }
        fn tick(&mut self, out: &mut Output<u64>) -> Outcome {
            self.0 += 1;
            (self.0 <= 10).then(|| out.emit(panic_on_five(self.0 - 1)));
            Ok(())
        }
    }
    assert_no_loss_until_fixed(|numbers| numbers.bolt("ticker", Ticker(0)));
}

#[test]
fn a_timer_that_panics_is_not_lost() {
    #[derive(Clone)]
    struct Reminder;
    impl Process<u64, u64> for Reminder {
        type State = ();
        type Out = u64;
        fn event(&mut self, _: u64, key: &mut KeyState<u64, ()>, _: &mut Output<u64>) -> Outcome {
            key.set_timer(10_000);
            Ok(())
        }
        fn timer(&mut self, key: &mut KeyState<u64, ()>, out: &mut Output<u64>) -> Outcome {
            out.emit(panic_on_five(*key.key));
            Ok(())
        }
    }
    assert_no_loss_until_fixed(|numbers| keyed!(numbers).process(Reminder));
}

/// A count whose result passes through this function.
#[derive(Clone)]
struct CheckedCount(fn(u64) -> u64);

impl Aggregate<u64> for CheckedCount {
    type State = u64;
    type Out = u64;
    fn start(&self, _: &u64) -> u64 {
        1
    }
    fn merge(&self, count: &mut u64, other: &u64) {
        *count += other;
    }
    fn finish(&self, count: u64) -> u64 {
        self.0(count)
    }
}

#[test]
fn a_window_whose_aggregate_panics_is_not_lost() {
    let five = || CheckedCount(|_| panic_on_five(5));
    assert_no_loss_until_fixed(|numbers| {
        keyed!(numbers).tumbling(10 * SECOND).aggregate(five()).map(|result| result.key)
    });
    assert_no_loss_until_fixed(|numbers| {
        keyed!(numbers).sessions(10 * SECOND).aggregate(five()).map(|result| result.key)
    });
}

#[test]
fn panes_that_panic_when_they_are_merged_are_not_lost() {
    assert_no_loss_until_fixed(|numbers| {
        let twice = numbers.flat_map(|n| [(n, 0i64), (n, 10_000)]).event_time(|event| event.1);
        let windows = twice.lag(Duration::from_secs(20)).key_by(|event| event.0).sliding(20 * SECOND, 10 * SECOND);
        let both = fold(0, |n, event: &(u64, i64)| *n = event.0, |n, other| *n = panic_on_five(*other));
        windows.aggregate(both).filter(|result| result.start == 0).map(|result| result.value)
    });
}

#[test]
fn a_value_that_panics_when_it_is_saved_is_not_left_out() {
    #[derive(Clone, Default, Deserialize)]
    struct PanickingSerialize(u64);
    impl Serialize for PanickingSerialize {
        fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
            to.serialize_u64(panic_on_five(self.0))
        }
    }
    assert_no_loss_until_fixed(|numbers| {
        keyed!(numbers).map_with_state(Duration::MAX, |state: &mut PanickingSerialize, n| {
            std::mem::replace(state, PanickingSerialize(n)).0 + n
        })
    });
}

#[test]
fn no_journaled_item_is_dead_lettered_for_a_result_that_panics() {
    static FIXED: AtomicBool = AtomicBool::new(false);
    fn format(count: u64) -> u64 {
        if FIXED.load(SeqCst) { count } else { panic_on_five(count) }
    }
    // Windows by count close during a replay.
    let fives = |times: Stream<u64>| times.event_time(|at| *at).tumbling_count(5);
    let in_a_later_stage = |times| fives(times).count().map(|count| format(count.value));
    let in_a_grouping =
        |times| fives(times).count().by_key(|count| format(count.value)).tasks(2).map(|count| count.value);
    let in_the_window = |times| fives(times).aggregate(CheckedCount(format)).map(|count| count.value);
    for build in [&in_a_later_stage as &dyn Fn(Stream<u64>) -> Stream<u64>, &in_a_grouping, &in_the_window] {
        let (directory, (results, collect)) = (tempdir().unwrap(), sink::collect());
        let transform = |times: Stream<u64>| {
            let (times, counted) = times.tee();
            build(times).sink("results", collect.clone());
            counted.blocking().inspect(|_| std::thread::sleep(SECOND / 100))
        };
        FIXED.store(false, SeqCst);
        for start in 0..8 {
            let server = Server::with(create_drain_only_config(&directory), transform);
            (start == 0).then(|| server.post_expecting_200("[0, 1, 2, 3, 4]"));
            wait_until("the result stops the job", || server.job.handle().is_finished());
            assert_eq!(server.job.join().unwrap_err().kind(), ErrorKind::Panic);
        }
        FIXED.store(true, SeqCst);
        let server = Server::with(create_drain_only_config(&directory), transform);
        assert_eq!(results.recv_timeout(TEST_TIMEOUT), Some(5));
        assert_eq!((server.drain(), read_dead_letters(&directory)), (count_once_each([0, 1, 2, 3, 4]), vec![]));
    }
}

/// Posts `body`, and starts the job until it drains. Returns how often it panicked, and its counts.
fn restart_until_drained(
    directory: &tempfile::TempDir,
    transform: fn(Stream<u64>) -> Stream<u64>,
    body: &str,
) -> (usize, Counts) {
    let server = Server::with(create_config(directory).checkpoint_every(SECOND / 100), transform);
    server.post_expecting_200(body);
    assert_eq!(server.job.join().unwrap_err().kind(), ErrorKind::Panic);
    let try_drain = |panic_count| {
        let (topology, counter, _) = create_listener_topology(transform);
        topology
            .start(create_drain_only_config(directory))
            .unwrap()
            .drain(TEST_TIMEOUT)
            .ok()
            .map(|_| (panic_count, counter.get_counts()))
    };
    (1..9).find_map(try_drain).expect("the job panics at every start")
}

#[test]
fn each_panic_makes_a_dead_letter_of_only_its_own_item() {
    let directory = tempdir().unwrap();
    assert_eq!(
        restart_until_drained(&directory, |numbers| numbers.map(panic_on_five), "[7, 5, 5, 5, 5, 5, 8]"),
        (5, count_once_each([7, 8]))
    );
    let failed = read_dead_letters(&directory).into_iter().flat_map(|line| line["failed"].as_array().unwrap().clone());
    assert_eq!(BTreeSet::from_iter(failed.map(|failed| failed["item"].as_u64().unwrap())), (1..=5).collect());
}

#[test]
fn an_item_that_panics_a_save_stays_in_the_journal() {
    /// Saves all that it has seen as one value, and passes on the sum of that.
    #[derive(Clone, Default, Deserialize)]
    struct HistoryBolt(Vec<u64>);
    impl Serialize for HistoryBolt {
        fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
            to.collect_seq(self.0.iter().copied().map(panic_on_five))
        }
    }
    impl Bolt<u64> for HistoryBolt {
        type Out = u64;
        fn execute(&mut self, n: u64, out: &mut Output<u64>) -> Outcome {
            self.0.push(n);
            out.emit(self.0.iter().sum());
            Ok(())
        }
        fn save(&mut self, state: &mut Snapshot) -> Outcome {
            state.put("all", self)
        }
        fn restore(&mut self, state: &Restored) -> Outcome {
            *self = state.own("all")?.pop().unwrap_or_default();
            Ok(())
        }
    }
    let (directory, transform) =
        (tempdir().unwrap(), |numbers: Stream<u64>| numbers.bolt("whole", HistoryBolt::default()));
    let server = Server::with(create_config(&directory), transform);
    server.post_expecting_200("100");
    server.drain();
    for start in 0..5 {
        let server = Server::with(create_config(&directory).checkpoint_every(SECOND / 100), transform);
        (start == 0).then(|| server.post_expecting_200("[5, 1, 2]"));
        assert_eq!(server.job.join().unwrap_err().kind(), ErrorKind::Panic);
    }
    let counts = Server::with(create_config(&directory).discard_state("whole"), |numbers| numbers).drain();
    assert_eq!((counts, read_dead_letters(&directory)), (count_once_each([1, 2, 5, 100]), vec![]));
}
