//! Verification keys, each bound to one algorithm, from a secret, PEM or a JSON Web Key Set (RFC 7517).

use std::sync::Arc;

use aws_lc_rs::hmac;
use aws_lc_rs::signature::{self, ParsedPublicKey, RsaParameters, RsaPublicKeyComponents, VerificationAlgorithm};
use base64::Engine;
use base64::engine::general_purpose::{STANDARD, URL_SAFE_NO_PAD};
use parking_lot::RwLock;
use rustls::pki_types::CertificateDer;
use rustls::server::ParsedCertificate;
use serde_json::Value;

use super::cache::TokenCache;

const RSA_ALGORITHMS: [(&str, &RsaParameters); 6] = [
    ("RS256", &signature::RSA_PKCS1_2048_8192_SHA256),
    ("RS384", &signature::RSA_PKCS1_2048_8192_SHA384),
    ("RS512", &signature::RSA_PKCS1_2048_8192_SHA512),
    ("PS256", &signature::RSA_PSS_2048_8192_SHA256),
    ("PS384", &signature::RSA_PSS_2048_8192_SHA384),
    ("PS512", &signature::RSA_PSS_2048_8192_SHA512),
];

/// Each algorithm's name, the name of its curve, and its implementation.
const CURVE_ALGORITHMS: [(&str, &str, &dyn VerificationAlgorithm); 4] = [
    ("ES256", "P-256", &signature::ECDSA_P256_SHA256_FIXED),
    ("ES384", "P-384", &signature::ECDSA_P384_SHA384_FIXED),
    ("ES512", "P-521", &signature::ECDSA_P521_SHA512_FIXED),
    ("EdDSA", "Ed25519", &signature::ED25519),
];

/// The lengths of an RSA modulus that the algorithms accept.
const RSA_MODULUS_BYTES: std::ops::RangeInclusive<usize> = 256..=1024;
/// The lengths of such a key in DER, which adds 12 to 40 bytes.
const RSA_DER_BYTES: std::ops::RangeInclusive<usize> = 268..=1064;

pub(super) struct Key {
    /// The `kid`. A key without one is tried for every token.
    pub(super) id: Option<String>,
    pub(super) algorithm: &'static str,
    material: KeyMaterial,
}

enum KeyMaterial {
    /// `None` for an empty secret, which matches no signature.
    Secret(Option<Box<hmac::Key>>),
    Public(ParsedPublicKey),
}

impl Key {
    pub(super) fn from_secret(name: &'static str, algorithm: hmac::Algorithm, secret: &[u8]) -> Self {
        let key = (!secret.trim_ascii().is_empty()).then(|| hmac::Key::new(algorithm, secret).into());
        Self { id: None, algorithm: name, material: KeyMaterial::Secret(key) }
    }

    pub(super) fn from_pem(algorithm: &str, pem: &[u8]) -> Result<Self, String> {
        let der = decode_public_key(pem)?;
        let algorithm = normalize_algorithm(algorithm);
        let rsa = RSA_ALGORITHMS.into_iter().find(|(name, _)| *name == algorithm);
        let curve = CURVE_ALGORITHMS.into_iter().find(|(name, ..)| *name == algorithm);
        let (algorithm, key_type, key) = match (rsa, curve) {
            (Some((name, parameters)), _) => {
                let key = ParsedPublicKey::new(parameters, &der).ok().filter(|_| RSA_DER_BYTES.contains(&der.len()));
                (name, "RSA of 2,048 to 8,192 bits", key)
            }
            (_, Some((name, curve, parameters))) => (name, curve, ParsedPublicKey::new(parameters, &der).ok()),
            _ => return Err(format!("{algorithm:?} is not a public-key algorithm, such as RS256, ES256 or EdDSA")),
        };
        let key = key.ok_or_else(|| format!("the public key is not {key_type}, which {algorithm} requires"))?;
        Ok(Self { id: None, algorithm, material: KeyMaterial::Public(key) })
    }

