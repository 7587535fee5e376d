//! The limit on the memory that request bodies decode to.
//!
//! Each decode counts its allocations in a [`MemoryMeter`]. Above [`UNRESERVED_BYTES`] the meter reserves from the
//! listener's [`MemoryPool`], and the reservation lasts until the request has a reply. Smaller bodies take no lock: the
//! route's queue limits bound their sum.

use std::cell::Cell;
use std::collections::HashMap;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::task::Waker;

use parking_lot::Mutex;

use crate::http::Reply;
use crate::sync::waker_set::WakerSet;

/// The bytes that a request may decode to without a reservation, and the step in which a reservation grows.
const UNRESERVED_BYTES: usize = 1 << 20;

/// Returns the heap bytes that an allocation of `size` takes, with a typical allocator's header and alignment.
#[inline]
pub(super) fn get_allocation_size(size: usize) -> usize {
    if size == 0 { 0 } else { (size + 8).next_multiple_of(16).max(32) }
}

/// The decoded bytes of a listener's large, unanswered requests.
#[derive(Debug, Default)]
pub(super) struct MemoryPool {
    /// Written only while `state` is locked.
    reserved_bytes: AtomicUsize,
    state: Mutex<PoolState>,
}

#[derive(Debug, Default)]
struct PoolState {
    bytes_by_serial: HashMap<u64, usize>,
    waiters: WakerSet,
}

impl MemoryPool {
    /// Reserves up to `max_bytes` without taking the total over `limit`. Returns 0 if `min_bytes` are not free.
    fn reserve(&self, min_bytes: usize, max_bytes: usize, limit: usize) -> usize {
        let _state = self.state.lock();
        let free_bytes = limit.saturating_sub(self.reserved_bytes.load(SeqCst));
        let granted_bytes = if free_bytes < min_bytes { 0 } else { free_bytes.min(max_bytes) };
        self.reserved_bytes.fetch_add(granted_bytes, SeqCst);
        granted_bytes
    }

    fn release(&self, bytes: usize) {
        let mut state = self.state.lock();
        self.reserved_bytes.fetch_sub(bytes, SeqCst);
        let mut waiters = std::mem::take(&mut state.waiters);
        drop(state);
        waiters.wake_all();
    }

    /// Releases the reservation of the request whose id has `serial`, if it has one.
    pub(super) fn release_request(&self, serial: u64) {
        if self.reserved_bytes.load(SeqCst) > 0 {
            let bytes = self.state.lock().bytes_by_serial.remove(&serial);
            bytes.into_iter().for_each(|bytes| self.release(bytes));
        }
    }

    /// Returns whether a decode that ended in `shortage` should be retried. If not, the next release wakes `waker`.
    pub(super) fn poll_retry(&self, shortage: Shortage, waker: &Waker) -> bool {
        let mut state = self.state.lock();
        let is_ready = self.reserved_bytes.load(SeqCst) <= shortage.max_reserved_bytes;
        if !is_ready {
            state.waiters.register(waker);
        }
        is_ready
    }
}

/// A decode was abandoned because other requests had reserved the memory that it needed.
#[derive(Clone, Copy, Debug)]
pub(super) struct Shortage {
    /// A retry waits until the pool's `reserved_bytes` is at most this, which leaves twice the memory at which the
    /// decode failed, or the whole pool.
    max_reserved_bytes: usize,
}

/// Counts the bytes that the decoding of one body allocates.
#[derive(Debug)]
pub(super) struct MemoryMeter<'a> {
    pool: Option<&'a MemoryPool>,
    limit: usize,
    used_bytes: Cell<usize>,
    /// While `used_bytes` is below this, a charge needs no call to the pool.
    allowed_bytes: Cell<usize>,
    reserved_bytes: Cell<usize>,
    reservation_step: usize,
    /// `used_bytes` at the first charge that failed. Every later charge fails too.
    failed_at: Cell<Option<usize>>,
}

impl<'a> MemoryMeter<'a> {
    /// Creates a meter for a body that had `sent_bytes` on the wire, which are counted from the start.
    ///
    /// The limit is `buffered_bytes`, raised where that is too small to hold a plain copy of the body.
    pub(super) fn new(pool: &'a MemoryPool, buffered_bytes: usize, sent_bytes: usize, is_retry: bool) -> Self {
        Self {
            pool: Some(pool),
            limit: buffered_bytes.max(sent_bytes.saturating_mul(4).saturating_add(2 * UNRESERVED_BYTES)),
            used_bytes: sent_bytes.into(),
            allowed_bytes: UNRESERVED_BYTES.into(),
            // A retry reserves all that is free, so two workers cannot keep failing on each other's partial decodes.
            reservation_step: if is_retry { usize::MAX } else { UNRESERVED_BYTES },
            reserved_bytes: 0.into(),
            failed_at: None.into(),
        }
    }

