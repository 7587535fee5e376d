//! Credentials: where they are looked up, and the cache that refreshes their token.

mod file;
mod source;
mod token;

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::{Mutex, MutexGuard};

use self::source::{NONE_FOUND, TokenSource};
pub use self::token::Token;
use super::transport::Transport;
use super::{Code, Environment, Error};
use crate::Outcome;

/// A token is replaced this long before it expires, or halfway through its lifetime if that is later.
const REFRESH_MARGIN: Duration = Duration::from_secs(225);
/// After a failed refresh, a token that still works is used this long before the next try.
const REFRESH_RETRY_DELAY: Duration = Duration::from_secs(5);

/// The identity that a client authenticates with. Clones share one token, and `Debug` shows only the kind.
#[derive(Clone)]
pub struct Credentials(Option<Arc<TokenCache>>);

struct TokenCache {
    source: TokenSource,
    quota_project: Option<String>,
    /// The token, and when to replace it.
    current: Mutex<Option<(Token, Instant)>>,
    /// Held while fetching. The value is whether the source has ever returned a token.
    fetching: Mutex<bool>,
}

impl Credentials {
    /// Application Default Credentials. The first of these that exists is used:
    ///
    /// 1. the file named by `GOOGLE_APPLICATION_CREDENTIALS`;
    /// 2. the file that `gcloud auth application-default login` wrote;
    /// 3. the metadata server of Compute Engine, GKE or Cloud Run, which is first asked when a token is needed.
    pub fn application_default(environment: &Environment) -> Result<Self, Error> {
        if let Some(path) = environment.get("GOOGLE_APPLICATION_CREDENTIALS") {
            return Self::from_file(path).map_err(|e| e.context("GOOGLE_APPLICATION_CREDENTIALS"));
        }
        let (home, subdirectory) = if cfg!(windows) { ("APPDATA", "gcloud") } else { ("HOME", ".config/gcloud") };
        let config_directory = environment.get("CLOUDSDK_CONFIG").map(PathBuf::from);
        let config_directory =
            config_directory.or_else(|| environment.get(home).map(|home| Path::new(&home).join(subdirectory)));
        let file =
            config_directory.map(|config_directory| config_directory.join("application_default_credentials.json"));
        if let Some(file) = file.filter(|file| file.exists()) {
            return Self::from_file(file);
        }
        if environment.get_text("NO_GCE_CHECK").is_some_and(|skip| skip.eq_ignore_ascii_case("true")) {
            return Err(Error::unauthenticated(NONE_FOUND));
        }
        let host = environment.get_text("GCE_METADATA_HOST").unwrap_or_else(|| "metadata.google.internal".to_owned());
        Ok(Self::new(TokenSource::Metadata { host }, None))
    }

    /// Reads a credentials file. See [`from_json`](Self::from_json).
    pub fn from_file(path: impl AsRef<Path>) -> Result<Self, Error> {
        let path = path.as_ref();
        // If `path` is the key itself by mistake, the error must not quote it.
        if path.to_string_lossy().contains(['{', '\n']) && !path.exists() || path.as_os_str().len() > 1_024 {
            return Err(Error::unauthenticated("expected the path of a credentials file, not its contents"));
        }
        source::read_file(path).and_then(Self::from_json).map_err(|e| e.context(path.display()))
    }

    /// Reads the JSON of a service account key, an authorised user, an external account whose token comes from a
    /// file or a URL, or an impersonated service account.
    pub fn from_json(json: impl AsRef<[u8]>) -> Result<Self, Error> {
        file::parse(json.as_ref()).map(|(source, quota_project)| Self::new(source, quota_project))
    }

    /// Takes tokens from `source`, which is called again shortly before each expires, or when the service refuses one.
    pub fn from_fn(source: impl Fn() -> Outcome<Token> + Send + Sync + 'static) -> Self {
        Self::new(TokenSource::Custom(Box::new(source)), None)
    }

    /// Sends no token.
    pub fn anonymous() -> Self {
        Self(None)
    }

    fn new(source: TokenSource, quota_project: Option<String>) -> Self {
        let cache = TokenCache { source, quota_project, current: Mutex::new(None), fetching: Mutex::new(false) };
        Self(Some(Arc::new(cache)))
    }

    pub(super) fn is_anonymous(&self) -> bool {
        self.0.is_none()
    }

    pub(super) fn get_quota_project(&self) -> Option<String> {
        self.0.as_ref()?.quota_project.clone()
    }

    /// A token that has not expired, unless the credentials are anonymous.
    pub(super) fn get_token(&self, transport: &Transport) -> Result<Option<Token>, Error> {
        let Some(cache) = &self.0 else { return Ok(None) };
        // At the trace level, ureq logs every byte that it sends and receives, and whole URLs.
        if log::log_enabled!(target: "ureq_proto::util", log::Level::Trace)
            || log::log_enabled!(target: "ureq::util", log::Level::Trace)
        {
            return Err(Error::new(
                Code::FailedPrecondition,
                "trace logging of ureq would write credentials to the log; lower it, as in RUST_LOG=trace,ureq=debug,ureq_proto=debug",
            ));
        }
        cache.get_token(transport).map(Some)
    }

    /// Forgets a token that the service refused, unless another thread has replaced it already.
    pub(super) fn reject(&self, token: &Token) {
        if let Some(cache) = &self.0 {
            cache.current.lock().take_if(|(current, _)| Arc::ptr_eq(&current.secret, &token.secret));
        }
    }
}

impl TokenCache {
    /// Returns the cached token, and refreshes it when due. Only one thread fetches. The others use the old token until
    /// it expires, and then wait.
    fn get_token(&self, transport: &Transport) -> Result<Token, Error> {
        let mut fetch_guard: Option<MutexGuard<'_, bool>> = None;
        loop {
            let now = Instant::now();
            let usable = match self.current.lock().clone() {
                Some((token, refresh_at)) if now < refresh_at => return Ok(token),
                current => current.map(|(token, _)| token).filter(|token| now < token.expires),
            };
            if let Some(mut has_worked) = fetch_guard {
                return self.refresh(transport, &mut has_worked, usable);
            }
            fetch_guard = self.fetching.try_lock();
            match (&fetch_guard, usable) {
                (Some(_), _) => {}
                (None, Some(token)) => return Ok(token),
                (None, None) => transport.sleep(Duration::from_millis(10))?,
            }
        }
    }

    fn refresh(&self, transport: &Transport, has_worked: &mut bool, usable: Option<Token>) -> Result<Token, Error> {
        let fetched = self.source.fetch(transport, source::PUBSUB_SCOPE, *has_worked);
        let now = Instant::now();
        let (token, refresh_at) = match (fetched, usable) {
            (Ok(token), _) => {
                *has_worked = true;
                let lifetime = token.expires.saturating_duration_since(now);
                (token, now + lifetime - REFRESH_MARGIN.min(lifetime / 2))
            }
            (Err(error), Some(token)) if now < token.expires => {
                log::warn!("{error}; the old token still works");
                let refresh_at = token.expires.min(now + REFRESH_RETRY_DELAY);
                (token, refresh_at)
            }
            (Err(error), _) => {
                return Err(error.context(format_args!("getting a token ({})", self.source.get_kind())));
            }
        };
        *self.current.lock() = Some((token.clone(), refresh_at));
        Ok(token)
    }
}

impl fmt::Debug for Credentials {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Credentials({})", self.0.as_ref().map_or("anonymous", |cache| cache.source.get_kind()))
    }
}
