//! The sink stage of one path: formats tuples on the job's workers, and sends them to the sink's thread in batches.

use std::fmt::{self, Display, Write as _};
use std::sync::Arc;
use std::task::Waker;

use super::batch::{Batch, MAX_BATCH_BYTES};
use super::durable::producer::Producer;
use super::framing::{NOTICE_NAMES, PayloadKind};
use super::incoming_queue::ClientId;
use super::lease::Lease;
use super::settings::{Capacity, PathSettings, Routing, SlowClients};
use super::stats::PathStats;
use super::topics::MAX_NAME_BYTES;
use crate::base::dataflow::StageTraits;
use crate::storage::Snapshot;
use crate::window::Windowed;
use crate::{Bolt, BoxError, Context, Needs, Outcome, Output};

type Format<T> = dyn Fn(&T, &mut Vec<u8>) -> Outcome<PayloadKind> + Send + Sync;
type Name<T> = dyn Fn(&T, &mut String) -> fmt::Result + Send + Sync;

/// The names that an item can have, in the order in which a batch stores them.
const NAMES: [&str; 3] = ["event name", "topic", "key"];
const EVENT: usize = 0;
const TOPIC: usize = 1;
const KEY: usize = 2;

/// A sink that pushes items to the WebSocket and SSE clients of one path. [`HttpSink`](super::HttpSink) makes them.
///
/// A tuple is acked once its item is in the backlog, or in the next checkpoint if the path is [durable](Self::durable).
/// Clones feed the same path, so a stage can have several tasks. Settings must be made before the job starts.
pub struct Endpoint<T> {
    lease: Lease,
    format: Arc<Format<T>>,
    names: [Option<Arc<Name<T>>>; 3],
    max_item: usize,
    batch: Batch,
    /// The number of items in `batch` whose tuples have been added to `batch.held`.
    held_count: usize,
    waker: Waker,
    is_finished: bool,
    /// Set if the path is durable. Items then go to its log instead of to the sink's thread.
    producer: Option<Producer>,
}

impl<T> Endpoint<T> {
    pub(super) fn new(lease: Lease, format: Arc<Format<T>>) -> Self {
        let (names, max_item, waker) = ([None, None, None], 32 << 20, Waker::noop().clone());
        Self {
            lease,
            format,
            names,
            max_item,
            batch: Batch::default(),
            held_count: 0,
            waker,
            is_finished: false,
            producer: None,
        }
    }

    fn configure(self, update: impl FnOnce(&mut PathSettings)) -> Self {
        update(&mut self.lease.path.settings.lock());
        self
    }

    fn set_name_formatter<N: Display>(
        mut self,
        name_index: usize,
        name: impl Fn(&T) -> N + Send + Sync + 'static,
    ) -> Self {
        self.names[name_index] = Some(Arc::new(move |item, out| write!(out, "{}", name(item))));
        self
    }

    /// Sets the maximum number of items in the backlog. Default: 65,536.
    #[must_use]
    pub fn backlog(self, items: usize) -> Self {
        self.configure(|settings| settings.backlog.items = items)
    }

    /// Sets the maximum size of the backlog, counting each item's frame for each protocol. Default: 32 MiB.
    ///
    /// A larger item is still delivered, and is the only item in the backlog until the next one is published.
    #[must_use]
    pub fn backlog_bytes(self, bytes: usize) -> Self {
        self.configure(|settings| settings.backlog.bytes = bytes)
    }

    /// Sets the maximum size of a formatted item. The tuple of a larger item fails. Default: 32 MiB.
    #[must_use]
    pub fn max_item(mut self, bytes: usize) -> Self {
        self.max_item = bytes;
        self
    }

    /// Whether items published while no client is connected are delivered to the first client that connects. Default:
    /// true.
    ///
    /// A browser navigation, an `<img>`, a prefetch and a client that disconnects at once do not count as that client.
    #[must_use]
    pub fn hold_for_first_client(self, hold: bool) -> Self {
        self.configure(|settings| settings.holds_items = hold)
    }

    /// Whether the backlog and its ids survive a restart, if the job has a
    /// [state directory](crate::Config::state_dir). Default: true, except with [`to`](Self::to).
    ///
    /// A durable item reaches clients after the checkpoint that covers it. `false` avoids that delay.
    #[must_use]
    pub fn durable(self, is_durable: bool) -> Self {
        self.configure(|settings| settings.is_durable = is_durable)
    }

    /// Sets the policy for a client that lags by the whole backlog. Default: [`SlowClients::Wait`].
    #[must_use]
    pub fn slow_clients(self, policy: SlowClients) -> Self {
        self.configure(|settings| settings.slow_client_policy = policy)
    }

    /// Names each item's SSE event. Default: unnamed, as is an item whose name is empty.
    ///
    /// A tuple fails if its name contains a line break or is reserved: `gap`, `reset`, `skip`, `cutoff`, `end` or
    /// `spoutline.position`.
    #[must_use]
    pub fn event<N: Display>(self, name: impl Fn(&T) -> N + Send + Sync + 'static) -> Self {
        self.set_name_formatter(EVENT, name)
    }

