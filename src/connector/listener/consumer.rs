//! The spout of a route without a journal: emits the admitted batches, and converts their acks to replies.

use std::ops::Range;
use std::sync::Arc;

use crossbeam_channel::Receiver;
use serde_json::Value;

use super::endpoint::Endpoint;
use super::pending_requests::PendingRequests;
use super::producer::Batch;
use crate::http::Reply;
use crate::journal::PendingRecords;
use crate::kit::RecordDecoder;
use crate::sync::buffer_pool::BufferPool;
use crate::{Context, Emitter, Failure, Next, Outcome, Spout};

/// The maximum size of an item buffer that is reused.
const MAX_POOLED_BUFFER_BYTES: usize = 1 << 20;

pub(super) struct RouteConsumer<T> {
    endpoint: Arc<Endpoint>,
    receiver: Receiver<Batch<T>>,
    /// Receives the emptied item buffers for reuse. Each large allocation would make glibc consolidate its fast bins.
    pool: BufferPool<Vec<T>>,
    requests: PendingRequests,
    records: PendingRecords<T>,
    /// The number of the next record in `records`.
    next_record_number: u64,
    emitted_count: u64,
}

impl<T: 'static> RouteConsumer<T> {
    pub(super) fn new(
        endpoint: Arc<Endpoint>,
        receiver: Receiver<Batch<T>>,
        pool: BufferPool<Vec<T>>,
        decoder: Arc<dyn RecordDecoder<T>>,
    ) -> Self {
        let (requests, records) = (PendingRequests::new(Arc::clone(&endpoint)), PendingRecords::new(decoder));
        Self { endpoint, receiver, pool, requests, records, next_record_number: 0, emitted_count: 0 }
    }

    /// Emits while `out` has room. A drain ignores the byte limit of `records`, because a stage may hold its acks until
    /// the end of the input.
    fn emit(&mut self, out: &mut Emitter<T>, is_draining: bool) -> Next {
        if self.endpoint.options.keeps_records() {
            out.enable_reload();
        }
        while out.room() > 0
            && (is_draining || !self.records.is_full())
            && let Ok(batch) = self.receiver.try_recv()
        {
            self.emit_batch(batch, out);
        }
        match (self.receiver.is_empty(), is_draining) {
            (true, true) => Next::Done,
            (false, _) if is_draining || !self.records.is_full() => Next::More,
            _ => Next::Idle,
        }
    }

    fn emit_batch(&mut self, Batch { records, requests }: Batch<T>, out: &mut Emitter<T>) {
        let (item_count, record_count, weight_bytes) = (records.items.len(), records.spans.len(), records.weight_bytes);
        let (mut items, records) = records.into_parts(self.next_record_number);
        let ids = out.emit_all(items.drain(..));
        let mut first_id = ids.start;
        for (target, item_count) in requests {
            self.requests.insert(first_id..first_id + item_count as u64, target);
            first_id += item_count as u64;
        }
        self.emitted_count = ids.end;
        self.next_record_number += record_count as u64;
        self.records.insert(ids, records);
        self.endpoint.limiter.release(item_count, weight_bytes);
        if items.capacity().saturating_mul(size_of::<T>()) <= MAX_POOLED_BUFFER_BYTES {
            self.pool.recycle(items);
        }
    }
}

impl<T> RouteConsumer<T> {
    /// Stops admitting requests, and replies to all that are still pending. A complete drain leaves none pending.
    fn cancel_requests(&mut self) {
        let endpoint = &self.endpoint;
        endpoint.limiter.close();
        for batch in self.receiver.try_iter() {
            endpoint.counts.failed.add(batch.records.items.len() as u64);
            batch.requests.iter().for_each(|(target, _)| endpoint.cancel_request(target, Reply::stopping()));
        }
        self.requests.cancel_all();
    }
}

impl<T: Send + 'static> Spout for RouteConsumer<T> {
    type Item = T;

    fn next(&mut self, out: &mut Emitter<T>) -> Outcome<Next> {
        Ok(self.emit(out, false))
    }

    fn drain(&mut self, out: &mut Emitter<T>) -> Outcome<Next> {
        Ok(self.emit(out, true))
    }

    fn ack(&mut self, ids: Range<u64>) {
        self.records.settle(ids.clone());
        self.requests.settle(ids);
    }

    fn fail(&mut self, id: u64, failure: Failure) -> Result<(), Failure> {
        self.records.settle(id..id + 1);
        self.requests.fail(id, &failure);
        // After a 202 the client can no longer be told of the failure.
        if self.endpoint.options.keeps_records() { Err(failure) } else { Ok(()) }
    }

    fn reject(&mut self, id: u64, failure: Failure) -> Result<(), Failure> {
        if !self.requests.reject(id) {
            return Err(failure);
        }
        self.endpoint.counts.failed.add(1);
        self.records.settle(id..id + 1);
        Ok(())
    }

    fn on_timeout(&mut self, id: u64) {
        self.requests.send_timeout_reply(id);
    }

    fn on_final_failure(&mut self, id: u64, failure: &Failure) {
        self.requests.record_final_failure(id, failure);
    }

    fn reload(&mut self, id: u64) -> Outcome<Option<T>> {
        Ok(self.records.reload(id))
    }

    fn describe(&mut self, id: u64, failure: &Failure) -> Option<Value> {
        self.records.describe(id, failure)
    }

    fn decode(&mut self, data: &Value) -> Outcome<Vec<T>> {
        self.records.decoder.decode_dead_letter(data)
    }

    /// Items that were admitted and not emitted. The count stays correct after [`close`](Self::close).
    fn queued(&self) -> usize {
        self.endpoint.counts.admitted.get().saturating_sub(self.emitted_count) as usize
    }

    fn close(&mut self, _: &Context) -> Outcome {
        self.cancel_requests();
        Ok(())
    }
}

/// Replies to pending requests even if the task panicked, in which case it is dropped without being closed.
impl<T> Drop for RouteConsumer<T> {
    fn drop(&mut self) {
        self.cancel_requests();
    }
}
