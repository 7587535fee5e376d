//! Handles the outcome of each of a spout's tuples: an ack, a retry, a dead letter or a failure reported to its sender.

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use super::spout_checkpoint::{Disposition, SpoutCheckpointer};
use crate::ack::{Attempt, FailedAttempt, FailureHandler, History, Settled};
use crate::api::reliable::DeadLetter;
use crate::api::settings::Settings;
use crate::api::tracking::Retry;
use crate::base::failure::Finality;
use crate::channel::batch::Batch;
use crate::dead_letter::{self, DeadLetterQueue, Record};
use crate::metrics::TaskMetrics;
use crate::retry::{RetryDecision, RetrySchedule, RetryState};
use crate::{Context, Failure, Outcome, Spout};

/// The first id for tuples from redelivered dead letters. These ids are never passed to the spout.
const FIRST_REDELIVERY_ID: u64 = 1 << 63;

/// A tuple that is not on its first attempt.
struct RetriedTuple<T> {
    state: RetryState,
    /// Its copy, while it awaits a retry. `None` if it is in flight, or if the spout reloads it.
    item: Option<T>,
    is_waiting: bool,
    last_failure: Option<Failure>,
}

/// A batch of retries that are due, with equal attempt numbers.
pub(super) struct RetryBatch {
    pub(super) ids: Vec<u64>,
    pub(super) attempt: u32,
    pub(super) history: Option<History>,
    pub(super) suspect_stages: Vec<String>,
}

/// The spout, and the retry, dead-letter and checkpoint state that a tuple's outcome updates.
pub(super) struct Source<S: Spout> {
    pub(super) spout: S,
    /// `None` until the spout enables retries.
    pub(super) retry: Option<Retry<S::Item>>,
    pub(super) schedule: RetrySchedule,
    /// The number of tuples sent downstream whose final outcome is not known yet.
    pub(super) unsettled: usize,
    /// The queue for the spout's own dead-letter output, if it has one.
    pub(super) dead_output: Option<VecDeque<(u64, DeadLetter<S::Item>)>>,
    /// `None` without a state directory.
    pub(super) checkpointer: Option<SpoutCheckpointer>,
    retried: HashMap<u64, RetriedTuple<S::Item>>,
    waiting_count: usize,
    /// By tuple id, the source record of each unsettled redelivery, and the tuple's index among that record's items.
    redeliveries: HashMap<u64, (Arc<Record>, usize)>,
    next_redelivery_id: u64,
    /// `None` for the dead-letter stream's own spout, whose failed records must not be queued for it again.
    dead_letters: Option<Arc<DeadLetterQueue>>,
    metrics: Arc<TaskMetrics>,
    failures: Arc<FailureHandler>,
    task_index: usize,
    debug: bool,
}

impl<S: Spout> Source<S> {
    pub(super) fn new(spout: S, has_dead_output: bool, cx: &Context, settings: Settings) -> Self {
        let is_dead_letter_stream = cx.stage() == dead_letter::STAGE && cx.control.dead_letters.has_stream();
        Self {
            checkpointer: SpoutCheckpointer::new(&spout, cx),
            spout,
            retry: None,
            schedule: RetrySchedule::new(settings.outage_timeout),
            unsettled: 0,
            dead_output: has_dead_output.then(VecDeque::new),
            retried: HashMap::new(),
            waiting_count: 0,
            redeliveries: HashMap::new(),
            next_redelivery_id: FIRST_REDELIVERY_ID,
            dead_letters: (!is_dead_letter_stream).then(|| cx.control.dead_letters.clone()),
            metrics: cx.metrics.clone(),
            failures: cx.failures.clone(),
            task_index: cx.index,
            debug: settings.debug,
        }
    }

    /// Returns the number of unsettled tuples, excluding redeliveries.
    pub(super) fn count_own_unsettled(&self) -> usize {
        self.unsettled - self.redeliveries.len()
    }

    pub(super) fn has_retried_tuples(&self) -> bool {
        !self.retried.is_empty()
    }

    /// Returns the failure that indicates an outage, or that keeps several tuples retrying, if there is one.
    pub(super) fn get_blocking_failure(&self) -> Option<&Failure> {
        self.schedule.get_blocking_failure(self.retried.len())
    }

    /// Returns whether every unsettled tuple awaits a retry.
    pub(super) fn is_all_waiting(&self) -> bool {
        self.waiting_count == self.unsettled
    }

    /// Returns whether the spout must wait for dead letters to be delivered.
    pub(super) fn is_dead_letter_queue_full(&self) -> bool {
        self.dead_letters.as_ref().is_some_and(|queue| queue.is_full())
    }

