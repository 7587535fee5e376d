//! Changes to the topology, the settings or the state directory between two runs.

use std::io::Write;
use std::path::Path;
use std::sync::mpsc::{Receiver, Sender, channel};

use spoutline::net::{Auth, Principal};
use spoutline::sink::http::Received;
use spoutline::{Context, Emitter, ErrorKind, HttpSink, Next, Outcome, Spout, Topology, spout};
use tempfile::tempdir;

use crate::fixture::*;
use crate::support::*;

/// Publishes 0 to 2 in one run, and returns the query that resumes after 0.
fn run_first_job(directory: impl AsRef<Path>) -> String {
    let fixture = Fixture::start(directory);
    fixture.publish(0..3);
    let query = format!("after={}", fixture.subscribe("").read_items(1)[0].0);
    fixture.drain();
    query
}

/// Checks that `query` gets `reset`, although the feed has an item with its sequence number.
#[track_caller]
fn assert_reset(fixture: &Fixture, query: &str) {
    fixture.publish(100..110);
    assert_eq!(fixture.subscribe(query).read_notice(), "reset");
}

#[test]
fn feed_survives_a_new_stage_name_task_count_and_format() {
    let directory = tempdir().unwrap();
    let query = run_first_job(&directory);
    let fixture = Fixture::start_with(create_config(&directory), |numbers, sink| {
        numbers.tasks(3).sink("renamed", create_padded_endpoint(sink, |_| false));
    });
    fixture.publish(3..4);
    assert_eq!(fixture.subscribe(&query).read_numbers(3), [1, 2, 3]);
}

#[test]
fn smaller_backlog_reports_a_gap() {
    let directory = tempdir().unwrap();
    let query = run_first_job(&directory);
    let fixture = Fixture::start_configured(&directory, |endpoint| endpoint.backlog(1));
    let mut subscriber = fixture.subscribe(&query);
    assert_eq!((subscriber.read_notice(), subscriber.read_numbers(1)), ("gap".into(), vec![2]));
}

#[test]
fn renamed_path_deletes_the_stored_feed() {
    let directory = tempdir().unwrap();
    let query = run_first_job(&directory);
    let old_directories = list_feed_directories(&directory);
    Fixture::start_with(create_config(&directory), |numbers, sink| numbers.sink("out", sink.json("/other"))).drain();
    assert!(!old_directories[0].exists());
    assert_reset(&Fixture::start(&directory), &query);
}

#[test]
fn discarded_stage_and_new_directory_reset_old_ids() {
    let directory = tempdir().unwrap();
    let query = run_first_job(&directory);
    let config = create_config(&directory).discard_state("out");
    assert_reset(&Fixture::start_with(config, |numbers, sink| numbers.sink("out", sink.json(PATH))), &query);
    assert_eq!(list_feed_directories(&directory).len(), 1);
    let new_directory = tempdir().unwrap();
    assert_reset(&Fixture::start(&new_directory), &query);
}

#[test]
fn restored_backup_resets_only_the_ids_that_it_lacks() {
    let directory = tempdir().unwrap();
    let early_query = run_first_job(&directory);
    let backup = copy_directory(&directory);
    let fixture = Fixture::start(&directory);
    fixture.publish(3..5);
    let late_query = format!("after={}", fixture.subscribe(&early_query).read_items(3)[2].0);

    let restored = Fixture::start(&backup);
    assert_reset(&restored, &late_query);
    assert_eq!(restored.subscribe(&early_query).read_numbers(3), [1, 2, 100]);
}

#[test]
fn path_that_opts_out_and_direct_path_store_nothing() {
    let directory = tempdir().unwrap();
    let query = run_first_job(&directory);
    let fixture = Fixture::start_configured(&directory, |endpoint| endpoint.durable(false));
    assert_reset(&fixture, &query);
    assert_eq!(fixture.get_metric("checkpoints"), 0.0);
    fixture.drain();

    let (sink, topology) = (HttpSink::bind("127.0.0.1:0").unwrap(), Topology::new("echo"));
    let replies = sink.messages(PATH, |received: &Received| Ok(received.message.clone())).to(|it| it.client);
    topology.spout("in", sink.incoming(PATH)).sink("out", replies);
    topology.start(create_config(&directory)).unwrap().drain(TEST_TIMEOUT).unwrap();
    assert!(list_feed_directories(&directory).is_empty());
}

#[test]
fn equal_paths_on_two_ports_keep_their_own_items() {
    let directory = tempdir().unwrap();
    for (run_index, names) in [["even", "odd"], ["odd", "even"]].into_iter().enumerate() {
        let topology = Topology::new("ports");
        let feeds = names.map(|name| {
            let (sink, (input, spout)) = (HttpSink::bind("127.0.0.1:0").unwrap(), spout::input::<u64>(4));
            topology.spout(&format!("{name}-in"), spout).sink(name, sink.json(PATH));
            (u64::from(name == "odd"), sink, input)
        });
        let _job = topology.start(create_config(&directory)).unwrap();
        for (parity, sink, input) in &feeds {
            input.send(2 * run_index as u64 + parity).unwrap();
            let numbers = Subscriber::connect(sink.local_addr(), PATH, "from=backlog").read_numbers(run_index + 1);
            assert_eq!(numbers, [*parity, parity + 2][..=run_index]);
        }
    }
}

/// A spout whose `open` sends a message and blocks until the other channel closes. Its job's feeds stay loading.
struct BlockedSpout(Sender<()>, Receiver<()>);

impl Spout for BlockedSpout {
    type Item = u64;

    fn open(&mut self, _: &mut Context) -> Outcome {
        self.0.send(())?;
        _ = self.1.recv();
        Ok(())
    }

    fn next(&mut self, _: &mut Emitter<u64>) -> Outcome<Next> {
        Ok(Next::Done)
    }
}

#[test]
fn disconnect_closes_a_client_that_waits_for_its_feed_to_load() {
    let (directory, topology) = (tempdir().unwrap(), Topology::new("loading"));
    let ((admitted_sender, admitted), (opened_sender, opened), (release_sender, release)) =
        (channel(), channel(), channel());
    let sink = HttpSink::bind(0).unwrap().auth(Auth::identify(move |_| {
        _ = admitted_sender.send(());
        Ok(Principal::new("acme"))
    }));
    topology.spout("in", BlockedSpout(opened_sender, release)).sink("out", sink.json(PATH));
    let client = std::thread::spawn(move || {
        opened.recv().unwrap();
        let mut socket = crate::clients::connect(sink.local_addr());
        socket.write_all(format!("GET {PATH} HTTP/1.0\r\n\r\n").as_bytes()).unwrap();
        admitted.recv().unwrap();
        sink.disconnect("acme");
        let response = std::io::read_to_string(socket);
        drop(release_sender);
        response.unwrap()
    });
    topology.start(create_config(&directory)).unwrap().join().unwrap();
    assert_eq!(client.join().unwrap(), "");
}

#[test]
fn second_job_on_a_durable_path_is_refused() {
    let (directory, mut endpoint) = (tempdir().unwrap(), None);
    let _fixture = Fixture::start_with(create_config(&directory), |numbers, sink| {
        numbers.sink("out", endpoint.insert(sink.json(PATH)).clone());
    });
    let (topology, ..) = build_topology(|numbers, _| numbers.sink("out", endpoint.unwrap()));
    let error = topology.start(spoutline::Config::default().pinning(false)).unwrap_err();
    assert!(error.to_string().contains("two jobs publish to the durable feed /feed"), "{error}");
    assert_ne!(error.kind(), ErrorKind::Panic);
}
