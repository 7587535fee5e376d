//! One certificate for `localhost`, and both ends' settings for it.

use std::path::Path;
use std::sync::Arc;

use rustls::client::Resumption;
use rustls::crypto::aws_lc_rs::default_provider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{ClientConfig, ClientConnection, RootCertStore, ServerConfig, StreamOwned};
use tempfile::TempDir;

use crate::Line;

/// A folder with `cert.pem` and `key.pem`, and clients that trust them and never resume a session.
pub struct Certificate {
    folder: TempDir,
    client: Arc<ClientConfig>,
}

impl Certificate {
    pub fn generate() -> Self {
        let (made, folder) =
            (rcgen::generate_simple_self_signed(["localhost".into()]).unwrap(), TempDir::new().unwrap());
        std::fs::write(folder.path().join("cert.pem"), made.cert.pem()).unwrap();
        std::fs::write(folder.path().join("key.pem"), made.signing_key.serialize_pem()).unwrap();
        let mut roots = RootCertStore::empty();
        roots.add(made.cert.der().clone()).unwrap();
        let builder = ClientConfig::builder_with_provider(default_provider().into());
        let builder = builder.with_safe_default_protocol_versions().unwrap();
        let mut client = builder.with_root_certificates(roots).with_no_client_auth();
        client.resumption = Resumption::disabled();
        Self { folder, client: client.into() }
    }

    pub fn folder(&self) -> &Path {
        self.folder.path()
    }

    /// `socket`, under TLS if there is a certificate.
    pub fn wrap(tls: Option<&Self>, socket: impl Line + 'static) -> Box<dyn Line> {
        match tls {
            Some(tls) => Box::new(StreamOwned::new(tls.session(), socket)),
            None => Box::new(socket),
        }
    }

    /// A client's first bytes. Answering them is the costly part of a server's handshake.
    pub fn hello(&self) -> Vec<u8> {
        let mut hello = Vec::new();
        self.session().write_tls(&mut hello).unwrap();
        hello
    }

    fn session(&self) -> ClientConnection {
        ClientConnection::new(self.client.clone(), "localhost".try_into().unwrap()).unwrap()
    }
}

/// Settings for a server, from a [`Certificate`]'s folder.
pub fn server_config(folder: &Path) -> ServerConfig {
    let chain = vec![CertificateDer::from_pem_file(folder.join("cert.pem")).unwrap()];
    let key = PrivateKeyDer::from_pem_file(folder.join("key.pem")).unwrap();
    let builder = ServerConfig::builder_with_provider(default_provider().into());
    builder.with_safe_default_protocol_versions().unwrap().with_no_client_auth().with_single_cert(chain, key).unwrap()
}
