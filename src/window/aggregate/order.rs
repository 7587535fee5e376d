//! Order-based aggregates: minimum, maximum, first, last and top N. Any number takes precedence over NaN.

use std::cmp::Ordering;
use std::convert::identity;

use serde::Deserialize;

use super::Aggregate;
use super::closures::{from_add, from_merge};
use crate::window::Storable;
use crate::window::tuple_encoding::serialize_as_tuple;

/// Returns whether `candidate` compares to `current` as `expected`, or `current` is NaN.
#[inline]
fn outranks<V: PartialOrd>(candidate: &V, current: &V, expected: Ordering) -> bool {
    candidate.partial_cmp(current).map_or_else(|| current.partial_cmp(current).is_none(), |order| order == expected)
}

/// Replaces `best` with `other` if that outranks it. `order` is `Less` for a minimum, and `Greater` for a maximum.
#[inline]
fn keep_extreme<V: PartialOrd + Clone>(best: &mut V, other: &V, order: Ordering) {
    if outranks(other, best, order) {
        best.clone_from(other);
    }
}

/// The minimum of `value`. NaN is skipped, unless all values are NaN.
pub fn min<T, V: PartialOrd + Storable, F>(value: F) -> impl Aggregate<T, Out = V>
where
    F: Fn(&T) -> V + Clone + Send + 'static,
{
    from_merge("min".into(), value, |min, other| keep_extreme(min, other, Ordering::Less), identity)
}

/// The maximum of `value`. NaN is skipped, unless all values are NaN.
pub fn max<T, V: PartialOrd + Storable, F>(value: F) -> impl Aggregate<T, Out = V>
where
    F: Fn(&T) -> V + Clone + Send + 'static,
{
    from_merge("max".into(), value, |max, other| keep_extreme(max, other, Ordering::Greater), identity)
}

/// The `value` of the event whose `time` is earliest, such as an opening price. On a tie, the first one seen.
pub fn first<T, W: Ord + Storable, V: Storable>(
    time: impl Fn(&T) -> W + Clone + Send + 'static,
    value: impl Fn(&T) -> V + Clone + Send + 'static,
) -> impl Aggregate<T, Out = V> {
    select_by_time("first", time, value, Ordering::is_lt)
}

/// The `value` of the event whose `time` is latest, such as a closing price. On a tie, the last one seen.
pub fn last<T, W: Ord + Storable, V: Storable>(
    time: impl Fn(&T) -> W + Clone + Send + 'static,
    value: impl Fn(&T) -> V + Clone + Send + 'static,
) -> impl Aggregate<T, Out = V> {
    select_by_time("last", time, value, Ordering::is_ge)
}

#[derive(Clone, Deserialize)]
struct Timestamped<W, V> {
    time: W,
    value: V,
}

serialize_as_tuple!(Timestamped<W, V> { time, value });

/// `replaces` returns whether a new event replaces the current one, given how its time compares to the current time.
fn select_by_time<T, W: Ord + Storable, V: Storable>(
    description: &'static str,
    time: impl Fn(&T) -> W + Clone + Send + 'static,
    value: impl Fn(&T) -> V + Clone + Send + 'static,
    replaces: fn(Ordering) -> bool,
) -> impl Aggregate<T, Out = V> {
    let start = move |event: &T| Timestamped { time: time(event), value: value(event) };
    let merge = move |current: &mut Timestamped<W, V>, other: &Timestamped<W, V>| {
        if replaces(other.time.cmp(&current.time)) {
            current.clone_from(other);
        }
    };
    from_merge(description.into(), start, merge, |current| current.value)
}

/// The `n` events with the highest `score`, highest first. To break ties, score with a tuple.
pub fn top_n<T: Storable, V: PartialOrd, F>(n: usize, score: F) -> impl Aggregate<T, Out = Vec<T>>
where
    F: Fn(&T) -> V + Clone + Send + 'static,
{
    let add = move |top: &mut Vec<T>, event: &T| {
        let new_score = score(event);
        let stays_above = |current: &T| !outranks(&new_score, &score(current), Ordering::Greater);
        if top.len() >= n && top.last().is_none_or(stays_above) {
            return;
        }
        top.truncate(n.saturating_sub(1));
        if top.is_empty() {
            // Many keys have one event in a pane, and `insert` would allocate four elements.
            top.reserve_exact(1);
        }
        top.insert(top.partition_point(stays_above), event.clone());
    };
    let add_other = add.clone();
    let merge = move |top: &mut Vec<T>, others: &Vec<T>| others.iter().for_each(|event| add_other(top, event));
    from_add(format!("top_n({n})"), Vec::new(), add, merge, identity)
}
