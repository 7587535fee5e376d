//! The environment variables that a client reads, from the process or from a list.

use std::collections::HashMap;
use std::ffi::OsString;
use std::fmt;
use std::net::Ipv6Addr;

use ureq::http::uri::Authority;

use super::Error;

/// Where a [`Client`](super::Client) looks up `PUBSUB_EMULATOR_HOST` and the variables that lead to credentials.
///
/// The default is the process's environment. Tests can give a list instead, and need not change the process.
#[derive(Clone, Default)]
pub struct Environment(Option<HashMap<String, OsString>>);

impl Environment {
    /// An environment with these variables and no others.
    pub fn only<K: Into<String>, V: Into<OsString>>(variables: impl IntoIterator<Item = (K, V)>) -> Self {
        Self(Some(variables.into_iter().map(|(name, value)| (name.into(), value.into())).collect()))
    }

    /// The value of a variable, unless it is unset or empty.
    pub(super) fn get(&self, name: &str) -> Option<OsString> {
        let value = self.0.as_ref().map_or_else(|| std::env::var_os(name), |variables| variables.get(name).cloned());
        value.filter(|value| !value.is_empty())
    }

    pub(super) fn get_text(&self, name: &str) -> Option<String> {
        self.get(name).map(|value| value.to_string_lossy().trim().to_owned())
    }

    /// The `host:port` of the emulator, if one is named.
    pub(super) fn get_emulator_host(&self) -> Result<Option<String>, Error> {
        let host = self.get_text("PUBSUB_EMULATOR_HOST");
        host.map(|host| parse_emulator_authority(&host).map_err(|e| e.context("PUBSUB_EMULATOR_HOST"))).transpose()
    }
}

/// Checks an emulator's address, and normalises it to a URL authority.
pub(super) fn parse_emulator_authority(address: &str) -> Result<String, Error> {
    let host = address.strip_prefix("http://").unwrap_or(address).trim_end_matches('/').to_ascii_lowercase();
    let host = match host.rsplit_once(':') {
        // `gcloud ... env-init` prints an IPv6 address without its brackets.
        Some((address, port)) if address.parse::<Ipv6Addr>().is_ok() => {
            format!("[{address}]:{port}")
        }
        _ => host,
    };
    match host.parse::<Authority>() {
        Ok(authority) if authority.host().trim_end_matches('.').ends_with("googleapis.com") => {
            Err(Error::invalid(format!("{address:?} is the real service, not an emulator")))
        }
        Ok(authority) if !authority.host().is_empty() && (authority.port().is_some() || authority.host() == host) => {
            Ok(host)
        }
        _ => Err(Error::invalid(format!("{address:?} is not a host and port, such as localhost:8085"))),
    }
}

impl fmt::Debug for Environment {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if self.0.is_some() { "Environment(list)" } else { "Environment(process)" })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_emulator_address_is_parsed_in_each_common_form() {
        for (address, host) in [
            ("localhost:8085", "localhost:8085"),
            ("http://localhost:8085/", "localhost:8085"),
            ("::1:8085", "[::1]:8085"),
            ("[::1]:8085", "[::1]:8085"),
        ] {
            assert_eq!(parse_emulator_authority(address).unwrap(), host);
        }
        for address in ["", "a b", "host:port", ":8085", "https://host:1", "PubSub.GoogleAPIs.com:443"] {
            assert!(parse_emulator_authority(address).is_err(), "{address}");
        }
    }
}
