//! The listener's journal: replay, trimming, keys, and items that fail or panic.

use std::sync::Arc;
use std::time::Duration;
use std::{fs, thread};

use parking_lot::Mutex;
use serde_json::json;
use spoutline::listener::{HttpListener, Limits};
use spoutline::{Bolt, ErrorKind, Held, Outcome, Output, Spout, Stream, Topology, sink};
use tempfile::tempdir;

use crate::client::*;
use crate::support::*;
use crate::totals::Totals;

#[test]
fn a_request_is_answered_once_on_disk_even_if_the_job_never_processes_it() {
    let directory = tempdir().unwrap();
    let server = Server::start(create_drain_only_config(&directory));
    server.post_expecting_200("0");
    server.job.pause();
    server.post_expecting_200("[1, 2]");
    assert_eq!(server.post("", "[3, x]"), 400);
    let utf16: Vec<u8> = "3".encode_utf16().flat_map(u16::to_le_bytes).collect();
    assert_eq!(server.post("Content-Type: application/json; charset=utf-16le\r\n", utf16), 200);
    server.abort();
    for _ in 0..2 {
        assert_eq!(Server::start(create_config(&directory)).drain(), count_once_each(0..4));
    }
}

#[test]
fn the_journal_is_trimmed_after_checkpoints() {
    let directory = tempdir().unwrap();
    let server = Server::start(create_config(&directory).checkpoint_every(Duration::from_millis(5)));
    (0..50).for_each(|n| server.post_expecting_200(n.to_string()));
    wait_until("the journal is empty", || read_segments(&directory).is_empty());
    server.abort();
    let server = Server::start(create_config(&directory));
    server.post_expecting_200("50");
    assert_eq!(server.get_metric("journal_replayed"), 0.0);
    assert_eq!(server.drain(), count_once_each(0..=50));
    assert_eq!(read_segments(&directory), []);
}

#[test]
fn a_backlog_of_several_segments_is_replayed_in_order_and_a_missing_one_is_refused() {
    let directory = tempdir().unwrap();
    let server = Server::start(create_drain_only_config(&directory));
    let padding = " ".repeat(700 << 10);
    (0..26).for_each(|n| server.post_expecting_200(format!("{n}{padding}")));
    server.abort();
    let all = read_segments(&directory);
    assert_eq!(all.len(), 3);
    for (path, bytes) in &all[..2] {
        fs::remove_file(path).unwrap();
        assert_refused(create_listener_topology(|numbers| numbers).0, &directory, "is damaged");
        fs::write(path, bytes).unwrap();
    }
    let seen = Arc::new(Mutex::new(Vec::new()));
    let log = seen.clone();
    let server = Server::with(create_config(&directory), |numbers| numbers.inspect(move |n| log.lock().push(*n)));
    server.post_expecting_200("26");
    server.drain();
    assert_eq!(*seen.lock(), Vec::from_iter(0..27));
}

#[test]
fn the_journal_of_a_renamed_route_is_refused_until_it_is_discarded() {
    let directory = create_crashed_directory();
    assert_refused(
        create_listener_topology(|numbers| numbers.named("new")).0,
        &directory,
        "stage `in`, which this topology lacks",
    );
    let server = Server::start(create_drain_only_config(&directory).discard_state("in"));
    server.post_expecting_200("7");
    server.abort();
    assert_eq!(Server::start(create_config(&directory)).drain(), count_once_each([7]));
}

