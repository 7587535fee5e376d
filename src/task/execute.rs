//! The loops that pass tuples to a bolt: a fast path, and a checked path for retries. The checked path logs each
//! tuple's effect, and skips the tuples that an earlier attempt has applied.

use std::vec::Drain;

use xxhash_rust::xxh3::xxh3_64;

use crate::ack::{ABSORBED, AckToken, PartRecord, RunSlots, Span, extend_path};
use crate::api::output::CurrentPart;
use crate::base::dataflow::StageTraits;
use crate::base::failure::Finality;
use crate::channel::batch::Batch;
use crate::{BoxError, Context, Failure, Outcome, Output};

/// The maximum number of a retried tuple's outputs that are buffered until their count is compared with
/// an earlier attempt's.
const MAX_CHECKED_OUTPUTS: u32 = 1 << 20;

/// The tuple that a bolt has suspended on.
struct SuspendedTuple {
    token: Option<AckToken>,
    slot: u16,
    part: Option<CurrentPart>,
}

pub(super) struct Executor<In> {
    pub(super) traits: StageTraits,
    /// The hash of the stage's name. Hashed with a tuple's path, it gives that tuple's `PartRecord::part_id`.
    stage_id: u64,
    /// Whether this stage executes a dead letter that is redelivered to a downstream stage, even if the history lists
    /// it as applied here. Other stateful stages skip it: they retry their own output, so that dead letter must have
    /// reached the downstream stage through another branch.
    may_repeat_input: bool,
    suspended_on: Option<SuspendedTuple>,
    /// The unexecuted tuples of the current `execute` call, after a suspension or a failure.
    rest: Vec<In>,
    part_records: Vec<PartRecord>,
}

/// The checks that apply to the tuples of one token.
#[derive(Clone, Copy, Default)]
struct RunChecks {
    logs_parts: bool,
    has_filter: bool,
    /// The tuples derive from a dead letter that is redelivered to another branch.
    is_off_branch: bool,
    /// The tuples derive from a dead letter that is redelivered to a downstream stage, so this stage must forward them.
    is_ahead_of_target: bool,
}

impl<In> Executor<In> {
    pub(super) fn new(traits: StageTraits, cx: &Context) -> Self {
        let (suspended_on, rest, part_records) = Default::default();
        let may_repeat_input = traits.drops_duplicates || (traits.only_relays && !cx.downstream.has_state);
        Self { traits, may_repeat_input, stage_id: xxh3_64(cx.stage().as_bytes()), suspended_on, rest, part_records }
    }

    /// Calls `run` for up to `max_count` tuples of `batch` that share a token or are untracked. Returns their number.
    ///
    /// If `is_done`, the bolt has already processed them in `look_ahead`, so none can be skipped or deferred.
    #[inline]
    pub(super) fn execute<B, Out>(
        &mut self,
        (bolt, out, cx): (&mut B, &mut Output<Out>, &Context),
        batch: &mut Batch<In>,
        (max_count, is_done): (usize, bool),
        run: impl Fn(&mut B, In, &mut Output<Out>) -> Outcome,
    ) -> usize {
        let (token, run_slots) = batch.lineage.take(max_count).unwrap_or_default();
        let (slots, is_tracked) = (run_slots.slots, token.is_some());
        let len = if slots.is_empty() { max_count } else { slots.len() };
        let checks = token.as_ref().map(|token| get_run_checks(token, is_done, cx)).unwrap_or_default();
        out.begin(token);
        let items = batch.items.drain(..len);
        if checks.logs_parts || checks.has_filter {
            self.run_checked(bolt, out, items, run_slots, checks, run);
        } else {
            let error = run_all(bolt, out, items, is_tracked.then_some(slots), &mut self.rest, run);
            if len - self.rest.len() > usize::from(error.is_some()) {
                out.record_success();
            }
            error.into_iter().for_each(|error| self.fail(error, out));
        }
        let (rest_count, is_described) = (self.rest.len(), !slots.is_empty());
        self.end_input(out, len - rest_count, slots);
        if rest_count > 0 {
            batch.items.splice(..0, self.rest.drain(..));
            if is_described {
                batch.lineage.put_back(rest_count, out.get_last_token().filter(|_| is_tracked));
            }
        }
        len - rest_count
    }

