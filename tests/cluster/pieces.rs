//! Tuples across cut edges: groupings, acks, fails, limits and restarts.

use std::collections::HashMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use spoutline::cluster::Storm;
use spoutline::{Bolt, Context, Outcome, Output, Spout, Stream, Topology, sink, spout};

use crate::fake_storm::{Cluster, contains, distinct, sorted};
use crate::process::{TEST_TIMEOUT, record};

/// Builds a topology whose reliable spout emits `0..count`. `add_stages` adds the remaining stages.
fn counting_topology(count: u64, add_stages: impl Fn(Stream<u64>)) -> impl Fn() -> Outcome<Topology> {
    move || {
        let topology = Topology::new("test");
        add_stages(topology.spout("numbers", spout::iter(0..count).reliable().timeout(None)));
        Ok(topology)
    }
}

fn numbers_below(count: u64) -> Vec<u64> {
    (0..count).collect()
}

/// Records each tuple, prefixed with the stage and task index, and each call of `finish`.
#[derive(Clone, Default)]
struct RecordingBolt {
    prefix: String,
}

impl Bolt<u64> for RecordingBolt {
    type Out = ();

    fn open(&mut self, cx: &mut Context) -> Outcome {
        self.prefix = format!("{} {}/{}", cx.stage(), cx.task_index(), cx.task_count());
        Ok(())
    }

    fn execute(&mut self, n: u64, _: &mut Output<()>) -> Outcome {
        record(format_args!("{} {n}", self.prefix));
        Ok(())
    }

    fn finish(&mut self, _: &mut Output<()>) -> Outcome {
        record("finished 1");
        Ok(())
    }
}

/// Fails a tuple if the predicate, given the tuple and its attempt number, returns true.
#[derive(Clone)]
struct FailingBolt(fn(u64, u32) -> bool);

impl Bolt<u64> for FailingBolt {
    type Out = u64;

    fn execute(&mut self, n: u64, out: &mut Output<u64>) -> Outcome {
        if self.0(n, out.attempt()) {
            return Err(format!("{n} is bad").into());
        }
        out.emit(n);
        Ok(())
    }
}

#[test]
fn tuples_cross_in_batches_and_each_arrives_once() {
    let mut cluster = Cluster::run(counting_topology(50_000, |numbers| {
        numbers.portable().tasks(2).sink("seen", RecordingBolt::default());
    }));
    cluster.run_until_metric("numbers.acked", 50_000);
    let shares = [cluster.read_numbers("seen 0/2 "), cluster.read_numbers("seen 1/2 ")];
    assert!(shares.iter().all(|share| !share.is_empty()));
    assert_eq!(sorted(shares.concat()), numbers_below(50_000));
    assert!(cluster.routed_count < 2_500, "{} messages", cluster.routed_count);
    assert_eq!(cluster.errors, [""; 0]);
}

#[test]
fn groupings_choose_the_same_tasks_as_locally_and_keep_order() {
    let mut cluster = Cluster::run(counting_topology(3_000, |numbers| {
        let (keyed, rest) = numbers.portable().tee();
        let (broadcast, rest) = rest.tee();
        let (global, direct) = rest.tee();
        keyed.by_key(|n| n % 10).tasks(2).sink("keyed", RecordingBolt::default());
        broadcast.all().tasks(2).sink("all", RecordingBolt::default());
        global.global().tasks(2).sink("global", RecordingBolt::default());
        // Two processes, with two tasks each.
        direct
            .direct(|n, tasks| *n as usize % tasks)
            .tasks(4)
            .bolt("direct", RecordingBolt::default())
            .tasks(2)
            .sink("end", sink::discard());
    }));
    cluster.run_until_metric("numbers.acked", 3_000);

    let (locally, collect) = sink::collect();
    let topology = Topology::new("local");
    topology
        .spout("numbers", spout::iter(0..3_000))
        .by_key(|n: &u64| n % 10)
        .bolts("keyed", [TaggingBolt(0), TaggingBolt(1)])
        .sink("collect", collect);
    topology.start(Default::default()).unwrap().join().unwrap();
    let locally = locally.take();
    for task in 0..2 {
        let expected: Vec<_> = locally.iter().filter(|(tag, _)| *tag == task).map(|(_, n)| *n).collect();
        assert_eq!(cluster.read_numbers(&format!("keyed {task}/2 ")), expected);
        assert_eq!(cluster.read_numbers(&format!("all {task}/2 ")), numbers_below(3_000));
    }
    assert_eq!(
        (cluster.read_numbers("global 0/2 "), cluster.read_numbers("global 1/2 ")),
        (numbers_below(3_000), vec![])
    );
    for task in 0..4 {
        assert_eq!(cluster.read_numbers(&format!("direct {task}/4 ")), (task..3_000).step_by(4).collect::<Vec<_>>());
    }
}

