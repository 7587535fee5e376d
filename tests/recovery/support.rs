//! The stateful bolt and the helpers that these tests share.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use parking_lot::Mutex;
use spoutline::state::{Restored, Snapshot};
use spoutline::testing::TestJob;
use spoutline::{Bolt, Config, Context, Outcome, Output, Report, Stream, Topology, sink};

pub use crate::wait::{TEST_TIMEOUT, wait_until};

pub const SECOND: Duration = Duration::from_secs(1);

/// How often each number has been seen.
pub type Counts = BTreeMap<u64, u64>;

/// Counts numbers, keeps the counts in its state, and publishes them when it closes.
#[derive(Clone, Default)]
pub struct CountingBolt {
    counts: Counts,
    final_counts: Arc<Mutex<Counts>>,
}

impl CountingBolt {
    /// Ends `stream` in a stage called `counter`.
    pub fn attach(stream: Stream<u64>, tasks: usize) -> Self {
        let counter = Self::default();
        stream.by_key(|n| *n).tasks(tasks).bolt("tally", counter.clone()).sink("end", sink::discard());
        counter
    }

    /// The counts of all its tasks when the job ended.
    pub fn get_counts(&self) -> Counts {
        self.final_counts.lock().clone()
    }
}

impl Bolt<u64> for CountingBolt {
    type Out = ();

    fn execute(&mut self, n: u64, _: &mut Output<()>) -> Outcome {
        *self.counts.entry(n).or_default() += 1;
        Ok(())
    }

    fn save(&mut self, state: &mut Snapshot) -> Outcome {
        self.counts.iter().try_for_each(|(n, count)| state.put_keyed("counts", n, count))
    }

    fn restore(&mut self, state: &Restored) -> Outcome {
        self.counts.extend(state.keyed::<u64, u64>("counts")?);
        Ok(())
    }

    fn close(&mut self, _: &Context) -> Outcome {
        for (&n, &count) in &self.counts {
            assert_eq!(self.final_counts.lock().insert(n, count), None, "two tasks have {n}");
        }
        Ok(())
    }
}

pub fn count_once_each(numbers: impl IntoIterator<Item = u64>) -> Counts {
    numbers.into_iter().map(|n| (n, 1)).collect()
}

pub fn create_config(directory: impl AsRef<Path>) -> Config {
    Config::default().pinning(false).state_dir(directory.as_ref())
}

/// The job on a virtual clock. Dropping it is a crash.
pub fn start_simulation(topology: Topology, seed: u64, config: Config) -> TestJob {
    TestJob::with(topology, seed, config, SystemTime::UNIX_EPOCH).unwrap()
}

pub fn get_metric(report: &Report, name: &str) -> f64 {
    let samples = report.metrics.samples().iter().filter(|sample| sample.name == name);
    samples.map(|sample| sample.value).reduce(|a, b| a + b).unwrap_or_else(|| panic!("no {name}"))
}

/// Every file under `directory`, with its contents.
pub fn read_files(directory: impl AsRef<Path>) -> BTreeMap<PathBuf, Vec<u8>> {
    let mut found = BTreeMap::new();
    for entry in std::fs::read_dir(directory).into_iter().flatten() {
        let path = entry.unwrap().path();
        if path.is_dir() {
            found.extend(read_files(path));
        } else if let Ok(bytes) = std::fs::read(&path) {
            found.insert(path, bytes);
        }
    }
    found
}

/// A new directory with the same files as `directory`.
pub fn copy_directory(directory: impl AsRef<Path>) -> tempfile::TempDir {
    let copy = tempfile::tempdir().unwrap();
    for (path, bytes) in read_files(&directory) {
        let path = copy.path().join(path.strip_prefix(&directory).unwrap());
        std::fs::create_dir_all(path.parent().unwrap()).and_then(|()| std::fs::write(path, bytes)).unwrap();
    }
    copy
}

/// Checks that the start is refused for its state, with `expected_text` in the error, and that `directory` is unchanged.
#[track_caller]
pub fn assert_refused(topology: Topology, directory: impl AsRef<Path>, expected_text: &str) {
    let before = read_files(&directory);
    let error = topology.start(create_config(&directory)).expect_err("the job started");
    assert!(error.to_string().contains(expected_text), "{error}");
    assert_eq!(error.kind(), spoutline::ErrorKind::State, "{error}");
    assert!(read_files(&directory) == before, "the directory was altered");
}
