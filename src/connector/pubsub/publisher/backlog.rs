//! Messages waiting to be published, as batches, and the rules for which batch is sent next.
//!
//! A batch is the body of a request, and keeps growing until a sender thread takes it. So the thresholds decide when it
//! can be sent, and the load decides its size. Does no I/O and reads no clock.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use foldhash::HashMap;

use super::receipt::{Receipt, ResultSlot};
use crate::connector::pubsub::{Code, Error, Message, limits, wire};

const BODY_PREFIX: &[u8] = br#"{"messages":["#;
const BODY_SUFFIX: &[u8] = b"]}";
/// A generous allowance for the bytes that the topic's name adds to a request's size, as the service counts it.
const NAME_BYTES: usize = 1_024;
/// An unordered batch that has met a threshold, but is neither full nor overdue, is sent only while fewer than this
/// many unordered requests are in flight. Beyond that, fewer and larger requests have a higher throughput.
const MAX_EAGER_REQUESTS: usize = 2;
/// A batch past its byte threshold stops growing at this size. Larger requests save nothing, and fewer run in parallel.
const MAX_GROWTH_BYTES: usize = 1 << 20;
/// With this many keys paused, messages for further keys are refused, so that paused keys cannot fill the memory.
const MAX_PAUSED_KEYS: usize = 100_000;

/// When a batch can be sent, and its maximum size.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Thresholds {
    pub(super) delay: Duration,
    pub(super) count: usize,
    pub(super) bytes: usize,
    pub(super) max_batch: usize,
}

/// A message that passed the service's rules, ready to be written as JSON.
pub(super) struct EncodedMessage<'a> {
    fields: wire::MessageFields<'a>,
    size: usize,
    /// An upper bound for its size in protobuf, which the service limits too.
    protobuf_size: usize,
}

impl<'a> EncodedMessage<'a> {
    #[inline]
    pub(super) fn new(message: &'a Message) -> Result<Self, Error> {
        message.check()?;
        let size = message.size();
        let encoded = Self {
            fields: wire::MessageFields::new(message),
            size,
            protobuf_size: size + 16 + 9 * message.attributes.len(),
        };
        if size >= limits::PUBLISH_BYTES
            || BODY_PREFIX.len() + encoded.len() + BODY_SUFFIX.len() > limits::REQUEST_BYTES
        {
            return Err(Error::invalid(format!(
                "a message of {size} bytes does not fit a request of {} bytes once in base64; the maximum is about 7.8 MB",
                limits::REQUEST_BYTES
            )));
        }
        Ok(encoded)
    }

    pub(super) fn len(&self) -> usize {
        self.fields.len() + "{}".len()
    }
}

/// The messages of one request. They share an ordering key.
pub(super) struct Batch {
    pub(super) number: u64,
    pub(super) body: Vec<u8>,
    pub(super) count: usize,
    pub(super) opened: Instant,
    pub(super) result_slot: Arc<ResultSlot>,
    key: Arc<str>,
    /// The sums over its messages of [`EncodedMessage`]'s three sizes.
    json_size: usize,
    size: usize,
    protobuf_size: usize,
}

/// The batches of one ordering key, or the unordered ones.
#[derive(Default)]
struct KeyQueue {
    waiting: VecDeque<u64>,
    in_flight: usize,
    /// Whether the key is in [`Backlog::ready`].
    is_ready: bool,
}

#[derive(Default)]
pub(super) struct Backlog {
    thresholds: Thresholds,
    /// Batches that no sender has taken, by number, which is their order of opening.
    waiting: BTreeMap<u64, Batch>,
    /// The numbers of the batches that senders have taken and not finished.
    pub(super) in_flight: BTreeSet<u64>,
    queues: HashMap<Arc<str>, KeyQueue>,
    /// Keys whose first batch could be sent when they were added.
    ready: VecDeque<Arc<str>>,
    /// The ordering keys that refuse messages, each with the error that paused it.
    pub(super) paused: HashMap<Arc<str>, Error>,
    /// The number of the latest unordered batch. It avoids looking up the empty key in `queues`, which would take a
    /// third of the time to add a small message.
    unordered: Option<u64>,
    /// The size of the last unordered request, which the next is likely to grow to.
    last_body_len: usize,
    /// Batches numbered below this have passed their delay, or were flushed.
    overdue_below: u64,
    pub(super) next_number: u64,
    /// Messages waiting or in flight, and their bytes as JSON.
    pub(super) messages: usize,
    pub(super) bytes: usize,
}

