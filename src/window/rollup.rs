//! Roll-ups and top-N: aggregates over window results (*rows*), in which each row replaces its earlier versions.
//!
//! A roll-up is a tumbling window whose state is the newest version of each row. The user's aggregate runs over those
//! rows for each result, so it needs no retraction.

use std::sync::Arc;
use std::time::Duration;

use foldhash::HashMap;
use serde::Deserialize;

use super::aggregate::{self, Number};
use super::emit_mode::EmitMode;
use super::key::{Key, Storable, UseKeyByRefIfBorrowed};
use super::store::Retention;
use super::tuple_encoding::serialize_as_tuple;
use super::{Aggregate, Windowed};
use crate::Stream;
use crate::base::key_hash::key_hash;

/// A builder for an aggregate over window results. Create it with [`Stream::roll_up`].
///
/// By default, it has one result for each window of the input, over all keys.
#[must_use = "choose an aggregate, such as `.sum(..)` or `.top_n(..)`"]
pub struct RollUp<K, V, G = ()> {
    rows: Stream<Windowed<K, V>>,
    group_of: Arc<dyn Fn(&K) -> G + Send + Sync>,
    options: RollUpOptions,
}

#[derive(Default)]
struct RollUpOptions {
    length: Option<Duration>,
    early: Option<Duration>,
    name: Option<String>,
    task_count: Option<usize>,
    retention_bytes: Option<usize>,
}

impl<K: Key, V: Storable> Stream<Windowed<K, V>> {
    /// Aggregates window results over longer windows, other keys or both.
    ///
    /// Each input result, or *row*, replaces the earlier versions with its key and start, whatever the order in which
    /// they arrive, and a revision of a row revises the roll-up's result. Final results are made of final rows only.
    /// The rows of count windows and the pairs of a join are not identified by key and start: aggregate those with
    /// [`event_time`](Stream::event_time) instead.
    ///
    /// ```
    /// use std::time::Duration;
    ///
    /// use spoutline::{Config, Topology, sink, spout};
    ///
    /// let (totals, collect) = sink::collect();
    /// let topology = Topology::new("visits");
    /// let visits = topology.spout("visits", spout::iter([(7, 500i64), (7, 1_500), (8, 2_500)]));
    /// let seconds =
    ///     visits.event_time(|visit| visit.1).key_by(|visit| visit.0).tumbling(Duration::from_secs(1)).count();
    /// let minutes = seconds.roll_up().key_by(|page| *page).tumbling(Duration::from_secs(60)).sum(|row| row.value);
    /// minutes.roll_up().top_n(1, |row| row.value).sink("collect", collect);
    /// topology.start(Config::default())?.join()?;
    ///
    /// let busiest = totals.take()[0].value[0];
    /// assert_eq!((busiest.key, busiest.end, busiest.value), (7, 60_000, 2));
    /// # Ok::<(), spoutline::Error>(())
    /// ```
    pub fn roll_up(self) -> RollUp<K, V> {
        RollUp { rows: self, group_of: Arc::new(|_| ()), options: RollUpOptions::default() }
    }
}

impl<K: Key, V: Storable> RollUp<K, V> {
    /// Emits a result for each group. `key` maps a row's key to its group.
    #[allow(non_camel_case_types, reason = "the compiler prints the parameter's name in its error")]
    pub fn key_by<G, use_key_by_ref_for_a_borrowed_key>(
        self,
        key: impl Fn(&K) -> G + Send + Sync + 'static,
    ) -> RollUp<K, V, G>
    where
        G: Key + UseKeyByRefIfBorrowed<use_key_by_ref_for_a_borrowed_key>,
    {
        RollUp { rows: self.rows, group_of: Arc::new(key), options: self.options }
    }
}

impl<K: Key, V: Storable, G: Key> RollUp<K, V, G> {
    /// Emits a result for each window of `length`, counted from the Unix epoch. A row is in the window that contains
    /// its start. A roll-up of sessions needs this call, because a revision can change a session's end.
    pub fn tumbling(mut self, length: Duration) -> Self {
        self.options.length = Some(length);
        self
    }

    /// See [`Windows::early_results`](super::Windows::early_results). A roll-up's early results also aggregate the
    /// early results of its input.
    pub fn early_results(mut self, period: Duration) -> Self {
        self.options.early = Some(period);
        self
    }

    /// See [`Windows::retention_bytes`](super::Windows::retention_bytes).
    pub fn retention_bytes(mut self, max_bytes: usize) -> Self {
        self.options.retention_bytes = Some(max_bytes);
        self
    }

    /// See [`Events::tasks`](super::Events::tasks).
    pub fn tasks(mut self, tasks: usize) -> Self {
        self.options.task_count = Some(tasks);
        self
    }

    /// See [`Events::named`](super::Events::named). Default: `roll-up-1` and so on.
    pub fn named(mut self, name: &str) -> Self {
        self.options.name = Some(name.into());
        self
    }

    /// The [`sum`](aggregate::sum) of `value` over the rows.
    pub fn sum<N: Number>(
        self,
        value: impl Fn(&Windowed<K, V>) -> N + Clone + Send + 'static,
    ) -> Stream<Windowed<G, N::Sum>> {
        self.aggregate(aggregate::sum(value))
    }

    /// The `n` rows with the highest `score`, highest first. Ties are broken deterministically.
    pub fn top_n<S: PartialOrd>(
        self,
        n: usize,
        score: impl Fn(&Windowed<K, V>) -> S + Clone + Send + 'static,
    ) -> Stream<Windowed<G, Vec<Windowed<K, V>>>> {
        self.aggregate(aggregate::top_n(n, score))
    }

