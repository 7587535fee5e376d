//! A full disk and failed syncs, in the feed's log and in the checkpoint.

use tempfile::tempdir;

use crate::disk_faults::*;
use crate::fixture::*;
use crate::support::*;

#[test]
fn disk_fault_delays_items_and_loses_none() {
    for (call, file) in [(Call::Write, "feeds"), (Call::Sync, "feeds"), (Call::Sync, "checkpoint")] {
        let directory = tempdir().unwrap();
        let fixture = Fixture::start(&directory);
        let mut subscriber = fixture.subscribe("");
        fixture.publish(0..2);

        let fault = Fault::new(call, directory.path().join(file), ALWAYS);
        fixture.send(2..4);
        wait_until("a checkpoint has failed", || fixture.get_metric("checkpoint_failures") > 0.0);
        let problems = fixture.job.report().problems().join("; ");
        assert!(
            problems.contains(if file == "feeds" { "the feed /feed has a disk error" } else { file }),
            "{problems}"
        );
        fixture.send(4..6);
        assert_eq!(fixture.get_stats().published, 2);

        drop(fault);
        let items = subscriber.read_items(6);
        assert!(items.iter().map(|(_, number)| *number).eq(0..6));
        wait_until("the job is healthy", || fixture.job.report().is_healthy());
        fixture.abort();
        assert_eq!(Fixture::start(&directory).subscribe("from=backlog").read_items(6), items);
    }
}

#[test]
fn full_disk_applies_back_pressure() {
    let directory = tempdir().unwrap();
    let fixture = Fixture::start_with(create_config(&directory).batch_size(1), |numbers, sink| {
        numbers.sink("out", create_padded_endpoint(sink, |_| true).sse_only().backlog(1));
    });
    let fault = Fault::new(Call::Write, directory.path().join("feeds"), ALWAYS);
    fixture.send(0..12);
    wait_until("the queue is full", || fixture.get_metric("sink_pending_bytes") >= f64::from(8 << 20));
    wait_until("the job is unhealthy", || !fixture.job.report().is_healthy());
    assert!(fixture.job.report().stage("out").unwrap().received <= 9);
    drop(fault);
    wait_until("the items are published", || fixture.get_stats().published == 12);
}

#[test]
fn failed_final_checkpoint_fails_the_drain_and_publishes_nothing() {
    let directory = tempdir().unwrap();
    let fixture = Fixture::start(&directory);
    fixture.publish(0..1);
    let fault = Fault::new(Call::Sync, directory.path().join("feeds"), ALWAYS);
    fixture.send(1..2);
    let error = fixture.job.drain(TEST_TIMEOUT).unwrap_err();
    assert!(error.to_string().contains("the feed /feed is not stored"), "{error}");
    assert_eq!(fixture.sink.stats().paths[PATH].published, 1);
    drop(fault);

    let fixture = Fixture::start(&directory);
    fixture.publish(2..3);
    assert_eq!(fixture.subscribe("from=backlog").read_numbers(2), [0, 2]);
}
