//! What the server process uses, as the kernel, its allocator and its monitor tell it.

use std::fs;
use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::path::Path;

/// Each gauge, and how far it may rise from the first rest to the last.
pub const GAUGES: [(&str, f64); 8] = [
    ("Resident memory, MB", 3.0),
    ("Live heap, MB", 2.0),
    ("Live heap, thousand blocks", 1.0),
    ("Threads", 0.0),
    ("Connections of clients", 3.0),
    ("Connections to Pub/Sub", 2.0),
    ("Other descriptors", 0.0),
    ("Checkpoint, MB", 1.0),
];

pub type Sample = [f64; GAUGES.len()];

/// `heap` is the server's own report, and `emulator` the address of Pub/Sub.
pub fn sample(process: u32, heap: &str, emulator: &str, dir: &Path) -> Sample {
    let status = fs::read_to_string(format!("/proc/{process}/status")).unwrap();
    let field = |name| -> f64 {
        let line = status.lines().find_map(|line| line.strip_prefix(name)).unwrap();
        line.split_whitespace().next().unwrap().parse().unwrap()
    };
    let heap: Vec<f64> = heap.split(' ').map(|number| number.parse().unwrap()).collect();
    let [clients, pubsub, other] = descriptors(process, emulator.parse().unwrap());
    let checkpoint = fs::metadata(dir.join("state/checkpoint")).unwrap().len() as f64;
    let resident = field("VmRSS:") * 1024.0;
    [resident / 1e6, heap[0] / 1e6, heap[1] / 1e3, field("Threads:"), clients, pubsub, other, checkpoint / 1e6]
}

/// Counts the connections of clients, those to Pub/Sub, and the rest. A socket that has been reset is among the rest.
fn descriptors(process: u32, emulator: SocketAddr) -> [f64; 3] {
    let table = fs::read_to_string(format!("/proc/{process}/net/tcp")).unwrap();
    let sockets: Vec<Vec<_>> = table.lines().skip(1).map(|line| line.split_whitespace().collect()).collect();
    let mut counts = [0.0; 3];
    for entry in fs::read_dir(format!("/proc/{process}/fd")).unwrap() {
        let Ok(target) = entry.and_then(|entry| fs::read_link(entry.path())) else { continue };
        let inode = target.to_str().and_then(|target| target.strip_prefix("socket:[")?.strip_suffix(']'));
        let peer = sockets.iter().find(|row| Some(row[9]) == inode).and_then(|row| row[2].split_once(':'));
        counts[match peer.map(|(_, port)| u16::from_str_radix(port, 16).unwrap()) {
            None | Some(0) => 2,
            Some(port) => usize::from(port == emulator.port()),
        }] += 1.0;
    }
    counts
}

/// The body of a page of the monitor, which must answer 200.
pub fn get(monitor: SocketAddr, path: &str) -> String {
    let (mut socket, mut reply) = (TcpStream::connect(monitor).unwrap(), String::new());
    socket.set_read_timeout(Some(crate::TIMEOUT)).unwrap();
    socket.write_all(format!("GET {path} HTTP/1.0\r\nHost: {monitor}\r\n\r\n").as_bytes()).unwrap();
    socket.read_to_string(&mut reply).unwrap();
    assert!(reply[8..].starts_with(" 200 "), "{reply}");
    reply
}

/// The sum of the Prometheus samples whose name begins with `name`, and that have `label`.
pub fn metric(text: &str, name: &str, label: &str) -> u64 {
    let is_named = |line: &&str| line.strip_prefix("spoutline_").is_some_and(|line| line.starts_with(name));
    let samples = text.lines().filter(is_named).filter(|line| line.contains(label));
    let values = samples.map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap() as u64);
    values.reduce(|a, b| a + b).unwrap_or_else(|| panic!("the monitor has no {name} with {label:?}"))
}
