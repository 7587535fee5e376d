//! What a restart restores: items, ids, names, the latest item of each key, and held items.

use std::io::Write;

use spoutline::sink::http::Endpoint;
use spoutline::{HttpListener, HttpSink, Topology, spout};
use tempfile::tempdir;

use crate::fixture::*;
use crate::support::*;

#[test]
fn client_gets_end_at_a_drain_and_resumes_after_it() {
    let directory = tempdir().unwrap();
    let fixture = Fixture::start(&directory);
    let mut client = fixture.subscribe_sse("");
    fixture.send(0..3);
    fixture.drain();
    let (items, notice) = client.read_until_notice();
    assert_eq!((items.join(","), notice.name.as_str()), ("0,1,2".into(), "end"));

    let fixture = Fixture::start(&directory);
    fixture.publish(3..5);
    assert_eq!(fixture.subscribe_sse(&client.last_id).read_items(2), ["3", "4"]);
    let stats = fixture.get_stats();
    assert_eq!((stats.published, stats.backlog_items, stats.resets, stats.gaps), (2, 5, 0, 0));
}

#[test]
fn ids_events_and_topics_survive_an_abort() {
    let directory = tempdir().unwrap();
    let configure = |endpoint: Endpoint<u64>| endpoint.event(|n| format!("é{n}")).topic(|n| n % 2).key(|n| *n);
    let read_backlog = |fixture: &Fixture| {
        let mut subscriber = fixture.subscribe("from=backlog&topic=1");
        Vec::from_iter((0..3).map(|_| subscriber.read_message().unwrap()))
    };
    let fixture = Fixture::start_configured(&directory, configure);
    fixture.publish(0..4);
    let messages = read_backlog(&fixture);
    assert_eq!((messages[2]["event"].as_str(), messages[2]["topic"].as_str()), (Some("é3"), Some("1")));
    fixture.abort();
    assert_eq!(read_backlog(&Fixture::start_configured(&directory, configure)), messages);
}

#[test]
fn position_in_an_empty_feed_stays_valid() {
    let directory = tempdir().unwrap();
    let fixture = Fixture::start(&directory);
    let position = fixture.subscribe("").read_message().unwrap()["id"].as_str().unwrap().to_owned();
    fixture.abort();
    Fixture::start(&directory).abort();
    let fixture = Fixture::start(&directory);
    fixture.publish(0..2);
    assert_eq!(fixture.subscribe(&format!("after={position}")).read_numbers(2), [0, 1]);
}

#[test]
fn only_unsent_items_stay_held_for_the_first_client() {
    let directory = tempdir().unwrap();
    let start = || Fixture::start_configured(&directory, |endpoint| endpoint.topic(|n| n % 2));
    let fixture = start();
    fixture.publish(0..4);
    let mut subscriber = fixture.subscribe("topic=0");
    assert_eq!(subscriber.read_numbers(2), [0, 2]);
    let sink = fixture.sink.clone();
    fixture.drain();
    assert_eq!(sink.stats().paths[PATH].dropped, 0);

    let fixture = start();
    fixture.publish(4..6);
    assert_eq!(fixture.subscribe("topic=0").read_numbers(1), [4]);
    assert_eq!(fixture.subscribe("topic=1").read_numbers(3), [1, 3, 5]);
}

#[test]
fn position_of_a_connected_client_is_stored_without_a_stop() {
    let directory = tempdir().unwrap();
    let fixture = Fixture::start(&directory);
    let consumed_path = list_feed_directories(&directory)[0].join("consumed");
    let initial_content = std::fs::read(&consumed_path).unwrap();
    fixture.publish(0..2);
    let mut subscriber = fixture.subscribe("");
    assert_eq!(subscriber.read_numbers(2), [0, 1]);
    wait_until("the position is stored", || std::fs::read(&consumed_path).unwrap() != initial_content);

    let crashed_directory = copy_directory(&directory);
    let restarted = Fixture::start(&crashed_directory);
    restarted.publish(2..3);
    assert_eq!(restarted.subscribe("").read_numbers(1), [2]);
}

