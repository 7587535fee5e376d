//! A state directory: its lock, its version and its checkpoint file. `docs/format.md` has the layout.

use std::collections::BTreeMap;
use std::fmt::Write as _;
use std::fs::{self, File, TryLockError};
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

use super::Snapshot;
use super::disk::{self, HEADER_LEN, create_corruption_error, create_state_error, ignore_not_found, to_io_error};
use super::snapshot::Section;
use crate::Error;

/// The version of the format that this release writes, and the newest that it reads.
const VERSION: u64 = 2;
const VERSION_PREFIX: &str = "spoutline state format ";

const FORMAT: &str = "format";
const CHECKPOINT: &str = "checkpoint";
const JOURNALS: &str = "journal";

/// The snapshot of each task, by stage name.
pub(super) type Stages = BTreeMap<String, Vec<Snapshot>>;

/// The header of a checkpoint file: for each stage and task, the sections that follow.
type Manifest = BTreeMap<String, Vec<Vec<SectionEntry>>>;

#[derive(Serialize, Deserialize)]
struct SectionEntry {
    name: String,
    keyed: bool,
    entries: u64,
    bytes: u64,
    checksum: u64,
}

/// A state directory that this job has locked exclusively.
#[derive(Debug)]
pub(crate) struct Store {
    dir: PathBuf,
    lock: File,
}

impl Store {
    /// Creates `dir` if necessary, locks it and checks its format version.
    pub(super) fn open(dir: &Path) -> Result<Self, Error> {
        // The host may change its working directory.
        let dir = std::path::absolute(dir).map_err(to_io_error("use as a state directory", dir))?;
        disk::create_dir(&dir).map_err(to_io_error("make the state directory", &dir))?;
        let path = dir.join("lock");
        let lock = disk::private_file_options().open(&path).map_err(to_io_error("open", &path))?;
        lock.try_lock().map_err(|error| match error {
            TryLockError::Error(error) => to_io_error("lock", &path)(error),
            TryLockError::WouldBlock => create_state_error(format!(
                "the state directory {} is in use by another job or process; give each its own",
                dir.display()
            )),
        })?;
        let store = Self { dir, lock };
        store.check_version().map(|()| store)
    }

    fn check_version(&self) -> Result<(), Error> {
        let path = self.dir.join(FORMAT);
        let Some(text) = ignore_not_found(fs::read(&path)).map_err(to_io_error("read", &path))? else { return Ok(()) };
        let text = String::from_utf8_lossy(&text);
        match text.trim_end().strip_prefix(VERSION_PREFIX).and_then(|number| number.parse().ok()) {
            Some(1..=VERSION) => Ok(()),
            Some(newer) if newer > VERSION => Err(create_state_error(format!(
                "the state directory {} has format {newer}, which is newer than this release's {VERSION}; \
                 run a newer release of spoutline",
                self.dir.display()
            ))),
            _ => Err(create_corruption_error(&path, "it names no version")),
        }
    }

    pub(super) fn has_version(&self) -> bool {
        self.dir.join(FORMAT).exists()
    }

    /// Writes an empty checkpoint if the directory is new, and then this release's format version.
    pub(super) fn write_version(&self) -> Result<(), Error> {
        let (path, text) = (self.dir.join(FORMAT), format!("{VERSION_PREFIX}{VERSION}\n"));
        if !self.has_version() {
            self.save([])?;
        } else if fs::read(&path).is_ok_and(|stored| stored == text.as_bytes()) {
            return Ok(());
        }
        disk::replace(&self.dir, FORMAT, [text.as_bytes()]).map_err(to_io_error("write", &path))
    }

    pub(crate) fn dir(&self) -> &Path {
        &self.dir
    }

    /// Returns the directory that has a subdirectory for each stage with a journal.
    pub(super) fn get_journal_root(&self) -> PathBuf {
        self.dir.join(JOURNALS)
    }

    /// Reads and checks the whole checkpoint. A new directory has no stages.
    pub(super) fn load(&self) -> Result<Stages, Error> {
        let stages = self.read_checkpoint()?;
        let is_new = stages.is_empty() && !self.get_journal_root().exists();
        if is_new || self.has_version() {
            Ok(stages)
        } else {
            Err(create_corruption_error(&self.dir.join(FORMAT), "it is missing"))
        }
    }

