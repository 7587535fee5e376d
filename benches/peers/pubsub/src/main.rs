//! The Pub/Sub client beside Google's Java and Python clients and a bare REST loop. Start it with `run`.

mod bare;
mod peer;
mod through;

use std::cell::Cell;
use std::iter::repeat_n;
use std::time::{Duration, Instant};

use harness::{Better, Comparison, Sweep, Target};
use rustix::time::{ClockId, clock_gettime};
use spoutline::pubsub::emulator::Emulator;
use spoutline::pubsub::{Client, Message, Received, SubscriberBuilder};
use spoutline::{Config, Spout, Topology, sink, spout};

use crate::bare::Bare;
use crate::peer::Peer;

type Figures = [f64; 2];
const COLUMNS: [(&str, Better); 2] = [("Messages, k/s", Better::Higher), ("Client CPU, µs a message", Better::Lower)];
const BARE: &str = "Bare REST loop";
const TOPIC: &str = "projects/bench/topics/unheard";

fn figures(messages: f64, seconds: f64, cpu_seconds: f64) -> Figures {
    [messages / seconds / 1e3, cpu_seconds / messages * 1e6]
}

fn timed(messages: usize, run: impl FnOnce()) -> Figures {
    let cpu = || Duration::try_from(clock_gettime(ClockId::ProcessCPUTime)).unwrap();
    let (began, cpu_before) = (Instant::now(), cpu());
    run();
    figures(messages as f64, began.elapsed().as_secs_f64(), (cpu() - cpu_before).as_secs_f64())
}

/// An emulator, and the size of the messages to put through it.
struct Bench {
    host: String,
    client: Client,
    data: Vec<u8>,
    backlogs: Cell<usize>,
}

impl Bench {
    fn new(host: &str, size: usize) -> Self {
        let client = Client::builder("bench").emulator(host).build().unwrap();
        if client.get_topic(TOPIC).is_err() {
            client.create_topic(TOPIC).unwrap();
        }
        Self { host: host.to_owned(), client, data: vec![0; size], backlogs: Cell::new(0) }
    }

    fn publisher(&self, count: usize, keys: usize) -> Figures {
        timed(count, || {
            let publisher = self.client.publisher(TOPIC).start().unwrap();
            let key = |n: usize| n.checked_rem(keys).map(|key| key.to_string()).unwrap_or_default();
            let message = |n| Message::new(&*self.data).with_ordering_key(key(n));
            let receipts: Vec<_> = (0..count).map(|n| publisher.publish(message(n))).collect();
            publisher.close().unwrap();
            assert!(receipts.iter().all(|receipt| !receipt.wait().unwrap().is_empty()));
        })
    }

    fn one_call(&self, count: usize) -> Figures {
        timed(count, || assert_eq!(self.client.publish(TOPIC, repeat_n(&*self.data, count)).unwrap().len(), count))
    }

    fn sink(&self, count: usize) -> Figures {
        let topology = Topology::new("sink");
        let messages = spout::iter(repeat_n(self.data.clone(), count)).reliable();
        topology.spout("in", messages).sink("out", self.client.sink(TOPIC));
        timed(count, || assert_eq!(run(topology), count))
    }

    fn bare_publisher(&self, count: usize) -> Figures {
        timed(count, || Bare::connect(&self.host).publish(TOPIC, count, &self.data))
    }

    /// Runs `receive` on a new subscription that holds `count` messages.
    fn with_backlog(&self, count: usize, receive: impl FnOnce(&str) -> Figures) -> Figures {
        let id = format!("backlog-{}", self.backlogs.replace(self.backlogs.get() + 1));
        self.client.create_topic(&id).unwrap();
        let subscription = self.client.create_subscription(&id, &id).unwrap().name;
        self.client.publish(&id, repeat_n(&*self.data, count)).unwrap();
        let figures = receive(&subscription);
        self.client.delete_subscription(&id).unwrap();
        self.client.delete_topic(&id).unwrap();
        figures
    }

    fn check(&self) -> impl Fn(&Received) + Clone + use<> {
        let size = self.data.len();
        move |message| assert_eq!(message.data.len(), size)
    }

    fn subscriber(&self, count: usize, pulls: Option<usize>) -> Figures {
        self.with_backlog(count, |subscription| {
            timed(count, || {
                let check = self.check();
                let subscriber =
                    pulls.into_iter().fold(self.client.subscriber(subscription), SubscriberBuilder::parallel_pulls);
                let subscriber = subscriber.stop_after(count as u64).start(move |message| {
                    check(message);
                    Ok(())
                });
                let subscriber = subscriber.unwrap();
                let handle = subscriber.stop_handle();
                subscriber.join().unwrap();
                assert_eq!([handle.stats().received, handle.stats().acked], [count as u64; 2]);
            })
        })
    }

    fn spout(&self, count: usize) -> Figures {
        self.with_backlog(count, |subscription| {
            let topology = Topology::new("spout");
            let messages = self.client.subscriber(subscription).stop_after(count as u64).spout();
            topology.spout("in", messages).inspect(self.check()).sink("out", sink::discard());
            timed(count, || assert_eq!(run(topology), count))
        })
    }

    fn bare_subscriber(&self, count: usize) -> Figures {
        let receive = |subscription: &str| Bare::connect(&self.host).receive(subscription, count, self.data.len());
        self.with_backlog(count, |subscription| timed(count, || receive(subscription)))
    }
}

/// Runs a topology to its end, and gives how many tuples were acked.
fn run(topology: Topology) -> usize {
    let report = topology.start(Config::default()).unwrap().join().unwrap();
    report.stage("in").unwrap().acked as usize
}

