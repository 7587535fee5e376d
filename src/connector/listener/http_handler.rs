//! The listener's [`Handler`]: routes each request on the event loop, and defers it to a request processor.
//!
//! GET and HEAD requests go to the port's resources, and never wait behind a request processor.

use std::convert::Infallible;
use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::time::{Duration, Instant};

use mio::Registry;

use super::endpoint::Endpoint;
use super::processor::{RequestProcessor, RoutedRequest};
use super::state::ListenerState;
use super::streaming::{check_streaming_head, check_streaming_piece};
use super::worker::WorkerLink;
use crate::http::server::{Action, CompleteRequest, Handler, UploadLimits, WAKE_TOKEN};
use crate::http::{
    Auth, Cors, Head, InputState, RESOURCE_METHODS, Reply, Request, RequestId, Resource, ResourceMatch, RouteTable,
};

/// The maximum body of a GET or HEAD request, which is read before the request is authorized.
const MAX_GET_BODY_BYTES: usize = 16 << 10;
/// The most pipelined queries of one connection that are in progress together.
const MAX_PIPELINED_QUERIES: usize = 16;
/// How long a 503 from an unhealthy job fails the readiness check. Traffic then resumes, and tests the job again.
const REFUSAL_PERIOD: Duration = Duration::from_secs(10);

/// The result of routing. An `index` is that of a route's endpoint.
#[derive(Clone)]
pub(super) enum Target {
    Route { index: usize },
    StreamingRoute { index: usize, expires_at: Option<Instant> },
    Resource(ResourceMatch),
}

/// Where requests are decoded.
pub(super) enum Processors {
    /// On the event loop's thread.
    Inline(RequestProcessor),
    Workers(Vec<WorkerLink>),
}

pub(super) struct ListenerHandler {
    state: Arc<ListenerState>,
    processors: Processors,
    /// A copy of the state's endpoints.
    endpoints: Vec<Arc<Endpoint>>,
    /// Indexes into `endpoints`.
    routes: RouteTable<usize>,
    /// The listener's rule. Each endpoint's own rule already includes it.
    auth: Auth,
    max_body_items: usize,
    /// When the job last refused a request.
    refused_at: Option<Instant>,
    is_stopping: bool,
}

impl ListenerHandler {
    pub(super) fn new(state: Arc<ListenerState>, processors: Processors, auth: Auth, max_body_items: usize) -> Self {
        let (endpoints, routes) = Default::default();
        Self { state, processors, endpoints, routes, auth, max_body_items, refused_at: None, is_stopping: false }
    }

    /// Adds the routes that have been opened since the last call.
    #[inline]
    fn refresh_routes(&mut self) {
        if self.state.endpoint_count.load(Acquire) > self.endpoints.len() {
            for endpoint in self.state.list_endpoints().into_iter().skip(self.endpoints.len()) {
                self.routes.insert(&endpoint.options.path, self.endpoints.len());
                self.endpoints.push(endpoint);
            }
        }
    }

    /// Checks the head of a POST or PUT request for the endpoint at `index`.
    #[inline]
    fn route_to_endpoint(&self, index: usize, request: &Request<'_>) -> Result<Target, Reply> {
        if self.is_stopping {
            return Err(Reply::stopping());
        }
        let options = &self.endpoints[index].options;
        let target = match options.is_streaming {
            true => Target::StreamingRoute { index, expires_at: check_streaming_head(&options.auth, request)? },
            false => options.auth.check_head(request).map(|()| Target::Route { index })?,
        };
        if options.active.load(Relaxed) { Ok(target) } else { Err(Reply::unavailable("the topology is deactivated")) }
    }

    /// Routes a request that is not a POST or PUT to a route.
    fn route_to_resource(&self, request: &Request<'_>, cors: &Cors) -> Result<ResourceMatch, Reply> {
        let (resources, method) = (&self.state.resources, request.method());
        let (methods, advice) = match (resources.find(request), self.routes.find(request)) {
            (Some(found), _) if matches!(method, "GET" | "HEAD") => return Ok(found),
            (Some(_), Some(_)) => ("GET, HEAD, POST, PUT, OPTIONS", Some("use GET, or send items with POST or PUT")),
            (Some(_), None) => (RESOURCE_METHODS, Some("this path takes no items; use GET")),
            (None, Some(_)) => ("POST, PUT, OPTIONS", Some("send items with POST or PUT")),
            (None, None) => ("OPTIONS", None),
        };
        if method == "OPTIONS"
            && let Some(probe) = resources.find_options_probe(request, methods)
        {
            return Ok(probe);
        }
        Err(match advice {
            None => Reply::text(404, format!("no route has the path {:.200}", request.raw_path())),
            Some(_) if method == "OPTIONS" => cors.build_preflight_reply(request, methods),
            Some(advice) => Reply::text(405, advice).header("Allow", methods),
        })
    }

