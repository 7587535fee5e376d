//! A *feed* is the state of one path on the sink's thread: its broadcaster, and the batches that wait to be published.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use crossbeam_channel::Receiver;

use super::batch::Batch;
use super::broadcaster::Broadcaster;
use super::framing::{Notice, create_run_id};
use super::state::PathState;

#[derive(Debug)]
pub(super) struct Feed {
    pub(super) path: Arc<PathState>,
    pub(super) broadcaster: Broadcaster,
    /// The keys of clients whose reads are paused until the incoming queue has room.
    pub(super) paused_keys: Vec<usize>,
    /// Whether the job is waiting for slow clients of this path.
    pub(super) is_waiting: bool,
    /// Whether the statistics may have changed since the lag was last measured.
    pub(super) is_dirty: bool,
    /// The notice that ends the stream. Set when no more batches will be sent.
    pub(super) end_notice: Option<Notice>,
    batches: Receiver<Batch>,
    /// A batch that did not fit in the backlog, and the number of its items that are published.
    blocked_batch: Option<(Batch, usize)>,
}

impl Feed {
    pub(super) fn new(path: Arc<PathState>, batches: Receiver<Batch>) -> Self {
        let broadcaster = Broadcaster::new(create_run_id(), *path.settings.lock());
        Self {
            path,
            broadcaster,
            paused_keys: Vec::new(),
            is_waiting: false,
            is_dirty: false,
            end_notice: None,
            batches,
            blocked_batch: None,
        }
    }

    /// Returns whether clients can join. They cannot until a durable feed has its restored backlog.
    pub(super) fn poll_loaded(&mut self) -> bool {
        let is_loaded = !self.path.log_queue.is_loading.load(SeqCst);
        self.is_dirty |= self.path.log_queue.serve_requests(&mut self.broadcaster);
        is_loaded
    }

    pub(super) fn is_blocked(&self) -> bool {
        self.blocked_batch.is_some()
    }

    /// Returns whether the next iteration can make progress without an event.
    pub(super) fn has_work(&self) -> bool {
        self.broadcaster.has_ready()
            || (!self.is_waiting && (self.is_blocked() || !self.batches.is_empty()))
            || (!self.paused_keys.is_empty() && self.path.incoming.has_room())
    }

    /// Publishes the queued batches until the backlog is full, and acks their tuples.
    pub(super) fn publish_batches(&mut self) {
        for _ in 0..=self.batches.len() {
            let next = self.blocked_batch.take().or_else(|| Some((self.batches.try_recv().ok()?, 0)));
            // Call this after receiving, so that a restored backlog is in place before the first batch.
            self.is_dirty |= self.path.log_queue.serve_requests(&mut self.broadcaster);
            let Some((mut batch, mut published_count)) = next else { break };
            while batch.get(published_count).is_some_and(|item| self.broadcaster.publish(&item)) {
                published_count += 1;
            }
            self.is_dirty = true;
            if published_count < batch.len() {
                self.blocked_batch = Some((batch, published_count));
                return;
            }
            // Update the statistics before the ack, so that they include the item for anyone who observes the ack.
            self.publish_stats();
            batch.held.take().into_iter().for_each(crate::Held::ack);
            self.path.outgoing.recycle(batch);
        }
        if self.path.is_finished.load(SeqCst) && self.path.log_queue.is_empty() {
            self.end_notice = Some(Notice::End);
        }
        if let Some(end_notice) = &self.end_notice
            && self.batches.is_empty()
        {
            self.broadcaster.end(end_notice);
            self.path.incoming.close();
        }
    }

    pub(super) fn publish_stats(&self) {
        *self.path.stats.lock() = self.broadcaster.read_stats();
        if self.broadcaster.is_durable {
            self.path.log_queue.record_activity(self.broadcaster.get_first_seq());
        }
    }
}

impl Drop for Feed {
    fn drop(&mut self) {
        if self.broadcaster.is_durable {
            self.path.log_queue.submit_positions(&self.broadcaster);
        }
        // Drop the receiver before waking the tasks, so that they find the queue closed.
        let batches = std::mem::replace(&mut self.batches, crossbeam_channel::never());
        let remaining_batches: Vec<Batch> =
            self.blocked_batch.take().map(|(batch, _)| batch).into_iter().chain(batches.try_iter()).collect();
        drop(batches);
        remaining_batches.into_iter().for_each(|batch| self.path.outgoing.recycle(batch));
        self.path.incoming.close();
    }
}
