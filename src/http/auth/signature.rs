//! Verifies HMAC-SHA256 signatures of a request's body, in the formats of webhook senders.

use std::time::{Duration, SystemTime};

use base64::Engine;
use base64::engine::general_purpose::{STANDARD, STANDARD_NO_PAD};
use hmac::{Hmac, KeyInit, Mac};
use sha2::Sha256;
use smallvec::SmallVec;
use subtle::ConstantTimeEq;

use super::denied::Denied;
use crate::http::request::Request;

/// The default maximum difference between a signed timestamp and the clock.
const DEFAULT_TOLERANCE: Duration = Duration::from_secs(5 * 60);

// Each header's name, followed by its alternative name.
pub(super) const STANDARD_ID_HEADERS: &[&str] = &["webhook-id", "svix-id"];
const STANDARD_TIMESTAMP_HEADERS: &[&str] = &["webhook-timestamp", "svix-timestamp"];
const STANDARD_SIGNATURE_HEADERS: &[&str] = &["webhook-signature", "svix-signature"];
const SHOPIFY_SIGNATURE_HEADERS: &[&str] = &["X-Shopify-Hmac-Sha256", "Shopify-Hmac-Sha256"];

/// What a sender signs, and where it puts the signature.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Scheme {
    /// Signs the body. The signature is in the header with this name.
    Header(String),
    /// Signs the body.
    GitHub,
    /// Signs the body.
    Shopify,
    /// Signs `timestamp.body`.
    Stripe,
    /// Signs `v0:timestamp:body`.
    Slack,
    /// Signs `id.timestamp.body`, with a secret that is given in base64.
    Standard,
}

