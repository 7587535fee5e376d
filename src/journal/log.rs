//! An append-only log of numbered records in segment files. It appends by frame, and deletes by segment.

use std::collections::VecDeque;
use std::fs::{self, File};
use std::io::{self, Seek, SeekFrom, Write};
use std::ops::Range;
use std::path::Path;

use super::extent::ExtentFile;
use super::segment::{Frame, RecordHeader, Segment, SegmentIndex, get_checksum_seed};
use crate::Error;
use crate::storage::disk::{self, create_corruption_error, to_io_error};

/// The log rolls to a new segment once the last has reached this size.
pub(crate) const SEGMENT_BYTES: u64 = 8 << 20;

/// Zeros that are written ahead of small frames. Syncing a frame that overwrites them needs no update of the file's size
/// or blocks, which takes about 40% off its time on ext4.
static PADDING: [u8; 256 << 10] = [0; _];
/// Padding doubles the bytes written, so it pays only for frames up to this size.
const MAX_PADDED_FRAME_BYTES: usize = 32 << 10;
/// A segment is padded only after this many frames, so that a quiet log stays small.
const MIN_FRAMES_BEFORE_PADDING: u64 = 32;

/// A failed append.
#[derive(Debug)]
pub(super) struct AppendError {
    pub(super) cause: io::Error,
    /// The frame was fully written and could not be truncated away, so the next start may find it.
    pub(super) may_be_on_disk: bool,
}

#[derive(Debug)]
pub(super) struct Log {
    pub(super) segments: SegmentIndex,
    /// The number that the next record gets.
    pub(super) end_number: u64,
    /// The last segment's file, which has only zeros after `len`, its synced length. `None` until `open_last_segment`
    /// has opened it.
    file: Option<File>,
    pub(super) len: u64,
    /// The offset at which the padding of `file` ends, or 0.
    padded_len: u64,
    /// The number of frames written since `file` was opened.
    frame_count: u64,
    /// `None` if the log's owner stores the range of its records.
    pub(super) extent: Option<ExtentFile>,
    /// The number of the first record that has not been trimmed.
    first_number: u64,
}

impl Log {
    /// Creates an empty log in memory. [`load`](Self::load) reads what is in `directory`.
    pub(super) fn new(directory: &Path, extension: &'static str) -> Self {
        let segments = SegmentIndex { directory: directory.into(), extension, first_numbers: VecDeque::new() };
        Self {
            segments,
            end_number: 0,
            file: None,
            len: 0,
            padded_len: 0,
            frame_count: 0,
            extent: Some(ExtentFile::new(directory, extension)),
            first_number: 0,
        }
    }

    /// Creates the directory and the extent file of a new log.
    pub(super) fn create(mut self) -> io::Result<()> {
        disk::create_dir(&self.segments.directory)?;
        self.extent.iter_mut().try_for_each(|extent| extent.write(0..0)?.sync_all())?;
        disk::sync_dir(&self.segments.directory)
    }

    pub(super) fn has_segments(&self) -> Result<bool, Error> {
        Ok(!self.list_segments()?.is_empty())
    }

    pub(super) fn list_segments(&self) -> Result<Vec<u64>, Error> {
        let parse_number = |name: &String| name.strip_suffix(self.segments.extension)?.strip_suffix('.')?.parse().ok();
        Ok(disk::list_file_names(&self.segments.directory)?.iter().filter_map(parse_number).collect())
    }

    /// Validates every segment, and calls `on_record` with the header of each record. It modifies no data.
    pub(super) fn load(&mut self, mut on_record: impl FnMut(RecordHeader)) -> Result<(), Error> {
        let mut first_numbers = self.list_segments()?;
        first_numbers.sort_unstable();
        for (index, &first_number) in first_numbers.iter().enumerate() {
            let path = self.segments.get_path(first_number);
            let segment = Segment::read(&path, first_number)?;
            (self.end_number, self.len) = (segment.get_end_number(), segment.len as u64);
            if segment.has_frame_after_valid_prefix() {
                return Err(create_corruption_error(
                    &path,
                    format_args!("the frame at byte {} fails its checksum", self.len),
                ));
            }
            match first_numbers.get(index + 1) {
                Some(&next) if next == self.end_number => {}
                Some(next) => {
                    let reason =
                        format!("it stops before record {}, and the next segment starts at {next}", self.end_number);
                    return Err(create_corruption_error(&path, reason));
                }
                // A process that was killed may have written these records without syncing them.
                None => disk::private_file_options()
                    .open(&path)
                    .and_then(|file| file.sync_data())
                    .map_err(to_io_error("sync", &path))?,
            }
            segment.records.iter().map(|(header, _)| *header).for_each(&mut on_record);
        }
        self.segments.first_numbers = first_numbers.into();
        let Range { start, end } = self.extent.as_ref().map_or(Ok(0..0), ExtentFile::read)?;
        self.first_number = start;
        let Some(&last) = self.segments.first_numbers.back().filter(|_| self.segments.get_first_number() <= start)
        else {
            return if end > 0 {
                Err(create_corruption_error(&self.segments.get_path(start), "it is missing"))
            } else {
                Ok(())
            };
        };
        if self.end_number < end {
            let reason = format!("it stops before record {}, but the journal once reached {end}", self.end_number);
            return Err(create_corruption_error(&self.segments.get_path(last), reason));
        }
        Ok(())
    }

