//! The TLS and proxy settings of outgoing HTTP requests.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use ureq::config::ConfigBuilder;
use ureq::http::Uri;
use ureq::tls::{Certificate, RootCerts, TlsConfig};
use ureq::typestate::AgentScope;
use ureq::{Agent, Proxy};

/// A connection attempt cannot be cancelled, so this also bounds how long one can delay a stop.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);

/// Starts the configuration of a client that follows no redirect, whose proxy is chosen for `base_uri`, and that trusts
/// `roots` if there are any, or else the Mozilla roots.
pub(crate) fn configure_client(base_uri: &Uri, roots: &[Certificate<'static>]) -> ConfigBuilder<AgentScope> {
    // The provider is passed explicitly, because the process's default provider belongs to the host application.
    let tls = TlsConfig::builder()
        .unversioned_rustls_crypto_provider(Arc::new(rustls::crypto::aws_lc_rs::default_provider()))
        .root_certs(if roots.is_empty() { RootCerts::WebPki } else { RootCerts::new_with_certs(roots) });
    Agent::config_builder()
        .tls_config(tls.build())
        .proxy(get_proxy(base_uri))
        .http_status_as_error(false)
        .max_redirects(0)
        .timeout_resolve(Some(CONNECT_TIMEOUT))
        .timeout_connect(Some(CONNECT_TIMEOUT))
        .user_agent(concat!("spoutline/", env!("CARGO_PKG_VERSION")))
}

/// Proxy variables apply to HTTPS that leaves the machine. Emulators and metadata servers are reached directly.
pub(crate) fn get_proxy(uri: &Uri) -> Option<Proxy> {
    (uri.scheme_str() == Some("https") && !is_loopback(uri)).then(Proxy::try_from_env).flatten()
}

fn is_loopback(uri: &Uri) -> bool {
    let host = uri.host().unwrap_or_default().trim_matches(['[', ']']);
    host.eq_ignore_ascii_case("localhost") || host.parse().is_ok_and(|address: IpAddr| address.is_loopback())
}

/// Whether an exchange with `uri` is hidden from the network.
pub(crate) fn is_private(uri: &Uri) -> bool {
    uri.scheme_str() == Some("https") || is_loopback(uri)
}