    /// Creates a meter that never fails, for a body that has already been admitted.
    pub(super) fn unlimited() -> Self {
        Self {
            pool: None,
            limit: usize::MAX,
            used_bytes: 0.into(),
            allowed_bytes: usize::MAX.into(),
            reserved_bytes: 0.into(),
            reservation_step: 0,
            failed_at: None.into(),
        }
    }

    /// Counts `bytes` that are about to be allocated. Returns false if they must not be.
    #[inline]
    pub(super) fn try_charge(&self, bytes: usize) -> bool {
        self.used_bytes.set(self.used_bytes.get().saturating_add(bytes));
        self.used_bytes.get() < self.allowed_bytes.get() || self.extend_reservation()
    }

    /// As [`try_charge`](Self::try_charge), with the 413 reply as the error.
    #[inline]
    pub(super) fn charge(&self, bytes: usize) -> Result<(), Reply> {
        if self.try_charge(bytes) { Ok(()) } else { Err(self.build_rejection()) }
    }

    /// Counts one element of the list of items, and makes room for it.
    ///
    /// The element counts twice, because the items are moved to a second list while the first still has its capacity.
    #[inline]
    pub(super) fn reserve_item<T>(&self, items: &mut Vec<T>) -> Result<(), Reply> {
        self.charge(2 * size_of::<T>() + size_of::<T>() / 8)?;
        if items.len() == items.capacity() && size_of_val(items.as_slice()) >= UNRESERVED_BYTES {
            items.reserve_exact(items.len() / 8 + 1);
        }
        Ok(())
    }

    #[cold]
    fn extend_reservation(&self) -> bool {
        let Some(pool) = self.pool.filter(|_| !self.has_failed()) else { return !self.has_failed() };
        let missing_bytes = (self.used_bytes.get() - self.reserved_bytes.get()).saturating_add(1);
        let granted_bytes = pool.reserve(missing_bytes, missing_bytes.max(self.reservation_step), self.limit);
        self.reserved_bytes.set(self.reserved_bytes.get() + granted_bytes);
        self.allowed_bytes.set(if granted_bytes == 0 { 0 } else { self.reserved_bytes.get() });
        self.failed_at.set((granted_bytes == 0).then(|| self.used_bytes.get()));
        granted_bytes > 0
    }

    #[cold]
    pub(super) fn build_rejection(&self) -> Reply {
        let advice = "send it in smaller parts, or raise `Limits::buffered_bytes`";
        Reply::text(413, format!("the body decodes to more than {} bytes of memory; {advice}", self.limit))
    }

    #[inline]
    pub(super) fn get_used_bytes(&self) -> usize {
        self.used_bytes.get()
    }

    /// Lowers the count to `used_bytes`, an earlier value, because all that was allocated since then has been freed.
    #[inline]
    pub(super) fn rewind(&self, used_bytes: usize) {
        self.used_bytes.set(used_bytes);
    }

    #[inline]
    pub(super) fn has_failed(&self) -> bool {
        self.failed_at.get().is_some()
    }

    /// Returns `Some` if a charge failed only because of other requests' reservations, so that a retry can succeed.
    pub(super) fn get_shortage(&self) -> Option<Shortage> {
        let needed_bytes = self.failed_at.get().filter(|&bytes| bytes < self.limit)?;
        Some(Shortage { max_reserved_bytes: self.limit.saturating_sub(needed_bytes.saturating_mul(2)) })
    }

    /// Keeps the used part of the reservation until [`MemoryPool::release_request`] is called with `serial`.
    pub(super) fn commit(&self, serial: u64) {
        let kept_bytes = self.used_bytes.get().min(self.reserved_bytes.get());
        if let Some(pool) = self.pool.filter(|_| kept_bytes > 0) {
            pool.state.lock().bytes_by_serial.insert(serial, kept_bytes);
            self.reserved_bytes.set(self.reserved_bytes.get() - kept_bytes);
        }
    }
}

impl Drop for MemoryMeter<'_> {
    fn drop(&mut self) {
        if let Some(pool) = self.pool.filter(|_| self.reserved_bytes.get() > 0) {
            pool.release(self.reserved_bytes.get());
        }
    }
}
