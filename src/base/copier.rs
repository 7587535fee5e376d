//! Cloning of tuples in code that has no `Clone` bound.

/// The clone functions of `T` as function pointers, so that code with no `T: Clone` bound can keep copies.
#[derive(Debug)]
pub(crate) struct Copier<T> {
    pub(crate) clone_one: fn(&T) -> T,
    pub(crate) extend_from_slice: fn(&mut Vec<T>, &[T]),
}

impl<T: Clone> Default for Copier<T> {
    fn default() -> Self {
        Self { clone_one: T::clone, extend_from_slice: Vec::extend_from_slice }
    }
}

impl<T> Clone for Copier<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Copier<T> {}
