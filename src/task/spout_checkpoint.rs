//! Checkpointing for a spout task: which tuples each checkpoint covers, and the acks deferred until it is durable.
//!
//! The spout saves its position when the barrier is sent. The checkpoint includes an earlier tuple's effect only if the
//! attempt that preceded the barrier succeeds, so the snapshot is submitted once all those attempts have settled.

use std::collections::BTreeSet;
use std::ops::Range;
use std::time::{Duration, Instant};

use crate::base::time::Clock;
use crate::checkpoint::{CheckpointDefect, CheckpointHandle, TaskSnapshot};
use crate::{Context, Outcome, Spout};

/// How long failed tuples that have already changed some state may postpone checkpoints, before the spout
/// pauses until they settle.
const MAX_POSTPONE_PERIOD: Duration = Duration::from_secs(30);

/// The effect of a failed attempt on a checkpoint.
#[derive(Clone, Copy)]
pub(super) enum Disposition {
    /// The tuple is not sent again.
    Finished,
    /// It may be sent again. If it `has_changed_state`, a restart would apply some of it twice.
    Unfinished { has_changed_state: bool },
}

/// A barrier that has been sent, while some attempts that precede it have not settled.
struct PendingBarrier {
    task_snapshot: TaskSnapshot,
    /// The id of the first tuple after the barrier.
    next_id: u64,
    /// The number of unsettled attempts that precede the barrier.
    in_flight_count: usize,
    /// The ids below `next_id` whose effect the checkpoint lacks.
    unfinished: BTreeSet<u64>,
    /// Whether the checkpoint contains part of the effect of an `unfinished` tuple.
    has_partial_effect: bool,
}

pub(super) struct SpoutCheckpointer {
    pub(super) handle: CheckpointHandle,
    barrier: Option<PendingBarrier>,
    /// Whether the spout's acks are deferred until a checkpoint is durable.
    defers_acks: bool,
    /// The first checkpoint round that contains the spout's last save. `None` once that round is committed.
    awaited_round: Option<u64>,
    /// The deferred acks that are delivered when `awaited_round` is committed. Those in `uncovered` need a later round.
    covered: Vec<Range<u64>>,
    uncovered: Vec<Range<u64>>,
    /// Whether the spout must emit no new tuples until a checkpoint is committed.
    pub(super) catching_up: bool,
    /// The time since which failed tuples that have changed some state have postponed every checkpoint.
    postponed_since: Option<Instant>,
}

impl SpoutCheckpointer {
    /// Returns `None` if the job has no state directory.
    pub(super) fn new(spout: &impl Spout, cx: &Context) -> Option<Self> {
        let (handle, defers_acks) = (cx.checkpoint_handle.clone()?, spout.acks_after_checkpoint());
        let (barrier, awaited_round, covered, uncovered, catching_up, postponed_since) = Default::default();
        Some(Self { handle, barrier, defers_acks, awaited_round, covered, uncovered, catching_up, postponed_since })
    }

    /// Records acked tuples. Returns whether their ack to the spout is deferred.
    pub(super) fn record_acks(&mut self, ids: Range<u64>) -> bool {
        // A range of ids comes from one attempt, so it lies entirely on one side of the barrier.
        let barrier = self.barrier.as_mut().filter(|barrier| barrier.precedes_barrier(ids.start));
        let covered = barrier.map(|barrier| barrier.in_flight_count -= (ids.end - ids.start) as usize).is_some();
        if self.defers_acks {
            let waiting = if covered { &mut self.covered } else { &mut self.uncovered };
            match waiting.last_mut() {
                Some(last) if last.end == ids.start => last.end = ids.end,
                _ => waiting.push(ids),
            }
        }
        if !covered {
            self.handle.mark_dirty();
        }
        self.defers_acks
    }

    /// Records a failed attempt of tuple `id`.
    pub(super) fn record_failure(&mut self, id: u64, disposition: Disposition) {
        if let Some(barrier) = self.barrier.as_mut().filter(|barrier| barrier.precedes_barrier(id)) {
            barrier.in_flight_count -= 1;
            if let Disposition::Unfinished { has_changed_state } = disposition {
                barrier.unfinished.insert(id);
                barrier.has_partial_effect |= has_changed_state;
            }
        }
        self.handle.mark_dirty();
    }

    /// Returns the checkpoint round that covers the outcome of tuple `id`, if it settles now.
    pub(super) fn get_round(&self, id: u64) -> u64 {
        self.handle.next_round() - u64::from(self.barrier.as_ref().is_some_and(|barrier| barrier.precedes_barrier(id)))
    }

