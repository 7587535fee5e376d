//! The sink beside axum, Bun, Nchan and Jet's connector: fan-out rate, memory, and latency from POST to delivery.
//!
//! Each run starts a fresh server on core 0, while this process makes the load on core 1. Only Jet, which is slow to
//! start and to warm up, lasts for all the rounds of a table.

mod axum_server;
mod load;
mod our_server;
mod servers;

use std::cell::RefCell;
use std::time::Duration;

use harness::Better::{Higher, Lower};
use harness::{Comparison, Sweep, Target};
use sockets::{Certificate, Process, Storm};

use load::Protocol::{Echo, Envelope, Sse, WebSocket};
use load::{Audience, Load};
use our_server::Relay;
use servers::Peer::{self, Axum, Bun, Jet, Nchan};
use servers::Server;

const OURS: Peer = Peer::Spoutline(Relay::Default);
const INLINE: Peer = Peer::Spoutline(Relay::Inline);
const THOUSAND: Audience = Audience::new(1000, WebSocket);

const SECOND: Duration = Duration::from_secs(1);
const SPELL: Duration = Duration::from_millis(500);
const SHARES: [u32; 3] = [10, 50, 90];

fn main() {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    match arguments.first().map(String::as_str) {
        Some("spoutline") => our_server::serve(&servers::Ports::parse(&arguments[1..])),
        Some("axum") => axum_server::serve(&servers::Ports::parse(&arguments[1..])),
        _ => {
            let certificate = Certificate::generate();
            fan_out(&certificate);
            post_to_delivery();
            storms(&certificate);
            wide();
        }
    }
}

/// A warm server with its clients.
struct Session {
    peer: Peer,
    server: Server,
    load: Load,
    /// What each client added to the server's memory, before any item.
    idle_kibibytes: f64,
}

impl Session {
    fn new(peer: Peer, audience: Audience) -> Self {
        let server = peer.start(audience);
        let empty = server.process.memory();
        let load = Load::connect(&server, audience);
        let idle_kibibytes = (server.process.memory() - empty) / audience.clients as f64 / 1024.0;
        let mut load = load.with_posters(&server);
        let (spell, window) = peer.warm_up();
        load.saturate(1, window, spell);
        Self { peer, server, load, idle_kibibytes }
    }

    fn pace(&mut self, rate: f64, spell: Duration) -> [f64; 5] {
        self.load.pace(rate, spell, 20 * SECOND).expect("every item arrives")
    }
}

/// Adds a contender for each peer.
fn rows<'a, const N: usize>(
    table: Comparison<'a, N>,
    peers: &[Peer],
    audience: Audience<'a>,
    run: impl Fn(&mut Session) -> [f64; N] + Copy + 'a,
) -> Comparison<'a, N> {
    peers.iter().fold(table, |table, &peer| {
        let mut kept = None;
        table.with(peer.name(), move || {
            let mut session = kept.take().unwrap_or_else(|| Session::new(peer, audience));
            let figures = Process::awake(session.server.process.0.id(), || run(&mut session));
            kept = (peer == Jet).then_some(session);
            figures
        })
    })
}

