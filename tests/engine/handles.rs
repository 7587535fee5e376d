use std::time::Duration;

use spoutline::spout::{SendError, TrySendError};
use spoutline::{ErrorKind, Topology, sink, spout};

use crate::support::*;

#[test]
fn try_send_returns_the_item_when_full_or_stopped() {
    let ((input, spout), (seen, collect)) = (spout::input(2), sink::collect());
    let topology = Topology::new("test");
    topology.spout("in", spout).sink("end", collect);
    assert_eq!([1, 2, 3].map(|n| input.try_send(n)), [Ok(()), Ok(()), Err(TrySendError::Full(3))]);
    assert_eq!(input.send_timeout(4, Duration::from_millis(1)), Err(TrySendError::Full(4)));
    start(topology).drain(TEST_TIMEOUT).unwrap();
    assert_eq!(input.try_send(5), Err(TrySendError::Stopped(5)));
    assert_eq!(input.send_batch(vec![6, 7]), Err(SendError(vec![6, 7])));
    assert_eq!(seen.take(), [1, 2]);
}

#[test]
fn a_drain_processes_exactly_what_many_senders_had_accepted() {
    let ((input, spout), (seen, collect)) = (spout::input(64), sink::collect());
    let topology = Topology::new("test");
    topology.spout("in", spout).shuffle().sink("end", collect);
    let job = start(topology);
    let senders = [0, 1, 2].map(|sender| {
        let input = input.clone();
        std::thread::spawn(move || (0..).take_while(|&n| input.send((sender, n)).is_ok()).count())
    });
    wait_for(|| job.report().stages[1].received > 5_000);
    job.drain(TEST_TIMEOUT).unwrap();
    let seen = seen.take();
    for (sender, thread) in senders.into_iter().enumerate() {
        let accepted = thread.join().unwrap();
        assert!(seen.iter().filter(|item| item.0 == sender).map(|item| item.1).eq(0..accepted));
    }
}

#[test]
fn a_batch_larger_than_the_queue_goes_through_a_small_output_in_order() {
    let ((input, spout), (output, sink)) = (spout::input(10), sink::output(10));
    let topology = Topology::new("test");
    topology.spout("in", spout).sink("out", sink);
    let job = start(topology);
    std::thread::spawn(move || input.send_batch((0..20_000).collect()).unwrap());
    assert!(output.into_iter().eq(0..20_000));
    join(job).unwrap();
}

#[test]
fn unread_output_applies_back_pressure_to_the_spout() {
    let (output, sink) = sink::output(10);
    let topology = Topology::new("test");
    topology.spout("numbers", spout::iter(0u64..)).map(|n| n).sink("out", sink);
    let job = start(topology);
    wait_for(|| job.report().stages[0].blocked > Duration::from_millis(100));
    assert!(job.report().stages[0].emitted < 200_000);
    drop(output);
    assert_eq!(join(job).unwrap_err().to_string(), "stage `out`: its output handle was dropped");
}

#[test]
fn receipt_reports_outcome_and_unread_failure_counts_as_lost() {
    let (input, spout) = spout::input(8);
    let topology = Topology::new("test");
    topology.spout("in", spout).try_map(str::parse::<u8>).sink("end", sink::discard());
    let [good, bad] = ["1", "x"].map(|text| input.send_with_receipt(text).unwrap());
    drop(input.send_with_receipt("y").unwrap());
    assert!(good.wait_timeout(Duration::ZERO).is_none());
    let job = start(topology);
    good.wait().unwrap();
    assert!(bad.wait().unwrap_err().error().unwrap().is::<std::num::ParseIntError>());
    let error = job.drain(TEST_TIMEOUT).unwrap_err();
    assert_eq!((error.kind(), error.report().unwrap().stages[0].lost), (ErrorKind::Lost, 1));
}

#[test]
fn an_abort_fails_receipts_and_counts_what_was_still_queued() {
    let (input, spout) = spout::input(8);
    let topology = Topology::new("test");
    topology.spout("in", spout).sink("end", sink::discard());
    let job = start(topology);
    wait_for(|| job.report().stages[0].turns > 0);
    job.pause();
    wait_for(|| job.report().stages[0].turns > 1);
    let receipts = [1, 2, 3].map(|n| input.send_with_receipt(n).unwrap());
    assert_eq!(
        job.abort().unwrap_err().to_string(),
        "the job was aborted; unprocessed tuples: 3 still queued for `in`"
    );
    assert!(receipts.into_iter().all(|receipt| receipt.wait().unwrap_err().is_stopped()));
}

#[test]
fn two_jobs_in_one_process_are_independent() {
    let [(bad, first), (good, second)] = [0, 1].map(|divisor| {
        let (input, spout) = spout::input(8);
        let topology = Topology::new("test");
        topology.spout("in", spout).map(move |n: u32| n / divisor).sink("end", sink::discard());
        (input, start(topology))
    });
    assert!(bad.send_with_receipt(1).unwrap().wait().is_err());
    assert_eq!(join(first).unwrap_err().kind(), ErrorKind::Panic);
    good.send_with_receipt(1).unwrap().wait().unwrap();
    second.drain(TEST_TIMEOUT).unwrap();
}
