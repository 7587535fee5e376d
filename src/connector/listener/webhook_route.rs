//! The route for a webhook's deliveries. Its request processor answers challenges and derives the idempotency keys.

use std::borrow::Cow;
use std::time::Duration;

use serde::de::DeserializeOwned;

use super::content::Content;
use super::items::Delivery;
use super::limits::Limits;
use super::options::{Options, ReplyWhen};
use super::route::Route;
use super::{HttpListener, json};
use crate::http::{Reply, Webhook};

/// How long a delivery that will not be retried waits for capacity. GitHub's own timeout is 10 s.
const UNRETRIED_ADMISSION_TIME: Duration = Duration::from_secs(8);

impl HttpListener {
    /// A route for a webhook. It verifies each delivery's signature, drops duplicates, and decodes the payload as JSON
    /// into one item. It answers Slack's URL verification itself.
    ///
    /// Success is always 200. For GitHub, which does not retry, and Slack, which waits only 3 s, the default is
    /// [`ReplyWhen::Queued`].
    ///
    /// ```
    /// use spoutline::net::Webhook;
    /// use spoutline::{HttpListener, Topology, sink};
    ///
    /// let listener = HttpListener::bind(0)?;
    /// let topology = Topology::new("pushes");
    /// topology
    ///     .spout("github", listener.webhook::<serde_json::Value>("/github", Webhook::github("secret")))
    ///     .filter(|delivery| delivery.event_type.as_deref() == Some("push"))
    ///     .map(|delivery| delivery["ref"].to_string())
    ///     .sink("print", sink::stdout());
    /// # Ok::<(), spoutline::Error>(())
    /// ```
    pub fn webhook<T: DeserializeOwned + Send + 'static>(&self, path: &str, webhook: Webhook) -> Route<Delivery<T>> {
        let has_default_time = self.port.lock_settings().limits.admission_time == Limits::default().admission_time;
        let options = Options {
            auth: webhook.clone().into(),
            reply_when: if webhook.can_wait_for_processing() { ReplyWhen::Processed } else { ReplyWhen::Queued },
            admission_time: (has_default_time && !webhook.is_retried()).then_some(UNRETRIED_ADMISSION_TIME),
            decoder_reads_head: true,
            webhook: Some(webhook.clone()),
            ..Options::new(path)
        };
        self.route(options, move |content, deliveries| {
            let item = decode_payload(&webhook, content)?;
            let (event_type, id) =
                (webhook.get_event_type(&content.request), webhook.get_delivery_id(&content.request));
            deliveries.push(Delivery { item, event_type, id });
            Ok(())
        })
    }
}

fn decode_payload<T: DeserializeOwned>(webhook: &Webhook, content: &Content<'_>) -> Result<T, Reply> {
    let payload = webhook.get_payload(&content.request);
    if let Cow::Owned(payload) = &payload {
        content.meter.charge(payload.len())?;
    }
    // `Content-Type` is not signed, so its charset must not affect the item.
    let request = content.request.with_body(&payload);
    let mut items = Vec::new();
    json::decode(&Content { request, has_content_headers: false, keep_arrays: true, ..*content }, &mut items)?;
    match <[T; 1]>::try_from(items) {
        Ok([item]) => Ok(item),
        Err(items) => Err(Reply::text(400, format!("the payload has {} JSON values; a delivery has one", items.len()))),
    }
}