/// The result of adding a message.
pub(super) struct AddedMessage {
    pub(super) receipt: Receipt,
    pub(super) batch_number: u64,
    /// Whether a sender thread must be woken, because a batch has become ready or the next deadline has changed.
    pub(super) needs_sender: bool,
}

impl Backlog {
    pub(super) fn new(thresholds: Thresholds) -> Self {
        Self { thresholds, ..Self::default() }
    }

    /// Adds a message to the last batch of its key, or to a new one, unless the key is paused.
    pub(super) fn add(
        &mut self,
        key: &str,
        message: &EncodedMessage,
        now: impl FnOnce() -> Instant,
    ) -> Result<AddedMessage, Error> {
        if let Some(cause) = self.paused.get(key) {
            return Err(create_paused_error(key, cause));
        }
        if !key.is_empty() && self.paused.len() >= MAX_PAUSED_KEYS {
            return Err(Error::new(
                Code::ResourceExhausted,
                format!("{MAX_PAUSED_KEYS} ordering keys are paused; resume them"),
            ));
        }
        let last = if key.is_empty() {
            self.unordered
        } else {
            self.queues.get(key).and_then(|queue| queue.waiting.back().copied())
        };
        let last = last.and_then(|number| self.waiting.get_mut(&number)).filter(|batch| {
            batch.count < self.thresholds.max_batch
                && batch.size < self.thresholds.bytes.max(MAX_GROWTH_BYTES)
                && batch.body.len() + 1 + message.len() + BODY_SUFFIX.len() <= limits::REQUEST_BYTES
                && batch.protobuf_size + message.protobuf_size + NAME_BYTES <= limits::PUBLISH_BYTES
        });
        let (thresholds, mut is_first_deadline) = (self.thresholds, false);
        let batch = match last {
            Some(batch) => batch,
            None => {
                is_first_deadline = self.get_next_deadline().is_none();
                self.open_batch(key, now())
            }
        };
        let was_due = batch.is_due(&thresholds);
        batch.body.reserve(BODY_PREFIX.len() + message.len() + BODY_SUFFIX.len());
        if batch.count == 0 {
            batch.body.extend_from_slice(BODY_PREFIX);
        } else {
            batch.body.push(b',');
        }
        batch.body.push(b'{');
        message.fields.write(&mut batch.body);
        batch.body.push(b'}');
        batch.count += 1;
        batch.json_size += message.len();
        batch.size += message.size;
        batch.protobuf_size += message.protobuf_size;
        let receipt = Receipt { result_slot: batch.result_slot.clone(), index: batch.count - 1 };
        let changed = batch.count == 1 || batch.count == thresholds.max_batch || was_due != batch.is_due(&thresholds);
        let (number, key) = (batch.number, changed.then(|| batch.key.clone()));
        self.messages += 1;
        self.bytes += message.len();
        let is_ready = key.is_some_and(|key| self.mark_ready(&key));
        Ok(AddedMessage { receipt, batch_number: number, needs_sender: is_ready || is_first_deadline })
    }

    fn open_batch(&mut self, key: &str, opened: Instant) -> &mut Batch {
        let (key, number) = (Arc::<str>::from(key), self.next_number);
        self.next_number += 1;
        self.queues.entry(key.clone()).or_default().waiting.push_back(number);
        self.unordered = if key.is_empty() { Some(number) } else { self.unordered };
        let batch = Batch {
            number,
            body: Vec::with_capacity(if key.is_empty() { self.last_body_len } else { 0 }),
            count: 0,
            opened,
            result_slot: Arc::default(),
            key,
            json_size: 0,
            size: 0,
            protobuf_size: 0,
        };
        self.waiting.entry(number).or_insert(batch)
    }

