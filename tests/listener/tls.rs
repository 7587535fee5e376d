//! TLS, mutual TLS, and renewing a certificate.

use std::io::BufReader;
use std::net::TcpStream;
use std::path::PathBuf;
use std::sync::Arc;

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, IsCa, KeyPair};
use spoutline::net::Tls;
use spoutline::net::rustls::pki_types::{CertificateDer, PrivateKeyDer};
use spoutline::net::rustls::{self, ClientConfig, ClientConnection, RootCertStore, ServerConfig, StreamOwned};

use crate::client::{Client, build_post, connect_socket};
use crate::support::*;

type Identity = (Vec<CertificateDer<'static>>, PrivateKeyDer<'static>);

struct Authority {
    issuer: CertifiedIssuer<'static, KeyPair>,
    directory: tempfile::TempDir,
}

fn create_provider() -> Arc<rustls::crypto::CryptoProvider> {
    Arc::new(rustls::crypto::aws_lc_rs::default_provider())
}

impl Authority {
    /// Writes `ca.pem`, and a server's `cert.pem` and `key.pem`.
    fn new() -> Self {
        let mut params = CertificateParams::default();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        let issuer = CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap();
        let authority = Self { issuer, directory: tempfile::tempdir().unwrap() };
        let (certificate, key) = authority.issue();
        let as_saved_on_windows = format!("\u{feff}{}", certificate.pem().replace('\n', "\r\n"));
        for (name, text) in
            [("ca.pem", authority.issuer.pem()), ("cert.pem", as_saved_on_windows), ("key.pem", key.serialize_pem())]
        {
            std::fs::write(authority.get_path(name), text).unwrap();
        }
        authority
    }

    fn get_path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    fn issue(&self) -> (rcgen::Certificate, KeyPair) {
        let key = KeyPair::generate().unwrap();
        (CertificateParams::new(["localhost".into()]).unwrap().signed_by(&key, &self.issuer).unwrap(), key)
    }

    fn issue_identity(&self) -> Identity {
        let (certificate, key) = self.issue();
        (vec![certificate.der().clone()], key.serialize_der().try_into().unwrap())
    }

    fn load_tls(&self) -> Tls {
        Tls::from_pem_files(self.get_path("cert.pem"), self.get_path("key.pem")).unwrap()
    }

    /// Connects a client that trusts only this CA.
    fn connect<T>(
        &self,
        fixture: &Fixture<T>,
        identity: Option<Identity>,
    ) -> Client<StreamOwned<ClientConnection, TcpStream>> {
        let mut roots = RootCertStore::empty();
        roots.add(self.issuer.der().clone()).unwrap();
        let builder =
            ClientConfig::builder_with_provider(create_provider()).with_safe_default_protocol_versions().unwrap();
        let builder = builder.with_root_certificates(roots);
        let config = match identity {
            Some((chain, key)) => builder.with_client_auth_cert(chain, key).unwrap(),
            None => builder.with_no_client_auth(),
        };
        let connection = ClientConnection::new(config.into(), "localhost".try_into().unwrap()).unwrap();
        Client(BufReader::new(StreamOwned::new(connection, connect_socket(fixture.listener.local_addr()))))
    }
}

