//! What `spout::iter` and `spout::rate` do at a restart.

use std::ops::Range;

use spoutline::state::Snapshot;
use spoutline::{Emitter, Error, ErrorKind, Next, Outcome, Spout, Topology, sink, spout};
use tempfile::{TempDir, tempdir};

use crate::support::*;

type Run = fn(Range<u32>, Option<bool>, &TempDir) -> Result<Vec<u32>, Error>;

macro_rules! run_with {
    ($items:ident => $spout:expr) => {
        |$items, resumable, directory| match resumable {
            Some(resumable) => run_to_end($spout.resumable(resumable), create_config(directory)),
            None => run_to_end($spout, create_config(directory)),
        }
    };
}

/// Each spout, over iterators with and without an exact `size_hint`.
const RUNS: [Run; 4] = [
    run_with!(items => spout::iter(items)),
    run_with!(items => spout::iter(hide_length(items))),
    run_with!(items => spout::rate(1e9, items)),
    run_with!(items => spout::rate(1e9, hide_length(items))),
];

fn hide_length(mut items: Range<u32>) -> impl Iterator<Item = u32> {
    std::iter::from_fn(move || items.next())
}

#[test]
fn a_finished_iterator_of_the_same_length_emits_nothing() {
    for run in RUNS {
        let directory = tempdir().unwrap();
        let counts = [(); 3].map(|()| run(0..1_000, None, &directory).unwrap().len());
        assert_eq!(counts, [1_000, 0, 0]);
    }
}

#[test]
fn a_finished_iterator_of_another_length_refuses_the_start() {
    for run in RUNS {
        let directory = tempdir().unwrap();
        run(0..1_000, None, &directory).unwrap();
        // A run that emits nothing must keep the end marker.
        run(0..1_000, None, &directory).unwrap();
        for (items, advice) in [(5_000..6_200, "`.resumable(true)`"), (5_000..5_200, "now has fewer")] {
            let error = run(items, None, &directory).unwrap_err();
            let message = error.to_string();
            assert_eq!(error.kind(), ErrorKind::State, "{message}");
            assert!([advice, "1000 items", "discard_state"].iter().all(|part| message.contains(part)), "{message}");
        }
        let config = create_config(&directory).discard_state("in");
        assert_eq!(run_to_end(spout::iter(5_000..6_200), config).unwrap().len(), 1_200);
    }
}

#[test]
fn an_explicitly_resumable_iterator_may_grow() {
    for run in RUNS {
        let directory = tempdir().unwrap();
        run(0..10, None, &directory).unwrap();
        assert_eq!(run(0..12, Some(true), &directory).unwrap(), [10, 11]);
        assert_eq!(run(0..13, Some(true), &directory).unwrap(), [12]);
    }
}

#[test]
fn an_iterator_that_is_not_resumable_starts_at_its_first_item() {
    for run in RUNS {
        let directory = tempdir().unwrap();
        run(0..10, Some(false), &directory).unwrap();
        assert_eq!(run(0..3, Some(false), &directory).unwrap(), [0, 1, 2]);
    }
}

#[test]
fn an_iterator_that_was_drained_before_its_end_resumes() {
    let (directory, topology, (output, collect)) = (tempdir().unwrap(), Topology::new("test"), sink::collect());
    topology.spout("in", spout::rate(0.001, 0..4u32)).sink("out", collect);
    let job = topology.start(create_config(&directory)).unwrap();
    assert_eq!(output.recv_timeout(TIMEOUT), Some(0));
    job.drain(TIMEOUT).unwrap();
    assert_eq!(run_to_end(spout::iter(0..4u32), create_config(&directory)).unwrap(), [1, 2, 3]);
}

#[test]
fn a_position_without_an_end_marker_resumes() {
    /// Saves the sections of format 1.
    struct FormatOnePosition;

    impl Spout for FormatOnePosition {
        type Item = u32;

        fn next(&mut self, _: &mut Emitter<u32>) -> Outcome<Next> {
            Ok(Next::Done)
        }

        fn save(&mut self, state: &mut Snapshot) -> Outcome {
            state.put("position", &5u64)?;
            [4u64, 1].iter().try_for_each(|index| state.put("unfinished", index))
        }
    }

    for run in RUNS {
        let directory = tempdir().unwrap();
        run_to_end(FormatOnePosition, create_config(&directory)).unwrap();
        assert_eq!(run(0..7, None, &directory).unwrap(), [1, 4, 5, 6]);
    }
}

#[test]
fn a_dead_letter_is_redelivered_by_its_position_in_the_next_run() {
    fn run_job(spout: impl Spout<Item = u32>, is_fixed: bool, directory: &TempDir) -> Vec<u32> {
        let (topology, (output, collect)) = (Topology::new("test"), sink::collect());
        let check =
            move |item| if is_fixed || item % 4 != 1 { Ok(item) } else { Err(spoutline::permanent("bad item")) };
        topology.spout("in", spout.reliable()).try_map(check).named("check").sink("out", collect);
        assert!(topology.redeliver(spoutline::dead_letter::read(directory.path()).unwrap()).is_empty());
        topology.start(create_config(directory)).unwrap().join().unwrap();
        let mut items = output.take();
        items.sort_unstable();
        items
    }

    let runs: [fn(bool, &TempDir) -> Vec<u32>; 3] = [
        |is_fixed, directory| run_job(spout::iter(100..107), is_fixed, directory),
        |is_fixed, directory| run_job(spout::iter(100..107).blocking().resumable(true), is_fixed, directory),
        |is_fixed, directory| run_job(spout::rate(1e9, 100..107), is_fixed, directory),
    ];
    for run in runs {
        let directory = tempdir().unwrap();
        assert_eq!(run(false, &directory), [100, 102, 103, 104, 106]);
        assert_eq!(run(true, &directory), [101, 105]);
        assert_eq!(run(true, &directory), [0; 0], "a record is redelivered once");
    }
}

#[test]
fn only_a_paced_or_a_blocking_one_shot_iterator_is_live() {
    let create_spout = || spout::iter(0..1);
    let spouts = [create_spout(), create_spout().resumable(false), create_spout().blocking().resumable(true)];
    assert_eq!(spouts.map(|spout| spout.is_live()), [false; 3]);
    assert!(create_spout().blocking().is_live() && spout::rate(1.0, 0..1).is_live());
}
