//! The part of a connection's state machine that reads a streaming request and dispatches its pieces.

use std::io::{self, ErrorKind, Read};
use std::time::Duration;

use super::connection::{Connection, Next, State};
use super::context::ConnectionContext;
use super::handler::{Action, Handler};
use super::line_upload::{LineUpload, PendingPiece, Piece};
use crate::base::time::deadline_after;
use crate::http::head::{Head, SizeLimits};
use crate::http::reader::ParseStatus;
use crate::http::reply::Reply;

/// The limits on the input that is read for one piece. Large pieces spread the cost of a journal sync over many lines.
const MAX_READS_PER_PIECE: usize = 16;
const TARGET_PIECE_BYTES: usize = 256 << 10;
/// A piece that timed out under backpressure is resubmitted only if the timeout is this long, which bounds the rate.
const MIN_RETRY_INTERVAL: Duration = Duration::from_millis(50);

enum Step {
    Wait(Next),
    /// The body has ended, and every line is accepted.
    Finish,
    Fail(Reply),
}

impl<H: Handler> Connection<H> {
    /// Advances the streaming request. Returns `None` once its reply is queued.
    pub(super) fn advance_upload(&mut self, context: &mut ConnectionContext<H>) -> io::Result<Option<Next>> {
        let (Some(mut upload), Some(head)) = (self.upload.take(), self.reader.get_head()) else { return Ok(None) };
        match self.step_upload(&mut upload, &head, context)? {
            Step::Wait(next) => {
                self.upload = Some(upload);
                return Ok(Some(next));
            }
            Step::Finish => {
                let cors = self.routed.take().map(|(cors, _)| cors).unwrap_or_default();
                self.finish_request(context);
                self.queue_reply(0, &head, cors, Some(upload.build_success_reply()), context);
            }
            Step::Fail(reply) => self.reject(upload.build_error_reply(reply), context),
        }
        Ok(None)
    }

    fn step_upload(
        &mut self,
        upload: &mut LineUpload,
        head: &Head,
        context: &mut ConnectionContext<H>,
    ) -> io::Result<Step> {
        if let Some(PendingPiece { piece, reply, .. }) = &mut upload.pending {
            let (piece, Some(reply)) = (*piece, reply.take()) else { return Ok(Step::Wait(Next::Wait)) };
            upload.pending = None;
            let may_retry = context.config.budget_timeout >= MIN_RETRY_INTERVAL
                && context.now < deadline_after(upload.progressed_at, context.config.idle_timeout);
            if !(may_retry && reply.status() == 503 && reply == Reply::overloaded()) {
                match upload.settle_piece(piece, reply) {
                    Ok(byte_count) => self.reader.consume_body(byte_count),
                    Err(reply) => return Ok(Step::Fail(reply)),
                }
                upload.progressed_at = context.now;
            }
        }
        if upload.limits.expires_at.is_some_and(|expires_at| expires_at <= context.now) {
            return Ok(Step::Fail(Reply::text(401, "the credential has expired").header("WWW-Authenticate", "Bearer")));
        }
        self.decode_upload(upload, context);
        let (mut cut, mut next) = (self.cut_piece(upload, context), Next::Yield);
        if matches!(cut, Ok(None)) {
            next = self.read_upload(upload, context)?;
            cut = self.cut_piece(upload, context);
        }
        Ok(match (cut, &upload.end) {
            (Ok(Some(piece)), _) => Step::Wait(self.dispatch_piece(upload, piece, head, context)),
            (Err(reply), _) => Step::Fail(reply),
            (Ok(None), Some(Err(reply))) => Step::Fail(reply.clone()),
            (Ok(None), Some(Ok(()))) => Step::Finish,
            (Ok(None), None) => {
                self.enter_state(if next == Next::Pause { State::Paused } else { State::Reading }, context);
                Step::Wait(next)
            }
        })
    }

    fn cut_piece(&self, upload: &mut LineUpload, context: &ConnectionContext<H>) -> Result<Option<Piece>, Reply> {
        upload.cut_piece(self.reader.get_request(self.stream.peer()).body(), context.config.size_limits.body_bytes)
    }

    /// Removes the transfer coding from the buffered input.
    fn decode_upload(&mut self, upload: &mut LineUpload, context: &ConnectionContext<H>) {
        if upload.end.is_none() {
            upload.end = match self.reader.parse(SizeLimits { body_bytes: usize::MAX, ..context.config.size_limits }) {
                Ok(ParseStatus::Complete(_)) => Some(Ok(())),
                Ok(ParseStatus::Partial | ParseStatus::Head(_)) => None,
                Err(reply) => Some(Err(reply)),
            };
        }
    }

    /// Reads the input for one piece. Returns what the connection must do if that input has no whole line.
    fn read_upload(&mut self, upload: &mut LineUpload, context: &mut ConnectionContext<H>) -> io::Result<Next> {
        let target_bytes = self.reader.count_buffered_bytes() + TARGET_PIECE_BYTES;
        for _ in 0..MAX_READS_PER_PIECE {
            if upload.end.is_some() || self.reader.count_buffered_bytes() >= target_bytes {
                break;
            }
            let read_limit = self.get_read_limit(context);
            if read_limit == 0 && !context.is_input_closed {
                return Ok(Next::Pause);
            }
            match self.stream.read(&mut context.read_buffer[..read_limit]) {
                Ok(byte_count @ 1..) => {
                    self.buffer_input(byte_count, context);
                    upload.progressed_at = context.now;
                    self.decode_upload(upload, context);
                }
                Err(error) if error.kind() != ErrorKind::WouldBlock => return Err(error),
                Err(_) if !context.is_input_closed => return Ok(Next::Wait),
                _ => upload.end = Some(Err(context.build_truncation_reply())),
            }
        }
        Ok(Next::Yield)
    }

    /// Passes a copy of `piece` to the handler as a request. The original stays buffered until it is accepted.
    fn dispatch_piece(
        &mut self,
        upload: &mut LineUpload,
        piece: Piece,
        head: &Head,
        context: &mut ConnectionContext<H>,
    ) -> Next {
        context.budget.release_priority(self.key);
        (self.state, self.state_entered_at) = (State::AwaitingReply, context.now);
        if self.reader.get_request(self.stream.peer()).body()[..piece.byte_count].trim_ascii().is_empty() {
            self.reader.consume_body(upload.accept_piece(piece));
            return Next::Yield;
        }
        let Some((_, Ok(route))) = &self.routed else { unreachable!("a streaming request has a route") };
        let mut reader = self.reader.copy_request(piece.byte_count);
        let (serial, action) = context.dispatch(self.key, route.clone(), head, &mut reader, self.stream.peer());
        let reply = if let Action::Respond(reply) = action { Some(reply) } else { None };
        let next = if reply.is_some() { Next::Yield } else { Next::Wait };
        upload.pending = Some(PendingPiece { piece, serial, reply });
        next
    }
}
