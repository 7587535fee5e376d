//! TLS configuration, and certificate reloading without closing connections.

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use parking_lot::Mutex;
use rustls::client::verify_server_name;
use rustls::pki_types::pem::{self, PemObject};
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName};
use rustls::server::{ParsedCertificate, WebPkiClientVerifier};
use rustls::{RootCertStore, ServerConfig};

use crate::{Error, ErrorKind};

/// The minimum interval between two checks of the PEM files for changes.
const RELOAD_CHECK_INTERVAL: Duration = Duration::from_secs(1);

/// A port's TLS configuration: its certificate, and optionally the CAs for client certificates.
///
/// Clones share their settings, so one [`reload`](Self::reload) updates every port that has a clone. New settings apply
/// to new connections only.
///
/// ```no_run
/// # fn main() -> Result<(), spoutline::Error> {
/// let tls = spoutline::net::Tls::from_pem_files("cert.pem", "key.pem")?.require_client_ca("clients.pem")?;
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Tls(Arc<Mutex<State>>);

struct State {
    config: Arc<ServerConfig>,
    pem: Option<LoadedFiles>,
    checked_at: Option<Instant>,
}

struct LoadedFiles {
    files: Files,
    /// The first certificate of the chain in `files`.
    leaf: CertificateDer<'static>,
    /// The modification time and size of each file when it was last loaded.
    versions: FileVersions,
}

type FileVersions = [Option<(SystemTime, u64)>; 3];

#[derive(Clone, Debug)]
struct Files {
    certificate: PathBuf,
    key: PathBuf,
    client_ca: Option<PathBuf>,
}

impl Tls {
    /// Reads a certificate chain, leaf first, and its key (PKCS#8, PKCS#1 or SEC1). One file may hold both.
    ///
    /// Changed files are reloaded automatically: a new connection checks them, at most once a second.
    ///
    /// # Errors
    /// If a file cannot be read, or the key does not match the certificate.
    pub fn from_pem_files(certificate: impl AsRef<Path>, key: impl AsRef<Path>) -> Result<Self, Error> {
        let files = Files { certificate: certificate.as_ref().into(), key: key.as_ref().into(), client_ca: None };
        Ok(Self(Arc::new(files.load()?.into())))
    }

    /// Uses `config` unchanged. If it sets ALPN protocols, they must not include `h2`.
    pub fn from_config(config: impl Into<Arc<ServerConfig>>) -> Self {
        Self(Arc::new(State { config: config.into(), pem: None, checked_at: None }.into()))
    }

    /// Enables mutual TLS: rejects every client without a certificate signed by a CA in the PEM file `authorities`.
    ///
    /// # Errors
    /// If the file cannot be read, or these settings came from [`from_config`](Self::from_config).
    pub fn require_client_ca(self, authorities: impl AsRef<Path>) -> Result<Self, Error> {
        let client_ca = Some(authorities.as_ref().into());
        self.reload_with("set a client verifier in your ServerConfig", |files| Files { client_ca, ..files })?;
        Ok(self)
    }

    /// Reloads the PEM files now.
    ///
    /// # Errors
    /// As [`from_pem_files`](Self::from_pem_files). The earlier settings then stay in use.
    pub fn reload(&self) -> Result<(), Error> {
        self.reload_with("call replace with a new ServerConfig", |files| files)
    }

    /// Replaces the configuration with `config`, and stops watching any PEM files.
    pub fn replace(&self, config: impl Into<Arc<ServerConfig>>) {
        *self.0.lock() = State { config: config.into(), pem: None, checked_at: None };
    }

    /// Loads the files that `change` returns. The lock is held throughout, so that no concurrent change is overwritten.
    fn reload_with(&self, advice: &str, change: impl FnOnce(Files) -> Files) -> Result<(), Error> {
        let mut state = self.0.lock();
        let files = state.pem.as_ref().map(|pem| pem.files.clone());
        let files = files.ok_or_else(|| build_config_error(format!("these settings have no PEM files; {advice}")))?;
        *state = change(files).load()?;
        Ok(())
    }

