//! The outlet that writes to channels: applies a grouping, and queues batches until their channel has credit.

use std::collections::VecDeque;
use std::mem;

use super::outlet::scale_capacity;
use crate::Outcome;
use crate::base::dataflow::Downstream;
use crate::channel::batch::{Batch, BatchQueue, Tail};
use crate::channel::batch_channel::BatchSender;
use crate::channel::grouping::Grouping;
use crate::channel::outlet::Outlet;
use crate::progress::ProgressToken;

/// One output channel, and the batches routed to it that are waiting for credit.
struct Subpartition<T> {
    channel: BatchSender<T>,
    backlog: VecDeque<Batch<T>>,
    /// The number of tuples that [`Grouping::Scatter`] routed to this channel from the last non-empty batch.
    share: usize,
}

impl<T> Subpartition<T> {
    fn is_open(&self) -> bool {
        self.backlog.is_empty() && self.channel.has_credit()
    }

    fn enqueue(&mut self, batch: Batch<T>) {
        if self.is_open() { self.channel.send(batch) } else { self.backlog.push_back(batch) }
    }

    fn enqueue_tail(&mut self, tail: Tail, pool: &mut BatchQueue<T>) {
        if !tail.is_empty() && !self.backlog.back_mut().is_some_and(|last_target| last_target.tail.try_merge(tail)) {
            self.enqueue(Batch { tail, ..pool.take_spare() });
        }
    }

    fn flush_backlog(&mut self, pool: &mut BatchQueue<T>) {
        loop {
            // Reclaim after a send too: that registers for a notification when the last credit has been used.
            self.channel.reclaim_buffers(|batch| pool.recycle(batch));
            let Some(batch) = self.channel.has_credit().then(|| self.backlog.pop_front()).flatten() else {
                return;
            };
            self.channel.send(batch);
        }
    }
}

pub(crate) struct Partitioner<T> {
    subpartitions: Vec<Subpartition<T>>,
    grouping: Grouping<T>,
    /// Output that has not been routed yet.
    queue: BatchQueue<T>,
    /// One reusable batch for each subpartition, which [`Grouping::Scatter`] fills with the tuples routed to it.
    parts: Vec<Batch<T>>,
    /// The index of the subpartition that last received a whole batch.
    last_target: usize,
    /// The number of tuples in the last non-empty batch that [`Grouping::Scatter`] routed.
    last_scatter_len: usize,
    /// Whether some subpartition may have a backlog.
    has_backlog: bool,
    downstream: Downstream,
}

