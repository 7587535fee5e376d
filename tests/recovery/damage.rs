//! A torn write in a journal is recovered, and the loss of acknowledged records refuses the start.

use std::fs;
use std::path::PathBuf;

use tempfile::{TempDir, tempdir};

use crate::client::*;
use crate::support::*;

#[track_caller]
fn assert_start_refused(directory: &TempDir, expected_text: &str) {
    assert_refused(create_listener_topology(|numbers| numbers).0, directory, expected_text);
}

/// The files of the route's journal with this `extension`, oldest first, and what is in each.
fn read_files_with_extension(directory: &TempDir, extension: &str) -> Vec<(PathBuf, Vec<u8>)> {
    read_files(directory).into_iter().filter(|(path, _)| path.extension() == Some(extension.as_ref())).collect()
}

/// A directory with the requests 0 and 1 in its checkpoint, their keys in a frame each, and 2 in its journal.
fn create_trimmed_crashed_directory() -> TempDir {
    let directory = tempdir().unwrap();
    for n in 0..3 {
        let server = Server::start(create_drain_only_config(&directory));
        assert_eq!(server.post(&format_key_header(n), n.to_string()), 200);
        if n < 2 { _ = server.drain() } else { server.abort() }
    }
    directory
}

#[test]
fn a_tail_torn_at_any_byte_is_recovered() {
    let directory = tempdir().unwrap();
    let server = Server::start(create_drain_only_config(&directory));
    (0..2).for_each(|n| server.post_expecting_200(n.to_string()));
    let before = copy_directory(&directory);
    server.post_expecting_200("2");
    server.abort();
    let [(path, original)] = &read_segments(&directory)[..] else { panic!() };
    let frame = original.len() / 3;
    for len in (2 * frame..=original.len()).rev().step_by(2) {
        let copy = copy_directory(&before);
        // A power failure may also leave zeros where the rest should be.
        let torn = [&original[..len], &vec![0; len % 4 * 50]].concat();
        fs::write(copy.path().join(path.strip_prefix(&directory).unwrap()), torn).unwrap();
        let server = Server::start(create_drain_only_config(&copy));
        server.post_expecting_200("9");
        server.abort();
        let complete_records = (0..(len / frame) as u64).chain([9]);
        assert_eq!(Server::start(create_config(&copy)).drain(), count_once_each(complete_records), "at {len}");
    }
}

#[test]
fn acknowledged_requests_and_keys_that_are_damaged_or_truncated_at_any_byte_are_refused() {
    for (directory, extension) in [
        (create_crashed_directory(), "log"),
        (create_trimmed_crashed_directory(), "log"),
        (create_trimmed_crashed_directory(), "keys"),
    ] {
        let (path, original) = read_files_with_extension(&directory, extension).pop().unwrap();
        for offset in 0..original.len() {
            let mut flipped = original.clone();
            flipped[offset] ^= 0x10;
            for damaged in [&flipped, &original[..offset]] {
                fs::write(&path, damaged).unwrap();
                assert_start_refused(&directory, &format!("{} is damaged", path.display()));
            }
        }
    }
}

#[test]
fn the_loss_of_any_files_is_refused_unless_all_are_missing() {
    for directory in [create_crashed_directory(), create_trimmed_crashed_directory()] {
        let mut all = read_files(&directory);
        all.retain(|path, _| !path.ends_with("lock"));
        for lost in 1..(1 << all.len()) - 1 {
            for (index, (path, bytes)) in all.iter().enumerate() {
                _ = if lost >> index & 1 == 1 { fs::remove_file(path) } else { fs::write(path, bytes) };
            }
            assert_start_refused(&directory, "is damaged");
        }
    }
    let directory = create_crashed_directory();
    fs::remove_dir_all(directory.path().join("journal")).unwrap();
    assert_start_refused(&directory, "extent is damaged: it is missing");
}

#[test]
fn the_loss_of_any_one_of_several_segments_is_refused() {
    let directory = tempdir().unwrap();
    let config = || create_drain_only_config(&directory).idempotency_keys(3);
    // Keys fill a segment slowly, so the next is begun for them: an empty one, as a crash can leave.
    for n in 0..6 {
        let server = Server::start(config());
        assert_eq!(server.post(&format_key_header(n), n.to_string()), 200);
        server.drain();
        if n < 5 {
            fs::write(directory.path().join(format!("journal/in/{:020}.keys", n + 1)), "").unwrap();
        }
    }
    let server = Server::start(config());
    (6..32).for_each(|n| server.post_expecting_200(format!("{n}{}", " ".repeat(700 << 10))));
    server.abort();
    for extension in ["keys", "log"] {
        let all = read_files_with_extension(&directory, extension);
        assert_eq!(all.len(), 3);
        for (path, bytes) in all {
            fs::remove_file(&path).unwrap();
            assert_start_refused(&directory, &format!(".{extension} is damaged"));
            fs::write(path, bytes).unwrap();
        }
    }
    // Trimmed segments do not count as missing, even with a higher key limit.
    assert_eq!(Server::start(create_drain_only_config(&directory)).drain(), count_once_each(0..32));
}

#[test]
fn an_older_checkpoint_than_the_journal_needs_is_refused() {
    let directory = create_crashed_directory();
    let (path, old) = (directory.path().join("checkpoint"), fs::read(directory.path().join("checkpoint")).unwrap());
    Server::start(create_config(&directory)).drain();
    fs::write(path, old).unwrap();
    assert_start_refused(&directory, "the checkpoint resumes at");
}

#[test]
fn an_extent_that_a_power_failure_left_old_or_torn_refuses_nothing() {
    let directory = tempdir().unwrap();
    let server = Server::start(create_drain_only_config(&directory));
    server.post_expecting_200("0");
    let path = directory.path().join("journal/in/log.extent");
    let old = fs::read(&path).unwrap();
    server.post_expecting_200("1");
    server.abort();
    let new = fs::read(&path).unwrap();
    for offset in (0..new.len()).step_by(7) {
        let copy = copy_directory(&directory);
        fs::write(copy.path().join("journal/in/log.extent"), [&new[..offset], &old[offset..]].concat()).unwrap();
        assert_eq!(Server::start(create_config(&copy)).drain(), count_once_each(0..2));
    }
    fs::write(&path, vec![0; new.len()]).unwrap();
    assert_start_refused(&directory, "log.extent is damaged: it fails its checksum");
}
