//! A service on one port: the cost of durability from ingest to feed, and replies and queries beside actix-web.

mod counters;
mod events;
mod pipeline;

use harness::Better::{Higher, Lower};
use harness::{Comparison, Target};

use counters::{Server, Workload};

fn main() {
    let columns = [("Requests/s", Higher), ("p50, ms", Lower), ("p99, ms", Lower)];
    for (title, event_count) in [("One event per request", 1), ("100 events per request", 100)] {
        Comparison::new(title, columns)
            .with("State directory", || pipeline::measure(event_count, true))
            .with("No state directory", || pipeline::measure(event_count, false))
            .target(Target::new("P17", title, 0.7))
            .run();
    }
    for (name, workload) in [("Replies", Workload::Replies), ("Queries", Workload::Queries)] {
        for (connections, connection_count) in [("64 connections", 64), ("one connection", 1)] {
            let measure = |server| move || counters::measure(server, workload, connection_count);
            Comparison::new(format!("{name}, {connections}"), columns)
                .with("spoutline", measure(Server::Spoutline { is_inline: false }))
                .with("spoutline, inline", measure(Server::Spoutline { is_inline: true }))
                .with("actix-web with a locked map", measure(Server::Actix))
                .run();
        }
    }
}
