//! Bursts, and slow clients.

use std::time::Duration;

use spoutline::sink::http::SlowClients;

use crate::fixture::{Fixture, bind, format_numbers, get_prefix, wait_until};

/// 20 MB in total, which exceeds the kernel's socket buffers.
const BURST_ITEMS: usize = 2000;

fn build_item(n: usize) -> String {
    format!("{}:{n:06}:{}", n % 3, "x".repeat(10_000))
}

fn assert_is_start_of_burst(items: &[String]) {
    assert!(items.iter().enumerate().all(|(n, received)| *received == build_item(n)));
}

#[test]
fn burst_many_times_the_backlog_reaches_every_reader() {
    let fixture = Fixture::on(bind().wait_budget(Duration::MAX), |sink| sink.display("/items").backlog(5));
    let (mut sse, mut plain) = (fixture.open_sse("/items"), fixture.open_websocket("/items"));
    std::thread::scope(|scope| {
        scope.spawn(|| assert_eq!(sse.read_items(20_000), format_numbers(0..20_000)));
        scope.spawn(|| assert_eq!(plain.read_items(20_000), format_numbers(0..20_000)));
        fixture.publish_all(0..20_000);
    });
}

#[test]
fn reader_gets_a_whole_burst_while_stalled_clients_are_cut_off_with_a_reason() {
    let (budget, start) = (Duration::from_secs(4), std::time::Instant::now());
    let fixture = Fixture::on(bind().wait_budget(budget), |sink| sink.display("/items").backlog_bytes(1 << 20));
    let (mut reader, mut sse, mut plain) =
        (fixture.open_websocket("/items"), fixture.open_sse("/items"), fixture.open_websocket("/items"));
    std::thread::scope(|scope| {
        scope.spawn(|| assert_is_start_of_burst(&reader.read_items(BURST_ITEMS)));
        fixture.publish_all((0..BURST_ITEMS).map(build_item));
    });
    assert_eq!(fixture.stats().cut_off, 2);
    assert!(fixture.stats().backlog_bytes <= (1 << 20) + 40_000);
    let waited = fixture.sink.stats().waited;
    assert!(waited > budget / 4 && waited < budget * 3 / 2 + start.elapsed() / 10, "{waited:?}");

    let (items, code, reason) = plain.read_until_close();
    assert_is_start_of_burst(&items);
    assert!(
        code == 1013 && reason.rsplit(char::is_alphabetic).next() == Some(&items.len().to_string()),
        "{code} {reason}"
    );
    let (items, notice) = sse.read_until_notice();
    assert_is_start_of_burst(&items);
    assert_eq!((notice.name.as_str(), sse.read_event()), ("cutoff", None));
    assert_eq!(fixture.resume("/items", &sse.last_id).read_event().unwrap().name, "gap");
}

#[test]
fn stalled_client_causes_backpressure_and_lag_until_it_reads() {
    let fixture = Fixture::on(bind().wait_budget(Duration::MAX), |sink| sink.display("/items").backlog(10));
    let mut client = fixture.open_sse("/items");
    std::thread::scope(|scope| {
        let publisher = scope.spawn(|| fixture.publish_all((0..BURST_ITEMS).map(build_item)));
        wait_until("the lag equals the backlog", || fixture.stats().lag >= 10);
        assert!(!publisher.is_finished());
        assert_is_start_of_burst(&client.read_items(BURST_ITEMS));
    });
    wait_until("there is no lag", || fixture.stats().lag == 0);
}

#[test]
fn cut_off_policy_disconnects_a_stalled_client_without_waiting() {
    let fixture = Fixture::new(|items| items.backlog(10).slow_clients(SlowClients::CutOff));
    let mut client = fixture.open_envelope("");
    fixture.publish_all((0..BURST_ITEMS).map(build_item));
    let (messages, code, _) = client.read_until_close();
    assert!(code == 1013 && messages.last().unwrap().contains(r#""notice":"cutoff""#));
    assert_eq!((fixture.stats().cut_off, fixture.sink.stats().waited), (1, Duration::ZERO));
}

#[test]
fn skipping_gives_a_slow_client_the_latest_of_each_key() {
    let fixture = Fixture::new(|items| items.backlog(2).key(get_prefix).slow_clients(SlowClients::SkipToLatest));
    let mut client = fixture.open_sse("/items");
    fixture.publish_all((0..BURST_ITEMS).map(build_item));
    let (items, notice) = client.read_until_notice();
    assert_is_start_of_burst(&items);
    assert_eq!(notice.name, "skip");
    // The kernel may have made room along the way, so there can be earlier values and further skips.
    let mut rest = Vec::new();
    while rest.last() != Some(&build_item(BURST_ITEMS - 1)) {
        rest.extend(client.read_event().filter(|event| event.name.is_empty()).map(|event| event.data));
    }
    assert!(
        rest.ends_with(&[BURST_ITEMS - 3, BURST_ITEMS - 2, BURST_ITEMS - 1].map(build_item))
            && items.len() + rest.len() < BURST_ITEMS
    );
    assert_eq!((fixture.stats().cut_off, fixture.sink.stats().waited), (0, Duration::ZERO));
}

#[test]
fn client_that_reads_nothing_is_dropped_even_if_the_backlog_has_room() {
    let sink = bind().client_timeout(Duration::from_millis(100));
    let fixture = Fixture::on(sink, |sink| sink.display("/items").sse_only());
    let _stalled = fixture.open_sse("/items");
    fixture.publish_all((0..BURST_ITEMS).map(build_item));
    wait_until("the client is disconnected", || fixture.stats().clients() == 0 && fixture.stats().cut_off == 1);
}

#[test]
fn consecutive_stalled_clients_share_one_wait_budget() {
    let (fixture, start) =
        (Fixture::new(|items| items.backlog(10).sse_only().hold_for_first_client(false)), std::time::Instant::now());
    for round in 1..=5 {
        let _stalled = fixture.open_sse("/items");
        fixture.publish_all((0..BURST_ITEMS).map(build_item));
        wait_until("the client is cut off", || fixture.stats().cut_off == round);
    }
    // Separate budgets would add up to five seconds. One extra second allows for a late wake-up.
    let waited = fixture.sink.stats().waited;
    assert!(waited < Duration::from_secs(2) + start.elapsed() / 10, "{waited:?}");
}