    fn can_send(&self, queue: &KeyQueue) -> bool {
        let Some(batch) = queue.waiting.front().and_then(|number| self.waiting.get(number)) else {
            return false;
        };
        let is_urgent =
            queue.waiting.len() > 1 || batch.count == self.thresholds.max_batch || batch.number < self.overdue_below;
        let due = batch.is_due(&self.thresholds);
        match batch.key.is_empty() {
            true => is_urgent || (due && queue.in_flight < MAX_EAGER_REQUESTS),
            false => queue.in_flight == 0 && (is_urgent || due),
        }
    }

    /// Puts a key in `ready` if its first batch can be sent. Returns whether it did.
    fn mark_ready(&mut self, key: &Arc<str>) -> bool {
        let is_newly_ready = self.queues.get(key).is_some_and(|queue| !queue.is_ready && self.can_send(queue));
        if is_newly_ready && let Some(queue) = self.queues.get_mut(key) {
            queue.is_ready = true;
            self.ready.push_back(key.clone());
        }
        is_newly_ready
    }

    /// When the delay of the next batch ends.
    pub(super) fn get_next_deadline(&self) -> Option<Instant> {
        self.waiting.range(self.overdue_below..).next().map(|(_, batch)| batch.opened + self.thresholds.delay)
    }

    /// Marks the batches whose delay has ended at `now` as overdue. With `None`, marks all.
    pub(super) fn expire(&mut self, now: Option<Instant>) {
        while let Some((&number, batch)) = self.waiting.range(self.overdue_below..).next()
            && now.is_none_or(|now| batch.opened + self.thresholds.delay <= now)
        {
            let key = batch.key.clone();
            self.overdue_below = number + 1;
            self.mark_ready(&key);
        }
    }

    /// The next batch to send, with its body complete. Pass it to [`finish`](Self::finish) afterwards.
    pub(super) fn take(&mut self, now: Instant) -> Option<Batch> {
        self.expire(Some(now));
        while let Some(key) = self.ready.pop_front() {
            let Some(queue) = self.queues.get_mut(&key) else { continue };
            queue.is_ready = false;
            if !self.can_send(&self.queues[&key]) {
                continue;
            }
            let queue = self.queues.get_mut(&key)?;
            queue.in_flight += 1;
            let mut batch = self.waiting.remove(&queue.waiting.pop_front()?)?;
            self.in_flight.insert(batch.number);
            batch.body.extend_from_slice(BODY_SUFFIX);
            if !batch.is_ordered() {
                self.last_body_len = batch.body.len().min(MAX_GROWTH_BYTES / 4) + BODY_PREFIX.len();
            }
            self.mark_ready(&key);
            return Some(batch);
        }
        None
    }

    /// Records the end of a request. A failure pauses its ordering key, and returns the batches that fail with it.
    pub(super) fn finish(&mut self, batch: &Batch, failure: Option<&Error>) -> Vec<(Batch, Error)> {
        self.in_flight.remove(&batch.number);
        let mut successors = Vec::new();
        if let Some(queue) = self.queues.get_mut(&batch.key) {
            queue.in_flight -= 1;
            if let Some(cause) = failure.filter(|_| !batch.key.is_empty()) {
                let waiting = queue.waiting.drain(..).filter_map(|number| self.waiting.remove(&number));
                successors.extend(waiting.map(|successor| (successor, create_paused_error(&batch.key, cause))));
                self.paused.insert(batch.key.clone(), cause.clone());
            }
            if queue.in_flight == 0 && queue.waiting.is_empty() {
                self.queues.remove(&batch.key);
            }
        }
        for completed in successors.iter().map(|(successor, _)| successor).chain([batch]) {
            self.messages -= completed.count;
            self.bytes -= completed.json_size;
        }
        self.mark_ready(&batch.key);
        successors
    }

    /// Refuses further messages for `key`. Those already queued are still sent.
    pub(super) fn pause(&mut self, key: &str, cause: &Error) {
        if (1..=limits::ORDERING_KEY_BYTES).contains(&key.len()) && self.paused.len() < MAX_PAUSED_KEYS {
            self.paused.entry(key.into()).or_insert_with(|| cause.clone());
        }
    }

