//! Both protocols over TLS and mutual TLS.

use std::sync::Arc;
use std::time::Duration;

use rcgen::{CertifiedKey, KeyPair};
use spoutline::net::Tls;
use spoutline::net::rustls::pki_types::PrivateKeyDer;
use spoutline::net::rustls::{self, ClientConfig, ClientConnection, RootCertStore, StreamOwned};
use tempfile::TempDir;

use crate::clients::{HttpClient, Io, WebSocketClient};
use crate::fixture::{Fixture, bind, format_numbers};

type Identity = CertifiedKey<KeyPair>;

/// Makes a certificate, and saves it as `NAME.pem` and `NAME.key`.
fn create_identity(directory: &TempDir, name: &str) -> Identity {
    let identity = rcgen::generate_simple_self_signed(["sink.test".into()]).unwrap();
    std::fs::write(directory.path().join(format!("{name}.pem")), identity.cert.pem()).unwrap();
    std::fs::write(directory.path().join(format!("{name}.key")), identity.signing_key.serialize_pem()).unwrap();
    identity
}

fn load_server_tls(directory: &TempDir) -> Tls {
    Tls::from_pem_files(directory.path().join("server.pem"), directory.path().join("server.key")).unwrap()
}

fn start_job(tls: Tls) -> Fixture {
    Fixture::on(bind().tls(tls).wait_budget(Duration::MAX), |sink| sink.display("/items").backlog(100))
}

fn connect(fixture: &Fixture, server: &Identity, client: Option<&Identity>) -> impl Io + use<> {
    let mut roots = RootCertStore::empty();
    roots.add(server.cert.der().clone()).unwrap();
    let builder = ClientConfig::builder_with_provider(rustls::crypto::aws_lc_rs::default_provider().into());
    let builder = builder.with_safe_default_protocol_versions().unwrap().with_root_certificates(roots);
    let config = match client {
        None => builder.with_no_client_auth(),
        Some(client) => {
            let key = PrivateKeyDer::Pkcs8(client.signing_key.serialize_der().into());
            builder.with_client_auth_cert(vec![client.cert.der().clone()], key).unwrap()
        }
    };
    StreamOwned::new(
        ClientConnection::new(Arc::new(config), "sink.test".try_into().unwrap()).unwrap(),
        fixture.connect(),
    )
}

#[test]
fn burst_and_a_clean_close_arrive_across_a_change_of_certificate() {
    let directory = TempDir::new().unwrap();
    let (old, tls) = (create_identity(&directory, "server"), load_server_tls(&directory));
    let fixture = start_job(tls.clone());
    assert!(
        fixture.sink.url("/items").starts_with("https://")
            && fixture.sink.websocket_url("/items").starts_with("wss://")
    );
    let mut sse = HttpClient::request(connect(&fixture, &old, None), "GET /items", "").unwrap();
    let new = create_identity(&directory, "server");
    tls.reload().unwrap();
    let mut plain = WebSocketClient::open(connect(&fixture, &new, None), "/items").unwrap();

    let items: Vec<_> = (0..1500).map(|n| format!("{n:10000}")).collect();
    std::thread::scope(|scope| {
        scope.spawn(|| assert!(sse.read_until_notice().0 == items && sse.read_event().is_none()));
        scope.spawn(|| assert!(plain.read_until_close().0 == items));
        fixture.publish_all(&items);
        fixture.drain();
    });
}

#[test]
fn host_in_the_certificate_is_allowed_and_others_get_403() {
    let directory = TempDir::new().unwrap();
    let server = create_identity(&directory, "server");
    let fixture = start_job(load_server_tls(&directory));
    let port = fixture.sink.local_addr().port();
    for (host, expected_status) in [("SINK.test.", 200), ("localhost", 200), ("other.example", 403)] {
        let request = format!("GET /items HTTP/1.1\r\nHost: {host}:{port}\r\n\r\n");
        assert_eq!(HttpClient::send_raw(connect(&fixture, &server, None), &request).status, expected_status, "{host}");
    }
}

#[test]
fn mutual_tls_admits_only_a_client_with_a_trusted_certificate() {
    let directory = TempDir::new().unwrap();
    let [server, client, untrusted_client] =
        ["server", "client", "stranger"].map(|name| create_identity(&directory, name));
    let fixture =
        start_job(load_server_tls(&directory).require_client_ca(directory.path().join("client.pem")).unwrap());
    for refused in [None, Some(&untrusted_client)] {
        assert!(HttpClient::request(connect(&fixture, &server, refused), "GET /items", "").is_err());
        assert!(WebSocketClient::open(connect(&fixture, &server, refused), "/items").is_err());
    }
    let mut sse = HttpClient::request(connect(&fixture, &server, Some(&client)), "GET /items", "").unwrap();
    let mut plain = WebSocketClient::open(connect(&fixture, &server, Some(&client)), "/items").unwrap();
    fixture.publish_all(0..10);
    assert_eq!([sse.read_items(10), plain.read_items(10)], [format_numbers(0..10), format_numbers(0..10)]);
    assert_eq!(fixture.stats().connections, 2);
}
