//! Data transfer between tasks: batches, bounded channels, groupings and the `Outlet` trait.

pub(crate) mod batch;
pub(crate) mod batch_channel;
pub(crate) mod grouping;
pub(crate) mod outlet;
