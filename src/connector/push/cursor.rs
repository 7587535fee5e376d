//! A client's position in the backlog, and the gathering of its unsent items into one vectored write.
//!
//! A cursor holds no copy of its unsent items, so a slow client uses no extra memory. For a chunked SSE body it puts
//! chunk framing around the shared bytes, in the same write. Does no I/O and reads no clock.

use std::collections::VecDeque;
use std::io::{self, IoSlice};
use std::ops::Range;

use bytes::{Buf, Bytes};
use smallvec::SmallVec;

use super::backlog::Backlog;
use super::budget::DecayingWaitTime;
use super::dialect::{Dialect, SseParser};
use super::framing::{CHUNK_END, ChunkHeader, EventId, LAST_CHUNK, Notice, Protocol};
use super::subscribe_request::SubscribeRequest;
use super::topics::WILDCARD;

/// The limits on one write, so that no client delays the others.
const MAX_WRITE_BYTES: u64 = 256 << 10;
const MAX_WRITE_SLICES: usize = 512;

/// The limit on a chunk of several items. A partly written chunk is copied, so this bounds a slow client's memory.
const MAX_CHUNK_BYTES: u64 = 16 << 10;

/// A write with at most this many slices does not allocate.
const INLINE_SLICES: usize = 8;

#[derive(Clone, Copy, Debug)]
pub(super) struct Subscription {
    pub(super) topic: usize,
    /// The first sequence number to deliver.
    pub(super) from: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Mode {
    /// Reading the ring.
    #[default]
    Ring,
    /// Reading the retained items, before the ring. If `warn`, the client gets a gap notice when one of those that it
    /// needs has been discarded.
    Retained { warn: bool },
    /// Only `queued_frames` remains to be sent.
    Closing,
}

/// Buffers that all cursors of a path share.
#[derive(Debug, Default)]
pub(super) struct Scratch {
    seqs: Vec<u64>,
    runs: Vec<Range<u64>>,
    /// The header of each run's chunk. Empty if the body is not chunked.
    chunk_headers: Vec<ChunkHeader>,
}

impl Scratch {
    /// Splits `runs` between items, so that each is one chunk, and fills `chunk_headers`.
    fn split_into_chunks(&mut self, backlog: &Backlog) {
        let mut index = 0;
        while let Some(run) = self.runs.get_mut(index) {
            let mut span = backlog.get_span(Protocol::Sse, run);
            if span.end - span.start > MAX_CHUNK_BYTES && run.end - run.start > 1 {
                let middle = backlog.find_seq_at(Protocol::Sse, span.start + MAX_CHUNK_BYTES).max(run.start + 1);
                let rest = middle..std::mem::replace(&mut run.end, middle);
                self.runs.insert(index + 1, rest);
                span.end = backlog.get_offset(Protocol::Sse, middle);
            }
            self.chunk_headers.push(ChunkHeader::new(span.end - span.start));
            index += 1;
        }
    }
}

#[derive(Debug, Default)]
pub(super) struct Cursor {
    /// The key of the connection that this cursor writes to.
    pub(super) client_key: usize,
    pub(super) protocol: Protocol,
    dialect: Dialect,
    pub(super) subscriptions: Vec<Subscription>,
    pub(super) mode: Mode,
    /// An item in the ring before this sequence number is skipped unless it is the latest of its key.
    pub(super) latest_until: u64,
    /// One past the last item that was sent or skipped. It never decreases, so event ids are monotonic.
    pub(super) next: u64,
    /// The client's oldest unsent item, which the ring must not evict.
    pub(super) pin: Option<u64>,
    /// Whether the client is passive, such as a browser prefetch. It then leaves held items held for another client.
    pub(super) is_passive: bool,
    /// Whether delivery of items is suspended.
    pub(super) is_deferred: bool,
    pub(super) is_scheduled: bool,
    pub(super) is_blocked: bool,
    /// Whether it is closing because the stream has ended, and not because of an error.
    pub(super) has_ended: bool,
    /// The time for which this client's full socket has made the job wait, while some other client was not blocked.
    pub(super) wait_time: DecayingWaitTime,
    /// The bytes to write before any further item: the rest of a partly written frame, notices and control frames.
    queued_frames: VecDeque<Bytes>,
    /// The total size of `queued_frames`.
    pub(super) queued_bytes: usize,
}

impl Cursor {
    /// Creates a cursor whose output starts with the HTTP response `head`.
    pub(super) fn new(client_key: usize, protocol: Protocol, head: Bytes, options: &SubscribeRequest) -> Self {
        let (is_passive, dialect) = (options.is_passive, options.dialect);
        let mut cursor = Self { client_key, protocol, dialect, is_passive, ..Self::default() };
        cursor.enqueue_bytes(head);
        // httpx-sse starts each connection with an empty id. A notice would report that as the id to resume after.
        if dialect.parser == SseParser::EveryBlock
            && let Some(id) = options.after.as_deref().and_then(EventId::parse)
        {
            cursor.enqueue_frame(cursor.encode_notice(&Notice::Position(id)));
        }
        cursor
    }