struct TaggingBolt(usize);

impl Bolt<u64> for TaggingBolt {
    type Out = (usize, u64);

    fn execute(&mut self, n: u64, out: &mut Output<Self::Out>) -> Outcome {
        out.emit((self.0, n));
        Ok(())
    }
}

#[test]
fn failed_tuple_is_retried_without_the_rest_of_its_batch() {
    let mut cluster = Cluster::run(counting_topology(10_000, |numbers| {
        let passed = numbers.portable().tasks(2).bolt("check", FailingBolt(|n, attempt| n % 97 == 0 && attempt == 1));
        passed.tasks(2).sink("seen", sink::for_each(record));
    }));
    cluster.run_until_metric("numbers.acked", 10_000);
    assert_eq!(sorted(cluster.read_numbers("")), numbers_below(10_000));
    assert!(cluster.metrics["resent"] > 0.0);
    cluster.run_until(|cluster| {
        cluster.errors.iter().any(|error| error.contains("stage `check`") && error.ends_with("is bad"))
    });
}

/// Runs a bolt, `cuts` cut edges from the spout, that always fails two tuples. Asserts that only those become dead
/// letters, and returns all processed and dead-lettered tuples.
fn run_with_two_bad_tuples(cuts: usize) -> Vec<u64> {
    let mut cluster = Cluster::run(|| {
        let topology = Topology::new("test");
        let numbers = spout::iter(0..5_000).reliable().retries(0).timeout(None);
        let (mut numbers, dead) = topology.spout_with_dead_letters("numbers", numbers);
        dead.sink("dead", sink::for_each(|dead: spout::DeadLetter<u64>| record(format_args!("dead {}", dead.item))));
        for _ in 1..cuts {
            numbers = numbers.portable().tasks(2).map(|n| n);
        }
        let passed =
            numbers.portable().by_key(|n| *n).tasks(2).bolt("check", FailingBolt(|n, _| n == 2_345 || n == 4_999));
        passed.tasks(2).sink("seen", sink::for_each(record));
        Ok(topology)
    });
    cluster.run_until_metric("numbers.acked", 5_000);
    assert_eq!(sorted(cluster.read_numbers("dead ")), [2_345, 4_999]);
    sorted([cluster.read_numbers(""), cluster.read_numbers("dead ")].concat())
}

#[test]
fn bad_tuple_does_not_fail_its_batch() {
    assert_eq!(run_with_two_bad_tuples(1), numbers_below(5_000));
}

#[test]
fn bad_tuple_two_cuts_downstream_does_not_fail_its_batch() {
    assert_eq!(distinct(run_with_two_bad_tuples(2)), numbers_below(5_000));
}

#[test]
fn killed_bolt_loses_no_tuples() {
    let mut cluster = Cluster::run_with(
        Storm::new(),
        2,
        counting_topology(20_000, |numbers| {
            numbers.portable().tasks(2).map(|n| n).portable().sink("seen", sink::for_each(record));
        }),
    );
    cluster.run_until(|cluster| cluster.read_results().len() > 500);
    cluster.restart(1);
    cluster.restart(3);
    cluster.run_until_metric("numbers.acked", 20_000);
    assert_eq!(distinct(cluster.read_numbers("")), numbers_below(20_000));
}

#[test]
fn end_of_stream_reaches_every_task_and_restarted_spout_restarts_the_job() {
    let mut cluster = Cluster::run(counting_topology(100, |numbers| {
        numbers.portable().tasks(2).map(|n| n).portable().sink("seen", RecordingBolt::default());
    }));
    cluster.run_until(|cluster| cluster.read_numbers("finished ").len() == 1);
    assert_eq!(sorted(cluster.read_numbers("seen 0/1 ")), numbers_below(100));
    assert!(cluster.tasks.iter_mut().all(|task| task.process.is_running()));
    cluster.restart(0);
    cluster.run_until(|cluster| {
        cluster.read_numbers("seen 0/1 ").len() == 200 && cluster.read_numbers("finished ").len() >= 2
    });
    assert_eq!(sorted(cluster.read_numbers("seen 0/1 ")), sorted([numbers_below(100), numbers_below(100)].concat()));
}

