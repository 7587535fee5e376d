//! The spout that emits an iterator's items at a fixed rate.

use std::time::{Duration, Instant};

use serde_json::Value;

use super::iter::{Iter, iter};
use crate::base::time::deadline_after;
use crate::storage::{Restored, Snapshot};
use crate::{Context, Emitter, Failure, Next, Outcome, Spout};

/// Emits what `items` yields, `per_second` of them each second, and ends when the iterator ends.
///
/// Item `n` is due `n / per_second` seconds after the first. After back-pressure or a pause, the spout catches up.
/// It stores its position as [`iter()`] does, and restarts its schedule at each start.
pub fn rate<I: IntoIterator>(per_second: f64, items: I) -> Rate<I::IntoIter> {
    Rate { inner: iter(items), per_second, started_at: None, emitted_count: 0 }
}

/// The spout that [`rate()`] makes.
#[derive(Clone, Debug)]
pub struct Rate<I: Iterator> {
    inner: Iter<I>,
    per_second: f64,
    started_at: Option<Instant>,
    emitted_count: u64,
}

impl<I: Iterator> Rate<I> {
    /// As [`Iter::resumable`]. Default: `true`, but the job fails to start if an iterator that had ended has grown.
    #[must_use]
    pub fn resumable(self, resumable: bool) -> Self {
        Self { inner: self.inner.resumable(resumable), ..self }
    }
}

impl<I: Iterator<Item: Send + 'static> + Send + 'static> Spout for Rate<I> {
    type Item = I::Item;

    fn open(&mut self, _: &mut Context) -> Outcome {
        if self.per_second > 0.0 && self.per_second.is_finite() {
            return Ok(());
        }
        Err(format!("the rate is {}; it must be a finite number above 0", self.per_second).into())
    }

    fn next(&mut self, out: &mut Emitter<I::Item>) -> Outcome<Next> {
        let started_at = *self.started_at.get_or_insert(out.now());
        let due_count = (((out.now() - started_at).as_secs_f64() * self.per_second) as u64).saturating_add(1);
        let count = (due_count - self.emitted_count).min(out.room() as u64);
        self.emitted_count += count;
        if self.inner.emit(count as usize, out) || self.inner.is_exhausted() {
            return Ok(Next::Done);
        }
        // A nanosecond late, so that rounding cannot leave the item just short of due.
        let delay =
            Duration::try_from_secs_f64(self.emitted_count as f64 / self.per_second + 1e-9).unwrap_or(Duration::MAX);
        Ok(if self.emitted_count < due_count { Next::More } else { Next::At(deadline_after(started_at, delay)) })
    }

    fn describe(&mut self, id: u64, failure: &Failure) -> Option<Value> {
        self.inner.describe(id, failure)
    }

    fn decode(&mut self, data: &Value) -> Outcome<Vec<I::Item>> {
        self.inner.decode(data)
    }

    fn save(&mut self, state: &mut Snapshot) -> Outcome {
        self.inner.save(state)
    }

    fn save_unfinished(&mut self, ids: &[u64], state: &mut Snapshot) -> Outcome<bool> {
        self.inner.save_unfinished(ids, state)
    }

    fn restore(&mut self, state: &Restored) -> Outcome {
        self.inner.restore(state)
    }
}
