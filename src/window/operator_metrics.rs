//! The metrics that a keyed task publishes.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicI64, AtomicU64, AtomicUsize};

use super::time::MIN_TIMESTAMP;
use crate::Context;

/// Identifies one of an operator's counters.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum CounterKind {
    Late,
    Absurd,
    Skipped,
    Duplicate,
    Revision,
}

impl CounterKind {
    fn get_name_and_help(self) -> (&'static str, &'static str) {
        match self {
            Self::Late => ("late_events", "Events rejected because a closed window could not be revised."),
            Self::Absurd => ("absurd_events", "Events with a timestamp far ahead of the wall clock."),
            Self::Skipped => ("skipped_events", "Events that fell in the gap between two windows."),
            Self::Duplicate => ("duplicate_events", "Events dropped because their key had been seen."),
            Self::Revision => ("revised_results", "Results that corrected an earlier final result."),
        }
    }
}

pub(super) struct OperatorMetrics {
    counts: [AtomicU64; 5],
    pub(super) watermark: AtomicI64,
    pub(super) entries: AtomicUsize,
    pub(super) retained_bytes: AtomicUsize,
}

impl OperatorMetrics {
    pub(super) fn new() -> Arc<Self> {
        Arc::new(Self {
            counts: Default::default(),
            watermark: MIN_TIMESTAMP.into(),
            entries: 0.into(),
            retained_bytes: 0.into(),
        })
    }

    pub(super) fn increment(&self, kind: CounterKind) {
        self.counts[kind as usize].fetch_add(1, Relaxed);
    }

    pub(super) fn publish(self: Arc<Self>, counters: &'static [CounterKind], cx: &Context) {
        let task = cx.task_index().to_string();
        cx.observe(move |metrics| {
            for &kind in counters {
                let (name, help) = kind.get_name_and_help();
                metrics.counter(name, help, &[], self.counts[kind as usize].load(Relaxed));
            }
            let help = "Keys with state, counted once for each pane that they are in.";
            metrics.gauge("state_entries", help, &[], self.entries.load(Relaxed) as f64);
            if counters.contains(&CounterKind::Revision) {
                let help = "The size of the state that is retained to revise closed windows.";
                metrics.gauge("retained_bytes", help, &[], self.retained_bytes.load(Relaxed) as f64);
            }
            let at = self.watermark.load(Relaxed);
            if at > MIN_TIMESTAMP {
                let help = "The current watermark, in seconds since the Unix epoch.";
                metrics.gauge("watermark_seconds", help, &[("task", &task)], at as f64 / 1e3);
            }
        });
    }
}
