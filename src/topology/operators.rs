//! The stream methods that add a stage from a closure.

use super::port::Port;
use super::{Copies, Stream};
use crate::api::operator::{FilterMap, FlatMap};
use crate::task::Split;
use crate::{BoxError, Either};

/// # Operators
///
/// Each adds a stage. In the `try_` forms, an error fails the tuple.
impl<T: Send + 'static, P> Stream<T, P> {
    /// Transforms each tuple with `f`.
    pub fn map<U: Send + 'static, F>(self, f: F) -> Stream<U>
    where
        F: FnMut(T) -> U + Send + 'static,
        P: Copies<F>,
    {
        self.operator("map", f, |mut f| FilterMap::new(move |item| Ok(Some(f(item)))))
    }

    /// Keeps the tuples for which `keep` returns `true`. The others are acked and dropped.
    pub fn filter<F>(self, keep: F) -> Stream<T>
    where
        F: FnMut(&T) -> bool + Send + 'static,
        P: Copies<F>,
    {
        self.operator("filter", keep, |mut keep| FilterMap::new(move |item| Ok(keep(&item).then_some(item))))
    }

    /// Transforms each tuple with `f`, and drops it if `f` returns `None`.
    pub fn filter_map<U: Send + 'static, F>(self, f: F) -> Stream<U>
    where
        F: FnMut(T) -> Option<U> + Send + 'static,
        P: Copies<F>,
    {
        self.operator("filter_map", f, |mut f| FilterMap::new(move |item| Ok(f(item))))
    }

    /// Transforms each tuple into any number of outputs. The iterator is advanced only while downstream has capacity.
    ///
    /// A retry skips the outputs that have already changed state, identified by their index. So if a stage between this
    /// one and a stateful one can fail, `f` must yield the same sequence for the same tuple, or [`retry`](Self::retry)
    /// must follow. A retry that yields a different number of outputs becomes a dead letter.
    pub fn flat_map<I, F>(self, f: F) -> Stream<I::Item>
    where
        F: FnMut(T) -> I + Send + 'static,
        I: IntoIterator<Item: Send, IntoIter: Send + 'static>,
        P: Copies<F>,
    {
        self.operator("flat_map", f, |mut f| FlatMap::new(move |item| Ok(f(item).into_iter()), false))
    }

    /// Calls `f` with a reference to each tuple, and forwards the tuple.
    pub fn inspect<F>(self, f: F) -> Stream<T>
    where
        F: FnMut(&T) + Send + 'static,
        P: Copies<F>,
    {
        self.operator("inspect", f, |mut f| FilterMap::new(move |item| Ok(Some(item).inspect(&mut f))))
    }

    /// [`map`](Self::map) that can fail.
    pub fn try_map<U: Send + 'static, E: Into<BoxError>, F>(self, f: F) -> Stream<U>
    where
        F: FnMut(T) -> Result<U, E> + Send + 'static,
        P: Copies<F>,
    {
        self.operator("map", f, |mut f| FilterMap::fallible(move |item| f(item).map(Some).map_err(Into::into)))
    }

    /// [`filter`](Self::filter) that can fail.
    pub fn try_filter<E: Into<BoxError>, F>(self, keep: F) -> Stream<T>
    where
        F: FnMut(&T) -> Result<bool, E> + Send + 'static,
        P: Copies<F>,
    {
        self.operator("filter", keep, |mut keep| {
            FilterMap::fallible(move |item| Ok(keep(&item).map_err(Into::into)?.then_some(item)))
        })
    }

    /// [`filter_map`](Self::filter_map) that can fail.
    pub fn try_filter_map<U: Send + 'static, E: Into<BoxError>, F>(self, f: F) -> Stream<U>
    where
        F: FnMut(T) -> Result<Option<U>, E> + Send + 'static,
        P: Copies<F>,
    {
        self.operator("filter_map", f, |mut f| FilterMap::fallible(move |item| f(item).map_err(Into::into)))
    }

    /// [`flat_map`](Self::flat_map) that can fail.
    pub fn try_flat_map<I, E: Into<BoxError>, F>(self, f: F) -> Stream<I::Item>
    where
        F: FnMut(T) -> Result<I, E> + Send + 'static,
        I: IntoIterator<Item: Send, IntoIter: Send + 'static>,
        P: Copies<F>,
    {
        self.operator("flat_map", f, |mut f| {
            FlatMap::new(move |item| f(item).map(I::into_iter).map_err(Into::into), true)
        })
    }

    /// Routes each tuple to one of two streams, which may differ in type. Split again for more streams.
    pub fn split<L: Send + 'static, R: Send + 'static, F>(self, f: F) -> (Stream<L>, Stream<R>)
    where
        F: FnMut(T) -> Either<L, R> + Send + 'static,
        P: Copies<F>,
    {
        self.operator("split", f, |mut f| FilterMap::new(move |item| Ok(Some(f(item))))).unzip()
    }

    /// Returns a stream of the tuples for which `test` returns `true`, and a stream of the others.
    pub fn partition<F>(self, test: F) -> (Stream<T>, Stream<T>)
    where
        F: FnMut(&T) -> bool + Send + 'static,
        P: Copies<F>,
    {
        let side = |accepted| if accepted { Either::Left } else { Either::Right };
        self.operator("partition", test, |mut test| FilterMap::new(move |item| Ok(Some(side(test(&item))(item)))))
            .unzip()
    }
}

impl<L: Send + 'static, R: Send + 'static> Stream<Either<L, R>> {
    /// Splits the output of the preceding stage into its `Left` and `Right` streams, without adding a stage.
    pub(crate) fn unzip(mut self) -> (Stream<L>, Stream<R>) {
        let ((left, first), (right, second)) = (Port::pair(), Port::pair());
        let streams = (self.sibling(left), self.sibling(right));
        self.sources.remove(0).port.connect(move |contexts, settings| {
            let pairs = first.resolve(contexts, settings)?.into_iter().zip(second.resolve(contexts, settings)?);
            Ok(pairs.map(|(left, right)| Box::new(Split::new(left, right)) as _).collect())
        });
        streams
    }
}
