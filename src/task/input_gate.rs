//! A bolt task's input channels: reads them round-robin, aligns barriers, and combines watermarks and end signals.

use std::mem;

use crate::base::time::WatermarkCombiner;
use crate::channel::batch::{Batch, Signal, Tail};
use crate::channel::batch_channel::BatchReceiver;

pub(crate) struct InputGate<T> {
    /// Each channel with the last end signal that it delivered.
    channels: Vec<(BatchReceiver<T>, Option<Signal>)>,
    /// Whether each channel has delivered the current barrier. Such a channel is not read until alignment completes.
    is_blocked: Vec<bool>,
    is_aligning: bool,
    /// The batch that is being processed.
    pub(super) batch: Batch<T>,
    /// The index of the channel that `batch` must be returned to.
    current_channel: Option<usize>,
    next_channel: usize,
    watermarks: WatermarkCombiner,
}

impl<T> InputGate<T> {
    pub(crate) fn new(channels: Vec<BatchReceiver<T>>) -> Self {
        let watermarks = WatermarkCombiner::new(channels.len());
        let (is_blocked, is_aligning) = (vec![false; channels.len()], false);
        let channels = channels.into_iter().map(|channel| (channel, None)).collect();
        Self {
            channels,
            is_blocked,
            is_aligning,
            batch: Batch::default(),
            current_channel: None,
            next_channel: 0,
            watermarks,
        }
    }

    /// Receives a batch unless one is in progress. Returns `false` if every unblocked channel is empty.
    pub(super) fn poll_batch(&mut self) -> bool {
        for _ in 0..self.channels.len() {
            if self.current_channel.is_some() {
                break;
            }
            let index = self.next_channel;
            self.next_channel = if index + 1 == self.channels.len() { 0 } else { index + 1 };
            if !self.is_blocked[index]
                && let Some(batch) = self.channels[index].0.receive()
            {
                (self.batch, self.current_channel) = (batch, Some(index));
            }
        }
        self.current_channel.is_some()
    }

    /// If the batch is fully consumed, returns it to its channel, and returns the resulting task-level watermark and
    /// signal.
    ///
    /// `fill` may add consumed tuples for the sender to drop. A channel that ends stops holding back the watermark,
    /// unless `will_resume` returns `true`: its input then continues at the job's next start.
    pub(super) fn release_batch(
        &mut self,
        requested_batch_size: usize,
        fill: impl FnOnce(&mut Vec<T>),
        will_resume: impl FnOnce() -> bool,
    ) -> Tail {
        let Some(index) = self.current_channel.take_if(|_| self.batch.items.is_empty()) else {
            return Tail::default();
        };
        let Tail { watermark, signal } = mem::take(&mut self.batch.tail);
        self.batch.progress = None;
        fill(&mut self.batch.items);
        self.channels[index].0.return_buffer(mem::take(&mut self.batch), requested_batch_size);

        let mut combined =
            Tail { watermark: watermark.and_then(|to| self.watermarks.advance(index, Some(to))), signal: None };
        if signal == Some(Signal::Barrier) {
            (self.is_blocked[index], self.is_aligning) = (true, true);
        } else if let Some(signal) = signal {
            if signal == Signal::End && !will_resume() {
                combined.watermark = self.watermarks.advance(index, None).or(combined.watermark);
            }
            let before = self.get_min_signal();
            self.channels[index].1 = Some(signal);
            combined.signal = self.get_min_signal().filter(|&now| before != Some(now));
        }
        combined
    }

    /// Returns whether every channel has delivered the barrier or has ended. If so, unblocks all channels.
    pub(super) fn take_barrier(&mut self) -> bool {
        let mut channels = self.channels.iter().zip(&self.is_blocked);
        let aligned =
            self.is_aligning && channels.all(|((_, signal), &is_blocked)| is_blocked || *signal == Some(Signal::End));
        if aligned {
            self.is_blocked.fill(false);
            self.is_aligning = false;
        }
        aligned
    }

    /// Returns the end signal that every channel has reached: `None`, then `Ending`, then `End`.
    fn get_min_signal(&self) -> Option<Signal> {
        self.channels.iter().map(|(_, signal)| *signal).min().flatten()
    }
}
