//! The producer side of a route: decodes request bodies into batches, and sends those to the route's spout.

use std::sync::Arc;

use crossbeam_channel::Sender;

use super::codec::{RecordCodec, decode_whole};
use super::content::Content;
use super::durable::RouteJournal;
use super::endpoint::{Endpoint, ReplyTarget, RouteProducer};
use super::options::{ItemHooks, ReplyWhen};
use super::outcome::BodyOutcome;
use super::outcome_table::Admission;
use crate::api::kit::ReplySlot;
use crate::http::{Reply, Request, RequestId, run_hook};
use crate::kit::{IdempotencyKey, RecordBatch};
use crate::sync::buffer_pool::BufferPool;

/// The maximum bytes that are reserved for a batch's records before it has any.
const RESERVED_RECORD_BYTES: usize = 64 << 10;

/// The items of consecutive requests, sent to the spout as one message.
pub(super) struct Batch<T> {
    /// The items. The requests' stored records are included only if `Options::keeps_records`, for retrying items.
    pub(super) records: RecordBatch<T>,
    /// The requests that await a reply, each with its item count.
    pub(super) requests: Vec<(ReplyTarget, usize)>,
}

/// Where the batches of a route go.
pub(super) enum Destination<T> {
    /// To the spout, which returns the empty item buffers to the pool.
    Queue(Sender<Batch<T>>, BufferPool<Vec<T>>),
    Journal(RouteJournal<T>),
}

pub(super) struct TypedProducer<T> {
    codec: Arc<RecordCodec<T>>,
    hooks: ItemHooks<T>,
    destination: Arc<Destination<T>>,
    records: RecordBatch<T>,
    requests: Vec<(ReplyTarget, usize)>,
    /// The size of the last batch, used to reserve capacity for the next.
    last_size: BatchSize,
}

#[derive(Clone, Copy, Default)]
struct BatchSize {
    item_count: usize,
    request_count: usize,
    record_bytes: usize,
}

impl<T> TypedProducer<T> {
    pub(super) fn new(codec: Arc<RecordCodec<T>>, hooks: ItemHooks<T>, destination: Arc<Destination<T>>) -> Self {
        Self {
            codec,
            hooks,
            destination,
            records: RecordBatch::default(),
            requests: Vec::new(),
            last_size: BatchSize::default(),
        }
    }

    /// Reserves capacity for a batch as large as the last, whose first body has `body_bytes`.
    fn reserve_batch(&mut self, body_bytes: usize) {
        let RecordBatch { bytes, items, spans, .. } = &mut self.records;
        if let Destination::Queue(_, pool) = &*self.destination
            && items.capacity() == 0
        {
            *items = pool.take().unwrap_or_default();
        }
        items.reserve(self.last_size.item_count.min(8192.max(body_bytes / 16)));
        self.requests.reserve(self.last_size.request_count);
        bytes.reserve(self.last_size.record_bytes.min(RESERVED_RECORD_BYTES));
        spans.reserve(if self.codec.options.keeps_records() { self.last_size.request_count } else { 0 });
    }
}

