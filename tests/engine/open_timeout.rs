//! A timeout that a spout sets in `open` also applies through `reliable`.

use std::time::Duration;

use spoutline::{Context, Emitter, Next, Outcome, Spout, Topology, Tracking};

use crate::support::{create_bolt, run};

struct Leased(Option<Duration>);

impl Spout for Leased {
    type Item = u32;

    fn tracking(&self) -> Option<Tracking> {
        Some(Tracking { timeout: self.0, ..Tracking::default() })
    }

    fn open(&mut self, _: &mut Context) -> Outcome {
        self.0 = Some(Duration::from_millis(10));
        Ok(())
    }

    fn next(&mut self, out: &mut Emitter<u32>) -> Outcome<Next> {
        out.emit(1);
        Ok(Next::Done)
    }
}

#[test]
fn reliable_uses_the_timeout_set_in_open() {
    let mut held_tuples = Vec::new();
    let keep = create_bolt(move |_: u32, out| {
        held_tuples.push(out.hold());
        Ok(())
    });
    let topology = Topology::new("lease");
    let spout = Leased(Some(Duration::from_secs(5))).reliable().retries(0);
    topology.spout("leased", spout).sink("keep", keep);
    let error = run(topology).unwrap_err().to_string();
    assert!(error.contains("not acked within 10ms"), "{error}");
}
