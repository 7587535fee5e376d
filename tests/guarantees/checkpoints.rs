//! The checkpoint protocol: ids, hooks, and what a checkpoint must and must not pass.

use std::sync::Arc;

use parking_lot::Mutex;
use spoutline::state::{Restored, Snapshot};
use spoutline::testing::{TestJob, feed};
use spoutline::{Bolt, Context, Held, Outcome, Output, Statefulness, Topology, sink, spout};

use crate::support::*;

fn count_checkpoints(job: &TestJob) -> f64 {
    job.report().metrics.samples().iter().find(|sample| sample.name == "checkpoints").unwrap().value
}

/// A two-phase sink: rows become visible when the checkpoint that they were prepared for completes.
#[derive(Default)]
struct TransactionalSink {
    open_rows: Vec<u64>,
    prepared: Vec<(u64, Vec<u64>)>,
    /// The committed transactions, by checkpoint id.
    database: Arc<Mutex<std::collections::BTreeMap<u64, Vec<u64>>>>,
}

impl Bolt<u64> for TransactionalSink {
    type Out = ();

    fn statefulness(&self) -> Statefulness<()> {
        Statefulness::stateful()
    }

    fn execute(&mut self, row: u64, _: &mut Output<()>) -> Outcome {
        self.open_rows.push(row);
        Ok(())
    }

    fn prepare_checkpoint(&mut self, id: u64, _: &mut Output<()>) -> Outcome {
        assert!(self.database.lock().keys().all(|&committed| committed < id));
        self.prepared.push((id, std::mem::take(&mut self.open_rows)));
        Ok(())
    }

    fn save(&mut self, state: &mut Snapshot) -> Outcome {
        assert_eq!(self.prepared.last().unwrap().0, state.checkpoint_id());
        self.prepared.iter().try_for_each(|transaction| state.put("prepared", transaction))
    }

    fn restore(&mut self, state: &Restored) -> Outcome {
        self.prepared = state.own("prepared")?;
        assert!(self.prepared.iter().all(|&(id, _)| id <= state.checkpoint_id()));
        Ok(())
    }

    fn on_checkpoint_complete(&mut self, id: u64) -> Outcome {
        self.database.lock().extend(self.prepared.extract_if(.., |(prepared_id, _)| *prepared_id <= id));
        Ok(())
    }
}

#[test]
fn two_phase_sink_commits_each_row_once_across_crashes() {
    for seed in 0..10 {
        let (state_dir, database) = (tempfile::tempdir().unwrap(), Arc::<Mutex<_>>::default());
        let mut random = fastrand::Rng::with_seed(seed);
        for is_last_run in [false, false, false, true] {
            let topology = Topology::new("test");
            let sink = TransactionalSink { database: Arc::clone(&database), ..TransactionalSink::default() };
            topology.spout("rows", spout::rate(10.0, 0..100)).sink("database", sink);
            let mut job = start_durable_job(topology, state_dir.path());
            job.advance(if is_last_run { MINUTE } else { millis(1_999) });
            job.suspend(millis(1));
            (0..random.usize(..12)).for_each(|_| _ = job.step());
        }
        assert_eq!(Vec::from_iter(database.lock().values().flatten().copied()), Vec::from_iter(0..100));
    }
}

/// Changes its state only in `tick`, or only in a `flush` that a timer causes.
struct BeatCounter {
    uses_tick: bool,
    count: Arc<Mutex<u64>>,
    next_beat: Option<std::time::Instant>,
}

impl Bolt<u64> for BeatCounter {
    type Out = ();

    fn open(&mut self, cx: &mut Context) -> Outcome {
        self.uses_tick.then(|| cx.tick_every(10 * SECOND));
        Ok(())
    }

    fn execute(&mut self, _: u64, _: &mut Output<()>) -> Outcome {
        Ok(())
    }

    fn tick(&mut self, _: &mut Output<()>) -> Outcome {
        *self.count.lock() += 1;
        Ok(())
    }

