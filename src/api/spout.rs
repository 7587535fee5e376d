//! The [`Spout`] trait, which sources implement.

use std::ops::Range;
use std::time::{Duration, Instant};

use serde_json::Value;

use super::emitter::Emitter;

use crate::storage::{Restored, Snapshot};
use crate::{Context, Failure, Needs, Outcome, RetryPolicy, Tracking};

/// A source of tuples.
///
/// No method may block unless the spout [is blocking](Spout::is_blocking). An error or a panic stops the job.
///
/// ```
/// use spoutline::{Config, Emitter, Next, Outcome, Spout, Topology, sink};
///
/// struct Countdown(u32);
///
/// impl Spout for Countdown {
///     type Item = u32;
///
///     fn next(&mut self, out: &mut Emitter<u32>) -> Outcome<Next> {
///         out.emit(self.0);
///         self.0 -= 1;
///         Ok(if self.0 == 0 { Next::Done } else { Next::More })
///     }
/// }
///
/// let (seen, collect) = sink::collect();
/// let topology = Topology::new("launch");
/// topology.spout("countdown", Countdown(3)).sink("collect", collect);
/// topology.start(Config::default())?.join()?;
/// assert_eq!(seen.take(), [3, 2, 1]);
/// # Ok::<(), spoutline::Error>(())
/// ```
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a spout",
    label = "not a spout",
    note = "for an iterator or a collection, use `spout::iter(..)`",
    note = "for an `HttpListener`, use one of its routes, such as `listener.json::<T>(\"/\")`",
    note = "`spout::input(..)` gives a pair: keep the handle, and pass the spout"
)]
#[allow(unused_variables)]
pub trait Spout: Send + 'static {
    /// The type of the tuples that it emits.
    type Item: Send + 'static;

    /// Returns `Some` if each tuple must get exactly one [`ack`](Spout::ack) or [`fail`](Spout::fail). Default: `None`,
    /// which has no overhead.
    ///
    /// It is called again after `open`, which may have changed the timeout.
    fn tracking(&self) -> Option<Tracking> {
        None
    }

    /// Returns whether its methods may block, so that it needs a dedicated, unpinned thread. Default: `false`.
    ///
    /// Acks and fails wait for a blocked call to return. Without a state directory, so do timeouts and a drain.
    ///
    /// With a state directory, checkpoints continue while it blocks. To allow that, `save` follows every call that
    /// emits, and `describe` is called for every tracked tuple before its outcome is known, so keep both cheap. A drain
    /// abandons a `next` call that blocks for over 1 s (or twice the longest call that emitted nothing, if that is
    /// longer), and drops that call's output.
    fn is_blocking(&self) -> bool {
        false
    }

    /// Returns whether it can be idle, so that windows close by the wall clock while it has no data. Default: `true`.
    ///
    /// Return `false` for a file or another bounded source. Its watermark then depends only on its timestamps.
    fn is_live(&self) -> bool {
        true
    }

    /// Returns whether the message timeout must never fail its tuples, even with no stateful stage downstream.
    #[doc(hidden)]
    fn keeps_overdue_tuples(&self) -> bool {
        false
    }

    /// Returns its requirements for running on a cluster. Default: none.
    fn needs(&self) -> Needs {
        Needs::default()
    }

    /// Initializes the task. It is the first call, on the thread that starts the job. An error fails the start.
    fn open(&mut self, cx: &mut Context) -> Outcome {
        Ok(())
    }

    /// Emits the available tuples, ideally [`Emitter::room`] at once, and returns when to be polled again.
    ///
    /// It is called only while the job has capacity, and may be called earlier than requested.
    fn next(&mut self, out: &mut Emitter<Self::Item>) -> Outcome<Next>;

    /// Replaces `next` once the job drains: stop accepting input, emit what was accepted, then return [`Next::Done`].
    ///
    /// The first call is immediate, even under back-pressure. By default it returns [`Next::Done`].
    fn drain(&mut self, out: &mut Emitter<Self::Item>) -> Outcome<Next> {
        Ok(Next::Done)
    }

    /// Called when the tuples `ids` and all tuples derived from them are processed. Ranges arrive in any order.
    fn ack(&mut self, ids: Range<u64>) {}

    /// Called when tuple `id` has failed and the job will not retry it. Return `Ok` if the spout will resend it or has
    /// notified its sender.
    ///
    /// # Errors
    /// A returned failure, which is the default, counts as a lost tuple, and [`Job::join`](crate::Job::join) reports
    /// it. With a state directory, the job stops instead if it had no copy of the tuple to retry.
    fn fail(&mut self, id: u64, failure: Failure) -> Result<(), Failure> {
        Err(failure)
    }

    /// Replaces [`fail`](Spout::fail) for a tuple that must not be resent because it [has changed
    /// state](Failure::has_changed_state), and that has no dead-letter record. Return `Ok` if a waiting sender was
    /// notified.
    ///
    /// # Errors
    /// A returned failure, which is the default, counts as a lost tuple, and the tuple then gets an `ack`.
    fn reject(&mut self, id: u64, failure: Failure) -> Result<(), Failure> {
        Err(failure)
    }

    /// Called when tuple `id` exceeds the [message timeout](Tracking::timeout) but stays pending. An ack or fail
    /// follows.
    fn on_timeout(&mut self, id: u64) {}

    /// Called when the job will not retry tuple `id`. A [`fail`](Spout::fail) or a [`reject`](Spout::reject) follows,
    /// or an [`ack`](Spout::ack) if it becomes a dead letter.
    fn on_final_failure(&mut self, id: u64, failure: &Failure) {}

    /// Returns a new copy of pending tuple `id`, for a retry after [`Emitter::enable_reload`]. `None` ends its retries.
    fn reload(&mut self, id: u64) -> Outcome<Option<Self::Item>> {
        Ok(None)
    }

    /// Returns the payload or position of a tuple that has exhausted its retries, as the data of its [dead-letter
    /// record](crate::dead_letter). If it returns `Some`, the tuple is then acked. Default: `None`.
    fn describe(&mut self, id: u64, failure: &Failure) -> Option<Value> {
        None
    }

    /// Decodes the `data` of a redelivered record, which came from [`describe`](Spout::describe) or
    /// [`Emitter::dead_letter`].
    ///
    /// # Errors
    /// An error, which is the default, creates a new dead-letter record.
    fn decode(&mut self, data: &Value) -> Outcome<Vec<Self::Item>> {
        Err("the spout does not implement `Spout::decode`".into())
    }

    /// Returns whether `save` would be correct now. If not, the barrier is delayed, and `next` is still called.
    #[doc(hidden)]
    fn can_save(&self) -> bool {
        true
    }

    /// Saves its position, just past the last emitted tuple, for a checkpoint. Default: it saves nothing.
    fn save(&mut self, state: &mut Snapshot) -> Outcome {
        Ok(())
    }

    /// Adds `ids`, in ascending order, to what [`save`](Spout::save) last stored. These tuples failed and the
    /// checkpoint lacks their effect, so they must be emitted again after a restore. Returns whether the spout supports
    /// this.
    ///
    /// The default is `false`. The checkpoint is then postponed, and the spout is not polled until the retries have
    /// settled and a checkpoint has completed.
    fn save_unfinished(&mut self, ids: &[u64], state: &mut Snapshot) -> Outcome<bool> {
        Ok(false)
    }

    /// Called when the state that [`save`](Spout::save) last stored is durable.
    fn committed(&mut self) {}

    /// Returns whether, with a state directory, each [`ack`](Spout::ack) is deferred until a checkpoint with the
    /// tuple's effect is durable. A tuple with a deferred ack is not pending, and cannot time out. Default: `true`.
    fn acks_after_checkpoint(&self) -> bool {
        true
    }

    /// Restores what [`save`](Spout::save) stored. It is called after `open` and before `next`, and only if the stage
    /// saved something. An error fails the start.
    fn restore(&mut self, state: &Restored) -> Outcome {
        Ok(())
    }

    /// Returns the number of items accepted but not yet emitted. The source is not idle while it is above 0, and a
    /// [query](crate::window::Query) waits for that many tuples. Default: 0.
    fn queued(&self) -> usize {
        0
    }

    /// The last call, however the job ends, unless this task panicked. It may block until [`Context::deadline`].
    fn close(&mut self, cx: &Context) -> Outcome {
        Ok(())
    }

    /// Tracks every tuple, and retries failed ones from a clone. The spout is told only each tuple's final outcome.
    fn reliable(self) -> Reliable<Self>
    where
        Self: Sized,
        Self::Item: Clone,
    {
        Reliable { spout: self, max_pending: None, timeout: None, policy: RetryPolicy::default() }
    }
}

/// When a spout should next be polled.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Next {
    /// As soon as the job has capacity.
    More,
    /// When its [`Context::waker`] is woken, or after an ack or a fail.
    Idle,
    /// Like `Idle`, but no later than this time.
    At(Instant),
    /// Never: the source has ended.
    Done,
}

/// A spout whose tuples are tracked, and retried when they fail. Created by [`Spout::reliable`].
#[derive(Debug)]
pub struct Reliable<S: Spout> {
    pub(super) spout: S,
    /// Overrides for the wrapped spout's own limits.
    pub(super) max_pending: Option<usize>,
    pub(super) timeout: Option<Option<Duration>>,
    pub(super) policy: RetryPolicy,
}
