//! Durable storage: the state directory, its files, the codec and task snapshots.

mod codec;
mod directory;
pub(crate) mod disk;
mod feed_catalog;
mod restored;
mod snapshot;
mod store;

pub(crate) use codec::{decode, encode, is_encoded_size_within};
pub(crate) use directory::{Directory, JOB_STATE, Options};
#[cfg(feature = "http")]
pub(crate) use feed_catalog::FeedStore;
pub use restored::Restored;
pub use snapshot::Snapshot;
pub(crate) use store::{file_name, parse_file_name};
