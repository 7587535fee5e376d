use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::path::Path;
use std::thread;
use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use hmac::{Hmac, KeyInit, Mac};
use serde_json::{Value, json};

use crate::support::*;

const KILL_COUNT: usize = 50;
const TENANTS: [&str; 3] = ["acme", "globex", "initech"];
const EVENTS_PER_REQUEST: u64 = 4;
const FIRST_MINUTE: i64 = 1_700_000_040_000;

/// Units by tenant and minute.
type Totals = BTreeMap<(String, i64), i64>;

/// Returns the event with this `id`. Timestamps are in random order over ten minutes.
fn create_event(id: u64) -> Value {
    let mut random = fastrand::Rng::with_seed(id);
    let (tenant, at) = (TENANTS[random.usize(..TENANTS.len())], FIRST_MINUTE + random.i64(0..600_000));
    json!({"id": id.to_string(), "tenant": tenant, "units": random.i64(1..100), "at": at})
}

/// Returns the totals of the first `request_count` requests.
fn compute_totals(request_count: u64) -> Totals {
    let mut totals = Totals::new();
    for event in (0..request_count * EVENTS_PER_REQUEST).map(create_event) {
        let key = (event["tenant"].as_str().unwrap().into(), event["at"].as_i64().unwrap() / 60_000 * 60_000);
        *totals.entry(key).or_default() += event["units"].as_i64().unwrap();
    }
    totals
}

fn sum_by_tenant(totals: &Totals) -> [i64; 3] {
    TENANTS.map(|tenant| totals.iter().filter(|(key, _)| key.0 == tenant).map(|(_, units)| units).sum())
}

/// Sends the events of the request with this `index`, and repeats an earlier event. Returns whether it got 200.
fn send_events(address: SocketAddr, index: u64) -> bool {
    let ids = (index * EVENTS_PER_REQUEST..(index + 1) * EVENTS_PER_REQUEST).chain([index]);
    let body: String = ids.map(|id| create_event(id).to_string() + "\n").collect();
    send_request(address, "POST /events", "", &body).is_some_and(|(status, _)| status == 200)
}

fn query_usage(address: SocketAddr) -> [i64; 3] {
    TENANTS.map(|tenant| {
        let (status, body) = send_request(address, &format!("GET /usage/{tenant}"), "", "").unwrap();
        assert_eq!(status, 200, "{body}");
        serde_json::from_str::<Value>(&body).unwrap()["units"].as_i64().unwrap()
    })
}

fn read_table(path: &Path) -> Totals {
    let database = rusqlite::Connection::open(path).unwrap();
    let mut statement = database.prepare("SELECT tenant, start, units FROM usage").unwrap();
    statement.query_map([], |row| Ok(((row.get(0)?, row.get(1)?), row.get(2)?))).unwrap().map(Result::unwrap).collect()
}

#[test]
fn query_feed_and_table_are_exact_through_fifty_kills() {
    let directory = tempfile::tempdir().unwrap();
    let (state_path, database_path) = (directory.path().join("state"), directory.path().join("usage.db"));
    let arguments = ["--state-dir", state_path.to_str().unwrap(), "--database", database_path.to_str().unwrap()];
    let (mut random, mut acked_count, mut items) = (fastrand::Rng::with_seed(16), 0, Vec::new());
    for run in 0..KILL_COUNT {
        let metering = Example::start("metering", &arguments);
        let address = metering.listener_address;
        // In the other runs, the kill can interrupt the replay.
        if run % 2 == 0 {
            // The request that the kill interrupted is counted wholly or not at all.
            let expected = [acked_count, acked_count + 1].map(|count| sum_by_tenant(&compute_totals(count)));
            let actual = query_usage(address);
            assert!(expected.contains(&actual), "run {run}: {actual:?}, expected one of {expected:?}");
            assert!(send_events(address, acked_count));
            acked_count += 1;
        }
        let feed = read_feed(address, "/feed?from=backlog", &format_resume_header(&items));
        let first_index = acked_count;
        thread::scope(|scope| {
            scope.spawn(|| items.extend(feed));
            scope.spawn(|| {
                while acked_count < first_index + 50 && send_events(address, acked_count) {
                    acked_count += 1;
                }
            });
            thread::sleep(Duration::from_micros(random.u64(..80_000)));
            drop(metering);
        });
    }

    let metering = Example::start("metering", &arguments);
    assert!(send_events(metering.listener_address, acked_count));
    let (expected, event_count) = (compute_totals(acked_count + 1), ((acked_count + 1) * EVENTS_PER_REQUEST) as usize);
    assert_eq!(query_usage(metering.listener_address), sum_by_tenant(&expected));
    let feed = read_feed(metering.feed_address, "/feed?from=backlog", &format_resume_header(&items));
    items.extend(feed.take(event_count - items.len()));
    metering.terminate();
    assert_eq!(read_table(&database_path), expected);

    // Each event gives one row, and each row of a minute has a higher total than the one before.
    assert_eq!(items.iter().map(|item| &item.id).collect::<BTreeSet<_>>().len(), event_count);
    let mut feed_totals = Totals::new();
    for row in items.iter().map(|item| serde_json::from_str::<Value>(&item.data).unwrap()) {
        let key = (row["tenant"].as_str().unwrap().into(), row["start"].as_i64().unwrap());
        assert!(feed_totals.insert(key, row["units"].as_i64().unwrap()) < row["units"].as_i64(), "{row}");
    }
    assert_eq!(feed_totals, expected);
}

