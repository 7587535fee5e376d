//! When items become visible: after their checkpoint, and once despite retries.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use spoutline::sink::http::Endpoint;
use spoutline::{Bolt, Context, HttpSink, Outcome, Output, Spout, Topology, sink, spout, transient};
use tempfile::tempdir;

use crate::fixture::*;
use crate::support::*;

#[test]
fn checkpoint_is_small_and_an_idle_feed_requests_none() {
    let directory = tempdir().unwrap();
    let fixture = Fixture::start(&directory);
    fixture.publish(0..5000);
    // The last checkpoint is counted after it has published its items.
    let mut previous_count = 0.0;
    wait_until("checkpoints have stopped", || {
        std::thread::sleep(Duration::from_millis(100));
        let count = fixture.get_metric("checkpoints");
        std::mem::replace(&mut previous_count, count) == count && count > 0.0
    });
    assert!(fixture.get_metric("checkpoint_bytes") < 512.0);
    assert_eq!(fixture.get_metric("sink_pending_bytes"), 0.0);
}

#[test]
fn retried_tuple_is_published_once() {
    let directory = tempdir().unwrap();
    let (feed, topology, (input, spout)) =
        (HttpSink::bind("127.0.0.1:0").unwrap(), Topology::new("retries"), spout::input::<u64>(128));
    let spout = spout.reliable().backoff(Duration::from_millis(1), Duration::from_millis(1));
    // Each tuple has two parts. The first attempt of every tenth part fails, after the other part has been published.
    let mut failed_parts = BTreeSet::new();
    let fail_once = move |part: u64| match part % 10 == 1 && failed_parts.insert(part) {
        true => Err(transient("the first attempt fails")),
        false => Ok(part),
    };
    topology.spout("in", spout).flat_map(|n| [2 * n, 2 * n + 1]).try_map(fail_once).sink("out", feed.json(PATH));
    let job = topology.start(create_config(&directory)).unwrap();
    let mut subscriber = Subscriber::connect(feed.local_addr(), PATH, "");
    input.send_batch(Vec::from_iter(0..50)).unwrap();
    let numbers = subscriber.read_numbers(100);
    drop(input);
    assert_eq!((BTreeSet::from_iter(numbers), subscriber.read_notice()), (BTreeSet::from_iter(0..100), "end".into()));
    drop(subscriber);
    assert!(job.join().unwrap().stage("in").unwrap().replayed >= 10);
}

#[test]
fn invalid_item_is_not_retried_and_delays_no_other_item() {
    let directory = tempdir().unwrap();
    let (feed, topology, (input, spout)) =
        (HttpSink::bind("127.0.0.1:0").unwrap(), Topology::new("invalid"), spout::input::<u64>(8));
    let endpoint = feed.json::<u64>(PATH).max_item(2).event(|&n| if n == 1 { "end" } else { "" });
    topology.spout("in", spout.reliable().backoff(3600 * SECOND, 3600 * SECOND)).sink("out", endpoint);
    topology.dead_letters().sink("dead", sink::discard());
    let job = topology.start(create_config(&directory)).unwrap();
    let mut subscriber = Subscriber::connect(feed.local_addr(), PATH, "");
    input.send_batch(vec![0, 1, 2, 100, 3]).unwrap();
    assert_eq!(subscriber.read_numbers(3), [0, 2, 3]);
    wait_until("both items are dead letters", || job.report().stage("dead").unwrap().received == 2);
}

/// Forwards only the methods that a feed in memory needs.
struct WrappedEndpoint(Endpoint<u64>);

impl Bolt<u64> for WrappedEndpoint {
    type Out = ();

    fn open(&mut self, cx: &mut Context) -> Outcome {
        self.0.open(cx)
    }

    fn execute(&mut self, number: u64, out: &mut Output<()>) -> Outcome {
        self.0.execute(number, out)
    }

    fn flush(&mut self, out: &mut Output<()>) -> Outcome {
        self.0.flush(out)
    }
}

#[test]
fn wrapped_sink_publishes_from_memory() {
    let directory = tempdir().unwrap();
    let fixture = Fixture::start_with(create_config(&directory), |numbers, feed| {
        numbers.sink("out", WrappedEndpoint(feed.json(PATH)));
    });
    fixture.publish(0..3);
    fixture.drain();
    assert!(list_feed_directories(&directory).is_empty());
}

#[test]
fn uncommitted_items_go_to_disk_and_stay_invisible_during_an_outage() {
    let (directory, is_available) = (tempdir().unwrap(), Arc::new(AtomicBool::new(false)));
    let fixture = Fixture::start_with(create_config(&directory), |numbers, feed| {
        let (published, stored) = numbers.tee();
        published.sink("out", create_padded_endpoint(feed, |n| n > 0).sse_only().backlog(1));
        let is_available = is_available.clone();
        let store = move |n: u64| if n > 0 || is_available.load(SeqCst) { Ok(()) } else { Err("the store is down") };
        let policy = spoutline::RetryPolicy::default().retries(u32::MAX);
        stored
            .retry(policy.backoff(Duration::from_millis(5), Duration::from_millis(5)))
            .sink("store", sink::try_for_each(store));
    });
    // This is more than the limit on unwritten bytes, so a task that waited for a commit would never take the last.
    fixture.send(0..13);
    wait_until("the feed has taken all input", || fixture.job.report().stage("out").unwrap().received == 13);
    let count_stored_bytes = || list_segments(&directory).iter().map(|it| it.metadata().unwrap().len()).sum::<u64>();
    wait_until("the items are on disk", || count_stored_bytes() >= 10 << 20);
    assert_eq!(fixture.get_stats().published, 0);

    let crashed_directory = copy_directory(&directory);
    Fixture::start(&crashed_directory).drain();
    assert!(list_segments(&crashed_directory).is_empty());

    is_available.store(true, SeqCst);
    wait_until("the items are published", || fixture.get_stats().published == 13);
}

#[test]
fn window_still_revises_its_results() {
    let directory = tempdir().unwrap();
    let fixture = Fixture::start_with(create_config(&directory), |times, feed| {
        let windows = times.event_time(|time| *time as i64).key_by(|_| 0u8).tumbling(SECOND);
        windows.count().sink("out", feed.json(PATH));
    });
    let mut subscriber = fixture.subscribe("");
    let mut read_first_window = || {
        let mut rows = std::iter::from_fn(|| subscriber.read_message()).map(|message| message["data"].clone());
        rows.find(|row| row["start"] == 0).map(|row| (row["revision"].as_u64(), row["value"].as_u64())).unwrap()
    };
    fixture.input.send_batch(vec![1, 60_000]).unwrap();
    assert_eq!(read_first_window(), (Some(0), Some(1)));
    fixture.send(2..3);
    assert_eq!(read_first_window(), (Some(1), Some(2)));
}
