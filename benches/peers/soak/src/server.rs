//! The process under test: HTTP and HTTPS in, through Pub/Sub and a window, and out to WebSocket and SSE clients.

use std::alloc::System;
use std::path::Path;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use spoutline::listener::HttpListener;
use spoutline::monitor::Monitor;
use spoutline::net::Tls;
use spoutline::pubsub::{Client, Message};
use spoutline::{Config, HttpSink, Outcome, Topology};
use stats_alloc::{INSTRUMENTED_SYSTEM, StatsAlloc};

#[global_allocator]
static HEAP: &StatsAlloc<System> = &INSTRUMENTED_SYSTEM;

#[derive(Clone, Serialize, Deserialize)]
pub struct Event {
    pub id: u64,
    pub topic: String,
}

/// Prints its four addresses, then its live heap in bytes and blocks for each line of input, until that ends.
///
/// The limits that are set are those whose defaults would take longer than the warm-up to fill.
pub fn serve(dir: &Path, emulator: &str) -> Outcome {
    let tls = Tls::from_pem_files(dir.join("cert.pem"), dir.join("key.pem"))?;
    let (http, https, feed) = (HttpListener::bind(0)?, HttpListener::bind(0)?.tls(tls), HttpSink::bind(0)?);
    let pubsub = Client::builder("soak").emulator(emulator).build()?;
    let topology = Topology::new("soak");

    topology
        .spout("http", http.json::<Event>("/"))
        .merge(topology.spout("https", https.json("/")))
        .key_by(|event| event.id)
        .named("fresh")
        .dedup(Duration::from_secs(20))
        .try_map(|event| Message::from_json(&event))
        .sink("publish", pubsub.publisher("events").concurrency(2).sink());

    let (events, counted) = topology
        .spout("pull", pubsub.spout("events"))
        .try_map(|message| message.json::<Event>())
        .key_by(|event| event.id)
        .named("once")
        .dedup(Duration::from_secs(30))
        .tee();
    events.sink("events", feed.json::<Event>("/events").topic(|event| event.topic.clone()).keep_latest(32, 1 << 20));
    let windows = counted.key_by(|event| format!("key-{}", event.id / 4)).tasks(2).tumbling(Duration::from_secs(1));
    windows.count().sink("counts", feed.json("/counts").backlog(8_192));

    let job = topology.start(Config::default().pinning(false).state_dir(dir.join("state")).idempotency_keys(1_000))?;
    let monitor = Monitor::serve(0, job.handle())?;
    let watched = monitor.url("/").replace("http:", "").replace('/', "");
    println!("{} {} {} {watched}", http.local_addr(), https.local_addr(), feed.local_addr());
    for _ in std::io::stdin().lines() {
        let heap = HEAP.stats();
        println!("{} {}", heap.bytes_allocated - heap.bytes_deallocated, heap.allocations - heap.deallocations);
    }
    Ok(job.drain(Duration::from_secs(60)).map(drop)?)
}
