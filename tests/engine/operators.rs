use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use spoutline::{Bolt, Context, Either, Outcome, Output, Topology, sink, spout};

use crate::support::*;

#[test]
fn fused_operators_match_an_iterator_and_share_one_thread() {
    let ((seen, collect), threads) = (sink::collect(), Arc::new(Mutex::new(std::collections::HashSet::new())));
    let record = |threads: Arc<Mutex<std::collections::HashSet<_>>>| {
        move |_: &u64| _ = threads.lock().insert(std::thread::current().id())
    };
    let topology = Topology::new("test");
    topology
        .spout("numbers", spout::iter(0..20_000u64))
        .inspect(record(threads.clone()))
        .map(|n| n * 3)
        .filter(|n| n % 2 == 0)
        .flat_map(|n| 0..n % 5)
        .filter_map(|n| n.checked_sub(1))
        .try_flat_map(|n| Ok::<_, String>([n, 7]))
        .try_filter_map(|n| Ok::<_, String>((n > 0).then_some(n)))
        .inspect(record(threads.clone()))
        .sink("end", collect);
    run(topology).unwrap();
    let model = (0..20_000u64).map(|n| n * 3).filter(|n| n % 2 == 0).flat_map(|n| 0..n % 5);
    let model = model.filter_map(|n| n.checked_sub(1)).flat_map(|n| [n, 7]).filter(|n| *n > 0);
    assert_eq!(seen.take(), model.collect::<Vec<_>>());
    assert_eq!(threads.lock().len(), 1);
}

#[test]
fn split_gives_streams_of_different_types() {
    let ((numbers, first), (words, second)) = (sink::collect(), sink::collect());
    let topology = Topology::new("test");
    let tokens = topology.spout("tokens", spout::iter(["1", "a", "22", "b"]));
    let (left, right) = tokens.split(|token| token.parse::<u8>().map_or(Either::Right(token), Either::Left));
    left.sink("numbers", first);
    right.sink("words", second);
    run(topology).unwrap();
    assert_eq!((numbers.take(), words.take()), (vec![1, 22], vec!["a", "b"]));
}

