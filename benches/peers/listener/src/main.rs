//! The listener beside its peers. Start it through `run`. With arguments, it is one of the servers.

mod contender;
mod load;
mod servers;
mod work;

use std::cell::{LazyCell, RefCell};
use std::collections::HashMap;
use std::time::Duration;

use contender::Contender;
use harness::Better::{Higher, Lower};
use harness::{Comparison, Sweep, Target};
use sockets::{Certificate, Process};
use work::Work;

/// A row's name, and the words that start its server.
type Row = (&'static str, &'static str);

const DEFAULT: Row = ("Default path", "spoutline");
const PROCESSED: Row = ("Default path, processed", "spoutline processed");
const DURABLE: Row = ("Default path, durable", "spoutline durable");
const INLINE: Row = ("Inline", "spoutline inline");
const ACTIX: Row = ("actix-web", "actix");
const TINY: Row = ("tiny_http", "tiny_http");
const JET: Row = ("Jet", "jet");
const BARE: Row = ("Bare loop", "bare");

const SECOND: Duration = Duration::from_secs(1);
const SPELL: Duration = Duration::from_millis(600);
const SHARES: [u32; 3] = [10, 50, 90];

/// The servers, each started and warmed when it is first needed.
struct Field<'a> {
    certificate: &'a Certificate,
    servers: RefCell<HashMap<String, Contender<'a>>>,
}

impl Field<'_> {
    fn with<T>(&self, words: &str, run: impl FnOnce(&mut Contender) -> T) -> T {
        let mut servers = self.servers.borrow_mut();
        let server = servers.entry(words.into()).or_insert_with(|| {
            let mut server = Contender::start(words, self.certificate);
            let work = match words.rsplit(' ').next() {
                Some("values") => Work::nested(1),
                Some("envelope") => Work::push(100),
                _ => Work::employees(1, 64),
            };
            let work = work.signed().counted_by(words);
            // In several runs, or the JVM would throw its compiled code away at the first closed connection.
            let (runs, spell) = if words == "jet" { (20, SECOND) } else { (1, SECOND / 10) };
            (0..runs).for_each(|_| _ = load::flat_out(&mut server, &work, spell));
            server
        });
        Process::awake(server.process.0.id(), || run(server))
    }

    /// Adds a contender for each row.
    fn rows<'a, const N: usize>(
        &'a self,
        table: Comparison<'a, N>,
        rows: &[Row],
        run: impl Fn(&mut Contender) -> [f64; N] + Copy + 'a,
    ) -> Comparison<'a, N> {
        rows.iter().fold(table, |table, &(name, words)| table.with(name, move || self.with(words, run)))
    }

    fn top_rates<'a>(&'a self, title: &str, rows: &[Row], work: &'a Work) -> Comparison<'a, 2> {
        let table = Comparison::new(title, [("Thousand items/s", Higher), ("CPU, ns an item", Lower)]);
        self.rows(table, rows, |server| {
            let [rate, cpu] = load::flat_out(server, work, SPELL);
            [rate * work.items as f64 / 1e3, cpu / work.items as f64]
        })
    }

    /// The median of three runs, in requests a second.
    fn top_rate(&self, (_, words): Row, work: &Work) -> f64 {
        let mut rates = [(); 3].map(|()| self.with(words, |server| load::flat_out(server, work, SPELL)[0]));
        rates.sort_by(f64::total_cmp);
        rates[1]
    }
}

fn main() {
    let words: Vec<_> = std::env::args().skip(1).collect();
    if !words.is_empty() {
        return servers::serve(&words);
    }
    let certificate = Certificate::generate();
    let field = Field { certificate: &certificate, servers: RefCell::default() };
    single_items(&field);
    batches(&field);
    latency(&field);
    wide(&field);
    routes(&field);
}

fn single_items(field: &Field) {
    for (connections, spelled) in [(64, "64"), (1000, "1,000")] {
        let target = |id, what: &str, lead, (peer, _): Row| {
            Target::new(id, format!("One item a request, {spelled} connections{what}"), lead).against(&[peer])
        };
        let rows = [DEFAULT, PROCESSED, DURABLE, INLINE, BARE, ACTIX, JET, TINY];
        field
            .top_rates(&format!("One item, {spelled} connections"), &rows, &Work::employees(1, connections))
            .target(target("P5", "", 1.0, ACTIX))
            .target(target("P5", "", 1.5, JET))
            .target(target("P5", "", 2.0, TINY))
            .target(target("P5", ", inline", 0.95, BARE).ours(INLINE.0))
            .target(target("P5", ", in CPU", 1.0, ACTIX).column(1))
            .target(target("P5", ", inline, in CPU", 0.95, BARE).ours(INLINE.0).column(1))
            .target(target("P5", ", reply when processed", 0.8, DEFAULT).ours(PROCESSED.0))
            .run();
    }
}

fn batches(field: &Field) {
    field
        .top_rates("1,000 lines a request", &[DEFAULT, DURABLE, INLINE, ACTIX], &Work::employees(1000, 16))
        .target(Target::new("P6", "1,000 JSON lines a request", 1.0).against(&[ACTIX.0]))
        .target(Target::new("P6", "1,000 JSON lines a request, inline", 1.2).ours(INLINE.0).against(&[ACTIX.0]))
        .run();
    field.top_rates("100,000 lines a request", &[DEFAULT, INLINE, ACTIX], &Work::employees(100_000, 2)).run();
}

