//! Admits a retry point's new outputs: to the fast path (`FirstAttempts`), or to the slow path (`TrackedOutputs`) if
//! they must wait for an older output of their key.

use std::collections::hash_map::Entry;
use std::sync::Arc;

use foldhash::HashSet;

use super::dead_letters::has_copy_upstream;
use super::{OutputKind, RetryPoint};
use crate::Outcome;
use crate::ack::{
    ABSORBED, AckEventLog, AckToken, History, Ids, Lineage, MAX_ROOT, OutputId, PartRecord, RootDetails, Span,
    extend_path,
};
use crate::base::ordering_key::{DUPLICATE, FROM_ROW, SUPERSEDES};
use crate::channel::batch::{Batch, Tail};
use crate::retry::key_queue::OutputState;
use crate::retry::outputs::TrackedOutput;

/// The stage id with which a `tee` branch computes its `PartRecord::part_id`s. All branches can share it, because each
/// branch's copy of a tuple has a different path.
const BRANCH_ID: u64 = 1 << 63;

/// Where one new output goes: to the fast path, to the slow path (`Tracked`), or nowhere.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Admission {
    FastPath,
    Tracked,
    Dropped,
}

/// Returns the fields of an input's history that also apply to its outputs, or `None` if they have no effect.
fn inherit_history(token: Option<&AckToken>) -> Option<History> {
    let History { target_stages, is_fully_absorbed, .. } = token?.get_history()?;
    let history =
        History { target_stages: target_stages.clone(), is_fully_absorbed: *is_fully_absorbed, ..History::default() };
    history.affects_retry().then_some(history)
}

