//! Property tests of the broadcaster against a model: the list of all published items.
//!
//! Clients take arbitrary numbers of bytes, stall, leave and resume, and their streams are parsed back.

use std::io::IoSlice;
use std::time::{Duration, Instant};

use bytes::Bytes;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::broadcaster::Broadcaster;
use super::framing::{EventId, Item, PayloadKind, Protocol};
use super::settings::{Capacity, PathSettings, SlowClients};
use super::subscribe_request::{Start, SubscribeRequest};

const TOPICS: [&str; 3] = ["a", "b", "c"];
const CLIENTS: usize = 3;

#[derive(Clone, Debug)]
enum Step {
    Publish {
        topic: usize,
        key: u8,
        size: usize,
        times: usize,
    },
    /// Each scheduled client accepts this many bytes, and is blocked if more were offered.
    Write(usize),
    Unblock(usize),
    Heartbeat(usize),
    Leave(usize),
    Join(usize),
}

fn generate_step() -> impl Strategy<Value = Step> {
    let size = prop_oneof![20 => 0..40usize, 1 => 2000..70_000usize];
    let publish = (0..3usize, 0..3u8, size, prop_oneof![10 => 1..4usize, 1 => 200..300usize]);
    prop_oneof![
        6 => publish.prop_map(|(topic, key, size, times)| {
            Step::Publish { topic, key, size, times: if size > 40 { 1 } else { times } }
        }),
        3 => prop_oneof![0..200usize, Just(usize::MAX)].prop_map(Step::Write),
        2 => (0..CLIENTS).prop_map(Step::Unblock),
        1 => (0..CLIENTS).prop_map(Step::Heartbeat),
        1 => (0..CLIENTS).prop_map(Step::Leave),
        2 => (0..CLIENTS).prop_map(Step::Join),
    ]
}

/// An SSE client, across all of its connections.
#[derive(Default)]
struct ModelClient {
    options: SubscribeRequest,
    cursor: Option<usize>,
    unparsed: Vec<u8>,
    /// The sequence number of the last item or position that it has received.
    last: Option<u64>,
    /// Whether it has received a gap notice.
    has_gap_notice: bool,
}

struct Model {
    broadcaster: Broadcaster,
    /// The topic, key and text of each item, in order.
    published: Vec<(&'static str, String, String)>,
    clients: Vec<ModelClient>,
}

impl Model {
    fn is_subscribed(&self, client: usize, seq: u64) -> bool {
        self.clients[client]
            .options
            .topics
            .iter()
            .any(|topic| topic == "*" || topic == self.published[seq as usize - 1].0)
    }

    fn is_superseded(&self, seq: u64) -> bool {
        let (topic, key, _) = &self.published[seq as usize - 1];
        self.published[seq as usize..].iter().any(|later| (later.0, &later.1) == (topic, key))
    }

    /// Checks that the client may skip every item between its last one and `seq`.
    fn check_skipped_items(&self, client: usize, seq: u64) {
        let model_client = &self.clients[client];
        let skipping = model_client.options.start == Start::Latest
            || self.broadcaster.settings.slow_client_policy == SlowClients::SkipToLatest;
        for skipped in model_client.last.map_or(seq, |last| last + 1)..seq {
            let is_allowed = !self.is_subscribed(client, skipped)
                || model_client.has_gap_notice
                || (skipping && self.is_superseded(skipped));
            assert!(is_allowed, "client {client} silently missed item {skipped}");
        }
    }

