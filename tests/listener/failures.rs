//! Items that fail in a job with state, or after a 202: no reply invites a resend that would count one twice.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use serde_json::{Value, json};
use spoutline::listener::{HttpListener, ReplyWhen};
use spoutline::{Topology, sink};

use crate::client::{Client, Response, build_post};
use crate::dependency::Dependency;
use crate::support::*;
use crate::totals::*;

fn parse_rejection(response: Response) -> Value {
    serde_json::from_str(&response.assert_status(422).body).unwrap()
}

#[test]
fn partial_failure_before_state_gives_422_and_a_keyed_retry_counts_only_the_rest() {
    let (listener, topology, dependency) = (Mode::Workers.bind(), Topology::new("partial"), Dependency::default());
    let caller = dependency.clone();
    let check = move |time: u64| if time % 2 == 1 { caller.call(time) } else { Ok(time) };
    let totals = Totals::count_events(topology.spout("in", listener.json("/")).try_map(check), IDLE_TIMEOUT);
    let job = topology.start(create_config()).unwrap();
    let (mut client, request) =
        (Client::connect(listener.local_addr()), build_post("/", &["Idempotency-Key: 1"], "[0, 1, 2, 3, 4]"));
    let message = "2 of 5 items were rejected; the rest were counted";
    let expected = json!({"message": message, "counted": 3, "rejected": [1, 3], "retryable": [1, 3]});
    assert_eq!(parse_rejection(client.request(&request)), expected);
    client.post("/", "[1, 3]").assert_status(500);
    dependency.restore_after(Duration::ZERO);
    client.request(&request).assert_status(200);
    job.drain(TEST_TIMEOUT).unwrap();
    assert_eq!(totals.get_sum(), 5);
}

#[test]
fn late_item_gives_422_and_is_not_emitted_again_by_a_keyed_retry() {
    let (listener, topology, (rows, collect)) = (Mode::Workers.bind(), Topology::new("late"), sink::collect());
    let events = topology.spout("in", listener.json::<i64>("/")).event_time(|time| *time).quiet_after(Duration::MAX);
    let windows = events.tumbling(Duration::from_secs(1)).allowed_lateness(Duration::ZERO);
    windows.count().map(|row| (row.start, row.value)).sink("rows", collect);
    let job = topology.start(create_config()).unwrap();
    let mut client = Client::connect(listener.local_addr());
    client.post("/", "[0, 60000]").assert_status(200);
    assert_eq!(rows.recv_timeout(TEST_TIMEOUT), Some((0, 1)));
    for _ in 0..2 {
        let rejection = parse_rejection(client.request(build_post("/", &["Idempotency-Key: 1"], "[60001, 1, 60002]")));
        assert_eq!([&rejection["rejected"], &rejection["retryable"]], [&json!([1]), &json!([])]);
    }
    job.drain(TEST_TIMEOUT).unwrap();
    assert_eq!(rows.take(), [(60_000, 3)]);
}

#[test]
fn dedup_delivers_each_item_once_when_the_sink_fails_and_the_client_retries() {
    let (listener, topology, (delivered, collect)) = (Mode::Workers.bind(), Topology::new("dedup"), sink::collect());
    let dependency = Dependency::default();
    let caller = dependency.clone();
    let unique = topology.spout("in", listener.json::<u64>("/")).key_by(|id| *id).dedup(TEST_TIMEOUT);
    unique.try_map(move |id| caller.call(id)).sink("out", collect);
    let job = topology.start(create_config()).unwrap();
    let mut client = Client::connect(listener.local_addr());
    client.send(build_post("/", &[], format_lines(0..100)));
    dependency.restore_after(IDLE_TIMEOUT);
    // The job may retry the failed items itself, and then answers the first request with 200.
    assert!([200, 500].contains(&client.read_response().status));
    client.post("/", format_lines(0..100)).assert_status(200);
    job.drain(TEST_TIMEOUT).unwrap();
    let mut ids = delivered.take();
    ids.sort_unstable();
    assert_eq!(ids, Vec::from_iter(0..100));
}

#[test]
fn items_that_got_202_are_retried_without_a_decode_for_each() {
    struct NotClone(u64);
    let (listener, topology, (delivered, collect)) = (Mode::Workers.bind(), Topology::new("queued"), sink::collect());
    let (decode_count, dependency) = (Arc::new(AtomicUsize::new(0)), Dependency::default());
    let (counter, caller) = (decode_count.clone(), dependency.clone());
    let route = listener.decode("/", move |request, items| {
        counter.fetch_add(1, SeqCst);
        let offset: u64 = request.header("x-offset").ok_or("no offset")?.parse()?;
        items.extend((0..request.body().len() as u64).map(|index| NotClone(offset + index)));
        Ok(())
    });
    let deliver = move |item: NotClone| caller.call(item.0);
    topology.spout("in", route.reply_when(ReplyWhen::Queued)).try_map(deliver).sink("out", collect);
    let job = topology.start(create_config()).unwrap();
    Client::connect(listener.local_addr()).request(build_post("/", &["X-Offset: 1000"], [0; 200])).assert_status(202);
    dependency.restore_after(IDLE_TIMEOUT);
    job.drain(TEST_TIMEOUT).unwrap();
    let mut items = delivered.take();
    items.sort_unstable();
    assert_eq!(items, Vec::from_iter(1_000..1_200));
    assert!(decode_count.load(SeqCst) <= 20, "{decode_count:?} decodes");
}

#[test]
fn permanent_failure_after_202_is_a_dead_letter_that_can_be_redelivered() {
    let (listener, topology) = (HttpListener::bind(0).unwrap(), Topology::new("queued"));
    let ((delivered, collect), (records, collect_records)) = (sink::collect(), sink::collect());
    let dependency = Dependency::default();
    let caller = dependency.clone();
    let check = move |n: u64| if n == 7 { caller.call(n).map_err(spoutline::permanent) } else { Ok(n) };
    topology.spout("in", listener.json("/").reply_when(ReplyWhen::Queued)).try_map(check).sink("out", collect);
    topology.dead_letters().sink("records", collect_records);
    let job = topology.start(create_config()).unwrap();
    Client::connect(listener.local_addr()).post("/", "[6, 7, 8]").assert_status(202);
    let record = records.recv_timeout(TEST_TIMEOUT).unwrap();
    assert_eq!([&record.data["request"]["body"], &record.data["failed"][0]["item"]], [&json!("[6, 7, 8]"), &json!(1)]);
    dependency.restore_after(Duration::ZERO);
    assert!(job.handle().redeliver([record]).is_empty());
    let mut items = [(); 3].map(|()| delivered.recv_timeout(TEST_TIMEOUT).unwrap());
    items.sort_unstable();
    assert_eq!(items, [6, 7, 8]);
    job.drain(TEST_TIMEOUT).unwrap();
    assert_eq!((listener.stats().items_processed, listener.stats().items_failed), (2, 1));
}
