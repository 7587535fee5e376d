//! Verification of JSON Web Tokens (RFC 7519).

mod cache;
mod claims;
mod jwks;
mod key;
mod token;
mod verifier;

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use aws_lc_rs::hmac;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use ureq::http::Uri;
use ureq::tls::Certificate;

use self::claims::ClaimRules;
use self::jwks::JwksClient;
use self::key::{Key, KeySet};
use self::verifier::{KeyProvider, TokenVerifier};
use super::rule::{Auth, require_bearer_token};
use crate::base::http_client::is_private;
use crate::{Error, ErrorKind};

const GOOGLE_JWKS_URL: &str = "https://www.googleapis.com/oauth2/v3/certs";
const MAX_LEEWAY: Duration = Duration::from_secs(24 * 60 * 60);

/// A rule that requires a JSON Web Token, as `Authorization: Bearer TOKEN` or `?access_token=TOKEN`. Convert it into an
/// [`Auth`].
///
/// The token must have the claims `sub` and `exp`. Its [`Principal`](crate::net::Principal) has `sub` as its name, all
/// its claims, and its expiry time.
///
/// ```
/// use spoutline::net::{Auth, Jwt};
///
/// let auth: Auth = Jwt::hs256("a secret of at least 32 random bytes").audience("metering").into();
/// ```
#[derive(Clone)]
pub struct Jwt {
    source: KeySource,
    rules: ClaimRules,
    roots: Vec<Certificate<'static>>,
}

#[derive(Clone)]
enum KeySource {
    Key(Arc<Key>),
    Url(Uri),
}

impl Jwt {
    fn new(source: KeySource) -> Self {
        Self { source, rules: ClaimRules::default(), roots: Vec::new() }
    }

    fn from_secret(name: &'static str, algorithm: hmac::Algorithm, secret: &[u8]) -> Self {
        let min_length = algorithm.digest_algorithm().output_len();
        if secret.len() < min_length {
            log::warn!("JWT: the {name} secret has {} bytes; use at least {min_length} random bytes", secret.len());
        }
        Self::new(KeySource::Key(Key::from_secret(name, algorithm, secret).into()))
    }

    /// Accepts HS256 tokens signed with `secret`, which should be at least 32 random bytes. An empty `secret` rejects
    /// every request.
    pub fn hs256(secret: impl AsRef<[u8]>) -> Self {
        Self::from_secret("HS256", hmac::HMAC_SHA256, secret.as_ref())
    }

    /// Like [`hs256`](Self::hs256), for HS384 and at least 48 bytes.
    pub fn hs384(secret: impl AsRef<[u8]>) -> Self {
        Self::from_secret("HS384", hmac::HMAC_SHA384, secret.as_ref())
    }

    /// Like [`hs256`](Self::hs256), for HS512 and at least 64 bytes.
    pub fn hs512(secret: impl AsRef<[u8]>) -> Self {
        Self::from_secret("HS512", hmac::HMAC_SHA512, secret.as_ref())
    }

    /// Accepts tokens signed with `algorithm` and the private half of the key in `pem`.
    ///
    /// `algorithm` is `RS256`, `RS384`, `RS512`, `PS256`, `PS384`, `PS512`, `ES256`, `ES384`, `ES512` or `EdDSA`. `pem`
    /// is a `PUBLIC KEY`, an `RSA PUBLIC KEY`, or a `CERTIFICATE`, of which only the key is used.
    ///
    /// # Errors
    /// If `algorithm` is unknown, or `pem` has no public key for it. An RSA key must have 2,048 to 8,192 bits.
    pub fn public_key(algorithm: &str, pem: impl AsRef<[u8]>) -> Result<Self, Error> {
        let key = Key::from_pem(algorithm, pem.as_ref()).map_err(build_config_error)?;
        Ok(Self::new(KeySource::Key(key.into())))
    }

    /// Accepts tokens from `issuer` that are signed with a key in the JSON Web Key Set at `url`.
    ///
    /// The conversion into an [`Auth`] starts a thread that fetches and refreshes the keys, until the last clone of that
    /// `Auth` is dropped. A token whose key has not been fetched yet gets 503 with `Retry-After`.
    ///
    /// # Errors
    /// As [`jwks_url`](Self::jwks_url).
    pub fn jwks(url: &str, issuer: impl Into<String>) -> Result<Self, Error> {
        Ok(Self::new(KeySource::Url(parse_url(url)?)).issuer(issuer))
    }