fn fan_out(certificate: &Certificate) {
    let secure = |protocol| Audience { tls: Some(certificate), ..Audience::new(1000, protocol) };
    // The best peer with 1,000 plain clients stands for all in the other tables.
    let tables: [(&str, Audience, &[Peer]); 6] = [
        ("1,000 WebSocket clients", THOUSAND, &[OURS, Axum, Bun, Nchan, Jet]),
        ("10,000 WebSocket clients", Audience::new(10_000, WebSocket), &[OURS, Axum]),
        ("1,000 SSE clients", Audience::new(1000, Sse), &[OURS, Axum, Bun, Nchan, Jet]),
        ("10,000 SSE clients", Audience::new(10_000, Sse), &[OURS, Axum]),
        ("1,000 over TLS, WebSocket", secure(WebSocket), &[OURS, Axum]),
        ("1,000 over TLS, SSE", secure(Sse), &[OURS, Axum]),
    ];
    for (title, audience, peers) in tables {
        let columns = [("M deliveries/s", Higher), ("CPU, ns a delivery", Lower), ("KiB an idle client", Lower)];
        let mut table = rows(Comparison::new(title, columns), peers, audience, move |session| {
            let Session { peer, server, load, idle_kibibytes } = session;
            // Nchan takes one item a POST. It and Jet would only be slower to finish with a full window.
            let per_post = if *peer == Nchan { 1 } else { 100 };
            let window = if matches!(peer, Jet | Nchan) { 4 } else { (40_000 / audience.clients).max(10) };
            let cpu = server.process.cpu();
            let (deliveries, time) = load.saturate(per_post, window, SPELL);
            [deliveries / time.as_secs_f64() / 1e6, (server.process.cpu() - cpu) / deliveries, *idle_kibibytes]
        });
        if audience.tls.is_none() {
            let work = format!("100-byte items to {title}");
            let push_servers: Vec<_> = peers[1..].iter().filter(|&&peer| peer != Jet).map(|peer| peer.name()).collect();
            table = table.target(Target::new("P7", &work, 4.0).against(&push_servers));
            if peers.contains(&Jet) {
                table = table.target(Target::new("P7", work, 100.0).against(&[Jet.name()]));
            }
            table = table.target(Target::bound("P7", format!("KiB for each of {title}, idle"), 8.0).column(2));
        }
        table.run();
    }
}

fn post_to_delivery() {
    let peers = [OURS, Axum, Bun];
    let found = RefCell::new(Vec::new());
    let measure = |peer| {
        let rate = highest_rate(peer);
        found.borrow_mut().push((peer, rate));
        rate
    };
    let table = Comparison::new("Highest rate with p99 under 50 ms", [("POSTs/s", Higher)]);
    let table = peers.iter().fold(table, |table, &peer| table.with(peer.name(), move || [measure(peer)]));
    table.target(Target::new("P8", "Highest rate of POSTs to 1,000 clients with p99 under 50 ms", 2.0)).run();
    let top = |peer| {
        let mut rates: Vec<_> = found.borrow().iter().filter(|run| run.0 == peer).map(|run| run.1).collect();
        rates.sort_by(f64::total_cmp);
        rates.get(rates.len() / 2).copied().unwrap_or_else(|| measure(peer))
    };

    let no_worse = |when: &str| Target::new("P8", format!("p99 to 1,000 clients, {when}"), 1.0).column(2);
    let table = Comparison::latency("At 50 POSTs/s");
    rows(table, &[OURS, Axum, Bun, Nchan], THOUSAND, |session| session.pace(50.0, 2 * SECOND))
        .target(no_worse("at 50 POSTs/s"))
        .run();
    for share in SHARES {
        let title = format!("At {share}% of the best peer's rate");
        if harness::wanted(&title) {
            let rate = top(Axum).max(top(Bun)) * f64::from(share) / 100.0;
            rows(Comparison::latency(&title), &peers, THOUSAND, move |session| session.pace(rate, SPELL))
                .target(no_worse(&title.to_lowercase()))
                .run();
        }
    }
    let run = |share| move || Session::new(OURS, THOUSAND).pace(top(OURS) * f64::from(share) / 100.0, SPELL);
    let table = Comparison::latency("At shares of its own highest rate");
    SHARES.into_iter().fold(table, |table, share| table.with(format!("{share}%"), run(share))).run();

    let table = Comparison::latency("To one client");
    let run = |session: &mut Session| {
        // Untimed, because Jet has just been resumed and has its timers to catch up on.
        session.pace(10_000.0, SPELL / 4);
        session.pace(10_000.0, 3 * SECOND)
    };
    rows(table, &[OURS, INLINE, Axum, Jet], Audience::new(1, WebSocket), run)
        .target(Target::new("P8", "p99 to one client", 10.0).against(&[Jet.name()]).column(2))
        .run();
}

