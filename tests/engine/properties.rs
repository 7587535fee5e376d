//! Random topologies, with failures and panics, against a model that counts each number's paths.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use spoutline::{Bolt, Config, Error, ErrorKind, Held, Outcome, Output, Report, Spout, Stream, Topology, sink, spout};

use crate::support::*;

#[derive(Clone, Copy, Debug)]
enum Op {
    Keep(u64),
    Repeat(usize),
    Tee,
    Merge,
    Partition,
    /// Holds tuples, and emits them a few turns later with `emit_anchored`.
    Delay,
    FailFirstAttempt(u64),
    FailAlways(u64),
    Panic(u64),
}

#[derive(Clone, Copy, Debug)]
struct Step {
    op: Op,
    /// The index of the unconnected stream that it applies to.
    stream: usize,
    grouping: u8,
    tasks: usize,
    blocking: bool,
}

fn step(faults: bool) -> impl Strategy<Value = Step> {
    let infallible = prop_oneof![
        (2..5u64).prop_map(Op::Keep),
        (0..3usize).prop_map(Op::Repeat),
        Just(Op::Tee),
        Just(Op::Merge),
        Just(Op::Partition),
        Just(Op::Delay),
    ];
    let faulty = prop_oneof![
        4 => (2..30u64).prop_map(Op::FailFirstAttempt),
        3 => (5..60u64).prop_map(Op::FailAlways),
        1 => (0..600u64).prop_map(Op::Panic),
    ];
    let op = prop_oneof![3 => infallible, u32::from(faults) => faulty];
    (op, 0..8usize, 0..9u8, 1..4usize, prop::bool::weighted(0.1))
        .prop_map(|(op, stream, grouping, tasks, blocking)| Step { op, stream, grouping, tasks, blocking })
}

#[derive(Default)]
struct Delay(Vec<(u64, Held)>);

impl Bolt<u64> for Delay {
    type Out = u64;

    fn execute(&mut self, n: u64, out: &mut Output<u64>) -> Outcome {
        if self.0.is_empty() {
            out.wake_at(out.now() + Duration::from_micros(50));
        }
        self.0.push((n, out.hold()));
        Ok(())
    }

    fn flush(&mut self, out: &mut Output<u64>) -> Outcome {
        let keep = if out.is_ending() { 0 } else { self.0.len() / 2 };
        for (n, held) in self.0.drain(keep..) {
            out.emit_anchored(&held, n);
            held.ack();
        }
        if keep > 0 {
            out.wake_at(out.now() + Duration::from_micros(50));
        }
        Ok(())
    }
}

/// For each number, how many copies of one attempt are on a stream.
type Paths = Vec<usize>;

#[derive(Default)]
struct Model {
    /// For each number, how many copies reach the sinks in an attempt without failures.
    delivered: Paths,
    always_failing: Vec<u64>,
    panics: bool,
}

fn build(first: Stream<u64>, limit: u64, steps: &[Step], end: impl Fn(&str, Stream<u64>)) -> Model {
    let mut model = Model { delivered: vec![0; limit as usize], ..Model::default() };
    let mut open = vec![(first, vec![1; limit as usize])];
    let scale =
        |paths: &Paths, by: &dyn Fn(u64) -> usize| -> Paths { (0..).zip(paths).map(|(n, k)| k * by(n)).collect() };
    for (index, &Step { op, stream, grouping, tasks, blocking }) in steps.iter().enumerate() {
        let (stream, paths) = open.remove(stream % open.len());
        let (stream, paths) = match (op, grouping) {
            (Op::Tee | Op::Merge, _) | (_, 7..) => (stream, paths),
            (_, 0) => (stream.shuffle(), paths),
            (_, 1) => (stream.local_or_shuffle(), paths),
            (_, 2) => (stream.by_key(|n| n % 7), paths),
            (_, 3) => (stream.partial_key(|n| n % 2), paths),
            (_, 4) => (stream.global(), paths),
            (_, 5) => (stream.all(), scale(&paths, &|_| tasks)),
            (_, 6) => {
                let copies = move |n: u64| n as usize % (tasks + 1);
                (stream.custom(move |n, _, to| to.extend(0..copies(*n))), scale(&paths, &copies))
            }
        };
        let stream = if blocking { stream.blocking() } else { stream };
        let name = &format!("stage-{index}");
        match op {
            Op::Keep(k) => {
                open.push((stream.tasks(tasks).filter(move |n| n % k > 0), scale(&paths, &|n| (n % k > 0).into())))
            }
            Op::Repeat(k) => open.push((stream.tasks(tasks).flat_map(move |n| vec![n; k]), scale(&paths, &|_| k))),
            Op::Tee => open.extend(<[_; 2]>::from(stream.tee()).map(|stream| (stream, paths.clone()))),
            Op::Merge => match open.pop() {
                Some((other, more)) => {
                    open.push((stream.merge(other), paths.iter().zip(more).map(|(a, b)| a + b).collect()))
                }
                None => open.push((stream, paths)),
            },
            Op::Partition => {
                let (low, high) = stream.tasks(tasks).partition(|n| n % 3 == 0);
                open.push((low, scale(&paths, &|n| (n % 3 == 0).into())));
                open.push((high, scale(&paths, &|n| (n % 3 > 0).into())));
            }
            Op::Delay => open.push((stream.bolts(name, (0..tasks).map(|_| Delay::default())), paths)),
            Op::FailFirstAttempt(_) | Op::FailAlways(_) | Op::Panic(_) => {
                let reaches = (0..limit).filter(|&n| paths[n as usize] > 0);
                model.always_failing.extend(reaches.clone().filter(|n| matches!(op, Op::FailAlways(k) if n % k == 0)));
                model.panics |= reaches.clone().any(|n| matches!(op, Op::Panic(at) if n == at));
                let fault = create_bolt(move |n: u64, out| match op {
                    Op::FailFirstAttempt(k) if n.is_multiple_of(k) && out.attempt() == 1 => Err("first attempt".into()),
                    Op::FailAlways(k) if n.is_multiple_of(k) => Err("always".into()),
                    Op::Panic(at) if n == at => std::panic::resume_unwind(Box::new("on purpose")),
                    _ => {
                        out.emit(n);
                        Ok(())
                    }
                });
                open.push((stream.tasks(tasks).bolt(name, fault), paths));
            }
        }
    }
    for (index, (stream, paths)) in open.into_iter().enumerate() {
        model.delivered.iter_mut().zip(paths).for_each(|(total, more)| *total += more);
        end(&format!("sink-{index}"), stream);
    }
    model.always_failing = sorted(model.always_failing);
    model.always_failing.dedup();
    model
}