    /// Returns the ids of the spout's unsettled tuples that are not in flight, and whether a checkpoint must be
    /// postponed. It must if one of those tuples has changed state, or if a redelivery is unsettled: the spout's
    /// position can represent neither.
    pub(super) fn get_waiting(&self) -> (BTreeSet<u64>, bool) {
        let retried = self.retried.iter().filter(|(_, tuple)| tuple.is_waiting);
        let retried = retried.map(|(&id, tuple)| (id, tuple.state.history.has_partial_effect()));
        let dead = self.dead_output.iter().flatten().map(|(id, letter)| (*id, letter.failure.has_changed_state()));
        let waiting: Vec<_> = retried.chain(dead).filter(|&(id, _)| id < FIRST_REDELIVERY_ID).collect();
        let has_partial_effect =
            !self.redeliveries.is_empty() || waiting.iter().any(|&(_, has_changed_state)| has_changed_state);
        (waiting.iter().map(|&(id, _)| id).collect(), has_partial_effect)
    }

    #[inline]
    pub(super) fn handle_settled(&mut self, settled: Settled<'_, S::Item>, now: Instant) {
        match settled {
            Settled::Acked { ids, sent } => {
                // Retries are acked one at a time.
                let retried = (!self.retried.is_empty()).then(|| self.retried.remove(&ids.start)).flatten();
                match retried {
                    Some(tuple) => self.schedule.record_retry_ack(&tuple.state),
                    None => self.schedule.record_first_acks((ids.end - ids.start) as usize),
                }
                self.ack(ids, now - sent);
            }
            Settled::Failed { id, attempt, copy, outcome } => self.handle_failure(id, attempt, copy, outcome, now),
            Settled::Overdue { id } => {
                self.metrics.counts().stage.timed_out += 1;
                if id < FIRST_REDELIVERY_ID {
                    self.spout.on_timeout(id);
                }
            }
            Settled::Held { .. } => {}
        }
    }

    #[inline]
    fn ack(&mut self, ids: Range<u64>, latency: std::time::Duration) {
        if self.debug {
            ids.clone().for_each(|id| log::debug!("{}: tuple {id} is acked", self.metrics.stage));
        }
        let tuple_count = ids.end - ids.start;
        {
            let counts = &mut self.metrics.counts().stage;
            counts.acked += tuple_count;
            counts.latency.record(latency, tuple_count);
        }
        self.complete(ids);
    }

    /// Acks `ids` to the spout, or defers that until a checkpoint.
    fn complete(&mut self, ids: Range<u64>) {
        self.unsettled -= (ids.end - ids.start) as usize;
        if ids.start >= FIRST_REDELIVERY_ID {
            self.end_redelivery(ids.start);
        } else if !self.checkpointer.as_mut().is_some_and(|checkpointer| checkpointer.record_acks(ids.clone())) {
            self.spout.ack(ids);
        }
    }

    #[cold]
    fn handle_failure(
        &mut self,
        id: u64,
        attempt: Attempt,
        copy: Option<&S::Item>,
        outcome: FailedAttempt,
        now: Instant,
    ) {
        let mut state = self.retried.remove(&id).map(|tuple| tuple.state).unwrap_or_default();
        let failure = state.record_attempt(outcome);
        if self.debug {
            log::debug!("{}: tuple {id} has failed: {failure}", self.metrics.stage);
        }
        self.metrics.counts().stage.failed += 1;
        if failure.is_timeout() {
            self.metrics.counts().stage.timed_out += 1;
            self.metrics.incidents.record(&failure);
        }
        let retry = self.retry.filter(|_| attempt != Attempt::DeadLetter);
        let item = copy.zip(retry.and_then(|retry| retry.copier)).map(|(item, copier)| (copier.clone_one)(item));
        match retry.map(|retry| (retry.policy, self.schedule.decide_retry(&mut state, &failure, retry.policy, now))) {
            None | Some((_, RetryDecision::GiveUp)) => self.give_up(id, item, &state, failure),
            Some((policy, decision)) => {
                self.schedule.insert(id, &state, decision, policy, now);
                let has_changed_state = state.history.has_partial_effect();
                self.record_disposition(id, Disposition::Unfinished { has_changed_state });
                self.insert_waiting(id, state, item, Some(failure));
            }
        }
    }

    fn insert_waiting(&mut self, id: u64, state: RetryState, item: Option<S::Item>, last_failure: Option<Failure>) {
        self.retried.insert(id, RetriedTuple { state, item, is_waiting: true, last_failure });
        self.waiting_count += 1;
    }

