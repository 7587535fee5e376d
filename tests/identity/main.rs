//! Principals, JSON Web Tokens, webhook signatures and TLS reloading, over real sockets.

#![cfg(all(feature = "jwt", feature = "tls"))]

#[allow(dead_code, reason = "this suite uses part of the listener's client")]
#[path = "../listener/client.rs"]
mod client;
mod issuer;
mod jwks;
mod jwt;
mod peers;
mod principals;
mod support;
#[cfg(unix)]
mod tls_reload;
#[path = "../support/wait.rs"]
mod wait;
mod webhooks;
