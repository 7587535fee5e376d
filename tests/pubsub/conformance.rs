//! One suite for the embedded emulator and for Google's. Where Google's departs from the documented service, the test
//! asserts what each does, and `docs/pubsub.md` lists it.

use std::thread::sleep;
use std::time::{Duration, SystemTime};

use serde_json::{Value, json};
use spoutline::listener::HttpListener;
use spoutline::pubsub::{
    Code, DeadLetter, Message, PushSettings, Received, RetryPolicy, SubscriptionSettings, TopicSettings, push,
};
use spoutline::{Config, Topology, sink};

use crate::support::*;

on_both_emulators!(
    topics_and_subscriptions_are_created_read_listed_and_deleted,
    lists_come_in_pages,
    bad_requests_are_refused,
    any_bytes_and_attributes_make_the_round_trip,
    each_subscription_gets_what_is_published_after_it_was_made,
    a_nack_or_a_missed_deadline_redelivers_a_message,
    a_key_gets_no_new_messages_while_some_are_leased,
    keys_stay_in_order_from_publisher_to_handlers,
    a_message_that_keeps_failing_becomes_a_dead_letter,
    a_failed_message_is_redelivered_after_its_delay,
    a_stale_ack_is_refused_under_exactly_once,
    nine_megabytes_are_split_and_pulled_whole,
    a_slow_handler_gets_no_duplicates,
    a_stopped_subscriber_leaves_no_message_leased,
    many_short_lived_publishers_and_subscribers_all_end,
    a_push_reaches_a_topology_and_is_redelivered_after_a_failure,
    differs_in_checking_limits,
    differs_in_the_size_of_a_pull,
    differs_in_filters_and_retry_policies,
    differs_in_order_after_a_nack,
);

/// Raw calls, bypassing the client's own checks.
impl Fixture {
    fn is_google(&self) -> bool {
        self.embedded.is_none()
    }

    fn send_raw_request(&self, method: &str, path: &str, body: Value) -> (u16, Value) {
        let url = format!("http://{}/v1/projects/{}/{path}", self.host, self.client.project());
        let agent = ureq::Agent::config_builder().proxy(None).http_status_as_error(false).build().new_agent();
        let request = ureq::http::Request::builder().method(method).uri(url).header("content-type", "application/json");
        let reply = match body {
            Value::Null => agent.run(request.body(()).unwrap()),
            body => agent.run(request.body(body.to_string()).unwrap()),
        };
        let mut reply = reply.unwrap();
        (reply.status().as_u16(), serde_json::from_slice(&reply.body_mut().read_to_vec().unwrap()).unwrap_or_default())
    }

    fn post(&self, verb: &str, body: Value) -> (u16, Value) {
        let resource = if verb == "publish" { "topics/topic" } else { "subscriptions/sub" };
        self.send_raw_request("POST", &format!("{resource}:{verb}"), body)
    }

    fn pull(&self, max_count: usize) -> Vec<Value> {
        let (status, reply) = self.post("pull", json!({ "maxMessages": max_count, "returnImmediately": true }));
        assert_eq!(status, 200);
        reply["receivedMessages"].as_array().cloned().unwrap_or_default()
    }

    fn pull_until_nonempty(&self, max_count: usize) -> Vec<Value> {
        let mut pulled = Vec::new();
        wait_until("a message", || {
            pulled = self.pull(max_count);
            !pulled.is_empty()
        });
        pulled
    }

    fn set_deadline(&self, pulled: &[Value], seconds: u32) -> u16 {
        self.post(
            "modifyAckDeadline",
            json!({ "ackIds": collect_fields(pulled, "/ackId"), "ackDeadlineSeconds": seconds }),
        )
        .0
    }

    fn ack(&self, pulled: &[Value]) -> (u16, Value) {
        self.post("acknowledge", json!({ "ackIds": collect_fields(pulled, "/ackId") }))
    }
}

fn collect_fields(values: &[Value], pointer: &str) -> Vec<String> {
    values.iter().map(|value| value.pointer(pointer).unwrap().as_str().unwrap().to_owned()).collect()
}

fn collect_ids(pulled: &[Value]) -> Vec<String> {
    collect_fields(pulled, "/message/messageId")
}

