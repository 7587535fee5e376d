//! The checkpoint coordinator: the task that triggers checkpoints and writes them, on a dedicated thread.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use super::Stage;
use super::checkpoint_metrics::CheckpointMetrics;
use crate::base::time::{Clock, deadline_after};
use crate::checkpoint::{CheckpointDefect, CheckpointRegistry, RegistryEntry, RegistryState, TaskKind, TaskSnapshot};
use crate::dead_letter::DeadLetterQueue;
use crate::storage::{Directory, JOB_STATE};
use crate::task::{Status, Task};
use crate::{Context, Error, ErrorKind, Outcome};

/// Checkpoint rounds start at least this multiple of the longest `TaskSnapshot::pause` apart, so that no task loses
/// over 10% of its time.
const PAUSE_SPACING_FACTOR: u32 = 10;
/// The upper bound on the time between checkpoint rounds that `PAUSE_SPACING_FACTOR` can cause.
const MAX_SPACING: Duration = Duration::from_secs(60);
/// The delay before the next checkpoint round, after one that failed or that a retry point vetoed. After one that was
/// postponed for a spout's retries, the delay is a tenth of this.
const RETRY_DELAY: Duration = Duration::from_millis(100);
/// Paced rounds are limited by a token bucket: each round is charged this multiple of its duration.
const PACING_FACTOR: u32 = 10;
/// The capacity of that bucket, which lets sporadic rounds start at once. Also the longest wait that it can cause.
const PACING_BURST: Duration = Duration::from_secs(1);

pub(crate) struct CheckpointCoordinator {
    registry: Arc<CheckpointRegistry>,
    directory: Arc<Directory>,
    dead_letters: Arc<DeadLetterQueue>,
    /// Each stage's name and task count, in the order of the registry's entries.
    stages: Vec<(Arc<str>, usize)>,
    /// The number of the last checkpoint round that was started.
    round: u64,
    /// The start time of that round, while it is in progress.
    started_at: Option<Instant>,
    /// The earliest start of the next round, if a task has requested it.
    next_requested_start: Instant,
    /// The start of the next round by the checkpoint interval.
    next_periodic_start: Instant,
    /// The time at which the token bucket for paced rounds is full again.
    pacing_refilled_at: Instant,
    metrics: CheckpointMetrics,
}

impl CheckpointCoordinator {
    pub(crate) fn new(
        registry: Arc<CheckpointRegistry>,
        directory: Arc<Directory>,
        stages: &[Stage],
        cx: &Context,
        now: Instant,
    ) -> Self {
        Self {
            round: 0,
            started_at: None,
            next_requested_start: now,
            next_periodic_start: deadline_after(now, directory.interval()),
            pacing_refilled_at: now,
            metrics: CheckpointMetrics::new(cx),
            dead_letters: cx.control.dead_letters.clone(),
            registry,
            directory,
            stages: stages.iter().map(|stage| (stage.name.clone(), stage.notifiers.len())).collect(),
        }
    }