#[test]
fn a_key_counts_once_across_retries_concurrent_repeats_crashes_and_trims() {
    let directory = tempdir().unwrap();
    for run_index in 0..4 {
        let server = Server::start(create_drain_only_config(&directory));
        thread::scope(|scope| {
            for _ in 0..6 {
                let mut client = Client::connect(server.address).unwrap();
                scope.spawn(move || {
                    for n in 0..10 * (run_index + 1) {
                        let body = format!("[{}, {}]", 2 * n, 2 * n + 1);
                        assert_eq!(client.post(&format_key_header(n), body).unwrap(), 200);
                    }
                });
            }
        });
        assert_eq!(server.post("IDEMPOTENCY-KEY: \"3\"\r\n", "[6, 7]"), 200);
        assert_eq!(server.post(&format_key_header(3), "999"), 422);
        if run_index % 2 == 0 {
            server.abort();
        } else {
            assert_eq!(server.drain(), count_once_each(0..20 * (run_index + 1)));
        }
    }
}

#[test]
fn a_key_is_scoped_by_credentials_across_crashes_and_trims() {
    let directory = tempdir().unwrap();
    for run_index in 0..3 {
        let server = Server::start(create_drain_only_config(&directory));
        for credentials in ["Authorization: Bearer ann\r\n", "Authorization: Bearer bob\r\n", ""] {
            assert_eq!(server.post(&(format_key_header("order-1") + credentials), "1"), 200);
            assert_eq!(server.post(&(format_key_header("order-1") + credentials), "2"), 422);
        }
        if run_index == 0 { server.abort() } else { assert_eq!(server.drain(), [(1, 3)].into()) }
    }
}

#[test]
fn only_the_latest_keys_of_admitted_requests_are_remembered() {
    let directory = tempdir().unwrap();
    let run = |requests: &[(&str, &str, u16)]| {
        let server = Server::start(create_config(&directory).idempotency_keys(2));
        for &(name, body, status) in requests {
            assert_eq!(server.post(&format_key_header(name), body), status);
        }
        server.drain()
    };
    run(&[("a", "x", 400), ("a", "1", 200), ("b", "2", 200), ("c", "3", 200), ("", "4", 200)]);
    let counts = run(&[("b", "2", 200), ("c", "3", 200), ("a", "1", 200), ("", "4", 200)]);
    assert_eq!(counts, [(1, 2), (2, 1), (3, 1), (4, 2)].into());
}

fn fail_multiples_of_seven(numbers: Stream<u64>) -> Stream<u64> {
    numbers.try_map(|n| if n % 7 == 0 { Err(format!("{n} is a multiple of 7")) } else { Ok(n) })
}

#[test]
fn an_item_that_a_bolt_fails_is_dead_lettered_and_counted() {
    let directory = tempdir().unwrap();
    let server = Server::with(create_drain_only_config(&directory), fail_multiples_of_seven);
    server.post_expecting_200("[6, 7, 8]");
    wait_until("it is counted", || server.get_metric("journal_set_aside") == 1.0);
    server.abort();
    for _ in 0..2 {
        assert_eq!(Server::with(create_config(&directory), fail_multiples_of_seven).drain(), count_once_each([6, 8]));
        let failed = [json!({"item": 1, "reason": "stage `map-1`: 7 is a multiple of 7"})];
        let request = json!({"head": "", "body": "[6, 7, 8]"});
        let [line] = &read_dead_letters(&directory)[..] else { panic!("{:?}", read_dead_letters(&directory)) };
        assert_eq!([&line["record"], &line["failed"], &line["request"]], [&json!(0), &json!(failed), &request]);
    }
}

#[test]
fn under_steady_failures_and_crashes_every_item_is_counted_once_or_dead_lettered() {
    let directory = tempdir().unwrap();
    let create_frequent_config = || create_config(&directory).checkpoint_every(Duration::ZERO);
    for run_index in 0..8 {
        let server = Server::with(create_frequent_config(), fail_multiples_of_seven);
        (run_index * 35..(run_index + 1) * 35).for_each(|n| server.post_expecting_200(n.to_string()));
        server.abort();
    }
    let mut counts = Server::with(create_frequent_config(), fail_multiples_of_seven).drain();
    assert_eq!(counts, count_once_each((0..280).filter(|n| n % 7 != 0)));
    let dead_lettered = read_dead_letters(&directory)
        .into_iter()
        .map(|line| line["request"]["body"].as_str().unwrap().parse().unwrap());
    counts.extend(count_once_each(dead_lettered));
    assert_eq!(counts, count_once_each(0..280));
}