    /// Saves the spout for a new barrier. `unsettled` counts its pending tuples, including those `waiting` for a retry.
    pub(super) fn begin_barrier(
        &mut self,
        spout: &mut impl Spout,
        next_id: u64,
        unsettled: usize,
        (waiting, has_partial_effect): (BTreeSet<u64>, bool),
        clock: &mut Clock,
    ) -> Outcome {
        let task_snapshot = self.save(spout, clock)?;
        self.handle.record_barrier();
        let in_flight_count = unsettled - waiting.len();
        self.barrier =
            Some(PendingBarrier { task_snapshot, next_id, in_flight_count, unfinished: waiting, has_partial_effect });
        Ok(())
    }

    /// Saves the spout and submits its final snapshot. Every tuple must have settled.
    pub(super) fn submit_final_snapshot(&mut self, spout: &mut impl Spout, clock: &mut Clock) -> Outcome {
        self.poll(spout, clock.now())?;
        let task_snapshot = self.save(spout, clock)?;
        self.handle.submit_final(task_snapshot);
        Ok(())
    }

    fn save(&mut self, spout: &mut impl Spout, clock: &mut Clock) -> Outcome<TaskSnapshot> {
        let (started, mut snapshot) = (clock.read(), self.handle.take_empty_snapshot());
        spout.save(&mut snapshot)?;
        self.covered.append(&mut self.uncovered);
        self.awaited_round = Some(self.handle.next_round());
        let pause = clock.read() - started;
        Ok(TaskSnapshot { snapshot, pause, defect: None })
    }

    /// Submits the snapshot once the barrier's attempts have settled, and delivers deferred acks once it is committed.
    pub(super) fn poll(&mut self, spout: &mut impl Spout, now: Instant) -> Outcome {
        if let Some(PendingBarrier { mut task_snapshot, unfinished, has_partial_effect, .. }) =
            self.barrier.take_if(|barrier| barrier.in_flight_count == 0)
        {
            let ids = Vec::from_iter(unfinished);
            if has_partial_effect {
                task_snapshot.defect = Some(CheckpointDefect::Unfinished);
                self.catching_up |= now - *self.postponed_since.get_or_insert(now) >= MAX_POSTPONE_PERIOD;
            } else if !ids.is_empty()
                && !task_snapshot.snapshot.is_empty()
                && !spout.save_unfinished(&ids, &mut task_snapshot.snapshot)?
            {
                // The saved position would skip the unfinished tuples, so postpone. An empty snapshot has no position.
                (task_snapshot.defect, self.catching_up) = (Some(CheckpointDefect::Unfinished), true);
            }
            self.handle.submit_snapshot(task_snapshot);
        }
        if self.awaited_round.take_if(|round| self.handle.is_committed(*round)).is_some() {
            self.covered.drain(..).for_each(|ids| spout.ack(ids));
            (self.catching_up, self.postponed_since) = (false, None);
            spout.committed();
        }
        Ok(())
    }

    /// Returns whether the spout must not be polled now.
    ///
    /// During an outage, `catching_up` does not block it: only a new tuple can show that the failed ones are poison.
    pub(super) fn blocks_emission(&self, blocking: bool, is_in_outage: bool) -> bool {
        // A blocking spout can send a barrier or submit a snapshot only between calls, and the checkpoint needs both.
        (self.catching_up && !is_in_outage)
            || self.handle.is_triggered(blocking)
            || (blocking && self.barrier.is_some())
    }

    /// Returns whether the spout's last save is not yet committed.
    pub(super) fn is_waiting(&self) -> bool {
        self.awaited_round.is_some()
    }

    /// Returns whether some deferred acks need a checkpoint round that has not been triggered.
    pub(super) fn has_uncovered(&self) -> bool {
        !self.uncovered.is_empty()
    }

    /// After an abort, delivers the acks that a committed checkpoint covers, and returns the ids of the other deferred
    /// acks.
    pub(super) fn abandon(&mut self, spout: &mut impl Spout, now: Instant) -> Outcome<Vec<Range<u64>>> {
        self.barrier = None;
        self.poll(spout, now)?;
        Ok(self.covered.drain(..).chain(self.uncovered.drain(..)).collect())
    }
}

impl PendingBarrier {
    fn precedes_barrier(&self, id: u64) -> bool {
        id < self.next_id && !self.unfinished.contains(&id)
    }
}
