//! Output that has not been written to Storm yet. Tasks add to it, and the shell's thread drains it.

use std::collections::HashMap;
use std::mem;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;

use parking_lot::{Condvar, Mutex};

use super::encoded_batch::{MAX_BATCH_TUPLES, PayloadInfo};
use super::protocol::{Command, Emit};
use super::sender::Sender;
use crate::Outcome;
use crate::ack::AckToken;
use crate::sync::waker_set::WakerSet;

/// The maximum number of queued log lines. Further lines are dropped and counted.
const MAX_LOGS: usize = 1024;

/// Storm's log levels.
const INFO: u8 = 2;
pub(super) const WARN: u8 = 3;

/// A tuple from Storm, to which output can be anchored until it is acked or failed.
pub(super) struct Anchor {
    id: String,
    /// Cleared by the ack or fail. Accessed only under the outbox's lock, so that no emit that follows the ack or fail
    /// is anchored to this tuple.
    is_pending: AtomicBool,
}

impl Anchor {
    pub(super) fn new(id: String) -> Arc<Self> {
        Arc::new(Self { id, is_pending: AtomicBool::new(true) })
    }
}

#[derive(Default)]
pub(super) struct Outbox {
    pub(super) state: Mutex<OutboxState>,
    pub(super) changed: Condvar,
}

#[derive(Default)]
pub(super) struct OutboxState {
    /// In the order in which they must be written.
    pub(super) commands: Vec<Command>,
    /// Tasks under back-pressure, to wake when `commands` is drained.
    pub(super) blocked: WakerSet,
    pub(super) senders: Vec<Sender>,
    /// In a spout's process, the target number of tuples in a batch.
    pub(super) batch_size: Option<usize>,
    /// For each decoded batch that the engine tracks (a *root*), the Storm tuple that it was decoded from. The keys
    /// come from `AckToken::roots`.
    anchors: HashMap<(usize, u32), Arc<Anchor>>,
    log_count: usize,
    dropped_log_count: u64,
    /// Set by the reader thread when Storm's input ends or cannot be read.
    pub(super) input_result: Option<Outcome>,
}

impl Outbox {
    /// Calls `change` under the lock, and notifies the shell's thread.
    pub(super) fn update<R>(&self, change: impl FnOnce(&mut OutboxState) -> R) -> R {
        let result = change(&mut self.state.lock());
        self.changed.notify_one();
        result
    }

    pub(super) fn push_command(&self, command: Command) {
        self.update(|state| state.commands.push(command));
    }

    /// Queues a line that the program has printed. Drops it instead of blocking if `MAX_LOGS` lines are queued.
    pub(super) fn log(&self, line: impl Into<String>) {
        self.update(|state| {
            if state.log_count < MAX_LOGS {
                state.log_count += 1;
                state.commands.push(Command::Log { msg: line.into(), level: INFO });
            } else {
                state.dropped_log_count += 1;
            }
        });
    }

    /// Acks or fails a tuple from Storm.
    pub(super) fn settle(&self, anchor: &Anchor, acked: bool) {
        let id = anchor.id.clone();
        self.update(|state| {
            anchor.is_pending.store(false, Ordering::Relaxed);
            state.commands.push(if acked { Command::Ack { id } } else { Command::Fail { id } });
        });
    }
}

impl OutboxState {
    /// Clears the state of a job that has ended.
    pub(super) fn reset(&mut self) {
        self.senders.clear();
        self.anchors.clear();
    }

    /// Records that the tuples which `token` tracks were decoded from the Storm tuple `anchor`.
    pub(super) fn register_anchor(&mut self, token: &AckToken, anchor: &Arc<Anchor>) {
        token.roots(&mut |root| _ = self.anchors.insert(root, anchor.clone()));
    }

    /// Returns the ids of the Storm tuples that `tokens` derive from, except those already acked or failed.
    pub(super) fn get_anchor_ids<'a>(&self, tokens: impl IntoIterator<Item = &'a AckToken>) -> Vec<String> {
        let mut anchors = Vec::new();
        for token in tokens {
            token.roots(&mut |root| anchors.extend(self.anchors.get(&root)));
        }
        anchors.retain(|anchor| anchor.is_pending.load(Ordering::Relaxed));
        anchors.sort_unstable_by_key(|anchor| Arc::as_ptr(anchor));
        anchors.dedup_by_key(|anchor| Arc::as_ptr(anchor));
        anchors.iter().map(|anchor| anchor.id.clone()).collect()
    }

    /// In a bolt's process, emits every batch that is due, anchored to its inputs. Storm tracks it from then on.
    pub(super) fn send_anchored(&mut self, now: Instant) {
        for index in 0..self.senders.len() {
            while let Some((target, batch)) = self.senders[index].pop(MAX_BATCH_TUPLES, now) {
                let anchors = self.get_anchor_ids(batch.tokens());
                let (tuple_count, attempt) = (batch.tuple_count(), batch.attempt);
                let payload = PayloadInfo { tuple_count, attempt, tracked: !anchors.is_empty(), slice: None };
                let emit = self.senders[index].build_emit(target, payload, &batch.bytes, now);
                self.commands.push(Command::Emit(Emit { anchors, ..emit }));
                batch.release();
            }
        }
    }

    /// Queues the progress updates that are due. Returns whether others are waiting for `MIN_PROGRESS_INTERVAL`.
    pub(super) fn send_progress(&mut self, now: Instant) -> bool {
        let mut has_deferred = false;
        for sender in &mut self.senders {
            has_deferred |= sender.send_progress(now, &mut self.commands);
        }
        has_deferred
    }

    /// Takes the queued commands, and wakes the blocked tasks.
    pub(super) fn take_commands(&mut self) -> Vec<Command> {
        self.log_count = 0;
        if let dropped @ 1.. = mem::take(&mut self.dropped_log_count) {
            let msg = format!("{dropped} printed line(s) were dropped, since Storm was not reading");
            self.commands.push(Command::Log { msg, level: WARN });
        }
        self.blocked.wake_all();
        mem::take(&mut self.commands)
    }
}