#[test]
fn untracked_spout_respects_max_pending_and_counts_lost_tuples() {
    let mut cluster = Cluster::run_with(Storm::new().max_pending(3), 120, || {
        let topology = Topology::new("test");
        let numbers = topology.spout("numbers", spout::iter(0..5_000));
        numbers.portable().bolt("check", FailingBolt(|n, _| n == 4_000)).sink("seen", RecordingBolt::default());
        Ok(topology)
    });
    cluster.run_until(|cluster| cluster.read_numbers("finished ").len() == 1);
    assert_eq!(sorted(cluster.read_numbers("seen 0/1 ")), (0..5_000).filter(|&n| n != 4_000).collect::<Vec<_>>());
    assert_eq!(cluster.peak_pending, 3);
    cluster.run_until_metric("numbers.lost", 1);
}

#[test]
fn congestion_window_prevents_timeouts_at_slow_bolt() {
    let mut cluster = Cluster::run_with(
        Storm::new(),
        3,
        counting_topology(600, |numbers| {
            let slow = numbers.portable().blocking().inspect(|_| std::thread::sleep(Duration::from_millis(8)));
            slow.sink("seen", sink::for_each(record));
        }),
    );
    cluster.run_until_metric("numbers.acked", 600);
    assert_eq!(cluster.read_numbers(""), numbers_below(600));
}

/// Emits a thousand tuples of 64 KiB from `finish`, where nothing anchors them.
struct BurstBolt(std::ops::Range<u64>);

impl Bolt<u64> for BurstBolt {
    type Out = (u64, String);

    fn execute(&mut self, _: u64, _: &mut Output<Self::Out>) -> Outcome {
        Ok(())
    }

    fn finish(&mut self, out: &mut Output<Self::Out>) -> Outcome {
        self.resume(out)
    }

    fn resume(&mut self, out: &mut Output<Self::Out>) -> Outcome {
        if let Some(n) = self.0.next() {
            out.emit((n, "x".repeat(64 << 10)));
            out.suspend();
        }
        Ok(())
    }
}

#[test]
fn credit_bounds_unanchored_output_even_if_receipts_are_lost() {
    let mut cluster = Cluster::run(counting_topology(1, |numbers| {
        let slow = sink::for_each(|(n, _): (u64, String)| {
            std::thread::sleep(Duration::from_millis(if n == 0 { 1_500 } else { 0 }));
            record(n);
        });
        numbers.portable().bolt("burst", BurstBolt(0..1_000)).portable().sink("seen", slow);
    }));
    // Once the burst has begun, every small message is a receipt or a request for one.
    let (mut begun, mut lost) = (false, 0);
    cluster.should_drop = Box::new(move |bytes| {
        begun |= bytes.len() > 1_000;
        lost += usize::from(begun && bytes.len() < 1_000);
        bytes.len() < 1_000 && (1..=6).contains(&lost)
    });
    cluster.run_until(|cluster| {
        let consumed = cluster.read_results().len();
        assert!(
            cluster.routed_bytes < (consumed << 16) + (16 << 20),
            "{} bytes for {consumed} tuples",
            cluster.routed_bytes
        );
        consumed == 1_000
    });
    assert_eq!(cluster.read_numbers(""), numbers_below(1_000));
}

#[test]
fn receipt_lost_after_sender_has_ended_does_not_restart_the_job() {
    let mut cluster = Cluster::run(|| {
        let topology = Topology::new("test");
        let numbers = topology.spout("numbers", spout::iter(0..1u64).reliable()).portable();
        // One tuple that uses all of the credit.
        let big = numbers.map(|_| "x".repeat(5 << 20)).portable();
        let live = topology.spout("live", spout::rate(10.0, std::iter::repeat(String::new())).reliable()).portable();
        big.merge(live).map(|text| text.len() as u64).sink("seen", RecordingBolt::default());
        Ok(topology)
    });
    cluster.drops_receipts = true;
    cluster.run_until(|cluster| cluster.read_numbers("seen 0/1 ").contains(&(5 << 20)));
    // By then the sender has requested the receipt twice more.
    let target_count = cluster.read_results().len() + 25;
    cluster.run_until(|cluster| cluster.read_results().len() > target_count);
    assert_eq!(cluster.read_numbers("finished "), [0; 0]);
}