    fn get_input_state(&self, now: Instant) -> InputState {
        if self.is_stopping || self.endpoints.iter().any(|endpoint| !endpoint.options.active.load(Relaxed)) {
            InputState::Closed
        } else if self.refused_at.is_some_and(|refused_at| now < refused_at + REFUSAL_PERIOD) {
            InputState::Refusing
        } else {
            InputState::Accepting
        }
    }
}

/// Returns 413 unless `request` declares a body of at most [`MAX_GET_BODY_BYTES`].
fn check_body_size(request: &Request<'_>) -> Result<(), Reply> {
    let length = request.header("content-length").map_or(0, |length| length.parse().unwrap_or(usize::MAX));
    if length > MAX_GET_BODY_BYTES || request.header_bytes("transfer-encoding").is_some() {
        let limit = format!("a Content-Length of at most {MAX_GET_BODY_BYTES}");
        return Err(Reply::text(413, format!("the body of a {} request needs {limit}", request.method())));
    }
    Ok(())
}

impl Handler for ListenerHandler {
    type Route = Target;
    type Upgrade = Infallible;

    fn route(&mut self, request: &Request<'_>, cors: &Cors) -> Result<Target, Reply> {
        self.refresh_routes();
        if matches!(request.method(), "POST" | "PUT")
            && let Some((&index, path_pattern)) = self.routes.find_with_pattern(request)
        {
            return self.route_to_endpoint(index, &request.with_path_pattern(path_pattern));
        }
        let found = self.route_to_resource(request, cors)?;
        check_body_size(request).map(|()| Target::Resource(found))
    }

    fn get_upload_limits(&self, target: &Target) -> Option<UploadLimits> {
        let Target::StreamingRoute { expires_at, .. } = *target else { return None };
        Some(UploadLimits { max_piece_lines: self.max_body_items, expires_at })
    }

    #[inline]
    fn get_pipeline_limit(&self, target: &Target) -> Option<usize> {
        let Target::Resource(ResourceMatch { resource: Resource::Handler { is_page, .. }, .. }) = target else {
            return None;
        };
        Some(if *is_page { 1 } else { MAX_PIPELINED_QUERIES })
    }

    fn handle(&mut self, target: Target, request: CompleteRequest<'_>) -> Action<Infallible> {
        let route = match target {
            Target::Route { index } => index,
            Target::StreamingRoute { index, .. } => match check_streaming_piece(request.view().body()) {
                Ok(()) => index,
                Err(reply) => return Action::Respond(reply),
            },
            Target::Resource(found) => {
                let input = self.get_input_state(request.now);
                return self.state.resources.serve(found, &request, &self.auth, input);
            }
        };
        let Head { has_content_headers, has_idempotency_key, .. } = *request.head;
        let routed = RoutedRequest { request_id: request.id, route, has_content_headers, has_idempotency_key };
        match &mut self.processors {
            Processors::Inline(processor) => processor.process(routed, request.view(), None, request.now),
            Processors::Workers(links) => {
                // All requests of a connection go to one worker, which keeps its items in order.
                let index = request.id.connection % links.len();
                if links[index].push(routed, request.view()) {
                    links[index].send_large_body(request.into_body());
                }
            }
        }
        Action::Defer
    }

    fn on_reply(&mut self, request_id: RequestId, reply: &Reply, now: Instant) {
        if reply.is_refusal() {
            self.refused_at = Some(now);
        }
        self.state.memory.release_request(request_id.serial);
    }

    fn prepare_poll(&mut self, registry: &Registry, _may_block: bool) -> io::Result<Option<Instant>> {
        match &mut self.processors {
            Processors::Inline(processor) => Ok(processor.get_deadline()),
            Processors::Workers(links) => {
                links.iter_mut().try_for_each(|link| link.update_registration(registry, WAKE_TOKEN))?;
                Ok(None)
            }
        }
    }

    fn flush(&mut self, now: Instant) -> io::Result<()> {
        match &mut self.processors {
            Processors::Inline(processor) => processor.flush(now),
            Processors::Workers(links) => links.iter_mut().try_for_each(WorkerLink::flush)?,
        }
        Ok(())
    }

    /// A connection whose replies were written in this iteration may have read further requests.
    fn end_iteration(&mut self, now: Instant, _: &Registry) -> io::Result<()> {
        self.flush(now)
    }

    fn on_stop(&mut self) {
        self.is_stopping = true;
    }
}
