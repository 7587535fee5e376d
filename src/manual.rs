//! Compiles and runs the code in the README and the manual.

#[cfg(feature = "http")]
#[doc = include_str!("../README.md")]
mod readme {}

#[doc = include_str!("../docs/concepts.md")]
mod concepts {}

#[doc = include_str!("../docs/guarantees.md")]
mod guarantees {}

#[doc = include_str!("../docs/embedding.md")]
mod embedding {}

#[doc = include_str!("../docs/connectors.md")]
mod connectors {}

#[cfg(feature = "testing")]
#[doc = include_str!("../docs/testing.md")]
mod testing {}

#[cfg(feature = "monitor")]
#[doc = include_str!("../docs/monitoring.md")]
mod monitoring {}

#[cfg(feature = "http")]
#[doc = include_str!("../docs/listener.md")]
mod listener {}

#[cfg(feature = "http")]
#[doc = include_str!("../docs/sinks.md")]
mod sinks {}

#[cfg(feature = "http")]
#[doc = include_str!("../docs/service.md")]
mod service {}

#[cfg(feature = "tls")]
#[doc = include_str!("../docs/security.md")]
mod security {}

#[cfg(feature = "pubsub-emulator")]
#[doc = include_str!("../docs/pubsub.md")]
mod pubsub {}

#[cfg(feature = "http")]
#[doc = include_str!("../docs/windows.md")]
mod windows {}

#[cfg(feature = "http")]
#[doc = include_str!("../docs/queries.md")]
mod queries {}

#[cfg(feature = "http")]
#[doc = include_str!("../docs/state.md")]
mod state {}

#[cfg(all(feature = "cluster", feature = "http"))]
#[doc = include_str!("../docs/cluster.md")]
mod cluster {}