    /// Calls `resume` with the anchor that the bolt suspended on. Its error fails that tuple, if there is one.
    pub(super) fn resume<Out>(
        &mut self,
        out: &mut Output<Out>,
        resume: impl FnOnce(&mut Output<Out>) -> Outcome,
    ) -> Outcome {
        out.suspended = false;
        let Some(SuspendedTuple { token, slot, part }) = self.suspended_on.take() else { return resume(out) };
        out.begin(token);
        (out.slot, out.part) = (slot, part);
        match resume(out) {
            Ok(()) => self.complete_part(out),
            // `execute` has succeeded, so a stateful bolt has already applied the tuple to its state.
            Err(error) => {
                out.fail(error, if self.traits.absorbs_input { Finality::Applied } else { Finality::Retryable })
            }
        }
        self.end_input(out, 1, &[slot]);
        Ok(())
    }

    #[inline(never)]
    fn run_checked<B, Out>(
        &mut self,
        bolt: &mut B,
        out: &mut Output<Out>,
        mut items: Drain<'_, In>,
        run_slots: RunSlots<'_>,
        checks: RunChecks,
        run: impl Fn(&mut B, In, &mut Output<Out>) -> Outcome,
    ) {
        let fans_out = self.traits.fans_out && !self.traits.absorbs_input;
        for (index, item) in items.by_ref().enumerate() {
            let path = run_slots.get_path(index);
            out.slot = run_slots.slots[index];
            if checks.has_filter && self.is_filtered(out, path, checks) {
                continue;
            }
            out.part =
                checks.logs_parts.then_some(CurrentPart { path, output_count: 0, fans_out, is_passed_through: false });
            let limits = (out.room, out.turn_limit);
            if let Some(earlier_count) =
                (checks.has_filter && fans_out).then(|| self.get_earlier_count(out, path)).flatten()
            {
                // Raise the limits, so that the outputs are not sent before their count is checked.
                let limit = out.batch.items.len() + earlier_count.min(MAX_CHECKED_OUTPUTS) as usize * 2 + 1;
                (out.room, out.turn_limit) = (out.room.max(limit), out.turn_limit.max(limit));
            }
            let outcome = run(bolt, item, out);
            (out.room, out.turn_limit) = limits;
            if let Err(error) = outcome {
                // The failure may have blocked the tuple's ordering key, so stop here to have `RunChecks` recomputed.
                self.fail(error, out);
                break;
            }
            out.record_success();
            self.complete_part(out);
            if out.suspended {
                break;
            }
        }
        self.rest.extend(items);
    }

    /// Returns whether the current tuple must not be executed: it is already applied, or is redelivered to another
    /// branch, or an older output of its key awaits a retry. In the last case it fails the tuple as deferred.
    fn is_filtered<Out>(&self, out: &Output<Out>, path: u64, checks: RunChecks) -> bool {
        let Some(token) = out.token() else { return false };
        let is_absorbed = self.traits.absorbs_input
            && !(checks.is_ahead_of_target && self.may_repeat_input)
            && token.get_history().is_some_and(|history| {
                let is_repeat_for_sinks = history.is_fully_absorbed && self.traits.only_relays;
                !is_repeat_for_sinks && history.is_absorbed(extend_path(path, self.stage_id))
            });
        if checks.is_off_branch || is_absorbed {
            return true;
        }
        let is_blocked = token.is_blocked(out.slot);
        if is_blocked {
            token.fail_with_progress(Some(Span::of(out.slot)), &Failure::DEFERRED, out.progress.as_ref());
        }
        is_blocked
    }

    /// Anchors the current tuple's outputs to it. Unless the bolt has suspended, also logs for a retry that the tuple
    /// was applied to state, or its output count.
    #[inline]
    fn complete_part<Out>(&mut self, out: &mut Output<Out>) {
        if !out.is_tracked() {
            return;
        }
        let part = out.part.filter(|part| !out.suspended && (part.fans_out || self.traits.absorbs_input));
        let Some(part) = part.filter(|part| !part.is_passed_through) else { return out.mark_with_paths() };
        let unmarked_count = (out.batch.items.len() - out.batch.lineage.len()) as u32;
        let output_count = if part.fans_out { part.output_count.wrapping_add(unmarked_count) } else { ABSORBED };
        let part_id = extend_path(part.path, self.stage_id);
        let earlier_count = self.get_earlier_count(out, part.path);
        if let Some(earlier_count) = earlier_count.filter(|&count| part.fans_out && count != output_count) {
            out.discard_unmarked();
            let message = format!(
                "it emitted {output_count} tuple(s) for a retry and {earlier_count} before, so the parts that have \
                 changed state cannot be skipped; emit the same sequence each time, or add `Stream::retry` after it"
            );
            return out.fail(crate::permanent(message), Finality::Applied);
        }
        out.mark_with_paths();
        self.part_records.push(PartRecord { slot: out.slot, part_id, output_count });
    }

