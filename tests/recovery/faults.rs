//! Failing disks.

use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use spoutline::sink;
use tempfile::tempdir;

use crate::client::*;
use crate::disk_faults::*;
use crate::support::*;
use crate::totals::*;

const _: () = assert!(SLOW_SYNC_TIME.as_millis() >= 3 * IDLE_TIMEOUT.as_millis());

#[test]
fn a_journal_that_cannot_be_written_gives_503_and_loses_nothing() {
    for (call, times) in [(Call::Write, ALWAYS), (Call::Sync, 1)] {
        let directory = tempdir().unwrap();
        let server = Server::start(create_drain_only_config(&directory));
        assert_eq!(server.post(&format_key_header(0), "0"), 200);
        let fault = Fault::new(call, directory.path().join("journal"), times);
        assert_eq!(server.post(&format_key_header(1), "[1, 99]"), 503);
        assert!(server.get_problems().contains("the journal cannot be written"));
        assert_eq!(server.post(&format_key_header(0), "0"), 200);
        drop(fault);
        assert_eq!((server.post(&format_key_header(1), "1"), server.get_problems()), (200, String::new()));

        let fault = Fault::new(call, directory.path().join("journal"), times);
        assert_eq!(server.post("", "99"), 503);
        server.abort();
        drop(fault);
        assert_eq!(Server::start(create_config(&directory)).drain(), count_once_each(0..2));
    }
}

#[test]
fn syncs_that_outlast_the_idle_timeout_lose_no_event_and_revise_no_processing_time_window() {
    let (directory, (rows, collect), mut totals) = (tempdir().unwrap(), sink::collect(), Totals::default());
    let server = Server::with(create_config(&directory), |times| {
        let (times, counted) = times.tee();
        let (by_event_time, by_arrival_time) = times.tee();
        totals = Totals::count_events(by_event_time, 2 * IDLE_TIMEOUT);
        let windows = by_arrival_time.processing_time().tumbling(IDLE_TIMEOUT / 5);
        windows.count().map(|row| (row.value, row.revision)).sink("rows", collect);
        counted
    });
    let fault = Fault::new(Call::SlowSync, directory.path().join("journal"), ALWAYS);
    (0..7).for_each(|index| server.post_expecting_200(format_events(index * 100..(index + 1) * 100)));
    drop(fault);
    totals.wait_for_sum(700);
    assert_eq!([(); 7].map(|()| rows.recv_timeout(TEST_TIMEOUT)), [Some((100, 0)); 7]);
    server.drain();
    assert_eq!((totals.get_sum(), read_dead_letters(&directory)), (700, vec![]));
}

#[test]
fn nothing_is_accepted_while_syncs_fail() {
    let directory = tempdir().unwrap();
    let server = Server::start(create_drain_only_config(&directory));
    server.post_expecting_200("0");
    let fault = Fault::new(Call::Sync, directory.path().join("journal"), ALWAYS);
    assert_eq!([(); 3].map(|()| server.post(&format_key_header(1), "1")), [500, 503, 503]);
    drop(fault);
    assert_eq!(server.post(&format_key_header(1), "1"), 200);
    server.abort();
    assert_eq!(Server::start(create_config(&directory)).drain(), count_once_each(0..2));
}

#[test]
fn a_checkpoint_that_fails_leaves_the_last_one_and_the_journal_and_is_tried_again() {
    for call in [Call::Write, Call::Sync] {
        let (directory, path) =
            (tempdir().unwrap(), |directory: &tempfile::TempDir| directory.path().join("checkpoint"));
        let server = Server::start(create_config(&directory).checkpoint_every(Duration::from_millis(5)));
        server.post_expecting_200("0");
        wait_until("it has saved", || read_segments(&directory).is_empty());
        let (fault, before) = (Fault::new(call, path(&directory), ALWAYS), fs::read(path(&directory)).unwrap());
        server.post_expecting_200("1");
        wait_until("it has failed twice", || server.get_metric("checkpoint_failures") > 1.0);
        assert!(server.get_problems().contains("the latest checkpoint failed: cannot write"));
        assert_eq!((fs::read(path(&directory)).unwrap(), read_segments(&directory).len()), (before, 1));
        drop(fault);
        wait_until("it has recovered", || server.get_problems().is_empty() && read_segments(&directory).is_empty());

        let fault = Fault::new(call, path(&directory), ALWAYS);
        server.post_expecting_200("2");
        let error = server.job.drain(TEST_TIMEOUT).unwrap_err();
        assert!(error.to_string().starts_with("the last checkpoint failed"), "{error}");
        drop(fault);
        assert_eq!(Server::start(create_config(&directory)).drain(), count_once_each(0..3));
    }
}

