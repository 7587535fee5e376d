//! Loads a journal's files at a start, and checks them against the restored checkpoint. It modifies no data.

use std::path::Path;
use std::time::{Instant, SystemTime};

use super::key_store::KeyStore;
use super::log::Log;
use super::replay::{POSITION_SECTION, Replay};
use crate::storage::disk::create_corruption_error;
use crate::storage::{Directory, Snapshot, file_name};
use crate::{Context, Outcome};

/// Creates the files of an empty journal in `directory`, and returns the snapshot that describes it.
fn create_journal(directory: &Path) -> Outcome<Snapshot> {
    ["log", "keys"].into_iter().try_for_each(|extension| Log::new(directory, extension).create())?;
    let mut snapshot = Snapshot::new(0, 1);
    snapshot.put(POSITION_SECTION, &0).map(|()| snapshot)
}

/// Returns what the previous run left on disk.
pub(super) fn recover_journal(cx: &Context, state_directory: &Directory) -> Outcome<(Log, KeyStore, Replay)> {
    let directory = state_directory.claim_journal(cx.stage(), create_journal);
    let (mut log, mut replay) = (Log::new(&directory, "log"), Replay::default());
    replay.poison_items.directory = directory.clone();
    replay.dead_letter_path = state_directory.get_path().join("set-aside").join(file_name(cx.stage()) + ".jsonl");
    let mut keys = KeyStore::new(&directory, cx.get_idempotency_key_limit());
    let (wall_clock, mut first_arrival_time) = (&cx.control.wall_clock, None);
    if let Some(state) = cx.restored() {
        replay.restore(&state)?;
        keys.load()?;
        log.load(|header| {
            header.key.into_iter().for_each(|key| keys.insert(key));
            header.arrival_time.into_iter().for_each(|time| wall_clock.raise(time));
            first_arrival_time = first_arrival_time.or(header.arrival_time);
        })?;
        replay.poison_items.load(replay.get_next_number())?;
    } else if !state_directory.is_discarded(cx.stage()) && log.has_segments()? {
        return Err(create_corruption_error(&directory, "the checkpoint is older than this journal").into());
    }
    let (stored_numbers, replay_start) = (log.segments.get_first_number()..log.end_number, replay.get_next_number());
    if stored_numbers.start > replay_start || stored_numbers.end < replay.position {
        let reason = format!("it has the records {stored_numbers:?}, and the checkpoint resumes at {replay_start}");
        return Err(create_corruption_error(&directory, reason).into());
    }

    // State format 1 trimmed a record only after copying its failed items to the dead-letter file, so the failures of
    // trimmed records can be dropped.
    replay.legacy_failures.retain(|&((number, _), _)| number >= stored_numbers.start);
    // Records without an arrival time precede all that have one.
    replay.min_arrival_time = first_arrival_time.unwrap_or_else(|| wall_clock.read(Instant::now(), SystemTime::now()));
    (replay.segments, replay.end_number) = (log.segments.clone(), log.end_number);
    Ok((log, keys, replay))
}
