//! The stored form of a request: only the parts that are needed to decode it again.

use std::borrow::Cow;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::time::{SystemTime, UNIX_EPOCH};

use bytes::{Buf, BufMut};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::content::Content;
use crate::http::{Peer, Principal, Request};

/// The peer of a record that does not store one.
pub(super) const UNKNOWN_ADDRESS: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::UNSPECIFIED), 0);
/// The flags in the first byte of a record's security field. With `HAS_PRINCIPAL`, a field with the principal follows.
const IS_SECURE: u8 = 1;
const HAS_PRINCIPAL: u8 = 2;

/// A principal, as records and dead letters store it in JSON.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct StoredPrincipal<'a> {
    name: Cow<'a, str>,
    claims: Cow<'a, Map<String, Value>>,
    expires_at: Option<SystemTime>,
}

impl<'a> StoredPrincipal<'a> {
    pub(super) fn new(principal: &'a Principal) -> Self {
        // serde cannot represent an earlier time.
        let expires_at = principal.expires_at().map(|time| time.max(UNIX_EPOCH));
        Self { name: principal.name().into(), claims: Cow::Borrowed(principal.claims()), expires_at }
    }

    pub(super) fn into_owned(self) -> StoredPrincipal<'static> {
        let (name, claims) = (self.name.into_owned().into(), Cow::Owned(self.claims.into_owned()));
        StoredPrincipal { name, claims, expires_at: self.expires_at }
    }

    pub(super) fn into_principal(self) -> Principal {
        let principal = Principal::new(self.name).with_claims(self.claims.into_owned());
        self.expires_at.into_iter().fold(principal, Principal::with_expiry)
    }
}

fn write_field(out: &mut Vec<u8>, parts: &[&[u8]]) {
    out.put_u32_le(parts.iter().map(|part| part.len() as u32).sum());
    parts.iter().for_each(|part| out.put_slice(part));
}

/// Appends a request whose items depend only on its body, its `Content-Type`, and if `has_principal` its principal.
#[inline]
pub(super) fn write_body(out: &mut Vec<u8>, content: &Content<'_>, has_principal: bool) {
    match content.has_content_headers.then(|| content.request.header_bytes("content-type")).flatten() {
        Some(content_type) => write_field(out, &[b"POST / HTTP/1.1\r\nContent-Type: ", content_type, b"\r\n\r\n"]),
        None => write_field(out, &[]),
    }
    write_sender(out, &content.request, false, has_principal);
    out.put_slice(content.request.body());
}

/// Appends `request` with its head, if `has_peer` with its peer, and if `has_principal` with its principal.
pub(super) fn write_request(out: &mut Vec<u8>, request: &Request<'_>, has_peer: bool, has_principal: bool) {
    write_field(out, &[request.raw_head()]);
    write_sender(out, request, has_peer, has_principal);
    out.put_slice(request.body());
}

/// Appends the fields between the head and the body.
#[inline]
fn write_sender(out: &mut Vec<u8>, request: &Request<'_>, has_peer: bool, has_principal: bool) {
    let principal = has_principal.then(|| request.principal()).flatten();
    let principal_flag = if principal.is_some() { HAS_PRINCIPAL } else { 0 };
    if has_peer {
        let flags = principal_flag | if request.is_secure() { IS_SECURE } else { 0 };
        write_field(out, &[request.peer().to_string().as_bytes()]);
        write_field(out, &[&[flags], request.client_certificate().unwrap_or_default()]);
    } else {
        write_field(out, &[]);
        write_field(out, &[principal.map_or(&[], |_| &[HAS_PRINCIPAL])]);
    }
    if let Some(principal) = principal {
        write_field(out, &[&serde_json::to_vec(&StoredPrincipal::new(principal)).unwrap_or_default()]);
    }
}

/// A parsed record.
pub(super) struct Record<'a> {
    pub(super) head: &'a [u8],
    pub(super) peer: Peer,
    pub(super) principal: Option<Principal>,
    pub(super) body: &'a [u8],
}

impl<'a> Record<'a> {
    pub(super) fn read(mut bytes: &'a [u8]) -> Option<Self> {
        let mut read_field = || {
            let len = bytes.try_get_u32_le().ok()?;
            bytes.split_off(..len as usize)
        };
        let (head, address, security) = (read_field()?, read_field()?, read_field()?);
        let (address, flags) = (str::from_utf8(address).ok()?.parse(), security.first().copied().unwrap_or(0));
        let peer = Peer {
            address: address.unwrap_or(UNKNOWN_ADDRESS),
            secure: flags & IS_SECURE != 0,
            certificate: security.get(1..).filter(|der| !der.is_empty()).map(Into::into),
        };
        let principal = match flags & HAS_PRINCIPAL {
            0 => None,
            _ => Some(serde_json::from_slice::<StoredPrincipal<'_>>(read_field()?).ok()?.into_principal()),
        };
        Some(Self { head, peer, principal, body: bytes })
    }

    pub(super) fn request(&self) -> Request<'_> {
        Request::new(self.head, self.body, &self.peer).with_principal(self.principal.as_ref())
    }
}
