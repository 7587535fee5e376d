//! Subscribing: verdicts, flow control, order, acks, outages and stopping.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Barrier};
use std::time::Duration;

use parking_lot::Mutex;
use spoutline::Outcome;
use spoutline::pubsub::emulator::{Fault, Rpc};
use spoutline::pubsub::{Code, Credentials, Received, Token, Verdict};

use crate::support::*;

/// A handler that waits until the sender is dropped.
fn create_blocking_handler(
    message_log: &MessageLog,
) -> (crossbeam_channel::Sender<()>, impl Fn(&Received) -> Outcome + use<>) {
    let (open, wait) = create_latch();
    let handler = message_log.create_handler(move |_| {
        wait();
        Ok(())
    });
    (open, handler)
}

/// Publishes `count` messages of 1,000 bytes. No threshold splits them, even if this thread is descheduled.
fn publish_in_one_request(fixture: &Fixture, count: usize) {
    let publisher =
        fixture.client.publisher("topic").count_threshold(count).byte_threshold(1 << 20).delay_threshold(HOUR);
    publisher.publish(vec![vec![0; 1_000]; count]).unwrap();
}

#[test]
fn a_handler_that_fails_or_panics_nacks() {
    let (fixture, message_log, recovered) = (Fixture::new(), MessageLog::default(), Arc::new(AtomicBool::new(false)));
    fixture.publish(["fail", "panic"]);
    let is_recovered = recovered.clone();
    let handler = message_log.create_handler(move |message| match message.text()? {
        _ if is_recovered.load(SeqCst) => Ok(()),
        "fail" => Err("no".into()),
        _ => panic!("on purpose"),
    });
    let subscriber = fixture.subscriber().handler_threads(1).nack_delay(HOUR, HOUR).start(handler).unwrap();
    wait_until("the nacks", || subscriber.stats().nacked == 2);
    assert_eq!((fixture.emulator().backlog("sub"), message_log.count()), (2, 2));
    recovered.store(true, SeqCst);
    wait_until("the redeliveries", || {
        fixture.emulator().advance(HOUR);
        fixture.emulator().backlog("sub") == 0
    });
    assert!(message_log.count() >= 4);
}

#[test]
fn the_error_handler_chooses_and_its_own_panic_nacks() {
    let fixture = Fixture::new();
    fixture.publish(["ack", "nack", "panic", "stop", "untried"]);
    let subscriber =
        fixture.subscriber().handler_threads(1).nack_delay(HOUR, HOUR).on_error(|_, error| match &*error.to_string() {
            "ack" => Verdict::Ack,
            "nack" => Verdict::Nack,
            "stop" => Verdict::Stop,
            _ => panic!("on purpose"),
        });
    let subscriber = subscriber.start(|message| Err(message.text()?.into())).unwrap();
    let handle = subscriber.stop_handle();
    subscriber.join().unwrap();
    assert_eq!((handle.stats().acked, handle.stats().nacked, handle.stats().released), (1, 2, 2));
    assert_eq!(sorted(collect_texts(&fixture.receive("sub", 2))), ["stop", "untried"]);
}

#[test]
fn each_parallel_pull_adds_five_handler_threads() {
    let (fixture, all_ten) = (Fixture::new(), Barrier::new(10));
    let subscriber = fixture.subscriber().parallel_pulls(2).start(move |_| {
        all_ten.wait();
        Ok(())
    });
    let subscriber = subscriber.unwrap();
    wait_until("two waiting pulls", || fixture.get_item_counts(Rpc::Pull) == [500, 500]);
    fixture.publish(format_numbers(0..10));
    wait_until("the acks", || subscriber.stats().acked == 10);
}

