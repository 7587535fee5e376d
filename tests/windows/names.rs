//! A checkpoint identifies state by the operator's name, wherever in the chain `named` is called.

use std::time::Duration;

use spoutline::{Config, Topology, sink, spout};

#[test]
fn a_window_named_afterwards_keeps_its_state_when_another_is_added_before_it() {
    let directory = tempfile::tempdir().unwrap();
    let (results, collect) = sink::collect();
    let add = |topology: &Topology, name: &'static str| {
        let (input, spout) = spout::input::<i64>(8);
        topology
            .spout(&format!("{name} source"), spout)
            .event_time(|at| *at)
            .tumbling(Duration::from_secs(3_600))
            .count()
            .named(name)
            .map(move |result| (name, result.value))
            .sink(&format!("{name} sink"), collect.clone());
        input
    };
    let start = |topology: Topology| topology.start(Config::default().state_dir(directory.path())).unwrap();

    let topology = Topology::new("names");
    let input = add(&topology, "totals");
    let job = start(topology);
    input.send_with_receipt(5).unwrap().wait().unwrap();
    job.drain(Duration::from_secs(30)).unwrap();

    let topology = Topology::new("names");
    drop([add(&topology, "others"), add(&topology, "totals")]);
    let report = start(topology).join().unwrap();
    assert_eq!(results.take(), [("totals", 1)]);
    assert!(report.stage("totals-in").is_some());
}
