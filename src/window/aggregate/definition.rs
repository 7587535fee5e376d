//! The [`Aggregate`] trait, and its implementation for tuples of aggregates.

use crate::window::key::Storable;

/// Incrementally reduces a window's events of type `T` to a result.
///
/// Events are pre-aggregated into partial states, on several tasks, and those states are merged. Events from one source
/// that are in timestamp order are seen in that order. No other order is guaranteed.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not an aggregate of `{T}`",
    label = "this cannot aggregate `{T}`",
    note = "use `count()`, `sum(|event: &{T}| ..)` and the like from `spoutline::window::aggregate`, or a tuple of them"
)]
pub trait Aggregate<T>: Clone + Send + 'static {
    /// The accumulator, which summarizes one or more events.
    type State: Storable;

    /// The result.
    type Out: Send + 'static;

    /// Whether the state grows with every event. If so, a sliding window merges its partial states for each result,
    /// instead of keeping running totals that would copy them. Default: no.
    const GROWS: bool = false;

    /// The state of `event` alone.
    fn start(&self, event: &T) -> Self::State;

    /// Adds `event` to `state`. By default, by merging in the state of that event alone.
    #[inline]
    fn add(&self, state: &mut Self::State, event: &T) {
        self.merge(state, &self.start(event));
    }

    /// Merges the accumulator `other` into `state`.
    fn merge(&self, state: &mut Self::State, other: &Self::State);

    /// Converts the accumulator to the result.
    fn finish(&self, state: Self::State) -> Self::Out;

    /// Identifies the meaning of the state: the kind of aggregate and its parameters. Default: `custom`.
    ///
    /// A checkpoint stores it, and a job whose aggregate has a different description fails to start. Return the
    /// same text from every build, and change it when old state must not be used.
    fn describe(&self) -> String {
        "custom".into()
    }
}

macro_rules! tuples {
    ($(($($part:ident $at:tt),+))+) => {$(
        #[diagnostic::do_not_recommend]
        impl<T, $($part: Aggregate<T>),+> Aggregate<T> for ($($part,)+) {
            type State = ($($part::State,)+);
            type Out = ($($part::Out,)+);
            const GROWS: bool = $($part::GROWS)||+;

            #[inline]
            fn start(&self, event: &T) -> Self::State {
                ($(self.$at.start(event),)+)
            }

            #[inline]
            fn add(&self, state: &mut Self::State, event: &T) {
                $(self.$at.add(&mut state.$at, event);)+
            }

            #[inline]
            fn merge(&self, state: &mut Self::State, other: &Self::State) {
                $(self.$at.merge(&mut state.$at, &other.$at);)+
            }

            #[inline]
            fn finish(&self, state: Self::State) -> Self::Out {
                ($(self.$at.finish(state.$at),)+)
            }

            fn describe(&self) -> String {
                format!("({})", [$(self.$at.describe()),+].join(", "))
            }
        }
    )+};
}

tuples! {
    (A 0, B 1)
    (A 0, B 1, C 2)
    (A 0, B 1, C 2, D 3)
    (A 0, B 1, C 2, D 3, E 4)
    (A 0, B 1, C 2, D 3, E 4, F 5)
    (A 0, B 1, C 2, D 3, E 4, F 5, G 6)
    (A 0, B 1, C 2, D 3, E 4, F 5, G 6, H 7)
}
