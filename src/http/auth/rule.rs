//! Authorization rules, their combinations, and the principal that they establish.

use std::borrow::Cow;
use std::fmt;
use std::sync::Arc;

use percent_encoding::percent_decode_str;
use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;

use super::denied::Denied;
use super::signature::{Scheme, SignatureVerifier};
use crate::http::access::Access;
use crate::http::hook::run_hook;
use crate::http::principal::Principal;
use crate::http::request::Request;

type Hook = dyn Fn(&Request<'_>) -> Result<Option<Principal>, Denied> + Send + Sync;

/// An authorization rule that a request must pass, and that can establish its [`Principal`]. The default allows every
/// request.
///
/// ```
/// use spoutline::net::{Auth, Denied};
///
/// let tokens = Auth::bearer("first-token").named("payroll").or(Auth::bearer("second-token").named("sales"));
/// let auth = tokens.and(Auth::custom(|request| match (request.topic(), request.principal()) {
///     (Some(topic), Some(principal)) if topic != principal.name() => Err(Denied::forbidden("that topic is private")),
///     _ => Ok(()),
/// }));
/// ```
#[derive(Clone, Default)]
pub struct Auth {
    hook: Option<Arc<Hook>>,
    /// The part of `hook` that needs only the head, so that a client is rejected before it sends a body.
    head_hook: Option<Arc<Hook>>,
    /// Whether `hook` can return a principal.
    can_identify: bool,
}

impl Auth {
    /// Creates a rule that calls `hook` with each request. At a listener, the request has its raw body. At a push sink,
    /// it has the topic being subscribed to.
    ///
    /// `hook` runs on a thread that serves other clients, so it must not block. If it panics, the client gets 500.
    pub fn custom(hook: impl Fn(&Request<'_>) -> Result<(), Denied> + Send + Sync + 'static) -> Self {
        Self { hook: Some(create_hook(move |request| hook(request).map(|()| None))), ..Self::default() }
    }

    /// Like [`custom`](Self::custom), but `hook` returns the client's identity.
    ///
    /// At a push sink, `hook` is called again for each topic. [`Request::principal`] then has the connection's
    /// principal, so a hook need not verify the credential again.
    ///
    /// ```
    /// use spoutline::net::{Auth, Denied, Principal};
    ///
    /// // Behind a proxy that authenticates clients and sets this header.
    /// let auth = Auth::identify(|request| {
    ///     request.header("X-Forwarded-User").map(Principal::new).ok_or(Denied::unauthorized("sign in first"))
    /// });
    /// ```
    pub fn identify(hook: impl Fn(&Request<'_>) -> Result<Principal, Denied> + Send + Sync + 'static) -> Self {
        Self { hook: Some(create_hook(move |request| hook(request).map(Some))), head_hook: None, can_identify: true }
    }

    /// Requires `Authorization: Bearer TOKEN`, or `?access_token=TOKEN` from a browser's `EventSource` or `WebSocket`,
    /// which cannot set headers. It establishes no principal, unless it is [`named`](Self::named).
    ///
    /// Whitespace around `token` is ignored. An empty `token` rejects every request.
    pub fn bearer(token: impl AsRef<str>) -> Self {
        // Comparing digests hides the token's length too.
        let expected = Sha256::digest(token.as_ref().trim());
        Self::custom(move |request| {
            let is_equal = Sha256::digest(require_bearer_token(request)?).as_slice().ct_eq(expected.as_slice());
            if is_equal.into() { Ok(()) } else { Err(Denied::unauthorized("the bearer token is wrong")) }
        })
        .apply_to_head()
    }

    /// Requires a webhook signature: the HMAC-SHA256 of the raw body under `secret`, in the header named `header`.
    /// [`Webhook`](super::Webhook) has the schemes of common senders.
    ///
    /// The signature is hexadecimal or base64, with an optional `sha256=` prefix. An empty `secret` rejects every
    /// request.
    pub fn hmac_sha256(header: impl Into<String>, secret: impl AsRef<[u8]>) -> Self {
        let verifier = SignatureVerifier::new(Scheme::Header(header.into())).with_secret(secret.as_ref());
        Self::custom(move |request| verifier.verify(request))
    }

    /// Gives each request that passes this rule the principal `name`, as in `Auth::bearer(token).named("billing")`.
    #[must_use]
    pub fn named(self, name: impl Into<String>) -> Self {
        let principal = Principal::new(name);
        self.and(Self::identify(move |_| Ok(principal.clone())))
    }

    /// Combines two rules, of which a request must pass both. `other` sees the principal of `self`.
    ///
    /// If both establish a principal, the result is that of `other`, with the earlier of the two expiry times.
    #[must_use]
    pub fn and(self, other: Self) -> Self {
        let both = |first: Option<Arc<Hook>>, second: Option<Arc<Hook>>| match (first, second) {
            (Some(first), Some(second)) => Some(create_hook(move |request| {
                let Some(earlier) = first(request)? else { return second(request) };
                Ok(Some(match second(&request.with_principal(Some(&earlier)))? {
                    Some(later) => later.limit_expiry(earlier.expires_at()),
                    None => earlier,
                }))
            })),
            (first, second) => first.or(second),
        };
        let can_identify = self.can_identify || other.can_identify;
        Self { hook: both(self.hook, other.hook), head_hook: both(self.head_hook, other.head_hook), can_identify }
    }

    /// Combines two rules, of which a request must pass one. Use it to rotate a token.
    ///
    /// The principal is that of the first rule that passes.
    #[must_use]
    pub fn or(self, other: Self) -> Self {
        let either = |first: Option<Arc<Hook>>, second: Option<Arc<Hook>>| {
            let (first, second) = first.zip(second)?;
            Some(create_hook(move |request| {
                first(request).or_else(|denied| second(request).map_err(|other| Denied::select(denied, other)))
            }))
        };
        // Although every request passes, `self` must still run to establish its principal.
        let other = if self.can_identify && other.allows_all() { Self::custom(|_| Ok(())) } else { other };
        let can_identify = self.can_identify || other.can_identify;
        Self { hook: either(self.hook, other.hook), head_hook: either(self.head_hook, other.head_hook), can_identify }
    }

    /// Also applies the rule before the body is read. It must read neither the body nor the principal.
    pub(super) fn apply_to_head(self) -> Self {
        Self { head_hook: self.hook.clone(), ..self }
    }

    /// Returns whether this is the default, which allows every request.
    pub(crate) fn allows_all(&self) -> bool {
        self.hook.is_none()
    }

    /// Applies the rule, and returns the principal that it establishes.
    #[inline]
    pub(crate) fn check(&self, request: &Request<'_>) -> Result<Option<Principal>, Denied> {
        self.hook.as_deref().map_or(Ok(None), |hook| apply_hook(hook, request))
    }

    /// Applies the part of the rule that needs no body. [`check`](Self::check) must still follow.
    #[inline]
    pub(crate) fn check_head(&self, request: &Request<'_>) -> Result<(), Denied> {
        self.head_hook.as_deref().map_or(Ok(()), |hook| apply_hook(hook, request).map(drop))
    }
}

impl fmt::Debug for Auth {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if self.allows_all() { "Auth(everyone)" } else { "Auth(..)" })
    }
}

/// Wraps `hook` so that its reads form a section of their own in the request's access log.
fn create_hook(hook: impl Fn(&Request<'_>) -> Result<Option<Principal>, Denied> + Send + Sync + 'static) -> Arc<Hook> {
    Arc::new(move |request: &Request<'_>| {
        request.log_access(|| Access::NextRule);
        hook(request)
    })
}

fn apply_hook(hook: &Hook, request: &Request<'_>) -> Result<Option<Principal>, Denied> {
    run_hook("the authorization hook", || hook(request))
        .unwrap_or_else(|| Err(Denied::new(500, "the authorization hook failed")))
}

/// Returns the token in the `Authorization` header, or else in the `access_token` parameter.
pub(crate) fn bearer_token<'a>(request: &Request<'a>) -> Option<Cow<'a, [u8]>> {
    let header = request.header_bytes("authorization").and_then(|value| value.split_at_checked(7));
    if let Some((_, token)) = header.filter(|(scheme, _)| scheme.eq_ignore_ascii_case(b"bearer ")) {
        return Some(token.trim_ascii().into());
    }
    // Not form-decoded: base64 tokens are often pasted into a URL with unescaped `+` signs.
    let token = request.raw_query().split('&').find_map(|pair| pair.strip_prefix("access_token="))?;
    Some(percent_decode_str(token).into())
}

/// Like [`bearer_token`], but a missing or empty token is an error.
pub(super) fn require_bearer_token<'a>(request: &Request<'a>) -> Result<Cow<'a, [u8]>, Denied> {
    let token = bearer_token(request).filter(|token| !token.is_empty());
    token.ok_or_else(|| Denied::unauthorized("send Authorization: Bearer TOKEN, or ?access_token=TOKEN"))
}
