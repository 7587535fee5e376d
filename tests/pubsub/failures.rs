//! Where a failed message goes, and how the sink classifies its errors.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use spoutline::pubsub::emulator::{Fault, Rpc};
use spoutline::pubsub::{Code, DeadLetter, PubsubSpout, Received, SubscriptionSettings, Verdict};
use spoutline::{Config, Job, Outcome, Spout, Topology, dead_letter, permanent, sink, spout};
use tempfile::tempdir;

use crate::support::*;

fn fail_permanently<T>(_: T) -> Outcome<T> {
    Err(permanent("bad message"))
}

/// A job that fails every message before a stateful stage, or else after it has changed that stage's state.
fn start_failing_job(spout: PubsubSpout, fails_before_state: bool, config: Config) -> Job {
    let topology = Topology::new("test");
    let messages = topology.spout("in", spout);
    let messages = if fails_before_state { messages.try_map(fail_permanently) } else { messages };
    let counts =
        messages.key_by(|_| 0u8).named("count").map_with_state(Duration::MAX, |count: &mut u64, _| *count += 1);
    counts.try_map(fail_permanently).sink("out", sink::discard());
    topology.start(config).unwrap()
}

#[test]
fn a_record_holds_the_whole_message_and_is_redelivered_in_the_next_run() {
    let (fixture, directory) = (Fixture::new(), tempdir().unwrap());
    let message = spoutline::pubsub::Message::new([0, 255]).with_attribute("kind", "raw").with_ordering_key("a");
    let id = fixture.publish([message.clone()]).remove(0);
    let config = Config::default().state_dir(directory.path());
    let job = start_failing_job(fixture.client.spout("sub"), true, config.clone());
    wait_until("the ack", || fixture.emulator().backlog("sub") == 0);
    job.drain(TEST_TIMEOUT).unwrap();

    let (topology, (output, collect)) = (Topology::new("test"), sink::collect::<Received>());
    let messages = topology.spout("in", fixture.client.spout("sub")).try_map(Ok::<_, String>);
    messages
        .key_by(|_| 0u8)
        .named("count")
        .map_with_state(Duration::MAX, |_: &mut u64, message| message)
        .sink("out", collect);
    assert!(topology.redeliver(dead_letter::read(directory.path()).unwrap()).is_empty());
    let job = topology.start(config).unwrap();
    let received = output.recv_timeout(TEST_TIMEOUT).unwrap();
    assert_eq!((received.message, received.id), (message, id));
    job.drain(TEST_TIMEOUT).unwrap();
}

#[test]
fn a_record_bypasses_neither_the_dead_letter_topic_nor_the_error_hook() {
    for has_hook in [false, true] {
        let (fixture, directory, hook_calls) = (Fixture::embedded(), tempdir().unwrap(), Arc::new(AtomicUsize::new(0)));
        fixture.client.create_topic("dead").unwrap();
        fixture.client.create_subscription("dead", "dead-letters").unwrap();
        let dead_letter = (!has_hook).then(|| DeadLetter { topic: "dead".into(), max_attempts: 5 });
        let fixture = fixture.set_up(SubscriptionSettings { dead_letter, ..Default::default() });
        fixture.publish(["x"]);
        let (mut builder, calls) =
            (fixture.subscriber().nack_delay(Duration::ZERO, Duration::ZERO), hook_calls.clone());
        if has_hook {
            builder =
                builder.on_error(move |_, _| if calls.fetch_add(1, SeqCst) < 2 { Verdict::Nack } else { Verdict::Ack });
        }
        let job = start_failing_job(builder.spout(), true, Config::default().state_dir(directory.path()));
        wait_until("an empty subscription", || fixture.emulator().backlog("sub") == 0);
        job.drain(TEST_TIMEOUT).unwrap();
        let counts = (hook_calls.load(SeqCst), fixture.emulator().backlog("dead-letters"));
        assert_eq!(counts, if has_hook { (3, 0) } else { (0, 1) });
        assert!(dead_letter::read(directory.path()).unwrap().is_empty());
    }
}

#[test]
fn a_message_that_has_changed_state_is_never_nacked() {
    for verdict in [None, Some(Verdict::Nack), Some(Verdict::Ack)] {
        let fixture = Fixture::new();
        fixture.publish(["x"]);
        let builder =
            verdict.into_iter().fold(fixture.subscriber(), |builder, verdict| builder.on_error(move |_, _| verdict));
        let job = start_failing_job(builder.spout(), false, Config::default());
        wait_until("the ack", || fixture.emulator().backlog("sub") == 0);
        assert_eq!(get_metric(&job.report(), "pubsub_nacked_total"), 0.0);
        assert_eq!(job.drain(TEST_TIMEOUT).is_ok(), verdict == Some(Verdict::Ack), "{verdict:?}");
    }
}

