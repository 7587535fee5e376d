//! Checks each aggregate against its direct definition, for any split of the events into partial states.

use proptest::prelude::*;
use spoutline::window::Aggregate;
use spoutline::window::aggregate::{first, fold, last, max, mean, min, quantiles, sum, top_n};

use crate::model::proptest_config;

/// Aggregates each chunk of `chunk_len` events separately, and merges the partial states.
fn aggregate_in_chunks<T, A: Aggregate<T>>(aggregate: A, events: &[T], chunk_len: usize) -> A::Out {
    let partials = events.chunks(chunk_len).map(|events| {
        let mut state = aggregate.start(&events[0]);
        events[1..].iter().for_each(|event| aggregate.add(&mut state, event));
        state
    });
    let merged = partials.reduce(|mut total, partial| {
        aggregate.merge(&mut total, &partial);
        total
    });
    aggregate.finish(merged.unwrap())
}

fn generate_vec<T: Strategy>(element: T) -> impl Strategy<Value = Vec<T::Value>> {
    prop::collection::vec(element, 1..200)
}

proptest! {
    #![proptest_config(proptest_config(200))]

    #[test]
    fn integer_sums_are_exact_beyond_64_bits(numbers in generate_vec(any::<i64>()), chunk_len in 1..50usize) {
        let (signed, unsigned, average) =
            aggregate_in_chunks((sum(|n: &i64| *n), sum(|n: &i64| *n as u64), mean(|n: &i64| *n)), &numbers, chunk_len);
        prop_assert_eq!(signed, numbers.iter().map(|&n| i128::from(n)).sum::<i128>());
        prop_assert_eq!(unsigned, numbers.iter().map(|&n| i128::from(n as u64)).sum::<i128>());
        prop_assert_eq!(average, signed as f64 / numbers.len() as f64);
    }

    #[test]
    fn first_and_last_are_the_ends_of_a_stable_sort(mut events in generate_vec((0..9u8, any::<u32>())), chunk_len in 1..50usize) {
        let (time, value) = (|&(time, _): &(u8, u32)| time, |&(_, value): &(u8, u32)| value);
        let ends = aggregate_in_chunks((first(time, value), last(time, value)), &events, chunk_len);
        events.sort_by_key(time);
        prop_assert_eq!(ends, (value(&events[0]), value(&events[events.len() - 1])));
    }

    #[test]
    fn top_n_is_the_head_of_the_sorted_events(mut numbers in generate_vec(0..50u8), n in 0..8usize, chunk_len in 1..50usize) {
        let top = aggregate_in_chunks(top_n(n, |n: &u8| *n), &numbers, chunk_len);
        numbers.sort_by(|a, b| b.cmp(a));
        numbers.truncate(n);
        prop_assert_eq!(top, numbers);
    }

    #[test]
    fn quantiles_are_within_one_percent(mut values in generate_vec(prop_oneof![-1e3..1e3, 0.0..1e12, Just(0.0)]), chunk_len in 1..50usize) {
        let percents = [0, 7, 50, 99, 100];
        let aggregate = quantiles(percents.map(|percent| percent as f64 / 100.0), |value: &f64| *value);
        let actual = aggregate_in_chunks(aggregate.clone(), &values, chunk_len);
        values.sort_by(f64::total_cmp);
        prop_assert_eq!(actual, aggregate_in_chunks(aggregate, &values, 1_000));
        for (percent, actual) in percents.into_iter().zip(actual) {
            let exact = values[(percent * values.len()).div_ceil(100).max(1) - 1];
            prop_assert!((actual - exact).abs() <= exact.abs() / 100.0, "p{percent}: {actual} for {exact}");
        }
    }
}

#[test]
fn float_sums_compensate_rounding_errors() {
    let total = |values: &[f64]| aggregate_in_chunks(sum(|value: &f64| *value), values, 3);
    assert_eq!(total(&[1e100, 1.0, -1e100, 1.0]), 2.0);
    assert_eq!(total(&[0.1; 10]), 1.0);
    assert_eq!(total(&[1.0, f64::INFINITY, 1.0]), f64::INFINITY);
}

#[test]
fn numbers_take_precedence_over_nan() {
    let value = |value: &f64| *value;
    for chunk_len in 1..4 {
        let all = (min(value), max(value), top_n(2, value), quantiles([1.0], value));
        assert_eq!(
            aggregate_in_chunks(all, &[f64::NAN, 2.0, f64::NAN, 1.0], chunk_len),
            (1.0, 2.0, vec![2.0, 1.0], [2.0])
        );
    }
    assert!(aggregate_in_chunks(quantiles([0.5], value), &[f64::NAN], 1)[0].is_nan());
    assert!(aggregate_in_chunks(quantiles([-0.5, 50.0], value), &[1.0], 1).iter().all(|value| value.is_nan()));
}

#[test]
fn fold_preserves_event_order() {
    let text = fold(String::new(), |text, letter: &char| text.push(*letter), |text, more| *text += more);
    assert_eq!(aggregate_in_chunks(text, &['a', 'b', 'c'], 2), "abc");
}
