//! The progress token that a bolt task's output carries.

use std::sync::Arc;
use std::time::Instant;

use crate::Context;
use crate::base::dataflow::Downstream;
use crate::progress::{Origin, ProgressToken};

/// Selects the progress token for a bolt task's output. It exists only where a window or keyed state is downstream.
pub(super) struct OutputProgress {
    /// The origin that issues the token for output with no input token, as from `tick`. It is the task's own origin, or
    /// else that of its latest input.
    origin: Arc<Origin>,
    is_own_origin: bool,
    downstream: Downstream,
}

impl OutputProgress {
    pub(super) fn new(cx: &Context, now: Instant) -> Option<Self> {
        if let Some(origin) = &cx.origin {
            origin.set_can_be_idle(cx.input_origins.iter().any(|input| input.get_delivered_prefix(now).can_be_idle));
            origin.start_free_running(now);
        }
        let origin = cx.origin.as_ref().or(cx.input_origins.first()).filter(|_| cx.downstream.needs_tokens())?;
        Some(Self { origin: origin.clone(), is_own_origin: cx.origin.is_some(), downstream: cx.downstream })
    }

    /// Returns whether output carries its input's token, so that one turn's output must derive from one source batch.
    pub(super) fn forwards_tokens(&self) -> bool {
        !self.is_own_origin
    }

    /// Records the token of a turn's input.
    pub(super) fn record_input(&mut self, token: &ProgressToken) {
        if !self.is_own_origin && !Arc::ptr_eq(&self.origin, &token.origin) {
            self.origin = token.origin.clone();
        }
    }

    /// Returns the token for the output of a turn whose input had `input_token`.
    pub(super) fn get_token(&self, input_token: Option<ProgressToken>, now: Instant) -> ProgressToken {
        let issue_token = || self.origin.issue_token(None, None, now);
        match input_token.filter(|_| !self.is_own_origin) {
            Some(token) if token.covers(self.downstream) => token,
            Some(token) => token.join_with(issue_token()),
            None => issue_token(),
        }
    }

    /// Records that the task has sent its last output.
    pub(super) fn end(&self) {
        if self.is_own_origin {
            self.origin.end();
        }
    }
}
