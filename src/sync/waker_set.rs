//! The wakers that wait for one condition.

use std::task::Waker;

use smallvec::SmallVec;

/// A set of wakers, each woken once. It has no lock of its own: keep it under the lock that guards the condition.
///
/// To wake outside that lock, `std::mem::take` the set first.
#[derive(Debug, Default)]
pub(crate) struct WakerSet(SmallVec<[Waker; 2]>);

impl WakerSet {
    /// Adds `waker`, unless the set already has one that wakes the same task.
    pub(crate) fn register(&mut self, waker: &Waker) {
        if !self.0.iter().any(|registered| registered.will_wake(waker)) {
            self.0.push(waker.clone());
        }
    }

    /// Wakes and removes every waker.
    #[inline]
    pub(crate) fn wake_all(&mut self) {
        if !self.0.is_empty() {
            self.0.drain(..).for_each(Waker::wake);
        }
    }
}
