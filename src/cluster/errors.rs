//! Constructors for the errors of the cluster module.

use std::fmt::Display;

use crate::{BoxError, Error, ErrorKind};

/// For `map_err`: a configuration error that gives the reason why `topology` cannot run on a cluster.
pub(super) fn unsupported_topology(topology: &str) -> impl FnOnce(String) -> Error {
    move |reason| Error::config(format!("`{topology}` cannot run on a cluster: {reason}"))
}

/// For `map_err`: an I/O error that names the `operation` that failed.
pub(super) fn io_error<E: Display>(operation: impl Display) -> impl FnOnce(E) -> Error {
    move |error| Error::new(ErrorKind::Io, format!("cluster: cannot {operation}: {error}"))
}

/// Converts the error of the user's function that builds the topology. An [`Error`] keeps its kind.
pub(super) fn build_error(error: BoxError) -> Error {
    error.downcast().map_or_else(|other| Error::config(other.to_string()), |error| *error)
}
