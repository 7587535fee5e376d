//! What a port serves for GET and HEAD: pages, deferred handlers, feeds and the default health checks.
//!
//! A listener and the sinks that are attached to it share one table, so path precedence holds across all of them.

use std::fmt;
use std::sync::Arc;

use parking_lot::{Mutex, RwLock};

use super::auth::Auth;
use super::health::{Health, InputState, Probe};
use super::hook::run_hook;
use super::reply::Reply;
use super::reply_queue::Responder;
use super::request::Request;
use super::route_table::{RouteTable, validate_path};
use super::server::{Action, CompleteRequest, ServerHandle};
use crate::Context;

/// The `Allow` header of a path that has only a resource.
pub(crate) const RESOURCE_METHODS: &str = "GET, HEAD, OPTIONS";

/// A rule that can be extended after handlers have been added under it.
pub(crate) type SharedAuth = Arc<RwLock<Auth>>;

type RequestHandler = dyn Fn(&Request<'_>, Responder) + Send + Sync;

#[derive(Clone)]
pub(crate) enum Resource {
    Handler {
        /// Applied after the port's rule. If `None`, neither is applied.
        auth: Option<SharedAuth>,
        /// Whether a later page with an equivalent path replaces it.
        is_page: bool,
        /// Runs on the event loop.
        handle: Arc<RequestHandler>,
    },
    /// A WebSocket or SSE stream of this server.
    Feed(Arc<ServerHandle>),
    Probe(Probe),
}

impl Resource {
    fn get_kind_name(&self) -> &'static str {
        match self {
            Self::Handler { is_page: true, .. } => "a page",
            Self::Handler { .. } => "a query",
            Self::Feed(_) => "a stream",
            Self::Probe(_) => "a health check",
        }
    }
}

/// The resource that a request has matched.
#[derive(Clone)]
pub(crate) struct ResourceMatch {
    pub(crate) resource: Resource,
    pub(crate) path_pattern: Option<Arc<str>>,
    /// For an `OPTIONS` request, the `Allow` header of its reply.
    allowed_methods: Option<&'static str>,
}

pub(crate) struct Resources {
    /// `None` once the port has closed.
    table: RwLock<Option<RouteTable<Resource>>>,
    /// The first configuration error, which fails the start of the port's job.
    error: Mutex<Option<String>>,
    health: Arc<Health>,
}

impl Default for Resources {
    fn default() -> Self {
        let mut table = RouteTable::default();
        for (path, probe) in [("/livez", Probe::Liveness), ("/readyz", Probe::Readiness), ("/healthz", Probe::Health)] {
            table.insert(path, Resource::Probe(probe));
        }
        Self { table: RwLock::new(Some(table)), error: Mutex::default(), health: Arc::default() }
    }
}

impl fmt::Debug for Resources {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Resources").finish_non_exhaustive()
    }
}

impl Resources {
    /// Adds `resource`, or [reports an error](Self::report_error) if `path` is malformed or in use. Any resource
    /// replaces a health check, and a page replaces a page.
    pub(crate) fn insert(&self, path: &str, resource: Resource) {
        if let Err(error) = validate_path(path) {
            return self.report_error(error);
        }
        let mut guard = self.table.write();
        let Some(table) = guard.as_mut() else { return };
        match (table.get(path), &resource) {
            (None | Some(Resource::Probe(_)), _)
            | (Some(Resource::Handler { is_page: true, .. }), Resource::Handler { is_page: true, .. }) => {
                let replaced = table.insert(path, resource);
                // A page's closure can have a destructor that adds a page.
                drop(guard);
                drop(replaced);
            }
            (Some(existing), _) => {
                let (first, second) = (existing.get_kind_name(), resource.get_kind_name());
                self.report_error(format!("{path} is both {first} and {second}; give each its own path"));
            }
        }
    }

    /// Records a configuration error for [`add_job`](Self::add_job). Also logs it, since the job may have started.
    pub(crate) fn report_error(&self, error: String) {
        log::error!("{error}");
        self.error.lock().get_or_insert(error);
    }

    /// Includes the job of `cx` in the health checks. Returns the first configuration error, if there is one.
    pub(crate) fn add_job(&self, cx: &Context) -> Result<(), String> {
        self.error.lock().clone().map_or(Ok(()), Err)?;
        self.health.add_job(&cx.control);
        Ok(())
    }

    /// Drops every resource, and ignores later ones. This breaks the reference cycle of a page that holds its sink.
    pub(crate) fn close(&self) {
        let table = self.table.write().take();
        drop(table);
    }

    pub(crate) fn find(&self, request: &Request<'_>) -> Option<ResourceMatch> {
        let table = self.table.read();
        let (resource, path_pattern) = table.as_ref()?.find_with_pattern(request)?;
        Some(ResourceMatch { resource: resource.clone(), path_pattern: path_pattern.cloned(), allowed_methods: None })
    }

    /// Returns the health check that an `OPTIONS` request asks for, unless it is a CORS preflight request.
    ///
    /// HAProxy checks with `OPTIONS` unless it is given a method, and checks `/` unless it is given a path.
    pub(crate) fn find_options_probe(&self, request: &Request<'_>, methods: &'static str) -> Option<ResourceMatch> {
        let probe = match self.find(request).map(|found| found.resource) {
            _ if request.header_bytes("origin").is_some() => return None,
            Some(Resource::Probe(probe)) => probe,
            _ if matches!(request.raw_path(), "/" | "*") => Probe::Readiness,
            _ => return None,
        };
        Some(ResourceMatch { resource: Resource::Probe(probe), path_pattern: None, allowed_methods: Some(methods) })
    }

    /// Serves `request` from the resource that it has matched. A feed's connection is transferred to its server.
    pub(crate) fn serve<U>(
        &self,
        found: ResourceMatch,
        request: &CompleteRequest<'_>,
        port_auth: &Auth,
        input: InputState,
    ) -> Action<U> {
        let ResourceMatch { resource, path_pattern, allowed_methods } = found;
        match resource {
            Resource::Feed(server) if server.transfers.is_open() => return Action::Transfer(server),
            Resource::Feed(_) => return Action::Respond(Reply::unavailable("the feed has stopped")),
            Resource::Probe(probe) => {
                let responder = request.create_responder();
                self.health.check(probe, input, move |is_ok| responder.send(build_probe_reply(is_ok, allowed_methods)));
            }
            Resource::Handler { auth, handle, .. } => {
                let view = request.view().with_path_pattern(path_pattern.as_ref());
                let auth = auth.map(|auth| port_auth.clone().and(auth.read().clone())).unwrap_or_default();
                let principal = match auth.check(&view) {
                    Ok(principal) => principal,
                    Err(denied) => return Action::Respond(denied.into()),
                };
                let view = view.with_principal(principal.as_ref());
                run_hook("a request handler", || handle(&view, request.create_responder()));
            }
        }
        Action::Defer
    }
}

/// The reply has no details, because its client has presented no credentials.
pub(crate) fn build_probe_reply(is_ok: bool, allowed_methods: Option<&str>) -> Reply {
    let reply = match (is_ok, allowed_methods) {
        (true, Some(methods)) => Reply::new(204).header("Allow", methods),
        (true, None) => Reply::text(200, "ok"),
        (false, _) => Reply::unavailable("unavailable"),
    };
    reply.header("Cache-Control", "no-store")
}
