//! Crash-safe file operations, and the checksummed frame format.

use std::fmt::Display;
use std::fs::{self, File, OpenOptions};
use std::io::{self, Write};
use std::path::Path;

use serde::Serialize;
use serde::de::DeserializeOwned;
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use super::codec::{decode, encode};
use crate::{Error, ErrorKind, Outcome};

/// The size of a frame's header: the payload's length, its checksum, and the checksum of those two.
pub(crate) const HEADER_LEN: usize = 24;

/// Fills in the header, for which `frame` starts with `HEADER_LEN` reserved bytes. `position` seeds the header's
/// checksum, so the frame is valid only at that position.
pub(crate) fn seal(frame: &mut [u8], position: u64) {
    let (header, payload) = frame.split_at_mut(HEADER_LEN);
    header[..8].copy_from_slice(&(payload.len() as u64).to_le_bytes());
    header[8..16].copy_from_slice(&xxh3_64(payload).to_le_bytes());
    let check = xxh3_64_with_seed(&header[..16], position);
    header[16..].copy_from_slice(&check.to_le_bytes());
}

/// Returns the payload length, if `bytes` starts with a valid header.
pub(crate) fn payload_len(bytes: &[u8], position: u64) -> Option<usize> {
    let is_valid = read_u64(bytes, 2)? == xxh3_64_with_seed(&bytes[..16], position);
    read_u64(bytes, 0).filter(|_| is_valid)?.try_into().ok()
}

/// Returns the payload, if `bytes` starts with a complete frame whose checksums match.
pub(crate) fn unseal(bytes: &[u8], position: u64) -> Option<&[u8]> {
    let len = payload_len(bytes, position)?;
    bytes[HEADER_LEN..].get(..len).filter(|payload| Some(xxh3_64(payload)) == read_u64(bytes, 1))
}

/// Serializes `value` into a new frame.
pub(crate) fn frame(value: &impl Serialize) -> Outcome<Vec<u8>> {
    let mut bytes = vec![0; HEADER_LEN];
    encode(&mut bytes, value)?;
    seal(&mut bytes, 0);
    Ok(bytes)
}

pub(crate) fn unframe<V: Serialize + DeserializeOwned>(bytes: &[u8]) -> Option<V> {
    decode(&mut unseal(bytes, 0)?).ok()
}

fn read_u64(bytes: &[u8], index: usize) -> Option<u64> {
    bytes.get(index * 8..)?.first_chunk().copied().map(u64::from_le_bytes)
}

/// Returns options that create a file with mode 0600, because state can contain any data that the job received.
pub(crate) fn private_file_options() -> OpenOptions {
    let mut options = File::options();
    #[cfg(unix)]
    std::os::unix::fs::OpenOptionsExt::mode(&mut options, 0o600);
    options.write(true).create(true).truncate(false);
    options
}

/// Creates `dir` and its parents, and syncs each parent so that they survive a power failure.
pub(crate) fn create_dir(dir: &Path) -> io::Result<()> {
    if dir.is_dir() {
        return Ok(());
    }
    let parent = dir.parent().filter(|parent| !parent.as_os_str().is_empty());
    parent.map_or(Ok(()), create_dir)?;
    fs::create_dir_all(dir)?;
    sync_dir(parent.unwrap_or(Path::new(".")))
}

/// Syncs the entries of `dir`, so that they survive a power failure.
pub(crate) fn sync_dir(dir: &Path) -> io::Result<()> {
    if cfg!(unix) { File::open(dir)?.sync_all() } else { Ok(()) }
}

/// Atomically and durably replaces the file `name` in `dir` with `contents`.
pub(crate) fn replace<'a>(dir: &Path, name: &str, contents: impl IntoIterator<Item = &'a [u8]>) -> io::Result<()> {
    let temp_path = dir.join(format!("{name}.tmp"));
    let written = private_file_options().truncate(true).open(&temp_path).and_then(|mut file| {
        contents.into_iter().try_for_each(|bytes| file.write_all(bytes))?;
        file.sync_all()?;
        fs::rename(&temp_path, dir.join(name))
    });
    // Remove the temporary file: if the disk is full, the journal needs the space.
    written.inspect_err(|_| _ = fs::remove_file(&temp_path))?;
    sync_dir(dir)
}

/// Converts a `NotFound` error into `None`.
pub(crate) fn ignore_not_found<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        other => other.map(Some),
    }
}

/// Returns the file names in `dir`, or none if it does not exist.
pub(crate) fn list_file_names(dir: &Path) -> Result<Vec<String>, Error> {
    let entries = ignore_not_found(fs::read_dir(dir)).map_err(to_io_error("list", dir))?.into_iter().flatten();
    let names = entries.map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned()));
    names.collect::<io::Result<_>>().map_err(to_io_error("list", dir))
}

/// Returns a function that wraps the I/O error from `operation` on `path`.
pub(crate) fn to_io_error(operation: &str, path: &Path) -> impl Fn(io::Error) -> Error {
    move |error| Error::new(ErrorKind::Io, format!("cannot {operation} {}: {error}", path.display()))
}

pub(crate) fn create_corruption_error(path: &Path, detail: impl Display) -> Error {
    create_state_error(format!(
        "{} is damaged: {detail}; restore the state directory from a copy, or move it away to start with empty state",
        path.display()
    ))
}

/// Creates the error for a state directory that the job must not use.
pub(crate) fn create_state_error(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::State, message)
}
