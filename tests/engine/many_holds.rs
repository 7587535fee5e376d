//! Holding and anchoring take linear time. At these sizes, quadratic time would exceed the test timeout.

use spoutline::{Bolt, Held, Outcome, Output, Topology, sink};

use crate::support::{numbers, run};

/// Holds `remaining` tuples, and then emits `outputs` tuples that are anchored to them all.
struct HoldingBolt {
    remaining: u64,
    outputs: u64,
    held: Option<Held>,
}

impl Bolt<u64> for HoldingBolt {
    type Out = u64;

    fn execute(&mut self, _: u64, out: &mut Output<u64>) -> Outcome {
        let mut all = self.held.take().unwrap_or_else(|| out.hold());
        all.merge(out.hold());
        self.remaining -= 1;
        if self.remaining > 0 {
            self.held = Some(all);
        } else {
            (0..self.outputs).for_each(|n| out.emit_anchored(&all, n));
            all.ack();
        }
        Ok(())
    }
}

fn run_holding_job(tuples: u64, parts: u64, outputs: u64) {
    let (outcomes, mut spout) = numbers(tuples);
    spout.tracking.timeout = None;
    let topology = Topology::new("gather");
    topology
        .spout("numbers", spout)
        .flat_map(move |_| 0..parts)
        .bolt("gather", HoldingBolt { remaining: tuples * parts, outputs, held: None })
        .sink("discard", sink::discard());
    let report = run(topology).unwrap();
    assert_eq!(report.stage("discard").unwrap().received, outputs);
    assert_eq!(outcomes.lock().acked.len() as u64, tuples);
}

#[test]
fn a_million_parts_of_one_tuple_can_be_held() {
    run_holding_job(1, 1_000_000, 0);
}

#[test]
fn thousands_of_outputs_can_be_anchored_to_thousands_of_inputs() {
    run_holding_job(4_000, 1, 4_000);
}
