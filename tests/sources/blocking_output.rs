//! What a blocked spout's last call emitted besides tuples, and what the log says when a drain detaches it.

use std::time::Duration;

use crossbeam_channel::{Receiver, unbounded};
use parking_lot::Mutex;
use serde_json::json;
use spoutline::dead_letter::{self, Kind};
use spoutline::{Emitter, Next, Outcome, Spout, Topology, Watermark, sink, spout};
use tempfile::tempdir;

use crate::support::*;

/// Emits a timestamp, a watermark and a dead letter for each timestamp that it receives.
struct TimestampReader(Receiver<i64>);

impl Spout for TimestampReader {
    type Item = i64;

    fn is_blocking(&self) -> bool {
        true
    }

    fn is_live(&self) -> bool {
        false
    }

    fn next(&mut self, out: &mut Emitter<i64>) -> Outcome<Next> {
        let Ok(timestamp) = self.0.recv() else { return Ok(Next::Done) };
        out.emit(timestamp);
        out.watermark(0, Watermark { at: timestamp + 1_000, quiet: false });
        out.dead_letter(Kind::Undecodable, "not a timestamp", json!({ "line": "x" }));
        Ok(Next::More)
    }
}

#[test]
fn watermarks_and_dead_letters_leave_a_spout_that_then_blocks() {
    let (directory, (sender, receiver), topology) = (tempdir().unwrap(), unbounded(), Topology::new("test"));
    let (rows, collect) = sink::collect();
    let events = topology.spout("in", TimestampReader(receiver)).event_time(|&timestamp| timestamp);
    events.tumbling(Duration::from_secs(1)).count().sink("out", collect);
    let job = topology.start(create_config(&directory)).unwrap();
    sender.send(500).unwrap();
    assert_eq!(rows.recv_timeout(TIMEOUT).map(|row| (row.start, row.value)), Some((0, 1)));
    wait_until("the record", || dead_letter::read(directory.path()).is_ok_and(|records| records.len() == 1));
    drop(sender);
    job.join().unwrap();
}

struct WarningLog(Mutex<Vec<String>>);

impl log::Log for WarningLog {
    fn enabled(&self, _: &log::Metadata) -> bool {
        true
    }

    fn log(&self, record: &log::Record) {
        self.0.lock().push(record.args().to_string());
    }

    fn flush(&self) {}
}

#[test]
fn a_drain_warns_of_a_blocked_call_only_if_its_output_cannot_be_read_again() {
    static WARNINGS: WarningLog = WarningLog(Mutex::new(Vec::new()));
    log::set_logger(&WARNINGS).unwrap();
    log::set_max_level(log::LevelFilter::Warn);
    for (stage, is_resumable) in [("one-shot-pipe", false), ("resumable-pipe", true)] {
        let (directory, topology) = (tempdir().unwrap(), Topology::new("test"));
        let ((_sender, receiver), (call_sender, calls)) = (unbounded::<u8>(), unbounded());
        let items = std::iter::from_fn(move || call_sender.send(()).ok().and_then(|()| receiver.recv().ok()));
        topology.spout(stage, spout::iter(items).blocking().resumable(is_resumable)).sink("out", sink::discard());
        let job = topology.start(create_config(&directory)).unwrap();
        calls.recv_timeout(TIMEOUT).unwrap();
        job.drain(TIMEOUT).unwrap();
        let warning_count = WARNINGS.0.lock().iter().filter(|warning| warning.contains(stage)).count();
        assert_eq!(warning_count, usize::from(!is_resumable));
    }
}
