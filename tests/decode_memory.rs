//! The heap memory that request bodies decode to. This is a separate binary because it replaces the global allocator.

#![cfg(feature = "http")]
#![allow(unsafe_code, reason = "a global allocator cannot be written without it")]
#![allow(dead_code, unused_imports, reason = "item types are only deserialized, and only some helpers are used")]

#[path = "listener/client.rs"]
mod client;
#[path = "listener/support.rs"]
mod support;
#[path = "support/wait.rs"]
mod wait;

use std::alloc::{GlobalAlloc, Layout, System};
use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet, LinkedList};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use parking_lot::Mutex;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use serde_json::value::RawValue;
use spoutline::listener::{HttpListener, Limits, ReplyWhen};
use spoutline::{Config, Spout, Topology, sink};

use client::{Client, build_post};
use support::{Employee, GateBolt, Mode, gzip, start_gated_job};

/// A body may decode to 16 times its size.
const BODY_BYTES: usize = 1 << 20;
const BUFFERED_BYTES: usize = 16 << 20;

static LIVE_BYTES: AtomicUsize = AtomicUsize::new(0);
static PEAK_BYTES: AtomicUsize = AtomicUsize::new(0);
/// Held by each test, so that no other allocates meanwhile.
static TEST_LOCK: Mutex<()> = Mutex::new(());

struct CountingAllocator;

#[global_allocator]
static ALLOCATOR: CountingAllocator = CountingAllocator;

fn record_allocation(size: usize) {
    PEAK_BYTES.fetch_max(LIVE_BYTES.fetch_add(size, Relaxed) + size, Relaxed);
}

// SAFETY: every call is forwarded to `System` unchanged.
unsafe impl GlobalAlloc for CountingAllocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        record_allocation(layout.size());
        // SAFETY: the caller keeps the contract of `alloc`.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        LIVE_BYTES.fetch_sub(layout.size(), Relaxed);
        // SAFETY: the caller keeps the contract of `dealloc`.
        unsafe { System.dealloc(pointer, layout) }
    }

    unsafe fn realloc(&self, pointer: *mut u8, layout: Layout, new_size: usize) -> *mut u8 {
        LIVE_BYTES.fetch_sub(layout.size(), Relaxed);
        record_allocation(new_size);
        // SAFETY: the caller keeps the contract of `realloc`.
        unsafe { System.realloc(pointer, layout, new_size) }
    }
}

/// Returns the result of `run`, and by how many bytes the heap grew at most while it ran.
fn measure_peak<T>(run: impl FnOnce() -> T) -> (T, usize) {
    let baseline = LIVE_BYTES.load(Relaxed);
    PEAK_BYTES.store(baseline, Relaxed);
    (run(), PEAK_BYTES.load(Relaxed).saturating_sub(baseline))
}

fn build_limits() -> Limits {
    Limits { body_bytes: BODY_BYTES, buffered_bytes: BUFFERED_BYTES, ..support::create_limits() }
}

fn build_request(body: impl AsRef<[u8]>) -> Vec<u8> {
    build_post("/", &["Content-Encoding: gzip"], gzip(body))
}

/// Returns `element` repeated with commas between `open` and `close`, in just under `max_bytes`.
fn build_list(open: &str, element: &str, close: &str, max_bytes: usize) -> String {
    let element_count = (max_bytes - open.len() - close.len()) / (element.len() + 1);
    format!("{open}{}{element}{close}", format!("{element},").repeat(element_count - 1))
}

/// Sends `request` to a new job, asserts that the heap stays within `buffered_bytes`, and returns the status.
#[track_caller]
fn post_within_limit<S: Spout>(
    limits: Limits,
    config: Config,
    route: impl Fn(&HttpListener) -> S,
    request: &[u8],
) -> u16 {
    let (listener, topology) = (Mode::Workers.bind().limits(limits), Topology::new("memory"));
    topology.spout("in", route(&listener)).sink("out", sink::discard());
    let job = topology.start(config).unwrap();
    let (status, peak_bytes) = measure_peak(|| {
        let status = Client::connect(listener.local_addr()).request(request).status;
        job.drain(wait::TEST_TIMEOUT).unwrap();
        status
    });
    let item_type = std::any::type_name::<S::Item>();
    assert!(peak_bytes <= limits.buffered_bytes, "{item_type}: status {status}, peak of {peak_bytes} bytes");
    status
}