in_both_modes! {
    fn small_large_and_pipelined_requests_work_over_tls(mode) {
        let authority = Authority::new();
        let fixture = start_numbers_job(mode.bind().tls(authority.load_tls()));
        assert!(fixture.listener.url("/").starts_with("https://"));
        let mut client = authority.connect(&fixture, None);
        (0..100).for_each(|id| drop(client.post("/", id.to_string()).assert_status(200)));
        client.post("/", format_lines(100..200_000)).assert_status(200);
        client.send((200_000..201_000).flat_map(|id| build_post("/", &[], id.to_string())).collect::<Vec<_>>());
        (0..1000).for_each(|_| drop(client.read_response().assert_status(200)));
        client.request(build_post("/", &["Connection: close"], "[]")).assert_status(200);
        client.assert_closed();
        assert_eq!(fixture.items.take(), (0..201_000).collect::<Vec<_>>());
    }

    fn failed_plaintext_or_stalled_handshakes_admit_nothing(mode) {
        let authority = Authority::new();
        let fixture = start_numbers_job(mode.bind().tls(authority.load_tls()));
        let mut stalled = fixture.connect();
        stalled.send(b"\x16\x03\x01\x02\x00\x01");
        Authority::new().connect(&fixture, None).try_request(build_post("/", &[], "1")).unwrap_err();
        fixture.connect().try_request(build_post("/", &[], "2")).unwrap_err();
        authority.connect(&fixture, None).post("/", "3").assert_status(200);
        assert_eq!(fixture.items.take(), [3]);
    }

    fn mutual_tls_rejects_a_missing_or_untrusted_certificate(mode) {
        let authority = Authority::new();
        let tls = authority.load_tls().require_client_ca(authority.get_path("ca.pem")).unwrap();
        let fixture = start_job(mode.bind().tls(tls.clone()), |listener| listener.json::<u64>("/").with_request());
        for _ in ["as loaded", "as reloaded"] {
            for identity in [None, Some(Authority::new().issue_identity())] {
                authority.connect(&fixture, identity).try_request(build_post("/", &[], "0")).unwrap_err();
            }
            let (chain, key) = authority.issue_identity();
            authority.connect(&fixture, Some((chain.clone(), key))).post("/", "1").assert_status(200);
            let [received] = &fixture.items.take()[..] else { panic!("not one item") };
            assert_eq!(received.request.view().client_certificate(), Some(&*chain[0]));
            assert!(received.request.view().is_secure());
            tls.reload().unwrap();
        }
    }

    fn renewed_certificate_is_reloaded_without_closing_connections(mode) {
        let (old, new) = (Authority::new(), Authority::new());
        let tls = old.load_tls();
        let fixture = start_numbers_job(mode.bind().tls(tls.clone()));
        let mut early = old.connect(&fixture, None);
        early.post("/", "1").assert_status(200);
        std::fs::copy(new.get_path("cert.pem"), old.get_path("cert.pem")).unwrap();
        assert!(tls.reload().unwrap_err().to_string().contains("does not match"));
        old.connect(&fixture, None).post("/", "2").assert_status(200);
        std::fs::copy(new.get_path("key.pem"), old.get_path("key.pem")).unwrap();
        wait_for(|| new.connect(&fixture, None).try_request(build_post("/", &[], "3")).is_ok());
        early.post("/", "4").assert_status(200);
        assert_eq!(fixture.items.take(), [1, 2, 3, 4]);
    }

    fn custom_configuration_is_used_and_can_be_replaced(mode) {
        let config = |(chain, key): Identity| {
            let builder = ServerConfig::builder_with_provider(create_provider())
                .with_protocol_versions(&[&rustls::version::TLS12]);
            builder.unwrap().with_no_client_auth().with_single_cert(chain, key).unwrap()
        };
        let (first, second) = (Authority::new(), Authority::new());
        let tls = Tls::from_config(config(first.issue_identity()));
        tls.clone().require_client_ca(first.get_path("ca.pem")).unwrap_err();
        let fixture = start_numbers_job(mode.bind().tls(tls.clone()));
        first.connect(&fixture, None).post("/", "1").assert_status(200);
        tls.replace(config(second.issue_identity()));
        second.connect(&fixture, None).post("/", "2").assert_status(200);
    }
}

#[test]
fn error_names_the_invalid_pem_file() {
    let authority = Authority::new();
    for (certificate, key, message) in [
        ("missing.pem", "key.pem", "missing.pem: No such file"),
        ("key.pem", "key.pem", "key.pem holds no certificate"),
        ("cert.pem", "cert.pem", "cert.pem holds no unencrypted private key"),
    ] {
        let error =
            Tls::from_pem_files(authority.get_path(certificate), authority.get_path(key)).unwrap_err().to_string();
        assert!(error.contains(message), "{error}");
    }
}
