//! Builds an [`Aggregate`] from closures, one for each of its methods.

use super::Aggregate;
use crate::window::key::Storable;

/// Creates an aggregate whose `add` merges in the state of one event.
pub(super) fn from_merge<T, S: Storable, Out: Send + 'static>(
    description: String,
    start: impl Fn(&T) -> S + Clone + Send + 'static,
    merge: impl Fn(&mut S, &S) + Clone + Send + 'static,
    finish: impl Fn(S) -> Out + Clone + Send + 'static,
) -> impl Aggregate<T, State = S, Out = Out> {
    let (start_event, merge_event) = (start.clone(), merge.clone());
    let add = move |state: &mut S, event: &T| merge_event(state, &start_event(event));
    ClosureAggregate { description, start, add, merge, finish }
}

/// Creates an aggregate whose `start` adds the event to a clone of `empty`.
pub(super) fn from_add<T, S: Storable, Out: Send + 'static>(
    description: String,
    empty: S,
    add: impl Fn(&mut S, &T) + Clone + Send + 'static,
    merge: impl Fn(&mut S, &S) + Clone + Send + 'static,
    finish: impl Fn(S) -> Out + Clone + Send + 'static,
) -> impl Aggregate<T, State = S, Out = Out> {
    let add_first = add.clone();
    let start = move |event: &T| {
        let mut state = empty.clone();
        add_first(&mut state, event);
        state
    };
    ClosureAggregate { description, start, add, merge, finish }
}

#[derive(Clone)]
struct ClosureAggregate<Start, Add, Merge, Finish> {
    description: String,
    start: Start,
    add: Add,
    merge: Merge,
    finish: Finish,
}

impl<T, S: Storable, Out: Send + 'static, Start, Add, Merge, Finish> Aggregate<T>
    for ClosureAggregate<Start, Add, Merge, Finish>
where
    Start: Fn(&T) -> S + Clone + Send + 'static,
    Add: Fn(&mut S, &T) + Clone + Send + 'static,
    Merge: Fn(&mut S, &S) + Clone + Send + 'static,
    Finish: Fn(S) -> Out + Clone + Send + 'static,
{
    type State = S;
    type Out = Out;

    #[inline]
    fn start(&self, event: &T) -> S {
        (self.start)(event)
    }

    #[inline]
    fn add(&self, state: &mut S, event: &T) {
        (self.add)(state, event);
    }

    #[inline]
    fn merge(&self, state: &mut S, other: &S) {
        (self.merge)(state, other);
    }

    #[inline]
    fn finish(&self, state: S) -> Out {
        (self.finish)(state)
    }

    fn describe(&self) -> String {
        self.description.clone()
    }
}
