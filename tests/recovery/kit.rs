//! The public connector kit: a journaled push source across crashes, and the range tracker.

use std::collections::BTreeSet;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, mpsc};
use std::time::Duration;
use std::{env, thread};

use spoutline::kit::{
    AppendOutcome, IdempotencyKey, JournalHandle, Journaled, PendingRanges, PushSource, RecordBatch, RecordDecoder,
};
use spoutline::{Config, Context, ErrorKind, Outcome, Stream, Topology, permanent};
use tempfile::tempdir;

use crate::client::{create_drain_only_config, read_dead_letters};
use crate::line_source::create_line_spout;
use crate::process::Process;
use crate::support::*;

fn create_topology(transform: impl FnOnce(Stream<u64>) -> Stream<u64>) -> (Topology, CountingBolt, SocketAddr) {
    let (listener, topology) = (TcpListener::bind("127.0.0.1:0").unwrap(), Topology::new("lines"));
    let address = listener.local_addr().unwrap();
    let counter = CountingBolt::attach(transform(topology.spout("in", create_line_spout(listener))), 2);
    (topology, counter, address)
}

fn connect(address: SocketAddr) -> BufReader<TcpStream> {
    let stream = TcpStream::connect(address).unwrap();
    stream.set_read_timeout(Some(TEST_TIMEOUT)).unwrap();
    BufReader::new(stream)
}

/// Sends `line`, and returns the reply. That is empty if the server has closed the connection.
fn send_line(client: &mut BufReader<TcpStream>, line: &str) -> io::Result<String> {
    client.get_mut().write_all(format!("{line}\n").as_bytes())?;
    let mut reply = String::new();
    client.read_line(&mut reply).map(|_| reply.trim_end().into())
}

#[test]
#[ignore = "another test runs it as its child process"]
fn child() {
    let Some(directory) = env::var_os("CHILD_STATE_DIR") else { return };
    let (topology, _, address) = create_topology(|numbers| numbers);
    println!("\nat {address}");
    let job = topology.start(create_config(directory).checkpoint_every(Duration::from_millis(20))).unwrap();
    io::stdin().read_to_end(&mut Vec::new()).unwrap();
    job.drain(TEST_TIMEOUT).unwrap();
}

#[test]
fn line_source_counts_each_line_once_across_kills() {
    let (directory, next_number) = (tempdir().unwrap(), AtomicU64::new(0));
    let mut unacked_numbers = [None; 4];
    for _ in 0..5 {
        let mut process = Process::start_test("kit::child", &directory);
        thread::scope(|scope| {
            for unacked in &mut unacked_numbers {
                let (mut client, next_number) = (connect(process.address), &next_number);
                scope.spawn(move || {
                    let mut numbers = unacked.take().into_iter().chain((0..).map(|_| next_number.fetch_add(1, SeqCst)));
                    *unacked = numbers.find(|n| !send_line(&mut client, &format!("{n} {n}")).is_ok_and(|r| r == "ok"));
                });
            }
            let target = next_number.load(SeqCst) + fastrand::u64(20..200);
            wait_until("the clients have sent some lines", || next_number.load(SeqCst) >= target);
            process.child.kill().unwrap();
        });
    }
    let (topology, counter, address) = create_topology(|numbers| numbers);
    let (job, mut client) = (topology.start(create_config(&directory)).unwrap(), connect(address));
    for n in unacked_numbers.into_iter().flatten() {
        assert_eq!(send_line(&mut client, &format!("{n} {n}")).unwrap(), "ok");
    }
    job.drain(TEST_TIMEOUT).unwrap();
    assert_eq!(counter.get_counts(), count_once_each(0..next_number.load(SeqCst)));
}

#[test]
fn line_source_replays_acked_lines_and_rejects_bad_ones() {
    let directory = tempdir().unwrap();
    let (topology, _, address) = create_topology(|numbers| numbers);
    let (job, mut client) = (topology.start(create_drain_only_config(&directory)).unwrap(), connect(address));
    let replies = ["a 1", "b 2", "a 1", "a 3", "c x"].map(|line| send_line(&mut client, line).unwrap());
    assert_eq!(replies, ["ok", "ok", "ok", "Conflict", "invalid digit found in string"]);
    job.abort().unwrap_err();
    assert_ne!(send_line(&mut client, "d 4").unwrap(), "ok");

    let (topology, counter, _) = create_topology(|numbers| numbers);
    let report = topology.start(create_config(&directory)).unwrap().drain(TEST_TIMEOUT).unwrap();
    assert_eq!((counter.get_counts(), get_metric(&report, "journal_replayed")), (count_once_each([1, 2]), 2.0));
}

/// Appends the numbers below its bound without waiting in between, and then ends the stream.
struct FiniteSource(u64, Option<thread::JoinHandle<bool>>);

impl PushSource for FiniteSource {
    type Item = u64;

    fn open(&mut self, _: &mut Context, journal: JournalHandle<u64>) -> Outcome {
        let numbers = 0..self.0;
        self.1 = Some(thread::spawn(move || {
            let receipts = Vec::from_iter(numbers.map(|n| journal.append(n.to_string().as_bytes()).unwrap()));
            receipts.into_iter().all(|receipt| receipt.wait() == AppendOutcome::Written)
        }));
        Ok(())
    }

    fn close(&mut self, _: &Context) -> Outcome {
        assert!(self.1.take().unwrap().join().unwrap());
        Ok(())
    }
}

