//! Static dataflow analysis: the properties of each stage, and the properties of everything downstream of an output.
//!
//! A task enables tracking, ordering and progress tokens only where these flags require them.

use std::sync::Arc;

/// How a stage handles progress tokens, the per-batch handles from which watermarks are derived.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ProgressRole {
    /// Its output carries the progress token of its input.
    Forwards,
    /// It reads progress tokens, and forwards them.
    Reads,
    /// It issues new progress tokens for its output.
    Restarts,
}

/// How a stage handles a revised result for a window that it has already received a result for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum RevisionHandling {
    Forwards,
    Accumulates,
    Replaces,
}

/// The properties of a bolt. The default describes a user's stateless bolt.
#[derive(Clone, Copy, Debug)]
#[allow(unnameable_types, unreachable_pub)]
pub struct StageTraits {
    pub(crate) can_fail: bool,
    /// Whether it can emit several tuples for one input.
    pub(crate) fans_out: bool,
    /// Whether it applies its input to state, so that a retry must not deliver the same tuple again.
    pub(crate) absorbs_input: bool,
    /// Whether `absorbs_input` holds in a job with a state directory, as for a durable feed.
    pub(crate) absorbs_input_if_durable: bool,
    /// Whether a downstream failure can fail the input of this stateful stage, because that input is then not in its
    /// state. This applies to a late event and to `dedup`.
    pub(crate) passes_through: bool,
    /// Whether it stores tuples only to retry them, as `Stream::retry` does. Its input order then matters to the sinks.
    pub(crate) only_relays: bool,
    /// Whether it drops an input that it has already delivered.
    pub(crate) drops_duplicates: bool,
    pub(crate) revisions: RevisionHandling,
    pub(crate) progress: ProgressRole,
    /// Whether its saved state changes only in turns that have input or output.
    pub(crate) changes_only_with_tuples: bool,
    /// The bit that identifies a queryable stage, or 0.
    pub(crate) query_scope: u64,
}

impl StageTraits {
    pub(crate) const USER: Self = Self {
        can_fail: true,
        fans_out: true,
        absorbs_input: false,
        absorbs_input_if_durable: false,
        passes_through: false,
        only_relays: false,
        drops_duplicates: false,
        revisions: RevisionHandling::Forwards,
        progress: ProgressRole::Forwards,
        changes_only_with_tuples: false,
        query_scope: 0,
    };

    /// A built-in stage that never fails, and emits at most one tuple for each input.
    pub(crate) const INFALLIBLE: Self =
        Self { can_fail: false, fans_out: false, changes_only_with_tuples: true, ..Self::USER };

    /// Returns the traits that apply in a job that has a state directory if `is_durable`.
    pub(crate) fn resolve(self, is_durable: bool) -> Self {
        Self { absorbs_input: self.absorbs_input || (is_durable && self.absorbs_input_if_durable), ..self }
    }
}

/// The combined properties of the stages downstream of an output, up to and including the first stateful ones.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Downstream {
    /// Some stage applies the tuple to its state.
    pub(crate) has_state: bool,
    pub(crate) has_sink: bool,
    pub(crate) can_fail: bool,
    /// Some stage or grouping can turn one tuple into several.
    pub(crate) fans_out: bool,
    /// Some stage has several inputs.
    pub(crate) merges: bool,
    /// Two tuples can reach a sink out of order, through different tasks or branches.
    pub(crate) reorders: bool,
    /// Some stage would accumulate every revision of a window result, and so count it twice.
    pub(crate) counts_revisions: bool,
    /// Some stage, including those past stateful stages, reads progress tokens.
    pub(crate) needs_progress: bool,
    /// The union of the `query_scope` of every stage, up to and including the first windows.
    pub(crate) query_scopes: u64,
}

impl Downstream {
    /// Returns the properties for the input of a stage with `traits`. `output` is `None` for a sink.
    pub(crate) fn of_stage(traits: StageTraits, output: Option<Self>) -> Self {
        let has_output = output.is_some();
        let output = output.unwrap_or(Self { has_sink: true, ..Self::default() });
        let scope = match traits.absorbs_input {
            true => Self {
                has_state: true,
                has_sink: !has_output || (traits.only_relays && output.has_sink),
                merges: traits.only_relays && output.merges,
                can_fail: traits.passes_through && output.can_fail,
                ..Self::default()
            },
            false => Self { fans_out: output.fans_out || (traits.fans_out && has_output), ..output },
        };
        Self {
            can_fail: scope.can_fail || traits.can_fail,
            counts_revisions: match traits.revisions {
                RevisionHandling::Forwards => output.counts_revisions,
                handling => handling == RevisionHandling::Accumulates,
            },
            needs_progress: match traits.progress {
                ProgressRole::Forwards => output.needs_progress,
                role => role == ProgressRole::Reads,
            },
            query_scopes: match traits.progress {
                ProgressRole::Restarts => traits.query_scope,
                _ => traits.query_scope | output.query_scopes,
            },
            ..scope
        }
    }

    /// Returns the properties for a tuple that goes to this branch, to `other`, or to both.
    pub(crate) fn union(self, other: Self) -> Self {
        Self {
            has_state: self.has_state || other.has_state,
            has_sink: self.has_sink || other.has_sink,
            can_fail: self.can_fail || other.can_fail,
            fans_out: true,
            merges: self.merges || other.merges,
            reorders: self.reorders || other.reorders || (self.merges && other.merges && self.has_sink),
            counts_revisions: self.counts_revisions || other.counts_revisions,
            needs_progress: self.needs_progress || other.needs_progress,
            query_scopes: self.query_scopes | other.query_scopes,
        }
    }

    /// Returns whether batches need a progress token, for a watermark or for a query.
    pub(crate) fn needs_tokens(self) -> bool {
        self.needs_progress || self.query_scopes != 0
    }

    /// Returns whether one descendant of a tuple can change state while another fails. A retry then needs a *part log*:
    /// the list of descendants that are already applied to state.
    pub(crate) fn needs_part_log(self) -> bool {
        self.has_state && self.can_fail && self.fans_out
    }
}

/// Each stage's name, and the indexes of the earlier stages that feed it.
pub(crate) struct StageGraph(pub(crate) Vec<(Arc<str>, Vec<usize>)>);

impl StageGraph {
    pub(crate) fn contains(&self, stage: &str) -> bool {
        self.0.iter().any(|(name, _)| &**name == stage)
    }

    /// Returns whether stage `to` is stage `from` or is downstream of it.
    pub(crate) fn leads_to(&self, from: &str, to: &str) -> bool {
        let mut is_reached = Vec::with_capacity(self.0.len());
        for (name, inputs) in &self.0 {
            is_reached.push(&**name == from || inputs.iter().any(|&input| is_reached[input]));
            if &**name == to {
                return is_reached[is_reached.len() - 1];
            }
        }
        false
    }
}
