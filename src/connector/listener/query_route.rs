//! A GET route that answers from a stage's state.

use std::sync::Arc;

use super::HttpListener;
use crate::http::{Auth, Denied, Reply, Request, Response, run_hook};
use crate::window::{Key, Query, QueryError};

/// # Queries
impl HttpListener {
    /// Serves GET and HEAD at `path` with the value that `query` reads. Call it before the job starts.
    ///
    /// `get_key` receives each request that passes the listener's [`auth`](Self::auth), with its
    /// [path parameters](Request::param) and [principal](Request::principal). It runs on the event loop, and `respond`
    /// runs in the task that owns the key, so neither may block. A panic in either gives 500.
    ///
    /// A query that times out gets 504, and one that the stage cannot accept 503. Each response has
    /// `Cache-Control: no-store`, unless `respond` sets that header.
    ///
    /// ```
    /// use spoutline::net::{Denied, Response};
    /// use spoutline::HttpListener;
    /// use spoutline::window::Query;
    ///
    /// let (listener, totals) = (HttpListener::bind(0)?, Query::<u32, u64>::new());
    /// listener.query(
    ///     "/shops/{shop}/total",
    ///     &totals,
    ///     |request| request.param("shop").and_then(|id| id.parse().ok()).ok_or(Denied::bad_request("invalid shop")),
    ///     |total| Response::json(&total),
    /// );
    /// # Ok::<(), spoutline::Error>(())
    /// ```
    pub fn query<K: Key, V: Send + 'static>(
        &self,
        path: &str,
        query: &Query<K, V>,
        get_key: impl Fn(&Request<'_>) -> Result<K, Denied> + Send + Sync + 'static,
        respond: impl Fn(V) -> Response + Send + Sync + 'static,
    ) {
        // The stage keeps the port open, so the listener needs no other route.
        let (mut lease, mut guard) = (self.create_lease(), UnservedRouteGuard(Some(path.into())));
        query.add_open_hook(move |cx| {
            guard.disarm();
            lease.open_port(cx).map(|()| Box::new(lease) as _)
        });

        let (submitter, respond) = (query.get_submitter(), Arc::new(respond));
        self.mount(path, Auth::default(), move |request, responder| match get_key(request) {
            Err(denied) => responder.send(forbid_caching(denied.into())),
            Ok(key) => {
                let respond = Arc::clone(&respond);
                submitter.submit(key, move |result| responder.send(forbid_caching(build_reply(result, &*respond))));
            }
        });
    }
}

/// Logs a warning with a route's path if its `Query` is dropped before a stage has opened with it.
struct UnservedRouteGuard(Option<String>);

impl UnservedRouteGuard {
    fn disarm(&mut self) {
        self.0 = None;
    }
}

impl Drop for UnservedRouteGuard {
    fn drop(&mut self) {
        if let Some(path) = &self.0 {
            log::warn!("listener: no job has started with the `Query` of {path}; pass it to `queryable`");
        }
    }
}

fn build_reply<V>(result: Result<V, QueryError>, respond: impl FnOnce(V) -> Response) -> Reply {
    match result {
        Ok(value) => run_hook("a query route's `respond`", || respond(value).into())
            .unwrap_or_else(|| Reply::text(500, "the request's handler failed")),
        Err(error @ (QueryError::Stopped | QueryError::TooManyPending)) => Reply::unavailable(error.to_string()),
        Err(error @ QueryError::Timeout) => Reply::text(504, error.to_string()),
        Err(error @ QueryError::Unreadable) => Reply::text(500, error.to_string()),
    }
}

fn forbid_caching(reply: Reply) -> Reply {
    if reply.has_header("Cache-Control") { reply } else { reply.header("Cache-Control", "no-store") }
}