fn format_authorization(tenant: &str) -> String {
    let parts = [json!({"alg": "HS256"}), json!({"sub": tenant, "exp": 4_000_000_000u64})];
    let message = parts.map(|part| URL_SAFE_NO_PAD.encode(part.to_string())).join(".");
    let signature = Hmac::<sha2::Sha256>::new_from_slice(b"sesame").unwrap().chain_update(&message).finalize();
    format!("Authorization: Bearer {message}.{}\r\n", URL_SAFE_NO_PAD.encode(signature.into_bytes()))
}

#[test]
fn token_confines_a_tenant_to_its_own_usage() {
    let metering = Example::start("metering", &["--jwt-secret", "sesame"]);
    let address = metering.listener_address;
    let urls = ["listener http://@/events", "websocket ws://@/feed", "sse http://@/feed"];
    assert_eq!(metering.lines, urls.map(|line| line.replace('@', &address.to_string())));
    let (acme, globex) = (format_authorization("acme"), format_authorization("globex"));
    let post = |headers: &str, tenant: &str, units: i64| {
        let event = json!({"id": "same", "tenant": tenant, "units": units, "at": FIRST_MINUTE});
        send_request(address, "POST /events", headers, &event.to_string()).unwrap().0
    };
    assert_eq!([post("", "acme", 1), post(&globex, "acme", 2), post(&acme, "acme", -3)], [401, 403, 400]);
    assert_eq!([post(&globex, "globex", 4), post(&acme, "acme", 5)], [200, 200]);

    let get = |request, headers| send_request(address, request, headers, "").unwrap();
    assert_eq!(get("GET /usage/acme", &acme), (200, r#"{"units":5}"#.into()));
    assert_eq!([get("GET /usage/acme", "").0, get("GET /usage/acme", &globex).0], [401, 403]);
    assert_eq!([get("GET /feed", "").0, get("GET /feed?topic=acme", &globex).0], [401, 403]);
    assert_eq!(["GET /", "GET /page.js", "GET /spoutline.js", "GET /livez"].map(|it| get(it, "").0), [200; 4]);
    let first_item = read_feed(address, "/feed?from=backlog", &acme).next().unwrap();
    assert_eq!(first_item.data, format!(r#"{{"tenant":"acme","start":{FIRST_MINUTE},"units":5}}"#));
}

#[test]
fn invalid_event_gets_400_that_names_the_cause() {
    let metering = Example::start("metering", &[]);
    for (field, value, cause) in [
        ("at", json!(FIRST_MINUTE / 1_000), "seconds"),
        ("at", json!(i64::MIN), "before 1970"),
        ("units", json!(i64::MAX), "item 2 of 2: `units`"),
        ("id", json!(""), "`id`"),
        ("tenant", json!("*"), "`tenant`"),
    ] {
        let mut events = json!([create_event(0), create_event(1)]);
        events[1][field] = value;
        let (status, message) =
            send_request(metering.listener_address, "POST /events", "", &events.to_string()).unwrap();
        assert!(status == 400 && message.contains(cause), "{status} {message}");
    }
    assert_eq!(query_usage(metering.listener_address), [0; 3]);
}
