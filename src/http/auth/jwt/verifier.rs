//! Converts a token to a principal: looks it up in the cache, or else selects its key and verifies it.

use std::time::SystemTime;

use sha2::{Digest, Sha256};

use super::cache::TokenDigest;
use super::claims::{ClaimRules, Credential};
use super::jwks::JwksClient;
use super::key::KeySet;
use super::token::Token;
use crate::http::auth::denied::Denied;
use crate::http::principal::Principal;

const MAX_TOKEN_LENGTH: usize = 16 << 10;
/// The most keys that are tried for one token, which matters only if it or they have no `kid`.
const MAX_CANDIDATE_KEYS: usize = 8;

pub(super) enum KeyProvider {
    Fixed(KeySet),
    Fetched(JwksClient),
}

pub(super) struct TokenVerifier {
    pub(super) keys: KeyProvider,
    pub(super) rules: ClaimRules,
}

impl TokenVerifier {
    pub(super) fn verify(&self, text: &[u8]) -> Result<Principal, Denied> {
        if text.len() > MAX_TOKEN_LENGTH {
            return Err(Denied::unauthorized(format!("the token is over the limit of {MAX_TOKEN_LENGTH} bytes")));
        }
        let credential = match &self.keys {
            KeyProvider::Fixed(key_set) => self.get_credential(text, Some(key_set)),
            KeyProvider::Fetched(client) => self.get_credential(text, client.load_keys().as_deref()),
        };
        credential?.check_time(SystemTime::now()).map_err(Denied::mark_recognized)
    }

    fn get_credential(&self, text: &[u8], key_set: Option<&KeySet>) -> Result<Credential, Denied> {
        let digest: TokenDigest = Sha256::digest(text).into();
        if let Some(result) = key_set.and_then(|key_set| key_set.cache.read().get(&digest)) {
            return result;
        }
        let token = Token::parse(text)?;
        // Before the key is selected, so that another issuer's token causes neither a fetch nor a 503.
        self.rules.check_issuer(&token.claims)?;
        let Some(key_set) = key_set else { return Err(self.reject_unknown_key(&token)) };
        self.check_signature(&token, key_set)?;
        let result = self.rules.create_credential(token.claims).map_err(Denied::mark_recognized);
        key_set.cache.write().insert(digest, text.len(), result.clone());
        result
    }

    fn check_signature(&self, token: &Token<'_>, key_set: &KeySet) -> Result<(), Denied> {
        let named_keys =
            key_set.keys.iter().filter(|key| key.id.is_none() || token.key_id.is_none() || key.id == token.key_id);
        let Some(first_key) = named_keys.clone().next() else { return Err(self.reject_unknown_key(token)) };
        let mut candidates = named_keys.filter(|key| key.has_algorithm(&token.algorithm)).peekable();
        let cause = if candidates.peek().is_none() {
            format!("the token's algorithm is {:.20}, but the key is for {}", token.algorithm, first_key.algorithm)
        } else if candidates.take(MAX_CANDIDATE_KEYS).any(|key| key.has_signed(token.message, &token.signature)) {
            return Ok(());
        } else {
            "the token's signature is wrong".into()
        };
        // The issuer may have replaced a key without giving it a new `kid`.
        if let KeyProvider::Fetched(client) = &self.keys {
            client.request_fetch();
        }
        Err(Denied::unauthorized(cause))
    }

    fn reject_unknown_key(&self, token: &Token<'_>) -> Denied {
        let key_id = token.key_id.as_deref().unwrap_or_default();
        match &self.keys {
            KeyProvider::Fetched(client) if !client.confirm_missing(key_id) => {
                Denied::unavailable("the issuer's key for this token has not been fetched yet")
            }
            _ => Denied::unauthorized(format!("the issuer has no key with the token's `kid`, {key_id:.100}")),
        }
    }
}
