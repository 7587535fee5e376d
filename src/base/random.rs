//! Random numbers that do not depend on the host.

use std::hash::{BuildHasher, RandomState};

/// Creates a generator that the operating system seeds. The thread-local one would repeat its sequence in each run of a
/// host that calls `fastrand::seed`.
pub(crate) fn create_rng() -> fastrand::Rng {
    fastrand::Rng::with_seed(RandomState::new().hash_one(()))
}
