//! A route: one path of a listener, and the spout that its items come from.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;
use serde_json::Value;

use super::admission_limiter::AdmissionLimiter;
use super::codec::RecordCodec;
use super::consumer::RouteConsumer;
use super::dead_letters::StoredRequestDecoder;
use super::durable::{RouteJournal, RouteSource};
use super::endpoint::Endpoint;
use super::journaled_calls::JournaledCalls;
use super::lease::Lease;
use super::options::{Decoder, ItemHooks, Options, ReplyWhen};
use super::outcome::ReplyPolicy;
use super::outcome_table::OutcomeTable;
use super::producer::{Destination, TypedProducer};
use super::stats::ItemCounts;
use crate::http::{Auth, Denied, Request};
use crate::kit::Journaled;
use crate::storage::Snapshot;
use crate::sync::buffer_pool::BufferPool;
use crate::{Context, Emitter, Failure, Needs, Next, Outcome, Spout, Tracking};

/// The most empty item buffers that a route keeps for reuse.
const MAX_POOLED_BUFFERS: usize = 8;

/// One path of an [`HttpListener`](super::HttpListener), as a [`Spout`].
#[must_use = "a route takes requests only as a spout of a started job"]
pub struct Route<T: 'static> {
    pub(super) decoder: Decoder<T>,
    pub(super) hooks: ItemHooks<T>,
    pub(super) options: Options,
    limiter: Arc<AdmissionLimiter>,
    counts: ItemCounts,
    /// Tuples that have become dead letters, and whose acks are still to come.
    dead_letter_count: u64,
    is_started: bool,
    /// Set by `open`: a [`Journaled`], a [`JournaledCalls`] or a [`RouteConsumer`]. Dropped before the lease, so that
    /// its replies go out.
    spout: Option<Box<dyn Spout<Item = T>>>,
    /// The route's lease on the listener's port. `None` after `close`.
    pub(super) lease: Option<Lease>,
}

impl<T> std::fmt::Debug for Route<T> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Route").field(&self.options.path).finish()
    }
}

