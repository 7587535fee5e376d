//! Publishing: thresholds, results, retries, ordering keys and limits.

use std::time::Duration;

use spoutline::pubsub::emulator::{Fault, Rpc};
use spoutline::pubsub::{Client, Code, Message, Receipt};

use crate::support::*;

fn wait_for_result(receipt: &Receipt) -> Result<String, Code> {
    receipt.wait_for(TEST_TIMEOUT).expect("a result").map_err(|error| error.code())
}

#[test]
fn one_call_gives_each_id_without_waiting_for_the_delay() {
    let fixture = Fixture::new();
    let ids = fixture.client.publisher("topic").delay_threshold(HOUR).publish(format_numbers(0..12_003)).unwrap();
    let mut received: Vec<_> =
        fixture.receive("sub", 12_003).iter().map(|delivered| (delivered.data.clone(), delivered.id.clone())).collect();
    received.sort();
    assert!(received.into_iter().map(|(_, id)| id).eq(ids));
    assert_eq!(fixture.client.publish("topic", Vec::<Message>::new()).unwrap(), [""; 0]);
}

#[test]
fn each_threshold_sends_a_batch() {
    let fixture = Fixture::new();
    let publisher = fixture.client.publisher("topic").delay_threshold(HOUR).start().unwrap();
    let nine: Vec<_> = (0..9).map(|_| publisher.publish("x")).collect();
    assert!(nine[0].wait_for(Duration::from_millis(200)).is_none());
    wait_for_result(&publisher.publish("tenth")).unwrap();
    publisher.publish(vec![0; 999]);
    wait_for_result(&publisher.publish("x")).unwrap();
    let timed = fixture.client.publisher("topic").start().unwrap();
    for _ in 0..2 {
        wait_for_result(&timed.publish("x")).unwrap();
    }
    assert_eq!(fixture.get_item_counts(Rpc::Publish), [10, 2, 1, 1]);
}

#[test]
fn batches_are_sent_concurrently_up_to_the_limit() {
    let fixture = Fixture::new();
    fixture.emulator().inject(Rpc::Publish, Fault::Hang, usize::MAX);
    let publisher = fixture.client.publisher("topic").max_batch(10).concurrency(6).start().unwrap();
    let receipts: Vec<_> = format_numbers(0..100).iter().map(|n| publisher.publish(n)).collect();
    wait_until("six requests at once", || fixture.get_item_counts(Rpc::Publish).len() >= 6);
    assert_eq!(publisher.abort().unwrap_err().code(), Code::Cancelled);
    assert_eq!(fixture.get_item_counts(Rpc::Publish).len(), 6);
    assert!(receipts.iter().all(|receipt| wait_for_result(receipt) == Err(Code::Cancelled)));
}

#[test]
fn a_partial_failure_reports_which_messages_were_published() {
    let fixture = Fixture::new();
    fixture.emulator().inject(Rpc::Publish, Fault::Error(Code::PermissionDenied), 1);
    let error =
        fixture.client.publisher("topic").max_batch(2).concurrency(1).publish(["a", "b", "c", "", "e"]).unwrap_err();
    let codes: Vec<_> = error.results().iter().map(|result| result.as_ref().err().map(|e| e.code())).collect();
    let denied = Some(Code::PermissionDenied);
    assert_eq!(codes, [denied, denied, None, Some(Code::InvalidArgument), None]);
    assert!(error.to_string().ends_with("(3 of 5 messages failed)"), "{error}");
    assert_eq!(collect_texts(&fixture.receive("sub", 2)), ["c", "e"]);
}

#[test]
fn a_message_past_a_limit_fails_alone_and_one_at_the_limit_is_published() {
    let fixture = Fixture::new();
    let attributes = |count: usize| Message {
        attributes: (0..count).map(|n| (n.to_string(), "v".into())).collect(),
        ..Message::default()
    };
    let messages = |over: usize| {
        [
            attributes(100 + over),
            Message::default().with_attribute("k".repeat(256 + over), ""),
            Message::default().with_attribute("k", "ä".repeat(512 + over)),
            create_keyed_message(&"k".repeat(1_024 + over), "x"),
            Message::new(vec![0; 7_864_299 + over]),
            Message::default().with_attribute(["good", "goog"][over], ""),
        ]
    };
    let error = fixture.client.publish("topic", messages(1).into_iter().chain(messages(0))).unwrap_err();
    assert!(error.results()[..6].iter().all(|result| result.as_ref().unwrap_err().code() == Code::InvalidArgument));
    assert!(error.results()[6..].iter().all(Result::is_ok), "{:?}", error.results());
}

