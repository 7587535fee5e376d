//! Roll-ups and top-N, which treat a row as replacing its earlier versions.

use std::collections::BTreeMap;

use proptest::prelude::*;
use spoutline::window::Windowed;
use spoutline::window::aggregate::sum;
use spoutline::{Config, Topology, spout};

use crate::late_model::{generate_script, get_accepted, get_last_rows, run_script};
use crate::model::{Shape, apply_window, compute_expected, generate_time_shape, proptest_config};
use crate::support::{Event, Fixture, NOW, collect, final_result, keyed, ms, start};

proptest! {
    #![proptest_config(proptest_config(80))]

    #[test]
    fn a_roll_up_equals_the_model(script in generate_script(true), shape in generate_time_shape(), length in 1..200i64, seed: u64) {
        let (rows, rejected) = run_script(&script, seed, |_, events, task_count| {
            let windows = apply_window!(keyed(events).lag(ms(3)).tasks(task_count), shape).early_results(ms(40));
            let (rows, late) = windows.aggregate_with_late(sum(|event: &Event| event.value));
            let roll_up = rows.roll_up().key_by(|key| key % 2).tumbling(ms(length as u64)).tasks(4 - task_count);
            (roll_up.early_results(ms(70)).sum(|row| row.value), late.map(|late| late.event))
        });
        let mut expected = BTreeMap::<_, i128>::new();
        for window in compute_expected(shape, &get_accepted(&script, &rejected)) {
            let total = expected.entry((window.key % 2, window.start - window.start.rem_euclid(length))).or_default();
            window.value.iter().for_each(|event| *total += i128::from(event.value));
        }
        let expected = expected.into_iter().map(|((key, start), total)| final_result(key, start, start + length, total));
        prop_assert_eq!(get_last_rows(rows), expected.collect::<Vec<_>>());
    }

    #[test]
    fn top_n_equals_the_model(script in generate_script(true), length in 1..60u64, slide in 5..25u64, seed: u64) {
        let (rows, _) = run_script(&script, seed, |_, events, task_count| {
            let windows = keyed(events).lag(ms(3)).tasks(task_count).sliding(ms(length), ms(slide)).early_results(ms(40));
            let (rows, late) = windows.aggregate_with_late(spoutline::window::aggregate::count());
            (rows.roll_up().top_n(2, |row| (row.value, row.key)), late.map(|late| late.event))
        });
        let mut expected = BTreeMap::<_, Vec<_>>::new();
        for window in compute_expected(Shape::Sliding(length, slide), &get_accepted(&script, &[])) {
            expected.entry((window.start, window.end)).or_default().push((window.value.len() as u64, window.key));
        }
        let expected = expected.into_iter().map(|((start, end), mut scores)| {
            scores.sort_by(|a, b| b.cmp(a));
            scores.truncate(2);
            final_result((), start, end, scores)
        });
        let rows = get_last_rows(rows).into_iter().map(|top| top.map(|rows| rows.iter().map(|row| (row.value, row.key)).collect::<Vec<_>>()));
        prop_assert_eq!(rows.collect::<Vec<_>>(), expected.collect::<Vec<_>>());
    }

    #[test]
    fn the_newest_version_wins_in_any_arrival_order(order in Just((0..5).collect::<Vec<usize>>()).prop_shuffle()) {
        let row = |value: u64| final_result(1u8, 0, 10, value);
        let versions = [row(1).with_final(false), row(2), row(3).with_revision(1), row(4).with_revision(2), row(4).with_revision(2)];
        let topology = Topology::new("order");
        let rows = topology.spout("rows", spout::iter(order.into_iter().map(move |index| versions[index])));
        let totals = collect(rows.roll_up().tumbling(ms(100)).sum(|row| row.value), "totals");
        start(topology, 1, Config::default()).drain().unwrap();
        prop_assert_eq!(totals.take(), [final_result((), 0, 100, 4)]);
    }
}

#[test]
fn an_early_roll_up_counts_a_session_once_after_its_start_has_moved() {
    let mut fixture = Fixture::new(|events| {
        let sessions = keyed(events).sessions(ms(60_000)).early_results(ms(100)).count();
        sessions.roll_up().tumbling(ms(3_600_000)).early_results(ms(100)).sum(|row| row.value)
    });
    for (at, expected) in [(NOW + 500, 1), (NOW + 100, 2)] {
        fixture.send(1, at);
        assert_eq!(
            fixture.advance(500).last(),
            Some(&final_result((), NOW, NOW + 3_600_000, expected).with_final(false))
        );
    }
}

#[test]
fn sums_beyond_64_bits_roll_up_exactly() {
    let values = [i128::from(i64::MAX) * 5, -1, i128::from(i64::MIN) * 2, 1 << 63];
    let topology = Topology::new("wide");
    let rows =
        topology.spout("rows", spout::iter((0u8..).zip(values).map(|(key, value)| Windowed::new(key, 0, 10, value))));
    let totals = collect(rows.roll_up().sum(|row| row.value), "totals");
    start(topology, 1, Config::default()).drain().unwrap();
    assert_eq!(totals.take(), [final_result((), 0, 10, values.iter().sum())]);
}