#[test]
fn flow_control_holds_by_count_and_by_bytes() {
    for (by_bytes, max_count) in [(false, 20), (true, 10)] {
        let (fixture, message_log) = (Fixture::new(), MessageLog::default());
        let (open, handler) = create_blocking_handler(&message_log);
        let builder =
            fixture.subscriber().max_outstanding(20).max_outstanding_bytes(if by_bytes { 10_000 } else { 1 << 30 });
        fixture.publish([vec![0; 1_000]]);
        let subscriber = builder.start(handler).unwrap();
        // A pull cannot name a size, so the byte limit is exact only once a message has been seen.
        wait_until("the first message", || subscriber.stats().outstanding == 1);
        // A first request of 8 messages would leave less than a fifth of the bytes free, so pulling would pause at 9.
        publish_in_one_request(&fixture, 99);
        wait_until("the limit", || subscriber.stats().outstanding >= max_count);
        wait_until("an extension", || !fixture.get_item_counts(Rpc::ModifyAckDeadline).is_empty());
        let (held, leased) = (subscriber.stats().outstanding, fixture.emulator().leased("sub"));
        drop(open);
        assert_eq!((held, leased), (max_count, max_count), "pulls asked for {:?}", fixture.get_item_counts(Rpc::Pull));
        wait_until("the rest", || subscriber.stats().acked == 100);
    }
}

/// So the service can have more leased than the limit, by the acks that it has not received.
#[test]
fn pulling_resumes_with_a_fifth_of_the_capacity_free_and_a_handled_message_takes_none() {
    let (fixture, message_log) = (Fixture::new(), MessageLog::default());
    fixture.emulator().inject(Rpc::Acknowledge, Fault::Error(Code::Unavailable), usize::MAX);
    let (open, handler) = create_blocking_handler(&message_log);
    let publish = |count| publish_in_one_request(&fixture, count);
    publish(1);
    let subscriber = fixture.subscriber().max_outstanding_bytes(10_000).lease(TEST_TIMEOUT).start(handler).unwrap();
    wait_until("the first message", || subscriber.stats().outstanding == 1);
    publish(8);
    wait_until("nine messages", || subscriber.stats().outstanding == 9);
    publish(20);
    open.send(()).unwrap();
    wait_until("the limit", || subscriber.stats().outstanding == 10);
    let (leased, pulls) = (fixture.emulator().leased("sub"), fixture.get_item_counts(Rpc::Pull));
    fixture.emulator().clear_faults();
    drop(open);
    assert_eq!((leased, pulls), (11, vec![500, 9, 2]));
}

#[test]
fn four_thousand_long_ack_ids_are_split_under_the_request_limit() {
    // No lease may expire before its first extension, however slow the machine is.
    let settings = spoutline::pubsub::SubscriptionSettings { ack_deadline_seconds: 600, ..Default::default() };
    let (fixture, message_log) = (Fixture::with(settings), MessageLog::default());
    fixture.emulator().pad_ack_ids(800);
    fixture.publish(format_numbers(0..4_000));
    let (open, handler) = create_blocking_handler(&message_log);
    let subscriber = fixture.subscriber().max_outstanding(4_000).lease(TEST_TIMEOUT).start(handler).unwrap();
    wait_until("the extensions", || fixture.get_item_counts(Rpc::ModifyAckDeadline).iter().sum::<usize>() >= 4_000);
    drop(open);
    wait_until("the acks", || subscriber.stats().acked == 4_000);
    assert_eq!(fixture.emulator().backlog("sub"), 0);
    let requests = [Rpc::Acknowledge, Rpc::ModifyAckDeadline].map(|rpc| fixture.emulator().requests(rpc)).concat();
    assert!(requests.iter().all(|request| request.bytes <= 524_288));
    assert!(requests.len() < 1_000, "acks are batched");
}