impl<T: 'static> Partitioner<T> {
    pub(crate) fn new(channels: Vec<BatchSender<T>>, grouping: Grouping<T>, downstream: Downstream) -> Self {
        let parts = channels.iter().map(|_| Batch::default()).collect();
        let subpartitions: Vec<_> =
            channels.into_iter().map(|channel| Subpartition { channel, backlog: VecDeque::new(), share: 1 }).collect();
        Self {
            last_target: subpartitions.len().saturating_sub(1),
            last_scatter_len: subpartitions.len(),
            subpartitions,
            grouping,
            queue: BatchQueue::default(),
            parts,
            has_backlog: false,
            downstream,
        }
    }

    /// Reclaims buffers. Returns how many tuples can be sent now, and the index of the subpartition for a whole batch.
    fn poll_capacity(&mut self) -> (usize, usize) {
        let (mut best, count) = (None, self.subpartitions.len());
        for index in (self.last_target + 1..count).chain(0..=self.last_target) {
            let subpartition = &mut self.subpartitions[index];
            subpartition.flush_backlog(&mut self.queue);
            let is_remote = matches!(self.grouping, Grouping::Local) && !subpartition.channel.is_local();
            let cost = (is_remote, subpartition.channel.in_flight());
            if subpartition.is_open() && best.is_none_or(|(least, _)| cost < least) {
                best = Some((cost, index));
                // This is the minimum cost, so skip the remaining channels.
                if cost == (false, 0) && self.grouping.is_shuffle() && !self.has_backlog {
                    break;
                }
            }
        }
        self.has_backlog =
            self.has_backlog && self.subpartitions.iter().any(|subpartition| !subpartition.backlog.is_empty());
        let get_capacity = |index: usize| {
            if self.subpartitions[index].is_open() {
                (self.subpartitions[index].channel.requested_batch_size(), index)
            } else {
                (0, 0)
            }
        };
        match self.grouping {
            Grouping::Shuffle | Grouping::Local => best.map_or((0, 0), |(_, index)| get_capacity(index)),
            Grouping::Global => get_capacity(0),
            // One full channel blocks all, because the next tuple could be routed to it.
            Grouping::Scatter(_) if self.has_backlog => (0, 0),
            Grouping::Scatter(_) => {
                // Limit the batch so that no task receives more than its requested batch size, assuming that tuples are
                // distributed as in the last batch. The sum of the requested sizes alone could overload a slow task.
                let get_max_batch_size = |subpartition: &Subpartition<T>| {
                    scale_capacity(
                        subpartition.channel.requested_batch_size(),
                        subpartition.share,
                        self.last_scatter_len,
                    )
                };
                let all =
                    self.subpartitions.iter().map(|subpartition| subpartition.channel.requested_batch_size()).sum();
                (self.subpartitions.iter().map(get_max_batch_size).fold(all, usize::min), 0)
            }
        }
    }

    /// Routes queued output to subpartitions while there is capacity.
    fn dispatch(&mut self) -> Outcome {
        while let Some(has_tuples) = self.queue.next_has_tuples() {
            let (room, chosen) = match &self.subpartitions[..] {
                // With a single channel, reclaiming buffers can wait until after the send.
                [only] if only.is_open() => (only.channel.requested_batch_size(), 0),
                _ => self.poll_capacity(),
            };
            let Some(mut batch) = (room > 0 || !has_tuples).then(|| self.queue.pop(room)).flatten() else {
                break;
            };
            let (tail, progress) = (mem::take(&mut batch.tail), batch.progress.take());
            match &mut self.grouping {
                Grouping::Scatter(scatter) => {
                    let tuples = batch.items.len();
                    scatter(&mut batch, &mut self.parts)?;
                    if tuples > 0 {
                        self.last_scatter_len = tuples;
                        let parts = self.subpartitions.iter_mut().zip(&self.parts);
                        parts.for_each(|(subpartition, part)| subpartition.share = part.items.len());
                    }
                    self.queue.recycle(batch);
                }
                _ => {
                    self.last_target = chosen;
                    if tail.is_empty() {
                        batch.progress = progress;
                        self.subpartitions[chosen].enqueue(batch);
                        continue;
                    }
                    self.queue.recycle(mem::replace(&mut self.parts[chosen], batch));
                }
            }
            for (subpartition, part) in self.subpartitions.iter_mut().zip(&mut self.parts) {
                if part.items.is_empty() {
                    subpartition.enqueue_tail(tail, &mut self.queue);
                } else {
                    subpartition.enqueue(Batch {
                        tail,
                        progress: progress.clone(),
                        ..mem::replace(part, self.queue.take_spare())
                    });
                }
                self.has_backlog |= !subpartition.backlog.is_empty();
            }
        }
        Ok(())
    }
}

impl<T: Send + 'static> Outlet<T> for Partitioner<T> {
    fn send(&mut self, batch: &mut Batch<T>) -> Outcome {
        if !self.downstream.needs_tokens() || batch.items.is_empty() {
            batch.progress = None;
        }
        ProgressToken::restrict(&mut batch.progress, self.downstream);
        batch.annotations = None;
        if !batch.is_empty() {
            self.queue.push(batch);
        }
        self.dispatch()
    }

    fn room(&mut self) -> Outcome<usize> {
        loop {
            let (room, _) = self.poll_capacity();
            if room == 0 || self.queue.batch_count() == 0 {
                return Ok(room);
            }
            self.dispatch()?;
        }
    }

    fn get_backlog_len(&self) -> usize {
        self.queue.batch_count()
            + self.subpartitions.iter().map(|subpartition| subpartition.backlog.len()).sum::<usize>()
    }

    fn get_downstream(&self) -> Downstream {
        self.downstream
    }
}
