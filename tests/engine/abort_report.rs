//! The unprocessed tuples that an abort's error reports.

use spoutline::{Spout, Topology, sink, spout};

use crate::support::{start, wait_for};

#[test]
fn delivered_dead_letter_is_not_reported_as_unprocessed() {
    let (input, spout) = spout::input(8);
    let topology = Topology::new("dead");
    let (items, dead) = topology.spout_with_dead_letters("in", spout.reliable().retries(1));
    items.sink("refuse", sink::try_for_each(|_: u32| Err("no")));
    dead.sink("dead", sink::discard());
    let job = start(topology);
    input.send(1).unwrap();
    wait_for(|| job.report().stages[0].acked == 1);
    assert_eq!(job.abort().unwrap_err().to_string(), "the job was aborted; no unprocessed tuples");
}