fn topics_and_subscriptions_are_created_read_listed_and_deleted(fixture: Fixture) {
    let (client, unusual_id) = (&fixture.client, "a-b_c.d~e%41");
    let labels = [("team".to_owned(), "red".to_owned())];
    let topic = client
        .create_topic_with(unusual_id, &TopicSettings { labels: labels.clone().into(), retention: None })
        .unwrap();
    assert_eq!(topic.name, format!("projects/{}/topics/{unusual_id}", client.project()));
    assert_eq!(client.get_topic(&topic.name).unwrap().settings.labels, labels.into());
    assert_eq!(client.create_topic(unusual_id).unwrap_err().code(), Code::AlreadyExists);
    assert_eq!(client.list_topics().unwrap(), std::slice::from_ref(&topic));

    let settings = SubscriptionSettings {
        ack_deadline_seconds: 600,
        retention: Some(HOUR),
        retain_acked: true,
        ..create_ordered_settings()
    };
    let subscription = client.create_subscription_with(unusual_id, "sub", &settings).unwrap();
    assert_eq!((&subscription.topic, &subscription.settings), (&topic.name, &settings));
    assert_eq!(client.get_subscription("sub").unwrap(), subscription);
    assert_eq!(client.list_subscriptions().unwrap(), std::slice::from_ref(&subscription));
    assert_eq!(client.list_topic_subscriptions(unusual_id).unwrap(), [subscription.name]);
    assert_eq!(client.create_subscription(unusual_id, "sub").unwrap_err().code(), Code::AlreadyExists);
    assert_eq!(client.create_subscription("absent", "other").unwrap_err().code(), Code::NotFound);
    assert_eq!(client.create_subscription(unusual_id, "plain").unwrap().settings.ack_deadline_seconds, 10);

    client.delete_topic(unusual_id).unwrap();
    assert_eq!(client.get_subscription("sub").unwrap().topic, "_deleted-topic_");
    client.delete_subscription("sub").unwrap();
    assert_eq!(client.get_topic(unusual_id).unwrap_err().code(), Code::NotFound);
    assert_eq!(client.delete_topic(unusual_id).unwrap_err().code(), Code::NotFound);
    assert_eq!(client.delete_subscription("sub").unwrap_err().code(), Code::NotFound);
    assert_eq!(client.publish(unusual_id, ["x"]).unwrap_err().first().code(), Code::NotFound);
    assert_eq!(client.subscribe("sub", |_| Ok(())).unwrap_err().code(), Code::NotFound);
}

fn lists_come_in_pages(fixture: Fixture) {
    let names: Vec<_> = (0..120).map(|n| fixture.client.create_topic(&format!("topic-{n:03}")).unwrap().name).collect();
    let (_, page) = fixture.send_raw_request("GET", "topics?pageSize=2", Value::Null);
    assert_eq!(page["topics"].as_array().unwrap().len(), 2);
    assert!(page["nextPageToken"].is_string());
    assert_eq!(sorted(fixture.client.list_topics().unwrap().into_iter().map(|topic| topic.name).collect()), names);
}

fn bad_requests_are_refused(fixture: Fixture) {
    let fixture = fixture.set_up(Default::default());
    for id in ["ab", "1abc", "google"] {
        assert_eq!(fixture.send_raw_request("PUT", &format!("topics/{id}"), json!({})).0, 400, "{id}");
    }
    assert_eq!(fixture.send_raw_request("PUT", "topics/other", json!({ "colour": 1 })).0, 400);
    for messages in [json!([]), json!([{}]), json!([{ "data": "?" }]), json!(vec![json!({ "data": "eA==" }); 1_001])] {
        assert_eq!(fixture.post("publish", json!({ "messages": messages })).0, 400);
    }
    assert_eq!(fixture.post("acknowledge", json!({ "ackIds": [] })).0, 400);
    assert_eq!(fixture.post("pull", json!({ "maxMessages": 1, "returnImmediately": true })), (200, json!({})));
}

fn any_bytes_and_attributes_make_the_round_trip(fixture: Fixture) {
    let fixture = fixture.set_up(Default::default());
    let messages = [
        Message::new((0..=255).collect::<Vec<u8>>()),
        Message::default().with_attribute("only", "\"quoted\" \\ \n ünï ✓"),
        Message::new("häälä").with_attribute("empty", "").with_ordering_key("k\"ey"),
    ];
    let ids = fixture.publish(messages.clone());
    let received = fixture.receive("sub", 3);
    for (id, message) in ids.iter().zip(messages) {
        let delivered = received.iter().find(|delivered| delivered.id == *id).unwrap();
        assert_eq!((&delivered.message, delivered.delivery_attempt), (&message, None));
        assert!(delivered.publish_time > SystemTime::now() - HOUR);
    }
}

