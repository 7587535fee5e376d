//! A durable route loses nothing, and counts nothing twice, while a stage of its job is failing.

use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use spoutline::listener::HttpListener;
use spoutline::{Spout, Topology, sink};
use tempfile::tempdir;

use crate::client::*;
use crate::dependency::Dependency;
use crate::support::*;
use crate::totals::*;

const WINDOW_SIZE: Duration = Duration::from_millis(100);

#[test]
fn a_sink_outage_that_outlasts_the_default_retries_delivers_every_item() {
    let (directory, first_attempt) = (tempdir().unwrap(), Arc::new(OnceLock::new()));
    let deliver =
        move |n| if first_attempt.get_or_init(Instant::now).elapsed() < 15 * SECOND { Err("down") } else { Ok(n) };
    let server = Server::with(create_config(&directory), |numbers| numbers.try_map(deliver));
    (0..20).for_each(|index| server.post_expecting_200(format_events(index * 10..(index + 1) * 10)));
    wait_until("the job is unhealthy", || !server.get_problems().is_empty());
    wait_until("all are delivered", || server.job.report().stage("tally").unwrap().received == 200);
    wait_until("the job is healthy", || server.get_problems().is_empty());
    assert_eq!((server.drain(), read_dead_letters(&directory)), (count_once_each(0..200), vec![]));
}

#[test]
fn a_crash_during_an_outage_loses_no_item() {
    let directory = tempdir().unwrap();
    let server = Server::with(create_config(&directory).checkpoint_every(SECOND / 100), |numbers| {
        numbers.try_map(|_| Err("down"))
    });
    (0..3).for_each(|n| server.post_expecting_200(n.to_string()));
    wait_until("the outage has begun", || !server.get_problems().is_empty());
    let checkpoint_count = server.get_metric("checkpoints");
    wait_until("it has saved in the outage", || server.get_metric("checkpoints") > checkpoint_count + 1.0);
    server.post_expecting_200(format_events(3..200));
    server.abort();
    assert_eq!(
        (Server::start(create_config(&directory)).drain(), read_dead_letters(&directory)),
        (count_once_each(0..200), vec![])
    );
}

#[test]
fn an_outage_before_a_window_loses_no_event_of_a_reliable_route() {
    let (directory, listener, topology) = (tempdir().unwrap(), HttpListener::bind(0).unwrap(), Topology::new("before"));
    let dependency = Dependency::default();
    let caller = dependency.clone();
    // Later events succeed, and would close the windows of those that wait for a retry.
    let enrich = move |time| if (400..700).contains(&time) { caller.call(time) } else { Ok(time) };
    let times = topology.spout("in", listener.json::<u64>("/").reliable()).try_map(enrich);
    let totals = Totals::count_events(times, WINDOW_SIZE);
    let job = topology.start(create_config(&directory)).unwrap();
    let mut client = Client::connect(listener.local_addr()).unwrap();
    (0..14).for_each(|index| assert_eq!(client.post("", format_events(index * 100..(index + 1) * 100)).unwrap(), 200));
    dependency.restore_after(5 * IDLE_TIMEOUT);
    totals.wait_for_sum(1_400);
    job.drain(TEST_TIMEOUT).unwrap();
    assert_eq!((totals.get_sum(), read_dead_letters(&directory)), (1_400, vec![]));
}

#[test]
fn an_outage_of_the_sink_after_a_window_loses_no_result() {
    let (directory, listener, topology) = (tempdir().unwrap(), HttpListener::bind(0).unwrap(), Topology::new("after"));
    let (dependency, totals) = (Dependency::default(), Totals::default());
    let (caller, writer) = (dependency.clone(), totals.clone());
    let write = sink::try_for_each(move |row| caller.call(row).map(|row| writer.upsert(&row)));
    count_windows(topology.spout("in", listener.json("/")), WINDOW_SIZE).sink("write", write);
    let job = topology.start(create_config(&directory).checkpoint_every(SECOND / 100)).unwrap();
    assert_eq!(Client::connect(listener.local_addr()).unwrap().post("", format_events(0..500)).unwrap(), 200);
    dependency.restore_after(5 * IDLE_TIMEOUT);
    totals.wait_for_sum(500);
    job.drain(TEST_TIMEOUT).unwrap();
    assert_eq!(totals.get_sum(), 500);
}