    /// Writes the round that began at `started_at`, or the final checkpoint if `is_last`. Every task must have a
    /// snapshot.
    fn write(&mut self, started_at: Instant, is_last: bool, clock: &mut Clock) -> Result<(), Error> {
        let take = |entry: &mut RegistryEntry| match entry.task_snapshot.take().filter(|_| !is_last) {
            Some(saved) => Some((saved, false)),
            None => entry.final_snapshot.take().map(|saved| (saved, true)),
        };
        let task_snapshots: Vec<_> = self.registry.state.lock().entries.iter_mut().filter_map(take).collect();
        let running = task_snapshots.iter().filter(|(_, ended)| !ended);
        let pause = running.map(|(saved, _)| saved.pause).max().unwrap_or_default();
        let is_vetoed =
            !is_last && self.registry.state.lock().votes.iter().any(|vote| vote.is_veto && vote.round == self.round);
        let written = if is_vetoed { Ok(None) } else { self.commit(&task_snapshots, is_last) };
        for (entry, (saved, ended)) in self.registry.state.lock().entries.iter_mut().zip(task_snapshots) {
            if ended { entry.final_snapshot = Some(saved) } else { entry.spare_snapshot = Some(saved.snapshot) }
        }

        let now = clock.read();
        let spaced_start = started_at + (pause * PAUSE_SPACING_FACTOR).min(MAX_SPACING);
        let earliest_start = match written {
            Ok(Some(_)) => spaced_start,
            Ok(None) if !is_vetoed => spaced_start.max(now + RETRY_DELAY / 10),
            _ => spaced_start.max(now + RETRY_DELAY),
        };
        self.next_requested_start = earliest_start;
        self.next_periodic_start = earliest_start.max(deadline_after(started_at, self.directory.interval()));
        let refilled_at = self.pacing_refilled_at.max(started_at) + (now - started_at) * PACING_FACTOR;
        self.pacing_refilled_at = refilled_at.min(now + 2 * PACING_BURST);
        self.metrics.record(&written, now, now - started_at, pause);
        if matches!(written, Ok(Some(_))) {
            self.registry.committed_round.store(if is_last { u64::MAX } else { self.round }, Ordering::Release);
            self.registry.notify_tasks(|_| true);
        } else {
            let mut state = self.registry.state.lock();
            state.dirty_round = self.round + 1;
            state.requested_round += u64::from(state.requested_round == self.round);
            state.paced_round += u64::from(state.paced_round == self.round);
        }
        written.map(drop)
    }

    /// Returns the time at which the next round starts, if some task has changed by then.
    fn get_next_start(&self, state: &RegistryState) -> Instant {
        if state.requested_round > self.round {
            self.next_requested_start
        } else if state.paced_round > self.round {
            let paced_start = self.pacing_refilled_at.checked_sub(PACING_BURST).unwrap_or(self.next_requested_start);
            paced_start.max(self.next_requested_start).min(self.next_periodic_start)
        } else {
            self.next_periodic_start
        }
    }

    /// Writes the checkpoint, publishes the feeds' items that it covers, and moves its dead letters to their files.
    fn commit(&self, task_snapshots: &[(TaskSnapshot, bool)], is_last: bool) -> Result<Option<u64>, Error> {
        let round = self.round + u64::from(is_last);
        let size = self.save(task_snapshots, round)?;
        if size.is_some() {
            self.directory.feeds.commit();
            self.dead_letters.set_committed(round);
        }
        if size.is_none() || !self.dead_letters.has_records_for_file(round) {
            return Ok(size);
        }
        let appended = self.dead_letters.append_to_files(self.directory.get_path(), round);
        self.metrics.record_append(appended.err());
        // The checkpoint must stop listing the records, or the next start would append them again.
        let mut state = self.registry.state.lock();
        state.dirty_round = state.dirty_round.max(round + 1);
        drop(state);
        if is_last { self.save(task_snapshots, round) } else { Ok(size) }
    }

    /// Writes the checkpoint for `round`, and returns its size, or `None` if it is postponed for a spout's retries.
    fn save(&self, task_snapshots: &[(TaskSnapshot, bool)], round: u64) -> Result<Option<u64>, Error> {
        let mut unfinished = false;
        for defect in task_snapshots.iter().filter_map(|(saved, _)| saved.defect.as_ref()) {
            let CheckpointDefect::Holding(stage) = defect else {
                unfinished = true;
                continue;
            };
            let advice = "ack them when `Output::is_ending` returns true, or keep them in its state";
            let cause = format!("stage `{stage}` still holds tuples; {advice}");
            return Err(Error::new(ErrorKind::Stage, cause));
        }
        let mut job_snapshot = Directory::new_job_snapshot(self.registry.base_id + round)
            .and_then(|mut snapshot| self.dead_letters.save(round, &mut snapshot).map(|()| snapshot))
            .map_err(|cause| Error::new(ErrorKind::State, cause.to_string()))?;
        if unfinished {
            return Ok(None);
        }
        self.directory.feeds.prepare(round, &mut job_snapshot)?;
        let mut snapshots = task_snapshots.iter().map(|(saved, _)| &saved.snapshot);
        let stages = self.stages.iter().map(|(name, tasks)| (&**name, snapshots.by_ref().take(*tasks).collect()));
        self.directory.save(stages.chain([(JOB_STATE, vec![&job_snapshot])])).map(Some)
    }
}

