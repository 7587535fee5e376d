//! Validation of a request's `Host`, against DNS rebinding.
//!
//! In that attack, a foreign page whose host name resolves to this machine is same-origin with the port, so it passes
//! the origin check. Its `Host` has a foreign name and the bound port number. Only that combination is rejected,
//! because the `Host` of a proxied request has the proxy's port number.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};

use super::reply::Reply;
use super::request::Request;

/// The host names under which a port may be addressed.
#[derive(Clone, Debug)]
pub(crate) struct HostPolicy {
    bound_port: u16,
    /// True on a loopback address, and on any address after [`allow`](Self::allow).
    is_enforced: bool,
    /// Names and `*.suffix` patterns, without a port or a trailing dot. `*` matches every name.
    allowed_names: Vec<String>,
    /// The port's TLS settings. The host names in their certificate are allowed too.
    #[cfg(feature = "tls")]
    pub(super) tls: Option<super::tls::Tls>,
}

impl HostPolicy {
    /// Creates a policy that allows the host name in `bind_address`, the text that was resolved to `address`.
    pub(super) fn new(bind_address: &str, address: SocketAddr) -> Self {
        Self {
            bound_port: address.port(),
            is_enforced: address.ip().to_canonical().is_loopback(),
            allowed_names: Vec::from_iter(parse_authority(bind_address.trim()).map(|(name, _)| name.to_owned())),
            #[cfg(feature = "tls")]
            tls: None,
        }
    }

    /// Adds `names`, and enforces the policy whatever the bound address.
    pub(crate) fn allow(&mut self, names: impl IntoIterator<Item = impl AsRef<str>>) {
        self.is_enforced = true;
        for entry in names {
            let entry = entry.as_ref().trim();
            match parse_authority(entry) {
                Some((name, _)) => self.allowed_names.push(name.to_owned()),
                None => log::warn!("allow_hosts: ignored {entry:?}; expected a name such as app.example or *.example"),
            }
        }
    }

    /// Returns 403 if `Host` has the bound port and a name that is not allowed, and 400 if `Host` is malformed.
    ///
    /// The authority of an absolute-form target is checked as well as `Host`, which hooks and the origin check read.
    pub(crate) fn check(&self, request: &Request<'_>) -> Result<(), Reply> {
        if !self.is_enforced {
            return Ok(());
        }
        let default_port = if request.is_secure() { 443 } else { 80 };
        for authority in [request.header_bytes("host"), request.get_target_authority()].into_iter().flatten() {
            let Some((name, port)) = str::from_utf8(authority).ok().and_then(parse_authority) else {
                return Err(Reply::text(400, "Host must be a name or an IP address, with an optional port"));
            };
            if port.unwrap_or(default_port) == self.bound_port && !self.is_allowed(name) {
                let advice = "use localhost or an IP address, or add the name with `allow_hosts`";
                return Err(Reply::text(403, format!("the host {name:.255} is not allowed; {advice}")));
            }
        }
        Ok(())
    }

    fn is_allowed(&self, name: &str) -> bool {
        // No DNS answer is involved in an IP literal, and `localhost` with its subdomains is reserved (RFC 6761).
        let mut patterns =
            ["localhost", "*.localhost"].into_iter().chain(self.allowed_names.iter().map(String::as_str));
        if name.parse::<Ipv4Addr>().is_ok() || name.starts_with('[') || patterns.any(|it| matches_pattern(name, it)) {
            return true;
        }
        #[cfg(feature = "tls")]
        if let Some(tls) = &self.tls {
            return tls.is_valid_for_name(name);
        }
        false
    }
}

fn matches_pattern(name: &str, pattern: &str) -> bool {
    match pattern.strip_prefix('*') {
        Some(suffix) if suffix.is_empty() || suffix.starts_with('.') => {
            let suffix_start = name.len().checked_sub(suffix.len());
            suffix_start.and_then(|start| name.get(start..)).is_some_and(|end| end.eq_ignore_ascii_case(suffix))
        }
        _ => name.eq_ignore_ascii_case(pattern),
    }
}

/// Splits `name[:port]` without allocating. The name loses a trailing dot; an IPv6 literal keeps its brackets.
fn parse_authority(authority: &str) -> Option<(&str, Option<u16>)> {
    let (name, port) = match authority.rsplit_once(':') {
        Some((name, "")) => (name, None),
        Some((name, port)) if !port.ends_with(']') => (name, Some(port.parse().ok()?)),
        _ => (authority, None),
    };
    let is_valid = match name.strip_prefix('[') {
        Some(literal) => literal.strip_suffix(']')?.split('%').next()?.parse::<Ipv6Addr>().is_ok(),
        None => !name.bytes().any(|byte| matches!(byte, 0..=b' ' | b':' | b'/' | b'\\' | b'@' | b'?' | b'#' | b',')),
    };
    is_valid.then(|| (name.strip_suffix('.').unwrap_or(name), port))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::http::Peer;

    /// Ports 80 and 443 need privileges, so these cases cannot use a socket.
    #[test]
    fn host_without_a_port_names_the_default_port_of_the_scheme() {
        for (bound_port, secure, is_rejected) in [(80, false, true), (443, true, true), (443, false, false)] {
            let address = SocketAddr::from(([127, 0, 0, 1], bound_port));
            let peer = Peer { secure, ..Peer::new(address) };
            let request = Request::new(b"GET / HTTP/1.1\r\nHost: other.example\r\n\r\n", &[], &peer);
            assert_eq!(HostPolicy::new("localhost:0", address).check(&request).is_err(), is_rejected);
        }
    }
}
