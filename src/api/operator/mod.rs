//! The bolts that implement a stream's fluent operators.

mod flat_map;

pub(crate) use flat_map::FlatMap;

use std::marker::PhantomData;

use crate::base::dataflow::StageTraits;
use crate::{Bolt, Outcome, Output};

/// One of two types, for [`Stream::split`](crate::Stream::split).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Either<L, R> {
    /// An item for the first stream.
    Left(L),
    /// An item for the second stream.
    Right(R),
}

/// Emits at most one tuple for each input. It implements `map`, `filter` and similar operators with an inlined closure.
pub(crate) struct FilterMap<F, U> {
    apply: F,
    can_fail: bool,
    output: PhantomData<fn() -> U>,
}

impl<F, U> FilterMap<F, U> {
    pub(crate) fn new<T>(f: F) -> Self
    where
        F: FnMut(T) -> Outcome<Option<U>>,
    {
        Self { apply: f, can_fail: false, output: PhantomData }
    }

    /// Like [`new`](Self::new), for a closure that can return an error.
    pub(crate) fn fallible<T>(f: F) -> Self
    where
        F: FnMut(T) -> Outcome<Option<U>>,
    {
        Self { can_fail: true, ..Self::new(f) }
    }
}

impl<T, U: Send + 'static, F: FnMut(T) -> Outcome<Option<U>> + Send + 'static> Bolt<T> for FilterMap<F, U> {
    type Out = U;

    fn get_traits(&self) -> StageTraits {
        StageTraits { can_fail: self.can_fail, ..StageTraits::INFALLIBLE }
    }

    #[inline]
    fn execute(&mut self, item: T, out: &mut Output<U>) -> Outcome {
        if let Some(item) = (self.apply)(item)? {
            out.emit(item);
        }
        Ok(())
    }
}
