//! The engine alone, on inputs and shapes that nothing was tuned to. Ten times the size is ten times the tuples.

use std::hint::black_box;
use std::process::Command;
use std::time::Duration;

use harness::Sweep;
use serde_json::{Value, json};
use spoutline::{Bolt, Outcome, Output, Spout, Stream, Topology, sink, spout};

type Shape = fn(Stream<u64>) -> Stream<u64>;

/// Millions of `items` a second through `shape` to a sink with `tasks` tasks, which must get `copies` of each.
fn flow<T: Clone + Send + 'static, U: Send + 'static>(
    items: impl Iterator<Item = T> + Send + 'static,
    acked: bool,
    (tasks, copies): (usize, u64),
    shape: impl Fn(Stream<T>) -> Stream<U>,
) -> f64 {
    let (topology, count, items) = (Topology::new("wide"), items.size_hint().0 as u64, spout::iter(items));
    let retried = |items: spout::Iter<_>| items.reliable().backoff(Duration::ZERO, Duration::ZERO);
    let items = if acked { topology.spout("in", retried(items)) } else { topology.spout("in", items) };
    shape(items).tasks(tasks).sink("end", sink::for_each(|item| _ = black_box(item)));
    let run = || topology.start(jobs::config()).unwrap().join().unwrap().stage("end").unwrap().received;
    jobs::rate(count, count * copies, run)
}

fn order(n: u64) -> String {
    let lines: Vec<_> =
        (0..4).map(|line| json!({"sku": format!("sku-{}", n + line), "price": 9.5, "tags": ["a"]})).collect();
    json!({"id": n, "customer": {"name": "Zoë", "address": {"city": "Oslo", "lines": ["1", "2"]}}, "lines": lines})
        .to_string()
}

fn items() {
    let mut sweep = Sweep::new("Items between cores", "MB/s");
    for (name, bytes) in [("16 bytes", 16), ("1 KiB", 1 << 10), ("64 KiB", 64 << 10), ("1 MiB", 1 << 20)] {
        let count = (40_000_000 / (bytes + 200)) as u64;
        let rate = move |acked, scale| {
            let items = (0..count * scale).map(move |n| vec![n as u8 | 1; bytes]);
            let read = |items: Stream<Vec<u8>>| items.shuffle().map(|item| item.iter().fold(0, |all, byte| all ^ byte));
            flow(items, acked, (1, 1), read) * bytes as f64
        };
        sweep = sweep.case(name, move |scale| rate(false, scale));
        sweep = sweep.case(format!("{name}, acked"), move |scale| rate(true, scale));
    }
    let json = |scale| {
        let texts: Vec<_> = (0..100).map(order).collect();
        let (bytes, texts) = (texts[50].len() as f64, (0..5_000 * scale).map(move |n| texts[n as usize % 100].clone()));
        let parse =
            |texts: Stream<String>| texts.shuffle().tasks(2).try_map(|text| serde_json::from_str::<Value>(&text));
        flow(texts, true, (2, 1), parse) * bytes
    };
    sweep.case("Nested JSON, parsed on two tasks, acked", json).run();
}

/// Fails one first attempt in so many.
struct Flaky(u64);

impl Bolt<u64> for Flaky {
    type Out = u64;

    fn execute(&mut self, n: u64, out: &mut Output<u64>) -> Outcome {
        if n.is_multiple_of(self.0) && out.attempt() == 1 {
            return Err("not yet".into());
        }
        out.emit(n);
        Ok(())
    }
}

fn merge((left, right): (Stream<u64>, Stream<u64>)) -> Stream<u64> {
    left.merge(right)
}

fn shapes(title: &str, acked: bool) {
    // Half of the tuples have the first key, a quarter the second, and so on.
    let shapes: [(_, _, Shape); 14] = [
        ("Shuffle", (2, 1), Stream::shuffle),
        ("Local or shuffle", (2, 1), Stream::local_or_shuffle),
        ("By key", (2, 1), |stream| stream.by_key(|n| *n)),
        ("By key, half of the tuples on one", (2, 1), |stream| stream.by_key(|n| n.trailing_zeros())),
        ("Partial key, as skewed", (2, 1), |stream| stream.partial_key(|n| n.trailing_zeros())),
        ("All", (2, 2), Stream::all),
        ("Global", (2, 1), Stream::global),
        ("Direct", (2, 1), |stream| stream.direct(|n, _| *n as usize & 1)),
        ("Custom", (2, 1), |stream| stream.custom(|n, _, tasks| tasks.push(*n as usize & 1))),
        ("Shuffle to 64 tasks", (64, 1), Stream::shuffle),
        ("By key to 64 tasks", (64, 1), |stream| stream.by_key(|n| *n)),
        ("`flat_map` to four", (1, 4), |stream| stream.flat_map(|n| [n; 4])),
        ("`tee` and `merge`", (1, 2), |stream| merge(stream.tee())),
        ("`partition` and `merge`", (1, 1), |stream| merge(stream.partition(|n| n % 3 == 0))),
    ];
    let mut sweep = Sweep::new(title, "M tuples/s");
    for (name, end, shape) in shapes {
        sweep = sweep.case(name, move |scale| flow(0..2_000_000 * scale, acked, end, shape));
    }
    let links: [(_, Shape); 2] = [("fused", |stream| stream), ("shuffled", Stream::shuffle)];
    for ((name, link), stages) in links.into_iter().flat_map(|link| [1, 10, 50].map(|stages| (link, stages))) {
        let chain = move |stream| (0..stages).fold(stream, |stream, _| link(stream).map(|n| n + 1));
        let rate = move |scale| flow(0..10_000_000 / (stages + 4) * scale, acked, (1, 1), chain);
        sweep = sweep.case(format!("Maps, {name}: {stages}"), rate);
    }
    for every in [100, 2].into_iter().filter(|_| acked) {
        let fail = move |stream: Stream<u64>| stream.shuffle().bolt("flaky", Flaky(every));
        sweep =
            sweep.case(format!("One in {every} fails once"), move |scale| flow(0..100_000 * scale, true, (1, 1), fail));
    }
    sweep.run();
}

fn example() {
    let primes = |limit: u64, flags: &[&str]| {
        let mut example = Command::new(std::env::var("PRIMES_EXAMPLE").unwrap());
        example.args(["--limit", &limit.to_string()]).args(flags);
        let printed = || example.output().unwrap().stdout.iter().filter(|byte| **byte == b'\n').count() as u64;
        jobs::rate(limit, jobs::count_primes(limit), printed)
    };
    Sweep::new("The primes example, debug build", "M numbers/s")
        .case("To 1 M, by Miller-Rabin", |scale| primes(1_000_000 * scale, &[]))
        .case("To 200,000, by trial division", |scale| primes(200_000 * scale, &["--trial-division"]))
        .run();
}

pub fn measure() {
    items();
    shapes("Shapes, untracked", false);
    shapes("Shapes, acked", true);
    example();
}
