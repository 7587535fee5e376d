//! NEXMark queries 1, 2, 5 and 8 over an auction site's events, beside Jet. `jvm/Nexmark.java` makes the same events.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::time::Duration;

use harness::{Comparison, Sweep, Target, wanted};
use serde::{Deserialize, Serialize};
use spoutline::window::aggregate::max;
use spoutline::{Config, Either, Stream, Topology, spout};

use crate::check::Check;
use crate::jvm::{Jvm, Work};
use crate::{MILLION, RATE, below, mix};

const EVENTS: u64 = 10 * MILLION;
const LENGTH: u64 = 10_000;
const SLIDE: u64 = 2_000;
const NAMES: [&str; 8] = ["Ada", "Bruno", "Chiara", "Dmitri", "Esi", "Farid", "Greta", "Hiroshi"];
const CITIES: [&str; 4] = ["Bergen", "Cusco", "Dakar", "Hanoi"];

#[derive(Clone, Serialize, Deserialize)]
struct Person {
    id: u64,
    name: String,
    city: String,
    at: u64,
}

#[derive(Clone, Serialize, Deserialize)]
struct Auction {
    id: u64,
    seller: u64,
    reserve: u64,
    at: u64,
}

struct Bid {
    auction: u64,
    bidder: u64,
    price: u64,
    at: u64,
}

enum Event {
    Person(Person),
    Auction(Auction),
    Bid(Bid),
}

/// Of each 50 events, one is a new person, three open auctions and the rest are bids. A second has 100,000.
#[inline]
fn event(n: u64) -> Event {
    let (round, turn, at, bits) = (n / 50, n % 50, n / 100, mix(n));
    let (more, newest_person, newest_auction) = (mix(bits), 1_000 + round, 1_000 + 3 * round + turn.min(3));
    // The hot one changes with every hundred new ones. The others are among the latest.
    let pick =
        |newest: u64, is_hot, latest, bits| if is_hot { newest / 100 * 100 } else { newest - below(latest, bits) };
    let (person, price) = (pick(newest_person, bits >> 8 & 3 > 0, 1_000, more), 100 + (more >> 8 & 0xFFFF));
    match turn {
        0 => {
            let name = [NAMES[below(8, bits) as usize], NAMES[below(8, more) as usize]].join(" ");
            Event::Person(Person { id: newest_person, name, city: CITIES[(bits >> 8 & 3) as usize].into(), at })
        }
        1..=3 => Event::Auction(Auction { id: newest_auction, seller: person, reserve: price, at }),
        _ => {
            Event::Bid(Bid { auction: pick(newest_auction, bits >> 12 & 1 > 0, 100, bits), bidder: person, price, at })
        }
    }
}

fn bid(event: Event) -> Option<Bid> {
    if let Event::Bid(bid) = event { Some(bid) } else { None }
}

/// A result as one number.
fn figure(fields: [u64; 3]) -> u64 {
    mix(fields.into_iter().fold(0, |all: u64, field| all.wrapping_mul(1_000_003).wrapping_add(field)))
}

/// Query 1: every bid, with its price in euros.
fn currency_conversion(events: Stream<Event>, check: &Check) {
    let euros = events.tasks(2).filter_map(|event| bid(event).map(|bid| Bid { price: bid.price * 908 / 1_000, ..bid }));
    check.sum(euros, |bid| figure([bid.auction, bid.bidder, bid.price]));
}

/// Query 2: the bids on a few auctions.
fn selection(events: Stream<Event>, check: &Check) {
    let chosen = events.tasks(2).filter_map(|event| bid(event).filter(|bid| bid.auction.is_multiple_of(123)));
    check.sum(chosen, |bid| figure([bid.auction, bid.price, 0]));
}

/// Query 5: the auction with the most bids in each sliding window. Of several, the latest.
fn hot_items(events: Stream<Event>, check: &Check) {
    let (length, slide) = (Duration::from_millis(LENGTH), Duration::from_millis(SLIDE));
    let bids = events.tasks(2).filter_map(bid).event_time(|bid| bid.at).lag(Duration::ZERO).quiet_after(Duration::MAX);
    let counts = bids.key_by(|bid| bid.auction).tasks(2).sliding(length, slide).count();
    let counts = counts.event_time(|count| count.end - 1).follow_watermarks().tumbling(slide);
    let hottest = counts.aggregate(max(|count: &spoutline::window::Windowed<u64, u64>| (count.value, count.key)));
    check.sum(hottest, |hot| figure([hot.end as u64, hot.value.0, hot.value.1]));
}