#[test]
fn a_failure_blocks_its_key_and_no_other() {
    let (fixture, message_log, failed) =
        (Fixture::with(create_ordered_settings()), MessageLog::default(), Arc::new(AtomicBool::new(false)));
    fixture.publish(["a0", "a1", "a2", "a3", "b0", "b1"].map(|data| create_keyed_message(&data[..1], data)));
    let handler =
        message_log.create_handler(move |message| match message.data == b"a1" && !failed.swap(true, SeqCst) {
            true => Err("once".into()),
            false => Ok(()),
        });
    let subscriber = fixture.subscriber().start(handler).unwrap();
    wait_until("the acks", || subscriber.stats().acked == 6);
    let of = |key: &str| collect_texts(message_log.get_messages().iter().filter(|message| message.ordering_key == key));
    assert_eq!(of("a"), ["a0", "a1", "a1", "a2", "a3"]);
    assert_eq!(of("b"), ["b0", "b1"]);
}

#[test]
fn without_ordering_a_failing_message_does_not_block_its_key() {
    let fixture = Fixture::new();
    fixture.publish(["poison", "fine"].map(|data| create_keyed_message("a", data)));
    let subscriber =
        fixture.subscriber().start(|message| if message.data == b"fine" { Ok(()) } else { Err("no".into()) });
    let subscriber = subscriber.unwrap();
    wait_until("the ack", || subscriber.stats().acked == 1);
}

#[test]
fn order_is_kept_when_the_subscription_may_not_be_read() {
    let (fixture, running) = (Fixture::with(create_ordered_settings()), AtomicUsize::new(0));
    fixture.publish(format_numbers(0..20).iter().map(|n| create_keyed_message("a", n)));
    fixture.emulator().inject(Rpc::Admin, Fault::Error(Code::PermissionDenied), usize::MAX);
    let subscriber = fixture.subscriber().start(move |_| {
        assert_eq!(running.fetch_add(1, SeqCst), 0);
        std::thread::sleep(Duration::from_millis(2));
        running.fetch_sub(1, SeqCst);
        Ok(())
    });
    let subscriber = subscriber.unwrap();
    wait_until("the results", || subscriber.stats().acked == 20 || subscriber.stats().nacked > 0);
    assert_eq!(subscriber.stats().nacked, 0);
}

#[test]
fn exactly_once_acks_report_each_result() {
    let (fixture, message_log, results) =
        (Fixture::with(create_exactly_once_settings()), MessageLog::default(), Arc::new(Mutex::new(Vec::new())));
    let id = fixture.publish(["late"]).remove(0);
    let ((open, handler), hook_results) = (create_blocking_handler(&message_log), results.clone());
    let subscriber = fixture
        .subscriber()
        .max_outstanding(1)
        .on_ack(move |id, result| hook_results.lock().push((id.to_owned(), result.is_ok())));
    let subscriber = subscriber.start(handler).unwrap();
    wait_until("the extension", || !fixture.get_item_counts(Rpc::ModifyAckDeadline).is_empty());
    fixture.emulator().advance(HOUR);
    fixture.emulator().inject(Rpc::Acknowledge, Fault::TransientAckId, 2);
    drop(open);
    wait_until("both results", || results.lock().len() == 2);
    results.lock().sort();
    assert_eq!(*results.lock(), [(id.clone(), false), (id, true)]);
    assert_eq!(
        (subscriber.stats().acked, subscriber.stats().ack_failures, fixture.emulator().backlog("sub")),
        (1, 1, 0)
    );
}

#[test]
fn acks_and_extensions_are_retried() {
    let (fixture, message_log) = (Fixture::new(), MessageLog::default());
    fixture.publish(["x"]);
    for rpc in [Rpc::Acknowledge, Rpc::ModifyAckDeadline] {
        fixture.emulator().inject(rpc, Fault::Error(Code::Unavailable), 1);
        fixture.emulator().inject(rpc, Fault::Disconnect, 1);
    }
    let (open, handler) = create_blocking_handler(&message_log);
    let subscriber = fixture.subscriber().lease(Duration::from_secs(600)).start(handler).unwrap();
    wait_until("the extension", || fixture.get_item_counts(Rpc::ModifyAckDeadline).len() == 3);
    fixture.emulator().advance(Duration::from_secs(300));
    drop(open);
    wait_until("the ack", || subscriber.stats().acked == 1);
    assert_eq!((subscriber.stats().received, fixture.emulator().backlog("sub")), (1, 0));
    assert!(subscriber.stats().outage.is_none());
}

