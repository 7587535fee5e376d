//! Converts requests to admitted items: authorizes, waits for capacity, decompresses, decodes and submits.
//!
//! It runs on a worker, or on the event loop in inline mode, and never blocks. A request whose route is full is queued
//! undecoded, and retried when the spout has freed capacity.

use std::collections::VecDeque;
use std::sync::Arc;
use std::task::Waker;
use std::time::{Duration, Instant};

use bytes::Bytes;
use xxhash_rust::xxh3::xxh3_64;

use super::admission_limiter::AdmissionDecision;
use super::compression::decompress;
use super::content::Content;
use super::endpoint::{Endpoint, RouteProducer};
use super::idempotency_key::{authorize_with_key, derive_delivery_key};
use super::limits::Limits;
use super::memory::{MemoryMeter, Shortage};
use super::state::ListenerState;
use crate::http::{Reply, Request, RequestId, RequestInfo};
use crate::kit::IdempotencyKey;

/// A batch with this many items is submitted to the spout without waiting for the next flush.
const MAX_BATCH_ITEMS: usize = 4096;
/// A batch that took this long to decode is also submitted at once, while its items are still in the CPU cache. Decoded
/// items can be much larger than their text, so decode time stands in for their size.
const MAX_BATCH_DECODE_TIME: Duration = Duration::from_micros(200);
/// Decoding a smaller body is not timed, because reading the clock would cost too much in comparison.
const MIN_TIMED_BODY_BYTES: usize = 256;

/// What the event loop has determined about a complete, valid request for a known route.
#[derive(Clone, Copy, Debug)]
pub(super) struct RoutedRequest {
    pub(super) request_id: RequestId,
    pub(super) route: usize,
    pub(super) has_content_headers: bool,
    pub(super) has_idempotency_key: bool,
}

/// A request that waits for capacity in its route.
struct WaitingRequest {
    routed: RoutedRequest,
    key: Option<IdempotencyKey>,
    request: RequestInfo,
    body: Bytes,
    deadline: Instant,
}

/// The state of one route in one processor.
struct RouteQueue {
    endpoint: Arc<Endpoint>,
    producer: Box<dyn RouteProducer>,
    waiting: VecDeque<WaitingRequest>,
    /// The time spent decoding the producer's current batch.
    decode_time: Duration,
    /// Set if the first request in `waiting` could not be decoded for lack of memory.
    shortage: Option<Shortage>,
}

/// Processes the requests of one thread. It pushes replies; the caller must notify the event loop.
pub(super) struct RequestProcessor {
    context: ProcessorContext,
    route_queues: Vec<RouteQueue>,
}

struct ProcessorContext {
    state: Arc<ListenerState>,
    limits: Limits,
    /// Makes the thread call [`RequestProcessor::flush`].
    waker: Waker,
}

impl RequestProcessor {
    pub(super) fn new(state: Arc<ListenerState>, limits: Limits, waker: Waker) -> Self {
        Self { context: ProcessorContext { state, limits, waker }, route_queues: Vec::new() }
    }

    /// Authorizes `request`, and decodes it or queues it until its route has capacity. `large_body` is its body, if
    /// that can be retained without a copy.
    pub(super) fn process(
        &mut self,
        routed: RoutedRequest,
        request: Request<'_>,
        large_body: Option<&Bytes>,
        now: Instant,
    ) {
        if routed.route >= self.route_queues.len() {
            let new_endpoints = self.context.state.list_endpoints().split_off(self.route_queues.len());
            self.route_queues.extend(new_endpoints.into_iter().map(RouteQueue::new));
        }
        let queue = &mut self.route_queues[routed.route];
        let options = &queue.endpoint.options;
        let path_pattern = options.path_pattern.clone();
        let request = request.with_path_pattern(path_pattern.as_ref());
        let authorized = match routed.has_idempotency_key && options.webhook.is_none() {
            true => authorize_with_key(options, &request),
            false => options.auth.check(&request).map(|principal| (principal, None)).map_err(Reply::from),
        };
        let (principal, key) = match authorized {
            Ok(authorized) => authorized,
            Err(reply) => return queue.endpoint.replies.push(routed.request_id, reply),
        };
        let request = request.with_principal(principal.as_ref());
        // A request never overtakes a waiting one, which would reorder a connection's items.
        if !queue.waiting.is_empty() || !queue.try_admit(routed, request, key, &self.context) {
            let body = large_body.cloned().unwrap_or_else(|| Bytes::copy_from_slice(request.body()));
            let deadline = now + queue.endpoint.options.admission_time.unwrap_or(self.context.limits.admission_time);
            queue.waiting.push_back(WaitingRequest { routed, key, request: request.to_info(), body, deadline });
        }
    }