    fn parse(&mut self, client: usize) {
        while let Some(end) = memchr::memmem::find(&self.clients[client].unparsed, b"\n\n") {
            let block = String::from_utf8(self.clients[client].unparsed.drain(..end + 2).collect()).unwrap();
            let field = |name| block.lines().find_map(|line| line.strip_prefix(name));
            assert_ne!(field("event: "), Some("reset"));
            self.clients[client].has_gap_notice |= field("event: ") == Some("gap");
            let Some(id) = field("id: ") else { continue };
            let seq = EventId::parse(id).unwrap().seq;
            if let Some(data) = field("data: ") {
                assert!(self.clients[client].last < Some(seq), "client {client} had item {seq} again");
                assert!(self.is_subscribed(client, seq) && data == self.published[seq as usize - 1].2);
                self.check_skipped_items(client, seq);
                // One gap notice covers all the discarded keys in a sequence of retained items.
                self.clients[client].has_gap_notice &= self.broadcaster.read_stats().keys_forgotten > 0;
            } else {
                self.check_skipped_items(client, seq + 1);
            }
            (self.clients[client].last, self.clients[client].options.after) = (Some(seq), Some(id.into()));
        }
    }

    fn write(&mut self, capacity: usize) {
        while let Some(client) = self.broadcaster.pop_ready() {
            let ModelClient { cursor: Some(cursor), unparsed, .. } = &mut self.clients[client] else {
                panic!("the client is not connected")
            };
            let (before, mut offered) = (unparsed.len(), 0);
            let take = |slices: &[IoSlice<'_>]| {
                slices.iter().for_each(|slice| unparsed.extend_from_slice(slice));
                offered = unparsed.len() - before;
                unparsed.truncate(before + offered.min(capacity));
                if capacity == 0 && offered > 0 {
                    Err(std::io::ErrorKind::WouldBlock.into())
                } else {
                    Ok(offered.min(capacity))
                }
            };
            let _ = self.broadcaster.write(*cursor, take);
            if offered > capacity {
                self.broadcaster.block(*cursor);
            }
            self.parse(client);
        }
    }

