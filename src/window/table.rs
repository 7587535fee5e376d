//! Enrichment: data that the host can replace while stages read it.

use std::sync::Arc;

use arc_swap::{ArcSwap, Cache};

use crate::base::dataflow::StageTraits;
use crate::{Bolt, Copies, Outcome, Output, Stream};

/// Data for [`Stream::enrich`], such as a map, that can be replaced while the job runs. Clones share it.
///
/// It is not checkpointed: the host loads it at each start.
///
/// ```
/// use std::collections::HashMap;
///
/// use spoutline::window::Table;
/// use spoutline::{Config, Topology, sink, spout};
///
/// let prices = Table::new(HashMap::from([("tea", 250)]));
/// let (priced, collect) = sink::collect();
/// let topology = Topology::new("orders");
/// topology
///     .spout("orders", spout::iter(["tea", "cake"]))
///     .enrich(&prices, |item, prices| (item, prices.get(item).copied()))
///     .sink("collect", collect);
/// prices.replace(HashMap::from([("tea", 275)]));
/// topology.start(Config::default())?.join()?;
/// assert_eq!(priced.take(), [("tea", Some(275)), ("cake", None)]);
/// # Ok::<(), spoutline::Error>(())
/// ```
pub struct Table<D> {
    data: Arc<ArcSwap<D>>,
}

impl<D> Table<D> {
    /// A table that holds `data`.
    pub fn new(data: D) -> Self {
        Self { data: Arc::new(ArcSwap::from_pointee(data)) }
    }

    /// Replaces the data atomically. Every tuple that enters the job after this returns sees `data` or a later value.
    pub fn replace(&self, data: D) {
        self.data.store(Arc::new(data));
    }

    /// Returns the current data.
    pub fn get(&self) -> Arc<D> {
        self.data.load_full()
    }
}

impl<D> Clone for Table<D> {
    fn clone(&self) -> Self {
        Self { data: self.data.clone() }
    }
}

struct Enrich<D, F> {
    table: Table<D>,
    /// Cleared after each turn, so that an idle task does not keep replaced data alive.
    cache: Option<Cache<Arc<ArcSwap<D>>, Arc<D>>>,
    f: F,
}

impl<T, U, D, F> Bolt<T> for Enrich<D, F>
where
    U: Send + 'static,
    D: Send + Sync + 'static,
    F: FnMut(T, &D) -> U + Send + 'static,
{
    type Out = U;

    fn get_traits(&self) -> StageTraits {
        StageTraits::INFALLIBLE
    }

    #[inline]
    fn execute(&mut self, item: T, out: &mut Output<U>) -> Outcome {
        let data = self.cache.get_or_insert_with(|| Cache::new(self.table.data.clone())).load();
        out.emit((self.f)(item, data));
        Ok(())
    }

    fn flush(&mut self, _: &mut Output<U>) -> Outcome {
        self.cache = None;
        Ok(())
    }
}

impl<T: Send + 'static, P> Stream<T, P> {
    /// Maps each tuple with `f`, which also receives the current data of `table`.
    pub fn enrich<D: Send + Sync + 'static, U: Send + 'static, F>(self, table: &Table<D>, f: F) -> Stream<U>
    where
        F: FnMut(T, &D) -> U + Send + 'static,
        P: Copies<F>,
    {
        self.operator("enrich", f, |f| Enrich { table: table.clone(), cache: None, f })
    }
}

opaque_debug!(Table<D>);
