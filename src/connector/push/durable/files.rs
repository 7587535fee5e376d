//! The files of one durable feed: loading them into a backlog, and compacting the log. `docs/format.md` has the layout.

use std::fs;
use std::path::{Path, PathBuf};

use bytes::{Buf, BufMut};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::record::{decode_item, get_key_id};
use crate::Error;
use crate::connector::push::backlog::Backlog;
use crate::connector::push::backlog::restore::ConsumedPositions;
use crate::connector::push::framing::{EventId, create_run_id};
use crate::connector::push::settings::PathSettings;
use crate::journal::{LogReader, OutputLog, SEGMENT_BYTES};
use crate::storage::disk::{self, HEADER_LEN, create_corruption_error, ignore_not_found, to_io_error};

const RUNS: &str = "runs";
const LATEST: &str = "latest";
const CONSUMED: &str = "consumed";

/// The number of runs whose ids stay valid. A run that commits no item does not count.
const MAX_RUNS: usize = 4096;

/// The content of the file [`LATEST`]: the latest item of each key among those that were trimmed from the log.
#[derive(Default)]
struct LatestItems<'a> {
    /// The number of the log's first record. An item's sequence number is its record number plus 1.
    first_number: u64,
    /// The highest sequence number of a key's latest item that was omitted because of the limits.
    discarded_seq: u64,
    /// Each item's sequence number and record, oldest first.
    records: Vec<(u64, &'a [u8])>,
}

impl<'a> LatestItems<'a> {
    fn parse(bytes: &'a [u8], path: &Path) -> Result<Self, Error> {
        let parse = || {
            let mut rest = disk::unseal(bytes, 0)?;
            let (first_number, discarded_seq) = (rest.try_get_u64_le().ok()?, rest.try_get_u64_le().ok()?);
            let mut records = Vec::new();
            while !rest.is_empty() {
                let (seq, len) = (rest.try_get_u64_le().ok()?, rest.try_get_u64_le().ok()?);
                records.push((seq, rest.split_off(..usize::try_from(len).ok()?)?));
            }
            Some(Self { first_number, discarded_seq, records })
        };
        parse().ok_or_else(|| create_corruption_error(path, "it fails its checksum"))
    }

    fn encode(&self) -> Vec<u8> {
        let mut bytes = vec![0; HEADER_LEN];
        bytes.put_u64_le(self.first_number);
        bytes.put_u64_le(self.discarded_seq);
        for &(seq, record) in &self.records {
            bytes.put_u64_le(seq);
            bytes.put_u64_le(record.len() as u64);
            bytes.put_slice(record);
        }
        disk::seal(&mut bytes, 0);
        bytes
    }
}

/// The latest item of one key, during a compaction.
struct LatestItem {
    seq: u64,
    payload_bytes: usize,
    record: Vec<u8>,
}

#[derive(Debug)]
pub(super) struct FeedFiles {
    pub(super) directory: PathBuf,
    pub(super) log: OutputLog,
    settings: PathSettings,
    /// The first id of each run, the current one included.
    runs: Vec<EventId>,
    /// The `first_number` and the size of the file [`LATEST`].
    first_number: u64,
    latest_bytes: u64,
    /// The content of the file [`CONSUMED`].
    consumed: ConsumedPositions,
}

impl FeedFiles {
    /// Creates an empty feed in `directory`.
    pub(super) fn create(directory: &Path, settings: PathSettings) -> Result<(Self, Backlog), Error> {
        disk::create_dir(directory).map_err(to_io_error("make", directory))?;
        let files = Self {
            directory: directory.into(),
            log: OutputLog::new(directory),
            settings,
            runs: vec![EventId { run: create_run_id(), seq: 0 }],
            first_number: 0,
            latest_bytes: 0,
            consumed: ConsumedPositions::default(),
        };
        files.write_runs()?;
        files.write_value(CONSUMED, &files.consumed)?;
        files.write_file(LATEST, &LatestItems::default().encode())?;
        let backlog = Backlog::new(files.runs[0].run, settings);
        Ok((files, backlog))
    }

    /// Rebuilds the backlog of the feed in `directory`, which has `item_count` committed items. It modifies no file.
    pub(super) fn load(directory: &Path, item_count: u64, settings: PathSettings) -> Result<(Self, Backlog), Error> {
        let ids: Vec<String> = read_value(&directory.join(RUNS))?;
        let runs = ids.iter().map(|id| EventId::parse(id)).collect::<Option<Vec<_>>>();
        let mut runs = runs.ok_or_else(|| create_corruption_error(&directory.join(RUNS), "an id is malformed"))?;
        // A new run id for each start keeps ids unique even if the directory is an older copy.
        runs.retain(|first_id| first_id.seq <= item_count);
        runs.push(EventId { run: create_run_id(), seq: item_count + 1 });
        runs.drain(..runs.len().saturating_sub(MAX_RUNS));

        let path = directory.join(LATEST);
        let bytes = read_file(&path)?;
        let LatestItems { first_number, discarded_seq, records } = LatestItems::parse(&bytes, &path)?;
        if first_number > item_count {
            let reason = format!("it covers {first_number} items, and the checkpoint only {item_count}");
            return Err(create_corruption_error(&path, reason));
        }
        let mut backlog = Backlog::with_history(runs.clone(), discarded_seq, settings);
        for (seq, record) in records {
            backlog.restore_retained(seq, &decode_item(record, &path)?);
        }
        backlog.skip_to(first_number + 1);
        let log = OutputLog::load(directory, first_number..item_count, |record| {
            backlog.push(&decode_item(record, directory)?);
            backlog.trim();
            Ok(())
        })?;
        let consumed = read_value(&directory.join(CONSUMED))?;
        backlog.finish_restore(&consumed, settings);
        let (directory, latest_bytes) = (directory.into(), bytes.len() as u64);
        Ok((Self { directory, log, settings, runs, first_number, latest_bytes, consumed }, backlog))
    }

