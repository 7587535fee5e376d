//! Our primes on Storm beside the Java topology on the same cluster, and the local engine beside one Storm worker.
//!
//! `run` calls this with `FOLDER WORKERS` to package our topology, and with `FOLDER` once the cluster is up.

mod ours;
mod rounds;

use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use harness::{Better, Comparison, Histogram, Target, percentiles, wanted};
use jobs::prime::by_trial_division;
use rounds::{LIMIT, Resident, Round, without_daemons};
use spoutline::cluster::Storm;

const RATE: (&str, Better) = ("M numbers/s", Better::Higher);

const PRIMES: &str = "Primes on the cluster";
const CUT: &str = "A cut on the cluster";
const HOP: &str = "Beside Storm: a hop";
const ACKED_HOP: &str = "Beside Storm: an acked hop";
const LOCAL_PRIMES: &str = "Beside Storm: acked primes";
const LATENCY: &str = "Beside Storm: primes at half rate";

/// The same round with no engine at all: two threads take blocks of numbers in turn.
fn two_threads(round: Round) -> [f64; 2] {
    let next = AtomicU64::new(0);
    let count = || {
        let blocks = std::iter::repeat_with(|| next.fetch_add(1_000, Relaxed)).take_while(|&first| first < round.count);
        let primes = |first| (first..first + 1_000).filter(|&n| by_trial_division(n)).count() as u64;
        blocks.map(|nth| primes(round.number(nth))).sum::<u64>()
    };
    let halves = || thread::scope(|scope| [(); 2].map(|()| scope.spawn(count)).map(|half| half.join().unwrap()));
    let rate = without_daemons(|| jobs::rate(round.count, round.expected(), || halves().iter().sum()));
    [rate, 2e3 / rate]
}

/// A paced round with no engine: two threads take pairs of numbers in turn, and spin until each is due.
fn two_threads_paced(round: Round) -> Histogram<u64> {
    let start = Instant::now() + Duration::from_millis(10);
    let half = |ours| {
        let (mut times, mut primes) = (harness::histogram(), 0);
        for nth in (0..round.count).filter(|nth| nth / 2 % 2 == ours) {
            let due = start + Duration::from_nanos(nth * 1_000_000_000 / round.rate);
            while Instant::now() < due {}
            primes += u64::from(by_trial_division(round.number(nth)));
            times += due.elapsed().as_nanos() as u64;
        }
        (times, primes)
    };
    let halves =
        || thread::scope(|scope| [0, 1].map(|ours| scope.spawn(move || half(ours))).map(|half| half.join().unwrap()));
    let [first, second] = without_daemons(halves);
    assert_eq!(first.1 + second.1, round.expected());
    first.0 + second.0
}

fn on_the_cluster([ours1, ours2, java1, java2]: [&Resident; 4]) {
    (0..3).for_each(|_| _ = [ours1, ours2].map(|ours| ours.run(Round::bare(40_000_000, true))));
    if wanted(PRIMES) {
        (0..2).for_each(|_| _ = [java1, java2].map(|java| java.run(Round::primes(20))));
    }
    let run = |topology: &Resident, stride| {
        let figures = topology.run(Round::primes(stride));
        [figures.rate, figures.cpu.iter().sum()]
    };
    let target = |work| Target::new("Storm", work, 5.0);
    Comparison::new(PRIMES, [RATE, ("CPU ns a number", Better::Lower)])
        .with("spoutline, one worker", || run(ours1, 4))
        .with("Java, one worker", || run(java1, 20))
        .with("spoutline, two workers", || run(ours2, 4))
        .with("Java, two workers", || run(java2, 25))
        .with("Two bare threads", || two_threads(Round::primes(4)))
        .target(target("Primes on a cluster, one worker each").against(&["Java, one worker"]))
        .target(
            target("Primes on a cluster, two workers each")
                .ours("spoutline, two workers")
                .against(&["Java, two workers"]),
        )
        .run();

    let cross = |topology: &Resident| {
        let figures = topology.run(Round::bare(25_000_000, true));
        [figures.rate, figures.cpu[0], figures.cpu[1], figures.cpu[2]]
    };
    let cpu = |whose| (whose, Better::Lower);
    Comparison::new(CUT, [RATE, cpu("ns in Storm"), cpu("ns to send"), cpu("ns to receive")])
        .with("One worker", || cross(ours1))
        .with("Two workers", || cross(ours2))
        .run();
}

