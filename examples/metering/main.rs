//! A usage-metering service on one port: ingest, a query, a feed, a page and health checks.
//!
//! ```sh
//! cargo run --all-features --example metering -- --demo    # then open http://127.0.0.1:8080/
//! curl -d "{\"id\":\"a1\",\"tenant\":\"acme\",\"units\":3,\"at\":$(date +%s000)}" http://127.0.0.1:8080/events
//! curl http://127.0.0.1:8080/usage/acme
//! ```

#[path = "../support/mod.rs"]
mod support;
#[path = "../support/timestamp.rs"]
mod timestamp;

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::{Duration, SystemTime};

use rusqlite::Connection;
use spoutline::net::{Auth, Denied, Jwt, Request, Response};
use spoutline::sink::http::Page;
use spoutline::window::{Query, Timestamp};
use spoutline::{Config, HttpListener, HttpSink, Outcome, Topology, sink, spout, transient};

/// How long an event's id is remembered.
const ID_RETENTION: Duration = Duration::from_secs(35 * 24 * 3600);
const SCHEMA: &str = "PRAGMA journal_mode = WAL;
    CREATE TABLE IF NOT EXISTS usage(tenant TEXT, start INTEGER, units INTEGER, PRIMARY KEY(tenant, start))";
/// A total only grows, so a row that is replayed after a crash changes nothing.
const UPSERT: &str = "INSERT INTO usage VALUES(?, ?, ?) ON CONFLICT DO UPDATE SET units = max(units, excluded.units)";

/// Meters usage: POST {"id","tenant","units","at"} to /events, and read /usage/TENANT, /feed or the page at /.
/// Each id of a tenant counts once. `at` is in epoch milliseconds or RFC 3339.
#[derive(clap::Parser)]
#[command(name = "metering")]
struct Flags {
    /// The port; 0 picks a free one
    #[arg(long, default_value_t = 8080)]
    port: u16,
    /// Keep ids, totals and the feed here, so that they survive a crash [default: beside the database, if any]
    #[arg(long)]
    state_dir: Option<PathBuf>,
    /// Write each minute's total to the table usage(tenant, start, units) in this SQLite file
    #[arg(long)]
    database: Option<PathBuf>,
    /// Require an HS256 token with this secret, whose `sub` is the tenant
    #[arg(long, value_parser = clap::builder::NonEmptyStringValueParser::new())]
    jwt_secret: Option<String>,
    /// Generate random events
    #[arg(long)]
    demo: bool,
}

#[derive(Clone, serde::Deserialize)]
struct Event {
    id: String,
    tenant: String,
    units: i64,
    #[serde(deserialize_with = "timestamp::deserialize_epoch_millis")]
    at: i64,
}

/// A tenant's total for the minute that begins at `start`.
#[derive(Clone, serde::Serialize)]
struct Row {
    tenant: String,
    start: i64,
    units: i64,
}

fn main() -> ExitCode {
    support::main(run)
}

fn run(flags: Flags) -> Outcome {
    let auth = flags.jwt_secret.as_ref().map(|secret| Auth::from(Jwt::hs256(secret).allow_missing_expiry()));
    let listener = HttpListener::bind(flags.port)?.auth(auth.unwrap_or_default());
    let http_sink = HttpSink::attach(&listener);
    http_sink.public_page("/", Page::html(include_str!("index.html")));
    http_sink.public_page("/page.js", Page::new(200, "text/javascript; charset=utf-8", include_str!("page.js")));
    http_sink.public_page("/spoutline.js", Page::client_script());
    let usage = Query::<String, i64>::new();
    let get_tenant = |request: &Request<'_>| {
        let tenant = request.param("tenant").unwrap_or_default();
        check_tenant(request, &tenant).map(|()| tenant.into_owned())
    };
    listener.query("/usage/{tenant}", &usage, get_tenant, |units| Response::json(&serde_json::json!({"units": units})));

    let topology = Topology::new("metering");
    let route = listener.json::<Event>("/events").validate(|request, event| match event {
        Event { id, .. } if !(1..=256).contains(&id.len()) => Err(Denied::bad_request("`id` must have 1 to 256 bytes")),
        Event { units: ..0 | 1_000_000_000_001.., .. } => Err(Denied::bad_request("`units` must be from 0 to 10^12")),
        Event { at: ..0, .. } => Err(Denied::bad_request("`at` must not be before 1970")),
        Event { tenant, .. } => check_tenant(request, tenant),
    });
    let mut events = topology.spout("events", route);
    if flags.demo {
        events = events.merge(topology.spout("demo", spout::rate(10.0, std::iter::repeat_with(create_demo_event))));
    }
    let unique = events.key_by(|event| (event.tenant.clone(), event.id.clone())).named("ids").dedup(ID_RETENTION);
    let by_tenant = unique.key_by_ref(|event| &event.tenant).named("totals").queryable(&usage);
    let (to_feed, to_table) = by_tenant
        .map_with_state(Duration::MAX, |total: &mut i64, event| {
            *total = total.saturating_add(event.units);
            Row { tenant: event.tenant, start: event.at / 60_000 * 60_000, units: event.units }
        })
        // Keyed state, unlike a window, gives each event's new total at once, however late the event is.
        .key_by(|row| (row.tenant.clone(), row.start))
        .named("minutes")
        .map_with_state(Duration::MAX, |total: &mut i64, row| {
            *total = total.saturating_add(row.units);
            Row { units: *total, ..row }
        })
        .tee();
    let feed = http_sink.json::<Row>("/feed").topic(|row| row.tenant.clone()).key(|row| row.start);
    to_feed.sink("feed", feed.private_topics(flags.jwt_secret.is_some()));
    let mut database = flags.database.as_ref().map_or_else(Connection::open_in_memory, Connection::open)?;
    database.execute_batch(SCHEMA)?;
    let write = move |rows: &[Row]| write_rows(&mut database, rows).map_err(transient);
    to_table.blocking().sink("table", sink::try_for_each_batch(write));

    let state_dir = flags.state_dir.or(flags.database.map(|database| database.with_extension("state")));
    let job = topology.start(state_dir.into_iter().fold(Config::default(), Config::state_dir))?;
    support::drain_on_signal(&job)?;
    support::print_urls(&listener, "/events", &http_sink, "/feed")?;
    Ok(job.join().map(drop)?)
}

/// Accepts a valid tenant name, unless the request's token is another tenant's.
fn check_tenant(request: &Request<'_>, tenant: &str) -> Result<(), Denied> {
    match request.principal() {
        Some(principal) if principal.name() != tenant => Err(Denied::forbidden("the token is another tenant's")),
        _ if (1..=256).contains(&tenant.len()) && tenant != "*" => Ok(()),
        _ => Err(Denied::bad_request("`tenant` must have 1 to 256 bytes, and must not be `*`")),
    }
}

fn write_rows(database: &mut Connection, rows: &[Row]) -> rusqlite::Result<()> {
    let transaction = database.transaction()?;
    for row in rows {
        transaction.prepare_cached(UPSERT)?.execute((&row.tenant, row.start, row.units))?;
    }
    transaction.commit()
}

fn create_demo_event() -> Event {
    let (tenant, at) = (["acme", "globex", "initech"][fastrand::usize(..3)], SystemTime::now().epoch_millis());
    Event { id: fastrand::u64(..).to_string(), tenant: tenant.into(), units: fastrand::i64(1..20), at }
}
