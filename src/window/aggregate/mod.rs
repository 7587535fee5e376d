//! The aggregate functions of windows. A tuple of up to eight aggregates is an aggregate, whose result is a tuple.
//!
//! | Aggregate | Result |
//! |---|---|
//! | [`count()`] | The number of events |
//! | [`sum()`], [`mean()`] | The sum and the mean of a value |
//! | [`min()`], [`max()`] | The minimum and the maximum of a value |
//! | [`first()`], [`last()`] | A value of the earliest and of the latest event |
//! | [`top_n()`] | The events with the highest scores |
//! | [`quantiles()`] | Medians and percentiles, to within 1% |
//! | [`collect()`] | The events themselves |
//! | [`fold()`], or an [`Aggregate`] of your own | Anything else |
//!
//! Their closures need a type annotation on the event, as in `sum(|sale: &Sale| sale.cents)`.

mod basic;
mod closures;
mod definition;
mod numbers;
mod order;
mod quantiles;

pub use basic::{collect, count, fold, named};
pub use definition::Aggregate;
pub use numbers::{Number, mean, sum};
pub use order::{first, last, max, min, top_n};
pub use quantiles::quantiles;
