//! Windows, keyed state, joins and enrichment.
//!
//! A chain of calls sets each event's timestamp, its key, the kind of window, and the aggregate:
//!
//! ```
//! use std::time::Duration;
//!
//! use spoutline::window::aggregate::{count, sum};
//! use spoutline::{Config, Topology, sink, spout};
//!
//! struct Sale { shop: u32, cents: u64, at: i64 }
//!
//! let sales = [(250, 1_000), (100, 59_999), (400, 60_000)].map(|(cents, at)| Sale { shop: 7, cents, at });
//! let (totals, collect) = sink::collect();
//! let topology = Topology::new("sales");
//! topology
//!     .spout("sales", spout::iter(sales))
//!     .event_time(|sale| sale.at)
//!     .key_by(|sale| sale.shop)
//!     .tumbling(Duration::from_secs(60))
//!     .aggregate((count(), sum(|sale: &Sale| sale.cents)))
//!     .sink("collect", collect);
//! topology.start(Config::default())?.join()?;
//!
//! let totals: Vec<_> = totals.take().iter().map(|total| (total.key, total.start, total.value)).collect();
//! assert_eq!(totals, [(7, 0, (2, 350)), (7, 60_000, (1, 400))]);
//! # Ok::<(), spoutline::Error>(())
//! ```
//!
//! [`Events`] has the settings for time and keys, and keyed state. [`Windows`] has aggregation and joins, and
//! [`RollUp`] aggregates their results. [`Table`] is for enrichment, and [`Query`] reads a stage's state from outside
//! the job. All times are milliseconds since the Unix epoch.

// Each operator has two stages. The *input stage* (`forward` or `pre_aggregate`) is fused to the upstream stage: it
// assigns timestamps and emits watermarks. The *keyed stage* (`keyed_operator`) receives the events by key and holds
// the state. Their tasks, the *input tasks* and the *keyed tasks*, share one watermark through a `watermark_registry`.
// A *row* is one window's result for one key: a `Windowed`. A *revision* corrects a row after late events.

pub mod aggregate;
mod dead_letters;
mod dedup;
mod emit_mode;
mod events;
mod forward;
mod held_ack_operator;
mod held_acks;
mod join;
mod key;
mod keyed_operator;
mod keyed_record;
mod misuse;
mod operator_builder;
mod operator_metrics;
mod origin_time;
mod pre_aggregate;
mod process;
mod query;
mod queryable;
mod results;
mod rollup;
mod store;
mod table;
mod time;
mod tuple_encoding;
mod upstream_watermark;
mod watermark_generator;
mod watermark_registry;
mod window_operator;
mod windows;

pub use aggregate::Aggregate;
pub use events::Events;
pub use key::{ByRef, ByValue, Global, Key, KeyOf, Storable};
pub use process::{KeyState, Process};
pub use query::{PendingQuery, Query, QueryError, WindowQuery};
pub use queryable::{QueryableEvents, QueryableWindows};
pub use results::{Late, Lateness, Windowed};
pub use rollup::RollUp;
pub use table::Table;
pub use time::{EventTime, ProcessingTime, TimeOf, Timestamp};
pub use windows::Windows;
