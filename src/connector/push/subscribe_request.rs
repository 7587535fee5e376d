//! A client's subscription options: in its query string, and in commands on an open WebSocket.

use serde::Deserialize;

use super::dialect::Dialect;
use super::topics::{MAX_NAME_BYTES, WILDCARD_NAME};

/// The most topics that one client may have.
pub(super) const MAX_TOPICS: usize = 1024;

/// The start position of a client that is not resuming.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Start {
    /// At the items that are held for a first client, if there are any.
    #[default]
    Held,
    Now,
    Backlog,
    Latest,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct SubscribeRequest {
    pub(super) start: Start,
    /// The id of the last item that the client has received, unparsed.
    pub(super) after: Option<String>,
    pub(super) envelope: bool,
    /// Whether the request is passive, such as a browser prefetch, and so must leave held items held.
    pub(super) is_passive: bool,
    /// The default for a WebSocket.
    pub(super) dialect: Dialect,
    /// Either `*` alone, or named topics.
    pub(super) topics: Vec<String>,
}

impl SubscribeRequest {
    /// Parses a query string. Unknown parameters are ignored, because the authorization hook may use them.
    ///
    /// A client reconnects to the same URL with a newer id, so the header `last_event_id`, and then a polyfill's
    /// parameter for it, take precedence over `after`.
    pub(super) fn parse(query: &str, last_event_id: Option<&str>) -> Result<Self, String> {
        let (mut options, mut polyfill_id) = (SubscribeRequest::default(), None);
        for (name, value) in form_urlencoded::parse(query.as_bytes()) {
            match (name.to_ascii_lowercase().as_str(), value.to_ascii_lowercase().as_str()) {
                ("from", "now") => options.start = Start::Now,
                ("from", "backlog") => options.start = Start::Backlog,
                ("from", "latest") => options.start = Start::Latest,
                ("from", _) => {
                    return Err("`from` must be now, backlog or latest; to resume, use `after`".into());
                }
                ("envelope", "" | "1" | "true") => options.envelope = true,
                ("envelope", "0" | "false") => options.envelope = false,
                ("envelope", _) => return Err("`envelope` must be true or false".into()),
                ("after", _) => options.after = Some(value.into_owned()),
                ("topic", _) => options.topics.push(value.into_owned()),
                (name, id) if is_last_event_id_parameter(name) && !id.is_empty() => {
                    polyfill_id = Some(value.into_owned());
                }
                _ => {}
            }
        }
        let ids = [last_event_id.map(str::to_owned), polyfill_id, options.after];
        options.after = ids.into_iter().flatten().find(|id| !id.trim().is_empty());
        options.topics = normalize_topics(options.topics)?;
        Ok(options)
    }
}

/// Matches the lower-case forms of `lastEventId`, `last_event_id`, `Last-Event-ID` and `evs_last_event_id`.
fn is_last_event_id_parameter(name: &str) -> bool {
    matches!(name, "lasteventid" | "last_event_id" | "last-event-id" | "evs_last_event_id")
}

/// Checks the limits on `topics`, and removes empty, duplicate and redundant names.
pub(super) fn normalize_topics(mut topics: Vec<String>) -> Result<Vec<String>, String> {
    if topics.len() > MAX_TOPICS || topics.iter().any(|topic| topic.len() > MAX_NAME_BYTES) {
        return Err(format!("a client may have {MAX_TOPICS} topics of {MAX_NAME_BYTES} bytes each"));
    }
    let has_wildcard = topics.iter().any(|topic| topic == WILDCARD_NAME);
    topics.retain(|topic| if has_wildcard { topic == WILDCARD_NAME } else { !topic.is_empty() });
    topics.sort_unstable();
    topics.dedup();
    Ok(topics)
}

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Command {
    Subscribe(Vec<String>),
    Unsubscribe(Vec<String>),
}

impl Command {
    /// Parses `{"subscribe": NAMES}` or `{"unsubscribe": NAMES}`. Returns `None` if `text` is not a command.
    pub(super) fn parse(text: &str) -> Option<Result<Self, String>> {
        #[derive(Deserialize)]
        #[serde(rename_all = "lowercase")]
        enum RawCommand<'a> {
            Subscribe(#[serde(borrow)] &'a serde_json::value::RawValue),
            Unsubscribe(#[serde(borrow)] &'a serde_json::value::RawValue),
        }

        let (command, names): (fn(Vec<String>) -> Self, _) = match serde_json::from_str(text).ok()? {
            RawCommand::Subscribe(names) => (Command::Subscribe, names.get()),
            RawCommand::Unsubscribe(names) => (Command::Unsubscribe, names.get()),
        };
        let names = serde_json::from_str(names).or_else(|_| serde_json::from_str(names).map(|name| vec![name]));
        Some(
            names
                .map_err(|_| "topics must be a string or an array of strings".to_owned())
                .and_then(normalize_topics)
                .map(command),
        )
    }
}
