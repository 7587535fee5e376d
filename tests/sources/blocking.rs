//! A spout that is blocked in `next` stops neither checkpoints nor a drain.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use crossbeam_channel::{Receiver, Sender, unbounded};
use parking_lot::Mutex;
use spoutline::state::{Restored, Snapshot};
use spoutline::{Context, Emitter, Failure, Job, Next, Outcome, Spout, Topology, Tracking, sink, spout};
use tempfile::{TempDir, tempdir};

use crate::support::*;

/// The calls that a [`Reader`] has received.
#[derive(Default)]
struct CallLog {
    acked: Vec<u64>,
    failed: Vec<u64>,
    /// For each call of `committed`, the position in the last `save`.
    committed_positions: Vec<u64>,
    restored: Option<(u64, Vec<u64>)>,
    is_closed: bool,
}

/// Emits what it receives, and blocks while there is nothing. It re-emits a failed item after its next receive.
struct Reader {
    receiver: Receiver<u64>,
    is_tracked: bool,
    saves_position: bool,
    position: u64,
    saved_position: u64,
    emitted: Vec<u64>,
    to_repeat: VecDeque<u64>,
    log: Arc<Mutex<CallLog>>,
}

const PANICS: u64 = u64::MAX;
const FAILS: u64 = u64::MAX - 1;

fn create_reader(is_tracked: bool, saves_position: bool) -> (Sender<u64>, Reader, Arc<Mutex<CallLog>>) {
    let ((sender, receiver), log) = (unbounded(), Arc::<Mutex<CallLog>>::default());
    let (position, saved_position, emitted, to_repeat) = Default::default();
    let reader =
        Reader { receiver, is_tracked, saves_position, position, saved_position, emitted, to_repeat, log: log.clone() };
    (sender, reader, log)
}

impl Spout for Reader {
    type Item = u64;

    fn is_blocking(&self) -> bool {
        true
    }

    fn tracking(&self) -> Option<Tracking> {
        self.is_tracked.then(Tracking::default)
    }

    fn next(&mut self, out: &mut Emitter<u64>) -> Outcome<Next> {
        let item = match self.receiver.recv() {
            Err(_) => return Ok(Next::Done),
            Ok(PANICS) => panic!("the reader panicked"),
            Ok(FAILS) => return Err("the reader failed".into()),
            Ok(item) => item,
        };
        self.position += 1;
        for item in self.to_repeat.drain(..).chain([item]) {
            assert_eq!(out.emit(item), self.emitted.len() as u64);
            self.emitted.push(item);
        }
        Ok(Next::More)
    }

    fn ack(&mut self, ids: Range<u64>) {
        self.log.lock().acked.extend(ids);
    }

    fn fail(&mut self, id: u64, _: Failure) -> Result<(), Failure> {
        self.to_repeat.push_back(self.emitted[id as usize]);
        self.log.lock().failed.push(id);
        Ok(())
    }

    fn save(&mut self, state: &mut Snapshot) -> Outcome {
        self.saved_position = self.position;
        if self.saves_position { state.put("position", &(self.position, &self.to_repeat)) } else { Ok(()) }
    }

    fn committed(&mut self) {
        self.log.lock().committed_positions.push(self.saved_position);
    }

    fn restore(&mut self, state: &Restored) -> Outcome {
        self.log.lock().restored = state.own("position")?.pop();
        Ok(())
    }

    fn close(&mut self, _: &Context) -> Outcome {
        self.log.lock().is_closed = true;
        Ok(())
    }
}

/// A job in which `spout` and an input handle feed a running count.
struct Fixture {
    job: Job,
    input: spout::InputHandle<u64>,
    /// Each item with the count that includes it.
    rows: Arc<Mutex<Vec<(u64, u64)>>>,
}

impl Fixture {
    fn start(spout: impl Spout<Item = u64>, directory: &TempDir) -> Self {
        Self::start_with_check(spout, directory, |_| Ok(()))
    }

