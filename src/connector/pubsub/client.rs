//! The client and its settings: project, endpoint and credentials.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use ureq::http::{HeaderValue, Uri};
use ureq::tls::{Certificate, PemItem, parse_pem};

use super::environment::parse_emulator_authority;
use super::name::{Kind, Name, check_project};
use super::rpc_client::{Endpoint, RpcClient};
use super::{Credentials, Environment, Error};
use crate::base::http_client::is_private;
use crate::base::time::clamp_duration;

/// A handle on Pub/Sub for one project. Clones are cheap, and share their token.
///
/// Wherever a method takes a topic or a subscription, pass its id, or its full name for another project.
#[derive(Clone)]
pub struct Client {
    project: Arc<str>,
    pub(super) rpc: Arc<RpcClient>,
}

impl Client {
    /// A client for the emulator if `PUBSUB_EMULATOR_HOST` is set, or else for the real service with
    /// [Application Default Credentials](Credentials::application_default). Nothing is sent yet.
    pub fn new(project: &str) -> Result<Self, Error> {
        Self::builder(project).build()
    }

    /// Starts a client with other settings.
    pub fn builder(project: &str) -> ClientBuilder {
        ClientBuilder {
            project: project.to_owned(),
            environment: Environment::default(),
            endpoint: "https://pubsub.googleapis.com".to_owned(),
            emulator: None,
            long_pulls: None,
            credentials: None,
            quota_project: None,
            roots: None,
            request_timeout: Duration::from_secs(60),
        }
    }

    /// The project that ids are looked up in.
    pub fn project(&self) -> &str {
        &self.project
    }

    pub(super) fn resolve_name(&self, kind: Kind, name: &str) -> Result<Name, Error> {
        Name::new(kind, &self.project, name)
    }
}

impl fmt::Debug for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let endpoint = &self.rpc.endpoint;
        f.debug_struct("Client")
            .field("project", &self.project)
            .field("host", &endpoint.uri.host())
            .field("credentials", &endpoint.credentials)
            .finish()
    }
}

/// The settings of a [`Client`].
#[derive(Clone, Debug)]
#[must_use]
pub struct ClientBuilder {
    project: String,
    environment: Environment,
    endpoint: String,
    emulator: Option<String>,
    long_pulls: Option<bool>,
    credentials: Option<Credentials>,
    quota_project: Option<String>,
    roots: Option<Vec<u8>>,
    request_timeout: Duration,
}

impl ClientBuilder {
    /// The credentials to authenticate with. Default: [`Credentials::application_default`]. An emulator is sent none.
    pub fn credentials(self, credentials: Credentials) -> Self {
        Self { credentials: Some(credentials), ..self }
    }

    /// The service's URL, such as a regional one. Default: `https://pubsub.googleapis.com`. An emulator overrides it.
    pub fn endpoint(self, url: &str) -> Self {
        Self { endpoint: url.trim().trim_end_matches('/').to_owned(), ..self }
    }

    /// Uses the emulator at `host:port`. Default: the one in `PUBSUB_EMULATOR_HOST`, if any.
    pub fn emulator(self, host: &str) -> Self {
        Self { emulator: Some(host.to_owned()), ..self }
    }

    /// Sets whether a pull waits at the service for messages. If not, the subscriber polls, at most 200 ms apart.
    /// Default: `true`, except on an emulator, because Google's emulator delivers messages to disconnected pulls.
    pub fn long_pulls(self, wait: bool) -> Self {
        Self { long_pulls: Some(wait), ..self }
    }

    /// Where to read environment variables. Default: the process's environment.
    pub fn environment(self, environment: Environment) -> Self {
        Self { environment, ..self }
    }

    /// The project that pays for calls. Default: `GOOGLE_CLOUD_QUOTA_PROJECT`, or the one in the credentials.
    pub fn quota_project(self, project: &str) -> Self {
        Self { quota_project: Some(project.to_owned()), ..self }
    }

    /// Trusts only the certificate authorities in this PEM text. Default: the Mozilla roots, built in.
    pub fn root_certificates(self, pem: impl Into<Vec<u8>>) -> Self {
        Self { roots: Some(pem.into()), ..self }
    }

    /// The timeout of one attempt at a publish or an admin call. Default: 60 s.
    pub fn request_timeout(self, timeout: Duration) -> Self {
        Self { request_timeout: clamp_duration(timeout), ..self }
    }

    /// Checks the settings, and reads the credentials file if there is one.
    pub fn build(self) -> Result<Client, Error> {
        check_project(&self.project)?;
        let emulator = match &self.emulator {
            Some(host) => Some(parse_emulator_authority(host)?),
            None => self.environment.get_emulator_host()?,
        };
        let is_emulator = emulator.is_some();
        let url = emulator.map_or(self.endpoint, |host| format!("http://{host}"));
        let uri = url.parse::<Uri>().ok().filter(|uri| matches!(uri.scheme_str(), Some("http" | "https")));
        let uri = uri.ok_or_else(|| Error::invalid(format!("the endpoint {url:?} is not an http or https URL")))?;

        let (credentials, quota_project) = if is_emulator {
            (Credentials::anonymous(), None)
        } else {
            let credentials =
                self.credentials.map_or_else(|| Credentials::application_default(&self.environment), Ok)?;
            let quota_project = self.quota_project.or_else(|| self.environment.get_text("GOOGLE_CLOUD_QUOTA_PROJECT"));
            let quota_project = quota_project.or_else(|| credentials.get_quota_project());
            (credentials, quota_project)
        };
        if !credentials.is_anonymous() && !is_private(&uri) {
            return Err(Error::invalid(format!("{url} would carry tokens in the clear; use https")));
        }
        if let Some(project) = &quota_project {
            check_project(project).map_err(|e| e.context("quota project"))?;
        }

        let roots = self.roots.as_deref().map_or(Ok(Vec::new()), parse_certificates);
        let endpoint = Arc::new(Endpoint {
            base: format!("{url}/v1/"),
            uri,
            credentials,
            quota_project: quota_project.and_then(|project| HeaderValue::try_from(project).ok()),
            roots: roots.map_err(|e| e.context("root certificates"))?,
            is_emulator,
            long_pulls: self.long_pulls.unwrap_or(!is_emulator),
            request_timeout: self.request_timeout,
            has_responded: AtomicBool::new(false),
        });
        Ok(Client { project: self.project.into(), rpc: Arc::new(RpcClient::new(&endpoint)) })
    }
}

fn parse_certificates(pem: &[u8]) -> Result<Vec<Certificate<'static>>, Error> {
    let mut certificates = Vec::new();
    for item in parse_pem(pem) {
        if let PemItem::Certificate(certificate) = item.map_err(|e| Error::invalid(e.to_string()))? {
            certificates.push(certificate);
        }
    }
    if certificates.is_empty() { Err(Error::invalid("the PEM text holds no certificate")) } else { Ok(certificates) }
}