    /// Sends each item only to the clients that subscribe to its topic. Default: no topics.
    #[must_use]
    pub fn topic<N: Display>(self, topic: impl Fn(&T) -> N + Send + Sync + 'static) -> Self {
        self.set_name_formatter(TOPIC, topic).configure(|settings| settings.routing = Routing::Topics)
    }

    /// Allows subscriptions to `*`, all topics, although the port has an [`Auth`](crate::net::Auth). Default: denied.
    ///
    /// The authorization hook then sees the topic `*`, and not each topic that such a client receives.
    #[must_use]
    pub fn allow_wildcard(self) -> Self {
        self.configure(|settings| settings.allows_wildcard = true)
    }

    /// Whether each client gets the [topic](Self::topic) that is named after its
    /// [`Principal`](crate::net::Principal), and no other. Default: false.
    ///
    /// A client need not name that topic. One that names another, or has no principal, gets 403. The job fails to start
    /// if the path has no topics.
    #[must_use]
    pub fn private_topics(self, is_private: bool) -> Self {
        self.configure(|settings| settings.has_private_topics = is_private)
    }

    /// Gives each item a key within its topic, for clients that request the latest item of each key. Default: one key
    /// for each topic.
    #[must_use]
    pub fn key<N: Display>(self, key: impl Fn(&T) -> N + Send + Sync + 'static) -> Self {
        self.set_name_formatter(KEY, key)
    }

    /// Limits the number and total size of the latest items that are retained after their eviction from the backlog.
    /// The least recently updated key is discarded first. Default: 100,000 keys and 64 MiB.
    #[must_use]
    pub fn keep_latest(self, keys: usize, bytes: usize) -> Self {
        self.configure(|settings| settings.latest = Capacity { items: keys, bytes })
    }

    /// Sends each item to one WebSocket client only, instead of to a [`topic`](Self::topic). An item for a client that
    /// has disconnected counts as dropped.
    #[must_use]
    pub fn to(self, client: impl Fn(&T) -> ClientId + Send + Sync + 'static) -> Self {
        let direct = self.set_name_formatter(TOPIC, client).configure(|settings| settings.routing = Routing::Direct);
        direct.websocket_only().hold_for_first_client(false).keep_latest(0, 0)
    }

    /// Disables SSE on this path, so that the backlog stores one frame less for each item. Default: both protocols.
    #[must_use]
    pub fn websocket_only(self) -> Self {
        self.configure(|settings| (settings.websocket, settings.sse) = (true, false))
    }

    /// Disables WebSocket on this path. Default: both protocols.
    #[must_use]
    pub fn sse_only(self) -> Self {
        self.configure(|settings| (settings.websocket, settings.sse) = (false, true))
    }

    /// The `ws://` or `wss://` address of this path, with the real port.
    pub fn websocket_url(&self) -> String {
        self.lease.sink.format_url("ws", &self.lease.path.name)
    }

    /// The `http://` or `https://` address of this path, with the real port.
    pub fn sse_url(&self) -> String {
        self.lease.sink.format_url("http", &self.lease.path.name)
    }

    /// Returns the current counters of this path.
    pub fn stats(&self) -> PathStats {
        *self.lease.path.stats.lock()
    }

    fn append_item(&mut self, item: &T) -> Outcome {
        // A retry would fail again, and would postpone the checkpoints that all other items of a durable feed wait for.
        let is_durable = self.producer.is_some();
        let classify_error = |error: BoxError| if is_durable { crate::permanent(error) } else { error };
        let Batch { payloads, names, .. } = &mut self.batch;
        let mut ends = [0; 3];
        for (name_index, name) in self.names.iter().enumerate() {
            if let Some(name) = name {
                let start = names.len();
                name(item, names)?;
                check_name(name_index, &names[start..]).map_err(classify_error)?;
            }
            ends[name_index] = names.len();
        }
        let start = payloads.len();
        let kind = (self.format)(item, payloads)?;
        let (size, limit) = (payloads.len() - start, self.max_item);
        if size > limit {
            let message = format!("sink: an item of {size} bytes is over the limit of {limit}; raise `max_item`");
            return Err(classify_error(message.into()));
        }
        self.batch.commit(kind, ends);
        Ok(())
    }

    /// Sends the batch to the feed's log, or else to the sink's thread unless its queue is full.
    fn send_batch(&mut self) -> Outcome {
        if let Some(producer) = &mut self.producer {
            return producer.submit(&mut self.batch).or_else(|error| self.lease.check_failure().and(Err(error)));
        }
        if self.batch.len() > 0 {
            let Ok(is_sent) = self.lease.path.outgoing.send(&mut self.batch, &self.waker) else {
                self.lease.check_failure()?;
                return Err("sink: its thread has ended".into());
            };
            if is_sent {
                self.held_count = 0;
                self.lease.notify_sink();
            }
        }
        Ok(())
    }
}