#[test]
fn slow_extensions_do_not_keep_a_nack_from_being_sent() {
    let (fixture, (fail, failing), (open, wait)) = (Fixture::new(), create_latch(), create_latch());
    let slow = Fault::Delay(Duration::from_millis(300));
    fixture.emulator().inject(Rpc::ModifyAckDeadline, slow, usize::MAX);
    let subscriber = fixture
        .subscriber()
        .handler_threads(1)
        .max_outstanding(100_000)
        .lease(Duration::from_secs(600))
        .nack_delay(Duration::ZERO, Duration::ZERO)
        .start(move |message| {
            if message.data == b"fail" {
                failing();
                return Err("no".into());
            }
            wait();
            Ok(())
        });
    let (subscriber, _open, mut fail) = (subscriber.unwrap(), open, Some(fail));
    let mut published = fixture.publish(["fail"]).len();
    // New messages keep coming, so some lease is always due.
    wait_until("the redelivery", || {
        published += fixture.publish(["more"]).len();
        fail.take_if(|_| fixture.get_item_counts(Rpc::ModifyAckDeadline).len() >= 2);
        subscriber.stats().received > published as u64
    });
}

#[test]
fn a_stop_during_a_handler_sends_its_ack_and_releases_the_rest() {
    let (fixture, message_log) = (Fixture::new(), MessageLog::default());
    fixture.publish(format_numbers(0..10));
    let (open, handler) = create_blocking_handler(&message_log);
    let subscriber = fixture.subscriber().handler_threads(1).lease(Duration::from_secs(600)).start(handler).unwrap();
    wait_until("the handler", || {
        message_log.count() == 1 && !fixture.get_item_counts(Rpc::ModifyAckDeadline).is_empty()
    });
    subscriber.stop_handle().stop();
    wait_until("the rest to be released while the handler runs", || fixture.emulator().leased("sub") == 1);
    assert!(!subscriber.is_finished());
    drop(open);
    subscriber.join().unwrap();
    assert_eq!((message_log.count(), fixture.emulator().backlog("sub"), fixture.emulator().leased("sub")), (1, 9, 0));
}

#[test]
fn a_stop_does_not_wait_for_a_hung_pull() {
    let fixture = Fixture::new();
    fixture.emulator().inject(Rpc::Pull, Fault::Hang, usize::MAX);
    let subscriber = fixture.subscriber().pull_timeout(HOUR).start(|_| Ok(())).unwrap();
    wait_until("the pull", || !fixture.get_item_counts(Rpc::Pull).is_empty());
    subscriber.stop_handle().stop();
    wait_until("the end", || subscriber.is_finished());
    subscriber.join().unwrap();
}

#[test]
fn a_stop_reports_an_error_if_its_acks_could_not_be_sent() {
    let fixture = Fixture::new();
    fixture.publish(["x"]);
    fixture.emulator().inject(Rpc::Acknowledge, Fault::Error(Code::Unavailable), usize::MAX);
    let error = fixture.subscriber().stop_after(1).start(|_| Ok(())).unwrap().join().unwrap_err();
    assert!(error.to_string().contains("messages will be redelivered"), "{error}");
}

#[test]
fn a_stop_does_not_wait_for_each_of_many_acks_that_hang() {
    let fixture = Fixture::new();
    // 127 to a request, so 20 requests of 10 s each.
    fixture.emulator().pad_ack_ids(4_096);
    fixture.publish(format_numbers(0..2_500));
    fixture.emulator().inject(Rpc::Acknowledge, Fault::Hang, usize::MAX);
    let subscriber = fixture.subscriber().stop_after(2_500).start(|_| Ok(())).unwrap();
    wait_until("the end", || subscriber.is_finished());
    assert_eq!(subscriber.stats().ack_failures, 2_500);
    assert_eq!(subscriber.join().unwrap_err().code(), Code::DeadlineExceeded);
}