#[test]
fn a_dead_letter_that_cannot_be_written_is_kept_for_the_next_start() {
    let directory = tempdir().unwrap();
    let fault = Fault::new(Call::Write, directory.path().join("set-aside"), ALWAYS);
    let server =
        Server::with(create_config(&directory), |numbers| numbers.try_map(|_| Err(spoutline::permanent("no"))));
    server.post_expecting_200("1");
    server.drain();
    drop(fault);
    assert!(read_dead_letters(&directory).is_empty());
    assert_eq!(Server::start(create_config(&directory)).drain(), Counts::new());
    assert_eq!((read_dead_letters(&directory).len(), read_segments(&directory).len()), (1, 0));
}

#[test]
fn totals_are_exact_whichever_writes_and_syncs_fail() {
    let (directory, mut random) = (tempdir().unwrap(), fastrand::Rng::with_seed(1));
    let mut refusal_count = 0;
    for run_index in 0..10 {
        let server = Server::start(create_config(&directory).checkpoint_every(Duration::ZERO));
        for n in run_index * 30..(run_index + 1) * 30 {
            let (call, times) = [(Call::Write, 9), (Call::Sync, 1), (Call::Sync, 3)][random.usize(..3)];
            let _fault = random.bool().then(|| Fault::new(call, &directory, times));
            while server.post(&format_key_header(n), n.to_string()) != 200 {
                refusal_count += 1;
            }
        }
        server.abort();
    }
    assert!(refusal_count > 20);
    assert_eq!(Server::start(create_config(&directory)).drain(), count_once_each(0..300));
}

#[test]
fn a_discard_that_is_interrupted_is_finished_by_the_next_start_whatever_its_settings() {
    for (call, path, remaining) in [
        (Call::Write, "discarding", count_once_each(0..4)),
        (Call::Sync, "journal", Counts::new()),
        (Call::Write, "checkpoint", Counts::new()),
    ] {
        let directory = create_crashed_directory();
        Server::start(create_config(&directory)).drain();
        let server = Server::start(create_drain_only_config(&directory));
        server.post_expecting_200("3");
        server.abort();
        let fault = Fault::new(call, directory.path().join(path), ALWAYS);
        create_listener_topology(|numbers| numbers)
            .0
            .start(create_config(&directory).discard_state("in").discard_state("tally"))
            .unwrap_err();
        drop(fault);
        let server = Server::start(create_config(&directory));
        server.post_expecting_200("9");
        let expected: Counts = remaining.into_iter().chain([(9, 1)]).collect();
        assert_eq!(server.drain(), expected, "{path}");
        assert_eq!(Server::start(create_config(&directory)).drain(), expected, "{path}");
    }
}

#[test]
fn a_first_start_that_is_interrupted_leaves_a_directory_that_opens() {
    for path in ["checkpoint", "format", "journal", "journal/in/log", "journal/in/keys"] {
        let directory = tempdir().unwrap();
        let fault = Fault::new(Call::Write, directory.path().join(path), ALWAYS);
        create_listener_topology(|numbers| numbers).0.start(create_config(&directory)).unwrap_err();
        drop(fault);
        let server = Server::start(create_config(&directory));
        server.post_expecting_200("0");
        assert_eq!(server.drain(), count_once_each([0]));
    }
}

#[test]
#[ignore = "needs a small file system of its own; .ci/checks/recovery mounts one"]
fn a_really_full_disk_gives_503_and_loses_nothing() {
    let disk = PathBuf::from(std::env::var_os("SMALL_DISK").expect("SMALL_DISK is not set"));
    let (directory, filler) = (disk.join("state"), disk.join("filler"));
    let server = Server::start(create_config(&directory).checkpoint_every(Duration::from_millis(20)));
    let post = |server: &Server, n: u64| server.post(&format_key_header(n), format!("{n:<500}"));
    (0..100).for_each(|n| assert_eq!(post(&server, n), 200));

    let full = fs::write(&filler, vec![1; 16 << 20]).unwrap_err();
    assert_eq!(full.kind(), std::io::ErrorKind::StorageFull);
    let refused = (100..10_000).find(|&n| post(&server, n) != 200).unwrap();
    assert_eq!(post(&server, refused), 503);
    assert!(server.get_problems().contains("No space left"), "{}", server.get_problems());
    server.abort();

    // It starts and replays while the disk is still full, and recovers once there is free space.
    let server = Server::start(create_config(&directory).checkpoint_every(Duration::from_millis(20)));
    assert_eq!((post(&server, refused), post(&server, refused - 1)), (503, 200));
    fs::remove_file(filler).unwrap();
    (refused..refused + 100).for_each(|n| assert_eq!(post(&server, n), 200));
    wait_until("it is healthy", || server.get_problems().is_empty());
    assert_eq!(server.drain(), count_once_each(0..refused + 100));
}
