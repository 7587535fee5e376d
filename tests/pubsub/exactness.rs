//! Totals over a subscription are exact through backlogs, outages, redeliveries and `kill -9`.

use std::collections::BTreeMap;
use std::io::Read;
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use spoutline::pubsub::emulator::{Fault, Rpc};
use spoutline::pubsub::{Client, Code, Received};
use spoutline::{Config, Job, Outcome, Stream, Topology, sink};
use tempfile::tempdir;

use crate::support::*;

const SECOND: Duration = Duration::from_secs(1);

/// The last count of each window, by its start.
#[derive(Clone, Default)]
struct WindowCounts(Arc<Mutex<BTreeMap<i64, u64>>>);

impl WindowCounts {
    fn insert(&self, start: i64, count: u64) {
        self.0.lock().insert(start, count);
    }

    fn get_total(&self) -> u64 {
        self.0.lock().values().sum()
    }
}

fn parse_number(message: &Received) -> i64 {
    message.text().unwrap().parse().unwrap()
}

/// Counts message `n` at `10 * n` ms in windows of 1 s.
fn count_in_windows(messages: Stream<Received>, on_row: impl Fn(i64, u64) + Clone + Send + 'static) {
    let events = messages.map(|message| 10 * parse_number(&message)).event_time(|&time| time);
    events
        .tumbling(SECOND)
        .count()
        .named("counts")
        .sink("out", sink::for_each(move |row: spoutline::window::Windowed<(), u64>| on_row(row.start, row.value)));
}

fn start_window_job(client: &Client, counts: &WindowCounts, config: Config) -> Job {
    let (topology, counts) = (Topology::new("test"), counts.clone());
    count_in_windows(topology.spout("in", client.spout("sub")), move |start, count| counts.insert(start, count));
    topology.start(config).unwrap()
}

/// A running count of the messages that `task_count` spout tasks emit. The sink runs `deliver` on each value.
fn start_counting_job(
    fixture: &Fixture,
    task_count: usize,
    config: Config,
    deliver: impl FnMut(u64) -> Outcome + Clone + Send + 'static,
) -> Job {
    let topology = Topology::new("test");
    let messages = topology.spouts("in", (0..task_count).map(|_| fixture.client.spout("sub")));
    let counts = messages.key_by(|_| 0u8).named("count").map_with_state(Duration::MAX, |count: &mut u64, _| {
        *count += 1;
        *count
    });
    counts.sink("out", sink::try_for_each(deliver));
    topology.start(config).unwrap()
}

/// A sink function that fails for `outage` from its first call, and the items that it accepted.
fn create_failing_sink<T>(outage: Duration) -> (Arc<Mutex<Vec<T>>>, impl FnMut(T) -> Outcome + Clone + use<T>) {
    let (accepted, first_call) = (Arc::new(Mutex::new(Vec::new())), Arc::new(std::sync::OnceLock::new()));
    let items = accepted.clone();
    let deliver = move |item| {
        if first_call.get_or_init(Instant::now).elapsed() < outage {
            return Err("the database is unavailable".into());
        }
        items.lock().push(item);
        Ok(())
    };
    (accepted, deliver)
}

fn wait_for_empty_subscription(fixture: &Fixture) {
    wait_until("an empty subscription", || fixture.emulator().backlog("sub") == 0);
}

#[test]
fn a_backlog_that_was_published_in_order_is_counted_whole() {
    let (fixture, counts) = (Fixture::new(), WindowCounts::default());
    fixture.publish(format_numbers(0..20_000));
    let job = start_window_job(&fixture.client, &counts, Config::default());
    wait_for_empty_subscription(&fixture);
    job.drain(TEST_TIMEOUT).unwrap();
    assert_eq!(*counts.0.lock(), (0..200).map(|window| (1_000 * window, 100)).collect());
}

#[test]
#[ignore = "another test runs it as its child process"]
fn run_child_job() {
    let (Ok(host), Ok(directory)) = (std::env::var("CHILD_EMULATOR_HOST"), std::env::var("CHILD_STATE_DIR")) else {
        return;
    };
    let (client, topology) = (Client::builder("test").emulator(&host).build().unwrap(), Topology::new("test"));
    count_in_windows(topology.spout("in", client.spout("sub")), |start, count| println!("\nrow {start} {count}"));
    let _job = topology.start(Config::default().state_dir(directory)).unwrap();
    // Ends the process if the parent fails before it kills it.
    std::io::stdin().read_to_end(&mut Vec::new()).unwrap();
}

#[test]
fn a_kill_between_a_checkpoint_and_its_acks_changes_no_total() {
    let (fixture, counts, directory) = (Fixture::new(), WindowCounts::default(), tempdir().unwrap());
    fixture.emulator().inject(Rpc::Acknowledge, Fault::Error(Code::Unavailable), usize::MAX);
    fixture.publish(format_numbers(0..650));
    let mut child = Command::new(std::env::current_exe().unwrap())
        .args(["exactness::run_child_job", "--exact", "--ignored", "--nocapture"])
        .env("CHILD_EMULATOR_HOST", &fixture.host)
        .env("CHILD_STATE_DIR", directory.path())
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    wait_until("an ack, which follows a checkpoint", || !fixture.get_item_counts(Rpc::Acknowledge).is_empty());
    fixture.publish(format_numbers(650..900));
    wait_until("more leases", || fixture.emulator().leased("sub") > 650);
    child.kill().unwrap();
    let output = String::from_utf8(child.wait_with_output().unwrap().stdout).unwrap();
    for (start, count) in output.lines().filter_map(|line| line.strip_prefix("row ")?.split_once(' ')) {
        counts.insert(start.parse().unwrap(), count.parse().unwrap());
    }

    // Newer messages arrive before the leases of the killed process expire.
    fixture.emulator().clear_faults();
    fixture.publish(format_numbers(900..1_200));
    let job = start_window_job(&fixture.client, &counts, Config::default().state_dir(directory.path()));
    wait_until("the newer messages", || get_metric(&job.report(), "pubsub_acked_total") >= 300.0);
    fixture.emulator().advance(HOUR);
    wait_for_empty_subscription(&fixture);
    wait_until("the last window", || counts.get_total() >= 1_200);
    let report = job.drain(TEST_TIMEOUT).unwrap();
    assert_eq!(*counts.0.lock(), (0..12).map(|window| (1_000 * window, 100)).collect());
    assert!(get_metric(&report, "pubsub_duplicates_total") > 0.0);
}

