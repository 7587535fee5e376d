//! Fetches a JSON Web Key Set on a background thread, and keeps it current. No request waits for a fetch.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use arc_swap::{ArcSwapOption, Guard};
use parking_lot::{Condvar, Mutex};
use ureq::Agent;
use ureq::http::{HeaderMap, Uri};
use ureq::tls::Certificate;
use xxhash_rust::xxh3::xxh3_64;

use super::key::KeySet;
use crate::base::backoff::Backoff;
use crate::base::http_client::configure_client;

const MAX_DOCUMENT_BYTES: u64 = 1 << 20;
const FETCH_TIMEOUT: Duration = Duration::from_secs(10);
/// The refresh interval for a response without a positive `max-age`.
const DEFAULT_REFRESH_INTERVAL: Duration = Duration::from_secs(5 * 60);
/// Bounds the time for which a withdrawn key is accepted, unless fetches fail.
const MAX_REFRESH_INTERVAL: Duration = Duration::from_secs(60 * 60);
/// The minimum interval between two fetches that tokens have caused.
const MIN_REQUESTED_FETCH_INTERVAL: Duration = Duration::from_secs(5);
const RETRY_BACKOFF: Backoff = Backoff::new(Duration::from_millis(250), Duration::from_secs(30));
/// The limit on each of the sets of unknown key ids.
const MAX_UNKNOWN_KEY_IDS: usize = 1024;

/// The handle of the fetching thread. Dropping it ends the thread, without waiting for it.
pub(super) struct JwksClient {
    state: Arc<JwksState>,
    agent: Agent,
}

#[derive(Default)]
struct JwksState {
    /// The last set that was fetched successfully.
    keys: ArcSwapOption<KeySet>,
    requests: Mutex<FetchRequests>,
    requests_changed: Condvar,
}

#[derive(Default)]
struct FetchRequests {
    is_stopped: bool,
    is_fetch_requested: bool,
    /// The hashes of the unknown key ids that tokens have had since the last fetch began.
    pending_key_ids: HashSet<u64>,
    /// The hashes of the unknown key ids for which a later fetch has succeeded.
    fetched_key_ids: HashSet<u64>,
}

impl JwksClient {
    pub(super) fn start(url: Uri, roots: &[Certificate<'static>]) -> Self {
        let config = configure_client(&url, roots).timeout_global(Some(FETCH_TIMEOUT)).max_idle_connections(0);
        let client = Self { state: Arc::default(), agent: config.build().into() };
        let fetcher = Fetcher { state: Arc::clone(&client.state), agent: client.agent.clone(), url, document: None };
        if let Err(error) = std::thread::Builder::new().name("spoutline-jwks".into()).spawn(|| fetcher.run()) {
            log::error!("JWT: cannot start the thread that fetches keys, so every token gets 503: {error}");
        }
        client
    }

    pub(super) fn load_keys(&self) -> Guard<Option<Arc<KeySet>>> {
        self.state.keys.load()
    }

    /// Makes the thread fetch the keys as soon as the rate limit allows.
    pub(super) fn request_fetch(&self) {
        if !std::mem::replace(&mut self.state.requests.lock().is_fetch_requested, true) {
            self.state.requests_changed.notify_one();
        }
    }

    /// Requests a fetch for `key_id`, which the keys lack. Returns whether a fetch that began after an earlier call with
    /// `key_id` has succeeded. Until then, the key may be one that the issuer has just added.
    pub(super) fn confirm_missing(&self, key_id: &str) -> bool {
        let hash = xxh3_64(key_id.as_bytes());
        let mut requests = self.state.requests.lock();
        let is_missing = requests.fetched_key_ids.contains(&hash);
        if requests.pending_key_ids.len() < MAX_UNKNOWN_KEY_IDS {
            requests.pending_key_ids.insert(hash);
        }
        drop(requests);
        self.request_fetch();
        is_missing
    }
}

impl Drop for JwksClient {
    fn drop(&mut self) {
        self.state.requests.lock().is_stopped = true;
        self.state.requests_changed.notify_one();
        self.agent.clone().shutdown();
    }
}

struct Fetcher {
    state: Arc<JwksState>,
    agent: Agent,
    url: Uri,
    /// The text of the current keys.
    document: Option<Vec<u8>>,
}

impl Fetcher {
    fn run(mut self) {
        let mut backoff = RETRY_BACKOFF;
        let (mut refresh_at, mut rate_limited_until) = (Instant::now(), Instant::now());
        while let Some(key_ids) = self.wait_for_fetch(refresh_at, rate_limited_until) {
            if Instant::now() < refresh_at {
                rate_limited_until = Instant::now() + MIN_REQUESTED_FETCH_INTERVAL;
            }
            let delay = match self.refresh_keys(key_ids) {
                Ok(refresh_interval) => {
                    backoff.reset();
                    refresh_interval
                }
                Err(_) if self.state.requests.lock().is_stopped => return,
                Err(cause) => {
                    // Only the host and the path, since the rest of a URL can hold a secret.
                    let (host, path) = (self.url.host().unwrap_or_default(), self.url.path());
                    let effect = if self.document.is_some() { "keeping the earlier keys" } else { "tokens get 503" };
                    log::warn!("JWT: cannot load the key set at {host}{path}: {cause}; {effect}");
                    backoff.next_delay()
                }
            };
            refresh_at = Instant::now() + delay;
        }
    }

