//! A window's dead letters: rejected events and failed rows, and their redelivery.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use serde_json::json;
use spoutline::dead_letter::{Kind, Record};
use spoutline::sink::OutputHandle;
use spoutline::testing::feed;
use spoutline::window::Windowed;
use spoutline::{Config, Stream, Topology};

use crate::support::{Event, Fixture, NOW, collect, final_result, keyed, ms, start};

type Row = Windowed<u8, u64>;

/// A job whose rows pass a stage that fails them permanently while `is_failing` is set.
struct DeadLetterFixture {
    inner: Fixture<Row>,
    records: OutputHandle<Record>,
    is_failing: Arc<AtomicBool>,
}

impl DeadLetterFixture {
    fn new(build: impl FnOnce(Stream<Event>) -> Stream<Row>) -> Self {
        let (topology, (input, spout)) = (Topology::new("records"), feed());
        let is_failing = Arc::new(AtomicBool::new(false));
        let flag = is_failing.clone();
        let rows = build(topology.spout("input", spout))
            .try_map(move |row| if flag.load(Relaxed) { Err(spoutline::permanent("refused")) } else { Ok(row) });
        let (output, records) = (collect(rows, "rows"), collect(topology.dead_letters(), "records"));
        Self {
            inner: Fixture { feeds: [input], output, job: start(topology, 1, Config::default()) },
            records,
            is_failing,
        }
    }

    /// Sends events of key 1, with time for a revision after each. Returns the rows.
    fn send_all(&mut self, times: &[i64]) -> Vec<Row> {
        times.iter().flat_map(|&at| [self.inner.send(1, at), self.inner.advance(100)].concat()).collect()
    }

    /// Sends events whose rows fail, and returns the records.
    fn send_failing(&mut self, times: &[i64]) -> Vec<Record> {
        self.is_failing.store(true, Relaxed);
        assert_eq!(self.send_all(times), []);
        self.is_failing.store(false, Relaxed);
        self.records.take()
    }

    fn redeliver(&mut self, records: Vec<Record>) -> Vec<Row> {
        // Round-trip through JSON, like a record from an earlier run.
        let records = records.iter().map(|record| serde_json::from_str::<Record>(&record.to_string()).unwrap());
        assert!(self.inner.job.handle().redeliver(records).is_empty());
        self.inner.advance(100)
    }
}

#[test]
fn a_rejected_event_is_a_record_with_its_key_time_and_state() {
    let mut fixture = DeadLetterFixture::new(|events| {
        keyed(events).lag(ms(0)).named("counts").tumbling(ms(1_000)).retention_bytes(0).count()
    });
    assert_eq!(fixture.send_all(&[0, 5_000, 7]), [final_result(1, 0, 1_000, 1)]);
    let records = fixture.records.take();
    let [record] = &records[..] else { panic!("{records:?}") };
    assert_eq!((record.kind, record.stage.as_str()), (Kind::Late, "counts"));
    assert_eq!([&record.data["key"], &record.data["at"], &record.data["state"]], [&json!(1), &json!(7), &json!(1)]);
    assert!(record.reason.contains("retention_bytes"), "{record}");

    assert_eq!(fixture.redeliver(records), []);
    assert_eq!(fixture.records.take().len(), 1);
}

#[test]
fn a_late_event_that_would_move_or_merge_emitted_sessions_is_a_record() {
    let mut fixture = DeadLetterFixture::new(|events| keyed(events).lag(ms(0)).sessions(ms(1_000)).count());
    assert_eq!(fixture.send_all(&[0, 1_500, 9_000]), [final_result(1, 0, 1_000, 1), final_result(1, 1_500, 2_500, 1)]);
    assert_eq!(fixture.send_all(&[-1, 501, 1_400, 500]), [final_result(1, 0, 1_500, 2).with_revision(1)]);
    assert_eq!(
        fixture.records.take().iter().map(|record| record.data["at"].clone()).collect::<Vec<_>>(),
        [-1, 501, 1_400]
    );
}

#[test]
fn absurd_event_is_counted_if_redelivered_once_its_timestamp_is_valid() {
    let mut fixture =
        DeadLetterFixture::new(|events| keyed(events).absurd_after(ms(1_000)).tasks(3).tumbling(ms(1_000)).count());
    fixture.send_all(&[NOW + 5_000]);
    let records = fixture.records.take();
    assert_eq!(fixture.redeliver(records), []);
    let records = fixture.records.take();
    assert_eq!(records.iter().map(|record| record.kind).collect::<Vec<_>>(), [Kind::Absurd]);

    fixture.inner.advance(4_000);
    fixture.redeliver(records);
    assert_eq!(fixture.inner.drain(), [final_result(1, NOW + 5_000, NOW + 6_000, 1)]);
}

#[test]
fn a_failed_row_is_resent_unless_a_revision_has_replaced_it() {
    type Build = fn(Stream<Event>) -> Stream<Row>;
    let builds: [Build; 2] = [
        |events| keyed(events).lag(ms(0)).tasks(2).tumbling(ms(1_000)).count(),
        |events| keyed(events).lag(ms(0)).tasks(2).sessions(ms(1_000)).count(),
    ];
    for build in builds {
        let mut fixture = DeadLetterFixture::new(build);
        let records = fixture.send_failing(&[0, 2_000, 9_000]);
        assert_eq!(records.len(), 2);
        assert_eq!(fixture.send_all(&[0]), [final_result(1, 0, 1_000, 2).with_revision(1)]);
        assert_eq!(fixture.redeliver(records), [final_result(1, 2_000, 3_000, 1)]);
    }
}

#[test]
fn after_eviction_a_failed_row_is_resent_only_if_its_window_was_never_revised() {
    let mut fixture = DeadLetterFixture::new(|events| {
        keyed(events).lag(ms(0)).tumbling(ms(1_000)).allowed_lateness(ms(10_000)).count()
    });
    let records = fixture.send_failing(&[0, 2_000, 9_000]);
    assert_eq!(fixture.send_all(&[0, 60_000]).len(), 2);
    assert_eq!(fixture.redeliver(records), [final_result(1, 2_000, 3_000, 1)]);
    assert_eq!(fixture.records.take().iter().map(|record| record.data["start"].clone()).collect::<Vec<_>>(), [0]);
}
