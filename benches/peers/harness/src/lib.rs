//! The method that every peer benchmark shares: interleaved rounds, then medians, ratios and ranges as Markdown tables.
//!
//! A run checks its own output, and panics if that is wrong. `ROUNDS` sets the rounds, `ONLY` keeps the tables whose
//! title contains it, and `RECORD=1` also writes tables, plots and verdicts into the docs.

mod comparison;
mod docs;
mod plot;
mod sweep;
mod target;
mod wrk;

pub use comparison::{Better, Comparison};
pub use docs::record;
pub use hdrhistogram::Histogram;
pub use sweep::Sweep;
pub use target::Target;
pub use wrk::{WrkReport, run_wrk};

const PERCENTILES: [(&str, f64); 5] =
    [("p50, µs", 50.0), ("p90", 90.0), ("p99", 99.0), ("p99.9", 99.9), ("p99.99", 99.99)];

/// Whether `ONLY` lets the table with this title run. For skipping costly set-up.
pub fn wanted(title: &str) -> bool {
    std::env::var("ONLY").map_or(true, |only| title.contains(&only))
}

/// An empty histogram for nanoseconds, which allocates nothing for times under a minute.
pub fn histogram() -> Histogram<u64> {
    let mut histogram = Histogram::new_with_max(60_000_000_000, 3).unwrap();
    histogram.auto(true);
    histogram
}

/// The figures of a [`Comparison::latency`], from a histogram of nanoseconds.
pub fn percentiles(nanoseconds: &Histogram<u64>) -> [f64; 5] {
    assert!(!nanoseconds.is_empty(), "nothing was timed");
    PERCENTILES.map(|(_, percent)| nanoseconds.value_at_percentile(percent) as f64 / 1e3)
}

fn rounds(default: usize) -> usize {
    std::env::var("ROUNDS").map_or(default, |rounds| rounds.parse().expect("ROUNDS is a number"))
}

/// One figure over all rounds.
struct Spread {
    least: f64,
    median: f64,
    most: f64,
}

impl Spread {
    fn of(values: impl Iterator<Item = f64>) -> Self {
        let mut values: Vec<_> = values.collect();
        values.sort_by(f64::total_cmp);
        Self { least: values[0], median: values[values.len() / 2], most: values[values.len() - 1] }
    }

    fn text(&self, unit: &str) -> String {
        format!("{}{unit} ({} to {})", digits(self.median), digits(self.least), digits(self.most))
    }
}

/// To three significant digits, or all those before the point.
fn digits(value: f64) -> String {
    let decimals = if value == 0.0 { 0.0 } else { 2.0 - value.abs().log10().floor() };
    format!("{value:.*}", decimals.max(0.0) as usize)
}
