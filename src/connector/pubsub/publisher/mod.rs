//! Publishing: one call for a list of messages, or a long-lived publisher.

mod backlog;
mod receipt;
mod sender_pool;
mod sink;

use std::fmt;
use std::sync::Arc;
use std::task::Waker;
use std::time::Duration;

use self::backlog::Thresholds;
pub use self::receipt::{PublishError, Receipt};
use self::sender_pool::{SenderPool, Settings};
pub use self::sink::PubsubSink;
use super::name::Kind;
use super::rpc_client::RpcClient;
use super::{Client, Error, Message, PublisherStats, limits};
use crate::base::time::clamp_duration;

impl Client {
    /// Publishes `messages`, waits until the service has them all, and gives their ids in order.
    ///
    /// # Errors
    /// If any was not confirmed. [`PublishError::results`] then tells which were published.
    pub fn publish<M: Into<Message>>(
        &self,
        topic: &str,
        messages: impl IntoIterator<Item = M>,
    ) -> Result<Vec<String>, PublishError> {
        self.publisher(topic).publish(messages)
    }

    /// Sets up publishing to `topic`.
    pub fn publisher(&self, topic: &str) -> PublisherBuilder {
        let delay = Duration::from_millis(100);
        let settings = Settings {
            thresholds: Thresholds { delay, count: 10, bytes: 1_000, max_batch: limits::REQUEST_MESSAGES },
            concurrency: 16,
            max_messages: 100_000,
            max_bytes: 64 << 20,
            timeout: Duration::from_secs(600),
        };
        PublisherBuilder { client: self.clone(), topic: topic.to_owned(), settings, has_custom_timeout: false }
    }
}

/// The settings of a [`Publisher`], of a single call, or of a sink.
///
/// A batch can be sent as soon as it meets the delay, count or byte threshold. While earlier requests are in flight it
/// keeps growing, up to [`max_batch`](Self::max_batch) or 1 MiB, so small thresholds cost no throughput.
#[derive(Clone, Debug)]
#[must_use]
pub struct PublisherBuilder {
    client: Client,
    topic: String,
    settings: Settings,
    has_custom_timeout: bool,
}

impl PublisherBuilder {
    /// A batch is sent this long after its first message. Default: 100 ms.
    pub fn delay_threshold(mut self, delay: Duration) -> Self {
        self.settings.thresholds.delay = clamp_duration(delay);
        self
    }

    /// A batch is sent once it has this many messages. Default: 10.
    pub fn count_threshold(mut self, messages: usize) -> Self {
        self.settings.thresholds.count = messages;
        self
    }

    /// A batch is sent once its messages total this many [bytes](Message::size). Default: 1,000.
    pub fn byte_threshold(mut self, bytes: usize) -> Self {
        self.settings.thresholds.bytes = bytes;
        self
    }

    /// The maximum number of messages in one request. Default: 1,000, the service's limit.
    pub fn max_batch(mut self, messages: usize) -> Self {
        self.settings.thresholds.max_batch = messages;
        self
    }

    /// The maximum number of requests in flight, up to 256. Each takes a thread, started when first needed. Default:
    /// 16.
    pub fn concurrency(mut self, requests: usize) -> Self {
        self.settings.concurrency = requests;
        self
    }

    /// The maximum number of messages without a result. At this limit, publishing blocks. Default: 100,000.
    pub fn max_pending(mut self, messages: usize) -> Self {
        self.settings.max_messages = messages;
        self
    }

    /// The maximum bytes, as encoded for sending, in messages without a result. Default: 64 MiB.
    pub fn max_pending_bytes(mut self, bytes: usize) -> Self {
        self.settings.max_bytes = bytes;
        self
    }

    /// The timeout of a batch, retries included, counted from the end of its delay threshold. Default: 10 minutes, or
    /// for a sink the job's [`outage_timeout`](crate::Config::outage_timeout).
    pub fn timeout(mut self, timeout: Duration) -> Self {
        (self.settings.timeout, self.has_custom_timeout) = (clamp_duration(timeout), true);
        self
    }

    /// Starts a long-lived publisher.
    pub fn start(self) -> Result<Publisher, Error> {
        self.start_pool(None).map(Publisher)
    }

