//! A hold in `flush` covers only that turn's tuples, not other tuples of the same spout batch.

use spoutline::{Bolt, Outcome, Output, Topology, sink};

use crate::support::{numbers, run};

/// Fails every turn's input, either directly or through an output anchored to it.
struct FailingFlush {
    anchored: bool,
    has_input: bool,
}

impl Bolt<u64> for FailingFlush {
    type Out = ();

    fn execute(&mut self, _: u64, _: &mut Output<()>) -> Outcome {
        self.has_input = true;
        Ok(())
    }

    fn flush(&mut self, out: &mut Output<()>) -> Outcome {
        if std::mem::take(&mut self.has_input) {
            let held = out.hold();
            if self.anchored {
                out.emit_anchored(&held, ());
                held.ack();
            } else {
                held.fail("the upload failed");
            }
        }
        Ok(())
    }
}

#[test]
fn failed_turn_does_not_fail_filtered_tuples() {
    for anchored in [false, true] {
        let (outcomes, spout) = numbers(1_000);
        let topology = Topology::new("spared");
        topology
            .spout("numbers", spout)
            .filter(|n| n % 3 != 0)
            .bolt("upload", FailingFlush { anchored, has_input: false })
            .sink("confirm", sink::try_for_each(|()| Err("refused")));
        run(topology).unwrap();
        let outcomes = outcomes.lock();
        outcomes.assert_one_outcome_per_tuple();
        assert_eq!(outcomes.failed_ids(), (0..1_000).filter(|n| n % 3 != 0).collect::<Vec<_>>());
    }
}