#[test]
fn bolt_lifecycle_is_open_execute_tick_finish_close() {
    struct CallRecorder(Arc<Mutex<Vec<&'static str>>>);
    impl CallRecorder {
        fn record(&self, call: &'static str) -> Outcome {
            self.0.lock().push(call);
            Ok(())
        }
    }
    impl Bolt<u8> for CallRecorder {
        type Out = ();
        fn open(&mut self, cx: &mut Context) -> Outcome {
            cx.tick_every(Duration::from_millis(1));
            self.record("open")
        }
        fn execute(&mut self, _: u8, _: &mut Output<()>) -> Outcome {
            self.record("execute")
        }
        fn tick(&mut self, _: &mut Output<()>) -> Outcome {
            self.record("tick")
        }
        fn finish(&mut self, _: &mut Output<()>) -> Outcome {
            self.record("finish")
        }
        fn close(&mut self, _: &Context) -> Outcome {
            self.record("close")
        }
    }
    let (calls, (input, spout)) = (Arc::<Mutex<Vec<_>>>::default(), spout::input(1));
    let topology = Topology::new("test");
    topology.spout("in", spout).sink("diary", CallRecorder(calls.clone()));
    let job = start(topology);
    wait_for(|| calls.lock().ends_with(&["tick", "tick"]));
    input.send(1).unwrap();
    job.drain(TEST_TIMEOUT).unwrap();
    calls.lock().retain(|call| *call != "tick");
    assert_eq!(*calls.lock(), ["open", "execute", "finish", "close"]);
}

#[test]
fn selective_filter_forwards_a_match_without_delay() {
    let (rare, collect) = sink::collect();
    let topology = Topology::new("test");
    topology.spout("numbers", spout::iter(0u64..)).filter(|n| *n == 5_000).shuffle().sink("end", collect);
    let job = start(topology);
    assert_eq!(rare.recv_timeout(TEST_TIMEOUT), Some(5_000));
    job.drain(TEST_TIMEOUT).unwrap();
}

#[test]
fn for_each_ref_visits_every_tuple_and_sender_drops_them() {
    struct Owned(u32, Arc<Mutex<Vec<std::thread::ThreadId>>>);
    impl Drop for Owned {
        fn drop(&mut self) {
            self.1.lock().push(std::thread::current().id());
        }
    }
    let (drops, seen) = (Arc::<Mutex<Vec<_>>>::default(), Arc::<Mutex<Vec<_>>>::default());
    let (record, recorded) = (drops.clone(), seen.clone());
    let topology = Topology::new("test");
    let owned = topology.spout("owned", spout::iter((0..50_000).map(move |n| Owned(n, record.clone()))));
    owned.blocking().sink(
        "see",
        sink::for_each_ref(move |owned: &Owned| recorded.lock().push((owned.0, std::thread::current().id()))),
    );
    run(topology).unwrap();
    let (drops, seen) = (drops.lock(), seen.lock());
    assert!(seen.iter().map(|(n, _)| *n).eq(0..50_000));
    assert_eq!(drops.len(), 50_000);
    assert!(!drops[..40_000].contains(&seen[0].1));
}

#[test]
fn a_rate_spout_is_never_early() {
    let (times, collect) = sink::collect();
    let topology = Topology::new("test");
    topology.spout("paced", spout::rate(1_000.0, 0..50u32)).map(|n| (n, Instant::now())).sink("end", collect);
    let started = Instant::now();
    run(topology).unwrap();
    let times = times.take();
    assert_eq!(times.len(), 50);
    assert!(times.into_iter().all(|(n, at)| at - started >= Duration::from_millis(1) * n));
}

#[test]
fn a_blocking_iterator_sends_each_item_without_waiting_for_the_next() {
    let ((send, receive), (seen, collect)) = (std::sync::mpsc::channel(), sink::collect());
    let topology = Topology::new("test");
    topology.spout("lines", spout::iter(receive).blocking()).sink("end", collect);
    let job = start(topology);
    for n in 0..100 {
        send.send(n).unwrap();
        assert_eq!(seen.recv_timeout(TEST_TIMEOUT), Some(n));
    }
    drop(send);
    assert_eq!(join(job).unwrap().stages[0].cores, [None]);
}

#[test]
fn a_channel_spout_wakes_for_each_item_and_drains_what_is_in_the_channel() {
    let ((send, receive), (seen, collect)) = (crossbeam_channel::unbounded(), sink::collect());
    let topology = Topology::new("test");
    topology.spout("channel", spout::channel(receive)).sink("end", collect);
    let job = start(topology);
    for n in 0..200 {
        send.send(n).unwrap();
        assert_eq!(seen.recv_timeout(TEST_TIMEOUT), Some(n));
    }
    (0..10_000).for_each(|n| send.send(n).unwrap());
    job.drain(TEST_TIMEOUT).unwrap();
    assert_eq!(seen.take(), (0..10_000).collect::<Vec<_>>());
}

#[test]
fn tasks_that_share_a_writer_never_split_a_line() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let topology = Topology::new("test");
    let spouts = [0..10_000, 10_000..20_000].map(spout::iter);
    topology.spouts("numbers", spouts).tasks(3).sink("file", sink::writer(file.reopen().unwrap()));
    run(topology).unwrap();
    let lines = std::fs::read_to_string(file).unwrap().lines().map(|line| line.parse().unwrap()).collect();
    assert_eq!(sorted::<u32>(lines), (0..20_000).collect::<Vec<_>>());
}

#[test]
fn writer_sink_prints_window_results() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let topology = Topology::new("test");
    let events = topology.spout("times", spout::iter([1i64, 2])).event_time(|time| *time);
    let counts = events.key_by(|_| "eu".to_owned()).tumbling(Duration::from_secs(60)).count();
    counts.sink("file", sink::writer(file.reopen().unwrap()));
    run(topology).unwrap();
    assert_eq!(std::fs::read_to_string(file).unwrap(), "\"eu\" [0, 60000): 2\n");

    let row = spoutline::window::Windowed::new((), 0, 10, [1]);
    assert_eq!(row.with_final(false).to_string(), "() [0, 10): [1] (early)");
    assert_eq!(row.with_revision(2).to_string(), "() [0, 10): [1] (revision 2)");
}