/// Query 8: the people who open an auction in the tumbling window that they joined in.
fn new_users(events: Stream<Event>, check: &Check) {
    let (people, auctions) = events
        .tasks(2)
        .filter_map(|event| match event {
            Event::Person(person) => Some(Either::Left(person)),
            Event::Auction(auction) => Some(Either::Right(auction)),
            Event::Bid(_) => None,
        })
        .tasks(2)
        .split(|either| either);
    let people = people.event_time(|person| person.at).lag(Duration::ZERO).quiet_after(Duration::MAX);
    let auctions = auctions.event_time(|auction| auction.at).lag(Duration::ZERO).quiet_after(Duration::MAX);
    let windows = people.key_by(|person| person.id).tasks(2).tumbling(Duration::from_millis(LENGTH));
    let sellers = windows.cogroup(auctions.key_by(|auction| auction.seller)).tasks(2).filter_map(|mut group| {
        let person = group.value.0.pop().filter(|_| !group.value.1.is_empty())?;
        Some((group.end as u64, person))
    });
    check.sum(sellers, |(end, person)| figure([end, person.id, person.name.len() as u64]));
}

type Query = fn(Stream<Event>, &Check);

const QUERIES: [(&str, &str, Query); 4] = [
    ("q1", "1, currency conversion", currency_conversion),
    ("q2", "2, selection", selection),
    ("q5", "5, hot items", hot_items),
    ("q8", "8, new users", new_users),
];

/// What each query's results add up to, by plain loops.
fn expected(events: u64) -> [u64; 4] {
    let (mut sums, mut panes) = ([0u64; 4], BTreeMap::<u64, Vec<u64>>::new());
    let mut add = |query: usize, fields| sums[query] = sums[query].wrapping_add(figure(fields));
    let (mut people, mut sellers) = (Vec::new(), HashSet::new());
    let mut windows = BTreeMap::<u64, HashMap<u64, u64>>::new();
    for n in 0..=events {
        // Past the end, a time that closes everything.
        let now = if n < events { n / 100 } else { u64::MAX };
        while let Some(pane) = panes.first_entry().filter(|pane| *pane.key() <= now) {
            let (end, mut auctions) = pane.remove_entry();
            auctions.sort_unstable();
            for (bids, end) in
                auctions.chunk_by(u64::eq).flat_map(|bids| (0..LENGTH / SLIDE).map(move |n| (bids, end + n * SLIDE)))
            {
                *windows.entry(end).or_default().entry(bids[0]).or_default() += bids.len() as u64;
            }
        }
        while let Some(window) = windows.first_entry().filter(|window| *window.key() <= now) {
            let (bids, auction) = window.get().iter().map(|(&auction, &bids)| (bids, auction)).max().unwrap();
            add(2, [window.remove_entry().0, bids, auction]);
        }
        match (n < events).then(|| event(n)) {
            Some(Event::Person(person)) => people.push(person),
            Some(Event::Auction(auction)) => _ = sellers.insert((auction.seller, auction.at / LENGTH)),
            Some(Event::Bid(bid)) => {
                add(0, [bid.auction, bid.bidder, bid.price * 908 / 1_000]);
                if bid.auction.is_multiple_of(123) {
                    add(1, [bid.auction, bid.price, 0]);
                }
                panes.entry((bid.at / SLIDE + 1) * SLIDE).or_default().push(bid.auction);
            }
            None => {}
        }
    }
    for person in people.iter().filter(|person| sellers.contains(&(person.id, person.at / LENGTH))) {
        add(3, [(person.at / LENGTH + 1) * LENGTH, person.id, person.name.len() as u64]);
    }
    sums
}

fn ours(query: Query, events: u64, expected: u64) -> f64 {
    let (topology, check) = (Topology::new("nexmark"), Check::default());
    // Each source takes every other round of 50, so that both have all kinds of event.
    let source = |half| spout::iter((0..events / 2).map(move |n| event(n + (n / 50 + half) * 50)));
    query(topology.spouts("events", [source(0), source(1)]), &check);
    check.run(topology, Config::default(), events, expected).0
}

pub fn compare() {
    let sums = [1, 10].map(|scale| std::cell::LazyCell::new(move || expected(scale * EVENTS)));
    let mut sweep = Sweep::new("NEXMark by size", "M events/s");
    for (number, (job, name, query)) in QUERIES.into_iter().enumerate() {
        let (title, sums) = (format!("NEXMark {name}"), &sums);
        sweep = sweep.case(name, move |scale| ours(query, scale * EVENTS, sums[usize::from(scale > 1)][number]));
        if wanted(&title) {
            let (work, mut jet, expected) = (Work::new(job, EVENTS), [Jvm::start("JetJobs")], sums[0][number]);
            Jvm::warm_up(&mut jet, Work { events: 2 * EVENTS, ..work });
            Comparison::new(title, RATE)
                .with("spoutline", || [ours(query, EVENTS, expected)])
                .with("Jet", || jet[0].run(work, expected))
                .target(Target::new("NEXMark", format!("Query {name}"), 2.0))
                .run();
        }
    }
    sweep.run();
}
