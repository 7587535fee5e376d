//! Ordering keys on a subscription with a dead-letter topic.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use spoutline::pubsub::emulator::{Fault, Rpc};
use spoutline::pubsub::{Code, DeadLetter, Received, SubscriberBuilder, SubscriptionSettings};
use spoutline::{Config, Outcome, Topology, sink};

use crate::support::*;

/// Ten messages on one key. The subscription `dead-letters` receives what fails `max_attempts` times.
fn create_fixture(max_attempts: u32) -> Fixture {
    let fixture = Fixture::embedded();
    fixture.client.create_topic("dead").unwrap();
    fixture.client.create_subscription("dead", "dead-letters").unwrap();
    let dead_letter = Some(DeadLetter { topic: "dead".into(), max_attempts });
    let fixture = fixture.set_up(SubscriptionSettings { dead_letter, ..create_ordered_settings() });
    fixture.publish(format_numbers(0..10).iter().map(|number| create_keyed_message("a", number)));
    fixture
}

fn create_subscriber(fixture: &Fixture) -> SubscriberBuilder {
    fixture.subscriber().nack_delay(Duration::ZERO, Duration::ZERO)
}

fn create_handler(
    message_log: &MessageLog,
    failing: &'static [usize],
) -> impl Fn(&Received) -> Outcome + Clone + use<> {
    message_log.create_handler(move |message| match failing.contains(&message.text()?.parse()?) {
        true => Err("always fails".into()),
        false => Ok(()),
    })
}

/// Asserts that exactly the `failing` messages were dead-lettered, each after `try_count` tries, and that every other
/// message was handled once, in order.
fn assert_results(fixture: &Fixture, message_log: &MessageLog, failing: &[usize], try_count: usize) {
    wait_until("an empty subscription", || fixture.emulator().backlog("sub") == 0);
    assert_eq!(fixture.emulator().backlog("dead-letters"), failing.len());
    let expected: Vec<_> = failing.iter().map(|index| format!("{index:05}")).collect();
    assert_eq!(sorted(collect_texts(&fixture.receive("dead-letters", failing.len()))), expected);
    let repeat_tries = |index| vec![format!("{index:05}"); if failing.contains(&index) { try_count } else { 1 }];
    assert_eq!(collect_texts(&message_log.get_messages()), (0..10).flat_map(repeat_tries).collect::<Vec<_>>());
}

#[test]
fn a_subscriber_dead_letters_no_untried_message() {
    for (failing, max_attempts) in [(&[0][..], 5), (&[0, 1, 6, 9], 5), (&[3], 8)] {
        let (fixture, message_log) = (create_fixture(max_attempts), MessageLog::default());
        let _subscriber = create_subscriber(&fixture).start(create_handler(&message_log, failing)).unwrap();
        assert_results(&fixture, &message_log, failing, max_attempts as usize);
    }
}

#[test]
fn a_spout_dead_letters_no_untried_message() {
    let (fixture, message_log, topology) = (create_fixture(5), MessageLog::default(), Topology::new("test"));
    let handler = create_handler(&message_log, &[0]);
    let messages = topology.spout("in", create_subscriber(&fixture).spout());
    messages.try_map(move |message| handler(&message)).sink("out", sink::discard());
    let job = topology.start(Config::default()).unwrap();
    assert_results(&fixture, &message_log, &[0], 5);
    job.drain(TEST_TIMEOUT).unwrap();
}

#[test]
fn an_unreadable_dead_letter_policy_is_assumed_to_allow_five_attempts() {
    let (fixture, message_log) = (create_fixture(20), MessageLog::default());
    fixture.emulator().inject(Rpc::Admin, Fault::Error(Code::PermissionDenied), usize::MAX);
    let _subscriber = create_subscriber(&fixture).start(create_handler(&message_log, &[0])).unwrap();
    assert_results(&fixture, &message_log, &[0], 5);
}

#[test]
fn a_local_retry_waits_for_the_nack_delay_and_causes_no_redelivery() {
    let (fixture, message_log, try_count) = (create_fixture(5), MessageLog::default(), Arc::new(AtomicUsize::new(0)));
    let handler = message_log
        .create_handler(move |_| if try_count.fetch_add(1, SeqCst) == 0 { Err("once".into()) } else { Ok(()) });
    let start_time = std::time::Instant::now();
    let subscriber = fixture.subscriber().start(handler).unwrap();
    wait_until("the acks", || subscriber.stats().acked == 10);
    assert!(start_time.elapsed() >= Duration::from_secs(1));
    let attempts: Vec<_> = message_log.get_messages().iter().map(|message| message.delivery_attempt.unwrap()).collect();
    assert_eq!(attempts, [1, 2, 1, 1, 1, 1, 1, 1, 1, 1, 1]);
    assert_eq!((subscriber.stats().received, subscriber.stats().nacked), (10, 0));
}

#[test]
fn a_stop_releases_a_message_that_awaits_a_local_retry() {
    let (fixture, message_log) = (create_fixture(5), MessageLog::default());
    let subscriber = fixture.subscriber().nack_delay(HOUR, HOUR).start(create_handler(&message_log, &[0])).unwrap();
    wait_until("the first try", || message_log.count() == 1);
    subscriber.stop().unwrap();
    assert_eq!((fixture.emulator().backlog("sub"), fixture.emulator().leased("sub")), (10, 0));
}