/// Checks that every tuple gets one outcome, that an ack follows all copies of its attempt, and that the job ends.
fn check(steps: &[Step], limit: u64, max_pending: usize, run: impl FnOnce(Topology) -> Result<Report, Error>) {
    let (outcomes, mut spout) = numbers(limit);
    // By number and attempt.
    let seen = Arc::new(Mutex::new(HashMap::<(u64, u32), usize>::new()));
    let at_ack = Arc::new(Mutex::new(HashMap::new()));
    let (previous, record) = (seen.clone(), at_ack.clone());
    spout.on_ack = Box::new(move |n| {
        record.lock().insert(n, (1..=3).filter_map(|attempt| previous.lock().get(&(n, attempt)).copied()).max());
    });
    let topology = Topology::new("random");
    let spout =
        spout.reliable().max_pending(max_pending).timeout(None).retries(2).backoff(Duration::ZERO, Duration::ZERO);
    let model = build(topology.spout("numbers", spout), limit, steps, |name, stream| {
        let seen = seen.clone();
        stream.sink(
            name,
            create_bolt(move |n, out| {
                *seen.lock().entry((n, out.attempt())).or_default() += 1;
                Ok(())
            }),
        );
    });
    let result = run(topology);

    let outcomes = outcomes.lock();
    outcomes.assert_one_outcome_per_tuple();
    for (&n, copies) in &*at_ack.lock() {
        assert_eq!(copies.unwrap_or(0), model.delivered[n as usize], "copies of {n} when it was acked");
        assert!(!model.always_failing.contains(&n), "{n} was acked although it failed");
    }
    match result {
        Ok(_) => assert_eq!((outcomes.emitted, outcomes.failed_ids()), (limit, model.always_failing)),
        Err(error) => assert!(model.panics && error.kind() == ErrorKind::Panic, "{error}"),
    }
}

fn config(cases: u32) -> ProptestConfig {
    let cases = std::env::var("PROPTEST_CASES").map_or(cases, |cases| cases.parse().unwrap());
    ProptestConfig {
        cases,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        max_shrink_iters: 200,
        ..ProptestConfig::default()
    }
}

proptest! {
    #![proptest_config(config(150))]

    #[test]
    fn on_threads_nothing_is_lost_or_acked_twice_or_early(
        steps in prop::collection::vec(step(true), 0..9),
        limit in 0..600u64,
        max_pending in prop_oneof![1..10usize, Just(10_000)],
        batch_size in prop_oneof![1..5usize, Just(1024)],
    ) {
        check(&steps, limit, max_pending, |topology| join(topology.start(Config::default().batch_size(batch_size))?));
    }

    #[cfg(feature = "testing")]
    #[test]
    fn in_any_order_of_turns_nothing_is_lost_or_acked_twice_or_early(
        steps in prop::collection::vec(step(true), 0..9),
        limit in 0..600u64,
        max_pending in prop_oneof![1..10usize, Just(10_000)],
        seed: u64,
    ) {
        check(&steps, limit, max_pending, |topology| {
            let mut job = spoutline::testing::TestJob::new(topology, seed)?;
            assert_eq!(job.advance(Duration::from_secs(3600)), spoutline::Step::Done, "the job is stuck");
            job.drain()
        });
    }

    #[test]
    fn untracked_streams_deliver_exactly_what_the_model_does(steps in prop::collection::vec(step(false), 0..9), limit in 0..2_000u64) {
        let seen = Arc::new(Mutex::new(vec![0; limit as usize]));
        let topology = Topology::new("random");
        let model = build(topology.spout("numbers", spout::iter(0..limit)), limit, &steps, |name, stream| {
            let seen = seen.clone();
            stream.sink(name, sink::for_each(move |n: u64| seen.lock()[n as usize] += 1));
        });
        run(topology).unwrap();
        prop_assert_eq!(&*seen.lock(), &model.delivered);
    }

    #[test]
    fn order_is_kept_for_each_key(widths in prop::collection::vec(1..5usize, 1..5), keys in 1..40u64, batch_size in 1..200usize) {
        let (seen, collect) = sink::collect();
        let topology = Topology::new("ordered");
        let mut stream = topology.spout("numbers", spout::iter(0..1_000u64).reliable());
        for tasks in widths {
            stream = stream.by_key(move |n| n % keys).tasks(tasks).flat_map(|n| [n]);
        }
        stream.sink("end", collect);
        join(topology.start(Config::default().batch_size(batch_size)).unwrap()).unwrap();
        let mut seen = seen.take();
        seen.sort_by_key(|n| n % keys);
        let mut expected: Vec<_> = (0..1_000).collect();
        expected.sort_by_key(|n| n % keys);
        prop_assert_eq!(seen, expected);
    }
}
