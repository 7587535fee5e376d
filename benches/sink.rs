//! The sink's cost for each item: without clients, and with clients over loopback.

use std::io::{Read, Write};
use std::net::TcpStream;

use criterion::{Criterion, Throughput, criterion_group, criterion_main};
use spoutline::sink::http::Endpoint;
use spoutline::{Config, HttpSink, Topology, spout};

const UPGRADE: &str = "Connection: Upgrade\r\nUpgrade: websocket\r\nSec-WebSocket-Version: 13\r\n\
                       Sec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\n";

/// Items are numbers. Each is sent as `size` bytes that contain one `!`, which clients count.
struct Case {
    name: &'static str,
    items: u32,
    size: usize,
    configure: fn(Endpoint<u32>) -> Endpoint<u32>,
    clients: u32,
    /// Whether each client subscribes only to the topic that equals its index.
    by_topic: bool,
    headers: &'static str,
}

fn measure(criterion: &mut Criterion, case: Case) {
    let feed = HttpSink::bind(0).unwrap();
    let text: &str = (" ".repeat(case.size - 1) + "!").leak();
    let ((input, spout), topology) = (spout::input(4096), Topology::new("bench"));
    topology.spout("numbers", spout).sink("feed", (case.configure)(feed.text("/", move |_| text)));
    let _job = topology.start(Config::default()).unwrap();

    let connect = |client| {
        let mut socket = TcpStream::connect(feed.local_addr()).unwrap();
        let query = if case.by_topic { format!("topic={client}") } else { String::new() };
        socket.write_all(format!("GET /?{query} HTTP/1.1\r\nHost: bench\r\n{}\r\n", case.headers).as_bytes()).unwrap();
        assert!(socket.read(&mut [0; 1024]).unwrap() > 0);
        socket
    };
    let mut clients: Vec<TcpStream> = (0..case.clients).map(connect).collect();
    let mut buffer = vec![0; 256 << 10];

    let mut group = criterion.benchmark_group("sink");
    group.throughput(Throughput::Elements(case.items.into())).bench_function(case.name, |bencher| {
        bencher.iter(|| {
            input.send_batch((1..case.items).collect()).unwrap();
            input.send_with_receipt(0).unwrap().wait().unwrap();
            for (number, client) in clients.iter_mut().enumerate() {
                let mut remaining_items =
                    if case.by_topic { usize::from(number < case.items as usize) } else { case.items as usize };
                while remaining_items > 0 {
                    let count = client.read(&mut buffer).unwrap();
                    assert!(count > 0, "a client was cut off");
                    remaining_items -= memchr::memchr_iter(b'!', &buffer[..count]).count();
                }
            }
        });
    });
}

fn sink(criterion: &mut Criterion) {
    rlimit::increase_nofile_limit(12_000).unwrap();
    let no_clients = Case {
        name: "",
        items: 4096,
        size: 100,
        configure: |items| items,
        clients: 0,
        by_topic: false,
        headers: UPGRADE,
    };
    let topics = Case { items: 10, configure: |items| items.topic(|n| *n), by_topic: true, ..no_clients };
    for case in [
        Case { name: "no client", ..no_clients },
        Case { name: "no client, 4096 keys", configure: |items| items.key(|n| *n), ..no_clients },
        Case { name: "one item to one client", items: 1, clients: 1, ..no_clients },
        Case { name: "1 MB to one client", items: 1, size: 1_000_000, clients: 1, ..no_clients },
        Case { name: "100 WebSocket clients", items: 512, clients: 100, ..no_clients },
        Case { name: "100 SSE clients", items: 512, clients: 100, headers: "", ..no_clients },
        Case { name: "10 topics of 10", clients: 10, ..topics },
        Case { name: "10 topics of 5000", clients: 5000, ..topics },
    ] {
        measure(criterion, case);
    }
}

criterion_group!(benches, sink);
criterion_main!(benches);