#[test]
fn a_late_message_becomes_a_record_and_is_acked() {
    let (fixture, topology, (records, collect)) = (Fixture::new(), Topology::new("test"), sink::collect());
    let (rows, collect_rows) = sink::collect();
    let times = topology.spout("in", fixture.client.spout("sub")).map(|message| message.json::<i64>().unwrap());
    let windows = times.event_time(|&time| time).tumbling(Duration::from_secs(1));
    windows.allowed_lateness(Duration::ZERO).count().sink("out", collect_rows);
    topology.dead_letters().sink("dead", collect);
    let job = topology.start(Config::default()).unwrap();
    fixture.publish(["0", "60000"]);
    assert_eq!(rows.recv_timeout(TEST_TIMEOUT).unwrap().start, 0);
    fixture.publish(["1"]);
    assert_eq!(records.recv_timeout(TEST_TIMEOUT).unwrap().kind, dead_letter::Kind::Late);
    wait_until("the acks", || fixture.emulator().backlog("sub") == 0);
    assert_eq!(get_metric(&job.drain(TEST_TIMEOUT).unwrap(), "pubsub_nacked_total"), 0.0);
}

#[test]
fn an_invalid_message_is_not_retried() {
    let (fixture, topology) = (Fixture::new(), Topology::new("test"));
    let (texts, dead) = topology.spout_with_dead_letters("in", spout::iter(["a", ""]).reliable());
    let (letters, collect) = sink::collect();
    texts.sink("out", fixture.client.sink("topic"));
    dead.map(|letter| (letter.item, letter.attempts)).sink("dead", collect);
    topology.start(Config::default()).unwrap().join().unwrap();
    assert_eq!((letters.take(), fixture.emulator().backlog("sub")), (vec![("", 1)], 1));
}

#[test]
fn a_batch_that_times_out_does_not_use_up_the_retry_limit() {
    let (fixture, topology) = (Fixture::new(), Topology::new("test"));
    fixture.emulator().inject(Rpc::Publish, Fault::Error(Code::Unavailable), 12);
    let publisher =
        fixture.client.publisher("topic").delay_threshold(Duration::ZERO).timeout(Duration::from_millis(40));
    let spout = spout::iter(["x"]).reliable().backoff(Duration::from_millis(1), Duration::from_millis(1));
    topology.spout("in", spout).sink("out", publisher.sink());
    topology.start(Config::default()).unwrap().join().unwrap();
    assert!(fixture.emulator().backlog("sub") >= 1);
}

#[test]
fn an_outage_past_the_outage_timeout_stops_the_job_and_the_next_run_publishes_everything() {
    let (fixture, directory) = (Fixture::new(), tempdir().unwrap());
    let run_job = |outage_timeout| {
        let topology = Topology::new("test");
        topology.spout("in", spout::iter(format_numbers(0..100))).sink("out", fixture.client.sink("topic"));
        topology.start(Config::default().state_dir(directory.path()).outage_timeout(outage_timeout)).unwrap().join()
    };
    fixture.emulator().inject(Rpc::Publish, Fault::Error(Code::Unavailable), usize::MAX);
    let error = run_job(Duration::from_millis(300)).unwrap_err().to_string();
    assert!(error.contains("publishing to projects/test/topics/topic"), "{error}");
    fixture.emulator().clear_faults();
    run_job(TEST_TIMEOUT).unwrap();
    // A request of the first run may have reached the emulator after the outage.
    let mut published = sorted(collect_texts(&fixture.receive("sub", fixture.emulator().backlog("sub"))));
    published.dedup();
    assert_eq!(published, format_numbers(0..100));
}

#[test]
fn a_transient_error_uses_no_delivery_attempt() {
    let (fixture, topology, call_count) = (Fixture::embedded(), Topology::new("test"), Arc::new(AtomicUsize::new(0)));
    fixture.client.create_topic("dead").unwrap();
    let dead_letter = Some(DeadLetter { topic: "dead".into(), max_attempts: 5 });
    let fixture = fixture.set_up(SubscriptionSettings { dead_letter, ..Default::default() });
    fixture.publish(["x"]);
    let calls = call_count.clone();
    let deliver = move |_| if calls.fetch_add(1, SeqCst) < 8 { Err(spoutline::transient("outage")) } else { Ok(()) };
    let spout = fixture.subscriber().nack_delay(Duration::ZERO, Duration::ZERO).spout();
    topology.spout("in", spout).sink("out", sink::try_for_each(deliver));
    let job = topology.start(Config::default()).unwrap();
    wait_until("an empty subscription", || fixture.emulator().backlog("sub") == 0);
    let report = job.drain(TEST_TIMEOUT).unwrap();
    assert_eq!((call_count.load(SeqCst), get_metric(&report, "pubsub_received_total")), (9, 1.0));
}