    /// Passes a tuple that will not be retried to the first available destination: a dead-letter output or the spout.
    fn give_up(&mut self, id: u64, mut item: Option<S::Item>, state: &RetryState, failure: Failure) {
        let failure = if failure.is_fatal() { failure } else { state.get_final_failure(failure) };
        let (has_changed_state, is_redelivery) = (failure.has_changed_state(), id >= FIRST_REDELIVERY_ID);
        if !is_redelivery {
            self.spout.on_final_failure(id, &failure);
        }
        if let Some(dead_output) = self.dead_output.as_mut().filter(|_| !failure.is_fatal())
            && let Some(item) = item.take()
        {
            dead_output.push_back((id, DeadLetter { item, failure, attempts: state.failed_attempts }));
            return self.record_disposition(id, Disposition::Unfinished { has_changed_state });
        }
        let is_final = self.retry.is_some() || is_redelivery || failure.get_finality() > Finality::Retryable;
        let may_record = is_final && !failure.is_fatal();
        if may_record && self.submit_record(id, item, state, &failure) {
            return self.complete(id..id + 1);
        }
        let reported = match is_redelivery {
            true => Err(failure.clone()),
            false if has_changed_state => self.spout.reject(id, failure.clone()),
            false => self.spout.fail(id, failure.clone()),
        };
        match &reported {
            Ok(()) => {}
            Err(failure) if may_record => {
                // The item is unavailable, so the record only describes what was lost and why.
                let record = Record::from_failure(&self.metrics.stage, failure, &state.failed_stages, &state.history);
                self.dead_letters
                    .iter()
                    .for_each(|queue| _ = queue.submit(record.clone(), self.get_round(id), &self.metrics));
                self.metrics.record_loss(1, failure);
            }
            Err(failure) => self.failures.handle_unretried(1, failure),
        }
        if reported.is_err() && may_record && (has_changed_state || is_redelivery) {
            return self.complete(id..id + 1);
        }
        self.unsettled -= 1;
        self.redeliveries.remove(&id);
        let is_finished = reported.is_err() || has_changed_state;
        self.record_disposition(
            id,
            if is_finished { Disposition::Finished } else { Disposition::Unfinished { has_changed_state } },
        );
    }

    /// Submits a dead-letter record with the tuple's data or a copy. Returns `false` if the tuple has neither, or if
    /// the job has no dead-letter stream or file.
    fn submit_record(&mut self, id: u64, item: Option<S::Item>, state: &RetryState, failure: &Failure) -> bool {
        let Some(queue) = self.dead_letters.as_ref().filter(|queue| queue.has_destination()) else { return false };
        let data = match self.redeliveries.get(&id) {
            Some((record, _)) => Some(record.data.clone()).filter(|data| !data.is_null()),
            None => self.spout.describe(id, failure),
        };
        let copy = item.zip(self.retry.and_then(|retry| retry.copier)).filter(|_| queue.has_stream());
        if data.is_none() && copy.is_none() {
            return false;
        }
        let mut record = Record::from_failure(&self.metrics.stage, failure, &state.failed_stages, &state.history);
        record.data = data.unwrap_or_default();
        record.redelivery.task = self.task_index;
        record.redelivery.item_index = self.redeliveries.get(&id).map(|&(_, index)| index);
        if let Some((item, copier)) = copy {
            record = record.with_copy(item, copier);
        }
        queue.submit(record, self.get_round(id), &self.metrics)
    }

    /// Returns the checkpoint round that covers the outcome of tuple `id`.
    fn get_round(&self, id: u64) -> u64 {
        self.checkpointer.as_ref().map_or(0, |checkpointer| checkpointer.get_round(id))
    }

    fn record_disposition(&mut self, id: u64, disposition: Disposition) {
        self.checkpointer.iter_mut().for_each(|checkpointer| checkpointer.record_failure(id, disposition));
    }

    /// Makes the next checkpoint due, because the task has changed the dead-letter queue.
    fn mark_dirty(&mut self) {
        self.checkpointer.iter_mut().for_each(|checkpointer| checkpointer.handle.mark_dirty());
    }

    /// Submits a record of input that the spout could not decode.
    pub(super) fn submit_undecodable(&mut self, mut record: Record) {
        let failure = Failure::new(&self.metrics.stage, record.reason.clone().into());
        record.redelivery.task = self.task_index;
        let round = self.get_round(u64::MAX);
        let is_recorded = self.dead_letters.as_ref().is_some_and(|queue| queue.submit(record, round, &self.metrics));
        self.metrics.record_loss(u64::from(!is_recorded), &failure);
        self.mark_dirty();
    }

