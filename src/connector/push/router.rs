//! Routes a request to a stream or an error reply.

use std::sync::Arc;
use std::time::SystemTime;

use super::dialect::{Dialect, is_http_1_0};
use super::feed::Feed;
use super::framing::Protocol;
use super::incoming_queue::ClientId;
use super::passive::is_passive_request;
use super::settings::{PathSettings, Routing};
use super::state::SinkState;
use super::subscribe_request::{SubscribeRequest, normalize_topics};
use super::topics::{MAX_NAME_BYTES, WILDCARD_NAME};
use crate::http::{Auth, Denied, Principal, Reply, Request, RequestInfo, RouteTable};

/// A client that has been admitted to a stream, until the server hands its socket to `Handler::upgrade`.
#[derive(Debug)]
pub(super) struct Admission {
    pub(super) id: ClientId,
    /// The index of the path's feed.
    pub(super) feed_index: usize,
    pub(super) protocol: Protocol,
    pub(super) options: SubscribeRequest,
    /// The client's upgrade request. Kept only if its WebSocket messages are commands or go to a spout.
    pub(super) request: Option<RequestInfo>,
    pub(super) principal: Option<Principal>,
}

#[derive(Default)]
pub(super) struct Router {
    /// The index of the feed of each path that streams.
    pub(super) streams: RouteTable<usize>,
    pub(super) state: Arc<SinkState>,
    pub(super) auth: Auth,
    pub(super) last_client_id: u64,
    /// The WebSocket subprotocols that a handshake may select.
    pub(super) subprotocols: Vec<String>,
}

impl Router {
    /// Authorizes `request`, and admits it to one of `feeds`. `Err` has any other reply.
    pub(super) fn route(&mut self, request: &Request<'_>, feeds: &[Feed]) -> Result<(Reply, Admission), Reply> {
        self.last_client_id += 1;
        let principal = self.auth.check(request)?;
        let &feed_index =
            self.streams.find(request).ok_or_else(|| Reply::text(404, "nothing is served at this path"))?;
        self.admit(&request.with_principal(principal.as_ref()), feed_index, &feeds[feed_index])
    }

    fn admit(&self, request: &Request<'_>, feed_index: usize, feed: &Feed) -> Result<(Reply, Admission), Reply> {
        let (id, settings) = (ClientId(self.last_client_id), &feed.broadcaster.settings);
        let principal = request.principal().cloned();
        if principal.as_ref().and_then(Principal::expires_at).is_some_and(|at| at <= SystemTime::now()) {
            return Err(Denied::unauthorized("the credential has expired").into());
        }
        let last_event_id = request.header_bytes("last-event-id").map(String::from_utf8_lossy);
        let mut options = SubscribeRequest::parse(request.raw_query(), last_event_id.as_deref())
            .map_err(|cause| Reply::text(400, cause))?;
        let protocol = match request.header("upgrade").is_some_and(|offer| offer.eq_ignore_ascii_case("websocket")) {
            true if options.envelope => Protocol::Envelope,
            true => Protocol::Plain,
            false => Protocol::Sse,
        };
        let head = match (protocol, settings.supports(protocol)) {
            (Protocol::Sse, true) => build_sse_head(),
            (Protocol::Sse, false) => {
                return Err(Reply::text(426, "this path is WebSocket only").header("Upgrade", "websocket"));
            }
            (_, true) => accept_websocket(request, &self.subprotocols)?,
            (_, false) => return Err(Reply::text(400, "this path is SSE only")),
        };

        if let Some(topic) = request.param("topic") {
            if options.topics.iter().any(|other| *other != topic) {
                return Err(Reply::text(400, "the path names the topic; remove the `topic` parameter"));
            }
            options.topics = normalize_topics(vec![topic.into()]).map_err(|cause| Reply::text(400, cause))?;
        }
        match settings.routing {
            Routing::Topics if options.topics.is_empty() && settings.has_private_topics => {
                options.topics.push(get_private_topic(request)?.into())
            }
            // An SSE client cannot subscribe later.
            Routing::Topics if options.topics.is_empty() && protocol == Protocol::Sse => {
                options.topics.push(WILDCARD_NAME.into())
            }
            Routing::Topics => {}
            _ if options.topics.iter().any(|topic| topic != WILDCARD_NAME) => {
                return Err(Reply::text(400, "this path has no topics"));
            }
            Routing::Broadcast => options.topics = vec![WILDCARD_NAME.into()],
            Routing::Direct => {
                options = SubscribeRequest { topics: vec![id.to_string()], ..SubscribeRequest::default() }
            }
        }
        if settings.routing == Routing::Topics {
            self.authorize_topics(request, settings, &options.topics)?;
        }
        if request.method() == "HEAD" {
            return Err(head);
        }
        options.is_passive = settings.holds_items && protocol == Protocol::Sse && is_passive_request(request);
        if protocol == Protocol::Sse {
            options.dialect = Dialect::detect(request);
        }
        let head = if protocol == Protocol::Sse { head.header("Connection", "close") } else { head };
        let head = if options.dialect.is_chunked { head.header("Transfer-Encoding", "chunked") } else { head };
        let has_receiver = settings.routing == Routing::Topics || feed.path.incoming.is_open();
        let request = (has_receiver && protocol != Protocol::Sse).then(|| request.to_info());
        Ok((head, Admission { id, feed_index, protocol, options, request, principal }))
    }