#[test]
fn stalled_piece_evicts_expired_batches() {
    let mut cluster = Cluster::run_with(Storm::new(), 1, || {
        let topology = Topology::new("test");
        let texts = spout::iter(std::iter::repeat("x".repeat(32 << 10))).reliable().max_pending(1_000).retries(100);
        let stalled = topology.spout("texts", texts).portable().blocking().map(|_| std::thread::sleep(TEST_TIMEOUT));
        let windows = stalled.portable().processing_time().tumbling(Duration::from_millis(100));
        windows.count().sink("end", sink::discard());
        Ok(topology)
    });
    let parse_evicted_count = |line: &String| line.split_once(" tuple(s) timed out while")?.0.parse::<usize>().ok();
    cluster.run_until(|cluster| {
        let retained =
            cluster.routed_bytes - (cluster.logs.iter().filter_map(parse_evicted_count).sum::<usize>() << 15);
        // The inbox limit, plus the spout's max pending three times: in the inbox, in transit and in the stalled stage.
        assert!(retained < (64 + 3 * 32) << 20, "{} MiB are kept", retained >> 20);
        cluster.routed_bytes > 200 << 20
    });
}

#[test]
fn dropped_batch_is_replayed() {
    let mut cluster = Cluster::run_with(
        Storm::new(),
        1,
        counting_topology(500, |numbers| {
            let words = numbers.map(|n| format!("<{n}>")).portable();
            words.sink("seen", sink::for_each(|word: String| record(word.trim_matches(['<', '>']))));
        }),
    );
    let mut has_dropped = false;
    cluster.should_drop = Box::new(move |bytes| contains(bytes, "<250>") && !std::mem::replace(&mut has_dropped, true));
    cluster.run_until_metric("numbers.acked", 500);
    assert_eq!(distinct(cluster.read_numbers("")), numbers_below(500));
    assert!(cluster.metrics["numbers.replayed"] > 0.0);
    assert!(cluster.logs.iter().any(|line| line.contains("1 batch(es) from task 0 of `numbers` did not reach")));
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct ComplexValue {
    text: String,
    #[serde(skip_serializing_if = "Option::is_none", default)]
    missing: Option<u8>,
    wide: (u64, i128, f64),
    json: serde_json::Value,
    tagged: Tagged,
    #[serde(flatten)]
    extra_fields: HashMap<String, u32>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "type")]
enum Tagged {
    Visit { from: std::net::IpAddr },
}

fn create_complex_value(size: usize) -> ComplexValue {
    let (text, json) = ("é\nend\n\0".repeat(size), serde_json::json!({ "a": [1, null, 0.1 + 0.2] }));
    ComplexValue {
        text,
        missing: None,
        wide: (u64::MAX, i128::MIN, f64::INFINITY),
        json,
        tagged: Tagged::Visit { from: [127, 0, 0, 1].into() },
        extra_fields: [("k".into(), 1)].into(),
    }
}

#[test]
fn values_round_trip_and_only_the_oversized_tuple_fails() {
    let mut cluster = Cluster::run(|| {
        let topology = Topology::new("test");
        let sizes = topology.spout("sizes", spout::iter([0, 1, 5_000_000, 200_000, 2]));
        sizes.map(|size| (size, create_complex_value(size))).portable().sink(
            "seen",
            sink::for_each(|(size, value)| {
                assert!(value == create_complex_value(size));
                record(size);
            }),
        );
        Ok(topology)
    });
    cluster.run_until(|cluster| cluster.read_results().len() == 4 && !cluster.errors.is_empty());
    assert_eq!(cluster.read_numbers(""), [0, 1, 200_000, 2]);
    assert!(cluster.errors[0].contains("over the limit of 32 MiB"), "{:?}", cluster.errors);
}

/// Serializes any `u64`, but deserializes only a value that fits in a `u8`.
#[derive(Serialize, Deserialize)]
#[serde(from = "u8")]
struct AsymmetricNumber(u64);

impl From<u8> for AsymmetricNumber {
    fn from(n: u8) -> Self {
        Self(n.into())
    }
}

#[test]
fn undecodable_tuple_does_not_fail_its_batch() {
    let mut cluster = Cluster::run(|| {
        let topology = Topology::new("test");
        let numbers = topology.spout("numbers", spout::iter((0..200).map(|n| if n == 150 { 1_000 } else { n })));
        numbers.map(AsymmetricNumber).portable().sink("seen", sink::for_each(|AsymmetricNumber(n)| record(n)));
        Ok(topology)
    });
    cluster.run_until_metric("map-1.lost", 1);
    cluster.run_until(|cluster| {
        cluster.read_results().len() >= 199 && cluster.errors.iter().any(|error| error.contains("cannot be read"))
    });
    assert_eq!(sorted(cluster.read_numbers("")), (0..200).filter(|&n| n != 150).collect::<Vec<_>>());
}