#[test]
fn log_is_trimmed_and_keeps_the_latest_item_of_each_key() {
    let directory = tempdir().unwrap();
    let start = |key_count| {
        Fixture::start_with(create_config(&directory), |numbers, sink| {
            // 0 to 5 have three keys, and the rest share a fourth.
            let endpoint =
                create_padded_endpoint(sink, |n| (6..16).contains(&n)).key(|&n| if n < 6 { n % 3 } else { 3 });
            numbers.sink("out", endpoint.backlog(2).keep_latest(key_count, 1 << 24));
        })
    };
    let fixture = start(100);
    fixture.publish(0..6);
    let latest_items = fixture.subscribe("from=latest").read_items(3);
    let first_segment = list_segments(&directory).remove(0);
    fixture.publish(6..16);
    fixture.publish(16..19);
    wait_until("the first segment is deleted", || !first_segment.exists());
    fixture.abort();

    let fixture = start(100);
    let mut subscriber = fixture.subscribe("from=latest");
    assert_eq!((subscriber.read_items(3), subscriber.read_numbers(1)), (latest_items.clone(), vec![18]));
    let mut resumed = fixture.subscribe(&format!("after={}", latest_items[2].0));
    assert_eq!((resumed.read_notice(), resumed.read_numbers(2)), ("gap".into(), vec![17, 18]));
    fixture.abort();

    let fixture = start(1);
    let mut subscriber = fixture.subscribe("from=latest");
    assert_eq!((subscriber.read_notice(), subscriber.read_numbers(2)), ("gap".into(), vec![5, 18]));
}

#[test]
fn end_of_input_sends_every_item_and_then_end() {
    let directory = tempdir().unwrap();
    let Fixture { job, sink, input } = Fixture::start_configured(&directory, |endpoint| endpoint.backlog(100));
    let mut subscriber = Subscriber::connect(sink.local_addr(), PATH, "");
    subscriber.read_message().unwrap();
    input.send_batch(Vec::from_iter(0..1000)).unwrap();
    drop(input);
    assert_eq!((subscriber.read_numbers(1000), subscriber.read_notice()), (Vec::from_iter(0..1000), "end".into()));
    drop(subscriber);
    job.join().unwrap();
}

#[test]
fn client_in_the_listen_backlog_gets_all_items_of_a_short_job() {
    let (directory, sink, topology) = (tempdir().unwrap(), HttpSink::bind(0).unwrap(), Topology::new("short"));
    let mut socket = crate::clients::connect(sink.local_addr());
    socket.write_all(format!("GET {PATH} HTTP/1.0\r\n\r\n").as_bytes()).unwrap();
    topology.spout("in", spout::iter(0..3u64)).sink("out", sink.json(PATH));
    topology.start(create_config(&directory)).unwrap().join().unwrap();
    let stream = std::io::read_to_string(socket).unwrap();
    let items = stream.lines().filter_map(|line| line.strip_prefix("data: ")?.parse::<u64>().ok());
    assert_eq!(Vec::from_iter(items), [0, 1, 2]);
}

#[test]
fn client_that_connects_before_the_start_resumes_on_a_shared_port() {
    let directory = tempdir().unwrap();
    let fixture = Fixture::start(&directory);
    fixture.publish(0..3);
    let query = format!("after={}", fixture.subscribe("").read_items(1)[0].0);
    fixture.abort();

    let (listener, topology) = (HttpListener::bind("127.0.0.1:0").unwrap(), Topology::new("feeds"));
    let (sink, address) = (HttpSink::attach(&listener), listener.local_addr());
    let ((_input, spout), (_other_input, other_spout)) = (spout::input::<u64>(1), spout::input::<u64>(1));
    topology.spout("in", spout).sink("out", sink.json(PATH));
    // This stage opens first, and starts the port.
    topology.spout("other-in", other_spout).sink("other-out", sink.json("/other"));
    let client = std::thread::spawn(move || Subscriber::connect(address, PATH, &query).read_numbers(2));
    let _job = topology.start(create_config(&directory)).unwrap();
    assert_eq!(client.join().unwrap(), [1, 2]);
}
