//! Directories that earlier releases wrote. Every later release must open them, so they are never written again.

use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use spoutline::listener::HttpListener;
use spoutline::sink::OutputHandle;
use spoutline::state::{Restored, Snapshot};
use spoutline::{Bolt, Job, Outcome, Output, Topology, sink, spout};

use crate::client::*;
use crate::support::*;

fn get_fixture_path() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/recovery/fixtures/format-1")
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
struct Mixed {
    nested: Option<Option<u8>>,
    outcome: Result<f64, String>,
    wide: i128,
}

/// Saves values under keys of several types, and checks that they are all restored.
struct Samples;

fn create_sample(n: u8) -> ((String, i32), Mixed) {
    let outcome = if n == 0 { Ok(0.5) } else { Err("x".repeat(100 * usize::from(n))) };
    ((format!("é{n}"), -i32::from(n)), Mixed { nested: Some(None), outcome, wide: i128::MIN })
}

impl Bolt<u64> for Samples {
    type Out = u64;

    fn execute(&mut self, n: u64, out: &mut Output<u64>) -> Outcome {
        out.emit(n);
        Ok(())
    }

    fn save(&mut self, state: &mut Snapshot) -> Outcome {
        (0..4).map(create_sample).try_for_each(|(key, value)| state.put_keyed("samples", &key, &value))
    }

    fn restore(&mut self, state: &Restored) -> Outcome {
        assert_eq!(state.keyed("samples")?, Vec::from_iter((0..4).map(create_sample)));
        Ok(())
    }
}

/// Also returns the sums of the odd and the even numbers, as a window that stays open has them.
fn start(directory: &Path, end: u64, tasks: usize) -> (Job, Client, CountingBolt, OutputHandle<(u64, i128)>) {
    let (listener, topology) = (HttpListener::bind("127.0.0.1:0").unwrap(), Topology::new("fixture"));
    let numbers = topology.spout("numbers", spout::iter(0..end).resumable(true));
    let (left, right) = numbers.merge(topology.spout("in", listener.json("/"))).bolt("samples", Samples).tee();
    let (sums, collect) = sink::collect();
    let windows = right.event_time(|_| 0i64).key_by(|n| n % 2).tasks(tasks).tumbling(86_400 * SECOND);
    let early = windows.early_results(Duration::from_millis(10)).sum(|n| *n as i64).named("sums");
    early.map(|sum| (sum.key, sum.value)).sink("collect", collect);
    let counter = CountingBolt::attach(left, tasks);
    let job = topology.start(create_drain_only_config(directory)).unwrap();
    (job, Client::connect(listener.local_addr()).unwrap(), counter, sums)
}

#[test]
#[ignore = "it wrote the fixture, and shows what is in it"]
fn write() {
    assert!(!get_fixture_path().exists(), "a new format gets a new fixture");
    let (job, mut client, _, _sums) = start(&get_fixture_path(), 50, 3);
    assert_eq!(client.post(&format_key_header("trimmed"), "[100, 101]").unwrap(), 200);
    wait_until("all have arrived", || job.report().stage("tally").unwrap().received == 52);
    job.drain(TEST_TIMEOUT).unwrap();
    let (job, mut client, _, _sums) = start(&get_fixture_path(), 50, 3);
    assert_eq!(client.post(&format_key_header("journalled"), "102").unwrap(), 200);
    assert_eq!(client.post("Content-Type: text/plain; charset=latin1\r\n", "103\n104").unwrap(), 200);
    job.abort().unwrap_err();
}

#[test]
fn format_1_opens_with_any_number_of_tasks() {
    for tasks in [1, 3, 5] {
        let directory = copy_directory(get_fixture_path());
        let (job, mut client, counter, sums) = start(directory.path(), 60, tasks);
        for repeated in ["trimmed", "journalled"] {
            assert_eq!(client.post(&format_key_header(repeated), "999").unwrap(), 200);
        }
        let mut latest = [0; 2];
        wait_until("the window has it all", || {
            sums.take().into_iter().for_each(|(key, sum)| latest[key as usize] = sum);
            latest == [870 + 306, 900 + 204]
        });
        job.drain(TEST_TIMEOUT).unwrap();
        assert_eq!(counter.get_counts(), count_once_each((0..60).chain(100..105)));
    }
}
