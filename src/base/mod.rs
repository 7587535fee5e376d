//! Types that depend on no other module: failures, clocks, key hashes, retry settings and dataflow analysis.

pub(crate) mod backoff;
pub(crate) mod copier;
pub(crate) mod dataflow;
pub(crate) mod failure;
#[cfg(any(feature = "jwt", feature = "pubsub"))]
pub(crate) mod http_client;
pub(crate) mod key_hash;
pub(crate) mod ordering_key;
pub(crate) mod outcome;
pub(crate) mod random;
pub(crate) mod retry_policy;
pub(crate) mod time;
