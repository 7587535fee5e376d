//! A topic as a sink of a topology.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::fmt;
use std::sync::Arc;

use super::sender_pool::SenderPool;
use crate::connector::pubsub::{Client, Code, Error, Message, PublisherBuilder};
use crate::{Bolt, Context, Held, Outcome, Output, permanent, transient};

impl Client {
    /// A sink that publishes to `topic`. It never waits for a batch to fill: its count threshold is 1. For other
    /// settings, use [`PublisherBuilder::sink`].
    pub fn sink(&self, topic: &str) -> PubsubSink {
        self.publisher(topic).count_threshold(1).sink()
    }
}

impl PublisherBuilder {
    /// A sink with these settings.
    pub fn sink(self) -> PubsubSink {
        PubsubSink { builder: self, pool: None, held: BTreeMap::new(), is_finished: false, fatal_error: None }
    }
}

/// Publishes whatever converts into a [`Message`], and acks each tuple once the service has confirmed it. While too
/// many are pending, it applies back-pressure.
///
/// A message that is refused fails its tuple. The job stops if the topic is missing or forbidden, or if a batch with an
/// ordering key fails permanently, since continuing would break that key's order. An outage is retried until the job's
/// [`outage_timeout`](crate::Config::outage_timeout), and then stops it. With a [`timeout`](PublisherBuilder::timeout)
/// of its own, a batch that times out fails its tuples with a [transient](crate::transient) error instead.
pub struct PubsubSink {
    builder: PublisherBuilder,
    pool: Option<Arc<SenderPool>>,
    /// By batch number, the held tuples of each batch that has no result yet.
    held: BTreeMap<u64, Held>,
    is_finished: bool,
    fatal_error: Option<Error>,
}

impl PubsubSink {
    /// Acks or fails the tuples of the batches that have a result.
    fn settle(&mut self) {
        for (batch, result) in self.pool.iter().flat_map(|pool| std::mem::take(&mut pool.state.lock().batch_results)) {
            let Some(held) = self.held.remove(&batch.number) else { continue };
            let Err(error) = result else {
                held.ack();
                continue;
            };
            let (is_invalid, is_transient) = (error.code() == Code::InvalidArgument, error.code().is_transient());
            if batch.is_ordered() || !(is_invalid || (is_transient && self.builder.has_custom_timeout)) {
                self.fatal_error.get_or_insert_with(|| error.clone());
            }
            // The service does not say which message is invalid, so the error is permanent only for a batch of one.
            held.fail(match error {
                _ if is_invalid && batch.count == 1 => permanent(error),
                _ if is_transient => transient(error),
                _ => error.into(),
            });
        }
    }

    fn abort_pool(&mut self) {
        // Each error is reported through the failed tuples.
        drop(self.pool.as_ref().map(|pool| pool.abort()));
        self.settle();
        self.pool = None;
    }
}

impl<M: Into<Message>> Bolt<M> for PubsubSink {
    type Out = ();

    fn open(&mut self, cx: &mut Context) -> Outcome {
        let builder = self.builder.clone();
        let builder = if builder.has_custom_timeout { builder } else { builder.timeout(cx.get_outage_timeout()) };
        let pool = builder.start_pool(Some(cx.waker()))?;
        self.pool = Some(pool.clone());
        cx.observe(move |metrics| pool.get_stats().publish(metrics, pool.topic.as_str()));
        Ok(())
    }

    fn ready(&mut self) -> bool {
        self.settle();
        let has_capacity = self.pool.as_ref().is_none_or(|pool| pool.has_capacity(self.is_finished));
        if self.is_finished { self.held.is_empty() } else { has_capacity }
    }

    fn execute(&mut self, input: M, out: &mut Output<()>) -> Outcome {
        let pool = self.pool.as_ref().ok_or("the Pub/Sub sink is not open")?;
        let classify =
            |error: Error| if error.code() == Code::InvalidArgument { permanent(error) } else { error.into() };
        match self.held.entry(pool.enqueue_unbounded(&input.into()).map_err(classify)?) {
            Entry::Occupied(mut held) => held.get_mut().merge(out.hold()),
            Entry::Vacant(entry) => drop(entry.insert(out.hold())),
        }
        Ok(())
    }

    fn flush(&mut self, out: &mut Output<()>) -> Outcome {
        self.settle();
        if let Some(pool) = &self.pool {
            pool.has_capacity(out.is_ending());
        }
        self.fatal_error.take().map_or(Ok(()), |error| Err(error.into()))
    }

    fn finish(&mut self, _: &mut Output<()>) -> Outcome {
        self.is_finished = true;
        Ok(())
    }

    fn close(&mut self, _: &Context) -> Outcome {
        let fatal_error = self.fatal_error.take();
        self.abort_pool();
        fatal_error.map_or(Ok(()), |error| Err(error.into()))
    }
}

/// A sink with the same settings, not yet open.
impl Clone for PubsubSink {
    fn clone(&self) -> Self {
        self.builder.clone().sink()
    }
}

impl Drop for PubsubSink {
    fn drop(&mut self) {
        self.abort_pool();
    }
}

impl fmt::Debug for PubsubSink {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("PubsubSink").field(&self.builder).finish()
    }
}
