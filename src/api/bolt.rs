//! The [`Bolt`] trait, which operators and sinks implement.

use crate::base::copier::Copier;
use crate::base::dataflow::{RevisionHandling, StageTraits};
use crate::dead_letter::Record;
use crate::storage::{Restored, Snapshot};
use crate::{Context, Needs, Outcome, Output, Watermark};

/// A stage that receives tuples of type `In` and emits any number of outputs. A sink is a bolt whose `Out` is `()`.
///
/// A worker schedules its tasks cooperatively, in short *turns*. In one turn, [`execute`](Bolt::execute) runs for each
/// queued tuple, [`flush`](Bolt::flush) runs once, and then the tuples are acked. No method may block unless the stage
/// is [blocking](Bolt::is_blocking). An error from `execute` or `resume` fails one tuple; any other error, or a panic,
/// stops the job.
///
/// ```
/// use spoutline::{Bolt, Config, Outcome, Output, Topology, sink, spout};
///
/// struct Words;
///
/// impl Bolt<&'static str> for Words {
///     type Out = String;
///
///     fn execute(&mut self, line: &'static str, out: &mut Output<String>) -> Outcome {
///         line.split_whitespace().for_each(|word| out.emit(word.to_lowercase()));
///         Ok(())
///     }
/// }
///
/// let (words, collect) = sink::collect();
/// let topology = Topology::new("words");
/// topology.spout("lines", spout::iter(["To be", "or not"])).bolt("words", Words).sink("collect", collect);
/// topology.start(Config::default())?.join()?;
/// assert_eq!(words.take(), ["to", "be", "or", "not"]);
/// # Ok::<(), spoutline::Error>(())
/// ```
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a bolt or a sink for a stream of `{In}`",
    label = "not a `Bolt<{In}>`",
    note = "for a closure, use `.map(..)`, `.filter(..)` or `sink::for_each(..)`",
    note = "`sink::collect()` and `sink::output(..)` give a pair: keep the handle, and pass the sink"
)]
#[allow(unused_variables)]
pub trait Bolt<In>: Send + 'static {
    /// The type of the tuples that it emits.
    type Out: Send + 'static;

    /// Returns whether its methods may block, so that each task needs a dedicated, unpinned thread. Default: `false`.
    fn is_blocking(&self) -> bool {
        false
    }

    /// Returns its requirements for running on a cluster. Default: none.
    fn needs(&self) -> Needs {
        Needs::default()
    }

    /// Declares whether it has state that a tuple must change at most once. Default: [`Statefulness::stateless`].
    fn statefulness(&self) -> Statefulness<Self::Out> {
        Statefulness::stateless()
    }

    /// Returns the dataflow properties of a built-in stage.
    #[doc(hidden)]
    fn get_traits(&self) -> StageTraits {
        StageTraits::USER
    }

    /// Initializes the task. It is the first call, on the thread that starts the job. An error fails the start.
    fn open(&mut self, cx: &mut Context) -> Outcome {
        Ok(())
    }

    /// Returns whether it can accept a batch. `false` applies back-pressure; wake [`Context::waker`] to be polled
    /// again.
    ///
    /// After [`finish`](Bolt::finish), the task ends once this returns `true`.
    fn ready(&mut self) -> bool {
        true
    }

    /// Lets the bolt process `upcoming` as a batch. Returns how many leading tuples it processed; those skip `execute`.
    #[doc(hidden)]
    fn look_ahead(&mut self, upcoming: &[In], out: &Output<Self::Out>) -> usize {
        0
    }

    /// Processes one tuple. Its outputs are anchored to it: it is acked only after they are.
    ///
    /// # Errors
    /// An error fails the tuple, and can be marked [`transient`](crate::transient) or [`permanent`](crate::permanent).
    /// Outputs emitted before the error are still delivered, unless the bolt is [stateful](Statefulness::stateful).
    fn execute(&mut self, input: In, out: &mut Output<Self::Out>) -> Outcome;

    /// Called after a sequence of inputs that share a progress token, while `out` still has that token.
    #[doc(hidden)]
    fn end_batch(&mut self, out: &Output<Self::Out>) {}

    /// Processes a redelivered dead letter that this stage created.
    #[doc(hidden)]
    fn redeliver(&mut self, record: &Record, out: &mut Output<Self::Out>) -> Outcome {
        Err("the stage does not create dead letters, so it cannot redeliver one".into())
    }

    /// Continues after [`Output::suspend`], once downstream has capacity. No input is executed in between.
    fn resume(&mut self, out: &mut Output<Self::Out>) -> Outcome {
        Ok(())
    }

    /// Called with each empty input buffer before it returns to the upstream task. Push consumed inputs into `buffer`
    /// to have them dropped on that task's thread, at its next send. Default: it does nothing.
    ///
    /// Most allocators free memory several times faster on the thread that allocated it. See
    /// [`sink::for_each_ref`](crate::sink::for_each_ref).
    fn give_back(&mut self, buffer: &mut Vec<In>) {}

    /// Ends every turn, including one caused only by [`Context::waker`] or [`Output::wake_at`]. Write out what
    /// `execute` has buffered here: the turn's tuples are acked only after it succeeds.
    ///
    /// # Errors
    /// A [`transient`](crate::transient) error fails the turn's tuples, which are retried, so discard the buffered
    /// data. Any other error stops the job, as does any error in a turn without tuples or from a
    /// [stateful](Statefulness) bolt.
    fn flush(&mut self, out: &mut Output<Self::Out>) -> Outcome {
        Ok(())
    }

    /// Answers queries after every turn, including one without downstream capacity. `has_input_ended` is whether all
    /// input has been executed.
    #[doc(hidden)]
    fn serve_queries(&mut self, has_input_ended: bool) {}

    /// Called at the period passed to [`Context::tick_every`], before queued input. Missed ticks are skipped.
    fn tick(&mut self, out: &mut Output<Self::Out>) -> Outcome {
        Ok(())
    }

    /// Called when the combined watermark of all inputs changes. By default it forwards the watermark.
    fn watermark(&mut self, watermark: Watermark, out: &mut Output<Self::Out>) -> Outcome {
        out.watermark(watermark);
        Ok(())
    }

    /// Called when all input that checkpoint `id` covers has been executed, before `flush` and `save`. Pre-commit a
    /// transaction here. Ids increase, also across restarts; the id of a checkpoint that never completed can be reused.
    fn prepare_checkpoint(&mut self, id: u64, out: &mut Output<Self::Out>) -> Outcome {
        Ok(())
    }

    /// Saves its state for a checkpoint, if the job has a state directory. Default: it saves nothing.
    ///
    /// It is called after a `flush`, and never while the bolt is suspended or [holds](Output::hold) a tuple.
    fn save(&mut self, state: &mut Snapshot) -> Outcome {
        state.is_from_default_save = true;
        Ok(())
    }

    /// Called when checkpoint `id` is durable. Commit the transactions prepared for `id` and all earlier ids here.
    ///
    /// It is called for a bolt that is [stateful](Statefulness::stateful) or implements `save`. That includes the job's
    /// final checkpoint, before `close`, and the checkpoint that a restart restores, before any input.
    fn on_checkpoint_complete(&mut self, id: u64) -> Outcome {
        Ok(())
    }

    /// Saves the next chunk of the state as it was at `save`, and returns whether the snapshot is complete. The bolt
    /// executes input between calls.
    #[doc(hidden)]
    fn save_more(&mut self, state: &mut Snapshot) -> Outcome<bool> {
        Ok(true)
    }

    /// Restores what [`save`](Bolt::save) stored. It is called after `open` and before any input, and only if the stage
    /// saved something. An error fails the start.
    fn restore(&mut self, state: &Restored) -> Outcome {
        Ok(())
    }

    /// Called at the end of all input, as the last opportunity to emit. It is not called if the job aborts.
    ///
    /// It is also skipped when a job with a state directory drains, if the bolt is stateful or [`save`](Bolt::save)
    /// stores anything: such a bolt continues from its state at the next start.
    fn finish(&mut self, out: &mut Output<Self::Out>) -> Outcome {
        Ok(())
    }

    /// The last call, however the job ends, unless this task panicked. It may block until [`Context::deadline`].
    fn close(&mut self, cx: &Context) -> Outcome {
        Ok(())
    }
}

/// A bolt's declaration of whether it has state, returned by [`Bolt::statefulness`]. `T` is the bolt's output type.
#[derive(Debug)]
pub struct Statefulness<T> {
    pub(crate) copier: Option<Copier<T>>,
}

impl<T> Statefulness<T> {
    /// A retry may pass a tuple through the bolt again.
    pub fn stateless() -> Self {
        Self { copier: None }
    }

    /// A tuple that the bolt has executed successfully is never delivered to it again, except after a restart from an
    /// earlier checkpoint.
    ///
    /// Its output is retried from a clone, so `T` must be `Clone`. An error from `execute` must leave the state
    /// unchanged, because that tuple is retried. A tuple that fails later, in `resume` or through `Held`, becomes a
    /// dead letter.
    pub fn stateful() -> Self
    where
        T: Clone,
    {
        Self { copier: Some(Copier::default()) }
    }
}

/// Returns the traits of `bolt`, combined with its declared statefulness.
pub(crate) fn get_traits<In>(bolt: &impl Bolt<In>) -> StageTraits {
    match bolt.statefulness().copier {
        Some(_) => StageTraits { absorbs_input: true, revisions: RevisionHandling::Accumulates, ..bolt.get_traits() },
        None => bolt.get_traits(),
    }
}