    fn read_checkpoint(&self) -> Result<Stages, Error> {
        let path = self.dir.join(CHECKPOINT);
        let unreadable = to_io_error("read", &path);
        let Some(file) = ignore_not_found(File::open(&path)).map_err(&unreadable)? else {
            return if self.has_version() {
                Err(create_corruption_error(&path, "it is missing"))
            } else {
                Ok(Stages::new())
            };
        };
        let mut remaining = file.metadata().map_err(&unreadable)?.len();
        let mut take = |len: u64| {
            remaining = remaining.checked_sub(len).ok_or_else(|| create_corruption_error(&path, "it is truncated"))?;
            let mut bytes = vec![0; len as usize];
            (&file).read_exact(&mut bytes).map_err(&unreadable).map(|()| bytes)
        };
        let checksum_error = |part: &str| create_corruption_error(&path, format_args!("{part} fails its checksum"));

        let mut frame = take(HEADER_LEN as u64)?;
        let len = disk::payload_len(&frame, 0).ok_or_else(|| checksum_error("its header"))?;
        frame.extend(take(len as u64)?);
        let manifest: Manifest = disk::unframe(&frame).ok_or_else(|| checksum_error("its manifest"))?;
        let mut stages = Stages::new();
        for (stage, tasks) in manifest {
            let (count, mut snapshots) = (tasks.len(), Vec::new());
            for (index, section_entries) in tasks.into_iter().enumerate() {
                let mut snapshot = Snapshot::new(index, count);
                for SectionEntry { name, keyed, entries, bytes, checksum } in section_entries {
                    let bytes = take(bytes)?;
                    if xxh3_64(&bytes) != checksum {
                        return Err(checksum_error(&format!("section `{name}` of stage `{stage}`")));
                    }
                    let read = false.into();
                    snapshot.sections.push(Section { name, keyed, entries, bytes, read });
                }
                snapshots.push(snapshot);
            }
            stages.insert(stage, snapshots);
        }
        if remaining == 0 { Ok(stages) } else { Err(create_corruption_error(&path, "it has bytes past its end")) }
    }

    /// Durably replaces the checkpoint, and returns its size in bytes. Stages that saved nothing are omitted.
    pub(super) fn save<'a>(
        &self,
        stages: impl IntoIterator<Item = (&'a str, Vec<&'a Snapshot>)>,
    ) -> Result<u64, Error> {
        let stages: BTreeMap<_, _> =
            stages.into_iter().filter(|(_, tasks)| !tasks.iter().all(|task| task.is_empty())).collect();
        let list = |section: &Section| SectionEntry {
            name: section.name.clone(),
            keyed: section.keyed,
            entries: section.entries,
            bytes: section.bytes.len() as u64,
            checksum: xxh3_64(&section.bytes),
        };
        let section_entries = |task: &&Snapshot| task.iter_nonempty().map(list).collect();
        let manifest: Manifest =
            stages.iter().map(|(&stage, tasks)| (stage.into(), tasks.iter().map(section_entries).collect())).collect();
        let path = self.dir.join(CHECKPOINT);
        let frame = disk::frame(&manifest).map_err(io::Error::other).map_err(to_io_error("write", &path))?;

        let sections = stages.values().flatten().flat_map(|task| task.iter_nonempty());
        let mut contents = vec![&frame[..]];
        contents.extend(sections.map(|section| &section.bytes[..]));
        let size = contents.iter().map(|bytes| bytes.len() as u64).sum();
        disk::replace(&self.dir, CHECKPOINT, contents).map_err(to_io_error("write", &path)).map(|()| size)
    }
}

/// Unlocks explicitly: closing the file keeps the lock while a child process is between `fork` and `exec`.
impl Drop for Store {
    fn drop(&mut self) {
        let _ = self.lock.unlock();
    }
}

/// Encodes a stage name as a file name that is unique even on a case-insensitive file system.
pub(crate) fn file_name(stage: &str) -> String {
    stage.bytes().fold(String::new(), |mut name, byte| {
        match byte {
            b'a'..=b'z' | b'0'..=b'9' | b'-' | b'_' => name.push(byte.into()),
            _ => _ = write!(name, "%{byte:02x}"),
        }
        name
    })
}

/// Returns the stage name whose [`file_name`] is `name`.
pub(crate) fn parse_file_name(name: &str) -> String {
    percent_encoding::percent_decode_str(name).decode_utf8_lossy().into_owned()
}
