//! A client's round trip through the listener and a job, on the default path and inline.

use std::io::{Read, Write};
use std::net::TcpStream;

use criterion::{BenchmarkId, Criterion, Throughput, criterion_group, criterion_main};
use spoutline::listener::HttpListener;
use spoutline::{Config, Topology, sink};

#[derive(serde::Deserialize)]
struct Employee {
    name: String,
    age: u32,
}

fn round_trip(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("listener");
    for (mode, inline) in [("workers", false), ("inline", true)] {
        let listener = HttpListener::bind(0).unwrap().inline(inline);
        let topology = Topology::new("bench");
        topology
            .spout("employees", listener.json::<Employee>("/"))
            .filter(|employee| employee.age < 25 && !employee.name.is_empty())
            .sink("discard", sink::discard());
        let _job = topology.start(Config::default()).unwrap();

        for lines in [1, 1_000, 100_000] {
            let body: String =
                (0..lines).map(|n| format!("{{\"name\":\"Employee {n}\",\"age\":{}}}\n", n % 50)).collect();
            let request = format!("POST / HTTP/1.1\r\nHost: bench\r\nContent-Length: {}\r\n\r\n{body}", body.len());
            group.throughput(Throughput::Elements(lines));
            group.bench_function(BenchmarkId::new(mode, lines), |bencher| {
                let (mut socket, mut reply) = (TcpStream::connect(listener.local_addr()).unwrap(), [0; 256]);
                socket.set_nodelay(true).unwrap();
                bencher.iter(|| {
                    socket.write_all(request.as_bytes()).unwrap();
                    let count = socket.read(&mut reply).unwrap();
                    assert!(reply.starts_with(b"HTTP/1.1 200") && reply[..count].ends_with(b"\r\n\r\n"));
                });
            });
        }
    }
    group.finish();
}

criterion_group!(benches, round_trip);
criterion_main!(benches);
