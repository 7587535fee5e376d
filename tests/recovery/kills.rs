//! Process crashes: the job runs in a child process, which is killed or aborts.

use std::io::Read;
use std::net::SocketAddr;
use std::path::Path;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::time::Duration;
use std::{env, thread};

use parking_lot::Mutex;
use spoutline::Topology;
use spoutline::listener::HttpListener;
use tempfile::tempdir;

use crate::client::*;
use crate::process::Process;
use crate::support::*;

/// The number that aborts the child process.
const ABORTING_NUMBER: u64 = u64::MAX;

/// Item `n` is counted under this number, so that state stays small however long the load runs.
fn get_bucket(n: u64) -> u64 {
    n % 10_007
}

/// Not a test: what the child process runs, until its parent closes its standard input.
#[test]
#[ignore = "other tests run it as their child"]
fn child() {
    let Some(directory) = env::var_os("CHILD_STATE_DIR") else { return };
    let listener = HttpListener::bind("127.0.0.1:0").unwrap().inline(fastrand::bool());
    let topology = Topology::new("child");
    let numbers = topology.spout("in", listener.json("/")).shuffle().tasks(fastrand::usize(1..4));
    let buckets = numbers.map(|n| if n == ABORTING_NUMBER { std::process::abort() } else { get_bucket(n) });
    CountingBolt::attach(buckets, fastrand::usize(1..6));
    println!("\nat {}", listener.local_addr());
    let interval = Duration::from_millis(fastrand::u64(..100));
    let job = topology.start(create_config(directory).checkpoint_every(interval)).unwrap();
    std::io::stdin().read_to_end(&mut Vec::new()).unwrap();
    job.drain(TEST_TIMEOUT).unwrap();
}

/// Request `request` has one to three items, which no other has.
fn list_items(request: u64) -> Vec<u64> {
    (0..=request % 3).map(|index| 3 * request + index).collect()
}

/// Sends `first` again and then new requests, until one is not accepted or `is_finished` is set. Returns the unacked request.
fn send_requests(client: &mut Client, first: Option<u64>, next: &AtomicU64, is_finished: &AtomicBool) -> Option<u64> {
    let new_requests = std::iter::from_fn(|| (!is_finished.load(SeqCst)).then(|| next.fetch_add(1, SeqCst)));
    let mut requests = first.into_iter().chain(new_requests);
    requests.find(|&request| {
        !client
            .post(&format_key_header(request), format!("{:?}", list_items(request)))
            .is_ok_and(|status| status == 200)
    })
}

#[test]
fn totals_are_exact_after_kills_at_random_instants_under_load() {
    let kills: usize = env::var("KILLS").map_or(12, |kills| kills.parse().unwrap());
    let (directory, next, is_finished) = (tempdir().unwrap(), AtomicU64::new(0), AtomicBool::new(false));
    let (unacked_requests, mut retries) = ([(); 8].map(|()| Mutex::new(None)), 0);
    for run_index in 0..=kills {
        let mut process = Process::start_test("kills::child", &directory);
        is_finished.store(run_index == kills, SeqCst);
        thread::scope(|scope| {
            for request in &unacked_requests {
                // Each connects while the port is still the child's.
                let (mut client, next, is_finished) = (Client::connect(process.address).unwrap(), &next, &is_finished);
                scope.spawn(move || {
                    let mut request = request.lock();
                    *request = send_requests(&mut client, *request, next, is_finished);
                });
            }
            if run_index < kills {
                // One kill in four hits the start or the replay. The rest wait for load, however slow the machine.
                let extra_count = if fastrand::u8(..4) == 0 { 0 } else { fastrand::u64(20..1000) };
                let target = next.load(SeqCst) + extra_count;
                wait_until("there has been load", || next.load(SeqCst) >= target);
                thread::sleep(Duration::from_micros(fastrand::u64(..30_000)));
                assert!(process.child.try_wait().unwrap().is_none(), "the child exited before the kill");
                process.child.kill().unwrap();
            }
        });
        retries += unacked_requests.iter().filter(|request| request.lock().is_some()).count();
        if run_index == kills {
            assert!(unacked_requests.iter().all(|request| request.lock().is_none()));
            assert_refused_while_it_runs(&directory, process.address);
            assert!(process.stop());
        }
    }
    let (requests, mut expected) = (next.load(SeqCst), Counts::new());
    (0..requests).flat_map(list_items).for_each(|n| *expected.entry(get_bucket(n)).or_default() += 1);
    assert!(Server::start(create_config(&directory)).drain() == expected);
    assert!(read_dead_letters(&directory).is_empty());
    println!("{kills} kills, {requests} requests, {retries} retries: every total is exact");
}

fn assert_refused_while_it_runs(directory: impl AsRef<Path>, address: SocketAddr) {
    assert_eq!(Client::connect(address).unwrap().post("", "[]").unwrap(), 200);
    let error = create_listener_topology(|numbers| numbers).0.start(create_config(directory)).unwrap_err();
    assert!(error.to_string().contains("in use by another job or process"), "{error}");
}

#[test]
fn process_aborts_make_no_dead_letter() {
    let directory = tempdir().unwrap();
    let server = Server::start(create_drain_only_config(&directory));
    server.post_expecting_200(format!("[1, 2, {ABORTING_NUMBER}, 3]"));
    server.post_expecting_200("4");
    server.abort();
    assert!((0..5).all(|_| !Process::start_test("kills::child", &directory).stop()));
    assert_eq!(Server::start(create_config(&directory)).drain(), count_once_each([1, 2, 3, 4, ABORTING_NUMBER]));
    assert!(read_dead_letters(&directory).is_empty());
}