#[test]
fn an_item_that_awaits_a_replay_at_a_checkpoint_is_replayed_alone_after_a_crash() {
    let directory = tempdir().unwrap();
    let (listener, topology) = (HttpListener::bind("127.0.0.1:0").unwrap(), Topology::new("retry"));
    CountingBolt::attach(fail_multiples_of_seven(topology.spout("in", listener.json("/").reliable().retries(999))), 1);
    let job = topology.start(create_config(&directory).checkpoint_every(Duration::from_millis(5))).unwrap();
    assert_eq!(Client::connect(listener.local_addr()).unwrap().post("", "[6, 7, 8]").unwrap(), 200);
    wait_until("it has saved", || get_metric(&job.report(), "checkpoints") > 1.0);
    job.abort().unwrap_err();
    let server = Server::start(create_config(&directory));
    wait_until("it is replayed", || server.get_metric("journal_replayed") == 1.0);
    assert_eq!(server.drain(), count_once_each(6..9));
}

#[test]
fn a_slow_item_does_not_time_out() {
    let directory = tempdir().unwrap();
    let limits = Limits { processing_time: Duration::from_millis(1), ..Limits::default() };
    let (listener, topology) = (HttpListener::bind("127.0.0.1:0").unwrap().limits(limits), Topology::new("slow"));
    let numbers = topology.spout("in", listener.json("/")).blocking();
    CountingBolt::attach(numbers.inspect(|_| thread::sleep(Duration::from_millis(30))), 1);
    let job = topology.start(create_config(&directory)).unwrap();
    assert_eq!(Client::connect(listener.local_addr()).unwrap().post("", "1").unwrap(), 200);
    assert_eq!(job.drain(TEST_TIMEOUT).unwrap().stage("in").unwrap().acked, 1);
    assert!(read_dead_letters(&directory).is_empty());
}

/// Posts 0 to 9, where 5 panics `transform`, and restarts the job until it drains. Returns how often it panicked.
fn count_panics(transform: fn(Stream<u64>) -> Stream<u64>) -> usize {
    let directory = tempdir().unwrap();
    let server = Server::with(create_drain_only_config(&directory), transform);
    server.post_expecting_200("[0, 1, 2]");
    server.post_expecting_200("[3, 4, 5, 6, 7, 8, 9]");
    assert_eq!(server.job.join().unwrap_err().kind(), ErrorKind::Panic);
    let drains_cleanly = |_: &usize| {
        let (topology, counter, _) = create_listener_topology(transform);
        let ended = topology.start(create_drain_only_config(&directory)).unwrap().drain(TEST_TIMEOUT);
        ended.inspect(|_| assert_eq!(counter.get_counts(), count_once_each((0..10).filter(|n| *n != 5)))).is_ok()
    };
    let panic_count = (1..10).find(drains_cleanly).unwrap();
    let [dead_letter] = &read_dead_letters(&directory)[..] else { panic!() };
    assert_eq!((&dead_letter["record"], &dead_letter["failed"][0]["item"]), (&json!(1), &json!(2)));
    assert!(dead_letter["failed"][0]["reason"].as_str().unwrap().contains("five"), "{dead_letter}");
    panic_count
}

/// Posts 0 to 9, where 5 panics `transform` outside `execute`. Each start must panic, and the journal must keep every item.
fn assert_panics_until_fixed(transform: fn(Stream<u64>) -> Stream<u64>) {
    let directory = tempdir().unwrap();
    let server = Server::with(create_drain_only_config(&directory), transform);
    server.post_expecting_200("[0, 1, 2]");
    server.post_expecting_200("[3, 4, 5, 6, 7, 8, 9]");
    assert_eq!(server.job.join().unwrap_err().kind(), ErrorKind::Panic);
    for _ in 0..4 {
        assert_eq!(
            Server::with(create_drain_only_config(&directory), transform).job.join().unwrap_err().kind(),
            ErrorKind::Panic
        );
    }
    assert_eq!(Server::start(create_config(&directory)).drain(), count_once_each(0..10));
    assert!(read_dead_letters(&directory).is_empty());
}

