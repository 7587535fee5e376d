//! Queries of a job that runs on worker threads.

use std::time::Duration;

use spoutline::{Topology, sink, spout};

use crate::support::{Event, Queries, TEST_TIMEOUT, TUMBLING, create_config, create_event};

#[test]
fn each_sender_reads_its_writes_through_a_merge_dedup_and_parallel_stages() {
    let ((input, input_spout), (channel, receiver)) = (spout::input(64), crossbeam_channel::unbounded());
    // A blocking source that never has data must not delay queries.
    let (blocked_sender, blocked_receiver) = std::sync::mpsc::channel();
    let (topology, queries) = (Topology::new("threads"), Queries::default());
    let events = topology
        .spout("input", input_spout)
        .merge(topology.spout("channel", spout::channel(receiver.clone())))
        // Each of two receivers can count an item as queued that the other one takes.
        .merge(topology.spout("competitor", spout::channel(receiver)))
        .merge(topology.spout("blocked", spout::iter(blocked_receiver).blocking()));
    let events = events.key_by(|event: &Event| event.id).tasks(2).dedup(Duration::MAX);
    let (rows, late) = queries.add_windows(queries.add_totals(events, 3), TUMBLING, 2);
    rows.sink("rows", sink::discard());
    late.sink("rejected", sink::discard());
    let job = topology.start(create_config()).unwrap();

    std::thread::scope(|scope| {
        for (first_id, key) in [(0, "a"), (1_000, "b"), (2_000, "c")] {
            let (input, channel, queries) = (&input, &channel, &queries);
            scope.spawn(move || {
                for count in 1..=100 {
                    let event = create_event(first_id + count, key, i64::from(count) * 100);
                    if key == "a" {
                        channel.send(event).unwrap();
                    } else {
                        input.send_batch(vec![event.clone(), event]).unwrap();
                    }
                    let rows = queries.windows.get_timeout(key, TEST_TIMEOUT).unwrap();
                    assert_eq!(rows.iter().map(|row| row.value.len()).sum::<usize>(), count as usize);
                    assert_eq!(queries.totals.get_timeout(key, TEST_TIMEOUT), Ok(count.into()));
                }
            });
        }
    });
    drop((input, channel));
    assert_eq!(queries.windows.get_timeout("a", TEST_TIMEOUT).unwrap().len(), 11, "three of four sources have ended");
    drop(blocked_sender);
    job.join().unwrap();
}
