//! The `metering` and `relay` examples, as processes.
#![cfg(all(feature = "jwt", feature = "tls"))]

mod metering;
mod relay;
mod support;
