//! Creating, reading, listing and deleting topics and subscriptions.

use std::time::{Duration, Instant};

use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Serialize;
use serde::de::{DeserializeOwned, IgnoredAny};
use ureq::http::Method;

use super::name::{Kind, Name};
use super::rpc_client::Call;
use super::wire::write_json;
use super::{Client, Code, Error, Subscription, SubscriptionSettings, Topic, TopicSettings};

/// How long an admin call is retried.
const ADMIN_TIMEOUT: Duration = Duration::from_secs(60);

/// Admin calls. Each retries transient errors for up to 60 s. Creating a resource that exists fails with
/// [`Code::AlreadyExists`]. Getting or deleting one that does not exist fails with [`Code::NotFound`].
impl Client {
    /// Creates a topic.
    pub fn create_topic(&self, topic: &str) -> Result<Topic, Error> {
        self.create_topic_with(topic, &TopicSettings::default())
    }

    /// Creates a topic with these settings.
    pub fn create_topic_with(&self, topic: &str, settings: &TopicSettings) -> Result<Topic, Error> {
        self.create(&self.resolve_name(Kind::Topic, topic)?, settings)
    }

    /// Reads a topic.
    pub fn get_topic(&self, topic: &str) -> Result<Topic, Error> {
        self.get(Kind::Topic, topic)
    }

    /// All the topics of the project.
    pub fn list_topics(&self) -> Result<Vec<Topic>, Error> {
        self.list(&format!("projects/{}/topics", self.project()))
    }

    /// Deletes a topic. Its subscriptions stay, and receive no further messages.
    pub fn delete_topic(&self, topic: &str) -> Result<(), Error> {
        self.delete(Kind::Topic, topic)
    }

    /// Creates a pull subscription to `topic`, with an ack deadline of 10 s. It gets what is published from now on.
    pub fn create_subscription(&self, topic: &str, subscription: &str) -> Result<Subscription, Error> {
        self.create_subscription_with(topic, subscription, &SubscriptionSettings::default())
    }

    /// Creates a subscription to `topic` with these settings.
    pub fn create_subscription_with(
        &self,
        topic: &str,
        subscription: &str,
        settings: &SubscriptionSettings,
    ) -> Result<Subscription, Error> {
        let name = self.resolve_name(Kind::Subscription, subscription)?;
        let mut settings = settings.clone();
        if let Some(dead_letter) = &mut settings.dead_letter {
            dead_letter.topic = self.resolve_name(Kind::Topic, &dead_letter.topic)?.to_string();
        }
        let topic = self.resolve_name(Kind::Topic, topic)?.to_string();
        self.create(&name, &Subscription { name: name.to_string(), topic, settings })
    }

    /// Reads a subscription.
    pub fn get_subscription(&self, subscription: &str) -> Result<Subscription, Error> {
        self.get(Kind::Subscription, subscription)
    }

    /// All the subscriptions of the project.
    pub fn list_subscriptions(&self) -> Result<Vec<Subscription>, Error> {
        self.list(&format!("projects/{}/subscriptions", self.project()))
    }

    /// The full names of a topic's subscriptions, in any project.
    pub fn list_topic_subscriptions(&self, topic: &str) -> Result<Vec<String>, Error> {
        self.list(&self.resolve_name(Kind::Topic, topic)?.get_path("/subscriptions"))
    }

    /// Deletes a subscription, and the messages that wait in it.
    pub fn delete_subscription(&self, subscription: &str) -> Result<(), Error> {
        self.delete(Kind::Subscription, subscription)
    }

    fn create<T: DeserializeOwned>(&self, name: &Name, resource: &impl Serialize) -> Result<T, Error> {
        let mut body = Vec::new();
        write_json(&mut body, resource);
        self.call_admin(Method::PUT, &name.get_path(""), Some(&body))
            .map_err(|e| e.context(format_args!("creating {name}")))
    }

    fn get<T: DeserializeOwned>(&self, kind: Kind, name: &str) -> Result<T, Error> {
        let name = self.resolve_name(kind, name)?;
        self.call_admin(Method::GET, &name.get_path(""), None).map_err(|e| e.context(format_args!("reading {name}")))
    }

    fn delete(&self, kind: Kind, name: &str) -> Result<(), Error> {
        let name = self.resolve_name(kind, name)?;
        let deleted = self.call_admin::<IgnoredAny>(Method::DELETE, &name.get_path(""), None);
        deleted.map(drop).map_err(|e| e.context(format_args!("deleting {name}")))
    }

    fn list<T: DeserializeOwned>(&self, path: &str) -> Result<Vec<T>, Error> {
        #[derive(serde::Deserialize)]
        struct Page<T> {
            #[serde(default = "Vec::new", alias = "topics", alias = "subscriptions")]
            items: Vec<T>,
            #[serde(default, rename = "nextPageToken")]
            next: String,
        }

        let (mut all, mut url) = (Vec::new(), path.to_owned());
        loop {
            let page: Page<T> =
                self.call_admin(Method::GET, &url, None).map_err(|e| e.context(format_args!("listing {path}")))?;
            all.extend(page.items);
            if page.next.is_empty() {
                return Ok(all);
            }
            let next = format!("{path}?pageToken={}", utf8_percent_encode(&page.next, NON_ALPHANUMERIC));
            if next == url {
                return Err(Error::new(Code::Internal, format!("listing {path}: the service repeats a page")));
            }
            url = next;
        }
    }

    fn call_admin<T: DeserializeOwned>(&self, method: Method, path: &str, body: Option<&[u8]>) -> Result<T, Error> {
        self.rpc.call(&Call::new(method, path, body), Instant::now() + ADMIN_TIMEOUT)
    }
}
