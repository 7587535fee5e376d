//! The handle through which the host application receives a job's output, and the sink that feeds it.

use std::sync::Arc;
use std::task::Waker;
use std::time::{Duration, Instant};

use crate::api::kit::{CloseGuard, QueueState};
use crate::base::dataflow::StageTraits;
use crate::base::time::deadline_after;
use crate::sync::watch::Watch;
use crate::{Bolt, Context, Outcome, Output};

/// Makes a handle to receive with, and the sink that feeds it.
///
/// Once `capacity` tuples are waiting, the sink applies back-pressure. A tuple is acked when
/// it can be received. If every clone of the handle is dropped, the next tuple stops the job.
pub fn output<T>(capacity: usize) -> (OutputHandle<T>, OutputSink<T>) {
    let queue = Arc::new(Watch::new(QueueState::new(capacity)));
    let create_guard = || Arc::new(CloseGuard(queue.clone()));
    let (buffered, waker) = (Vec::new(), Waker::noop().clone());
    (OutputHandle(create_guard()), OutputSink { guard: create_guard(), buffered, waker, is_finished: false })
}

/// Like [`output()`] with no limit, for tests and finite jobs: join the job, then [`take`](OutputHandle::take) it all.
pub fn collect<T>() -> (OutputHandle<T>, OutputSink<T>) {
    output(usize::MAX)
}

/// Returns `Some(None)` at the end of the stream, and `None` if the caller must wait.
fn pop_item<T>(queue: &mut QueueState<T>) -> Option<Option<T>> {
    queue.items.pop_front().map(Some).or(queue.is_closed.then_some(None))
}

/// Receives a job's output on any thread. Each tuple goes to only one clone of the handle. Iterating over the handle
/// ends when the job does.
pub struct OutputHandle<T>(Arc<CloseGuard<T>>);

impl<T> OutputHandle<T> {
    /// The next tuple, if one is waiting.
    pub fn try_recv(&self) -> Option<T> {
        self.0.0.update(|queue| queue.items.pop_front())
    }

    /// Waits for the next tuple. `None` once the job has ended and all are taken.
    pub fn recv(&self) -> Option<T> {
        self.0.0.wait(pop_item)
    }

    /// Like [`recv`](Self::recv), but also returns `None` after `timeout`.
    pub fn recv_timeout(&self, timeout: Duration) -> Option<T> {
        self.0.0.wait_until(Some(deadline_after(Instant::now(), timeout)), pop_item).flatten()
    }

    /// Like [`recv`](Self::recv), for an async host. Dropping the future loses nothing.
    pub async fn recv_async(&self) -> Option<T> {
        self.0.0.until(pop_item).await
    }

    /// Waits for a tuple, and takes all that are waiting. Much cheaper than receiving them one by one.
    pub fn recv_batch(&self) -> Option<Vec<T>> {
        self.0.0.wait(|queue| match queue.items.is_empty() {
            true => queue.is_closed.then_some(None),
            false => Some(Some(std::mem::take(&mut queue.items).into())),
        })
    }

    /// Takes all the tuples that are waiting, without waiting for any.
    pub fn take(&self) -> Vec<T> {
        self.0.0.update(|queue| std::mem::take(&mut queue.items).into())
    }
}

impl<T> Clone for OutputHandle<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<T> IntoIterator for OutputHandle<T> {
    type Item = T;
    type IntoIter = IntoIter<T>;

    fn into_iter(self) -> IntoIter<T> {
        IntoIter(self)
    }
}

/// An [`OutputHandle`] as a blocking iterator.
pub struct IntoIter<T>(OutputHandle<T>);

impl<T> Iterator for IntoIter<T> {
    type Item = T;

    fn next(&mut self) -> Option<T> {
        self.0.recv()
    }
}

/// The sink that [`output()`] makes.
pub struct OutputSink<T> {
    guard: Arc<CloseGuard<T>>,
    /// The tuples since the last `flush`, which enqueues them under one lock.
    buffered: Vec<T>,
    waker: Waker,
    is_finished: bool,
}

impl<T> Clone for OutputSink<T> {
    fn clone(&self) -> Self {
        Self { guard: self.guard.clone(), buffered: Vec::new(), waker: self.waker.clone(), ..*self }
    }
}

impl<T: Send + 'static> Bolt<T> for OutputSink<T> {
    type Out = ();

    fn get_traits(&self) -> StageTraits {
        StageTraits::INFALLIBLE
    }

    fn needs(&self) -> crate::Needs {
        crate::Needs::default().refuse("its handle is in another process; use an HTTP sink or Pub/Sub")
    }

    fn open(&mut self, cx: &mut Context) -> Outcome {
        self.waker = cx.waker();
        let capacity = self.guard.0.read(|queue| queue.capacity);
        if capacity == 0 { Err("`sink::output`: `capacity` is 0; it must be at least 1".into()) } else { Ok(()) }
    }

    fn ready(&mut self) -> bool {
        let has_capacity =
            |queue: &QueueState<T>| queue.is_closed || queue.items.len() + self.buffered.len() < queue.capacity;
        self.is_finished || self.guard.0.poll_condition(&self.waker, has_capacity)
    }

    #[inline]
    fn execute(&mut self, item: T, _: &mut Output<()>) -> Outcome {
        self.buffered.push(item);
        Ok(())
    }

    fn flush(&mut self, _: &mut Output<()>) -> Outcome {
        if !self.buffered.is_empty() {
            let enqueue =
                |queue: &mut QueueState<T>| (!queue.is_closed).then(|| queue.items.extend(self.buffered.drain(..)));
            self.guard.0.update(enqueue).ok_or("its output handle was dropped")?;
        }
        Ok(())
    }

    fn finish(&mut self, _: &mut Output<()>) -> Outcome {
        self.is_finished = true;
        Ok(())
    }
}

opaque_debug!(OutputHandle<T>, OutputSink<T>, IntoIter<T>);
