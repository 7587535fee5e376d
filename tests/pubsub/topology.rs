//! The spout, the sink and the push decoders, in running jobs.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use spoutline::listener::HttpListener;
use spoutline::pubsub::emulator::{Fault, Rpc};
use spoutline::pubsub::{Code, Message, NoWrapper, PushSettings, Received, SubscriptionSettings, Verdict, push};
use spoutline::{Config, Job, Topology, sink, spout};

use crate::support::*;

fn start_job(build: impl FnOnce(&Topology)) -> Job {
    let topology = Topology::new("test");
    build(&topology);
    topology.start(Config::default()).unwrap()
}

/// From `sub`, two messages for each, to the subscription `copies`.
fn start_relay_job(fixture: &Fixture, max_outstanding: usize) -> Job {
    start_job(|topology| {
        topology
            .spout("in", fixture.subscriber().max_outstanding(max_outstanding).spout())
            .flat_map(|received| [received.clone(), received])
            .shuffle()
            .tasks(2)
            .sink("out", fixture.client.sink("out"));
    })
}

fn add_output_topic(fixture: Fixture) -> Fixture {
    fixture.client.create_topic("out").unwrap();
    fixture.client.create_subscription_with("out", "copies", &create_ordered_settings()).unwrap();
    fixture
}

#[test]
fn a_message_is_acked_only_once_every_derived_tuple_is_published() {
    let fixture = add_output_topic(Fixture::new());
    fixture.publish(format_numbers(0..3_000));
    fixture.emulator().inject(Rpc::Publish, Fault::Error(Code::Unavailable), usize::MAX);
    let job = start_relay_job(&fixture, 1_000);
    wait_until("the outage to show", || {
        !job.report().is_healthy() && !fixture.get_item_counts(Rpc::ModifyAckDeadline).is_empty()
    });
    wait_until("the flow control limit", || fixture.emulator().leased("sub") >= 1_000);
    assert_eq!((fixture.get_item_counts(Rpc::Acknowledge).len(), fixture.emulator().leased("sub")), (0, 1_000));

    fixture.emulator().clear_faults();
    wait_until("the acks", || fixture.emulator().backlog("sub") == 0);
    let report = job.drain(TEST_TIMEOUT).unwrap();
    assert!(report.is_healthy(), "{:?}", report.problems());
    assert_eq!(
        [get_metric(&report, "pubsub_acked_total"), get_metric(&report, "pubsub_published_total")],
        [3_000.0, 6_000.0]
    );
    assert_eq!(fixture.emulator().backlog("copies"), 6_000);
}

#[test]
fn two_jobs_share_a_subscription_and_a_drain_loses_and_repeats_nothing() {
    let fixture = add_output_topic(Fixture::new());
    // Few messages are in flight, so that no request times out on a loaded machine. A retried publish would repeat some.
    let jobs = [(); 2].map(|()| start_relay_job(&fixture, 50));
    wait_until("a waiting pull from each job", || fixture.get_item_counts(Rpc::Pull).len() >= 2);
    fixture.publish(format_numbers(0..2_000));
    wait_until("both to work", || jobs.iter().all(|job| get_metric(&job.report(), "pubsub_acked_total") > 0.0));
    jobs.into_iter().for_each(|job| drop(job.drain(TEST_TIMEOUT).unwrap()));
    let remaining_count = fixture.emulator().backlog("sub");
    assert_eq!(
        (fixture.emulator().backlog("copies"), fixture.emulator().leased("sub")),
        (2 * (2_000 - remaining_count), 0)
    );
}

#[test]
fn an_abort_nacks_what_was_in_the_job() {
    let fixture = add_output_topic(Fixture::new());
    fixture.publish(format_numbers(0..100));
    fixture.emulator().inject(Rpc::Publish, Fault::Hang, usize::MAX);
    let job = start_relay_job(&fixture, 1_000);
    wait_until("a publish", || fixture.get_item_counts(Rpc::Publish).iter().sum::<usize>() > 100);
    drop(job.abort());
    assert_eq!((fixture.emulator().backlog("sub"), fixture.emulator().leased("sub")), (100, 0));
}

#[test]
fn a_failed_tuple_is_redelivered_and_its_key_stays_in_order_through_a_shuffle() {
    let (fixture, attempt_count, (output, collect)) =
        (Fixture::with(create_ordered_settings()), Arc::new(AtomicUsize::new(0)), sink::collect());
    fixture.publish(format_numbers(0..50).iter().map(|n| create_keyed_message("a", n)));
    let job = start_job(|topology| {
        topology
            .spout("in", fixture.subscriber().stop_after(50).spout())
            .shuffle()
            .tasks(3)
            .try_map(move |received| if attempt_count.fetch_add(1, SeqCst) == 20 { Err("once") } else { Ok(received) })
            .global()
            .sink("collect", collect);
    });
    let report = job.join().unwrap();
    assert_eq!(collect_texts(&output.take()), format_numbers(0..50));
    assert_eq!((get_metric(&report, "pubsub_nacked_total"), fixture.emulator().backlog("sub")), (1.0, 0));
}

#[test]
fn the_error_handler_can_ack_a_failed_tuple() {
    let fixture = Fixture::new();
    fixture.publish(["1", "not a number"]);
    let spout =
        fixture.subscriber().on_error(|message, _| if message.data == b"1" { Verdict::Nack } else { Verdict::Ack });
    let job = start_job(|topology| {
        topology
            .spout("in", spout.stop_after(2).spout())
            .try_map(|received| received.json::<u8>())
            .sink("drop", sink::discard());
    });
    job.join().unwrap();
    assert_eq!(fixture.emulator().backlog("sub"), 0);
}

