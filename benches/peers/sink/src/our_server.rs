//! A relay with default settings: each line of a POST goes to every client.

use spoutline::listener::HttpListener;
use spoutline::net::Tls;
use spoutline::sink::http::{Received, SlowClients};
use spoutline::{Config, HttpSink, Topology};

use crate::load::number;
use crate::servers::Ports;

/// How a relay differs from the default one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub enum Relay {
    Default,
    Inline,
    Binary,
    /// Items take so many topics in turn.
    Topics(u64),
    /// The same for keys, on a path whose slow clients skip to the latest item of each.
    Keys(u64),
    /// What a client sends comes back to it alone.
    Echo,
}

pub fn serve(ports: &Ports) {
    let relay: Relay = serde_json::from_str(&std::env::var("RELAY").unwrap()).unwrap();
    let listener = HttpListener::bind(ports.posts).unwrap().inline(relay == Relay::Inline);
    let mut feed = HttpSink::bind(ports.items).unwrap();
    if let Some(folder) = &ports.tls {
        feed = feed.tls(Tls::from_pem_files(folder.join("cert.pem"), folder.join("key.pem")).unwrap());
    }
    let path = if relay == Relay::Echo { "/unused" } else { "/items" };
    let display = || feed.display::<String>(path);
    let items = match relay {
        Relay::Binary => feed.binary(path, |item: &String| item.clone()),
        Relay::Topics(topics) => display().topic(move |item| number(item.as_bytes()) % topics),
        Relay::Keys(keys) => {
            display().key(move |item| number(item.as_bytes()) % keys).slow_clients(SlowClients::SkipToLatest)
        }
        Relay::Default | Relay::Inline | Relay::Echo => display(),
    };
    let topology = Topology::new("relay");
    topology.spout("lines", listener.lines("/")).sink("items", items);
    if relay == Relay::Echo {
        let replies = feed.messages("/items", |got: &Received| Ok(got.message.clone())).to(|got| got.client);
        topology.spout("heard", feed.incoming("/items")).sink("replies", replies);
    }
    topology.start(Config::default()).unwrap().join().unwrap();
}
