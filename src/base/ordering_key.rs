//! Ordering keys: the 64-bit keys by which a retry point keeps outputs in order. The lowest bits are flags.

/// The bit of an ordering key that marks a duplicate in `dedup`.
pub(crate) const DUPLICATE: u64 = 1;

/// The bit of an ordering key that marks a *row*: a window's result, whose newer revision replaces an undelivered one.
/// It is the same bit as [`DUPLICATE`], because `dedup` emits no rows.
pub(crate) const SUPERSEDES: u64 = DUPLICATE;

/// The bit of an ordering key that marks a row (a window's result), and each tuple that derives from one.
pub(crate) const FROM_ROW: u64 = 4;

/// Whether a newer output with the ordering `key` replaces an undelivered one.
pub(crate) fn is_row_key(key: u64) -> bool {
    key & SUPERSEDES != 0
}

/// The ordering key for a key's `hash`. It is never 0, which stands for an output with no key.
#[inline]
pub(crate) fn to_ordering_key(hash: u64) -> u64 {
    (hash | 2) & !(DUPLICATE | FROM_ROW)
}