    /// Schedules the items of a redelivered dead letter.
    pub(super) fn accept_redelivery(&mut self, record: Record, is_tracked: bool, now: Instant) {
        let decoded = if is_tracked { self.decode(&record) } else { Err("the spout is not tracked".into()) };
        self.mark_dirty();
        let (round, Some(queue)) = (self.get_round(u64::MAX), &self.dead_letters) else { return };
        let items = match decoded {
            Ok(items) if items.is_empty() => return queue.mark_redelivered(&record, round),
            Ok(items) => items,
            Err(cause) => return queue.resubmit(&record, cause, round, &self.metrics),
        };
        let record = Arc::new(record);
        for (index, item) in items {
            let id = self.next_redelivery_id;
            (self.next_redelivery_id, self.unsettled) = (id + 1, self.unsettled + 1);
            self.redeliveries.insert(id, (record.clone(), index));
            self.schedule.insert_at(id, now);
            self.insert_waiting(id, RetryState::with_history(record.get_history()), Some(item), None);
        }
    }

    /// Returns the items of `record`, each with its index among the items that the record's data decodes to.
    fn decode(&mut self, record: &Record) -> Outcome<Vec<(usize, S::Item)>> {
        if let Some(item) = record.item() {
            return Ok(vec![(record.redelivery.item_index.unwrap_or(0), item)]);
        }
        let is_included = |&(index, _): &_| record.redelivery.item_index.is_none_or(|item_index| item_index == index);
        Ok(self.spout.decode(&record.data)?.into_iter().enumerate().filter(is_included).collect())
    }

    fn end_redelivery(&mut self, id: u64) {
        let record = self.redeliveries.remove(&id).and_then(|(record, _)| Arc::into_inner(record));
        if let Some((record, queue)) = record.zip(self.dead_letters.as_ref()) {
            queue.mark_redelivered(&record, self.get_round(id));
            self.mark_dirty();
        }
    }

    /// Moves up to `max_count` retries that are due, and that can be tracked as one batch, to `batch`.
    pub(super) fn take_retries(
        &mut self,
        max_count: usize,
        batch: &mut Batch<S::Item>,
        now: Instant,
    ) -> Outcome<RetryBatch> {
        let mut taken = RetryBatch { ids: Vec::new(), attempt: 0, history: None, suspect_stages: Vec::new() };
        while let Some(id) =
            self.schedule.peek_due(now).filter(|_| taken.ids.len() < max_count && taken.history.is_none())
        {
            let Some(mut tuple) = self.retried.remove(&id) else {
                self.schedule.pop_due(now);
                continue;
            };
            let attempt = tuple.state.failed_attempts.saturating_add(1);
            let suspect_stages = self.schedule.get_suspect_stages(&tuple.state);
            let is_compatible = (attempt, suspect_stages) == (taken.attempt, &taken.suspect_stages[..])
                && tuple.state.progress == batch.progress
                && !tuple.state.history.affects_retry();
            if !taken.ids.is_empty() && !is_compatible {
                self.retried.insert(id, tuple);
                break;
            }
            self.schedule.pop_due(now);
            (tuple.is_waiting, self.waiting_count) = (false, self.waiting_count - 1);
            let Some(item) = tuple.item.take().map_or_else(|| self.reload(id), |item| Ok(Some(item)))? else {
                self.give_up(id, None, &tuple.state, tuple.last_failure.unwrap_or(Failure::STOPPED));
                continue;
            };
            (taken.attempt, taken.history) = (attempt, tuple.state.get_retry_history());
            suspect_stages.clone_into(&mut taken.suspect_stages);
            batch.progress = tuple.state.progress.take();
            batch.items.push(item);
            taken.ids.push(id);
            self.retried.insert(id, tuple);
        }
        Ok(taken)
    }

    fn reload(&mut self, id: u64) -> Outcome<Option<S::Item>> {
        match self.redeliveries.get(&id).cloned() {
            Some((record, index)) => {
                Ok(self.decode(&record)?.into_iter().find_map(|(at, item)| (at == index).then_some(item)))
            }
            None => self.spout.reload(id),
        }
    }

    /// After an abort: fails tuple `id`, which is not in flight.
    pub(super) fn fail_stopped(&mut self, id: u64) {
        self.spout.fail(id, Failure::STOPPED).unwrap_or_else(|failure| self.metrics.record_loss(1, &failure));
    }
}
