//! Derives the id of an idempotency key from its text and its *scope*, which identifies its sender.
//!
//! The scope must be equal for a request and its retry. So it is the principal's name and issuer if there is one, and
//! otherwise the credentials without what can differ between the two: the peer's address, and signatures.

use std::collections::BTreeSet;

use sha2::{Digest, Sha256};

use super::options::Options;
use crate::http::{Access, AccessLog, Principal, Reply, Request, Webhook, bearer_token, run_hook};
use crate::journal::{IdempotencyKey, KeyId};

/// The names and values that identify a sender.
type Scope = BTreeSet<(String, Vec<u8>)>;

/// Applies the route's authorization rule to a request that has an `Idempotency-Key` header, and returns its principal
/// and its key. The key's `body_hash` must be set once the body is decompressed.
///
/// Quotes around the key are ignored. An empty key gives `None`, since it would make every request a duplicate.
pub(super) fn authorize_with_key(
    options: &Options,
    request: &Request<'_>,
) -> Result<(Option<Principal>, Option<IdempotencyKey>), Reply> {
    let access_log = AccessLog::default();
    let principal = options.auth.check(&request.with_access_log(Some(&access_log)))?;
    let text = match request.header_bytes("idempotency-key") {
        None | Some(b"" | b"\"\"") => return Ok((principal, None)),
        Some([b'"', text @ .., b'"'] | text) => text,
    };
    let get_default_scope = || match &principal {
        Some(principal) => {
            // A name is unique only among those of its issuer.
            let issuer = principal.claims().get("iss").map(|issuer| (":issuer".into(), issuer.to_string().into()));
            issuer.into_iter().chain([(":principal".into(), principal.name().into())]).collect()
        }
        None => collect_credentials(request, &access_log.into_inner()),
    };
    let id = derive_key_id(options, &request.with_principal(principal.as_ref()), text, get_default_scope)?;
    Ok((principal, Some(IdempotencyKey { id, ..IdempotencyKey::new(text, &[]) })))
}

/// Returns the key of a webhook's delivery, if it has an id. A retry with another body is never a conflict.
pub(super) fn derive_delivery_key(
    options: &Options,
    webhook: &Webhook,
    request: &Request<'_>,
) -> Result<Option<IdempotencyKey>, Reply> {
    // Where the key covers the body, a form must match the JSON body with the same payload.
    let payload = webhook.get_payload(request);
    let Some(text) = webhook.get_deduplication_key(&request.with_body(&payload)) else { return Ok(None) };
    let id = derive_key_id(options, request, &text, Scope::new)?;
    Ok(Some(IdempotencyKey { id, unscoped_id: id, body_hash: 0 }))
}

fn derive_key_id(
    options: &Options,
    request: &Request<'_>,
    text: &[u8],
    get_default_scope: impl FnOnce() -> Scope,
) -> Result<KeyId, Reply> {
    let mut scope = match &options.idempotency_scope {
        Some(get_scope) => {
            let scope = run_hook("the `idempotency_scope` function", || get_scope(request));
            let scope = scope.ok_or_else(|| Reply::text(500, "the `idempotency_scope` function failed"))?;
            [("scope".into(), scope.into())].into()
        }
        None => get_default_scope(),
    };
    // Each path that a route's parameters match has its own keys, as each route does.
    if options.path_pattern.is_some() {
        scope.insert((":path".into(), request.path().trim_end_matches('/').into()));
    }
    // The hash is cryptographic: the id is stored, and must not reveal the credentials.
    let mut hasher = Sha256::new();
    for part in scope.iter().flat_map(|(name, value)| [name.as_bytes(), value]).chain([text]) {
        hasher.update((part.len() as u64).to_le_bytes());
        hasher.update(part);
    }
    let digest = hasher.finalize();
    Ok(std::array::from_fn(|index| digest[index]))
}

/// The names and values that identify the sender of `request`, given what the authorization rules read of it.
fn collect_credentials(request: &Request<'_>, accesses: &[Access]) -> Scope {
    let is_authorization = |name: &str| name.eq_ignore_ascii_case("authorization");
    // A rule that reads the body verifies a signature, and its other inputs can differ for each attempt.
    let (signature_rules, other_rules): (Vec<_>, Vec<_>) =
        accesses.split(|access| *access == Access::NextRule).partition(|reads| reads.contains(&Access::Body));
    let mut credentials = BTreeSet::new();
    let mut add = |name: &str, value: Option<&[u8]>| {
        credentials.extend(value.map(|value| (name.to_ascii_lowercase(), value.to_vec())));
    };
    add(":certificate", request.client_certificate());
    // With signature rules joined by `or`, the number of rules tried tells which secret, and so which sender, matched.
    add(":signature rule", (signature_rules.len() > 1).then_some(&(signature_rules.len() as u64).to_le_bytes()));

    let token = bearer_token(request);
    add(":bearer", token.as_deref());
    let is_signed = signature_rules
        .iter()
        .flat_map(|reads| reads.iter())
        .any(|access| matches!(access, Access::Header(name) if is_authorization(name)));
    let authorization = request.header_bytes("authorization").filter(|value| {
        let has_scheme =
            |scheme: &[u8]| value.get(..scheme.len()).is_some_and(|start| start.eq_ignore_ascii_case(scheme));
        // Skip a list of parameters, as in Digest, OAuth 1 or AWS Signature: its nonce or time differs on a retry.
        !has_scheme(b"bearer ") && (has_scheme(b"basic ") || !(is_signed || value.contains(&b',')))
    });
    add("authorization", authorization);

    for access in other_rules.into_iter().flatten() {
        match access {
            Access::Header(name) if !is_authorization(name) => add(name, request.header_bytes(name)),
            Access::Parameter(name) if name != "access_token" => {
                add(&format!("?{name}"), request.query(name).as_deref().map(str::as_bytes));
            }
            _ => {}
        }
    }
    credentials
}