    /// Applies the authorization rule to each topic. `*` would bypass a denylist rule, so it needs `allow_wildcard`.
    pub(super) fn authorize_topics(
        &self,
        request: &Request<'_>,
        settings: &PathSettings,
        topics: &[String],
    ) -> Result<(), Denied> {
        topics.iter().try_for_each(|topic| {
            if settings.has_private_topics && topic != get_private_topic(request)? {
                return Err(Denied::forbidden("a client of this path has only the topic named after its principal"));
            } else if topic == WILDCARD_NAME && !settings.allows_wildcard && !self.auth.allows_all() {
                return Err(Denied::forbidden("`*` is not allowed; name each topic, as in ?topic=a&topic=b"));
            }
            self.auth.check(&request.with_topic(Some(topic))).map(drop)
        })
    }
}

/// Returns the only topic that the client may have on a path with private topics.
fn get_private_topic<'a>(request: &Request<'a>) -> Result<&'a str, Denied> {
    match request.principal().map(Principal::name) {
        None => Err(Denied::forbidden("this path needs a credential that names a principal")),
        Some(name) if name.is_empty() || name == WILDCARD_NAME || name.len() > MAX_NAME_BYTES => {
            Err(Denied::forbidden(format!("a principal's name must have 1 to {MAX_NAME_BYTES} bytes, and not be `*`")))
        }
        Some(name) => Ok(name),
    }
}

fn build_sse_head() -> Reply {
    Reply::new(200)
        .header("Content-Type", "text/event-stream; charset=utf-8")
        .header("Cache-Control", "no-cache, no-store, no-transform")
        .header("X-Accel-Buffering", "no")
        .header("X-Content-Type-Options", "nosniff")
}

fn accept_websocket(request: &Request<'_>, subprotocols: &[String]) -> Result<Reply, Reply> {
    let reject = |cause: &dyn std::fmt::Display| {
        Reply::text(400, format!("bad WebSocket handshake: {cause}")).header("Sec-WebSocket-Version", "13")
    };
    let version = if is_http_1_0(request) { http::Version::HTTP_10 } else { http::Version::HTTP_11 };
    let builder = http::Request::builder().method(request.method()).version(version);
    let builder = request.headers().fold(builder, |builder, (name, value)| builder.header(name, value));
    let offer = builder.body(()).map_err(|error| reject(&error))?;
    let accepted = tungstenite::handshake::server::create_response(&offer).map_err(|error| reject(&error))?;
    let key = accepted.headers().get("sec-websocket-accept").and_then(|key| key.to_str().ok()).unwrap_or_default();
    let head = Reply::new(101).header("Upgrade", "websocket").header("Connection", "Upgrade");
    let head = head.header("Sec-WebSocket-Accept", key);
    let lists = offer.headers().get_all("sec-websocket-protocol").iter().filter_map(|list| list.to_str().ok());
    let mut offered_names = lists.flat_map(|list| list.split(',')).map(str::trim);
    Ok(match offered_names.find(|offered| subprotocols.iter().any(|name| name == offered)) {
        Some(name) => head.header("Sec-WebSocket-Protocol", name),
        None => head,
    })
}
