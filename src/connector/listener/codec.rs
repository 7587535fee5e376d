//! Converts between the requests of one route, their stored records, and items.
//!
//! A record holds only the parts of a request that its items depend on, so it decodes to the same items again.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::content::Content;
use super::fields::FieldRules;
use super::memory::MemoryMeter;
use super::options::{Decoder, Options};
use super::record::{self, Record};
use crate::http::{Access, AccessLog, Reply, run_hook};

pub(super) struct RecordCodec<T> {
    pub(super) decoder: Decoder<T>,
    pub(super) options: Options,
    has_logged_error: AtomicBool,
}

impl<T> RecordCodec<T> {
    pub(super) fn new(decoder: Decoder<T>, options: Options) -> Self {
        Self { decoder, options, has_logged_error: false.into() }
    }

    /// Appends the decoded items to `items` and the record to `bytes`, or on an error neither. Returns the item count.
    #[inline]
    pub(super) fn decode_and_write(
        &self,
        content: &Content<'_>,
        items: &mut Vec<T>,
        bytes: &mut Vec<u8>,
    ) -> Result<usize, Reply> {
        let Options { decoder_reads_head, items_have_head, items_have_principal, fields, .. } = &self.options;
        if !decoder_reads_head && !items_have_head {
            let written = |_: &usize| record::write_body(bytes, content, *items_have_principal);
            return decode_whole(&self.decoder, content, items).inspect(written);
        } else if !self.options.is_durable && *items_have_head {
            let written = |_: &usize| record::write_request(bytes, &content.request, true, true);
            return decode_whole(&self.decoder, content, items).inspect(written);
        } else if !self.options.is_durable {
            return self.decode_logging_reads(&FieldRules::default(), content, items, bytes);
        }
        let Some((head, withheld)) = fields.remove_withheld(&content.request) else {
            return self.decode_logging_reads(fields, content, items, bytes);
        };
        let content = Content { request: content.request.with_head(&head), ..*content };
        self.decode_logging_reads(fields, &content, items, bytes).map_err(|reply| match reply.status() {
            400 if !withheld.is_empty() => {
                let advice = format!("the decoder was not shown {withheld:?}, which `Route::secret` withholds");
                Reply::text(400, format!("{} ({advice})", reply.message()))
            }
            _ => reply,
        })
    }

    fn decode_logging_reads(
        &self,
        fields: &FieldRules,
        content: &Content<'_>,
        items: &mut Vec<T>,
        bytes: &mut Vec<u8>,
    ) -> Result<usize, Reply> {
        let (request, access_log, kept_count) = (content.request, AccessLog::default(), items.len());
        let used_bytes = content.meter.get_used_bytes();
        let logged = Content { request: request.with_access_log(Some(&access_log)), ..*content };
        let mut result = decode_whole(&self.decoder, &logged, items);
        let accesses = access_log.into_inner();
        let head = fields.select(&request, &accesses);
        let mut stored = request.with_head(&head);
        let mut has_peer = self.options.items_have_head || accesses.contains(&Access::Peer);
        let has_principal = self.options.items_have_head
            || accesses.iter().any(|access| matches!(access, Access::Principal | Access::All("to_info")));
        // A decoder that iterates over the headers or query parameters does not reveal which of them it needs.
        if let Some(Access::All(method)) = accesses.iter().find(|access| matches!(access, Access::All(_))) {
            has_peer = true;
            if self.options.is_durable && !content.meter.has_failed() {
                items.truncate(kept_count);
                content.meter.rewind(used_bytes);
                if !fields.has_list {
                    return Err(self.refuse_iteration(method));
                }
                result = decode_whole(&self.decoder, &Content { request: stored, ..*content }, items);
            } else if !self.options.is_durable {
                stored = request;
            }
        }
        result.inspect(|_| record::write_request(bytes, &stored, has_peer, has_principal))
    }

    fn refuse_iteration(&self, method: &str) -> Reply {
        let message = format!(
            "the decoder of {} calls `Request::{method}`, which would put every credential in the journal; \
             list the headers and query parameters that it needs with `Route::journal_fields`",
            self.options.path
        );
        if !self.has_logged_error.swap(true, Relaxed) {
            log::error!("listener: {message}");
        }
        Reply::text(500, message)
    }
}

/// Decodes a stored `record` with `decoder`.
pub(super) fn decode_record<T>(decoder: &Decoder<T>, record: &Record<'_>, options: &Options) -> Result<Vec<T>, String> {
    // The record was already admitted, so the current memory limit does not apply.
    let meter = &MemoryMeter::unlimited();
    let (request, keep_arrays) =
        (record.request().with_path_pattern(options.path_pattern.as_ref()), options.keep_arrays);
    let content = Content { request, has_content_headers: true, keep_arrays, max_items: usize::MAX, meter };
    let mut items = Vec::new();
    decode_whole(decoder, &content, &mut items).map_err(|reply| reply.message())?;
    Ok(items)
}

/// Appends all of a body's items or none, and returns their count.
#[inline]
pub(super) fn decode_whole<T>(decoder: &Decoder<T>, content: &Content<'_>, items: &mut Vec<T>) -> Result<usize, Reply> {
    let old_len = items.len();
    run_hook("a listener's decoder", || decoder(content, items))
        .unwrap_or_else(|| Err(Reply::text(500, "the decoder failed")))
        .and_then(|()| match items.len() - old_len {
            count if count > content.max_items => Err(content.too_many_items()),
            count => Ok(count),
        })
        .inspect_err(|_| {
            items.truncate(old_len);
            if content.meter.has_failed() {
                items.shrink_to_fit();
            }
        })
}
