//! Inserts the fences of queries into a spout's output, behind the items that the spout accepted before each query.

use std::sync::Arc;

use crate::Context;
use crate::progress::{FenceRequest, Origin};

struct PendingFence {
    request: FenceRequest,
    /// An upper bound on the id of the first tuple that was accepted after the request.
    end_id: u64,
}

pub(super) struct SpoutFences {
    origin: Arc<Origin>,
    pending: Vec<PendingFence>,
}

impl SpoutFences {
    /// Returns `None` unless a queryable stage is downstream.
    pub(super) fn new(cx: &Context) -> Option<Self> {
        let origin = cx.origin.clone().filter(|_| cx.downstream.query_scopes != 0)?;
        origin.set_has_backlog(true);
        Some(Self { origin, pending: Vec::new() })
    }

    /// Takes the new requests. It must precede the call of `Spout::queued` whose result is passed to `update`.
    pub(super) fn take_requests(&mut self) {
        let requests = self.origin.take_fence_requests().into_iter();
        self.pending.extend(requests.map(|request| PendingFence { request, end_id: u64::MAX }));
    }

    /// Inserts the fences whose items have been emitted. `next_id` is the id of the spout's next tuple, and
    /// `queued_count` is `None` while the spout cannot count its queued items.
    pub(super) fn update(&mut self, next_id: u64, queued_count: Option<usize>) {
        let end_id = queued_count.map_or(u64::MAX, |count| next_id.saturating_add(count as u64));
        self.pending.iter_mut().for_each(|fence| fence.end_id = fence.end_id.min(end_id));
        let ready = self.pending.extract_if(.., |fence| fence.end_id <= next_id);
        ready.for_each(|fence| self.origin.insert_fence(fence.request));
    }

    /// Inserts all fences, and lets later ones bypass this task until [`resume`](Self::resume). Call it if the spout
    /// has nothing queued and the task may get no further turn: before a blocking call, and at the end of input.
    pub(super) fn suspend(&mut self) {
        self.origin.set_has_backlog(false);
        self.take_requests();
        self.update(0, Some(0));
    }

    pub(super) fn resume(&self) {
        self.origin.set_has_backlog(true);
    }
}
