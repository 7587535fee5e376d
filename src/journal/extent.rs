//! The extent file of a log: the range of record numbers that are on disk. Recovery uses it to distinguish lost records
//! from a torn write or a trim.
//!
//! The end of the range is written only after those records are synced. So an append need not sync this file: any
//! version that a crash leaves is valid. A trim does sync it, before it deletes a segment.

use std::fs::{self, File};
use std::io::{self, Seek, Write};
use std::ops::Range;
use std::path::{Path, PathBuf};

use bytes::{Buf, BufMut};

use crate::Error;
use crate::storage::disk::{self, HEADER_LEN, create_corruption_error, to_io_error};

/// The size of one copy of the range. The file has two, because a power failure can tear one.
const COPY_BYTES: usize = HEADER_LEN + 16;

#[derive(Debug)]
pub(super) struct ExtentFile {
    path: PathBuf,
    file: Option<File>,
}

impl ExtentFile {
    pub(super) fn new(directory: &Path, extension: &str) -> Self {
        Self { path: directory.join(format!("{extension}.extent")), file: None }
    }

    /// The numbers of the records that the log must have.
    pub(super) fn read(&self) -> Result<Range<u64>, Error> {
        let bytes = disk::ignore_not_found(fs::read(&self.path)).map_err(to_io_error("read", &self.path))?;
        let bytes = bytes.ok_or_else(|| create_corruption_error(&self.path, "it is missing"))?;
        let records = bytes.chunks(COPY_BYTES).find_map(|copy| {
            let mut rest = disk::unseal(copy, 0)?;
            Some(rest.try_get_u64_le().ok()?..rest.try_get_u64_le().ok()?)
        });
        records.ok_or_else(|| create_corruption_error(&self.path, "it fails its checksum"))
    }

    /// Overwrites the file in place, which succeeds even on a full disk.
    pub(super) fn write(&mut self, records: Range<u64>) -> io::Result<&File> {
        let mut copy = vec![0; HEADER_LEN];
        copy.put_u64_le(records.start);
        copy.put_u64_le(records.end);
        disk::seal(&mut copy, 0);
        let file = self.file.take().map_or_else(|| disk::private_file_options().open(&self.path), Ok)?;
        let mut file = &*self.file.insert(file);
        file.rewind()?;
        file.write_all(&copy.repeat(2)).map(|()| file)
    }
}
