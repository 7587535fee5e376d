//! The trait bounds for keys and state, and the key selectors.

use std::borrow::{Borrow, Cow};
use std::hash::Hash;

use serde::Serialize;
use serde::de::DeserializeOwned;

/// A type that a checkpoint can store: any owned type that serde can serialize and deserialize.
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot be kept as state, because a checkpoint could not store it",
    note = "derive `Clone`, `serde::Serialize` and `serde::Deserialize`, and use `String` in place of `&str`"
)]
pub trait Storable: Clone + Serialize + DeserializeOwned + Send + 'static {}

#[diagnostic::do_not_recommend]
impl<T: Clone + Serialize + DeserializeOwned + Send + 'static> Storable for T {}

/// A type that events can be grouped by: a hashable [`Storable`].
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot be a key",
    label = "not an owned key; for a reference, call `key_by_ref`",
    note = "a key is an integer, a `String`, a tuple of keys, or a type that derives `Clone`, `Hash`, `PartialEq`, \
            `Eq`, `serde::Serialize` and `serde::Deserialize`"
)]
pub trait Key: Storable + Hash + Eq {}

#[diagnostic::do_not_recommend]
impl<K: Storable + Hash + Eq> Key for K {}

/// Turns a borrowed key into one error that names `key_by_ref`, in place of several about lifetimes and serde.
///
/// Both impls apply only to a reference, for which `Proof` is therefore ambiguous. The compiler's ambiguity error
/// cannot be customized, but it prints the type parameter's name, so each `key_by` calls that parameter
/// `use_key_by_ref_for_a_borrowed_key`.
#[doc(hidden)]
pub trait UseKeyByRefIfBorrowed<Proof> {}

impl<K> UseKeyByRefIfBorrowed<()> for K {}
impl<K: ?Sized> UseKeyByRefIfBorrowed<u8> for &K {}

/// A key selector: [`Global`], [`ByValue`] or [`ByRef`].
pub trait KeyOf<T>: Clone + Send + Sync + 'static {
    /// The key's type.
    type Key: Key + Borrow<Self::Borrowed>;

    /// The borrowed form that is used for lookups, such as `str` for a `String`.
    #[doc(hidden)]
    type Borrowed: ToOwned<Owned = Self::Key> + Hash + Eq + ?Sized;

    /// The key of `event`.
    #[doc(hidden)]
    fn key<'a>(&self, event: &'a T) -> Cow<'a, Self::Borrowed>;
}

/// No key: all events are in one group, whose key is `()`.
#[derive(Clone, Copy, Debug)]
pub struct Global;

impl<T> KeyOf<T> for Global {
    type Key = ();
    type Borrowed = ();

    #[inline]
    fn key<'a>(&self, _: &'a T) -> Cow<'a, ()> {
        Cow::Owned(())
    }
}

/// The key selector that [`Events::key_by`](super::Events::key_by) sets.
#[derive(Clone)]
pub struct ByValue<F>(pub(super) F);

impl<T, K: Key, F: Fn(&T) -> K + Clone + Send + Sync + 'static> KeyOf<T> for ByValue<F> {
    type Key = K;
    type Borrowed = K;

    #[inline]
    fn key<'a>(&self, event: &'a T) -> Cow<'a, K> {
        Cow::Owned((self.0)(event))
    }
}

/// The key selector that [`Events::key_by_ref`](super::Events::key_by_ref) sets.
#[derive(Clone)]
pub struct ByRef<F>(pub(super) F);

impl<T, K, F> KeyOf<T> for ByRef<F>
where
    K: ToOwned<Owned: Key> + Hash + Eq + ?Sized,
    F: Fn(&T) -> &K + Clone + Send + Sync + 'static,
{
    type Key = K::Owned;
    type Borrowed = K;

    #[inline]
    fn key<'a>(&self, event: &'a T) -> Cow<'a, K> {
        Cow::Borrowed((self.0)(event))
    }
}

opaque_debug!(ByValue<F>, ByRef<F>);
