//! The origin check, and the CORS headers for the origins that pass it.

use super::reply::Reply;
use super::request::Request;
use crate::{Error, ErrorKind};

/// The web pages that may use a port.
///
/// By default only pages from the port's own origin are allowed. Clients other than browsers send no `Origin` and are
/// not affected: use [`Auth`](super::Auth) for those.
#[derive(Clone, Debug, Default)]
pub struct Origins {
    allows_any: bool,
    allowed_origins: Vec<String>,
}

impl Origins {
    /// Also allows pages from these origins, such as `https://app.example.com`. They may send cookies.
    ///
    /// # Errors
    /// If an entry is not a scheme and a host with an optional port.
    pub fn allow(origins: impl IntoIterator<Item = impl AsRef<str>>) -> Result<Self, Error> {
        let parse = |origin: &str| {
            normalize_origin(origin).ok_or_else(|| {
                let advice = "write it as https://host or https://host:port, or use Origins::any()";
                Error::new(ErrorKind::Config, format!("{origin:?} is not an origin; {advice}"))
            })
        };
        let allowed_origins = origins.into_iter().map(|origin| parse(origin.as_ref())).collect::<Result<_, _>>()?;
        Ok(Self { allows_any: false, allowed_origins })
    }

    /// Allows every origin. Browsers then block pages from reading the reply to a request with cookies.
    pub fn any() -> Self {
        Self { allows_any: true, allowed_origins: Vec::new() }
    }

    /// Returns 403 for a request from an origin that is not allowed.
    pub(crate) fn check(&self, request: &Request<'_>) -> Result<Cors, Reply> {
        let site = request.header("sec-fetch-site");
        let origin = request.header_bytes("origin").map(String::from_utf8_lossy);
        let Some(origin) = origin.filter(|origin| can_be_from_browser(origin)) else {
            // An <img> or a no-cors fetch sends no `Origin`. It cannot read the reply, but it could consume the items
            // that a push sink holds for its first client.
            let is_cross_origin = matches!(site, Some("cross-site" | "same-site"));
            let is_navigation = request.header("sec-fetch-dest") == Some("document");
            if is_cross_origin && !is_navigation && !self.allows_any {
                return Err(Reply::text(403, "a page from another origin must use CORS"));
            }
            return Ok(Cors::default());
        };
        let normalized = normalize_origin(&origin);
        if normalized.as_ref().is_some_and(|normalized| self.allowed_origins.contains(normalized)) {
            Ok(Cors(Some(origin.into())))
        } else if self.allows_any {
            Ok(Cors(Some("*".into())))
        } else if site == Some("same-origin")
            || normalized.is_some_and(|normalized| is_same_origin(&normalized, request))
        {
            Ok(Cors::default())
        } else {
            Err(Reply::text(403, format!("the origin {origin:?} is not allowed")))
        }
    }
}

/// Returns whether a browser could have sent `value` as `Origin`: `null`, or a scheme and a host with no path. A proxy
/// can join several, or blank the value. Other clients use the name freely: Pub/Sub sends attributes as headers.
fn can_be_from_browser(value: &str) -> bool {
    let is_origin = |part: &str| match part.split_once("://") {
        Some((_, authority)) => !authority.trim_end_matches('/').contains('/'),
        None => part.eq_ignore_ascii_case("null"),
    };
    value.is_empty() || value.split([',', ' ']).any(is_origin)
}

/// Returns whether the request's `Referer` is a page of the port's own origin.
pub(crate) fn has_own_referer(request: &Request<'_>) -> bool {
    let referer = request.header("referer").and_then(|referer| referer.parse::<http::Uri>().ok());
    referer.as_ref().and_then(format_origin).is_some_and(|origin| is_same_origin(&origin, request))
}

/// Returns whether the normalized `origin` matches the request's `Host`. A port without TLS may be behind a
/// TLS-terminating proxy, so it accepts both `http` and `https`.
fn is_same_origin(origin: &str, request: &Request<'_>) -> bool {
    let format_own_origin =
        |scheme| request.header("host").and_then(|host| normalize_origin(&format!("{scheme}://{host}")));
    format_own_origin("https").as_deref() == Some(origin)
        || (!request.is_secure() && format_own_origin("http").as_deref() == Some(origin))
}

/// Returns `origin` in canonical form, or `None` if it has more than a scheme, a host, a port and a trailing slash.
fn normalize_origin(origin: &str) -> Option<String> {
    let uri = origin.trim().parse::<http::Uri>().ok()?;
    // `Uri` accepts user information, wildcards and lists in an authority, and discards a fragment.
    format_origin(&uri).filter(|_| uri.path() == "/" && !origin.contains(['@', '*', ',', '?', '#']))
}

/// Returns the origin of `uri`: its scheme and authority in lower case, without the scheme's default port.
fn format_origin(uri: &http::Uri) -> Option<String> {
    let (scheme, authority) = (uri.scheme_str()?.to_ascii_lowercase(), uri.authority()?);
    let has_default_port = matches!((&*scheme, authority.port_u16()), ("http", Some(80)) | ("https", Some(443)));
    let authority = if has_default_port { authority.host() } else { authority.as_str() };
    Some(format!("{scheme}://{}", authority.to_ascii_lowercase()))
}

/// The `Access-Control-Allow-Origin` value for a cross-origin request that is allowed.
#[derive(Clone, Debug, Default)]
pub(crate) struct Cors(Option<Box<str>>);

impl Cors {
    /// Adds the CORS headers to `reply`, if the request is cross-origin. Error replies need them too.
    pub(crate) fn apply(&self, reply: Reply) -> Reply {
        let Some(origin) = self.0.as_deref() else { return reply };
        let reply = reply.header("Access-Control-Allow-Origin", origin).header("Vary", "Origin");
        let reply = reply.header("Access-Control-Expose-Headers", "Retry-After");
        if origin == "*" { reply } else { reply.header("Access-Control-Allow-Credentials", "true") }
    }

    /// Builds the reply to `OPTIONS`, to which [`apply`](Self::apply) must still be applied. Call it before
    /// authorization, because a preflight request has no credentials.
    pub(crate) fn build_preflight_reply(&self, request: &Request<'_>, methods: &str) -> Reply {
        let mut reply = Reply::new(204).header("Allow", methods);
        if self.0.is_some() {
            reply = reply.header("Access-Control-Allow-Methods", methods).header("Access-Control-Max-Age", "600");
            if let Some(names) = request.header("access-control-request-headers") {
                reply = reply.header("Access-Control-Allow-Headers", names);
            }
        }
        reply
    }
}
