//! Topics and subscriptions, and the service's rules for them. Does no I/O.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use super::faults::Faults;
use super::filter::Filter;
use super::queue::{Delivered, Queue, StoredMessage};
use crate::connector::pubsub::limits::{self, check_range};
use crate::connector::pubsub::name::{Kind, Name};
use crate::connector::pubsub::wire::{MessageFields, write_json};
use crate::connector::pubsub::{Code, Error, Message, Subscription, Topic};

/// Publishing is refused while the subscriptions hold this much.
const MAX_STORED_BYTES: usize = 2 << 30;
const DAY: u64 = 24 * 3_600;
const RETENTION: RangeInclusive<u64> = 600..=31 * DAY;

/// The state that the emulator's handle, its server thread and its push thread share.
#[derive(Default)]
pub(super) struct Service {
    pub(super) topics: BTreeMap<String, Topic>,
    pub(super) queues: BTreeMap<String, Queue>,
    pub(super) ack_id_bytes: usize,
    pub(super) faults: Faults,
    /// How far the service's clock is ahead of the monotonic clock.
    pub(super) clock_offset: Duration,
    last_id: u64,
}

impl Service {
    pub(super) fn get_topic(&self, name: &str) -> Result<&Topic, Error> {
        self.topics.get(name).ok_or_else(|| create_not_found_error(name))
    }

    pub(super) fn get_queue(&mut self, name: &str) -> Result<&mut Queue, Error> {
        self.queues.get_mut(name).ok_or_else(|| create_not_found_error(name))
    }

    pub(super) fn create_topic(&mut self, topic: Topic) -> Result<&Topic, Error> {
        check_seconds("messageRetentionDuration", topic.settings.retention, RETENTION)?;
        if self.topics.contains_key(&topic.name) {
            return Err(create_exists_error(&topic.name));
        }
        Ok(self.topics.entry(topic.name.clone()).or_insert(topic))
    }

    pub(super) fn delete_topic(&mut self, name: &str) -> Result<(), Error> {
        self.topics.remove(name).ok_or_else(|| create_not_found_error(name))?;
        for queue in self.queues.values_mut().filter(|queue| queue.subscription.topic == name) {
            "_deleted-topic_".clone_into(&mut queue.subscription.topic);
        }
        Ok(())
    }

    pub(super) fn create_subscription(&mut self, mut subscription: Subscription) -> Result<&Subscription, Error> {
        self.get_topic(Name::new(Kind::Topic, "", &subscription.topic).map_err(|e| e.context("topic"))?.as_str())?;
        let settings = &mut subscription.settings;
        if settings.ack_deadline_seconds == 0 {
            settings.ack_deadline_seconds = 10;
        }
        check_range("ackDeadlineSeconds", settings.ack_deadline_seconds, 10..=600)?;
        let retention = *settings.retention.get_or_insert(Duration::from_secs(7 * DAY));
        check_range("messageRetentionDuration", retention.as_secs(), RETENTION)?;
        check_seconds("ttl", settings.expiration.as_ref().and_then(|expiration| expiration.after), DAY..=u64::MAX)?;
        if let Some(dead_letter) = &mut settings.dead_letter {
            if dead_letter.max_attempts == 0 {
                dead_letter.max_attempts = 5;
            }
            check_range("maxDeliveryAttempts", dead_letter.max_attempts, 5..=100)?;
            self.get_topic(&dead_letter.topic)?;
        }
        if let Some(retry) = &mut settings.retry {
            let max_seconds = retry.maximum_backoff.get_or_insert(Duration::from_secs(600)).as_secs();
            let min_seconds = retry.minimum_backoff.get_or_insert(Duration::from_secs(10)).as_secs();
            check_range("maximumBackoff", max_seconds, 0..=600)?;
            check_range("minimumBackoff", min_seconds, 0..=max_seconds)?;
        }
        if let Some(push) = &settings.push {
            let url = push.endpoint.parse::<ureq::http::Uri>();
            if !url.is_ok_and(|url| matches!(url.scheme_str(), Some("http" | "https"))) {
                return Err(Error::invalid("pushEndpoint is not an http or https URL"));
            }
            if settings.exactly_once {
                return Err(Error::invalid("a push subscription cannot have exactly-once delivery"));
            }
        }
        let filter = Filter::parse(&settings.filter)?;
        if self.queues.contains_key(&subscription.name) {
            return Err(create_exists_error(&subscription.name));
        }
        Ok(&self.queues.entry(subscription.name.clone()).or_insert(Queue::new(subscription, filter)).subscription)
    }

    pub(super) fn publish(&mut self, topic: &str, messages: Vec<Message>) -> Result<Vec<String>, Error> {
        self.get_topic(topic)?;
        check_range("the number of messages", messages.len(), 1..=limits::REQUEST_MESSAGES)?;
        let bytes: usize = messages.iter().map(|message| message.size() + 4 + 6 * message.attributes.len()).sum();
        check_range("the request's size", bytes + topic.len(), 0..=limits::PUBLISH_BYTES)?;
        messages.iter().try_for_each(Message::check)?;
        if messages.iter().any(|message| message.ordering_key != messages[0].ordering_key) {
            return Err(Error::new(Code::FailedPrecondition, "the messages of a request must have one ordering key"));
        }
        if self.queues.values().map(|queue| queue.bytes).sum::<usize>() > MAX_STORED_BYTES {
            return Err(Error::new(Code::ResourceExhausted, "the emulator holds 2 GiB of messages; ack some"));
        }
        let time = format_current_time();
        Ok(messages.into_iter().map(|message| self.store(topic, message, &time).to_string()).collect())
    }

