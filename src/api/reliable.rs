//! The implementation of [`Reliable`], the wrapper that adds retries and dead letters to any spout.

use std::ops::Range;
use std::time::Duration;

use serde_json::Value;

use super::spout::Reliable;
use crate::base::copier::Copier;
use crate::storage::{Restored, Snapshot};
use crate::{Context, Emitter, Failure, Needs, Next, Outcome, Spout, Tracking};

/// A tuple that has failed on every attempt. See
/// [`Topology::spout_with_dead_letters`](crate::Topology::spout_with_dead_letters).
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct DeadLetter<T> {
    /// The tuple, as the spout emitted it.
    pub item: T,
    /// The failure of its last attempt.
    pub failure: Failure,
    /// The number of attempts.
    pub attempts: u32,
}

impl<S: Spout<Item: Clone>> Reliable<S> {
    #[inline]
    fn request_retries(&self, out: &mut Emitter<S::Item>) {
        if out.retry.is_none() {
            out.request_retries(self.policy, Some(Copier::default()), self.tracking().unwrap_or_default());
        }
    }

    /// Sets the maximum number of pending tuples, including those awaiting a retry. Default: the spout's own, or
    /// 16,384.
    #[must_use]
    pub fn max_pending(mut self, tuples: usize) -> Self {
        self.max_pending = Some(tuples);
        self
    }

    /// Sets the [message timeout](Tracking::timeout); `None` disables it. Default: the spout's own, or 30 s.
    #[must_use]
    pub fn timeout(mut self, timeout: impl Into<Option<Duration>>) -> Self {
        self.timeout = Some(timeout.into());
        self
    }

    /// Sets the maximum number of retries, including those during an outage. Default: 10, excluding those in an outage.
    #[must_use]
    pub fn retries(mut self, retries: u32) -> Self {
        self.policy = self.policy.retries(retries);
        self
    }

    /// Sets the delay before the first retry, which doubles for each further one up to `longest`. Default: 10 ms and 5
    /// s.
    #[must_use]
    pub fn backoff(mut self, first: Duration, longest: Duration) -> Self {
        self.policy = self.policy.backoff(first, longest);
        self
    }
}

impl<S: Spout<Item: Clone>> Spout for Reliable<S> {
    type Item = S::Item;

    fn tracking(&self) -> Option<Tracking> {
        let own = self.spout.tracking().unwrap_or_default();
        Some(Tracking {
            max_pending: self.max_pending.unwrap_or(own.max_pending),
            timeout: self.timeout.unwrap_or(own.timeout),
        })
    }

    fn is_live(&self) -> bool {
        self.spout.is_live()
    }

    fn keeps_overdue_tuples(&self) -> bool {
        self.spout.keeps_overdue_tuples()
    }

    fn is_blocking(&self) -> bool {
        self.spout.is_blocking()
    }

    fn needs(&self) -> Needs {
        self.spout.needs()
    }

    fn open(&mut self, cx: &mut Context) -> Outcome {
        self.spout.open(cx)
    }

    fn next(&mut self, out: &mut Emitter<S::Item>) -> Outcome<Next> {
        self.request_retries(out);
        self.spout.next(out)
    }

    fn drain(&mut self, out: &mut Emitter<S::Item>) -> Outcome<Next> {
        self.request_retries(out);
        self.spout.drain(out)
    }

    fn ack(&mut self, ids: Range<u64>) {
        self.spout.ack(ids);
    }

    fn fail(&mut self, id: u64, failure: Failure) -> Result<(), Failure> {
        self.spout.fail(id, failure)
    }

    fn on_timeout(&mut self, id: u64) {
        self.spout.on_timeout(id);
    }

    fn on_final_failure(&mut self, id: u64, failure: &Failure) {
        self.spout.on_final_failure(id, failure);
    }

    fn reject(&mut self, id: u64, failure: Failure) -> Result<(), Failure> {
        self.spout.reject(id, failure)
    }

    fn describe(&mut self, id: u64, failure: &Failure) -> Option<Value> {
        self.spout.describe(id, failure)
    }

    fn decode(&mut self, data: &Value) -> Outcome<Vec<S::Item>> {
        self.spout.decode(data)
    }

    fn save(&mut self, state: &mut Snapshot) -> Outcome {
        self.spout.save(state)
    }

    fn save_unfinished(&mut self, ids: &[u64], state: &mut Snapshot) -> Outcome<bool> {
        self.spout.save_unfinished(ids, state)
    }

    fn committed(&mut self) {
        self.spout.committed();
    }

    fn acks_after_checkpoint(&self) -> bool {
        self.spout.acks_after_checkpoint()
    }

    fn restore(&mut self, state: &Restored) -> Outcome {
        self.spout.restore(state)
    }

    fn queued(&self) -> usize {
        self.spout.queued()
    }

    fn close(&mut self, cx: &Context) -> Outcome {
        self.spout.close(cx)
    }
}
