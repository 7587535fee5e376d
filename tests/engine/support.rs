use std::ops::Range;
use std::sync::Arc;

use parking_lot::Mutex;
use spoutline::{Bolt, Config, Emitter, Error, Failure, Job, Next, Outcome, Output, Report, Spout, Topology, Tracking};

pub use crate::wait::{TEST_TIMEOUT, wait_for};

pub fn start(topology: Topology) -> Job {
    topology.start(Config::default()).unwrap()
}

/// Joins `job`, and fails the test if that exceeds the test timeout.
#[track_caller]
pub fn join(job: Job) -> Result<Report, Error> {
    let handle = job.handle();
    wait_for(|| handle.is_finished());
    job.join()
}

#[track_caller]
pub fn run(topology: Topology) -> Result<Report, Error> {
    join(start(topology))
}

pub fn sorted<T: Ord>(mut items: Vec<T>) -> Vec<T> {
    items.sort();
    items
}

/// A bolt whose `execute` calls a closure with the input and the output.
#[derive(Clone)]
pub struct ClosureBolt<F, Out>(F, std::marker::PhantomData<fn() -> Out>);

pub fn create_bolt<In, Out, F: FnMut(In, &mut Output<Out>) -> Outcome>(execute: F) -> ClosureBolt<F, Out> {
    ClosureBolt(execute, std::marker::PhantomData)
}

impl<In, Out: Send + 'static, F: FnMut(In, &mut Output<Out>) -> Outcome + Send + 'static> Bolt<In>
    for ClosureBolt<F, Out>
{
    type Out = Out;

    fn execute(&mut self, input: In, out: &mut Output<Out>) -> Outcome {
        (self.0)(input, out)
    }
}

/// The acks and failures that a [`Numbers`] spout has received.
#[derive(Default)]
pub struct SpoutOutcomes {
    pub emitted: u64,
    pub acked: Vec<u64>,
    pub failed: Vec<(u64, Failure)>,
    pub closed: bool,
}

impl SpoutOutcomes {
    pub fn failed_ids(&self) -> Vec<u64> {
        sorted(self.failed.iter().map(|(id, _)| *id).collect())
    }

    #[track_caller]
    pub fn assert_one_outcome_per_tuple(&self) {
        let all = sorted([self.acked.clone(), self.failed_ids()].concat());
        assert_eq!(all, (0..self.emitted).collect::<Vec<_>>());
    }
}

/// Emits `0..limit`, so that a number is its own id.
pub struct Numbers {
    pub limit: u64,
    pub tracking: Tracking,
    pub outcomes: Arc<Mutex<SpoutOutcomes>>,
    pub on_ack: Box<dyn FnMut(u64) + Send>,
}

pub fn numbers(limit: u64) -> (Arc<Mutex<SpoutOutcomes>>, Numbers) {
    let outcomes = Arc::<Mutex<SpoutOutcomes>>::default();
    (outcomes.clone(), Numbers { limit, tracking: Tracking::default(), outcomes, on_ack: Box::new(drop) })
}

impl Spout for Numbers {
    type Item = u64;

    fn tracking(&self) -> Option<Tracking> {
        Some(self.tracking)
    }

    fn next(&mut self, out: &mut Emitter<u64>) -> Outcome<Next> {
        let emitted = &mut self.outcomes.lock().emitted;
        // Emit more than `room`, which must not violate `max_pending`.
        *emitted = out.emit_all((*emitted..self.limit).take(out.room() + 3)).end;
        Ok(if *emitted == self.limit { Next::Done } else { Next::More })
    }

    fn ack(&mut self, ids: Range<u64>) {
        ids.clone().for_each(&mut self.on_ack);
        self.outcomes.lock().acked.extend(ids);
    }

    fn fail(&mut self, id: u64, failure: Failure) -> Result<(), Failure> {
        self.outcomes.lock().failed.push((id, failure));
        Ok(())
    }

    fn close(&mut self, _: &spoutline::Context) -> Outcome {
        self.outcomes.lock().closed = true;
        Ok(())
    }
}