    /// Retries the waiting requests, and submits all decoded items.
    pub(super) fn flush(&mut self, now: Instant) {
        for queue in &mut self.route_queues {
            while let Some(waiting) = queue.waiting.pop_front() {
                let request = waiting.request.view().with_body(&waiting.body);
                if !queue.try_admit(waiting.routed, request, waiting.key, &self.context) {
                    if now < waiting.deadline {
                        queue.waiting.push_front(waiting);
                        break;
                    }
                    queue.endpoint.replies.push(waiting.routed.request_id, Reply::overloaded());
                }
                queue.shortage = None;
            }
            queue.submit();
        }
    }

    /// Returns when [`flush`](Self::flush) must be called even without a wake-up.
    pub(super) fn get_deadline(&self) -> Option<Instant> {
        self.route_queues.iter().filter_map(|queue| queue.waiting.front()).map(|waiting| waiting.deadline).min()
    }
}

impl RouteQueue {
    fn new(endpoint: Arc<Endpoint>) -> Self {
        let producer = (endpoint.create_producer)();
        Self { endpoint, producer, waiting: VecDeque::new(), decode_time: Duration::ZERO, shortage: None }
    }

    /// Decodes a request, or pushes its error reply. Returns false if it must wait for capacity in the route, or for
    /// memory that other requests hold.
    fn try_admit(
        &mut self,
        routed: RoutedRequest,
        request: Request<'_>,
        key: Option<IdempotencyKey>,
        ProcessorContext { state, limits, waker }: &ProcessorContext,
    ) -> bool {
        let result = loop {
            match self.endpoint.limiter.poll_admission(waker) {
                AdmissionDecision::Closed => break Err(Reply::stopping()),
                AdmissionDecision::Admit if self.shortage.is_none_or(|it| state.memory.poll_retry(it, waker)) => {}
                AdmissionDecision::Admit | AdmissionDecision::Wait => return false,
            }
            let sent_bytes = request.body().len();
            let meter = MemoryMeter::new(&state.memory, limits.buffered_bytes, sent_bytes, self.shortage.is_some());
            let started_at = (sent_bytes >= MIN_TIMED_BODY_BYTES).then(Instant::now);
            let result = self.stage(routed, request, key, limits, &meter);
            self.decode_time += started_at.map_or(Duration::ZERO, |started_at| started_at.elapsed());
            self.shortage = meter.get_shortage().filter(|_| result.is_err());
            if self.shortage.is_none() {
                break result.inspect(|_| meter.commit(routed.request_id.serial));
            }
        };
        match result {
            Ok(item_count) if item_count < MAX_BATCH_ITEMS && self.decode_time < MAX_BATCH_DECODE_TIME => {}
            Ok(_) => self.submit(),
            Err(reply) => self.endpoint.replies.push(routed.request_id, reply),
        }
        true
    }

    fn submit(&mut self) {
        self.producer.submit(&self.endpoint);
        self.decode_time = Duration::ZERO;
    }

    fn stage(
        &mut self,
        RoutedRequest { request_id, has_content_headers, .. }: RoutedRequest,
        request: Request<'_>,
        key: Option<IdempotencyKey>,
        limits: &Limits,
        meter: &MemoryMeter<'_>,
    ) -> Result<usize, Reply> {
        let body = if has_content_headers { decompress(&request, limits, meter)? } else { request.body().into() };
        let (request, keep_arrays) = (request.with_body(&body), self.endpoint.options.keep_arrays);
        let content = Content { request, has_content_headers, keep_arrays, max_items: limits.body_items, meter };
        let key = match &self.endpoint.options.webhook {
            // `body` is decompressed, so a retry may use another `Content-Encoding`.
            None => key.map(|key| IdempotencyKey { body_hash: xxh3_64(&body), ..key }),
            Some(webhook) => match webhook.get_challenge_response(&request) {
                Some(response) => return Err(response.into()),
                None => derive_delivery_key(&self.endpoint.options, webhook, &request)?,
            },
        };
        self.producer.stage(&self.endpoint, request_id, key, &content)
    }
}
