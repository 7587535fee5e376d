//! The pauses and the skew of senders do not change the totals of windows.

use std::time::Duration;

use spoutline::listener::{HttpListener, ReplyWhen};
use spoutline::{Job, Topology, sink};

use crate::client::Client;
use crate::support::*;
use crate::totals::*;

const WINDOW_SIZE: Duration = Duration::from_millis(100);

fn start_counting() -> (Job, HttpListener, Totals) {
    let (listener, topology) = (Mode::Workers.bind(), Topology::new("event time"));
    let totals = Totals::count_events(topology.spout("in", listener.json("/")), WINDOW_SIZE);
    (topology.start(create_config()).unwrap(), listener, totals)
}

#[test]
fn six_posts_of_old_events_with_idle_pauses_between_them_are_all_counted() {
    let (job, listener, totals) = start_counting();
    let mut client = Client::connect(listener.local_addr());
    for index in 0..6 {
        client.post("/", format_events(index * 100..(index + 1) * 100)).assert_status(200);
        // The pause lasts until the route is idle and its windows have closed.
        totals.wait_for_sum((index + 1) * 100);
    }
    job.drain(TEST_TIMEOUT).unwrap();
    assert_eq!(totals.get_sum(), 600);
}

#[test]
fn sender_that_is_three_seconds_behind_another_is_counted() {
    let (job, listener, totals) = start_counting();
    let [mut punctual, mut delayed] = [(); 2].map(|()| Client::connect(listener.local_addr()));
    let start = get_epoch_millis();
    for time in (start..).step_by(10).take(100) {
        punctual.post("/", time.to_string()).assert_status(200);
        delayed.post("/", (time - 3_000).to_string()).assert_status(200);
    }
    totals.wait_for_sum(200);
    job.drain(TEST_TIMEOUT).unwrap();
    assert_eq!(totals.get_sum(), 200);
}

#[test]
fn sender_that_flushes_less_often_than_the_idle_timeout_is_counted() {
    let (job, listener, totals) = start_counting();
    let (mut client, start) = (Client::connect(listener.local_addr()), get_epoch_millis() - 500);
    for index in 0..3 {
        client.post("/", format_events(start + index * 500..start + (index + 1) * 500)).assert_status(200);
        totals.wait_for_sum((index + 1) * 500);
    }
    job.drain(TEST_TIMEOUT).unwrap();
    assert_eq!(totals.get_sum(), 1_500);
}

#[test]
fn history_that_follows_a_live_event_is_counted() {
    let (job, listener, totals) = start_counting();
    let (mut client, now) = (Client::connect(listener.local_addr()), get_epoch_millis());
    client.post("/", now.to_string()).assert_status(200);
    for start in (now - 3_600_000..).step_by(1_000).take(20) {
        client.post("/", format_events(start..start + 1_000)).assert_status(200);
    }
    totals.wait_for_sum(20_001);
    job.drain(TEST_TIMEOUT).unwrap();
    assert_eq!(totals.get_sum(), 20_001);
}

#[test]
fn blocked_sink_on_another_branch_loses_no_event() {
    let (listener, topology, gate) = (Mode::Workers.bind(), Topology::new("blocked"), GateBolt::default());
    let (counted, blocked) = topology.spout("in", listener.json::<u64>("/").reply_when(ReplyWhen::Queued)).tee();
    let totals = Totals::count_events(counted, WINDOW_SIZE);
    blocked.bolt("gate", gate.clone()).sink("end", sink::discard());
    let job = topology.start(create_config()).unwrap();
    let mut client = Client::connect(listener.local_addr());
    (0..800).for_each(|time| drop(client.post("/", time.to_string()).assert_status(202)));
    // The length of the stall is the input of this test.
    std::thread::sleep(5 * IDLE_TIMEOUT);
    gate.release();
    totals.wait_for_sum(800);
    job.drain(TEST_TIMEOUT).unwrap();
    assert_eq!(totals.get_sum(), 800);
}
