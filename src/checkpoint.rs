//! The state shared by tasks and the checkpoint coordinator: the triggered round, the snapshots and the committed
//! round.
//!
//! Checkpoints are taken one at a time in *rounds*, numbered from 1 in each run. A round is complete when every task
//! has submitted a snapshot for it or a final snapshot, and every retry point has voted. A checkpoint's id is its round
//! plus the id of the checkpoint that the job was restored from.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use parking_lot::Mutex;

use crate::storage::Snapshot;
use crate::sync::notifier::TaskNotifier;

/// One task's contribution to a checkpoint.
#[derive(Debug)]
pub(crate) struct TaskSnapshot {
    pub(crate) snapshot: Snapshot,
    /// The time for which taking the snapshot paused the task.
    pub(crate) pause: Duration,
    pub(crate) defect: Option<CheckpointDefect>,
}

/// The reason why a round must not be written.
#[derive(Clone, Debug)]
pub(crate) enum CheckpointDefect {
    /// A spout's saved position is past tuples that await a retry. The spout may then stop emitting until a checkpoint
    /// is committed.
    Unfinished,
    /// The named stage did not release its held tuples within the timeout.
    Holding(Arc<str>),
}

/// Determines whether, and when, the coordinator triggers a round at a task.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum TaskKind {
    #[default]
    Bolt,
    Spout,
    BlockingSpout,
}

#[derive(Debug, Default)]
pub(crate) struct RegistryEntry {
    pub(crate) kind: TaskKind,
    /// The last round for which the task has sent a barrier.
    pub(crate) last_barrier_round: u64,
    /// The snapshot for the round in progress.
    pub(crate) task_snapshot: Option<TaskSnapshot>,
    /// The snapshot for every later round, once the task has ended.
    pub(crate) final_snapshot: Option<TaskSnapshot>,
    /// A snapshot that has been written, kept to reuse its memory.
    pub(crate) spare_snapshot: Option<Snapshot>,
    /// Set for a spout, and for a bolt that receives `on_checkpoint_complete`. Notified when a round is committed.
    pub(crate) notifier: Option<Arc<TaskNotifier>>,
}

#[derive(Debug, Default)]
pub(crate) struct RegistryState {
    /// The latest round in which some task's state has changed.
    pub(crate) dirty_round: u64,
    /// The latest round that was requested to start without waiting for the interval.
    pub(crate) requested_round: u64,
    /// The latest round that was requested to start early, at a rate that limits the total cost of such rounds.
    pub(crate) paced_round: u64,
    /// One for each task, in stage order.
    pub(crate) entries: Vec<RegistryEntry>,
    /// One for each retry point.
    pub(crate) votes: Vec<Vote>,
}

/// A retry point's latest vote on whether a round may be written.
#[derive(Debug, Default)]
pub(crate) struct Vote {
    pub(crate) round: u64,
    pub(crate) is_veto: bool,
    pub(crate) has_ended: bool,
}

#[derive(Debug)]
pub(crate) struct CheckpointRegistry {
    /// The latest checkpoint round that blocking spouts must save. They save before the other spouts, so that no bolt
    /// waits for a barrier from a spout that is blocked in a call.
    pub(crate) started_round: AtomicU64,
    /// The latest checkpoint round that non-blocking spouts must save.
    pub(crate) triggered_round: AtomicU64,
    /// The latest round that is durable on disk.
    pub(crate) committed_round: AtomicU64,
    /// The id of the checkpoint that the job was restored from.
    pub(crate) base_id: u64,
    pub(crate) coordinator: Arc<TaskNotifier>,
    pub(crate) state: Mutex<RegistryState>,
}

impl CheckpointRegistry {
    pub(crate) fn new(base_id: u64) -> Arc<Self> {
        let (started_round, triggered_round, committed_round, state) = Default::default();
        let coordinator = TaskNotifier::new();
        Arc::new(Self { started_round, triggered_round, committed_round, base_id, coordinator, state })
    }

    /// Registers the job's next task and returns its handle. `task` is its index and its stage's task count.
    pub(crate) fn add_task(
        self: &Arc<Self>,
        task: (usize, usize),
        kind: TaskKind,
        notifier: &Arc<TaskNotifier>,
    ) -> CheckpointHandle {
        let entries = &mut self.state.lock().entries;
        let notifier = (kind != TaskKind::Bolt).then(|| notifier.clone());
        entries.push(RegistryEntry { kind, notifier, ..RegistryEntry::default() });
        let entry_index = entries.len() - 1;
        CheckpointHandle {
            registry: self.clone(),
            entry_index,
            task,
            last_barrier_round: 0,
            dirty_round: 0,
            requested_round: 0,
        }
    }

    /// Notifies each task that has a notifier and whose kind satisfies `predicate`.
    pub(crate) fn notify_tasks(&self, predicate: impl Fn(TaskKind) -> bool) {
        let entries = &self.state.lock().entries;
        let selected = entries.iter().filter(|entry| predicate(entry.kind));
        selected.flat_map(|entry| &entry.notifier).for_each(|notifier| notifier.notify());
    }
}

/// One task's access to the [`CheckpointRegistry`].
#[derive(Clone, Debug)]
pub(crate) struct CheckpointHandle {
    registry: Arc<CheckpointRegistry>,
    entry_index: usize,
    task: (usize, usize),
    /// The last round for which the task has saved its state.
    last_barrier_round: u64,
    dirty_round: u64,
    requested_round: u64,
}

impl CheckpointHandle {
    /// Returns the round that would include a state change made now.
    pub(crate) fn next_round(&self) -> u64 {
        self.last_barrier_round + 1
    }

