//! Windowed joins.

use proptest::prelude::*;
use spoutline::{Config, Either, Topology, sink, spout};

use crate::model::{
    MAX_OUT_OF_ORDERNESS, Shape, apply_window, compute_expected, generate_source, proptest_config, sorted,
};
use crate::support::{Event, Fixture, collect, final_result, keyed, ms, start};

proptest! {
    #![proptest_config(proptest_config(60))]

    #[test]
    fn join_pairs_events_with_the_same_key_and_window(
        shape in prop_oneof![(1..30u64, 1..30u64).prop_map(|(a, b)| Shape::Sliding(a, b)), (1..20u64).prop_map(Shape::Sessions)],
        mut left in generate_source(), mut right in generate_source(), tasks in 1..4usize, seed: u64,
    ) {
        // The sign of the value identifies an event's side.
        left.iter_mut().zip(1..).for_each(|(event, number)| event.value = number);
        right.iter_mut().zip(1..).for_each(|(event, number)| event.value = -number);
        let topology = Topology::new("join");
        let side = |name, events: &[Event]| keyed(topology.spout(name, spout::iter(events.to_vec()))).lag(ms(MAX_OUT_OF_ORDERNESS));
        let pairs = collect(apply_window!(side("left", &left).tasks(tasks), shape).join(side("right", &right)), "pairs");
        start(topology, seed, Config::default().batch_size(7)).drain().unwrap();

        let mut expected = Vec::new();
        for window in compute_expected(shape, &[left, right].concat()) {
            for a in window.value.iter().filter(|event| event.value > 0) {
                let others = window.value.iter().filter(|event| event.value < 0);
                expected.extend(others.map(|b| final_result(window.key, window.start, window.end, (*a, *b))));
            }
        }
        prop_assert_eq!(sorted(pairs.take()), sorted(expected));
    }
}

#[test]
fn cogroup_emits_one_side_once_the_other_is_idle_and_has_a_late_stream() {
    let mut late = None;
    let mut fixture = Fixture::with_inputs(|[left, right]| {
        let (groups, side_stream) =
            keyed(left).tumbling(ms(100)).allowed_lateness(ms(0)).cogroup_with_late(keyed(right));
        late = Some(collect(side_stream, "late"));
        groups
    });
    let event = Event { key: 1, at: 0, value: 1 };
    fixture.send_to(0, 1, 0);
    assert_eq!(fixture.advance(1_100), [final_result(1, 0, 100, (vec![event], vec![]))]);
    fixture.send_to(1, 1, 0);
    assert_eq!(late.unwrap().take()[0].event, Either::Right(event));
}

#[test]
fn join_of_event_time_with_processing_time_is_rejected() {
    let topology = Topology::new("mixed");
    let (left, right) = topology.spout("none", spout::iter([])).tee();
    keyed(left).tumbling(ms(5)).join(right.key_by(|event| event.key)).sink("discard", sink::discard());
    assert!(topology.start(Config::default()).unwrap_err().to_string().contains("both or to neither"));
}
