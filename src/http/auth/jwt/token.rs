//! Parses a token in the compact form of RFC 7515, without verifying it.

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use serde_json::{Map, Value};

use crate::http::auth::denied::Denied;

pub(super) struct Token<'a> {
    pub(super) algorithm: String,
    pub(super) key_id: Option<String>,
    pub(super) claims: Map<String, Value>,
    /// The encoded header and claims, which the signature covers.
    pub(super) message: &'a [u8],
    pub(super) signature: Vec<u8>,
}

impl<'a> Token<'a> {
    /// Keys and URLs in the header (`jwk`, `jku`, `x5c`, `x5u`) are ignored.
    pub(super) fn parse(text: &'a [u8]) -> Result<Self, Denied> {
        let mut parts = text.split(|&byte| byte == b'.');
        let (Some(header), Some(claims), Some(signature), None) =
            (parts.next(), parts.next(), parts.next(), parts.next())
        else {
            return Err(Denied::unauthorized("the token is not a JWT, which has three parts separated by dots"));
        };
        let message = &text[..header.len() + 1 + claims.len()];
        let mut header = decode_object("header", header)?;
        if header.contains_key("crit") {
            return Err(Denied::unauthorized("the token's header has `crit`, and no extension is supported"));
        }
        let Some(Value::String(algorithm)) = header.remove("alg") else {
            return Err(Denied::unauthorized("the token's header has no `alg`"));
        };
        if algorithm.eq_ignore_ascii_case("none") {
            return Err(Denied::unauthorized("the token is not signed: its `alg` is none"));
        }
        let key_id = match header.remove("kid") {
            None | Some(Value::Null) => None,
            Some(Value::String(key_id)) => Some(key_id),
            Some(_) => return Err(Denied::unauthorized("the token's `kid` is not a string")),
        };
        let (claims, signature) = (decode_object("payload", claims)?, decode_part("signature", signature)?);
        Ok(Self { algorithm, key_id, claims, message, signature })
    }
}

fn decode_part(name: &str, part: &[u8]) -> Result<Vec<u8>, Denied> {
    URL_SAFE_NO_PAD.decode(part).map_err(|_| Denied::unauthorized(format!("the token's {name} is not base64url")))
}

fn decode_object(name: &str, part: &[u8]) -> Result<Map<String, Value>, Denied> {
    serde_json::from_slice(&decode_part(name, part)?)
        .map_err(|_| Denied::unauthorized(format!("the token's {name} is not a JSON object")))
}
