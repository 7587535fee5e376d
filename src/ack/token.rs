//! Ack tokens: references that keep tracked tuples pending.
//!
//! [`Lineage`] is defined here because the types are mutually recursive: a retry point's token refers to the lineage of
//! its input, which holds tokens. Its operations are in `lineage.rs`.

use std::collections::VecDeque;
use std::sync::Arc;

use parking_lot::Mutex;

use super::event_log::{Event, LogEntry};
use super::{AckEventLog, FailedAttempt, History, Ids, OutputId, PartRecord, Span};
use crate::Failure;
use crate::base::failure::TupleId;
use crate::base::ordering_key::FROM_ROW;
use crate::progress::ProgressToken;

/// Keeps some tuples pending. **Releasing is explicit and dropping fails them**, so a panic cannot ack.
pub(crate) struct AckToken(Option<TokenKind>);

enum TokenKind {
    Root(RootToken),
    /// The tokens of all the inputs that one output is anchored to. They are released or failed together.
    Joint(Arc<Vec<AckToken>>),
    /// A token on a span, and the subset of that span's slots that a failure applies to.
    Sparse(Arc<(AckToken, Box<[u16]>)>),
}

#[derive(Clone)]
pub(super) struct RootToken {
    pub(super) event_log: Arc<AckEventLog>,
    pub(super) details: Option<Arc<RootDetails>>,
    pub(super) root: u32,
    pub(super) ids: Ids,
    pub(super) span: Span,
    pub(super) attempt: u32,
    /// Whether a `Held` handle owns it.
    pub(super) is_held: bool,
}

/// The metadata of one tracked batch that downstream stages read. A spout's first attempts have none.
#[derive(Default)]
pub(crate) struct RootDetails {
    /// For a retry, the effects of its earlier attempts. A batch with a history has exactly one tuple.
    pub(crate) history: Option<History>,
    /// The stages for which its tuples are suspected poison tuples. A failure there does not count towards an outage.
    pub(crate) suspect_stages: Vec<String>,
    /// The ordering key and sequence number of each tuple, if the tuples are ordered by key.
    pub(crate) outputs: Vec<OutputId>,
    /// At a retry point, the inputs that a first attempt's tuples are anchored to.
    pub(crate) parents: Mutex<Lineage>,
}

/// Maps a batch's tuples to the tracked tuples that they derive from. It may cover only the first tuples of the batch;
/// the others are untracked, so an untracked batch has an empty lineage.
#[derive(Default)]
pub(crate) struct Lineage {
    pub(super) runs: VecDeque<Run>,
    /// For each tuple, the index of its tracked tuple in the tracked batch. It includes the run being built.
    pub(super) slots: Vec<u16>,
    /// The path (see `history.rs`) of each of the first `paths.len()` tuples. Empty unless `logs_parts` is set.
    pub(super) paths: Vec<u64>,
    /// The number of `slots` that belong to completed runs, including those that `take` has removed.
    pub(super) closed: usize,
    /// The number of `slots`, from the front, that `take` has removed.
    pub(super) taken: usize,
}

/// Consecutive tuples that derive from one tracked batch, with ascending slots. If `token` is `None`,
/// they are untracked.
pub(super) struct Run {
    pub(super) len: usize,
    pub(super) token: Option<AckToken>,
}

impl Lineage {
    /// Returns the token and the slot of the tuple at `index` among those that `take` has left, if it is tracked.
    pub(crate) fn get_token(&self, index: usize) -> Option<(&AckToken, u16)> {
        let mut end = 0;
        let run = self.runs.iter().find(|run| {
            end += run.len;
            index < end
        })?;
        Some((run.token.as_ref()?, self.slots[self.taken + index]))
    }
}

impl RootToken {
    fn log(&self, span: Span, event: Event) {
        self.event_log.entries.lock().push(LogEntry { root: self.root, span, event });
    }
}

impl AckToken {
    /// Creates the first token of a root. The tracking task has already counted it, so nothing is logged.
    pub(super) fn first(root_token: RootToken) -> Self {
        Self(Some(TokenKind::Root(root_token)))
    }

    /// Creates a token on everything that `tokens` cover, for a tuple anchored to them all.
    pub(crate) fn joint(tokens: &[Self]) -> Self {
        Self(Some(TokenKind::Joint(Arc::new(tokens.iter().map(Self::duplicate).collect()))))
    }

    /// Creates another token on `span`, which must lie within this token's span.
    pub(crate) fn derive(&self, span: Span) -> Self {
        self.derive_within(Some(span), false)
    }

    pub(crate) fn duplicate(&self) -> Self {
        self.derive_within(None, false)
    }