impl Task for CheckpointCoordinator {
    fn open(&mut self, cx: &mut Context) -> Outcome {
        cx.control.failure_state.coordinator_notifier.get_or_init(|| cx.notifier.clone());
        if let Some(restored) = self.directory.restored(JOB_STATE, 0, 1) {
            self.dead_letters.restore(&restored)?;
        }
        if self.dead_letters.has_records_for_file(0) {
            self.registry.state.lock().dirty_round = 1;
        }
        Ok(())
    }

    fn step(&mut self, clock: &mut Clock, cx: &Context) -> Outcome<Status> {
        let (now, state) = (clock.now(), self.registry.state.lock());
        // Check under the registry's lock: a task records this failure before it submits a snapshot whose position is
        // past the failed tuple.
        if let Some(failure) = cx.control.failure_state.unrecoverable.get() {
            let advice =
                "the job stopped, so that a restart repeats it; add `.reliable()` to its spout to retry in place";
            let message = format!("a tuple with no copy to retry has failed: {failure}; {advice}");
            drop(state);
            cx.control.abort(Error::new(ErrorKind::Stage, message), now);
            return Ok(Status::Done);
        }
        let has_ended = |entry: &RegistryEntry| entry.final_snapshot.is_some();
        if state.entries.iter().all(has_ended) && state.votes.iter().all(|vote| vote.has_ended) {
            drop(state);
            if let Err(error) = self.write(now, true, clock) {
                let message = format!("the last checkpoint failed: {error}");
                cx.control.abort(Error::new(error.kind(), message), clock.now());
            }
            return Ok(Status::Done);
        }
        let Some(started_at) = self.started_at else {
            let due = self.get_next_start(&state);
            if state.dirty_round <= self.round || now < due {
                return Ok(Status::Waiting((state.dirty_round > self.round).then_some(due)));
            }
            drop(state);
            (self.round, self.started_at) = (self.round + 1, Some(now));
            self.metrics.set_started_at(self.started_at);
            self.registry.started_round.store(self.round, Ordering::Release);
            self.registry.notify_tasks(|kind| kind == TaskKind::BlockingSpout);
            return Ok(Status::Busy);
        };
        let is_complete = state.entries.iter().all(|entry| entry.task_snapshot.is_some() || has_ended(entry))
            && state.votes.iter().all(|vote| vote.round >= self.round || vote.has_ended);
        let mut blocking_spouts = state.entries.iter().filter(|entry| entry.kind == TaskKind::BlockingSpout);
        let have_blocking_spouts_saved =
            blocking_spouts.all(|entry| entry.last_barrier_round == self.round || has_ended(entry));
        drop(state);
        if have_blocking_spouts_saved && self.registry.triggered_round.swap(self.round, Ordering::AcqRel) < self.round {
            self.registry.notify_tasks(|kind| kind == TaskKind::Spout);
        }
        if !is_complete {
            return Ok(Status::Waiting(None));
        }
        self.started_at = None;
        // `write` counts and logs an error, and schedules another round.
        let _ = self.write(started_at, false, clock);
        Ok(Status::Busy)
    }

    fn close(&mut self, _: &mut Clock, _: &Context) -> Outcome {
        self.metrics.set_started_at(None);
        Ok(())
    }
}