    fn store(&mut self, topic: &str, message: Message, time: &str) -> u64 {
        self.last_id += 1;
        let stored = Arc::new(StoredMessage { id: self.last_id, message, publish_time: time.to_owned() });
        self.queues.values_mut().filter(|queue| queue.subscription.topic == topic).for_each(|queue| queue.add(&stored));
        stored.id
    }

    /// The body of a pull's reply, if there are messages.
    pub(super) fn pull(&mut self, name: &str, max_count: usize, now: Instant) -> Result<Option<Vec<u8>>, Error> {
        let width = self.ack_id_bytes;
        let queue = self.get_queue(name)?;
        if queue.subscription.settings.push.is_some() {
            return Err(Error::new(Code::FailedPrecondition, "this is a push subscription"));
        }
        let mut body = Vec::new();
        for delivered in queue.deliver(max_count.min(limits::REQUEST_MESSAGES), limits::PUBLISH_BYTES, now) {
            body.extend(if body.is_empty() { r#"{"receivedMessages":[{"ackId":"# } else { r#",{"ackId":"# }.bytes());
            write_json(&mut body, &format!("{:_<width$}", format!("{}-{}", delivered.stored.id, delivered.attempt)));
            write_delivery(&mut body, &queue.subscription, &delivered);
        }
        Ok((!body.is_empty()).then(|| [&body[..], b"]}"].concat()))
    }

    /// Acks `ack_ids`, or if `seconds` is set, sets their ack deadline to that. Returns the ack ids that an
    /// exactly-once subscription refuses.
    pub(super) fn settle<'a>(
        &mut self,
        name: &str,
        ack_ids: &'a [String],
        seconds: Option<u64>,
        now: Instant,
    ) -> Result<Vec<&'a String>, Error> {
        let queue = self.get_queue(name)?;
        check_range("ackDeadlineSeconds", seconds.unwrap_or(0), limits::LEASE_SECONDS)?;
        let parse = |ack_id: &String| {
            let (id, attempt) = ack_id.trim_end_matches('_').split_once('-')?;
            Some((id.parse().ok()?, attempt.parse().ok()?))
        };
        let parsed: Option<Vec<_>> = ack_ids.iter().map(parse).collect();
        let mut refused = Vec::new();
        for (ack_id, (id, attempt)) in
            ack_ids.iter().zip(parsed.ok_or_else(|| Error::invalid("an ack id is not valid"))?)
        {
            let is_accepted = match seconds {
                Some(seconds) => queue.extend(id, attempt, now + Duration::from_secs(seconds)),
                None => queue.ack(id, attempt),
            };
            refused.extend((!is_accepted && queue.subscription.settings.exactly_once).then_some(ack_id));
        }
        Ok(refused)
    }

    /// Ends the leases that have expired by the service's clock, forwards dead letters, and returns that clock's time.
    pub(super) fn advance_to_now(&mut self) -> Instant {
        let now = Instant::now() + self.clock_offset;
        let mut dead_letters = Vec::new();
        for (name, queue) in &mut self.queues {
            for Delivered { stored, attempt } in queue.expire(now, |topic| self.topics.contains_key(topic)) {
                let parts: Vec<_> = name.split('/').collect();
                let source = [
                    ("DeliveryCount", &*attempt.to_string()),
                    ("Subscription", parts[3]),
                    ("SubscriptionProject", parts[1]),
                    ("TopicPublishTime", &stored.publish_time),
                ]
                .map(|(key, value)| (format!("CloudPubSubDeadLetterSource{key}"), value.to_owned()));
                let mut message = stored.message.clone();
                message.attributes.extend(source);
                dead_letters.extend(
                    queue.subscription.settings.dead_letter.as_ref().map(|policy| (policy.topic.clone(), message)),
                );
            }
        }
        for (topic, message) in dead_letters {
            self.store(&topic, message, &format_current_time());
        }
        now
    }
}

/// Appends the `message` and `deliveryAttempt` fields to the unclosed JSON object in `body`, and closes it.
pub(super) fn write_delivery(body: &mut Vec<u8>, subscription: &Subscription, delivered: &Delivered) {
    let StoredMessage { id, message, publish_time } = &*delivered.stored;
    body.extend_from_slice(br#","message":{"#);
    MessageFields::new(message).write(body);
    body.extend(format!(r#","messageId":"{id}","publishTime":"{publish_time}""#).bytes());
    if subscription.settings.push.is_some() {
        body.extend(format!(r#","message_id":"{id}","publish_time":"{publish_time}""#).bytes());
    }
    body.push(b'}');
    if subscription.settings.dead_letter.is_some() {
        body.extend(format!(r#","deliveryAttempt":{}"#, delivered.attempt).bytes());
    }
    body.push(b'}');
}

fn format_current_time() -> String {
    format!("{:.3}", jiff::Timestamp::try_from(SystemTime::now()).unwrap_or_default())
}

fn check_seconds(name: &str, duration: Option<Duration>, range: RangeInclusive<u64>) -> Result<(), Error> {
    duration.map_or(Ok(()), |duration| check_range(name, duration.as_secs(), range))
}

fn create_not_found_error(name: &str) -> Error {
    Error::new(Code::NotFound, format!("{name} does not exist"))
}

fn create_exists_error(name: &str) -> Error {
    Error::new(Code::AlreadyExists, format!("{name} already exists"))
}