    /// Returns false if the client is being closed because of an error, and only the reason remains to be sent.
    pub(super) fn expects_items(&self) -> bool {
        self.mode != Mode::Closing || self.has_ended
    }

    pub(super) fn encode_notice(&self, notice: &Notice) -> Bytes {
        notice.encode(self.protocol, self.dialect.parser)
    }

    /// Queues `bytes`, which are whole frames.
    pub(super) fn enqueue_frame(&mut self, bytes: Bytes) {
        if self.dialect.is_chunked && !bytes.is_empty() {
            self.enqueue_bytes(Bytes::copy_from_slice(ChunkHeader::new(bytes.len() as u64).as_bytes()));
            self.enqueue_bytes(bytes);
            self.enqueue_bytes(Bytes::from_static(CHUNK_END));
        } else {
            self.enqueue_bytes(bytes);
        }
    }

    /// Queues the end of the body, after which nothing more is queued.
    pub(super) fn close(&mut self) {
        if self.dialect.is_chunked {
            self.enqueue_bytes(Bytes::from_static(LAST_CHUNK));
        }
        self.mode = Mode::Closing;
    }

    fn enqueue_bytes(&mut self, bytes: Bytes) {
        if !bytes.is_empty() && self.mode != Mode::Closing {
            self.queued_bytes += bytes.len();
            self.queued_frames.push_back(bytes);
        }
    }

    /// Returns each subscribed topic, with the first sequence number that may still be delivered for it.
    pub(super) fn list_positions(&self) -> impl Iterator<Item = (usize, u64)> {
        self.subscriptions.iter().map(|subscription| (subscription.topic, subscription.from.max(self.next)))
    }

    /// Returns the oldest item in the ring that has not been sent to the client.
    pub(super) fn find_next_unsent(&self, backlog: &Backlog) -> Option<u64> {
        self.list_positions().filter_map(|(topic, from)| backlog.find_oldest(topic, from)).min()
    }

