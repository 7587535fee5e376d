//! A timer queue with one deadline for each connection. Reads no clock.
//!
//! A busy connection postpones its deadline with every request, so postponing is a plain store. The ordered index is
//! corrected lazily, when the old deadline passes.

use std::collections::BTreeSet;
use std::time::Instant;

/// Deadlines by key. Keys must be small, because they index a vector.
#[derive(Debug, Default)]
pub(crate) struct Deadlines {
    slots: Vec<Slot>,
    index: BTreeSet<(Instant, usize)>,
}

#[derive(Clone, Copy, Debug, Default)]
struct Slot {
    deadline: Option<Instant>,
    /// The key's time in `index`, which is never later than `deadline`.
    indexed_at: Option<Instant>,
}

impl Deadlines {
    /// Sets or moves the deadline of `key`.
    pub(crate) fn set(&mut self, key: usize, deadline: Instant) {
        if key >= self.slots.len() {
            self.slots.resize(key + 1, Slot::default());
        }
        let slot = &mut self.slots[key];
        slot.deadline = Some(deadline);
        if slot.indexed_at.is_none_or(|indexed_at| deadline < indexed_at) {
            if let Some(indexed_at) = slot.indexed_at.replace(deadline) {
                self.index.remove(&(indexed_at, key));
            }
            self.index.insert((deadline, key));
        }
    }

    /// Removes the deadline of `key`, if it has one.
    pub(crate) fn clear(&mut self, key: usize) {
        if let Some(indexed_at) = self.slots.get_mut(key).and_then(|slot| std::mem::take(slot).indexed_at) {
            self.index.remove(&(indexed_at, key));
        }
    }

    /// Returns when to call [`pop_expired`](Self::pop_expired) next. The time can be early, but never late.
    pub(crate) fn get_earliest(&self) -> Option<Instant> {
        self.index.first().map(|&(indexed_at, _)| indexed_at)
    }

    /// Removes and returns a key whose deadline has passed.
    pub(crate) fn pop_expired(&mut self, now: Instant) -> Option<usize> {
        while self.get_earliest()? <= now {
            let (_, key) = self.index.pop_first()?;
            match std::mem::take(&mut self.slots[key]).deadline {
                Some(deadline) if deadline > now => self.set(key, deadline),
                _ => return Some(key),
            }
        }
        None
    }
}
