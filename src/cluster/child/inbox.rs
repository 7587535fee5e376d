//! Input from Storm that no task has consumed yet: one queue for each remote input, with a shared limit in bytes.

use std::collections::VecDeque;
use std::task::{Poll, Waker};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};

use super::encoded_batch::BatchHeader;
use super::protocol::Emit;

/// At this size, the reader thread blocks or expired batches are evicted. See `Inbox::eviction_timeout`.
const MAX_BYTES: usize = 64 << 20;

/// The minimum interval between two scans for expired batches.
const EVICTION_INTERVAL: Duration = Duration::from_millis(100);

/// One Storm tuple: an encoded batch or a progress update.
pub(super) struct Delivery {
    /// Storm's tuple id. `None` for a progress update, which is acked on arrival.
    pub(super) id: Option<String>,
    pub(super) header: BatchHeader,
    pub(super) bytes: Vec<u8>,
    /// The offset in `bytes` of the next tuple to decode.
    pub(super) offset: usize,
    /// The flow-control receipt to emit when this delivery is dequeued, if the sender requested one.
    pub(super) receipt: Option<Box<Emit>>,
    pub(super) received_at: Instant,
}

impl Delivery {
    fn size_in_bytes(&self) -> usize {
        size_of::<Self>() + self.bytes.len()
    }
}

#[derive(Default)]
pub(super) struct Inbox {
    state: Mutex<InboxState>,
    not_full: Condvar,
    /// The message timeout, if this process also sends tuples and so receives flow-control receipts. The reader thread
    /// must then never block on a full inbox, or a receipt could be stuck behind tuples that wait for its credit.
    /// Senders bound what arrives within one timeout, and [`evict_expired`](Self::evict_expired) removes older batches.
    eviction_timeout: Option<Duration>,
}

#[derive(Default)]
struct InboxState {
    queues: Vec<Queue>,
    bytes: usize,
    /// Set when tuples arrive for a queue that has ended, because Storm has restarted a spout. This process must then
    /// start a new job for them.
    needs_restart: bool,
    last_eviction: Option<Instant>,
}

#[derive(Default)]
struct Queue {
    deliveries: VecDeque<Delivery>,
    waker: Option<Waker>,
    ended: bool,
}

impl Inbox {
    pub(super) fn new(eviction_timeout: Option<Duration>) -> Self {
        Self { eviction_timeout, ..Self::default() }
    }

    /// Creates `queue` if necessary, and registers `waker` to be woken when a delivery is added to it.
    pub(super) fn register_waker(&self, queue: usize, waker: Waker) {
        let queues = &mut self.state.lock().queues;
        queues.resize_with(queues.len().max(queue + 1), Queue::default);
        queues[queue].waker = Some(waker);
    }

    /// Adds `delivery` to a registered `queue`. Blocks while the inbox is full, unless it has an `eviction_timeout`.
    ///
    /// Discards a progress update for a queue that has ended, and returns its receipt for the caller to emit.
    pub(super) fn deliver(&self, queue: usize, delivery: Delivery) -> Option<Box<Emit>> {
        let mut state = self.state.lock();
        self.not_full.wait_while(&mut state, |state| state.bytes >= MAX_BYTES && self.eviction_timeout.is_none());
        if state.queues[queue].ended {
            if delivery.id.is_none() && !state.needs_restart {
                return delivery.receipt;
            }
            state.needs_restart = true;
            state.queues.iter().flat_map(|queue| &queue.waker).for_each(Waker::wake_by_ref);
        }
        state.bytes += delivery.size_in_bytes();
        let Queue { deliveries, waker, .. } = &mut state.queues[queue];
        deliveries.push_back(delivery);
        waker.iter().for_each(Waker::wake_by_ref);
        None
    }

    /// If the inbox is full, removes the progress updates and the spouts' batches that are older than
    /// `eviction_timeout`, since their senders resend both. Returns each with its queue index.
    ///
    /// A bolt's batches are kept: they may contain unanchored tuples, and the bolt's credit bounds their size.
    pub(super) fn evict_expired(&self, now: Instant) -> Vec<(usize, Delivery)> {
        let (state, mut evicted) = (&mut *self.state.lock(), Vec::new());
        let is_due = state.bytes >= MAX_BYTES && state.last_eviction.is_none_or(|last| now - last >= EVICTION_INTERVAL);
        let Some(timeout) = self.eviction_timeout.filter(|_| is_due) else { return evicted };
        state.last_eviction = Some(now);
        for (index, queue) in state.queues.iter_mut().enumerate() {
            let mut has_gap = false;
            for mut delivery in std::mem::take(&mut queue.deliveries) {
                if now - delivery.received_at > timeout
                    && (delivery.id.is_none() || delivery.header.payload.slice.is_some())
                {
                    has_gap |= delivery.id.is_some();
                    state.bytes -= delivery.size_in_bytes();
                    evicted.push((index, delivery));
                } else {
                    // A watermark must not overtake the replay of an evicted batch.
                    delivery.header.progress.watermark.take_if(|_| has_gap);
                    queue.deliveries.push_back(delivery);
                }
            }
        }
        evicted
    }

    /// Takes the next delivery of `queue`, or `None` once it has ended.
    ///
    /// `senders_ended` is whether every task that sends to `queue` has reported `StreamState::Ended`.
    pub(super) fn pop(&self, queue: usize, senders_ended: bool) -> Poll<Option<Delivery>> {
        let state = &mut *self.state.lock();
        let queue = &mut state.queues[queue];
        if state.needs_restart || (senders_ended && queue.deliveries.is_empty()) {
            queue.ended = true;
            return Poll::Ready(None);
        }
        let Some(delivery) = queue.deliveries.pop_front() else { return Poll::Pending };
        state.bytes -= delivery.size_in_bytes();
        self.not_full.notify_one();
        Poll::Ready(Some(delivery))
    }

    pub(super) fn is_full(&self) -> bool {
        self.state.lock().bytes >= MAX_BYTES
    }

    /// Call after the job has ended. Returns whether tuples are waiting for a new job, and if so reopens the queues.
    pub(super) fn reopen(&self) -> bool {
        let state = &mut *self.state.lock();
        if state.needs_restart {
            state.queues.iter_mut().for_each(|queue| queue.ended = false);
        }
        std::mem::take(&mut state.needs_restart)
    }
}

#[cfg(test)]
mod tests {
    use super::super::encoded_batch::{BatchSlice, PayloadInfo};
    use super::*;

    #[test]
    fn full_inbox_evicts_expired_spout_batches_and_keeps_bolt_batches() {
        let (timeout, start) = (Duration::from_secs(30), Instant::now());
        let inbox = Inbox::new(Some(timeout));
        inbox.register_waker(0, Waker::noop().clone());
        for (id, slice, received_at) in [
            ("bolt", None, start),
            ("stale", Some(BatchSlice { batch_id: 0, offset: 0 }), start),
            ("fresh", Some(BatchSlice { batch_id: 1, offset: 0 }), start + timeout),
        ] {
            let header = BatchHeader {
                payload: PayloadInfo { tuple_count: 1, attempt: 1, tracked: true, slice },
                ..BatchHeader::default()
            };
            let bytes = vec![0; MAX_BYTES / 2];
            inbox.deliver(0, Delivery { id: Some(id.into()), header, bytes, offset: 0, receipt: None, received_at });
        }
        let evicted = inbox
            .evict_expired(start + timeout + EVICTION_INTERVAL)
            .into_iter()
            .map(|(_, delivery)| delivery.id.unwrap());
        assert_eq!(evicted.collect::<Vec<_>>(), ["stale"]);
    }
}
