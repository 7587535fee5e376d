//! The format of a segment file, and reading records from it. A segment is a sequence of checksummed frames.

use std::collections::VecDeque;
use std::fs;
use std::ops::Range;
use std::path::{Path, PathBuf};

use bytes::{Buf, BufMut};

use super::key::StoredKey;
use crate::Error;
use crate::storage::disk::{self, HEADER_LEN, create_corruption_error, to_io_error};

// Flags in a record's first word, which also holds its length shifted left by 1. State format 1 has only `HAS_KEY`.
const HAS_KEY: u64 = 1;
const HAS_BODY_HASH: u64 = 1 << 62;
const HAS_ARRIVAL_TIME: u64 = 1 << 63;

/// The metadata that is stored before a record's content.
#[derive(Clone, Copy, Debug)]
pub(super) struct RecordHeader {
    pub(super) key: Option<StoredKey>,
    /// In epoch milliseconds. `None` in state format 1, and in the log of idempotency keys.
    pub(super) arrival_time: Option<i64>,
}

/// Records that are written with one system call, under one checksum.
#[derive(Debug)]
pub(super) struct Frame {
    pub(super) bytes: Vec<u8>,
    pub(super) record_count: u64,
}

impl Frame {
    pub(super) fn new() -> Self {
        Self { bytes: vec![0; HEADER_LEN], record_count: 0 }
    }

    /// Removes all records, and keeps up to `max_capacity` bytes of memory.
    pub(super) fn clear(&mut self, max_capacity: usize) {
        self.bytes.truncate(HEADER_LEN);
        self.bytes.shrink_to(max_capacity);
        self.record_count = 0;
    }

    pub(super) fn push(&mut self, RecordHeader { key, arrival_time }: RecordHeader, record: &[u8]) {
        let body_hash = key.and_then(|key| key.body_hash);
        let flags = key.map_or(0, |_| HAS_KEY)
            | body_hash.map_or(0, |_| HAS_BODY_HASH)
            | arrival_time.map_or(0, |_| HAS_ARRIVAL_TIME);
        self.bytes.put_u64_le((record.len() as u64) << 1 | flags);
        key.into_iter().for_each(|key| self.bytes.put_slice(&key.id));
        body_hash.into_iter().for_each(|hash| self.bytes.put_u64_le(hash));
        arrival_time.into_iter().for_each(|time| self.bytes.put_i64_le(time));
        self.bytes.put_slice(record);
        self.record_count += 1;
    }
}

/// A segment file in memory, with an index of the records in its valid frames.
#[derive(Debug, Default)]
pub(super) struct Segment {
    first_number: u64,
    bytes: Vec<u8>,
    pub(super) records: Vec<(RecordHeader, Range<usize>)>,
    /// The length of the valid prefix: the offset just past the last valid frame.
    pub(super) len: usize,
}

impl Segment {
    pub(super) fn read(path: &Path, first_number: u64) -> Result<Self, Error> {
        let bytes = fs::read(path).map_err(to_io_error("read", path))?;
        let (mut records, mut len) = (Vec::new(), 0);
        while let Some(mut rest) = disk::unseal(&bytes[len..], get_checksum_seed(first_number, len as u64)) {
            len += HEADER_LEN + rest.len();
            while !rest.is_empty() {
                let (header, size) = read_record_header(&mut rest)
                    .ok_or_else(|| create_corruption_error(path, "a record is truncated"))?;
                let end = len - rest.len();
                records.push((header, end - size..end));
            }
        }
        Ok(Self { first_number, bytes, records, len })
    }

    /// Whether a valid frame header follows the first invalid frame. That indicates corruption, not a torn write,
    /// because a frame is written only after the previous one has been synced.
    pub(super) fn has_frame_after_valid_prefix(&self) -> bool {
        let is_frame = |offset: usize| {
            disk::payload_len(&self.bytes[offset..], get_checksum_seed(self.first_number, offset as u64)).is_some()
        };
        let padding_start = self.bytes.iter().rposition(|&byte| byte != 0).map_or(0, |offset| offset + 1);
        (self.len + 1..padding_start).any(is_frame)
    }

    pub(super) fn get_end_number(&self) -> u64 {
        self.first_number + self.records.len() as u64
    }

    fn get_record(&self, number: u64) -> Option<(RecordHeader, &[u8])> {
        let (header, range) = self.records.get(number.checked_sub(self.first_number)? as usize)?;
        Some((*header, &self.bytes[range.clone()]))
    }
}

/// Advances `bytes` past one record, and returns its header and the size of its content.
#[inline]
pub(super) fn read_record_header(bytes: &mut &[u8]) -> Option<(RecordHeader, usize)> {
    let word = bytes.try_get_u64_le().ok()?;
    let id = (word & HAS_KEY != 0).then(|| bytes.try_get_u128_le()).transpose().ok()?;
    let body_hash = (word & HAS_BODY_HASH != 0).then(|| bytes.try_get_u64_le()).transpose().ok()?;
    let arrival_time = (word & HAS_ARRIVAL_TIME != 0).then(|| bytes.try_get_i64_le()).transpose().ok()?;
    let header = RecordHeader { key: id.map(|id| StoredKey { id: id.to_le_bytes(), body_hash }), arrival_time };
    let size = usize::try_from((word & !(HAS_BODY_HASH | HAS_ARRIVAL_TIME)) >> 1).ok()?;
    bytes.split_off(..size).map(|_| (header, size))
}

/// The seed for a frame header's checksum, which makes the frame valid only at this `offset` of this `segment`.
pub(super) fn get_checksum_seed(segment: u64, offset: u64) -> u64 {
    segment.rotate_left(32) ^ offset
}

/// The segment files of a log.
#[derive(Clone, Debug, Default)]
pub(super) struct SegmentIndex {
    pub(super) directory: PathBuf,
    pub(super) extension: &'static str,
    /// The number of each segment's first record, ascending.
    pub(super) first_numbers: VecDeque<u64>,
}

impl SegmentIndex {
    pub(super) fn get_path(&self, first_number: u64) -> PathBuf {
        self.directory.join(format!("{first_number:020}.{}", self.extension))
    }

    pub(super) fn get_first_number(&self) -> u64 {
        self.first_numbers.front().copied().unwrap_or(0)
    }

    /// The record with this `number`, unless it has been trimmed. `cache` retains its segment for the next call.
    pub(super) fn read_record<'a>(
        &self,
        number: u64,
        cache: &'a mut Segment,
    ) -> Result<Option<(RecordHeader, &'a [u8])>, Error> {
        let Some(&first_number) = self.first_numbers.iter().rfind(|&&first_number| first_number <= number) else {
            return Ok(None);
        };
        if cache.get_record(number).is_none() {
            *cache = Segment::read(&self.get_path(first_number), first_number)?;
        }
        let missing =
            || create_corruption_error(&self.get_path(first_number), format_args!("record {number} is missing"));
        cache.get_record(number).ok_or_else(missing).map(Some)
    }
}