fn each_subscription_gets_what_is_published_after_it_was_made(fixture: Fixture) {
    let fixture = fixture.set_up(Default::default());
    fixture.publish(["early"]);
    fixture.client.create_subscription("topic", "late").unwrap();
    fixture.publish(["both"]);
    assert_eq!(collect_texts(&fixture.receive("late", 1)), ["both"]);
    assert_eq!(sorted(collect_texts(&fixture.receive("sub", 2))), ["both", "early"]);
}

fn a_nack_or_a_missed_deadline_redelivers_a_message(fixture: Fixture) {
    let fixture = fixture.set_up(SubscriptionSettings { ack_deadline_seconds: 600, ..Default::default() });
    let id = fixture.publish(["x"]);
    let mut pulled = fixture.pull_until_nonempty(1);
    for seconds in [0, 1] {
        assert!(fixture.pull(1).is_empty());
        assert_eq!(fixture.set_deadline(&pulled, seconds), 200);
        pulled = fixture.pull_until_nonempty(1);
        assert_eq!(collect_ids(&pulled), id);
    }
    assert_eq!([fixture.ack(&pulled).0, fixture.ack(&pulled).0, fixture.set_deadline(&pulled, 0)], [200; 3]);
    assert!(fixture.pull(1).is_empty());
}

fn a_key_gets_no_new_messages_while_some_are_leased(fixture: Fixture) {
    let fixture = fixture.set_up(create_ordered_settings());
    fixture.publish([create_keyed_message("a", "0")]);
    let first = fixture.pull_until_nonempty(10);
    let second = fixture.publish([create_keyed_message("a", "1")]);
    assert!(fixture.pull(10).is_empty());
    fixture.ack(&first);
    assert_eq!(collect_ids(&fixture.pull_until_nonempty(10)), second);
}

fn keys_stay_in_order_from_publisher_to_handlers(fixture: Fixture) {
    let (fixture, message_log, keys) =
        (fixture.set_up(create_ordered_settings()), MessageLog::default(), ["a", "b", "c"]);
    let messages = format_numbers(0..300).into_iter().flat_map(|n| keys.map(|key| create_keyed_message(key, &n)));
    fixture.client.publisher("topic").max_batch(7).publish(messages).unwrap();
    let subscriber =
        fixture.subscriber().parallel_pulls(2).stop_after(900).start(message_log.create_handler(|_| Ok(()))).unwrap();
    wait_until("all messages", || subscriber.is_finished());
    for key in keys {
        assert_eq!(
            collect_texts(message_log.get_messages().iter().filter(|message| message.ordering_key == key)),
            format_numbers(0..300)
        );
    }
}

fn a_message_that_keeps_failing_becomes_a_dead_letter(fixture: Fixture) {
    fixture.client.create_topic("dead").unwrap();
    fixture.client.create_subscription("dead", "dead-letters").unwrap();
    let dead_letter = Some(DeadLetter { topic: "dead".into(), max_attempts: 5 });
    let (fixture, message_log) =
        (fixture.set_up(SubscriptionSettings { dead_letter, ..Default::default() }), MessageLog::default());
    fixture.publish(["poison"]);
    let subscriber = fixture.subscriber().nack_delay(Duration::ZERO, Duration::ZERO);
    let _subscriber = subscriber.start(message_log.create_handler(|_| Err("no".into()))).unwrap();
    let forwarded = fixture.receive("dead-letters", 1).remove(0);
    assert_eq!(forwarded.attributes["CloudPubSubDeadLetterSourceSubscription"], "sub");
    assert!(message_log.get_messages().iter().map(|message| message.delivery_attempt.unwrap()).eq(1..=5));
}

fn a_failed_message_is_redelivered_after_its_delay(fixture: Fixture) {
    let (fixture, message_log) = (
        fixture.set_up(SubscriptionSettings { ack_deadline_seconds: 600, ..Default::default() }),
        MessageLog::default(),
    );
    fixture.publish(["x"]);
    let started_at = std::time::Instant::now();
    let _subscriber = fixture.subscriber().start(message_log.create_handler(|_| Err("no".into()))).unwrap();
    wait_until("the third delivery", || message_log.count() >= 3);
    assert!(started_at.elapsed() >= Duration::from_secs(2), "the waits are 1 s and 2 s");
}

