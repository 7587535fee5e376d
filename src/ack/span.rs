//! Ranges of slots (tuple indexes) in a tracked batch, and the tuple ids that the slots stand for.

use std::sync::Arc;

/// A half-open range of slots: tuple indexes in a tracked batch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Span {
    pub(crate) start: u16,
    pub(crate) end: u16,
}

impl Span {
    pub(crate) fn of(slot: u16) -> Self {
        Self { start: slot, end: slot + 1 }
    }

    /// Returns the smallest span that contains `slots`, which must be ascending and not empty.
    pub(crate) fn enclosing(slots: &[u16]) -> Self {
        Self { start: slots[0], end: slots[slots.len() - 1] + 1 }
    }
}

/// The tuple ids of a tracked batch: consecutive from a first id, or listed.
#[derive(Clone)]
pub(crate) enum Ids {
    From(u64),
    Listed(Arc<[u64]>),
}

impl Ids {
    pub(super) fn get_id(&self, slot: u16) -> u64 {
        match self {
            Self::From(first) => first + u64::from(slot),
            Self::Listed(ids) => ids[usize::from(slot)],
        }
    }
}