    fn start_with_check(
        spout: impl Spout<Item = u64>,
        directory: &TempDir,
        check: impl Fn(u64) -> Outcome + Clone + Send + 'static,
    ) -> Self {
        let (topology, (input, input_spout), rows) = (Topology::new("test"), spout::input(8), Arc::default());
        let checked = topology.spout("in", spout).try_map(move |item| check(item).map(|()| item));
        let items = checked.merge(topology.spout("input", input_spout));
        let counts = items.key_by(|_| 0u8).named("count").map_with_state(Duration::MAX, |count: &mut u64, item| {
            *count += 1;
            (item, *count)
        });
        let collected: Arc<Mutex<Vec<_>>> = Arc::clone(&rows);
        counts.sink("out", sink::for_each(move |row| collected.lock().push(row)));
        Self { job: topology.start(create_config(directory)).unwrap(), input, rows }
    }

    fn wait_for_rows(&self, row_count: usize) {
        wait_until("the rows", || self.rows.lock().len() >= row_count);
    }

    /// Adds 1 to the count, and waits for a checkpoint that includes it.
    fn wait_for_checkpoint(&self) {
        let receipt = self.input.send_with_receipt(0).unwrap();
        let waiter = std::thread::spawn(move || receipt.wait());
        wait_until("a checkpoint", || waiter.is_finished());
        waiter.join().unwrap().unwrap();
    }
}

#[test]
fn an_idle_pipe_stops_neither_checkpoints_nor_a_drain() {
    let (directory, (sender, receiver)) = (tempdir().unwrap(), unbounded());
    let fixture = Fixture::start(spout::iter(receiver).blocking(), &directory);
    fixture.wait_for_checkpoint();
    (0..5_000).for_each(|item| sender.send(item).unwrap());
    fixture.wait_for_rows(5_001);
    fixture.wait_for_checkpoint();
    assert!(fixture.rows.lock()[1..5_001].iter().map(|&(item, _)| item).eq(0..5_000));
    fixture.job.drain(TIMEOUT).unwrap();

    // The blocked thread does not keep the state directory locked.
    let fixture = Fixture::start(spout::iter([7]).blocking(), &directory);
    fixture.wait_for_rows(1);
    assert_eq!(*fixture.rows.lock(), [(7, 5_003)]);
}

#[test]
fn a_blocked_spout_is_checkpointed_and_closed_once_its_call_returns() {
    for (is_tracked, saves_position) in [(false, false), (false, true), (true, false), (true, true)] {
        let (directory, (sender, reader, log)) = (tempdir().unwrap(), create_reader(is_tracked, saves_position));
        let fixture = Fixture::start(reader, &directory);
        (0..3).for_each(|item| sender.send(item).unwrap());
        fixture.wait_for_rows(3);
        fixture.wait_for_checkpoint();
        fixture.job.drain(TIMEOUT).unwrap();
        drop(sender);
        wait_until("the close", || log.lock().is_closed);
        log.lock().acked.sort_unstable();
        assert_eq!(log.lock().acked, if is_tracked { vec![0, 1, 2] } else { vec![] });

        let (_, reader, log) = create_reader(is_tracked, saves_position);
        let _fixture = Fixture::start(reader, &directory);
        assert_eq!(log.lock().restored, saves_position.then_some((3, vec![])));
    }
}

#[test]
fn the_stored_position_matches_the_state_after_an_abort_under_load() {
    let directory = tempdir().unwrap();
    for _ in 0..5 {
        let fixture = Fixture::start(spout::iter(1..).blocking().resumable(true), &directory);
        wait_until("checkpoints", || get_metric(&fixture.job.report(), "checkpoints") >= 2.0);
        fixture.wait_for_rows(1);
        fixture.job.abort().unwrap_err();
        assert!(fixture.rows.lock().iter().all(|(item, count)| item == count));
    }
}

#[test]
fn a_busy_spout_is_notified_of_commits_and_only_of_positions_on_disk() {
    let (directory, (_, mut reader, log)) = (tempdir().unwrap(), create_reader(false, true));
    let (sender, receiver) = crossbeam_channel::bounded(1_000);
    reader.receiver = receiver;
    let producer = std::thread::spawn(move || (0..).try_for_each(|item| sender.send(item)));
    let fixture = Fixture::start(reader, &directory);
    wait_until("two commits", || log.lock().committed_positions.iter().filter(|&&position| position > 0).count() >= 2);
    fixture.job.abort().unwrap_err();
    producer.join().unwrap().unwrap_err();

    let (_, reader, next_log) = create_reader(false, true);
    let _fixture = Fixture::start(reader, &directory);
    let restored_position = next_log.lock().restored.as_ref().unwrap().0;
    assert!(log.lock().committed_positions.iter().all(|&position| position <= restored_position));
}