fn a_stale_ack_is_refused_under_exactly_once(fixture: Fixture) {
    let fixture = fixture.set_up(create_exactly_once_settings());
    fixture.publish(["x"]);
    let stale = fixture.pull_until_nonempty(1);
    fixture.set_deadline(&stale, 0);
    let fresh = fixture.pull_until_nonempty(1);
    let (status, reply) = fixture.ack(&stale);
    assert_eq!((status, reply["error"]["details"].is_array()), (400, !fixture.is_google()));
    assert_eq!(fixture.ack(&fresh).0, 200);
}

fn nine_megabytes_are_split_and_pulled_whole(fixture: Fixture) {
    let fixture = fixture.set_up(SubscriptionSettings { ack_deadline_seconds: 600, ..Default::default() });
    let publisher = fixture.client.publisher("topic").byte_threshold(usize::MAX).delay_threshold(HOUR);
    publisher.publish((0..9).map(|n| vec![n; 1_000_000])).unwrap();
    if !fixture.is_google() {
        assert_eq!(fixture.get_item_counts(spoutline::pubsub::emulator::Rpc::Publish).iter().max(), Some(&7));
    }
    let mut data: Vec<_> = fixture.receive("sub", 9).into_iter().map(|received| received.message.data).collect();
    data.sort();
    assert!(data.into_iter().eq((0..9).map(|n| vec![n; 1_000_000])));
}

/// One message runs, and four wait, for more than three leases.
fn a_slow_handler_gets_no_duplicates(fixture: Fixture) {
    // Only Google's emulator takes a deadline this short. On the other, the first extension shortens it.
    let ack_deadline_seconds = if fixture.is_google() { 3 } else { 10 };
    let (fixture, message_log) =
        (fixture.set_up(SubscriptionSettings { ack_deadline_seconds, ..Default::default() }), MessageLog::default());
    fixture.publish(format_numbers(0..5));
    let (open, wait) = create_latch();
    let subscriber = fixture.subscriber().handler_threads(1).lease(Duration::from_secs(3));
    let handler = message_log.create_handler(move |_| {
        wait();
        Ok(())
    });
    let subscriber = subscriber.start(handler).unwrap();
    wait_until("all to be pulled", || subscriber.stats().received == 5);
    sleep(Duration::from_millis(10_500));
    drop(open);
    wait_until("the acks", || subscriber.stats().acked >= 5);
    assert_eq!(
        (subscriber.stats().received, sorted(collect_texts(&message_log.get_messages()))),
        (5, format_numbers(0..5))
    );
}

fn a_stopped_subscriber_leaves_no_message_leased(fixture: Fixture) {
    let fixture = fixture.set_up(SubscriptionSettings { ack_deadline_seconds: 600, ..Default::default() });
    let subscriber = fixture.subscriber().parallel_pulls(3).start(|_| Ok(())).unwrap();
    wait_until("pulls", || subscriber.stats().requests >= 3);
    subscriber.stop().unwrap();
    fixture.publish(["after"]);
    assert_eq!(collect_texts(&fixture.receive("sub", 1)), ["after"]);
}

fn many_short_lived_publishers_and_subscribers_all_end(fixture: Fixture) {
    let fixture = fixture.set_up(SubscriptionSettings { ack_deadline_seconds: 600, ..Default::default() });
    for round in 1..=40 {
        let (count, message_log) = (round * 13, MessageLog::default());
        fixture.client.publisher("topic").max_batch(round * 3).publish(format_numbers(0..count)).unwrap();
        let subscriber = fixture.subscriber().parallel_pulls(1 + round % 3).max_outstanding(round * 7);
        let subscriber = subscriber.stop_after(count as u64).start(message_log.create_handler(|_| Ok(()))).unwrap();
        wait_until("the subscriber to end", || subscriber.is_finished());
        subscriber.join().unwrap();
        assert_eq!(sorted(collect_texts(&message_log.get_messages())), format_numbers(0..count));
    }
}