fn latency(field: &Field) {
    let work = &Work::employees(1, 64);
    let paced =
        |server: &mut Contender, rate: f64, share| load::paced(server, work, rate * f64::from(share) / 100.0, SECOND);

    let top = LazyCell::new(|| field.top_rate(ACTIX, work));
    for share in [10, 50, 70, 90] {
        let title = format!("At {share}% of actix-web's top rate");
        let top = if harness::wanted(&title) { *top } else { continue };
        let rows: &[Row] = if share == 70 { &[DEFAULT, INLINE, ACTIX, JET] } else { &[DEFAULT, INLINE, ACTIX, BARE] };
        let mut table = field.rows(Comparison::latency(title), rows, move |server| paced(server, top, share));
        for (lead, (peer, _)) in [(1.0, ACTIX), (5.0, JET)].into_iter().filter(|_| share == 70) {
            table =
                table.target(Target::new("P5", "p99 at 70% of actix-web's top rate", lead).against(&[peer]).column(2));
        }
        table.run();
    }

    let title = "Durable, at shares of its top rate";
    if harness::wanted(title) {
        let top = field.top_rate(DURABLE, work);
        let run = |share| move || field.with(DURABLE.1, |server| paced(server, top, share));
        SHARES
            .into_iter()
            .fold(Comparison::latency(title), |table, share| table.with(format!("{share}%"), run(share)))
            .run();
    }

    let rows = [(DEFAULT.0, "spoutline tls"), (INLINE.0, "spoutline inline tls"), (ACTIX.0, "actix tls")];
    field.rows(Comparison::latency("During a storm of handshakes"), &rows, |server| paced(server, 10_000.0, 100)).run();
}

/// A row's name, more words for the servers, and the work at each scale.
type Case = (&'static str, &'static str, fn(u64) -> Work);

fn wide(field: &Field) {
    let sweep = |title, unit, figure: fn(&Work, f64) -> f64, cases: &[Case]| {
        let mut sweep = Sweep::new(title, unit);
        for &(name, more, work) in cases {
            for (name, server) in [(name.into(), DEFAULT.1), (format!("{name} (actix-web)"), ACTIX.1)] {
                sweep = sweep.case(name, move |scale| {
                    let (work, words) = (work(scale), format!("{server} {more}"));
                    figure(&work, field.with(words.trim(), |server| load::flat_out(server, &work, SPELL / 2)[0]))
                });
            }
        }
        sweep.run();
    };
    let bodies: [Case; 6] = [
        ("Strings of 16 bytes", "values", |scale| Work::strings(16 * scale as usize)),
        ("Strings of 1 KiB", "values", |scale| Work::strings(1024 * scale as usize)),
        ("Strings of 0.1 MiB", "values", |scale| Work::strings((1 << 20) * scale as usize / 10)),
        ("Nested, 100 branches", "values", |scale| Work::nested(100 * scale)),
        ("gzip, 1,000 lines", "", |scale| Work::employees(1000 * scale, 16).gzipped()),
        ("TLS, 1,000 lines", "tls", |scale| Work::employees(1000 * scale, 16)),
    ];
    sweep("Kinds of body", "MB of JSON/s", |work, rate| rate * work.bytes as f64 / 1e6, &bodies);
    let clients: [Case; 5] = [
        ("1 client", "", |scale| Work::employees(1, scale as usize)),
        ("1,000 clients", "", |scale| Work::employees(1, 1000 * scale as usize)),
        ("64 clients, TLS", "tls", |scale| Work::employees(1, 64 * scale as usize)),
        ("16 clients that reconnect", "", |scale| Work::employees(1, 16 * scale as usize).closing()),
        ("16 clients that reconnect, TLS", "tls", |scale| Work::employees(1, 16 * scale as usize).closing()),
    ];
    sweep("Kinds of client", "Thousand requests/s", |_, rate| rate / 1e3, &clients);
}

fn routes(field: &Field) {
    let rows: [Row; 10] = [
        ("`json`", "spoutline"),
        ("`json`, `with_request`", "spoutline request"),
        ("`json`, a token", "spoutline token"),
        ("`json`, a signature", "spoutline signature"),
        ("`json`, two workers", "spoutline workers"),
        ("`json`, durable", DURABLE.1),
        ("`lines`", "spoutline lines"),
        ("`decode`", "spoutline decode"),
        ("`text`", "spoutline text"),
        ("`bytes`", "spoutline bytes"),
    ];
    let sweep = Sweep::new("Kinds of route, 10 lines a request", "Thousand requests/s");
    let case = |words| {
        move |scale| {
            let work = Work::employees(10 * scale, 64).signed().counted_by(words);
            field.with(words, |server| load::flat_out(server, &work, SPELL / 3)[0]) / 1e3
        }
    };
    rows.into_iter().fold(sweep, |sweep, (name, words)| sweep.case(name, case(words))).run();

    let pushes = |words, work: Work| field.with(words, |server| load::flat_out(server, &work, SPELL / 3)[0]) / 1e3;
    Sweep::new("Pub/Sub pushes of 1 KiB", "Thousand requests/s")
        .case("`push::envelope`", |scale| pushes("spoutline envelope", Work::push(1024 * scale as usize)))
        .case("`push::unwrapped`", |scale| pushes("spoutline unwrapped", Work::bare_push(1024 * scale as usize)))
        .run();
}
