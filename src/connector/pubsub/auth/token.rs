//! Bearer tokens, which authenticate each request until they expire.

use std::fmt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ureq::http::HeaderValue;

use crate::base::time::clamp_duration;
use crate::connector::pubsub::Error;

/// A bearer token. `Debug` does not show it.
#[derive(Clone)]
pub struct Token {
    pub(in crate::connector::pubsub) secret: Arc<str>,
    pub(super) expires: Instant,
}

impl Token {
    /// A token that works for `lifetime` from now.
    pub fn new(secret: &str, lifetime: Duration) -> Self {
        Self { secret: secret.trim().into(), expires: Instant::now() + clamp_duration(lifetime) }
    }

    pub(in crate::connector::pubsub) fn to_header(&self) -> Result<HeaderValue, Error> {
        let header = HeaderValue::try_from(format!("Bearer {}", self.secret)).ok().filter(|_| !self.secret.is_empty());
        let mut header =
            header.ok_or_else(|| Error::unauthenticated("the token is empty or holds a control character"))?;
        header.set_sensitive(true);
        Ok(header)
    }
}

impl fmt::Debug for Token {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Token").finish_non_exhaustive()
    }
}