#[test]
fn an_item_that_panics_a_bolt_is_dead_lettered_at_the_next_start() {
    assert_eq!(count_panics(|numbers| numbers.shuffle().tasks(2).inspect(|n| assert!(*n != 5, "five"))), 1);
}

#[test]
fn an_item_that_panics_a_grouping_stays_in_the_journal() {
    assert_panics_until_fixed(|numbers| numbers.by_key(|n| assert!(*n != 5, "five")).tasks(2).map(|n| n));
    fn group_on_blocking_thread(numbers: Stream<u64>) -> Stream<u64> {
        numbers.blocking().map(|n| n).by_key(|n| assert!(*n != 5, "five")).tasks(2).map(|n| n)
    }
    assert_panics_until_fixed(group_on_blocking_thread);
}

#[test]
fn an_item_whose_output_panics_a_grouping_turns_later_stays_in_the_journal() {
    /// More parts of 5 than fit one turn or the channels. Only the last is 5.
    fn parts(n: u64) -> impl Iterator<Item = u64> {
        (100..if n == 5 { 30_000 } else { 0 }).chain([n])
    }
    fn group_by_key(parts: Stream<u64>) -> Stream<u64> {
        parts.by_key(|n| assert!(*n != 5, "five")).tasks(2).filter(|n| *n < 100)
    }
    #[derive(Clone)]
    struct EagerFanOut;
    impl Bolt<u64> for EagerFanOut {
        type Out = u64;
        fn execute(&mut self, n: u64, out: &mut Output<u64>) -> Outcome {
            parts(n).for_each(|part| out.emit(part));
            Ok(())
        }
    }
    assert_panics_until_fixed(|numbers| group_by_key(numbers.flat_map(parts)));
    assert_panics_until_fixed(|numbers| group_by_key(numbers.bolt("parts", EagerFanOut)));
}

#[test]
fn an_item_that_panics_a_window_is_dead_lettered_at_the_next_start() {
    fn transform(numbers: Stream<u64>) -> Stream<u64> {
        let keyed = numbers.event_time(|_| 0i64).key_by(|n| (assert!(*n != 5, "five"), *n).1);
        keyed.map_with_state(Duration::MAX, |(): &mut (), n| n)
    }
    assert_eq!(count_panics(transform), 1);
}

#[test]
fn an_item_that_panics_a_flush_stays_in_the_journal() {
    #[derive(Clone)]
    struct Buffer(Vec<u64>);
    impl Bolt<u64> for Buffer {
        type Out = u64;
        fn execute(&mut self, n: u64, _: &mut Output<u64>) -> Outcome {
            self.0.push(n);
            Ok(())
        }
        fn flush(&mut self, out: &mut Output<u64>) -> Outcome {
            let taken = std::mem::take(&mut self.0);
            assert!(!taken.contains(&5), "five");
            taken.into_iter().for_each(|n| out.emit(n));
            Ok(())
        }
    }
    assert_panics_until_fixed(|numbers| numbers.bolt("buffer", Buffer(Vec::new())));
}

