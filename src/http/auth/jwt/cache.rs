//! A bounded cache of the results of authentic tokens, so that a token's signature is verified once.

use std::collections::{HashMap, VecDeque};

use super::claims::Credential;
use crate::http::auth::denied::Denied;

const MAX_TOKEN_COUNT: usize = 65_536;
/// The limit on the total length of the cached tokens, which bounds the memory of their claims.
const MAX_TOKEN_BYTES: usize = 32 << 20;

/// The SHA-256 of a token.
pub(super) type TokenDigest = [u8; 32];

/// Evicts in insertion order, so a lookup needs no exclusive access.
#[derive(Default)]
pub(super) struct TokenCache {
    results: HashMap<TokenDigest, Result<Credential, Denied>>,
    /// Each token's digest and length, oldest first.
    queue: VecDeque<(TokenDigest, usize)>,
    token_bytes: usize,
}

impl TokenCache {
    pub(super) fn get(&self, digest: &TokenDigest) -> Option<Result<Credential, Denied>> {
        self.results.get(digest).cloned()
    }

    pub(super) fn insert(&mut self, digest: TokenDigest, token_length: usize, result: Result<Credential, Denied>) {
        if self.results.insert(digest, result).is_none() {
            self.queue.push_back((digest, token_length));
            self.token_bytes += token_length;
        }
        while (self.queue.len() > MAX_TOKEN_COUNT || self.token_bytes > MAX_TOKEN_BYTES)
            && let Some((oldest, length)) = self.queue.pop_front()
        {
            self.results.remove(&oldest);
            self.token_bytes -= length;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn oldest_tokens_are_evicted_at_either_limit() {
        let create_digest = |index: usize| -> TokenDigest { std::array::from_fn(|at| index.to_le_bytes()[at % 4]) };
        for (token_length, capacity) in [(100, MAX_TOKEN_COUNT), (16 << 10, MAX_TOKEN_BYTES >> 14)] {
            let mut cache = TokenCache::default();
            for index in (0..capacity + 2).flat_map(|index| [index; 2]) {
                cache.insert(create_digest(index), token_length, Err(Denied::forbidden("")));
            }
            assert_eq!((cache.results.len(), cache.token_bytes), (capacity, capacity * token_length));
            assert!(cache.get(&create_digest(1)).is_none() && cache.get(&create_digest(2)).is_some());
        }
    }
}
