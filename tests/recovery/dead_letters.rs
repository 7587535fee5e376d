//! The dead letters of a durable route: their size, and their redelivery.

use std::fs;
use std::path::Path;

use spoutline::listener::{HttpListener, Route};
use spoutline::{Topology, dead_letter};
use tempfile::tempdir;

use crate::client::*;
use crate::support::*;

/// Starts a job on `directory`, redelivers all of its dead letters, and drains it.
fn redeliver_all(directory: impl AsRef<Path>, route: fn(&HttpListener) -> Route<u64>) -> Counts {
    let (listener, topology) = (HttpListener::bind(0).unwrap(), Topology::new("redelivery"));
    let counter = CountingBolt::attach(topology.spout("in", route(&listener)), 2);
    assert!(topology.redeliver(dead_letter::read(&directory).unwrap()).is_empty());
    topology.start(create_config(&directory)).unwrap().drain(TEST_TIMEOUT).unwrap();
    counter.get_counts()
}

/// Posts 5,000 lines, of which every other one fails, and redelivers those.
fn assert_large_body_round_trip(route: fn(&HttpListener) -> Route<u64>) {
    let (directory, listener, topology) = (tempdir().unwrap(), HttpListener::bind(0).unwrap(), Topology::new("large"));
    let check = |n: u64| if n % 2 == 1 { Err(spoutline::permanent("odd")) } else { Ok(n) };
    CountingBolt::attach(topology.spout("in", route(&listener)).try_map(check), 2);
    let job = topology.start(create_config(&directory)).unwrap();
    let body = String::from_iter((0..5_000).map(|n| format!("{n}\n")));
    assert_eq!(Client::connect(listener.local_addr()).unwrap().post("", body).unwrap(), 200);
    job.drain(TEST_TIMEOUT).unwrap();
    // A copy of the body in each line would take 60 MB.
    let file_size = fs::metadata(directory.path().join("set-aside/in.jsonl")).unwrap().len();
    assert!(file_size < 2_500 * 600, "{file_size} bytes");
    assert_eq!(redeliver_all(&directory, route), count_once_each(0..5_000));
}

#[test]
fn the_dead_letters_of_a_large_json_body_each_hold_one_item() {
    assert_large_body_round_trip(|listener| listener.json("/"));
}

#[test]
fn the_dead_letters_of_a_large_custom_body_share_one_copy_of_it() {
    assert_large_body_round_trip(|listener| {
        listener.decode("/", |request, items| {
            for line in str::from_utf8(request.body())?.lines() {
                items.push(line.parse()?);
            }
            Ok(())
        })
    });
}

#[test]
fn lines_in_format_1_are_redelivered() {
    let directory = tempdir().unwrap();
    Server::start(create_config(&directory)).drain();
    let lines = [
        r#"{"failed":[{"item":0,"reason":"a"},{"item":2,"reason":"b"}],"record":0,"request":{"body":"[6, 7, 8]","head":""}}"#,
        r#"{"failed":[{"item":null,"reason":"it no longer decodes"}],"record":1,"request":{"body":"[1, 2]","head":""}}"#,
        r#"{"failed":[{"item":0,"reason":"c"}],"record":2,"request":{"body_base64":"//4zAA==","head":""}}"#,
    ];
    fs::create_dir_all(directory.path().join("set-aside")).unwrap();
    fs::write(directory.path().join("set-aside/in.jsonl"), lines.join("\n") + "\n").unwrap();
    assert_eq!(redeliver_all(&directory, |listener| listener.json("/")), count_once_each([1, 2, 3, 6, 8]));
}

/// The fixture's checkpoint lists item 1 of `[6, 7, 8]` and item 0 of `[14, 15]` as failed. Its file has the first.
#[test]
fn failed_items_in_a_checkpoint_of_format_1_become_dead_letters_once() {
    let directory =
        copy_directory(Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/recovery/fixtures/format-1-set-aside"));
    Server::start(create_drain_only_config(&directory)).abort();
    for _ in 0..2 {
        assert_eq!(Server::start(create_config(&directory)).drain(), count_once_each([6, 8, 15]));
        let bodies = Vec::from_iter(read_dead_letters(&directory).iter().map(|line| line["request"]["body"].clone()));
        assert_eq!(bodies, ["[6, 7, 8]", "[14, 15]"]);
    }
    assert_eq!(redeliver_all(&directory, |listener| listener.json("/")), count_once_each([6, 7, 8, 14, 15]));
}