/// Bisects, on a logarithmic scale, to within 13%.
fn highest_rate(peer: Peer) -> f64 {
    let (mut met, mut missed) = if peer == OURS { (15_000.0_f64, 100_000.0) } else { (3000.0, 20_000.0) };
    let (floor, ceiling, mut session) = (met, missed, None);
    let mut meets = |rate| {
        let load = &mut session.get_or_insert_with(|| Session::new(peer, THOUSAND)).load;
        let percentiles = load.pace(rate, SPELL, Duration::from_millis(100));
        // A server that is far behind would spoil the next step.
        session.take_if(|_| percentiles.is_none());
        percentiles.is_some_and(|percentiles| percentiles[2] < 50_000.0)
    };
    while missed / met > 1.13 {
        let rate = (met * missed).sqrt();
        *if meets(rate) { &mut met } else { &mut missed } = rate;
    }
    // The ceiling and the floor were only guesses.
    while missed >= ceiling && meets(met * 1.13) {
        met *= 1.13;
    }
    while met <= floor && !meets(met) {
        met /= 1.25;
        assert!(met > 50.0, "{peer:?} met no rate");
    }
    met
}

fn storms(certificate: &Certificate) {
    for (title, tls, peer) in
        [("During a reconnect storm", None, Axum), ("During a TLS reconnect storm", Some(certificate), Bun)]
    {
        let audience = Audience { tls, ..Audience::new(18, WebSocket) };
        let table = rows(Comparison::latency(title), &[OURS, peer], audience, move |session| {
            let (port, (request, answer)) = (session.server.ports.items, audience.opening(""));
            session.load.storm =
                Some(tls.map_or_else(|| Storm::new(port, request, answer), |tls| Storm::handshakes(port, tls)));
            session.pace(2000.0, SECOND)
        });
        table.run();
    }
}

fn wide() {
    // POSTs hold 10 kB or one item, and run up to a few megabytes ahead.
    let rate = |relay, audience: Audience| {
        let (mut session, per_post) = (Session::new(Peer::Spoutline(relay), audience), 10_000 / audience.item_bytes);
        let window = if per_post == 0 { 4 } else { 200 };
        let (deliveries, time) = session.load.saturate(per_post.max(1) as u64, window, SPELL / 2);
        deliveries / time.as_secs_f64()
    };
    let sized = |protocol, item_bytes: u64| {
        let audience = Audience { item_bytes: item_bytes as usize, ..Audience::new(100, protocol) };
        rate(Relay::Default, audience) * item_bytes as f64 / 1e6
    };
    Sweep::new("Sizes of item, to 100 clients", "MB delivered/s")
        .case("16 bytes", |scale| sized(WebSocket, 16 * scale))
        .case("1 KiB", |scale| sized(WebSocket, 1024 * scale))
        .case("0.1 MiB", |scale| sized(WebSocket, (1 << 20) * scale / 10))
        .case("0.1 MiB, SSE", |scale| sized(Sse, (1 << 20) * scale / 10))
        .run();
    let to = |clients: u64| Audience::new(clients as usize, WebSocket);
    Sweep::new("Kinds of feed", "Thousand items/s")
        .case("1 client", |scale| rate(Relay::Default, to(scale)) / scale as f64 / 1e3)
        .case("1 client, binary", |scale| rate(Relay::Binary, to(scale)) / scale as f64 / 1e3)
        .case("1 client, with the envelope", |scale| {
            rate(Relay::Default, Audience { protocol: Envelope, ..to(scale) }) / scale as f64 / 1e3
        })
        .case("Echo, 100 clients", |scale| rate(Relay::Echo, Audience { protocol: Echo, ..to(100 * scale) }) / 1e3)
        .case("1,000 topics with a client each", |scale| {
            let topics = 1000 * scale;
            rate(Relay::Topics(topics), Audience { by_topic: true, ..to(topics) }) / 1e3
        })
        .case("Latest values of 10,000 keys", |scale| rate(Relay::Keys(10_000 * scale), to(1)) / 1e3)
        .run();
}
