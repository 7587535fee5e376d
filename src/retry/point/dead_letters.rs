//! Dead-letters a retry point's outputs that are given up, and accepts the records that are redelivered to it.

use std::sync::Arc;

use super::{OutputKind, RetryPoint};
use crate::Failure;
use crate::ack::{AckToken, OutputId};
use crate::base::failure::Finality;
use crate::dead_letter::{Kind, Record};
use crate::retry::outputs::TrackedOutput;

/// The maximum size of `FailedKeys`. Above it, the duplicates of a failed key are dropped as usual, so only its dead
/// letter can deliver it.
const MAX_FAILED_KEYS: usize = 1 << 20;

/// Returns whether the task that tracks `token` keeps copies, and so can dead-letter the tuple itself. A spout's record
/// is preferred, because it has the source data.
pub(super) fn has_copy_upstream(token: &AckToken) -> bool {
    !token.has_event_log(|event_log| event_log.retry_policy.get().is_none())
}

impl<T: Send + 'static> RetryPoint<T> {
    pub(super) fn dead_letter_given_up(&mut self) {
        for (sequence, output, failure) in std::mem::take(&mut self.tracked.given_up) {
            let mut dedup_key = None;
            if let (OutputKind::Dedup(failed_keys), Some(key)) = (&self.kind, output.key)
                && !failure.has_changed_state()
                && failed_keys.lock().len() < MAX_FAILED_KEYS
            {
                dedup_key = Some(key);
                self.vote.iter_mut().for_each(|vote| vote.invalidate_snapshot());
                failed_keys.lock().extend(dedup_key.filter(|&key| !self.tracked.has_key(key)));
            }
            let round = self.vote.as_mut().map_or(0, |vote| vote.request_round(sequence));
            self.dead_letter_output(sequence, output, failure, round, dedup_key);
        }
    }

    /// Submits a dead-letter record for `output`, or fails its input. `dedup_key` is the output's ordering key, if a
    /// later duplicate in `dedup` may be delivered in its place.
    fn dead_letter_output(
        &mut self,
        sequence: u64,
        output: TrackedOutput<T>,
        mut failure: Failure,
        round: u64,
        dedup_key: Option<u64>,
    ) {
        let TrackedOutput { item, key, parent, retry, original_sequence, .. } = output;
        failure.attempts_downstream = retry.failed_attempts;
        failure.stages_downstream = (!retry.failed_stages.is_empty()).then(|| retry.failed_stages.clone().into());
        let mut record = Record::from_failure(&self.metrics.stage, &failure, &retry.failed_stages, &retry.history);
        let is_recorded_upstream = parent.as_ref().is_some_and(has_copy_upstream)
            && match self.kind {
                OutputKind::Branch => true,
                OutputKind::Dedup(_) => dedup_key.is_some(),
                // Only the stage that emitted a keyed output can redeliver it in order: the output may have fanned out
                // since, and newer outputs may have passed through another task.
                OutputKind::Explicit(_) => key.is_some() && (!self.downstream.has_state || self.has_parallel_paths),
                _ => false,
            };
        let is_complete = if let OutputKind::Rows(codec) = &self.kind {
            let (key_hash, data) = (codec.describe)(&item);
            (record.data, record.redelivery.key_hash) = (data, Some(key_hash));
            true
        } else if self.dead_letters.has_stream() && !is_recorded_upstream {
            let key = key.filter(|_| self.tracked.order.can_be_redelivered);
            record.output_id = key.map(|key| OutputId { key, sequence: original_sequence.unwrap_or(sequence) });
            (record.mailbox, record.redelivery.key_hash) = (Some(Arc::downgrade(&self.mailbox)), dedup_key);
            record = record.with_copy(item, self.copier);
            true
        } else {
            false
        };
        match parent {
            // This record lacks the item, so fail the input: its source can store the data or report to the sender.
            Some(parent) if !is_complete => {
                parent.fail(None, &failure.clone().escalate(self.get_input_finality(&failure)));
                parent.release();
            }
            parent => {
                let is_recorded = self.dead_letters.submit(record, round, &self.metrics);
                self.metrics.record_loss(u64::from(!(is_recorded && is_complete)), &failure);
                parent.into_iter().for_each(AckToken::release);
            }
        }
    }

    /// Returns the finality with which to fail the input of an output that was given up after `failure`.
    fn get_input_finality(&self, failure: &Failure) -> Finality {
        let may_repeat = match self.kind {
            OutputKind::Rows(_) | OutputKind::Stateful => false,
            OutputKind::Dedup(_) => !failure.has_changed_state(),
            // Downstream state may contain other outputs of the same input, and only this retry point knows which.
            OutputKind::Branch | OutputKind::Explicit(_) => !self.downstream.has_state,
        };
        if may_repeat { Finality::Exhausted } else { Finality::Applied }
    }

    pub(super) fn accept_redeliveries(&mut self) {
        while let Some(record) = self.mailbox.pop() {
            let Some(item) = record.item::<T>() else { continue };
            let round = self.vote.as_mut().map_or(0, |vote| vote.request_round(self.next_sequence));
            self.dead_letters.mark_redelivered(&record, round);
            let mut output = TrackedOutput::new(item, record.output_id.map(|id| id.key), None, self.kind.get_policy());
            output.original_sequence = record.output_id.map(|id| id.sequence);
            if record.kind == Kind::Failed {
                output.retry.history = record.get_history();
            }
            match record.redelivery.key_hash {
                Some(key) => self.admit_duplicate(output, key),
                None => self.insert_tracked(output),
            }
        }
    }
}
