//! A journal's counters and health, shared by its spout, its thread and the job's reports.

use std::fmt::Display;

use parking_lot::Mutex;

use super::append::AppendOutcome;
use crate::{Counter, Metrics};

#[derive(Debug, Default)]
pub(super) struct JournalMetrics {
    stage: String,
    /// Indexed by [`AppendOutcome`].
    record_counts: [Counter; 5],
    pub(super) sync_count: Counter,
    pub(super) replayed_count: Counter,
    pub(super) dead_letter_count: Counter,
    /// The error of the last write, if that failed.
    write_error: Mutex<Option<String>>,
    /// The error of the last trim, if that failed.
    trim_error: Mutex<Option<String>>,
}

impl JournalMetrics {
    pub(super) fn new(stage: &str) -> Self {
        Self { stage: stage.into(), ..Self::default() }
    }

    pub(super) fn count_outcome(&self, outcome: AppendOutcome) {
        self.record_counts[outcome as usize].add(1);
    }

    pub(super) fn set_write_error(&self, error: Option<impl Display>) {
        self.set_error(&self.write_error, error.map(|cause| format!("the journal cannot be written: {cause}")));
    }

    pub(super) fn set_trim_error(&self, error: Option<impl Display>) {
        self.set_error(&self.trim_error, error.map(|cause| format!("the journal cannot be trimmed: {cause}")));
    }

    /// Logs only the first of consecutive errors.
    fn set_error(&self, slot: &Mutex<Option<String>>, error: Option<String>) {
        if let (None, Some(error)) = (std::mem::replace(&mut *slot.lock(), error.clone()), error) {
            log::error!("stage `{}`: {error}", self.stage);
        }
    }

    pub(super) fn publish(&self, metrics: &mut Metrics) {
        let outcomes = ["written", "repeated", "conflict", "refused", "unknown"];
        for (outcome, count) in outcomes.iter().zip(&self.record_counts) {
            let help = "Records sent to the journal, by outcome.";
            metrics.counter("journal_requests", help, &[("outcome", outcome)], count.get());
        }
        for (name, help, count) in [
            ("journal_syncs", "Group commits synced to disk.", &self.sync_count),
            ("journal_replayed", "Items replayed from the previous run.", &self.replayed_count),
            ("journal_set_aside", "Items that became dead letters.", &self.dead_letter_count),
        ] {
            metrics.counter(name, help, &[], count.get());
        }
        for slot in [&self.write_error, &self.trim_error] {
            slot.lock().iter().for_each(|error| metrics.unhealthy(error));
        }
    }
}