    /// Blocks until a fetch is due, and returns the pending key ids. Returns `None` once the client is dropped.
    fn wait_for_fetch(&self, refresh_at: Instant, rate_limited_until: Instant) -> Option<HashSet<u64>> {
        let mut requests = self.state.requests.lock();
        while !requests.is_stopped {
            let deadline = if requests.is_fetch_requested { refresh_at.min(rate_limited_until) } else { refresh_at };
            if Instant::now() >= deadline {
                requests.is_fetch_requested = false;
                return Some(std::mem::take(&mut requests.pending_key_ids));
            }
            self.state.requests_changed.wait_until(&mut requests, deadline);
        }
        None
    }

    /// Fetches and publishes the keys, and returns the time until the next refresh.
    fn refresh_keys(&mut self, mut key_ids: HashSet<u64>) -> Result<Duration, String> {
        let request = self.agent.get(&self.url).header("Accept", "application/json, application/jwk-set+json");
        let mut response = request.call().map_err(|error| error.to_string())?;
        if response.status() != 200 {
            return Err(format!("its status is {}", response.status()));
        }
        let document = response.body_mut().with_config().limit(MAX_DOCUMENT_BYTES).read_to_vec();
        let document = document.map_err(|error| error.to_string())?;
        // An unchanged set keeps its cache of tokens.
        let has_changed = self.document.as_ref() != Some(&document);
        let key_set = has_changed.then(|| KeySet::parse(&document)).transpose()?;
        if let Some(key_set) = key_set {
            if key_set.keys.is_empty() {
                // The set is well-formed, so the issuer has withdrawn the earlier keys.
                self.state.requests.lock().fetched_key_ids.clear();
                self.state.keys.store(None);
                self.document = None;
                return Err("it has no supported public key for signatures".into());
            }
            // Otherwise a request that still has the old keys would take a new key for a missing one.
            for key in &key_set.keys {
                key_ids.remove(&xxh3_64(key.id.as_deref().unwrap_or_default().as_bytes()));
            }
            self.state.keys.store(Some(key_set.into()));
            self.document = Some(document);
        }
        let mut requests = self.state.requests.lock();
        if has_changed || requests.fetched_key_ids.len() + key_ids.len() > MAX_UNKNOWN_KEY_IDS {
            requests.fetched_key_ids.clear();
        }
        requests.fetched_key_ids.extend(key_ids);
        Ok(get_refresh_interval(response.headers()))
    }
}

/// Returns the remaining freshness of a response: the `max-age` of `Cache-Control`, less `Age`.
fn get_refresh_interval(headers: &HeaderMap) -> Duration {
    let parse_seconds = |text: &str| text.trim().trim_matches('"').parse::<u64>().ok();
    let lists = headers.get_all("cache-control").iter().filter_map(|value| value.to_str().ok());
    let mut directives = lists.flat_map(|list| list.split(',')).filter_map(|directive| directive.split_once('='));
    let max_age = directives.find(|(name, _)| name.trim().eq_ignore_ascii_case("max-age"));
    let age = headers.get("age").and_then(|age| parse_seconds(age.to_str().ok()?)).unwrap_or(0);
    match max_age.and_then(|(_, seconds)| parse_seconds(seconds)?.checked_sub(age)) {
        None | Some(0) => DEFAULT_REFRESH_INTERVAL,
        Some(seconds) => Duration::from_secs(seconds).min(MAX_REFRESH_INTERVAL),
    }
}