/// Runs `measure` unrecorded before its first round, to warm up a JVM on either side.
fn warmed(times: usize, mut measure: impl FnMut() -> Figures) -> impl FnMut() -> Figures {
    let mut warm_ups = 0..times;
    move || {
        warm_ups.by_ref().for_each(|_| _ = measure());
        measure()
    }
}

/// A table of its own: after gRPC traffic, the emulator serves whichever REST client comes next more slowly.
fn beside_the_bare_loop(title: &str, work: &str, ours: impl Fn() -> Figures, bare: impl Fn() -> Figures) {
    (0..7).for_each(|_| _ = (ours(), bare()));
    Comparison::new(format!("{title} by REST"), COLUMNS)
        .with("spoutline", ours)
        .with(BARE, bare)
        .target(Target::new("P10", work, 1.0))
        .run();
}

fn publish_beside_googles(title: &str, bench: &Bench, java: &Peer, python: &Peer) {
    beside_the_bare_loop(title, "Publishing, rate", || bench.publisher(400_000, 0), || bench.bare_publisher(400_000));
    Comparison::new(title, COLUMNS)
        .with("spoutline", || bench.publisher(300_000, 0))
        .with("Java", warmed(6, || java.ask("publish", TOPIC, 500_000, 100)))
        .with("Python", || python.ask("publish", TOPIC, 20_000, 100))
        .target(Target::new("P10", "Publishing, client CPU", 2.0).column(1).against(&["Java", "Python"]))
        .run();
}

fn subscribe_beside_googles(title: &str, bench: &Bench, java: &Peer, python: &Peer) {
    beside_the_bare_loop(
        title,
        "Subscribing, rate",
        || bench.subscriber(40_000, None),
        || bench.bare_subscriber(40_000),
    );
    let receive = |peer: &'_ Peer, action, count| bench.with_backlog(count, |name| peer.ask(action, name, count, 100));
    let googles =
        ["Java, loop of pull and ack", "Java, `Subscriber`", "Python, loop of pull and ack", "Python, `subscribe`"];
    Comparison::new(title, COLUMNS)
        .with("spoutline", || bench.subscriber(40_000, None))
        .with(googles[0], warmed(8, || receive(java, "pull", 40_000)))
        .with(googles[1], warmed(2, || receive(java, "stream", 3_000)))
        .with(googles[2], || receive(python, "pull", 15_000))
        .with(googles[3], || receive(python, "stream", 1_500))
        .target(Target::new("P10", "Subscribing, client CPU", 2.0).column(1).against(&googles))
        .run();
}

fn on_the_embedded_emulator() {
    let emulator = Peer::start(&["taskset", "-c", "0", std::env::current_exe().unwrap().to_str().unwrap()]);
    let host = &emulator.line();
    let (bench, count) = (Bench::new(host, 100), 200_000);
    Comparison::new("Embedded emulator, publish", COLUMNS)
        .with("`Publisher`", || bench.publisher(count, 0))
        .with("`Publisher`, 1,000 ordering keys", || bench.publisher(count, 1_000))
        .with("`Client::publish`", || bench.one_call(count))
        .with("Sink, acked", || bench.sink(count))
        .with(BARE, || bench.bare_publisher(count))
        .run();
    Comparison::new("Embedded emulator, subscribe", COLUMNS)
        .with("`Subscriber`", || bench.subscriber(count, None))
        .with("`Subscriber`, one pull at a time", || bench.subscriber(count, Some(1)))
        .with("Spout", || bench.spout(count))
        .with(BARE, || bench.bare_subscriber(count))
        .run();

    let mut sweep = Sweep::new("Pub/Sub by size", "Payload, MB/s");
    for (name, size, count) in
        [("16 bytes", 16, 50_000), ("1 KiB", 1 << 10, 20_000), ("32 KiB", 32 << 10, 1_000), ("1 MiB", 1 << 20, 30)]
    {
        let megabytes = move |[thousands, _]: Figures| thousands * size as f64 / 1e3;
        let publish = move |scale| megabytes(Bench::new(host, size).publisher(count * scale as usize, 0));
        let subscribe = move |scale| megabytes(Bench::new(host, size).subscriber(count * scale as usize, None));
        sweep = sweep.case(format!("Publish {name}"), publish).case(format!("Subscribe {name}"), subscribe);
    }
    sweep.run();

    let title = "Publish to handler";
    if harness::wanted(title) {
        let (bench, top) = (&bench, through::pulled(&bench, 300_000, f64::INFINITY).0);
        let at = |share: f64| {
            move || harness::percentiles(&through::pulled(bench, (top * share / 2.0) as usize, top * share).1)
        };
        Comparison::latency(title).with("10% of top rate", at(0.1)).with("50%", at(0.5)).with("90%", at(0.9)).run();
    }
}

fn main() {
    match &std::env::args().skip(1).collect::<Vec<_>>()[..] {
        [title, class_path, python, script] => {
            let host = std::env::var("GOOGLE_EMULATOR_HOST").unwrap();
            let java = Peer::start(&["java", "-Xms1g", "-Xmx1g", "-cp", class_path, "Peer", &host]);
            let compare = if title.ends_with("publish") { publish_beside_googles } else { subscribe_beside_googles };
            compare(title, &Bench::new(&host, 100), &java, &Peer::start(&[python, script, &host]));
        }
        [_] => on_the_embedded_emulator(),
        _ => {
            let emulator = Emulator::start().unwrap();
            println!("{}", emulator.host());
            std::io::stdin().lines().for_each(drop);
        }
    }
}