    /// Deletes the uncommitted items of a loaded feed, and stores the id of the current run.
    pub(super) fn begin_run(&mut self) -> Result<(), Error> {
        self.log.truncate()?;
        self.write_runs()
    }

    fn write_runs(&self) -> Result<(), Error> {
        self.write_value(RUNS, &Vec::from_iter(self.runs.iter().map(EventId::to_string)))
    }

    /// Stores `consumed`, unless the file already has it.
    pub(super) fn write_consumed(&mut self, consumed: &ConsumedPositions) -> Result<(), Error> {
        if *consumed != self.consumed {
            self.write_value(CONSUMED, consumed)?;
            self.consumed = consumed.clone();
        }
        Ok(())
    }

    /// Deletes some of the segments whose items are all before `first_seq`, after merging the latest item of each key
    /// into the file [`LATEST`]. Returns whether it did.
    ///
    /// It waits until those segments are as large as that file, so that rewriting it at most doubles the bytes written.
    pub(super) fn compact(&mut self, first_seq: u64) -> Result<bool, Error> {
        self.log.trim(self.first_number)?;
        let segment_count = self.latest_bytes.div_ceil(SEGMENT_BYTES).max(1) as usize;
        let Some(end_number) = self.log.list_segments().nth(segment_count).filter(|&number| number < first_seq) else {
            return Ok(false);
        };
        let path = self.directory.join(LATEST);
        let bytes = read_file(&path)?;
        let LatestItems { mut discarded_seq, records, .. } = LatestItems::parse(&bytes, &path)?;

        let mut by_key = foldhash::HashMap::<Box<[u8]>, LatestItem>::default();
        let mut insert = |seq: u64, record: &[u8]| -> Result<(), Error> {
            let item = decode_item(record, &self.directory)?;
            let (key_id, payload_bytes) = (get_key_id(record, &item), item.payload.len());
            if let Some(latest) = by_key.get_mut(key_id) {
                (latest.seq, latest.payload_bytes) = (seq, payload_bytes);
                record.clone_into(&mut latest.record);
            } else {
                by_key.insert(key_id.into(), LatestItem { seq, payload_bytes, record: record.into() });
            }
            Ok(())
        };
        records.into_iter().try_for_each(|(seq, record)| insert(seq, record))?;
        let mut reader = LogReader::at_segment(self.first_number);
        (self.first_number..end_number).try_for_each(|number| insert(number + 1, reader.read_record(&self.log)?))?;

        let (capacity, mut payload_bytes) = (self.settings.get_stored_latest_capacity(), 0);
        let mut newest_first = Vec::from_iter(by_key.values());
        newest_first.sort_unstable_by_key(|item| std::cmp::Reverse(item.seq));
        let mut records = Vec::new();
        for item in newest_first {
            payload_bytes += item.payload_bytes;
            if records.len() == capacity.items || payload_bytes > capacity.bytes {
                discarded_seq = discarded_seq.max(item.seq);
                break;
            }
            records.push((item.seq, &item.record[..]));
        }
        records.reverse();

        let bytes = LatestItems { first_number: end_number, discarded_seq, records }.encode();
        self.write_file(LATEST, &bytes)?;
        (self.first_number, self.latest_bytes) = (end_number, bytes.len() as u64);
        self.log.trim(end_number).map(|()| true)
    }

    fn write_value(&self, name: &str, value: &impl Serialize) -> Result<(), Error> {
        let bytes = disk::frame(value).map_err(std::io::Error::other);
        self.write_file(name, &bytes.map_err(to_io_error("write", &self.directory.join(name)))?)
    }

    fn write_file(&self, name: &str, bytes: &[u8]) -> Result<(), Error> {
        disk::replace(&self.directory, name, [bytes]).map_err(to_io_error("write", &self.directory.join(name)))
    }
}

fn read_file(path: &Path) -> Result<Vec<u8>, Error> {
    let bytes = ignore_not_found(fs::read(path)).map_err(to_io_error("read", path))?;
    bytes.ok_or_else(|| create_corruption_error(path, "it is missing"))
}

fn read_value<V: Serialize + DeserializeOwned>(path: &Path) -> Result<V, Error> {
    disk::unframe(&read_file(path)?).ok_or_else(|| create_corruption_error(path, "it fails its checksum"))
}
