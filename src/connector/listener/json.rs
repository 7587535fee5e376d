//! Splits a JSON body into items: one value, JSON lines, or the elements of an array.

use serde::de::{DeserializeOwned, IgnoredAny};

use super::content::{Content, get_line_and_column};
use super::metered::Estimator;
use crate::http::Reply;

/// The maximum nesting depth of an item. It equals serde_json's limit, which raw and ignored values would bypass.
const MAX_DEPTH: usize = 127;
/// The maximum length of a parser message in a reply. The message can quote a whole value.
const MAX_CAUSE_CHARS: usize = 300;
/// For a body of at least this length, the buffer in which serde_json unescapes strings is charged to the meter.
const METERED_SCRATCH_BYTES: usize = 64 << 10;

/// Appends the body's items. After an error, the caller drops those appended.
pub(super) fn decode<T: DeserializeOwned>(content: &Content<'_>, items: &mut Vec<T>) -> Result<(), Reply> {
    let text = content.text()?;
    if text.len() >= METERED_SCRATCH_BYTES && text.contains('\\') {
        // No string is longer than its line, and the buffer grows by doubling.
        content.meter.charge(2 * text.split('\n').map(str::len).max().unwrap_or(0))?;
    }
    let (estimator, max_len) = (&Estimator::new(content.meter), items.len().saturating_add(content.max_items));
    let bytes_before = content.meter.get_used_bytes();
    let mut body = BodyParser { text: &text, offset: 0, content, estimator, max_len };
    match body.peek() {
        None => Err(Reply::text(400, "line 1: the body holds no JSON value")),
        Some(b'[') if !content.keep_arrays => {
            let (kept_count, start) = (items.len(), body);
            let batch = body.parse_array(items);
            if batch.is_ok() && body.peek().is_none() {
                return Ok(());
            }
            // An array followed by another value is the first of several JSON lines, and so is one item.
            if content.meter.has_failed() || !start.has_second_value() {
                return batch;
            }
            items.truncate(kept_count);
            content.meter.rewind(bytes_before);
            let build_trailing_error = || {
                body.build_error(
                    body.offset,
                    match body.text[body.offset..].trim() {
                        "," => "trailing comma",
                        _ => "more follows the array; send one array, or one item a line",
                    },
                )
            };
            let result = start.parse_lines(items);
            let has_trailing_data = batch.is_ok() && items.len() == kept_count && !content.meter.has_failed();
            result.map_err(|error| if has_trailing_data { build_trailing_error() } else { error })
        }
        Some(_) => body.parse_lines(items),
    }
}

#[derive(Clone, Copy)]
struct BodyParser<'a> {
    text: &'a str,
    offset: usize,
    content: &'a Content<'a>,
    estimator: &'a Estimator<'a>,
    /// The maximum length of the list of items.
    max_len: usize,
}