fn a_push_reaches_a_topology_and_is_redelivered_after_a_failure(fixture: Fixture) {
    let listener = HttpListener::bind("127.0.0.1:0").unwrap();
    let (topology, (output, collect), mut failed) = (Topology::new("pushed"), sink::collect(), false);
    topology
        .spout("pushes", listener.decode("/push", push::envelope))
        .try_map(move |message: Received| if std::mem::replace(&mut failed, true) { Ok(message) } else { Err("once") })
        .sink("collect", collect);
    let job = topology.start(Config::default()).unwrap();
    let push = Some(PushSettings { endpoint: listener.url("/push"), ..Default::default() });
    let fixture = fixture.set_up(SubscriptionSettings { push, ..Default::default() });
    let message = Message::new([0, 255]).with_attribute("k", "v");
    let id = fixture.publish([message.clone()]).remove(0);
    let pushed = output.recv_timeout(TEST_TIMEOUT).unwrap();
    assert_eq!((pushed.message, pushed.id), (message, id));
    assert!(pushed.publish_time > SystemTime::now() - HOUR);
    if let Some(emulator) = &fixture.embedded {
        wait_until("the ack", || emulator.backlog("sub") == 0);
    }
    fixture.client.delete_subscription("sub").unwrap();
    job.drain(TEST_TIMEOUT).unwrap();
}

fn differs_in_checking_limits(fixture: Fixture) {
    let fixture = fixture.set_up(Default::default());
    let expected = if fixture.is_google() { 200 } else { 400 };
    let many: serde_json::Map<_, _> = (0..101).map(|n| (n.to_string(), json!("v"))).collect();
    let long = "x".repeat(1_025);
    for messages in [
        json!([{ "attributes": many }]),
        json!([{ "attributes": { "k": long } }]),
        json!([{ "attributes": { "goog-k": "v" } }]),
        json!([{ "data": "eA==", "orderingKey": long }]),
        json!([{ "data": "eA==", "orderingKey": "a" }, { "data": "eA==", "orderingKey": "b" }]),
        json!([{ "data": "A".repeat(10_485_760) }]),
    ] {
        assert_eq!(
            fixture.send_raw_request("POST", "topics/topic:publish", json!({ "messages": messages })).0,
            expected
        );
    }
    fixture.publish(["x"]);
    let pulled = fixture.pull_until_nonempty(1);
    assert_eq!(fixture.set_deadline(&pulled, 601), expected);
    let ack_id = collect_fields(&pulled, "/ackId").remove(0);
    assert_eq!(fixture.post("acknowledge", json!({ "ackIds": vec![&ack_id; 524_288 / ack_id.len()] })).0, expected);
    let short_deadline = SubscriptionSettings { ack_deadline_seconds: 1, ..Default::default() };
    assert_eq!(fixture.client.create_subscription_with("topic", "hasty", &short_deadline).is_ok(), fixture.is_google());
}

fn differs_in_the_size_of_a_pull(fixture: Fixture) {
    let fixture = fixture.set_up(Default::default());
    fixture.publish(format_numbers(0..1_200));
    assert_eq!(fixture.pull_until_nonempty(2_000).len(), if fixture.is_google() { 100 } else { 1_000 });
}

fn differs_in_filters_and_retry_policies(fixture: Fixture) {
    let retry = Some(RetryPolicy { minimum_backoff: Some(Duration::from_secs(300)), maximum_backoff: None });
    let fixture =
        fixture.set_up(SubscriptionSettings { filter: "attributes:keep".into(), retry, ..Default::default() });
    fixture.publish([Message::new("no"), Message::new("yes").with_attribute("keep", "")]);
    let pulled = fixture.pull_until_nonempty(10);
    assert_eq!(pulled.len(), if fixture.is_google() { 2 } else { 1 });
    fixture.set_deadline(&pulled, 0);
    if let Some(emulator) = &fixture.embedded {
        assert!(fixture.pull(10).is_empty());
        emulator.advance(Duration::from_secs(300));
    }
    assert!(!fixture.pull_until_nonempty(10).is_empty());
}

fn differs_in_order_after_a_nack(fixture: Fixture) {
    let fixture = fixture.set_up(create_ordered_settings());
    let mut expected = fixture.publish(["0", "1", "2", "3"].map(|data| create_keyed_message("a", data)));
    fixture.set_deadline(&fixture.pull_until_nonempty(2), 0);
    expected.rotate_left(if fixture.is_google() { 2 } else { 0 });
    assert_eq!(collect_ids(&fixture.pull_until_nonempty(4)), expected);
}