    /// Creates a token for a `Held` handle that fails only `slots`. They must be ascending, not empty, and within this
    /// token's span.
    pub(crate) fn derive_held(&self, slots: &[u16]) -> Self {
        let enclosing = self.derive_within(Some(Span::enclosing(slots)), true);
        if slots.windows(2).all(|pair| are_adjacent(&pair[0], &pair[1])) {
            return enclosing;
        }
        Self(Some(TokenKind::Sparse(Arc::new((enclosing, slots.into())))))
    }

    fn derive_within(&self, part: Option<Span>, is_held: bool) -> Self {
        Self(self.0.as_ref().map(|root_token| match root_token {
            TokenKind::Root(root_token) => {
                let span = part.unwrap_or(root_token.span);
                root_token.log(span, Event::Acquired { is_held });
                TokenKind::Root(RootToken { span, is_held, ..root_token.clone() })
            }
            TokenKind::Joint(parts) => TokenKind::Joint(parts.clone()),
            TokenKind::Sparse(sparse) => TokenKind::Sparse(sparse.clone()),
        }))
    }

    fn get_root(&self) -> Option<&RootToken> {
        if let Some(TokenKind::Root(root_token)) = &self.0 { Some(root_token) } else { None }
    }

    fn visit_roots(&self, visit: &mut impl FnMut(&RootToken)) {
        match &self.0 {
            Some(TokenKind::Root(root_token)) => visit(root_token),
            Some(TokenKind::Joint(parts)) => parts.iter().for_each(|token| token.visit_roots(visit)),
            Some(TokenKind::Sparse(sparse)) => sparse.0.visit_roots(visit),
            None => {}
        }
    }

    /// Returns whether `predicate` holds for the event log of any root that this token covers.
    #[inline]
    pub(crate) fn has_event_log(&self, predicate: impl Fn(&AckEventLog) -> bool) -> bool {
        let mut is_found = false;
        self.visit_roots(&mut |root_token| is_found |= predicate(&root_token.event_log));
        is_found
    }

    /// Returns the event log of its root, or `None` for a joint or sparse token.
    pub(crate) fn get_event_log(&self) -> Option<&AckEventLog> {
        self.get_root().map(|root_token| &*root_token.event_log)
    }

    /// Returns whether it covers several anchors that are released or failed together.
    pub(crate) fn is_joint(&self) -> bool {
        matches!(self.0, Some(TokenKind::Joint(_)))
    }

    pub(crate) fn attempt(&self) -> u32 {
        let mut attempt = 1;
        self.visit_roots(&mut |root_token| attempt = root_token.attempt.max(attempt));
        attempt
    }

    /// Calls `visit` with the id of each tuple that [`fail`](Self::fail) would fail in the span `part`, for outage
    /// detection. The revisions of a window result share one id, and so do duplicates in `dedup`. It omits tuples that
    /// the job does not retry, since each resend by their sender has a new id, and suspected poison tuples at `stage`.
    pub(crate) fn visit_tuples(&self, part: Option<Span>, stage: &str, visit: &mut dyn FnMut(TupleId)) {
        let is_suspect = |details: &Arc<RootDetails>| details.suspect_stages.iter().any(|name| name == stage);
        match &self.0 {
            Some(TokenKind::Root(root_token)) if root_token.event_log.retry_policy.get().is_none() => {}
            Some(TokenKind::Root(root_token)) if root_token.details.as_ref().is_some_and(is_suspect) => {}
            Some(TokenKind::Root(root_token)) => {
                let Span { start, end } = part.unwrap_or(root_token.span);
                for slot in start..end {
                    let key = self.get_output_id(slot).map(|output| output.key);
                    let key = key.filter(|&key| key & FROM_ROW != 0 || root_token.event_log.mode.has_duplicate_keys);
                    let id = key.unwrap_or_else(|| root_token.ids.get_id(slot));
                    visit(TupleId { tracker: Arc::as_ptr(&root_token.event_log).addr(), id });
                }
            }
            Some(TokenKind::Joint(parts)) => parts.iter().for_each(|token| token.visit_tuples(None, stage, visit)),
            Some(TokenKind::Sparse(sparse)) => {
                sparse.1.iter().for_each(|&slot| sparse.0.visit_tuples(Some(Span::of(slot)), stage, visit));
            }
            None => {}
        }
    }

    /// Calls `visit` with a key for each tracked batch that this token covers. The key is unique while
    /// the token exists.
    #[cfg(feature = "cluster")]
    pub(crate) fn roots(&self, visit: &mut impl FnMut((usize, u32))) {
        self.visit_roots(&mut |root_token| visit((Arc::as_ptr(&root_token.event_log).addr(), root_token.root)));
    }

    pub(crate) fn get_history(&self) -> Option<&History> {
        self.get_root()?.details.as_ref()?.history.as_ref()
    }

