//! `Tls::reload`, apart from the automatic reload.

use std::fs::{self, File};
use std::io::Write;
use std::path::Path;
use std::process::Command;
use std::sync::{Arc, mpsc};
use std::time::{Duration, SystemTime};

use rcgen::{CertifiedKey, KeyPair};
use spoutline::net::rustls::{self, ClientConfig, ClientConnection, RootCertStore, ServerConfig};
use spoutline::net::{Auth, Tls};

use crate::client::connect_socket;
use crate::support::*;

fn generate_identity() -> CertifiedKey<KeyPair> {
    rcgen::generate_simple_self_signed(["localhost".into()]).unwrap()
}

fn format_pem(identity: &CertifiedKey<KeyPair>) -> String {
    identity.cert.pem() + &identity.signing_key.serialize_pem()
}

/// Writes a file whose length and modification time never change, so that it is not reloaded automatically.
fn write_undetected(path: &Path, text: &str) {
    let mut file = File::create(path).unwrap();
    write!(file, "{text:\n<4096}").unwrap();
    file.set_modified(SystemTime::UNIX_EPOCH).unwrap();
}

fn create_provider() -> Arc<rustls::crypto::CryptoProvider> {
    Arc::new(rustls::crypto::aws_lc_rs::default_provider())
}

fn serves_certificate(fixture: &Fixture, identity: &CertifiedKey<KeyPair>) -> bool {
    let mut roots = RootCertStore::empty();
    roots.add(identity.cert.der().clone()).unwrap();
    let builder = ClientConfig::builder_with_provider(create_provider()).with_safe_default_protocol_versions().unwrap();
    let config = builder.with_root_certificates(roots).with_no_client_auth();
    let mut connection = ClientConnection::new(config.into(), "localhost".try_into().unwrap()).unwrap();
    connection.complete_io(&mut connect_socket(fixture.listener.local_addr())).is_ok()
}

#[test]
fn reload_applies_to_the_next_connection_or_changes_nothing() {
    let (directory, old, new) = (tempfile::tempdir().unwrap(), generate_identity(), generate_identity());
    let path = directory.path().join("server.pem");
    write_undetected(&path, &format_pem(&old));
    let tls = Tls::from_pem_files(&path, &path).unwrap();
    let fixture = Fixture::start_on(bind_listener().tls(tls.clone()), Auth::default());

    write_undetected(&path, &new.cert.pem());
    assert!(tls.reload().unwrap_err().to_string().contains("private key"));
    write_undetected(&path, &format_pem(&new));
    assert!(serves_certificate(&fixture, &old));
    tls.reload().unwrap();
    assert!(serves_certificate(&fixture, &new) && !serves_certificate(&fixture, &old));
}

#[test]
fn reload_does_not_overwrite_a_concurrent_replacement() {
    let (directory, old, new) = (tempfile::tempdir().unwrap(), generate_identity(), generate_identity());
    let [certificate_path, key_path] = ["cert.pem", "key.pem"].map(|name| directory.path().join(name));
    fs::write(&certificate_path, old.cert.pem()).unwrap();
    fs::write(&key_path, old.signing_key.serialize_pem()).unwrap();
    let tls = Tls::from_pem_files(&certificate_path, &key_path).unwrap();
    let builder = ServerConfig::builder_with_provider(create_provider()).with_safe_default_protocol_versions().unwrap();
    let key = new.signing_key.serialize_der().try_into().unwrap();
    let replacement = builder.with_no_client_auth().with_single_cert(vec![new.cert.der().clone()], key).unwrap();

    // A FIFO suspends the reload in its read of the key, until the test closes the write end.
    fs::remove_file(&key_path).unwrap();
    assert!(Command::new("mkfifo").arg(&key_path).status().unwrap().success());
    let (replaced_sender, replaced_receiver) = mpsc::channel();
    std::thread::scope(|scope| {
        scope.spawn(|| tls.reload().unwrap());
        let mut fifo = File::create(&key_path).unwrap();
        scope.spawn(|| {
            tls.replace(replacement);
            replaced_sender.send(()).unwrap();
        });
        // This times out, unless `replace` can overtake the reload.
        let _ = replaced_receiver.recv_timeout(Duration::from_millis(100));
        fifo.write_all(old.signing_key.serialize_pem().as_bytes()).unwrap();
    });
    assert!(serves_certificate(&Fixture::start_on(bind_listener().tls(tls), Auth::default()), &new));
}
