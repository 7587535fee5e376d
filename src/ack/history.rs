//! The effects of a tuple's earlier attempts, so that a retry repeats only the parts that failed.
//!
//! A *part* is a tuple derived from the tracked one. Its *path* is a hash of its output index at each fan-out, and is
//! the same in every attempt as long as each stage is deterministic. A stage *absorbs* a part by applying it to its
//! state.

use std::collections::BTreeMap;

use smallvec::SmallVec;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::Failure;
use crate::base::failure::Finality;
use crate::progress::ProgressToken;

/// The `output_count` value that means that the stage has applied the part (a derived tuple) to its state.
pub(crate) const ABSORBED: u32 = u32::MAX;

/// Hashes `ordinal` into `path`. With an output index as `ordinal`, the result is that output's path. With a stage's
/// id, it is the `part_id` of the tuple at that stage.
#[inline]
pub(crate) fn extend_path(path: u64, ordinal: u64) -> u64 {
    xxh3_64_with_seed(&ordinal.to_le_bytes(), path)
}

/// What one stage did with one part: a tuple that derives from the tracked tuple in `slot`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct PartRecord {
    pub(crate) slot: u16,
    pub(crate) part_id: u64,
    /// How many tuples the stage emitted for the part, or [`ABSORBED`].
    pub(crate) output_count: u32,
}

/// The outcome of one failed attempt.
#[derive(Debug)]
pub(crate) struct FailedAttempt {
    /// The failure that determines the next action: a retryable one, if there is any.
    pub(crate) failure: Failure,
    /// A failure of another tuple derived from the same tracked tuple, which a retry cannot repair.
    pub(crate) final_failure: Option<Failure>,
    /// Every stage that failed the tuple, or a tuple derived from it.
    pub(crate) stages: SmallVec<[String; 1]>,
    /// Holds the watermark back until the tuple is retried.
    pub(crate) progress: Option<ProgressToken>,
    pub(crate) parts: Vec<PartRecord>,
    /// Whether a stage has applied to its state a derived tuple that `parts` does not list, so a retry cannot skip it.
    pub(crate) has_unidentified_parts: bool,
}

impl FailedAttempt {
    pub(crate) fn new(failure: Failure, progress: Option<ProgressToken>) -> Self {
        let stages = failure.get_failed_stages().into();
        Self { failure, final_failure: None, stages, progress, parts: Vec::new(), has_unidentified_parts: false }
    }

    /// Merges `other`, the failure of another tuple that derives from the same tracked tuple.
    pub(super) fn merge(&mut self, mut other: Self) {
        other.stages.retain(|stage| !self.stages.contains(stage));
        self.stages.extend(other.stages);
        self.progress = ProgressToken::join(self.progress.take(), other.progress);
        let get_priority = |failure: &Failure| {
            // An outage of one branch must not be hidden by an ordinary failure in another.
            let outage_evidence = (failure.is_transient(), failure.get_streak_length());
            (failure.is_retryable(), !failure.is_deferred(), failure.get_finality(), outage_evidence)
        };
        if get_priority(&other.failure) > get_priority(&self.failure) {
            std::mem::swap(&mut self.failure, &mut other.failure);
        }
        if other.failure.get_finality() > Finality::Retryable {
            self.final_failure = Some(self.final_failure.take().into_iter().fold(other.failure, Failure::combine));
        }
    }
}

/// The combined effects of a tuple's failed attempts. Each retry carries them, so that stages can skip applied work.
#[derive(Clone, Debug, Default)]
pub(crate) struct History {
    /// By part id: how many tuples the stage emitted for that derived tuple, or [`ABSORBED`] if it applied it to state.
    pub(crate) parts: BTreeMap<u64, u32>,
    /// Whether every stateful stage has applied the tuple, so that only the sinks process it again.
    pub(crate) is_fully_absorbed: bool,
    /// For a redelivered dead letter, the stages whose branches receive it. Empty means every branch.
    pub(crate) target_stages: Vec<String>,
    /// The failure of a derived tuple that no retry can repair. Every later attempt fails with it, even if all the
    /// tuples of that attempt succeed.
    pub(crate) final_failure: Option<Failure>,
}

impl History {
    /// Returns whether a retry needs to carry this history.
    pub(crate) fn affects_retry(&self) -> bool {
        self.has_partial_effect() || !self.target_stages.is_empty()
    }

    /// Whether a derived tuple has changed state or `final_failure` is set, so the source must not replay the tuple.
    pub(crate) fn has_partial_effect(&self) -> bool {
        self.has_absorbed_parts() || self.final_failure.is_some()
    }

    pub(crate) fn has_absorbed_parts(&self) -> bool {
        self.is_fully_absorbed || self.parts.values().any(|&count| count == ABSORBED)
    }

    pub(crate) fn is_absorbed(&self, part_id: u64) -> bool {
        self.is_fully_absorbed || self.parts.get(&part_id) == Some(&ABSORBED)
    }

    pub(crate) fn add_attempt(&mut self, attempt: &FailedAttempt) {
        self.final_failure = attempt.final_failure.clone();
        self.parts.extend(attempt.parts.iter().map(|part| (part.part_id, part.output_count)));
        if !self.has_absorbed_parts() {
            // No state has changed, so a retry need not emit the same number of outputs.
            self.parts.clear();
        }
    }
}
