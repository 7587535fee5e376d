//! Checkpointing for a bolt task: prepare, save, submit the snapshot, and report completion to the bolt.
//!
//! A save first waits until the bolt holds no tuples. Everything that a sink received before a barrier is therefore
//! confirmed before the checkpoint is written, even if no spout tracks it.

use std::mem;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::ack::Holds;
use crate::base::time::Clock;
use crate::checkpoint::{CheckpointDefect, CheckpointHandle, TaskSnapshot};
use crate::{Bolt, Context, Outcome, Output};

/// How long a save waits for held tuples before the checkpoint fails and the task continues.
const HOLD_TIMEOUT: Duration = Duration::from_secs(10);

pub(super) struct BoltCheckpointer {
    handle: CheckpointHandle,
    pub(super) holds: Arc<Holds>,
    /// Whether the bolt's state may change without input or output, and the bolt receives `on_checkpoint_complete`.
    /// It is true for a user's bolt until a save shows that it neither declares state nor implements `save`.
    has_user_state: bool,
    is_declared_stateful: bool,
    /// The id of the latest checkpoint that the bolt has prepared or was restored from.
    prepared_id: u64,
    /// The latest id passed to `on_checkpoint_complete`.
    completed_id: u64,
    /// The time at which the pending save became due.
    waiting_since: Option<Instant>,
    /// Whether the bolt held no tuples before the current turn's flush.
    was_unheld_before_flush: bool,
    /// The snapshot for the last barrier, until `save_more` has completed it.
    partial_snapshot: Option<TaskSnapshot>,
}

impl BoltCheckpointer {
    /// Returns `None` if the job has no state directory.
    pub(super) fn new<In>(bolt: &impl Bolt<In>, cx: &Context) -> Option<Self> {
        let handle = cx.checkpoint_handle.clone()?;
        Some(Self {
            holds: Holds::new(cx.notifier.clone()),
            has_user_state: !bolt.get_traits().changes_only_with_tuples,
            is_declared_stateful: bolt.statefulness().copier.is_some(),
            prepared_id: handle.get_committed_id(),
            completed_id: 0,
            waiting_since: None,
            was_unheld_before_flush: false,
            partial_snapshot: None,
            handle,
        })
    }

    /// Makes the next checkpoint due if the turn may have changed the bolt's state.
    ///
    /// `has_tuples` is whether the turn had input or output, and `was_woken` whether a tick, timer or waker caused it.
    pub(super) fn record_turn<T>(&mut self, out: &mut Output<T>, has_tuples: bool, was_woken: bool) {
        if mem::take(&mut out.requests_checkpoint) {
            self.handle.request_checkpoint();
        } else if has_tuples || (was_woken && self.has_user_state) {
            self.handle.mark_dirty();
        }
    }

    /// Prepares a save. Call it before every flush while a save is due; it calls `prepare_checkpoint` once for each id.
    pub(super) fn prepare<In, B: Bolt<In>>(&mut self, bolt: &mut B, out: &mut Output<B::Out>, now: Instant) -> Outcome {
        self.waiting_since.get_or_insert(now);
        self.was_unheld_before_flush = self.holds.watch();
        (out.is_save_pending, out.is_releasing_holds) = (true, !self.was_unheld_before_flush);
        let id = self.handle.get_next_id();
        if mem::replace(&mut self.prepared_id, id) < id { bolt.prepare_checkpoint(id, out) } else { Ok(()) }
    }

    /// Calls `save` after a flush. Returns `None` while a suspension, the previous snapshot or held tuples delay it.
    pub(super) fn try_save<In, B: Bolt<In>>(
        &mut self,
        bolt: &mut B,
        out: &mut Output<B::Out>,
        clock: &mut Clock,
        cx: &Context,
    ) -> Outcome<Option<TaskSnapshot>> {
        if out.suspended && self.was_unheld_before_flush {
            // Time under back-pressure does not count as the checkpoint's pause, unless tuples are held too.
            self.waiting_since = None;
        }
        if out.suspended || self.partial_snapshot.is_some() {
            return Ok(None);
        }
        // A flush must follow the release of the last `Held`, so that it covers what the releasing thread did earlier.
        let is_unheld = mem::take(&mut self.was_unheld_before_flush) && self.holds.watch();
        let Some(since) = self.waiting_since.take_if(|since| is_unheld || clock.now() >= *since + HOLD_TIMEOUT) else {
            return Ok(None);
        };
        self.holds.unwatch();
        (out.is_save_pending, out.is_releasing_holds) = (false, false);

        let mut snapshot = self.handle.take_empty_snapshot();
        bolt.save(&mut snapshot)?;
        self.has_user_state &= self.is_declared_stateful || !snapshot.is_from_default_save || !snapshot.is_empty();
        if self.has_user_state {
            self.handle.wake_on_commit(&cx.notifier);
        }
        let defect = (!is_unheld).then(|| CheckpointDefect::Holding(cx.metrics.stage.clone()));
        Ok(Some(TaskSnapshot { snapshot, pause: clock.read() - since, defect }))
    }

    /// Records the barrier that `saved` belongs to, and returns the next checkpoint round.
    /// `continue_save` submits the snapshot.
    pub(super) fn record_barrier(&mut self, saved: TaskSnapshot) -> u64 {
        self.partial_snapshot = Some(saved);
        self.handle.record_barrier();
        self.handle.next_round()
    }

    /// Calls `save_more` for about `budget`, and submits the snapshot once complete. Returns whether a
    /// snapshot was in progress.
    #[inline]
    pub(super) fn continue_save<In>(
        &mut self,
        bolt: &mut impl Bolt<In>,
        budget: Duration,
        clock: &mut Clock,
    ) -> Outcome<bool> {
        let Some(saved) = &mut self.partial_snapshot else { return Ok(false) };
        let started = clock.read();
        let mut is_complete = bolt.save_more(&mut saved.snapshot)?;
        while !is_complete && clock.read() - started < budget {
            is_complete = bolt.save_more(&mut saved.snapshot)?;
        }
        saved.pause += clock.read() - started;
        if let Some(saved) = self.partial_snapshot.take_if(|_| is_complete) {
            self.handle.submit_snapshot(saved);
        }
        Ok(true)
    }

    /// Returns whether a bolt that has produced the complete snapshot `saved` has state to restore at the next start.
    pub(super) fn has_state(&self, saved: &TaskSnapshot) -> bool {
        self.is_declared_stateful || !saved.snapshot.is_empty()
    }

    pub(super) fn submit_final(&mut self, saved: TaskSnapshot) {
        self.handle.submit_final(saved);
    }

    /// Calls `on_checkpoint_complete` if a checkpoint that the bolt prepared has been committed since the last call.
    pub(super) fn notify_completed<In>(&mut self, bolt: &mut impl Bolt<In>) -> Outcome {
        let id = self.handle.get_committed_id().min(self.prepared_id);
        let is_new = self.has_user_state && mem::replace(&mut self.completed_id, id) < id;
        if is_new { bolt.on_checkpoint_complete(id) } else { Ok(()) }
    }

    /// Returns whether the bolt still needs `on_checkpoint_complete` for the last checkpoint that it prepared.
    pub(super) fn awaits_completion(&self) -> bool {
        self.has_user_state && self.completed_id < self.prepared_id
    }

    /// Returns the time at which the pending save stops waiting for held tuples.
    pub(super) fn get_deadline(&self) -> Option<Instant> {
        self.waiting_since.map(|since| since + HOLD_TIMEOUT)
    }
}
