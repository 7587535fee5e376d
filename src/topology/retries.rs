//! The stream methods that add a retry point.

use super::Stream;
use super::port::Port;
use super::wiring::Source;
use crate::api::settings::Settings;
use crate::base::copier::Copier;
use crate::base::dataflow::StageTraits;
use crate::channel::outlet::Outlet;
use crate::retry::{OutputKind, RetryPoint, RowCodec};
use crate::task::Map;
use crate::{Bolt, Context, Outcome, Output, RetryPolicy};

/// The stage that [`Stream::retry`] adds. Upstream retries treat it as stateful, so it receives each tuple once.
struct RetryStage;

impl<T: Send + 'static> Bolt<T> for RetryStage {
    type Out = T;

    fn get_traits(&self) -> StageTraits {
        // `can_fail` keeps an upstream retry point active, because this stage's retry point takes its
        // ordering keys from there.
        StageTraits { absorbs_input: true, can_fail: true, only_relays: true, ..StageTraits::INFALLIBLE }
    }

    #[inline]
    fn execute(&mut self, item: T, out: &mut Output<T>) -> Outcome {
        out.emit(item);
        Ok(())
    }
}

/// # Retries
impl<T: Send + 'static> Stream<T> {
    /// Adds a stage that keeps a clone of each tuple until it is acked, and retries it from there according to
    /// `policy`.
    ///
    /// Use it to give one sink its own policy and buffer, to retry untracked tuples, or after a non-deterministic
    /// `flat_map`. It has as many tasks as the preceding stage, and is fused to it.
    ///
    /// ```
    /// use spoutline::{RetryPolicy, Topology, sink, spout};
    ///
    /// # fn upload(_: u32) -> std::io::Result<()> { Ok(()) }
    /// let topology = Topology::new("orders");
    /// let (to_print, to_upload) = topology.spout("orders", spout::iter(0..100)).tee();
    /// to_print.sink("print", sink::stdout());
    /// to_upload.retry(RetryPolicy::default().buffer(100_000)).blocking().sink("upload", sink::try_for_each(upload));
    /// ```
    pub fn retry(self, policy: RetryPolicy) -> Self
    where
        T: Clone,
    {
        let (name, stages) = (self.generate_name("retry"), (0..self.sending_tasks()).map(|_| RetryStage));
        self.bolts(&name, stages).add_retry_point(Copier::default(), move |_| OutputKind::Explicit(policy))
    }

    /// Adds a retry point for the results of the preceding window stage.
    pub(crate) fn retry_rows(self, RowCodec { row_id, describe }: RowCodec<T>) -> Self
    where
        T: Clone,
    {
        self.add_retry_point(Copier::default(), move |_| OutputKind::Rows(RowCodec { row_id, describe }))
    }

    /// Transforms each tuple inside the preceding stage, without adding a stage.
    pub(crate) fn map_inline<U: Send + 'static>(
        self,
        convert: impl FnMut(T) -> U + Clone + Send + 'static,
    ) -> Stream<U> {
        self.wrap_outlets(move |outlet, _, _| Box::new(Map::new(outlet, convert.clone())))
    }

    /// Adds a retry point to each task of the preceding stage.
    pub(crate) fn add_retry_point(
        self,
        copier: Copier<T>,
        get_kind: impl Fn(&Context) -> OutputKind<T> + Send + 'static,
    ) -> Self {
        self.wrap_outlets(move |outlet, cx, settings| RetryPoint::wrap(outlet, get_kind(cx), copier, cx, settings))
    }

    fn wrap_outlets<U: Send + 'static>(
        mut self,
        wrap: impl Fn(Box<dyn Outlet<U>>, &Context, Settings) -> Box<dyn Outlet<T>> + Send + 'static,
    ) -> Stream<U> {
        let (port, next) = Port::pair();
        let stream = self.sibling(port);
        let Source { port, .. } = self.sources.remove(0);
        port.connect_through(next, wrap);
        stream
    }
}