#[test]
fn keyed_state_counts_once_through_a_sink_outage() {
    let (fixture, (values, deliver)) = (Fixture::new(), create_failing_sink(SECOND * 5 / 2));
    fixture.publish(format_numbers(0..100));
    let job = start_counting_job(&fixture, 1, Config::default(), deliver);
    wait_for_empty_subscription(&fixture);
    let report = job.drain(TEST_TIMEOUT).unwrap();
    let values = values.lock();
    assert_eq!((values.last(), values.iter().max()), (Some(&100), Some(&100)));
    assert_eq!(get_metric(&report, "pubsub_nacked_total"), 0.0);
}

#[test]
fn dedup_delivers_every_message_through_a_sink_outage() {
    let (fixture, (delivered, deliver), topology) =
        (Fixture::new(), create_failing_sink(SECOND * 2), Topology::new("test"));
    fixture.publish(format_numbers(0..1_000));
    let messages = topology.spout("in", fixture.client.spout("sub"));
    messages.key_by(|message| message.id.clone()).dedup(HOUR).sink("out", sink::try_for_each(deliver));
    let job = topology.start(Config::default()).unwrap();
    wait_for_empty_subscription(&fixture);
    job.drain(TEST_TIMEOUT).unwrap();
    assert_eq!(sorted(collect_texts(delivered.lock().iter())), format_numbers(0..1_000));
}

#[test]
fn a_redelivery_after_a_lost_ack_is_not_counted_by_any_task() {
    let (fixture, (values, deliver)) = (Fixture::new(), create_failing_sink(Duration::ZERO));
    // An error that is not retried.
    fixture.emulator().inject(Rpc::Acknowledge, Fault::Error(Code::InvalidArgument), usize::MAX);
    let job = start_counting_job(&fixture, 3, Config::default(), deliver);
    fixture.publish(format_numbers(0..100));
    for round in 1..=5 {
        wait_until("the acks to fail", || {
            get_metric(&job.report(), "pubsub_ack_failures_total") >= f64::from(100 * round)
        });
        if round == 5 {
            fixture.emulator().clear_faults();
        }
        fixture.emulator().advance(HOUR);
    }
    wait_for_empty_subscription(&fixture);
    let report = job.drain(TEST_TIMEOUT).unwrap();
    assert_eq!(*values.lock(), Vec::from_iter(1..=100));
    assert!(get_metric(&report, "pubsub_duplicates_total") >= 500.0);
}

#[test]
fn a_redelivery_of_a_message_in_flight_waits_for_its_result() {
    let (fixture, (values, deliver), directory) =
        (Fixture::new(), create_failing_sink(Duration::ZERO), tempdir().unwrap());
    fixture.publish(format_numbers(0..10));
    let config = Config::default().state_dir(directory.path()).checkpoint_every(HOUR);
    let job = start_counting_job(&fixture, 1, config.clone(), deliver.clone());
    wait_until("the first deliveries", || values.lock().len() == 10);
    wait_until("the leases to expire", || {
        fixture.emulator().advance(HOUR);
        get_metric(&job.report(), "pubsub_received_total") >= 20.0
    });
    fixture.publish(["last"]);
    wait_until("a message behind the redeliveries", || values.lock().len() >= 11);
    job.abort().unwrap_err();
    assert_eq!((values.lock().drain(..).max(), fixture.emulator().backlog("sub")), (Some(11), 11));

    // No checkpoint was taken, so all of them count in the next run.
    fixture.emulator().advance(HOUR);
    let job = start_counting_job(&fixture, 1, config.checkpoint_every(SECOND / 100), deliver);
    wait_for_empty_subscription(&fixture);
    job.drain(TEST_TIMEOUT).unwrap();
    assert_eq!(*values.lock(), Vec::from_iter(1..=11));
}

#[test]
fn a_stage_that_fails_before_state_is_retried_without_a_nack() {
    let (fixture, counts, topology) = (Fixture::new(), WindowCounts::default(), Topology::new("test"));
    fixture.publish(format_numbers(0..500));
    let (call_count, rows) = (Arc::new(AtomicUsize::new(0)), counts.clone());
    let fail_some = move |message| if call_count.fetch_add(1, SeqCst) % 7 == 0 { Err("once") } else { Ok(message) };
    let messages = topology.spout("in", fixture.client.spout("sub")).try_map(fail_some);
    count_in_windows(messages, move |start, count| rows.insert(start, count));
    let job = topology.start(Config::default()).unwrap();
    wait_for_empty_subscription(&fixture);
    let report = job.drain(TEST_TIMEOUT).unwrap();
    assert_eq!((counts.get_total(), get_metric(&report, "pubsub_nacked_total")), (500, 0.0));
}