impl<T: Send + 'static> RetryPoint<T> {
    /// Admits the backlog's next batch, or that batch's first run of tuples with one ack token. Returns the following
    /// watermark and signal, or `None` if the backlog is empty.
    pub(super) fn admit_next(&mut self) -> Outcome<Option<Tail>> {
        let Some(front) = self.backlog.front() else { return Ok(None) };
        let is_branch = matches!(self.kind, OutputKind::Branch);
        // Tuples admitted together must all have a key or all have none, which is guaranteed only within a lineage run.
        let splits_by_run = matches!(self.kind, OutputKind::Branch | OutputKind::Explicit(_))
            || front.lineage.iter_runs().any(|(_, token)| inherit_history(token).is_some());
        let (run_len, token) = front.lineage.iter_runs().next().filter(|_| splits_by_run).unwrap_or((MAX_ROOT, None));
        let passes_through = is_branch && token.is_none_or(|token| self.is_retried_upstream(token));
        let history = inherit_history(token).or_else(|| front.annotations.as_ref()?.history.clone());
        let Some(mut batch) = self.backlog.pop(run_len.min(MAX_ROOT)) else { return Ok(None) };
        let tail = std::mem::take(&mut batch.tail);
        batch.annotations = None;
        if passes_through || batch.items.is_empty() {
            self.outlet.send(&mut batch)?;
            self.backlog.recycle(batch);
        } else {
            self.admit(batch, history)?;
        }
        Ok(Some(tail))
    }

    /// Returns whether a `tee` branch leaves retries to the task that tracks `token`. It does if that task keeps
    /// copies, and the branch has state (that task logs what was applied), the tuples are keyed (that task orders
    /// them), or the tuple has a `final_failure`. In the last case, each upstream attempt would be a new output here,
    /// and their failures would be mistaken for an outage.
    fn is_retried_upstream(&self, token: &AckToken) -> bool {
        let has_final_failure = token.get_history().is_some_and(|history| history.final_failure.is_some());
        has_copy_upstream(token) && (self.downstream.has_state || token.get_output_id(0).is_some() || has_final_failure)
    }

    fn admit(&mut self, mut batch: Batch<T>, history: Option<History>) -> Outcome {
        let mut keys = self.take_keys(&batch);
        let is_absorbed = self.log_branch_parts(&batch);
        // A *serial* upstream retry point keeps one output of each key in flight. An early ack would let it send the
        // key's next output, which could overtake this one.
        let is_serial = |(token, _): (&AckToken, _)| token.has_event_log(AckEventLog::is_serial);
        let has_serial_input = !keys.is_empty() && batch.lineage.get_token(0).is_some_and(is_serial);
        if has_serial_input {
            self.pending.event_log.mark_serial_input();
        }
        let keeps_order = self.has_parallel_paths && has_serial_input;
        if self.kind.get_policy().is_some_and(|policy| policy.buffer.is_some()) && !keeps_order {
            batch.lineage.release();
        }
        let has_conflicts = self.tracked.has_any_key() || self.tracked.order.is_serial;
        let mut tracked = Vec::new();
        if history.is_some() || (has_conflicts && !keys.is_empty()) {
            tracked = self.split_off_tracked(&mut batch, &mut keys, history, &is_absorbed);
        }
        let first_sequence = self.next_sequence;
        self.next_sequence += batch.items.len() as u64;
        self.tracked.schedule.record_new_tuples(batch.items.len() + tracked.len());
        let outputs = keys.iter().zip(first_sequence..).map(|(&key, sequence)| OutputId { key, sequence }).collect();
        let parents = if batch.lineage.is_empty() { Lineage::default() } else { std::mem::take(&mut batch.lineage) };
        batch.lineage.reset();
        let details = Arc::new(RootDetails { outputs, parents: parents.into(), ..RootDetails::default() });
        if !batch.items.is_empty() {
            self.first_attempts.push(first_sequence, &batch.items, details.clone());
        }
        self.send_root(batch, Ids::From(first_sequence), 1, details)?;
        tracked.into_iter().for_each(|output| self.insert_tracked(output));
        Ok(())
    }

    /// On a `tee` branch with state, logs each tuple of `batch` as applied to state; they must share one ack token. The
    /// spout needs this because the branch's stateful stages log only to this retry point. Returns, for each tuple,
    /// whether an earlier attempt already logged it as applied.
    fn log_branch_parts(&self, batch: &Batch<T>) -> Vec<bool> {
        let has_state = matches!(self.kind, OutputKind::Branch) && self.downstream.has_state;
        let Some((token, _)) = has_state.then(|| batch.lineage.get_token(0)).flatten() else { return Vec::new() };
        let to_record =
            |(slot, path)| PartRecord { slot, part_id: extend_path(path, BRANCH_ID), output_count: ABSORBED };
        let parts: Vec<_> = batch.lineage.iter_slots_and_paths().map(to_record).collect();
        token.log_parts(&parts);
        let history = token.get_history().into_iter();
        history.flat_map(|history| parts.iter().map(|part| history.is_absorbed(part.part_id))).collect()
    }

    /// Returns the ordering key of each output of `batch`, or an empty list if the outputs are unordered.
    fn take_keys(&mut self, batch: &Batch<T>) -> Vec<u64> {
        match &self.kind {
            OutputKind::Rows(codec) => codec
                .row_id
                .map(|row_id| {
                    batch.items.iter().map(|row| (row_id(row) ^ self.key_salt) | SUPERSEDES | FROM_ROW).collect()
                })
                .unwrap_or_default(),
            OutputKind::Stateful | OutputKind::Dedup(_) => {
                let keys = self.backlog_keys.drain(..batch.items.len());
                let salt = if matches!(self.kind, OutputKind::Stateful) { self.key_salt } else { 0 };
                let keys: Vec<_> = keys.map(|key| key ^ salt).collect();
                // Unkeyed outputs are ordered as one key, unless that would limit parallel stages to one output in
                // flight.
                if self.tracked.order.is_serial && keys.iter().all(|&key| key == salt) { Vec::new() } else { keys }
            }
            OutputKind::Branch | OutputKind::Explicit(_) => {
                let get_key = |index| {
                    let (token, slot) = batch.lineage.get_token(index)?;
                    let key = token.get_output_id(slot)?.key;
                    // Tuples that derive from one window result share its key, but do not supersede each other.
                    let has_fanned_out = token.has_event_log(|event_log| event_log.mode.logs_parts);
                    Some(if has_fanned_out { key & !SUPERSEDES } else { key })
                };
                (0..batch.items.len()).map(get_key).collect::<Option<_>>().unwrap_or_default()
            }
        }
    }

    /// Removes the outputs that cannot take the fast path from `batch` and `keys`, and returns those for the slow path.
    fn split_off_tracked(
        &mut self,
        batch: &mut Batch<T>,
        keys: &mut Vec<u64>,
        history: Option<History>,
        is_absorbed: &[bool],
    ) -> Vec<TrackedOutput<T>> {
        let (mut next_sequence, mut admissions) = (self.next_sequence, Vec::with_capacity(batch.items.len()));
        for index in 0..batch.items.len() {
            let admission = match keys.get_mut(index) {
                _ if is_absorbed.get(index) == Some(&true) => Admission::Dropped,
                Some(key) => self.choose_admission(key, next_sequence, history.is_some()),
                None => Admission::Tracked,
            };
            next_sequence += u64::from(admission == Admission::FastPath);
            admissions.push(admission);
        }
        if admissions.iter().all(|&admission| admission == Admission::FastPath) {
            return Vec::new();
        }
        let (mut tracked, mut moves, all_keys) = (Vec::new(), Vec::new(), std::mem::take(keys));
        for (index, (item, admission)) in std::mem::take(&mut batch.items).into_iter().zip(admissions).enumerate() {
            let key = all_keys.get(index).copied();
            match admission {
                Admission::FastPath => {
                    batch.items.push(item);
                    keys.extend(key);
                    moves.push((index as u32, 0));
                }
                Admission::Tracked => {
                    let parent = batch.lineage.get_token(index).map(|(token, slot)| token.derive(Span::of(slot)));
                    let duplicate_bit = if matches!(self.kind, OutputKind::Dedup(_)) { DUPLICATE } else { 0 };
                    let unflagged_key = key.map(|key| key & !duplicate_bit);
                    let mut output = TrackedOutput::new(item, unflagged_key, parent, self.kind.get_policy());
                    output.is_duplicate = key.is_some_and(|key| key & duplicate_bit != 0);
                    (output.retry.history, output.retry.progress) =
                        (history.clone().unwrap_or_default(), batch.progress.clone());
                    tracked.push(output);
                }
                Admission::Dropped => {}
            }
        }
        let mut parents = [Lineage::default()];
        batch.lineage.scatter(&moves, &mut parents);
        [batch.lineage] = parents;
        tracked
    }

    /// Chooses the fast or the slow path for an output with `key`, whose fast-path sequence number would be `sequence`.
    /// Clears [`DUPLICATE`] in `key` if the output replaces a first occurrence that was given up.
    fn choose_admission(&mut self, key: &mut u64, sequence: u64, must_be_tracked: bool) -> Admission {
        let mut unflagged_key = *key;
        if let OutputKind::Dedup(failed_keys) = &self.kind {
            unflagged_key &= !DUPLICATE;
            if !self.tracked.has_key(unflagged_key) && !self.first_attempt_by_key.contains_key(&unflagged_key) {
                let has_failed = failed_keys.lock().remove(&unflagged_key);
                if std::mem::replace(key, unflagged_key) != unflagged_key && !has_failed {
                    return Admission::Dropped;
                }
            }
        }
        if must_be_tracked || self.tracked.has_key(unflagged_key) || self.tracked.has_dead_letter(unflagged_key) {
            return Admission::Tracked;
        } else if !self.tracked.order.is_serial {
            return Admission::FastPath;
        }
        match self.first_attempt_by_key.entry(unflagged_key) {
            Entry::Occupied(_) => Admission::Tracked,
            Entry::Vacant(entry) => (entry.insert(sequence), Admission::FastPath).1,
        }
    }

    /// Moves the failed outputs `sequences`, and all other outputs of their keys, to the slow path.
    pub(super) fn track_failed(&mut self, sequences: impl Iterator<Item = u64>) {
        let mut keys = HashSet::default();
        for sequence in sequences {
            if !self.tracked.contains(sequence) {
                match self.first_attempts.get_key(sequence) {
                    Some(key) => _ = keys.insert(key),
                    None => self.move_to_slow_path(sequence),
                }
            }
        }
        if !keys.is_empty() {
            self.first_attempts.find_by_keys(&keys).into_iter().for_each(|sequence| self.move_to_slow_path(sequence));
        }
    }

    fn move_to_slow_path(&mut self, sequence: u64) {
        let Some(output) = self.first_attempts.extract(sequence, self.kind.get_policy()) else { return };
        // A delivered output may have to be resent only if an older output of its key is undelivered.
        if output.state != OutputState::Delivered || output.key.is_some_and(|key| self.tracked.has_key(key)) {
            output.key.and_then(|key| self.first_attempt_by_key.remove(&key));
            self.tracked.insert(sequence, output);
        }
    }

    /// Admits a redelivered dead letter of `dedup` with the ordering key `key`, unless a duplicate of it has been
    /// delivered since it failed.
    pub(super) fn admit_duplicate(&mut self, output: TrackedOutput<T>, key: u64) {
        let mut flagged_key = key | DUPLICATE;
        if self.choose_admission(&mut flagged_key, self.next_sequence, true) == Admission::Tracked {
            self.insert_tracked(TrackedOutput { key: Some(key), is_duplicate: flagged_key != key, ..output });
        }
    }

    pub(super) fn insert_tracked(&mut self, output: TrackedOutput<T>) {
        if let Some(&earlier) = output.key.and_then(|key| self.first_attempt_by_key.get(&key)) {
            self.move_to_slow_path(earlier);
        }
        self.tracked.insert(self.next_sequence, output);
        self.tracked.advance(self.next_sequence);
        self.next_sequence += 1;
    }
}