#[track_caller]
fn post_json<T: DeserializeOwned + Send + 'static>(body: &str) -> u16 {
    post_within_limit(
        build_limits(),
        support::create_config(),
        |listener| listener.json::<T>("/"),
        &build_request(body),
    )
}

/// Asserts that a list of `element` gets 413 at full size, and stays within the limit at each smaller size.
#[track_caller]
fn assert_bounded<T: DeserializeOwned + Send + 'static>(open: &str, element: &str, close: &str) {
    let mut sizes = std::iter::successors(Some(BODY_BYTES), |size| Some(size * 2 / 3));
    let statuses = sizes.by_ref().map(|size| post_json::<T>(&build_list(open, element, close, size)));
    let rejection_count =
        statuses.inspect(|status| assert!(matches!(status, 200 | 413))).take_while(|&it| it == 413).count();
    assert!(rejection_count > 0, "{} accepted a full body of {element}", std::any::type_name::<T>());
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Wide {
    values: [[u64; 16]; 8],
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Untagged {
    Number(u64),
    Other(Value),
}

#[derive(Deserialize)]
#[serde(tag = "type")]
enum Tagged {
    Click { page: String, x: u32, y: u32 },
    Other { data: Value },
}

#[derive(Deserialize)]
struct Flattened {
    #[serde(flatten)]
    rest: BTreeMap<String, Value>,
}

#[test]
fn small_gzip_body_to_json_value_gets_413_under_default_limits() {
    let _lock = TEST_LOCK.lock();
    let request = build_request(build_list("[[", r#"{"":0}"#, "]]", 16 << 20));
    let status = post_within_limit(
        support::create_limits(),
        support::create_config(),
        |listener| listener.json::<Value>("/"),
        &request,
    );
    assert_eq!(status, 413);
}

#[test]
fn json_value_stays_within_the_limit_in_every_shape() {
    let _lock = TEST_LOCK.lock();
    let twelve_keys = format!("{{{}}}", Vec::from_iter(('a'..='l').map(|key| format!(r#""{key}":0"#))).join(","));
    for element in ["0", "[0]", r#"{"":0}"#, "[[[[[[[[0]]]]]]]]", &twelve_keys] {
        assert_bounded::<Value>("[[", element, "]]");
    }
    assert_bounded::<Value>("[", r#"{"":0}"#, "]");
    assert_bounded::<Value>(r#"{"$serde_json::private::RawValue":"["#, r#"{\"\":0}"#, r#"]"}"#);
}

#[test]
fn other_item_types_stay_within_the_limit() {
    let _lock = TEST_LOCK.lock();
    assert_bounded::<Wide>("[", "{}", "]");
    assert_bounded::<Vec<Wide>>("[[", "{}", "]]");
    assert_bounded::<Vec<Option<Box<Wide>>>>("[[", "{}", "]]");
    assert_bounded::<Vec<BTreeSet<String>>>("[[", r#"[""]"#, "]]");
    assert_bounded::<Vec<HashSet<String>>>("[[", r#"[""]"#, "]]");
    assert_bounded::<HashMap<String, Wide>>("[", r#"{"":{}}"#, "]");
    assert_bounded::<LinkedList<String>>("[[", r#""""#, "]]");
    assert_bounded::<Untagged>("[[", r#"{"":0}"#, "]]");
    assert_bounded::<Untagged>("[[", "[0]", "]]");
    assert_bounded::<Tagged>(r#"{"type":"Other","data":["#, r#"{"":0}"#, "]}");
    assert_bounded::<Tagged>(r#"{"type":"Other","data":0,"#, r#""":0"#, "}");
    assert_bounded::<Flattened>("[", r#"{"":0}"#, "]");
}

#[test]
fn lines_text_and_bytes_stay_within_the_limit() {
    let _lock = TEST_LOCK.lock();
    let (limits, config) = (build_limits(), support::create_config);
    let short_lines = build_request("a\n".repeat(BODY_BYTES / 2));
    assert_eq!(post_within_limit(limits, config(), |listener| listener.lines("/"), &short_lines), 413);
    assert_eq!(post_within_limit(limits, config(), |listener| listener.lines("/").with_request(), &short_lines), 413);

    let limits = Limits { body_bytes: 4 * BUFFERED_BYTES, ..limits };
    let spaces = build_request(vec![b' '; 2 * BUFFERED_BYTES]);
    assert_eq!(post_within_limit(limits, config(), |listener| listener.bytes("/"), &spaces), 413);
    // Each of these bytes is three in UTF-8.
    let headers = ["Content-Encoding: gzip", "Content-Type: text/plain; charset=windows-1252"];
    let euro_signs = build_post("/", &headers, gzip(vec![0x80; BUFFERED_BYTES / 3]));
    assert_eq!(post_within_limit(limits, config(), |listener| listener.text("/"), &euro_signs), 413);
}

#[test]
fn durable_route_stays_within_the_limit() {
    let _lock = TEST_LOCK.lock();
    let directory = tempfile::tempdir().unwrap();
    let (config, request) = (
        support::create_config().state_dir(directory.path()),
        build_request(build_list("[[", "[0]", "]]", BODY_BYTES)),
    );
    assert_eq!(post_within_limit(build_limits(), config, |listener| listener.json::<Value>("/"), &request), 413);
}

#[test]
fn ordinary_bodies_of_the_maximum_size_are_accepted() {
    let _lock = TEST_LOCK.lock();
    let fill = |line: &str| format!("{line}\n").repeat(BODY_BYTES / (line.len() + 1));
    let record = r#"{"id":123456,"time":"2026-01-02T03:04:05Z","user":"ann@example.com","path":"/a/b","status":200}"#;
    assert_eq!(post_json::<Value>(&fill(record)), 200);
    assert_eq!(post_json::<Box<RawValue>>(&fill(record)), 200);
    assert_eq!(post_json::<Employee>(&fill(r#"{"name":"Ann","age":23}"#)), 200);
    assert_eq!(post_json::<Tagged>(&fill(r#"{"type":"Click","page":"/a","x":1,"y":2}"#)), 200);
    assert_eq!(post_json::<Vec<f64>>(&build_list("[[", "1.5", "]]", BODY_BYTES)), 200);
    let request = build_request(fill("a log line, 20 bytes"));
    assert_eq!(
        post_within_limit(build_limits(), support::create_config(), |listener| listener.lines("/"), &request),
        200
    );
}

#[test]
fn concurrent_bodies_share_the_limit_and_all_succeed() {
    let _lock = TEST_LOCK.lock();
    // About 6 MiB each.
    let request = build_request(build_list("[[", r#"{"":0}"#, "]]", 64 << 10));
    for mode in [Mode::Workers, Mode::Inline] {
        let (listener, topology, gate) =
            (mode.bind().workers(2).limits(build_limits()), Topology::new("memory"), GateBolt::default());
        topology.spout("in", listener.json::<Value>("/")).bolt("gate", gate.clone()).sink("out", sink::discard());
        let _job = topology.start(support::create_config()).unwrap();
        let ((), peak_bytes) = measure_peak(|| {
            let mut clients = [(); 12].map(|()| Client::connect(listener.local_addr()));
            clients.iter_mut().for_each(|client| _ = client.send(&request));
            wait::wait_for(|| listener.stats().items_admitted == 2);
            gate.release();
            clients.iter_mut().for_each(|client| drop(client.read_response().assert_status(200)));
        });
        assert!(peak_bytes <= BUFFERED_BYTES, "{mode:?}: peak of {peak_bytes} bytes");
    }
}

#[test]
fn queue_limits_count_the_decoded_bytes_of_answered_requests() {
    let _lock = TEST_LOCK.lock();
    let limits = Limits { admission_time: support::SHORT_TIMEOUT * 5, ..Limits::default() };
    let route = |listener: &HttpListener| listener.json::<Value>("/").reply_when(ReplyWhen::Queued);
    let fixture = start_gated_job(Mode::Workers.bind().limits(limits), route, GateBolt::default());
    let request = build_request(build_list("[[", r#"{"":0}"#, "]]", 128 << 10));
    let (accepted_count, peak_bytes) =
        measure_peak(|| (0..30).take_while(|_| fixture.request(&request).status == 202).count());
    assert!(accepted_count < 30 && peak_bytes <= limits.buffered_bytes, "{accepted_count} took {peak_bytes} bytes");
}
