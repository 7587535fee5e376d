//! Converts a raw body to bytes or text: media types and character sets.

use std::borrow::Cow;

use encoding_rs::{Encoding, UTF_8};

use super::memory::{MemoryMeter, get_allocation_size};
use crate::http::{Reply, Request};

/// The input of a route's decoder.
#[derive(Clone, Copy, Debug)]
pub(super) struct Content<'a> {
    /// The request, with its body decompressed.
    pub(super) request: Request<'a>,
    /// If false, `Content-Type` and `Content-Encoding` do not affect decoding, and need not be looked up.
    pub(super) has_content_headers: bool,
    pub(super) keep_arrays: bool,
    pub(super) max_items: usize,
    /// Counts the memory of the decoded items. A decoder charges it before each allocation.
    pub(super) meter: &'a MemoryMeter<'a>,
}

impl<'a> Content<'a> {
    fn content_type(&self) -> &'a str {
        self.has_content_headers.then(|| self.request.header("content-type")).flatten().unwrap_or("")
    }

    /// Returns the body, or 415 if it is multipart.
    pub(super) fn bytes(&self) -> Result<&'a [u8], Reply> {
        if self.content_type().get(..10).is_some_and(|start| start.eq_ignore_ascii_case("multipart/")) {
            return Err(Reply::text(415, "multipart is not accepted; send the content itself as the body"));
        }
        Ok(self.request.body())
    }

    /// Returns the body as text: UTF-8, unless a byte order mark or the `charset` parameter says otherwise.
    pub(super) fn text(&self) -> Result<Cow<'a, str>, Reply> {
        let mut parameters = self.content_type().split(';').filter_map(|parameter| parameter.split_once('='));
        let encoding = match parameters.find(|(name, _)| name.trim().eq_ignore_ascii_case("charset")) {
            None => UTF_8,
            Some((_, label)) => Encoding::for_label_no_replacement(label.trim_matches([' ', '"', '\'']).as_bytes())
                .ok_or_else(|| Reply::text(415, format!("the charset {label:?} is not known; send UTF-8")))?,
        };
        let bytes = self.bytes()?;
        let (encoding, bom_length) = Encoding::for_bom(bytes).unwrap_or((encoding, 0));
        let bytes = &bytes[bom_length..];
        if encoding != UTF_8 {
            self.meter.charge(encoding.new_decoder().max_utf8_buffer_length(bytes.len()).unwrap_or(usize::MAX))?;
        }
        encoding.decode_without_bom_handling_and_without_replacement(bytes).ok_or_else(|| {
            let bytes = if encoding == UTF_8 { &bytes[..Encoding::utf8_valid_up_to(bytes)] } else { bytes };
            let (text, _) = encoding.decode_without_bom_handling(bytes);
            let replacement = text.find(char::REPLACEMENT_CHARACTER).filter(|_| encoding != UTF_8);
            let (line, column) = get_line_and_column(&text, replacement.unwrap_or(text.len()));
            let advice = "name its charset in Content-Type, or its compression in Content-Encoding";
            let cause = format!("the body is not valid {}; {advice}", encoding.name());
            Reply::text(400, format!("line {line}, column {column}: {cause}"))
        })
    }

    /// Charges the meter for an item that owns `heap_bytes`, and only then builds and appends it.
    #[inline]
    pub(super) fn push_item<T>(
        &self,
        items: &mut Vec<T>,
        heap_bytes: usize,
        build: impl FnOnce() -> T,
    ) -> Result<(), Reply> {
        self.meter.charge(get_allocation_size(heap_bytes))?;
        self.meter.reserve_item(items)?;
        items.push(build());
        Ok(())
    }

    pub(super) fn too_many_items(&self) -> Reply {
        Reply::text(413, format!("the body is over the limit of {} items", self.max_items))
    }
}

/// Returns the 1-based line and column of the byte at `offset`.
pub(super) fn get_line_and_column(text: &str, offset: usize) -> (usize, usize) {
    let before = (0..=offset.min(text.len())).rev().find_map(|end| text.get(..end)).unwrap_or("");
    let line_start = before.rfind('\n').map_or(0, |end| end + 1);
    (memchr::memchr_iter(b'\n', before.as_bytes()).count() + 1, before[line_start..].chars().count() + 1)
}
