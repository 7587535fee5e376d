//! Calls to the service: authentication, retries and outage detection.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use ureq::http::header::{AUTHORIZATION, CONTENT_TYPE};
use ureq::http::{HeaderValue, Method, Request, Uri};
use ureq::tls::Certificate;

use super::transport::Transport;
use super::wire::read_reply;
use super::{Code, Credentials, Error};
use crate::Counter;
use crate::kit::Backoff;

/// How long calls are retried against an emulator that has never responded. After that its address is assumed wrong.
const EMULATOR_TIMEOUT: Duration = Duration::from_secs(10);

/// The service's address, and the credentials for it.
pub(super) struct Endpoint {
    /// The URL prefix of every call. It ends in `/v1/`.
    pub(super) base: String,
    pub(super) uri: Uri,
    pub(super) credentials: Credentials,
    pub(super) quota_project: Option<HeaderValue>,
    pub(super) roots: Vec<Certificate<'static>>,
    pub(super) is_emulator: bool,
    /// Whether a pull may wait for messages. On Google's emulator a waiting pull outlives its connection, and
    /// leases the next message.
    pub(super) long_pulls: bool,
    pub(super) request_timeout: Duration,
    pub(super) has_responded: AtomicBool,
}

/// A connection pool to the service. Cancelling it does not affect other pools.
pub(super) struct RpcClient {
    pub(super) endpoint: Arc<Endpoint>,
    pub(super) transport: Transport,
    /// The last transient error, until a call succeeds, and when that outage began.
    outage: Mutex<Option<(Error, Instant)>>,
    pub(super) request_count: Counter,
    /// Requests that ended in a transient error.
    pub(super) transient_error_count: Counter,
}

impl RpcClient {
    pub(super) fn new(endpoint: &Arc<Endpoint>) -> Self {
        Self {
            endpoint: endpoint.clone(),
            transport: Transport::new(&endpoint.uri, &endpoint.roots),
            outage: Mutex::new(None),
            request_count: Counter::default(),
            transient_error_count: Counter::default(),
        }
    }

    /// Makes a call, and repeats it after transient errors until `deadline`.
    pub(super) fn call<T: DeserializeOwned>(&self, call: &Call<'_>, deadline: Instant) -> Result<T, Error> {
        let mut backoff = Backoff::default();
        loop {
            let remaining = deadline.saturating_duration_since(Instant::now());
            let error = match self.call_once(call, remaining.min(self.endpoint.request_timeout)) {
                Err(error) if self.may_retry(&error) => error,
                result => return result,
            };
            let delay = backoff.next_delay();
            if Instant::now() + delay >= deadline {
                return Err(error.context("gave up retrying"));
            }
            self.transport.sleep(delay)?;
        }
    }

    /// Makes a call once, and updates the outage state from its result.
    pub(super) fn call_once<T: DeserializeOwned>(&self, call: &Call<'_>, timeout: Duration) -> Result<T, Error> {
        self.request_count.add(1);
        let result = self.send_authenticated(call, timeout);
        let mut outage = self.outage.lock();
        match &result {
            Err(_) if self.transport.is_cancelled() => {}
            Err(error) if error.code().is_transient() => {
                self.transient_error_count.add(1);
                let since = outage.as_ref().map(|(_, since)| *since);
                *outage = Some((error.clone(), since.unwrap_or_else(Instant::now)));
                drop(outage);
                if since.is_none() {
                    log::warn!("{error}; retrying");
                }
            }
            _ => *outage = None,
        }
        result
    }

    /// Sends a call with a token. A refused token is replaced, twice at most.
    fn send_authenticated<T: DeserializeOwned>(&self, call: &Call<'_>, timeout: Duration) -> Result<T, Error> {
        let endpoint = &*self.endpoint;
        let mut renewals = 0..2;
        loop {
            let mut head = Request::builder().method(&call.method).uri([&endpoint.base, call.path].concat());
            let token = endpoint.credentials.get_token(&self.transport)?;
            if let Some(token) = &token {
                head = head.header(AUTHORIZATION, token.to_header()?);
            }
            if let Some(project) = &endpoint.quota_project {
                head = head.header("x-goog-user-project", project);
            }
            if call.body.is_some() {
                head = head.header(CONTENT_TYPE, HeaderValue::from_static("application/json"));
            }
            let reply = self.transport.send(head, call.body, timeout)?;
            endpoint.has_responded.store(true, Ordering::Relaxed);
            match (reply.status().as_u16(), token) {
                (200..300, _) => return read_reply(reply.body()),
                (401, Some(token)) if renewals.next().is_some() => endpoint.credentials.reject(&token),
                (status, token) => {
                    let error = Error::from_reply(status, reply.body(), token.as_ref().map(|token| &*token.secret));
                    return if error.code() == Code::DeadlineExceeded && call.allows_empty_timeout {
                        read_reply(b"{}")
                    } else {
                        Err(error)
                    };
                }
            }
        }
    }

    /// Whether the call that returned `error` should be retried.
    pub(super) fn may_retry(&self, error: &Error) -> bool {
        let no_such_emulator = self.endpoint.is_emulator
            && error.code() == Code::Unavailable
            && !self.endpoint.has_responded.load(Ordering::Relaxed)
            && self.outage.lock().as_ref().is_some_and(|(_, since)| since.elapsed() > EMULATOR_TIMEOUT);
        error.code().is_transient() && !no_such_emulator && !self.transport.is_cancelled()
    }

    pub(super) fn get_outage(&self) -> Option<Error> {
        self.outage.lock().as_ref().map(|(error, _)| error.clone())
    }
}

/// A request to the service. `path` is relative to [`Endpoint::base`].
pub(super) struct Call<'a> {
    pub(super) method: Method,
    pub(super) path: &'a str,
    pub(super) body: Option<&'a [u8]>,
    /// Whether `DEADLINE_EXCEEDED` means an empty reply, as it does for a long pull.
    pub(super) allows_empty_timeout: bool,
}

impl<'a> Call<'a> {
    pub(super) fn new(method: Method, path: &'a str, body: Option<&'a [u8]>) -> Self {
        Self { method, path, body, allows_empty_timeout: false }
    }
}

/// Starts a thread named `pubsub-{role}`.
pub(super) fn spawn(role: &str, run: impl FnOnce() + Send + 'static) -> Result<JoinHandle<()>, Error> {
    let spawned = thread::Builder::new().name(format!("pubsub-{role}")).spawn(run);
    spawned.map_err(|e| Error::new(Code::ResourceExhausted, format!("cannot start a thread: {e}")))
}