fn in_one_process(java: &Resident) {
    let compare = |title: &'static str, ours: fn() -> f64, theirs: Round| {
        (0..if wanted(title) { 2 } else { 0 }).for_each(|_| _ = java.run(theirs));
        Comparison::new(title, [RATE])
            .with("spoutline", move || [without_daemons(ours)])
            .with("Storm", move || [java.run(theirs).rate])
    };
    compare(HOP, || jobs::hop(500_000_000), Round::bare(8_000_000, false))
        .target(Target::new("P1", "`u64` across cores, beside Storm", 25.0))
        .run();
    compare(ACKED_HOP, || jobs::acked_hop(500_000_000), Round::bare(1_500_000, true))
        .target(Target::new("P2", "Acked, beside Storm with acks", 100.0))
        .run();
    compare(LOCAL_PRIMES, || jobs::primes(LIMIT), Round::primes(20))
        .with("Two bare threads", || [two_threads(Round::primes(4))[0]])
        .target(Target::new("P3", "Primes, beside Storm with acks", 10.0).against(&["Storm"]))
        .run();
}

/// Each side runs at half of its own top rate.
fn at_half_rate(java: [&Resident; 2]) {
    let length = Duration::from_millis(1_500);
    let ours = without_daemons(|| jobs::primes(LIMIT)) * 0.5e6;
    let [batched, prompt] = java.map(|java| {
        let top = (0..3).map(|_| java.run(Round::primes(25)).rate).fold(0.0, f64::max);
        let round = Round::paced(top * 0.5e6, length);
        java.run(round);
        move || percentiles(&java.latencies(round))
    });
    Comparison::latency(LATENCY)
        .with("spoutline", || percentiles(&without_daemons(|| jobs::primes_latency(ours, length))))
        .with("Storm, batching", batched)
        .with("Storm, no batching", prompt)
        .with("Two bare threads, at our rate", || percentiles(&two_threads_paced(Round::paced(ours, length))))
        .target(
            Target::new("P3", "p99 from due to ack at half rate, beside Storm", 10.0)
                .column(2)
                .against(&["Storm, batching", "Storm, no batching"]),
        )
        .run();
}

fn compare(work: &Path) {
    let clustered = wanted(PRIMES) || wanted(CUT);
    let names = [
        ("ours1", clustered),
        ("ours2", clustered),
        ("java1", true),
        ("java2", clustered),
        ("prompt1", wanted(LATENCY)),
    ];
    let residents = thread::scope(|scope| {
        let starts = names.map(|(name, needed)| scope.spawn(move || needed.then(|| Resident::submit(work, name))));
        starts.map(|start| start.join().unwrap())
    });
    if let [Some(ours1), Some(ours2), Some(java1), Some(java2), _] = &residents {
        on_the_cluster([ours1, ours2, java1, java2]);
    }
    if let [_, _, Some(java1), _, prompt] = &residents {
        in_one_process(java1);
        prompt.iter().for_each(|prompt| at_half_rate([java1, prompt]));
    }
}

fn main() -> spoutline::Outcome {
    let args: Vec<_> = std::env::args().skip(1).collect();
    let folder = Path::new(&args[0]);
    let Some(workers) = args.get(1) else {
        compare(folder);
        return Ok(());
    };
    // The same wait as the Java topology's.
    let storm = Storm::new().set("topology.bolt.wait.progressive.level2.count", 10);
    let storm = storm.workers(workers.parse()?).timeout(Duration::from_secs(900)).args(&args);
    storm.package(folder.with_extension("jar"), || ours::for_cluster(folder))?;
    Ok(())
}
