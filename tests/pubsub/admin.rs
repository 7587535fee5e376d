//! Names, settings and admin calls.

use std::time::Duration;

use spoutline::pubsub::emulator::{Fault, Rpc};
use spoutline::pubsub::*;

use crate::support::*;

#[test]
fn a_bad_name_is_refused_before_anything_is_sent() {
    let fixture = Fixture::embedded();
    for name in
        ["", "ab", "1st", "google", "a b c", "a/b", "../../x", "abc?x=1", "abc:publish", "projects/p/subscriptions/abc"]
    {
        let error = fixture.client.create_topic(name).unwrap_err();
        assert_eq!(error.code(), Code::InvalidArgument, "{name}");
        assert!(error.to_string().contains(&format!("{name:?}")), "{error}");
    }
    for project in ["", "..", "a/b", "a b"] {
        assert_eq!(fixture.emulator().client(project).unwrap_err().code(), Code::InvalidArgument);
    }
    assert!(fixture.get_item_counts(Rpc::Admin).is_empty());
}

#[test]
fn a_full_name_reaches_another_project() {
    let fixture = Fixture::new();
    let other = fixture.emulator().client("example.com:other").unwrap();
    other.create_subscription("projects/test/topics/topic", "far").unwrap();
    other.publish("projects/test/topics/topic", ["x"]).unwrap();
    assert_eq!(collect_texts(&fixture.receive("projects/example.com:other/subscriptions/far", 1)), ["x"]);
    assert_eq!((other.list_topics().unwrap().len(), other.list_subscriptions().unwrap().len()), (0, 1));
}

#[test]
fn every_setting_is_stored() {
    let fixture = Fixture::new();
    let settings = SubscriptionSettings {
        ack_deadline_seconds: 30,
        ordered: true,
        exactly_once: false,
        filter: "attributes:a".into(),
        labels: [("a".into(), "b".into())].into(),
        retain_acked: true,
        retention: Some(HOUR),
        expiration: Some(Expiration { after: None }),
        dead_letter: Some(DeadLetter { topic: "projects/test/topics/topic".into(), max_attempts: 7 }),
        retry: Some(RetryPolicy {
            minimum_backoff: Some(Duration::from_millis(1_250)),
            maximum_backoff: Some(TEST_TIMEOUT),
        }),
        push: Some(PushSettings {
            endpoint: format!("http://{}/unused", fixture.host),
            oidc_token: Some(OidcToken { service_account_email: "a@example.com".into(), audience: "b".into() }),
            no_wrapper: Some(NoWrapper { write_metadata: true }),
        }),
    };
    fixture.client.create_subscription_with("topic", "full", &settings).unwrap();
    assert_eq!(fixture.client.get_subscription("full").unwrap().settings, settings);
}

#[test]
fn transient_errors_are_retried_and_others_are_not() {
    let fixture = Fixture::embedded();
    fixture.emulator().inject(Rpc::Admin, Fault::Disconnect, 1);
    fixture.emulator().inject(Rpc::Admin, Fault::Error(Code::Unavailable), 1);
    fixture.client.create_topic("topic").unwrap();
    fixture.emulator().inject(Rpc::Admin, Fault::Error(Code::PermissionDenied), 1);
    let error = fixture.client.get_topic("topic").unwrap_err();
    assert!(error.to_string().starts_with("pubsub: reading projects/test/topics/topic: PERMISSION_DENIED"), "{error}");
    assert_eq!(fixture.get_item_counts(Rpc::Admin).len(), 4);
}

#[test]
fn settings_out_of_range_are_refused_by_name() {
    let fixture = Fixture::new();
    let publisher = || fixture.client.publisher("topic");
    let start = |builder: SubscriberBuilder| builder.start(|_| Ok(())).unwrap_err();
    for (error, name) in [
        (publisher().max_batch(1_001).start().unwrap_err(), "max_batch"),
        (publisher().concurrency(0).start().unwrap_err(), "concurrency"),
        (start(fixture.subscriber().parallel_pulls(usize::MAX)), "parallel_pulls"),
        (start(fixture.subscriber().handler_threads(0)), "handler_threads"),
        (start(fixture.subscriber().max_outstanding(0)), "max_outstanding"),
        (start(fixture.subscriber().lease(HOUR)), "lease"),
    ] {
        assert!(error.to_string().contains(name), "{error}");
    }
}

#[test]
fn the_largest_settings_mean_no_limit() {
    let (fixture, max_duration) = (Fixture::new(), Duration::MAX);
    fixture
        .client
        .publisher("topic")
        .delay_threshold(max_duration)
        .timeout(max_duration)
        .max_pending_bytes(usize::MAX)
        .publish(["x"])
        .unwrap();
    let subscriber =
        fixture.subscriber().max_lease(max_duration).pull_timeout(max_duration).nack_delay(max_duration, max_duration);
    let subscriber = subscriber.max_outstanding(usize::MAX).max_outstanding_bytes(usize::MAX);
    let subscriber = subscriber.start(|_| Err("no".into())).unwrap();
    wait_until("the nack", || subscriber.stats().nacked == 1);
    subscriber.stop().unwrap();
}