    pub(crate) fn get_next_id(&self) -> u64 {
        self.registry.base_id + self.next_round()
    }

    /// Returns the id of the latest committed checkpoint, or `u64::MAX` once the job's final checkpoint is committed.
    pub(crate) fn get_committed_id(&self) -> u64 {
        self.registry.base_id.saturating_add(self.registry.committed_round.load(Ordering::Acquire))
    }

    pub(crate) fn wake_on_commit(&self, notifier: &Arc<TaskNotifier>) {
        self.registry.state.lock().entries[self.entry_index].notifier.get_or_insert_with(|| notifier.clone());
    }

    /// Registers one of the task's retry points as a voter in every round.
    pub(crate) fn add_voter(&self) -> CheckpointVoter {
        let votes = &mut self.registry.state.lock().votes;
        votes.push(Vote::default());
        CheckpointVoter { checkpoint_handle: self.clone(), index: votes.len() - 1 }
    }

    /// Returns whether a spout must save its state and send a barrier.
    pub(crate) fn is_triggered(&self, blocking: bool) -> bool {
        let round = if blocking { &self.registry.started_round } else { &self.registry.triggered_round };
        round.load(Ordering::Acquire) > self.last_barrier_round
    }

    pub(crate) fn is_committed(&self, round: u64) -> bool {
        self.registry.committed_round.load(Ordering::Acquire) >= round
    }

    /// Records that the task's state has changed. Only the first call in a round takes the lock.
    pub(crate) fn mark_dirty(&mut self) {
        let round = self.next_round();
        if std::mem::replace(&mut self.dirty_round, round) < round {
            self.update_state(|state| state.dirty_round = state.dirty_round.max(round));
        }
    }

    /// Requests that the next round start without waiting for the checkpoint interval.
    pub(crate) fn request_checkpoint(&mut self) {
        let round = self.next_round();
        if std::mem::replace(&mut self.requested_round, round) < round {
            self.update_state(|state| state.requested_round = state.requested_round.max(round));
        }
        self.mark_dirty();
    }

    /// Requests that `round` start as soon as the budget for checkpoints allows, and at the latest by the interval.
    #[cfg_attr(not(feature = "http"), allow(dead_code))]
    pub(crate) fn request_paced_checkpoint(&self, round: u64) {
        self.update_state(|state| {
            (state.paced_round, state.dirty_round) = (state.paced_round.max(round), state.dirty_round.max(round));
        });
    }

    /// Returns an empty snapshot for the next round, reusing the memory of the previous one.
    pub(crate) fn take_empty_snapshot(&self) -> Snapshot {
        let spare_snapshot = self.registry.state.lock().entries[self.entry_index].spare_snapshot.take();
        let mut snapshot =
            spare_snapshot.map_or_else(|| Snapshot::new(self.task.0, self.task.1), Snapshot::into_cleared);
        snapshot.checkpoint_id = self.get_next_id();
        snapshot
    }

    /// Records that the task has saved its state and forwarded the barrier.
    pub(crate) fn record_barrier(&mut self) {
        self.last_barrier_round += 1;
        self.update_state(|state| state.entries[self.entry_index].last_barrier_round = self.last_barrier_round);
    }

    /// Submits the snapshot for `last_barrier_round`.
    pub(crate) fn submit_snapshot(&self, task_snapshot: TaskSnapshot) {
        self.update_state(|state| state.entries[self.entry_index].task_snapshot = Some(task_snapshot));
    }

    /// Submits the task's final snapshot. The coordinator reuses it for every round above `last_barrier_round`.
    pub(crate) fn submit_final(&mut self, task_snapshot: TaskSnapshot) {
        self.update_state(|state| state.entries[self.entry_index].final_snapshot = Some(task_snapshot));
        self.mark_dirty();
    }

    fn update_state(&self, change: impl FnOnce(&mut RegistryState)) {
        change(&mut self.registry.state.lock());
        self.registry.coordinator.notify();
    }
}

/// One retry point's access to the [`CheckpointRegistry`].
#[derive(Debug)]
pub(crate) struct CheckpointVoter {
    /// A clone of the task's handle, which counts the barriers that the retry point has forwarded.
    checkpoint_handle: CheckpointHandle,
    index: usize,
}

impl CheckpointVoter {
    /// Records that the retry point has forwarded a barrier.
    pub(crate) fn record_barrier(&mut self) {
        self.checkpoint_handle.last_barrier_round += 1;
    }

    /// Approves or vetoes the round of the last barrier that the retry point forwarded.
    pub(crate) fn submit_vote(&self, approves: bool) {
        self.checkpoint_handle.update_state(|state| {
            state.votes[self.index] =
                Vote { round: self.checkpoint_handle.last_barrier_round, is_veto: !approves, has_ended: false }
        });
    }

    /// Records that the retry point has ended, which approves every later round.
    pub(crate) fn submit_final(&self) {
        self.checkpoint_handle.update_state(|state| state.votes[self.index].has_ended = true);
    }

    /// Returns the round that includes an output's outcome. If the output precedes the last forwarded barrier
    /// (`is_ahead_of_barrier`), that is the barrier's round. Otherwise it is the next round, which this marks as dirty.
    pub(crate) fn request_round(&mut self, is_ahead_of_barrier: bool) -> u64 {
        if !is_ahead_of_barrier {
            self.checkpoint_handle.mark_dirty();
        }
        self.checkpoint_handle.next_round() - u64::from(is_ahead_of_barrier)
    }
}