    /// Passes the unsent bytes to `write`, and advances by the number that it accepts. Returns that number.
    pub(super) fn write(
        &mut self,
        backlog: &mut Backlog,
        scratch: &mut Scratch,
        write: impl FnOnce(&[IoSlice<'_>]) -> io::Result<usize>,
    ) -> io::Result<usize> {
        if self.queued_frames.is_empty() {
            self.enqueue_retained(backlog, &mut scratch.seqs);
        }
        scratch.runs.clear();
        let has_items = self.mode == Mode::Ring && self.pin.is_some() && !self.is_deferred;
        let end_seq = if has_items { self.plan_write(backlog, scratch) } else { self.next };
        scratch.chunk_headers.clear();
        if self.dialect.is_chunked {
            scratch.split_into_chunks(backlog);
        }
        let written = write(&self.gather_slices(backlog, scratch))?;
        self.advance(backlog, scratch, end_seq, written);
        Ok(written)
    }

    /// Returns the queued bytes and then the planned runs, or a prefix of those if there are too many slices.
    fn gather_slices<'a>(
        &'a self,
        backlog: &'a Backlog,
        scratch: &'a Scratch,
    ) -> SmallVec<[IoSlice<'a>; INLINE_SLICES]> {
        let mut slices = SmallVec::new();
        slices.extend(self.queued_frames.iter().take(2 * MAX_WRITE_SLICES).map(|bytes| IoSlice::new(bytes)));
        for (index, run) in scratch.runs.iter().enumerate() {
            if slices.len() >= 2 * MAX_WRITE_SLICES {
                break;
            }
            let items = backlog.get_slices(self.protocol, backlog.get_span(self.protocol, run)).map(IoSlice::new);
            if let Some(header) = scratch.chunk_headers.get(index) {
                slices.push(IoSlice::new(header.as_bytes()));
                slices.extend(items);
                slices.push(IoSlice::new(CHUNK_END));
            } else {
                slices.extend(items);
            }
        }
        slices
    }

    /// Fills `seqs` with the next items that `list` returns for all subscribed topics, in ascending order.
    fn merge_topics(&self, seqs: &mut Vec<u64>, list: impl Fn(usize, u64, usize, &mut Vec<u64>)) {
        seqs.clear();
        let per_topic_limit = (MAX_WRITE_SLICES / self.subscriptions.len().max(1)).max(16);
        // A topic that reached its limit may have more items, which later items of other topics must not overtake.
        let mut max_seq = u64::MAX;
        for (topic, from) in self.list_positions() {
            let before = seqs.len();
            list(topic, from, per_topic_limit, seqs);
            if seqs.len() - before == per_topic_limit {
                max_seq = max_seq.min(seqs[seqs.len() - 1]);
            }
        }
        seqs.retain(|&seq| seq <= max_seq);
        seqs.sort_unstable();
        seqs.truncate(MAX_WRITE_SLICES);
    }

    /// Queues the next retained items, or switches to the ring if there are no more.
    fn enqueue_retained(&mut self, backlog: &Backlog, seqs: &mut Vec<u64>) {
        let Mode::Retained { warn } = self.mode else { return };
        if warn && self.list_positions().any(|(topic, from)| backlog.topics[topic].discarded_seq >= from.max(1)) {
            self.enqueue_frame(self.encode_notice(&Notice::Gap(None)));
            self.mode = Mode::Retained { warn: false };
        }
        self.merge_topics(seqs, |topic, from, limit, seqs| backlog.list_retained(topic, from, limit, seqs));
        if seqs.is_empty() {
            (self.mode, self.latest_until) = (Mode::Ring, backlog.get_head_seq());
        }
        for &seq in seqs.iter() {
            self.enqueue_frame(backlog.get_retained_frame(self.protocol, seq));
            self.next = seq + 1;
            if self.queued_bytes as u64 >= MAX_WRITE_BYTES / 4 {
                break;
            }
        }
    }

    /// Selects the ranges of items for the next write. Returns the value of `next` after all of them are written.
    fn plan_write(&self, backlog: &Backlog, Scratch { seqs, runs, .. }: &mut Scratch) -> u64 {
        if let (Some(start), [Subscription { topic: WILDCARD, .. }]) = (self.pin, &self.subscriptions[..])
            && start >= self.latest_until
        {
            let end = backlog
                .find_seq_at(self.protocol, backlog.get_offset(self.protocol, start) + MAX_WRITE_BYTES)
                .max(start + 1);
            runs.push(start..end);
            return end;
        }
        self.merge_topics(seqs, |topic, from, limit, seqs| backlog.list(topic, from, limit, seqs));
        let (mut end_seq, mut bytes) = (self.next, 0);
        for &seq in seqs.iter() {
            end_seq = seq + 1;
            if seq < self.latest_until && !backlog.is_latest(seq) {
                continue;
            }
            match runs.last_mut() {
                Some(run) if run.end == seq => run.end = end_seq,
                _ => runs.push(seq..end_seq),
            }
            bytes += backlog.get_offset(self.protocol, end_seq) - backlog.get_offset(self.protocol, seq);
            if bytes >= MAX_WRITE_BYTES {
                break;
            }
        }
        end_seq
    }

    /// Removes up to `byte_count` queued bytes. Returns the rest of `byte_count` if that empties the queue.
    fn dequeue_bytes(&mut self, mut byte_count: usize) -> Option<usize> {
        while let Some(front) = self.queued_frames.front_mut() {
            let taken = byte_count.min(front.len());
            front.advance(taken);
            (byte_count, self.queued_bytes) = (byte_count - taken, self.queued_bytes - taken);
            if !front.is_empty() {
                return None;
            }
            self.queued_frames.pop_front();
        }
        self.queued_frames.shrink_to(4);
        Some(byte_count)
    }

    /// Queues the rest of the chunk of `run` after its first `written` bytes. Its header has committed to all of it.
    fn enqueue_rest_of_chunk(&mut self, backlog: &mut Backlog, run: &Range<u64>, written: usize) {
        self.next = run.start;
        if written > 0 {
            let frames = if run.end - run.start == 1 {
                backlog.copy_frame(self.protocol, run.start)
            } else {
                Vec::from_iter(backlog.get_slices(self.protocol, backlog.get_span(self.protocol, run))).concat().into()
            };
            self.enqueue_frame(frames);
            self.dequeue_bytes(written);
            self.next = run.end;
        }
    }

    fn advance(&mut self, backlog: &mut Backlog, scratch: &Scratch, end_seq: u64, written: usize) {
        let Some(written) = self.dequeue_bytes(written) else { return };
        let mut written = written as u64;
        for (index, run) in scratch.runs.iter().enumerate() {
            let span = backlog.get_span(self.protocol, run);
            if let Some(header) = scratch.chunk_headers.get(index) {
                let chunk_bytes = span.end - span.start + (header.as_bytes().len() + CHUNK_END.len()) as u64;
                if written < chunk_bytes {
                    return self.enqueue_rest_of_chunk(backlog, run, written as usize);
                }
                written -= chunk_bytes;
                continue;
            }
            let end_offset = span.start + written;
            if end_offset < span.end {
                // Copy the rest of a partly written frame, so that notices can follow it and the ring can evict it.
                self.next = backlog.find_seq_at(self.protocol, end_offset);
                let sent_bytes = (end_offset - backlog.get_offset(self.protocol, self.next)) as usize;
                if sent_bytes > 0 {
                    self.enqueue_frame(backlog.copy_frame(self.protocol, self.next).slice(sent_bytes..));
                    self.next += 1;
                }
                return;
            }
            written = end_offset - span.end;
        }
        self.next = end_seq;
    }
}
