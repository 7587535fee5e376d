//! A bolt may suspend in any `flush`, including its final one.

use spoutline::{Bolt, Outcome, Output, Topology, sink, spout};

use crate::support::run;

/// Simulates a bolt whose responses come from another thread, and all arrive between `finish` and `ready`.
#[derive(Default)]
struct AsyncResponder {
    finished: bool,
    requests: Vec<u32>,
    responses: Vec<u32>,
}

impl Bolt<u32> for AsyncResponder {
    type Out = u32;

    fn execute(&mut self, n: u32, _: &mut Output<u32>) -> Outcome {
        self.requests.push(n);
        Ok(())
    }

    fn finish(&mut self, _: &mut Output<u32>) -> Outcome {
        self.finished = true;
        Ok(())
    }

    fn ready(&mut self) -> bool {
        if self.finished {
            self.responses.append(&mut self.requests);
        }
        true
    }

    fn flush(&mut self, out: &mut Output<u32>) -> Outcome {
        while !out.is_full()
            && let Some(response) = self.responses.pop()
        {
            out.emit(response);
        }
        if !self.responses.is_empty() {
            out.suspend();
        }
        Ok(())
    }

    fn resume(&mut self, out: &mut Output<u32>) -> Outcome {
        self.flush(out)
    }
}

#[test]
fn a_bolt_that_suspends_in_its_last_flush_is_resumed() {
    let (responses, collect) = sink::collect();
    let topology = Topology::new("late");
    let numbers = topology.spout("numbers", spout::iter(0..1_000));
    numbers.bolt("ask", AsyncResponder::default()).sink("collect", collect);
    run(topology).unwrap();
    assert_eq!(responses.take().len(), 1_000);
}
