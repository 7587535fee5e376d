//! HTTP exchanges over a pool of connections that another thread can cancel.

use std::io::Read;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use ureq::Agent;
use ureq::config::Config;
use ureq::http::{Request, Response, Uri, request};
use ureq::tls::Certificate;
use ureq::unversioned::resolver::{DefaultResolver, ResolvedSocketAddrs, Resolver};
use ureq::unversioned::transport::{DefaultConnector, NextTimeout};

use super::{Code, Error};
use crate::base::http_client::{configure_client, get_proxy};
use crate::sync::watch::Watch;

/// The maximum size of a reply. The service's replies stay under a tenth of this.
const MAX_REPLY_BYTES: u64 = 256 << 20;
const ADDRESS_LIFETIME: Duration = Duration::from_secs(30);

/// A reply of any status.
pub(super) type Reply = Response<Vec<u8>>;

/// A pool of connections.
pub(super) struct Transport {
    agent: Agent,
    is_cancelled: Watch<bool>,
    reader_count: AtomicUsize,
}

impl Transport {
    /// Creates a pool whose proxy is chosen for `base_uri`, and trusts `roots` if there are any, or else the Mozilla
    /// roots.
    pub(super) fn new(base_uri: &Uri, roots: &[Certificate<'static>]) -> Self {
        let config = configure_client(base_uri, roots)
            .max_idle_connections(256)
            .max_idle_connections_per_host(256)
            .max_idle_age(Duration::from_secs(60));
        let agent = Agent::with_parts(config.build(), DefaultConnector::new(), CachingResolver::default());
        Self { agent, is_cancelled: Watch::new(false), reader_count: AtomicUsize::new(0) }
    }

    /// Sends one request. An error names only the host, since the rest of a URL can hold a secret.
    pub(super) fn send(&self, head: request::Builder, body: Option<&[u8]>, timeout: Duration) -> Result<Reply, Error> {
        let (parts, ()) =
            head.body(()).map_err(|e| Error::invalid(format!("cannot write a request: {e}")))?.into_parts();
        let uri = parts.uri.clone();
        let response = match body {
            Some(body) => self.run(Request::from_parts(parts, body), timeout),
            None => self.run(Request::from_parts(parts, ()), timeout),
        };
        response.map_err(|error| {
            let host = uri.authority().and_then(|authority| authority.as_str().rsplit('@').next()).unwrap_or_default();
            match error {
                _ if self.is_cancelled() => create_cancelled_error(),
                ureq::Error::Timeout(ureq::Timeout::Global) => {
                    Error::new(Code::DeadlineExceeded, format!("no answer from {host} in {timeout:.1?}"))
                }
                ureq::Error::BodyExceedsLimit(limit) => {
                    Error::new(Code::ResourceExhausted, format!("a reply from {host} is over {limit} bytes"))
                }
                ureq::Error::BadUri(_) => Error::invalid(format!("a URL at {host:?} is not valid")),
                error if is_bad_certificate(&error) => {
                    Error::new(Code::FailedPrecondition, format!("cannot trust {host}: {error}"))
                }
                error => Error::new(Code::Unavailable, format!("cannot reach {host}: {error}")),
            }
        })
    }

    fn run(&self, request: Request<impl ureq::AsSendBody>, timeout: Duration) -> Result<Reply, ureq::Error> {
        let proxy = get_proxy(request.uri());
        let request = self.agent.configure_request(request).proxy(proxy).timeout_global(Some(timeout)).build();
        let mut response = self.agent.run(request)?;
        let mut body = Vec::with_capacity(response.body().content_length().unwrap_or(0).min(16 << 20) as usize);
        self.reader_count.fetch_add(1, Ordering::Relaxed);
        let read = response.body_mut().with_config().limit(MAX_REPLY_BYTES).reader().read_to_end(&mut body);
        self.reader_count.fetch_sub(1, Ordering::Relaxed);
        read?;
        Ok(response.map(|_| body))
    }

    /// Whether a reply has begun to arrive and has not ended.
    pub(super) fn is_reading(&self) -> bool {
        self.reader_count.load(Ordering::Relaxed) > 0
    }

    /// Fails every current and future request and [`sleep`](Self::sleep).
    pub(super) fn cancel(&self) {
        self.is_cancelled.update(|flag| *flag = true);
        self.agent.clone().shutdown();
    }

    pub(super) fn is_cancelled(&self) -> bool {
        self.is_cancelled.read(|flag| *flag)
    }

    /// Sleeps for `duration`, or returns an error as soon as the pool is cancelled.
    pub(super) fn sleep(&self, duration: Duration) -> Result<(), Error> {
        self.is_cancelled
            .wait_until(Some(Instant::now() + duration), |flag| flag.then(create_cancelled_error))
            .map_or(Ok(()), Err)
    }
}

fn create_cancelled_error() -> Error {
    Error::new(Code::Cancelled, "stopped before the service answered")
}

fn is_bad_certificate(error: &ureq::Error) -> bool {
    let tls = match error {
        ureq::Error::Rustls(tls) => Some(tls),
        ureq::Error::Io(io) => io.get_ref().and_then(|inner| inner.downcast_ref()),
        _ => None,
    };
    matches!(tls, Some(rustls::Error::InvalidCertificate(_)))
}

/// Caches the last DNS lookup. ureq resolves before every request, even one on a pooled connection.
#[derive(Debug, Default)]
struct CachingResolver(Mutex<Option<(Uri, Instant, ResolvedSocketAddrs)>>);

impl Resolver for CachingResolver {
    fn resolve(&self, uri: &Uri, config: &Config, timeout: NextTimeout) -> Result<ResolvedSocketAddrs, ureq::Error> {
        if let Some((known, resolved_at, addresses)) = &*self.0.lock()
            && (known.scheme(), known.authority()) == (uri.scheme(), uri.authority())
            && resolved_at.elapsed() < ADDRESS_LIFETIME
        {
            return Ok(addresses.clone());
        }
        let addresses = DefaultResolver::default().resolve(uri, config, timeout)?;
        *self.0.lock() = Some((uri.clone(), Instant::now(), addresses.clone()));
        Ok(addresses)
    }
}
