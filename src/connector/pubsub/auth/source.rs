//! Getting a token from each kind of credentials.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use aws_lc_rs::rand::SystemRandom;
use aws_lc_rs::signature::{RSA_PKCS1_SHA256, RsaKeyPair};
use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use serde_json::{Value, json};
use ureq::http::header::{AUTHORIZATION, CONTENT_TYPE};
use ureq::http::{Request, Uri, request};

use super::token::Token;
use crate::Outcome;
use crate::connector::pubsub::error::{call_hook, format_hook_error};
use crate::connector::pubsub::message::parse_json;
use crate::connector::pubsub::transport::{Reply, Transport};
use crate::connector::pubsub::wire::parse_time;
use crate::connector::pubsub::{Code, Error};
use crate::kit::Backoff;

pub(super) const PUBSUB_SCOPE: &str = "https://www.googleapis.com/auth/pubsub";
/// The scope that impersonation requires.
const PLATFORM_SCOPE: &str = "https://www.googleapis.com/auth/cloud-platform";
const HOUR: Duration = Duration::from_secs(3_600);
const TIMEOUT: Duration = Duration::from_secs(15);
const MAX_FILE_BYTES: u64 = 1 << 20;

pub(super) const NONE_FOUND: &str = "no credentials found: set GOOGLE_APPLICATION_CREDENTIALS, run `gcloud auth \
                          application-default login`, or set PUBSUB_EMULATOR_HOST to use an emulator";

/// Where tokens come from. None of these types has `Debug`, so that none can be printed.
pub(super) enum TokenSource {
    ServiceAccount { email: String, key_id: Option<String>, key: RsaKeyPair },
    User(TokenExchange),
    External(Subject, TokenExchange),
    Impersonated { source: Box<TokenSource>, url: Uri, delegates: Vec<Value>, seconds: u64 },
    Metadata { host: String },
    Custom(Box<dyn Fn() -> Outcome<Token> + Send + Sync>),
}

/// A form to post to an OAuth token endpoint.
pub(super) struct TokenExchange {
    pub(super) url: Uri,
    pub(super) basic: Option<String>,
    pub(super) form: Vec<(&'static str, String)>,
}

/// An external identity provider's token, which is read again for each exchange. If `field` is set, `location` holds a
/// JSON object and the token is that field.
pub(super) struct Subject {
    pub(super) location: SubjectLocation,
    pub(super) field: Option<String>,
}

pub(super) enum SubjectLocation {
    File(PathBuf),
    Url { url: String, headers: Vec<(String, String)> },
}

impl TokenSource {
    pub(super) fn get_kind(&self) -> &'static str {
        match self {
            Self::ServiceAccount { .. } => "service account",
            Self::User(_) => "authorised user",
            Self::External(..) => "external account",
            Self::Impersonated { .. } => "impersonated service account",
            Self::Metadata { .. } => "metadata server",
            Self::Custom(_) => "custom source",
        }
    }

    /// Fetches a new token. A failure of unknown cause counts as transient if the source `has_worked` before.
    pub(super) fn fetch(&self, transport: &Transport, scope: &str, has_worked: bool) -> Result<Token, Error> {
        let ambiguous_code = if has_worked { Code::Unavailable } else { Code::Unauthenticated };
        match self {
            Self::ServiceAccount { email, key_id, key } => sign_jwt(email, key_id.as_deref(), key, scope),
            Self::User(exchange) => exchange.post(transport, &[]),
            Self::External(subject, exchange) => {
                let subject_token = subject.read(transport).map_err(|error| match error.code() {
                    code if code.is_transient() => error,
                    _ => Error::new(ambiguous_code, error.message()),
                })?;
                exchange.post(transport, &[("subject_token", &subject_token), ("scope", scope)])
            }
            Self::Impersonated { source, url, delegates, seconds } => {
                let source_token = source.fetch(transport, PLATFORM_SCOPE, has_worked)?;
                let head = Request::post(url)
                    .header(AUTHORIZATION, source_token.to_header()?)
                    .header(CONTENT_TYPE, "application/json");
                let body = json!({ "scope": [scope], "delegates": delegates, "lifetime": format!("{seconds}s") });
                let reply = parse_reply(&send(transport, head, Some(body.to_string().as_bytes()))?)?;
                let expires = parse_time(&get_required(&reply, "expireTime")?)
                    .map_err(|_| Error::unauthenticated("`expireTime` is not an RFC 3339 time"))?;
                let lifetime = expires.duration_since(SystemTime::now()).unwrap_or_default();
                Ok(Token::new(&get_required(&reply, "accessToken")?, lifetime))
            }
            Self::Metadata { host } => fetch_metadata_token(transport, host, has_worked),
            Self::Custom(source) => {
                call_hook(source).map_err(|error| Error::new(ambiguous_code, format_hook_error(error)))
            }
        }
    }
}

/// Signs a JWT that Google's APIs accept directly, so that no token endpoint is needed.
fn sign_jwt(email: &str, key_id: Option<&str>, key: &RsaKeyPair, scope: &str) -> Result<Token, Error> {
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
    let mut header = json!({ "alg": "RS256", "typ": "JWT" });
    if let Some(key_id) = key_id {
        header["kid"] = key_id.into();
    }
    let claims = json!({ "iss": email, "sub": email, "scope": scope, "iat": now, "exp": now + HOUR.as_secs() });
    let signed = [header, claims].map(|part| URL_SAFE_NO_PAD.encode(part.to_string())).join(".");
    let mut signature = vec![0; key.public_modulus_len()];
    key.sign(&RSA_PKCS1_SHA256, &SystemRandom::new(), signed.as_bytes(), &mut signature)
        .map_err(|_| Error::unauthenticated("cannot sign with private_key"))?;
    Ok(Token::new(&format!("{signed}.{}", URL_SAFE_NO_PAD.encode(signature)), HOUR))
}

