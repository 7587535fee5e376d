//! The upstream watermark that an input task follows, held back until the tuples before it have been delivered.
//!
//! A watermark follows the first attempt at a tuple through the channels, so it can overtake a retry. To prevent that,
//! it is held until each *origin* (an upstream spout task or window task) has no earlier batch in flight.

use std::sync::Arc;
use std::time::Instant;

use super::time::{INITIAL_WATERMARK, clamp_watermark};
use crate::progress::Origin;
use crate::{Context, Watermark};

pub(super) struct UpstreamWatermark {
    /// Each origin, with the sequence number below which all its batches must be delivered before `held` is released.
    origins: Vec<(Arc<Origin>, u64)>,
    latest: Watermark,
    held: Watermark,
    released: Watermark,
}

impl UpstreamWatermark {
    pub(super) fn new() -> Self {
        Self { origins: Vec::new(), latest: INITIAL_WATERMARK, held: INITIAL_WATERMARK, released: INITIAL_WATERMARK }
    }

    /// Makes each watermark wait for the batches that the task's origins have sent by the time that it arrives.
    pub(super) fn subscribe_to_origins(&mut self, cx: &Context) {
        for origin in &cx.input_origins {
            origin.subscribe(cx.waker());
            self.origins.push((origin.clone(), 0));
        }
    }

    pub(super) fn set_latest(&mut self, watermark: Watermark) {
        self.latest = Watermark { at: clamp_watermark(watermark.at), ..watermark };
    }

    /// Returns the latest watermark for which all tuples that were sent before it have been delivered.
    pub(super) fn poll_released(&mut self, now: Instant) -> Watermark {
        while self.released != self.latest {
            if self.held == self.released {
                self.held = self.latest;
                self.origins.iter_mut().for_each(|(origin, sequence)| *sequence = origin.get_issued_count());
            }
            if self.origins.iter().any(|(origin, sequence)| origin.get_delivered_prefix(now).next_sequence < *sequence)
            {
                break;
            }
            self.released = self.held;
        }
        self.released
    }
}
