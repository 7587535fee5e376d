//! The state of a streaming request, whose body is admitted in *pieces* of whole lines. Does no I/O and reads no clock.
//!
//! One piece is in flight at a time, so the accepted lines are always a prefix of the body. A piece that is refused as
//! a whole is bisected until one line is refused, so that prefix does not depend on where the body was cut.

use std::time::Instant;

use serde_json::{Value, json};

use crate::http::reply::{NOT_ADMITTED_SUFFIX, Reply};

/// The limits of one streaming request.
#[derive(Clone, Copy, Debug)]
pub(crate) struct UploadLimits {
    pub(crate) max_piece_lines: usize,
    /// When the client's credential expires.
    pub(crate) expires_at: Option<Instant>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Piece {
    pub(super) byte_count: usize,
    line_count: usize,
}

/// A piece that has been passed to the handler.
#[derive(Debug)]
pub(super) struct PendingPiece {
    pub(super) piece: Piece,
    /// The serial number of its request id.
    pub(super) serial: u64,
    pub(super) reply: Option<Reply>,
}

#[derive(Debug)]
pub(super) struct LineUpload {
    pub(super) limits: UploadLimits,
    pub(super) pending: Option<PendingPiece>,
    /// Set when no more input will be read: `Ok` at the end of the body, or else the reply that follows the last line.
    pub(super) end: Option<Result<(), Reply>>,
    /// When input last arrived or a piece was last accepted.
    pub(super) progressed_at: Instant,
    accepted_count: u64,
    /// The number of next lines among which one is known to be refused, or 0.
    suspect_count: usize,
    /// The number of lines of the piece that ended the request, if the job may have processed some of them.
    unconfirmed_count: usize,
    /// The length of the prefix of the buffered body that is known to have no line end.
    scanned_bytes: usize,
    success_status: u16,
}

impl LineUpload {
    pub(super) fn new(limits: UploadLimits, now: Instant) -> Self {
        Self {
            limits,
            pending: None,
            end: None,
            progressed_at: now,
            accepted_count: 0,
            suspect_count: 0,
            unconfirmed_count: 0,
            scanned_bytes: 0,
            success_status: 200,
        }
    }

    /// Returns the next piece of the buffered `body`, if it has a whole line. A line over `max_bytes` gives 413.
    pub(super) fn cut_piece(&mut self, body: &[u8], max_bytes: usize) -> Result<Option<Piece>, Reply> {
        let window = &body[..body.len().min(max_bytes.saturating_add(1))];
        let max_lines = if self.suspect_count == 0 { self.limits.max_piece_lines } else { self.suspect_count / 2 };
        let line_ends = memchr::memchr_iter(b'\n', &window[self.scanned_bytes..]).take(max_lines.max(1));
        if let Some((index, offset)) = line_ends.enumerate().last() {
            return Ok(Some(Piece { byte_count: self.scanned_bytes + offset + 1, line_count: index + 1 }));
        } else if body.len() > max_bytes {
            return Err(Reply::text(413, format!("the line is over the limit of {max_bytes} bytes")));
        }
        self.scanned_bytes = body.len();
        let has_last_line = !body.is_empty() && matches!(self.end, Some(Ok(())));
        Ok(has_last_line.then_some(Piece { byte_count: body.len(), line_count: 1 }))
    }

    /// Applies the `reply` to `piece`. Returns the number of bytes to remove from the body, or the reply that ends the
    /// request.
    pub(super) fn settle_piece(&mut self, piece: Piece, reply: Reply) -> Result<usize, Reply> {
        let is_partial_result = reply.status() == 422 && reply.parse_json_body().is_some();
        match reply.status() {
            status @ 200..300 => {
                self.success_status = status;
                return Ok(self.accept_piece(piece));
            }
            400..500 if !is_partial_result && piece.line_count > 1 => {
                self.suspect_count = piece.line_count;
                return Ok(0);
            }
            400..500 if !is_partial_result => {}
            503 => {}
            _ => self.unconfirmed_count = piece.line_count,
        }
        Err(reply)
    }

    /// Counts the lines of `piece` as accepted. Returns the number of bytes to remove from the body.
    pub(super) fn accept_piece(&mut self, piece: Piece) -> usize {
        self.accepted_count += piece.line_count as u64;
        self.suspect_count = self.suspect_count.saturating_sub(piece.line_count);
        self.scanned_bytes = 0;
        piece.byte_count
    }

    pub(super) fn build_success_reply(&self) -> Reply {
        Reply::new(self.success_status)
            .body("application/json", format!("{}\n", json!({ "accepted": self.accepted_count })))
    }

    /// Replaces the body of `cause` by one that says where the request stopped.
    pub(super) fn build_error_reply(&self, cause: Reply) -> Reply {
        let (line, detail, text) = (self.accepted_count + 1, cause.parse_json_body(), cause.message());
        let text = detail.as_ref().and_then(|detail| detail.get("message")).and_then(Value::as_str).unwrap_or(&text);
        // The cause describes one piece, so its line number is relative and its "request" is that piece.
        let text = text.strip_suffix(NOT_ADMITTED_SUFFIX).unwrap_or(text);
        let message = match text.strip_prefix("line 1").filter(|rest| rest.starts_with([',', ':'])) {
            Some(rest) => format!("line {line}{rest}"),
            None => format!("line {line}: {text}"),
        };
        let mut body = json!({ "accepted": self.accepted_count, "line": line, "message": message });
        if self.unconfirmed_count > 0 {
            body["unconfirmed"] = self.unconfirmed_count.into();
        }
        if let Some(detail) = detail {
            body["detail"] = detail;
        }
        cause.replace_body("application/json", format!("{body}\n"))
    }
}
