//! The settings of one route.

use std::sync::atomic::AtomicBool;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use super::content::Content;
use super::fields::FieldRules;
use crate::api::kit::ReplySlot;
use crate::http::{Auth, Denied, Reply, Request, Response, Webhook, list_path_parameters, normalize_path};

/// When a request gets its reply. A job with a state directory ignores this, and sends 200 once the request is on disk,
/// except on a [`with_reply`](super::Route::with_reply) route.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum ReplyWhen {
    /// 200, once the job has processed every item of the request. The default.
    #[default]
    Processed,
    /// 202, as soon as its items are admitted. The job retries those that fail. A drain loses none of them, but a crash
    /// or an abort can.
    Queued,
}

/// The argument of [`Route::idempotency_scope`](super::Route::idempotency_scope).
pub(super) type ScopeFunction = Arc<dyn Fn(&Request<'_>) -> String + Send + Sync>;

/// Appends a body's items. On an error, what it appended is dropped.
pub(super) type Decoder<T> = Arc<dyn Fn(&Content<'_>, &mut Vec<T>) -> Result<(), Reply> + Send + Sync>;

/// The argument of [`Route::validate`](super::Route::validate).
pub(super) type Validator<T> = Arc<dyn Fn(&Request<'_>, &T) -> Result<(), Denied> + Send + Sync>;

/// Gives the call in an item its reply slot.
pub(super) type SlotSetter<T> = Arc<dyn Fn(&mut T, Arc<ReplySlot<Response>>) + Send + Sync>;

/// The functions that apply to the items of a new request, and not to those of a replay or a redelivery.
pub(super) struct ItemHooks<T> {
    pub(super) validate: Option<Validator<T>>,
    /// Set if the route was made by `with_reply`.
    pub(super) set_slot: Option<SlotSetter<T>>,
}

impl<T> Clone for ItemHooks<T> {
    fn clone(&self) -> Self {
        Self { validate: self.validate.clone(), set_slot: self.set_slot.clone() }
    }
}

#[derive(Clone, Default)]
pub(super) struct Options {
    pub(super) path: String,
    /// The normalized `path`, if it has parameters.
    pub(super) path_pattern: Option<Arc<str>>,
    pub(super) auth: Auth,
    pub(super) reply_when: ReplyWhen,
    /// Whether records go to a journal. If not, they stay in memory and no field rule applies. Set by `open`.
    pub(super) is_durable: bool,
    pub(super) keep_arrays: bool,
    /// Whether a body is admitted in pieces of whole lines, while it arrives.
    pub(super) is_streaming: bool,
    /// Whether the decoder is user code, which can read any part of the head. Built-in ones read only `Content-Type`.
    pub(super) decoder_reads_head: bool,
    /// Whether the route was made by `with_request`.
    pub(super) items_have_head: bool,
    /// Whether the route was made by `with_principal`.
    pub(super) items_have_principal: bool,
    /// Whether the route was made by `with_reply`.
    pub(super) answers_calls: bool,
    pub(super) webhook: Option<Webhook>,
    /// Overrides `Limits::admission_time`.
    pub(super) admission_time: Option<Duration>,
    pub(super) fields: FieldRules,
    /// Set to `fields` when the route opens with a journal. It selects the head that `with_request` gives to items.
    pub(super) item_fields: Arc<OnceLock<FieldRules>>,
    /// For a built-in format with several items in a body: converts each item to a body that has only that item.
    pub(super) splitter: Option<Decoder<String>>,
    pub(super) idempotency_scope: Option<ScopeFunction>,
    pub(super) capacity: usize,
    /// Whether the route accepts requests. False while the topology is deactivated on a cluster.
    pub(super) active: Arc<AtomicBool>,
}

impl Options {
    pub(super) fn new(path: &str) -> Self {
        let path_pattern = list_path_parameters(path).next().map(|_| normalize_path(path).into());
        Self { path: path.into(), path_pattern, capacity: 8192, active: Arc::new(true.into()), ..Self::default() }
    }

    /// Whether the job retries failed items from their stored records, because their sender will not resend them.
    pub(super) fn keeps_records(&self) -> bool {
        self.is_durable || self.reply_when == ReplyWhen::Queued
    }
}