impl<T: Send + 'static> Route<T> {
    pub(super) fn new(lease: Option<Lease>, options: Options, decoder: Decoder<T>) -> Self {
        let (hooks, limiter, counts) =
            (ItemHooks { validate: None, set_slot: None }, Arc::default(), Default::default());
        Self { decoder, hooks, options, limiter, counts, dead_letter_count: 0, is_started: false, spout: None, lease }
    }

    fn get_spout(&mut self) -> Outcome<&mut dyn Spout<Item = T>> {
        Ok(self.spout.as_deref_mut().ok_or("listener: this route has not been opened")?)
    }

    /// When a request gets its reply. Default: [`ReplyWhen::Processed`].
    pub fn reply_when(mut self, when: ReplyWhen) -> Self {
        self.options.reply_when = when;
        self
    }

    /// Takes a top-level JSON array as one item. By default it is a batch, and each element is an item.
    pub fn keep_arrays(mut self) -> Self {
        self.options.keep_arrays = true;
        self
    }

    /// Admits the lines of a body while it arrives, so that a request can be endless. Default: a body is admitted
    /// whole. Only for [`json`](super::HttpListener::json) and [`lines`](super::HttpListener::lines) routes.
    ///
    /// Each line is one item, of at most [`Limits::body_bytes`](super::Limits::body_bytes). The one response has the
    /// number of accepted lines and, after an error, the line at which the stream stopped. See `docs/service.md`.
    pub fn streaming(mut self) -> Self {
        (self.options.is_streaming, self.options.keep_arrays) = (true, true);
        self
    }

    /// Adds an authorization rule for this route, in addition to the listener's. Default: none.
    pub fn auth(mut self, auth: Auth) -> Self {
        self.options.auth = self.options.auth.and(auth);
        self
    }

    /// Sets the number of admitted items that may wait for the job before backpressure applies. Default: 8,192.
    ///
    /// A body is admitted whole, so the last one can exceed the limit.
    pub fn capacity(mut self, items: usize) -> Self {
        self.options.capacity = items.max(1);
        self
    }

    /// Adds a check of each decoded item. If it fails for any item, the request gets that [`Denied`] and none of its
    /// items is admitted. Default: none.
    ///
    /// `validate` sees the whole request, with its principal. It runs on a thread that serves other clients, so it must
    /// not block, and a panic gives 500. It does not run for a retry, a replay or a redelivery.
    ///
    /// ```
    /// use spoutline::net::Denied;
    ///
    /// # let listener = spoutline::listener::HttpListener::bind(0)?;
    /// let route = listener.json::<f64>("/prices").validate(|_request, price| {
    ///     if *price > 0.0 { Ok(()) } else { Err(Denied::bad_request("a price must be positive")) }
    /// });
    /// # Ok::<(), spoutline::Error>(())
    /// ```
    pub fn validate(
        mut self,
        validate: impl Fn(&Request<'_>, &T) -> Result<(), Denied> + Send + Sync + 'static,
    ) -> Self {
        let earlier = self.hooks.validate.take();
        self.hooks.validate = Some(Arc::new(move |request, item| {
            earlier.iter().try_for_each(|earlier| earlier(request, item))?;
            validate(request, item)
        }));
        self
    }

    /// Lists headers and query parameters that the journal stores. Default: only those that the decoder reads by name.
    ///
    /// In a job with a state directory, the items of [`with_request`](Self::with_request) have only these fields, and
    /// so does a decoder that iterates over them. Names match ignoring case and punctuation. The list may be empty.
    ///
    /// ```
    /// # let listener = spoutline::listener::HttpListener::bind(0)?;
    /// let route = listener.lines("/logs").with_request().journal_fields(&["X-Tenant", "page_token"]);
    /// # Ok::<(), spoutline::Error>(())
    /// ```
    pub fn journal_fields(mut self, names: &[&str]) -> Self {
        self.options.fields.has_list = true;
        names.iter().for_each(|name| self.options.fields.keep(name));
        self
    }

    /// Keeps a header or query parameter out of the journal, even if the decoder asks for it. Default: none.
    ///
    /// In a job with a state directory, decoders and items find it absent. [`Auth`] still sees it.
    pub fn secret(mut self, name: &str) -> Self {
        self.options.fields.withhold(name);
        self
    }

    /// Undoes [`secret`](Self::secret) for `name`, and adds it to the fields that the journal stores. Where a call to
    /// [`journal_fields`](Self::journal_fields) is required, this call does not count as one.
    pub fn not_secret(mut self, name: &str) -> Self {
        self.options.fields.keep(name);
        self
    }

    /// Sets a function that returns the scope of a request, such as its sender's name. An `Idempotency-Key` matches
    /// only earlier keys in the same scope. Default: the principal's name, or else the request's credentials.
    ///
    /// Use it if a sender has no principal, and its credentials can change between a request and its retry.
    /// `get_scope` runs after [`Auth`], and must not block. Only a hash of its result is stored.
    pub fn idempotency_scope(mut self, get_scope: impl Fn(&Request<'_>) -> String + Send + Sync + 'static) -> Self {
        self.options.idempotency_scope = Some(Arc::new(get_scope));
        self
    }
}

impl<T: Send + 'static> Spout for Route<T> {
    type Item = T;

    fn tracking(&self) -> Option<Tracking> {
        let limit = self.lease.as_ref().map(|lease| lease.get_settings().limits.processing_time);
        // An item whose request has been answered has no waiting client, so it needs no timeout.
        let timeout = limit.filter(|_| self.options.answers_calls || !self.options.keeps_records());
        Some(Tracking { timeout, ..Tracking::default() })
    }

    fn keeps_overdue_tuples(&self) -> bool {
        true
    }

    fn needs(&self) -> Needs {
        let active = Arc::clone(&self.options.active);
        let needs = Needs::default().every_worker().on_activation(move |now| active.store(now, Relaxed));
        self.lease.iter().fold(needs, |needs, lease| needs.port(lease.get_address()))
    }

    fn open(&mut self, cx: &mut Context) -> Outcome {
        let lease = self.lease.as_mut().ok_or("listener: this route has been closed")?;
        self.options.is_durable = cx.is_durable();
        let mut options = self.options.clone();
        options.auth = lease.get_settings().auth.and(options.auth);
        if options.is_durable && options.items_have_head {
            if !options.fields.has_list {
                return Err(format!(
                    "listener: the route {} uses `with_request` in a job with a state directory; list the headers and \
                     query parameters that its items need with `journal_fields(&[..])`, and only those are stored",
                    options.path
                )
                .into());
            }
            options.item_fields.get_or_init(|| options.fields.clone());
        }
        if options.answers_calls && options.reply_when == ReplyWhen::Queued {
            let cause = "uses `with_reply`, which replies after processing; remove `reply_when(ReplyWhen::Queued)`";
            return Err(format!("listener: the route {} {cause}", options.path).into());
        }
        if options.is_streaming && (options.answers_calls || options.webhook.is_some()) {
            let cause = "uses `streaming`, which cannot be combined with `with_reply` or a webhook";
            return Err(format!("listener: the route {} {cause}", options.path).into());
        }
        let codec = Arc::new(RecordCodec::new(Arc::clone(&self.decoder), options.clone()));
        let decoder = Arc::new(StoredRequestDecoder::new(Arc::clone(&codec)));
        let (policy, key_limit) = (ReplyPolicy::new(&options, cx.feeds_state()), cx.get_idempotency_key_limit());
        let (hooks, waker) = (self.hooks.clone(), cx.waker());
        let create_endpoint = |destination: Destination<T>| {
            let destination = Arc::new(destination);
            Arc::new(Endpoint {
                outcomes: Mutex::new(OutcomeTable::new(key_limit, policy, options.is_durable)),
                options,
                limiter: Arc::clone(&self.limiter),
                counts: self.counts.clone(),
                policy,
                replies: Arc::clone(&lease.state.server.replies),
                spout: waker,
                create_producer: Box::new(move || {
                    Box::new(TypedProducer::new(codec.clone(), hooks.clone(), destination.clone()))
                }),
            })
        };
        let endpoint;
        self.spout = Some(if self.options.is_durable {
            let (limiter, admitted_count) = (Arc::clone(&self.limiter), self.counts.admitted.clone());
            let source = RouteSource { limiter, admitted_count, replayed_count: 0, journal: None };
            // The limiter bounds the journal's queue, and makes requests wait where the journal would refuse them.
            let mut journal = Journaled::with_decoder(source, decoder).capacity(usize::MAX);
            journal.open(cx)?;
            let handle = journal.get_source().journal.clone().ok_or("the journal is not open")?;
            let (sender, receiver) = crossbeam_channel::unbounded();
            let written_calls = self.options.answers_calls.then_some(sender);
            endpoint = create_endpoint(Destination::Journal(RouteJournal { handle, written_calls }));
            match self.hooks.set_slot.clone() {
                Some(set_slot) => Box::new(JournaledCalls::new(journal, &endpoint, receiver, set_slot)),
                None => Box::new(journal),
            }
        } else {
            // The limiter bounds this channel, by items and by bytes.
            let ((sender, receiver), pool) = (crossbeam_channel::unbounded(), BufferPool::new(MAX_POOLED_BUFFERS));
            endpoint = create_endpoint(Destination::Queue(sender, pool.clone()));
            Box::new(RouteConsumer::new(Arc::clone(&endpoint), receiver, pool, decoder))
        });
        lease.open(&endpoint, cx)?;
        cx.observe(move |metrics| endpoint.counts.observe(metrics));
        Ok(())
    }

    fn next(&mut self, out: &mut Emitter<T>) -> Outcome<Next> {
        let Some(server) = self.lease.as_ref().map(|lease| &lease.state.server) else { return Ok(Next::Done) };
        if let Some(failure) = server.get_failure() {
            return Err(format!("listener: {failure}").into());
        }
        if !std::mem::replace(&mut self.is_started, true) {
            self.limiter.start(self.options.capacity);
            server.start_accepting();
        }
        self.get_spout()?.next(out)
    }

    fn drain(&mut self, out: &mut Emitter<T>) -> Outcome<Next> {
        self.limiter.close();
        self.get_spout()?.drain(out)
    }

    fn ack(&mut self, ids: Range<u64>) {
        let tuple_count = ids.end - ids.start;
        let dead_letter_count = self.dead_letter_count.min(tuple_count);
        self.dead_letter_count -= dead_letter_count;
        self.counts.processed.add(tuple_count - dead_letter_count);
        self.spout.iter_mut().for_each(|spout| spout.ack(ids.clone()));
    }

    fn fail(&mut self, id: u64, failure: Failure) -> Result<(), Failure> {
        self.counts.failed.add(1);
        let Some(spout) = &mut self.spout else { return Err(failure) };
        spout.fail(id, failure)
    }

    fn reject(&mut self, id: u64, failure: Failure) -> Result<(), Failure> {
        let Some(spout) = &mut self.spout else { return Err(failure) };
        spout.reject(id, failure)
    }

    fn on_timeout(&mut self, id: u64) {
        self.spout.iter_mut().for_each(|spout| spout.on_timeout(id));
    }

    fn on_final_failure(&mut self, id: u64, failure: &Failure) {
        self.spout.iter_mut().for_each(|spout| spout.on_final_failure(id, failure));
    }

    fn reload(&mut self, id: u64) -> Outcome<Option<T>> {
        self.get_spout()?.reload(id)
    }

    fn describe(&mut self, id: u64, failure: &Failure) -> Option<Value> {
        let data = self.spout.as_mut()?.describe(id, failure)?;
        self.dead_letter_count += 1;
        self.counts.failed.add(1);
        Some(data)
    }

    fn decode(&mut self, data: &Value) -> Outcome<Vec<T>> {
        self.get_spout()?.decode(data)
    }

    fn save(&mut self, state: &mut Snapshot) -> Outcome {
        self.get_spout()?.save(state)
    }

    fn save_unfinished(&mut self, ids: &[u64], state: &mut Snapshot) -> Outcome<bool> {
        self.get_spout()?.save_unfinished(ids, state)
    }

    fn committed(&mut self) {
        self.spout.iter_mut().for_each(|spout| spout.committed());
    }

    fn acks_after_checkpoint(&self) -> bool {
        false
    }

    fn queued(&self) -> usize {
        self.spout.as_ref().map_or(0, |spout| spout.queued())
    }

    fn close(&mut self, cx: &Context) -> Outcome {
        self.limiter.close();
        let result = self.spout.as_mut().map_or(Ok(()), |spout| spout.close(cx));
        if let Some(mut lease) = self.lease.take() {
            lease.deadline = cx.deadline();
        }
        result
    }
}