    /// Returns how many tuples the stage emitted for the tuple at `path` in an earlier attempt, if the history has it.
    #[inline]
    fn get_earlier_count<Out>(&self, out: &Output<Out>, path: u64) -> Option<u32> {
        out.token()?.get_history()?.parts.get(&extend_path(path, self.stage_id)).copied()
    }

    /// Fails the tuple that `execute` has just returned `error` for.
    #[cold]
    fn fail<Out>(&self, error: BoxError, out: &mut Output<Out>) {
        if self.traits.absorbs_input && out.is_tracked() {
            // The retry emits these outputs again, and a retry point would accept both copies.
            out.discard_unmarked();
        }
        match error.downcast::<StateChanged>() {
            Ok(error) => out.fail(error.0, Finality::Applied),
            Err(error) => out.fail(error, Finality::Retryable),
        }
    }

    /// Ends a run of `tuple_count` inputs, and records the tuple that the bolt has suspended on, if any.
    fn end_input<Out>(&mut self, out: &mut Output<Out>, tuple_count: usize, slots: &[u16]) {
        if !self.part_records.is_empty() {
            out.token().inspect(|token| token.log_parts(&self.part_records));
            self.part_records.clear();
        }
        if out.suspended {
            let token = out.token().map(|token| token.derive(Span::of(out.slot)));
            if token.is_some() {
                out.mark_with_paths();
            }
            self.suspended_on = Some(SuspendedTuple { token, slot: out.slot, part: out.part });
        }
        out.end(tuple_count, slots);
    }
}

/// Wraps the error of a built-in operator whose state the failed tuple has changed, so that it is not retried.
#[derive(Debug)]
pub(crate) struct StateChanged(pub(crate) BoxError);

impl std::fmt::Display for StateChanged {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.0.fmt(f)
    }
}

impl std::error::Error for StateChanged {}

#[inline]
fn get_run_checks(token: &AckToken, is_done: bool, cx: &Context) -> RunChecks {
    let logs_parts = token.has_event_log(|event_log| event_log.mode.logs_parts);
    let mut checks = RunChecks { logs_parts, has_filter: !is_done && token.has_filter(), ..RunChecks::default() };
    if let Some(history) = token.get_history().filter(|history| !history.target_stages.is_empty()) {
        let (graph, mut targets) = (&cx.control.stage_graph, history.target_stages.iter());
        // A redelivered dead letter goes only to the branches of its `target_stages`. If one of those stages has since
        // been removed from the topology, it goes to every branch.
        let is_in_branch = targets.clone().any(|target| !graph.contains(target) || graph.leads_to(target, cx.stage()));
        checks.is_ahead_of_target = targets.any(|target| target != cx.stage() && graph.leads_to(cx.stage(), target));
        checks.is_off_branch = !is_in_branch && !checks.is_ahead_of_target;
    }
    checks
}

/// The engine's inner loop. Stops if the bolt suspends or fails, and moves the unexecuted tuples to `rest`.
///
/// Never inlined: the compiler knows that `bolt` and `out` do not alias the tuples only when they are parameters, and
/// then keeps them in registers.
#[inline(never)]
fn run_all<In, B, Out>(
    bolt: &mut B,
    out: &mut Output<Out>,
    mut items: Drain<'_, In>,
    slots: Option<&[u16]>,
    rest: &mut Vec<In>,
    run: impl Fn(&mut B, In, &mut Output<Out>) -> Outcome,
) -> Option<BoxError> {
    // The flag is already false. Assigning it lets the compiler remove the checks for a bolt that never suspends.
    out.suspended = false;
    let mut error = None;
    if let Some(slots) = slots {
        for (item, &slot) in items.by_ref().zip(slots) {
            out.slot = slot;
            let before = out.batch.items.len();
            if let Err(cause) = run(bolt, item, out) {
                error = Some(cause);
                break;
            }
            if out.batch.items.len() != before {
                out.mark();
            }
            if out.suspended {
                break;
            }
        }
    } else {
        for item in items.by_ref() {
            if let Err(cause) = run(bolt, item, out) {
                error = Some(cause);
                break;
            }
            if out.suspended {
                break;
            }
        }
    }
    rest.extend(items);
    error
}