/// Requests a token from the metadata server. If that has never responded, the machine is assumed to have none.
fn fetch_metadata_token(transport: &Transport, host: &str, has_worked: bool) -> Result<Token, Error> {
    let url = format!("http://{host}/computeMetadata/v1/instance/service-accounts/default/token");
    // A new pod's server takes a few seconds to start.
    let (mut backoff, mut retries) = (Backoff::default(), 0..5);
    loop {
        match transport.send(Request::get(&url).header("Metadata-Flavor", "Google"), None, Duration::from_secs(3)) {
            Ok(reply) => return parse_access_token(&check_status(reply)?),
            Err(error) if has_worked => return Err(error),
            Err(_) if retries.next().is_some() => transport.sleep(backoff.next_delay())?,
            Err(error) => return Err(Error::unauthenticated(format!("{NONE_FOUND} ({})", error.message()))),
        }
    }
}

impl TokenExchange {
    fn post(&self, transport: &Transport, extra_fields: &[(&str, &str)]) -> Result<Token, Error> {
        let form = form_urlencoded::Serializer::new(String::new())
            .extend_pairs(&self.form)
            .extend_pairs(extra_fields)
            .finish();
        let mut head = Request::post(&self.url).header(CONTENT_TYPE, "application/x-www-form-urlencoded");
        if let Some(basic) = &self.basic {
            head = head.header(AUTHORIZATION, basic);
        }
        parse_access_token(&send(transport, head, Some(form.as_bytes()))?)
    }
}

impl Subject {
    fn read(&self, transport: &Transport) -> Result<String, Error> {
        let bytes = match &self.location {
            SubjectLocation::File(path) => read_file(path).map_err(|e| e.context(path.display()))?,
            SubjectLocation::Url { url, headers } => {
                let head = headers.iter().fold(Request::get(url), |head, (name, value)| head.header(name, value));
                send(transport, head, None)?
            }
        };
        match &self.field {
            Some(field) => get_required(&parse_reply(&bytes)?, field),
            None => Ok(String::from_utf8_lossy(&bytes).trim_start_matches('\u{feff}').trim().to_owned()),
        }
    }
}

fn send(transport: &Transport, head: request::Builder, body: Option<&[u8]>) -> Result<Vec<u8>, Error> {
    transport.send(head, body, TIMEOUT).and_then(check_status)
}

/// Returns the body of a 2xx reply. Of an error reply only a standard error code is kept: its text may quote secrets.
fn check_status(reply: Reply) -> Result<Vec<u8>, Error> {
    const ADVICE: [(&str, &str); 8] = [
        ("invalid_grant", "the refresh token or subject token has expired or was revoked; sign in again"),
        ("invalid_client", "the client id or secret is wrong"),
        ("invalid_request", "a field of the credentials file is wrong"),
        ("invalid_scope", "the account may not use Pub/Sub's scope"),
        ("invalid_target", "the audience names no enabled identity provider"),
        ("unauthorized_client", "the client may not use this grant"),
        ("access_denied", "a policy forbids it"),
        ("PERMISSION_DENIED", "impersonating takes roles/iam.serviceAccountTokenCreator"),
    ];
    let (status, body) = (reply.status().as_u16(), reply.into_body());
    if (200..300).contains(&status) {
        return Ok(body);
    }
    let error = &parse_json::<Value>(&body).unwrap_or_default()["error"];
    let advice = ADVICE.iter().find(|(error_code, _)| error == error_code || error["status"] == *error_code);
    let advice = advice.map(|(error_code, advice)| format!(", {error_code}: {advice}")).unwrap_or_default();
    let code = if Code::from_http(status).is_transient() { Code::Unavailable } else { Code::Unauthenticated };
    Err(Error::new(code, format!("refused with HTTP {status}{advice}")))
}

fn parse_access_token(body: &[u8]) -> Result<Token, Error> {
    let reply = parse_reply(body)?;
    let lifetime = reply["expires_in"].as_u64().or_else(|| reply["expires_in"].as_str()?.parse().ok());
    Ok(Token::new(&get_required(&reply, "access_token")?, lifetime.map_or(HOUR, Duration::from_secs)))
}

fn parse_reply(body: &[u8]) -> Result<Value, Error> {
    parse_json(body).map_err(|e| Error::unauthenticated(format!("expected a token in JSON: {e}")))
}

/// Reads a file that holds credentials or a token.
pub(super) fn read_file(path: &Path) -> Result<Vec<u8>, Error> {
    let mut bytes = Vec::new();
    match File::open(path).and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes)) {
        Ok(length) if length as u64 > MAX_FILE_BYTES => {
            Err(Error::unauthenticated("the file is over 1 MiB, too large for credentials"))
        }
        Ok(_) => Ok(bytes),
        Err(e) => Err(Error::unauthenticated(format!("cannot read the file: {e}"))),
    }
}

pub(super) fn get_optional(object: &Value, field: &str) -> Option<String> {
    object[field].as_str().filter(|text| !text.is_empty()).map(str::to_owned)
}

pub(super) fn get_required(object: &Value, field: &str) -> Result<String, Error> {
    get_optional(object, field).ok_or_else(|| Error::unauthenticated(format!("{field:?} is missing or is not text")))
}
