//! The capacity of a `Journaled` spout.

use std::sync::mpsc;

use spoutline::kit::{AppendOutcome, JournalHandle, Journaled, PushSource, RecordBatch};
use spoutline::{Context, Error, Outcome, Topology, sink};

use crate::setup::Setup;

/// Appends three batches of `item_count` items from `open`, when nothing leaves the queue yet.
struct BatchSource {
    item_count: usize,
    outcomes: mpsc::Sender<(u8, AppendOutcome)>,
}

impl PushSource for BatchSource {
    type Item = u8;

    fn open(&mut self, _: &mut Context, journal: JournalHandle<u8>) -> Outcome {
        for number in 0..3 {
            let (mut batch, sender) = (RecordBatch::default(), self.outcomes.clone());
            batch.bytes.push(number);
            batch.items.resize(self.item_count, number);
            batch.end_record(None);
            journal.append_batch(batch, move |outcomes| sender.send((number, outcomes[0])).unwrap());
        }
        Ok(())
    }
}

/// Returns the outcome of each batch, and the emitted items.
fn run_job(capacity: usize, item_count: usize) -> Result<(Vec<AppendOutcome>, Vec<u8>), Error> {
    let (setup, topology) = (Setup::create_durable(), Topology::new("test"));
    let ((outcomes, receiver), (items, collect)) = (mpsc::channel(), sink::collect());
    let spout = Journaled::new(BatchSource { item_count, outcomes }, |record| Ok(record[0])).capacity(capacity);
    topology.spout("in", spout).sink("out", collect);
    topology.start(setup.create_config())?.join()?;
    let mut outcomes = Vec::from_iter(receiver.try_iter());
    outcomes.sort_by_key(|&(number, _)| number);
    Ok((outcomes.into_iter().map(|(_, outcome)| outcome).collect(), items.take()))
}

#[test]
fn batch_is_refused_at_capacity() {
    use AppendOutcome::{Refused, Written};

    assert_eq!(run_job(3, 2).unwrap(), (vec![Written, Written, Refused], vec![0, 0, 1, 1]));
    assert_eq!(run_job(1, 0).unwrap(), (vec![Written, Refused, Refused], vec![]));
}

#[test]
fn capacity_of_zero_fails_the_start() {
    let error = run_job(0, 1).unwrap_err().to_string();
    assert!(error.contains("`capacity` is 0; it must be at least 1"), "{error}");
}
