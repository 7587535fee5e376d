//! The identity that an authorization rule has established for a request.

use std::fmt;
use std::sync::Arc;
use std::time::SystemTime;

use serde_json::{Map, Value};

/// An authenticated client: a name, optional claims and an optional expiry time. It is cheap to clone.
#[derive(Clone, PartialEq, Eq)]
pub struct Principal(Arc<Identity>);

#[derive(Clone, PartialEq, Eq)]
struct Identity {
    name: String,
    claims: Map<String, Value>,
    expires_at: Option<SystemTime>,
}

impl Principal {
    /// Creates a principal that has no claims and never expires.
    pub fn new(name: impl Into<String>) -> Self {
        Self(Arc::new(Identity { name: name.into(), claims: Map::new(), expires_at: None }))
    }

    /// Sets the claims. Default: none.
    #[must_use]
    pub fn with_claims(mut self, claims: Map<String, Value>) -> Self {
        Arc::make_mut(&mut self.0).claims = claims;
        self
    }

    /// Sets the time at which the credential expires, which closes the principal's streams. Default: never.
    #[must_use]
    pub fn with_expiry(mut self, expires_at: SystemTime) -> Self {
        Arc::make_mut(&mut self.0).expires_at = Some(expires_at);
        self
    }

    /// Moves the expiry time back to `limit`, if that is earlier.
    pub(super) fn limit_expiry(self, limit: Option<SystemTime>) -> Self {
        match limit {
            Some(limit) if self.expires_at().is_none_or(|expires_at| limit < expires_at) => self.with_expiry(limit),
            _ => self,
        }
    }

    /// Returns the name, such as the `sub` claim of a JWT.
    pub fn name(&self) -> &str {
        &self.0.name
    }

    /// Returns the claims, such as the payload of a JWT.
    pub fn claims(&self) -> &Map<String, Value> {
        &self.0.claims
    }

    /// Returns the time at which the credential expires, if it does.
    pub fn expires_at(&self) -> Option<SystemTime> {
        self.0.expires_at
    }
}

/// The claims are left out, because they can hold personal data.
impl fmt::Debug for Principal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Principal").field(&self.name()).finish()
    }
}