#[test]
fn a_held_item_that_panics_a_later_flush_stays_in_the_journal() {
    /// Passes each number on in the turn after the one that brought it.
    #[derive(Default)]
    struct Delay(Vec<(u64, Held)>, Vec<(u64, Held)>);
    impl Clone for Delay {
        fn clone(&self) -> Self {
            Self::default()
        }
    }
    impl Bolt<u64> for Delay {
        type Out = u64;
        fn execute(&mut self, n: u64, out: &mut Output<u64>) -> Outcome {
            self.0.push((n, out.hold()));
            out.wake_at(out.now());
            Ok(())
        }
        fn flush(&mut self, out: &mut Output<u64>) -> Outcome {
            assert!(self.1.iter().all(|(n, _)| *n != 5), "five");
            for (n, held) in std::mem::replace(&mut self.1, std::mem::take(&mut self.0)) {
                out.emit_anchored(&held, n);
                held.ack();
            }
            Ok(())
        }
    }
    assert_panics_until_fixed(|numbers| numbers.bolt("delay", Delay::default()));
}

#[test]
fn an_item_that_panics_a_clone_stays_in_the_journal() {
    struct PanickingClone(u64);
    impl Clone for PanickingClone {
        fn clone(&self) -> Self {
            assert!(self.0 != 5, "five");
            Self(self.0)
        }
    }
    fn transform(numbers: Stream<u64>) -> Stream<u64> {
        let (left, right) = numbers.map(PanickingClone).tee();
        right.sink("copies", sink::discard());
        left.map(|wrapper| wrapper.0)
    }
    assert_panics_until_fixed(transform);
}

#[test]
fn a_request_that_no_longer_decodes_is_dead_lettered() {
    let (directory, topology) = (create_crashed_directory(), Topology::new("changed"));
    let listener = HttpListener::bind("127.0.0.1:0").unwrap();
    topology.spout("in", listener.json::<bool>("/")).sink("end", sink::discard());
    topology.start(create_config(&directory)).unwrap().drain(TEST_TIMEOUT).unwrap();
    let bodies: Vec<_> = read_dead_letters(&directory).iter().map(|line| line["request"]["body"].clone()).collect();
    assert_eq!(bodies, ["0", "1", "2"]);
}

#[test]
fn a_window_counts_every_item_of_a_replay_that_is_out_of_order() {
    let directory = tempdir().unwrap();
    let start = || {
        let mut totals = Totals::default();
        let server = Server::with(create_drain_only_config(&directory), |times| {
            let (times, counted) = times.tee();
            totals = Totals::count_events(times, SECOND);
            counted
        });
        (server, totals)
    };
    let (server, _) = start();
    server.post_expecting_200("0");
    server.job.pause();
    server.post_expecting_200(format!("[60000{}]", ", 0".repeat(3_000)));
    server.abort();

    let (server, totals) = start();
    totals.wait_for_sum(3_002);
    server.drain();
    assert_eq!((totals.get_sum(), read_dead_letters(&directory)), (3_002, vec![]));
}

#[test]
fn a_late_event_revises_its_window_and_is_counted_once_after_a_crash() {
    let directory = tempdir().unwrap();
    let start = || {
        let (totals, collect) = sink::collect();
        let server = Server::with(create_drain_only_config(&directory), |times| {
            let (times, counted) = times.tee();
            let events = times.event_time(|at| *at).quiet_after(Duration::MAX);
            events.tumbling(SECOND).count().map(|total| (total.start, total.value)).sink("totals", collect);
            counted
        });
        (server, totals)
    };
    let (server, totals) = start();
    server.post_expecting_200("[0, 5000]");
    assert_eq!(totals.recv_timeout(TEST_TIMEOUT), Some((0, 1)));
    server.post_expecting_200("1");
    assert_eq!(totals.recv_timeout(TEST_TIMEOUT), Some((0, 2)));
    server.abort();

    let (server, totals) = start();
    server.post_expecting_200("[2, 9000]");
    let mut last_rows = std::collections::BTreeMap::new();
    wait_until("both windows are complete", || {
        last_rows.extend(totals.take());
        last_rows == [(0, 3), (5000, 1)].into()
    });
    server.drain();
    assert_eq!((totals.take(), read_dead_letters(&directory)), (vec![], vec![]));
}