    /// Records the range of synced records, so that a later start detects if some are missing.
    pub(super) fn write_extent(&mut self) {
        // After a failed write the previous extent remains, and is still valid.
        self.extent.iter_mut().for_each(|extent| _ = extent.write(self.first_number..self.end_number));
    }

    /// Returns once all of `frame` is on disk.
    pub(super) fn append(&mut self, frame: &mut Frame) -> Result<(), AppendError> {
        let not_written = |cause| AppendError { cause, may_be_on_disk: false };
        if self.len >= SEGMENT_BYTES {
            self.roll().map_err(not_written)?;
        }
        let written = self.write_frame(&mut frame.bytes).map_err(not_written);
        let synced =
            written.and_then(|file| file.sync_data().map_err(|cause| AppendError { cause, may_be_on_disk: true }));
        if let Err(error) = synced {
            // After a failed sync, a later one can succeed although these bytes are not on disk, so truncate them.
            self.file = None;
            let is_truncated = self.open_last_segment().is_ok();
            return Err(AppendError { may_be_on_disk: error.may_be_on_disk && !is_truncated, ..error });
        }
        (self.len, self.end_number) = (self.len + frame.bytes.len() as u64, self.end_number + frame.record_count);
        self.write_extent();
        Ok(())
    }

    fn write_frame(&mut self, frame: &mut [u8]) -> io::Result<&File> {
        let len = self.len;
        disk::seal(
            frame,
            get_checksum_seed(self.segments.first_numbers.back().copied().unwrap_or(self.end_number), len),
        );
        self.open_last_segment()?;
        self.frame_count += 1;
        let frame_end = len + frame.len() as u64;
        let needs_padding = frame_end > self.padded_len
            && frame.len() <= MAX_PADDED_FRAME_BYTES
            && self.frame_count > MIN_FRAMES_BEFORE_PADDING;
        if needs_padding {
            self.padded_len = frame_end + PADDING.len() as u64;
        }
        let mut file = self.open_last_segment()?;
        file.seek(SeekFrom::Start(len))?;
        file.write_all(frame)?;
        if needs_padding {
            // The frame is valid without the padding, for which a nearly full disk may have no space.
            _ = file.write_all(&PADDING);
        }
        Ok(file)
    }

    /// Returns the last segment. If it is not open, creates it or truncates it to its synced length.
    pub(super) fn open_last_segment(&mut self) -> io::Result<&File> {
        let file = match self.file.take() {
            Some(file) => file,
            None => {
                if self.segments.first_numbers.is_empty() {
                    self.segments.first_numbers.push_back(self.end_number);
                }
                let last = self.segments.first_numbers.back().copied().unwrap_or(self.end_number);
                let file = disk::private_file_options().open(self.segments.get_path(last))?;
                file.set_len(self.len)?;
                file.sync_all()?;
                disk::sync_dir(&self.segments.directory)?;
                (self.padded_len, self.frame_count) = (0, 0);
                file
            }
        };
        Ok(self.file.insert(file))
    }

    /// Begins a new segment, unless the last is empty.
    pub(super) fn roll(&mut self) -> io::Result<()> {
        if self.len > 0 {
            // Truncates any failed write at the end of the current segment.
            self.open_last_segment()?;
            self.segments.first_numbers.push_back(self.end_number);
            (self.file, self.len) = (None, 0);
        }
        if self.segments.first_numbers.is_empty() { Ok(()) } else { self.open_last_segment().map(drop) }
    }

    /// Deletes the first segment if its records are all below `first_needed_number` and it is not the last.
    /// Returns whether it did.
    pub(super) fn trim(&mut self, first_needed_number: u64) -> io::Result<bool> {
        let Some(&next) = self.segments.first_numbers.get(1).filter(|&&next| next <= first_needed_number) else {
            return Ok(false);
        };
        self.open_last_segment()?;
        self.first_number = self.first_number.max(next);
        self.extent.iter_mut().try_for_each(|extent| extent.write(self.first_number..self.end_number)?.sync_data())?;
        disk::ignore_not_found(fs::remove_file(self.segments.get_path(self.segments.get_first_number())))?;
        self.segments.first_numbers.pop_front();
        // Sync after each deletion, or a power failure could leave a gap between segments.
        disk::sync_dir(&self.segments.directory).map(|()| true)
    }
}
