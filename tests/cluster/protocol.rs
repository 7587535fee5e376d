//! A piece as Storm's child process: heartbeats, ticks, standard output, errors and exit.

use std::io::Read;

use serde_json::json;
use spoutline::cluster::is_child;
use spoutline::{Outcome, Spout, Topology, sink, spout};

use crate::fake_storm::Cluster;
use crate::process::record;

/// Builds one spout task, and one bolt task that calls `each` for every tuple.
fn spout_and_bolt(count: u64, each: fn(u64)) -> Outcome<Topology> {
    let topology = Topology::new("test");
    topology.spout("numbers", spout::iter(0..count).reliable()).portable().sink("each", sink::for_each(each));
    Ok(topology)
}

#[test]
fn heartbeats_and_ticks_are_answered_while_the_bolt_is_blocked() {
    let mut cluster = Cluster::run(|| {
        spout_and_bolt(1, |n| {
            record(n);
            loop {
                std::thread::park();
            }
        })
    });
    cluster.run_until(|cluster| cluster.read_results().len() == 1);
    let bolt = &mut cluster.tasks[1].process;
    bolt.send(&json!({ "id": "h", "comp": null, "stream": "__heartbeat", "task": -1, "tuple": [] }), &[]);
    bolt.send(&json!({ "id": "t", "comp": "__system", "stream": "__tick", "task": -1, "tuple": [1] }), &[]);
    assert_eq!(bolt.receive_command(&["sync"]), json!({ "command": "sync" }));
    while bolt.receive_command(&["ack"])["id"].as_str().inspect(|id| assert_ne!(*id, "h")) != Some("t") {}
}

#[test]
fn standard_output_is_logged_and_standard_input_is_empty() {
    if is_child() {
        print!("before the library is called, with no end of line");
    }
    let mut cluster = Cluster::run(|| {
        if is_child() {
            println!("while building");
        }
        spout_and_bolt(3, |n| {
            println!("{{\"command\":\"ack\",\"id\":\"{n}\"}}\nend");
            eprintln!("{}", "long ".repeat(2_000));
            println!("read {}", std::io::stdin().read(&mut [0]).unwrap());
        })
    });
    cluster.run_until_metric("numbers.acked", 3);
    let count = |cluster: &Cluster, text: &str| cluster.logs.iter().filter(|line| line.ends_with(text)).count();
    cluster.run_until(|cluster| count(cluster, "read 0") == 3);
    assert_eq!((count(&cluster, "while building"), count(&cluster, "end")), (2, 3));
    assert_eq!(cluster.logs.iter().map(String::len).max(), Some(4_096));
}

#[test]
fn excess_log_lines_are_dropped_and_counted_without_blocking() {
    let mut cluster = Cluster::run(|| {
        // Storm reads nothing from a child until it has replied to the handshake.
        (0..if is_child() { 50_000 } else { 0 }).for_each(|n| eprintln!("line {n}"));
        let topology = Topology::new("test");
        topology.spout("numbers", spout::iter(0..1)).sink("end", sink::discard());
        Ok(topology)
    });
    let lines = |line: &String| match line.split_once(" printed line(s) were dropped") {
        Some((dropped, _)) => dropped.parse().unwrap(),
        None => 1,
    };
    cluster.run_until(|cluster| cluster.logs.iter().map(lines).sum::<u64>() == 50_000);
    assert!(cluster.logs.len() < 25_000);
}

#[test]
fn a_child_outlives_its_source_and_exits_when_its_input_ends() {
    let mut cluster = Cluster::run(|| spout_and_bolt(10, record));
    cluster.run_until_metric("numbers.acked", 10);
    cluster.run_until_metric("each.received", 10);
    for task in &mut cluster.tasks {
        assert!(task.process.is_running());
        task.process.close_input();
        assert_eq!(task.process.exit_code(), Some(0));
    }
}

#[test]
fn a_panic_is_logged_and_reported_and_ends_the_child_without_an_ack() {
    let mut cluster = Cluster::run(|| spout_and_bolt(1, |_| panic!("test panic")));
    cluster.run_until(|cluster| cluster.errors.iter().any(|error| error == "stage `each` panicked: test panic"));
    assert!(cluster.logs.iter().any(|line| line.contains("panicked at tests/cluster/protocol.rs")));
    assert_eq!(cluster.tasks[1].process.exit_code(), Some(1));
    cluster.run_until_metric("numbers.acked", 0);
}

#[test]
fn child_reports_topology_mismatch() {
    let mut cluster = Cluster::run(|| {
        let topology = Topology::new("test");
        let numbers = topology.spout("numbers", spout::iter(0..1)).portable();
        numbers.tasks(if is_child() { 3 } else { 1 }).sink("end", sink::discard());
        Ok(topology)
    });
    cluster.run_until(|cluster| cluster.errors.len() == 2);
    assert!(cluster.errors.iter().all(|error| error.contains("Storm::args") && error.contains("end ×3")));
    assert!(cluster.tasks.iter_mut().all(|task| task.process.exit_code() == Some(1)));
}

#[test]
fn malformed_input_is_reported_without_a_panic() {
    let mut cluster = Cluster::run(|| spout_and_bolt(0, record));
    let bad: [(&[u8], &str); 4] = [
        (b"{not json\nend\n", "key must be a string"),
        (b"{\"id\":\"1\",\"stream\":\"other\"}\nend\n", "`other` is not an input stream of this piece"),
        (b"{\"id\":\"1\",\"stream\":\"each-0\",\"bytes\":3}\nend\nabc", "cannot be read"),
        (b"{\"id\":\"1\",\"stream\":\"each-0\",\"bytes\":9999999999999}\nend\n", "over the limit of 64 MiB"),
    ];
    for (input, expected) in bad {
        let bolt = &mut cluster.tasks[1].process;
        bolt.send_raw(input);
        let error = bolt.receive_command(&["error"]);
        assert!(error["msg"].as_str().unwrap().contains(expected), "{error}");
        assert_eq!(bolt.exit_code(), Some(1));
        cluster.restart(1);
    }
}