    fn flush(&mut self, out: &mut Output<()>) -> Outcome {
        if !self.uses_tick {
            *self.count.lock() += u64::from(self.next_beat.take_if(|beat| *beat <= out.now()).is_some());
            out.wake_at(*self.next_beat.get_or_insert(out.now() + 10 * SECOND));
        }
        Ok(())
    }

    fn save(&mut self, state: &mut Snapshot) -> Outcome {
        state.put("count", &*self.count.lock())
    }

    fn restore(&mut self, state: &Restored) -> Outcome {
        *self.count.lock() = state.own::<u64>("count")?.iter().sum();
        Ok(())
    }
}

#[test]
fn state_that_changes_only_in_tick_or_flush_is_checkpointed() {
    for uses_tick in [true, false] {
        let state_dir = tempfile::tempdir().unwrap();
        for expected in [3, 6] {
            let ((_events, spout), count, topology) = (feed(), Arc::<Mutex<u64>>::default(), Topology::new("test"));
            topology
                .spout("events", spout)
                .sink("beats", BeatCounter { uses_tick, count: count.clone(), next_beat: None });
            let mut job = start_durable_job(topology, state_dir.path());
            job.advance(35 * SECOND);
            assert_eq!((*count.lock(), count_checkpoints(&job)), (expected, 3.0));
        }
    }
}

struct HoldingSink(Arc<Mutex<Vec<Held>>>);

impl Bolt<u64> for HoldingSink {
    type Out = ();

    fn execute(&mut self, _: u64, out: &mut Output<()>) -> Outcome {
        self.0.lock().push(out.hold());
        Ok(())
    }
}

#[test]
fn checkpoints_continue_after_a_finished_bolt_releases_a_long_held_tuple() {
    let (state_dir, held) = (tempfile::tempdir().unwrap(), Arc::<Mutex<Vec<Held>>>::default());
    let topology = Topology::new("test");
    topology.spout("one", spout::iter([1])).sink("upload", HoldingSink(held.clone()));
    topology.spout("endless", spout::rate(10.0, 0..)).sink("discard", sink::discard());
    let mut job = start_durable_job(topology, state_dir.path());
    job.advance(25 * SECOND);
    assert_eq!(count_checkpoints(&job), 0.0);
    held.lock().drain(..).for_each(Held::ack);
    job.advance(10 * SECOND);
    assert!(count_checkpoints(&job) >= 9.0 && job.report().is_healthy());
}

#[test]
fn window_that_closed_at_the_end_of_input_is_revised_by_the_next_run() {
    let (state_dir, store) = (tempfile::tempdir().unwrap(), FlakySink::new());
    for event_count in [100, 50] {
        let ((events, spout), topology) = (spout::input(100), Topology::new("test"));
        count_per_second(topology.spout("events", spout)).sink("store", store.clone());
        let mut job = start_durable_job(topology, state_dir.path());
        (0..event_count).for_each(|n| events.send(START + n).unwrap());
        drop(events);
        job.advance(MINUTE);
        job.drain().unwrap();
    }
    assert_eq!(Vec::from_iter(store.get_stored().iter().map(|row| (row.value, row.revision))), [(100, 0), (150, 1)]);
}

#[test]
fn dedup_remembers_its_keys_after_the_end_of_input() {
    let (state_dir, store) = (tempfile::tempdir().unwrap(), FlakySink::new());
    for ids in [0..3, 1..5] {
        let ((events, spout), topology) = (spout::input(8), Topology::new("test"));
        topology.spout("events", spout).key_by(|id: &u32| *id).dedup(60 * MINUTE).sink("store", store.clone());
        let job = start_durable_job(topology, state_dir.path());
        events.send_batch(ids.collect()).unwrap();
        drop(events);
        job.drain().unwrap();
    }
    assert_eq!(store.get_stored(), [0, 1, 2, 3, 4]);
}
