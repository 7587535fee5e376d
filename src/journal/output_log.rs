//! The log of a transactional sink. It has the journal's segments and frames, but no extent file: its owner stores the
//! range of committed records, and everything outside that range is ignored.

use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom};
use std::ops::Range;
use std::path::Path;

use bytes::BufMut;

use super::log::Log;
use super::segment::{Frame, get_checksum_seed, read_record_header};
use crate::Error;
use crate::storage::disk::{self, HEADER_LEN, create_corruption_error, ignore_not_found, to_io_error};

/// Records without a key or an arrival time, which are appended as one frame.
#[derive(Debug)]
pub(crate) struct RecordBuffer(Frame);

impl Default for RecordBuffer {
    fn default() -> Self {
        Self(Frame::new())
    }
}

impl RecordBuffer {
    /// Appends a record whose content is the concatenation of `parts`.
    #[inline]
    pub(crate) fn push(&mut self, parts: &[&[u8]]) {
        self.0.bytes.put_u64_le((parts.iter().map(|part| part.len()).sum::<usize>() as u64) << 1);
        parts.iter().for_each(|part| self.0.bytes.extend_from_slice(part));
        self.0.record_count += 1;
    }

    pub(crate) fn extend(&mut self, other: &Self) {
        self.0.bytes.extend_from_slice(&other.0.bytes[HEADER_LEN..]);
        self.0.record_count += other.0.record_count;
    }

    /// Removes all records, and keeps at most `capacity` bytes allocated.
    pub(crate) fn clear(&mut self, capacity: usize) {
        self.0.bytes.truncate(HEADER_LEN);
        self.0.bytes.shrink_to(capacity);
        self.0.record_count = 0;
    }

    /// Returns the stored size of the records.
    pub(crate) fn count_bytes(&self) -> u64 {
        (self.0.bytes.len() - HEADER_LEN) as u64
    }
}

#[derive(Debug)]
pub(crate) struct OutputLog(Log);

impl OutputLog {
    /// Creates an empty log in memory. Its first append creates a file in `directory`.
    pub(crate) fn new(directory: &Path) -> Self {
        let mut log = Log::new(directory, "log");
        log.extent = None;
        Self(log)
    }

    /// Calls `on_record` with the content of each record in `numbers`, which must start at a segment.
    /// Returns the log that ends with them. It modifies no file.
    pub(crate) fn load(
        directory: &Path,
        numbers: Range<u64>,
        mut on_record: impl FnMut(&[u8]) -> Result<(), Error>,
    ) -> Result<Self, Error> {
        let mut log = Self::new(directory);
        let mut first_numbers = log.0.list_segments()?;
        first_numbers.retain(|number| numbers.contains(number));
        first_numbers.sort_unstable();
        (log.0.segments.first_numbers, log.0.end_number) = (first_numbers.into(), numbers.end);

        let mut reader = LogReader::at_segment(numbers.start);
        numbers.into_iter().try_for_each(|_| on_record(reader.read_record(&log)?))?;
        if reader.frame_offset < reader.frame.len() {
            let reason = format!("no frame ends at record {}, where the checkpoint does", reader.number);
            return Err(create_corruption_error(&log.0.segments.get_path(reader.segment), reason));
        }
        log.0.len = reader.file_offset;
        Ok(log)
    }

    /// Deletes everything that [`load`](Self::load) did not read.
    pub(crate) fn truncate(&mut self) -> Result<(), Error> {
        for number in self.0.list_segments()? {
            if !self.0.segments.first_numbers.contains(&number) {
                let path = self.0.segments.get_path(number);
                fs::remove_file(&path).map_err(to_io_error("remove", &path))?;
            }
        }
        let Some(&last) = self.0.segments.first_numbers.back() else { return Ok(()) };
        let path = self.0.segments.get_path(last);
        self.0.open_last_segment().map(drop).map_err(to_io_error("truncate", &path))
    }

    /// Returns the number that the next record gets.
    pub(crate) fn get_end_number(&self) -> u64 {
        self.0.end_number
    }

    /// Returns a reader of the records that are appended from now on.
    pub(crate) fn create_tail_reader(&self) -> LogReader {
        let segment = self.0.segments.first_numbers.back().copied().unwrap_or(self.0.end_number);
        LogReader { segment, file_offset: self.0.len, ..LogReader::at_segment(self.0.end_number) }
    }