#[test]
fn stop_after_pulls_no_more_than_it_acks() {
    let fixture = Fixture::new();
    fixture.publish(format_numbers(0..10));
    assert_eq!(fixture.receive("sub", 0).len(), 0);
    assert_eq!(collect_texts(&fixture.receive("sub", 3)), format_numbers(0..3));
    assert_eq!(
        (fixture.get_item_counts(Rpc::Pull), fixture.emulator().backlog("sub"), fixture.emulator().leased("sub")),
        (vec![3], 7, 0)
    );
}

#[test]
fn a_missing_subscription_or_permission_is_an_error_at_the_first_try() {
    let fixture = Fixture::new();
    let error = fixture.client.subscribe("absent", |_| Ok(())).unwrap_err();
    assert!(
        error.to_string().starts_with("pubsub: pulling from projects/test/subscriptions/absent: NOT_FOUND"),
        "{error}"
    );
    fixture.emulator().inject(Rpc::Pull, Fault::Error(Code::PermissionDenied), usize::MAX);
    assert_eq!(fixture.client.subscribe("sub", |_| Ok(())).unwrap_err().code(), Code::PermissionDenied);
    assert_eq!(fixture.get_item_counts(Rpc::Pull).len(), 2);
}

#[test]
fn pulling_resumes_after_an_outage_a_hang_and_an_expired_token() {
    let (fixture, message_log, valid) = (Fixture::new(), MessageLog::default(), Arc::new(Mutex::new("first")));
    let source = valid.clone();
    let credentials = Credentials::from_fn(move || Ok(Token::new(&source.lock(), HOUR)));
    let client = crate::credentials::builder(&fixture).credentials(credentials).long_pulls(false).build().unwrap();
    let subscriber = client.subscriber("sub").pull_timeout(Duration::from_secs(2));
    let subscriber = subscriber.start(message_log.create_handler(|_| Ok(()))).unwrap();
    let resumes = |acked| {
        client.publish("topic", ["x"]).unwrap();
        wait_until("pulling to resume", || subscriber.stats().acked == acked && subscriber.stats().outage.is_none());
    };
    for (acked, fault, code) in
        [(1, Fault::Error(Code::Unavailable), Code::Unavailable), (2, Fault::Hang, Code::DeadlineExceeded)]
    {
        fixture.emulator().inject(Rpc::Pull, fault, usize::MAX);
        wait_until("health to show the outage", || subscriber.stats().outage.is_some_and(|error| error.code() == code));
        fixture.emulator().clear_faults();
        resumes(acked);
    }
    *valid.lock() = "second";
    fixture.emulator().require_token(Some("second"));
    resumes(3);
    subscriber.stop().unwrap();
}

#[test]
fn a_long_pull_that_the_service_times_out_is_no_outage() {
    let fixture = Fixture::new();
    fixture.emulator().inject(Rpc::Pull, Fault::Error(Code::DeadlineExceeded), 2);
    let subscriber = fixture.subscriber().start(|_| Ok(())).unwrap();
    wait_until("the third pull", || fixture.get_item_counts(Rpc::Pull).len() == 3);
    assert_eq!(subscriber.stats().transient_errors, 0);
}

#[test]
fn a_subscriber_leaves_no_thread_behind() {
    // Each of its threads holds the ack hook, and so a reference to `owner`.
    let (fixture, owner) = (Fixture::new(), Arc::new(()));
    let clone_of_owner = owner.clone();
    let subscriber = fixture
        .subscriber()
        .parallel_pulls(2)
        .on_ack(move |_, _| drop(clone_of_owner.clone()))
        .start(|_| Ok(()))
        .unwrap();
    wait_until("the pulls", || fixture.get_item_counts(Rpc::Pull).len() >= 2);
    drop(subscriber);
    assert_eq!(Arc::strong_count(&owner), 1);
}
