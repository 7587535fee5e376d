//! Types shared by the listener and the HTTP sink: addresses, TLS, authorization, host names and origins.
//!
//! `docs/security.md` shows these in use.

/// The version of rustls that [`Tls::from_config`] takes its configuration from.
#[cfg(feature = "tls")]
pub use rustls;

#[cfg(feature = "jwt")]
pub use crate::http::Jwt;
#[cfg(feature = "tls")]
pub use crate::http::Tls;
pub use crate::http::{Address, Auth, Denied, Origins, Principal, Request, RequestInfo, Response, Webhook};
