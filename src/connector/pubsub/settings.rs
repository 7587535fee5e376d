//! Topics and subscriptions with their settings, in the shape that the REST API gives them.

use std::collections::BTreeMap;
use std::ops::Not;
use std::time::Duration;

use serde::{Deserialize, Deserializer, Serialize};

/// A topic.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Topic {
    /// The full name, `projects/{project}/topics/{id}`.
    #[serde(default)]
    pub name: String,
    /// How it is set up.
    #[serde(flatten)]
    pub settings: TopicSettings,
}

/// The settings of a topic.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct TopicSettings {
    /// Labels, for billing and search. Default: none.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub labels: BTreeMap<String, String>,
    /// How long the topic itself keeps messages, from 10 minutes to 31 days. Default: it keeps none.
    #[serde(rename = "messageRetentionDuration", with = "seconds", skip_serializing_if = "Option::is_none")]
    pub retention: Option<Duration>,
}

/// A subscription.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Subscription {
    /// The full name, `projects/{project}/subscriptions/{id}`.
    #[serde(default)]
    pub name: String,
    /// The full name of its topic, or `_deleted-topic_`.
    #[serde(default)]
    pub topic: String,
    /// How it is set up.
    #[serde(flatten)]
    pub settings: SubscriptionSettings,
}

/// The settings of a subscription.
///
/// ```
/// use spoutline::pubsub::SubscriptionSettings;
///
/// let settings = SubscriptionSettings { ack_deadline_seconds: 600, ordered: true, ..Default::default() };
/// ```
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct SubscriptionSettings {
    /// The seconds that a delivery may go without an ack or an extension, from 10 to 600. Default: 10.
    pub ack_deadline_seconds: u32,
    /// Whether messages with the same ordering key are delivered in order. Default: no.
    #[serde(rename = "enableMessageOrdering", skip_serializing_if = "Not::not")]
    pub ordered: bool,
    /// Whether a confirmed ack rules out redelivery. Default: no.
    #[serde(rename = "enableExactlyOnceDelivery", skip_serializing_if = "Not::not")]
    pub exactly_once: bool,
    /// Delivers only the messages that match, such as `attributes.kind = "order"`. Default: empty, so all.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub filter: String,
    /// Labels, for billing and search. Default: none.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub labels: BTreeMap<String, String>,
    /// Whether acked messages are kept too, for replay. Default: no.
    #[serde(rename = "retainAckedMessages", skip_serializing_if = "Not::not")]
    pub retain_acked: bool,
    /// How long messages are kept, from 10 minutes to 31 days. Default: the service's 7 days.
    #[serde(rename = "messageRetentionDuration", with = "seconds", skip_serializing_if = "Option::is_none")]
    pub retention: Option<Duration>,
    /// When the service deletes the subscription for being idle. Default: the service's 31 days.
    #[serde(rename = "expirationPolicy", skip_serializing_if = "Option::is_none")]
    pub expiration: Option<Expiration>,
    /// The dead-letter policy for messages that keep failing. Default: none, so they are redelivered indefinitely.
    #[serde(rename = "deadLetterPolicy", skip_serializing_if = "Option::is_none")]
    pub dead_letter: Option<DeadLetter>,
    /// How long the service waits before a redelivery. Default: not at all.
    #[serde(rename = "retryPolicy", skip_serializing_if = "Option::is_none")]
    pub retry: Option<RetryPolicy>,
    /// Has the service POST each message to a URL. Default: subscribers pull.
    #[serde(
        rename = "pushConfig",
        deserialize_with = "deserialize_push_config",
        skip_serializing_if = "Option::is_none"
    )]
    pub push: Option<PushSettings>,
}

impl Default for SubscriptionSettings {
    fn default() -> Self {
        Self {
            ack_deadline_seconds: 10,
            ordered: false,
            exactly_once: false,
            filter: String::new(),
            labels: BTreeMap::new(),
            retain_acked: false,
            retention: None,
            expiration: None,
            dead_letter: None,
            retry: None,
            push: None,
        }
    }
}

/// When an idle subscription is deleted.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Expiration {
    /// The idle time after which the subscription is deleted: at least a day. `None` means never.
    #[serde(rename = "ttl", with = "seconds", skip_serializing_if = "Option::is_none")]
    pub after: Option<Duration>,
}

/// The dead-letter policy for messages that keep failing.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct DeadLetter {
    /// The topic, by id or full name. Pub/Sub's service account must be allowed to publish there.
    #[serde(rename = "deadLetterTopic")]
    pub topic: String,
    /// The approximate number of deliveries after which a message goes to `topic`, from 5 to 100. 0 means 5.
    #[serde(rename = "maxDeliveryAttempts")]
    pub max_attempts: u32,
}

/// The service's exponential backoff before a redelivery.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct RetryPolicy {
    /// The shortest delay, up to 600 s. Default: 10 s.
    #[serde(with = "seconds", skip_serializing_if = "Option::is_none")]
    pub minimum_backoff: Option<Duration>,
    /// The longest delay, up to 600 s. Default: 600 s.
    #[serde(with = "seconds", skip_serializing_if = "Option::is_none")]
    pub maximum_backoff: Option<Duration>,
}

/// Where and how the service pushes.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PushSettings {
    /// The URL to POST to.
    #[serde(rename = "pushEndpoint")]
    pub endpoint: String,
    /// Has each push carry an OIDC token. Default: none.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub oidc_token: Option<OidcToken>,
    /// Sends the bare payload in place of the JSON envelope. Default: the envelope.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub no_wrapper: Option<NoWrapper>,
}

/// The OIDC token that a push carries.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct OidcToken {
    /// The service account that the token names.
    pub service_account_email: String,
    /// The token's audience. Default: empty, which means the endpoint.
    pub audience: String,
}

/// The settings of a push without an envelope.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct NoWrapper {
    /// Whether the attributes, id and publish time travel as headers. Default: no.
    pub write_metadata: bool,
}

/// Durations as Google writes them: `"600s"`, `"0.5s"`.
mod seconds {
    use std::time::Duration;

    use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

    pub(super) fn serialize<S: Serializer>(duration: &Option<Duration>, serializer: S) -> Result<S::Ok, S::Error> {
        let text = duration.map(|duration| match duration.subsec_nanos() {
            0 => format!("{}s", duration.as_secs()),
            nanos => format!("{}.{nanos:09}s", duration.as_secs()),
        });
        text.serialize(serializer)
    }

    pub(super) fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Duration>, D::Error> {
        let parse = |text: String| {
            let duration =
                text.strip_suffix('s').and_then(|number| Duration::try_from_secs_f64(number.parse().ok()?).ok());
            duration.ok_or_else(|| de::Error::custom(format!("{text:?} is not a duration such as \"600s\"")))
        };
        Option::deserialize(deserializer)?.map(parse).transpose()
    }
}

/// Deserializes `pushConfig`. A pull subscription has an empty one, which becomes `None`.
fn deserialize_push_config<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<PushSettings>, D::Error> {
    Ok(Option::<PushSettings>::deserialize(deserializer)?.filter(|push| !push.endpoint.is_empty()))
}