#[test]
fn a_missing_subscription_or_topic_fails_the_job() {
    let fixture = Fixture::new();
    let reading =
        start_job(|topology| topology.spout("in", fixture.client.spout("absent")).sink("drop", sink::discard()));
    let writing =
        start_job(|topology| topology.spout("in", spout::iter(["x"])).sink("out", fixture.client.sink("absent")));
    for job in [reading, writing] {
        let error = job.join().unwrap_err().to_string();
        assert!(error.contains("/absent: NOT_FOUND"), "{error}");
    }
}

#[test]
fn a_pull_outage_makes_the_job_unhealthy_until_it_passes() {
    let fixture = Fixture::new();
    fixture.emulator().inject(Rpc::Pull, Fault::Error(Code::Unavailable), usize::MAX);
    let job = start_job(|topology| topology.spout("in", fixture.client.spout("sub")).sink("drop", sink::discard()));
    wait_until("the outage", || job.report().problems().iter().any(|problem| problem.contains("UNAVAILABLE")));
    fixture.emulator().clear_faults();
    wait_until("the recovery", || job.report().is_healthy());
    job.drain(TEST_TIMEOUT).unwrap();
}

#[test]
fn the_sink_fails_only_the_tuple_that_is_refused() {
    let (fixture, (input, spout)) = (Fixture::new(), spout::input(8));
    let job = start_job(|topology| topology.spout("in", spout).sink("out", fixture.client.sink("topic")));
    let receipts = ["a", "", "c"].map(|data| input.send_with_receipt(data).unwrap());
    assert_eq!(receipts.map(|receipt| receipt.wait().is_ok()), [true, false, true]);
    assert_eq!(fixture.emulator().backlog("sub"), 2);
    job.drain(TEST_TIMEOUT).unwrap();
}

#[test]
fn a_full_sink_back_pressures_the_spout_and_the_end_does_not_wait_for_the_delay() {
    let fixture = Fixture::new();
    fixture.emulator().inject(Rpc::Publish, Fault::Delay(Duration::from_millis(300)), 1);
    let sink =
        fixture.client.publisher("topic").max_pending(100).count_threshold(usize::MAX).byte_threshold(usize::MAX);
    let job = start_job(|topology| {
        topology.spout("in", spout::iter(format_numbers(0..20_001))).sink("out", sink.delay_threshold(HOUR).sink())
    });
    wait_until("the end", || {
        let report = job.report();
        assert!(get_metric(&report, "pubsub_pending_messages") <= 100.0 + 1_024.0);
        get_metric(&report, "pubsub_published_total") == 20_001.0
    });
    job.join().unwrap();
    assert_eq!(fixture.emulator().backlog("sub"), 20_001);
}

#[test]
fn a_push_without_an_envelope_keeps_the_named_attributes() {
    let (listener, (output, collect)) = (HttpListener::bind("127.0.0.1:0").unwrap(), sink::collect::<Received>());
    let job = start_job(|topology| {
        topology.spout("in", listener.decode("/", push::unwrapped(&["Kind"]))).sink("out", collect)
    });
    let no_wrapper = Some(NoWrapper { write_metadata: true });
    let push = Some(PushSettings { endpoint: listener.url("/"), no_wrapper, oidc_token: None });
    let fixture = Fixture::with(SubscriptionSettings { push, ..Default::default() });
    let message = Message::new([0, 255]).with_attribute("Kind", "raw").with_ordering_key("a");
    let id = fixture.publish([message.clone().with_attribute("other", "dropped")]).remove(0);
    let pushed = output.recv_timeout(TEST_TIMEOUT).unwrap();
    assert_eq!((pushed.message, pushed.id), (message, id));
    job.drain(TEST_TIMEOUT).unwrap();
}

#[test]
fn what_is_not_a_push_gets_400_and_the_reason() {
    let (listener, (output, collect)) = (HttpListener::bind("127.0.0.1:0").unwrap(), sink::collect::<Received>());
    let job = start_job(|topology| topology.spout("in", listener.decode("/", push::envelope)).sink("out", collect));
    let agent = ureq::Agent::config_builder().proxy(None).http_status_as_error(false).build().new_agent();
    for (body, status, reason) in [
        ("{}", 400, "missing field `message`"),
        (r#"{"message":{}}"#, 400, "neither data nor attributes"),
        (r#"{"message":{"data":"?"}}"#, 400, "not base64"),
        (r#"{"message":{"data":"eA","publishTime":"today"}}"#, 400, "RFC 3339"),
        (
            "\u{feff}{\"message\":{\"data\":\"eA\",\"attributes\":null,\"message_id\":\"7\"},\"deliveryAttempt\":3}\r\n",
            200,
            "",
        ),
    ] {
        let mut reply = agent.post(listener.url("/")).send(body).unwrap();
        let text = reply.body_mut().read_to_string().unwrap();
        assert!(reply.status() == status && text.contains(reason), "{body}: {text}");
    }
    let pushed: Vec<_> =
        output.take().into_iter().map(|push| (push.message.data, push.id, push.delivery_attempt)).collect();
    assert_eq!(pushed, [(b"x".to_vec(), "7".to_owned(), Some(3))]);
    job.drain(TEST_TIMEOUT).unwrap();
}