    /// Accepts the tokens of an authenticated Pub/Sub push subscription, with Google's keys and a leeway of 60 s.
    ///
    /// `audience` is the subscription's audience, which is its push endpoint's URL unless it sets another. A token for
    /// an account other than `service_account_email` gets 403.
    pub fn google_push(audience: impl Into<String>, service_account_email: impl Into<String>) -> Self {
        let mut jwt = Self::new(KeySource::Url(Uri::from_static(GOOGLE_JWKS_URL)));
        jwt.rules.verified_email = Some(service_account_email.into());
        let jwt = jwt.issuer("https://accounts.google.com").issuer("accounts.google.com");
        jwt.audience(audience).leeway(Duration::from_secs(60))
    }

    /// Replaces the source of keys with the JSON Web Key Set at `url`.
    ///
    /// # Errors
    /// If `url` is neither `https` nor `http` on a loopback address.
    pub fn jwks_url(self, url: &str) -> Result<Self, Error> {
        Ok(Self { source: KeySource::Url(parse_url(url)?), ..self })
    }

    /// Trusts only the certificate authorities in `pem` when it fetches keys. Default: the Mozilla roots.
    ///
    /// # Errors
    /// If `pem` is invalid or has no certificate.
    pub fn root_certificates(self, pem: impl AsRef<[u8]>) -> Result<Self, Error> {
        let roots = CertificateDer::pem_slice_iter(pem.as_ref())
            .map(|certificate| certificate.map(|der| Certificate::from_der(&der).to_owned()))
            .collect::<Result<Vec<_>, _>>();
        let roots = roots.ok().filter(|roots| !roots.is_empty());
        Ok(Self { roots: roots.ok_or_else(|| build_config_error("the root certificates are not valid PEM"))?, ..self })
    }

    /// Adds an accepted value of the claim `iss`, which is then required. Default: any issuer that has the key.
    #[must_use]
    pub fn issuer(mut self, issuer: impl Into<String>) -> Self {
        self.rules.issuers.push(issuer.into());
        self
    }

    /// Adds an accepted value of the claim `aud`, which is then required. Default: only tokens without `aud` pass.
    #[must_use]
    pub fn audience(mut self, audience: impl Into<String>) -> Self {
        self.rules.audiences.push(audience.into());
        self
    }

    /// Accepts a token for `leeway`, at most a day, after `exp` and before `nbf`. Default: 0 s after `exp`, and 60 s
    /// before `nbf`.
    #[must_use]
    pub fn leeway(mut self, leeway: Duration) -> Self {
        let leeway = leeway.min(MAX_LEEWAY);
        (self.rules.expiry_leeway, self.rules.not_before_leeway) = (leeway, leeway);
        self
    }

    /// Accepts tokens without `exp`, which never expire. Default: they are rejected.
    #[must_use]
    pub fn allow_missing_expiry(mut self) -> Self {
        self.rules.requires_expiry = false;
        self
    }
}

impl From<Jwt> for Auth {
    fn from(Jwt { source, rules, roots }: Jwt) -> Self {
        let keys = match source {
            KeySource::Key(key) => KeyProvider::Fixed(KeySet::new(vec![key])),
            KeySource::Url(url) => KeyProvider::Fetched(JwksClient::start(url, &roots)),
        };
        let verifier = TokenVerifier { keys, rules };
        Self::identify(move |request| verifier.verify(&require_bearer_token(request)?)).apply_to_head()
    }
}

/// The key and the URL are left out.
impl fmt::Debug for Jwt {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Jwt").field("rules", &self.rules).finish_non_exhaustive()
    }
}

fn parse_url(url: &str) -> Result<Uri, Error> {
    let uri = url.trim().parse::<Uri>().ok();
    uri.filter(|uri| matches!(uri.scheme_str(), Some("http" | "https")) && is_private(uri))
        .ok_or_else(|| build_config_error("the JWKS URL must be https://, or http:// on a loopback address"))
}

fn build_config_error(cause: impl fmt::Display) -> Error {
    Error::new(ErrorKind::Config, format!("JWT: {cause}"))
}