impl BodyParser<'_> {
    /// Skips whitespace, and returns the next byte.
    fn peek(&mut self) -> Option<u8> {
        let bytes = self.text.as_bytes();
        while matches!(bytes.get(self.offset), Some(b' ' | b'\t' | b'\r' | b'\n')) {
            self.offset += 1;
        }
        bytes.get(self.offset).copied()
    }

    fn parse_lines<T: DeserializeOwned>(mut self, items: &mut Vec<T>) -> Result<(), Reply> {
        loop {
            self.parse_item(items)?;
            let end = self.offset;
            // Objects need no separator, as after `curl -d @file`. But `1 234` is not two numbers.
            let is_delimited = matches!(self.text.as_bytes()[end - 1], b'}' | b']');
            match self.peek() {
                None => return Ok(()),
                Some(b',') => {
                    let is_last = self.text[self.offset + 1..].trim_start().is_empty();
                    let cause =
                        if is_last { "trailing comma" } else { "a comma after a value; put a list inside [ and ]" };
                    return Err(self.build_error(self.offset, cause));
                }
                Some(_) if is_delimited || self.text[end..self.offset].contains(['\n', '\r']) => {}
                Some(_) => return Err(self.build_error(self.offset, "more follows a value on the same line")),
            }
        }
    }

    fn parse_array<T: DeserializeOwned>(&mut self, items: &mut Vec<T>) -> Result<(), Reply> {
        self.offset += 1;
        if self.peek() != Some(b']') {
            loop {
                self.parse_item(items)?;
                match self.peek() {
                    Some(b',') => self.offset += 1,
                    Some(b']') => break,
                    Some(_) => return Err(self.build_error(self.offset, "expected `,` or `]`")),
                    None => return Err(self.build_error(self.offset, "the body ends inside an array")),
                }
                if self.peek() == Some(b']') {
                    return Err(self.build_error(self.offset, "trailing comma"));
                }
            }
        }
        self.offset += 1;
        Ok(())
    }

    fn has_second_value(mut self) -> bool {
        let mut values = serde_json::Deserializer::from_str(&self.text[self.offset..]).into_iter::<IgnoredAny>();
        let is_complete = matches!(values.next(), Some(Ok(_)));
        self.offset += values.byte_offset();
        is_complete && self.peek().is_some()
    }

    #[inline]
    fn parse_item<T: DeserializeOwned>(&mut self, items: &mut Vec<T>) -> Result<(), Reply> {
        if items.len() == self.max_len {
            return Err(self.content.too_many_items());
        }
        let rest = &self.text[self.offset..];
        let mut deserializer = serde_json::Deserializer::from_str(rest);
        let result = self.estimator.deserialize::<T, _>(&mut deserializer);
        // This fails if any earlier charge failed, even if the item's `Deserialize` ignored that error.
        self.content.meter.reserve_item(items)?;
        let len = deserializer.into_iter::<IgnoredAny>().byte_offset();
        match result {
            // A type that consumes no input would loop forever.
            Ok(item) if len > 0 => items.push(item),
            Err(error) if !rest.is_empty() => return Err(self.convert_error(&error)),
            _ => return Err(self.build_error(self.offset, "expected a value")),
        }
        if let Some(offset) = find_excess_nesting(&rest.as_bytes()[..len]) {
            return Err(self.build_nesting_error(self.offset + offset));
        }
        self.offset += len;
        Ok(())
    }

    /// Converts `error`, whose position is relative to the item, to a reply with a position in the body.
    #[cold]
    fn convert_error(&self, error: &serde_json::Error) -> Reply {
        let lines_before = self.text[self.offset..].split_inclusive('\n').take(error.line().saturating_sub(1));
        let mut offset = self.offset + lines_before.map(str::len).sum::<usize>() + error.column().saturating_sub(1);
        if error.is_eof() {
            offset = self.text.trim_end().len();
        }
        let message = error.to_string();
        let suffix = format!(" at line {} column {}", error.line(), error.column());
        match message.strip_suffix(&suffix).unwrap_or(&message) {
            "recursion limit exceeded" => self.build_nesting_error(offset),
            cause if error.is_syntax() => self.build_error(offset, &self.describe_syntax_error(offset, cause)),
            cause => self.build_error(offset, cause),
        }
    }

    /// Returns the message for serde_json's syntax error `cause` at `offset`, in the item that starts at `self.offset`.
    ///
    /// serde_json names the token that it expected, which differs between typed, raw and ignored values. It also
    /// reports some type mismatches as syntax errors.
    fn describe_syntax_error(&self, offset: usize, cause: &str) -> String {
        let is_about_token = cause.starts_with("expected")
            || ["key must be a string", "invalid number", "trailing comma", "trailing characters"].contains(&cause);
        let Some((before, rest)) = self.text.split_at_checked(offset).filter(|_| is_about_token) else {
            return cause.into();
        };
        // An error inside a word or a number is reported after its first characters.
        let token_start = before.trim_end_matches(|c: char| c.is_ascii_alphanumeric() || "+-.".contains(c)).len();
        let is_inside_token = matches!(cause, "expected ident" | "invalid number");
        let found = if is_inside_token { &self.text[token_start..] } else { rest }.lines().next().unwrap_or("");
        let mut values = serde_json::Deserializer::from_str(&self.text[self.offset..]).into_iter::<IgnoredAny>();
        let is_valid_json = matches!(values.next(), Some(Ok(_)));
        match cause {
            _ if rest.starts_with([']', '}']) && before.trim_end().ends_with(',') => "trailing comma".into(),
            "trailing comma" => cause.into(),
            "trailing characters" if is_valid_json => "the array has more elements than the item's type".into(),
            _ if is_valid_json => format!("the JSON is valid, but `{found:.20}` does not match the item's type"),
            // Quote the input, because the usual cause is a comment, a NaN or a single quote.
            "expected ident" => format!("expected value, but found `{found:.20}`"),
            "invalid number" => format!("invalid number at `{found:.20}`"),
            _ => format!("{cause}, but found `{found:.20}`"),
        }
    }

    #[cold]
    fn build_nesting_error(&self, offset: usize) -> Reply {
        self.build_error(offset, &format!("nesting is over the limit of {MAX_DEPTH} levels"))
    }

    #[cold]
    fn build_error(&self, offset: usize, cause: &str) -> Reply {
        let (line, column) = get_line_and_column(self.text, offset);
        Reply::text(400, format!("line {line}, column {column}: {cause:.MAX_CAUSE_CHARS$}"))
    }
}

/// Returns the offset at which the valid JSON `value` first exceeds [`MAX_DEPTH`].
#[inline]
fn find_excess_nesting(value: &[u8]) -> Option<usize> {
    if value.len() <= 2 * MAX_DEPTH || value[0] == b'"' {
        return None;
    }
    memchr::memchr2_iter(b'[', b'{', value).nth(MAX_DEPTH)?;
    let (mut depth, mut offset) = (0usize, 0);
    loop {
        match value.get(offset)? {
            b'[' | b'{' if depth == MAX_DEPTH => return Some(offset),
            b'[' | b'{' => depth += 1,
            b']' | b'}' => depth = depth.saturating_sub(1),
            b'"' => loop {
                offset += 1;
                match value.get(offset)? {
                    b'"' => break,
                    b'\\' => offset += 1,
                    _ => {}
                }
            },
            _ => {}
        }
        offset += 1;
    }
}