#[test]
fn transient_failures_are_retried_and_show_as_an_outage() {
    let fixture = Fixture::new();
    let client =
        Client::builder("test").emulator(&fixture.host).request_timeout(Duration::from_secs(2)).build().unwrap();
    for fault in
        [Fault::Error(Code::Unavailable), Fault::Hang, Fault::Disconnect, Fault::Error(Code::ResourceExhausted)]
    {
        fixture.emulator().inject(Rpc::Publish, fault, 1);
    }
    let publisher = client.publisher("topic").start().unwrap();
    let receipt = publisher.publish("x");
    wait_until("the outage to show", || publisher.stats().outage.is_some());
    wait_for_result(&receipt).unwrap();
    let stats = publisher.stats();
    assert_eq!((stats.published, stats.transient_errors, stats.outage.is_none()), (1, 4, true));
    assert_eq!(fixture.emulator().backlog("sub"), 1);
}

#[test]
fn retries_back_off_and_end_at_the_timeout() {
    let fixture = Fixture::new();
    fixture.emulator().inject(Rpc::Publish, Fault::Error(Code::Unavailable), usize::MAX);
    let error = fixture.client.publisher("topic").timeout(Duration::from_secs(1)).publish(["x"]).unwrap_err();
    assert!(error.first().code().is_transient());
    assert!(fixture.get_item_counts(Rpc::Publish).len() <= 5);
}

#[test]
fn a_failed_ordered_batch_fails_the_half_full_one_behind_it_until_the_key_is_resumed() {
    let fixture = Fixture::with(create_ordered_settings());
    fixture.emulator().inject(Rpc::Publish, Fault::Error(Code::Unavailable), 2);
    fixture.emulator().inject(Rpc::Publish, Fault::Error(Code::InvalidArgument), 1);
    let publisher = fixture.client.publisher("topic").max_batch(10).delay_threshold(HOUR).start().unwrap();
    let receipts: Vec<_> =
        format_numbers(0..15).iter().map(|n| publisher.publish(create_keyed_message("a", n))).collect();
    assert!(receipts[..10].iter().all(|receipt| wait_for_result(receipt) == Err(Code::InvalidArgument)));
    assert!(receipts[10..].iter().all(|receipt| wait_for_result(receipt) == Err(Code::FailedPrecondition)));

    assert_eq!(
        wait_for_result(&publisher.publish(create_keyed_message("a", "refused"))),
        Err(Code::FailedPrecondition)
    );
    publisher.publish(create_keyed_message("b", "other key"));
    assert_eq!(publisher.paused_keys(), ["a"]);
    assert!(publisher.flush().unwrap_err().to_string().contains("16 messages failed"));
    assert!(publisher.resume("a"));
    publisher.publish(create_keyed_message("a", "resumed"));
    publisher.close().unwrap();
    assert_eq!(sorted(collect_texts(&fixture.receive("sub", 2))), ["other key", "resumed"]);
}

#[test]
fn a_refused_message_pauses_its_key_for_later_messages_only() {
    let fixture = Fixture::with(create_ordered_settings());
    let error = fixture
        .client
        .publish("topic", ["first", "", "third"].map(|data| create_keyed_message("a", data)))
        .unwrap_err();
    assert_eq!(error.results().iter().map(Result::is_ok).collect::<Vec<_>>(), [true, false, false]);
}

#[test]
fn a_key_keeps_its_order_through_retries() {
    let fixture = Fixture::with(create_ordered_settings());
    fixture.emulator().inject(Rpc::Publish, Fault::Error(Code::Unavailable), 2);
    fixture
        .client
        .publisher("topic")
        .max_batch(3)
        .publish(format_numbers(0..50).iter().map(|n| create_keyed_message("a", n)))
        .unwrap();
    assert_eq!(collect_texts(&fixture.receive("sub", 50)), format_numbers(0..50));
}

#[test]
fn pending_messages_are_bounded_by_count_and_by_bytes() {
    let fixture = Fixture::new();
    fixture.emulator().inject(Rpc::Publish, Fault::Hang, usize::MAX);
    let builder = fixture.client.publisher("topic");
    for (builder, accepted_count) in [(builder.clone().max_pending(5), 5), (builder.max_pending_bytes(5_000), 3)] {
        let publisher = builder.start().unwrap();
        assert_eq!((0..10).filter(|_| publisher.try_publish(vec![0; 1_000]).is_ok()).count(), accepted_count);
        assert_eq!(publisher.stats().pending, accepted_count);
        publisher.abort().unwrap_err();
    }
}

#[test]
fn threads_wait_for_capacity_and_a_drop_flushes() {
    let fixture = Fixture::new();
    let publisher = fixture.client.publisher("topic").max_pending(7).delay_threshold(HOUR).start().unwrap();
    std::thread::scope(|scope| {
        for thread in 0..4 {
            let publisher = &publisher;
            scope.spawn(move || {
                format_numbers(thread * 100..thread * 100 + 100).iter().for_each(|n| drop(publisher.publish(n)))
            });
        }
    });
    drop(publisher);
    assert_eq!(fixture.emulator().backlog("sub"), 400);
    assert_eq!(sorted(collect_texts(&fixture.receive("sub", 400))), format_numbers(0..400));
}
