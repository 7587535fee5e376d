//! The sinks that call a closure for each tuple, or for each batch.

use std::fmt::Debug;

use ::log::Level;

use crate::base::dataflow::StageTraits;
use crate::{Bolt, BoxError, Outcome, Output};

/// Calls `f` with each tuple. If `f` blocks, put [`Stream::blocking`](crate::Stream::blocking) before the sink.
pub fn for_each<T, F: FnMut(T)>(f: F) -> ForEach<F> {
    ForEach(f)
}

/// The sink that [`for_each()`] makes.
#[derive(Clone)]
pub struct ForEach<F>(F);

impl<T, F: FnMut(T) + Send + 'static> Bolt<T> for ForEach<F> {
    type Out = ();

    fn get_traits(&self) -> StageTraits {
        StageTraits::INFALLIBLE
    }

    #[inline]
    fn execute(&mut self, item: T, _: &mut Output<()>) -> Outcome {
        (self.0)(item);
        Ok(())
    }
}

/// Calls `f` with a reference to each tuple, and returns the tuple to the upstream task to be dropped.
///
/// For tuples that own memory and come from another core, this is several times faster than [`for_each()`].
pub fn for_each_ref<T, F: FnMut(&T)>(f: F) -> ForEachRef<T, F> {
    ForEachRef { callback: f, processed: Vec::new() }
}

/// The sink that [`for_each_ref()`] makes.
pub struct ForEachRef<T, F> {
    callback: F,
    /// Processed tuples, which the upstream task drops.
    processed: Vec<T>,
}

impl<T, F: Clone> Clone for ForEachRef<T, F> {
    fn clone(&self) -> Self {
        Self { callback: self.callback.clone(), processed: Vec::new() }
    }
}

impl<T: Send + 'static, F: FnMut(&T) + Send + 'static> Bolt<T> for ForEachRef<T, F> {
    type Out = ();

    fn get_traits(&self) -> StageTraits {
        StageTraits::INFALLIBLE
    }

    #[inline]
    fn execute(&mut self, item: T, _: &mut Output<()>) -> Outcome {
        (self.callback)(&item);
        self.processed.push(item);
        Ok(())
    }

    fn give_back(&mut self, buffer: &mut Vec<T>) {
        std::mem::swap(&mut self.processed, buffer);
    }
}

/// Calls `f` with each tuple. An error fails that tuple.
pub fn try_for_each<T, E: Into<BoxError>, F: FnMut(T) -> Result<(), E>>(f: F) -> TryForEach<F> {
    TryForEach(f)
}

/// The sink that [`try_for_each()`] makes.
#[derive(Clone)]
pub struct TryForEach<F>(F);

impl<T, E: Into<BoxError>, F: FnMut(T) -> Result<(), E> + Send + 'static> Bolt<T> for TryForEach<F> {
    type Out = ();

    #[inline]
    fn execute(&mut self, item: T, _: &mut Output<()>) -> Outcome {
        (self.0)(item).map_err(Into::into)
    }
}

/// Calls `f` with each batch of tuples, for example to write them in one transaction. A batch is the input that was
/// waiting, so it grows with the load and is never empty.
///
/// A [`transient`](crate::transient) error fails the whole batch, which is retried. Any other error stops the job.
pub fn try_for_each_batch<T, E: Into<BoxError>, F: FnMut(&[T]) -> Result<(), E>>(f: F) -> TryForEachBatch<T, F> {
    TryForEachBatch { f, batch: Vec::new() }
}

/// The sink that [`try_for_each_batch()`] makes.
pub struct TryForEachBatch<T, F> {
    f: F,
    batch: Vec<T>,
}

impl<T, F: Clone> Clone for TryForEachBatch<T, F> {
    fn clone(&self) -> Self {
        Self { f: self.f.clone(), batch: Vec::new() }
    }
}

impl<T, E, F> Bolt<T> for TryForEachBatch<T, F>
where
    T: Send + 'static,
    E: Into<BoxError>,
    F: FnMut(&[T]) -> Result<(), E> + Send + 'static,
{
    type Out = ();

    #[inline]
    fn execute(&mut self, item: T, _: &mut Output<()>) -> Outcome {
        self.batch.push(item);
        Ok(())
    }

    fn flush(&mut self, _: &mut Output<()>) -> Outcome {
        if self.batch.is_empty() {
            return Ok(());
        }
        let result = (self.f)(&self.batch);
        self.batch.clear();
        result.map_err(Into::into)
    }
}

/// Logs each tuple's `Debug` form at `level`, through the `log` facade: nothing shows until the host installs a logger.
///
/// ```
/// use spoutline::sink::{self, Level};
///
/// let topology = spoutline::Topology::new("logged");
/// topology.spout("numbers", spoutline::spout::iter(0..3)).sink("log", sink::log(Level::Info));
/// ```
pub fn log<T: Debug + 'static>(level: Level) -> impl Bolt<T, Out = ()> + Clone {
    for_each(move |item: T| log::log!(level, "{item:?}"))
}

/// Acks each tuple and drops it.
pub fn discard<T: 'static>() -> impl Bolt<T, Out = ()> + Clone {
    for_each(drop)
}

opaque_debug!(ForEach<F>, ForEachRef<T, F>, TryForEach<F>, TryForEachBatch<T, F>);