    /// As [`Client::publish`], with these settings. The last batch does not wait for the delay threshold.
    pub fn publish<M: Into<Message>>(self, messages: impl IntoIterator<Item = M>) -> Result<Vec<String>, PublishError> {
        // Use the client's own connection pool, so that the next call finds its connections open.
        let (results, closed) = match self.start_pool_with(self.client.rpc.clone(), None).map(Publisher) {
            Ok(publisher) => {
                let receipts: Vec<_> = messages.into_iter().map(|message| publisher.publish(message)).collect();
                let closed = publisher.close();
                (receipts.iter().map(Receipt::wait).collect(), closed)
            }
            Err(error) => (messages.into_iter().map(|_| Err(error.clone())).collect(), Err(error)),
        };
        PublishError::check(results, closed)
    }

    fn start_pool(&self, waker: Option<Waker>) -> Result<Arc<SenderPool>, Error> {
        self.start_pool_with(Arc::new(RpcClient::new(&self.client.rpc.endpoint)), waker)
    }

    fn start_pool_with(&self, rpc: Arc<RpcClient>, waker: Option<Waker>) -> Result<Arc<SenderPool>, Error> {
        limits::check_range("max_batch", self.settings.thresholds.max_batch, 1..=limits::REQUEST_MESSAGES)?;
        limits::check_range("concurrency", self.settings.concurrency, 1..=256)?;
        limits::check_range("max_pending", self.settings.max_messages, 1..=usize::MAX)?;
        limits::check_range("max_pending_bytes", self.settings.max_bytes, 1..=usize::MAX)?;
        SenderPool::start(self.client.resolve_name(Kind::Topic, &self.topic)?, rpc, self.settings, waker)
    }
}

/// Publishes to one topic in the background. Threads can share it. Dropping it sends what is left, and waits for that.
///
/// ```no_run
/// # fn main() -> spoutline::Outcome {
/// let publisher = spoutline::pubsub::Client::new("my-project")?.publisher("orders").start()?;
/// let receipt = publisher.publish("hello");
/// println!("published as {}", receipt.wait()?);
/// publisher.close()?;
/// # Ok(()) }
/// ```
pub struct Publisher(Arc<SenderPool>);

impl Publisher {
    /// Queues a message, and blocks while too many are pending.
    ///
    /// When a message with an ordering key fails, so do the later ones with that key, until [`resume`](Self::resume).
    pub fn publish(&self, message: impl Into<Message>) -> Receipt {
        let receipt = self.0.publish(message.into(), true);
        receipt.unwrap_or_else(|_| unreachable!("`publish` returns the message only if `may_block` is false"))
    }

    /// Queues a message without waiting.
    ///
    /// # Errors
    /// Returns the message if too many are pending.
    pub fn try_publish(&self, message: impl Into<Message>) -> Result<Receipt, Message> {
        self.0.publish(message.into(), false)
    }

    /// Accepts messages for a paused ordering key again. Returns whether it was paused.
    pub fn resume(&self, ordering_key: &str) -> bool {
        self.0.state.lock().backlog.paused.remove(ordering_key).is_some()
    }

    /// The ordering keys that a failure has paused.
    pub fn paused_keys(&self) -> Vec<String> {
        self.0.state.lock().backlog.paused.keys().map(|key| key.to_string()).collect()
    }

    /// Sends what is queued now, and waits for its results.
    ///
    /// # Errors
    /// If any message has failed since the last flush, so that failures show even if nobody keeps the receipts.
    pub fn flush(&self) -> Result<(), Error> {
        self.0.flush()
    }

    /// Flushes, and ends the publisher's threads.
    pub fn close(self) -> Result<(), Error> {
        self.0.close()
    }

    /// Stops immediately. Messages without a result fail, though the service may have some of them.
    pub fn abort(self) -> Result<(), Error> {
        self.0.abort()
    }

    /// Counts and health.
    pub fn stats(&self) -> PublisherStats {
        self.0.get_stats()
    }
}

impl Drop for Publisher {
    fn drop(&mut self) {
        if let Err(error) = self.0.close() {
            log::warn!("{error}");
        }
    }
}

impl fmt::Debug for Publisher {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Publisher").field(&self.0.topic).finish()
    }
}
