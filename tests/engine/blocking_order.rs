//! Without a grouping, each task sends to the task with the same index, even if either stage is blocking.

use spoutline::{Topology, sink, spout};

use crate::support::run;

#[test]
fn keys_stay_with_their_task_into_and_out_of_a_blocking_stage() {
    let (seen, sinks): (Vec<_>, Vec<_>) = (0..2).map(|_| sink::collect()).unzip();
    let topology = Topology::new("keyed");
    let numbers = topology.spout("numbers", spout::iter(0..1_000usize));
    let keyed = numbers.direct(|n, _| n % 2).tasks(2).map(|n| n);
    keyed.tasks(2).blocking().map(|n| n).bolts("collect", sinks).sink("end", sink::discard());
    run(topology).unwrap();
    for (task, seen) in seen.iter().enumerate() {
        assert_eq!(seen.take(), (task..1_000).step_by(2).collect::<Vec<_>>());
    }
}