fn create_finite_topology(count: u64, transform: fn(Stream<u64>) -> Stream<u64>) -> (Topology, CountingBolt) {
    let spout = Journaled::new(FiniteSource(count, None), |record| Ok(str::from_utf8(record)?.parse()?));
    let topology = Topology::new("finite");
    let counter = CountingBolt::attach(transform(topology.spout("in", spout.capacity(8))), 1);
    (topology, counter)
}

#[test]
fn journaled_source_ends_with_its_handles_and_dead_letters_a_failed_item() {
    let directory = tempdir().unwrap();
    let (topology, counter) = create_finite_topology(200, |numbers| {
        numbers.try_map(|n| if n == 7 { Err(permanent("seven")) } else { Ok(n) })
    });
    topology.start(create_config(&directory)).unwrap().join().unwrap();
    assert_eq!(counter.get_counts(), count_once_each((0..200).filter(|n| *n != 7)));
    let [dead_letter] = &read_dead_letters(&directory)[..] else { panic!("expected one dead letter") };
    assert_eq!(dead_letter["request"]["body"], "7");
}

#[test]
fn journaled_item_that_panics_becomes_a_dead_letter_at_the_next_start() {
    let directory = tempdir().unwrap();
    let transform = |numbers: Stream<u64>| numbers.inspect(|n| assert!(*n != 5, "five"));
    let (topology, _, address) = create_topology(transform);
    let (job, mut client) = (topology.start(create_drain_only_config(&directory)).unwrap(), connect(address));
    assert_eq!(["a 4", "b 5"].map(|line| send_line(&mut client, line).unwrap()), ["ok", "ok"]);
    assert_eq!(job.join().unwrap_err().kind(), ErrorKind::Panic);

    let (topology, counter, _) = create_topology(transform);
    topology.start(create_config(&directory)).unwrap().drain(TEST_TIMEOUT).unwrap();
    assert_eq!(
        (counter.get_counts(), &read_dead_letters(&directory)[0]["request"]["body"]),
        (count_once_each([4]), &"5".into())
    );
}

/// Appends one batch from `open`, before the job has started. Each byte of a record is an item.
struct BatchSource(mpsc::Sender<Vec<AppendOutcome>>);

impl PushSource for BatchSource {
    type Item = u64;

    fn open(&mut self, _: &mut Context, journal: JournalHandle<u64>) -> Outcome {
        let (mut batch, sender) = (RecordBatch::default(), self.0.clone());
        for (key, record) in [("", &[1, 2][..]), ("a", &[3]), ("a", &[3]), ("a", &[4, 5]), ("", &[6, 7, 8])] {
            batch.bytes.extend(record);
            batch.items.extend(ByteDecoder.decode(record)?);
            batch.end_record((!key.is_empty()).then(|| IdempotencyKey::new(key.as_bytes(), record)));
        }
        journal.append_batch(batch, move |outcomes| sender.send(outcomes.to_vec()).unwrap());
        Ok(())
    }
}

struct ByteDecoder;

impl RecordDecoder<u64> for ByteDecoder {
    fn decode(&self, record: &[u8]) -> Result<Vec<u64>, String> {
        Ok(record.iter().map(|&byte| byte.into()).collect())
    }
}

#[test]
fn batch_drops_duplicate_records_and_dead_letters_one_item_of_a_record() {
    use AppendOutcome::{Conflict, Repeated, Written};

    let (directory, topology, (sender, outcomes)) = (tempdir().unwrap(), Topology::new("batch"), mpsc::channel());
    let numbers = topology.spout("in", Journaled::with_decoder(BatchSource(sender), Arc::new(ByteDecoder)));
    let counter = CountingBolt::attach(numbers.try_map(|n| if n == 7 { Err(permanent("seven")) } else { Ok(n) }), 1);
    topology.start(create_config(&directory)).unwrap().join().unwrap();
    assert_eq!(outcomes.recv().unwrap(), [Written, Written, Repeated, Conflict, Written]);
    assert_eq!(counter.get_counts(), count_once_each([1, 2, 3, 6, 8]));
    let [dead_letter] = &read_dead_letters(&directory)[..] else { panic!("expected one dead letter") };
    assert_eq!(ByteDecoder.decode_dead_letter(dead_letter).unwrap(), [7]);
}

#[test]
fn journaled_source_needs_a_state_directory() {
    let error = create_topology(|numbers| numbers).0.start(Config::default()).unwrap_err();
    assert!(error.to_string().contains("set `Config::state_dir`"), "{error}");
}

#[test]
fn pending_range_completes_when_its_last_tuple_settles() {
    let (mut random, mut pending) = (fastrand::Rng::with_seed(1), PendingRanges::default());
    // Each range has three ids, and a gap of one follows it.
    (0..5_000).for_each(|index| pending.insert(4 * index..4 * index + 3, index));
    let mut first_ids = Vec::from_iter((0..20_000).step_by(5));
    random.shuffle(&mut first_ids);
    let (mut settled_ids, mut completed) = (BTreeSet::new(), BTreeSet::new());
    for first_id in first_ids {
        settled_ids.extend(first_id..first_id + 5);
        pending.settle(first_id..first_id + 5, |range| assert!(completed.insert(range.value)));
        for index in first_id / 4..=(first_id + 4) / 4 {
            let is_complete = (4 * index..4 * index + 3).all(|id| settled_ids.contains(&id));
            assert_eq!((completed.contains(&index), pending.get(4 * index).is_none()), (is_complete, is_complete));
        }
        assert_eq!(pending.len(), 5_000 - completed.len());
    }
    assert!(pending.is_empty());
}