impl<T: Send + 'static> RouteProducer for TypedProducer<T> {
    fn stage(
        &mut self,
        endpoint: &Endpoint,
        request_id: RequestId,
        key: Option<IdempotencyKey>,
        content: &Content<'_>,
    ) -> Result<usize, Reply> {
        if self.requests.is_empty() {
            self.reserve_batch(content.request.body().len());
        }
        let (RecordBatch { bytes, items, .. }, options) = (&mut self.records, &endpoint.options);
        let (first_index, record_start) = (items.len(), bytes.len());
        let count = match options.keeps_records() {
            true => self.codec.decode_and_write(content, items, bytes)?,
            false => decode_whole(&self.codec.decoder, content, items)?,
        };
        // A journal deduplicates the requests itself, but does not store their responses.
        let journal_key = key.filter(|_| options.is_durable);
        let table_key = key.filter(|_| !options.is_durable || options.answers_calls);
        let admission = match (find_rejection(&self.hooks, &content.request, &items[first_index..]), &table_key) {
            (Some(reply), _) => Admission::Reply(reply),
            // A request with no items gets its reply immediately.
            _ if count == 0 => Admission::Reply(endpoint.policy.build_success_reply()),
            (None, Some(key)) => endpoint.outcomes.lock().admit(key, count, request_id),
            (None, None) => Admission::All,
        };
        match admission {
            Admission::All => {}
            Admission::Only(indexes) => {
                let mut decoded = Vec::from_iter(items.drain(first_index..).map(Some));
                items.extend(indexes.into_iter().filter_map(|index| decoded.get_mut(index)?.take()));
            }
            Admission::Deferred | Admission::Reply(_) => {
                items.truncate(first_index);
                bytes.truncate(record_start);
                return if let Admission::Reply(reply) = admission { Err(reply) } else { Ok(first_index) };
            }
        }
        let decoded_bytes = content.request.raw_head().len() + content.meter.get_used_bytes();
        let (count, weight_bytes) = (items.len() - first_index, decoded_bytes.max(bytes.len() - record_start));
        endpoint.limiter.charge(count, weight_bytes);
        self.records.weight_bytes += weight_bytes;
        let slot = self.hooks.set_slot.as_ref().zip(self.records.items.last_mut()).map(|(set_slot, item)| {
            let slot = ReplySlot::create();
            set_slot(item, Arc::clone(&slot));
            slot
        });
        let target = ReplyTarget { request_id: Some(request_id), key_id: table_key.map(|key| key.id), slot };
        self.requests.push((target, count));
        if options.keeps_records() {
            self.records.end_record(journal_key);
        }
        Ok(self.records.items.len())
    }

    fn submit(&mut self, endpoint: &Arc<Endpoint>) {
        if self.requests.is_empty() {
            return;
        }
        let (records, requests) = (std::mem::take(&mut self.records), &mut self.requests);
        let (item_count, request_count) = (records.items.len(), requests.len());
        self.last_size = BatchSize { item_count, request_count, record_bytes: records.bytes.len() };
        let is_admitted = endpoint.limiter.run_if_open(|| match &*self.destination {
            Destination::Journal(journal) => journal.append_requests(records, std::mem::take(requests), endpoint),
            Destination::Queue(sender, _) => {
                let is_queued = endpoint.options.reply_when == ReplyWhen::Queued;
                let requests = if is_queued { Vec::new() } else { std::mem::take(requests) };
                endpoint.counts.admitted.add(item_count as u64);
                // The spout closes the limiter before it drops the receiver.
                let _ = sender.send(Batch { records, requests });
            }
        });
        for (target, item_count) in requests.drain(..) {
            match is_admitted {
                true => endpoint.complete_request(target, BodyOutcome::new(item_count)),
                false => endpoint.cancel_request(&target, Reply::stopping()),
            }
        }
        if !endpoint.options.is_durable {
            endpoint.spout.wake_by_ref();
        }
    }
}

/// Returns the reply that rejects a body with these `items`, if one of the `hooks` does not accept them.
#[inline]
fn find_rejection<T>(hooks: &ItemHooks<T>, request: &Request<'_>, items: &[T]) -> Option<Reply> {
    if hooks.set_slot.is_some() && items.len() > 1 {
        let advice = "this route replies to one item, so send each in a request of its own";
        return Some(Reply::text(400, format!("the body has {} items; {advice}", items.len())));
    }
    let validate = hooks.validate.as_ref()?;
    let find_denied = || (1..).zip(items).find_map(|(number, item)| Some((number, validate(request, item).err()?)));
    match run_hook("the `validate` function", find_denied) {
        Some(None) => None,
        Some(Some((_, denied))) if items.len() == 1 => Some(denied.into()),
        Some(Some((number, denied))) => {
            Some(denied.add_context(format_args!("item {number} of {}", items.len())).into())
        }
        None => Some(Reply::text(500, "the `validate` function failed")),
    }
}
