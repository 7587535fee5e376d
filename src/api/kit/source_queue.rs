//! The consumer side of a bounded queue into a spout.

use std::collections::vec_deque::Drain;
use std::ops::Range;
use std::sync::Arc;
use std::task::{Poll, Waker};

use super::PendingRanges;
use super::input_handle::{InputHandle, QueueState, ResultSlot};
use crate::api::control::Control;
use crate::sync::watch::Watch;
use crate::{Context, Emitter, Failure, Next, Outcome};

/// A bounded queue from any number of threads into a spout. It wakes the spout's task, and blocks senders when full.
///
/// Call each method from the [`Spout`](crate::Spout) method that its description names. [`ack`](Self::ack) and
/// [`fail`](Self::fail) matter only for [receipts](InputHandle::send_with_receipt), and assume that the spout emits
/// each item as one tuple, and no other tuples. Dropping the queue closes it and fails the outstanding receipts.
///
/// ```
/// use spoutline::kit::SourceQueue;
/// use spoutline::{Config, Context, Emitter, Next, Outcome, Spout, Topology, sink};
///
/// struct Readings(SourceQueue<u32>);
///
/// impl Spout for Readings {
///     type Item = u32;
///
///     fn open(&mut self, cx: &mut Context) -> Outcome {
///         self.0.open(cx)
///     }
///
///     fn next(&mut self, out: &mut Emitter<u32>) -> Outcome<Next> {
///         Ok(self.0.emit(out))
///     }
///
///     fn drain(&mut self, out: &mut Emitter<u32>) -> Outcome<Next> {
///         self.0.close();
///         self.next(out)
///     }
/// }
///
/// let (handle, queue) = SourceQueue::new(2);
/// std::thread::spawn(move || (0..5).try_for_each(|reading| handle.send(reading)));
/// let (readings, collect) = sink::collect();
/// let topology = Topology::new("sensor");
/// topology.spout("readings", Readings(queue)).sink("collect", collect);
/// topology.start(Config::default())?.join()?;
/// assert_eq!(readings.take(), [0, 1, 2, 3, 4]);
/// # Ok::<(), spoutline::Error>(())
/// ```
pub struct SourceQueue<T> {
    state: Arc<Watch<QueueState<T>>>,
    /// The receipts of the items that have left the queue.
    receipts: PendingRanges<ResultSlot>,
    waker: Waker,
    /// Tells whether the job is paused. Set in `open`.
    control: Option<Arc<Control>>,
}

impl<T> SourceQueue<T> {
    /// Creates a queue for up to `capacity` items, and the handle that sends to it.
    pub fn new(capacity: usize) -> (InputHandle<T>, Self) {
        let state = Arc::new(Watch::new(QueueState::new(capacity)));
        let (handle, waker) = (InputHandle::new(state.clone()), Waker::noop().clone());
        (handle, Self { state, receipts: PendingRanges::default(), waker, control: None })
    }

    /// For `open`: registers the task to wake when an item arrives.
    ///
    /// # Errors
    /// If `capacity` is 0.
    pub fn open(&mut self, cx: &Context) -> Outcome {
        (self.waker, self.control) = (cx.waker(), Some(cx.control.clone()));
        match self.state.read(|state| state.capacity) {
            0 => Err("its input queue's `capacity` is 0; it must be at least 1".into()),
            _ => Ok(()),
        }
    }

    /// For `next`: emits up to [`Emitter::room`] items, and returns what `next` should return.
    ///
    /// The result is [`Next::Done`] once the queue is empty and either is closed or has no handle left.
    pub fn emit(&mut self, out: &mut Emitter<T>) -> Next {
        let receipt_count = self.receipts.len();
        let next = self.take(out.room(), |items| _ = out.emit_all(items));
        // With a state directory, a receipt waits for a checkpoint.
        if self.receipts.len() > receipt_count {
            out.request_checkpoint();
        }
        next
    }

    /// Like [`emit`](Self::emit), but passes up to `max_count` items to `consume`, which runs under the queue's lock.
    pub fn take(&mut self, max_count: usize, consume: impl FnOnce(Drain<'_, T>)) -> Next {
        let polled = self.state.poll(&self.waker, |state| {
            if state.items.is_empty() {
                return state.is_closed.then_some(Next::Done);
            }
            // Checked under the lock: an item that was sent after `pause` returned must not be emitted by
            // a call in progress.
            if self.control.as_ref().is_some_and(|control| control.is_input_suspended()) {
                return Some(Next::More);
            }
            consume(state.items.drain(..max_count.min(state.items.len())));
            let end_id = state.accepted_count - state.items.len() as u64;
            let receipt_count = state.receipts.partition_point(|&(id, _)| id < end_id);
            state.receipts.drain(..receipt_count).for_each(|(id, slot)| self.receipts.insert(id..id + 1, slot));
            Some(Next::More)
        });
        if let Poll::Ready(next) = polled { next } else { Next::Idle }
    }

    /// For `drain` and `close`: rejects further items. Those in the queue can still be emitted.
    pub fn close(&self) {
        self.state.update(|state| state.is_closed = true);
    }

    /// For `ack`: completes the receipts of the tuples `ids`.
    pub fn ack(&mut self, ids: Range<u64>) {
        self.receipts.settle(ids, |receipt| receipt.value.result.update(|result| *result = Some(Ok(()))));
    }

    /// For `fail` and `reject`: passes `failure` to the receipt of the tuple `id`.
    ///
    /// # Errors
    /// Returns `failure` if the tuple has no receipt, or if its receipt has been dropped.
    pub fn fail(&mut self, id: u64, failure: Failure) -> Result<(), Failure> {
        let mut slot = None;
        self.receipts.settle(id..id + 1, |receipt| slot = Some(receipt.value));
        let Some(slot) = slot.filter(|slot| Arc::strong_count(slot) > 1) else { return Err(failure) };
        slot.result.update(|result| *result = Some(Err(failure)));
        Ok(())
    }

    /// For `on_final_failure`: if the tuple `id` is a [`Call`](crate::Call), makes `failure` its result.
    pub fn record_final_failure(&self, id: u64, failure: &Failure) {
        if let Some(slot) = self.receipts.get(id).and_then(|receipt| receipt.value.call_slot.as_ref()) {
            slot.set_failure(failure);
        }
    }

    /// For `queued`: the number of items in the queue.
    pub fn count_queued(&self) -> usize {
        self.state.read(|state| state.items.len())
    }
}

impl<T> Drop for SourceQueue<T> {
    fn drop(&mut self) {
        // The items are dropped outside the lock, because that runs user code.
        let (_items, queued_receipts) = self.state.update(|state| {
            state.is_closed = true;
            (std::mem::take(&mut state.items), std::mem::take(&mut state.receipts))
        });
        let queued_slots = queued_receipts.into_iter().map(|(_, slot)| slot);
        for slot in self.receipts.drain().map(|receipt| receipt.value).chain(queued_slots) {
            slot.result.update(|result| *result = Some(Err(Failure::STOPPED)));
        }
    }
}

opaque_debug!(SourceQueue<T>);
