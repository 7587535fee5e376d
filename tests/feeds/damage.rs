//! Torn writes, which a start truncates, and corruption, which it refuses.

use std::fs;
use std::path::Path;

use tempfile::{TempDir, tempdir};

use crate::fixture::*;
use crate::support::*;

/// Returns a state directory whose feed has 0 to 3, in several frames.
fn create_stored_feed() -> TempDir {
    let directory = tempdir().unwrap();
    let fixture = Fixture::start(&directory);
    fixture.publish(0..2);
    fixture.publish(2..4);
    fixture.drain();
    directory
}

#[track_caller]
fn assert_start_names(directory: impl AsRef<Path>, path: &Path) {
    let (topology, ..) = build_topology(|numbers, sink| numbers.sink("out", sink.json(PATH)));
    assert_refused(topology, directory, &format!("{} is damaged", path.display()));
}

#[test]
fn bytes_after_the_committed_end_are_truncated() {
    let directory = create_stored_feed();
    let segment = list_segments(&directory).remove(0);
    let bytes = fs::read(&segment).unwrap();
    fs::write(&segment, [&bytes[..], &bytes[..30]].concat()).unwrap();
    fs::write(segment.with_file_name(format!("{:020}.log", 4)), "torn").unwrap();
    Fixture::start(&directory).publish(4..5);
    assert_eq!(Fixture::start(&directory).subscribe("from=backlog").read_numbers(5), [0, 1, 2, 3, 4]);
    assert_eq!(list_segments(&directory), [segment]);
}

#[test]
fn damaged_truncated_or_missing_file_is_refused_by_name() {
    let directory = create_stored_feed();
    let files = read_files(directory.path().join("feeds"));
    assert_eq!(files.len(), 4);
    for (path, bytes) in files {
        for offset in (0..bytes.len()).step_by(11).chain([bytes.len() - 1]) {
            let mut damaged = bytes.clone();
            damaged[offset] ^= 1;
            for content in [&damaged[..], &bytes[..offset]] {
                fs::write(&path, content).unwrap();
                assert_start_names(&directory, &path);
            }
        }
        fs::remove_file(&path).unwrap();
        assert_start_names(&directory, &path);
        fs::write(&path, bytes).unwrap();
    }
    assert_eq!(Fixture::start(&directory).subscribe("from=backlog").read_numbers(4), [0, 1, 2, 3]);
}

#[test]
fn discard_state_deletes_a_damaged_feed() {
    let directory = create_stored_feed();
    fs::write(&list_segments(&directory)[0], "damaged").unwrap();
    let config = create_config(&directory).discard_state("out");
    let fixture = Fixture::start_with(config, |numbers, sink| numbers.sink("out", sink.json(PATH)));
    fixture.publish(7..8);
    assert_eq!(fixture.subscribe("from=backlog").read_numbers(1), [7]);
}

#[cfg(unix)]
#[test]
fn only_the_owner_can_read_the_files() {
    use std::os::unix::fs::PermissionsExt;

    let directory = create_stored_feed();
    let files = read_files(directory.path().join("feeds"));
    let modes = Vec::from_iter(files.keys().map(|path| path.metadata().unwrap().permissions().mode() & 0o777));
    assert_eq!(modes, [0o600; 4]);
}
