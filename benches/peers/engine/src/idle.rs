//! What a job costs when nothing happens: a listener, a filter and a sink with 100 clients; and 200 stages.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::process::Command;
use std::time::{Duration, Instant};

use harness::{Better, Comparison, Target};
use spoutline::{Config, HttpListener, HttpSink, Topology};

/// CPU time of all this process's threads, to the nanosecond.
fn cpu() -> Duration {
    let threads = std::fs::read_dir("/proc/self/task").unwrap().map(|thread| thread.unwrap().path());
    let others = threads.filter(|thread| !thread.ends_with(std::process::id().to_string()));
    let used = |stat: String| Duration::from_nanos(stat.split(' ').next().unwrap().parse().unwrap());
    others.map(|thread| used(std::fs::read_to_string(thread.join("schedstat")).unwrap())).sum()
}

/// In a process of its own, since only a first start pays all that a start costs.
fn idle(stages: usize) -> [f64; 2] {
    let child = Command::new(std::env::current_exe().unwrap()).arg(stages.to_string()).output().unwrap();
    serde_json::from_slice(&child.stdout).unwrap_or_else(|_| panic!("{child:?}"))
}

/// Prints the two figures.
pub fn child(stages: usize) {
    // A host has threads of its own, and those make some system calls slower.
    std::thread::spawn(|| std::thread::sleep(Duration::MAX));
    let started = Instant::now();
    let (listener, feed) = (HttpListener::bind(0).unwrap(), HttpSink::bind(0).unwrap());
    // Fifteen times as often as by default, so that a short run sees some.
    let feed = feed.heartbeat(Duration::from_secs(1));
    let topology = Topology::new("idle");
    let numbers = topology.spout("in", listener.json::<u32>("/"));
    (0..stages).fold(numbers, |numbers, _| numbers.filter(|n| *n > 0)).sink("out", feed.json("/"));
    let job = topology.start(Config::default()).unwrap();
    let request = |address, text: &str| {
        let (mut socket, mut status) = (TcpStream::connect(address).unwrap(), [0; 12]);
        socket.write_all(text.as_bytes()).and_then(|()| socket.read_exact(&mut status)).unwrap();
        assert_eq!(&status, b"HTTP/1.1 200");
        socket
    };
    request(listener.local_addr(), "POST / HTTP/1.1\r\nHost: localhost\r\nContent-Length: 1\r\n\r\n1");
    let start = started.elapsed();

    let clients = [(); 100].map(|()| request(feed.local_addr(), "GET / HTTP/1.1\r\nHost: localhost\r\n\r\n"));
    let (before, period) = (cpu(), Duration::from_secs(2));
    std::thread::sleep(period);
    let share = (cpu() - before).as_secs_f64() / period.as_secs_f64();
    drop(clients);
    job.drain(Duration::from_secs(5)).unwrap();
    println!("{:?}", [start.as_secs_f64() * 1e3, share * 100.0]);
}

pub fn compare() {
    let columns = [("Bind to first 200, ms", Better::Lower), ("% of a core", Better::Lower)];
    Comparison::new("P11: idle", columns)
        .target(Target::bound("P11", "From bind to the first reply, ms", 10.0))
        .target(Target::bound("P11", "Idle with 100 clients, % of a core", 1.0).column(1))
        .with("One filter", || idle(1))
        .with("200 filters", || idle(200))
        .run();
}
