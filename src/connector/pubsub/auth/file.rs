//! Parses credentials files. Errors name a field, and never quote a value that could be secret.

use aws_lc_rs::signature::RsaKeyPair;
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use rustls::pki_types::PrivateKeyDer;
use rustls::pki_types::pem::PemObject;
use serde_json::{Value, json};
use ureq::http::Uri;

use super::source::{Subject, SubjectLocation, TokenExchange, TokenSource, get_optional, get_required};
use crate::base::http_client::is_private;
use crate::connector::pubsub::Error;
use crate::connector::pubsub::message::parse_json;

/// The source of tokens that a file describes, and its quota project.
pub(super) fn parse(bytes: &[u8]) -> Result<(TokenSource, Option<String>), Error> {
    // Reading into `Value` can only fail on syntax, and those errors give a position but no text.
    let file: Value =
        parse_json(bytes).map_err(|e| Error::unauthenticated(format!("the credentials are not UTF-8 JSON: {e}")))?;
    Ok((parse_source(&file)?, get_optional(&file, "quota_project_id")))
}

fn parse_source(file: &Value) -> Result<TokenSource, Error> {
    match get_required(file, "type")?.as_str() {
        "service_account" => Ok(TokenSource::ServiceAccount {
            email: get_required(file, "client_email")?,
            key_id: get_optional(file, "private_key_id"),
            key: parse_private_key(&get_required(file, "private_key")?)?,
        }),
        "authorized_user" => Ok(TokenSource::User(TokenExchange {
            url: parse_https_url(file, "token_uri", Some("https://oauth2.googleapis.com/token"))?,
            basic: None,
            form: build_form(file, "refresh_token", &["refresh_token", "client_id", "client_secret"])?,
        })),
        "external_account_authorized_user" => Ok(TokenSource::User(TokenExchange {
            url: parse_https_url(file, "token_url", Some("https://sts.googleapis.com/v1/oauthtoken"))?,
            basic: build_basic_header(file),
            form: build_form(file, "refresh_token", &["refresh_token"])?,
        })),
        "external_account" => parse_external_account(file),
        "impersonated_service_account" => parse_impersonation(
            file,
            parse_source(&file["source_credentials"]).map_err(|e| e.context("source_credentials"))?,
        ),
        other => Err(Error::unauthenticated(format!(
            "credentials of type \"{other:.40}\" are not supported; use Credentials::from_fn"
        ))),
    }
}

fn parse_external_account(file: &Value) -> Result<TokenSource, Error> {
    let from = &file["credential_source"];
    let location = match (get_optional(from, "file"), get_optional(from, "url")) {
        // Reject an AWS source, which has an `environment_id`. It has a `url` too, but that does not return a token.
        (Some(path), _) if from["environment_id"].is_null() => SubjectLocation::File(path.into()),
        (None, Some(url)) if from["environment_id"].is_null() => {
            let headers = from["headers"].as_object().into_iter().flatten();
            let headers = headers.filter_map(|(name, value)| Some((name.clone(), value.as_str()?.to_owned())));
            SubjectLocation::Url { url, headers: headers.collect() }
        }
        _ => {
            return Err(Error::unauthenticated(
                "credential_source must be a file or a url; for AWS, an executable or a certificate use Credentials::from_fn",
            ));
        }
    };
    let in_json = from["format"]["type"] == "json";
    let field = in_json.then(|| get_required(&from["format"], "subject_token_field_name")).transpose()?;

    let mut form =
        build_form(file, "urn:ietf:params:oauth:grant-type:token-exchange", &["audience", "subject_token_type"])?;
    form.push(("requested_token_type", "urn:ietf:params:oauth:token-type:access_token".to_owned()));
    let basic = build_basic_header(file);
    if let (None, Some(project)) = (&basic, get_optional(file, "workforce_pool_user_project")) {
        form.push(("options", json!({ "userProject": project }).to_string()));
    }
    let url = parse_https_url(file, "token_url", Some("https://sts.googleapis.com/v1/token"))?;
    let source = TokenSource::External(Subject { location, field }, TokenExchange { url, basic, form });
    if get_optional(file, IMPERSONATION_URL).is_some() { parse_impersonation(file, source) } else { Ok(source) }
}

const IMPERSONATION_URL: &str = "service_account_impersonation_url";

fn parse_impersonation(file: &Value, source: TokenSource) -> Result<TokenSource, Error> {
    Ok(TokenSource::Impersonated {
        source: Box::new(source),
        url: parse_https_url(file, IMPERSONATION_URL, None)?,
        delegates: file["delegates"].as_array().cloned().unwrap_or_default(),
        seconds: file["service_account_impersonation"]["token_lifetime_seconds"].as_u64().unwrap_or(3_600),
    })
}

fn parse_private_key(pem: &str) -> Result<RsaKeyPair, Error> {
    let key = match PrivateKeyDer::from_pem_slice(pem.as_bytes()) {
        Ok(PrivateKeyDer::Pkcs8(der)) => RsaKeyPair::from_pkcs8(der.secret_pkcs8_der()).ok(),
        Ok(PrivateKeyDer::Pkcs1(der)) => RsaKeyPair::from_der(der.secret_pkcs1_der()).ok(),
        _ => None,
    };
    key.ok_or_else(|| Error::unauthenticated("private_key is not an RSA key of 2,048 bits or more in PEM"))
}

fn build_form(file: &Value, grant: &str, fields: &[&'static str]) -> Result<Vec<(&'static str, String)>, Error> {
    let fields = fields.iter().map(|&field| Ok((field, get_required(file, field)?)));
    std::iter::once(Ok(("grant_type", grant.to_owned()))).chain(fields).collect()
}

fn build_basic_header(file: &Value) -> Option<String> {
    let pair =
        format!("{}:{}", get_optional(file, "client_id")?, get_optional(file, "client_secret").unwrap_or_default());
    Some(format!("Basic {}", STANDARD.encode(pair)))
}

/// Parses the URL in `field`, or else `default`. Secrets will be sent to it, so it must be HTTPS or loopback.
fn parse_https_url(file: &Value, field: &str, default: Option<&str>) -> Result<Uri, Error> {
    let text = get_required(file, field).or_else(|missing| default.map(str::to_owned).ok_or(missing))?;
    text.parse().ok().filter(is_private).ok_or_else(|| Error::unauthenticated(format!("{field} is not an https URL")))
}