    fn apply(&mut self, step: &Step) {
        match *step {
            Step::Publish { topic, key, size, times } => (0..times).for_each(|_| {
                let (topic, key, text) =
                    (TOPICS[topic], key.to_string(), format!("{}{}", self.published.len(), "x".repeat(size)));
                let item = Item { kind: PayloadKind::Text, payload: text.as_bytes(), event: "", topic, key: &key };
                while !self.broadcaster.publish(&item) {
                    self.write(150);
                    self.broadcaster.handle_slow_clients(Duration::ZERO, Instant::now());
                }
                self.published.push((topic, key, text));
            }),
            Step::Write(capacity) => self.write(capacity),
            Step::Unblock(client) => {
                self.clients[client].cursor.into_iter().for_each(|id| self.broadcaster.unblock(id))
            }
            Step::Heartbeat(client) => {
                self.clients[client].cursor.into_iter().for_each(|id| self.broadcaster.send_heartbeat(id))
            }
            Step::Leave(client) => {
                self.clients[client].cursor.take().into_iter().for_each(|id| self.broadcaster.leave(id));
                self.clients[client].unparsed.clear();
            }
            Step::Join(client) => {
                let ModelClient { cursor, options, .. } = &mut self.clients[client];
                cursor.get_or_insert_with(|| self.broadcaster.join(client, Protocol::Sse, Bytes::new(), options));
            }
        }
    }
}

/// A short masked frame, mostly of a valid kind.
fn generate_frame() -> impl Strategy<Value = Vec<u8>> {
    let first =
        prop_oneof![9 => prop::sample::select(&[0x00, 0x80, 0x01, 0x81, 0x02, 0x82, 0x89, 0x8a][..]), 1 => any::<u8>()];
    (first, ".{0,30}")
        .prop_map(|(first, text)| [&[first, 0x80 | text.len() as u8, 0, 0, 0, 0], text.as_bytes()].concat())
}

fn generate_options() -> impl Strategy<Value = SubscribeRequest> {
    let topics = prop_oneof![Just(vec!["*"]), prop::sample::subsequence(&TOPICS[..], 1..=3)];
    let start = prop::sample::select(&[Start::Held, Start::Now, Start::Backlog, Start::Latest][..]);
    (topics, start).prop_map(|(topics, start)| SubscribeRequest {
        start,
        topics: topics.into_iter().map(String::from).collect(),
        ..SubscribeRequest::default()
    })
}

fn generate_settings() -> impl Strategy<Value = PathSettings> {
    let items = prop_oneof![0..8usize, Just(1000)];
    let slow = prop::sample::select(&[SlowClients::Wait, SlowClients::SkipToLatest][..]);
    (items, 1000..400_000usize, prop_oneof![0..4usize, Just(100)], slow).prop_map(|(items, bytes, keys, slow)| {
        let (backlog, latest) = (Capacity { items, bytes }, Capacity { items: keys, bytes: 1 << 24 });
        PathSettings { backlog, latest, slow_client_policy: slow, ..PathSettings::default() }
    })
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(3), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn frame_parsing_is_independent_of_packet_boundaries(frames in prop::collection::vec(generate_frame(), 0..6), packet: u8) {
        super::fuzz::check(&[vec![packet], frames.concat()].concat());
    }

    #[test]
    fn client_never_gets_a_duplicate_or_an_unreported_gap(
        settings in generate_settings(),
        options_list in prop::collection::vec(generate_options(), CLIENTS),
        steps in prop::collection::vec(generate_step(), 0..80),
    ) {
        let clients = options_list.into_iter().map(|options| ModelClient { options, ..ModelClient::default() }).collect();
        let mut model = Model { broadcaster: Broadcaster::new(*b"abcdef", settings), published: Vec::new(), clients };
        for step in &steps {
            model.apply(step);
            let stats = model.broadcaster.read_stats();
            prop_assert!(stats.backlog_items <= settings.backlog.items as u64 + 1);
            prop_assert!(stats.backlog_bytes <= settings.backlog.bytes as u64 + 2 * 212_000);
        }
        // Connected clients catch up. The others, and any that were cut off, resume.
        for client in 0..CLIENTS {
            model.apply(&Step::Unblock(client));
            model.write(usize::MAX);
            if model.clients[client].cursor.is_some_and(|id| model.broadcaster.get_cursor(id).subscriptions.is_empty()) {
                model.apply(&Step::Leave(client));
            }
            model.apply(&Step::Join(client));
            model.write(usize::MAX);
            model.check_skipped_items(client, model.published.len() as u64 + 1);
        }
    }
}

#[test]
fn publish_schedules_only_the_subscribers_of_its_topic() {
    let mut broadcaster = Broadcaster::new(*b"abcdef", PathSettings::default());
    for client_key in 0..1000 {
        let id = broadcaster.join(
            client_key,
            Protocol::Plain,
            Bytes::new(),
            &SubscribeRequest { topics: vec![client_key.to_string()], ..SubscribeRequest::default() },
        );
        assert_eq!(broadcaster.pop_ready(), Some(client_key));
        broadcaster.write(id, |_| Ok(0)).unwrap();
    }
    assert!(broadcaster.publish(&Item { kind: PayloadKind::Text, payload: b"x", event: "", topic: "77", key: "" }));
    assert_eq!([broadcaster.pop_ready(), broadcaster.pop_ready()], [Some(77), None]);
}

#[test]
fn client_that_leaves_while_deferred_is_sent_no_held_item() {
    let mut broadcaster = Broadcaster::new(*b"abcdef", PathSettings::default());
    assert!(broadcaster.publish(&Item { kind: PayloadKind::Text, payload: b"held", event: "", topic: "", key: "" }));
    let options = SubscribeRequest { topics: vec!["*".into()], ..SubscribeRequest::default() };
    let count_bytes = |slices: &[IoSlice<'_>]| Ok(slices.iter().map(|slice| slice.len()).sum());
    for (is_started, expected_bytes) in [(false, 0), (true, b"\x81\x04held".len())] {
        let id = broadcaster.join(0, Protocol::Plain, Bytes::new(), &options);
        assert!(broadcaster.defer_delivery(id, &options));
        if is_started {
            broadcaster.start_delivery(id);
        }
        assert_eq!(broadcaster.write(id, count_bytes).unwrap(), expected_bytes);
        broadcaster.leave(id);
    }
    let id = broadcaster.join(0, Protocol::Plain, Bytes::new(), &options);
    assert!(!broadcaster.defer_delivery(id, &options));
}
