//! Clients that resume through crashes, compared with a model: every number exactly once, in one order.

use std::collections::BTreeMap;
use std::io::Read;
use std::net::SocketAddr;
use std::path::Path;
use std::time::Duration;

use spoutline::{HttpSink, Job, Topology, spout};
use tempfile::tempdir;

use crate::fixture::*;
use crate::process::Process;
use crate::support::*;

/// Publishes the natural numbers through parallel tasks and two stages, so that a replay changes their order.
fn start_job(directory: impl AsRef<Path>, sink: &HttpSink, rng: &mut fastrand::Rng) -> Job {
    let (topology, endpoint) = (Topology::new("crashes"), sink.json::<u64>(PATH).topic(|n| n % 2));
    let (left, right) = topology.spout("in", spout::rate(4000.0, 0u64..)).tee();
    let left = left.filter(|n| n % 3 == 0).shuffle().tasks(rng.usize(1..4));
    left.sink("left", endpoint.clone());
    right.filter(|n| n % 3 != 0).shuffle().tasks(rng.usize(1..4)).sink("right", endpoint);
    topology.start(create_config(directory).checkpoint_every(Duration::from_millis(rng.u64(1..20)))).unwrap()
}

/// A client across all of its connections.
struct ResumingClient {
    topic: &'static str,
    last_id: String,
    items: Vec<Item>,
    subscriber: Option<Subscriber>,
}

impl ResumingClient {
    fn create_all() -> [Self; 3] {
        ["*", "*", "1"].map(|topic| Self { topic, last_id: String::new(), items: Vec::new(), subscriber: None })
    }

    fn connect(&mut self, address: SocketAddr) {
        let query = format!("from=backlog&topic={}&after={}", self.topic, self.last_id);
        self.subscriber = Some(Subscriber::connect(address, PATH, &query));
    }

    /// Reads `count` messages, or until the connection closes.
    fn read(&mut self, count: usize) {
        let Some(subscriber) = &mut self.subscriber else { return };
        for message in std::iter::from_fn(|| subscriber.read_message()).take(count) {
            match message["notice"].as_str() {
                None => self.items.push(parse_item(&message)),
                Some(notice) => assert!(matches!(notice, "position" | "cutoff" | "end"), "{message}"),
            }
            self.last_id = message["id"].as_str().unwrap_or(&self.last_id).to_owned();
        }
    }

    fn read_to_end(&mut self) {
        self.read(usize::MAX);
        self.subscriber = None;
    }
}

/// Checks that the clients received the numbers below some bound once each, in one order and under the same ids.
fn check_clients([first, second, odd]: &[ResumingClient; 3]) {
    let mut numbers = Vec::from_iter(first.items.iter().map(|(_, number)| *number));
    numbers.sort_unstable();
    assert_eq!(numbers, Vec::from_iter(0..first.items.len() as u64));
    assert_eq!(BTreeMap::from_iter(first.items.iter().cloned()).len(), first.items.len(), "an id was reused");
    assert_eq!(second.items, first.items);
    assert!(odd.items.iter().eq(first.items.iter().filter(|(_, number)| number % 2 == 1)));
}

/// Connects all `clients`, calls `drain` once each has joined, and lets them read to the end.
fn read_until_drained(clients: &mut [ResumingClient; 3], address: SocketAddr, drain: impl FnOnce()) {
    for client in clients.iter_mut() {
        client.connect(address);
        client.read(1);
    }
    std::thread::scope(|scope| {
        clients.iter_mut().for_each(|client| _ = scope.spawn(|| client.read_to_end()));
        drain();
    });
}

#[test]
fn clients_get_every_item_once_through_aborts_and_drains() {
    let seed_count = std::env::var("SEEDS").map_or(3, |count| count.parse().unwrap());
    for seed in 0..seed_count {
        println!("seed {seed}");
        let (directory, mut rng) = (tempdir().unwrap(), fastrand::Rng::with_seed(seed));
        let mut clients = ResumingClient::create_all();
        for run_index in 0..=6 {
            let sink = HttpSink::bind("127.0.0.1:0").unwrap();
            let job = start_job(&directory, &sink, &mut rng);
            if run_index == 6 {
                read_until_drained(&mut clients, sink.local_addr(), || drop(job.drain(TEST_TIMEOUT).unwrap()));
                break;
            }
            for client in &mut clients {
                if rng.u8(..4) > 0 {
                    client.connect(sink.local_addr());
                    client.read(rng.usize(..60));
                }
            }
            // Some clients lose what the sink has already written to them.
            clients.iter_mut().filter(|_| rng.bool()).for_each(|client| client.subscriber = None);
            let (handle, is_drain) = (job.handle(), rng.u8(..4) == 0);
            if is_drain {
                handle.drain(TEST_TIMEOUT)
            } else {
                handle.abort()
            }
            clients.iter_mut().for_each(ResumingClient::read_to_end);
            assert_eq!(job.join().is_ok(), is_drain);
        }
        assert!(clients[0].items.len() > 50);
        check_clients(&clients);
    }
}

/// Not a test: what the child process runs, until its parent closes its standard input.
#[test]
#[ignore = "another test runs it as its child"]
fn child() {
    let Some(directory) = std::env::var_os("CHILD_STATE_DIR") else { return };
    let sink = HttpSink::bind("127.0.0.1:0").unwrap();
    println!("\nat {}", sink.local_addr());
    let job = start_job(directory, &sink, &mut fastrand::Rng::new());
    std::io::stdin().read_to_end(&mut Vec::new()).unwrap();
    job.drain(TEST_TIMEOUT).unwrap();
}

#[test]
fn clients_get_every_item_once_through_kills() {
    let kill_count = std::env::var("KILLS").map_or(10, |count| count.parse().unwrap());
    let (directory, mut clients) = (tempdir().unwrap(), ResumingClient::create_all());
    for _ in 0..kill_count {
        let process = Process::start_test("crashes::child", &directory);
        // One kill in four hits the start.
        if fastrand::u8(..4) > 0 {
            clients.iter_mut().for_each(|client| client.connect(process.address));
            clients[0].read(fastrand::usize(1..200));
        }
        std::thread::sleep(Duration::from_micros(fastrand::u64(..10_000)));
        drop(process);
        clients.iter_mut().for_each(ResumingClient::read_to_end);
    }
    let process = Process::start_test("crashes::child", &directory);
    read_until_drained(&mut clients, process.address, || assert!(process.stop()));
    check_clients(&clients);
}
