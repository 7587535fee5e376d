//! A spout that emits a test's items, and records each tuple's outcome.

use std::ops::Range;
use std::sync::Arc;
use std::task::{Poll, Waker};

use crate::sync::watch::Watch;
use crate::{Context, Emitter, Failure, Next, Outcome, Spout, Tracking};

/// Creates a feed and its spout, which is tracked with the default limits and ends when the job drains.
pub fn feed<T>() -> (Feed<T>, FeedSpout<T>) {
    let state =
        Arc::new(Watch::new(FeedState { queued: Vec::new(), sent_count: 0, acked: Vec::new(), failed: Vec::new() }));
    (Feed(state.clone()), FeedSpout { state, waker: Waker::noop().clone() })
}

struct FeedState<T> {
    queued: Vec<T>,
    sent_count: u64,
    acked: Vec<u64>,
    failed: Vec<(u64, Failure)>,
}

/// Sends items to a [`FeedSpout`], and reports their outcomes.
pub struct Feed<T>(Arc<Watch<FeedState<T>>>);

impl<T> Feed<T> {
    /// Queues `item` without blocking, and returns its id. Ids are consecutive from 0.
    pub fn send(&self, item: T) -> u64 {
        self.0.update(|state| {
            state.queued.push(item);
            state.sent_count += 1;
            state.sent_count - 1
        })
    }

    /// Returns the ids acked so far, in the order of their acks.
    pub fn acked(&self) -> Vec<u64> {
        self.0.read(|state| state.acked.clone())
    }

    /// Returns the ids that have failed permanently so far, each with its failure.
    pub fn failed(&self) -> Vec<(u64, Failure)> {
        self.0.read(|state| state.failed.clone())
    }
}

/// The spout that [`feed()`] returns.
pub struct FeedSpout<T> {
    state: Arc<Watch<FeedState<T>>>,
    waker: Waker,
}

impl<T: Send + 'static> Spout for FeedSpout<T> {
    type Item = T;

    fn tracking(&self) -> Option<Tracking> {
        Some(Tracking::default())
    }

    fn open(&mut self, cx: &mut Context) -> Outcome {
        self.waker = cx.waker();
        Ok(())
    }

    fn next(&mut self, out: &mut Emitter<T>) -> Outcome<Next> {
        let taken = self
            .state
            .poll(&self.waker, |state| (!state.queued.is_empty()).then(|| out.emit_all(state.queued.drain(..))));
        Ok(if taken == Poll::Pending { Next::Idle } else { Next::More })
    }

    fn drain(&mut self, out: &mut Emitter<T>) -> Outcome<Next> {
        self.next(out).map(|_| Next::Done)
    }

    fn ack(&mut self, ids: Range<u64>) {
        self.state.update(|state| state.acked.extend(ids));
    }

    fn fail(&mut self, id: u64, failure: Failure) -> Result<(), Failure> {
        self.state.update(|state| state.failed.push((id, failure)));
        Ok(())
    }

    fn reject(&mut self, id: u64, failure: Failure) -> Result<(), Failure> {
        self.fail(id, failure)
    }

    fn queued(&self) -> usize {
        self.state.read(|state| state.queued.len())
    }
}

opaque_debug!(Feed<T>, FeedSpout<T>);
