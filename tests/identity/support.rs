//! A listener that records the principal of each request that passes its rule.

use std::sync::Arc;
use std::time::SystemTime;

use parking_lot::Mutex;
use spoutline::listener::{HttpListener, Limits};
use spoutline::net::{Auth, Principal};
use spoutline::{Config, Job, Topology, sink};

use crate::client::{Client, Response, build_post};
pub use crate::wait::{TEST_TIMEOUT, wait_for};

pub fn bind_listener() -> HttpListener {
    HttpListener::bind(0).unwrap().limits(Limits { admission_time: TEST_TIMEOUT, ..Limits::default() })
}

pub fn start_job(topology: Topology) -> Job {
    topology.start(Config::default().pinning(false)).unwrap()
}

pub fn get_epoch_seconds() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs()
}

pub struct Fixture {
    pub listener: HttpListener,
    _job: Job,
    last_principal: Arc<Mutex<Option<Principal>>>,
}

impl Fixture {
    pub fn start(auth: impl Into<Auth>) -> Self {
        Self::start_on(bind_listener(), auth.into())
    }

    pub fn start_on(listener: HttpListener, auth: Auth) -> Self {
        let last_principal = Arc::<Mutex<Option<Principal>>>::default();
        let recorded = Arc::clone(&last_principal);
        let recorder = Auth::custom(move |request| {
            *recorded.lock() = request.principal().cloned();
            Ok(())
        });
        let (listener, topology) = (listener.auth(auth), Topology::new("test"));
        topology.spout("in", listener.text("/").auth(recorder)).sink("out", sink::for_each(drop::<String>));
        Self { listener, _job: start_job(topology), last_principal }
    }

    #[track_caller]
    pub fn request(&self, request: impl AsRef<[u8]>) -> Response {
        Client::connect(self.listener.local_addr()).request(request)
    }

    #[track_caller]
    pub fn post_token(&self, token: &str) -> Response {
        self.request(build_post("/", &[&format!("Authorization: Bearer {token}")], "item"))
    }

    /// Asserts that `token` passes, and returns its principal.
    #[track_caller]
    pub fn authenticate(&self, token: &str) -> Option<Principal> {
        self.post_token(token).assert_status(200);
        self.last_principal.lock().take()
    }

    #[track_caller]
    pub fn assert_unauthorized(&self, token: &str, cause: &str) {
        self.post_token(token).assert_status(401).assert_body_contains(cause);
    }

    /// Repeats a request with `token` while it gets 503.
    #[track_caller]
    pub fn post_token_with_retries(&self, token: &str) -> Response {
        let mut response = None;
        wait_for(|| response.insert(self.post_token(token)).status != 503);
        response.unwrap()
    }
}
