//! [`Query`], the handle with which the host reads a stage's state.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{self, Poll};
use std::time::{Duration, Instant};

use parking_lot::{Mutex, RwLock};

use super::coordinator::{Completion, Coordinator, QueryId};
use super::error::QueryError;
use crate::base::time::deadline_after;
use crate::sync::watch::Watch;
use crate::window::key::Key;
use crate::window::results::Windowed;
use crate::{Context, Outcome};

/// A function that runs when the queried stage opens. The stage keeps its result until the job ends.
type OpenHook = Box<dyn FnOnce(&Context) -> Outcome<Box<dyn Send>> + Send>;

pub(super) type OpenHooks = Arc<Mutex<Vec<OpenHook>>>;

/// Reads the state of a keyed stage from any thread. A key of type `K` has a value of type `V`.
///
/// Attach it with [`Events::queryable`](crate::window::Events::queryable) or
/// [`Windows::queryable`](crate::window::Windows::queryable). A result includes every event that an input handle or a
/// listener had accepted when the query started, and after a restart every event in the journal.
///
/// ```
/// use std::time::Duration;
///
/// use spoutline::window::Query;
/// use spoutline::{Config, Topology, sink, spout};
///
/// let (input, spout) = spout::input::<(String, u64)>(1024);
/// let usage = Query::<String, u64>::new();
/// let topology = Topology::new("usage");
/// topology
///     .spout("calls", spout)
///     .key_by_ref(|call| &call.0)
///     .queryable(&usage)
///     .map_with_state(Duration::MAX, |total, call| *total += call.1)
///     .sink("end", sink::for_each(|()| ()));
/// let job = topology.start(Config::default())?;
///
/// input.send(("acme".into(), 3))?;
/// assert_eq!((usage.get("acme")?, usage.get("other")?), (3, 0));
/// drop(input);
/// job.join()?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct Query<K, V> {
    submitter: Arc<Submitter<K, V>>,
    pub(super) open_hooks: OpenHooks,
}

/// A [`Query`] of a window whose aggregate has the result `V`. It gives a key's open and retained windows, in order of
/// their starts.
pub type WindowQuery<K, V> = Query<K, Vec<Windowed<K, V>>>;

impl<K, V> Query<K, V> {
    /// Creates a handle that is attached to no stage yet.
    pub fn new() -> Self {
        Self { submitter: Arc::new(Submitter(RwLock::new(None))), open_hooks: Arc::default() }
    }

    #[cfg(feature = "http")]
    pub(crate) fn add_open_hook(&self, hook: impl FnOnce(&Context) -> Outcome<Box<dyn Send>> + Send + 'static) {
        self.open_hooks.lock().push(Box::new(hook));
    }

    /// Unlike a clone of the handle, the result does not own the open hooks, so a hook's owner can keep it.
    #[cfg(feature = "http")]
    pub(crate) fn get_submitter(&self) -> Arc<Submitter<K, V>> {
        self.submitter.clone()
    }

    /// Sends all further queries to `coordinator`. Returns `false` if the handle belongs to a stage that still runs.
    pub(super) fn try_attach(&self, coordinator: &Arc<Coordinator<K, V>>) -> bool {
        let mut current = self.submitter.0.write();
        let is_free = !current.as_ref().is_some_and(|current| current.is_running());
        if is_free {
            *current = Some(coordinator.clone());
        }
        is_free
    }
}

impl<K: Key, V: Send + 'static> Query<K, V> {
    /// Returns the value of `key`. Blocks until the input that precedes the call has reached the state.
    ///
    /// Never call it from a stage of the same job, or from the thread that steps a [`SteppedJob`](crate::SteppedJob).
    ///
    /// # Errors
    /// Any [`QueryError`] except `Timeout`.
    pub fn get<Q: ToOwned<Owned = K> + ?Sized>(&self, key: &Q) -> Result<V, QueryError> {
        self.get_async(key).wait_until(None).unwrap_or(Err(QueryError::Timeout))
    }

    /// Like [`get`](Self::get), but blocks for at most `timeout`.
    ///
    /// # Errors
    /// Any [`QueryError`].
    pub fn get_timeout<Q: ToOwned<Owned = K> + ?Sized>(&self, key: &Q, timeout: Duration) -> Result<V, QueryError> {
        let deadline = deadline_after(Instant::now(), timeout);
        self.get_async(key).wait_until(Some(deadline)).unwrap_or(Err(QueryError::Timeout))
    }

    /// Like [`get`](Self::get), without blocking. The query starts now, not when the future is first polled.
    pub fn get_async<Q: ToOwned<Owned = K> + ?Sized>(&self, key: &Q) -> PendingQuery<K, V> {
        let slot = Arc::new(Watch::new(None));
        let filled_slot = slot.clone();
        let submission =
            self.submitter.submit(key.to_owned(), move |result| filled_slot.update(|slot| *slot = Some(result)));
        PendingQuery { slot, submission }
    }
}

/// Sends queries to the stage that a handle was last attached to.
pub(crate) struct Submitter<K, V>(RwLock<Option<Arc<Coordinator<K, V>>>>);

impl<K: Key, V: Send + 'static> Submitter<K, V> {
    /// Starts a query of `key`. `callback` is called once, on this thread or in a task's turn, and must not block.
    pub(crate) fn submit(
        &self,
        key: K,
        callback: impl FnOnce(Result<V, QueryError>) + Send + 'static,
    ) -> Option<Submission<K, V>> {
        let completion = Completion::new(callback);
        let coordinator = self.0.read().clone()?;
        coordinator.submit(key, completion).map(|id| Submission { coordinator, id })
    }
}

impl<K, V> Clone for Query<K, V> {
    fn clone(&self) -> Self {
        Self { submitter: self.submitter.clone(), open_hooks: self.open_hooks.clone() }
    }
}

impl<K, V> Default for Query<K, V> {
    fn default() -> Self {
        Self::new()
    }
}

/// A query that a stage has accepted.
pub(crate) struct Submission<K, V> {
    coordinator: Arc<Coordinator<K, V>>,
    id: QueryId,
}

/// The future result of [`Query::get_async`]. Dropping it cancels the query.
#[must_use = "dropping a PendingQuery cancels it"]
pub struct PendingQuery<K, V> {
    slot: Arc<Watch<Option<Result<V, QueryError>>>>,
    /// `None` if there is nothing to cancel.
    submission: Option<Submission<K, V>>,
}

impl<K, V> PendingQuery<K, V> {
    /// Takes the result if it has arrived, for a host that steps the job itself. Later calls return `None`.
    pub fn try_take(&mut self) -> Option<Result<V, QueryError>> {
        self.slot.update(Option::take).inspect(|_| self.submission = None)
    }

    fn wait_until(mut self, deadline: Option<Instant>) -> Option<Result<V, QueryError>> {
        self.slot.wait_until(deadline, Option::take).inspect(|_| self.submission = None)
    }
}

impl<K, V> Future for PendingQuery<K, V> {
    type Output = Result<V, QueryError>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut task::Context<'_>) -> Poll<Self::Output> {
        let result = task::ready!(self.slot.poll(cx.waker(), Option::take));
        self.submission = None;
        Poll::Ready(result)
    }
}

impl<K, V> Drop for PendingQuery<K, V> {
    fn drop(&mut self) {
        self.submission.iter().for_each(|submission| submission.coordinator.cancel(submission.id));
    }
}

opaque_debug!(Query<K, V>, PendingQuery<K, V>);