/// The signature headers of a request, parsed.
pub(super) struct SignedHead<'a> {
    /// The name of the header that has `signatures`.
    header_name: &'a str,
    /// Hexadecimal or base64. A sender that is rotating its secret sends one for each secret.
    signatures: SmallVec<[&'a str; 2]>,
    /// The parts of the signed message that precede the body.
    prefix: SmallVec<[&'a str; 4]>,
    /// Seconds since the Unix epoch, if the scheme signs a time.
    pub(super) timestamp: Option<&'a str>,
}

impl Scheme {
    pub(super) fn parse_head<'a>(&'a self, request: &Request<'a>) -> Result<SignedHead<'a>, Denied> {
        let require_signature =
            |names: &[&'a str]| find_header(request, names).ok_or_else(|| build_signature_error(names[0], "missing"));
        let require_header = |names: &[&'a str]| match find_header(request, names) {
            Some((_, value)) => Ok(value),
            None => Err(Denied::unauthorized(format!("the header {} is missing", names[0]))),
        };
        let parse_body_signature = |names: &[&'a str]| -> Result<SignedHead<'a>, Denied> {
            let (header_name, value) = require_signature(names)?;
            let tagged = value.split_at_checked(7).filter(|(tag, _)| tag.eq_ignore_ascii_case("sha256="));
            let signatures = smallvec::smallvec![tagged.map_or(value, |(_, rest)| rest)];
            Ok(SignedHead { header_name, signatures, prefix: SmallVec::new(), timestamp: None })
        };
        let (header_name, signatures, prefix, timestamp) = match self {
            Self::Header(name) => return parse_body_signature(&[name.as_str()]),
            Self::GitHub => return parse_body_signature(&["X-Hub-Signature-256"]),
            Self::Shopify => return parse_body_signature(SHOPIFY_SIGNATURE_HEADERS),
            Self::Stripe => {
                let (name, value) = require_signature(&["Stripe-Signature"])?;
                let timestamp = split_tagged(value, ',', "t=").next();
                let timestamp = timestamp.ok_or_else(|| Denied::unauthorized(format!("{name} has no timestamp")))?;
                (name, split_tagged(value, ',', "v1=").collect(), smallvec::smallvec![timestamp, "."], timestamp)
            }
            Self::Slack => {
                let (name, value) = require_signature(&["X-Slack-Signature"])?;
                let timestamp = require_header(&["X-Slack-Request-Timestamp"])?;
                (name, split_tagged(value, ',', "v0=").collect(), smallvec::smallvec!["v0:", timestamp, ":"], timestamp)
            }
            Self::Standard => {
                let (name, value) = require_signature(STANDARD_SIGNATURE_HEADERS)?;
                let (id, timestamp) =
                    (require_header(STANDARD_ID_HEADERS)?, require_header(STANDARD_TIMESTAMP_HEADERS)?);
                (
                    name,
                    split_tagged(value, ' ', "v1,").collect(),
                    smallvec::smallvec![id, ".", timestamp, "."],
                    timestamp,
                )
            }
        };
        Ok(SignedHead { header_name, signatures, prefix, timestamp: Some(timestamp) })
    }

    /// Returns the HMAC key for `secret`, or `None` if `secret` is empty or invalid.
    fn decode_secret(&self, secret: &[u8]) -> Option<Vec<u8>> {
        let key = match self {
            Self::Header(_) => secret.to_vec(),
            Self::Standard => {
                let text = str::from_utf8(secret).ok()?.trim();
                STANDARD_NO_PAD.decode(text.strip_prefix("whsec_").unwrap_or(text).trim_end_matches('=')).ok()?
            }
            _ => secret.trim_ascii().to_vec(),
        };
        (!key.is_empty()).then_some(key)
    }
}

/// A scheme, and the secrets of which one must have signed a request.
#[derive(Clone)]
pub(super) struct SignatureVerifier {
    pub(super) scheme: Scheme,
    pub(super) tolerance: Duration,
    keyed_macs: Vec<Hmac<Sha256>>,
}

impl SignatureVerifier {
    pub(super) fn new(scheme: Scheme) -> Self {
        Self { scheme, tolerance: DEFAULT_TOLERANCE, keyed_macs: Vec::new() }
    }

    /// Adds `secret`, unless it is empty or invalid.
    pub(super) fn with_secret(mut self, secret: &[u8]) -> Self {
        match self.scheme.decode_secret(secret) {
            Some(key) => self.keyed_macs.extend(Hmac::<Sha256>::new_from_slice(&key).ok()),
            None if secret.trim_ascii().is_empty() => log::warn!("a webhook secret is empty, and matches no signature"),
            None => log::warn!("a Standard Webhooks secret is not base64, and matches no signature"),
        }
        self
    }

    pub(super) fn verify(&self, request: &Request<'_>) -> Result<(), Denied> {
        let SignedHead { header_name, signatures, prefix, timestamp } = self.scheme.parse_head(request)?;
        let decode = |text: &&str| hex::decode(text).or_else(|_| STANDARD.decode(text)).ok();
        let decoded: SmallVec<[Vec<u8>; 2]> = signatures.iter().filter_map(decode).collect();
        if decoded.is_empty() {
            let cause =
                if signatures.is_empty() { "of an unsupported version" } else { "neither hexadecimal nor base64" };
            return Err(build_signature_error(header_name, cause));
        }
        let is_authentic = self.keyed_macs.iter().cloned().any(|mut mac| {
            prefix.iter().for_each(|part| mac.update(part.as_bytes()));
            let expected = mac.chain_update(request.body()).finalize().into_bytes();
            decoded.iter().any(|signature| expected.as_slice().ct_eq(signature).into())
        });
        if !is_authentic {
            return Err(build_signature_error(header_name, "wrong"));
        }
        timestamp.map_or(Ok(()), |timestamp| self.check_timestamp(timestamp).map_err(Denied::mark_recognized))
    }

    fn check_timestamp(&self, timestamp: &str) -> Result<(), Denied> {
        let signed_at: u64 = timestamp.parse().map_err(|_| {
            Denied::unauthorized(format!("the signed timestamp {timestamp:.32} is not a whole number of seconds"))
        })?;
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
        let (difference, tolerance) = (now.abs_diff(signed_at), self.tolerance.as_secs());
        if difference <= tolerance {
            return Ok(());
        }
        let direction = if signed_at < now { "old" } else { "in the future" };
        Err(Denied::unauthorized(format!(
            "the signed timestamp is {difference} s {direction}; the tolerance is {tolerance} s"
        )))
    }
}

/// Returns the name and value of the first header in `names` that `request` has.
pub(super) fn find_header<'a>(request: &Request<'a>, names: &[&'a str]) -> Option<(&'a str, &'a str)> {
    names.iter().find_map(|&name| Some((name, request.header(name)?)))
}

/// Returns the elements of `list` that start with `tag`, without the tag.
fn split_tagged<'a>(list: &'a str, separator: char, tag: &'static str) -> impl Iterator<Item = &'a str> {
    list.split(separator).filter_map(move |element| element.trim().strip_prefix(tag))
}

fn build_signature_error(header_name: &str, cause: &str) -> Denied {
    Denied::unauthorized(format!("the signature in {header_name} is {cause}"))
}