    /// Returns once `records` are on disk. After an error, the same records can be appended again.
    pub(crate) fn append(&mut self, records: &mut RecordBuffer) -> Result<(), Error> {
        let appended = self.0.append(&mut records.0);
        appended.map_err(|error| to_io_error("append to the log in", &self.0.segments.directory)(error.cause))
    }

    /// Returns the number of each segment's first record, ascending.
    pub(crate) fn list_segments(&self) -> impl Iterator<Item = u64> {
        self.0.segments.first_numbers.iter().copied()
    }

    /// Deletes the segments before the one that starts at `first_number`.
    pub(crate) fn trim(&mut self, first_number: u64) -> Result<(), Error> {
        let segments = &mut self.0.segments;
        while let Some(&number) = segments.first_numbers.front().filter(|&&number| number < first_number) {
            let path = segments.get_path(number);
            ignore_not_found(fs::remove_file(&path)).map_err(to_io_error("remove", &path))?;
            segments.first_numbers.pop_front();
        }
        Ok(())
    }
}

/// Reads consecutive records, and keeps one frame in memory.
#[derive(Debug, Default)]
pub(crate) struct LogReader {
    /// The number of the next record.
    pub(crate) number: u64,
    /// The total stored size of the records that have been read, as [`RecordBuffer::count_bytes`] counts it.
    pub(crate) byte_count: u64,
    /// The segment that `frame` is from, and the offset of the frame after it.
    segment: u64,
    file_offset: u64,
    frame: Vec<u8>,
    /// The offset of the next record in `frame`.
    frame_offset: usize,
}

impl LogReader {
    /// Creates a reader of the segment that starts at `first_number`, and of those after it.
    pub(crate) fn at_segment(first_number: u64) -> Self {
        Self { number: first_number, segment: first_number, ..Self::default() }
    }

    /// Returns the content of the next record, which must exist. After an error, the call can be repeated.
    #[inline]
    pub(crate) fn read_record(&mut self, log: &OutputLog) -> Result<&[u8], Error> {
        if self.frame_offset == self.frame.len() {
            self.read_frame(log).inspect_err(|_| self.frame.clear())?;
        }
        let mut rest = &self.frame[self.frame_offset..];
        let Some((_, size)) = read_record_header(&mut rest) else {
            return Err(create_corruption_error(&log.0.segments.get_path(self.segment), "a record is truncated"));
        };
        let end = self.frame.len() - rest.len();
        self.byte_count += (end - self.frame_offset) as u64;
        (self.number, self.frame_offset) = (self.number + 1, end);
        Ok(&self.frame[end - size..end])
    }

    fn read_frame(&mut self, log: &OutputLog) -> Result<(), Error> {
        if log.0.segments.first_numbers.binary_search(&self.number).is_ok() {
            (self.segment, self.file_offset) = (self.number, 0);
        }
        let (path, offset) = (log.0.segments.get_path(self.segment), self.file_offset);
        let (seed, frame) = (get_checksum_seed(self.segment, offset), &mut self.frame);
        self.frame_offset = 0;
        frame.clear();
        let mut read = || -> io::Result<()> {
            let mut file = File::open(&path)?;
            file.seek(SeekFrom::Start(offset))?;
            (&file).take(HEADER_LEN as u64).read_to_end(frame)?;
            let len = disk::payload_len(frame, seed).unwrap_or(0);
            frame.shrink_to((HEADER_LEN + len).saturating_mul(4).max(1 << 20));
            frame.try_reserve(len)?;
            file.take(len as u64).read_to_end(frame).map(drop)
        };
        if ignore_not_found(read()).map_err(to_io_error("read", &path))?.is_none() {
            return Err(create_corruption_error(&path, "it is missing"));
        } else if self.frame.is_empty() {
            let reason = format!("it stops before record {}, and no segment starts there", self.number);
            return Err(create_corruption_error(&path, reason));
        } else if disk::unseal(&self.frame, seed).is_none() {
            return Err(create_corruption_error(&path, format_args!("the frame at byte {offset} fails its checksum")));
        }
        (self.frame_offset, self.file_offset) = (HEADER_LEN, offset + self.frame.len() as u64);
        Ok(())
    }
}