#[test]
fn a_reliable_pipe_is_retried_and_dead_lettered_while_it_is_idle() {
    let (directory, (sender, receiver), has_failed) =
        (tempdir().unwrap(), unbounded(), Arc::new(AtomicBool::new(false)));
    let spout = spout::iter(receiver).blocking().reliable().retries(2);
    let fixture = Fixture::start_with_check(spout, &directory, move |item| match item {
        1 if !has_failed.swap(true, SeqCst) => Err("once".into()),
        2 => Err("always".into()),
        _ => Ok(()),
    });
    (0..3).for_each(|item| sender.send(item).unwrap());
    fixture.wait_for_rows(2);
    wait_until("the dead letter", || spoutline::dead_letter::read(directory.path()).is_ok_and(|all| all.len() == 1));
    fixture.wait_for_checkpoint();
    fixture.job.drain(TIMEOUT).unwrap();
    assert_eq!(*fixture.rows.lock(), [(0, 1), (1, 2), (0, 3)]);
}

#[test]
fn no_checkpoint_passes_a_failure_that_the_spout_has_not_saved() {
    let (directory, (sender, reader, log)) = (tempdir().unwrap(), create_reader(true, true));
    let fixture =
        Fixture::start_with_check(reader, &directory, |item| if item == 1 { Err("no".into()) } else { Ok(()) });
    (0..2).for_each(|item| sender.send(item).unwrap());
    wait_until("the failure", || fixture.job.report().stage("in").unwrap().failed == 1);
    // Requests checkpoints while the reader may be blocked.
    for row_count in 2..20 {
        fixture.input.send_with_receipt(0).map(drop).unwrap();
        fixture.wait_for_rows(row_count);
    }
    drop(fixture.job.drain(Duration::from_secs(2)));
    drop(sender);
    wait_until("the failure to be forwarded", || log.lock().failed.contains(&1));

    let (_, reader, log) = create_reader(true, true);
    let _fixture = Fixture::start(reader, &directory);
    let (position, to_repeat) = log.lock().restored.take().unwrap_or_default();
    assert!(position < 2 || to_repeat == [1], "position {position}, with {to_repeat:?} to repeat");
}

#[test]
fn a_failure_is_forwarded_between_calls_and_checkpoints_resume() {
    for saves_position in [false, true] {
        let (directory, (sender, reader, log)) = (tempdir().unwrap(), create_reader(true, saves_position));
        let has_failed = Arc::new(AtomicBool::new(false));
        let fail_once = move |_| if has_failed.swap(true, SeqCst) { Ok(()) } else { Err("once".into()) };
        let fixture = Fixture::start_with_check(reader, &directory, fail_once);
        sender.send(7).unwrap();
        wait_until("the failure", || fixture.job.report().stage("in").unwrap().failed == 1);
        wait_until("the repeat", || {
            sender.send(1).unwrap();
            fixture.rows.lock().iter().any(|&(item, _)| item == 7)
        });
        fixture.wait_for_checkpoint();
        drop(sender);
        fixture.job.drain(TIMEOUT).unwrap();
        assert_eq!(log.lock().failed, [0]);
    }
}

#[test]
fn an_error_or_a_panic_in_the_spout_stops_the_job() {
    for (item, expected) in [(FAILS, "the reader failed"), (PANICS, "the reader panicked")] {
        let (directory, (sender, reader, log)) = (tempdir().unwrap(), create_reader(false, true));
        let fixture = Fixture::start(reader, &directory);
        sender.send(item).unwrap();
        let error = fixture.job.join().unwrap_err().to_string();
        assert!(error.contains(expected) && error.contains("`in`"), "{error}");
        assert_eq!(log.lock().is_closed, item == FAILS);
    }
}

#[test]
fn a_blocking_spout_that_ends_gets_its_acks_and_commit_before_join_returns() {
    let (directory, (sender, reader, log)) = (tempdir().unwrap(), create_reader(true, true));
    (0..100).for_each(|item| sender.send(item).unwrap());
    drop(sender);
    assert_eq!(run_to_end(reader, create_config(&directory)).unwrap(), Vec::from_iter(0..100));
    let log = log.lock();
    assert_eq!((log.acked.len(), log.committed_positions.last(), log.is_closed), (100, Some(&100), true));
}
