//! The queue of connections that are opening or closing. The event loop serves it for one time slice per iteration.
//!
//! A TLS handshake costs as much as a hundred requests, so serving a thousand in one iteration would delay every
//! established connection.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use mio::Token;

const MIN_TIME_SLICE: Duration = Duration::from_micros(100);
const MAX_TIME_SLICE: Duration = Duration::from_millis(2);

/// A FIFO queue that holds each token at most once. Tokens must be small, because they index a vector.
#[derive(Debug, Default)]
pub(super) struct HandshakeQueue {
    tokens: VecDeque<Token>,
    is_queued: Vec<bool>,
    /// When the last time slice ended, if it left work undone.
    preempted_at: Option<Instant>,
}

impl HandshakeQueue {
    pub(super) fn push(&mut self, token: Token) {
        if token.0 >= self.is_queued.len() {
            self.is_queued.resize(token.0 + 1, false);
        }
        if !std::mem::replace(&mut self.is_queued[token.0], true) {
            self.tokens.push_back(token);
        }
    }

    pub(super) fn pop(&mut self) -> Option<Token> {
        self.tokens.pop_front().inspect(|token| self.is_queued[token.0] = false)
    }

    pub(super) fn is_empty(&self) -> bool {
        self.tokens.is_empty()
    }

    /// Calls `step` until it returns false or the time slice ends.
    ///
    /// If the previous slice ran out of time, this one lasts as long as the time since then, within `MIN_TIME_SLICE`
    /// and `MAX_TIME_SLICE`. That keeps busy connections from starving new ones.
    pub(super) fn run_time_slice<S>(
        server: &mut S,
        get_queue: fn(&mut S) -> &mut Self,
        mut step: impl FnMut(&mut S) -> bool,
    ) {
        let delay = get_queue(server).preempted_at.take().map(|preempted_at| preempted_at.elapsed());
        let end = Instant::now() + delay.unwrap_or_default().clamp(MIN_TIME_SLICE, MAX_TIME_SLICE);
        while step(server) {
            let now = Instant::now();
            if now >= end {
                get_queue(server).preempted_at = Some(now);
                // The threads that produce replies for established connections may share this core.
                return std::thread::yield_now();
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn time_slice_is_preempted_and_each_token_is_served_once() {
        let (mut queue, mut served) = (HandshakeQueue::default(), Vec::new());
        [7, 2, 7, 5].into_iter().for_each(|number| queue.push(Token(number)));
        for expected in [&[7][..], &[7, 2], &[7, 2, 5], &[7, 2, 5]] {
            HandshakeQueue::run_time_slice(
                &mut queue,
                |queue| queue,
                |queue| {
                    std::thread::sleep(MAX_TIME_SLICE);
                    queue.pop().map(|token| served.push(token.0)).is_some()
                },
            );
            assert_eq!(served, expected);
        }
    }
}