    /// Computes any [`aggregate`] over the newest version of each row. It receives the rows in order of `start`.
    pub fn aggregate<A: Aggregate<Windowed<K, V>>>(self, aggregate: A) -> Stream<Windowed<G, A::Out>> {
        let Self { rows, group_of, options } = self;
        if rows.is_for_cluster() {
            rows.refuse(
                "`roll_up` cannot run on a cluster, where a window's extra results do not replace earlier ones",
            );
        }
        let name = options.name.unwrap_or_else(|| rows.generate_name("roll-up"));
        // Without `tumbling`, emit one result for each input window: put each row in the 1 ms window that ends at
        // `row.end`, and make `row.start` part of the key.
        let keeps_windows = options.length.is_none();
        let mut events = rows
            .event_time(move |row| if keeps_windows { row.end.saturating_sub(1) } else { row.start })
            .follow_watermarks()
            .absurd_after(Duration::MAX)
            .key_by(move |row| (group_of(&row.key), keeps_windows.then_some(row.start)))
            .named(&name);
        if let Some(task_count) = options.task_count {
            events = events.tasks(task_count);
        }
        let mut windows = events
            .tumbling(options.length.unwrap_or(Duration::from_millis(1)))
            .retention_bytes(options.retention_bytes.unwrap_or(Retention::DEFAULT.max_bytes));
        if let Some(period) = options.early {
            windows = windows.early_results(period);
        }
        let builder = windows.events.start_operator("roll-up");
        let records = windows.events.add_forward_stage("in", &builder, |row| row);
        let (results, side_stream) = windows.spec.add_keyed_stage::<NewestRows, _, _, _>(
            builder,
            records,
            NewestRows { keeps_windows },
            false,
            &(),
        );
        side_stream.discard();
        results.map_inline(move |result| {
            let Windowed { key: (key, row_start), start, end, value, is_final, revision } = result;
            let mut rows = select_rows(value, is_final).into_iter();
            let mut state = aggregate.start(&rows.next().expect("a window with no row to select is not emitted"));
            rows.for_each(|row| aggregate.add(&mut state, &row));
            let (start, value) = (row_start.unwrap_or(start), aggregate.finish(state));
            Windowed { key, start, end, value, is_final, revision }
        })
    }
}

/// The newest version of each row, by key and start.
type RowMap<K, V> = HashMap<(K, i64), RowVersion<V>>;

/// A row without its key and start.
#[derive(Clone, Deserialize)]
struct RowVersion<V> {
    is_final: bool,
    revision: u32,
    end: i64,
    value: V,
}

serialize_as_tuple!(RowVersion<V> { is_final, revision, end, value });

/// The rows that count towards a result, in an order that does not depend on their arrival.
fn select_rows<K: Key, V>(versions: RowMap<K, V>, only_final: bool) -> Vec<Windowed<K, V>> {
    let to_row = |((key, start), RowVersion { is_final, revision, end, value })| Windowed {
        key,
        start,
        end,
        value,
        is_final,
        revision,
    };
    let mut rows: Vec<_> = versions.into_iter().map(to_row).filter(|row| row.is_final || !only_final).collect();
    rows.sort_by_cached_key(|row| (row.start, key_hash(&row.key)));
    if !only_final {
        // If a session's start has moved earlier, drop its old early result, which a row of the same key contains.
        let mut latest_ends = HashMap::default();
        rows.retain(|row| {
            let latest_end = latest_ends.entry(row.key.clone()).or_insert(None);
            let is_superseded = !row.is_final && *latest_end >= Some(row.end);
            *latest_end = (*latest_end).max(Some(row.end));
            !is_superseded
        });
    }
    rows
}

#[derive(Clone)]
struct NewestRows {
    keeps_windows: bool,
}

/// Keeps the newer of two versions of a row. If they rank equal, as early results do, the later arrival wins.
fn insert_version<K: Key, V: Clone>(rows: &mut RowMap<K, V>, id: (K, i64), version: RowVersion<V>) {
    let get_rank = |version: &RowVersion<V>| (version.is_final, version.revision, version.end);
    if rows.get(&id).is_none_or(|known| get_rank(known) <= get_rank(&version)) {
        rows.insert(id, version);
    }
}

impl<K: Key, V: Storable> Aggregate<Windowed<K, V>> for NewestRows {
    type State = RowMap<K, V>;
    type Out = ();
    const GROWS: bool = true;

    fn start(&self, row: &Windowed<K, V>) -> Self::State {
        let mut rows = RowMap::default();
        self.add(&mut rows, row);
        rows
    }

    fn add(&self, rows: &mut Self::State, row: &Windowed<K, V>) {
        let Windowed { start, end, is_final, revision, .. } = *row;
        insert_version(
            rows,
            (row.key.clone(), start),
            RowVersion { is_final, revision, end, value: row.value.clone() },
        );
    }

    fn merge(&self, rows: &mut Self::State, other: &Self::State) {
        other.iter().for_each(|(id, version)| insert_version(rows, id.clone(), version.clone()));
    }

    fn finish(&self, _: Self::State) {}

    fn describe(&self) -> String {
        if self.keeps_windows { "roll-up by window" } else { "roll-up by start" }.into()
    }
}

impl<K: Key, V: Storable> EmitMode<Windowed<K, V>, RowMap<K, V>> for NewestRows {
    const ACCEPTS_REVISIONS: bool = true;

    fn is_provisional(row: &Windowed<K, V>) -> bool {
        !row.is_final
    }

    fn has_final_result(rows: &RowMap<K, V>) -> bool {
        rows.values().any(|version| version.is_final)
    }
}

opaque_debug!(RollUp<K, V, G>);