    /// Whether a batch numbered below `end` is waiting or in flight.
    pub(super) fn has_batch_below(&self, end: u64) -> bool {
        self.waiting.range(..end).next().is_some() || self.in_flight.range(..end).next().is_some()
    }

    /// Whether an idle sender would have something to send, or to wait for.
    pub(super) fn has_work(&self) -> bool {
        !self.ready.is_empty() || self.get_next_deadline().is_some()
    }
}

impl Batch {
    fn is_due(&self, thresholds: &Thresholds) -> bool {
        self.count >= thresholds.count || self.size >= thresholds.bytes
    }

    pub(super) fn is_ordered(&self) -> bool {
        !self.key.is_empty()
    }
}

fn create_paused_error(key: &str, cause: &Error) -> Error {
    let message = format!("ordering key {key:?} is paused until it is resumed, after: {}", cause.message());
    Error::new(Code::FailedPrecondition, message)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    const DEFAULTS: Thresholds =
        Thresholds { delay: Duration::from_millis(100), count: 10, bytes: 1_000, max_batch: 1_000 };

    fn add(backlog: &mut Backlog, key: &str, data: &str, now: Instant) {
        backlog.add(key, &EncodedMessage::new(&Message::new(data).with_ordering_key(key)).unwrap(), || now).unwrap();
    }

    #[test]
    fn a_batch_is_sent_at_the_first_threshold_that_it_meets() {
        let (mut backlog, now) = (Backlog::new(DEFAULTS), Instant::now());
        (0..9).for_each(|_| add(&mut backlog, "count", "x", now));
        add(&mut backlog, "bytes", &"x".repeat(993), now);
        add(&mut backlog, "delay", "x", now);
        assert!(backlog.take(now + Duration::from_millis(99)).is_none());

        add(&mut backlog, "count", "x", now);
        assert_eq!(backlog.take(now).unwrap().count, 10);
        add(&mut backlog, "bytes", "x", now);
        assert_eq!(backlog.take(now).unwrap().count, 2);
        assert!(backlog.take(now).is_none());
        assert_eq!(backlog.take(now + DEFAULTS.delay).unwrap().count, 1);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn every_message_is_sent_once_and_each_key_in_order(steps in prop::collection::vec((0..4u8, 0..3usize), 0..200)) {
            let (mut backlog, now) = (Backlog::new(Thresholds { count: 2, max_batch: 3, ..DEFAULTS }), Instant::now());
            let (mut added, mut sent, mut in_flight) = (BTreeMap::<_, Vec<_>>::new(), BTreeMap::<_, Vec<_>>::new(), Vec::<Batch>::new());
            let drain = std::iter::repeat_n([(2, 0), (3, 0)], 400).flatten();
            for (step_index, (step, choice)) in steps.iter().copied().chain(drain).enumerate() {
                let now = if step_index < steps.len() { now } else { now + DEFAULTS.delay };
                match step {
                    0 | 1 => {
                        let key = ["", "a", "b"][choice];
                        add(&mut backlog, key, &step_index.to_string(), now);
                        added.entry(key.to_owned()).or_default().push(step_index.to_string());
                    }
                    2 => if let Some(batch) = backlog.take(now) {
                        prop_assert!(batch.count <= 3);
                        prop_assert!(!batch.is_ordered() || in_flight.iter().all(|other| other.key != batch.key));
                        let mut body: BTreeMap<String, Vec<wire::WireMessage>> = wire::read_reply(&batch.body).unwrap();
                        for message in body.remove("messages").unwrap() {
                            let message = message.into_received(None);
                            sent.entry(message.ordering_key.clone()).or_default().push(message.text().unwrap().to_owned());
                        }
                        in_flight.push(batch);
                    },
                    _ => if !in_flight.is_empty() {
                        backlog.finish(&in_flight.swap_remove(choice % in_flight.len()), None);
                    },
                }
            }
            prop_assert_eq!(added, sent);
            prop_assert_eq!((backlog.messages, backlog.bytes, backlog.queues.len()), (0, 0, 0));
        }
    }
}