    pub(crate) fn get_output_id(&self, slot: u16) -> Option<OutputId> {
        self.get_root()?.details.as_ref()?.outputs.get(usize::from(slot)).copied()
    }

    /// Returns whether a stage must check each tuple before executing it: it may be already applied, or
    /// its key blocked.
    #[inline]
    pub(crate) fn has_filter(&self) -> bool {
        self.get_root().is_some_and(|root_token| {
            root_token
                .details
                .as_ref()
                .is_some_and(|details| details.history.is_some() || root_token.event_log.has_blocked_keys())
        })
    }

    /// Returns whether an earlier output with the same key as the tuple in `slot` has failed and awaits a retry.
    pub(crate) fn is_blocked(&self, slot: u16) -> bool {
        self.get_output_id(slot)
            .zip(self.get_event_log())
            .is_some_and(|(output, event_log)| event_log.is_blocked(output))
    }

    /// Logs what a stage did with the derived tuples `parts`. A joint token cannot identify them, so it logs only that
    /// state has changed.
    pub(crate) fn log_parts(&self, parts: &[PartRecord]) {
        if let Some(root_token) = self.get_root() {
            root_token.log(root_token.span, Event::Parts(parts.into()));
        } else if parts.iter().any(|part| part.output_count == super::ABSORBED) {
            self.visit_roots(&mut |root_token| root_token.log(root_token.span, Event::AbsorbedWithoutPath));
        }
    }

    /// Fails the slots in `part`, or the token's whole span if it is `None`. The token must still be released.
    pub(crate) fn fail(&self, part: Option<Span>, failure: &Failure) {
        self.fail_with_progress(part, failure, None);
    }

    /// Like [`fail`](Self::fail), and keeps `progress` alive until the tuples are retried or given up.
    pub(crate) fn fail_with_progress(&self, part: Option<Span>, failure: &Failure, progress: Option<&ProgressToken>) {
        match &self.0 {
            Some(TokenKind::Root(root_token)) => {
                let span = part.unwrap_or(root_token.span);
                for slot in root_token.details.iter().flat_map(|_| span.start..span.end) {
                    if failure.is_fatal() {
                        self.fail_parent(slot, failure);
                    } else if let Some(output) = self.get_output_id(slot) {
                        root_token.event_log.block_key(output);
                    }
                }
                root_token.log(span, Event::Failed(Box::new(FailedAttempt::new(failure.clone(), progress.cloned()))));
                root_token.event_log.task_notifier.notify();
            }
            Some(TokenKind::Joint(parts)) => {
                parts.iter().for_each(|token| token.fail_with_progress(None, failure, progress))
            }
            Some(TokenKind::Sparse(sparse)) => {
                let (enclosing, slots) = &**sparse;
                for run in slots.chunk_by(are_adjacent) {
                    enclosing.fail_with_progress(Some(Span::enclosing(run)), failure, progress);
                }
            }
            None => {}
        }
    }

    /// Passes a panic's `failure` to the retry point's input that `slot` derives from. The retry point cannot do that
    /// itself, because the job is stopping and its task gets no further turn.
    fn fail_parent(&self, slot: u16, failure: &Failure) {
        let Some(details) = self.get_root().and_then(|root_token| root_token.details.as_ref()) else { return };
        if !failure.is_stopped()
            && let Some((parent, parent_slot)) = details.parents.lock().get_token(slot.into())
            && !parent.is_joint()
        {
            parent.fail(Some(Span::of(parent_slot)), failure);
        }
    }

    /// Releases the token, and notifies the tracking task.
    pub(crate) fn release(mut self) {
        self.end(true);
    }

    /// Releases the token without notifying the tracking task. Use it only while a token derived from this one is still
    /// unsent: that token's release notifies the task.
    pub(crate) fn release_silently(mut self) {
        self.end(false);
    }

    fn end(&mut self, wake: bool) {
        match self.0.take() {
            Some(TokenKind::Root(root_token)) => {
                root_token.log(root_token.span, Event::Released { is_held: root_token.is_held });
                if wake {
                    root_token.event_log.task_notifier.notify();
                }
            }
            Some(TokenKind::Joint(parts)) => Arc::into_inner(parts).into_iter().flatten().for_each(Self::release),
            Some(TokenKind::Sparse(sparse)) => {
                Arc::into_inner(sparse).into_iter().for_each(|(enclosing, _)| enclosing.release())
            }
            None => {}
        }
    }
}

/// Returns whether no slot lies between `slot` and `next`.
fn are_adjacent(slot: &u16, next: &u16) -> bool {
    next - slot <= 1
}

impl Drop for AckToken {
    fn drop(&mut self) {
        if self.0.is_some() {
            self.fail(None, &Failure::STOPPED);
            self.end(true);
        }
    }
}
