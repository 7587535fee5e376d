//! The `flat_map` bolt. It suspends under back-pressure, so a large expansion is never buffered in memory.

use crate::base::dataflow::StageTraits;
use crate::{Bolt, Outcome, Output};

pub(crate) struct FlatMap<F, I> {
    expand: F,
    rest: Option<I>,
    can_fail: bool,
}

impl<F, I: Iterator> FlatMap<F, I> {
    pub(crate) fn new<T>(expand: F, can_fail: bool) -> Self
    where
        F: FnMut(T) -> Outcome<I>,
    {
        Self { expand, rest: None, can_fail }
    }

    #[inline]
    fn emit(&mut self, mut items: I, out: &mut Output<I::Item>) {
        while let Some(item) = items.next() {
            out.emit(item);
            if out.is_full() {
                self.rest = Some(items);
                return out.suspend();
            }
        }
    }
}

impl<T, F, I> Bolt<T> for FlatMap<F, I>
where
    F: FnMut(T) -> Outcome<I> + Send + 'static,
    I: Iterator<Item: Send> + Send + 'static,
{
    type Out = I::Item;

    fn get_traits(&self) -> StageTraits {
        StageTraits { can_fail: self.can_fail, fans_out: true, ..StageTraits::INFALLIBLE }
    }

    #[inline]
    fn execute(&mut self, item: T, out: &mut Output<I::Item>) -> Outcome {
        (self.expand)(item).map(|items| self.emit(items, out))
    }

    fn resume(&mut self, out: &mut Output<I::Item>) -> Outcome {
        if let Some(items) = self.rest.take() {
            self.emit(items, out);
        }
        Ok(())
    }
}