fn check_name(name_index: usize, name: &str) -> Outcome {
    let cause = if name.len() > MAX_NAME_BYTES {
        format!("is over {MAX_NAME_BYTES} bytes")
    } else if name_index == EVENT && name.contains(['\r', '\n']) {
        format!("{name:?} contains a line break")
    } else if name_index == EVENT && NOTICE_NAMES.contains(&name) {
        format!("{name:?} is reserved for the sink's notices")
    } else {
        return Ok(());
    };
    Err(format!("sink: the {} {cause}", NAMES[name_index]).into())
}

impl<K: Display + 'static, V: 'static> Endpoint<Windowed<K, V>> {
    /// Makes each window result's key its [topic](Self::topic), with no need to write out the result's type.
    ///
    /// ```
    /// # use std::time::Duration;
    /// # let (topology, feed) = (spoutline::Topology::new("sales"), spoutline::HttpSink::bind(0)?);
    /// # let sales = topology.spout("sales", spoutline::spout::iter([("acme", 5)]));
    /// let totals = sales.key_by_ref(|sale| sale.0).tumbling(Duration::from_secs(1)).sum(|sale| sale.1);
    /// totals.sink("chart", feed.json("/chart").topic_by_key());
    /// # Ok::<(), spoutline::Error>(())
    /// ```
    #[must_use]
    pub fn topic_by_key(self) -> Self {
        self.topic(|result| result.key.to_string())
    }
}

impl<T: 'static> Bolt<T> for Endpoint<T> {
    type Out = ();

    fn needs(&self) -> Needs {
        self.lease.needs()
    }

    fn get_traits(&self) -> StageTraits {
        let absorbs_input_if_durable = self.lease.path.settings.lock().uses_state_directory();
        StageTraits { absorbs_input_if_durable, ..StageTraits::USER }
    }

    fn open(&mut self, cx: &mut Context) -> Outcome {
        let PathSettings { has_private_topics, routing, .. } = *self.lease.path.settings.lock();
        if has_private_topics && routing != Routing::Topics {
            let path = &self.lease.path.name;
            return Err(
                format!("sink: {path} has `private_topics` but no topics; add `topic` or `topic_by_key`").into()
            );
        }
        self.waker = cx.waker();
        self.lease.open(cx)?;
        self.producer = Producer::open(&self.lease.path, self.lease.create_notifier(), cx)?;
        Ok(())
    }

    fn ready(&mut self) -> bool {
        if let Some(producer) = &self.producer {
            return self.is_finished || (self.batch.size() < MAX_BATCH_BYTES && producer.poll_capacity(&self.waker));
        }
        if self.is_finished {
            // An error is reported by `close`.
            if self.send_batch().is_err() {
                return true;
            }
            if self.batch.len() > 0 {
                return false;
            }
            self.lease.finish();
            return self.lease.path.outgoing.poll_empty(&self.waker);
        }
        self.batch.size() < MAX_BATCH_BYTES
    }

    fn execute(&mut self, input: T, _: &mut Output<()>) -> Outcome {
        self.append_item(&input).inspect_err(|_| self.batch.roll_back())
    }

    fn flush(&mut self, out: &mut Output<()>) -> Outcome {
        let was_full = self.batch.size() >= MAX_BATCH_BYTES;
        if self.producer.is_none() && self.held_count < self.batch.len() {
            self.held_count = self.batch.len();
            match &mut self.batch.held {
                Some(held) => held.merge(out.hold()),
                none => *none = Some(out.hold()),
            }
        }
        self.send_batch()?;
        if was_full && self.held_count == 0 {
            // `ready` may have returned false in this turn, so request another turn.
            self.waker.wake_by_ref();
        }
        Ok(())
    }

    fn prepare_checkpoint(&mut self, _: u64, out: &mut Output<()>) -> Outcome {
        let Some(producer) = &mut self.producer else { return Ok(()) };
        producer.submit(&mut self.batch).map(|()| producer.end_round(out.round))
    }

    /// The checkpoint lists a durable feed under the job. Implementing `save` keeps the task open until it is committed.
    fn save(&mut self, state: &mut Snapshot) -> Outcome {
        state.is_from_default_save = self.producer.is_none();
        Ok(())
    }

    fn finish(&mut self, _: &mut Output<()>) -> Outcome {
        self.is_finished = true;
        if let Some(producer) = &mut self.producer {
            producer.submit(&mut self.batch)?;
            producer.finish();
            self.lease.finish();
        }
        Ok(())
    }

    fn close(&mut self, cx: &Context) -> Outcome {
        self.batch = Batch::default();
        self.producer.iter().for_each(|producer| producer.wait_until_published(cx));
        self.lease.close(cx.deadline())
    }
}

impl<T> Clone for Endpoint<T> {
    fn clone(&self) -> Self {
        Self {
            names: self.names.clone(),
            max_item: self.max_item,
            ..Self::new(self.lease.clone(), self.format.clone())
        }
    }
}

impl<T> fmt::Debug for Endpoint<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Endpoint({})", self.sse_url())
    }
}
