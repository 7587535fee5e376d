//! Checks the claims of a token. Reads no clock.

use std::time::{Duration, SystemTime};

use serde_json::{Map, Value};

use crate::http::auth::denied::Denied;
use crate::http::principal::Principal;

/// The start of the year 10000. A larger time is probably in milliseconds, and would never expire.
const MAX_EPOCH_SECONDS: f64 = 253_402_300_800.0;

#[derive(Clone, Debug)]
pub(super) struct ClaimRules {
    /// If it is empty, `iss` is not checked.
    pub(super) issuers: Vec<String>,
    /// If it is empty, `aud` must be absent (RFC 7519, 4.1.3).
    pub(super) audiences: Vec<String>,
    /// The required value of `email`, for which `email_verified` must be true.
    pub(super) verified_email: Option<String>,
    pub(super) requires_expiry: bool,
    pub(super) expiry_leeway: Duration,
    /// Not zero by default: a new token would otherwise fail whenever its issuer's clock is ahead.
    pub(super) not_before_leeway: Duration,
}

impl Default for ClaimRules {
    fn default() -> Self {
        Self {
            issuers: Vec::new(),
            audiences: Vec::new(),
            verified_email: None,
            requires_expiry: true,
            expiry_leeway: Duration::ZERO,
            not_before_leeway: Duration::from_secs(60),
        }
    }
}

impl ClaimRules {
    pub(super) fn check_issuer(&self, claims: &Map<String, Value>) -> Result<(), Denied> {
        match claims.get("iss").and_then(Value::as_str) {
            _ if self.issuers.is_empty() => Ok(()),
            Some(issuer) if self.issuers.iter().any(|accepted| accepted == issuer) => Ok(()),
            Some(issuer) => Err(Denied::unauthorized(format!("the token's issuer {issuer:.200} is not accepted"))),
            None => Err(Denied::unauthorized("the token has no `iss` claim")),
        }
    }

    /// Applies the rules that depend on neither the issuer nor the time, to the claims of an authentic token.
    pub(super) fn create_credential(&self, claims: Map<String, Value>) -> Result<Credential, Denied> {
        self.check_audience(claims.get("aud").unwrap_or(&Value::Null))?;
        self.check_email(&claims)?;
        let principal = match claims.get("sub") {
            Some(Value::String(name)) if !name.is_empty() => Principal::new(name),
            Some(Value::Number(number)) if !number.is_f64() => Principal::new(number.to_string()),
            _ => return Err(Denied::unauthorized("the token has no `sub` claim that names its principal")),
        };
        let principal = match parse_time(&claims, "exp")? {
            Some(expires_at) => principal.with_expiry(expires_at + self.expiry_leeway),
            None if self.requires_expiry => return Err(Denied::unauthorized("the token has no `exp` claim")),
            None => principal,
        };
        let not_before = parse_time(&claims, "nbf")?.and_then(|time| time.checked_sub(self.not_before_leeway));
        Ok(Credential { principal: principal.with_claims(claims), not_before })
    }

    fn check_audience(&self, claim: &Value) -> Result<(), Denied> {
        let audiences = match claim {
            Value::Null => &[],
            Value::Array(audiences) => audiences.as_slice(),
            audience => std::slice::from_ref(audience),
        };
        let is_accepted = |audience: &Value| self.audiences.iter().any(|accepted| audience == accepted);
        let cause = match (audiences.is_empty(), self.audiences.is_empty()) {
            (true, true) => return Ok(()),
            (false, false) if audiences.iter().any(is_accepted) => return Ok(()),
            (false, false) => format!("the token's audience {claim} is not accepted"),
            (false, true) => format!("the token's audience is {claim}, and the server has set no `Jwt::audience`"),
            (true, false) => "the token has no `aud` claim".into(),
        };
        Err(Denied::unauthorized(cause))
    }

    fn check_email(&self, claims: &Map<String, Value>) -> Result<(), Denied> {
        let Some(expected) = &self.verified_email else { return Ok(()) };
        match claims.get("email").and_then(Value::as_str) {
            Some(email) if !email.eq_ignore_ascii_case(expected) => {
                Err(Denied::forbidden(format!("the account {email} is not permitted")))
            }
            Some(_) if claims.get("email_verified") == Some(&Value::Bool(true)) => Ok(()),
            _ => Err(Denied::unauthorized("the token has no verified `email` claim")),
        }
    }
}

/// A token that has passed every check but that of the time. Both of its times include the leeway.
#[derive(Clone)]
pub(super) struct Credential {
    principal: Principal,
    not_before: Option<SystemTime>,
}

impl Credential {
    /// Returns the principal, if the token is valid at `now`.
    pub(super) fn check_time(self, now: SystemTime) -> Result<Principal, Denied> {
        if let Some(age) = self.principal.expires_at().and_then(|expires_at| now.duration_since(expires_at).ok()) {
            return Err(Denied::unauthorized(format!("the token expired {} s ago", age.as_secs())));
        }
        if let Some(Err(early)) = self.not_before.map(|not_before| now.duration_since(not_before)) {
            let seconds = early.duration().as_secs() + 1;
            return Err(Denied::unauthorized(format!("the token's `nbf` makes it valid only in {seconds} s")));
        }
        Ok(self.principal)
    }
}

fn parse_time(claims: &Map<String, Value>, name: &str) -> Result<Option<SystemTime>, Denied> {
    match claims.get(name).filter(|value| !value.is_null()).map(Value::as_f64) {
        None => Ok(None),
        Some(Some(seconds)) if seconds < MAX_EPOCH_SECONDS => {
            Ok(Some(SystemTime::UNIX_EPOCH + Duration::try_from_secs_f64(seconds).unwrap_or_default()))
        }
        Some(_) => Err(Denied::unauthorized(format!("the token's `{name}` is not a number of seconds since 1970"))),
    }
}