    /// Returns a key for each algorithm that `jwk` allows: its `alg`, or else those of its type. Returns `None` if it is
    /// invalid, or not a public key for signatures.
    fn from_jwk(jwk: &Value) -> Option<Vec<Self>> {
        let get_text = |name: &str| jwk[name].as_str();
        let decode = |name: &str| URL_SAFE_NO_PAD.decode(get_text(name)?.trim_end_matches('=')).ok();
        // Some issuers prefix a zero byte, as for a signed integer.
        let decode_integer =
            |name: &str| Some(decode(name)?.into_iter().skip_while(|&byte| byte == 0).collect::<Vec<u8>>());
        let is_allowed = |name: &str| get_text("alg").is_none_or(|algorithm| normalize_algorithm(algorithm) == name);
        let create_key = |algorithm, key| Self {
            id: get_text("kid").map(str::to_owned),
            algorithm,
            material: KeyMaterial::Public(key),
        };
        let can_verify = jwk["key_ops"].as_array().is_none_or(|names| names.iter().any(|name| name == "verify"));
        if !can_verify || get_text("use").is_some_and(|purpose| purpose != "sig") {
            return None;
        }
        let point = match get_text("kty")? {
            "RSA" => {
                let modulus = decode_integer("n").filter(|modulus| RSA_MODULUS_BYTES.contains(&modulus.len()))?;
                let components = RsaPublicKeyComponents { n: modulus, e: decode_integer("e")? };
                return (RSA_ALGORITHMS.into_iter().filter(|(name, _)| is_allowed(name)))
                    .map(|(name, parameters)| Some(create_key(name, components.to_parsed_public_key(parameters).ok()?)))
                    .collect();
            }
            // The uncompressed form of SEC 1.
            "EC" => [vec![4], decode("x")?, decode("y")?].concat(),
            "OKP" => decode("x")?,
            _ => return None,
        };
        let (name, _, parameters) = CURVE_ALGORITHMS
            .into_iter()
            .find(|&(name, curve, _)| get_text("crv") == Some(curve) && is_allowed(name))?;
        Some(vec![create_key(name, ParsedPublicKey::new(parameters, point).ok()?)])
    }

    pub(super) fn has_algorithm(&self, name: &str) -> bool {
        self.algorithm == normalize_algorithm(name)
    }

    pub(super) fn has_signed(&self, message: &[u8], signature: &[u8]) -> bool {
        match &self.material {
            KeyMaterial::Secret(key) => key.as_ref().is_some_and(|key| hmac::verify(key, message, signature).is_ok()),
            KeyMaterial::Public(key) => key.verify_sig(message, signature).is_ok(),
        }
    }
}

/// Keys, and the tokens that they have verified. So replacing a set also forgets the tokens of a withdrawn key.
pub(super) struct KeySet {
    pub(super) keys: Vec<Arc<Key>>,
    pub(super) cache: RwLock<TokenCache>,
}

impl KeySet {
    pub(super) fn new(keys: Vec<Arc<Key>>) -> Self {
        Self { keys, cache: RwLock::default() }
    }

    /// Parses a JSON Web Key Set, skipping the keys that cannot verify a token.
    pub(super) fn parse(json: &[u8]) -> Result<Self, String> {
        let document: Value = serde_json::from_slice(json).map_err(|error| format!("it is not JSON: {error}"))?;
        let entries = document["keys"].as_array().ok_or("it has no `keys` array")?;
        Ok(Self::new(entries.iter().filter_map(Key::from_jwk).flatten().map(Arc::new).collect()))
    }
}

fn normalize_algorithm(name: &str) -> &str {
    if name == "Ed25519" { "EdDSA" } else { name }
}

/// Returns the DER of the first public key in `pem`. Line breaks can be `\n` escapes, as in an environment variable.
fn decode_public_key(pem: &[u8]) -> Result<Vec<u8>, String> {
    let text = String::from_utf8_lossy(pem).replace("\\n", "\n");
    let mut sections = text.split("-----BEGIN ").skip(1).filter_map(|section| section.split_once("-----"));
    let (label, rest) = sections
        .find(|(label, _)| matches!(*label, "PUBLIC KEY" | "RSA PUBLIC KEY" | "CERTIFICATE"))
        .ok_or("the PEM text has no PUBLIC KEY, RSA PUBLIC KEY or CERTIFICATE")?;
    let build_error = || format!("the {label} in the PEM text is invalid");
    let (encoded, _) = rest.split_once("-----END").ok_or_else(build_error)?;
    let der = STANDARD.decode(encoded.split_whitespace().collect::<String>()).map_err(|_| build_error())?;
    if label != "CERTIFICATE" {
        return Ok(der);
    }
    let certificate = CertificateDer::from(der);
    let parsed = ParsedCertificate::try_from(&certificate).map_err(|_| build_error())?;
    Ok(parsed.subject_public_key_info().to_vec())
}
