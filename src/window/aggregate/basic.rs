//! The aggregates [`count`], [`fold`] and [`collect`], and the wrapper [`named`].

use std::convert::identity;

use super::Aggregate;
use super::closures::{from_add, from_merge};
use crate::window::key::Storable;

/// Counts the events.
pub fn count<T: 'static>() -> impl Aggregate<T, State = u64, Out = u64> {
    from_merge("count".into(), |_| 1, |count, other| *count += other, identity)
}

/// Adds `name` to the [description](Aggregate::describe) of `aggregate`.
///
/// A checkpoint cannot identify a closure. With names, the restore fails if one `sum` or [`fold`] is replaced by
/// another, or if two swap positions in a tuple.
///
/// ```
/// use spoutline::window::Aggregate;
/// use spoutline::window::aggregate::{count, named, sum};
///
/// struct Sale { cents: u64 }
///
/// let totals = (count(), named("cents", sum(|sale: &Sale| sale.cents)));
/// assert_eq!(totals.describe(), "(count, cents: sum)");
/// ```
pub fn named<T, A: Aggregate<T>>(
    name: &str,
    aggregate: A,
) -> impl Aggregate<T, State = A::State, Out = A::Out> + use<T, A> {
    Named { description: format!("{name}: {}", aggregate.describe()), inner: aggregate }
}

#[derive(Clone)]
struct Named<A> {
    description: String,
    inner: A,
}

impl<T, A: Aggregate<T>> Aggregate<T> for Named<A> {
    type State = A::State;
    type Out = A::Out;
    const GROWS: bool = A::GROWS;

    #[inline]
    fn start(&self, event: &T) -> A::State {
        self.inner.start(event)
    }

    #[inline]
    fn add(&self, state: &mut A::State, event: &T) {
        self.inner.add(state, event);
    }

    #[inline]
    fn merge(&self, state: &mut A::State, other: &A::State) {
        self.inner.merge(state, other);
    }

    #[inline]
    fn finish(&self, state: A::State) -> A::Out {
        self.inner.finish(state)
    }

    fn describe(&self) -> String {
        self.description.clone()
    }
}

/// A custom aggregate: starts from `empty`, adds each event with `add`, and combines two partial states with `merge`.
///
/// Each partial state starts from `empty`, so `empty` must be the identity of `merge`.
///
/// ```
/// use std::collections::BTreeSet;
///
/// use spoutline::window::aggregate::fold;
///
/// struct Visit { user: u64 }
///
/// let users = fold(
///     BTreeSet::new(),
///     |users, visit: &Visit| _ = users.insert(visit.user),
///     |users, others| users.extend(others),
/// );
/// ```
pub fn fold<T, S, A, M>(empty: S, add: A, merge: M) -> impl Aggregate<T, State = S, Out = S>
where
    S: Storable,
    A: Fn(&mut S, &T) + Clone + Send + 'static,
    M: Fn(&mut S, &S) + Clone + Send + 'static,
{
    from_add("fold".into(), empty, add, merge, identity)
}

/// Collects the events into a `Vec`. Its state grows with every event.
pub fn collect<T: Storable>() -> impl Aggregate<T, State = Vec<T>, Out = Vec<T>> {
    Collect
}

#[derive(Clone)]
struct Collect;

impl<T: Storable> Aggregate<T> for Collect {
    type State = Vec<T>;
    type Out = Vec<T>;
    const GROWS: bool = true;

    fn start(&self, event: &T) -> Vec<T> {
        vec![event.clone()]
    }

    fn add(&self, events: &mut Vec<T>, event: &T) {
        events.push(event.clone());
    }

    fn merge(&self, events: &mut Vec<T>, others: &Vec<T>) {
        events.extend_from_slice(others);
    }

    fn describe(&self) -> String {
        "collect".into()
    }

    fn finish(&self, events: Vec<T>) -> Vec<T> {
        events
    }
}
