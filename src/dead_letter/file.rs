//! The dead-letter files of a state directory: `set-aside/ORIGIN.jsonl`, with one record on each line.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read, Seek, SeekFrom, Write};
use std::path::Path;

use serde_json::Value;
use xxhash_rust::xxh3::xxh3_64;

use super::{Kind, Record};
use crate::storage::{disk, file_name, parse_file_name};
use crate::{Error, ErrorKind, Outcome};

const DIRECTORY: &str = "set-aside";
const EXTENSION: &str = ".jsonl";

/// Appends `lines`, each ending in a newline, to the file of stage `origin`, and syncs that file.
pub(super) fn append_lines(state_dir: &Path, origin: &str, lines: &str) -> Result<(), Error> {
    let directory = state_dir.join(DIRECTORY);
    let path = directory.join(file_name(origin) + EXTENSION);
    let append_and_sync = || {
        disk::create_dir(&directory)?;
        let mut file = disk::private_file_options().read(true).append(true).open(&path)?;
        if has_torn_line(&mut file)? {
            file.write_all(b"\n")?;
        }
        file.write_all(lines.as_bytes())?;
        file.sync_all()?;
        disk::sync_dir(&directory)
    };
    append_and_sync().map_err(disk::to_io_error("append to", &path))
}

/// Returns whether `file` ends in a partial line, from an interrupted append. That append is repeated from the
/// checkpoint.
fn has_torn_line(file: &mut File) -> io::Result<bool> {
    let mut last_byte = [b'\n'];
    if file.metadata()?.len() > 0 {
        file.seek(SeekFrom::End(-1))?;
        file.read_exact(&mut last_byte)?;
    }
    Ok(last_byte != [b'\n'])
}

/// Reads the records in the dead-letter files of `state_dir`, without duplicates. The job may be running.
///
/// Records stay in the files after they are redelivered. You may move or delete the files.
///
/// # Errors
/// `state_dir` or a file in it cannot be read, or a line is not a record.
pub fn read(state_dir: impl AsRef<Path>) -> Result<Vec<Record>, Error> {
    let (state_dir, mut records) = (state_dir.as_ref(), Vec::new());
    fs::metadata(state_dir).map_err(disk::to_io_error("read the state directory", state_dir))?;
    let directory = state_dir.join(DIRECTORY);
    let mut names = disk::list_file_names(&directory)?;
    names.sort();
    for (name, origin) in names.iter().filter_map(|name| Some((name, parse_file_name(name.strip_suffix(EXTENSION)?)))) {
        let path = directory.join(name);
        let file = File::open(&path).map_err(disk::to_io_error("open", &path))?;
        for (line_number, line) in (1..).zip(BufReader::new(file).split(b'\n')) {
            let line = line.map_err(disk::to_io_error("read", &path))?;
            records.extend(parse_line(&line, &origin).map_err(|cause| {
                let message = format!("{} line {line_number} is not a dead-letter record: {cause}", path.display());
                Error::new(ErrorKind::State, message)
            })?);
        }
    }
    let mut ids = HashSet::new();
    records.retain(|record| ids.insert(record.id.clone()));
    Ok(records)
}

fn parse_line(line: &[u8], origin: &str) -> Outcome<Vec<Record>> {
    let value: Value = match serde_json::from_slice(line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(line)) {
        // A blank line, or a partial one whose record was appended again.
        Err(error) if error.is_eof() => return Ok(Vec::new()),
        parsed => parsed?,
    };
    let Some(failed_items) = value["failed"].as_array().filter(|_| value.get("id").is_none()) else {
        return Ok(vec![serde_json::from_value(value)?]);
    };
    // Format 1 wrote one line for all failed items of a request, with no id.
    let to_record = |failed: &Value| {
        let mut data = value.clone();
        data["failed"] = Value::Array(vec![failed.clone()]);
        let mut record = Record::new(origin, Kind::Failed, failed["reason"].as_str().unwrap_or_default().into());
        record.id = format!("{:016x}", xxh3_64(format!("{origin} {} {}", value["record"], failed["item"]).as_bytes()));
        record.with_data(data)
    };
    Ok(failed_items.iter().map(to_record).collect())
}