    /// Returns whether the certificate from the PEM files covers the host `name`.
    pub(super) fn is_valid_for_name(&self, name: &str) -> bool {
        let state = self.0.lock();
        let leaf = state.pem.as_ref().and_then(|pem| ParsedCertificate::try_from(&pem.leaf).ok());
        leaf.zip(ServerName::try_from(name).ok()).is_some_and(|(leaf, name)| verify_server_name(&leaf, &name).is_ok())
    }

    /// Returns the configuration for a connection accepted at `now`, after reloading changed files.
    pub(super) fn get_config(&self, now: Instant) -> Arc<ServerConfig> {
        let mut state = self.0.lock();
        if state.checked_at.is_none_or(|checked_at| now >= checked_at + RELOAD_CHECK_INTERVAL) {
            let changed = state.pem.as_ref().filter(|pem| pem.files.read_versions() != pem.versions);
            match changed.map(|pem| pem.files.load()) {
                Some(Ok(reloaded)) => *state = reloaded,
                Some(Err(error)) => log::warn!("{error}; keeping the earlier certificate"),
                None => {}
            }
            state.checked_at = Some(now);
        }
        Arc::clone(&state.config)
    }
}

impl fmt::Debug for Tls {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Tls").field(&self.0.lock().pem.as_ref().map(|pem| &pem.files)).finish()
    }
}

impl Files {
    fn read_versions(&self) -> FileVersions {
        [Some(&self.certificate), Some(&self.key), self.client_ca.as_ref()].map(|path| {
            let metadata = path?.metadata().ok()?;
            Some((metadata.modified().ok()?, metadata.len()))
        })
    }

    fn load(&self) -> Result<State, Error> {
        // Read the versions first, so that a file that changes during the load is loaded again.
        let versions = self.read_versions();
        // Passed explicitly, because the process's default provider belongs to the host application.
        let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
        let builder = ServerConfig::builder_with_provider(Arc::clone(&provider));
        let builder = builder.with_safe_default_protocol_versions().map_err(build_config_error)?;
        let builder = match &self.client_ca {
            None => builder.with_no_client_auth(),
            Some(path) => {
                let to_error = |error: &dyn fmt::Display| build_config_error(format!("{}: {error}", path.display()));
                let mut roots = RootCertStore::empty();
                for authority in read_certificates(path)? {
                    roots.add(authority).map_err(|error| to_error(&error))?;
                }
                let verifier = WebPkiClientVerifier::builder_with_provider(roots.into(), provider).build();
                builder.with_client_cert_verifier(verifier.map_err(|error| to_error(&error))?)
            }
        };
        let chain = read_certificates(&self.certificate)?;
        let pem = Some(LoadedFiles { files: self.clone(), leaf: chain[0].clone(), versions });
        let key = read_pem(&self.key, "unencrypted private key", PrivateKeyDer::from_pem_slice)?;
        let mut config = builder.with_single_cert(chain, key).map_err(|error| {
            let (key, certificate) = (self.key.display(), self.certificate.display());
            build_config_error(format!("the key in {key} does not match the certificate in {certificate}: {error}"))
        })?;
        config.alpn_protocols = vec![b"http/1.1".to_vec(), b"http/1.0".to_vec()];
        Ok(State { config: Arc::new(config), pem, checked_at: None })
    }
}

fn read_certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>, Error> {
    read_pem(path, "certificate", |text| {
        let found = CertificateDer::pem_slice_iter(text).collect::<Result<Vec<_>, _>>()?;
        if found.is_empty() { Err(pem::Error::NoItemsFound) } else { Ok(found) }
    })
}

fn read_pem<T>(path: &Path, expected: &str, parse: impl Fn(&[u8]) -> Result<T, pem::Error>) -> Result<T, Error> {
    let name = path.display();
    let text =
        std::fs::read(path).map_err(|error| Error::new(ErrorKind::Io, format!("TLS: cannot read {name}: {error}")))?;
    parse(text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&text)).map_err(|error| match error {
        pem::Error::NoItemsFound => build_config_error(format!("{name} holds no {expected} in PEM form")),
        error => build_config_error(format!("{name} is not valid PEM: {error}")),
    })
}

fn build_config_error(cause: impl fmt::Display) -> Error {
    Error::new(ErrorKind::Config, format!("TLS: {cause}"))
}
