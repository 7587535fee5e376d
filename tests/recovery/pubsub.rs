//! Pub/Sub messages are acked after the covering checkpoint, and output is published before it.

use spoutline::pubsub::emulator::{Emulator, Fault, Rpc};
use spoutline::pubsub::{Client, Code};
use spoutline::{Topology, spout};
use tempfile::tempdir;

use crate::client::create_drain_only_config;
use crate::support::*;

fn start_emulator() -> (Emulator, Client) {
    let emulator = Emulator::start().unwrap();
    let client = emulator.client("test").unwrap();
    client.create_topic("topic").unwrap();
    client.create_subscription("topic", "sub").unwrap();
    (emulator, client)
}

fn count_acks(emulator: &Emulator) -> usize {
    emulator.requests(Rpc::Acknowledge).iter().map(|request| request.items).sum()
}

#[test]
fn messages_that_no_checkpoint_covers_are_not_acked_and_are_redelivered() {
    let (directory, (emulator, client)) = (tempdir().unwrap(), start_emulator());
    let start = |count| {
        let topology = Topology::new("subscriber");
        let messages = topology.spout("sub", client.spout("sub"));
        let counter =
            CountingBolt::attach(messages.map(|message| str::from_utf8(&message.data).unwrap().parse().unwrap()), 2);
        let job = topology.start(create_drain_only_config(&directory)).unwrap();
        wait_until("they are processed", || job.report().stage("sub").unwrap().acked == count);
        (job, counter)
    };
    client.publish("topic", (0..20).map(|n| n.to_string())).unwrap();
    start(20).0.abort().unwrap_err();
    assert_eq!(count_acks(&emulator), 0);
    start(20).0.drain(TEST_TIMEOUT).unwrap();
    assert_eq!(count_acks(&emulator), 20);

    // Flow control allows far fewer, so these need checkpoints that do not wait for the interval.
    client.publish("topic", (20..3000).map(|n| n.to_string())).unwrap();
    let (job, counter) = start(2980);
    job.drain(TEST_TIMEOUT).unwrap();
    assert_eq!((counter.get_counts(), count_acks(&emulator)), (count_once_each(0..3000), 3000));
}

#[test]
fn untracked_output_that_was_not_published_is_emitted_again() {
    let (directory, (emulator, client)) = (tempdir().unwrap(), start_emulator());
    let start = || {
        let topology = Topology::new("publisher");
        let numbers = topology.spout("numbers", spout::rate(0.001, 0..));
        numbers.map(|n| n.to_string()).sink("out", client.sink("topic"));
        topology.start(create_config(&directory).checkpoint_every(SECOND / 1000)).unwrap()
    };
    emulator.inject(Rpc::Publish, Fault::Error(Code::Unavailable), usize::MAX);
    let job = start();
    wait_until("it has tried again", || emulator.requests(Rpc::Publish).len() > 1);
    assert_eq!(get_metric(job.abort().unwrap_err().report().unwrap(), "checkpoints"), 0.0);

    emulator.clear_faults();
    let job = start();
    wait_until("it has saved", || get_metric(&job.report(), "checkpoints") > 0.0);
    job.abort().unwrap_err();
    assert_eq!(emulator.backlog("sub"), 1);
}
