//! One sink task's side of a durable feed: queues its items under their checkpoint round, and requests that checkpoint.

use std::sync::{Arc, Weak};
use std::task::Waker;
use std::time::{Duration, Instant};

use super::queue::{FINISHED_ROUND, LogQueue};
use super::record::encode_item;
use super::store::DurableFeed;
use super::writer::NotifySink;
use crate::checkpoint::CheckpointHandle;
use crate::connector::push::batch::{Batch, MAX_BATCH_BYTES};
use crate::connector::push::state::PathState;
use crate::journal::RecordBuffer;
use crate::{Context, Error, ErrorKind, Metrics, Outcome};

/// How often a closing task checks whether the job's deadline has changed.
const DEADLINE_POLL_INTERVAL: Duration = Duration::from_millis(50);

pub(in crate::connector::push) struct Producer {
    queue: Arc<LogQueue>,
    checkpoint_handle: CheckpointHandle,
    /// The task's index in `QueueState::task_rounds`.
    index: usize,
    /// The round that the task's next item belongs to.
    round: u64,
    /// The latest round that the task has requested.
    requested_round: u64,
    records: RecordBuffer,
}

impl Producer {
    /// Adds the task `cx` to the feed of `path`. Returns `None` if the feed is not durable.
    ///
    /// # Errors
    /// Another job publishes to `path`, and the feed is durable in either job. Or a wrapper publishes to a durable feed.
    pub(in crate::connector::push) fn open(
        path: &Arc<PathState>,
        notify_sink: NotifySink,
        cx: &Context,
    ) -> Outcome<Option<Self>> {
        if cx.is_durable() && !cx.is_feed_stage {
            disable_durability(path, cx.stage())?;
        }
        let storage = cx.directory.as_ref().zip(cx.checkpoint_handle.clone());
        let storage = storage.filter(|_| path.settings.lock().uses_state_directory());
        let (queue, job) = (Arc::clone(&path.log_queue), Arc::downgrade(&cx.control));
        let mut state = queue.state.lock();
        if !state.job.get_or_insert_with(|| job.clone()).ptr_eq(&job) && (storage.is_some() || state.store.is_some()) {
            let message = format!("sink: two jobs publish to the durable feed {}; set `.durable(false)`", path.name);
            return Err(Error::new(ErrorKind::Config, message).into());
        }
        let Some((directory, checkpoint_handle)) = storage else { return Ok(None) };
        let store = state.store.as_ref().and_then(Weak::upgrade);
        let store = store.unwrap_or_else(|| Arc::new(DurableFeed::new(path, notify_sink)));
        state.store = Some(Arc::downgrade(&store));
        let (index, round) = (state.task_rounds.len(), checkpoint_handle.next_round());
        state.task_rounds.push(round);
        drop(state);
        directory.feeds.register(&path.name, cx.stage(), store);
        if index == 0 {
            let (queue, name) = (Arc::clone(&queue), path.name.clone());
            cx.observe(move |metrics| observe_queue(&queue, &name, metrics));
        }
        Ok(Some(Self { queue, checkpoint_handle, index, round, requested_round: 0, records: RecordBuffer::default() }))
    }

    /// Returns whether the task may take input. If not, `waker` is woken when that may have changed.
    pub(in crate::connector::push) fn poll_capacity(&self, waker: &Waker) -> bool {
        self.queue.poll_capacity(self.round, waker)
    }

    /// Moves the items of `batch` to the queue.
    pub(in crate::connector::push) fn submit(&mut self, batch: &mut Batch) -> Outcome {
        if batch.len() == 0 {
            return Ok(());
        }
        (0..batch.len()).filter_map(|index| batch.get(index)).for_each(|item| encode_item(&item, &mut self.records));
        batch.clear();
        {
            let state = &mut *self.queue.state.lock();
            if state.has_stopped() {
                return Err("sink: its thread, or the writer thread of its feed, has ended".into());
            }
            let spare_buffer = &mut state.spare_buffer;
            state
                .queued
                .entry(self.round)
                .or_insert_with(|| spare_buffer.take().unwrap_or_default())
                .extend(&self.records);
            state.accepted_bytes += self.records.count_bytes();
            if state.has_writable_round() {
                self.queue.notify_writer(state);
            }
        }
        self.records.clear(4 * MAX_BATCH_BYTES);
        if std::mem::replace(&mut self.requested_round, self.round) < self.round {
            self.checkpoint_handle.request_paced_checkpoint(self.round);
        }
        Ok(())
    }

    /// Records that the task has submitted all items of `round`.
    pub(in crate::connector::push) fn end_round(&mut self, round: u64) {
        self.round = self.round.max(round.saturating_add(1));
        let mut state = self.queue.state.lock();
        state.task_rounds[self.index] = self.round;
        if state.has_writable_round() {
            self.queue.notify_writer(&mut state);
        }
    }

    /// Records that the task submits no more items.
    pub(in crate::connector::push) fn finish(&mut self) {
        self.end_round(FINISHED_ROUND);
    }

    /// Blocks until the committed items have been sent to the sink's thread, or half the time to the job's deadline
    /// has passed. Clients receive the rest after the next start.
    pub(in crate::connector::push) fn wait_until_published(&self, cx: &Context) {
        let started_at = Instant::now();
        loop {
            let is_overdue = cx
                .deadline()
                .is_some_and(|deadline| started_at.elapsed() >= deadline.saturating_duration_since(started_at) / 2);
            let mut state = self.queue.state.lock();
            let is_published = state.published_bytes == state.committed.byte_count;
            if is_overdue || is_published || state.has_stopped() || state.read_error.is_some() {
                return;
            }
            self.queue.progress_made.wait_for(&mut state, DEADLINE_POLL_INTERVAL);
        }
    }
}

/// Keeps the feed of `path` in memory, because the bolt of `stage` wraps its sink. A wrapper need not forward
/// `prepare_checkpoint` and `save`, and without them no checkpoint could cover the feed's items.
fn disable_durability(path: &PathState, stage: &str) -> Result<(), Error> {
    let cause = format!("sink: the feed {} cannot be durable, because stage `{stage}` wraps its sink", path.name);
    if path.log_queue.state.lock().store.is_some() {
        return Err(Error::new(ErrorKind::Config, format!("{cause}; set `.durable(false)`")));
    }
    let mut settings = path.settings.lock();
    if settings.uses_state_directory() {
        settings.is_durable = false;
        log::warn!("{cause}");
    }
    Ok(())
}

fn observe_queue(queue: &LogQueue, path: &str, metrics: &mut Metrics) {
    let state = queue.state.lock();
    let pending_bytes = state.accepted_bytes - state.published_bytes;
    let errors = [&state.write_error, &state.read_error, &state.maintenance_error].map(Clone::clone);
    drop(state);
    let help = "Bytes of a durable feed that are not yet in the backlog";
    metrics.gauge("sink_pending_bytes", help, &[("path", path)], pending_bytes as f64);
    for error in errors.into_iter().flatten() {
        metrics.unhealthy(format!("sink: the feed {path} has a disk error: {error}"));
    }
}
