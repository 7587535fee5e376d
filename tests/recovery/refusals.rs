//! A directory that does not fit the job refuses the start, and is left unchanged.

use std::fs;

use spoutline::state::Restored;
use spoutline::{Bolt, Outcome, Output, Topology, sink, spout};
use tempfile::{TempDir, tempdir};

use crate::support::*;

fn create_counting_topology(end: u64) -> (Topology, CountingBolt) {
    let topology = Topology::new("counting");
    let counter = CountingBolt::attach(topology.spout("numbers", spout::iter(0..end).resumable(true)), 2);
    (topology, counter)
}

fn create_topology_with_sink(name: &str, last: impl Bolt<u64, Out = ()>) -> Topology {
    let topology = Topology::new("changed");
    topology.spout("numbers", spout::iter(0..10)).sink(name, last);
    topology
}

fn create_used_directory() -> TempDir {
    let directory = tempdir().unwrap();
    create_counting_topology(10).0.start(create_config(&directory)).unwrap().join().unwrap();
    directory
}

#[test]
fn damage_to_any_byte_of_the_checkpoint_is_found() {
    let directory = create_used_directory();
    let path = directory.path().join("checkpoint");
    let original = fs::read(&path).unwrap();
    for offset in 0..original.len() {
        let mut flipped = original.clone();
        flipped[offset] ^= 1 << (offset % 8);
        for damaged in [&flipped, &original[..offset]] {
            fs::write(&path, damaged).unwrap();
            assert_refused(create_counting_topology(10).0, &directory, "checkpoint is damaged");
        }
    }
    fs::write(&path, [&original[..], &[0]].concat()).unwrap();
    assert_refused(create_counting_topology(10).0, &directory, "past its end");
}

#[test]
fn a_newer_or_unknown_format_is_refused() {
    let directory = create_used_directory();
    let path = directory.path().join("format");
    fs::write(&path, "spoutline state format 99\n").unwrap();
    assert_refused(create_counting_topology(10).0, &directory, "has format 99, which is newer");
    fs::write(&path, "").unwrap();
    assert_refused(create_counting_topology(10).0, &directory, "it names no version");
    fs::remove_file(&path).unwrap();
    assert_refused(create_counting_topology(10).0, &directory, "format is damaged: it is missing");
}

#[test]
fn a_second_job_is_refused_until_the_first_has_ended() {
    let (directory, (input, spout), topology) = (tempdir().unwrap(), spout::input(1), Topology::new("first"));
    CountingBolt::attach(topology.spout("numbers", spout), 1);
    let job = topology.start(create_config(&directory)).unwrap();
    assert_refused(create_counting_topology(10).0, &directory, "is in use by another job or process");
    let _outlives_the_job = job.handle();
    drop(input);
    job.join().unwrap();
    create_counting_topology(10).0.start(create_config(&directory)).unwrap().join().unwrap();
}

#[test]
fn state_that_no_stage_restores_is_refused_until_it_is_discarded() {
    let directory = create_used_directory();
    assert_refused(
        create_topology_with_sink("renamed", CountingBolt::default()),
        &directory,
        "stage `tally`, which this topology lacks",
    );
    assert_refused(
        create_topology_with_sink("tally", sink::discard()),
        &directory,
        "`counts` that it no longer restores",
    );

    let (topology, counter) = create_counting_topology(12);
    topology.start(create_config(&directory).discard_state("tally")).unwrap().join().unwrap();
    assert_eq!(counter.get_counts(), count_once_each(10..12));
}

#[test]
fn a_key_whose_hash_has_changed_is_refused() {
    #[derive(serde::Serialize, serde::Deserialize)]
    struct Key(u64);
    impl std::hash::Hash for Key {
        fn hash<H: std::hash::Hasher>(&self, state: &mut H) {
            (self.0, "salt").hash(state);
        }
    }
    struct Rekeyed;
    impl Bolt<u64> for Rekeyed {
        type Out = ();
        fn execute(&mut self, _: u64, _: &mut Output<()>) -> Outcome {
            Ok(())
        }
        fn restore(&mut self, state: &Restored) -> Outcome {
            state.keyed::<Key, u64>("counts").map(drop)
        }
    }
    assert_refused(
        create_topology_with_sink("tally", Rekeyed),
        create_used_directory(),
        "a key no longer has the hash that it had",
    );
}

#[test]
fn a_position_that_does_not_fit_the_iterator_is_refused() {
    let directory = create_used_directory();
    assert_refused(
        create_counting_topology(9).0,
        &directory,
        "it had emitted 10 items, and its iterator now has fewer",
    );
    let topology = Topology::new("split");
    CountingBolt::attach(topology.spouts("numbers", [0..10, 10..20].map(spout::iter)), 1);
    assert_refused(topology, &directory, "it had 1 task(s) and now has 2");
}

#[test]
fn a_path_that_cannot_be_a_directory_is_named() {
    let directory = create_used_directory();
    let error = create_counting_topology(1).0.start(create_config(directory.path().join("format"))).unwrap_err();
    assert!(error.to_string().starts_with("cannot make the state directory /"), "{error}");
}
