//! Windows behind a durable route, in a child process that is suspended or killed.

use std::collections::BTreeMap;
use std::io::{Read, Write};
use std::path::Path;
use std::process::Command;
use std::time::Duration;
use std::{env, fs, thread};

use spoutline::listener::HttpListener;
use spoutline::window::Windowed;
use spoutline::{Stream, Topology, sink};
use tempfile::tempdir;

use crate::client::*;
use crate::process::Process;
use crate::support::*;
use crate::totals::*;

const WINDOW_SIZE: Duration = Duration::from_millis(100);

/// Serves `count` until standard input closes, and writes its rows to the file `rows` beside the state directory.
fn run_child(count: fn(Stream<u64>) -> Stream<Windowed<(), u64>>) {
    let Some(directory) = env::var_os("CHILD_STATE_DIR") else { return };
    let (listener, topology) = (HttpListener::bind("127.0.0.1:0").unwrap(), Topology::new("child"));
    let file = std::sync::Arc::new(fs::File::create(Path::new(&directory).with_file_name("rows")).unwrap());
    let write =
        move |row: Windowed<(), u64>| (&*file).write_all(format!("[{}, {}]\n", row.start, row.value).as_bytes());
    count(topology.spout("in", listener.json("/"))).sink("rows", sink::try_for_each(write));
    println!("\nat {}", listener.local_addr());
    let job = topology.start(create_drain_only_config(directory)).unwrap();
    std::io::stdin().read_to_end(&mut Vec::new()).unwrap();
    job.drain(TEST_TIMEOUT).unwrap();
}

#[test]
#[ignore = "another test runs it as its child"]
fn event_time_child() {
    run_child(|times| count_windows(times, WINDOW_SIZE));
}

#[test]
#[ignore = "another test runs it as its child"]
fn processing_time_child() {
    run_child(|items| items.processing_time().tumbling(WINDOW_SIZE).count());
}

/// The start and the count of each row that the latest child has written.
fn read_rows(directory: &Path) -> Vec<(i64, u64)> {
    fs::read_to_string(directory.join("rows"))
        .unwrap()
        .lines()
        .filter_map(|line| serde_json::from_str(line).ok())
        .collect()
}

fn sum_last_rows(directory: &Path) -> u64 {
    BTreeMap::from_iter(read_rows(directory)).values().sum()
}

fn send_signal(child: &Process, signal: &str) {
    let command = format!("kill -{signal} {}", child.child.id());
    assert!(Command::new("sh").args(["-c", &command]).status().unwrap().success());
}

#[test]
fn a_processing_time_window_has_the_same_rows_after_a_kill() {
    let directory = tempdir().unwrap();
    let start = || Process::start_test("timing::processing_time_child", directory.path().join("state"));
    let child = start();
    let mut client = Client::connect(child.address).unwrap();
    for (body, expected) in [(format_events(0..55), 55), (format_events(55..111), 111)] {
        assert_eq!(client.post("", body).unwrap(), 200);
        wait_until("its window has closed", || sum_last_rows(directory.path()) == expected);
    }
    drop(child);
    let rows = read_rows(directory.path());
    assert_eq!(Vec::from_iter(rows.iter().map(|&(_, count)| count)), [55, 56]);

    let child = start();
    wait_until("the replay has closed both windows", || sum_last_rows(directory.path()) == 111);
    assert!(child.stop());
    assert_eq!(read_rows(directory.path()), rows);
}

#[test]
fn a_suspension_of_the_process_loses_no_event_of_four_senders() {
    let directory = tempdir().unwrap();
    let child = Process::start_test("timing::event_time_child", directory.path().join("state"));
    let barrier = std::sync::Barrier::new(5);
    thread::scope(|scope| {
        for _ in 0..4 {
            let (mut client, barrier) = (Client::connect(child.address).unwrap(), &barrier);
            scope.spawn(move || {
                for request_index in 0..80 {
                    if request_index == 20 {
                        barrier.wait();
                        barrier.wait();
                    }
                    let now = get_epoch_millis();
                    assert_eq!(client.post("", format_events(now - 10..now)).unwrap(), 200);
                }
            });
        }
        barrier.wait();
        send_signal(&child, "STOP");
        // Each sender stamps its next events now, and the job reads them many idle timeouts later.
        barrier.wait();
        thread::sleep(10 * IDLE_TIMEOUT);
        send_signal(&child, "CONT");
    });
    wait_until("every window has closed", || sum_last_rows(directory.path()) >= 3_200);
    assert!(child.stop());
    assert_eq!(sum_last_rows(directory.path()), 3_200);
}
